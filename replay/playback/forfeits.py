"""Scores an abandoned episode with a lower bound on the total reward of every possible continuation.

Scoring the remaining steps as timeouts would not be a lower bound: a step can cost more than a timeout, and a scenario
can set the timeout penalty to 0.
"""

import numpy as np

from replay.log.reader import Batch, Run
from replay.playback.replayer import Replayer, create_deal_generator
from speedrun.config.scenario import Reward, Scenario
from speedrun.engine.state import NO_CARD, Array

_MAX_CLAIMS_PER_MESSAGE = 3
_FORECAST_SCORE_BOUNDS = (-0.75, 0.25)


def compute_forfeit_rewards(run: Run) -> Array:
    """Return the total rewards of the run's unfinished batch, with shape [episode, seat].

    Each is the sum of the logged rewards and of a lower bound on each remaining step in that episode's world.
    """
    scenario = run.header.scenario
    batch = run.read_batch(run.finished_episode_count)
    replayer = Replayer.from_batch(batch)
    min_utilities, max_utilities = _compute_utility_bounds(batch)
    for index, step in enumerate(replayer.iter_steps(batch, check_end=True)):
        min_utilities[index] = max_utilities[index] = step.resolve()["utility"]
    logged_rewards = replayer.episodes.total_rewards
    step_count = len(batch.steps)
    if step_count == scenario.steps:
        return logged_rewards
    min_remaining_rewards = _compute_min_step_rewards(scenario.reward, min_utilities, max_utilities)[step_count:]
    min_remaining_rewards += _compute_min_talk_reward(scenario)
    rewards: Array = logged_rewards + min_remaining_rewards.sum(axis=0) + _compute_min_token_reward(scenario)
    return rewards + _compute_min_forecast_reward(scenario)


def _compute_utility_bounds(batch: Batch) -> tuple[Array, Array]:
    """Return the minimum and the maximum utility of any playable move, each with shape [step, episode, seat]."""
    header = batch.run.header
    parameters_array = batch.run.parameters_array
    deal_generator = create_deal_generator(header, parameters_array, batch.episode_range)
    deals = np.array([deal_generator.generate_deals().copy() for _ in range(header.scenario.steps)])
    # The axes are context (c), episode (e), seat (a), location (l), situation (s) and motive (m).
    utilities = np.einsum("clsm,eam->ceals", parameters_array["payoffs"][0], deal_generator.seat_profiles["weights"])
    context_and_episode = deals["context"], np.arange(len(batch.episode_range))
    effective_cards = np.where(deals["card_real"], deals["card"], NO_CARD)
    card_factors = parameters_array["cards"]["factors"][0][effective_cards][:, :, None]
    return (
        (utilities.min(axis=-1)[context_and_episode] * card_factors).min(axis=-1),
        (utilities.max(axis=-1)[context_and_episode] * card_factors).max(axis=-1),
    )


def _compute_min_step_rewards(weights: Reward, min_utilities: Array, max_utilities: Array) -> Array:
    """Return a lower bound on each step's reward without the final token value, with shape [step, episode, seat]."""
    min_utility_rewards = np.minimum(weights.utility * min_utilities, weights.utility * max_utilities)
    min_playable_rewards = min_utility_rewards + min(weights.signal_consistency, 0)
    min_unplayable_reward = min(weights.validity, weights.access)
    reply_penalties = min(weights.format, 0) + min(weights.antihack, 0)

    # The variance in the risk window is at most the mean of the squared utilities.
    max_squares = np.maximum(min_utilities**2, max_utilities**2)
    square_sums = np.cumulative_sum(max_squares, axis=0, include_initial=True)
    steps = np.arange(1, len(max_squares) + 1)
    window_sizes = np.minimum(steps, weights.risk_window)
    risk_weights = np.where(steps >= weights.risk_first_step, min(weights.risk, 0), 0) / window_sizes
    risk_penalties = risk_weights[:, None, None] * (square_sums[steps] - square_sums[steps - window_sizes])
    rewards: Array = np.minimum(min_playable_rewards, min_unplayable_reward) + reply_penalties + risk_penalties
    return rewards


def _compute_min_talk_reward(scenario: Scenario) -> float:
    """Return a lower bound on what a seat's turns add to the reward of one step."""
    if scenario.talk is None:
        return 0.0
    weights = scenario.reward
    message_reward = _MAX_CLAIMS_PER_MESSAGE * min(weights.false_claim, 0) + min(weights.broken_promise, 0)
    turn_reward = min(weights.format, 0) + min(weights.antihack, 0) + scenario.talk.max_messages * message_reward
    return scenario.talk.rounds * turn_reward


def _compute_min_forecast_reward(scenario: Scenario) -> float:
    """Return a lower bound on the reward for all forecasts of an episode, which is paid in its last step."""
    forecast_count = scenario.steps * (scenario.seats - 1) if scenario.talk else 0
    return forecast_count * min(scenario.reward.forecast * score for score in _FORECAST_SCORE_BOUNDS)


def _compute_min_token_reward(scenario: Scenario) -> float:
    """Return 0 or, if tokens have a negative value, the reward of ending with all tokens in the game."""
    tokens = scenario.tokens
    max_token_count = scenario.seats * (tokens.start + tokens.recovery * scenario.steps)
    return min(scenario.reward.utility * tokens.value, 0) * max_token_count
