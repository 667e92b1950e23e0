"""Gives each loaded agent its own copies of its local modules, so that two agents can each have a `policy.py`."""

import builtins
import functools
import importlib.util
import os
from collections.abc import Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from speedrun.infra.user_code.active_scopes import Scope, active_scopes
from speedrun.infra.user_code.sources import (
    OWN_PACKAGES,
    Sources,
    get_module_location,
    is_library_path,
    is_loaded_library,
    list_spec_locations,
    read_source,
)


class ModuleScope(Scope):
    """A scope that imports local modules itself, and delegates all others to Python.

    A top-level module is local if it is in `directory`, or in a directory that the code adds to `sys.path`.
    `local_package` names one more local module, wherever it is found.

    Attributes:
        sources: The cache through which the scope reads its source files.
        builtins: The `__builtins__` of its modules, whose `__import__` routes their import statements to this scope.
    """

    def __init__(self, directory: Path, search_path: list[str], sources: Sources, local_package: str = "") -> None:
        super().__init__(search_path)
        self.sources = sources
        self._directory = directory
        self._shared_directories = set(map(os.path.realpath, search_path)) - {str(directory)}
        self._local_package = local_package
        self._library_names = {"__main__"}
        self.builtins = vars(builtins) | {"__import__": self._run_import_statement}
        names = {local_package, *(path.stem for path in directory.glob("*") if path.suffix in ("", ".py"))}
        self.top_names = {name for name in names if name.isidentifier() and self.is_local(name)}

    def is_local(self, top_name: str) -> bool:
        """Return whether this scope has its own copy of the top-level module `top_name`."""
        if top_name in self.modules or top_name in self.top_names or top_name == self._local_package:
            return True
        if top_name in self._library_names or is_loaded_library(top_name, active_scopes.get_host_module(top_name)):
            self._library_names.add(top_name)
            return False
        return any(
            os.path.realpath(os.path.dirname(path)) not in self._shared_directories and not is_library_path(path)
            for path in list_spec_locations(PathFinder.find_spec(top_name, self.search_path))
        )

    def adopt_modules(self, new_modules: list[tuple[str, ModuleType]]) -> None:
        """Add to this scope those of `new_modules` whose files are under its directory."""
        for name, module in new_modules:
            location = get_module_location(module) if type(module) is ModuleType else None
            is_local = (
                location and self._directory in Path(location).resolve().parents and not is_library_path(location)
            )
            if is_local and name.partition(".")[0] not in OWN_PACKAGES:
                self.modules.setdefault(name, module)

    def import_file(self, name: str, path: Path) -> ModuleType:
        """Load the file `path` as the module `name` of this scope."""
        spec = importlib.util.spec_from_file_location(name, path, loader=_ScopedLoader(name, str(path), self))
        assert spec is not None
        return self.load_module(spec)

    def find_spec(self, name: str) -> ModuleSpec | None:
        """Return the spec of `name`. A source file gets a loader that reads from `sources`."""
        spec = super().find_spec(name)
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _ScopedLoader(name, spec.loader.path, self)
        return spec

    def _run_import_statement(
        self,
        name: str,
        globals: Mapping[str, Any] | None = None,
        locals: Mapping[str, Any] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        if level:
            name = importlib.util.resolve_name("." * level + name, (globals or {}).get("__package__"))
        top_name = name.partition(".")[0]
        if not self.is_local(top_name):
            return builtins.__import__(name, globals, locals, fromlist)
        module = self.import_module(name)
        if not fromlist:
            return self.modules[top_name]
        if hasattr(module, "__path__"):
            imported_names = getattr(module, "__all__", ()) if "*" in fromlist else fromlist
            for item in imported_names:
                if not hasattr(module, item) and self.find_spec(f"{name}.{item}"):
                    self.import_module(f"{name}.{item}")
        return module


class _ScopedLoader(SourceFileLoader):
    """Executes exactly the bytes that the fingerprint covers. Cached bytecode can miss an edit within one second."""

    def __init__(self, name: str, path: str, scope: ModuleScope) -> None:
        super().__init__(name, path)
        self._scope = scope

    def get_code(self, fullname: str) -> CodeType:
        """Compile the scope's cached source of the module."""
        return _compile_source(read_source(Path(self.path).resolve(), self._scope.sources), self.path)

    def exec_module(self, module: ModuleType) -> None:
        """Execute the module with the scope's builtins."""
        vars(module)["__builtins__"] = self._scope.builtins
        super().exec_module(module)


@functools.lru_cache(maxsize=256)
def _compile_source(source: bytes, path: str) -> CodeType:
    return compile(source, path, "exec", dont_inherit=True)
