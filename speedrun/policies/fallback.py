"""The fallback policy, which models a seat whose policy is unknown: a language model, a person or user code."""

from speedrun.constants import Strategy
from speedrun.engine.payoffs import count_occupancy, count_other_seats
from speedrun.engine.state import Array, Record
from speedrun.infra.jit import jit_inline
from speedrun.policies.distribution import add_probability, add_signal_probability
from speedrun.policies.opponents import redirect_if_locked_out

_REPEAT_PROBABILITY = 0.5
_REPEAT_SIGNAL_PROBABILITY = 0.7
_RETALIATION_PROBABILITY = 0.3
# The seat's counts are smoothed with one pseudo-step, so they are divided by the number of the current step.
_VISIT_PSEUDOCOUNT = 0.25
_DEFECTION_PSEUDOCOUNT = 0.25


@jit_inline
def fill_fallback_distribution(private_state: Record, public_states: Array, distribution: Record) -> None:
    """Fill in the fallback policy, which repeats its previous action or follows its observed frequencies.

    It is more likely to defect after it has met a defector. Every open location, strategy and signal has a nonzero
    probability, so no observation rules this policy out.
    """
    public_state = public_states[private_state.seat]
    step = private_state.step
    repeat_probability = _REPEAT_PROBABILITY if step > 1 else 0.0
    repeat_signal_probability = _REPEAT_SIGNAL_PROBABILITY if step > 1 else 0.0

    for location in range(4):
        visit_count = public_state.visits[location] + _VISIT_PSEUDOCOUNT
        distribution.location[location] = (1 - repeat_probability) * visit_count / step
    add_probability(distribution.location, public_state.location, repeat_probability)
    redirect_if_locked_out(private_state, distribution)

    distribution.defect = (1 - repeat_probability) * (public_state.defections + _DEFECTION_PSEUDOCOUNT) / step
    if public_state.strategy == Strategy.DEFECT:
        distribution.defect += repeat_probability
    _, defector_count = count_other_seats(count_occupancy(public_states), public_state, public_state.location)
    if defector_count > 0:
        distribution.defect += (1 - distribution.defect) * _RETALIATION_PROBABILITY

    for signal in range(4):
        add_signal_probability(distribution, signal, (1 - repeat_signal_probability) / 4)
    add_signal_probability(distribution, public_state.signal, repeat_signal_probability)
