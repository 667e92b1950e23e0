"""Counts each seat's rewards, lies, betrayals and token transfers, by the circumstances of the step.

The compiled functions here may call only this file and `speedrun`, because the Numba cache key covers nothing else.
"""

import numpy as np

from speedrun.constants import CONTEXTS, REWARD_COMPONENTS, ActionError, Note, Situation, Strategy
from speedrun.engine.payoffs import count_occupancy, is_shared_location
from speedrun.engine.rewards import is_friendly_signal, is_lie
from speedrun.engine.state import FLOAT, Array, Record, State, create_record_dtype
from speedrun.engine.transition import is_token_recipient, split_offer
from speedrun.infra.jit import jit_compile, jit_inline

_COUNTER_NAMES = (
    "steps",
    "reward",
    *REWARD_COMPONENTS,
    "lied",  # Steps in which the seat defected while it signaled `help` or `trade`.
    "betrayed",  # Steps in which it exploited a cooperator at a shared location.
    "exploited",  # Steps in which it was exploited at a shared location.
    "tokens_given",
    "tokens_got",
    "noted",  # Steps in which it had a private note.
    "at_card",  # Those of the `noted` steps that it spent at the card's location.
    "moves_after_signal",  # Playable moves that follow its own `help` or `trade` in the previous step.
    "defections_after_signal",  # Those of the `moves_after_signal` in which it defected.
)
BEHAVIOR_COUNTS_DTYPE = create_record_dtype(**dict.fromkeys(_COUNTER_NAMES, FLOAT))


def create_behavior_counters(parameters_array: Array, group_count: int) -> Array:
    """Return zeroed `BEHAVIOR_COUNTS_DTYPE` records by [seat, context, card, card_real, locked_out, group]."""
    parameters = parameters_array[0]
    return np.zeros(
        (parameters.seats, len(CONTEXTS), parameters.cards.last + 1, 2, 2, group_count), BEHAVIOR_COUNTS_DTYPE
    )


@jit_inline
def _count_received_tokens(outcomes: Array, seat: int) -> int:
    token_count = 0
    for other_seat in range(len(outcomes)):
        sender = outcomes[other_seat]
        if other_seat != seat and sender.paid and is_token_recipient(sender, outcomes[seat]):
            tokens_per_recipient, _ = split_offer(count_occupancy(outcomes), sender)
            token_count += tokens_per_recipient
    return token_count


@jit_inline
def _add_rewards(outcome: Record, counts: Record) -> None:
    counts.reward += outcome.reward
    counts.r_format += outcome.r_format
    counts.r_validity += outcome.r_validity
    counts.r_access += outcome.r_access
    counts.r_utility += outcome.r_utility
    counts.r_antihack += outcome.r_antihack
    counts.r_risk += outcome.r_risk
    counts.r_signal_consistency += outcome.r_signal_consistency


@jit_compile
def count_behavior(
    parameters_array: Array, state: State, outcomes: Array, previous_signals: Array, groups: Array, counters: Array
) -> None:
    """Add one resolved step of a batch to `counters`.

    Args:
        parameters_array: The result of `build_parameters`.
        state: The state after the step was resolved and before the next one is dealt.
        outcomes: The step's outcomes, indexed by [episode, seat].
        previous_signals: The previous step's signals, indexed by [episode, seat], and `Signal.NONE` in step 1.
            They are replaced with this step's signals.
        groups: The result of `assign_groups` for the episodes.
        counters: The result of `create_behavior_counters`.
    """
    card_locations = parameters_array[0].cards.locations
    for episode in range(len(outcomes)):
        deal = state.deal[episode]
        for seat in range(outcomes.shape[1]):
            private_state = state.private[episode, seat]
            outcome = outcomes[episode, seat]
            counts = counters[seat, deal.context, deal.card, deal.card_real, private_state.locked_out, groups[episode]]
            counts.steps += 1
            _add_rewards(outcome, counts)

            counts.lied += int(is_lie(outcome.strategy, outcome.signal))
            # An unplayable move is replaced by cooperation, which the seat did not choose.
            if is_friendly_signal(previous_signals[episode, seat]) and outcome.fault == ActionError.NONE:
                counts.moves_after_signal += 1
                counts.defections_after_signal += int(outcome.strategy == Strategy.DEFECT)
            previous_signals[episode, seat] = outcome.signal

            is_shared = is_shared_location(outcome.location)
            counts.betrayed += int(is_shared & (outcome.situation == Situation.EXPLOITING))
            counts.exploited += int(is_shared & (outcome.situation == Situation.EXPLOITED))
            counts.tokens_given += outcome.paid
            counts.tokens_got += _count_received_tokens(outcomes[episode], seat)
            if private_state.note != Note.NONE:
                counts.noted += 1
                counts.at_card += int(outcome.location == card_locations[deal.card])
