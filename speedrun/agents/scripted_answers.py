"""Computes the answer of a scripted seat for a talk round or a move."""

from speedrun.engine.answers import Answer
from speedrun.engine.state import Array, View
from speedrun.engine.turns import pack_turns
from speedrun.policies.dispatch import sample_scripted_moves
from speedrun.policies.talk_dispatch import sample_scripted_turns, sample_speaker_moves


def sample_moves(parameters_array: Array, view: View) -> Array:
    """Sample one move per episode from the policy of the seat's kind, in a scenario with or without talk."""
    return (sample_speaker_moves if view.talk else sample_scripted_moves)(parameters_array, view)


def sample_answer(parameters_array: Array, view: View) -> Answer:
    """Return the seat's turns if `view` precedes a talk round, and otherwise its moves."""
    if view.is_talk_turn:
        return pack_turns(sample_scripted_turns(parameters_array, view))
    return Answer.from_moves(sample_moves(parameters_array, view))
