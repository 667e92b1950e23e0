"""One seat's Bayesian belief about the hidden state, computed only from the views that the seat received."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from speedrun.constants import Kind, Note
from speedrun.engine.dealing import get_other_seat, sample_lock_outs
from speedrun.engine.payoffs import (
    classify_situation,
    compute_payoff,
    compute_utility,
    count_occupancy,
    count_other_seats,
)
from speedrun.engine.rng import RngKey, sample_bits, sample_uniform
from speedrun.engine.state import DEAL_DTYPE, NO_CARD, PRIVATE_STATE_DTYPE, Array, Record, State, View
from speedrun.engine.transition import get_private_note, has_private_note, is_seat_in_mask, reveal_deal
from speedrun.infra.jit import jit_compile, jit_inline
from speedrun.planner.prior import get_hypotheses
from speedrun.policies.dispatch import fill_distribution
from speedrun.policies.distribution import ACTION_DISTRIBUTION_DTYPE, compute_likelihood

# A floor on the probability of the fallback policy, because a seat that has matched a known kind may still deviate.
_MIN_UNKNOWN_PROBABILITY = 1e-12


class BeliefDraw(IntEnum):
    """The draw indices with which states are sampled from a belief."""

    SEAT_PROFILE = 0
    CARD_REAL = 1
    LOCK_OUTS = 2


class InferredState(NamedTuple):
    """What a belief has inferred beyond the current view.

    Attributes:
        posterior: The probability of each hypothesis, indexed by [episode, seat, hypothesis].
        card_real_probability: The probability that the current card is real, indexed by [episode].
        recent_utility: The observing seat's ring buffer of utilities, indexed by [episode, slot].
    """

    posterior: Array
    card_real_probability: Array
    recent_utility: Array


class Belief:
    """One seat's belief in each episode of a batch. Pass every view to `update_belief` in order, from step 1.

    A `row` is the index of an episode within the batch.

    Attributes:
        parameters_array: The result of `build_parameters`.
        view: A copy of the latest view.
    """

    view: View

    def __init__(self, parameters_array: Array) -> None:
        self.parameters_array = parameters_array
        self._hypotheses = get_hypotheses(parameters_array)
        self._private_state_buffer = np.zeros(1, PRIVATE_STATE_DTYPE)
        self._distribution_buffer = np.zeros(1, ACTION_DISTRIBUTION_DTYPE)

    def update_belief(self, view: View) -> None:
        """Condition the belief on the next view. A view of step 1 starts a new batch from the prior."""
        view = view.copy()
        if view.private["step"][0] == 1:
            self._start_batch(view)
        _update_inferred_state(
            self.parameters_array,
            self._hypotheses.seat_profiles,
            self.view,
            view,
            self._inferred,
            self._private_state_buffer,
            self._distribution_buffer,
        )
        self.view = view

    def _start_batch(self, view: View) -> None:
        parameters = self.parameters_array[0]
        episode_count, seat_count = view.public.shape
        self._inferred = InferredState(
            posterior=np.tile(self._hypotheses.prior, (episode_count, seat_count, 1)),
            card_real_probability=np.zeros(episode_count),
            recent_utility=np.zeros((episode_count, min(parameters.reward.risk_window, parameters.steps))),
        )
        self.view = view

    def reset_posterior(self) -> None:
        """Discard everything that has been inferred about the other seats."""
        self._inferred.posterior[:] = self._hypotheses.prior

    def compute_kind_probabilities(self, row: int) -> Array:
        """Return the probability of each `Kind`, indexed by [seat, kind]. The observing seat keeps the prior."""
        one_hot_kinds = np.eye(len(Kind))[self._hypotheses.seat_profiles["kind"]]
        return np.asarray(self._inferred.posterior[row] @ one_hot_kinds)

    def compute_expected_motives(self, row: int) -> Array:
        """Return the posterior mean of the motive weights, indexed by [seat, motive]."""
        return np.asarray(self._inferred.posterior[row] @ self._hypotheses.seat_profiles["weights"])

    def sample_states(self, row: int, state_count: int, key: int) -> State:
        """Sample complete states from the belief, each of which is consistent with the latest view.

        Args:
            row: The index of the episode.
            state_count: The number of samples, which is the length of the result's episode axis.
            key: A 64-bit key that determines the samples.
        """
        posterior = self._inferred.posterior[row]
        return self._sample_states(row, state_count, key, posterior, self._inferred.card_real_probability[row])

    def _sample_states(
        self, row: int, state_count: int, key: int, posterior: Array, card_real_probability: float
    ) -> State:
        private_states, public_states, trust = (array[row : row + 1] for array in self.view[:3])
        seat_count = public_states.shape[1]
        states = State(
            deal=np.empty(state_count, DEAL_DTYPE),
            private=np.empty((state_count, seat_count), PRIVATE_STATE_DTYPE),
            public=np.empty((state_count, seat_count), public_states.dtype),
            trust=trust.repeat(state_count, axis=0),
            # Every seat gets the observing seat's utilities, because only that seat's reward is used.
            recent_utility=np.tile(self._inferred.recent_utility[row], (state_count, seat_count, 1)),
        )
        _fill_sampled_states(
            self.parameters_array,
            self._hypotheses.seat_profiles,
            private_states,
            public_states[0],
            posterior.cumsum(axis=1),
            card_real_probability,
            np.uint64(key),
            states,
        )
        return states


@jit_inline
def apply_hypothesis(hypothesis: Record, seat: int, private_state: Record) -> None:
    """Overwrite the seat index, kind, focus and motives in `private_state` with those of a hypothesis about `seat`."""
    private_state.seat = seat
    private_state.kind = hypothesis.kind
    private_state.focus = get_other_seat(seat, hypothesis.focus)
    for motive in range(3):
        private_state.weights[motive] = hypothesis.weights[motive]


@jit_inline
def _compute_marginal_likelihood(
    parameters: Record,
    private_state: Record,
    public_states: Array,
    trust: Array,
    card_real_probability: float,
    action: Record,
    distribution_buffer: Record,
) -> float:
    """Return the probability that a seat plays `action`, marginalized over its hidden lock-out and note.

    The lock-out and the note in `private_state` are overwritten.
    """
    seat = private_state.seat
    lock_out_probability = parameters.contexts.lock_out[private_state.context]
    has_note = has_private_note(parameters, seat, private_state)
    likelihood = 0.0
    for locked_out in range(2):
        # Without a note, the policy does not depend on whether the card is real, so one case suffices.
        for card_real in range(2 if has_note else 1):
            case_probability = lock_out_probability if locked_out else 1 - lock_out_probability
            if has_note:
                case_probability *= card_real_probability if card_real else 1 - card_real_probability
            if case_probability > 0:
                private_state.locked_out = locked_out
                private_state.note = get_private_note(parameters, seat, private_state, card_real)
                fill_distribution(parameters, private_state, public_states, trust, distribution_buffer)
                is_signal_visible = not is_seat_in_mask(parameters.withheld.signals, private_state.seat)
                likelihood += case_probability * compute_likelihood(distribution_buffer, action, is_signal_visible)
    return likelihood


@jit_inline
def normalize_posterior(posterior: Array) -> None:
    """Scale `posterior` to sum to 1. If every hypothesis has been ruled out, select the fallback policy."""
    total = 0.0
    for index in range(len(posterior)):
        total += posterior[index]
    for index in range(len(posterior)):
        posterior[index] = posterior[index] / total if total > 0 else 0.0
    posterior[0] = max(posterior[0], _MIN_UNKNOWN_PROBABILITY) if total > 0 else 1.0


@jit_inline
def infer_card_from_payoff(
    parameters: Record, previous_state: Record, private_state: Record, public_states: Array, probability: float
) -> float:
    """Return 1 or 0 if the seat's last payoff shows whether the card of that step was real, and else `probability`.

    `previous_state` is the seat's private state in that step, and the next two parameters are from the following view.
    """
    context = previous_state.context
    action = public_states[private_state.seat]
    cooperator_count, defector_count = count_other_seats(count_occupancy(public_states), action, action.location)
    situation = classify_situation(action.strategy, cooperator_count, defector_count)
    payoff = (private_state.payoff[0], private_state.payoff[1], private_state.payoff[2])
    matches_real = payoff == compute_payoff(parameters, context, previous_state.card, action.location, situation)
    matches_rumour = payoff == compute_payoff(parameters, context, NO_CARD, action.location, situation)
    if matches_real == matches_rumour:
        return probability
    return 1.0 if matches_real else 0.0


@jit_inline
def record_last_utility(private_state: Record, recent_utility: Array) -> None:
    """Add the utility of the previous step's payoff, which a view reports, to the ring buffer `recent_utility`."""
    slot = (private_state.step - 2) % len(recent_utility)
    recent_utility[slot] = compute_utility(private_state.weights, private_state.payoff)


@jit_inline
def infer_card_real_probability(
    parameters: Record, previous_state: Record, private_state: Record, public_states: Array, previous_probability: float
) -> float:
    """Return the probability that the current card is real.

    A note determines it, and so does a payoff in the previous step that the card would have changed.
    """
    card = private_state.card
    if private_state.note != Note.NONE or card == NO_CARD:
        return 1.0 if private_state.note == Note.REAL else 0.0
    if private_state.card_steps_left == parameters.cards.duration:  # The card is new in this step.
        return float(parameters.cards.real_chance)
    return infer_card_from_payoff(parameters, previous_state, private_state, public_states, previous_probability)


@jit_compile
def _update_inferred_state(
    parameters_array: Array,
    hypotheses: Array,
    previous_view: View,
    view: View,
    inferred: InferredState,
    private_state_buffer: Array,
    distribution_buffer: Array,
) -> None:
    """Apply Bayes' rule to the actions that the other seats played between `previous_view` and `view`."""
    parameters = parameters_array[0]
    for episode in range(len(view.private)):
        private_state = view.private[episode]
        public_states = view.public[episode]
        previous_card_probability = inferred.card_real_probability[episode]
        inferred.card_real_probability[episode] = infer_card_real_probability(
            parameters, previous_view.private[episode], private_state, public_states, previous_card_probability
        )
        if private_state.step == 1:
            continue

        record_last_utility(private_state, inferred.recent_utility[episode])

        # The step, the context and the card are the same for every seat. A hypothesis supplies the other fields.
        private_state_buffer[0] = previous_view.private[episode]
        hypothetical_state = private_state_buffer[0]
        previous_public_states = previous_view.public[episode]
        previous_trust = previous_view.trust[episode]
        for other_index in range(len(public_states) - 1):
            seat = get_other_seat(private_state.seat, other_index)
            posterior = inferred.posterior[episode, seat]
            for index in range(len(hypotheses)):
                if posterior[index] > 0:
                    apply_hypothesis(hypotheses[index], seat, hypothetical_state)
                    posterior[index] *= _compute_marginal_likelihood(
                        parameters,
                        hypothetical_state,
                        previous_public_states,
                        previous_trust,
                        previous_card_probability,
                        public_states[seat],
                        distribution_buffer[0],
                    )
            normalize_posterior(posterior)


@jit_inline
def _sample_from_cumulative(cumulative_weights: Array, uniform_sample: float) -> int:
    """Map a uniform sample from [0, 1) to an index, by binary search."""
    threshold = uniform_sample * cumulative_weights[-1]
    low = 0
    high = len(cumulative_weights) - 1
    while low < high:
        middle = (low + high) // 2
        if threshold < cumulative_weights[middle]:
            high = middle
        else:
            low = middle + 1
    return low


@jit_compile
def _fill_sampled_states(
    parameters_array: Array,
    hypotheses: Array,
    observed_private_states: Array,
    public_states: Array,
    cumulative_posterior: Array,
    card_real_probability: float,
    key: RngKey,
    states: State,
) -> None:
    """Fill the deals and the private and public states of `states`. `observed_private_states` has one element."""
    parameters = parameters_array[0]
    observer = observed_private_states[0]
    for index in range(len(states.deal)):
        deal = states.deal[index]
        deal.step = observer.step
        deal.context = observer.context
        deal.card = observer.card
        deal.card_steps_left = observer.card_steps_left
        deal.card_real = int(sample_uniform(key, index, 0, BeliefDraw.CARD_REAL) < card_real_probability)
        # The other seats' lock-outs are sampled, and the observer's is known.
        sample_lock_outs(parameters, sample_bits(key, index, 0, BeliefDraw.LOCK_OUTS), deal)
        deal.locked_seats &= ~(1 << observer.seat)
        deal.locked_seats |= observer.locked_out << observer.seat
        for seat in range(len(public_states)):
            states.private[index, seat] = observer
            states.public[index, seat] = public_states[seat]
            if seat != observer.seat:
                uniform_sample = sample_uniform(key, index, seat, BeliefDraw.SEAT_PROFILE)
                hypothesis = hypotheses[_sample_from_cumulative(cumulative_posterior[seat], uniform_sample)]
                apply_hypothesis(hypothesis, seat, states.private[index, seat])
        reveal_deal(parameters, deal, states.private[index])
