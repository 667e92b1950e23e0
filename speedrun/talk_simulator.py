"""Plays batches of episodes with talk, without actors."""

import numpy as np

from speedrun.engine.dealing import DealGenerator
from speedrun.engine.state import MOVE_DTYPE, Array
from speedrun.engine.talk_batch import TalkEpisodeBatch
from speedrun.engine.talk_state import create_messages
from speedrun.engine.transition import is_seat_in_mask
from speedrun.policies.talk_dispatch import sample_scripted_turns, sample_speaker_moves


class TalkSimulator(TalkEpisodeBatch):
    """A `TalkEpisodeBatch` that deals its own steps and plays its scripted seats.

    For each step, call `start_step`. For each round, write the external seats' messages into `turns` and call
    `play_round`. Then write their moves into `moves` and call `play_moves`.

    Attributes:
        turns: The messages of the current round, indexed by [episode, seat, slot].
        moves: The moves of the current step, indexed by [episode, seat].
    """

    def __init__(self, parameters_array: Array, deal_generator: DealGenerator, external_seat_mask: int = 0) -> None:
        """Create the batch. The parameters are those of `BatchSimulator`."""
        super().__init__(parameters_array, deal_generator.seat_profiles)
        self._deal_generator = deal_generator
        self.turns = create_messages(*self.talk.messages[:, 0].shape)
        self.moves = np.zeros(deal_generator.seat_profiles.shape, MOVE_DTYPE)
        seat_count = self.moves.shape[1]
        self._scripted_seats = [seat for seat in range(seat_count) if not is_seat_in_mask(external_seat_mask, seat)]

    def start_step(self) -> None:
        """Deal the next step."""
        self.apply_deal(self._deal_generator.generate_deals())

    def play_round(self) -> None:
        """Sample the scripted seats' messages into `turns`, and deliver the round."""
        for seat in self._scripted_seats:
            self.turns[:, seat] = sample_scripted_turns(self._parameters_array, self.get_scripted_view(seat))
        self.deliver_turns(self.turns)

    def play_moves(self) -> Array:
        """Sample the scripted seats' moves into `moves`, and return the result of `resolve_step`."""
        for seat in self._scripted_seats:
            self.moves[:, seat] = sample_speaker_moves(self._parameters_array, self.get_scripted_view(seat))
        return self.resolve_step(self.moves)

    def play_steps(self, step_count: int) -> None:
        """Play `step_count` whole steps, in each of which the external seats repeat their `turns` and `moves`."""
        for _ in range(step_count):
            self.start_step()
            for _ in range(self.round_count):
                self.play_round()
            self.play_moves()
