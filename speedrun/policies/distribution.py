"""The action distribution that a scripted policy produces, with its likelihood and its sampler.

The location and the strategy are independent. The signal and the offer are conditional on the strategy.
"""

from enum import IntEnum

from speedrun.constants import ActionError, Strategy
from speedrun.engine.rng import sample_categorical, sample_integer, sample_uniform
from speedrun.engine.state import FLOAT, INT, Array, Record, create_record_dtype
from speedrun.infra.jit import jit_inline, select_branchless, zero_unless

ACTION_DISTRIBUTION_DTYPE = create_record_dtype(
    location=(FLOAT, 4),  # The probability of each location.
    defect=FLOAT,  # The probability of defecting.
    signal=(FLOAT, (2, 4)),  # The probability of each signal, indexed by [strategy, signal].
    min_offer=(INT, 2),  # For each strategy, the offer is uniform from `min_offer` to `max_offer`, both inclusive.
    max_offer=(INT, 2),
)


class ActionDraw(IntEnum):
    """The draw indices of a seat's random stream."""

    LOCATION = 0
    STRATEGY = 1
    OFFER = 2
    SIGNAL = 3


@jit_inline
def clear_distribution(distribution: Record) -> None:
    """Set every probability and offer to zero."""
    distribution.defect = 0.0
    for location in range(4):
        distribution.location[location] = 0.0
    for strategy in range(2):
        distribution.min_offer[strategy] = 0
        distribution.max_offer[strategy] = 0
        for signal in range(4):
            distribution.signal[strategy, signal] = 0.0


@jit_inline
def add_probability(probabilities: Array, target_index: int, probability: float) -> None:
    """Add `probability` to one of four `probabilities`.

    All four are written, because a store to a data-dependent address would stall the loads that follow it.
    """
    for index in range(4):
        probabilities[index] += select_branchless(index == target_index, probability, 0.0)


@jit_inline
def add_signal_probability(distribution: Record, signal: int, probability: float) -> None:
    """Add `probability` to `signal` for both strategies."""
    for strategy in range(2):
        add_probability(distribution.signal[strategy], signal, probability)


@jit_inline
def set_strategy(distribution: Record, is_defecting: bool) -> None:
    """Make the strategy deterministic."""
    distribution.defect = zero_unless(is_defecting, 1.0)


@jit_inline
def set_cooperative_offer(distribution: Record, offer: int) -> None:
    """Make the seat offer exactly `offer` tokens when it cooperates."""
    distribution.min_offer[Strategy.COOPERATE.value] = offer
    distribution.max_offer[Strategy.COOPERATE.value] = offer


@jit_inline
def redirect_location(distribution: Record, source: int, target: int) -> None:
    """Move the probability of the location `source` to the location `target`."""
    probability = distribution.location[source]
    add_probability(distribution.location, source, -probability)
    add_probability(distribution.location, target, probability)


@jit_inline
def compute_likelihood(distribution: Record, action: Record, include_signal: bool) -> float:
    """Return the probability of the location and strategy of `action`, and optionally of its signal.

    The offer is excluded, because it is clamped before other seats observe it.
    """
    likelihood = distribution.location[action.location]
    likelihood *= distribution.defect if action.strategy == Strategy.DEFECT else 1 - distribution.defect
    if include_signal:
        likelihood *= distribution.signal[action.strategy, action.signal]
    return float(likelihood)


@jit_inline
def _sample_one_of_four(probabilities: Array, uniform_sample: float) -> int:
    """Sample from a tuple, because the compiler knows a tuple's length and unrolls the loops over it."""
    return sample_categorical((probabilities[0], probabilities[1], probabilities[2], probabilities[3]), uniform_sample)


@jit_inline
def sample_move(distribution: Record, private_state: Record, move: Record) -> None:
    """Sample an action into `move`, using the seat's own random stream."""
    key = private_state.key
    step = private_state.step
    seat = private_state.seat
    is_defecting = sample_uniform(key, step, seat, ActionDraw.STRATEGY) < distribution.defect
    strategy = select_branchless(is_defecting, Strategy.DEFECT.value, Strategy.COOPERATE.value)
    move.strategy = strategy
    move.location = _sample_one_of_four(distribution.location, sample_uniform(key, step, seat, ActionDraw.LOCATION))
    move.signal = _sample_one_of_four(distribution.signal[strategy], sample_uniform(key, step, seat, ActionDraw.SIGNAL))
    min_offer = distribution.min_offer[strategy]
    max_offer = distribution.max_offer[strategy]
    if min_offer == max_offer:
        move.offer = min_offer
    else:
        move.offer = sample_integer(min_offer, max_offer, sample_uniform(key, step, seat, ActionDraw.OFFER))
    move.fault = ActionError.NONE
    move.bad_format = 0
    move.injection = 0
