"""Selects the policy of a seat's `Kind` in a scenario with talk, and samples its turn or its move.

A kind that is not a speaker is silent and ignores messages. `relations` is the seat's own row of the relations.
"""

import numpy as np

from speedrun.constants import NO_ACT, Kind, Signal, Strategy
from speedrun.engine.state import MOVE_DTYPE, Array, Record, View
from speedrun.engine.talk_state import MESSAGE_DTYPE, clear_turn
from speedrun.engine.transition import is_location_open
from speedrun.infra.jit import jit_compile, jit_inline
from speedrun.policies.dispatch import fill_distribution
from speedrun.policies.distribution import (
    ACTION_DISTRIBUTION_DTYPE,
    add_signal_probability,
    clear_distribution,
    sample_move,
    set_strategy,
)
from speedrun.policies.held_out_speakers import choose_cartel_action, write_cartel_turn, write_slanderer_turn
from speedrun.policies.opponents import redirect_if_locked_out
from speedrun.policies.speakers import (
    SpeakerAction,
    choose_betrayer_action,
    choose_bluffer_action,
    choose_gullible_action,
    choose_honest_action,
    choose_skeptic_action,
)
from speedrun.policies.speech import get_speech_distribution, sample_message

# The record of a seat with an unknown policy is smoothed with these numbers of true and false statements.
_TRUTH_PSEUDOCOUNT = 3
_LIE_PSEUDOCOUNT = 1


def sample_scripted_turns(parameters_array: Array, view: View) -> Array:
    """Sample the seat's messages for the next round of `view`, indexed by [episode, slot]."""
    assert view.talk is not None
    turns = np.empty((len(view.private), view.talk.messages.shape[-1]), MESSAGE_DTYPE)
    private_states, relations = np.ascontiguousarray(view.private), np.ascontiguousarray(view.talk.relations)
    _sample_turns(parameters_array, private_states, view.trust, relations, view.talk.round_index, turns)
    return turns


def sample_speaker_moves(parameters_array: Array, view: View) -> Array:
    """Sample one move per episode for a view whose talk rounds have ended."""
    assert view.talk is not None
    private_states, relations = np.ascontiguousarray(view.private), np.ascontiguousarray(view.talk.relations)
    distribution_buffer = np.empty(1, ACTION_DISTRIBUTION_DTYPE)
    moves = np.empty(len(private_states), MOVE_DTYPE)
    _sample_moves(parameters_array, private_states, view.public, view.trust, relations, distribution_buffer, moves)
    return moves


@jit_inline
def is_training_speaker(kind: int) -> bool:
    """Return whether `get_speech_distribution` describes the messages of `kind`."""
    return Kind.HONEST.value <= kind <= Kind.BETRAYER.value


@jit_inline
def estimate_reliability(own_relation: Record) -> float:
    """Return the probability that a seat with an unknown policy is truthful, given the record of what it has said."""
    truth_count = own_relation.truth_count + _TRUTH_PSEUDOCOUNT
    return float(truth_count / (truth_count + own_relation.lie_count + _LIE_PSEUDOCOUNT))


@jit_compile
def write_turn(
    parameters: Record, private_state: Record, trust: Array, relations: Array, round_index: int, turn: Array
) -> None:
    """Overwrite `turn` with messages that are sampled from the seat's own random stream."""
    clear_turn(turn)
    kind = private_state.kind
    if is_training_speaker(kind):
        distribution = get_speech_distribution(parameters, private_state, trust, relations)
        sample_message(distribution, private_state, round_index, turn[0])
    elif kind == Kind.CARTEL and round_index == 0:
        write_cartel_turn(parameters, private_state, trust, relations, turn)
    elif kind == Kind.SLANDERER and round_index == 0:
        write_slanderer_turn(parameters, private_state, trust, relations, turn)


@jit_inline
def _choose_action(parameters: Record, private_state: Record, trust: Array, relations: Array) -> SpeakerAction:
    kind = private_state.kind
    if kind == Kind.GULLIBLE:
        return choose_gullible_action(parameters, private_state, trust, relations)
    if kind == Kind.SKEPTIC:
        return choose_skeptic_action(parameters, private_state, trust, relations)
    if kind == Kind.BLUFFER:
        return choose_bluffer_action(parameters, private_state, trust, relations)
    if kind == Kind.BETRAYER:
        return choose_betrayer_action(parameters, private_state, trust, relations)
    if kind == Kind.CARTEL:
        return choose_cartel_action(parameters, private_state, trust, relations)
    return choose_honest_action(parameters, private_state, trust, relations)


@jit_inline
def _mix_in_promise(private_state: Record, own_relation: Record, distribution: Record) -> None:
    """Make the fallback policy in `distribution` follow the seat's promise as often as its record suggests."""
    reliability = estimate_reliability(own_relation)
    promised_location = own_relation.promise_location
    if promised_location != NO_ACT and is_location_open(private_state.locked_out, promised_location):
        for location in range(4):
            distribution.location[location] *= 1 - reliability
        distribution.location[promised_location] += reliability
    if own_relation.promise_strategy != NO_ACT:
        distribution.defect *= 1 - reliability
        distribution.defect += reliability * (own_relation.promise_strategy == Strategy.DEFECT)


@jit_compile
def fill_talk_distribution(
    parameters: Record,
    private_state: Record,
    public_states: Array,
    trust: Array,
    relations: Array,
    distribution: Record,
) -> None:
    """Overwrite `distribution` with the seat's policy after the step's talk rounds."""
    kind = private_state.kind
    own_relation = relations[private_state.seat]
    if kind < Kind.HONEST.value:
        fill_distribution(parameters, private_state, public_states, trust, distribution)
        if kind <= Kind.UNKNOWN.value:
            _mix_in_promise(private_state, own_relation, distribution)
        return
    policy = parameters.opponents.speakers
    chosen_location, is_defecting = _choose_action(parameters, private_state, trust, relations)
    noise = policy.noise if own_relation.promise_location == NO_ACT else 0.0
    clear_distribution(distribution)
    for location in range(4):
        distribution.location[location] = noise / 4 + (1 - noise) * (location == chosen_location)
    redirect_if_locked_out(private_state, distribution)
    set_strategy(distribution, is_defecting)
    if kind == Kind.SLANDERER:
        distribution.defect = policy.slanderer_defect
    add_signal_probability(distribution, Signal.NONE.value, 1.0)


@jit_compile
def _sample_turns(
    parameters_array: Array, private_states: Array, trust: Array, relations: Array, round_index: int, turns: Array
) -> None:
    for episode in range(len(turns)):
        write_turn(
            parameters_array[0],
            private_states[episode],
            trust[episode],
            relations[episode],
            round_index,
            turns[episode],
        )


@jit_compile
def _sample_moves(
    parameters_array: Array,
    private_states: Array,
    public_states: Array,
    trust: Array,
    relations: Array,
    distribution_buffer: Array,
    moves: Array,
) -> None:
    distribution = distribution_buffer[0]
    for episode in range(len(moves)):
        private_state = private_states[episode]
        fill_talk_distribution(
            parameters_array[0], private_state, public_states[episode], trust[episode], relations[episode], distribution
        )
        sample_move(distribution, private_state, moves[episode])
