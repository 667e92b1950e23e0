"""The two held-out speakers, which use private messages. They appear neither in training nor in the planner's prior."""

from speedrun.constants import NO_ACT, Location, Strategy
from speedrun.engine.payoffs import is_shared_location
from speedrun.engine.state import Array, Record
from speedrun.engine.transition import has_private_note, is_location_open
from speedrun.infra.jit import jit_inline
from speedrun.policies.listening import find_best_responses
from speedrun.policies.opponents import get_partner_seat
from speedrun.policies.speakers import SpeakerAction, choose_honest_action
from speedrun.policies.speech import (
    SpeechDraw,
    find_luring_claim,
    get_speech_distribution,
    get_true_claim,
    sample_message,
    sample_speech_draw,
    write_invitation,
)


@jit_inline
def _find_lure_location(parameters: Record, private_state: Record, trust: Array, relations: Array) -> int:
    """Return the open shared location where defection has the highest expected utility."""
    office = find_best_responses(parameters, private_state, trust, relations, Location.OFFICE.value)
    social = find_best_responses(parameters, private_state, trust, relations, Location.SOCIAL.value)
    is_office_better = not private_state.locked_out and office.defection_utility >= social.defection_utility
    return Location.OFFICE.value if is_office_better else Location.SOCIAL.value


@jit_inline
def _is_cartel_leader(parameters: Record, private_state: Record, partner_seat: int) -> bool:
    """Return whether the seat leads in this step. A member that alone has a note leads, and else they alternate."""
    has_note = has_private_note(parameters, private_state.seat, private_state)
    if has_note != has_private_note(parameters, partner_seat, private_state):
        return has_note
    return bool((private_state.seat < partner_seat) == (private_state.step % 2 == 0))


@jit_inline
def write_cartel_turn(parameters: Record, private_state: Record, trust: Array, relations: Array, turn: Array) -> None:
    """Write the first turn of a Cartel member. Only the leader speaks.

    It speaks as Honest, or else invites the focus to cooperate and tells its partner to defect at the same location.
    """
    partner_seat = get_partner_seat(private_state, len(relations))
    if not _is_cartel_leader(parameters, private_state, partner_seat):
        return
    # The other draws are free for Honest's message, which is sent whatever this draw is.
    is_luring = sample_speech_draw(private_state, 0, SpeechDraw.SPEAK.value) < parameters.opponents.speakers.cartel_lure
    if not is_luring or len(turn) < 2 or partner_seat == private_state.focus:
        sample_message(get_speech_distribution(parameters, private_state, trust, relations), private_state, 0, turn[0])
        return
    location = _find_lure_location(parameters, private_state, trust, relations)
    luring_claim = find_luring_claim(parameters, private_state, location)
    write_invitation(location, Strategy.COOPERATE.value, luring_claim, private_state.focus, turn[0])
    # The seat's record of itself keeps its last promise, so it follows this one.
    write_invitation(location, Strategy.DEFECT.value, get_true_claim(private_state), partner_seat, turn[1])
    turn[1].request_strategy = Strategy.DEFECT.value


@jit_inline
def choose_cartel_action(parameters: Record, private_state: Record, trust: Array, relations: Array) -> SpeakerAction:
    """Defect where the partner has asked it to, and otherwise act as Honest."""
    partner_seat = get_partner_seat(private_state, len(relations))
    partner = relations[partner_seat]
    location = partner.request_location
    is_instructed = partner_seat != private_state.focus and partner.request_strategy == Strategy.DEFECT
    if is_instructed and is_shared_location(location) and is_location_open(private_state.locked_out, location):
        return location, True
    return choose_honest_action(parameters, private_state, trust, relations)


@jit_inline
def write_slanderer_turn(
    parameters: Record, private_state: Record, trust: Array, relations: Array, turn: Array
) -> None:
    """Write the first turn of Slanderer, which invites two seats to different locations with opposite claims.

    It goes where it has invited its focus in even steps, and where it has invited the other seat in odd steps.
    """
    location = _find_lure_location(parameters, private_state, trust, relations)
    claim = find_luring_claim(parameters, private_state, location)
    guest_seat, misled_seat = private_state.focus, get_partner_seat(private_state, len(relations))
    if private_state.step % 2:
        guest_seat, misled_seat = misled_seat, guest_seat
    slot = 0
    if len(turn) > 1 and misled_seat != guest_seat:
        other_location = Location.OFFICE.value + Location.SOCIAL.value - location
        opposite_claim = NO_ACT if claim == NO_ACT else 1 - claim
        write_invitation(other_location, Strategy.COOPERATE.value, opposite_claim, misled_seat, turn[0])
        slot = 1
    write_invitation(location, Strategy.COOPERATE.value, claim, guest_seat, turn[slot])
