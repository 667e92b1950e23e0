"""Logs the episodes of an environment. Each event is written before the environment returns its result."""

import os
import secrets
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from replay.errors import LogError
from replay.log.event_builder import (
    attach_talk,
    build_episodes_ended,
    build_episodes_started,
    build_run_completed,
    build_run_started,
    build_step_played,
)
from replay.log.events import (
    DEAL_CODEC,
    SEAT_PROFILE_CODEC,
    EpisodesStarted,
    Event,
    RoundPlayed,
    RunEnded,
    RunStarted,
    SeatAssignment,
    compute_max_batch_size,
)
from replay.log.writer import LogWriter
from speedrun.constants import MAX_WORLD, Kind
from speedrun.engine.answers import Answer
from speedrun.engine.state import Array
from speedrun.envs.episode_sink import BatchSpec, EpisodeSink, StepTalk
from speedrun.infra.user_code.fingerprints import Fingerprint
from speedrun.infra.validation import has_lone_surrogate


class EventLogSink:
    """An `EpisodeSink` that converts an environment's episodes to log events.

    Batches with consecutive worlds of one seed and pool form one run. Any other reset ends the run, and so does an
    abandoned batch.

    Args:
        write: Called as `write(events, sync)` to append events in one transaction and, with `sync`, flush them to disk.
        seat_assignment: The assignment to log for each seat that the environment's caller controls.

    Attributes:
        has_one_batch_per_run: Whether the last step of a batch also ends its run.
    """

    has_one_batch_per_run = False

    def __init__(self, write: Callable[[list[Event], bool], object], seat_assignment: SeatAssignment) -> None:
        self._write = write
        self._seat_assignment = seat_assignment
        self._run_spec: BatchSpec | None = None  # Its `worlds` are all those that the run has started.
        self._batch_start: EpisodesStarted | None = None  # None between batches.
        self._step_count = 0

    def start_batch(
        self, spec: BatchSpec, seat_profiles: Array, fingerprints_by_seat: Mapping[int, Fingerprint]
    ) -> None:
        """Log the start of a batch, and start a new run unless the batch continues the current one.

        Raises:
            LogError: The batch is larger than a log allows for this scenario.
        """
        batch_size = len(seat_profiles)
        max_batch_size = compute_max_batch_size(spec.scenario)
        if batch_size > max_batch_size:
            raise LogError(
                f"cannot record {batch_size:,} parallel episodes: a log allows at most {max_batch_size:,} per batch "
                "for this scenario. Use fewer environments."
            )
        run_spec = self._run_spec
        events: list[Event] = []
        if run_spec and self._batch_start:
            events.append(RunEnded("interrupted", abandoned_by="reset"))
        elif run_spec and not _is_continuation(spec, run_spec):
            events.append(build_run_completed())
        if run_spec is None or events:
            run_spec = spec
            events.append(self._build_header(spec, fingerprints_by_seat))
        first_episode = spec.worlds.start - run_spec.worlds.start
        packed_seat_profiles = SEAT_PROFILE_CODEC.pack(seat_profiles, compact=True)
        batch_start = build_episodes_started(first_episode, batch_size, packed_seat_profiles)
        self._write([*events, batch_start], False)
        self._run_spec = run_spec._replace(worlds=range(run_spec.worlds.start, spec.worlds.stop))
        self._batch_start = batch_start
        self._step_count = 0

    def record_round(self, answers: Sequence[Answer]) -> None:
        """Log a talk round if a remote seat will observe it. Otherwise the step's event is its only record."""
        assert self._batch_start is not None
        if self._seat_assignment.remote:
            start = self._batch_start
            self._write([RoundPlayed(start.first_episode, start.episodes, self._step_count + 1, list(answers))], False)

    def record_step(
        self,
        deals: Array,
        answers: Sequence[Answer],
        outcomes: Array,
        total_rewards: Array,
        talk: StepTalk | None = None,
    ) -> None:
        """Log a step. The scenario's last step also ends the batch with `total_rewards`, and syncs the log."""
        assert self._run_spec is not None
        assert self._batch_start is not None
        first_episode = self._batch_start.first_episode
        step = self._step_count + 1
        step_event = build_step_played(first_episode, step, DEAL_CODEC.pack(deals, compact=True), answers, outcomes)
        if talk:
            step_event = attach_talk(step_event, [list(turns) for turns in talk.rounds], talk.messages)
        if step < self._run_spec.scenario.steps:
            self._write([step_event], False)
            self._step_count = step
            return
        events: list[Event] = [step_event, build_episodes_ended(first_episode, total_rewards)]
        if self.has_one_batch_per_run:
            self._end_run([*events, build_run_completed()])
        else:
            self._write(events, True)
            self._batch_start = None

    def record_failure(self, error: str) -> None:
        """End the run because of an error that the agent did not cause."""
        # An exception's text may contain a lone surrogate, which the log cannot encode.
        self._end_run([RunEnded("failed", error.encode(errors="backslashreplace").decode())])

    def close(self) -> None:
        """End the current run, if there is one."""
        if self._batch_start is None:
            self._end_run([build_run_completed()])
        else:
            # Training loops reset after each episode, so they usually close during a batch that has no step.
            is_auto_reset = self._step_count == 0 and self._batch_start.first_episode > 0
            self._end_run([RunEnded("complete" if is_auto_reset else "interrupted", abandoned_by="close")])

    def _end_run(self, last_events: list[Event]) -> None:
        has_open_run = self._run_spec is not None
        self._run_spec = None
        self._batch_start = None
        if has_open_run:
            self._write(last_events, True)

    def _build_header(self, spec: BatchSpec, fingerprints_by_seat: Mapping[int, Fingerprint]) -> RunStarted:
        seats = []
        for seat in range(spec.scenario.seats):
            if seat in spec.controlled_seats:
                seats.append(self._seat_assignment)
            else:
                seats.append(SeatAssignment("pool", None, details=fingerprints_by_seat.get(seat, {})))
        return build_run_started(
            scenario=spec.scenario,
            pool=spec.pool,
            seed=str(spec.seed),
            split=spec.split,
            episodes=MAX_WORLD,
            seats=seats,
            first_world=spec.worlds.start,
            open_ended=True,
        )


def _is_continuation(spec: BatchSpec, run_spec: BatchSpec) -> bool:
    """Return whether `spec` has the settings of `run_spec` and starts at its next world."""
    return spec.worlds.start == run_spec.worlds.stop and spec._replace(worlds=run_spec.worlds) == run_spec


@dataclass(frozen=True)
class Recorder:
    """Logs an environment's episodes. Pass it to the environment as `recorder=`.

    The log has the same format as that of `speedrun run`, so `verify`, `export` and `assess` accept it.

    Attributes:
        log: The log file. If it is a directory or ends with a slash, each environment creates its own file there.
            A relative path is resolved against the working directory at the time that the recorder is created.
        agent: The name to log for the seats that the environment's caller controls.

    Raises:
        LogError: `log` is not a valid path, or `agent` is not a non-empty string of valid Unicode.
    """

    log: str | os.PathLike[str]
    agent: str = "learner"
    _absolute_path: Path = field(init=False, repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.agent, str) or not self.agent or has_lone_surrogate(self.agent):
            raise LogError(f"a recorder's agent must be a non-empty string of valid Unicode, not {self.agent!r}")
        try:
            os.fsencode(self.log)
        except TypeError, UnicodeEncodeError:
            raise LogError(f"a recorder's log must be a valid path, not {self.log!r}") from None
        object.__setattr__(self, "_absolute_path", Path(self.log).expanduser().absolute())

    def open(self) -> EpisodeSink:
        """Lock the log and return a sink that writes to it. The environment calls this method.

        Raises:
            LogError: The file is not a log, or has another writer.
        """
        path = self._absolute_path
        if path.is_dir() or os.fspath(self.log).endswith("/"):
            path /= f"{secrets.token_hex(8)}.db"
        return _LogFileSink(LogWriter(path), SeatAssignment(self.agent, Kind.UNKNOWN))


class _LogFileSink:
    """Owns a `LogWriter`, and closes it even if the environment is never closed.

    In a forked process it neither writes nor closes the log, which belongs to the parent.
    """

    def __init__(self, writer: LogWriter, seat_assignment: SeatAssignment) -> None:
        owner_process_id = os.getpid()

        # These functions do not reference `self`, because that would prevent its finalization.
        def write_events(events: list[Event], sync: bool) -> None:
            if os.getpid() == owner_process_id:
                writer.append([writer.compress(event) for event in events], sync=sync)

        def close_log() -> None:
            if os.getpid() == owner_process_id:
                with writer:
                    sink.close()

        sink = EventLogSink(write_events, seat_assignment)
        self.start_batch = sink.start_batch
        self.record_round = sink.record_round
        self.record_step = sink.record_step
        self.record_failure = sink.record_failure
        self._finalizer = weakref.finalize(self, close_log)

    def close(self) -> None:
        """End the run and close the log. Later calls have no effect."""
        self._finalizer()
