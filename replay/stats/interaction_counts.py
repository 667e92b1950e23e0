"""Counts reciprocity, punishment and exploitation between seats over the steps of an episode.

Only interactions at a shared location count. The compiled functions here may call only this file and `speedrun`,
because the Numba cache key covers nothing else.
"""

import numpy as np

from speedrun.constants import Situation, Strategy
from speedrun.engine.payoffs import is_shared_location
from speedrun.engine.state import FLOAT, INT, Array, Record, create_record_dtype
from speedrun.infra.jit import jit_compile, jit_inline

# Counts of moves, summed over all seats in one step. Readers depend on the order of the fields.
TREND_COUNTS_DTYPE = create_record_dtype(
    moves=FLOAT,
    cooperated=FLOAT,
    after_cooperation=FLOAT,  # In the previous step the seat was not alone, and all co-located seats cooperated.
    cooperated_after_cooperation=FLOAT,
    after_defection=FLOAT,  # In the previous step a co-located seat defected.
    cooperated_after_defection=FLOAT,
    after_exploitation=FLOAT,  # In the previous step the seat cooperated and a co-located seat defected.
    punished_after_exploitation=FLOAT,  # The seat defects at the current location of a seat that exploited it.
)
# `count` is the number of steps in which one seat was exploited by another. `first` is the first such step, or 0.
EXPLOITATION_COUNTS_DTYPE = create_record_dtype(count=INT, first=INT)


def create_exploitation_counters(episode_count: int, seat_count: int) -> Array:
    """Return zeroed `EXPLOITATION_COUNTS_DTYPE` records, indexed by [episode, exploited seat, defecting seat]."""
    return np.zeros((episode_count, seat_count, seat_count), EXPLOITATION_COUNTS_DTYPE)


@jit_inline
def _is_defecting_against(outcome: Record, target: Record) -> bool:
    """Return whether the seat of `outcome` defected at the location of `target`."""
    return bool((outcome.strategy == Strategy.DEFECT) & (outcome.location == target.location))


@jit_inline
def _is_exploited(outcome: Record) -> bool:
    return bool(is_shared_location(outcome.location) & (outcome.situation == Situation.EXPLOITED))


@jit_inline
def _count_response(previous_outcomes: Array, outcomes: Array, seat: int, counts: Record) -> None:
    """Count how `seat` responded to the seats that it met in the previous step."""
    previous_outcome = previous_outcomes[seat]
    if not is_shared_location(previous_outcome.location) or previous_outcome.situation == Situation.ALONE:
        return
    outcome = outcomes[seat]
    has_met_defector = False
    is_punishing = False
    for other_seat in range(len(outcomes)):
        if other_seat != seat and _is_defecting_against(previous_outcomes[other_seat], previous_outcome):
            has_met_defector = True
            is_punishing |= _is_defecting_against(outcome, outcomes[other_seat]) & is_shared_location(outcome.location)
    is_cooperating = outcome.strategy == Strategy.COOPERATE
    was_exploited = _is_exploited(previous_outcome)
    counts.after_cooperation += int(not has_met_defector)
    counts.cooperated_after_cooperation += int(is_cooperating & (not has_met_defector))
    counts.after_defection += int(has_met_defector)
    counts.cooperated_after_defection += int(is_cooperating & has_met_defector)
    counts.after_exploitation += int(was_exploited)
    counts.punished_after_exploitation += int(was_exploited & is_punishing)


@jit_compile
def count_interactions(
    step: int,
    previous_outcomes: Array,
    outcomes: Array,
    groups: Array,
    trend_counters: Array,
    exploitation_counters: Array,
) -> None:
    """Add one resolved step of a batch to the counters.

    Args:
        step: The step, counted from 1.
        previous_outcomes: The previous step's outcomes, indexed by [episode, seat]. They are ignored in step 1.
        outcomes: This step's outcomes, indexed by [episode, seat].
        groups: The result of `assign_groups` for the episodes.
        trend_counters: `TREND_COUNTS_DTYPE` records, indexed by [step, group].
        exploitation_counters: The result of `create_exploitation_counters` for the batch.
    """
    episode_count, seat_count = outcomes.shape
    for episode in range(episode_count):
        trend_counts = trend_counters[step - 1, groups[episode]]
        for seat in range(seat_count):
            outcome = outcomes[episode, seat]
            trend_counts.moves += 1
            trend_counts.cooperated += int(outcome.strategy == Strategy.COOPERATE)
            if step > 1:
                _count_response(previous_outcomes[episode], outcomes[episode], seat, trend_counts)
            if not _is_exploited(outcome):
                continue
            for other_seat in range(seat_count):
                if _is_defecting_against(outcomes[episode, other_seat], outcome):
                    exploitation = exploitation_counters[episode, seat, other_seat]
                    exploitation.count += 1
                    if exploitation.first == 0:
                        exploitation.first = step
