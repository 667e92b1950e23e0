"""Loads agents and language models, and caches loaded models.

A back end is imported only when one of its models is loaded, because PyTorch and vLLM are optional and slow to import.
"""

import dataclasses
import inspect
import threading
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from actors.agents.conditions import normalize_agent, prefix_errors
from actors.agents.players import PlanningPlayer, Player, ScriptedPlayer
from actors.agents.pool_player import MixedPoolPlayer
from actors.agents.python_player import PythonPlayer
from actors.agents.spec import (
    POOL,
    REMOTE,
    AgentSpec,
    find_agent_spec,
    is_local_model,
    is_model_agent,
    parse_agent_spec,
)
from actors.backends.config import PromptRenderer, Question, SamplingConfig, split_model_url
from actors.config import AgentSource, Condition, get_source
from actors.infra.async_bridge import run_in_thread
from actors.protocol.messages import Hello
from replay.log.events import AGENT_SOURCE_KEY
from speedrun.actions.action import Completion
from speedrun.agents.custom_opponents import is_code_opponent
from speedrun.agents.interface import get_agent_name
from speedrun.constants import KINDS_BY_NAME, PLANNER, Backend
from speedrun.errors import AgentError, wrap_agent_errors
from speedrun.infra.dynamic_import import IMPORT_LOCK, UserCode
from speedrun.infra.user_files import find_user_file
from speedrun.infra.validation import require_extra
from speedrun.observations.memory import Messages
from speedrun.observations.observation import Observation

if TYPE_CHECKING:
    from actors.backends.openai_agent import OpenAIAgent
    from actors.backends.transformers_agent import HuggingFaceAgent
    from actors.backends.vllm_agent import VLLMAgent
    from actors.backends.vllm_api.client import VLLMClient

type LocalModelAgent = HuggingFaceAgent | VLLMAgent
type ModelAgent = LocalModelAgent | OpenAIAgent


def load_player(
    agent: object,
    model_options: Mapping[str, object],
    custom_opponents: Sequence[str] = (),
    model_cache: ModelCache | None = None,
) -> Player:
    """Create the player of one seat. This blocks while user code is imported or a model is loaded.

    Args:
        agent: A normalized agent, or an already loaded `PythonPlayer`, which may be in a `Condition`.
        model_options: The options of a model agent; see `ModelOptions`.
        custom_opponents: The names of the pool's custom opponents. They are used only if `agent` is `POOL`.
        model_cache: The cache of the models, which has its own options. By default each model is loaded anew.

    Raises:
        AgentError: The agent cannot be imported, raises an exception, or does not implement the agent interface.
        ModelError: The model cannot be loaded.
    """
    source = get_source(agent)
    if isinstance(source, PythonPlayer):
        return source
    if not isinstance(source, str):
        return load_python_player(source)
    if source in KINDS_BY_NAME:
        return ScriptedPlayer(source, KINDS_BY_NAME[source])
    if source == PLANNER:
        return PlanningPlayer(PLANNER)
    model_cache = model_cache or ModelCache(model_options)
    if source == POOL:
        opponents = list_pool_agents(custom_opponents)
        players = {name: load_player(opponent, {}, (), model_cache) for name, opponent in opponents.items()}
        return MixedPoolPlayer(custom_opponents, players) if custom_opponents else ScriptedPlayer(POOL, None)
    return load_python_player(model_cache.get_or_load(agent) if is_model_agent(source) else source)


def list_pool_agents(custom_opponents: Iterable[str]) -> dict[str, AgentSource]:
    """Return, by name, the normalized agent of each of `custom_opponents` that is not directly a user's code."""
    agents = {name: normalize_agent(name) for name in custom_opponents if not is_code_opponent(name)}
    if REMOTE in agents.values():
        raise AgentError("a pool cannot contain a remote agent; assign it to a seat instead")
    return agents


def build_hello(player: Player, agent: object, token: str) -> Hello:
    """Return the `Hello` of `player`, which was loaded from `agent`. A condition's label becomes its name."""
    hello = player.build_hello(token)
    if not isinstance(agent, Condition) or agent.label == hello.agent:
        return hello
    return replace(hello, agent=agent.label, details={AGENT_SOURCE_KEY: hello.agent} | hello.details)


def check_conditions(
    agents: Iterable[object], model_options: Mapping[str, object], *, on_cluster: bool = False
) -> None:
    """Check the files, the prompt and the key of each condition among `agents`, without a request to any server.

    With `on_cluster`, the keys and the models are not checked, because only the nodes need them.

    Raises:
        SpeedRunError: A condition is invalid. The message names its table.
    """
    for condition in agents:
        if not isinstance(condition, Condition):
            continue
        spec = find_agent_spec(condition)
        with prefix_errors(condition.origin or f"[{condition.label}]"):
            if spec.file_path:
                with prefix_errors("agent"):
                    find_user_file(spec.file_path)
            if not spec.is_model:
                continue
            options = {**model_options, **condition.options}
            config = SamplingConfig.from_options({key: value for key, value in options.items() if key != "engine"})
            with prefix_errors("prompt"):
                PromptRenderer(config.prompt)
            if on_cluster:
                continue
            if spec.is_local_model:
                with prefix_errors("agent"):
                    check_model_exists(spec.name)
            else:
                from actors.backends.openai_api.endpoint import ApiEndpoint

                ApiEndpoint(split_model_url(spec.model)[1], config.api_key_env)


def load_model_once(agent: AgentSource, model_options: Mapping[str, object]) -> AgentSource:
    """Check the normalized `agent`, and return it with its language model loaded, for a caller that plays many runs."""
    check_conditions([agent], model_options)
    if not is_model_agent(agent):
        return agent
    model = ModelCache(model_options).get_or_load(agent)
    return dataclasses.replace(agent, agent=model) if isinstance(agent, Condition) else model


def load_python_player(agent: object) -> PythonPlayer:
    """Create the player of a function, a class, an object, a `file.py:name` or a `module:name`.

    Raises:
        AgentError: The agent cannot be imported, raises an exception, or does not implement the agent interface.
    """
    name = get_agent_name(agent)
    with wrap_agent_errors(name):
        return PythonPlayer(name, UserCode(agent))


def load_model(name: str, options: Mapping[str, object]) -> ModelAgent:
    """Load the `hf:`, `vllm:` or `openai:` agent `name` with `options`, which are described in `ModelOptions`.

    Raises:
        SpeedRunError: The back end's extra is not installed, an option is invalid, or the model cannot be loaded.
    """
    spec = parse_agent_spec(name)
    if spec.backend is not Backend.OPENAI:
        return load_local_model(name, options)
    with IMPORT_LOCK, wrap_agent_errors(f"{spec.backend}:"):
        from actors.backends.openai_agent import OpenAIAgent

        return OpenAIAgent(spec.model, **options)


def load_local_model(name: str, options: Mapping[str, object]) -> LocalModelAgent:
    """Load an `hf:` or `vllm:` agent. This is `load_model` with a narrower return type."""
    spec = parse_agent_spec(name)
    _require_backend_extra(spec)
    with IMPORT_LOCK, wrap_agent_errors(f"{spec.backend}:"):
        if spec.backend is Backend.VLLM:
            from actors.backends.vllm_agent import VLLMAgent

            return VLLMAgent(spec.model, **options)
        from actors.backends.transformers_agent import HuggingFaceAgent

        return HuggingFaceAgent(spec.model, **options)


def load_served_model(model_name: str, client: VLLMClient, options: Mapping[str, object]) -> VLLMAgent:
    """Load a `vllm:` agent for `model_name` on the running server of `client`. vLLM need not be installed."""
    with IMPORT_LOCK, wrap_agent_errors(f"{Backend.VLLM}:"):
        from actors.backends.vllm_agent import VLLMAgent

        return VLLMAgent(model_name, engine=client, **options)


async def complete_prompts(model: ModelAgent, prompts: Sequence[Messages], seeds: Sequence[int]) -> list[Completion]:
    """Return the reply of `model` to each of `prompts`, without blocking the event loop."""
    return await _call_model(model.complete_batch, prompts, seeds)


async def ask_model(model: ModelAgent, observations: Sequence[Observation], ask: Question) -> list[Completion]:
    """Return the reply of `model` to the question about each of `observations`, without blocking the event loop."""
    return await _call_model(model.act_batch, observations, ask)


async def _call_model(method: Callable[..., Any], *arguments: object) -> list[Completion]:
    return list(
        await (method(*arguments) if inspect.iscoroutinefunction(method) else run_in_thread(method, *arguments))
    )


def check_model_exists(name: str) -> None:
    """Resolve the `hf:` or `vllm:` agent `name` to a model without loading its weights.

    Raises:
        SpeedRunError: The back end's extra is not installed, or the model does not exist.
    """
    spec = parse_agent_spec(name)
    _require_backend_extra(spec)
    with IMPORT_LOCK, wrap_agent_errors(f"{spec.backend}:"):
        from actors.backends.model_source import ModelSource

        ModelSource.resolve(spec.model)


def _require_backend_extra(spec: AgentSpec) -> None:
    assert spec.is_local_model, f"{spec.name!r} is not an hf: or vllm: agent"
    if spec.backend is Backend.VLLM:
        require_extra("vllm", "the vllm: agent", "vllm")
    else:
        require_extra("train", "the hf: agent", "torch", "transformers", "peft")


class ModelCache:
    """Loads each model agent once, so that seats and runs that name the same model or condition share it."""

    def __init__(self, options: Mapping[str, object]) -> None:
        """Create an empty cache. `options` apply wherever a condition does not replace them; see `ModelOptions`."""
        self._options = options
        self._lock = threading.Lock()
        self._local_models: dict[object, LocalModelAgent] = {}
        self._api_models: dict[object, ModelAgent] = {}

    def get_or_load(self, agent: object) -> ModelAgent:
        """Return the model of a name or a condition. The first call blocks in `load_model`, and raises its errors."""
        name = get_source(agent)
        options = {**self._options, **(agent.options if isinstance(agent, Condition) else {})}
        with self._lock:
            if is_local_model(name):
                if agent not in self._local_models:
                    self._local_models[agent] = load_local_model(name, options)
                return self._local_models[agent]
            if agent not in self._api_models:
                self._api_models[agent] = load_model(name, options)
            return self._api_models[agent]

    def unload_local_models(self, *, keep: Collection[object]) -> None:
        """Free the weights of every cached `hf:` and `vllm:` agent, except those that an agent in `keep` can share."""

        def get_weights_key(agent: object) -> object:
            return get_source(agent), agent.options.get("engine") if isinstance(agent, Condition) else None

        kept_keys = list(map(get_weights_key, keep))
        if unused_agents := [agent for agent in self._local_models if get_weights_key(agent) not in kept_keys]:
            from actors.backends.weights import unload_agents

            unload_agents(map(self._local_models.pop, unused_agents))
