"""Defines the fault injectors.

Each takes a `FaultTrial` and returns the number of faults that it injected. It fails an assertion if data was lost.
"""

import contextlib
import functools
import resource
import shutil
import sqlite3
import subprocess
import time
from pathlib import Path
from random import Random
from typing import NamedTuple

from actors.transport.connection import ClockConnection
from actors.transport.remote_connection import RemoteClockConnection
from replay.log.events import FORMAT_VERSION
from tests.faults.forked_command import ForkedCommand
from tests.support.logs import export_jsonl
from tests.support.processes import EXAMPLE_AGENTS_PATH
from tests.support.wire_client import find_free_port

AGENT = f"{EXAMPLE_AGENTS_PATH}:chatty"
SHORT_RUN_OPTIONS = ("--episodes", 6, "--batch", 2, "--seed", 1)
# The command line of each workload, without --log.
WORKLOADS = {
    "run": ("run", "--agent", AGENT, "--episodes", 150, "--batch", 8, "--seed", 1),
    "scripted": ("run", "--episodes", 600, "--batch", 16, "--seed", 1),
    "eval": ("eval", "--agent", AGENT, "--agent", "random", "--episodes", 8, "--batch", 5, "--regret", 0, "--seed", 1),
    "short": ("run", "--agent", AGENT, *SHORT_RUN_OPTIONS),
}
MESSAGE_FAULT_WEIGHTS = {"none": 97, "delay": 1, "reorder": 0.5, "duplicate": 1, "drop": 0.5}
SQLITE_PAGE_BYTES = 4096


class Reference(NamedTuple):
    """The log and the JSONL export of a workload that ran without faults."""

    log_path: Path
    export: bytes


class FaultTrial(NamedTuple):
    """The inputs of one call of a fault injector. `references` is keyed by workload."""

    rng: Random
    directory: Path
    references: dict[str, Reference]

    @property
    def log_path(self):
        return self.directory / "log.db"

    def start_or_resume(self, workload, log_path=None, setup=None):
        """Start a workload as a user would: with --resume, unless the log contains no run."""
        log_path = log_path or self.log_path
        error_line = ForkedCommand("show", log_path, "--episode", 0, "--run", 0).wait_for_error() or ""
        is_empty = "no log at" in error_line or "the log has 0" in error_line
        resume_flags = [] if is_empty else ["--resume"]
        return ForkedCommand(*WORKLOADS[workload], "--log", log_path, *resume_flags, setup=setup)

    def finish_and_compare(self, workload, log_path=None):
        """Run a workload to its end, and assert that its log is valid and has the reference export."""
        log_path = log_path or self.log_path
        self.start_or_resume(workload, log_path).assert_success()
        ForkedCommand("verify", log_path).assert_success()
        assert export_jsonl(log_path) == self.references[workload].export


def kill_writer(trial):
    """Send SIGKILL to a run up to 10 times, and resume it each time."""
    workload = trial.rng.choice(["run", "scripted", "eval"])
    kill_count = 0
    while kill_count < 10:
        command = trial.start_or_resume(workload)
        time.sleep(trial.rng.uniform(0, 0.15))
        if not command.kill():
            break
        kill_count += 1
        if trial.log_path.exists():
            ForkedCommand("verify", trial.log_path).assert_success()
    trial.finish_and_compare(workload)
    return kill_count


def copy_without_journal(trial):
    """Copy a killed run's log without its journal. The copy must be rejected, or resume to the same episodes."""
    command = trial.start_or_resume("run")
    while command.is_running and not trial.log_path.exists():
        time.sleep(0.002)
    time.sleep(trial.rng.uniform(0, 0.6))
    if not command.kill():
        return 0
    copy_path = Path(shutil.copy(trial.log_path, trial.directory / "copy.db"))
    if ForkedCommand("verify", copy_path).wait_for_error() is None:
        trial.finish_and_compare("run", copy_path)
    trial.finish_and_compare("run")
    return 1


def _create_faulty_channel(deliver, rng, fault_log_path):
    """Return a function that passes a message to `deliver` with random faults, and logs one line per fault."""
    reordered_messages = []

    def transmit(message):
        (fault,) = rng.choices(list(MESSAGE_FAULT_WEIGHTS), list(MESSAGE_FAULT_WEIGHTS.values()))
        if fault != "none":
            with fault_log_path.open("a") as file:
                file.write(f"{fault}\n")
        if fault == "delay":
            time.sleep(0.05)
        copy_count = {"reorder": 0, "drop": 0, "duplicate": 2}.get(fault, 1)
        for outgoing_message in [message] * copy_count + reordered_messages:
            deliver(outgoing_message)
        reordered_messages.clear()
        if fault == "reorder":
            reordered_messages.append(message)

    return transmit


def _inject_message_faults(rng, fault_log_path):
    """Patch this process's connections to delay, reorder, duplicate or drop some of the sent and received messages."""
    original_poll = ClockConnection.poll
    original_send = ClockConnection._send
    inbox = []
    receive_with_faults = _create_faulty_channel(inbox.append, rng, fault_log_path)
    send_with_faults = _create_faulty_channel(lambda arguments: original_send(*arguments), rng, fault_log_path)

    def poll(connection):
        while not inbox and (message := original_poll(connection)) is not None:
            receive_with_faults(message)
        return inbox.pop(0) if inbox else None

    ClockConnection.poll = poll
    RemoteClockConnection._send = lambda *arguments: send_with_faults(arguments)


def disrupt_messages(trial):
    """Disrupt a remote seat's messages. With --max-missed 1, a lost message stops the run and is not scored."""
    fault_log_path = trial.directory / "faults"
    fault_log_path.touch()
    hosting_flags = "--secret-file", trial.directory / "secret", "--bind", f"127.0.0.1:{find_free_port()}"
    timeout_flags = "--deadline", 0.5, "--max-missed", 1, "--wait", 2
    invite_command = ForkedCommand("host", "--invites-only", *hosting_flags)
    invite_command.assert_success()
    invite = invite_command.read_stdout().strip()
    for _ in range(50):
        resume_flags = ["--resume"] if trial.log_path.exists() else []
        host = ForkedCommand(
            "host", *SHORT_RUN_OPTIONS, *hosting_flags, *timeout_flags, "--log", trial.log_path, *resume_flags
        )
        setup = functools.partial(_inject_message_faults, Random(trial.rng.random()), fault_log_path)
        client = ForkedCommand("join", invite, "--agent", AGENT, "--wait", 1.5, setup=setup)
        host_error = host.wait_for_error()
        client.wait_for_error()
        if host_error is None:
            assert export_jsonl(trial.log_path) == trial.references["short"].export
            return len(fault_log_path.read_text().splitlines())
    raise AssertionError("the run did not complete in 50 attempts")


@contextlib.contextmanager
def _create_small_disk(directory, size_kib):
    """Mount a small file system at `directory`, and yield the `setup` argument for commands that write to it.

    Without permission to mount, `setup` limits the file size instead. The files remain in `directory` afterwards.
    """
    directory.mkdir()
    mount_command = ["mount", "-t", "tmpfs", "-o", f"size={size_kib}k", "none", directory]
    if subprocess.run(mount_command, capture_output=True).returncode:
        max_file_bytes = size_kib * 512
        yield lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes))
    else:
        yield None
        copy_directory = directory.with_name("moved")
        shutil.copytree(directory, copy_directory)
        subprocess.run(["umount", directory], check=True)
        copy_directory.replace(directory)


def fill_disk(trial):
    """Make a run and an export fail for lack of space. The run must resume, and the export must leave no file."""
    workload = trial.rng.choice(["run", "scripted"])
    disk_directory = trial.directory / "disk"
    log_path = disk_directory / "log.db"
    output_path = disk_directory / "rows.jsonl"
    with _create_small_disk(disk_directory, trial.rng.randrange(4, 300, 4)) as setup:
        assert trial.start_or_resume(workload, log_path, setup).wait_for_error()
        reference_path = trial.references[workload].log_path
        assert ForkedCommand("export", reference_path, "--out", output_path, setup=setup).wait_for_error()
    assert not output_path.exists()
    trial.finish_and_compare(workload, log_path)
    return 2


def start_second_writer(trial):
    first_writer = trial.start_or_resume("run")
    time.sleep(trial.rng.uniform(0, 0.1))
    second_writer = ForkedCommand(*WORKLOADS["run"], "--log", trial.log_path, "--resume")
    for error_line in filter(None, [first_writer.wait_for_error(), second_writer.wait_for_error()]):
        assert any(text in error_line for text in ("another run is writing", "no log at", "no run")), error_line
    trial.finish_and_compare("run")
    return 1


def read_while_writing(trial):
    writer = trial.start_or_resume("run")
    output_path = trial.directory / "rows.jsonl"
    read_count = 0
    while writer.is_running:
        if trial.log_path.exists():
            verifier = ForkedCommand("verify", trial.log_path)
            exporter = ForkedCommand("export", trial.log_path, "--out", output_path)
            verifier.assert_success()
            exporter.assert_success()
            assert trial.references["run"].export.startswith(output_path.read_bytes())
            read_count += 2
    writer.assert_success()
    trial.finish_and_compare("run")
    return read_count


def _read_damaged_log(trial, content):
    """Run each command on a log with `content`, and return the error lines of `verify` and `export`.

    Each command must succeed or print an error line. A successful export must equal the reference, and a rejected file
    must not be modified.
    """
    log_path = trial.log_path
    output_path = trial.directory / "rows.jsonl"
    log_path.write_bytes(content)
    verify_error = ForkedCommand("verify", log_path).wait_for_error()
    export_error = ForkedCommand("export", log_path, "--out", output_path).wait_for_error()
    if export_error:
        assert verify_error, "verify accepted a log that cannot be exported"
    else:
        assert output_path.read_bytes() == trial.references["short"].export
    ForkedCommand("show", log_path, "--episode", 3).wait_for_error()
    if content:
        ForkedCommand(*WORKLOADS["short"], "--log", log_path, "--resume").wait_for_error()
    if verify_error:
        assert log_path.read_bytes() == content
    return verify_error, export_error


def truncate_log(trial):
    content = trial.references["short"].log_path.read_bytes()
    arbitrary_length = trial.rng.randrange(len(content))
    page_aligned_length = SQLITE_PAGE_BYTES * trial.rng.randrange(len(content) // SQLITE_PAGE_BYTES)
    _read_damaged_log(trial, content[: trial.rng.choice([arbitrary_length, page_aligned_length])])
    return 1


def flip_bit(trial):
    content = bytearray(trial.references["short"].log_path.read_bytes())
    offset = trial.rng.choice([offset for offset, byte in enumerate(content) if byte])
    content[offset] ^= 1 << trial.rng.randrange(8)
    _read_damaged_log(trial, content)
    return 1


def replace_with_other_file(trial):
    database_path = trial.directory / "other.db"
    with contextlib.closing(sqlite3.connect(database_path)) as database:
        database.execute("CREATE TABLE events (a)")
    contents = [trial.rng.randbytes(trial.rng.randrange(1, 9000)), b"a,b\r\n1,2\r\n", database_path.read_bytes()]
    for error_line in _read_damaged_log(trial, trial.rng.choice(contents)):
        assert "not a SpeedRun log" in error_line
    return 1


def set_newer_format(trial):
    copy_path = Path(shutil.copy(trial.references["short"].log_path, trial.directory / "newer.db"))
    with contextlib.closing(sqlite3.connect(copy_path)) as database:
        database.execute(f"PRAGMA user_version = {trial.rng.randrange(FORMAT_VERSION + 1, 99)}")
    for error_line in _read_damaged_log(trial, copy_path.read_bytes()):
        assert "upgrade" in error_line
    return 1


# The number of faults of each injector at --fraction 1.
FAULT_COUNTS = {
    kill_writer: 200,
    copy_without_journal: 40,
    disrupt_messages: 100,
    fill_disk: 40,
    start_second_writer: 20,
    read_while_writing: 40,
    truncate_log: 50,
    flip_bit: 200,
    replace_with_other_file: 10,
    set_newer_format: 5,
}
