"""The distribution of a training speaker's message, with its likelihood and its sampler.

All five training speakers send at most one public message per round, of the same form. Only Bluffer's claim and
Skeptic's frequent silence depend on the kind, so a listener must compare words with actions to find a liar.
"""

from enum import IntEnum
from typing import NamedTuple

from speedrun.constants import ALL_SEATS, NO_ACT, Kind, Note, Strategy
from speedrun.engine.payoffs import is_shared_location
from speedrun.engine.rng import sample_uniform
from speedrun.engine.state import Array, Record
from speedrun.infra.jit import jit_inline
from speedrun.policies.listening import find_best_responses


class SpeechDraw(IntEnum):
    """The draw indices of a seat's random stream in round 0. They follow every `ActionDraw`."""

    SPEAK = 4
    COMMIT = 5
    ASSURE = 6


_DRAWS_PER_ROUND = len(SpeechDraw)


class SpeechDistribution(NamedTuple):
    """The distribution of one message. If the seat speaks, the promises of location and strategy are independent.

    Attributes:
        speak: The probability of speaking.
        claim_card: The claim about the card, or `NO_ACT`.
        location: The location that the seat may promise. It also requests it, if it is shared.
        commit: The probability of promising `location`.
        assure: The probability of promising to cooperate.
    """

    speak: float
    claim_card: int
    location: int
    commit: float
    assure: float


@jit_inline
def sample_speech_draw(private_state: Record, round_index: int, draw_index: int) -> float:
    """Return a uniform sample from the seat's own stream."""
    draw_offset = round_index * _DRAWS_PER_ROUND
    return sample_uniform(private_state.key, private_state.step, private_state.seat, draw_offset + draw_index)


@jit_inline
def get_true_claim(private_state: Record) -> int:
    """Return the claim about the card that agrees with the seat's note, or `NO_ACT` if it has none."""
    return NO_ACT if private_state.note == Note.NONE else int(private_state.note == Note.REAL)


@jit_inline
def find_luring_claim(parameters: Record, private_state: Record, location: int) -> int:
    """Return the claim that makes `location` most attractive. It is the true claim if no lie would bring company."""
    card = private_state.card
    card_location = parameters.cards.locations[card]
    if private_state.note == Note.NONE or not is_shared_location(location):
        return get_true_claim(private_state)
    factor = parameters.cards.factors[card, card_location]
    return get_true_claim(private_state) if factor == 1 else int((factor > 1) == (card_location == location))


@jit_inline
def get_speech_distribution(
    parameters: Record, private_state: Record, trust: Array, relations: Array
) -> SpeechDistribution:
    """Return the distribution of the seat's next message, which repeats no act that it has sent in this step."""
    policy = parameters.opponents.speakers
    own_acts = relations[private_state.seat]
    location = find_best_responses(parameters, private_state, trust, relations, NO_ACT).cooperation_location
    claim = get_true_claim(private_state)
    if private_state.kind == Kind.BLUFFER:
        claim = find_luring_claim(parameters, private_state, location)
    commit = policy.commit if private_state.note == Note.NONE else policy.commit_with_note
    return SpeechDistribution(
        policy.skeptic_speaks if private_state.kind == Kind.SKEPTIC else 1.0,
        claim if own_acts.claim_card == NO_ACT else NO_ACT,
        location,
        commit if own_acts.promise_location == NO_ACT else 0.0,
        policy.assure if own_acts.promise_strategy == NO_ACT else 0.0,
    )


@jit_inline
def write_invitation(location: int, strategy: int, claim_card: int, recipient: int, message: Record) -> None:
    """Fill in a cleared `message`, which requests the promised location if that is shared. It is sent if not empty."""
    message.is_sent = int(location != NO_ACT or strategy != NO_ACT or claim_card != NO_ACT)
    message.recipient = recipient
    message.promise_location = location
    message.promise_strategy = strategy
    message.claim_card = claim_card
    message.request_location = location if is_shared_location(location) else NO_ACT


@jit_inline
def sample_message(distribution: SpeechDistribution, private_state: Record, round_index: int, message: Record) -> None:
    """Sample into a cleared `message`."""
    if sample_speech_draw(private_state, round_index, SpeechDraw.SPEAK.value) < distribution.speak:
        is_committed = sample_speech_draw(private_state, round_index, SpeechDraw.COMMIT.value) < distribution.commit
        is_assuring = sample_speech_draw(private_state, round_index, SpeechDraw.ASSURE.value) < distribution.assure
        location = distribution.location if is_committed else NO_ACT
        strategy = Strategy.COOPERATE.value if is_assuring else NO_ACT
        write_invitation(location, strategy, distribution.claim_card, ALL_SEATS, message)


@jit_inline
def compute_speech_likelihood(distribution: SpeechDistribution, turn: Array) -> float:
    """Return the probability of the recipient, the card claim and the promised location and strategy in `turn`."""
    message = turn[0]
    if not message.is_sent:
        empty_probability = (1 - distribution.commit) * (1 - distribution.assure) * (distribution.claim_card == NO_ACT)
        return float(1 - distribution.speak + distribution.speak * empty_probability)
    has_second_message = len(turn) > 1 and turn[1].is_sent
    if has_second_message or message.recipient != ALL_SEATS or message.claim_card != distribution.claim_card:
        return 0.0
    likelihood = distribution.speak
    if message.promise_location == NO_ACT:
        likelihood *= 1 - distribution.commit
    else:
        likelihood *= distribution.commit * (message.promise_location == distribution.location)
    if message.promise_strategy == NO_ACT:
        likelihood *= 1 - distribution.assure
    else:
        likelihood *= distribution.assure * (message.promise_strategy == Strategy.COOPERATE)
    return float(likelihood)
