"""Defines `BeliefLookahead`, the value function of GRPO where there is no learned one."""

from typing import NamedTuple

from replay.playback.decisions import Decision, compute_state_hash
from speedrun.engine.state import Array
from speedrun.planner.rollout import RolloutConfig
from speedrun.planner.talk_values import TALK_ROLLOUT_CONFIG, create_choice_evaluator


class BeliefLookahead(NamedTuple):
    """The lookahead reward, averaged over the hidden states that are consistent with what the seat has observed.

    The reward itself uses the true hidden state. A softmax of those values would favor the action that is most often
    the best in hindsight, instead of the action with the highest mean.

    Attributes:
        depth: The number of steps in a rollout.
    """

    depth: int

    def estimate_values(self, decision: Decision, moves: Array) -> Array:
        """Return the mean return of each of `moves`. The values of a decision are the same in every call."""
        key = int(compute_state_hash(decision.belief.view, 0), 16)
        config = TALK_ROLLOUT_CONFIG if decision.belief.view.talk else RolloutConfig()
        return create_choice_evaluator(decision.belief, 0, key, config._replace(depth=self.depth)).estimate_values(
            moves
        )
