"""Adapts an agent that is written in Python, including a language model agent, to the seat actor."""

import functools
import inspect
import threading
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, override

import anyio
import anyio.lowlevel
import msgspec

from actors.agents.players import Player
from actors.errors import unwrap_exception_group
from actors.infra.async_bridge import run_in_thread
from actors.infra.numpy_scalars import convert_numpy_scalars
from actors.protocol.messages import DEFAULT_BATCH_SIZE, PROTOCOL_VERSION, Hello, Stop, Welcome
from replay.log.events import AGENT_SOURCE_KEY
from speedrun.agents.interface import find_action_method, find_talk_method
from speedrun.engine.answers import Answer
from speedrun.engine.state import View
from speedrun.engine.turns import SILENT_ANSWER, attach_forecasts, build_turn_answer
from speedrun.errors import AgentError, wrap_agent_errors
from speedrun.infra.dynamic_import import UserCode
from speedrun.infra.user_code.fingerprints import extract_fingerprint, merge_fingerprints
from speedrun.observations.observation import ObservationHistory

# An agent's method, sync or async. Its result is validated where it is used.
type _AgentMethod = Callable[[Any], Any]


class PythonPlayer(Player):
    """Plays an `Agent`, and raises each of its exceptions as an `AgentError`.

    A sync method is called for all episodes of a batch in one worker thread. An async method is called for all of them
    concurrently.
    """

    def __init__(self, source_name: str, code: UserCode) -> None:
        """Instantiate the agent in `code`. `source_name` is its name in the log, unless it has an `agent_name`."""
        self._code = code
        self._source_name = source_name
        self._agent: Any = code.instantiate()
        declared_name = getattr(self._agent, "agent_name", None)
        self._name = declared_name if isinstance(declared_name, str) else source_name
        self._action_method = find_action_method(self._agent, f"agent {self._name}")
        self._talk_method = find_talk_method(self._agent)

    @override
    def build_hello(self, token: str) -> Hello:
        fields = {"protocol": PROTOCOL_VERSION, "token": token, "agent": self._name}
        with wrap_agent_errors(self._name):
            fields["batch"] = getattr(self._agent, "episodes_at_once", DEFAULT_BATCH_SIZE)
            fields["details"] = getattr(self._agent, "log_details", {})
            fields["debrief"] = hasattr(self._agent, "debrief")
            fields["replies"] = bool(getattr(self._agent, "needs_replies", False))
        try:  # Decoding validates the agent's values against the schema.
            hello = msgspec.msgpack.decode(msgspec.msgpack.encode(convert_numpy_scalars(fields)), type=Hello)
        except (TypeError, ValueError, OverflowError) as error:
            raise AgentError(
                f"agent {self._name} has an invalid agent_name, episodes_at_once or log_details: {error}"
            ) from None
        hello.details.update(merge_fingerprints([extract_fingerprint(hello.details), self._code.fingerprint]))
        if self._name != self._source_name:
            hello.details[AGENT_SOURCE_KEY] = self._source_name
        return hello

    @property
    def batch_size(self) -> int:
        """The largest number of observations that the agent accepts in one call."""
        return self.build_hello("").batch

    @property
    def is_stateless(self) -> bool:
        """Whether the agent is a function or declares `is_stateless`, so that it may be asked about any observation."""
        return bool(getattr(self._agent, "is_stateless", inspect.isfunction(self._agent)))

    @override
    def start_run(self, welcome: Welcome) -> None:
        self._scenario = welcome.scenario

    @override
    def observe(self, view: View, first_episode: int) -> None:
        if view.is_first:
            self._history = ObservationHistory(self._scenario, first_episode)
        self._history.append_view(view)

    @override
    def observe_replies(self, replies: list[str | None]) -> None:
        self._history.replies.append(replies)

    @override
    async def compute_answer(self, view: View) -> Answer:
        observations = self._history.build_observations()
        return await self.answer_observations(observations, is_talking=view.is_talk_turn, has_talk=bool(view.talk))

    async def answer_observations(
        self, observations: Sequence[object], *, is_talking: bool, has_talk: bool = True
    ) -> Answer:
        """Return the agent's turns or moves for `observations`, which need not belong to a run in progress."""
        agent_method = self._talk_method if is_talking else self._action_method
        if agent_method is None:
            return SILENT_ANSWER
        method, is_batched = agent_method
        if is_batched:
            (choice_iterable,) = await self._call_agent(method, [observations])
            with wrap_agent_errors(self._name), self._code.activate():  # Iterating a generator runs the agent's code.
                choices = list(choice_iterable)
            if len(choices) != len(observations):
                raise AgentError(
                    f"agent {self._name} returned {len(choices)} replies to {len(observations)} observations; "
                    f"{'talk_batch' if is_talking else 'act_batch'} must return one reply per observation"
                )
        else:
            choices = await self._call_agent(method, observations)
        with wrap_agent_errors(self._name):
            try:
                if is_talking:
                    with self._code.activate():  # A choice may be a generator of messages.
                        return build_turn_answer(choices)
                answer = Answer.from_choices(choices)
                return attach_forecasts(answer, choices) if has_talk else answer
            except (TypeError, ValueError) as error:
                raise AgentError(f"agent {self._name}: {error}") from None

    @override
    async def end_episodes(self) -> None:
        if hasattr(self._agent, "end_episode"):
            await self.end_observed_episodes(self._history.build_observations())

    async def end_observed_episodes(self, observations: Sequence[object]) -> None:
        """Pass the final `observations` of some episodes to the agent's `end_episode`, if it has one."""
        if hook := getattr(self._agent, "end_episode", None):
            await self._call_agent(hook, observations)

    @override
    async def handle_stop(self, stop: Stop) -> None:
        if stop.debrief:
            await self._call_agent(self._agent.debrief, [stop.debrief])

    async def _call_agent(self, method: _AgentMethod, arguments: Sequence[object]) -> list[Any]:
        """Call `method` once per argument, with the agent's working directory and modules active."""
        async with self._code.working_directory.enter_async():
            with self._code.activate():
                return await self._dispatch_calls(method, arguments)

    async def _dispatch_calls(self, method: _AgentMethod, arguments: Sequence[object]) -> list[Any]:
        if inspect.iscoroutinefunction(method):
            return await self._await_concurrently([functools.partial(method, argument) for argument in arguments])
        cancel_event = threading.Event()

        def call_sequentially() -> list[Any]:
            with wrap_agent_errors(self._name):
                return [method(argument) for argument in arguments if not cancel_event.is_set()]

        try:
            results = await run_in_thread(call_sequentially)
        finally:
            cancel_event.set()
        if inspect.isawaitable(results[0]):  # `method` is a lambda or another sync wrapper of async code.
            return await self._await_concurrently([functools.partial(_identity, result) for result in results])
        return results

    async def _await_concurrently(self, calls: Sequence[Callable[[], Awaitable[object]]]) -> list[object]:
        results: list[object] = [None] * len(calls)

        async def await_call(index: int) -> None:
            try:
                with wrap_agent_errors(self._name):
                    results[index] = await calls[index]()
            except AgentError:
                await anyio.lowlevel.checkpoint_if_cancelled()  # An external cancellation is not the agent's error.
                raise

        with unwrap_exception_group():
            async with anyio.create_task_group() as task_group:
                for index in range(len(calls)):
                    task_group.start_soon(await_call, index)
        return results


def _identity[T](value: T) -> T:
    return value
