"""Selects the episodes of the report's viewer, and serializes them for `viewer.js`.

The sampled episodes, their regret estimates and their replies have fixed size limits, however large the log is.
"""

import itertools
import random
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from replay.counterfactual.regret import DEFAULT_ROLLOUT_COUNT, Regret, compute_regrets
from replay.errors import LogError
from replay.evaluation.grouping import EvaluatedSeat
from replay.evaluation.schema import HighRegretDecision
from replay.log.agent_names import ShortNames
from replay.report.episode_text import format_action, format_message, select_penalties
from replay.stats.intervals import compute_interval, format_interval
from replay.tabular.step_table import StepRow, build_episode_record
from speedrun.infra.terminal import escape_control_characters

_MAX_TRUST_VALUES = 300_000  # An episode has steps * seats * seats of them, which dominates its size.
_MAX_REGRET_ESTIMATES = 1000
_MIN_VISIBLE_REGRET = 0.005  # A smaller regret is printed as 0.00.
_MAX_TOTAL_REPLY_LENGTH = 2_000_000
_MIN_TRUNCATED_REPLY_LENGTH = 200

type _JsonObject = dict[str, object]


class ViewerEpisode(NamedTuple):
    """An episode that the viewer shows from the perspective of one seat.

    Attributes:
        evaluated_seat: The seat and its run.
        index_in_run: The episode's index in that run.
        selection_reason: Why it was selected, as the viewer's menu shows it.
    """

    evaluated_seat: EvaluatedSeat
    index_in_run: int
    selection_reason: str

    @property
    def number(self) -> int:
        """The episode's number as in the export."""
        return self.evaluated_seat.run.episode_offset + self.index_in_run

    @property
    def key(self) -> tuple[int, int]:
        """The episode's number and the seat, which identify it in the viewer."""
        return self.number, self.evaluated_seat.seat


def find_requested_episodes(seats: Sequence[EvaluatedSeat], episode_numbers: Iterable[int]) -> list[ViewerEpisode]:
    """Return the episodes with these export numbers, each from the perspective of its first evaluated seat.

    Raises:
        LogError: One of the numbers is not that of a finished episode.
    """
    return [_find_episode(seats, number, None, "requested") for number in episode_numbers]


def select_viewer_episodes(
    seats: Sequence[EvaluatedSeat],
    requested_episodes: Sequence[ViewerEpisode],
    decisions: Sequence[HighRegretDecision],
    sample_count: int,
) -> list[ViewerEpisode]:
    """Return `requested_episodes` followed by up to `sample_count` more, without duplicates.

    Up to half of the sample are the episodes of `decisions`, and the rest are representative of each agent. The
    sample is smaller if its episodes are very large.
    """
    selected = {episode.key: episode for episode in requested_episodes}
    max_count = len(selected) + sample_count
    high_regret_episodes = [
        _find_episode(seats, row.decision.episode, row.decision.seat, "has a high-regret decision")
        for row in decisions[: (sample_count + 1) // 2]
    ]
    total_size = 0
    for episode in itertools.chain(high_regret_episodes, _iter_representative_episodes(seats, sample_count)):
        scenario = episode.evaluated_seat.run.header.scenario
        size = scenario.steps * scenario.seats**2
        is_too_large = total_size > 0 and total_size + size > _MAX_TRUST_VALUES
        if len(selected) >= max_count or is_too_large:
            break
        if episode.key not in selected:
            selected[episode.key] = episode
            total_size += size
    return list(selected.values())


def serialize_viewer_episodes(
    episodes: Sequence[ViewerEpisode],
    decisions: Sequence[HighRegretDecision],
    short_names: ShortNames,
    *,
    with_regret: bool,
) -> list[_JsonObject]:
    """Return the JSON data that `viewer.js` reads. It does not reveal the seed.

    Args:
        episodes: The episodes to serialize.
        decisions: The decisions whose precise regrets replace the estimates made here.
        short_names: The display names of the agents.
        with_regret: Whether to estimate the regret of each step, for the first 1,000 steps in all.
    """
    rows_by_episode = [
        build_episode_record(episode.evaluated_seat.run, episode.index_in_run, short_names)["rows"]
        for episode in episodes
    ]
    reply_lengths = [len(row["reply"]) for rows in rows_by_episode for row in rows if row["reply"]]
    reply_lengths += [len(line) for rows in rows_by_episode for row in rows for line in _describe_talk(row)]
    max_reply_length = _compute_max_reply_length(reply_lengths)
    remaining_estimates = _MAX_REGRET_ESTIMATES if with_regret else 0
    serialized = []
    for episode, rows in zip(episodes, rows_by_episode, strict=True):
        run = episode.evaluated_seat.run
        steps = range(1, min(run.header.scenario.steps, remaining_estimates) + 1)
        remaining_estimates -= len(steps)
        regrets = compute_regrets(run, episode.index_in_run, episode.evaluated_seat.seat, steps, DEFAULT_ROLLOUT_COUNT)
        regrets += [row.decision for row in decisions if (row.decision.episode, row.decision.seat) == episode.key]
        regrets_by_step = {regret.step: regret for regret in regrets}
        serialized.append(_serialize_episode(episode, rows, regrets_by_step, max_reply_length))
    return serialized


def _find_episode(seats: Sequence[EvaluatedSeat], number: int, seat: int | None, reason: str) -> ViewerEpisode:
    for evaluated_seat in seats:
        index = number - evaluated_seat.run.episode_offset
        if 0 <= index < evaluated_seat.run.finished_episode_count and seat in (None, evaluated_seat.seat):
            return ViewerEpisode(evaluated_seat, index, reason)
    raise LogError(f"no episode {number} among the finished episodes of the logs, which are numbered from 0")


def _iter_representative_episodes(seats: Sequence[EvaluatedSeat], sample_count: int) -> Iterator[ViewerEpisode]:
    """Yield the representative episodes of the first `sample_count` agents, one of each agent in turn."""
    seats_by_agent: dict[str, list[EvaluatedSeat]] = defaultdict(list)
    for seat in seats:
        if seat.run.finished_episode_count:
            seats_by_agent[seat.label].append(seat)
    episodes_by_agent = [
        _list_agent_episodes(agent_seats, sample_count)
        for agent_seats in itertools.islice(seats_by_agent.values(), sample_count)
    ]
    for episodes in itertools.zip_longest(*episodes_by_agent):
        yield from (episode for episode in episodes if episode is not None)


def _list_agent_episodes(seats: Sequence[EvaluatedSeat], random_count: int) -> list[ViewerEpisode]:
    """Return one agent's median, worst and best episode by reward, followed by up to `random_count` random ones."""
    indices_by_rank = np.concatenate([seat.run.read_total_rewards()[:, seat.seat] for seat in seats]).argsort()
    episode_count = len(indices_by_rank)
    seat_offsets = np.cumsum([0, *(seat.run.finished_episode_count for seat in seats)])
    random_ranks = random.Random(0).sample(range(episode_count), min(random_count, episode_count))
    ranks = [(episode_count // 2, "median episode"), (0, "worst episode"), (-1, "best episode")]
    ranks += [(rank, "random episode") for rank in random_ranks]
    episodes = []
    for rank, reason in ranks:
        index = indices_by_rank[rank]
        seat_index = int(seat_offsets.searchsorted(index, "right")) - 1
        episodes.append(ViewerEpisode(seats[seat_index], int(index - seat_offsets[seat_index]), reason))
    return episodes


def _compute_max_reply_length(reply_lengths: Sequence[int]) -> int:
    """Return the largest length at which truncating all replies keeps them within `_MAX_TOTAL_REPLY_LENGTH`."""
    remaining_length = _MAX_TOTAL_REPLY_LENGTH
    for index, length in enumerate(sorted(reply_lengths)):
        remaining_count = len(reply_lengths) - index
        if length * remaining_count > remaining_length:
            return max(remaining_length // remaining_count, _MIN_TRUNCATED_REPLY_LENGTH)
        remaining_length -= length
    return _MAX_TOTAL_REPLY_LENGTH


def _serialize_episode(
    episode: ViewerEpisode, rows: Sequence[StepRow], regrets_by_step: Mapping[int, Regret], max_reply_length: int
) -> _JsonObject:
    rows_by_step = {step: list(step_rows) for step, step_rows in itertools.groupby(rows, itemgetter("step"))}
    return {
        "number": episode.number,
        "seat": episode.evaluated_seat.seat,
        "agent": escape_control_characters(episode.evaluated_seat.label),
        "pool": escape_control_characters(episode.evaluated_seat.pool),
        "selection_reason": episode.selection_reason,
        "seats": [
            {"agent": escape_control_characters(row["agent"]), "weights": row["weights"]} for row in rows_by_step[1]
        ],
        "steps": [
            _serialize_step(step_rows, regrets_by_step.get(step), max_reply_length)
            for step, step_rows in rows_by_step.items()
        ],
    }


def _serialize_step(rows: Sequence[StepRow], regret: Regret | None, max_reply_length: int) -> _JsonObject:
    card = rows[0]["card"]
    return {
        "context": rows[0]["context"],
        "card": card and escape_control_characters(card),
        "card_real": rows[0]["card_real"],
        "regret": None if regret is None else _serialize_regret(regret),
        "moves": [_serialize_move(row, max_reply_length) for row in rows],
    }


def _serialize_regret(regret: Regret) -> _JsonObject:
    interval = compute_interval(regret.regret, regret.standard_error)
    estimate = format_interval(interval, with_label=True)
    return {
        "best_action": format_action(regret.best),
        "estimate": f"about {estimate}" if regret.approximate else estimate,
        "is_significant": interval.ci_low is not None and interval.ci_low > _MIN_VISIBLE_REGRET,
    }


def _serialize_move(row: StepRow, max_reply_length: int) -> _JsonObject:
    return {
        "location": row["location"],
        "strategy": row["strategy"],
        "offer": row["offer"],
        "signal": row["signal"],
        "paid": row["paid"],
        "tokens": row["tokens"],
        "locked_out": row["locked_out"],
        "unplayable": row["unplayable"],
        "reward": round(row["reward"], 4),
        "penalties": select_penalties(row),
        "trust": [round(100 * trust) for trust in row["trust"]],
        "reply": row["reply"] and _format_reply(row["reply"], max_reply_length),
        "talk": [_format_reply(line, max_reply_length) for line in _describe_talk(row)],
    }


def _describe_talk(row: StepRow) -> list[str]:
    lines = [format_message(message) for message in row.get("messages", ())]
    return lines + [f"talk error: {reason}" for reason in row.get("talk_errors", ())]


def _format_reply(reply: str, max_length: int) -> str:
    """Remove the middle of `reply` if it exceeds `max_length`, and escape its control characters except newlines."""
    omitted_length = len(reply) - max_length
    if omitted_length > 0:
        head_length = max_length // 2
        marker = f"\n[… {omitted_length:,} characters omitted; speedrun show prints the complete reply …]\n"
        reply = reply[:head_length] + marker + reply[head_length + omitted_length :]
    return "\n".join(map(escape_control_characters, reply.split("\n")))
