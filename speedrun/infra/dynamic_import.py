"""Imports a user's code from a reference of the form `file.py:name` or `module:name`."""

import contextlib
import hashlib
import importlib
import inspect
import os
import pickle
import re
import sys
import threading
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from speedrun.errors import AgentError, wrap_agent_errors
from speedrun.infra.user_code.active_scopes import active_scopes
from speedrun.infra.user_code.fingerprints import Fingerprint, fingerprint_files
from speedrun.infra.user_code.module_scope import ModuleScope
from speedrun.infra.user_code.module_state import dump_variables, restore_variables
from speedrun.infra.user_code.object_fingerprints import fingerprint_objects
from speedrun.infra.user_code.sources import (
    OWN_PACKAGES,
    Sources,
    get_source_cache,
    is_library_path,
    list_spec_locations,
)
from speedrun.infra.user_code.working_directory import WorkingDirectory
from speedrun.infra.user_files import find_user_file, split_file_reference
from speedrun.infra.validation import format_suggestion

# Concurrent imports of a model library can fail partway, and user code may change the working directory on import.
IMPORT_LOCK = threading.RLock()

# The source, the contents of its files (None if it is not isolated), and the pickled variables of its modules.
type _PickledState = tuple[Any, Sources | None, bytes]


class UserCode:
    """A user's function, class or object, with the modules that it needs.

    Attributes:
        value: The function, class or object. Call it within `activate`.
        fingerprint: The digests of its code.
        working_directory: Its working directory, which it may change without affecting other code.
    """

    def __init__(self, source: object, *, isolate_modules: bool = False, sources: Sources | None = None) -> None:
        """Load the code.

        A file is always loaded as a new copy, with its local modules. So is a local module that the host program has
        not imported.

        Args:
            source: `file.py:name`, `module:name`, or the value itself.
            isolate_modules: Load a new copy of a module even if the host program has imported it.
            sources: The cache through which files are read. The default is `get_source_cache()`.

        Raises:
            AgentError: The file, module or attribute does not exist, or the import raised an exception.
        """
        self.value: Any = source
        self._source = source
        self._scope: ModuleScope | None = None
        self.working_directory = WorkingDirectory()
        if not isinstance(source, str):
            self.fingerprint = fingerprint_objects(source)
            return
        module_name, _, attribute_path = source.rpartition(":")
        if not module_name or not attribute_path:
            raise AgentError(f"{source!r} must have the form file.py:name or module:name")
        sources = get_source_cache() if sources is None else sources
        with IMPORT_LOCK, wrap_agent_errors(source):
            if split_file_reference(source):
                module = self._import_file(find_user_file(module_name), sources)
                self._source = f"{module.__file__}:{attribute_path}"
            else:
                module = self._import_module(module_name, sources, isolate_modules)
            with self._enter_load_context():
                self._module = module
                self.value = _get_attribute(module, module_name, attribute_path)
            self.fingerprint = self._compute_fingerprint(module)
        if self._scope is not None and self._has_chdir_call(sources):
            self.working_directory.is_changeable = True

    def _has_chdir_call(self, sources: Sources) -> bool:
        """Return whether the text of any fingerprinted file calls `chdir`."""
        return any(
            re.search(rb"\bchdir\(", source)
            for path, source in list(sources.items())
            if any(key.endswith(path.name) for key in self.fingerprint)
        )

    def _import_file(self, path: Path, sources: Sources) -> ModuleType:
        search_path = [str(path.parent), *map(os.path.abspath, active_scopes.get_host_search_path())]
        self._scope = ModuleScope(path.parent, search_path, sources)
        module_name = f"speedrun_agent_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
        with self._enter_load_context():
            return self._scope.import_file(module_name, path)

    def _import_module(self, name: str, sources: Sources, isolate_modules: bool) -> ModuleType:
        host_path = active_scopes.get_host_search_path()
        if os.getcwd() not in host_path:
            host_path.append(os.getcwd())
        top_name = name.partition(".")[0]
        if root := _find_root_to_isolate(top_name, isolate_modules):
            search_path = [*map(os.path.abspath, host_path), root]
            self._scope = ModuleScope(Path.cwd(), search_path, sources, top_name)
        try:
            with self._enter_load_context():
                return (self._scope or importlib).import_module(name)
        except ModuleNotFoundError as error:
            if error.name and f"{name}.".startswith(f"{error.name}."):
                raise AgentError(f"no module {name!r}") from None
            raise

    def _compute_fingerprint(self, module: ModuleType) -> Fingerprint:
        if self._scope is None:
            return fingerprint_objects(module, self.value)
        paths = [getattr(module, "__file__", None) or "" for module in self._scope.modules.values()]
        source_paths = [Path(path) for path in paths if path.lower().endswith(".py")]
        return fingerprint_files(source_paths, self._scope.search_path, self._scope.sources)

    @contextlib.contextmanager
    def _enter_load_context(self) -> Iterator[None]:
        """Run user code that may change the working directory. Record the change, and undo it."""
        with IMPORT_LOCK, self.activate(), self.working_directory.track_changes():
            yield

    def activate(self) -> contextlib.AbstractContextManager[None]:
        """Return a context manager within which imports and `pickle` find this code's modules."""
        return (self._scope or active_scopes.host).activate()

    def instantiate(self) -> Any:
        """Return a new instance if `value` is a class, and otherwise `value`."""
        if not inspect.isclass(self.value):
            return self.value
        with self._enter_load_context():
            return self.value()

    def dump_object(self, value: object) -> bytes:
        """Pickle an object whose classes this code defines, for `load_object` of a copy of this code."""
        with self.activate():
            return pickle.dumps(value)

    def load_object(self, data: bytes) -> Any:
        """Unpickle a result of `dump_object`, using this code's classes."""
        with self.activate():
            return pickle.loads(data)

    def __getstate__(self) -> _PickledState:
        """Return the state to pickle: the sources to load again, and the variables of their modules."""
        if self._scope:
            modules = dict(self._scope.modules)
            sources = dict(self._scope.sources)
        else:
            modules = self._list_host_modules()
            sources = {}
            if not modules:
                return self._source, None, b""
        with self.activate():
            return self._source, sources, dump_variables(modules)

    def _list_host_modules(self) -> dict[str, ModuleType]:
        """Return the modules of a `module:name` that the host program has imported, unless it is in a library."""
        top_name = self._module.__name__.partition(".")[0] if isinstance(self._source, str) else ""
        root = _find_root_to_isolate(top_name, is_forced=True)
        if root is None or is_library_path(root):
            return {}
        names = [name for name in list(sys.modules) if name.partition(".")[0] == top_name]
        return {name: module for name in names if (module := active_scopes.get_host_module(name))}

    def __setstate__(self, state: _PickledState) -> None:
        source, sources, variables = state
        UserCode.__init__(self, source, isolate_modules=sources is not None, sources=sources)
        if self._scope:
            with self._enter_load_context():
                restore_variables(variables, self._scope.import_module)
                module_name, _, attribute_path = source.rpartition(":")
                self.value = _get_attribute(self._module, module_name, attribute_path)


def _find_root_to_isolate(top_name: str, is_forced: bool) -> str | None:
    """Return the directory that holds a top-level module, if that module is to be loaded as a new copy."""
    module = active_scopes.get_host_module(top_name)
    if top_name in (*OWN_PACKAGES, "__main__", "") or (module and not is_forced):
        return None
    spec = module.__spec__ if module else PathFinder.find_spec(top_name, active_scopes.get_host_search_path())
    paths = [path for path in list_spec_locations(spec) if is_forced or not is_library_path(path)]
    return os.path.dirname(paths[0]) if paths else None


def _get_attribute(module: ModuleType, module_name: str, dotted_name: str) -> Any:
    value: Any = module
    for attribute in dotted_name.split("."):
        if not hasattr(value, attribute):
            public_names = [name for name in dir(value) if not name.startswith("_")]
            advice = f"; {format_suggestion(attribute, public_names)}" if public_names else ""
            raise AgentError(f"{module_name} has no attribute {attribute!r}{advice}")
        value = getattr(value, attribute)
    return value
