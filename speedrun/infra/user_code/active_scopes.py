"""Exposes a scope's modules and search path to Python's import system while that scope's code is running.

This lets `pickle` and `importlib.import_module` find a local module by its name. With one active scope, `sys.modules`
and `sys.path` hold that scope's entries. Seats run concurrently, so several scopes can be active; `sys.modules` and
`sys.path` then hold proxies that look up the caller's scope.
"""

import collections
import contextlib
import contextvars
import importlib.abc
import importlib.util
import inspect
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any


class Scope:
    """A set of modules with a search path. The only instance of this base class represents the host program.

    Attributes:
        search_path: The scope's `sys.path`.
        modules: The modules that it has imported, by name.
        top_names: The top-level modules that it can import, including those that it has not imported yet.
    """

    def __init__(self, search_path: list[str]) -> None:
        self.search_path = search_path
        self.modules: dict[str, ModuleType] = {}
        self.top_names: set[str] = set()
        self._import_locks = collections.defaultdict[str, threading.RLock](threading.RLock)

    def is_local(self, top_name: str) -> bool:
        """Return whether this scope has its own copy of the top-level module `top_name`."""
        return False

    def adopt_modules(self, new_modules: list[tuple[str, ModuleType]]) -> None:
        """Add to this scope the modules that its code has inserted into `sys.modules` directly."""

    def find_spec(self, name: str) -> ModuleSpec | None:
        """Find a module whose parent is imported. This executes no module, so it is safe under the import lock."""
        parent_name = name.rpartition(".")[0]
        directories = getattr(self.modules.get(parent_name), "__path__", []) if parent_name else self.search_path
        with self.activate():  # A namespace package looks its parent up in `sys.modules`.
            spec = PathFinder.find_spec(name, list(directories))
            if spec and spec.submodule_search_locations:
                spec.submodule_search_locations = list(spec.submodule_search_locations)
        return spec

    def import_module(self, name: str) -> ModuleType:
        """Return this scope's copy of the module `name`, loading it and its parents if necessary."""
        parent_name, _, child_name = name.rpartition(".")
        parent = self.import_module(parent_name) if parent_name and name not in self.modules else None
        with self._import_locks[name]:
            if name in self.modules:
                return self.modules[name]
            spec = self.find_spec(name)
            if spec is None:
                raise ModuleNotFoundError(f"No module named {name!r}", name=name)
            module = self.load_module(spec)
            if parent:
                setattr(parent, child_name, module)
            return module

    def load_module(self, spec: ModuleSpec) -> ModuleType:
        """Create and execute a module in this scope. If it raises an exception, it is removed again."""
        module = self.modules[spec.name] = importlib.util.module_from_spec(spec)
        try:
            with self.activate():
                assert spec.loader is not None
                spec.loader.exec_module(module)
                # A module may replace its own entry in `sys.modules` with another object.
                replacement = sys.modules.get(spec.name)
                if replacement is not None and type(replacement) not in (_ModuleProxy, ModuleType):
                    module = self.modules[spec.name] = replacement
        except BaseException:
            self.modules.pop(spec.name, None)
            active_scopes.update_active_scopes()
            raise
        return module

    @contextlib.contextmanager
    def activate(self) -> Iterator[None]:
        """Make this the calling scope, and publish its modules and search path, for the duration of the block."""
        context_token = _calling_scope.set(self)
        active_scopes.update_active_scopes(added=self)
        module_count = len(sys.modules)
        try:
            yield
        finally:
            if len(sys.modules) > module_count:
                self.adopt_modules(list(sys.modules.items())[module_count:])
            active_scopes.update_active_scopes(removed=self)
            _calling_scope.reset(context_token)


_calling_scope: contextvars.ContextVar[Scope] = contextvars.ContextVar("calling_scope")


class _ActiveScopes(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """The registry of active scopes, which is also an import hook while any user scope is active."""

    def __init__(self) -> None:
        self.host = Scope(sys.path)  # Its `modules` are those that a scope's modules shadow.
        self._scopes: list[Scope] = []
        self._published_names: set[str] = set()
        self._published_path: list[str] | None = None
        self._lock = threading.RLock()
        os.register_at_fork(after_in_child=self._lock._at_fork_reinit)  # type: ignore[attr-defined]

    def get_host_module(self, name: str) -> ModuleType | None:
        """Return the host program's imported module `name`, even while a scope shadows it, or None."""
        with self._lock:
            module = (self.host.modules if name in self._published_names else sys.modules).get(name)
        return None if type(module) is _ModuleProxy else module

    def get_host_search_path(self) -> list[str]:
        """Return the host program's `sys.path`, even while a scope replaces it."""
        with self._lock:
            return sys.path if self._published_path is None else self.host.search_path

    def get_calling_scope(self) -> Scope:
        """Return the scope of the running code: from the context, the call stack, or else the latest activation."""
        if scope := _calling_scope.get(None):
            return scope
        frame = inspect.currentframe()  # A thread that an agent starts does not inherit its context.
        while frame:
            importer = getattr(frame.f_builtins.get("__import__"), "__self__", None)
            if isinstance(importer, Scope):
                return importer
            frame = frame.f_back
        return next(reversed(self._scopes), self.host)

    def update_active_scopes(self, *, added: Scope | None = None, removed: Scope | None = None) -> None:
        """Update the active scopes, and bring `sys.modules`, `sys.path` and `sys.meta_path` up to date."""
        with self._lock:
            if added:
                self._scopes.append(added)
            if removed:
                self._published_names |= {
                    name
                    for name in list(removed.modules)
                    if sys.modules.get(name) is removed.modules.get(name) and removed is not self.host
                }
                self._scopes.remove(removed)
            user_scopes = set(self._scopes) - {self.host}
            only_scope = self._scopes[0] if user_scopes and len(set(self._scopes)) == 1 else None
            self._publish_modules(user_scopes, only_scope)
            self._publish_search_path(user_scopes, only_scope)

    def _publish_modules(self, scopes: set[Scope], only_scope: Scope | None) -> None:
        names = {name for scope in scopes for name in list(scope.modules)}
        # `importlib.import_module` must not find the host program's module, nor one that the host imports meanwhile.
        if only_scope:
            names |= only_scope.top_names & sys.modules.keys()
        else:
            names |= {name for scope in scopes for name in scope.top_names}
        # Shadowing a package also shadows its submodules.
        packages = {name for name in names - self._published_names if hasattr(self.get_host_module(name), "__path__")}
        if packages:
            names |= {name for name in list(sys.modules) if name.partition(".")[0] in packages}
        names |= {name for name in list(self.host.modules) if name.partition(".")[0] in names}

        # Save the host program's modules, publish the scopes' modules, and restore those that are not shadowed.
        for name in names - self._published_names:
            module = self.get_host_module(name)
            if module and all(module is not scope.modules.get(name) for scope in scopes):
                self.host.modules[name] = module
        for name in names:
            sys.modules[name] = (only_scope and only_scope.modules.get(name)) or _ModuleProxy(name)
        for name in self._published_names - names:
            if name not in self.host.modules:
                sys.modules.pop(name, None)
        for name in self.host.modules.keys() - names:
            sys.modules[name] = self.host.modules.pop(name)
        self._published_names = names

    def _publish_search_path(self, scopes: set[Scope], only_scope: Scope | None) -> None:
        if self._published_path is None:
            self.host.search_path = sys.path
        elif sys.path is not self._published_path:  # The code has assigned a new list.
            self.get_calling_scope().search_path = list(sys.path)
        is_hook_installed = self._published_path is not None
        if is_hook_installed != bool(scopes):
            # Assign a new list, because another thread may be iterating over the old one.
            other_finders = [finder for finder in sys.meta_path if finder is not self]
            sys.meta_path = [self, *other_finders] if scopes else other_finders
        if type(self._published_path) is list:
            # A library that a scope imports is shared, and so is any entry that it adds to the path.
            new_entries = [entry for entry in self._published_path if entry not in self.host.search_path]
            self.host.search_path += [entry for entry in new_entries if "site-packages" in os.fspath(entry)]
        if only_scope:
            self._published_path = only_scope.search_path
        else:
            self._published_path = _SearchPathProxy() if scopes else None
        sys.path = self.host.search_path if self._published_path is None else self._published_path

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        """Find a module that is local to the calling scope, or one of the host program's that a scope shadows."""
        scope = self.get_calling_scope()
        top_name = name.partition(".")[0]
        is_shadowed = scope is self.host and top_name in self._published_names
        if not (is_shadowed or scope.is_local(top_name)):
            return None
        spec = scope.find_spec(name)
        if spec and not target:  # With a target, `importlib.reload` runs the usual loader.
            spec.loader = self
        return spec

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        """Import the module into the calling scope, and return a proxy for it."""
        self.get_calling_scope().import_module(spec.name)
        return _ModuleProxy(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        """Publish the imported module, because Python then returns the entry in `sys.modules`."""
        self.update_active_scopes()


class _ModuleProxy(ModuleType):
    """Forwards attribute access to the calling scope's module of the same name."""

    def __getattribute__(self, attribute: str) -> Any:
        # Libraries read attributes such as `__file__` of everything in `sys.modules`, which must import nothing.
        may_import = not attribute.startswith("__") or attribute in ("__spec__", "__path__", "__all__")
        module = _resolve_proxy(self, may_import)
        return getattr(module, attribute) if module else super().__getattribute__(attribute)

    def __setattr__(self, attribute: str, value: Any) -> None:
        if attribute != "__spec__" and (module := _resolve_proxy(self, may_import=True)):
            setattr(module, attribute, value)


def _resolve_proxy(proxy: _ModuleProxy, may_import: bool) -> ModuleType | None:
    name = ModuleType.__getattribute__(proxy, "__name__")
    scope = active_scopes.get_calling_scope()
    if not scope.is_local(name.partition(".")[0]) and (host_module := active_scopes.get_host_module(name)):
        return host_module
    if name not in scope.modules and may_import:
        try:
            return scope.import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise
    return scope.modules.get(name)


class _SearchPathProxy(list[str]):
    """Forwards list methods to the calling scope's search path.

    Code that reads the list's storage directly, as C code does, sees the host program's path.
    """

    def __init__(self) -> None:
        super().__init__(active_scopes.host.search_path)


def _create_forwarding_method(method_name: str) -> Callable[..., object]:
    return lambda _, *arguments: getattr(active_scopes.get_calling_scope().search_path, method_name)(*arguments)


_SPECIAL_METHOD_NAMES = ("__iter__", "__contains__", "__len__", "__getitem__", "__setitem__", "__add__", "__iadd__")
for _method_name in (*_SPECIAL_METHOD_NAMES, "copy", "insert", "append", "extend", "remove", "pop"):
    setattr(_SearchPathProxy, _method_name, _create_forwarding_method(_method_name))

active_scopes = _ActiveScopes()
