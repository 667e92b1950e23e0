"""Writes a file or directory under a temporary name and then renames it, so that no reader sees a partial result.

The rename is atomic with respect to other processes. Nothing here calls `fsync`: a caller whose result must survive a
power failure flushes it before the block ends.
"""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def write_file_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a file that replaces `path` if the block succeeds.

    The temporary path is in a new hidden directory that only its owner can read, so this is safe in a directory that
    other programs use. That directory is always removed, with any side files that the block created in it.

    Args:
        path: The destination, whose directory must exist. If it is a symbolic link, the link's target is replaced.

    Raises:
        OSError: The directory of `path` is not writable, or `path` is a directory.
    """
    real_path = path.resolve()
    with tempfile.TemporaryDirectory(prefix=".", dir=real_path.parent) as temporary_directory:
        temporary_path = Path(temporary_directory, path.name)
        yield temporary_path
        temporary_path.replace(real_path)


@contextlib.contextmanager
def write_path_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or directory that replaces `path` if the block succeeds.

    The temporary name is fixed, so the output of a failed or killed writer is replaced by the next attempt and does not
    accumulate. The caller must therefore be the only writer of `path`. A leftover directory is removed before the block
    starts; a leftover file is the caller's to overwrite.

    Args:
        path: The destination. Missing parent directories are created, and a directory at `path` is deleted.
    """
    temporary_path = path.with_name(f".draft-{path.name}")
    path.parent.mkdir(parents=True, exist_ok=True)
    shutil.rmtree(temporary_path, ignore_errors=True)
    yield temporary_path
    shutil.rmtree(path, ignore_errors=True)
    temporary_path.replace(path)


def write_bytes_atomically(path: Path, content: bytes) -> None:
    """Write `content` to `path` with `write_path_atomically`."""
    with write_path_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)
