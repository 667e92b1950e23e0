"""Yields the rows of a log while it is being written."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from replay.log.agent_names import add_version_suffixes, build_short_names, iter_agent_names, shorten_names
from replay.log.events import EpisodesEnded, EpisodesStarted, RunEnded, RunStarted, StepPlayed
from replay.log.file_reader import EventRecord, LogFileReader
from replay.log.reader import LogPath, LogReader, ScenarioCache
from replay.log.writer_lock import has_writer
from replay.playback.replayer import ReplayArrays
from replay.playback.talk_columns import build_talk_columns
from replay.playback.verification import RunVerifier
from replay.tabular.step_table import RunLabels, StepRow, build_step_table, convert_table_to_rows
from speedrun.observations.conversation import ConversationBatch

_POLL_INTERVAL_SECONDS = 0.05


@dataclass
class _FollowedRun:
    """A run that can still receive events.

    Attributes:
        verifier: The run's replay state.
        index: The value of the `run` column.
        episode_offset: The episode number of the run's first episode.
        numbered_episode_count: This run's contribution to the episode offset of the next new run.
    """

    verifier: RunVerifier
    index: int
    episode_offset: int
    numbered_episode_count: int


class _LogFollower:
    """Replays each event of a log once, and retains only the runs that can still receive events."""

    def __init__(self, reader: LogReader) -> None:
        runs = reader.read_runs()
        self._reader = reader
        # A run that is already in the log has the same numbers as in an export. Later runs continue from them.
        self._initial_runs = {run.header.run_id: run for run in runs}
        self.run_count = len(runs)
        self._episode_count = sum(run.finished_episode_count for run in runs)
        self._agent_names = {name for run in runs for name in iter_agent_names(run.header)}
        self._short_names = dict(build_short_names(run.header for run in runs))
        self._open_runs: dict[tuple[Path, int], _FollowedRun] = {}
        self._last_seq_by_file: dict[LogFileReader, int] = {}
        self._scenario_cache: ScenarioCache | None = None

    def read_new_rows(self) -> Iterator[list[StepRow]]:
        """Yield a list of rows for each event that no earlier call has read. It is empty unless the event is a step."""
        for file in self._reader.list_files():
            for record in file.iter_records(after_seq=self._last_seq_by_file.get(file, 0)):
                self._last_seq_by_file[file] = record.seq
                yield self._process_record(record)

    def _process_record(self, record: EventRecord[Any]) -> list[StepRow]:
        run_key = record.path, record.file_run_index
        event = record.event
        run = self._open_runs.get(run_key)
        if run is None:
            if not isinstance(event, RunStarted):
                raise record.create_order_error()
            self._open_runs[run_key] = self._start_run(record)
            return []
        run.verifier.process_record(record)
        header = run.verifier.header
        match event:
            case StepPlayed():
                return self._build_rows(run, event)
            case EpisodesEnded():
                self._set_numbered_episode_count(run, max(run.numbered_episode_count, event.episode_range.stop))
            case EpisodesStarted() if header.open_ended and header.seats[0].remote:
                # A server's sessions overlap, so an episode reserves its number before it has finished.
                self._set_numbered_episode_count(run, max(run.numbered_episode_count, event.episode_range.stop))
            case RunEnded() if run.verifier.is_final:
                self._set_numbered_episode_count(run, run.verifier.accumulator.episode_count)
                del self._open_runs[run_key]
        return []

    def _start_run(self, start: EventRecord[RunStarted]) -> _FollowedRun:
        header = start.event
        self._scenario_cache = ScenarioCache.from_header(header, self._scenario_cache)
        verifier = RunVerifier(start, self._scenario_cache)
        if run := self._initial_runs.pop(header.run_id, None):
            return _FollowedRun(verifier, run.index, run.episode_offset, run.finished_episode_count)
        if new_names := set(iter_agent_names(header)).difference(self._agent_names):
            self._agent_names |= new_names
            self._short_names |= shorten_names(self._agent_names)
        add_version_suffixes(self._short_names, header)
        self.run_count += 1
        return _FollowedRun(verifier, self.run_count - 1, self._episode_count, numbered_episode_count=0)

    def _set_numbered_episode_count(self, run: _FollowedRun, episode_count: int) -> None:
        self._episode_count += episode_count - run.numbered_episode_count
        run.numbered_episode_count = episode_count

    def _build_rows(self, run: _FollowedRun, step: StepPlayed) -> list[StepRow]:
        replayer = run.verifier.replayer
        assert replayer is not None
        episodes = replayer.episodes
        talk = [build_talk_columns(episodes, step, 0)] if isinstance(episodes, ConversationBatch) else []
        arrays = ReplayArrays(
            replayer.seat_profiles, episodes.state.deal[None], episodes.outcomes[None], episodes.state.trust[None], talk
        )
        labels = RunLabels(run.index, run.episode_offset, self._short_names)
        return convert_table_to_rows(build_step_table(run.verifier.header, labels, [step], arrays, step.episode_range))


def _iter_live_rows(path: Path, idle_timeout: float | None) -> Iterator[StepRow]:
    timeout_seconds = math.inf if idle_timeout is None else idle_timeout
    last_event_time = time.monotonic()
    while not path.exists() or (path.is_file() and not path.stat().st_size):
        if time.monotonic() - last_event_time > timeout_seconds:
            break
        time.sleep(_POLL_INTERVAL_SECONDS)
    with LogReader(path) as reader:
        follower = _LogFollower(reader)
        while True:
            # The locks are checked before reading, so that the last events of an exiting writer are read too.
            is_last_read = idle_timeout is None and not any(has_writer(file.path) for file in reader.list_files())
            is_idle = True
            for rows in follower.read_new_rows():
                yield from rows
                last_event_time = time.monotonic()
                is_idle = False
            if is_idle:
                if (is_last_read and follower.run_count) or time.monotonic() - last_event_time > timeout_seconds:
                    return
                time.sleep(_POLL_INTERVAL_SECONDS)


def follow(log: LogPath, *, idle_timeout: float | None = None) -> Iterator[StepRow]:
    """Iterate over the rows of a log from its first step, and yield each new step as soon as it is committed.

    The iterator waits for the log to be created. Rows are in log order, so the episodes of a batch are interleaved, and
    episodes that never finish are included. `run` and `episode` together identify an episode.

    Args:
        log: A log file, or a directory of log files. A relative path is resolved when this function is called.
        idle_timeout: The number of seconds without a new event after which the iteration ends. By default it ends when
            no process is writing the log.

    Returns:
        An iterator of one dictionary per seat and step, with the export's columns as keys.

    Raises:
        LogError: During the iteration, if the log is damaged or does not exist after `idle_timeout` seconds.
    """
    return _iter_live_rows(Path(log).expanduser().absolute(), idle_timeout)
