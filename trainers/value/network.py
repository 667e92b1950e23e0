"""Defines `ValueNetwork`, which values the moves of a decision with a fitted afterstate network."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Self

import msgspec
import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import nn

from replay.playback.decisions import Decision, compute_state_hash
from speedrun.config.scenario import Scenario
from speedrun.constants import ActionError, Strategy
from speedrun.engine.parameters import build_parameters
from speedrun.engine.state import Array, State
from speedrun.errors import SpeedRunError
from speedrun.infra.atomic_write import write_bytes_atomically
from speedrun.planner.belief import Belief
from trainers.config.value import Value
from trainers.value.features import FEATURE_COUNT, FEATURES_VERSION, encode_states
from trainers.value.moves import list_useful_moves
from trainers.value.transitions import StateBatch, play_candidates, sample_seat_moves, select_states

# The number of states that are sampled from the belief per state in which the moves are simulated.
_STRATUM_SIZE = 16
_METADATA_KEY = "speedrun_value"


class FitArguments(msgspec.Struct, frozen=True):
    """The arguments of `fit_value_network`, which determine a network."""

    scenario: Scenario
    pools: tuple[str, ...]
    settings: Value
    seed: int
    seat: int


class _Metadata(msgspec.Struct):
    """What a network's file holds besides the weights. It is stored as a tensor of JSON bytes."""

    features_version: int
    arguments: FitArguments
    reward_scale: float


def build_perceptron(width: int, output_count: int) -> nn.Sequential:
    """Return a network from a state's features to `output_count` values, which are initially 0."""
    output_layer = nn.Linear(width, output_count)
    nn.init.zeros_(output_layer.weight)
    nn.init.zeros_(output_layer.bias)
    hidden_layers = [nn.Linear(FEATURE_COUNT, width), nn.ReLU(inplace=True), nn.Linear(width, width)]
    return nn.Sequential(*hidden_layers, nn.ReLU(inplace=True), output_layer)


@contextlib.contextmanager
def use_one_thread() -> Iterator[None]:
    """Run PyTorch on one thread and without autocast, so that results do not depend on the caller's settings."""
    thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with torch.autocast("cpu", enabled=False):
            yield
    finally:
        torch.set_num_threads(thread_count)


class ValueNetwork:
    """A fitted value function for one seat in one scenario. `fit_value_network` and `load` create one.

    Attributes:
        arguments: The arguments with which it was fitted.
        useful_moves: Each location, strategy and signal, with each offer that can be the best.
    """

    def __init__(self, afterstate_network: nn.Module, arguments: FitArguments, reward_scale: float) -> None:
        self.arguments = arguments
        self._seat = arguments.seat
        self._settings = arguments.settings
        self._afterstate_network = afterstate_network.requires_grad_(False)
        self._reward_scale = reward_scale
        self._parameters_array = build_parameters(arguments.scenario)
        self.useful_moves = list_useful_moves(self._parameters_array)

    def save(self, path: str | Path) -> None:
        """Write the network to a safetensors file atomically, creating its directory if necessary."""
        write_bytes_atomically(Path(path), self.to_bytes())

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Read a network that `save` wrote.

        Raises:
            SpeedRunError: The file cannot be read, is not a value network, or has another version of the features.
        """
        try:
            return cls.from_bytes(Path(path).read_bytes())
        except (OSError, SpeedRunError) as error:
            raise SpeedRunError(f"cannot read {path}: {error}") from error

    def to_bytes(self) -> bytes:
        """Return the network in the safetensors format."""
        metadata = msgspec.json.encode(_Metadata(FEATURES_VERSION, self.arguments, self._reward_scale))
        metadata_tensor = torch.frombuffer(bytearray(metadata), dtype=torch.uint8)
        return safetensors.torch.save({**self._afterstate_network.state_dict(), _METADATA_KEY: metadata_tensor})

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        """Decode the result of `to_bytes`.

        Raises:
            SpeedRunError: `content` is not a value network, or has another version of the features.
        """
        try:
            tensors = safetensors.torch.load(content)
            if _METADATA_KEY not in tensors:
                raise SpeedRunError(f"the data is not a value network: it has no tensor {_METADATA_KEY!r}")
            metadata = msgspec.json.decode(tensors.pop(_METADATA_KEY).numpy().tobytes(), type=_Metadata)
            if metadata.features_version != FEATURES_VERSION:
                raise SpeedRunError(
                    f"the value network has features of version {metadata.features_version}, but version "
                    f"{FEATURES_VERSION} is required. Delete it and fit it again."
                )
            with torch.device("meta"):  # This leaves the global random number generator unchanged.
                network = build_perceptron(metadata.arguments.settings.width, 1)
            network.load_state_dict(tensors, assign=True)
        except (RuntimeError, safetensors.SafetensorError, msgspec.DecodeError) as error:
            raise SpeedRunError(f"the data is not a value network: {error}") from error
        return cls(network, metadata.arguments, metadata.reward_scale)

    def can_estimate(self, belief: Belief) -> bool:
        """Return whether `belief` is of the seat and the scenario for which the network was fitted."""
        has_same_parameters = belief.parameters_array.tobytes() == self._parameters_array.tobytes()
        return has_same_parameters and bool(belief.view.private["seat"][0] == self._seat)

    def estimate_values(self, decision: Decision, moves: Array) -> Array:
        """Return the expected discounted return of each of `moves`, given only what the seat had observed.

        The values are the same in every call, and moves with the same effect get exactly the same value. They include
        the penalties of invalid and locked-out moves, and the terminal value of the seat's tokens.

        Raises:
            SpeedRunError: The decision is of another seat or scenario.
        """
        return self.estimate_belief_values(decision.belief, 0, moves)

    def estimate_belief_values(self, belief: Belief, row: int, moves: Array) -> Array:
        """Return the values of `estimate_values` for episode `row` of `belief`."""
        if not self.can_estimate(belief):
            raise SpeedRunError(
                f"the value network values only seat {self._seat} in the scenario for which it was fitted, but the "
                "decision is of another seat or scenario"
            )
        key = int(compute_state_hash(belief.view, row), 16)
        states = belief.sample_states(row, _STRATUM_SIZE * self._settings.samples, key)
        return self.estimate_state_values(states, moves, key)

    def estimate_state_values(self, states: State, moves: Array, key: int) -> Array:
        """Return the mean value of each of `moves` over equally likely `states`, which the seat cannot tell apart.

        The reward for the step's utility is the exact expectation in each state. The rest of the value is simulated in
        a stratified sample of `settings.samples` states, with random numbers that depend only on `key`.
        """
        if len(moves) == 0:
            return np.empty(0)
        parameters_array = self._parameters_array
        seat_moves = sample_seat_moves(parameters_array, states, np.random.default_rng(key))
        distinct_moves, move_groups, is_playable = self._group_equivalent_moves(states, seat_moves, moves)
        utility_rewards = encode_states(parameters_array, states, self._seat).utility_rewards.mean(axis=0)
        values = np.zeros(len(distinct_moves))
        playable_moves = distinct_moves[is_playable]
        values[is_playable] = utility_rewards[playable_moves["location"], playable_moves["strategy"]]

        rows = _select_stratified_rows(states, self._seat, seat_moves, self._settings.samples)
        candidates = distinct_moves[None].repeat(len(rows), axis=0)
        transitions = play_candidates(
            parameters_array, select_states(states, rows), self._seat, seat_moves[rows], candidates
        )
        with use_one_thread():
            afterstate_values = self._afterstate_network(torch.from_numpy(transitions.features)).view(candidates.shape)
        future_weights = self._settings.discount * self._reward_scale * transitions.is_continuing
        values += (transitions.side_rewards + future_weights * afterstate_values.numpy()).mean(axis=0)
        return np.asarray(values[move_groups])

    def _group_equivalent_moves(self, states: State, seat_moves: Array, moves: Array) -> tuple[Array, Array, Array]:
        """Group `moves` by the action that the engine plays for them and by their penalties.

        Returns:
            One move per group, the group of each of `moves`, and whether each group's move is playable.
        """
        all_moves = seat_moves[:1].repeat(len(moves), axis=0)
        all_moves[:, self._seat] = moves
        batch = StateBatch(self._parameters_array, select_states(states, np.zeros(len(moves), int)))
        outcomes = batch.resolve_step(all_moves)[:, self._seat]
        is_playable = outcomes["fault"] == ActionError.NONE
        offers = outcomes["offer"] * (outcomes["strategy"] == Strategy.COOPERATE)  # A defector's offer has no effect.
        effects = [is_playable, offers, *(outcomes[name] for name in ("location", "strategy", "signal", "reward"))]
        _, indices, groups = np.unique(np.column_stack(effects), axis=0, return_index=True, return_inverse=True)
        return moves[indices], groups, is_playable[indices]


def _select_stratified_rows(states: State, learner: int, seat_moves: Array, count: int) -> Array:
    """Return `count` rows in which the opponents' kinds and moves have nearly the same frequencies as in all rows."""
    columns = [states.private["kind"], seat_moves["location"], seat_moves["strategy"]]
    sort_keys = np.hstack([np.delete(column, learner, axis=1) for column in columns]).T
    order = np.lexsort(sort_keys[::-1])
    return np.asarray(order[((np.arange(count) + 0.5) * len(order) / count).astype(int)])
