"""Reads logs. A log is a file or a directory of files, which contain runs, which contain batches of episodes."""

import contextlib
import dataclasses
import functools
import math
import operator
import os
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final, Literal, NamedTuple, Self

import msgspec
import numpy as np
from msgspec.structs import replace

from replay.errors import LogError, NotALogError
from replay.log.events import (
    EpisodesEnded,
    EpisodesStarted,
    RoundPlayed,
    RunEnded,
    RunResumed,
    RunStarted,
    RunStatus,
    SeatAssignment,
    StepPlayed,
)
from replay.log.file_reader import EventRecord, LogFileReader
from speedrun.config.scenario import Scenario
from speedrun.constants import RULES_VERSION
from speedrun.engine.parameters import build_parameters
from speedrun.engine.state import Array

type LogPath = str | os.PathLike[str]
type LogPaths = LogPath | Sequence[LogPath]

# The status of a run that is in progress or was killed. It appears in JSON output.
NO_END_STATUS: Final = "no end"
_AUXILIARY_FILE_SUFFIXES = ("-wal", "-shm", "-journal")
_LOG_SUFFIXES = (".db", ".sqlite", ".sqlite3")


class ScenarioCache:
    """A scenario with lazily computed values that depend only on it.

    A server logs one run per episode, so consecutive runs with the same scenario share one instance.
    """

    def __init__(self, scenario: Scenario) -> None:
        self.scenario = scenario

    @classmethod
    def from_header(cls, header: RunStarted, previous: Self | None) -> Self:
        """Return `previous` if it holds the scenario of `header`, and otherwise a new cache."""
        if previous and previous._encoded_scenario == msgspec.msgpack.encode(header.scenario):
            return previous
        return cls(header.scenario)

    @functools.cached_property
    def _encoded_scenario(self) -> bytes:
        """The cache key. Unlike `==` on scenarios, it depends on the order of the cards and pools."""
        return msgspec.msgpack.encode(self.scenario)

    @functools.cached_property
    def public_scenario(self) -> Scenario:
        """The scenario without its pools, as a seat receives it."""
        return self.scenario.copy_without_pools()

    @functools.cached_property
    def _parameters_array(self) -> Array:
        return build_parameters(self.scenario)

    def get_parameters_array(self, start: EventRecord[RunStarted]) -> Array:
        """Return the parameters for replaying the run that begins with `start`.

        Raises:
            LogError: The run was played with a different rules version.
        """
        rules_version = start.event.rules_version
        if rules_version != RULES_VERSION:
            raise start.create_error(
                f"the run was played with rules version {rules_version}, but this release has version {RULES_VERSION}"
            )
        return self._parameters_array


@dataclass(frozen=True, slots=True)
class Run:
    """A run as it was when the log was read. Its batches are read on demand.

    Attributes:
        file: The file that contains the run.
        start: The run's first event.
        scenario_cache: The values computed from the run's scenario.
        lifecycle_events: The run's events that belong to no batch, in order.
        index: The run's index among the runs of all files that are read together.
        episode_offset: The number of finished episodes in the preceding runs.
        finished_episode_count: The number of finished episodes in this run.
        log_index: The index of the run's log among the logs passed to `open_runs`.
    """

    file: LogFileReader
    start: EventRecord[RunStarted]
    scenario_cache: ScenarioCache
    lifecycle_events: Sequence[RunStarted | RunResumed | RunEnded]
    index: int
    episode_offset: int
    finished_episode_count: int
    log_index: int = 0

    @property
    def header(self) -> RunStarted:
        """The event that started the run."""
        return self.start.event

    @property
    def end(self) -> RunEnded | None:
        """The event that ended the run, or None if the run is in progress or was killed."""
        last_event = self.lifecycle_events[-1]
        return last_event if isinstance(last_event, RunEnded) else None

    @property
    def status(self) -> RunStatus | Literal["no end"]:
        """The logged status, or `NO_END_STATUS`."""
        end = self.end
        return end.status if end else NO_END_STATUS

    @property
    def seat_history(self) -> list[list[SeatAssignment]]:
        """The seat assignments at the start, and after each resume that changed the code of a seat."""
        return [event.seats for event in self.lifecycle_events if not isinstance(event, RunEnded) and event.seats]

    @property
    def parameters_array(self) -> Array:
        """The parameters for compiled code. Raises `LogError` if the run has a different rules version."""
        return self.scenario_cache.get_parameters_array(self.start)

    @property
    def public_scenario(self) -> Scenario:
        """The scenario without its pools, as a seat receives it."""
        return self.scenario_cache.public_scenario

    def count_unlogged_tokens(self) -> int:
        """Return the sum of `RunEnded.unlogged_tokens` over every end of this run."""
        return sum(event.unlogged_tokens for event in self.lifecycle_events if isinstance(event, RunEnded))

    def find_batch_start(self, episode: int) -> int | None:
        """Return the first episode of the last batch that starts at or before `episode`, or None if there is none."""
        sql = "SELECT max(first_episode) FROM events WHERE run = ? AND first_episode <= ?"
        clamped_episode = int(min(max(episode, -1), self.header.episodes))  # SQLite integers have 64 bits.
        first_episode: int | None = self.file.query(sql, self.start.file_run_index, clamped_episode)[0][0]
        return first_episode

    def read_batch(self, episode: int, last_step: float = math.inf, cached_batch: Batch | None = None) -> Batch:
        """Read the batch that contains an episode.

        Args:
            episode: The episode's index in this run.
            last_step: The step after which no event is read.
            cached_batch: An earlier result. If it is the same batch, its steps are reused, including any after
                `last_step`.

        Raises:
            LogError: The run has no such episode, or an event of the batch is damaged or out of order.
        """
        records: list[EventRecord[Any]] = []
        if cached_batch and cached_batch.run is self and episode in cached_batch.episode_range:
            records = [cached_batch.start, *cached_batch.steps]
        records += self.file.iter_records(
            "run = ? AND first_episode = ? AND kind != 'round_played'",
            self.start.file_run_index,
            self.find_batch_start(episode),
            after_seq=records[-1].seq if records else 0,
            limit=max(1 + max(last_step, 0) - len(records), 0),
        )
        if not records or episode not in records[0].event.episode_range:
            raise LogError(f"{self.file.path}: run {self.header.run_id} has no episode {episode}")
        start, *steps = records
        end = steps.pop() if steps and isinstance(steps[-1].event, EpisodesEnded) else None
        if not isinstance(start.event, EpisodesStarted):
            raise start.create_order_error()
        for step in steps:
            if not isinstance(step.event, StepPlayed):
                raise step.create_order_error()
        return Batch(self, start, steps, end)

    def iter_finished_batches(self, first_episode: int = 0) -> Iterator[Batch]:
        """Yield the finished batches in order, starting with the one that contains `first_episode`."""
        episode = first_episode
        while episode < self.finished_episode_count:
            batch = self.read_batch(episode)
            if batch.end is None:
                raise batch.start.create_error("the batch has no episodes_ended event, but a later batch has one")
            yield batch
            episode = batch.episode_range.stop

    def read_total_rewards(self) -> Array:
        """Read the logged total rewards of the finished episodes, with shape [episode, seat], without replaying."""
        ends = self.file.iter_records("run = ? AND kind = 'episodes_ended'", self.start.file_run_index)
        total_rewards = np.frombuffer(b"".join(end.event.total_rewards for end in ends))
        shape = self.finished_episode_count, len(self.header.seats)
        expected_count = math.prod(shape)
        if len(total_rewards) < expected_count:
            raise self.start.create_error("some finished episodes of the run have no total rewards")
        return total_rewards[:expected_count].reshape(shape)


class Batch(NamedTuple):
    """The logged events of episodes that were played together.

    Attributes:
        run: The run that contains the batch.
        start: The batch's first event.
        steps: The steps that were read, in order.
        end: The batch's last event, or None if the batch is unfinished or was not read to its end.
    """

    run: Run
    start: EventRecord[EpisodesStarted]
    steps: list[EventRecord[StepPlayed]]
    end: EventRecord[EpisodesEnded] | None

    @property
    def episode_range(self) -> range:
        """The indices, within the run, of the batch's episodes."""
        return self.start.event.episode_range

    def read_pending_rounds(self) -> list[RoundPlayed]:
        """Read the logged talk rounds of the step that follows `steps`, which the batch has not finished."""
        records = self.run.file.iter_records(
            "run = ? AND first_episode = ? AND kind = 'round_played'",
            self.start.file_run_index,
            self.episode_range.start,
            after_seq=(self.steps[-1] if self.steps else self.start).seq,
        )
        return [record.event for record in records]

    def get_row_slice(self, episode: int) -> slice:
        """Return the slice that selects `episode`, an index within the run, from the batch's arrays."""
        row = episode - self.episode_range.start
        return slice(row, row + 1)


class LogReader:
    """Reads a log file, or the log files of a directory in order of name.

    Each call sees all events that have been committed by then. `close()`, the end of a `with` block and garbage
    collection each close the files. The constructor raises `LogError` if the path does not exist.
    """

    def __init__(self, path: LogPath) -> None:
        self.path = Path(path).expanduser().absolute()
        self._files: dict[Path, LogFileReader] = {}
        self.close = weakref.finalize(self, _close_files, self._files)
        if not self.path.exists():
            raise LogError(f"no log at {self.path}")

    def list_files(self) -> list[LogFileReader]:
        """Return a reader for each log file.

        In a directory, a file that is not a log is skipped unless its suffix is `.db`, `.sqlite` or `.sqlite3`.
        """
        if not self.path.is_dir():
            return [self._open_file(self.path)]
        files = []
        for path in sorted(self.path.iterdir()):
            if path.is_file() and not path.name.startswith(".") and not path.name.endswith(_AUXILIARY_FILE_SUFFIXES):
                try:
                    files.append(self._open_file(path))
                except NotALogError:
                    if path.suffix.lower() in _LOG_SUFFIXES:
                        raise
        return files

    def _open_file(self, path: Path) -> LogFileReader:
        if path not in self._files:
            self._files[path] = LogFileReader(path)
        return self._files[path]

    def read_runs(self) -> list[Run]:
        """Read the runs of all files, in order.

        Raises:
            LogError: A file is damaged or truncated, or two runs have the same ID.
        """
        runs_by_id: dict[str, Run] = {}
        run = None
        for file in self.list_files():
            file.check_not_truncated()
            for file_run_index in range(file.count_runs()):
                run = _read_run(file, file_run_index, previous_run=run)
                run_id = run.header.run_id
                if run_id in runs_by_id:
                    raise LogError(
                        f"{runs_by_id[run_id].file.path} and {file.path} both contain run {run_id}. "
                        "Remove one of the copies."
                    )
                runs_by_id[run_id] = run
        return list(runs_by_id.values())

    def find_episode(self, episode: int, run_index: int | None = None) -> tuple[Run, int]:
        """Read the runs, and return the result of `locate_episode` for them."""
        return locate_episode(self.read_runs(), episode, run_index)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def locate_episode(runs: Sequence[Run], episode: int, run_index: int | None = None) -> tuple[Run, int]:
    """Return the run that contains an episode, and the episode's index in that run.

    Args:
        runs: All runs of a log.
        episode: The export's episode number or, with `run_index`, the index in that run, which is not validated.
        run_index: The index of the run.

    Raises:
        LogError: There is no such run or, without `run_index`, no such finished episode.
    """
    episode = operator.index(episode)
    if run_index is not None:
        if not 0 <= run_index < len(runs):
            raise LogError(f"no run {run_index}: the log has {len(runs)} runs, numbered from 0")
        return runs[run_index], episode
    for run in runs:
        if 0 <= episode - run.episode_offset < run.finished_episode_count:
            return run, episode - run.episode_offset
    finished_count = sum(run.finished_episode_count for run in runs)
    raise LogError(
        f"no episode {episode}: the log has {finished_count} finished episodes, numbered from 0. "
        "Only speedrun show --run can print an unfinished episode."
    )


@contextlib.contextmanager
def open_runs(logs: LogPaths) -> Iterator[list[Run]]:
    """Open one log or several, and yield their runs. Run and episode numbers continue from one log to the next.

    Raises:
        LogError: A log cannot be read, or two runs have the same ID.
    """
    paths = [logs] if isinstance(logs, str | os.PathLike) else logs
    runs_by_id: dict[str, Run] = {}
    with contextlib.ExitStack() as resources:
        for log_index, path in enumerate(paths):
            run_offset = len(runs_by_id)
            episode_offset = sum(run.finished_episode_count for run in runs_by_id.values())
            for run in resources.enter_context(LogReader(path)).read_runs():
                run_id = run.header.run_id
                if run_id in runs_by_id:
                    raise LogError(
                        f"{run.file.path} contains run {run_id}, which was already given in an earlier log. "
                        "Pass each log only once."
                    )
                runs_by_id[run_id] = dataclasses.replace(
                    run,
                    index=run_offset + run.index,
                    episode_offset=episode_offset + run.episode_offset,
                    log_index=log_index,
                )
        yield list(runs_by_id.values())


def _close_files(files: dict[Path, LogFileReader]) -> None:
    for file in files.values():
        file.close()


def _read_run(file: LogFileReader, file_run_index: int, previous_run: Run | None) -> Run:
    # The status is read before the episode count, so that all episodes of a run that has ended are counted.
    lifecycle_records = list(file.iter_records("run = ? AND first_episode IS NULL", file_run_index))
    if not lifecycle_records or not isinstance(lifecycle_records[0].event, RunStarted):
        raise LogError(f"{file.path}: the run_started event of run {file_run_index} is missing")
    last_batch_ends = file.iter_records(
        "seq = (SELECT seq FROM events WHERE run = ? AND kind = 'episodes_ended' ORDER BY first_episode DESC LIMIT 1)",
        file_run_index,
    )
    finished_count = max((end.event.episode_range.stop for end in last_batch_ends), default=0)
    start, *later_records = lifecycle_records
    header: RunStarted = start.event
    last_record = lifecycle_records[-1]
    if last_record.event == RunEnded("complete") and not header.open_ended and finished_count != header.episodes:
        raise last_record.create_error(
            f"the run is marked complete, but only {finished_count} of {header.episodes} episodes are in the log"
        )
    scenario_cache = ScenarioCache.from_header(header, previous_run.scenario_cache if previous_run else None)
    header = replace(header, scenario=scenario_cache.scenario)  # Equal scenarios are held in memory once.
    return Run(
        file=file,
        start=start._replace(event=header),
        scenario_cache=scenario_cache,
        lifecycle_events=[header, *(record.event for record in later_records)],
        index=previous_run.index + 1 if previous_run else 0,
        episode_offset=previous_run.episode_offset + previous_run.finished_episode_count if previous_run else 0,
        finished_episode_count=finished_count,
    )
