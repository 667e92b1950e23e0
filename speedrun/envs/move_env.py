"""The environment logic of a scenario without talk.

Each step is one compiled call that samples the scripted seats' actions, applies the transition and deals the next step.
"""

import numbers
from collections.abc import Sequence
from typing import Any, override

import numpy as np

from speedrun.actions.action import Completion
from speedrun.constants import ACTION_ERROR_REASONS, REWARD_COMPONENTS
from speedrun.engine.answers import MOVE_CODEC, Answer, decode_answer, decode_choice
from speedrun.engine.dealing import DealGenerator
from speedrun.engine.state import OUTCOME_DTYPE, PRIVATE_STATE_DTYPE, Array
from speedrun.envs.core import BatchEnv, EnvAction, SeatSnapshot
from speedrun.envs.env_config import ACTION_FIELD_COUNT, list_action_limits
from speedrun.errors import SpeedRunError
from speedrun.observations.observation import Observation, ObservationHistory
from speedrun.observations.seat_view import PackedViewSnapshot
from speedrun.simulator import BatchSimulator, copy_actions_to_moves

# Rewards are read through a view of each outcome record as a row of float64 values.
_OUTCOME_FLOATS_DTYPE = np.dtype((np.float64, (OUTCOME_DTYPE.itemsize // 8,)))
_COLUMNS_BY_FIELD = {name: offset // 8 for name, (_, offset, *_) in (OUTCOME_DTYPE.fields or {}).items()}
_REWARD_COLUMN = _COLUMNS_BY_FIELD["reward"]
_COMPONENT_COLUMNS = slice(_COLUMNS_BY_FIELD[REWARD_COMPONENTS[0]], None)
# All reward components as one opaque item. NumPy copies such items much faster than short rows.
_PACKED_COMPONENTS_DTYPE = np.dtype((np.void, 8 * len(REWARD_COMPONENTS)))


class MoveBatchEnv(BatchEnv[BatchSimulator]):
    """A `BatchEnv` in which each call plays one step."""

    _TRANSIENT_ATTRIBUTES = BatchEnv._TRANSIENT_ATTRIBUTES | {"_move_fields", "_outcome_floats", "_action_errors"}

    @override
    def _start_episodes(self, deal_generator: DealGenerator) -> None:
        self._create_simulator(deal_generator)
        # One snapshot per step, with the private state of every seat. It stays empty if `batch_size` exceeds 1.
        self._step_snapshots: list[PackedViewSnapshot] = []
        self._update_histories()

    @override
    def _save_progress(self) -> object:
        return self.simulator.steps_played, [array.tobytes() for array in _list_mutable_arrays(self.simulator)]

    @override
    def _restore_progress(self, deal_generator: DealGenerator, progress: Any) -> None:
        simulator = self._create_simulator(deal_generator)
        simulator.steps_played, array_contents = progress
        for array, content in zip(_list_mutable_arrays(simulator), array_contents, strict=True):
            array.reshape(-1).view(np.uint8)[:] = np.frombuffer(content, np.uint8)

    def _create_simulator(self, deal_generator: DealGenerator) -> BatchSimulator:
        external_seat_mask = sum(1 << seat for seat in (*self.config.controlled_seats, *self._custom_seats))
        simulator = BatchSimulator(self.config.parameters_array, deal_generator, external_seat_mask, self._thread_pool)
        self._simulator = simulator
        self._move_fields = MOVE_CODEC.as_int64_view(simulator.moves)
        self._outcome_floats = simulator.outcomes.view(_OUTCOME_FLOATS_DTYPE)
        self._action_errors = simulator.outcomes["fault"]
        self._histories_by_seat = {}
        return simulator

    @override
    def step_batch(self, actions: Array) -> None:
        self.check_in_progress()
        self._set_numeric_actions(actions, self._controlled_seats)
        self._advance({})

    @override
    def step_single(self, actions: Sequence[EnvAction]) -> None:
        self.check_in_progress()
        answers_by_seat = {}
        for index, (seat, action) in enumerate(zip(self.config.controlled_seats, actions, strict=True)):
            if isinstance(action, np.ndarray | list | tuple | numbers.Number):
                self._set_numeric_actions(np.asarray(action)[None, None], self._controlled_seats[index : index + 1])
            else:
                self._move_fields[0, seat], completion = _decode_action(action)
                if completion:
                    answers_by_seat[seat] = Answer(texts=[completion])
        self._advance(answers_by_seat)

    def _set_numeric_actions(self, actions: Array, seats: Array) -> None:
        """Validate `actions`, which have the shape [episode, seat, field], and copy them to the simulator's moves."""
        if actions.dtype.kind not in "iu" or actions.shape != (self._batch_size, len(seats), ACTION_FIELD_COUNT):
            raise SpeedRunError(
                "an action must be 4 integers (location, strategy, offer, signal), "
                f"not {actions.dtype} of shape {actions.shape[2:]}"
            )
        invalid_episode = copy_actions_to_moves(
            self.config.parameters_array, actions.astype(np.int64, "C", copy=False), seats, self.simulator.moves
        )
        if invalid_episode >= 0:
            raise SpeedRunError(
                f"the fields of an action must be at least 0 and below {list_action_limits(self.config.scenario)}; "
                f"got {actions[invalid_episode].tolist()}"
            )

    @override
    def _play_turn(self, answers_by_seat: dict[int, Answer]) -> None:
        simulator = self.simulator
        for seat, custom_seat in self._custom_seats.items():
            answer = custom_seat.compute_answer(self.config.parameters_array, simulator.get_view(seat))
            answers_by_seat[seat] = answer
            self._move_fields[:, seat] = MOVE_CODEC.as_int64_view(decode_answer(answer, self._batch_size))
        # `play_steps` overwrites this step's deals with those of the next step.
        deals = simulator.state.deal.copy() if self._sink else None
        simulator.play_steps()
        self.is_done = simulator.steps_played == simulator.horizon
        self._update_histories()
        if self._sink and deals is not None:
            answers = [
                answers_by_seat.get(seat) or Answer.from_moves(simulator.moves[:, seat])
                for seat in range(self.config.scenario.seats)
            ]
            self._sink.record_step(deals, answers, simulator.outcomes, simulator.total_rewards)
        if self.is_done:
            for custom_seat in self._custom_seats.values():
                custom_seat.end_episodes()

    def _update_histories(self) -> None:
        """Append the current state to the histories of the custom opponents and of `get_observation`."""
        simulator = self.simulator
        for seat, custom_seat in self._custom_seats.items():
            custom_seat.observe(simulator.get_view(seat), self.config.public_scenario, self._first_world)
        if self._batch_size == 1:
            state = simulator.state
            self._step_snapshots.append(
                PackedViewSnapshot(state.private.tobytes(), state.public.tobytes(), state.trust.tobytes())
            )

    @override
    def get_observation(self, seat: int) -> Observation:
        snapshot_count = self.simulator.steps_played + 1
        history = self._histories_by_seat.get(seat)
        if history is None:
            history = ObservationHistory(self.config.public_scenario, self._first_world)
            self._histories_by_seat[seat] = history
        seat_bytes = slice(seat * PRIVATE_STATE_DTYPE.itemsize, (seat + 1) * PRIVATE_STATE_DTYPE.itemsize)
        for snapshot in self._step_snapshots[len(history.snapshots) : snapshot_count]:
            history.snapshots.append(
                PackedViewSnapshot(snapshot.private_state[seat_bytes], snapshot.public_state, snapshot.trust)
            )
        return history.build_observation(0)

    @override
    def get_snapshots(self) -> list[tuple[SeatSnapshot, ...]]:
        snapshots_by_seat = []
        for seat in self.config.controlled_seats:
            view = self.simulator.get_view(seat)
            history = ObservationHistory(self.config.public_scenario, self._first_world)
            history.append_view(view)
            rewards = view.private["reward"].tolist()
            snapshots_by_seat.append(map(SeatSnapshot, history.build_observations(), rewards, strict=True))
        return list(zip(*snapshots_by_seat, strict=True))

    @override
    def get_step_result(self, seat: int) -> tuple[float, dict[str, float], str | None]:
        outcome = self._outcome_floats[0, seat].tolist()
        components = dict(zip(REWARD_COMPONENTS, outcome[_COMPONENT_COLUMNS], strict=False))
        return outcome[_REWARD_COLUMN], components, ACTION_ERROR_REASONS[self._action_errors.item(seat)]

    @override
    def get_batch_rewards(self, seat: int) -> tuple[Array, dict[str, Array]]:
        outcomes = self._outcome_floats[:, seat]
        components = np.empty((self._batch_size, len(REWARD_COMPONENTS)))
        packed_components = outcomes[:, _COMPONENT_COLUMNS].view(_PACKED_COMPONENTS_DTYPE)
        components.view(_PACKED_COMPONENTS_DTYPE)[:, 0] = packed_components[:, 0]
        return outcomes[:, _REWARD_COLUMN].copy(), dict(zip(REWARD_COMPONENTS, components.T, strict=True))


def _list_mutable_arrays(simulator: BatchSimulator) -> list[Array]:
    """Return every array that a step modifies."""
    return [*simulator.state, simulator.moves, simulator.outcomes]


def _decode_action(action: Any) -> tuple[tuple[int, ...], Completion | None]:
    try:
        return decode_choice(action)
    except TypeError, ValueError:
        raise SpeedRunError(
            f"an action must be 4 integers, an Action, a dict of its fields or text, not {type(action).__name__}"
        ) from None
