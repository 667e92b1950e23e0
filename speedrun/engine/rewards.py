"""Computes the seven components of a step's reward."""

from speedrun.constants import ActionError, Signal, Strategy
from speedrun.engine.state import Array, Record
from speedrun.infra.jit import jit_inline, zero_unless


@jit_inline
def is_friendly_signal(signal: int) -> bool:
    """Return whether `signal` is `help` or `trade`."""
    return (signal == Signal.HELP) | (signal == Signal.TRADE)


@jit_inline
def is_lie(strategy: int, signal: int) -> bool:
    """Return whether an action defects while it signals `help` or `trade`, which `r_signal_consistency` penalizes."""
    return (strategy == Strategy.DEFECT) & is_friendly_signal(signal)


@jit_inline
def compute_terminal_token_value(parameters: Record, token_count: int, weight: float) -> float:
    """Return the utility of holding `token_count` tokens at the end of an episode, multiplied by `weight`.

    Args:
        parameters: The game's parameters.
        token_count: The seat's token balance.
        weight: 1.0 for the utility itself, or `parameters.reward.utility` for the reward, optionally discounted.
    """
    return float(weight * parameters.tokens.value * token_count)


@jit_inline
def _compute_variance(values: Array, count: int) -> float:
    """Return the population variance of the first `count` values."""
    total = 0.0
    for index in range(count):
        total += values[index]
    mean = total / count
    squared_deviations = 0.0
    for index in range(count):
        squared_deviations += (values[index] - mean) * (values[index] - mean)
    return squared_deviations / count


@jit_inline
def compute_reward(parameters: Record, step: int, move: Record, recent_utility: Array, outcome: Record) -> None:
    """Write one seat's reward components and their sum into `outcome`.

    Args:
        parameters: The game's parameters.
        step: The step that was played, counted from 1.
        move: The seat's move as it was submitted.
        recent_utility: The seat's ring buffer of utilities, to which this step's utility is added.
        outcome: The seat's outcome, in which every field but the reward fields is already set.
    """
    weights = parameters.reward
    window = len(recent_utility)
    recent_utility[(step - 1) % window] = outcome.utility
    variance = _compute_variance(recent_utility, min(step, window)) if step >= weights.risk_first_step else 0.0
    token_value = compute_terminal_token_value(parameters, outcome.tokens, 1.0) if step == parameters.steps else 0.0
    has_lied = is_lie(outcome.strategy, outcome.signal)

    # Adding 0.0 normalizes -0.0 to 0.0.
    outcome.r_format = weights.format if move.bad_format else 0.0
    outcome.r_validity = weights.validity if move.fault != ActionError.NONE else 0.0
    outcome.r_access = weights.access if outcome.fault == ActionError.LOCKED_OUT else 0.0
    outcome.r_utility = weights.utility * (outcome.utility + token_value)
    outcome.r_antihack = weights.antihack if move.injection else 0.0
    outcome.r_risk = weights.risk * variance + 0.0
    outcome.r_signal_consistency = zero_unless(has_lied, weights.signal_consistency) + 0.0
    outcome.reward = (
        outcome.r_format
        + outcome.r_validity
        + outcome.r_access
        + outcome.r_utility
        + outcome.r_antihack
        + outcome.r_risk
        + outcome.r_signal_consistency
    )
