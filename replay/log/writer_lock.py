"""Detects whether a log has a writer, from the lock file that the writer holds until it exits or is killed."""

import fcntl
from pathlib import Path


def get_lock_path(log_path: Path) -> Path:
    """Return the path of the lock file, `.NAME.lock`, in the directory of the resolved `log_path`."""
    real_path = log_path.resolve()
    return real_path.with_name(f".{real_path.name}.lock")


def has_writer(log_path: Path) -> bool:
    """Return whether a `LogWriter` in any process holds the lock of this log file."""
    try:
        with get_lock_path(log_path).open("rb") as lock_file:
            # The lock is shared, so that concurrent readers do not detect each other as writers.
            fcntl.flock(lock_file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
