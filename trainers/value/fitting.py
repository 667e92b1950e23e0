"""Fits the value function by value iteration on the simulator.

Two networks supply each other's targets. The afterstate network predicts the best action value of the next step, and
so averages over the next deal. The action network predicts a move's reward plus the value of its afterstate, and so
averages over the opponents' moves. Several candidate moves are played in each state with common random numbers, and the
loss emphasizes the differences between them, which are all that a decision depends on.
"""

from collections.abc import Sequence

import numpy as np
import torch
from msgspec.structs import astuple
from torch import Tensor, nn

from speedrun.config.scenario import Pool, Scenario
from speedrun.config.scenario_loader import resolve_pool_name
from speedrun.constants import Strategy
from speedrun.engine.parameters import build_parameters
from speedrun.engine.state import Array, State
from speedrun.engine.transition import is_location_open
from speedrun.errors import SpeedRunError
from speedrun.infra.seeding import derive_seed
from speedrun.infra.validation import validate_integer
from trainers.config.value import Value
from trainers.value.episodes import TrainingEpisodes
from trainers.value.features import encode_states
from trainers.value.moves import list_useful_moves
from trainers.value.network import FitArguments, ValueNetwork, build_perceptron, use_one_thread
from trainers.value.transitions import get_token_reward, play_candidates, sample_seat_moves, select_states

_BATCH_SIZE = 256
_BATCH_COUNT = 8
_CANDIDATE_COUNT = 8
_LEARNING_RATE = 6e-3
# The weight in the loss of the error that all candidates of a state share, relative to that of their differences.
_SHARED_ERROR_WEIGHT = 0.02
# The temperatures, in units of the reward scale, at which the played move and the other candidates are sampled.
_PLAY_TEMPERATURE = 0.1
_CANDIDATE_TEMPERATURE = 1.0
# The probability of continuing an episode with another candidate, which covers the states of a weaker policy.
_EXPLORATION_PROBABILITY = 0.15
# The value of a move that is not available. It is finite, so that it can be multiplied by zero.
_UNAVAILABLE_VALUE = -1e9


def fit_value_network(
    scenario: Scenario, pools: Sequence[str], settings: Value, seed: int, *, seat: int = 0
) -> ValueNetwork:
    """Fit a value function on the CPU. The same arguments give the same network on one machine.

    Args:
        scenario: The scenario to simulate.
        pools: The names of the scenario's pools that supply the opponents, in equal shares. A custom opponent is
            simulated by the fallback policy.
        settings: The size of the network, and the length and discount of the fit.
        seed: Determines the initial weights and the simulated episodes, which are of the train split.
        seat: The seat whose moves the function values.

    Raises:
        SpeedRunError: `pools` is empty, or names an unknown pool or one with held-out opponents, or `seat` is not a
            seat of the scenario.
    """
    arguments = FitArguments(scenario, tuple(pools), settings, seed, seat)
    iteration = run_value_iteration(arguments)
    return ValueNetwork(iteration.afterstate_network, arguments, iteration.reward_scale)


def run_value_iteration(arguments: FitArguments) -> ValueIteration:
    """Run the fit of `fit_value_network`, and return both networks. It raises the same errors."""
    scenario, pools, settings, seed, seat = astuple(arguments)
    validate_integer("seat", seat, 0, scenario.seats - 1)
    if scenario.talk:
        raise SpeedRunError("the value function cannot be fitted in a scenario with talk")
    parameters_array = build_parameters(scenario)
    rng = np.random.default_rng(derive_seed("value", seed))
    episodes = TrainingEpisodes(
        parameters_array, _resolve_pools(scenario, pools), seat, _BATCH_COUNT * _BATCH_SIZE, rng
    )
    with use_one_thread(), torch.enable_grad():
        iteration = ValueIteration(parameters_array, episodes, settings, rng)
        for step in range(settings.steps):
            start = step % _BATCH_COUNT * _BATCH_SIZE
            iteration.update_networks(slice(start, start + _BATCH_SIZE), _LEARNING_RATE * (1 - step / settings.steps))
    return iteration


def _resolve_pools(scenario: Scenario, input_names: Sequence[str]) -> list[Pool]:
    if not input_names:
        raise SpeedRunError("pools is empty: the value function needs at least one pool to be fitted on")
    names = dict.fromkeys(resolve_pool_name(name, scenario) for name in input_names)
    for name in names:
        if scenario.pools[name].is_held_out:
            raise SpeedRunError(f"pool {name!r} has held-out opponents, which are reserved for evaluation")
    return [scenario.pools[name] for name in names]


def _build_effect_matrix(moves: Array) -> Tensor:
    """Return which additive effects apply to which move, indexed by [effect, move]. Similar moves share effects."""
    rows = [np.ones((1, len(moves)), bool)]
    for names in (["location", "strategy"], ["strategy", "signal"], ["offer"], ["location", "offer"]):
        _, groups = np.unique(moves[names], return_inverse=True)
        rows.append(np.arange(groups.max() + 1)[:, None] == groups)
    return torch.from_numpy(np.vstack([*rows, 0.3 * np.eye(len(moves))])).float()


def _compute_paired_loss(errors: Tensor, weights: Tensor) -> Tensor:
    """Return the loss of `errors`, which is indexed by [state, candidate]. `weights` is indexed by [state, 1]."""
    shared_errors = errors.mean(1, keepdim=True)
    return (weights * ((errors - shared_errors).square() + _SHARED_ERROR_WEIGHT * shared_errors.square())).mean()


class ValueIteration:
    """The two networks and their optimizer.

    Both networks predict in units of the reward scale, and exclude the terminal value of the tokens that the learner
    already holds, which therefore is not discounted. The action network also excludes the reward for the step's
    utility, whose expectation is known exactly.

    Attributes:
        afterstate_network: The network that `ValueNetwork` uses.
        moves: The moves that the action network values.
        reward_scale: The reward that corresponds to a prediction of 1.
    """

    def __init__(
        self, parameters_array: Array, episodes: TrainingEpisodes, settings: Value, rng: np.random.Generator
    ) -> None:
        self._parameters_array = parameters_array
        self._episodes = episodes
        self.reward_scale = episodes.reward_scale
        self._learner = episodes.learner
        self._discount = settings.discount
        self._rng = rng
        # The larger offers are rarely the best, but their values must be learned too.
        max_offer = int(parameters_array[0].tokens.max_offer)
        self.moves = list_useful_moves(parameters_array, (max_offer * 2 // 5, max_offer))
        self._effect_matrix = _build_effect_matrix(self.moves)
        self._utility_columns = torch.from_numpy(self.moves["location"] * len(Strategy) + self.moves["strategy"])
        self._offers = np.unique(self.moves["offer"])
        is_open = np.array([[is_location_open(locked, move.location) for move in self.moves] for locked in (0, 1)])
        is_available = is_open[:, None] & (self.moves["offer"] <= self._offers[:, None])
        # Indexed by [locked out, index of the highest affordable offer, move].
        self._availability_penalties = np.where(is_available, 0, _UNAVAILABLE_VALUE).astype(np.float32)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(int(rng.integers(2**63)))
            self.afterstate_network = build_perceptron(settings.width, 1)
            self._action_network = build_perceptron(settings.width, len(self._effect_matrix))
        self._weights = [*self.afterstate_network.parameters(), *self._action_network.parameters()]
        self._optimizer = torch.optim.Adam(self._weights, betas=(0.9, 0.99), fused=True)

    def update_networks(self, rows: slice, learning_rate: float) -> None:
        """Take one optimizer step on the episodes in `rows`, and advance each of them by one game step."""
        states = self._episodes.read_states(rows)
        predictions, action_values = self.predict_action_values(states)
        move_indices = self._sample_candidates(action_values.numpy())
        seat_moves = sample_seat_moves(self._parameters_array, states, self._rng)
        candidates = self.moves.take(move_indices)
        transitions = play_candidates(self._parameters_array, states, self._learner, seat_moves, candidates)
        afterstate_values = self.afterstate_network(torch.from_numpy(transitions.features)).view(move_indices.shape)

        transitions.batch.apply_deal(self._episodes.sample_next_deals(states.deal).repeat(_CANDIDATE_COUNT))
        with torch.no_grad():
            afterstate_targets = (
                self.predict_action_values(transitions.batch.state)[1].amax(1).view_as(afterstate_values)
            )
        held_tokens = states.public["tokens"][:, [self._learner]]
        rewards = transitions.side_rewards - get_token_reward(self._parameters_array) * held_tokens
        is_continuing = torch.from_numpy(transitions.is_continuing).float()
        action_targets = self._normalize_rewards(rewards) + self._discount * is_continuing * afterstate_values.detach()

        action_errors = predictions.gather(1, torch.from_numpy(move_indices)) - action_targets
        loss = _compute_paired_loss(action_errors, torch.ones(1))
        loss += _compute_paired_loss(afterstate_values - afterstate_targets, is_continuing)
        self._optimizer.param_groups[0]["lr"] = learning_rate
        self._optimizer.zero_grad()
        loss.backward()
        self._optimizer.step()

        is_exploring = self._rng.random(_BATCH_SIZE) < _EXPLORATION_PROBABILITY
        played_columns = is_exploring * self._rng.integers(_CANDIDATE_COUNT, size=_BATCH_SIZE)
        played_rows = np.arange(_BATCH_SIZE) * _CANDIDATE_COUNT + played_columns
        self._episodes.write_states(rows, select_states(transitions.batch.state, played_rows))

    def _normalize_rewards(self, rewards: Array) -> Tensor:
        return torch.from_numpy(rewards / self.reward_scale).float()

    def predict_action_values(self, states: State) -> tuple[Tensor, Tensor]:
        """Return the action network's predictions and the complete action values, both indexed by [state, move]."""
        features, utility_rewards = encode_states(self._parameters_array, states, self._learner)
        hidden = self._action_network[:-1](torch.from_numpy(features))
        # Multiplying the output layer's weights by the effect matrix costs less than multiplying its outputs.
        output_layer = self._action_network[-1]
        predictions = nn.functional.linear(
            hidden, self._effect_matrix.T @ output_layer.weight, output_layer.bias @ self._effect_matrix
        )
        offer_indices = self._offers.searchsorted(states.public["tokens"][:, self._learner], side="right") - 1
        values = torch.from_numpy(
            self._availability_penalties[states.private["locked_out"][:, self._learner], offer_indices]
        )
        values += self._normalize_rewards(utility_rewards).flatten(1).index_select(1, self._utility_columns)
        return predictions, values.add_(predictions.detach())

    def _sample_candidates(self, action_values: Array) -> Array:
        """Return move indices by [state, candidate]. Column 0 is nearly greedy, and the others are all different."""
        play_noise, candidate_noise = -np.log(
            self._rng.standard_exponential((2, *action_values.shape), np.float32) + 1e-30
        )
        ranking = np.argsort(-(action_values + _CANDIDATE_TEMPERATURE * candidate_noise), axis=1)
        played_indices = (action_values + _PLAY_TEMPERATURE * play_noise).argmax(1)
        return np.column_stack([played_indices, ranking[:, : _CANDIDATE_COUNT - 1]])
