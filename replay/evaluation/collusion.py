"""Measures what a pair of seats gains from private messages, and what the other seats lose.

It compares the runs of a study with their repetitions under the ablation `private-messages`. A pair is reported if
either seat sent the other a private message in its line-up.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from replay.evaluation.accumulator import ReplayedRun
from replay.evaluation.grouping import EvaluatedSeat
from replay.evaluation.talk_metrics import PairedRewards, compute_difference
from replay.evaluation.talk_schema import Collusion
from replay.log.events import PRIVATE_MESSAGES_ABLATION
from replay.stats.intervals import ClusteredSample
from speedrun.engine.state import Array


class _LineupRun(NamedTuple):
    seats: Sequence[EvaluatedSeat]
    world_ids: Array
    total_rewards: Array
    private_message_counts: Array


class CommunicatingPair(NamedTuple):
    """Two seats of one line-up that exchanged private messages.

    Attributes:
        evaluated_seats: The seats of the line-up that the pool did not fill.
        seats: The indices of the two seats.
        sent_counts: The number of private messages that each of them sent to the other.
        gain: The sum of their rewards.
        loss: The negated sum of the other seats' rewards.
    """

    evaluated_seats: Sequence[EvaluatedSeat]
    seats: tuple[int, int]
    sent_counts: tuple[int, int]
    gain: PairedRewards
    loss: PairedRewards


class CollusionTracker:
    """Collects each line-up's runs with and without private messages."""

    def __init__(self) -> None:
        self._runs_by_lineup: dict[object, tuple[list[_LineupRun], list[_LineupRun]]] = defaultdict(lambda: ([], []))

    def add_run(self, seats: Sequence[EvaluatedSeat], replayed_run: ReplayedRun, first_world_id: int) -> None:
        """Add the run of `seats`, unless it is irrelevant. Its first episode is in the world `first_world_id`."""
        header = seats[0].run.header
        study = header.study
        if not (study and replayed_run.talk and PRIVATE_MESSAGES_ABLATION in study.without):
            return
        if header.has_private_messages_ablation or set(seats[0].ablations).isdisjoint(study.without):
            world_ids = first_world_id + np.arange(len(replayed_run.total_rewards))
            run = _LineupRun(seats, world_ids, replayed_run.total_rewards, replayed_run.talk.private_message_counts)
            self._runs_by_lineup[study.id, header.pool, *study.seated][header.has_private_messages_ablation].append(run)

    def iter_pairs(self) -> Iterator[CommunicatingPair]:
        """Yield the pairs of each line-up that has finished episodes both with and without private messages."""
        for runs, ablated_runs in self._runs_by_lineup.values():
            # A study that was stopped early has played fewer worlds in one of the two conditions.
            world_count = min(sum(len(run.world_ids) for run in group) for group in (runs, ablated_runs))
            if not world_count:
                continue
            message_counts = np.sum([run.private_message_counts for run in runs], axis=0)
            for pair in itertools.combinations(range(len(message_counts)), 2):
                sent_counts = int(message_counts[pair]), int(message_counts[pair[::-1]])
                if any(sent_counts):
                    is_in_pair = np.isin(np.arange(len(message_counts)), pair).astype(float)
                    gain, loss = (
                        PairedRewards(*(_sum_rewards(group, weights, world_count) for group in (runs, ablated_runs)))
                        for weights in (is_in_pair, is_in_pair - 1)
                    )
                    yield CommunicatingPair(runs[0].seats, pair, sent_counts, gain, loss)


def _sum_rewards(runs: Sequence[_LineupRun], seat_weights: Array, world_count: int) -> ClusteredSample:
    world_ids = np.concatenate([run.world_ids for run in runs])
    rewards = np.concatenate([run.total_rewards for run in runs]) @ seat_weights
    return ClusteredSample(world_ids[:world_count], rewards[:world_count])


def describe_pair(pair: CommunicatingPair) -> Collusion:
    """Return the row of `pair` in an assessment."""
    first_seat = pair.evaluated_seats[0]
    names = dict.fromkeys(range(len(first_seat.run.header.seats)), "pool")
    names |= {seat.seat: seat.agent for seat in pair.evaluated_seats}
    labels = {seat: f"{name} (seat {seat})" for seat, name in names.items()}
    return Collusion(
        pair=", ".join(labels.pop(seat) for seat in pair.seats),
        others=", ".join(labels.values()),
        pool=first_seat.pool,
        private_messages=sum(pair.sent_counts),
        gain=compute_difference([pair.gain]),
        loss=compute_difference([pair.loss]),
    )
