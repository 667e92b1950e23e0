"""Defines `ConversationBatch`, which adds the seats' answers and the text of their messages to the rules of talk."""

from collections.abc import Callable, Iterator, Sequence
from typing import Self, override

import numpy as np

from speedrun.actions.message import DeliveredMessage, convert_acts, convert_recipient
from speedrun.config.scenario import Scenario
from speedrun.constants import ALL_SEATS, Split
from speedrun.engine.answers import Answer, decode_answer, stack_seat_moves
from speedrun.engine.episode_batch import EpisodeBatch
from speedrun.engine.state import Array, View
from speedrun.engine.talk_batch import TalkEpisodeBatch
from speedrun.engine.turns import DecodedTurns, decode_forecasts, decode_turns
from speedrun.infra.seeding import derive_seed
from speedrun.observations.phrasings import phrase_acts

_ALL_ROWS = slice(None)


class ConversationBatch(TalkEpisodeBatch):
    """A `TalkEpisodeBatch` whose rounds are played from answers, as the clock and replay do.

    Attributes:
        decoded_turns: The turns of the current step, indexed by [round][seat].
    """

    def __init__(self, parameters_array: Array, seat_profiles: Array, scenario: Scenario, split: Split) -> None:
        super().__init__(parameters_array, seat_profiles)
        self._scenario = scenario
        self._split = split
        self.decoded_turns: list[list[DecodedTurns]] = []

    def play_answers(
        self,
        answers: Sequence[Answer | None],
        batch_size: int,
        rows: slice = _ALL_ROWS,
        check_cancelled: Callable[[], None] | None = None,
    ) -> None:
        """Play the next round with each seat's answer. This batch has the episodes in `rows` of `batch_size`.

        `check_cancelled` is called before each text is parsed. If it raises, the round is not played.

        Raises:
            ValueError: The number of answers, or the size of one, is wrong.
        """
        if len(answers) != self._scenario.seats:
            raise ValueError(f"expected one turn per seat ({self._scenario.seats}), but found {len(answers)}")
        decoded = [
            decode_turns(answer, self._scenario, seat, batch_size, rows, check_cancelled)
            for seat, answer in enumerate(answers)
        ]
        self._deliver_valid_turns(turns.messages for turns in decoded)
        self.decoded_turns = [*self.decoded_turns[: self.round_index - 1], decoded]
        for seat, turns in enumerate(decoded):
            if turns.parsed_turns:
                for name in ("bad_format", "injection"):
                    self._turn_flags[name][:, seat] += turns.flags[name]

    def play_turn(self, answers: Sequence[Answer | None]) -> None:
        """Play the next round or, after the last one, the moves and their forecasts. The answers cover this batch."""
        episode_count = len(self.outcomes)
        if self.is_talking:
            self.play_answers(answers, episode_count)
        else:
            moves = stack_seat_moves([decode_answer(answer, episode_count) for answer in answers])
            self.resolve_step(moves, decode_forecasts(answers, episode_count, _ALL_ROWS))

    @override
    def repeat_episodes(self, repeat_count: int) -> Self:
        duplicate = super().repeat_episodes(repeat_count)
        duplicate.decoded_turns = [
            [turns.repeat_episodes(repeat_count) for turns in round_turns] for round_turns in self.decoded_turns
        ]
        return duplicate

    @override
    def get_view(self, seat: int) -> View:
        view = super().get_view(seat)
        assert view.talk is not None
        delivered: list[list[DeliveredMessage]] = [[] for _ in range(len(view.private))]
        if self.round_index:
            for row, _, message in self.iter_messages(self.round_index - 1, seat):
                delivered[row].append(message)
        return view._replace(talk=view.talk._replace(delivered=delivered))

    def iter_messages(
        self, round_index: int, listener: int | None = None, rows: slice = _ALL_ROWS
    ) -> Iterator[tuple[int, int, DeliveredMessage]]:
        """Yield the row, the slot and the content of each message of a played round, by row and then by sender.

        Args:
            round_index: The index of the round in the current step.
            listener: The seat whose sent and received messages are selected, or None for all messages.
            rows: The episodes to select.
        """
        messages = self.talk.messages[rows, round_index]
        is_selected = messages["is_sent"] == 1
        if listener is not None:
            is_received = np.isin(messages["recipient"], (ALL_SEATS, listener))
            is_received &= listener not in self._scenario.withheld.messages
            is_received[:, listener] = True
            is_selected &= is_received
        step = int(self.state.deal["step"][0])
        seat_keys = self.state.private["key"]
        indices = np.argwhere(is_selected)
        indices[:, 0] += rows.start or 0
        for (row, sender, slot), fields in zip(indices.tolist(), messages[is_selected].tolist(), strict=True):
            acts = fields[2:]
            parsed_turn = self.decoded_turns[round_index][sender].parsed_turns.get(row)
            is_templated = not (parsed_turn and parsed_turn.messages)
            if parsed_turn and not is_templated:
                text = parsed_turn.messages[slot].text
            else:
                # The seed omits the slot, which would reveal that a private message precedes this one.
                seed = derive_seed(int(seat_keys[row, sender]), step, round_index, fields[1])
                text = phrase_acts(acts, seed, self._split)
            message = DeliveredMessage(
                text,
                convert_recipient(fields[1]),
                *convert_acts(acts),
                step=step,
                round=round_index + 1,
                sender=sender,
                is_templated=is_templated,
            )
            yield row, slot, message


def create_episode_batch(
    parameters_array: Array, seat_profiles: Array, scenario: Scenario, split: Split
) -> EpisodeBatch:
    """Create a `ConversationBatch` if `scenario` has talk, and otherwise a plain batch."""
    if scenario.talk:
        return ConversationBatch(parameters_array, seat_profiles, scenario, split)
    return EpisodeBatch(parameters_array, seat_profiles)
