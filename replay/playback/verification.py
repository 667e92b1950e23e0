"""Verifies a log by replaying all its events in order."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from msgspec import Struct

from replay.errors import LogError
from replay.log.abandonment import classify_unfinished_batches
from replay.log.agent_names import build_short_names
from replay.log.events import EpisodesEnded, EpisodesStarted, RoundPlayed, RunEnded, RunResumed, RunStarted, StepPlayed
from replay.log.file_reader import EventRecord, LogFileReader
from replay.log.reader import NO_END_STATUS, LogPath, LogReader, Run, ScenarioCache
from replay.playback.forfeits import compute_forfeit_rewards
from replay.playback.replayer import Replayer
from replay.playback.run_summary import Summary, SummaryAccumulator
from speedrun.engine.answers import Answer
from speedrun.infra.terminal import ProgressCallback


class VerificationResult(Struct, frozen=True):
    """The contents of a verified log.

    Attributes:
        events: The number of events.
        episodes: The number of finished episodes.
        unfinished_episodes: The number of episodes that were started but not finished.
        abandoned_episodes: The number of unfinished episodes that are scored as forfeits.
        runs_without_end: The number of runs that are in progress or were killed.
        runs: The summary of each run, in log order.
    """

    events: int
    episodes: int
    unfinished_episodes: int
    abandoned_episodes: int
    runs_without_end: int
    runs: list[Summary]


class RunVerifier:
    """Verifies the events of one run, one at a time.

    Attributes:
        header: The run's header.
        accumulator: The rewards and counters of the processed events.
        replayer: The replayer of the batch in progress, or None between batches.
        status: The run's status after the processed events.
    """

    def __init__(self, start: EventRecord[RunStarted], scenario_cache: ScenarioCache) -> None:
        self.header = start.event
        self._parameters_array = scenario_cache.get_parameters_array(start)
        self.accumulator = SummaryAccumulator(len(self.header.seats))
        self.replayer: Replayer | None = None
        self.status: str = NO_END_STATUS
        self._pending_rounds: list[list[Answer | None]] = []

    @property
    def is_final(self) -> bool:
        """Whether no further event can belong to the run. An environment's run cannot be resumed."""
        return self.status == "complete" or (self.header.open_ended and self.status != NO_END_STATUS)

    def process_record(self, record: EventRecord[Any]) -> None:
        """Replay the run's next event.

        Raises:
            LogError: The event is out of order, or differs from the replay.
        """
        is_running = self.status == NO_END_STATUS
        replayer = self.replayer
        match record.event:
            case StepPlayed(answers=answers, talk=talk) if is_running and replayer:
                if talk[: len(self._pending_rounds)] != self._pending_rounds:
                    raise record.create_error("the step's talk differs from its round_played events")
                self._pending_rounds = []
                replayer.apply_deal(record)
                self.accumulator.add_step(replayer.resolve_step(record), answers, talk)
            case RoundPlayed() if is_running and replayer and self._is_next_round(record.event, replayer):
                self._pending_rounds.append([answer and answer.remove_prompts() for answer in record.event.answers])
            case EpisodesStarted(first_episode=self.accumulator.episode_count) if is_running and not replayer:
                self.replayer = Replayer(self.header, self._parameters_array, record)
            case EpisodesEnded() if is_running and replayer:
                replayer.check_batch_end(record)
                self.accumulator.end_episodes(replayer.episodes.total_rewards)
                self.replayer = None
            case RunEnded(status=status) if is_running:
                if status == "complete" and self._has_missing_episodes():
                    raise record.create_error(
                        f"the run is marked complete, but only {self.accumulator.episode_count} of "
                        f"{self.header.episodes} episodes were played"
                    )
                self.status = status
            case RunResumed() if self.status != "complete":
                self.status = NO_END_STATUS
            case _:
                raise record.create_order_error()

    def _is_next_round(self, event: RoundPlayed, replayer: Replayer) -> bool:
        return (
            event.episode_range == replayer.episode_range
            and event.step == replayer.episodes.steps_played + 1
            and len(event.answers) == len(self.header.seats)
            and len(self._pending_rounds) + 1 < self.header.scenario.turns_per_step
        )

    def _has_missing_episodes(self) -> bool:
        if self.header.open_ended:  # An environment may be closed immediately after a reset.
            return self.replayer is not None and self.replayer.episodes.steps_played > 0
        return self.accumulator.episode_count != self.header.episodes


class _VerifiedRun(NamedTuple):
    """The result of a `RunVerifier`, without the memory of its replayer."""

    accumulator: SummaryAccumulator
    status: str
    unfinished_episode_count: int


def verify_run(run: Run) -> RunVerifier:
    """Replay all events of `run`, and return the verifier in its final state."""
    verifier = RunVerifier(run.start, run.scenario_cache)
    # The unary plus makes SQLite scan by sequence number instead of using the index on `run`.
    for record in run.file.iter_records("+run = ?", run.start.file_run_index, after_seq=run.start.seq):
        verifier.process_record(record)
    return verifier


def _verify_file(file: LogFileReader, on_event: Callable[[], None]) -> Iterator[RunVerifier]:
    """Replay all events of `file`, and yield each run's verifier as soon as no further event can belong to it."""
    open_verifiers: dict[int, RunVerifier] = {}
    scenario_cache = None
    run_count = 0
    for record in file.iter_records():
        run_index = record.file_run_index
        if isinstance(record.event, RunStarted) and run_index == run_count:
            scenario_cache = ScenarioCache.from_header(record.event, scenario_cache)
            open_verifiers[run_index] = RunVerifier(record, scenario_cache)
            run_count += 1
        elif verifier := open_verifiers.get(run_index):
            verifier.process_record(record)
            if verifier.is_final:
                yield open_verifiers.pop(run_index)
        else:
            raise record.create_order_error()
        on_event()
    yield from open_verifiers.values()
    file.check_index_integrity()


def verify(log: LogPath, *, progress: ProgressCallback | None = None) -> VerificationResult:
    """Check every event of a log against its checksum and against a replay from the seed.

    The log may have a writer. A run without an end is reported in the result and is not an error.

    Args:
        log: A log file, or a directory of log files.
        progress: Called after each event with the number of verified events and the total number of events.

    Returns:
        The counts of events and episodes, and a summary of each run.

    Raises:
        LogError: The log is missing or damaged, or differs from the replay. The message names the first invalid event.
    """
    verified_runs: dict[str, _VerifiedRun] = {}
    event_count = 0

    def count_event() -> None:
        nonlocal event_count
        event_count += 1
        if progress:
            progress(event_count, total_event_count)

    with LogReader(log) as reader:
        files = reader.list_files()
        if not files:
            raise LogError(f"no log in the directory {log}")
        total_event_count = sum(file.count_events() for file in files)
        for file in files:
            for verifier in _verify_file(file, count_event):
                unfinished_count = len(verifier.replayer.episode_range) if verifier.replayer else 0
                verified_runs[verifier.header.run_id] = _VerifiedRun(
                    verifier.accumulator, verifier.status, unfinished_count
                )
        # `read_runs` also rejects a truncated file, and a run that occurs in two files.
        summaries = list(_summarize_runs(reader.read_runs(), verified_runs))
    return VerificationResult(
        events=event_count,
        episodes=sum(summary.episodes for summary in summaries),
        unfinished_episodes=sum(run.unfinished_episode_count for run in verified_runs.values()),
        abandoned_episodes=sum(max(seat.abandoned_episodes for seat in summary.seats) for summary in summaries),
        runs_without_end=sum(summary.status == NO_END_STATUS for summary in summaries),
        runs=summaries,
    )


def _summarize_runs(runs: Sequence[Run], verified_runs: Mapping[str, _VerifiedRun]) -> Iterator[Summary]:
    """Yield the summary of each verified run.

    `runs` was read after the verification, so it can contain later events if the log has a writer.
    """
    names = build_short_names(run.header for run in runs)
    abandoning_seats = classify_unfinished_batches(runs).abandoning_seats
    for run in runs:
        if run.header.run_id not in verified_runs:
            continue
        accumulator, status, unfinished_count = verified_runs[run.header.run_id]
        has_same_unfinished_batch = unfinished_count > 0 and accumulator.episode_count == run.finished_episode_count
        forfeits = {}
        if has_same_unfinished_batch and run.index in abandoning_seats:
            rewards = compute_forfeit_rewards(run)
            forfeits = {seat: rewards[:, seat] for seat in abandoning_seats[run.index]}
        yield accumulator.build_summary(run.header, status, names, forfeits)
