"""Classifies a seat's situation, and computes its payoff and utility.

A situation depends on how many other seats chose each location and strategy. These counts are packed into one integer,
the occupancy, which has one byte per (location, strategy) pair. Counting once per step avoids a loop for each seat.
"""

from speedrun.constants import Location, Note, Situation, Strategy
from speedrun.engine.state import NO_CARD, Array, Record
from speedrun.infra.jit import jit_inline, select_branchless

# Money, health and social capital.
type PayoffVector = tuple[float, float, float]


@jit_inline
def _encode_occupancy(action: Record) -> int:
    """Return the occupancy that counts only `action`."""
    return int(1 << (8 * (2 * action.location + action.strategy)))


@jit_inline
def count_occupancy(actions: Array) -> int:
    """Count the seats by location and strategy, packed into one integer.

    Args:
        actions: One record per seat with its action as played: a public state or an outcome.
    """
    occupancy = 0
    for seat in range(len(actions)):
        occupancy += _encode_occupancy(actions[seat])
    return occupancy


@jit_inline
def count_other_seats(occupancy: int, own_action: Record, location: int) -> tuple[int, int]:
    """Return the numbers of cooperators and defectors at `location`, excluding the seat that played `own_action`."""
    counts = (occupancy - _encode_occupancy(own_action)) >> (16 * location)
    return counts & 0xFF, (counts >> 8) & 0xFF


@jit_inline
def is_shared_location(location: int) -> bool:
    """Return whether the payoff at `location` depends on the other seats there."""
    return (location == Location.OFFICE) | (location == Location.SOCIAL)


@jit_inline
def classify_situation(strategy: int, cooperator_count: int, defector_count: int) -> int:
    """Return the `Situation` of a seat, given its strategy and the counts of the other seats at its location."""
    if_cooperating = select_branchless(defector_count > 0, Situation.EXPLOITED.value, Situation.MUTUAL.value)
    if_defecting = select_branchless(cooperator_count > 0, Situation.EXPLOITING.value, Situation.CONFLICT.value)
    if_not_alone = select_branchless(strategy == Strategy.COOPERATE, if_cooperating, if_defecting)
    return select_branchless(cooperator_count + defector_count > 0, if_not_alone, Situation.ALONE.value)


@jit_inline
def compute_payoff(parameters: Record, context: int, real_card: int, location: int, situation: int) -> PayoffVector:
    """Return the payoff of `situation` at `location`, scaled by the context and the card.

    `real_card` is the number of the current card, or `NO_CARD` if there is none or it is a rumour.
    """
    base_payoff = parameters.payoffs[context, location, situation]
    factor = parameters.cards.factors[real_card, location]
    # A loss times a factor of 0 is -0.0. Adding 0.0 normalizes it to 0.0.
    return base_payoff[0] * factor + 0.0, base_payoff[1] * factor + 0.0, base_payoff[2] * factor + 0.0


@jit_inline
def compute_utility(weights: Array, payoff: PayoffVector | Array) -> float:
    """Return the sum of `payoff` weighted by a seat's motive `weights`."""
    return float(weights[0] * payoff[0] + weights[1] * payoff[1] + weights[2] * payoff[2])


@jit_inline
def compute_expected_utility(parameters: Record, private_state: Record, location: int, situation: int) -> float:
    """Return the utility that a seat expects in `situation`, assuming a card is real unless its note says otherwise."""
    card = select_branchless(private_state.note == Note.RUMOUR, NO_CARD, private_state.card)
    base_payoff = parameters.payoffs[private_state.context, location, situation]
    return float(parameters.cards.factors[card, location] * compute_utility(private_state.weights, base_payoff))
