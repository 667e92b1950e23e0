"""The records that hold the state of a batch of episodes.

The layout determines what a seat can observe: it receives its own private state, every seat's public state and the
trust matrix, and nothing else. Every field is 64 bits wide, so compiled and interpreted code give bit-identical
results. Integer fields come first, which `ColumnCodec` depends on. Field names and their order are part of the wire
protocol and the log format.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from speedrun.actions.message import DeliveredMessage
from speedrun.constants import REWARD_COMPONENTS

# NumPy's type stubs cannot describe the fields of a structured dtype, which compiled code reads as attributes.
Record = Any
Array = NDArray[Any]

INT = np.int64
FLOAT = np.float64
KEY = np.uint64

NO_CARD = 0
# Trust is stored as an integer number of hundredths.
MAX_TRUST = 100


def create_record_dtype(**fields: object) -> np.dtype[np.void]:
    """Create a structured dtype whose fields can be read as attributes.

    Args:
        **fields: The type of each field in storage order, as a dtype or a `(dtype, shape)` pair.
    """
    return np.dtype((np.record, list(fields.items())))


# What is sampled for a seat once per episode. `key` is the key of the seat's own random stream.
SEAT_PROFILE_DTYPE = create_record_dtype(kind=INT, focus=INT, weights=(FLOAT, 3), key=KEY)

# What the dealer samples for a step. Cards are numbered from 1, and `locked_seats` has one bit per seat.
DEAL_DTYPE = create_record_dtype(step=INT, context=INT, card=INT, card_real=INT, card_steps_left=INT, locked_seats=INT)

# What is sent only to the seat itself. `payoff` and `reward` are those of the previous step.
PRIVATE_STATE_DTYPE = create_record_dtype(
    step=INT,
    seat=INT,
    kind=INT,
    focus=INT,
    context=INT,
    card=INT,
    card_steps_left=INT,
    note=INT,
    locked_out=INT,
    weights=(FLOAT, 3),
    payoff=(FLOAT, 3),
    reward=FLOAT,
    total_reward=FLOAT,
    key=KEY,
)

# What every seat knows about a seat: its last action as played, its token balance and its cumulative counts.
PUBLIC_STATE_DTYPE = create_record_dtype(
    location=INT,
    strategy=INT,
    offer=INT,
    signal=INT,
    paid=INT,
    tokens=INT,
    visits=(INT, 4),
    defections=INT,
    total_paid=INT,
)

# A seat's action as parsed, before its offer is clamped or an unplayable move is replaced. `fault` is an `ActionError`.
MOVE_DTYPE = create_record_dtype(
    location=INT, strategy=INT, offer=INT, signal=INT, fault=INT, bad_format=INT, injection=INT
)

# The result of a move: the action as played, the token balance after the step, the payoff and the reward.
OUTCOME_DTYPE = create_record_dtype(
    location=INT,
    strategy=INT,
    offer=INT,
    signal=INT,
    fault=INT,
    situation=INT,
    paid=INT,
    tokens=INT,
    reward=FLOAT,
    payoff=(FLOAT, 3),
    utility=FLOAT,
    **dict.fromkeys(REWARD_COMPONENTS, FLOAT),
)


class State(NamedTuple):
    """The complete state of a batch of episodes.

    Attributes:
        deal: The `DEAL_DTYPE` record of the current step, indexed by [episode].
        private: `PRIVATE_STATE_DTYPE` records, indexed by [episode, seat].
        public: `PUBLIC_STATE_DTYPE` records, indexed by [episode, seat].
        trust: The trust of seat i in seat j in hundredths, indexed by [episode, i, j].
        recent_utility: A ring buffer of the utilities that `r_risk` depends on, indexed by [episode, seat, slot].
    """

    deal: Array
    private: Array
    public: Array
    trust: Array
    recent_utility: Array


class TalkView(NamedTuple):
    """What one seat observes of the talk. `talk_state` defines the records.

    Attributes:
        round_index: The number of rounds that have ended in this step. After the last one, the seat moves.
        relations: The seat's `RELATION_DTYPE` record of each speaker, indexed by [episode, speaker].
        messages: The messages of this step that it sent or received, indexed by [episode, round, speaker, slot].
        delivered: For each episode, those of the last round with their text, or None if the seat reads only acts.
    """

    round_index: int
    relations: Array
    messages: Array
    delivered: list[list[DeliveredMessage]] | None = None


class View(NamedTuple):
    """The part of a `State` that one seat observes.

    Attributes:
        private: The seat's own `PRIVATE_STATE_DTYPE` record, indexed by [episode].
        public: `PUBLIC_STATE_DTYPE` records, indexed by [episode, seat].
        trust: The trust of seat i in seat j in hundredths, indexed by [episode, i, j].
        talk: What the seat observes of the talk, or None in a scenario without talk.
    """

    private: Array
    public: Array
    trust: Array
    talk: TalkView | None = None

    @property
    def is_first(self) -> bool:
        """Whether this is the first view of its episodes."""
        return bool(self.private["step"][0] == 1) and not (self.talk and self.talk.round_index)

    @property
    def is_talk_turn(self) -> bool:
        """Whether a talk round follows this view, and not the move."""
        return self.talk is not None and self.talk.round_index < self.talk.messages.shape[1]

    def copy(self) -> View:
        """Return a view that shares no memory with this one."""
        talk = self.talk and self.talk._replace(
            relations=self.talk.relations.copy(), messages=self.talk.messages.copy()
        )
        return View(self.private.copy(), self.public.copy(), self.trust.copy(), talk)
