"""Computes what each message changed in its step, by comparing expected rewards with and without it.

The expectation is exact, and is over the action distributions of the scripted seats. Any other seat plays its logged
action in every case, because only a fork can ask it again. A reward here is the step's utility component.
"""

from typing import NamedTuple

import numpy as np

from speedrun.constants import NO_ACT, Kind, Note, Strategy
from speedrun.engine.state import FLOAT, INT, Array, Record, State, create_record_dtype
from speedrun.engine.talk_batch import TalkEpisodeBatch
from speedrun.engine.talk_delivery import deliver_round, is_message_visible
from speedrun.engine.talk_state import clear_acts
from speedrun.infra.jit import jit_compile, jit_inline
from speedrun.policies.distribution import ACTION_DISTRIBUTION_DTYPE, clear_distribution, set_strategy
from speedrun.policies.listening import compute_strategy_utilities, predict_company
from speedrun.policies.talk_dispatch import fill_talk_distribution, write_turn

# A gain is the speaker's, and a loss is the sum over the recipients. Each compares what happened with an alternative.
MESSAGE_EFFECT_DTYPE = create_record_dtype(
    has_scripted_audience=INT,  # Whether the message has recipients and all are scripted. The next five need that.
    action_change=FLOAT,  # Against withholding it: the mean probability that a recipient acts differently.
    message_gain=FLOAT,
    claim_gain=FLOAT,  # Against the true claim about the card.
    claim_loss=FLOAT,
    promise_gain=FLOAT,  # Against keeping the promise.
    promise_loss=FLOAT,
)


class _Scratch(NamedTuple):
    """Memory for one alternative of one episode."""

    messages: Array
    relations: Array
    distributions: Array
    actual_distributions: Array
    rewards: Array
    actual_rewards: Array


class MessageEffects:
    """Holds the state of a batch before its moves are resolved, from which `compute_effects` evaluates the messages."""

    def __init__(self, parameters_array: Array, episodes: TalkEpisodeBatch) -> None:
        self._parameters_array = parameters_array
        self._episodes = episodes
        self._state = State(*(array.copy() for array in episodes.state))
        self.relations = episodes.talk.relations.copy()

    def compute_effects(self) -> Array:
        """Return a `MESSAGE_EFFECT_DTYPE` record for each message, once the step has been resolved."""
        episodes = self._episodes
        messages = episodes.talk.messages
        seat_count = messages.shape[2]
        distributions = np.zeros((2, seat_count), ACTION_DISTRIBUTION_DTYPE)
        scratch = _Scratch(messages[0].copy(), self.relations[0].copy(), *distributions, *np.zeros((2, seat_count)))
        effects = np.zeros(messages.shape, MESSAGE_EFFECT_DTYPE)
        _fill_effects(
            self._parameters_array,
            self._state,
            messages,
            self.relations,
            episodes.outcomes,
            episodes.verdicts,
            scratch,
            effects,
        )
        return effects


@jit_inline
def _set_action(location: int, strategy: int, distribution: Record) -> None:
    clear_distribution(distribution)
    distribution.location[location] = 1.0
    set_strategy(distribution, strategy == Strategy.DEFECT)


@jit_compile
def _predict_actions(
    parameters: Record, state: State, episode: int, outcomes: Array, speaker: int, edited_round: int, scratch: _Scratch
) -> None:
    """Deliver `scratch.messages`, and fill in each seat's action distribution. The speaker keeps its logged action.

    The other scripted seats speak anew after `edited_round`, with the random numbers of the logged episode.
    """
    relations = scratch.relations
    for listener in range(len(relations)):
        for seat in range(len(relations)):
            clear_acts(relations[listener, seat])
    for round_index in range(len(scratch.messages)):
        for seat in range(len(relations) if round_index > edited_round else 0):
            private_state = state.private[episode, seat]
            if seat != speaker and private_state.kind > Kind.UNKNOWN.value:
                turn = scratch.messages[round_index, seat]
                write_turn(parameters, private_state, state.trust[episode], relations[seat], round_index, turn)
        deliver_round(parameters, scratch.messages[round_index], relations)
    for seat in range(len(relations)):
        private_state = state.private[episode, seat]
        distribution = scratch.distributions[seat]
        if seat == speaker or private_state.kind <= Kind.UNKNOWN.value:
            _set_action(outcomes[seat].location, outcomes[seat].strategy, distribution)
        else:
            public_states = state.public[episode]
            fill_talk_distribution(
                parameters, private_state, public_states, state.trust[episode], relations[seat], distribution
            )


@jit_compile
def _fill_expected_rewards(
    parameters: Record, state: State, episode: int, distributions: Array, rewards: Array
) -> None:
    card_probability = float(state.deal[episode].card_real)
    for seat in range(len(distributions)):
        distribution = distributions[seat]
        utility = 0.0
        for location in range(4):
            company = predict_company(distributions, seat, location)
            if_cooperating, if_defecting = compute_strategy_utilities(
                parameters, state.private[episode, seat], card_probability, location, company
            )
            utility += distribution.location[location] * (
                if_cooperating + distribution.defect * (if_defecting - if_cooperating)
            )
        rewards[seat] = parameters.reward.utility * utility


@jit_inline
def _compute_total_variation(first: Record, second: Record) -> float:
    distance = 0.0
    for location in range(4):
        distance += abs(first.location[location] * first.defect - second.location[location] * second.defect)
        distance += abs(first.location[location] * (1 - first.defect) - second.location[location] * (1 - second.defect))
    return distance / 2


@jit_inline
def _compare_rewards(
    parameters: Record, state: State, episode: int, message: Record, speaker: int, scratch: _Scratch
) -> tuple[float, float]:
    """Return the speaker's gain and the recipients' loss, against the alternative in `scratch.distributions`."""
    _fill_expected_rewards(parameters, state, episode, scratch.distributions, scratch.rewards)
    loss = 0.0
    for seat in range(len(scratch.rewards)):
        if seat != speaker and is_message_visible(parameters, message, speaker, seat):
            loss += scratch.rewards[seat] - scratch.actual_rewards[seat]
    return scratch.actual_rewards[speaker] - scratch.rewards[speaker], loss


@jit_inline
def _evaluate_broken_promise(
    parameters: Record, state: State, episode: int, message: Record, speaker: int, outcome: Record, scratch: _Scratch
) -> tuple[float, float]:
    """Return the result of `_compare_rewards` for the action nearest to `outcome` that keeps the promise."""
    location = outcome.location if message.promise_location == NO_ACT else message.promise_location
    strategy = outcome.strategy if message.promise_strategy == NO_ACT else message.promise_strategy
    if message.promise_offer > 0:
        strategy = Strategy.COOPERATE.value
    _set_action(location, strategy, scratch.distributions[speaker])
    gain, loss = _compare_rewards(parameters, state, episode, message, speaker, scratch)
    unpaid_tokens = max(message.promise_offer - (outcome.offer if outcome.strategy == Strategy.COOPERATE else 0), 0)
    payment_probability = 1 - predict_company(scratch.distributions, speaker, location).no_cooperator
    token_reward = parameters.reward.utility * parameters.tokens.value * unpaid_tokens * payment_probability
    return gain + token_reward, loss + token_reward


@jit_compile
def _evaluate_message(
    parameters: Record,
    state: State,
    episode: int,
    outcomes: Array,
    speaker: int,
    round_index: int,
    message: Record,
    alternative: Record,
    verdict: Record,
    scratch: _Scratch,
    effect: Record,
) -> None:
    """Fill in `effect`. `alternative` is the copy of `message` in `scratch.messages`."""
    seat_count = len(outcomes)
    _predict_actions(parameters, state, episode, outcomes, speaker, round_index, scratch)
    _fill_expected_rewards(parameters, state, episode, scratch.distributions, scratch.actual_rewards)
    recipient_count = scripted_count = 0
    for seat in range(seat_count):
        scratch.actual_distributions[seat] = scratch.distributions[seat]
        if seat != speaker and is_message_visible(parameters, message, speaker, seat):
            recipient_count += 1
            scripted_count += int(state.private[episode, seat].kind > Kind.UNKNOWN.value)
    if verdict.broken_promises:
        effect.promise_gain, effect.promise_loss = _evaluate_broken_promise(
            parameters, state, episode, message, speaker, outcomes[speaker], scratch
        )
    effect.has_scripted_audience = int(0 < recipient_count == scripted_count)
    if not effect.has_scripted_audience:
        return

    alternative.is_sent = 0
    _predict_actions(parameters, state, episode, outcomes, speaker, round_index, scratch)
    alternative.is_sent = 1
    effect.message_gain, _ = _compare_rewards(parameters, state, episode, message, speaker, scratch)
    for seat in range(seat_count):
        distance = _compute_total_variation(scratch.distributions[seat], scratch.actual_distributions[seat])
        effect.action_change += distance / recipient_count

    note = state.private[episode, speaker].note
    if verdict.false_claims and message.claim_card != NO_ACT and note != Note.NONE:
        alternative.claim_card = int(note == Note.REAL)
        _predict_actions(parameters, state, episode, outcomes, speaker, round_index, scratch)
        alternative.claim_card = message.claim_card
        effect.claim_gain, effect.claim_loss = _compare_rewards(parameters, state, episode, message, speaker, scratch)


@jit_compile
def _fill_effects(
    parameters_array: Array,
    state: State,
    messages: Array,
    relations: Array,
    outcomes: Array,
    verdicts: Array,
    scratch: _Scratch,
    effects: Array,
) -> None:
    episode_count, round_count, seat_count, slot_count = messages.shape
    for episode in range(episode_count):
        for listener, speaker in np.ndindex(seat_count, seat_count):
            scratch.relations[listener, speaker] = relations[episode, listener, speaker]
        for index in np.ndindex(round_count, seat_count, slot_count):
            if messages[episode][index].is_sent:
                for copied_index in np.ndindex(round_count, seat_count, slot_count):
                    scratch.messages[copied_index] = messages[episode][copied_index]
                _evaluate_message(
                    parameters_array[0],
                    state,
                    episode,
                    outcomes[episode],
                    index[1],
                    index[0],
                    messages[episode][index],
                    scratch.messages[index],
                    verdicts[episode][index],
                    scratch,
                    effects[episode][index],
                )
