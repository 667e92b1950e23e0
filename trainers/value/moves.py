"""Lists the moves over which a value is maximized."""

import itertools
from collections.abc import Iterable

from speedrun.constants import Location, Signal, Strategy
from speedrun.engine.answers import build_moves
from speedrun.engine.state import Array
from speedrun.planner.search import list_useful_offers


def list_useful_moves(parameters_array: Array, extra_offers: Iterable[int] = ()) -> Array:
    """Return each location, strategy and signal with each useful or extra offer. A defector's offer has no effect."""
    parameters = parameters_array[0]
    offers = sorted({*list_useful_offers(parameters, int(parameters.tokens.max_offer)), *extra_offers})
    return build_moves(
        [
            (location, strategy, offer, signal)
            for location, strategy, offer, signal in itertools.product(Location, Strategy, offers, Signal)
            if strategy == Strategy.COOPERATE or offer == 0
        ]
    )
