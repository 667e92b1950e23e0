"""Defines what an agent must implement, and finds the method through which it chooses.

The protocols are structural: an agent need not inherit from them.
"""

from collections.abc import Awaitable, Callable, Iterable
from typing import Any, NamedTuple, Protocol

from speedrun.actions.action import AgentChoice
from speedrun.errors import AgentError
from speedrun.observations.observation import Observation


class FunctionAgent(Protocol):
    """A function, sync or async, that chooses an action for one observation."""

    def __call__(self, observation: Observation, /) -> AgentChoice | Awaitable[AgentChoice]:
        """Return a choice, as `ObjectAgent.act` does."""


class ObjectAgent(Protocol):
    """An object that chooses an action for one observation at a time.

    Many episodes are played concurrently, so an agent keys its own state on `observation.episode`. A sync method runs
    in a worker thread, one episode after another. An async method runs concurrently for all episodes of a batch. Any
    exception stops the run. An opponent in a pool cannot be async.

    Every kind of agent may also have these optional members. The methods may be async.

    - `talk(observation)` returns the seat's messages in a talk round: a `Message`, a mapping of its fields, a list of
      these, a text reply with `<message>` tags, or None for silence. `talk_batch(observations)` returns one such value
      per observation, and takes precedence. An agent with neither is silent.
    - `end_episode(observation)` receives the observation after the last step of each episode.
    - `debrief(episodes)` receives, after a complete run, the `agents` and `weights` of its last 16 episodes. It is not
      called in an evaluation or a tournament.
    - `episodes_at_once` is the largest batch size that the agent accepts. The default is 128.
    - `is_stateless` declares that its choices depend only on the observation. The option `persuasion` requires it.
    - `needs_replies` makes its own earlier text replies available from `observation.get_reply`.
    - `agent_name` is its name in the log.
    - `log_details` is a flat dict of settings that the log records.
    """

    def act(self, observation: Observation, /) -> AgentChoice | Awaitable[AgentChoice]:
        """Choose the action for one step of one episode.

        Args:
            observation: Everything that the agent's seat may know.

        Returns:
            An `Action`, a mapping of its fields, a text reply or a `Completion`. A value that the game does not know is
            scored as an invalid action.
        """


class BatchAgent(Protocol):
    """An object that chooses the actions of a batch of episodes in one call.

    `act_batch` takes precedence over `act`. `ObjectAgent` lists the optional members.
    """

    def act_batch(self, observations: list[Observation], /) -> Iterable[AgentChoice] | Awaitable[Iterable[AgentChoice]]:
        """Choose the actions for one step of several episodes.

        Args:
            observations: One observation per episode.

        Returns:
            One choice per observation, in the same order. `ObjectAgent.act` lists the forms of a choice.
        """


type Agent = FunctionAgent | ObjectAgent | BatchAgent


class ActionMethod(NamedTuple):
    """The callable through which an agent chooses.

    Attributes:
        function: The agent's `act_batch`, or else its `act`, or else the agent itself. It may be async.
        is_batched: Whether `function` takes a list of observations, and not one observation.
    """

    function: Callable[[Any], Any]
    is_batched: bool


def find_action_method(agent: object, label: str = "the agent") -> ActionMethod:
    """Return the callable through which `agent` chooses.

    Args:
        agent: The user's function, object or class.
        label: How the error message refers to `agent`, such as `agent my_file.py:act`.

    Raises:
        AgentError: `agent` implements none of the protocols.
    """
    act_batch = getattr(agent, "act_batch", None)
    function = act_batch or getattr(agent, "act", agent)
    if not callable(function):
        raise AgentError(f"{label} is neither a function nor an object with act or act_batch")
    return ActionMethod(function, is_batched=bool(act_batch))


def find_talk_method(agent: object) -> ActionMethod | None:
    """Return the agent's `talk_batch`, or else its `talk`, or None if it is silent."""
    talk_batch = getattr(agent, "talk_batch", None)
    function = talk_batch or getattr(agent, "talk", None)
    return ActionMethod(function, is_batched=bool(talk_batch)) if callable(function) else None


def collect_choices(agent: object, observations: list[Observation], *, is_talking: bool = False) -> Iterable[Any]:
    """Call a synchronous agent, and return its choice for each of `observations`: its messages if `is_talking`."""
    if not observations:
        return []
    method = find_talk_method(agent) if is_talking else find_action_method(agent)
    if method is None:
        return [None] * len(observations)
    function, is_batched = method
    if is_batched:
        choices: Iterable[Any] = function(observations)
        return choices
    # `map` would treat a StopIteration from the agent as the end of the iteration.
    return [function(observation) for observation in observations]


def get_agent_name(agent: object) -> str:
    """Return the agent's name: its `agent_name`, the agent itself if it is a string, or else `module:qualname`."""
    name = getattr(agent, "agent_name", agent)
    if isinstance(name, str):
        return name
    definition: Any = agent if hasattr(agent, "__qualname__") else type(agent)
    return f"{definition.__module__}:{definition.__qualname__}"
