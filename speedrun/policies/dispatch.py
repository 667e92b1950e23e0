"""Selects the scripted policy of a seat's `Kind`, and samples its move.

Dispatch is by enum value, because Numba cannot cache a function that receives another function as an argument.
"""

import numpy as np

from speedrun.constants import Kind
from speedrun.engine.state import MOVE_DTYPE, Array, Record, View
from speedrun.infra.jit import jit_compile, jit_inline
from speedrun.policies.baselines import (
    fill_friendly_distribution,
    fill_hermit_distribution,
    fill_heuristic_distribution,
    fill_random_distribution,
)
from speedrun.policies.distribution import ACTION_DISTRIBUTION_DTYPE, clear_distribution, sample_move
from speedrun.policies.fallback import fill_fallback_distribution
from speedrun.policies.held_out import (
    fill_colluder_distribution,
    fill_con_artist_distribution,
    fill_grudger_distribution,
    fill_liar_distribution,
)
from speedrun.policies.opponents import (
    fill_chameleon_distribution,
    fill_coordinator_distribution,
    fill_greedy_money_distribution,
    fill_tit_for_tat_distribution,
)


def sample_scripted_moves(parameters_array: Array, view: View) -> Array:
    """Sample one move per episode from the policy of the seat's kind in `view`."""
    private_states = np.ascontiguousarray(view.private)
    distribution_buffer = np.empty(1, ACTION_DISTRIBUTION_DTYPE)
    moves = np.empty(len(private_states), MOVE_DTYPE)
    _sample_moves(parameters_array, private_states, view.public, view.trust, distribution_buffer, moves)
    return moves


@jit_inline
def fill_distribution(
    parameters: Record, private_state: Record, public_states: Array, trust: Array, distribution: Record
) -> None:
    """Overwrite `distribution` with the policy of the seat's kind, or the fallback policy if that is not scripted."""
    clear_distribution(distribution)
    kind = private_state.kind
    if kind == Kind.GREEDY_MONEY:
        fill_greedy_money_distribution(parameters, private_state, public_states, distribution)
    elif kind == Kind.TIT_FOR_TAT:
        fill_tit_for_tat_distribution(parameters, private_state, public_states, trust, distribution)
    elif kind == Kind.COORDINATOR:
        fill_coordinator_distribution(parameters, private_state, public_states, trust, distribution)
    elif kind == Kind.CHAMELEON:
        fill_chameleon_distribution(parameters, private_state, public_states, distribution)
    elif kind == Kind.RANDOM:
        fill_random_distribution(parameters, distribution)
    elif kind == Kind.HERMIT:
        fill_hermit_distribution(distribution)
    elif kind == Kind.FRIENDLY:
        fill_friendly_distribution(parameters, private_state, distribution)
    elif kind == Kind.HEURISTIC:
        fill_heuristic_distribution(parameters, private_state, public_states, distribution)
    elif kind == Kind.CON_ARTIST:
        fill_con_artist_distribution(parameters, private_state, public_states, trust, distribution)
    elif kind == Kind.LIAR:
        fill_liar_distribution(parameters, private_state, public_states, distribution)
    elif kind == Kind.GRUDGER:
        fill_grudger_distribution(parameters, private_state, public_states, distribution)
    elif kind == Kind.COLLUDER:
        fill_colluder_distribution(parameters, private_state, public_states, distribution)
    else:
        fill_fallback_distribution(private_state, public_states, distribution)


@jit_compile
def _sample_moves(
    parameters_array: Array,
    private_states: Array,
    public_states: Array,
    trust: Array,
    distribution_buffer: Array,
    moves: Array,
) -> None:
    parameters = parameters_array[0]
    distribution = distribution_buffer[0]
    for episode in range(len(private_states)):
        fill_distribution(parameters, private_states[episode], public_states[episode], trust[episode], distribution)
        sample_move(distribution, private_states[episode], moves[episode])
