"""The environment logic of a scenario with talk, in which each call plays one talk round or the move."""

import numbers
from collections.abc import Sequence
from typing import Any, override

import numpy as np

from speedrun.actions.action import Action
from speedrun.agents.scripted_answers import sample_answer
from speedrun.constants import ACTION_ERROR_REASONS, MESSAGE_ERROR_REASONS, REWARD_COMPONENTS
from speedrun.engine.answers import Answer, build_moves
from speedrun.engine.dealing import DealGenerator
from speedrun.engine.state import Array
from speedrun.engine.talk_state import TALK_REWARD_COMPONENTS
from speedrun.engine.turns import attach_forecasts, build_turn_answer, pack_turns
from speedrun.envs.core import BatchEnv, EnvAction, SeatSnapshot
from speedrun.envs.env_config import ACTION_FIELD_COUNT, list_action_limits
from speedrun.envs.episode_sink import StepTalk
from speedrun.envs.talk_encoding import convert_to_turns, encode_talk
from speedrun.errors import SpeedRunError
from speedrun.observations.conversation import ConversationBatch
from speedrun.observations.observation import Observation, ObservationHistory


class TalkBatchEnv(BatchEnv[ConversationBatch]):
    """A `BatchEnv` with talk. A talk round has no reward, because the move pays for the whole step.

    The seed and the seats' answers determine the state, so a copy replays those answers. So does the first request for
    an observation in a batch, which means that a learner that reads only features never pays for the text of messages.
    """

    _TRANSIENT_ATTRIBUTES = BatchEnv._TRANSIENT_ATTRIBUTES | {"_deal_generator", "_turn_answers"}

    @override
    def _start_episodes(self, deal_generator: DealGenerator) -> None:
        self._replay_turns(deal_generator, [], observing_seats=())
        self._show_custom_seats()

    @override
    def _save_progress(self) -> object:
        return self._turn_answers

    @override
    def _restore_progress(self, deal_generator: DealGenerator, progress: Any) -> None:
        self._replay_turns(deal_generator, progress, observing_seats=())

    def _replay_turns(
        self, deal_generator: DealGenerator, turn_answers: list[list[Answer]], observing_seats: Sequence[int]
    ) -> None:
        """Start the episodes and play `turn_answers`. From then on, record the history of `observing_seats`."""
        config = self.config
        self._deal_generator = deal_generator
        self._turn_answers: list[list[Answer]] = []
        self._histories_by_seat = {
            seat: ObservationHistory(config.public_scenario, self._first_world) for seat in observing_seats
        }
        profiles = deal_generator.seat_profiles
        self._simulator = ConversationBatch(config.parameters_array, profiles, config.scenario, config.split)
        self._prepare_turn()
        for answers in turn_answers:
            self._apply_answers(answers)
            self._prepare_turn()

    def _apply_answers(self, answers: list[Answer]) -> None:
        self.simulator.play_turn(answers)
        self._turn_answers.append(answers)

    def _prepare_turn(self) -> None:
        """Deal the next step if the last one has ended, and append the state to the histories."""
        simulator = self.simulator
        if simulator.steps_played == simulator.horizon:
            simulator.finalize_episodes()
        elif len(self._turn_answers) % self.config.scenario.turns_per_step == 0:
            simulator.apply_deal(self._deal_generator.generate_deals())
        for seat, history in self._histories_by_seat.items():
            history.append_view(simulator.get_view(seat))

    def _show_custom_seats(self) -> None:
        for seat, custom_seat in self._custom_seats.items():
            custom_seat.observe(self.simulator.get_view(seat), self.config.public_scenario, self._first_world)

    @override
    def step_batch(self, actions: Array) -> None:
        self.check_in_progress()
        seats = self.config.controlled_seats
        self._advance({seat: self._convert_numbers(actions[:, index], seat) for index, seat in enumerate(seats)})

    @override
    def step_single(self, actions: Sequence[EnvAction]) -> None:
        self.check_in_progress()
        seats = self.config.controlled_seats
        self._advance({seat: self._convert_action(action, seat) for seat, action in zip(seats, actions, strict=True)})

    def _convert_action(self, action: Any, seat: int) -> Answer:
        is_number_list = isinstance(action, list | tuple) and action and isinstance(action[0], numbers.Number)
        if is_number_list or isinstance(action, np.ndarray | numbers.Number):
            return self._convert_numbers(np.asarray(action)[None], seat)
        try:
            if not self.simulator.is_talking:
                return attach_forecasts(Answer.from_choices([action]), [action])
            if not isinstance(action, Action) and not (isinstance(action, dict) and "location" in action):
                return build_turn_answer([action])
        except TypeError, ValueError:
            pass
        if self.simulator.is_talking:
            expected = "this turn is a talk round, whose action must be integers, messages, text or None"
        else:
            expected = "this turn is a move, whose action must be integers, an Action, a dict of its fields or text"
        raise SpeedRunError(f"{expected}, not {'a move' if isinstance(action, dict) else type(action).__name__}")

    def _convert_numbers(self, actions: Array, seat: int) -> Answer:
        """Validate `actions`, indexed by [episode, field], and return their messages or their moves."""
        limits = list_action_limits(self.config.scenario)
        if actions.dtype.kind not in "iu" or actions.shape[1:] != (len(limits),):
            raise SpeedRunError(
                f"an action must be {len(limits)} integers (a move and then the messages), "
                f"not {actions.dtype} of shape {actions.shape[1:]}"
            )
        is_invalid = (actions < 0) | (actions >= np.array(limits))
        if is_invalid.any():
            raise SpeedRunError(
                f"the fields of an action must be at least 0 and below {limits}; "
                f"got {actions[is_invalid.any(axis=1).argmax()].tolist()}"
            )
        actions = actions.astype(np.int64, copy=False)
        if self.simulator.is_talking:
            return pack_turns(convert_to_turns(actions[:, ACTION_FIELD_COUNT:], seat, self.config.scenario.seats))
        return Answer.from_moves(build_moves(actions[:, :ACTION_FIELD_COUNT]))

    @override
    def _play_turn(self, answers_by_seat: dict[int, Answer]) -> None:
        simulator = self.simulator
        parameters_array = self.config.parameters_array
        for seat in self.config.pool_seats:
            custom_seat = self._custom_seats.get(seat)
            compute_answer = custom_seat.compute_answer if custom_seat else sample_answer
            answers_by_seat[seat] = compute_answer(parameters_array, simulator.get_scripted_view(seat))
        answers = [answers_by_seat[seat] for seat in range(self.config.scenario.seats)]
        was_talking = self.simulator.is_talking
        self._apply_answers(answers)
        if self._sink and was_talking:
            self._sink.record_round(answers)
        elif self._sink:
            talk = StepTalk(self._turn_answers[-1 - simulator.round_count : -1], simulator.talk.messages)
            self._sink.record_step(simulator.state.deal, answers, simulator.outcomes, simulator.total_rewards, talk)
        self.is_done = simulator.steps_played == simulator.horizon
        self._prepare_turn()
        self._show_custom_seats()
        if self.is_done:
            for custom_seat in self._custom_seats.values():
                custom_seat.end_episodes()

    @override
    def compute_features(self) -> Array:
        talk_features = encode_talk(self.config.parameters_array, self.simulator, self._controlled_seats)
        return np.concatenate([super().compute_features(), talk_features], axis=-1)

    def _get_history(self, seat: int) -> ObservationHistory:
        if self.simulator and seat not in self._histories_by_seat:  # `simulator` raises before `reset`.
            deal_generator = self._create_deal_generator(self._pool, self._seed, self._first_world)
            self._replay_turns(deal_generator, self._turn_answers, self.config.controlled_seats)
        return self._histories_by_seat[seat]

    @override
    def get_observation(self, seat: int) -> Observation:
        return self._get_history(seat).build_observation(0)

    @override
    def get_snapshots(self) -> list[tuple[SeatSnapshot, ...]]:
        snapshots_by_seat = []
        for seat in self.config.controlled_seats:
            observations = self._get_history(seat).build_observations()
            rewards = self.simulator.state.private["reward"][:, seat].tolist()
            snapshots_by_seat.append(map(SeatSnapshot, observations, rewards, strict=True))
        return list(zip(*snapshots_by_seat, strict=True))

    @override
    def get_step_result(self, seat: int) -> tuple[float, dict[str, float], str | None]:
        simulator = self.simulator
        rewards, components = self.get_batch_rewards(seat)
        reason = ACTION_ERROR_REASONS[simulator.outcomes["fault"].item(seat)]
        if simulator.round_index:
            parsed_turn = simulator.decoded_turns[-1][seat].parsed_turns.get(0)
            reason = MESSAGE_ERROR_REASONS[parsed_turn.errors[0]] if parsed_turn and parsed_turn.errors else None
        return rewards.item(), {name: values.item() for name, values in components.items()}, reason

    @override
    def get_batch_rewards(self, seat: int) -> tuple[Array, dict[str, Array]]:
        simulator = self.simulator
        if simulator.round_index:
            names = (*REWARD_COMPONENTS, *TALK_REWARD_COMPONENTS)
            return np.zeros(self._batch_size), dict(zip(names, np.zeros((len(names), self._batch_size)), strict=True))
        outcomes = simulator.outcomes[:, seat]
        components = {name: outcomes[name].copy() for name in REWARD_COMPONENTS}
        components |= {name: simulator.talk_rewards[name][:, seat].copy() for name in TALK_REWARD_COMPONENTS}
        return outcomes["reward"].copy(), components
