"""Tests how a child process receives requests, returns errors and exits with its parent."""

import os
import tempfile

import anyio
import pytest

from actors.infra.child_process import SerializedError, run_child_process, start_child_process
from speedrun.errors import AgentError, SpeedRunError

CHILD_SOURCE = """
import os
from pathlib import Path

import anyio

from actors.infra.child_process import run_child_main, wait_for_parent_disconnect
from speedrun.errors import SpeedRunError


def handle_requests(requests):
    command, _, argument = next(requests).decode().strip().partition(" ")
    if command == "raise":
        error = SpeedRunError(argument)
        error.add_note("a traceback")
        raise error
    if command == "kill":
        os.kill(os.getpid(), 9)
    if command == "wait":
        Path(argument).write_text("started")
        anyio.run(wait_for_parent_disconnect)
        Path(argument).write_text("cleaned up")


run_child_main(handle_requests, exit_immediately="EXIT_IMMEDIATELY" in os.environ)
"""


@pytest.fixture(autouse=True)
def child_path(tmp_path, monkeypatch):
    """Return the path of the importable module `example_child`, and check that no result file is left behind."""
    path = tmp_path / "example_child.py"
    path.write_text(CHILD_SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    temporary_directory = tmp_path / "temporary"
    temporary_directory.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary_directory))
    yield path
    assert not list(temporary_directory.iterdir())


def start_example_child(child_path):
    return start_child_process("the child", [child_path], os.environ | {"EXIT_IMMEDIATELY": "1"})


def test_blocking_parent_raises_the_childs_error_with_its_notes(child_path):
    with start_example_child(child_path) as child, pytest.raises(SpeedRunError) as error_info:
        child.send(b"raise bad input")
        child.wait()
    assert (str(error_info.value), error_info.value.__notes__) == ("bad input", ["a traceback"])


def test_blocking_parent_reports_the_signal_that_killed_the_child(child_path):
    with start_example_child(child_path) as child, pytest.raises(SpeedRunError, match=r"the child failed .* signal 9"):
        child.send(b"kill")
        child.wait()


def test_idle_child_exits_successfully_when_the_parent_closes_the_pipe(child_path):
    with start_example_child(child_path) as child:
        pass
    child.wait()  # This would raise if the child had been killed after the timeout.


async def test_async_parent_raises_the_childs_error_as_agent_error():
    with pytest.raises(AgentError) as error_info:
        await run_child_process("seat 1", "example_child", b"raise bad input")
    assert (str(error_info.value), error_info.value.__notes__) == ("bad input", ["a traceback"])


async def test_cancelling_the_async_parent_lets_the_child_clean_up(tmp_path):
    status_path = tmp_path / "status"
    async with anyio.create_task_group() as task_group:
        task_group.start_soon(run_child_process, "seat 1", "example_child", f"wait {status_path}".encode())
        while not status_path.exists():
            await anyio.sleep(0.01)
        task_group.cancel_scope.cancel()
    assert status_path.read_text() == "cleaned up"


def test_serialized_error_replaces_lone_surrogates():
    assert SerializedError.from_error(SpeedRunError("no file \udc80")).message == "no file ?"
