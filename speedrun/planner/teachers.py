"""The teachers, which label states with the moves and the talk turns that supervised fine-tuning imitates.

A teacher searches from a belief, so it uses only what the seat has observed.
"""

import itertools
from collections.abc import Callable
from typing import Literal, Self

import numpy as np
from msgspec import Struct

from speedrun.config.scenario import Scenario
from speedrun.constants import Location, Signal, Strategy
from speedrun.engine.answers import build_moves
from speedrun.engine.parameters import build_parameters
from speedrun.engine.state import PRIVATE_STATE_DTYPE, PUBLIC_STATE_DTYPE, Array, TalkView, View
from speedrun.engine.talk_state import MESSAGE_DTYPE, RELATION_DTYPE
from speedrun.engine.transition import select_open_moves
from speedrun.infra.seeding import derive_seed
from speedrun.observations.seat_view import PackedViewSnapshot
from speedrun.planner.belief import Belief
from speedrun.planner.choices import format_choice
from speedrun.planner.rollout import RolloutConfig
from speedrun.planner.search import create_rollout_evaluator
from speedrun.planner.talk_belief import create_belief
from speedrun.planner.talk_search import find_best_choice
from speedrun.planner.talk_values import create_choice_evaluator, get_planner_config

TeacherName = Literal["planner", "classic"]

# The reward by which the planner's move must exceed the friendly move to become the label.
_MIN_VALUE_GAP = 0.02
_COMPARISON_ROLLOUT_COUNT = 128
_CLASSIC_ROLLOUT_CONFIG = RolloutConfig(depth=3, rollout_count=48, discount=0.95, use_heuristic=True)
_CLASSIC_MOVES = build_moves(list(itertools.product(Location, Strategy, range(4), [Signal.NONE])))


def _select_planner_label(belief: Belief, row: int, key: int) -> Array:
    """Return the planner's choice, but `cooperate, 0, help` at its location if that is about as good as its move.

    The planner's choice among nearly equal moves is noise, which a model should not learn.
    """
    best_move = find_best_choice(belief, row, key)
    if belief.view.is_talk_turn:
        return best_move
    candidates = best_move.repeat(2)
    candidates[1] = build_moves([(int(best_move["location"][0]), Strategy.COOPERATE, 0, Signal.HELP)])[0]
    # The comparison uses new rollouts, because those that selected `best_move` are biased in its favor.
    config = get_planner_config(belief, _COMPARISON_ROLLOUT_COUNT)
    best_value, friendly_value = create_choice_evaluator(belief, row, derive_seed(key), config).estimate_values(
        candidates
    )
    return best_move if best_value - friendly_value >= _MIN_VALUE_GAP else candidates[1:]


def _select_classic_label(belief: Belief, row: int, key: int) -> Array:
    """Return the best move with no signal and an offer of at most 3, assuming that the heuristic plays afterward."""
    moves = select_open_moves(_CLASSIC_MOVES, int(belief.view.private["locked_out"][row]))
    values = create_rollout_evaluator(belief, row, key, _CLASSIC_ROLLOUT_CONFIG).estimate_values(moves)
    return moves[[np.argmax(values.round(9))]]


# Each teacher takes the parameters of `find_best_choice`, and returns an array of one choice. Only the planner talks.
TEACHERS: dict[str, Callable[[Belief, int, int], Array]] = {
    "planner": _select_planner_label,
    "classic": _select_classic_label,
}


class PackedLabelView(Struct):
    """A view with its talk, which a `PackedViewSnapshot` omits. `relations` and `messages` are empty without talk."""

    snapshot: PackedViewSnapshot
    relations: bytes = b""
    messages: bytes = b""

    @classmethod
    def from_view(cls, snapshot: PackedViewSnapshot, view: View) -> Self:
        """Return a copy of `view`, of which `snapshot` is already a partial copy."""
        return (
            cls(snapshot, view.talk.relations.tobytes(), view.talk.messages.tobytes()) if view.talk else cls(snapshot)
        )

    def unpack(self, scenario: Scenario) -> View:
        """Return the view, whose arrays are read-only."""
        view = unpack_view(self.snapshot, scenario.seats)
        if scenario.talk is None:
            return view
        relations = np.frombuffer(self.relations, RELATION_DTYPE).reshape(-1, scenario.seats)
        message_shape = (-1, scenario.talk.rounds, scenario.seats, scenario.talk.max_messages)
        messages = np.frombuffer(self.messages, MESSAGE_DTYPE).reshape(message_shape)
        return view._replace(talk=TalkView(self.snapshot.round_index, relations, messages))


class LabelRequest(Struct):
    """A self-contained labeling task, which can be sent to another process.

    Attributes:
        teacher: The teacher that selects the labels.
        scenario: The scenario of the episodes.
        views: One seat's view of a batch of episodes before each talk round and each move, from step 1.
        states: The states to label as (index in `views`, row, key), sorted by that index.
    """

    teacher: TeacherName
    scenario: Scenario
    views: list[PackedLabelView]
    states: list[tuple[int, int, int]]


def label_states(request: LabelRequest) -> list[str]:
    """Return the teacher's choice for each of `request.states`, as the text that a language model would reply."""
    belief = create_belief(build_parameters(request.scenario))
    select_label = TEACHERS[request.teacher]
    replies = []
    for index, view in enumerate(request.views):
        belief.update_belief(view.unpack(request.scenario))
        for view_index, row, key in request.states:
            if view_index == index:
                replies.append(format_choice(select_label(belief, row, key)[0]))
    return replies


def unpack_view(snapshot: PackedViewSnapshot, seat_count: int) -> View:
    """Return the arrays of `snapshot`, which are read-only."""
    return View(
        private=np.frombuffer(snapshot.private_state, PRIVATE_STATE_DTYPE),
        public=np.frombuffer(snapshot.public_state, PUBLIC_STATE_DTYPE).reshape(-1, seat_count),
        trust=np.frombuffer(snapshot.trust, np.int64).reshape(-1, seat_count, seat_count),
    )
