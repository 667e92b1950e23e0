"""Measures how accurately the opponent head classifies the other seats, compared with the planner's belief."""

import math
import random
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from actors.agents.loader import LocalModelAgent
from replay.log.reader import LogReader
from replay.playback.decisions import Decision, sample_decisions
from speedrun import Observation
from speedrun.constants import KIND_NAMES, Kind
from speedrun.observations.opponent_prompt import OPPONENT_CLASSES, get_class_index, list_other_seats
from trainers.reporting.metrics import HeadAccuracy

_MAX_STATES = 1000
_MAX_STEP_RANGES = 10
# Row k is the one-hot class of kind k, so that a product with this matrix converts kind to class probabilities.
_CLASS_BY_KIND = np.eye(len(OPPONENT_CLASSES))[[get_class_index(KIND_NAMES.get(kind)) for kind in Kind]]


class _PredictionTarget(NamedTuple):
    """One other seat in one sampled state."""

    step_range: tuple[int, int]
    true_class: int
    planner_probabilities: NDArray[np.float64]


def measure_head_accuracy(agent: LocalModelAgent, log_path: Path) -> list[HeadAccuracy]:
    """Return the accuracy of the agent's head by range of game steps, in states sampled from its own log.

    Runs with held-out opponents are omitted, because those opponents belong to no class.
    """
    observations = []
    targets = []
    with LogReader(log_path) as log:
        runs = [run for run in log.read_runs() if not run.header.has_held_out_opponent]
        for decision in sample_decisions(runs, 0, _MAX_STATES, random.Random(0)):
            observation = decision.observation
            observations.append(observation)
            targets += _list_targets(decision, observation)
    if not targets:
        return []

    head_scores: defaultdict[tuple[int, int], list[float]] = defaultdict(list)
    planner_scores: defaultdict[tuple[int, int], list[float]] = defaultdict(list)
    for target, head_probabilities in zip(targets, agent.predict_opponents(observations), strict=True):
        head_scores[target.step_range].append(_score_prediction(head_probabilities, target.true_class))
        planner_scores[target.step_range].append(_score_prediction(target.planner_probabilities, target.true_class))
    return [
        HeadAccuracy(*step_range, guesses=len(scores), head=fmean(scores), planner=fmean(planner_scores[step_range]))
        for step_range, scores in sorted(head_scores.items())
    ]


def _list_targets(decision: Decision, observation: Observation) -> list[_PredictionTarget]:
    class_probabilities = decision.belief.compute_kind_probabilities(0) @ _CLASS_BY_KIND
    other_seats = list_other_seats(0, observation.scenario.seats)
    step_range = _find_step_range(observation.step, observation.horizon)
    return [
        _PredictionTarget(step_range, get_class_index(kind), class_probabilities[seat])
        for seat, kind in zip(other_seats, decision.other_seat_kinds, strict=True)
    ]


def _find_step_range(step: int, horizon: int) -> tuple[int, int]:
    """Return the first and the last step of the range that contains `step`. Steps are counted from 1."""
    range_length = math.ceil(horizon / _MAX_STEP_RANGES)
    first_step = 1 + (step - 1) // range_length * range_length
    return first_step, min(first_step + range_length - 1, horizon)


def _score_prediction(probabilities: ArrayLike, true_class: int) -> float:
    """Return 1/N if `true_class` is one of the N most probable, tied classes, and otherwise 0."""
    values = np.asarray(probabilities)
    is_most_probable = np.isclose(values, values.max())
    return float(is_most_probable[true_class] / is_most_probable.sum())
