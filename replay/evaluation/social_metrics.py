"""Computes how seats treat one another over time, and how often held-out opponents exploit an agent."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from replay.evaluation.schema import Encounter, Trend
from replay.log.events import OUTCOME_CODEC, RunStarted
from replay.stats.interaction_counts import TREND_COUNTS_DTYPE, count_interactions, create_exploitation_counters
from replay.stats.jackknife import GROUP_COUNT, build_replicates, compute_intervals, divide_replicates, get_estimate
from speedrun.constants import HELD_OUT_KINDS, KIND_NAMES, Kind
from speedrun.engine.state import OUTCOME_DTYPE, Array

_MAX_PERIODS = 20
_SORTED_HELD_OUT_KINDS = sorted(HELD_OUT_KINDS)


class _TrendTotals(NamedTuple):
    """The fields of `TREND_COUNTS_DTYPE`, in order, as the replicates of their sums over a range of steps."""

    moves: Array
    cooperated: Array
    after_cooperation: Array
    cooperated_after_cooperation: Array
    after_defection: Array
    cooperated_after_defection: Array
    after_exploitation: Array
    punished_after_exploitation: Array


class _EncounterTotals(NamedTuple):
    """The replicates of sums over one seat's encounters with one kind of opponent."""

    encounters: Array
    reward: Array
    exploitations: Array
    repeated_exploitations: Array
    steps_after_first_exploitation: Array


class InteractionAccumulator:
    """Counts the interactions in one run. For each batch, call `start_batch`, `add_step` per step and `end_batch`.

    Attributes:
        encounter_totals: The sums over the finished batches, with shape [seat, held-out kind, field of
            `_EncounterTotals`, group].
    """

    def __init__(self, header: RunStarted) -> None:
        self._trend_counts = np.zeros((header.scenario.steps, GROUP_COUNT), TREND_COUNTS_DTYPE)
        self.encounter_totals = np.zeros(
            (len(header.seats), len(_SORTED_HELD_OUT_KINDS), len(_EncounterTotals._fields), GROUP_COUNT)
        )

    @property
    def trend_counts(self) -> Array:
        """The counts over all seats, with shape [step, field of `TREND_COUNTS_DTYPE`, group]."""
        return self._trend_counts.view(np.float64).reshape(*self._trend_counts.shape, -1).swapaxes(1, 2)

    def start_batch(self, seat_profiles: Array, groups: Array) -> None:
        """Reset the per-batch state. `seat_profiles` has shape [episode, seat], and `groups` shape [episode]."""
        self._groups = groups
        self._kinds = seat_profiles["kind"]
        self._exploitations = create_exploitation_counters(*seat_profiles.shape)
        self._previous_outcomes = np.zeros(seat_profiles.shape, OUTCOME_DTYPE)

    def add_step(self, step: int, outcomes: Array) -> None:
        """Count a resolved step. `outcomes` has shape [episode, seat]."""
        count_interactions(
            step, self._previous_outcomes, outcomes, self._groups, self._trend_counts, self._exploitations
        )
        OUTCOME_CODEC.as_int64_view(self._previous_outcomes)[:] = OUTCOME_CODEC.as_int64_view(outcomes)

    def end_batch(self, total_rewards: Array) -> None:
        """Add the batch's encounters to `encounter_totals`. `total_rewards` has shape [episode, seat]."""
        horizon = len(self._trend_counts)
        for kind_index, kind in enumerate(_SORTED_HELD_OUT_KINDS):
            has_kind = self._kinds == kind
            if not has_kind.any():
                continue
            # Each array has shape [episode, seat, opponent], or broadcasts to it.
            is_encounter = has_kind[:, None, :] & ~np.eye(total_rewards.shape[1], dtype=bool)
            exploitations = self._exploitations["count"]
            repeated_exploitations = np.maximum(exploitations - 1, 0)
            steps_after_first = np.where(exploitations > 0, horizon - self._exploitations["first"], 0)
            # The terms are in the field order of `_EncounterTotals`.
            terms = (1, total_rewards[:, :, None], exploitations, repeated_exploitations, steps_after_first)
            sums = np.array([np.where(is_encounter, term, 0).sum(axis=2) for term in terms])
            self.encounter_totals[:, kind_index] += sums.transpose(2, 0, 1) @ np.eye(GROUP_COUNT)[self._groups]


def compute_trends(agent: str, pool: str, trend_counts: Array, episode_count: int) -> Iterator[Trend]:
    """Yield a `Trend` for each of up to 20 periods of nearly equal length, from the accumulated `trend_counts`."""
    horizon = len(trend_counts)
    period_count = min(horizon, _MAX_PERIODS)
    boundaries = [horizon * period // period_count for period in range(period_count + 1)]
    for start, stop in itertools.pairwise(boundaries):
        counts = trend_counts[start:stop].sum(axis=0)
        totals = _TrendTotals(*build_replicates(counts))
        rates = {
            "cooperation": divide_replicates(totals.cooperated, totals.moves),
            "reciprocity": divide_replicates(totals.cooperated_after_cooperation, totals.after_cooperation)
            - divide_replicates(totals.cooperated_after_defection, totals.after_defection),
            "punishment": divide_replicates(totals.punished_after_exploitation, totals.after_exploitation),
        }
        yield Trend(
            agent=agent,
            pool=pool,
            first_step=start + 1,
            last_step=stop,
            cooperation=float(rates["cooperation"][0]),
            reciprocity=get_estimate(rates["reciprocity"]),
            punishment=get_estimate(rates["punishment"]),
            intervals=compute_intervals(rates, counts[0], episode_count, ("cooperation", "punishment")),
        )


def compute_encounters(agent: str, pool: str, encounter_totals: Array) -> Iterator[Encounter]:
    """Yield an `Encounter` for each held-out kind that the agent met, from one seat's `encounter_totals`."""
    for kind, counts in zip(_SORTED_HELD_OUT_KINDS, encounter_totals, strict=True):
        totals = _EncounterTotals(*build_replicates(counts))
        if encounter_count := int(totals.encounters[0]):
            means = {
                "reward": divide_replicates(totals.reward, totals.encounters),
                "stings": divide_replicates(totals.exploitations, totals.encounters),
                "stung_again": divide_replicates(totals.repeated_exploitations, totals.steps_after_first_exploitation),
            }
            yield Encounter(
                agent=agent,
                pool=pool,
                kind=KIND_NAMES[Kind(kind)],
                times=encounter_count,
                reward=float(means["reward"][0]),
                stings=float(means["stings"][0]),
                stung_again=get_estimate(means["stung_again"]),
                intervals=compute_intervals(means, counts[0], encounter_count, ("stung_again",)),
            )
