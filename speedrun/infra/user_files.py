"""Locates and collects the user's files that agent, prompt and opponent references (`file.py:name`) point to.

A job or a Space receives only the referenced files, all in one directory (`add_user_file`). A Ray cluster also receives
the modules beside them (`list_sibling_modules`).
"""

import re
from pathlib import Path

from speedrun.errors import AgentError, SpeedRunError


def split_file_reference(reference: str) -> tuple[str, str] | None:
    """Return the file name and the attribute path of `file.py:name`, or None for a reference of any other form."""
    file_name, _, attribute_path = reference.rpartition(":")
    return (file_name, attribute_path) if file_name.lower().endswith(".py") else None


def split_label_reference(reference: str) -> tuple[str, str] | None:
    """Return the file name and the label of `file.toml:label`, or None for a reference of any other form."""
    match = re.fullmatch(r"(.+?\.toml):(.+)", reference, re.IGNORECASE)
    return (match[1], match[2]) if match else None


def resolve_user_path(file_name: str, base_directory: Path = Path()) -> Path:
    """Return the real path of `file_name`, which may start with `~` or be relative to `base_directory`."""
    return (base_directory / Path(file_name).expanduser()).resolve()


def find_user_file(file_name: str | Path, error_type: type[SpeedRunError] = AgentError) -> Path:
    """Return the real path of an existing file.

    Raises:
        SpeedRunError: Of `error_type`, if `file_name` is not a file.
    """
    path = Path(file_name).expanduser()
    if not path.is_file():
        raise error_type(f"no file {path}")
    return path.resolve()


def list_sibling_modules(path: Path) -> list[Path]:
    """Return the Python files in the directory of `path`, including `path` itself."""
    return [sibling for sibling in path.parent.glob("*.[pP][yY]") if sibling.is_file()]


def add_user_file(paths_by_name: dict[str, Path], path: Path, error_type: type[SpeedRunError]) -> str:
    """Add `path` to a set of files that are copied into one directory.

    Args:
        paths_by_name: The source path of each file collected so far, by its name in that directory.
        path: The absolute path of the file to add. It may be in `paths_by_name` already.
        error_type: The exception class to raise.

    Returns:
        The name of the file in that directory.

    Raises:
        SpeedRunError: Of `error_type`, if `path` is not a file or another collected file has the same name.
    """
    find_user_file(path, error_type)
    existing_path = paths_by_name.setdefault(path.name, path)
    if existing_path != path:
        raise error_type(f"{path} and {existing_path} have the same file name and cannot both be sent; rename one")
    return path.name
