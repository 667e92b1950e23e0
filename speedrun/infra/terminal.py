"""Terminal output that the commands share. Results go to standard output, and progress goes to standard error."""

import contextlib
import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TextIO

import msgspec

# Receives the amount of work that is done, and the total amount.
type ProgressCallback = Callable[[int, int], object]

_PROGRESS_INTERVAL_SECONDS = 10
_STDOUT_DESCRIPTOR = 1
_STDERR_DESCRIPTOR = 2
# Control characters, line separators, bidirectional formatting characters and lone surrogates.
_CONTROL_CHARACTER = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_control_characters(text: str) -> str:
    """Return `text` as one line in which a terminal finds no control sequence to interpret."""
    return _CONTROL_CHARACTER.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def print_result(result: object, lines: Iterable[str], as_json: bool) -> None:
    """Print `result` as JSON if `as_json` is true, and otherwise `lines` with their control characters escaped."""
    if as_json:
        print(msgspec.json.encode(result).decode())
    else:
        print("\n".join(map(escape_control_characters, lines)))


@contextlib.contextmanager
def redirect_stdout_to_stderr() -> Iterator[TextIO]:
    """Send what agents and libraries print, even from C code, to standard error.

    Yields:
        A stream that writes to the original standard output.
    """
    sys.stdout.flush()
    with open(os.dup(_STDOUT_DESCRIPTOR), "w", buffering=1) as original_stdout, contextlib.redirect_stdout(sys.stderr):
        os.dup2(_STDERR_DESCRIPTOR, _STDOUT_DESCRIPTOR)
        try:
            yield original_stdout
        finally:
            os.dup2(original_stdout.fileno(), _STDOUT_DESCRIPTOR)


@contextlib.contextmanager
def progress_bar(description: str) -> Iterator[ProgressCallback]:
    """Show progress on standard error: a bar on a terminal, and otherwise at most one line every 10 seconds.

    Yields:
        A callback that takes the completed count and the total count.
    """
    if not sys.stderr.isatty():
        last_print_time = time.monotonic()

        def print_progress(completed: int, total: int) -> None:
            nonlocal last_print_time
            if time.monotonic() - last_print_time > _PROGRESS_INTERVAL_SECONDS:
                last_print_time = time.monotonic()
                print(f"{description}: {completed:,} of {total:,}", file=sys.stderr, flush=True)

        yield print_progress
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True) as progress:
        task_id = progress.add_task(description, total=None)
        yield lambda completed, total: progress.update(task_id, completed=completed, total=total)
