"""Builds tables of logged episodes, with one row per seat and step.

The tables contain no run IDs or timestamps, so two runs with the same seed and answers have identical rows.
"""

import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypedDict, cast, get_args, get_origin

import numpy as np

from replay.log.agent_names import ShortNames, build_short_names, get_versioned_name
from replay.log.events import RunStarted, StepPlayed
from replay.log.reader import Batch, LogPath, LogReader, Run, locate_episode
from replay.playback.replayer import ReplayArrays, replay_to_arrays
from replay.playback.run_summary import REFUSED_REASON, is_refused
from replay.playback.talk_columns import TALK_COLUMNS, TalkRow, create_talk_columns
from replay.tabular.reply_columns import NO_REPLY_COLUMNS, ReplyColumns
from speedrun.constants import ACTION_ERROR_REASONS, CONTEXTS, KINDS_BY_NAME, LOCATIONS, SIGNALS, STRATEGIES, Split
from speedrun.engine.state import MAX_TRUST, Array

_TARGET_ROWS_PER_TABLE = 16_384
_TARGET_PROMPT_ROWS_PER_TABLE = 2048
_MIN_EPISODES_PER_TABLE = 16


class StepRow(TalkRow):
    """What one seat did in one step. The keys are the export's columns, in order, and then those of `TalkRow`.

    Attributes:
        run: The run's index in the log.
        episode: The episode number, which starts at 0 and continues through all runs of the log.
        step: The step number, starting at 1.
        seat: The seat index, starting at 0.
        agent: The agent's short name or, for a seat that the pool filled, the sampled opponent.
        pool: The name of the opponent pool.
        weights: The seat's motive weights for money, health and social capital.
        context: The step's context.
        card: The name of the active card, if any.
        card_real: Whether the card is real and not a rumour.
        locked_out: Whether the seat was locked out in this step.
        reply: The raw text reply, if the agent sent one.
        location: The location as played, after an unplayable move was replaced.
        strategy: The strategy as played.
        offer: The offer as played, after it was clamped.
        signal: The signal as played.
        unplayable: The reason that the move was unplayable, or None.
        payoff: The payoffs in money, health and social capital.
        utility: The utility of the payoffs for this seat's motives.
        paid: The number of tokens that the seat paid.
        tokens: The seat's tokens after the step.
        trust: The seat's trust in each seat after the step, from 0 to 1.
        reward: The sum of the reward components, whose keys start with `r_`.
    """

    run: int
    episode: int
    step: int
    seat: int
    agent: str
    pool: str
    weights: list[float]
    context: str
    card: str | None
    card_real: bool
    locked_out: bool
    reply: str | None
    location: str
    strategy: str
    offer: int
    signal: str
    unplayable: str | None
    payoff: list[float]
    utility: float
    paid: int
    tokens: int
    trust: list[float]
    r_format: float
    r_validity: float
    r_access: float
    r_utility: float
    r_antihack: float
    r_risk: float
    r_signal_consistency: float
    reward: float


class RunEpisodeRecord(TypedDict):
    """One episode of a run.

    Attributes:
        run: The run's index in the log.
        run_id: The run's unique identifier.
        index: The episode's index in the run.
        seed: The run's seed, as a decimal string.
        split: The run's split.
        pool: The name of the opponent pool.
        finished: Whether the episode reached its last step.
        rows: The episode's rows, ordered by step and seat.
    """

    run: int
    run_id: str
    index: int
    seed: str
    split: Split
    pool: str
    finished: bool
    rows: list[StepRow]


class EpisodeRecord(RunEpisodeRecord):
    """The result of `read_episode`.

    Attributes:
        episode: The episode number that was requested.
    """

    episode: int


def _get_column_type(annotation: type) -> type:
    """Return `list` for `list[float]`, `str` for `str | None`, and any plain type unchanged."""
    if get_origin(annotation) is list:
        return list
    union_members: tuple[type, ...] = get_args(annotation)
    return union_members[0] if union_members else annotation


STEP_COLUMNS = {
    name: _get_column_type(annotation)
    for name, annotation in StepRow.__annotations__.items()
    if name not in TALK_COLUMNS
}
# Maps each name in `STEP_COLUMNS` to its values. A `list` column is a two-dimensional array.
type StepTable = dict[str, Array]


class RunLabels(NamedTuple):
    """The values in a run's rows that depend on the other runs of its log.

    Attributes:
        run_index: The run's index in the log.
        episode_offset: The episode number of the run's first episode.
        names: The short agent names.
    """

    run_index: int
    episode_offset: int
    names: ShortNames


def build_batch_table(
    batch: Batch, rows: slice, names: ShortNames, reply_columns: ReplyColumns = NO_REPLY_COLUMNS
) -> StepTable:
    """Replay the episodes in `rows` of `batch`, and return their table with the selected `reply_columns`."""
    labels = RunLabels(batch.run.index, batch.run.episode_offset, names)
    steps = [record.event for record in batch.steps]
    episode_range = batch.episode_range[rows]
    table = build_step_table(batch.run.header, labels, steps, replay_to_arrays(batch, rows), episode_range)
    if reply_columns.has_talk and "messages" not in table:
        table |= create_talk_columns(table["run"].shape)
    return table | reply_columns.build_columns(
        steps, rows, (len(episode_range), len(steps), len(batch.run.header.seats))
    )


def build_step_table(
    header: RunStarted, labels: RunLabels, steps: Sequence[StepPlayed], arrays: ReplayArrays, episode_range: range
) -> StepTable:
    """Build the table of some steps of some episodes, ordered by episode, step and seat.

    Args:
        header: The run's header.
        labels: The run's numbers and agent names.
        steps: The logged steps.
        arrays: The replay of those steps for the episodes in `episode_range`.
        episode_range: The indices of the episodes within the run.
    """
    # Each array is broadcastable to the shape [episode, step, seat].
    seat_profiles = arrays.seat_profiles[:, None]
    deals = arrays.deals.T[:, :, None]
    outcomes = arrays.outcomes.swapaxes(0, 1)
    seats = np.arange(len(header.seats))
    replies, unplayable_reasons = _build_reply_columns(steps, outcomes["fault"], episode_range)

    # The other columns are the outcome fields of the same name.
    derived_columns = {
        "run": np.array(labels.run_index),
        "episode": labels.episode_offset + np.array(episode_range)[:, None, None],
        "step": deals["step"],
        "seat": seats,
        "agent": _build_agent_column(header, labels.names, seat_profiles["kind"]),
        "pool": np.array(header.pool, object),
        "weights": seat_profiles["weights"],
        "context": _look_up_names(deals["context"], CONTEXTS),
        "card": _look_up_names(deals["card"], [None, *header.scenario.cards.deck]),
        "card_real": deals["card_real"] == 1,
        "locked_out": ((deals["locked_seats"] >> seats) & 1) == 1,
        "reply": replies,
        "location": _look_up_names(outcomes["location"], LOCATIONS),
        "strategy": _look_up_names(outcomes["strategy"], STRATEGIES),
        "signal": _look_up_names(outcomes["signal"], SIGNALS),
        "unplayable": unplayable_reasons,
        "trust": arrays.trust.swapaxes(0, 1) / MAX_TRUST,
    }
    table = {}
    for name, column_type in STEP_COLUMNS.items():
        column = derived_columns[name] if name in derived_columns else outcomes[name]
        item_shape = column.shape[-1:] if column_type is list else ()
        if column.shape != outcomes.shape + item_shape:
            column = np.broadcast_to(column, outcomes.shape + item_shape)
        table[name] = column.reshape(outcomes.size, *item_shape)
    if arrays.talk:
        table |= {name: np.stack([columns[name] for columns in arrays.talk], axis=1).ravel() for name in TALK_COLUMNS}
    return table


def select_reply_columns(runs: Iterable[Run], *, prompts: bool = False, usage: bool = False) -> ReplyColumns:
    """Return the optional columns of a table of `runs`."""
    return ReplyColumns(prompts, usage, has_talk=any(run.header.scenario.talk for run in runs))


def list_step_columns(reply_columns: ReplyColumns) -> dict[str, object]:
    """Return the type of each column of a step table."""
    return {**STEP_COLUMNS, **(TALK_COLUMNS if reply_columns.has_talk else {}), **reply_columns.list_types()}


def _look_up_names(indices: Array, names: Iterable[str | None]) -> Array:
    return np.array(list(names), object)[indices]


def _build_agent_column(header: RunStarted, names: ShortNames, kinds: Array) -> Array:
    custom_names = [names[name] for name in header.scenario.pools[header.pool].custom_opponents]
    # Custom opponents have the kinds -1, -2, ..., which index the list from its end.
    agents = _look_up_names(kinds, [None, *KINDS_BY_NAME, *reversed(custom_names)])
    for seat, assignment in enumerate(header.seats):
        if assignment.kind is not None:
            agents[:, :, seat] = get_versioned_name(names, assignment)
    return agents


def _build_reply_columns(
    steps: Sequence[StepPlayed], action_errors: Array, episode_range: range
) -> tuple[Array, Array]:
    """Return the `reply` and `unplayable` columns, with the shape [episode, step, seat] of `action_errors`."""
    replies = np.full(action_errors.shape, None, object)
    unplayable_reasons = _look_up_names(action_errors, ACTION_ERROR_REASONS.values())
    for step_index, step in enumerate(steps):
        rows = slice(episode_range.start - step.first_episode, episode_range.stop - step.first_episode)
        for seat, answer in enumerate(step.answers):
            if answer and answer.texts:
                completions = answer.texts[rows]
                replies[:, step_index, seat] = [completion.text if completion else None for completion in completions]
                seat_errors = action_errors[:, step_index, seat].tolist()
                refusal_mask = list(map(is_refused, completions, seat_errors, strict=True))
                unplayable_reasons[refusal_mask, step_index, seat] = REFUSED_REASON
    return replies, unplayable_reasons


def iter_batch_tables(
    batch: Batch, names: ShortNames, reply_columns: ReplyColumns = NO_REPLY_COLUMNS
) -> Iterator[StepTable]:
    """Yield the rows of `batch` in tables of bounded size."""
    scenario = batch.run.header.scenario
    episodes_per_table = max(_TARGET_ROWS_PER_TABLE // (scenario.steps * scenario.seats), _MIN_EPISODES_PER_TABLE)
    if reply_columns.prompts:
        episodes_per_table = max(_TARGET_PROMPT_ROWS_PER_TABLE // (scenario.steps * scenario.seats), 1)
    for start in range(0, len(batch.episode_range), episodes_per_table):
        yield build_batch_table(batch, slice(start, start + episodes_per_table), names, reply_columns)


def iter_step_tables(runs: Sequence[Run], reply_columns: ReplyColumns) -> Iterator[StepTable]:
    """Yield the rows of the finished episodes of `runs` in tables of bounded size.

    Consecutive small tables with the same seat count are concatenated, because each table becomes a Parquet row group.
    """
    names = build_short_names(run.header for run in runs)
    batches = (batch for run in runs for batch in run.iter_finished_batches())
    tables = (table for batch in batches for table in iter_batch_tables(batch, names, reply_columns))
    target_row_count = _TARGET_PROMPT_ROWS_PER_TABLE if reply_columns.prompts else _TARGET_ROWS_PER_TABLE
    for _, compatible_tables in itertools.groupby(tables, _count_seats):
        pending_tables = []
        pending_row_count = 0
        for table in compatible_tables:
            pending_tables.append(table)
            pending_row_count += len(table["run"])
            if pending_row_count > target_row_count // 2:
                yield _concatenate_tables(pending_tables)
                pending_tables = []
                pending_row_count = 0
        if pending_tables:
            yield _concatenate_tables(pending_tables)


def _count_seats(table: StepTable) -> int:
    return int(table["trust"].shape[1])


def _concatenate_tables(tables: list[StepTable]) -> StepTable:
    if len(tables) == 1:
        return tables[0]
    return {name: np.concatenate([table[name] for table in tables]) for name in tables[0]}


def convert_table_to_rows(table: StepTable) -> list[StepRow]:
    """Convert `table` to one dictionary of Python values per row."""
    columns = [column.tolist() for column in table.values()]
    rows = [dict(zip(table, values, strict=True)) for values in zip(*columns, strict=True)]
    return cast(list[StepRow], rows)


def read_episode(log: LogPath, episode: int, run: int | None = None, *, prompts: bool = False) -> EpisodeRecord:
    """Replay one episode of a log, and return its rows.

    Args:
        log: A log file, or a directory of log files.
        episode: The number of a finished episode, as in the export's `episode` column. With `run`, it is instead the
            index of an episode in that run, which may be unfinished.
        run: The index of a run in the log.
        prompts: Whether the rows have the columns `prompt` and, with talk, `talk_prompts`.

    Returns:
        A dictionary with the keys `run`, `run_id`, `index` (the episode's index in its run), `seed`, `split`, `pool`,
        `finished`, `rows` (the episode's rows, with the export's columns as keys) and `episode`.

    Raises:
        LogError: The log is missing or damaged, or has no such run or episode.
    """
    episode = operator.index(episode)
    with LogReader(log) as reader:
        runs = reader.read_runs()
        source_run, episode_index = locate_episode(runs, episode, run)
        names = build_short_names(logged_run.header for logged_run in runs)
        return {**build_episode_record(source_run, episode_index, names, prompts=prompts), "episode": episode}


def build_episode_record(
    run: Run, episode_index: int, names: ShortNames | None = None, *, prompts: bool = False
) -> RunEpisodeRecord:
    """Replay one episode of `run`. By default, the short agent `names` are computed from this run only."""
    header = run.header
    batch = run.read_batch(episode_index)
    table = build_batch_table(
        batch,
        batch.get_row_slice(episode_index),
        names or build_short_names([header]),
        select_reply_columns([run], prompts=prompts),
    )
    return {
        "run": run.index,
        "run_id": header.run_id,
        "index": episode_index,
        "seed": header.seed,
        "split": header.split,
        "pool": header.pool,
        "finished": batch.end is not None,
        "rows": convert_table_to_rows(table),
    }
