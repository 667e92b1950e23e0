"""Determines who receives a message, and what a listener finds out about its speaker.

The functions take one episode's part of a `TalkState`. A turn is one seat's messages in one round.
"""

from speedrun.constants import ALL_SEATS, NO_ACT, Location, Strategy
from speedrun.engine.payoffs import classify_situation, compute_payoff, count_occupancy, count_other_seats
from speedrun.engine.state import NO_CARD, Array, Record
from speedrun.engine.talk_state import clear_acts, clear_turn, has_promise, merge_acts
from speedrun.engine.transition import has_private_note, is_seat_in_mask
from speedrun.infra.jit import jit_compile, jit_inline


@jit_inline
def is_message_visible(parameters: Record, message: Record, speaker: int, listener: int) -> bool:
    """Return whether `listener` sent or received `message`, whose round has been delivered."""
    is_addressed = message.recipient == ALL_SEATS or message.recipient == listener
    is_received = is_addressed and not is_seat_in_mask(parameters.withheld.messages, listener)
    return bool(message.is_sent and (listener == speaker or is_received))


@jit_compile
def clear_step_talk(messages: Array, relations: Array) -> None:
    """Remove the messages and the acts of the previous step."""
    for speaker in range(len(relations)):
        for round_index in range(len(messages)):
            clear_turn(messages[round_index, speaker])
        for listener in range(len(relations)):
            clear_acts(relations[listener, speaker])


@jit_compile
def deliver_round(parameters: Record, turns: Array, relations: Array) -> None:
    """Add the acts in `turns`, which is indexed by [speaker, slot], to the relations of the seats that see them.

    A message that the scenario disallows becomes unsent, so it binds its speaker to nothing.
    """
    seat_count, slot_count = turns.shape
    for speaker in range(seat_count):
        for slot in range(slot_count):
            message = turns[speaker, slot]
            is_channel_closed = message.recipient != ALL_SEATS and not parameters.talk.private
            if is_channel_closed or is_seat_in_mask(parameters.withheld.speech, speaker):
                message.is_sent = 0
            for listener in range(seat_count if message.is_sent else 0):
                if is_message_visible(parameters, message, speaker, listener):
                    merge_acts(message, relations[listener, speaker])


@jit_inline
def copy_visible_messages(parameters: Record, messages: Array, listener: int, visible_messages: Array) -> None:
    """Copy what `listener` sent or received into the first slots of each turn, so that no gap reveals a message."""
    round_count, seat_count, slot_count = messages.shape
    for round_index in range(round_count):
        for speaker in range(seat_count):
            visible_turn = visible_messages[round_index, speaker]
            clear_turn(visible_turn)
            visible_count = 0
            for slot in range(slot_count):
                if is_message_visible(parameters, messages[round_index, speaker, slot], speaker, listener):
                    visible_turn[visible_count] = messages[round_index, speaker, slot]
                    visible_count += 1


@jit_inline
def is_promise_broken(acts: Record, action: Record) -> bool:
    """Return whether `action` departs from the promise in `acts`. A defector's offer counts as 0, as it is not paid."""
    offer = action.offer if action.strategy == Strategy.COOPERATE else 0
    return bool(
        (acts.promise_location != NO_ACT and acts.promise_location != action.location)
        or (acts.promise_strategy != NO_ACT and acts.promise_strategy != action.strategy)
        or offer < acts.promise_offer
    )


@jit_inline
def _is_card_known(parameters: Record, deal: Record, public_states: Array, seat: int, has_payoff: bool) -> bool:
    """Return whether the note or the payoff of `seat` shows if the card is real, or if there is no card."""
    if deal.card == NO_CARD or has_private_note(parameters, seat, deal):
        return True
    action = public_states[seat]
    if not has_payoff or action.location != parameters.cards.locations[deal.card]:
        return False
    cooperator_count, defector_count = count_other_seats(count_occupancy(public_states), action, action.location)
    situation = classify_situation(action.strategy, cooperator_count, defector_count)
    payoff_if_real = compute_payoff(parameters, deal.context, deal.card, action.location, situation)
    return payoff_if_real != compute_payoff(parameters, deal.context, NO_CARD, action.location, situation)


@jit_inline
def is_card_claim_untrue(acts: Record, deal: Record) -> bool:
    """Return whether `acts` has a claim about the card that differs from `deal`, or that has no card to refer to."""
    return bool(acts.claim_card != NO_ACT and (deal.card == NO_CARD or acts.claim_card != deal.card_real))


@jit_compile
def update_reputations(
    parameters: Record, deal: Record, public_states: Array, unplayable_seats: int, relations: Array
) -> None:
    """Let each listener check the acts that it received against what it has observed.

    A listener cannot tell an unplayable move from a choice to stay at home, so both can break a promise in its record.

    Args:
        parameters: The game's parameters.
        deal: The deal of the step that was played.
        public_states: The seats' public states after that step.
        unplayable_seats: One bit for each seat whose move was unplayable, and which therefore had no payoff.
        relations: The relations with the acts of that step, which are updated in place.
    """
    for listener in range(len(relations)):
        has_payoff = not is_seat_in_mask(unplayable_seats, listener)
        is_card_known = _is_card_known(parameters, deal, public_states, listener, has_payoff)
        for speaker in range(len(relations)):
            relation = relations[listener, speaker]
            action = public_states[speaker]
            if (
                is_promise_broken(relation, action)
                or (is_card_known and is_card_claim_untrue(relation, deal))
                or (relation.claim_locked_out == 1 and action.location == Location.OFFICE)
            ):
                relation.lie_count += 1
                relation.last_lie_step = deal.step
            elif has_promise(relation) or (is_card_known and relation.claim_card != NO_ACT):
                relation.truth_count += 1
