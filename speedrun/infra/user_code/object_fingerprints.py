"""Computes the fingerprint of a function, class or object that the host program passes as an agent."""

import argparse
import ast
import contextlib
import enum
import functools
import inspect
import sys
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from speedrun.infra.user_code.active_scopes import active_scopes
from speedrun.infra.user_code.bytecode import iter_closure_variables, summarize_code, walk_code
from speedrun.infra.user_code.fingerprints import (
    CODE_PREFIX,
    Fingerprint,
    compute_digest,
    fingerprint_files,
    merge_fingerprints,
    read_imported_source,
)
from speedrun.infra.user_code.sources import OWN_PACKAGES, is_library_path

_SCALAR_TYPES = (str, bytes, int, float, type(None), enum.Enum, np.generic)
_MAX_VISITED_OBJECTS = 20_000
_MAX_DEPTH = 40
# The pseudo file name for the values that an agent was constructed with. Logs store it as a fingerprint key.
_PARAMETERS_KEY = "the agent's parameters"


def fingerprint_objects(*objects: object) -> Fingerprint:
    """Fingerprint the modules that define `objects`, and the values that they were constructed with.

    From the main script or a notebook, only the definitions and values that `objects` use are included, because a user
    edits the call that starts a run in order to resume it. A variable that their code mutates is state, and is
    excluded.
    """
    walker = _ObjectWalker(set(), set())
    while True:  # Each pass may find functions that read further attributes.
        walker = _ObjectWalker(walker.attribute_names, walker.mutated_names)
        name_count = len(walker.attribute_names) + len(walker.mutated_names)
        for value in objects:
            walker.describe(value, _PARAMETERS_KEY, is_root=True)
        if name_count == len(walker.attribute_names) + len(walker.mutated_names):
            break
    files = fingerprint_files(walker.paths, active_scopes.get_host_search_path(), {}, use_imported=True)
    digests = {
        CODE_PREFIX + name: compute_digest(ascii(sorted(records)).encode()) for name, records in walker.records.items()
    }
    return merge_fingerprints([files, digests])


class _ObjectWalker:
    """Traverses the objects that an agent refers to.

    In its methods, `owner` is the key in `records` under which variables are recorded, or None to only traverse them.
    `is_root` is true for the agent itself, whose module is included even if it is in a library.

    Attributes:
        attribute_names: The attributes that any visited function reads. No other attribute is visited.
        mutated_names: The names that any visited function mutates, which are not visited.
        paths: The source files of the modules that the agent uses.
        records: By file name, the text of each definition and value that is not in a source file.
    """

    def __init__(self, attribute_names: set[str], mutated_names: set[str]) -> None:
        self.attribute_names = attribute_names
        self.mutated_names = mutated_names
        self.paths: list[Path] = []
        self.records: dict[str, set[str]] = defaultdict(set)
        self._main_name = Path(getattr(sys.modules["__main__"], "__file__", "__main__")).name
        self._visited: dict[int, object] = {}
        self._depth = 0

    def describe(self, value: object, owner: str | None, *, is_root: bool = False) -> object:
        """Return a summary of `value` that contains no memory address, and record its variables under `owner`."""
        if isinstance(value, _SCALAR_TYPES):
            return value
        if id(value) in self._visited or len(self._visited) > _MAX_VISITED_OBJECTS or self._depth > _MAX_DEPTH:
            return value.__qualname__ if isinstance(value, type | FunctionType) else None
        self._visited[id(value)] = value
        self._depth += 1
        try:
            return self._describe_unvisited(value, owner, is_root)
        finally:
            self._depth -= 1

    def _describe_unvisited(self, value: Any, owner: str | None, is_root: bool) -> object:
        wrapped = inspect.getattr_static(value, "__wrapped__", None) if callable(value) else None
        if wrapped is not None:
            self.describe(wrapped, owner, is_root=is_root)
            is_root = False
        if type(value) in (dict, list) or isinstance(value, tuple):
            items = list(value.items()) if type(value) is dict else value
            return [self.describe(item, owner) for item in items]
        if type(value) in (set, frozenset):
            return sorted(ascii(self.describe(item, owner)) for item in value)
        if isinstance(value, np.ndarray):
            return None if value.dtype.hasobject else compute_digest(value.tobytes())
        if isinstance(value, functools.partial):
            name = self.describe(value.func, owner, is_root=is_root)
            parameter_names = getattr(getattr(value.func, "__code__", None), "co_varnames", ())
            names = [*parameter_names, *map(str, range(len(value.args)))]
            self._add_variables(owner, name, dict(zip(names, value.args, strict=False)) | value.keywords)
            return name
        if inspect.ismethod(value):
            return self.describe(value.__self__, owner, is_root=is_root), value.__name__
        if isinstance(value, property):
            return self.describe(value.fget, owner)
        if isinstance(value, ModuleType):
            self._visit_module(value, is_root)
            return None
        if isinstance(value, type | FunctionType):
            self._visit_definition(value, owner, is_root)
            return value.__qualname__
        name = self.describe(type(value), owner, is_root=is_root)
        if self._is_user_code(type(value), is_root) or isinstance(value, argparse.Namespace | SimpleNamespace):
            self._add_variables(owner, name, self._select_read_attributes(value))
        return name

    def _visit_module(self, module: ModuleType, is_root: bool) -> None:
        if path := _get_source_path(module, is_root):
            self.paths.append(path)
            self._add_globals(module, self._select_read_attributes(module))

    def _visit_definition(self, definition: type | FunctionType, owner: str | None, is_root: bool) -> None:
        if not self._is_user_code(definition, is_root):
            return
        module = active_scopes.get_host_module(definition.__module__)
        path = _get_source_path(module, is_root)
        if path:
            self.paths.append(path)
        if isinstance(definition, type):
            self._visit_class(definition, path)
        else:
            self._visit_function(definition, module, path, owner)

    def _visit_class(self, definition: type, path: Path | None) -> None:
        members = {name: member for name, member in vars(definition).items() if callable(member) or name[:2] != "__"}
        self._add_variables(None if path else self._main_name, definition.__qualname__, members)
        self.describe(definition.__bases__, None)

    def _visit_function(
        self, definition: FunctionType, module: ModuleType | None, path: Path | None, owner: str | None
    ) -> None:
        summary = summarize_code(definition.__code__)
        self.attribute_names |= summary.attribute_names
        self.mutated_names |= summary.mutated_names
        # A file may have been edited since it was imported.
        if not (path and module) or summary.definition not in _parse_imported_source(module, path).definitions:
            self.records[path.name if path else self._main_name].add(f"{definition.__qualname__} {summary.definition}")
        code = definition.__code__
        default_names = reversed(code.co_varnames[: code.co_argcount])
        defaults = dict(zip(default_names, reversed(definition.__defaults__ or ()), strict=False))
        self._add_variables(
            None if path else self._main_name, code.co_name, defaults | (definition.__kwdefaults__ or {})
        )
        closure = {name: value for name, value, _ in iter_closure_variables(definition)}
        self._add_variables(owner, code.co_name, closure)
        names = sorted(summary.global_names & definition.__globals__.keys())
        self._add_globals(module if path else None, {name: definition.__globals__[name] for name in names})

    def _add_globals(self, module: ModuleType | None, variables: Mapping[str, object]) -> None:
        """Record the globals of the main script (None), or those of `module` that differ from its source."""
        path = _get_source_path(module, is_root=True)
        if module is None or path is None:
            self._add_variables(self._main_name, "", variables)
            return
        literals = _parse_imported_source(module, path).literals
        for name, value in variables.items():
            has_changed = name in literals and ascii(value) != literals[name]
            self._add_variables(path.name if has_changed else None, "", {name: value})

    def _add_variables(self, owner: str | None, prefix: object, variables: Mapping[str, object]) -> None:
        for name, value in variables.items():
            if name not in self.mutated_names:
                summary = self.describe(value, owner)
                if owner:
                    self.records[owner].add(ascii((prefix, name, summary)))

    def _select_read_attributes(self, value: object) -> dict[str, object]:
        attributes = getattr(value, "__dict__", {})
        return {name: attributes[name] for name in sorted(self.attribute_names & attributes.keys())}

    def _is_user_code(self, definition: type | FunctionType, is_root: bool) -> bool:
        module_name = definition.__module__
        return module_name == "__main__" or bool(_get_source_path(active_scopes.get_host_module(module_name), is_root))


def _get_source_path(module: ModuleType | None, is_root: bool) -> Path | None:
    """Return the source file of a user's importable module. A library qualifies only if it defines the agent."""
    attributes = getattr(module, "__dict__", {})
    path = Path(attributes.get("__file__") or "")
    is_excluded = attributes.get("__name__", "").partition(".")[0] in (*OWN_PACKAGES, "__main__")
    is_source = path.suffix == ".py" and not is_excluded and (is_root or not is_library_path(path)) and path.is_file()
    return path if is_source else None


class _SourceSummary(NamedTuple):
    """The `CodeSummary.definition` of each function in a module, and the text of each literal that it assigns."""

    definitions: set[str]
    literals: dict[str, str]


def _parse_imported_source(module: ModuleType, path: Path) -> _SourceSummary:
    return _parse_source(read_imported_source(module, path))


@functools.lru_cache(maxsize=256)
def _parse_source(source: bytes) -> _SourceSummary:
    definitions: set[str] = set()
    literals: dict[str, str] = {}
    with contextlib.suppress(SyntaxError):
        tree = ast.parse(source)
        module_code = compile(tree, "", "exec", dont_inherit=True)
        definitions = {summarize_code(code).definition for code in list(walk_code(module_code))[1:]}
        for node in tree.body:
            if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
                with contextlib.suppress(ValueError, TypeError):
                    literals[node.targets[0].id] = ascii(ast.literal_eval(node.value))
    return _SourceSummary(definitions, literals)
