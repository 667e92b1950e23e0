"""Computes the returns that the scripted baselines earn in the worlds of a logged run.

The baselines are simulated on demand, so they need no log of their own.
"""

import hashlib
from collections.abc import Sequence

import msgspec

from replay.evaluation.grouping import remove_ablations
from replay.log.events import RunStarted, compute_max_batch_size
from speedrun.constants import KINDS_BY_NAME, Kind, Split
from speedrun.engine.parameters import build_parameters
from speedrun.engine.state import Array
from speedrun.simulator import simulate_scripted_returns

BASELINES = ("random", "hermit", "friendly", "heuristic")
# The seed, and the limits of the episode count, with which the best baseline is selected.
_SELECTION_SEED = "0"
_MIN_SELECTION_EPISODES = 64
_MAX_SELECTION_EPISODES = 2048


class BaselineReturns:
    """Simulates baselines in a run's scenario and pool, without the seat's ablations, and caches the returns."""

    def __init__(self) -> None:
        self._cache: dict[bytes, Array] = {}

    def compute_returns(
        self, header: RunStarted, seat: int, baseline: str, episode_count: int, first_episode: int = 0
    ) -> Array:
        """Return the total rewards of `baseline` in `seat`, in `episode_count` of the run's worlds."""
        worlds = header.get_world_range(range(first_episode, first_episode + episode_count))
        kinds = _substitute_baseline(header, seat, baseline)
        return self._simulate(header, seat, kinds, header.seed, header.split, worlds)

    def compute_self_play_returns(self, header: RunStarted, seat: int, episode_count: int) -> Array:
        """Return the total rewards of `seat` in the run's first worlds when the heuristic plays every seat."""
        worlds = header.get_world_range(range(episode_count))
        kinds = [Kind.HEURISTIC] * len(header.seats)
        return self._simulate(header, seat, kinds, header.seed, header.split, worlds)

    def select_best_baseline(self, header: RunStarted, seat: int) -> str:
        """Return the name of the baseline with the highest mean return in `seat`.

        It is selected on separate worlds, because the maximum over a run's own worlds would be biased upward.
        """
        episode_count = min(_MAX_SELECTION_EPISODES, compute_max_batch_size(header.scenario))
        worlds = range(max(episode_count, _MIN_SELECTION_EPISODES))

        def compute_mean_return(baseline: str) -> float:
            kinds = _substitute_baseline(header, seat, baseline)
            return float(self._simulate(header, seat, kinds, _SELECTION_SEED, "validation", worlds).mean())

        return max(BASELINES, key=compute_mean_return)

    def _simulate(
        self, header: RunStarted, seat: int, kinds: Sequence[Kind | None], seed: str, split: Split, worlds: range
    ) -> Array:
        scenario = remove_ablations(header.scenario, seat)
        inputs = msgspec.msgpack.encode((scenario, header.pool, kinds, seed, split, worlds.start, worlds.stop))
        cache_key = hashlib.sha256(inputs).digest()
        if cache_key not in self._cache:
            self._cache[cache_key] = simulate_scripted_returns(
                build_parameters(scenario), scenario.pools[header.pool], kinds, int(seed), split, worlds
            )
        return self._cache[cache_key][:, seat]


def _substitute_baseline(header: RunStarted, seat: int, baseline: str) -> list[Kind | None]:
    """Return the kinds of the run's seats with `baseline` in `seat`. None marks a seat that the pool fills."""
    kinds = [assignment.kind for assignment in header.seats]
    kinds[seat] = KINDS_BY_NAME[baseline]
    return kinds
