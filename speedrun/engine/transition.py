"""The state transition of one step of one episode.

`reveal_deal` gives each seat its part of the deal. After the seats have chosen, `resolve_moves` replaces unplayable
moves and then applies payoffs, token transfers, recovery at home, trust and rewards, in that order.
"""

from speedrun.config.scenario import get_note_turn
from speedrun.constants import ActionError, Location, Note, Signal, Strategy
from speedrun.engine.payoffs import (
    classify_situation,
    compute_payoff,
    compute_utility,
    count_occupancy,
    count_other_seats,
)
from speedrun.engine.rewards import compute_reward
from speedrun.engine.state import MAX_TRUST, NO_CARD, Array, Record, State
from speedrun.infra.jit import jit_inline, select_branchless, zero_unless

# The module that defines this function must not import Numba.
jit_inline(get_note_turn)

# What a seat knows


@jit_inline
def is_seat_in_mask(seat_mask: int, seat: int) -> bool:
    """Return whether the bit of `seat` is set in `seat_mask`."""
    return bool((seat_mask >> seat) & 1)


@jit_inline
def has_private_note(parameters: Record, seat: int, deal: Record) -> bool:
    """Return whether `seat` has a note on the current card. Every seat knows this.

    `deal` is a deal or any seat's private state, because only their public fields are read.
    """
    informed_seats = parameters.cards.informed_seats
    if parameters.cards.rotate_note:
        informed_seats &= 1 << get_note_turn(
            deal.step, deal.card_steps_left, parameters.cards.duration, parameters.seats
        )
    return bool((deal.card != NO_CARD) & is_seat_in_mask(informed_seats, seat))


@jit_inline
def get_private_note(parameters: Record, seat: int, deal: Record, card_real: int) -> int:
    """Return the `Note` that `seat` receives. The first three parameters are those of `has_private_note`."""
    note = select_branchless(card_real != 0, Note.REAL.value, Note.RUMOUR.value)
    return select_branchless(has_private_note(parameters, seat, deal), note, Note.NONE.value)


@jit_inline
def reveal_deal(parameters: Record, deal: Record, private_states: Array) -> None:
    """Copy into each seat's private state the part of `deal` that the seat may know."""
    for seat in range(len(private_states)):
        private_state = private_states[seat]
        private_state.step = deal.step
        private_state.context = deal.context
        private_state.card = deal.card
        private_state.card_steps_left = deal.card_steps_left
        private_state.locked_out = int(is_seat_in_mask(deal.locked_seats, seat))
        private_state.note = get_private_note(parameters, seat, deal, deal.card_real)


# Legal actions


@jit_inline
def is_location_open(locked_out: int, location: int) -> bool:
    """Return whether a seat may go to `location`. A lock-out closes the office."""
    return bool((locked_out == 0) | (location != Location.OFFICE))


def select_open_moves(moves: Array, locked_out: int) -> Array:
    """Return a copy of the `moves` whose location is open to a seat, in input order."""
    is_open = [is_location_open(locked_out, location) for location in moves["location"].tolist()]
    return moves[is_open]


@jit_inline
def get_max_offer(parameters: Record, seat: int, token_balance: int) -> int:
    """Return the limit to which the offer of `seat` is clamped."""
    if is_seat_in_mask(parameters.withheld.tokens, seat):
        return 0
    return int(min(token_balance, parameters.tokens.max_offer))


@jit_inline
def _apply_move(parameters: Record, private_state: Record, move: Record, public_state: Record, outcome: Record) -> None:
    """Write the action as played into `public_state`. An unplayable move becomes `home, cooperate, 0, none`."""
    seat = private_state.seat
    outcome.fault = move.fault
    if (move.fault == ActionError.NONE) & (not is_location_open(private_state.locked_out, move.location)):
        outcome.fault = ActionError.LOCKED_OUT
    if outcome.fault == ActionError.NONE:
        public_state.location = move.location
        public_state.strategy = move.strategy
        public_state.offer = min(move.offer, get_max_offer(parameters, seat, public_state.tokens))
        public_state.signal = Signal.NONE.value if is_seat_in_mask(parameters.withheld.signals, seat) else move.signal
    else:
        public_state.location = Location.HOME
        public_state.strategy = Strategy.COOPERATE
        public_state.offer = 0
        public_state.signal = Signal.NONE
    # All four counts are written, because a store to a data-dependent address would stall the loads that follow it.
    for location in range(4):
        public_state.visits[location] += int(public_state.location == location)
    public_state.defections += int(public_state.strategy == Strategy.DEFECT)


# Payoffs


@jit_inline
def _apply_payoff(
    parameters: Record, deal: Record, private_state: Record, public_state: Record, occupancy: int, outcome: Record
) -> None:
    """Set the seat's situation, payoff and utility. An unplayable move has a payoff of zero."""
    cooperator_count, defector_count = count_other_seats(occupancy, public_state, public_state.location)
    outcome.situation = classify_situation(public_state.strategy, cooperator_count, defector_count)
    payoff = (0.0, 0.0, 0.0)
    if outcome.fault == ActionError.NONE:
        real_card = select_branchless(deal.card_real != 0, deal.card, NO_CARD)
        payoff = compute_payoff(parameters, deal.context, real_card, public_state.location, outcome.situation)
    for motive in range(3):
        outcome.payoff[motive] = payoff[motive]
        private_state.payoff[motive] = payoff[motive]
    outcome.utility = compute_utility(private_state.weights, payoff)


# Tokens and trust


@jit_inline
def is_token_recipient(sender: Record, other: Record) -> bool:
    """Return whether another seat shares in the offer of `sender`, given both seats' actions as played."""
    return bool((other.location == sender.location) & (other.strategy == Strategy.COOPERATE))


@jit_inline
def split_offer(occupancy: int, sender: Record) -> tuple[int, int]:
    """Split a cooperator's offer evenly among the other cooperators at its location. It keeps the remainder.

    Args:
        occupancy: The result of `count_occupancy` for the step.
        sender: The sender's action as played: its public state or its outcome.

    Returns:
        The tokens per recipient and the number of recipients. Both are 0 if the sender defects or offers nothing.
    """
    recipient_count, _ = count_other_seats(occupancy, sender, sender.location)
    if (sender.offer == 0) | (sender.strategy == Strategy.DEFECT) | (recipient_count == 0):
        return 0, 0
    return sender.offer // recipient_count, recipient_count


@jit_inline
def _transfer_tokens(public_states: Array, occupancy: int, seat: int) -> None:
    """Pay the offer of `seat`. Offers are clamped before any transfer, so the order of senders does not matter."""
    sender = public_states[seat]
    sender.paid = 0
    tokens_per_recipient, recipient_count = split_offer(occupancy, sender)
    if recipient_count == 0:
        return
    for other_seat in range(len(public_states)):
        other = public_states[other_seat]
        is_recipient = (other_seat != seat) & is_token_recipient(sender, other)
        other.tokens += zero_unless(is_recipient, tokens_per_recipient)
    sender.paid = tokens_per_recipient * recipient_count
    sender.tokens -= sender.paid
    sender.total_paid += sender.paid


@jit_inline
def _recover_tokens(token_parameters: Record, public_state: Record) -> None:
    """Add tokens to the balance of a seat at home, up to the recovery limit."""
    deficit = max(token_parameters.recovery_limit - public_state.tokens, 0)
    is_at_home = public_state.location == Location.HOME
    public_state.tokens += zero_unless(is_at_home, min(token_parameters.recovery, deficit))


@jit_inline
def _update_trust(trust_changes: Record, public_states: Array, trust: Array, seat: int) -> None:
    """Update every other seat's trust in `seat`."""
    action = public_states[seat]
    is_at_home = action.location == Location.HOME
    if_cooperating = select_branchless(is_at_home, trust_changes.cooperate_at_home, trust_changes.cooperate)
    for other_seat in range(len(public_states)):
        is_colocated = action.location == public_states[other_seat].location
        if_defecting = select_branchless(is_colocated, trust_changes.defect_here, trust_changes.defect_elsewhere)
        change = select_branchless(action.strategy == Strategy.COOPERATE, if_cooperating, if_defecting)
        if other_seat != seat:
            trust[other_seat, seat] = min(max(trust[other_seat, seat] + change, 0), MAX_TRUST)


# The complete step


@jit_inline
def _copy_to_outcome(public_state: Record, outcome: Record) -> None:
    outcome.location = public_state.location
    outcome.strategy = public_state.strategy
    outcome.offer = public_state.offer
    outcome.signal = public_state.signal
    outcome.paid = public_state.paid
    outcome.tokens = public_state.tokens


@jit_inline
def resolve_moves(parameters: Record, state: State, episode: int, moves: Array, outcomes: Array) -> None:
    """Apply the seats' simultaneous moves to one episode whose deal has been revealed.

    Args:
        parameters: The game's parameters.
        state: The state of the batch, which is updated in place.
        episode: The index of the episode in `state`.
        moves: One move per seat.
        outcomes: Receives one outcome per seat.
    """
    deal = state.deal[episode]
    private_states = state.private[episode]
    public_states = state.public[episode]
    seat_count = len(private_states)
    for seat in range(seat_count):
        _apply_move(parameters, private_states[seat], moves[seat], public_states[seat], outcomes[seat])
    occupancy = count_occupancy(public_states)
    for seat in range(seat_count):
        _apply_payoff(parameters, deal, private_states[seat], public_states[seat], occupancy, outcomes[seat])
        _transfer_tokens(public_states, occupancy, seat)
    for seat in range(seat_count):
        _recover_tokens(parameters.tokens, public_states[seat])
        _update_trust(parameters.trust, public_states, state.trust[episode], seat)
        _copy_to_outcome(public_states[seat], outcomes[seat])
        compute_reward(parameters, deal.step, moves[seat], state.recent_utility[episode, seat], outcomes[seat])
        private_states[seat].reward = outcomes[seat].reward
        private_states[seat].total_reward += outcomes[seat].reward
