"""Lists the replies that form the group of an all-action step: the distinct moves, or the distinct talk turns."""

import itertools
from collections.abc import Hashable
from typing import NamedTuple

from speedrun.config.scenario import Scenario
from speedrun.constants import ALL_SEATS, NO_ACT, Location, Strategy
from speedrun.engine.answers import convert_to_action
from speedrun.engine.parameters import build_parameters
from speedrun.engine.state import Array
from speedrun.engine.talk_state import create_messages
from speedrun.planner.choices import build_turn_records, format_choice
from speedrun.planner.search import INITIAL_OFFER, list_initial_moves
from speedrun.policies.speech import write_invitation
from trainers.value.moves import list_useful_moves


class GroupReply(NamedTuple):
    """One reply of a group.

    Attributes:
        text: The reply.
        log_prior: Its unnormalized log-probability before its value is known.
        class_key: Equal for the replies that share one correction of their values.
    """

    text: str
    log_prior: float
    class_key: Hashable


def list_move_replies(scenario: Scenario) -> list[GroupReply]:
    """Return the distinct moves, whose class is their location and strategy.

    The prior favors plain cooperation. Many moves are nearly tied, so with a uniform prior, noise in the model's logits
    would decide between them, and greedy decoding would defect or pay without a reason.

    With talk, messages replace signals, and the moves are those among which the planner chooses.
    """
    if scenario.talk:
        moves = list_initial_moves(False, min(INITIAL_OFFER, scenario.tokens.max_offer))
    else:
        moves = list_useful_moves(build_parameters(scenario))
    replies = []
    for action in map(convert_to_action, moves):
        log_prior = (action.strategy == "cooperate") + (action.offer == 0)
        log_prior += action.signal == "help" and not scenario.talk
        replies.append(GroupReply(action.to_text(), log_prior, (action.location, action.strategy)))
    return replies


def list_invitations(slot_count: int) -> Array:
    """Return the turns with at most one public message, which may promise a location and cooperation and make a claim.

    These include every turn of the planner and of the training speakers.
    """
    locations = (NO_ACT, Location.OFFICE, Location.SOCIAL, Location.GYM)
    acts = list(itertools.product(locations, (NO_ACT, Strategy.COOPERATE), (NO_ACT, 0, 1)))
    messages = create_messages(len(acts), slot_count)
    for turn, (location, strategy, claim) in zip(messages, acts, strict=True):
        write_invitation(int(location), int(strategy), claim, ALL_SEATS, turn[0])
    return build_turn_records(messages)


def list_turn_replies() -> list[GroupReply]:
    """Return the replies of `list_invitations`, whose class is their location and claim.

    The prior favors a turn with fewer acts. A turn's value assumes that an expert makes the move, so a promise that
    gains little for that expert would commit a weaker model to a loss. The prior does not favor a true claim over a
    false one.
    """
    replies = []
    for turn in list_invitations(1):
        acts = turn["messages"][["promise_location", "promise_strategy", "claim_card"]][0].item()
        location, _, claim = acts
        replies.append(GroupReply(format_choice(turn), acts.count(NO_ACT), (location, claim)))
    return replies
