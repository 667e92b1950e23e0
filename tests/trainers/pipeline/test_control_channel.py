import contextlib
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from speedrun import SpeedRunError
from tests.support.processes import wait_until
from trainers import load_recipe, train
from trainers.config.launcher_environment import ProcessPlacement, count_local_processes, hide_launcher_variables
from trainers.pipeline import control_channel
from trainers.pipeline.control_channel import ControlChannel, Hello, accept_channels, connect_to_main_process
from trainers.pipeline.worker_group import open_worker_group, serve_main_process
from trainers.run_directory import RunDirectory

MAIN_PLACEMENT = ProcessPlacement(0, 2, 0, 2, "127.0.0.1", 29500)
OTHER_PLACEMENT = MAIN_PLACEMENT._replace(rank=1, local_rank=1)


@pytest.fixture
def directory(tmp_path):
    return RunDirectory(tmp_path / "run")


@pytest.fixture
def executor():
    with ThreadPoolExecutor() as thread_pool:
        yield thread_pool


def test_error_of_the_main_process_reaches_the_other_process(directory, executor):
    future = executor.submit(serve_main_process, OTHER_PLACEMENT, directory)
    with pytest.raises(SpeedRunError), open_worker_group(MAIN_PLACEMENT, directory):
        raise SpeedRunError("no such model")
    with pytest.raises(SpeedRunError, match=r"rank 0 on \S+ stopped the run: no such model"):
        future.result()
    assert list(directory.path.iterdir()) == []


def test_exit_of_the_main_process_is_reported(directory, executor):
    future = executor.submit(serve_main_process, OTHER_PLACEMENT, directory)
    with open_worker_group(MAIN_PLACEMENT, directory):
        pass
    with pytest.raises(SpeedRunError, match=r"rank 0 on \S+ has exited"):
        future.result()


def test_processes_without_a_shared_run_directory_time_out(directory, executor, tmp_path, monkeypatch):
    monkeypatch.setattr(control_channel, "JOIN_TIMEOUT_SECONDS", 0.2)
    future = executor.submit(serve_main_process, OTHER_PLACEMENT, RunDirectory(tmp_path / "other"))
    with pytest.raises(SpeedRunError, match=r"ranks \[1\] did not connect"), accept_channels(MAIN_PLACEMENT, directory):
        pass
    with pytest.raises(SpeedRunError, match="other is on a file system that every node shares"):
        future.result()


def test_connection_without_the_secret_is_closed_and_takes_no_rank(directory, executor):
    def connect_twice():
        (endpoint_path,) = wait_until(lambda: list(directory.path.glob(".*.json")))
        assert endpoint_path.stat().st_mode & 0o777 == 0o600
        connection = socket.create_connection(("127.0.0.1", json.loads(endpoint_path.read_text())["port"]))
        with contextlib.closing(ControlChannel(connection)) as channel:
            channel.send(Hello("wrong", 1, "intruder"))
            with pytest.raises(SpeedRunError, match="has exited"):
                channel.receive()
        connect_to_main_process(OTHER_PLACEMENT, directory).close()

    future = executor.submit(connect_twice)
    with accept_channels(MAIN_PLACEMENT, directory) as channels:
        assert [channel.peer_name for channel in channels] == [f"rank 1 on {socket.gethostname()}"]
    future.result()


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"RANK": ""}, "RANK is empty or not set"),
        ({"RANK": "2"}, "must be less than WORLD_SIZE"),
        ({"WORLD_SIZE": "two"}, "WORLD_SIZE is 'two'"),
        ({"WORLD_SIZE": "7"}, "must be a multiple of processes"),
        ({"ACCELERATE_USE_FSDP": "true"}, "holds the whole model"),
    ],
)
def test_invalid_launcher_environment_is_rejected(variables, message, directory, monkeypatch):
    for name, value in (MAIN_PLACEMENT.to_environment() | variables).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(SpeedRunError, match=message):
        train("cpu", directory.path)
    assert not directory.path.exists()


def test_local_process_count_is_known_while_the_launcher_variables_are_hidden(monkeypatch):
    recipe = load_recipe("cpu", {"processes": 2})
    for name, value in MAIN_PLACEMENT._replace(local_world_size=1).to_environment().items():
        monkeypatch.setenv(name, value)
    with hide_launcher_variables():
        assert count_local_processes(recipe) == 1
