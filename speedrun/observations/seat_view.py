"""Decodes a seat's packed state into plain Python values.

This is the only module that knows the byte layout of the dtypes in `speedrun.engine.state` without NumPy. Values are
decoded on demand, so an agent pays only for the attributes that it reads.
"""

import functools
import itertools
import struct
from collections.abc import Iterator
from random import Random
from typing import TYPE_CHECKING, NamedTuple, Self

from msgspec import Struct
from msgspec.structs import replace

from speedrun.actions.message import DeliveredMessage
from speedrun.config.scenario import Card, Scenario, get_note_turn
from speedrun.constants import CONTEXTS, LOCATIONS, SIGNALS, STRATEGIES, Note

if TYPE_CHECKING:
    from speedrun.engine.state import View

# One record of `PRIVATE_STATE_DTYPE`.
PRIVATE_STATE_STRUCT = struct.Struct("9q8dQ")
# One record of `PUBLIC_STATE_DTYPE`, whose first and last parts stay packed until they are read.
PUBLIC_STATE_STRUCT = struct.Struct("40sq48s")
PLAYED_ACTION_STRUCT = struct.Struct("5q")
COUNTERS_STRUCT = struct.Struct("6q")
_NOTE_NAMES: dict[int, str | None] = {Note.NONE: None, Note.REAL: "real", Note.RUMOUR: "rumour"}

# A seat's packed last action, its token balance and its packed counters. The bytes also serve as cache keys.
type PackedPublicState = tuple[bytes, int, bytes]


class Weights(NamedTuple):
    """A seat's motives: the weight of each payoff component in its utility. The three weights sum to 1."""

    money: float
    health: float
    social_capital: float


class PlayedAction(NamedTuple):
    """A seat's action as it was played, after its offer was clamped and an unplayable move was replaced.

    Attributes:
        location: Where the seat went.
        strategy: "cooperate" or "defect".
        offer: The number of tokens that it offered.
        signal: The signal that it sent.
        paid: The number of tokens that it transferred to other seats.
    """

    location: str
    strategy: str
    offer: int
    signal: str
    paid: int


class SeatCounters(NamedTuple):
    """A seat's running totals in the current episode.

    Attributes:
        visits: The number of steps that it spent at each location.
        defections: The number of steps in which it defected.
        paid: The number of tokens that it transferred to other seats.
    """

    visits: dict[str, int]
    defections: int
    paid: int


class PrivateState(Struct, gc=False):
    """One record of `PRIVATE_STATE_DTYPE`, with `weights` and `payoff` flattened into three fields each."""

    step: int
    seat: int
    kind: int
    focus: int
    context: int
    card: int
    card_steps_left: int
    note: int
    locked_out: int
    money_weight: float
    health_weight: float
    social_capital_weight: float
    money_payoff: float
    health_payoff: float
    social_capital_payoff: float
    reward: float
    total_reward: float
    key: int

    @property
    def payoff(self) -> tuple[float, float, float]:
        """The previous step's (money, health, social_capital)."""
        return self.money_payoff, self.health_payoff, self.social_capital_payoff


class PackedViewSnapshot(Struct, gc=False):
    """An immutable copy of a `View`: the bytes of each of its arrays, which have one row per episode."""

    private_state: bytes
    public_state: bytes
    trust: bytes
    round_index: int = 0  # The number of talk rounds that had ended in the step.

    def unpack_private_state(self, row: int) -> PrivateState:
        """Return the private state in one episode."""
        return PrivateState(*PRIVATE_STATE_STRUCT.unpack_from(self.private_state, row * PRIVATE_STATE_STRUCT.size))

    def iter_private_states(self) -> Iterator[PrivateState]:
        """Iterate over the private states in all episodes."""
        return itertools.starmap(PrivateState, PRIVATE_STATE_STRUCT.iter_unpack(self.private_state))

    def unpack_public_states(self, row: int, seat_count: int) -> list[PackedPublicState]:
        """Return the public state of every seat in one episode."""
        row_size = seat_count * PUBLIC_STATE_STRUCT.size
        return list(PUBLIC_STATE_STRUCT.iter_unpack(self.public_state[row * row_size : (row + 1) * row_size]))


class ViewHistory:
    """The views that one seat has received in a batch of episodes.

    A view describes only the last step, so the view of every step must be appended, in order.

    Attributes:
        scenario: The scenario without its pools.
        first_episode: The episode index of row 0.
        snapshots: The latest view of each step.
        rounds: For each talk round that has ended, in order, each episode's messages that the seat sent or received.
        replies: For each turn that has ended, in order, the seat's own text reply in each episode, or None. It is
            empty unless the agent has the attribute `needs_replies`.
    """

    def __init__(self, scenario: Scenario, first_episode: int) -> None:
        self.scenario = scenario
        self.first_episode = first_episode
        self.snapshots: list[PackedViewSnapshot] = []
        self.rounds: list[list[list[DeliveredMessage]]] = []
        self.replies: list[list[str | None]] = []

    def append_view(self, view: View) -> None:
        """Append a copy of `view`, whose arrays the engine reuses."""
        if view.talk and view.talk.round_index:
            self.snapshots[-1] = replace(self.snapshots[-1], round_index=view.talk.round_index)
            self.rounds.append(view.talk.delivered or [[]] * len(view.private))
            return
        self.snapshots.append(PackedViewSnapshot(view.private.tobytes(), view.public.tobytes(), view.trust.tobytes()))

    def repeat_episode(self, count: int) -> None:
        """Turn the history of one episode into that of `count` copies of it."""
        self.snapshots = [
            PackedViewSnapshot(
                view.private_state * count, view.public_state * count, view.trust * count, view.round_index
            )
            for view in self.snapshots
        ]
        self.rounds = [messages * count for messages in self.rounds]
        self.replies = [replies * count for replies in self.replies]


class SeatView:
    """The data attributes of an `Observation`: what one seat may know in one step of one episode."""

    __slots__ = ("_history", "_private_state", "_public_states", "_random", "_row", "_snapshot")

    def __init__(
        self, history: ViewHistory, snapshot: PackedViewSnapshot, row: int, private_state: PrivateState
    ) -> None:
        self._history = history
        self._snapshot = snapshot
        self._row = row
        self._private_state = private_state
        self._random: Random | None = None
        self._public_states: list[PackedPublicState] | None = None

    @property
    def scenario(self) -> Scenario:
        """The parameters of the game, without the pools."""
        return self._history.scenario

    @property
    def episode(self) -> int:
        """The episode's index in the run, from 0. Episodes are played concurrently, so key your own state on it."""
        return self._history.first_episode + self._row

    @property
    def step(self) -> int:
        """The current step, from 1."""
        return self._private_state.step

    @property
    def horizon(self) -> int:
        """The number of steps in an episode."""
        return self._history.scenario.steps

    @property
    def seat(self) -> int:
        """This seat's index, from 0."""
        return self._private_state.seat

    @property
    def weights(self) -> Weights:
        """This seat's motives, which no other seat sees."""
        state = self._private_state
        return Weights(state.money_weight, state.health_weight, state.social_capital_weight)

    @property
    def locked_out(self) -> bool:
        """Whether this seat is locked out of the office in this step."""
        return bool(self._private_state.locked_out)

    @property
    def context(self) -> str:
        """The current context: "NORMAL", "BOOM" or "CRISIS"."""
        return CONTEXTS[self._private_state.context]

    @property
    def card(self) -> str | None:
        """The name of the current card, or None."""
        return self._history.scenario.cards.get_card_name(self._private_state.card)

    @property
    def headline(self) -> str | None:
        """The current card's name and claimed effect, or None."""
        name = self.card
        return None if name is None else format_headline(name, self._history.scenario.cards.deck[name])

    @property
    def card_steps_left(self) -> int:
        """The number of steps for which the current card remains, including this one."""
        return self._private_state.card_steps_left

    @property
    def note(self) -> str | None:
        """This seat's private note on the current card: "real", "rumour" or None."""
        return _NOTE_NAMES[self._private_state.note]

    @property
    def informed_seats(self) -> tuple[int, ...]:
        """The seats that have a note on the current card. Every seat knows which they are."""
        cards = self._history.scenario.cards
        state = self._private_state
        seats = set(cards.informed_seats if state.card else ()) - set(self._history.scenario.withheld.note)
        if cards.rotate_note:
            seats &= {get_note_turn(state.step, state.card_steps_left, cards.duration, self._history.scenario.seats)}
        return tuple(sorted(seats))

    @property
    def talk_round(self) -> int | None:
        """The talk round in which this seat is about to speak, from 1, or None if it is about to move."""
        talk = self._history.scenario.talk
        is_talking = talk and self._snapshot.round_index < talk.rounds and self.step <= self.horizon
        return self._snapshot.round_index + 1 if is_talking else None

    @property
    def turn_index(self) -> int:
        """The number of talk rounds and moves that precede this observation in its episode."""
        return (self.step - 1) * self.scenario.turns_per_step + self._snapshot.round_index

    def get_reply(self, turn_index: int) -> str | None:
        """Return the text that the game accepted from this seat in an earlier turn, if it had `needs_replies`."""
        replies = self._history.replies
        return replies[turn_index][self._row] if 0 <= turn_index < min(self.turn_index, len(replies)) else None

    def rewind_to_turn(self, turn_index: int) -> Self:
        """Return the observation that this seat had at `turn_index`, which is at most this one's.

        Raises:
            IndexError: `turn_index` is negative or in the future.
        """
        if not 0 <= turn_index <= self.turn_index:
            raise IndexError(f"turn_index is {turn_index}, but must be from 0 to {self.turn_index}")
        step_index, round_index = divmod(turn_index, self.scenario.turns_per_step)
        snapshot = replace(self._history.snapshots[step_index], round_index=round_index)
        return type(self)(self._history, snapshot, self._row, snapshot.unpack_private_state(self._row))

    @property
    def conversation(self) -> list[DeliveredMessage]:
        """Every message that this seat has sent or received in the episode, in order."""
        return self.list_recent_messages(self.step)

    @property
    def inbox(self) -> list[DeliveredMessage]:
        """The messages that this seat has received in the current step."""
        return [message for message in self.list_recent_messages(0) if message.sender != self.seat]

    def list_recent_messages(self, earlier_step_count: int) -> list[DeliveredMessage]:
        """Return the part of `conversation` from the current step and from `earlier_step_count` steps before it."""
        talk = self._history.scenario.talk
        round_count = talk.rounds if talk else 0
        start = max(self.step - 1 - earlier_step_count, 0) * round_count
        stop = (self.step - 1) * round_count + self._snapshot.round_index
        return [message for messages in self._history.rounds[start:stop] for message in messages[self._row]]

    @property
    def tokens(self) -> tuple[int, ...]:
        """The token balance of every seat."""
        return tuple([balance for _, balance, _ in self.get_packed_public_states()])

    @property
    def trust(self) -> tuple[tuple[float, ...], ...]:
        """The trust matrix: `trust[i][j]` is the trust of seat i in seat j, from 0 to 1."""
        fractions = [percentage / 100 for percentage in self.get_trust_percentages()]
        return tuple(itertools.batched(fractions, self._history.scenario.seats, strict=True))

    @property
    def last(self) -> tuple[PlayedAction, ...]:
        """The action that every seat played in the previous step. It is empty in step 1."""
        return _unpack_played_actions(self.get_packed_public_states()) if self._private_state.step > 1 else ()

    @property
    def records(self) -> tuple[SeatCounters, ...]:
        """The running totals of every seat."""
        return tuple([unpack_seat_counters(counters) for _, _, counters in self.get_packed_public_states()])

    @property
    def history(self) -> list[tuple[PlayedAction, ...]]:
        """The actions of all earlier steps: `history[t][s]` is what seat s played in step t + 1."""
        seat_count = self._history.scenario.seats
        return [
            _unpack_played_actions(snapshot.unpack_public_states(self._row, seat_count))
            for snapshot in self._list_result_snapshots()
        ]

    @property
    def payoff(self) -> tuple[float, float, float] | None:
        """The last item of `payoffs`, or None in step 1."""
        return self._private_state.payoff if self._private_state.step > 1 else None

    @property
    def payoffs(self) -> list[tuple[float, ...]]:
        """This seat's (money, health, social_capital) in each earlier step."""
        return [snapshot.unpack_private_state(self._row).payoff for snapshot in self._list_result_snapshots()]

    @property
    def rewards(self) -> list[float]:
        """This seat's reward in each earlier step."""
        return [snapshot.unpack_private_state(self._row).reward for snapshot in self._list_result_snapshots()]

    @property
    def total_reward(self) -> float:
        """The sum of `rewards`."""
        return self._private_state.total_reward

    @property
    def random(self) -> Random:
        """A random number generator for this seat and turn. It depends on the seed, not on batch size or transport."""
        if self._random is None:
            turn = (self.talk_round or 0) << 12 | self._private_state.step
            self._random = Random(self._private_state.key << 16 | turn)
        return self._random

    def get_packed_public_states(self) -> list[PackedPublicState]:
        """Return `last`, `tokens` and `records` in packed form, one item per seat, for code that caches their text."""
        if self._public_states is None:
            self._public_states = self._snapshot.unpack_public_states(self._row, self._history.scenario.seats)
        return self._public_states

    def get_trust_percentages(self) -> list[int]:
        """Return `trust` as integers from 0 to 100, in row-major order."""
        matrix_size = self._history.scenario.seats**2
        start = self._row * matrix_size
        return memoryview(self._snapshot.trust).cast("q")[start : start + matrix_size].tolist()

    def get_history_row(self) -> tuple[ViewHistory, int]:
        """Return the views of this seat's batch, and this episode's row in them, for code that processes batches."""
        return self._history, self._row

    def _list_result_snapshots(self) -> list[PackedViewSnapshot]:
        """Return the view that followed each earlier step."""
        return self._history.snapshots[1 : self._private_state.step]


@functools.lru_cache(maxsize=256)
def format_headline(name: str, card: Card) -> str:
    """Return a card's name and claimed effect, as the prompt shows them."""
    return f"{name}: {card.location} payoffs x{card.factor:g}"


@functools.lru_cache(maxsize=4096)
def unpack_played_action(packed_action: bytes) -> PlayedAction:
    """Decode the first item of a `PackedPublicState`."""
    location, strategy, offer, signal, paid = PLAYED_ACTION_STRUCT.unpack(packed_action)
    return PlayedAction(LOCATIONS[location], STRATEGIES[strategy], offer, SIGNALS[signal], paid)


def unpack_seat_counters(packed_counters: bytes) -> SeatCounters:
    """Decode the last item of a `PackedPublicState`."""
    office, home, gym, social, defections, paid = COUNTERS_STRUCT.unpack(packed_counters)
    return SeatCounters({"office": office, "home": home, "gym": gym, "social": social}, defections, paid)


def _unpack_played_actions(public_states: list[PackedPublicState]) -> tuple[PlayedAction, ...]:
    return tuple([unpack_played_action(packed_action) for packed_action, _, _ in public_states])
