"""Starts Python child processes that exit with their parent and return their errors to it.

The parent writes requests to the child's standard input, one per line, where no other user can read them. The child
exits when that pipe closes, so it does not outlive the parent even after `kill -9`. The child's standard output goes to
the parent's standard error. Before it exits, the child appends its result to a file whose path it reads from an
environment variable, which also works if a launcher such as `torch.distributed.run` runs between the two.

The parent calls `start_child_process` from blocking code or `run_child_process` from async code. The child calls
`run_child_main`.
"""

import contextlib
import os
import queue
import secrets
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Self

import anyio
import msgspec
from msgspec import Struct

from speedrun.errors import AgentError, SpeedRunError

_RESULT_PATH_VARIABLE = "SPEEDRUN_CHILD_RESULT_FILE"
_STDIN_DESCRIPTOR = 0
_STDERR_DESCRIPTOR = 2
# A child that is still running this long after its standard input was closed is killed.
_TRAINER_EXIT_TIMEOUT_SECONDS = 20
_ACTOR_EXIT_TIMEOUT_SECONDS = 3
# TRL reports each trainer's model architecture and hardware to the Hub, whose client reads this variable on import.
_TRAINER_DEFAULT_ENVIRONMENT = {"HF_HUB_DISABLE_TELEMETRY": "1"}


class SerializedError(Struct, frozen=True):
    """An error that is sent from one process to another.

    Attributes:
        message: The error's text.
        notes: The error's `__notes__`, which hold the traceback of a user's code.
    """

    message: str
    notes: list[str]

    @classmethod
    def from_error(cls, error: Exception) -> Self:
        """Copy the message and the notes of `error`, replacing characters that UTF-8 cannot encode."""
        texts = [str(error), *getattr(error, "__notes__", ())]
        message, *notes = (text.encode(errors="replace").decode() for text in texts)
        return cls(message, notes)

    def to_error(self, error_type: type[SpeedRunError] = AgentError) -> SpeedRunError:
        """Return an exception of `error_type` that has this message and these notes."""
        error = error_type(self.message)
        for note in self.notes:
            error.add_note(note)
        return error


class ChildProcess:
    """The parent's handle of a process that `start_child_process` has started."""

    def __init__(self, name: str, process: subprocess.Popen[bytes], result_path: Path) -> None:
        self._name = name
        self._process = process
        self._result_path = result_path

    def send(self, request: bytes) -> None:
        """Send one request, which must not contain a newline."""
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError):  # The child has exited, and `raise_if_failed` reports the cause.
            self._process.stdin.write(request + b"\n")

    def has_succeeded(self) -> bool:
        """Return whether the child has exited with status 0. This does not block."""
        return self._process.poll() == 0

    def raise_if_error_reported(self) -> None:
        """Raise the `SpeedRunError` that the child's main function has raised, even if the child is still exiting."""
        for error in _read_results(self._result_path):
            if error is not None:
                raise error.to_error(SpeedRunError)

    def raise_if_failed(self) -> None:
        """Raise the child's error as a `SpeedRunError` if it has exited with a nonzero status. This does not block."""
        exit_status = self._process.poll()
        if not exit_status:
            return
        self.raise_if_error_reported()
        if exit_status < 0:
            cause = f"killed by signal {-exit_status}, possibly because memory ran out"
        else:
            cause = "its error is printed above"
        raise SpeedRunError(
            f"{self._name} failed ({cause}); run the same command again to resume from the last checkpoint"
        )

    def wait(self) -> None:
        """Block until the child exits, then call `raise_if_failed`."""
        self._process.wait()
        self.raise_if_failed()


@contextlib.contextmanager
def start_child_process(
    name: str, arguments: Sequence[object], environment: Mapping[str, str]
) -> Iterator[ChildProcess]:
    """Start a process of a training run, and stop it when the context exits.

    Args:
        name: The process's name in error messages.
        arguments: The Python interpreter's arguments, such as `["-m", "trainers.pipeline.worker"]`.
        environment: The child's environment variables.
    """
    with _reserve_result_path() as result_path:
        process = subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=_STDERR_DESCRIPTOR,
            env={
                **_TRAINER_DEFAULT_ENVIRONMENT,
                **environment,
                _RESULT_PATH_VARIABLE: str(result_path),
                # A user's `trainers` or `actors` in the working directory must not shadow SpeedRun's packages.
                "PYTHONSAFEPATH": "1",
            },
            process_group=0,  # Only the parent receives Ctrl-C.
        )
        assert process.stdin is not None
        try:
            yield ChildProcess(name, process, result_path)
        finally:
            process.stdin.close()
            try:
                process.wait(_TRAINER_EXIT_TIMEOUT_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()


async def run_child_process(name: str, module_name: str, request: bytes) -> None:
    """Run an actor's process until it exits. Cancellation stops the process and waits for it.

    Args:
        name: The actor's name in error messages.
        module_name: The module to run. It inherits this process's `sys.path`, so it can import the same agents.
        request: The only request, which must not contain a newline.

    Raises:
        AgentError: The child raised a `SpeedRunError`, or exited before `run_child_main` returned.
    """
    python_path = os.pathsep.join(map(os.path.abspath, sys.path))
    with _reserve_result_path() as result_path:
        process = await anyio.open_process(
            [sys.executable, "-P", "-m", module_name],
            stdin=subprocess.PIPE,
            stdout=_STDERR_DESCRIPTOR,
            stderr=None,
            env=os.environ | {"PYTHONPATH": python_path, _RESULT_PATH_VARIABLE: str(result_path)},
            start_new_session=True,  # Only the parent receives Ctrl-C.
        )
        assert process.stdin is not None
        try:
            with contextlib.suppress(anyio.BrokenResourceError):
                await process.stdin.send(request + b"\n")
            await process.wait()
        finally:
            with anyio.move_on_after(_ACTOR_EXIT_TIMEOUT_SECONDS, shield=True):
                await process.stdin.aclose()
                await process.wait()
            with anyio.CancelScope(shield=True):
                if process.returncode is None:
                    process.kill()
                await process.aclose()
        results = _read_results(result_path)
    if not results:  # Even with exit code 0, because an agent can call `os._exit(0)`.
        raise AgentError(f"the process of {name} died (exit code {process.returncode})")
    if results[0] is not None:
        raise results[0].to_error()


def run_child_main(handle_requests: Callable[[Iterator[bytes]], None], *, exit_immediately: bool = True) -> None:
    """Run the main function of a child process, and return its result to the parent.

    Args:
        handle_requests: The main function. It receives the parent's requests as a blocking iterator. If it raises a
            `SpeedRunError`, the process exits with status 1 and the parent raises that error.
        exit_immediately: Whether the process exits without cleanup when the parent closes the pipe or dies. If False,
            the iterator ends, and `handle_requests` must return by itself; see `wait_for_parent_disconnect`.
    """
    result_path = os.environ[_RESULT_PATH_VARIABLE]
    requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
    disconnect_event = threading.Event()

    def read_requests() -> None:
        with open(_STDIN_DESCRIPTOR, "rb", buffering=0, closefd=False) as pipe:
            for line in pipe:
                requests.put(line)
        if exit_immediately:
            os._exit(0)  # Logs and checkpoints are consistent at all times.
        disconnect_event.set()
        requests.put(None)

    threading.Thread(target=read_requests, daemon=True).start()
    serialized_error = None
    try:
        handle_requests(iter(requests.get, None))
    except SpeedRunError as error:
        serialized_error = SerializedError.from_error(error)
    if not disconnect_event.is_set():  # Otherwise nobody would read or delete the file.
        _append_result(result_path, serialized_error)
    if serialized_error is not None:
        sys.exit(1)


async def wait_for_parent_disconnect() -> None:
    """Wait, in a child that has read its last request, until the parent closes the pipe or dies."""
    await anyio.wait_readable(_STDIN_DESCRIPTOR)


@contextlib.contextmanager
def _reserve_result_path() -> Iterator[Path]:
    """Yield an unguessable path. Only the child creates the file, so a parent that is killed leaves nothing behind."""
    path = Path(tempfile.gettempdir(), f"speedrun-{secrets.token_hex(16)}.jsonl")
    try:
        yield path
    finally:
        path.unlink(missing_ok=True)


def _append_result(path: str, error: SerializedError | None) -> None:
    """Append one JSON line. The processes of a distributed trainer share the file."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    with open(descriptor, "wb", buffering=0) as file:
        file.write(msgspec.json.encode(error) + b"\n")


def _read_results(path: Path) -> list[SerializedError | None]:
    """Return an error, or None for success, for each process that has reached the end of `run_child_main`."""
    if not path.exists():
        return []
    return msgspec.json.Decoder(SerializedError | None).decode_lines(path.read_bytes())
