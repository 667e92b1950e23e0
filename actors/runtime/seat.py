"""The seat actor, which passes the clock's messages to a player and returns the player's answers.

Local and remote agents use the same actor, with different connections.
"""

import contextlib

import numpy as np

from actors.agents.players import Player, ScriptedPlayer
from actors.errors import JoinError
from actors.infra.diagnostics import diagnostics
from actors.infra.provider_wait import ProviderWaitReporter, install_reporter
from actors.protocol.messages import (
    History,
    MessageFromClock,
    Notice,
    PackedView,
    Reply,
    Request,
    Results,
    Stop,
    Welcome,
)
from actors.protocol.view_codec import VIEW_LAYOUT, pack_views, unpack_talk, unpack_view, validate_view
from actors.transport.connection import ClockConnection
from replay.log.events import compute_max_batch_size
from speedrun.config.scenario import Scenario
from speedrun.config.scenario_loader import load_scenario
from speedrun.engine.episode_batch import EpisodeBatch
from speedrun.engine.parameters import build_parameters
from speedrun.engine.state import DEAL_DTYPE, SEAT_PROFILE_DTYPE, View

_NO_WAIT_REPORTING = contextlib.nullcontext()
_MAX_NOTICE_LENGTH = 400


class SeatActor:
    """Plays one seat over a connection to the clock.

    Attributes:
        episode_count: The number of episodes whose results the seat has received.
        total_reward: The sum of the seat's returns in those episodes.
        total_squared_reward: The sum of the squares of those returns.
    """

    def __init__(self, connection: ClockConnection, player: Player, *, shares_prompts: bool = True) -> None:
        self._shares_prompts = shares_prompts
        self._connection = connection
        self._player = player
        self._scenario: Scenario | None = None
        self._has_deadline = False
        self._wait_reporter = ProviderWaitReporter(connection.report_provider_wait)
        self._wait_reporting: contextlib.AbstractContextManager[None] = _NO_WAIT_REPORTING
        self._last_view_position = (0, 0, 0)  # The first episode, episode count and index of the last remote view.
        self._last_view: View | None = None
        self._last_exchange: tuple[Request, Reply] | None = None
        self.episode_count = 0
        self.total_reward = 0.0
        self.total_squared_reward = 0.0

    async def run(self) -> Stop:
        """Handle messages until the clock sends `Stop`, and return that message.

        If several requests are queued because the agent missed a deadline, only the latest is answered.

        Raises:
            AgentError: The agent failed.
            JoinError: A remote host sent an invalid view, or is unreachable.
        """
        with install_reporter(self._wait_reporter):
            return await self._handle_messages()

    async def _handle_messages(self) -> Stop:
        connection = self._connection
        pending_request: tuple[Request, View] | None = None
        message: MessageFromClock | None
        while True:
            if pending_request is None:
                message = await connection.receive()
            else:  # Only a seat with a deadline can have a newer message before it answers.
                message = connection.poll() if self._has_deadline else None
            match message:
                case None if pending_request:
                    connection.send(await self._compute_reply(*pending_request))
                    pending_request = None
                case Request():
                    pending_request = (message, self._observe(message.view))
                case History():
                    pending_request = None
                    self._observe(message.view)
                case Results():
                    pending_request = None
                    await self._handle_results(message)
                case Welcome():
                    pending_request = None
                    self._handle_welcome(message)
                case Notice():
                    diagnostics.warning("notice from the clock", text=message.text[:_MAX_NOTICE_LENGTH])
                case Stop():
                    await self._player.handle_stop(message)
                    return message

    def _handle_welcome(self, welcome: Welcome) -> None:
        self._scenario = welcome.scenario
        self._has_deadline = welcome.deadline is not None
        self._wait_reporting = self._wait_reporter if self._has_deadline else _NO_WAIT_REPORTING
        self._player.start_run(welcome)

    async def _handle_results(self, results: Results) -> None:
        returns = self._observe(results.view).private["total_reward"]
        self.episode_count += len(returns)
        self.total_reward += float(returns.sum())
        self.total_squared_reward += float((returns**2).sum())
        with self._wait_reporting:
            await self._player.end_episodes()

    def _observe(self, packed_view: PackedView) -> View:
        """Unpack a view, pass it to the player and return it."""
        try:
            if self._scenario is None:
                raise ValueError("it arrived before the welcome message")
            if self._connection.is_remote:
                view = self._unpack_remote_view(packed_view, self._scenario)
            elif self._last_view and not packed_view.own:
                view = self._last_view._replace(talk=unpack_talk(packed_view, self._scenario))
            else:
                view = self._last_view = unpack_view(packed_view, self._scenario)
        except ValueError as error:
            raise JoinError(f"the host sent an invalid view: {error}") from None
        self._player.observe(view, packed_view.first_episode)
        if packed_view.replies is not None:
            self._player.observe_replies(packed_view.replies)
        return view

    def _unpack_remote_view(self, packed_view: PackedView, scenario: Scenario) -> View:
        """Unpack a view from an untrusted host. Raise ValueError if it is invalid or out of order."""
        max_batch_size = compute_max_batch_size(scenario)
        if packed_view.episodes > max_batch_size:
            raise ValueError(f"it has {packed_view.episodes} episodes, but its scenario allows {max_batch_size}")
        if packed_view.replies is not None and len(packed_view.replies) != packed_view.episodes:
            raise ValueError(f"it has {len(packed_view.replies)} replies for {packed_view.episodes} episodes")
        view = unpack_view(packed_view, scenario)
        step = packed_view.step
        validate_view(view, scenario, step)
        batch_position = (packed_view.first_episode, packed_view.episodes)
        view_index = (step - 1) * scenario.turns_per_step + packed_view.round_index
        if view_index and self._last_view_position != (*batch_position, view_index - 1):
            raise ValueError(f"its step {step} does not follow the previous view")
        self._last_view_position = (*batch_position, view_index)
        return view

    async def _compute_reply(self, request: Request, view: View) -> Reply:
        """Return the player's reply. A request that is repeated after a reconnection receives the cached reply."""
        if self._last_exchange is None or self._last_exchange[0] != request:
            with self._wait_reporting:
                answer = await self._player.compute_answer(view)
            self._last_exchange = (
                request,
                Reply(request.tick, answer if self._shares_prompts else answer.remove_prompts()),
            )
        return self._last_exchange[1]


async def warm_up_player(player: Player) -> None:
    """Compile the code that a step needs, so that compilation does not count against the first deadline."""
    scenario = load_scenario()
    episodes = EpisodeBatch(build_parameters(scenario), np.zeros((1, scenario.seats), SEAT_PROFILE_DTYPE))
    episodes.apply_deal(np.array([(1, 0, 0, 0, 0, 0)], DEAL_DTYPE))
    view = unpack_view(pack_views(episodes.state, 0, 1)[0], scenario)
    if isinstance(player, ScriptedPlayer) and not player.needs_talk:
        # The real welcome and first view reset all state that this creates.
        player.start_run(Welcome(0, scenario, 1, None, VIEW_LAYOUT))
        player.observe(view, 0)
        await player.compute_answer(view)
