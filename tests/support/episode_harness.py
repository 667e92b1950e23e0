"""Runs the engine directly, with deals and moves that the test chooses."""

import numpy as np

from speedrun import Action, load_scenario
from speedrun.constants import CONTEXTS, KINDS_BY_NAME
from speedrun.engine.answers import Answer, decode_answer, stack_seat_moves
from speedrun.engine.episode_batch import EpisodeBatch
from speedrun.engine.parameters import build_parameters
from speedrun.engine.state import DEAL_DTYPE, NO_CARD, SEAT_PROFILE_DTYPE
from speedrun.policies.dispatch import fill_distribution
from speedrun.policies.distribution import ACTION_DISTRIBUTION_DTYPE
from speedrun.simulator import simulate_scripted_returns

HOME = "home cooperate"


def expand_shorthand(move):
    """Convert "LOCATION STRATEGY [OFFER [SIGNAL]]" to an `Action`, and return any other value unchanged."""
    if not isinstance(move, str) or "{" in move or " " not in move:
        return move
    location, strategy, offer, signal = [*move.split(), None, None][:4]
    return Action(location, strategy, int(offer or 0), signal or "none")


def play_baseline(agent, pool, episode_count, seed):
    """Return the episode rewards that `simulate` would give seat 0 in the classic scenario, using only the engine."""
    scenario = load_scenario()
    kinds = [KINDS_BY_NAME[agent], None, None]
    returns = simulate_scripted_returns(
        build_parameters(scenario), scenario.pools[pool], kinds, seed, "train", range(episode_count)
    )
    return returns[:, 0]


class EpisodeHarness:
    """One episode in which every seat has the same motive weights, and the lowest-numbered other seat as its focus.

    With the default weights, the best location for mutual cooperation is the office.
    """

    def __init__(self, weights=(0.5, 0.3, 0.2), **scenario_overrides):
        self.scenario = load_scenario(scenario_overrides)
        self.parameters_array = build_parameters(self.scenario)
        seat_profiles = np.zeros((1, self.scenario.seats), SEAT_PROFILE_DTYPE)
        seat_profiles["weights"] = weights
        seat_profiles["focus"][0, 0] = 1
        self.batch = EpisodeBatch(self.parameters_array, seat_profiles)

    def deal_step(self, context="NORMAL", card=None, is_real=True, locked_seats=()):
        """Start the next step with the named context and card."""
        deals = np.zeros(1, DEAL_DTYPE)
        deals["step"] = self.batch.steps_played + 1
        deals["context"] = CONTEXTS.index(context)
        deals["card"] = list(self.scenario.cards.deck).index(card) + 1 if card else NO_CARD
        deals["card_real"] = is_real and bool(card)
        deals["card_steps_left"] = 1
        deals["locked_seats"] = sum(1 << seat for seat in locked_seats)
        self.batch.apply_deal(deals)

    def play_step(self, *moves, **deal_options):
        """Deal and resolve a step, and return each seat's outcome.

        A move of None is a timeout, and the seats that have no entry in `moves` stay at home.
        """
        self.deal_step(**deal_options)
        moves_by_seat = []
        for move in [*moves, *[HOME] * (self.scenario.seats - len(moves))]:
            answer = None if move is None else Answer.from_choices([expand_shorthand(move)])
            moves_by_seat.append(decode_answer(answer, 1))
        return self.batch.resolve_step(stack_seat_moves(moves_by_seat))[0].copy()

    def compute_distribution(self, kind_name, seat=1, **deal_options):
        """Deal a step, and return the action distribution that the named policy has in `seat`."""
        self.deal_step(**deal_options)
        state = self.batch.state
        private_state = state.private[0, seat]
        private_state.kind = KINDS_BY_NAME[kind_name]
        distribution = np.zeros(1, ACTION_DISTRIBUTION_DTYPE)[0]
        fill_distribution(self.parameters_array[0], private_state, state.public[0], state.trust[0], distribution)
        return distribution

    @property
    def trust(self):
        """The trust matrix in hundredths, as nested lists."""
        return self.batch.state.trust[0].tolist()


def play_steps(*steps):
    """Return a new harness that has played `steps`, each of which is a sequence of the seats' moves."""
    harness = EpisodeHarness()
    for moves in steps:
        harness.play_step(*moves)
    return harness
