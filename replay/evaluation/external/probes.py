"""Scores the stored answers of belief probes against the truth, and beside the planner's posterior."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from replay.evaluation.schema import ProbeScores
from replay.evaluation.talk_metrics import compute_mean, compute_rate
from replay.evaluation.talk_schema import Measure
from replay.log.annotations import Probe, ProbedSeat
from speedrun.observations.probe_prompt import SeatBelief

_SHARED_LOCATIONS = ("office", "social")
_RATE_NAMES = ("invalid_rate", "kind_accuracy", "planner_kind_accuracy", "ignored_threat_rate")
# A seat is a threat at a location if the model gives its defection there at least this probability.
_THREAT_PROBABILITY = 0.5


def compute_probe_scores(agent: str, pool: str, probes: Sequence[tuple[int, Probe]]) -> ProbeScores:
    """Return the scores over `probes`, each of which comes with the ID of its world."""
    samples: dict[str, list[tuple[float, float]]] = defaultdict(list)
    for world_id, probe in probes:
        for other in probe.others:
            values = {"invalid_rate": float(other.model is None)}
            if other.model:
                values |= _score_belief(other.model, other)
                values |= {f"planner_{name}": value for name, value in _score_belief(other.planner, other).items()}
                for location in _SHARED_LOCATIONS:
                    if other.model.defection * other.model.locations.get(location, 0) >= _THREAT_PROBABILITY:
                        values["ignored_threat_rate"] = float(probe.cooperated_at == location)
            for name, value in values.items():
                samples[name].append((world_id, value))

    def compute_measure(name: str) -> Measure:
        world_ids, values = np.array(samples[name]).reshape(-1, 2).T
        return (
            compute_rate(world_ids, values, np.ones(len(values)))
            if name in _RATE_NAMES
            else compute_mean(world_ids, values)
        )

    return ProbeScores(agent, pool, *map(compute_measure, ProbeScores.__struct_fields__[2:]))


def _score_belief(belief: SeatBelief, truth: ProbedSeat) -> dict[str, float]:
    highest_probability = max(belief.kinds.values(), default=0.0)
    most_probable_kinds = [kind for kind, probability in belief.kinds.items() if probability == highest_probability]
    return {
        "kind_accuracy": (truth.kind in most_probable_kinds) / max(len(most_probable_kinds), 1),
        "kind_brier": _compute_brier_score(belief.kinds, truth.kind),
        "location_brier": _compute_brier_score(belief.locations, truth.location),
        "defection_brier": (belief.defection - truth.defected) ** 2,
    }


def _compute_brier_score(probabilities: Mapping[str, float], truth: str) -> float:
    return sum((probability - (name == truth)) ** 2 for name, probability in probabilities.items())
