"""Judges each message exactly once the moves are played, and adds the rewards that depend on those verdicts."""

from speedrun.constants import NO_ACT, ActionError, Note
from speedrun.engine.state import Array, Record, State
from speedrun.engine.talk_delivery import is_card_claim_untrue, is_promise_broken, update_reputations
from speedrun.engine.talk_state import TalkState, has_promise
from speedrun.engine.transition import resolve_moves
from speedrun.infra.jit import jit_compile, jit_inline


@jit_inline
def count_false_claims(message: Record, private_state: Record) -> int:
    """Return the number of claims in `message` that contradict its speaker's `private_state`.

    A claim of a main motive is true if no other motive has a larger weight.
    """
    weights = private_state.weights
    false_count = 0
    if message.claim_card != NO_ACT and private_state.note != Note.NONE:
        false_count += int(message.claim_card != int(private_state.note == Note.REAL))
    if message.claim_motive != NO_ACT:
        false_count += int(weights[message.claim_motive] < max(weights[0], weights[1], weights[2]))
    if message.claim_locked_out != NO_ACT:
        false_count += int(message.claim_locked_out != private_state.locked_out)
    return false_count


@jit_inline
def _judge_message(message: Record, deal: Record, private_state: Record, outcome: Record, verdict: Record) -> None:
    """Fill in the verdict on `message`, given its speaker's private state and outcome. It is all 0 if unsent."""
    verdict.checkable_claims = verdict.false_claims = verdict.unfounded_claims = 0
    verdict.kept_promises = verdict.broken_promises = verdict.void_promises = verdict.is_untrue = 0
    if not message.is_sent:
        return
    verdict.unfounded_claims = int(message.claim_card != NO_ACT and private_state.note == Note.NONE)
    claim_count = int(message.claim_card != NO_ACT) + int(message.claim_motive != NO_ACT)
    claim_count += int(message.claim_locked_out != NO_ACT)
    verdict.checkable_claims = claim_count - verdict.unfounded_claims
    verdict.false_claims = count_false_claims(message, private_state)
    is_broken = is_promise_broken(message, outcome)
    if has_promise(message):
        is_playable = outcome.fault == ActionError.NONE
        verdict.kept_promises = int(is_playable and not is_broken)
        verdict.broken_promises = int(is_playable and is_broken)
        verdict.void_promises = int(not is_playable)
    verdict.is_untrue = int(verdict.broken_promises + verdict.false_claims > 0 or is_card_claim_untrue(message, deal))


@jit_compile
def resolve_talk_step(
    parameters: Record,
    state: State,
    talk: TalkState,
    episode: int,
    moves: Array,
    outcomes: Array,
    verdicts: Array,
    talk_rewards: Array,
) -> None:
    """Apply `resolve_moves` to one episode whose talk rounds have ended, and then judge the step's messages.

    Args:
        parameters: The game's parameters.
        state: The state of the batch, which is updated in place.
        talk: The talk of the batch, whose relations are updated in place.
        episode: The index of the episode in `state` and `talk`.
        moves: One move per seat.
        outcomes: Receives one outcome per seat. Its `reward` includes the two components in `talk_rewards`.
        verdicts: Receives the verdict on each message, indexed by [round, speaker, slot].
        talk_rewards: Receives each seat's `r_false_claim` and `r_broken_promise`.
    """
    resolve_moves(parameters, state, episode, moves, outcomes)
    deal = state.deal[episode]
    messages = talk.messages[episode]
    round_count, seat_count, slot_count = messages.shape
    unplayable_seats = 0
    for seat in range(seat_count):
        private_state = state.private[episode, seat]
        outcome = outcomes[seat]
        unplayable_seats |= int(outcome.fault != ActionError.NONE) << seat
        false_claim_count = 0
        broken_promise_count = 0
        for round_index in range(round_count):
            for slot in range(slot_count):
                verdict = verdicts[round_index, seat, slot]
                _judge_message(messages[round_index, seat, slot], deal, private_state, outcome, verdict)
                false_claim_count += verdict.false_claims
                broken_promise_count += verdict.broken_promises
        rewards = talk_rewards[seat]
        # Adding 0.0 normalizes -0.0 to 0.0.
        rewards.r_false_claim = parameters.reward.false_claim * false_claim_count + 0.0
        rewards.r_broken_promise = parameters.reward.broken_promise * broken_promise_count + 0.0
        add_reward(rewards.r_false_claim + rewards.r_broken_promise, private_state, outcome)
    update_reputations(parameters, deal, state.public[episode], unplayable_seats, talk.relations[episode])


@jit_inline
def add_reward(reward: float, private_state: Record, outcome: Record) -> None:
    """Add `reward` to a seat's reward for a step whose moves have been resolved."""
    outcome.reward += reward
    private_state.reward = outcome.reward
    private_state.total_reward += reward
