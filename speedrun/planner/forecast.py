"""Forecasts the other seats' next moves from the planner's belief, and renders the prompt that shows them.

The brief prompt has only the last moves and running totals. A forecast summarizes the whole episode, and so gives a
model information that its own hidden states cannot contain.
"""

from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from speedrun.constants import LOCATIONS
from speedrun.engine.parameters import build_parameters
from speedrun.engine.state import Array, State
from speedrun.errors import SpeedRunError
from speedrun.infra.jit import jit_compile
from speedrun.observations.brief_prompt import BRIEF_PROMPT_VERSION, build_brief_messages
from speedrun.observations.opponent_prompt import format_top_probabilities, list_other_seats, round_to_tenths
from speedrun.observations.seat_view import SeatView, ViewHistory
from speedrun.planner.belief import Belief
from speedrun.planner.teachers import unpack_view
from speedrun.policies.dispatch import fill_distribution
from speedrun.policies.distribution import ACTION_DISTRIBUTION_DTYPE

# Change this whenever the wording changes. The log records it for every model.
FORECAST_PROMPT_VERSION = f"forecast 1, {BRIEF_PROMPT_VERSION}"

# The standard error of a forecast is at most 0.03, and the prompt shows tenths.
_SAMPLE_COUNT = 256
_SAMPLE_KEY = 1

# The latest belief of each batch, so that a step costs one update instead of a replay of the episode.
_beliefs: WeakKeyDictionary[ViewHistory, Belief] = WeakKeyDictionary()


class MoveForecast(NamedTuple):
    """The predicted distribution of each seat's move in the current step. The observing seat's entries are 0.

    Attributes:
        location: The probability of each location, indexed by [seat, location].
        defection: The probability of defecting, indexed by [seat].
    """

    location: Array
    defection: Array


def forecast_moves(belief: Belief, row: int) -> MoveForecast:
    """Return the forecast for the episode in `row`. It depends only on what the seat has observed."""
    states = belief.sample_states(row, _SAMPLE_COUNT, _SAMPLE_KEY)
    seat_count = states.public.shape[1]
    forecast = MoveForecast(np.zeros((seat_count, len(LOCATIONS))), np.zeros(seat_count))
    observer = int(belief.view.private["seat"][row])
    _fill_forecast(belief.parameters_array, states, observer, np.zeros(1, ACTION_DISTRIBUTION_DTYPE), forecast)
    return forecast


def build_forecast_messages(view: SeatView) -> list[dict[str, str]]:
    """Return the brief prompt as chat messages, with a last line that forecasts the other seats' moves.

    Raises:
        SpeedRunError: The scenario has talk.
    """
    if view.scenario.talk:
        raise SpeedRunError("the forecast prompt needs a scenario without talk; use the full or the brief prompt")
    history, row = view.get_history_row()
    belief = _update_belief(_beliefs.pop(history, None), history, view.step)  # No other thread can use it meanwhile.
    forecast = forecast_moves(belief, row)
    _beliefs[history] = belief
    descriptions = [
        f"{seat} {format_top_probabilities(LOCATIONS, forecast.location[seat])} "
        f"defect{round_to_tenths(forecast.defection[seat])}"
        for seat in list_other_seats(view.seat, view.scenario.seats)
    ]
    messages = build_brief_messages(view)
    messages[-1]["content"] += f"\nNext {', '.join(descriptions)}"
    return messages


def _update_belief(belief: Belief | None, history: ViewHistory, step: int) -> Belief:
    """Return the belief at `step`. It is `belief`, updated in place, unless that is missing or of a later step."""
    belief_step = int(belief.view.private["step"][0]) if belief else 0
    if belief is None or belief_step > step:
        belief, belief_step = Belief(build_parameters(history.scenario)), 0
    for snapshot in history.snapshots[belief_step:step]:
        belief.update_belief(unpack_view(snapshot, history.scenario.seats))
    return belief


@jit_compile
def _fill_forecast(
    parameters_array: Array, states: State, observer: int, distribution_buffer: Array, forecast: MoveForecast
) -> None:
    """Add the mean over `states` of each other seat's action distribution to `forecast`."""
    distribution = distribution_buffer[0]
    state_count, seat_count = states.private.shape
    for index in range(state_count):
        for seat in range(seat_count):
            if seat != observer:
                private_state = states.private[index, seat]
                fill_distribution(
                    parameters_array[0], private_state, states.public[index], states.trust[index], distribution
                )
                forecast.defection[seat] += distribution.defect / state_count
                for location in range(4):
                    forecast.location[seat, location] += distribution.location[location] / state_count
