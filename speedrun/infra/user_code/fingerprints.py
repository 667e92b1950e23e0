"""Computes the fingerprint of user code: a digest of each local file that it can import, by relative file name.

Logs store fingerprints, so a change to their keys or digests makes unchanged code appear edited when a run is resumed.
"""

import hashlib
import itertools
import os
import re
import sys
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from speedrun.infra.user_code.active_scopes import active_scopes
from speedrun.infra.user_code.sources import (
    Sources,
    get_module_location,
    is_library_path,
    is_loaded_library,
    read_source,
)

type Fingerprint = dict[str, str]

# In a seat's details, a fingerprint's keys are this prefix and a file's name.
CODE_PREFIX = "code:"
# A fingerprint must fit in a hello message. Further files share one digest.
_MAX_NAMED_FILES = 64
_MAX_NAME_LENGTH = 120
_DIGEST_LENGTH = 16
# A match inside a comment or a string can only add a file that exists. Parsing would take 100 times as long.
_IMPORT = re.compile(
    r"""\b(?:from[ \t]++(?P<parent>[\w.]++)[ \t]*+(?:\\\n\s*+)?)?"""
    r"""import\b[ \t]*+(?P<names>\([^()]*+\)|(?:\\\n|[^\n;#])*+)"""
    r"""|\b(?:import_module|__import__)\(\s*+["'](?P<literal>[\w.]++)"""
)
_IMPORTED_NAME = re.compile(r"(?:^\(?|,)[\s\\]*+([\w.]++|\*)")
# The files that these load are known only at run time. An indented change of `sys.path` may be inside a function.
_DYNAMIC_IMPORT = re.compile(
    r"""\b(?:spec_from_file_location|SourceFileLoader|run_path|run_module|exec)\("""
    r"""|\b(?:import_module|__import__)\(\s*+(?!["'][\w.]++["']\s*+\))"""
    r"""|^[ \t]++(?:sys\.path\.(?:insert|append|extend)|site\.addsitedir)\(""",
    re.MULTILINE,
)
_PATH_LITERAL = re.compile(r"""["']([^"'\n\0]{1,200}\.py)["']""")
_MAX_SEARCHED_DIRECTORIES = 500
# A module that the host program has imported runs the source that it had at that time, until it is reloaded.
_sources_by_module: weakref.WeakKeyDictionary[ModuleType, tuple[object, bytes]] = weakref.WeakKeyDictionary()


def compute_digest(content: bytes) -> str:
    """Return a truncated SHA-256 digest of `content` that does not depend on its line endings."""
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()[:_DIGEST_LENGTH]


def fingerprint_files(
    root_paths: Iterable[Path], search_path: Sequence[str], sources: Sources, *, use_imported: bool = False
) -> Fingerprint:
    """Fingerprint `root_paths` and all local modules that they import, including imports inside functions.

    Args:
        root_paths: The source files to start from.
        search_path: The directories in which imports are resolved. Library directories are ignored.
        sources: The cache through which files are read.
        use_imported: For a module in `sys.modules`, use the source that was first read for it, not the current file.
    """
    pending = [(_get_import_root(path), path) for path in root_paths]
    local_directories = [Path(entry).resolve() for entry in search_path if not is_library_path(entry)]
    digests: dict[Path, tuple[str, str]] = {}  # The relative name and the digest, by real path.
    while pending:
        root, path = pending.pop()
        real_path = path.resolve()
        if real_path in digests:
            continue
        relative_path = path.relative_to(root)
        module = _find_imported_module(relative_path, real_path) if use_imported else None
        source = read_imported_source(module, real_path) if module else read_source(real_path, sources)
        digests[real_path] = relative_path.as_posix(), compute_digest(source)
        text = source.decode(errors="replace")
        if not is_library_path(path) and _DYNAMIC_IMPORT.search(text):
            pending += _iter_dynamic_candidates(root, path.parent, text)
        for parts, is_relative in _iter_imports(text, relative_path.parent.parts):
            is_own_package = is_relative or parts[0] == relative_path.parts[0]
            directories = [root] if is_own_package else _list_candidate_directories(parts[0], local_directories)
            pending += _find_module_files(parts, directories)
    return merge_fingerprints({CODE_PREFIX + name[-_MAX_NAME_LENGTH:]: digest} for name, digest in digests.values())


def merge_fingerprints(fingerprints: Iterable[Mapping[str, str]]) -> Fingerprint:
    """Combine fingerprints into one of bounded size.

    Different files with one name share a digest, and so do all files after the `_MAX_NAMED_FILES` least nested ones.
    """
    digests: dict[str, set[str]] = {}
    for fingerprint in fingerprints:
        for key, digest in fingerprint.items():
            digests.setdefault(key, set()).add(digest)
    for key in sorted(digests, key=lambda key: (key.count("/"), key))[_MAX_NAMED_FILES:]:
        further_digests = {key + digest for digest in digests.pop(key)}
        digests.setdefault(f"{CODE_PREFIX}further files", set()).update(further_digests)
    return {key.encode(errors="replace").decode(): _combine_digests(values) for key, values in sorted(digests.items())}


def _combine_digests(digests: set[str]) -> str:
    sorted_digests = sorted(digests)
    if len(sorted_digests) == 1 and len(sorted_digests[0]) == _DIGEST_LENGTH:
        return sorted_digests[0]
    return compute_digest(ascii(sorted_digests).encode())


def extract_fingerprint(details: Mapping[str, Any]) -> Fingerprint:
    """Return the entries of a seat's `details` that form its fingerprint."""
    return {key: value for key, value in details.items() if key.startswith(CODE_PREFIX)}


def list_changed_files(expected: Mapping[str, str], actual: Mapping[str, str]) -> list[str]:
    """Return the sorted names of the files that were added, removed or edited between two fingerprints."""
    keys = sorted(key for key in expected.keys() | actual.keys() if expected.get(key) != actual.get(key))
    return [key.removeprefix(CODE_PREFIX) for key in keys]


def _get_import_root(path: Path) -> Path:
    """Return the directory that holds the file's top-level package."""
    return next(directory for directory in path.parents if not (directory / "__init__.py").is_file())


def _find_imported_module(relative_path: Path, real_path: Path) -> ModuleType | None:
    module = active_scopes.get_host_module(".".join(relative_path.with_suffix("").parts).removesuffix(".__init__"))
    location = get_module_location(module)
    return module if location and Path(location).resolve() == real_path else None


def read_imported_source(module: ModuleType, path: Path) -> bytes:
    """Return the content that `path` had at the first call since `module` was imported or reloaded."""
    if module not in _sources_by_module or _sources_by_module[module][0] is not module.__spec__:
        _sources_by_module[module] = module.__spec__, path.read_bytes()
    return _sources_by_module[module][1]


def _iter_imports(source: str, package: tuple[str, ...]) -> Iterator[tuple[list[str], bool]]:
    """Yield the parts of each dotted name that may be a module, and whether it was written as a relative import."""
    for match in _IMPORT.finditer(source.replace("\r\n", "\n")):
        parent = match["parent"] or ""
        level = len(parent) - len(parent.lstrip("."))
        prefix = [*package[: len(package) + 1 - level]] if level else []
        names = [match["literal"]] if match["literal"] else _IMPORTED_NAME.findall(re.sub("#.*", "", match["names"]))
        for name in names:
            if parts := [*prefix, *filter(None, f"{parent}.{name}".split("."))]:
                yield parts, level > 0


def _iter_dynamic_candidates(root: Path, directory: Path, source: str) -> Iterator[tuple[Path, Path]]:
    """Yield the import root and the path of each file that a dynamic import in `source` may load.

    These are the Python files that `source` names, and all those under `directory` except the main script.
    """
    for name in _PATH_LITERAL.findall(source):
        for path in (directory / name, Path.cwd() / name):
            if os.path.isfile(path) and directory not in path.resolve().parents:
                yield path.parent, path
    main_path = Path(getattr(sys.modules["__main__"], "__file__", "")).resolve()
    for parent, directory_names, file_names in itertools.islice(directory.walk(), _MAX_SEARCHED_DIRECTORIES):
        is_environment = "pyvenv.cfg" in file_names or "conda-meta" in directory_names
        directory_names[:] = sorted(
            name
            for name in directory_names
            if name[0] != "." and name not in ("__pycache__", "node_modules") and not is_environment
        )
        paths = (parent / name for name in file_names if name.endswith(".py"))
        yield from ((root, path) for path in paths if path != main_path and os.path.isfile(path))


def _list_candidate_directories(top_name: str, local_directories: list[Path]) -> list[Path]:
    module = active_scopes.get_host_module(top_name)
    if is_loaded_library(top_name, module):
        return []
    # An editable install may be found by an import hook, and not through the search path.
    location = getattr(module, "__dict__", {}).get("__file__")
    return [*local_directories, _get_import_root(Path(location))] if location else local_directories


def _find_module_files(parts: list[str], directories: list[Path]) -> list[tuple[Path, Path]]:
    """Return the directory and path of each file that importing `parts` executes, from the first matching directory."""
    for directory in directories:
        stems = [directory.joinpath(*parts[:length]) for length in range(1, len(parts) + 1)]
        candidates = (path for stem in stems for path in (stem / "__init__.py", stem.with_name(f"{stem.name}.py")))
        if paths := [path for path in candidates if os.path.isfile(path)]:
            return [(directory, path) for path in paths]
    return []
