"""Samples the opponents of a league's learner, which is its latest adapter.

The population consists of scripted opponents and recent adapters. The worse the learner has scored against a member,
the more often that member is sampled.
"""

import math
import random
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean, pstdev

from replay.evaluation.baseline_returns import BaselineReturns
from replay.log.reader import Run

# This fraction of the probability is uniform, so that the learner does not forget how to play against easy members.
_UNIFORM_WEIGHT = 0.25


def compute_member_scores(runs: Iterable[Run], member_names: Mapping[str, str]) -> dict[str, float]:
    """Return the learner's mean score in the episodes that each member played in.

    A score is the return of seat 0 minus the hermit's return in the same world, which removes the world's variance.

    Args:
        runs: The runs in which the learner played seat 0.
        member_names: The name of each member, by the revision of its weights or by its scripted kind.
    """
    scores_by_member: defaultdict[str, list[float]] = defaultdict(list)
    baseline_returns = BaselineReturns()
    for run in runs:
        if not run.finished_episode_count:
            continue
        hermit_returns = baseline_returns.compute_returns(run.header, 0, "hermit", run.finished_episode_count)
        scores = run.read_total_rewards()[:, 0] - hermit_returns
        opponents = {member_names[seat.details.get("revision", seat.agent)] for seat in run.header.seats[1:]}
        for member in opponents:
            scores_by_member[member] += scores.tolist()
    return {member: fmean(scores) for member, scores in scores_by_member.items()}


def compute_sampling_weights(members: Sequence[str], scores: Mapping[str, float]) -> dict[str, float]:
    """Return the probability with which each member is sampled for a seat.

    Apart from the uniform part, a score that is one standard deviation lower makes a member e times as likely. A
    member without a score counts as the hardest.
    """
    known_scores = list(scores.values()) or [0.0]
    min_score = min(known_scores)
    scale = pstdev(known_scores) or 1
    weights = {member: math.exp((min_score - scores.get(member, min_score)) / scale) for member in members}
    total_weight = sum(weights.values())
    uniform_probability = _UNIFORM_WEIGHT / len(members)
    return {
        member: uniform_probability + (1 - _UNIFORM_WEIGHT) * weight / total_weight
        for member, weight in weights.items()
    }


def sample_lineups(
    learner: str, probabilities: Mapping[str, float], lineup_count: int, seat_count: int, seed: int
) -> list[list[str]]:
    """Return line-ups that have `learner` in seat 0. The first has `learner` in every seat."""
    rng = random.Random(seed)
    lineups = [[learner] * seat_count]
    for _ in range(lineup_count - 1):
        opponents = rng.choices(list(probabilities), list(probabilities.values()), k=seat_count - 1)
        lineups.append([learner, *opponents])
    return lineups
