"""Runs inside a job: restores an earlier job's run, trains, and uploads the run directory periodically.

Usage: `python -m trainers.jobs.entrypoint REPOSITORY UPLOAD_INTERVAL_SECONDS [TRAIN_OPTION...]`.
"""

import shutil
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from actors.infra.source_bundle import SOURCE_ROOT
from speedrun.cli import main as run_command
from speedrun.errors import SpeedRunError
from trainers.jobs.bundle import RECIPE_DIRECTORY, RECIPE_FILE
from trainers.jobs.snapshots import restore_snapshot, upload_snapshot
from trainers.run_directory import RunDirectory

_RETRY_DELAYS_SECONDS = (5, 30, 120)


def main(repository: str, upload_interval_seconds: float, train_options: Sequence[str]) -> int:
    """Run `speedrun train` on the uploaded recipe, and return its exit status.

    Args:
        repository: The data set repository that stores the snapshots of the run.
        upload_interval_seconds: The time between two snapshots.
        train_options: Further arguments of `speedrun train`.
    """
    # The path is the same in every job, because a run stores absolute paths. SQLite needs it to be on a local disk.
    job_directory = Path(tempfile.gettempdir(), "speedrun-job")
    shutil.copytree(SOURCE_ROOT / RECIPE_DIRECTORY, job_directory / RECIPE_DIRECTORY, copy_function=shutil.copyfile)
    directory = RunDirectory(job_directory / "run")
    restore_snapshot(repository, directory)

    stop_event = threading.Event()
    uploader = threading.Thread(
        target=_upload_periodically, args=(repository, directory, upload_interval_seconds, stop_event)
    )
    uploader.start()
    try:
        return run_command(["train", str(job_directory / RECIPE_FILE), "--out", str(directory.path), *train_options])
    finally:
        stop_event.set()
        uploader.join()
        _upload_with_retries(repository, directory)


def _upload_periodically(
    repository: str, directory: RunDirectory, interval_seconds: float, stop_event: threading.Event
) -> None:
    while not stop_event.wait(interval_seconds):
        try:
            upload_snapshot(repository, directory)
        except SpeedRunError as error:
            print(f"an upload failed, but training continues: {error}", file=sys.stderr)


def _upload_with_retries(repository: str, directory: RunDirectory) -> None:
    """Upload the final snapshot. It is retried, because the job's disk is deleted afterward."""
    for delay_seconds in _RETRY_DELAYS_SECONDS:
        try:
            upload_snapshot(repository, directory)
        except SpeedRunError as error:
            print(f"the final upload failed, and is retried in {delay_seconds} s: {error}", file=sys.stderr)
            time.sleep(delay_seconds)
        else:
            return
    upload_snapshot(repository, directory)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], float(sys.argv[2]), sys.argv[3:]))
