"""Learns a best response to a fast agent, as a `LinearPolicy` that every other seat shares, by PPO."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple, override

import numpy as np

from actors.experiments.matches import MatchPlayer
from speedrun.agents.linear_policy import MOVE_HEADS, TALK_HEADS, LinearPolicy, PolicyWeights, compute_features
from speedrun.engine.state import Array
from speedrun.observations.observation import Observation

_ITERATION_COUNT = 40
_UPDATES_PER_ITERATION = 8
_DISCOUNT = 0.7
_LEARNING_RATE = 0.05
_CLIP_RANGE = 0.3
_ENTROPY_WEIGHT = 0.02
_ADAM_DECAYS = (0.9, 0.99)
# This exceeds the number of distinct features with 16 seats.
_MAX_FEATURES = 128
_HEADS = MOVE_HEADS | TALK_HEADS


class _Sample(NamedTuple):
    """One decision of one seat. Samples sort in an order that does not depend on the scheduling of threads."""

    episode: int
    turn_index: int
    seat: int
    step: int
    features: dict[str, float]
    choices: dict[str, int]


class _ExploringPolicy(LinearPolicy):
    """Samples each choice from the softmax of its scores, and records it."""

    episodes_at_once = 1024

    def __init__(self, matrices: Mapping[str, Array], feature_indices: Mapping[str, int]) -> None:
        super().__init__({})
        self._matrices = matrices
        self._feature_indices = feature_indices
        self.samples: list[_Sample] = []

    @override
    def select_choices(self, observation: Observation, heads: Mapping[str, Sequence[str]]) -> list[str]:
        features = compute_features(observation)
        vector = _build_feature_matrix([features], self._feature_indices)[0]
        choices = {}
        for head, names in heads.items():
            scores = vector @ self._matrices[head]
            (choices[head],) = observation.random.choices(range(len(names)), np.exp(scores - scores.max()).tolist())
        position = observation.episode, observation.turn_index, observation.seat, observation.step
        self.samples.append(_Sample(*position, features, choices))
        return [heads[head][index] for head, index in choices.items()]


def _build_feature_matrix(rows: Sequence[Mapping[str, float]], feature_indices: Mapping[str, int]) -> Array:
    matrix = np.zeros((len(rows), _MAX_FEATURES))
    for vector, features in zip(matrix, rows, strict=True):
        for name, value in features.items():
            if name in feature_indices:
                vector[feature_indices[name]] = value
    return matrix


class _Adam:
    """The weights of one head, with the state of their optimizer."""

    def __init__(self, choice_count: int) -> None:
        self.weights, self._mean, self._mean_square = np.zeros((3, _MAX_FEATURES, choice_count))
        self._update_count = 0

    def ascend_gradient(self, gradient: Array) -> None:
        first_decay, second_decay = _ADAM_DECAYS
        self._update_count += 1
        self._mean += (1 - first_decay) * (gradient - self._mean)
        self._mean_square += (1 - second_decay) * (gradient**2 - self._mean_square)
        scale = np.sqrt(self._mean_square / (1 - second_decay**self._update_count)) + 1e-8
        self.weights += _LEARNING_RATE * self._mean / (1 - first_decay**self._update_count) / scale


def learn_best_response(player: MatchPlayer, episode_count: int) -> PolicyWeights:
    """Return the weights that are learned in at most `episode_count` episodes against the agent of `player`."""
    optimizers = {head: _Adam(len(choices)) for head, choices in _HEADS.items()}
    feature_indices: dict[str, int] = {}
    iteration_count = min(_ITERATION_COUNT, episode_count)
    for iteration in range(iteration_count):
        policy = _ExploringPolicy({head: item.weights for head, item in optimizers.items()}, feature_indices)
        match = player.play_search(iteration, episode_count // iteration_count, opponent=policy)
        samples = sorted(policy.samples, key=lambda sample: sample[:3])
        for name in (name for sample in samples for name in sample.features):
            feature_indices.setdefault(name, len(feature_indices))
        returns = match.compute_step_leads()
        for step_index in reversed(range(returns.shape[1] - 1)):
            returns[:, step_index] += _DISCOUNT * returns[:, step_index + 1]
        samples_by_heads = defaultdict(list)
        for sample in samples:
            samples_by_heads[tuple(sample.choices)].append(sample)
        for heads, group in samples_by_heads.items():
            features = _build_feature_matrix([sample.features for sample in group], feature_indices)
            advantages = _compute_advantages(
                features, np.array([returns[item.episode, item.step - 1] for item in group])
            )
            for head in heads:
                _update_head(optimizers[head], features, np.array([item.choices[head] for item in group]), advantages)
    return {
        head: {
            choice: {name: round(float(column[index]), 3) for name, index in feature_indices.items()}
            for choice, column in zip(_HEADS[head], optimizer.weights.T, strict=True)
        }
        for head, optimizer in optimizers.items()
        if optimizer.weights.any()
    }


def _compute_advantages(features: Array, returns: Array) -> Array:
    """Return the standardized residuals of a linear estimate of `returns`."""
    coefficients = np.linalg.solve(features.T @ features + np.eye(_MAX_FEATURES), features.T @ returns)
    residuals = returns - features @ coefficients
    return np.asarray(residuals / (residuals.std() + 1e-8))


def _update_head(optimizer: _Adam, features: Array, choices: Array, advantages: Array) -> None:
    is_chosen = np.eye(optimizer.weights.shape[1])[choices]
    sampling_probabilities = None
    for _ in range(_UPDATES_PER_ITERATION):
        scores = features @ optimizer.weights
        log_probabilities = scores - np.logaddexp.reduce(scores, axis=1, keepdims=True)
        probabilities = np.exp(log_probabilities)
        chosen_probabilities = (probabilities * is_chosen).sum(axis=1)
        if sampling_probabilities is None:
            sampling_probabilities = chosen_probabilities
        ratios = chosen_probabilities / sampling_probabilities
        is_unclipped = np.sign(advantages) * (ratios - 1) < _CLIP_RANGE
        gradients = (advantages * ratios * is_unclipped)[:, None] * (is_chosen - probabilities)
        entropies = -(probabilities * log_probabilities).sum(axis=1, keepdims=True)
        gradients -= _ENTROPY_WEIGHT * probabilities * (log_probabilities + entropies)
        optimizer.ascend_gradient(features.T @ gradients / len(features))
