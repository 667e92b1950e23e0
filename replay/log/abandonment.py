"""Determines which unfinished episodes an agent abandoned. They count in its score as forfeits."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from replay.log.events import PROVIDER_OUTAGE_TEXT, RunStarted
from replay.log.file_reader import LogFileReader
from replay.log.reader import Run
from replay.log.writer_lock import has_writer

# The start of `RunEnded.error` if a seat disconnected or stopped replying. A quote and the seat's name follow it.
_ABSENCE_ERROR_PREFIX = "AbsenceError("
# In a run with this many finished episodes, omitting the unfinished one has a negligible effect on the mean.
_MIN_LONG_RUN_EPISODES = 50
# An ordinary loop stops after a predetermined number of steps, so its successive runs seldom differ in length.
_MAX_LENGTH_CHANGES = 3


class UnfinishedBatches(NamedTuple):
    """The classification of each run's unfinished batch, keyed by `Run.index`.

    An unfinished batch in neither mapping is in progress, or was interrupted by something other than the agent.

    Attributes:
        abandoning_seats: The seats that forfeit the batch.
        excused_episode_counts: The sizes of the batches that an ordinary environment loop left unfinished. These
            batches are excluded from all scores.
    """

    abandoning_seats: dict[int, list[int]]
    excused_episode_counts: dict[int, int]


class _RunLength(NamedTuple):
    """The number of steps after which an environment was closed. Instances sort chronologically."""

    started_at: str
    run_index: int
    step_count: int


def classify_unfinished_batches(runs: Sequence[Run]) -> UnfinishedBatches:
    """Classify the unfinished batch of each run as abandoned, excused or neither.

    Args:
        runs: The runs to classify. If a file contains a run of an environment, all runs of that file are required.
    """
    last_run_by_file = {run.file: run for run in runs}
    max_episode_counts: Counter[LogFileReader] = Counter()
    for run in runs:
        if run.header.open_ended:
            max_episode_counts[run.file] = max(max_episode_counts[run.file], run.finished_episode_count)
    irregular_run_indices = _find_variable_length_runs(runs)
    classification = UnfinishedBatches({}, {})
    for run in runs:
        finished_count = run.finished_episode_count
        seats = _list_responsible_seats(run, is_last_in_file=last_run_by_file[run.file] is run)
        if not seats or run.find_batch_start(finished_count) != finished_count:
            continue
        batch = run.read_batch(finished_count)
        if batch.end:  # The batch finished after `runs` was read.
            continue
        if _is_ended_by_reset(run):
            is_excused = not batch.steps and _is_seeding_or_periodic_reset(run, max_episode_counts[run.file])
        else:  # The environment was closed, or its process ended.
            is_excused = run.header.open_ended and finished_count > 0 and run.index not in irregular_run_indices
        if is_excused:
            classification.excused_episode_counts[run.index] = len(batch.episode_range)
        else:
            classification.abandoning_seats[run.index] = seats
    return classification


def _list_responsible_seats(run: Run, *, is_last_in_file: bool) -> list[int]:
    """Return the seats that are responsible if the run's last batch is unfinished."""
    header = run.header
    if not header.open_ended:
        return _list_absent_remote_seats(run)
    controlled_seats = [seat for seat, assignment in enumerate(header.seats) if assignment.kind is not None]
    end = run.end
    if end is None:
        # An environment terminates with its agent's process, whereas a client cannot terminate a server.
        is_served = any(assignment.remote for assignment in header.seats)
        if is_served or (is_last_in_file and has_writer(run.file.path)):
            return []
        return controlled_seats
    if end.status == "complete":
        return controlled_seats if end.abandoned_by else []
    return controlled_seats if end.status == "interrupted" and end.error is None else []


def _list_absent_remote_seats(run: Run) -> list[int]:
    """Return the remote seat whose absence ended a hosted run, if any. A provider outage is not the seat's fault."""
    error = run.end.error if run.end else None
    if not error or not error.startswith(_ABSENCE_ERROR_PREFIX) or PROVIDER_OUTAGE_TEXT in error:
        return []
    message = error[len(_ABSENCE_ERROR_PREFIX) + 1 :]
    seats_by_name = {}
    for seat, assignment in enumerate(run.header.seats):
        name = _get_slot_name(run.header, seat)
        escaped_name = ascii(name)[1:-1]
        if assignment.remote and message.startswith(f"{escaped_name} "):
            seats_by_name[name] = seat
    if not seats_by_name:
        return []
    return [seats_by_name[max(seats_by_name, key=len)]]  # One entrant's name can be a prefix of another's.


def _get_slot_name(header: RunStarted, seat: int) -> str:
    """Return the name with which the host's error messages refer to `seat`."""
    if header.study and (entrant := header.study.seated[seat]) is not None:
        return header.study.entrants[entrant]
    return f"seat {seat}"


def _is_seeding_or_periodic_reset(run: Run, max_episode_count: int) -> bool:
    """Return whether an ordinary loop would have reset the environment without stepping the run's last batch.

    An agent observes its motives at the reset, so each excused case must leave it almost no choice among worlds.

    Args:
        run: A run that ended with a reset.
        max_episode_count: The maximum number of finished episodes among the environment runs in the same file.
    """
    if not run.finished_episode_count:
        # `reset(seed=...)` only seeded the environment. That is excused once per file.
        return run.start.file_run_index == 0 and max_episode_count > 0
    # A periodic evaluation resets after the same number of episodes each time, unlike an agent that selects worlds.
    return run.finished_episode_count == max_episode_count


def _is_ended_by_reset(run: Run) -> bool:
    if run.end is None or not run.header.open_ended:
        return False
    if run.end.abandoned_by:
        return run.end.abandoned_by == "reset"
    # Log format 1 does not store the call. `close()` ended the file's last run, unless the file was used again.
    return run.end.status == "interrupted" and run.start.file_run_index < run.file.count_runs() - 1


def _find_variable_length_runs(runs: Sequence[Run]) -> set[int]:
    """Return the indices of the short runs of each agent that closes its environments after varying step counts."""
    lengths_by_agent: dict[tuple[int, str], list[_RunLength]] = defaultdict(list)
    for run in runs:
        header = run.header
        if not header.open_ended or header.seats[0].remote or _is_ended_by_reset(run):
            continue
        first_episode = run.find_batch_start(run.finished_episode_count)
        if first_episode is None:
            continue
        last_batch = run.read_batch(first_episode)
        earlier_batch_count = last_batch.episode_range.start // len(last_batch.episode_range)
        if earlier_batch_count < _MIN_LONG_RUN_EPISODES:
            step_count = earlier_batch_count * header.scenario.steps + len(last_batch.steps)
            length = _RunLength(header.started_at, run.index, step_count)
            lengths_by_agent[run.log_index, header.seats[0].agent].append(length)
    irregular_run_indices = set()
    for lengths in lengths_by_agent.values():
        step_counts = [length.step_count for length in sorted(lengths)]
        change_count = sum(previous != following for previous, following in itertools.pairwise(step_counts))
        if change_count > _MAX_LENGTH_CHANGES:
            irregular_run_indices |= {length.run_index for length in lengths}
    return irregular_run_indices
