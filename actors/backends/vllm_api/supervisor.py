"""The parent process of a vLLM server, which stops all of the server's processes when its own parent is gone.

Usage: `python -m actors.backends.vllm_api.supervisor`, through `start_child_process`, with one `ServerCommand` as JSON.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator

import msgspec
from msgspec import Struct

from actors.errors import ModelError
from actors.infra.child_process import run_child_main

_POLL_INTERVAL_SECONDS = 0.1
_SHUTDOWN_TIMEOUT_SECONDS = 15


class ServerCommand(Struct, frozen=True):
    """The server to run.

    Attributes:
        model_name: The model's name in error messages.
        arguments: The arguments of the Python interpreter.
        socket_directory: A directory to create for this user alone and to delete afterward, or None.
    """

    model_name: str
    arguments: list[str]
    socket_directory: str | None


def _supervise_server(requests: Iterator[bytes]) -> None:
    request = next(requests, None)
    if request is None:
        return
    command = msgspec.json.decode(request, type=ServerCommand)
    stop_event = threading.Event()

    def wait_for_disconnect() -> None:
        next(requests, None)
        stop_event.set()

    threading.Thread(target=wait_for_disconnect, daemon=True).start()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    with contextlib.ExitStack() as exit_stack:
        if command.socket_directory:
            os.mkdir(command.socket_directory, 0o700)
            exit_stack.callback(shutil.rmtree, command.socket_directory, ignore_errors=True)
        server = subprocess.Popen([sys.executable, *command.arguments], stdin=subprocess.DEVNULL, process_group=0)
        exit_stack.callback(_stop_process_group, server)
        while not stop_event.wait(_POLL_INTERVAL_SECONDS):
            if server.poll() is not None:
                raise ModelError(
                    f"vLLM exited with status {server.returncode} while it ran {command.model_name}; its error is "
                    "printed above, and VLLM_LOGGING_LEVEL=INFO prints more"
                )


def _stop_process_group(leader: subprocess.Popen[bytes]) -> None:
    """Let the server stop its engine, and then kill any process that remains."""
    leader.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        leader.wait(_SHUTDOWN_TIMEOUT_SECONDS)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(leader.pid, signal.SIGKILL)
    leader.wait()


if __name__ == "__main__":
    run_child_main(_supervise_server, exit_immediately=False)
