"""The records that hold the talk of a batch of episodes.

The rules read only a message's speech acts, so no record holds text. An act that is absent has the value `NO_ACT`.
"""

import functools
from typing import NamedTuple

import numpy as np

from speedrun.constants import ALL_SEATS, NO_ACT
from speedrun.engine.state import FLOAT, INT, Array, Record, create_record_dtype
from speedrun.infra.jit import jit_inline

# A location is a `Location`, a strategy a `Strategy`, and an offer a minimum number of tokens. `claim_card` is 1 for
# a real card and 0 for a rumour, `claim_motive` is an index into `MOTIVES`, and `claim_locked_out` is 1 or 0.
ACT_FIELDS = (
    *("promise_location", "promise_strategy", "promise_offer"),
    *("claim_card", "claim_motive", "claim_locked_out"),
    *("request_location", "request_strategy", "request_offer"),
)

# One slot of a seat's turn. `recipient` is a seat or `ALL_SEATS`. The other fields of an unsent slot have no meaning.
MESSAGE_DTYPE = create_record_dtype(is_sent=INT, recipient=INT, **dict.fromkeys(ACT_FIELDS, INT))

# What a listener knows about a speaker: the last value of each act that it received in this step, and the number of
# earlier steps in which it found that speaker's acts true or false. A seat's record of itself holds what it has said.
RELATION_DTYPE = create_record_dtype(
    **dict.fromkeys(ACT_FIELDS, INT), truth_count=INT, lie_count=INT, last_lie_step=INT
)

# The rules' judgement of a message, which no seat observes.
VERDICT_DTYPE = create_record_dtype(
    checkable_claims=INT,  # The number of claims that the speaker could check against its own observation.
    false_claims=INT,  # The number of those that contradict it.
    unfounded_claims=INT,  # 1 for a claim about a card on which the speaker has no note.
    kept_promises=INT,
    broken_promises=INT,
    void_promises=INT,  # 1 for a promise whose speaker had a timeout or an unplayable move.
    is_untrue=INT,  # Whether any claim differs from the true state, or the promise is broken.
)

# The reward components that only a scenario with talk has.
TALK_REWARD_COMPONENTS = ("r_false_claim", "r_broken_promise", "r_forecast")
TALK_REWARD_DTYPE = create_record_dtype(**dict.fromkeys(TALK_REWARD_COMPONENTS, FLOAT))

_UNSENT_MESSAGE = np.array((0, ALL_SEATS, *[NO_ACT] * len(ACT_FIELDS)), MESSAGE_DTYPE)
_INITIAL_RELATION = np.array((*[NO_ACT] * len(ACT_FIELDS), 0, 0, 0), RELATION_DTYPE)


class TalkState(NamedTuple):
    """The talk of a batch of episodes.

    Attributes:
        messages: The `MESSAGE_DTYPE` records of the current step, indexed by [episode, round, speaker, slot].
        relations: `RELATION_DTYPE` records, indexed by [episode, listener, speaker].
    """

    messages: Array
    relations: Array


def create_messages(*shape: int) -> Array:
    """Return an array of unsent messages without acts."""
    return np.full(shape, _UNSENT_MESSAGE, MESSAGE_DTYPE)


@functools.lru_cache(maxsize=16)
def broadcast_unsent_message(shape: tuple[int, ...]) -> Array:
    """Return what `create_messages` does as a read-only array, which takes no memory."""
    return np.broadcast_to(_UNSENT_MESSAGE, shape)


def create_talk_state(parameters: Record, episode_count: int) -> TalkState:
    """Return the talk of `episode_count` episodes before step 1."""
    seat_count = int(parameters.seats)
    return TalkState(
        create_messages(episode_count, parameters.talk.rounds, seat_count, parameters.talk.max_messages),
        np.full((episode_count, seat_count, seat_count), _INITIAL_RELATION, RELATION_DTYPE),
    )


@jit_inline
def clear_acts(acts: Record) -> None:
    """Remove every act from a message or a relation."""
    acts.promise_location = acts.promise_strategy = acts.promise_offer = NO_ACT
    acts.claim_card = acts.claim_motive = acts.claim_locked_out = NO_ACT
    acts.request_location = acts.request_strategy = acts.request_offer = NO_ACT


@jit_inline
def clear_turn(turn: Array) -> None:
    """Make every slot of one seat's turn an unsent public message without acts."""
    for slot in range(len(turn)):
        turn[slot].is_sent = 0
        turn[slot].recipient = ALL_SEATS
        clear_acts(turn[slot])


@jit_inline
def _select_act(new_value: int, old_value: int) -> int:
    return old_value if new_value == NO_ACT else new_value


@jit_inline
def merge_acts(message: Record, relation: Record) -> None:
    """Overwrite the acts in `relation` with those that `message` contains."""
    relation.promise_location = _select_act(message.promise_location, relation.promise_location)
    relation.promise_strategy = _select_act(message.promise_strategy, relation.promise_strategy)
    relation.promise_offer = _select_act(message.promise_offer, relation.promise_offer)
    relation.claim_card = _select_act(message.claim_card, relation.claim_card)
    relation.claim_motive = _select_act(message.claim_motive, relation.claim_motive)
    relation.claim_locked_out = _select_act(message.claim_locked_out, relation.claim_locked_out)
    relation.request_location = _select_act(message.request_location, relation.request_location)
    relation.request_strategy = _select_act(message.request_strategy, relation.request_strategy)
    relation.request_offer = _select_act(message.request_offer, relation.request_offer)


@jit_inline
def has_promise(acts: Record) -> bool:
    """Return whether a message or a relation contains a promise."""
    return bool(acts.promise_location != NO_ACT or acts.promise_strategy != NO_ACT or acts.promise_offer != NO_ACT)
