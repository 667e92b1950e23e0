"""A belief for scenarios with talk, which infers from words and actions who is lying and whether the card is real.

The belief keeps its own copy of every seat's relations, built from the messages that the observer saw. That copy is
wrong if a seat received a private message from a third seat, or learned more about a card than the observer did. Every
likelihood therefore has a floor.
"""

import copy
from typing import NamedTuple, Self, override

import numpy as np

from speedrun.constants import NO_ACT, Kind
from speedrun.engine.state import DEAL_DTYPE, Array, Record, State, View
from speedrun.engine.talk_delivery import clear_step_talk, deliver_round, update_reputations
from speedrun.engine.talk_state import TalkState, create_talk_state
from speedrun.engine.transition import get_private_note, has_private_note, is_seat_in_mask
from speedrun.infra.jit import jit_compile, jit_inline
from speedrun.planner.belief import (
    Belief,
    InferredState,
    apply_hypothesis,
    infer_card_from_payoff,
    infer_card_real_probability,
    normalize_posterior,
    record_last_utility,
)
from speedrun.policies.distribution import compute_likelihood
from speedrun.policies.speech import compute_speech_likelihood, get_speech_distribution, get_true_claim
from speedrun.policies.talk_dispatch import estimate_reliability, fill_talk_distribution, is_training_speaker

_MIN_LIKELIHOOD = 1e-3
# An observer that receives no messages cannot tell why a speaker chose its action.
_MIN_LIKELIHOOD_WITHOUT_MESSAGES = 0.1
# The fallback policy is silent with the first probability, and sends any particular turn with the second.
_UNKNOWN_SILENCE_LIKELIHOOD = 0.3
_UNKNOWN_TURN_LIKELIHOOD = 0.05
# The value of `round_index` that stands for a seat's action.
_ACTION = -1


class _Evidence(NamedTuple):
    """What the observer has seen in the current step, and scratch records for evaluating it.

    Attributes:
        likelihoods: The likelihood of each seat's behavior in this step, indexed by [episode, seat, whether the card
            is real, hypothesis].
        talk: The messages that the observer saw, and the relations that follow from them.
        hypotheses: The seat profile of each hypothesis.
        private_state_buffer: One private state.
        distribution_buffer: One action distribution.
        deal_buffer: One deal.
    """

    likelihoods: Array
    talk: TalkState
    hypotheses: Array
    private_state_buffer: Array
    distribution_buffer: Array
    deal_buffer: Array


class TalkBelief(Belief):
    """One seat's belief with talk. Pass `update_belief` the view before each round and before each move, in order.

    `compute_kind_probabilities` and `compute_expected_motives` describe the start of the current step.
    """

    @override
    def update_belief(self, view: View) -> None:
        view = view.copy()
        assert view.talk is not None
        round_index = view.talk.round_index
        if round_index:
            self._evidence.talk.messages[:] = view.talk.messages
            _observe_round(
                self.parameters_array, View(*view[:3]), round_index - 1, self._inferred.posterior, self._evidence
            )
        else:
            if view.is_first:
                self._start_batch(view)
            _observe_actions(
                self.parameters_array, View(*self.view[:3]), View(*view[:3]), self._inferred, self._evidence
            )
            self._evidence.likelihoods[:] = 1.0
        # The observer knows its own relations exactly.
        self._evidence.talk.relations[:, view.private["seat"][0]] = view.talk.relations
        self.view = view

    @override
    def _start_batch(self, view: View) -> None:
        super()._start_batch(view)
        episode_count, seat_count, hypothesis_count = self._inferred.posterior.shape
        self._evidence = _Evidence(
            likelihoods=np.ones((episode_count, seat_count, 2, hypothesis_count)),
            talk=create_talk_state(self.parameters_array[0], episode_count),
            hypotheses=self._hypotheses.seat_profiles,
            private_state_buffer=self._private_state_buffer,
            distribution_buffer=self._distribution_buffer,
            deal_buffer=np.zeros(1, DEAL_DTYPE),
        )

    def copy(self) -> Self:
        """Return a belief that later updates of this one do not change."""
        duplicate = copy.copy(self)
        duplicate._inferred = InferredState(*(array.copy() for array in self._inferred))
        talk = TalkState(*(array.copy() for array in self._evidence.talk))
        duplicate._evidence = self._evidence._replace(likelihoods=self._evidence.likelihoods.copy(), talk=talk)
        return duplicate

    def compute_card_probability(self, row: int) -> float:
        """Return the probability that the current card is real, given the messages of this step."""
        inferred = self._inferred
        return _compute_card_posterior(
            inferred.card_real_probability[row], inferred.posterior[row], self._evidence.likelihoods[row]
        )

    def get_talk_state(self, row: int) -> TalkState:
        """Return a copy of the talk of one episode as the observer reconstructs it, as a batch of one episode."""
        return TalkState(*(array[row : row + 1].copy() for array in self._evidence.talk))

    @override
    def sample_states(self, row: int, state_count: int, key: int, card_probability: float | None = None) -> State:
        """Sample as `Belief.sample_states` does. `card_probability` replaces `compute_card_probability(row)`.

        The kinds are sampled given the card, because a claim that turns out to be false implies a liar.
        """
        if card_probability is None:
            card_probability = self.compute_card_probability(row)
        posteriors = self._inferred.posterior[row, :, None] * self._evidence.likelihoods[row]
        states = self._sample_states(row, state_count, key, posteriors[:, 0], 0.0)
        real_states = self._sample_states(row, state_count, key, posteriors[:, 1], 1.0)
        is_real = np.random.default_rng(key).random(state_count) < card_probability
        states.deal[is_real] = real_states.deal[is_real]
        states.private[is_real] = real_states.private[is_real]
        return states


def create_belief(parameters_array: Array) -> Belief:
    """Create a `TalkBelief` if the scenario has talk, and otherwise a plain belief."""
    return (TalkBelief if parameters_array[0].talk.rounds else Belief)(parameters_array)


@jit_inline
def _compute_turn_likelihood(
    parameters: Record, private_state: Record, trust: Array, relations: Array, turn: Array
) -> float:
    if is_training_speaker(private_state.kind):
        return compute_speech_likelihood(get_speech_distribution(parameters, private_state, trust, relations), turn)
    if private_state.kind != Kind.UNKNOWN:
        return 0.0 if turn[0].is_sent else 1.0
    if not turn[0].is_sent:
        return _UNKNOWN_SILENCE_LIKELIHOOD
    true_claim = get_true_claim(private_state)
    reliability = estimate_reliability(relations[private_state.seat])
    for slot in range(len(turn)):
        if true_claim != NO_ACT and turn[slot].claim_card != NO_ACT:
            return _UNKNOWN_TURN_LIKELIHOOD * (reliability if turn[slot].claim_card == true_claim else 1 - reliability)
    return _UNKNOWN_TURN_LIKELIHOOD


@jit_compile
def _add_seat_evidence(
    parameters: Record,
    view: View,
    episode: int,
    seat: int,
    round_index: int,
    action: Record,
    posterior: Array,
    evidence: _Evidence,
) -> None:
    """Multiply in the likelihood of the turn of `seat` in a round, or of `action` if `round_index` is `_ACTION`.

    `view` is the observer's view in that step, and `posterior` its posterior over the hypotheses about `seat`.
    """
    evidence.private_state_buffer[0] = view.private[episode]
    private_state = evidence.private_state_buffer[0]
    is_deaf = is_seat_in_mask(parameters.withheld.messages, private_state.seat)
    min_likelihood = _MIN_LIKELIHOOD_WITHOUT_MESSAGES if is_deaf else _MIN_LIKELIHOOD
    is_signal_visible = not is_seat_in_mask(parameters.withheld.signals, seat)
    lock_out_probability = parameters.contexts.lock_out[private_state.context]
    has_note = has_private_note(parameters, seat, private_state)
    trust = view.trust[episode]
    relations = evidence.talk.relations[episode, seat]
    distribution = evidence.distribution_buffer[0]
    for index in range(len(posterior)):
        if posterior[index] == 0:
            continue
        apply_hypothesis(evidence.hypotheses[index], seat, private_state)
        likelihood = 0.0
        for card_real in range(2):
            if has_note or card_real == 0:  # Without a note, the seat behaves the same in both cases.
                private_state.note = get_private_note(parameters, seat, private_state, card_real)
                likelihood = min_likelihood
                for locked_out in range(2 if lock_out_probability > 0 else 1):
                    private_state.locked_out = locked_out
                    if round_index == _ACTION:
                        public_states = view.public[episode]
                        fill_talk_distribution(parameters, private_state, public_states, trust, relations, distribution)
                        case_likelihood = compute_likelihood(distribution, action, is_signal_visible)
                    else:
                        turn = evidence.talk.messages[episode, round_index, seat]
                        case_likelihood = _compute_turn_likelihood(parameters, private_state, trust, relations, turn)
                    likelihood += case_likelihood * (lock_out_probability if locked_out else 1 - lock_out_probability)
            evidence.likelihoods[episode, seat, card_real, index] *= likelihood


@jit_compile
def _observe_round(
    parameters_array: Array, view: View, round_index: int, posterior: Array, evidence: _Evidence
) -> None:
    """Add the evidence of the round whose messages were just copied into `evidence`, and then deliver them."""
    parameters = parameters_array[0]
    episode_count, seat_count = view.public.shape
    for episode in range(episode_count):
        observer = view.private[episode].seat
        for seat in range(0 if is_seat_in_mask(parameters.withheld.messages, observer) else seat_count):
            if seat != observer and not is_seat_in_mask(parameters.withheld.speech, seat):
                action = view.public[episode, seat]
                seat_posterior = posterior[episode, seat]
                _add_seat_evidence(parameters, view, episode, seat, round_index, action, seat_posterior, evidence)
        deliver_round(parameters, evidence.talk.messages[episode, round_index], evidence.talk.relations[episode])


@jit_inline
def _sum_products(posterior: Array, likelihoods: Array) -> float:
    total = 0.0
    for index in range(len(posterior)):
        total += posterior[index] * likelihoods[index]
    return total


@jit_compile
def _compute_card_posterior(prior: float, posterior: Array, likelihoods: Array) -> float:
    """Return the probability that the card is real, given one episode's posterior and likelihoods."""
    rumour_weight = 1 - prior
    real_weight = prior
    for seat in range(len(posterior)):
        rumour_weight *= _sum_products(posterior[seat], likelihoods[seat, 0])
        real_weight *= _sum_products(posterior[seat], likelihoods[seat, 1])
    return real_weight / (rumour_weight + real_weight)


@jit_inline
def _update_posterior(card_probability: float, posterior: Array, likelihoods: Array) -> None:
    """Condition one seat's `posterior` on its `likelihoods`, given the final probability that the card was real."""
    rumour_weight = (1 - card_probability) / _sum_products(posterior, likelihoods[0])
    real_weight = card_probability / _sum_products(posterior, likelihoods[1])
    for index in range(len(posterior)):
        posterior[index] *= rumour_weight * likelihoods[0, index] + real_weight * likelihoods[1, index]
    normalize_posterior(posterior)


@jit_compile
def _observe_actions(
    parameters_array: Array, previous_view: View, view: View, inferred: InferredState, evidence: _Evidence
) -> None:
    """End the step of `previous_view` with the actions that `view` reports, and start the step of `view`."""
    parameters = parameters_array[0]
    episode_count, seat_count = view.public.shape
    for episode in range(episode_count):
        previous_state = previous_view.private[episode]
        private_state = view.private[episode]
        public_states = view.public[episode]
        posterior = inferred.posterior[episode]
        card_probability = inferred.card_real_probability[episode]
        if private_state.step > 1:
            record_last_utility(private_state, inferred.recent_utility[episode])
            for seat in range(seat_count):
                if seat != private_state.seat:
                    action = public_states[seat]
                    _add_seat_evidence(
                        parameters, previous_view, episode, seat, _ACTION, action, posterior[seat], evidence
                    )
            card_probability = infer_card_from_payoff(
                parameters, previous_state, private_state, public_states, card_probability
            )
            card_probability = _compute_card_posterior(card_probability, posterior, evidence.likelihoods[episode])
            for seat in range(seat_count):
                _update_posterior(card_probability, posterior[seat], evidence.likelihoods[episode, seat])

            deal = evidence.deal_buffer[0]
            deal.step = previous_state.step
            deal.context = previous_state.context
            deal.card = previous_state.card
            deal.card_steps_left = previous_state.card_steps_left
            deal.card_real = int(card_probability > 0.5)
            update_reputations(parameters, deal, public_states, 0, evidence.talk.relations[episode])
            clear_step_talk(evidence.talk.messages[episode], evidence.talk.relations[episode])
        inferred.card_real_probability[episode] = infer_card_real_probability(
            parameters, previous_state, private_state, public_states, card_probability
        )
