"""The OpenEnv environment of one client. It keeps the episode's hidden state, and returns only what seat 0 observes."""

import asyncio
import functools
import importlib.metadata
import secrets
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from openenv.core.env_server import Environment, State
from openenv.core.env_server.types import EnvironmentMetadata

from actors.infra.diagnostics import diagnostics
from actors.server.opponents import SessionOpponents
from actors.server.schema import SpeedRunAction, SpeedRunObservation
from actors.server.serialization import ObservationResponse, serialize_observation
from actors.server.session_log import GroupCommitLog, SessionEpisodeSink
from speedrun.actions.action import Action
from speedrun.actions.message import ActionWithForecast
from speedrun.config.scenario_loader import resolve_pool_name
from speedrun.engine.rng import generate_seed
from speedrun.envs.core import BatchEnv, EnvAction
from speedrun.envs.env_config import EnvConfig
from speedrun.envs.factory import get_batch_env_class
from speedrun.errors import AgentError, SpeedRunError
from speedrun.infra.validation import format_suggestion

CLIENT_SEAT = 0

_RESET_OPTION_NAMES = ("seed", "pool", "episode", "episode_id")
_MAX_EPISODE_ID_LENGTH = 255
_MAX_QUOTED_NAME_LENGTH = 40
# A longer text is parsed in a thread, so that it does not block the other sessions.
_MAX_EVENT_LOOP_TEXT_LENGTH = 4096


class Session(Environment[SpeedRunAction, SpeedRunObservation, State]):  # type: ignore[misc]
    """Plays one client's episodes.

    `reset`, `step` and their async forms return only after the log has committed everything that the response reveals.
    The async forms exist because OpenEnv would otherwise run every call in a thread, which takes several times as long
    as a step.

    Args:
        env_config: The scenario, the default pool and the split.
        opponents: Loads this session's copies of the custom opponents.
        log: The log that all sessions share, or None to log nothing.
        idle_seconds: The server's idle timeout. It is used only in error messages.
    """

    SUPPORTS_CONCURRENT_SESSIONS = True

    def __init__(
        self, env_config: EnvConfig, opponents: SessionOpponents, log: GroupCommitLog | None, idle_seconds: float
    ) -> None:
        super().__init__()
        self._episode_sink = SessionEpisodeSink(log) if log else None
        self._env = get_batch_env_class(env_config)(
            env_config, batch_size=1, recorder=self._episode_sink, opponent_loader=opponents.load
        )
        self._opponents = opponents
        self._idle_seconds = idle_seconds
        self._episode_id: str | None = None
        self._is_closed = False
        self._lock = threading.Lock()  # OpenEnv may close a session from another thread during a step.
        self._executor: ThreadPoolExecutor | None = None

    def reset(self, /, **options: Any) -> ObservationResponse:
        """Start an episode, and abandon any episode in progress.

        Args:
            **options: The client's unvalidated JSON values of `seed`, `pool`, `episode` and `episode_id`.

        Raises:
            SpeedRunError: An option is unknown or invalid, the session is closed, or a custom opponent fails.
        """
        try:
            return self._start_episode(**options)
        finally:
            if commit := self._pop_pending_commit():
                commit.result()

    def step(self, action: SpeedRunAction, /, **_: object) -> ObservationResponse:
        """Play one step, or one talk round, with `action` in the client's seat.

        Raises:
            SpeedRunError: No episode is in progress, `action` is malformed, or a custom opponent fails.
        """
        try:
            return self._play_step(action)
        finally:
            if commit := self._pop_pending_commit():
                commit.result()

    async def reset_async(self, /, **options: Any) -> ObservationResponse:
        """Run `reset` on the event loop, or in a thread if the pool has custom opponents."""
        config = self._env.config
        requested_pool = options.get("pool")
        pool = config.pool if requested_pool is None else resolve_pool_name(requested_pool, config.scenario)
        if config.has_custom_opponents(pool):
            return await self._run_in_thread(functools.partial(self.reset, **options))
        response = self._start_episode(**options)
        await self._wait_for_commit()
        return response

    async def step_async(self, action: SpeedRunAction, /, **_: object) -> ObservationResponse:
        """Run `step` on the event loop, or in a thread if there are custom opponents or much to parse."""
        has_long_text = isinstance(action.text, str) and len(action.text) > _MAX_EVENT_LOOP_TEXT_LENGTH
        if has_long_text or action.messages or self._env.has_custom_opponents:
            return await self._run_in_thread(functools.partial(self.step, action))
        response = self._play_step(action)
        await self._wait_for_commit()
        return response

    @property
    def state(self) -> State:
        """The episode's id and the number of steps played. It contains no hidden state."""
        step_count = 0 if self._episode_id is None else self._env.simulator.steps_played
        return State(episode_id=self._episode_id, step_count=step_count)

    def get_metadata(self) -> EnvironmentMetadata:
        """Return the name, description and version that OpenEnv serves at `/metadata`."""
        package_metadata = importlib.metadata.metadata("speedrun")
        return EnvironmentMetadata(
            name="speedrun", description=package_metadata["Summary"], version=package_metadata["Version"]
        )

    def close(self) -> None:
        """End any episode in progress, and release the session's thread and custom opponents."""
        with self._lock:
            self._is_closed = True
            self._episode_id = None
            if self._executor:
                self._executor.shutdown(wait=False)
            had_loaded_opponents = self._env.has_loaded_opponents
            self._env.close()
        if had_loaded_opponents:
            self._opponents.schedule_collection()

    async def _run_in_thread(self, function: Callable[[], ObservationResponse]) -> ObservationResponse:
        """Call `function` in this session's own thread, because a few slow opponents would exhaust a shared pool."""
        self._check_not_closed()
        self._executor = self._executor or ThreadPoolExecutor(1)
        return await asyncio.get_running_loop().run_in_executor(self._executor, function)

    def _pop_pending_commit(self) -> Future[None] | None:
        return self._episode_sink.pop_pending_commit() if self._episode_sink else None

    async def _wait_for_commit(self) -> None:
        if commit := self._pop_pending_commit():
            await asyncio.wrap_future(commit)

    def _check_not_closed(self) -> None:
        if self._is_closed:
            raise SpeedRunError(f"this session expired after {self._idle_seconds:g} idle seconds; connect again")

    def _start_episode(
        self,
        /,
        seed: int | None = None,
        episode_id: str | None = None,
        pool: str | None = None,
        episode: int | None = None,
        **unknown_options: object,
    ) -> ObservationResponse:
        """Validate the options and reset the environment. Without `seed`, each episode gets a new secret seed."""
        if unknown_options:
            name = next(iter(unknown_options))
            suggestion = format_suggestion(name, _RESET_OPTION_NAMES)
            raise SpeedRunError(f"unknown reset option {name[:_MAX_QUOTED_NAME_LENGTH]!r}; {suggestion}")
        if episode_id is not None and not _is_valid_episode_id(episode_id):
            raise SpeedRunError(
                f"episode_id must be printable text of at most {_MAX_EPISODE_ID_LENGTH} characters, "
                f"not {episode_id!r:.40}"
            )
        if seed is None:
            seed = generate_seed()
        if pool is None:
            pool = self._env.config.pool
        with self._lock:
            self._check_not_closed()
            try:
                self._env.reset(seed, pool, episode)
            except AgentError as error:
                raise _redact_agent_error(error) from None
            self._episode_id = secrets.token_hex(8) if episode_id is None else episode_id
            return serialize_observation(self._env.get_observation(CLIENT_SEAT))

    def _play_step(self, action: SpeedRunAction) -> ObservationResponse:
        with self._lock:
            if self._episode_id is None:
                raise SpeedRunError(
                    "no episode is in progress: call reset first. An episode belongs to one WebSocket session at /ws, "
                    f"which expires after {self._idle_seconds:g} idle seconds"
                )
            try:
                self._env.step_single([_convert_action(action, self._env)])
            except AgentError as error:
                raise _redact_agent_error(error) from None
            observation = self._env.get_observation(CLIENT_SEAT)
            return serialize_observation(observation, *self._env.get_step_result(CLIENT_SEAT))


def _is_valid_episode_id(value: object) -> bool:
    return isinstance(value, str) and len(value) <= _MAX_EPISODE_ID_LENGTH and value.isprintable()


def _redact_agent_error(error: AgentError) -> SpeedRunError:
    """Log `error`, whose message would reveal the opponent's identity, and return a generic error for the client."""
    diagnostics.error("a custom opponent failed", error=str(error))
    return SpeedRunError("an opponent failed; see the server's output for the cause")


def _convert_action(action: SpeedRunAction, env: BatchEnv[Any]) -> EnvAction:
    """Return the action's text, its messages, or the fields of its move. The game validates the field values.

    Raises:
        SpeedRunError: `action` has an unknown key or invalid `metadata`, or has several forms or none.
    """
    if action.__pydantic_extra__:
        name = next(iter(action.__pydantic_extra__))
        talk_keys = ("messages", "forecast") if env.config.scenario.talk else ()
        suggestion = format_suggestion(name, ("text", *Action.__struct_fields__, *talk_keys))
        raise SpeedRunError(f"unknown action key {name[:_MAX_QUOTED_NAME_LENGTH]!r}; {suggestion}")
    if not isinstance(action.metadata, dict):
        raise SpeedRunError(f"an action's 'metadata' must be an object, not {action.metadata!r:.40}")
    json_values: tuple[Any, ...] = action.location, action.strategy, action.offer, action.signal
    has_fields = json_values != (None, None, None, None)
    for name in ("messages", "forecast"):
        if getattr(action, name) is not None and not env.config.scenario.talk:
            raise SpeedRunError(f"the action key {name!r} needs a scenario with talk")
    if action.messages is not None:
        if has_fields or action.text or action.forecast or not isinstance(action.messages, list):
            raise SpeedRunError("an action's 'messages' must be an array, and the action must have no other field")
        if not env.get_observation(CLIENT_SEAT).talk_round:
            raise SpeedRunError(
                "the action has 'messages', but no talk round comes next: the view's talk_round is null"
            )
        return iter(action.messages)  # A list that starts with a number would be read as a numeric action.
    if has_fields and not action.text:
        if env.config.scenario.talk and env.get_observation(CLIENT_SEAT).talk_round:
            raise SpeedRunError("this turn is a talk round, whose action must have 'text' or 'messages', not a move")
        if action.forecast:
            return dict(zip(ActionWithForecast.__struct_fields__, (*json_values, action.forecast), strict=True))
        return Action(*json_values)
    if has_fields or action.forecast or not isinstance(action.text, str):
        raise SpeedRunError(
            "an action must have either a string in 'text', or the fields location, strategy, offer and signal"
        )
    return action.text
