"""Names the entrants of a study, and keeps their players loaded between its runs."""

import dataclasses
import itertools
import os
from collections.abc import Mapping, Sequence
from typing import TypeGuard, cast

from actors.agents.conditions import load_agents, normalize_agent
from actors.agents.loader import (
    ModelAgent,
    ModelCache,
    build_hello,
    check_conditions,
    check_model_exists,
    load_python_player,
)
from actors.agents.python_player import PythonPlayer
from actors.agents.spec import POOL, REMOTE, is_local_model, is_model_agent
from actors.config import AgentSource, Condition, Entrants, get_source
from actors.evaluation.matchups import Lineup
from actors.protocol.messages import Hello
from actors.runtime.run_plan import SeatAgent
from replay.log.events import MAX_ENTRANTS, Study
from speedrun.agents.interface import get_agent_name
from speedrun.constants import KINDS_BY_NAME, PLANNER
from speedrun.errors import AgentError, SpeedRunError


def is_built_in(agent: object) -> TypeGuard[str]:
    """Return whether `agent` is `REMOTE` or the name of a built-in agent, so that no code is loaded for it."""
    return isinstance(agent, str) and agent in (*KINDS_BY_NAME, PLANNER, REMOTE)


def name_entrants(agents: Entrants, opponents: Mapping[int, AgentSource]) -> dict[str, AgentSource]:
    """Return the normalized agents by their names in the study, followed by the fixed `opponents` in seat order.

    The keys of a mapping are the names. Otherwise, remote agents and repeated names are numbered, as in `hermit 2`.

    Raises:
        SpeedRunError: An agent's name is unknown or is `POOL`, or there are more than `MAX_ENTRANTS` agents.
    """
    if isinstance(agents, os.PathLike) or (isinstance(agents, str) and agents.lower().endswith(".toml")):
        agents = load_agents(agents)
    entrants: dict[str, AgentSource] = {}
    if isinstance(agents, Mapping):
        for key, agent in agents.items():
            agent = normalize_agent(agent, label=str(key))
            entrants[str(key)] = dataclasses.replace(agent, label=str(key)) if isinstance(agent, Condition) else agent
    else:
        for agent in agents if isinstance(agents, list | tuple) else [cast(AgentSource, agents)]:
            _add_entrant(entrants, normalize_agent(agent))
    for seat, opponent in sorted(opponents.items()):
        opponent = normalize_agent(opponent)
        _add_entrant(entrants, opponent, f"{_get_default_name(opponent)} in seat {seat}")
    if POOL in entrants.values():
        raise AgentError(f"{POOL!r} is not an agent, so it cannot enter an evaluation or a tournament")
    if len(entrants) > MAX_ENTRANTS:
        raise SpeedRunError(f"at most {MAX_ENTRANTS} agents can enter, not {len(entrants)}")
    return entrants


def _get_default_name(agent: AgentSource) -> str:
    return agent.label if isinstance(agent, Condition) else get_agent_name(agent)


def _add_entrant(entrants: dict[str, AgentSource], agent: AgentSource, name: str | None = None) -> None:
    """Add `agent` under the first unused one of `name`, `name 2` and so on."""
    name = name or _get_default_name(agent)
    numbered_names = (f"{name} {number}" for number in itertools.count(1 if name == REMOTE else 2))
    candidates = numbered_names if name == REMOTE else itertools.chain([name], numbered_names)
    entrants[next(candidate for candidate in candidates if candidate not in entrants)] = agent


def resolve_resumed_entrants(study: Study, requested_entrants: Mapping[str, AgentSource]) -> dict[str, AgentSource]:
    """Return all entrants of a resumed study by name, in the logged order.

    Built-in and remote entrants are restored from the log. Any other must be in `requested_entrants`, because a name in
    a log is never imported.

    Raises:
        SpeedRunError: A requested entrant is not in the study or is a different agent, or a required one is missing.
    """
    for name in requested_entrants:
        if name not in study.entrants:
            raise SpeedRunError(f"{name} is not among the agents to resume: {', '.join(study.entrants)}")
    entrants: dict[str, AgentSource] = {}
    for name, logged_built_in in zip(study.entrants, study.built_in, strict=True):
        if name in requested_entrants:
            entrants[name] = requested_entrants[name]
        elif is_built_in(logged_built_in):
            entrants[name] = logged_built_in
        else:
            raise SpeedRunError(f"name {name} again to resume, because only built-in agents are restored from a log")
        requested_built_in = entrants[name] if is_built_in(entrants[name]) else None
        if requested_built_in != logged_built_in:
            logged_text = logged_built_in or "not a built-in agent"
            raise SpeedRunError(f"entrant {name} was {logged_text}, and cannot be resumed with a different agent")
    return entrants


class EntrantRegistry:
    """Loads each entrant once for all runs of a study. The constructor and `load_lineup` block while models load.

    Attributes:
        model_cache: The loaded models of the entrants and of the pools.
    """

    def __init__(
        self,
        agents: Sequence[AgentSource],
        pool_agents: Sequence[AgentSource],
        model_options: Mapping[str, object],
        *,
        one_model_at_a_time: bool,
    ) -> None:
        """Load every entrant except the weights of local models, so that errors are raised before any run starts.

        Args:
            agents: The normalized agent of each entrant.
            pool_agents: The results of `list_pool_agents` for the study's pools.
            model_options: The options of model agents; see `ModelOptions`.
            one_model_at_a_time: Whether other local models are unloaded before a line-up's local model is loaded.
        """
        self._agents = agents
        self._pool_agents = pool_agents
        self._one_model_at_a_time = one_model_at_a_time
        self.model_cache = ModelCache(dict(model_options))
        # An entrant that has several seats in one line-up needs one instance for each.
        self._players_by_instance: dict[tuple[int, int], PythonPlayer] = {}
        check_conditions([*agents, *pool_agents], model_options)
        for entrant, agent in enumerate(agents):
            if not is_model_agent(agent):
                self._load_entrant(entrant, instance_index=0)
        for agent in filter(is_model_agent, [*agents, *pool_agents]):
            if is_local_model(agent):
                check_model_exists(get_source(agent))
            else:
                self.model_cache.get_or_load(agent)

    def list_hellos(self) -> dict[int, Hello]:
        """Return, by entrant index, the `Hello` message of each entrant that is loaded from a user's code."""
        return {
            entrant: build_hello(player, self._agents[entrant], "")
            for (entrant, _), player in self._players_by_instance.items()
        }

    def list_stateful_entrants(self) -> list[int]:
        """Return the index of each entrant that is loaded from a user's code and may keep state between its calls."""
        return [entrant for (entrant, _), player in self._players_by_instance.items() if not player.is_stateless]

    def load_lineup(self, lineup: Lineup) -> list[SeatAgent]:
        """Return the agent of each seat of `lineup`, loading those that are not loaded yet."""
        if self._one_model_at_a_time:
            seated_agents = [self._agents[entrant] for entrant in lineup if entrant is not None]
            if any(map(is_local_model, seated_agents)):
                self.model_cache.unload_local_models(keep=[*seated_agents, *self._pool_agents])
        return [
            POOL if entrant is None else self._load_entrant(entrant, instance_index=lineup[:seat].count(entrant))
            for seat, entrant in enumerate(lineup)
        ]

    def load_model(self, entrant: int) -> ModelAgent:
        """Return the model of `entrant`, which must be a language model."""
        self.load_lineup((entrant,))
        return self.model_cache.get_or_load(self._agents[entrant])

    def _load_entrant(self, entrant: int, instance_index: int) -> SeatAgent:
        agent = self._agents[entrant]
        if is_built_in(get_source(agent)):
            return agent
        loaded_agent: SeatAgent
        if is_model_agent(agent):
            loaded_agent = self.model_cache.get_or_load(agent)
        else:
            if (entrant, instance_index) not in self._players_by_instance:
                self._players_by_instance[entrant, instance_index] = load_python_player(get_source(agent))
            loaded_agent = self._players_by_instance[entrant, instance_index]
        return dataclasses.replace(agent, agent=loaded_agent) if isinstance(agent, Condition) else loaded_agent
