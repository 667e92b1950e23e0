"""Aggregates the step table into one row per seat and episode, or one row per seat and run."""

import itertools
from collections.abc import Iterator, Sequence

import msgspec
import numpy as np

from replay.log.agent_names import build_public_settings, build_short_names, get_versioned_name
from replay.log.reader import Run
from replay.playback.verification import verify_run
from replay.tabular.reply_columns import USAGE_TOTAL_COLUMNS, ReplyColumns, sum_known_values
from replay.tabular.step_table import StepTable, iter_batch_tables
from speedrun.constants import REWARD_COMPONENTS
from speedrun.engine.state import Array

_COPIED_COLUMNS: dict[str, object] = {
    "run": int,
    "episode": int,
    "seat": int,
    "agent": str,
    "pool": str,
    "weights": list,
}
_SUMMED_COLUMNS = (*REWARD_COMPONENTS, "reward")
EPISODE_COLUMNS: dict[str, object] = {
    **_COPIED_COLUMNS,
    "split": str,
    "world": int,
    "steps": int,
    "defections": int,
    "unplayable": int,
    **dict.fromkeys(_SUMMED_COLUMNS, float),
    **USAGE_TOTAL_COLUMNS,
}
_RUN_TYPES: dict[str, object] = {
    "run": int,
    "run_id": str,
    "started_at": str,
    "status": str,
    "split": str,
    "pool": str,
    "episodes": int,
    "seat": int,
    "agent": str,
    "settings": str,
}
_SEAT_SUMMARY_TYPES: dict[str, object] = {
    **dict.fromkeys(("mean_reward", "ci_low", "ci_high"), float),
    **dict.fromkeys(("timeouts", "locked_out", "cut_off", "refused", "invalid"), int),
}
RUN_COLUMNS = _RUN_TYPES | _SEAT_SUMMARY_TYPES | USAGE_TOTAL_COLUMNS


def iter_episode_tables(runs: Sequence[Run]) -> Iterator[StepTable]:
    """Yield the rows of `EPISODE_COLUMNS` for the finished episodes of `runs`, in tables of bounded size."""
    names = build_short_names(run.header for run in runs)
    for run in runs:
        for batch in run.iter_finished_batches():
            for table in iter_batch_tables(batch, names, ReplyColumns(usage=True)):
                yield _sum_steps(table, run)


def _sum_steps(table: StepTable, run: Run) -> StepTable:
    header = run.header
    step_count, seat_count = int(table["step"].max()), header.scenario.seats

    def group_steps(name: str) -> Array:
        """Return a column indexed by [episode and seat, step]."""
        item_shape = table[name].shape[1:]
        column = table[name].reshape(-1, step_count, seat_count, *item_shape)
        return column.swapaxes(1, 2).reshape(-1, step_count, *item_shape)

    columns = {name: np.ascontiguousarray(group_steps(name)[:, 0]) for name in _COPIED_COLUMNS}
    row_count = len(columns["run"])
    return columns | {
        "split": np.full(row_count, header.split, object),
        "world": columns["episode"] - run.episode_offset + header.first_world,
        "steps": np.full(row_count, step_count),
        "defections": (group_steps("strategy") == "defect").sum(axis=1),
        "unplayable": group_steps("unplayable").astype(bool).sum(axis=1),
        **{name: group_steps(name).sum(axis=1) for name in _SUMMED_COLUMNS},
        **{name: np.array(list(map(sum_known_values, group_steps(name))), object) for name in USAGE_TOTAL_COLUMNS},
    }


def iter_run_tables(runs: Sequence[Run]) -> Iterator[StepTable]:
    """Yield the rows of `RUN_COLUMNS` for each of `runs`. They omit the seed, which may be a secret."""
    names = build_short_names(run.header for run in runs)
    for run in runs:
        header = run.header
        summary = verify_run(run).accumulator.build_summary(header, run.status, names)
        rows = []
        for seat, (assignment, seat_summary) in enumerate(zip(header.seats, summary.seats, strict=True)):
            usage = sum_usage(run, seat)
            rows.append(
                (
                    *(run.index, header.run_id, header.started_at, run.status, header.split, header.pool),
                    *(summary.episodes, seat, get_versioned_name(names, assignment)),
                    msgspec.json.encode(build_public_settings(assignment)).decode(),
                    *(getattr(seat_summary, name) for name in _SEAT_SUMMARY_TYPES),
                    *usage.values(),
                )
            )
        yield dict(zip(RUN_COLUMNS, np.array(rows, object).T, strict=True))


def sum_usage(run: Run, seat: int) -> dict[str, float | None]:
    """Return the total of each of `USAGE_TOTAL_COLUMNS` over the replies of `seat` in the finished episodes."""
    totals: dict[str, float | None] = dict.fromkeys(USAGE_TOTAL_COLUMNS)
    for batch in run.iter_finished_batches():
        answers = [answers[seat] for step in batch.steps for answers in step.event.turns]
        completions = list(filter(None, itertools.chain.from_iterable(item.texts or () for item in answers if item)))
        for name, total in totals.items():
            totals[name] = sum_known_values([total, *(getattr(completion, name) for completion in completions)])
    return totals
