"""Answers a belief probe from the planner's posterior, as the reference for a model's answer."""

import numpy as np

from speedrun.agents.scripted_answers import sample_moves
from speedrun.constants import HELD_OUT_KINDS, KIND_NAMES, KINDS_BY_NAME, LOCATIONS, Kind
from speedrun.engine.state import Array, View
from speedrun.observations.opponent_prompt import OTHER_CLASS
from speedrun.observations.probe_prompt import SeatBelief
from speedrun.planner.belief import Belief
from speedrun.planner.talk_belief import TalkBelief

# Sampling adds at most 0.001 to a Brier score.
_SAMPLE_COUNT = 1024
_SAMPLE_KEY = 1


def compute_planner_belief(belief: Belief, seat: int, kinds: list[str]) -> SeatBelief:
    """Return what `belief`, which has one episode and precedes a move, says about the other seat `seat`."""
    states = belief.sample_states(0, _SAMPLE_COUNT, _SAMPLE_KEY)
    private_states = states.private[:, seat].copy()
    private_states["key"] = np.random.default_rng(_SAMPLE_KEY).integers(2**63, size=_SAMPLE_COUNT)
    view = View(private_states, states.public, states.trust)
    if isinstance(belief, TalkBelief) and belief.view.talk:
        relations = belief.get_talk_state(0).relations[:, seat].repeat(_SAMPLE_COUNT, axis=0)
        view = view._replace(talk=belief.view.talk._replace(relations=relations))
    moves = sample_moves(belief.parameters_array, view)
    location_counts = np.bincount(moves["location"], minlength=len(LOCATIONS))
    return SeatBelief(
        _convert_kinds(belief.compute_kind_probabilities(0)[seat], kinds),
        dict(zip(LOCATIONS, (location_counts / _SAMPLE_COUNT).tolist(), strict=True)),
        float(moves["strategy"].mean()),
    )


def _convert_kinds(probabilities: Array, kinds: list[str]) -> dict[str, float]:
    """Return the probability of each of `kinds`. That of an unknown policy is split among those outside the prior."""
    converted = dict.fromkeys(kinds, 0.0)
    unknown_kinds = [name for name in kinds if name == OTHER_CLASS or KINDS_BY_NAME[name] in HELD_OUT_KINDS]
    for kind, probability in zip(Kind, probabilities.tolist(), strict=True):
        names = unknown_kinds if kind == Kind.UNKNOWN else [KIND_NAMES[kind]]
        for name in names:
            converted[name if name in converted else OTHER_CLASS] += probability / len(names)
    return converted
