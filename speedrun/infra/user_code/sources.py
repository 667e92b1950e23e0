"""Distinguishes a user's source files from installed libraries, and reads them through a cache."""

import contextlib
import contextvars
import os
import site
import sysconfig
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

# The content of each source file that has been read, by real path.
type Sources = dict[Path, bytes]

OWN_PACKAGES = ("speedrun", "replay", "actors", "trainers")
_frozen_sources: contextvars.ContextVar[Sources] = contextvars.ContextVar("frozen_sources")
# Computed at import, because `sysconfig` imports modules under its own lock, which would deadlock in an import hook.
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_LIBRARY_DIRECTORIES = tuple(
    os.path.join(os.path.realpath(path), "")
    for path in (_STANDARD_LIBRARY, *site.getsitepackages(), site.getusersitepackages())
)


def is_library_path(path: str | Path) -> bool:
    """Return whether `path` is in the standard library or in a `site-packages` directory."""
    real_path = os.path.join(os.path.realpath(path), "")
    return real_path.startswith(_LIBRARY_DIRECTORIES) or f"{os.sep}site-packages{os.sep}" in real_path


def get_module_location(module: ModuleType | None) -> str | None:
    """Return the module's file or, for a namespace package, its first directory."""
    attributes = getattr(module, "__dict__", {})
    location: str | None = attributes.get("__file__") or next(iter(attributes.get("__path__", ())), None)
    return location


def list_spec_locations(spec: ModuleSpec | None) -> list[str]:
    """Return a package's directories, or a module's file. A built-in module has neither."""
    if spec and spec.submodule_search_locations:
        return list(spec.submodule_search_locations)
    return [spec.origin] if spec and spec.origin and spec.has_location else []


def is_loaded_library(name: str, module: ModuleType | None) -> bool:
    """Return whether the top-level module `name` is SpeedRun, or its imported `module` belongs to a library."""
    if name in OWN_PACKAGES:
        return True
    return module is not None and is_library_path(get_module_location(module) or _STANDARD_LIBRARY)


@contextlib.contextmanager
def freeze_sources() -> Iterator[None]:
    """Read each file at most once within the block, so that all seats and runs load the same version of it."""
    token = _frozen_sources.set({})
    try:
        yield
    finally:
        _frozen_sources.reset(token)


def get_source_cache() -> Sources:
    """Return the cache of the enclosing `freeze_sources`, or else a new one."""
    return _frozen_sources.get({})


def read_source(path: Path, sources: Sources) -> bytes:
    """Return the content of `path` from the cache `sources`, reading and adding it if necessary."""
    if path not in sources:
        sources[path] = path.read_bytes()
    return sources[path]
