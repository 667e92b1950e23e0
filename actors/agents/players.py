"""Defines `Player`, the interface through which a seat actor gets moves, and the players of built-in agents.

`python_player` has the player of a user's agent or a language model, and `pool_player` that of a mixed pool.
"""

from typing import Protocol, override

from msgspec.structs import replace

from actors.infra.async_bridge import run_in_thread
from actors.protocol.messages import DEFAULT_BATCH_SIZE, PROTOCOL_VERSION, Hello, Stop, Welcome
from speedrun.agents.scripted_answers import sample_answer
from speedrun.constants import SPEAKER_KINDS, Kind
from speedrun.engine.answers import Answer
from speedrun.engine.parameters import build_parameters
from speedrun.engine.state import View
from speedrun.engine.turns import pack_turns
from speedrun.errors import AgentError
from speedrun.planner.search import PLANNER_ROLLOUT_CONFIG, plan_moves
from speedrun.planner.talk_belief import TalkBelief, create_belief
from speedrun.planner.talk_search import plan_talk_moves, plan_turns
from speedrun.planner.talk_values import forecast_truthfulness

# A larger batch is no faster, and reading one state from the log decodes its entire batch.
_SCRIPTED_BATCH_SIZE = 1024


class Player(Protocol):
    """Adapts an agent to the seat actor, which calls these methods as it receives the clock's messages."""

    def build_hello(self, token: str) -> Hello:
        """Build the message that identifies the agent to the clock, which authenticates it by `token`."""

    def start_run(self, welcome: Welcome) -> None:
        """Prepare for the scenario in `welcome`. This is called again after a reconnection and for each new run."""

    def observe(self, view: View, first_episode: int) -> None:
        """Record a view of the batch that starts at `first_episode`.

        This is called for every view of a batch in order, whether or not the clock requests an answer.
        """

    def observe_replies(self, replies: list[str | None]) -> None:
        """Record `PackedView.replies` of the view that was last passed to `observe`."""

    async def compute_answer(self, view: View) -> Answer:
        """Choose the messages or the move for each episode of `view`, which is the last view passed to `observe`."""

    async def end_episodes(self) -> None:
        """Finish the batch whose final view was last passed to `observe`."""

    async def handle_stop(self, stop: Stop) -> None:
        """Handle the clock's last message, which may contain a debrief."""


class ScriptedPlayer(Player):
    """Plays a built-in scripted policy."""

    def __init__(self, name: str, kind: Kind | None) -> None:
        """Play the policy `kind` or, if that is None, the kind that the dealer sampled for each episode."""
        self._name = name
        self._kind = kind

    @property
    def needs_talk(self) -> bool:
        """Whether the policy is a speaker, which plays only in a scenario with talk."""
        return self._kind in SPEAKER_KINDS

    @override
    def build_hello(self, token: str) -> Hello:
        return Hello(PROTOCOL_VERSION, token, self._name, _SCRIPTED_BATCH_SIZE)

    @override
    def start_run(self, welcome: Welcome) -> None:
        if self.needs_talk and not welcome.scenario.talk:
            raise AgentError(f"agent {self._name} needs a scenario with talk, such as --scenario negotiation")
        self._parameters_array = build_parameters(welcome.scenario)

    @override
    def observe(self, view: View, first_episode: int) -> None:
        pass

    @override
    def observe_replies(self, replies: list[str | None]) -> None:
        pass

    @override
    async def compute_answer(self, view: View) -> Answer:
        if self._kind is not None:
            view.private["kind"] = self._kind
        return sample_answer(self._parameters_array, view)

    @override
    async def end_episodes(self) -> None:
        pass

    @override
    async def handle_stop(self, stop: Stop) -> None:
        pass


class PlanningPlayer(ScriptedPlayer):
    """Plays the planner. Its search runs in a worker thread, so that the clock continues to serve other seats."""

    def __init__(self, name: str) -> None:
        super().__init__(name, None)

    @override
    def build_hello(self, token: str) -> Hello:
        details = {  # These keys are stored in the log.
            "depth": PLANNER_ROLLOUT_CONFIG.depth,
            "futures": PLANNER_ROLLOUT_CONFIG.rollout_count,
            "discount": PLANNER_ROLLOUT_CONFIG.discount,
        }
        return Hello(PROTOCOL_VERSION, token, self._name, DEFAULT_BATCH_SIZE, dict(details))

    @override
    def start_run(self, welcome: Welcome) -> None:
        self._belief = create_belief(build_parameters(welcome.scenario))

    @override
    def observe(self, view: View, first_episode: int) -> None:
        self._belief.update_belief(view)

    @override
    async def compute_answer(self, view: View) -> Answer:
        return await run_in_thread(self._plan_answer, view)

    def _plan_answer(self, view: View) -> Answer:
        belief = self._belief
        if not isinstance(belief, TalkBelief):
            return Answer.from_moves(plan_moves(belief))
        if view.is_talk_turn:
            return pack_turns(plan_turns(belief))
        forecasts = [forecast_truthfulness(belief, row) for row in range(len(view.private))]
        return replace(Answer.from_moves(plan_talk_moves(belief)), forecasts=forecasts)
