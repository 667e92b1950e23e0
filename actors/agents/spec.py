"""Parses agent strings, such as `hermit`, `agents.py:act` and `hf:MODEL`, without importing anything that they name.

Plans, shards and logs store an agent as its string. `parse_agent_spec` is the only code that splits such a string.
"""

from dataclasses import dataclass

from actors.config import get_source
from speedrun.constants import KINDS_BY_NAME, PLANNER, Backend, is_model_name
from speedrun.errors import AgentError
from speedrun.infra.user_files import split_file_reference, split_label_reference
from speedrun.infra.validation import find_name, format_suggestion

POOL = "pool"  # The seat is filled by an opponent that the dealer samples from the run's pool.
REMOTE = "remote"  # The seat is filled by an agent that joins with an invite.


@dataclass(frozen=True)
class AgentSpec:
    """The parts of an agent string.

    Attributes:
        name: The unmodified string, which is the agent's name in the log.
        backend: The back end of `hf:`, `vllm:` and `openai:` agents, otherwise None.
        model: The text after the back end's prefix: a Hub name, a directory or `MODEL@URL`. Empty for other agents.
        file_path: The path in `file.py:name` or `file.toml:label`, otherwise None.
    """

    name: str
    backend: Backend | None = None
    model: str = ""
    file_path: str | None = None

    @property
    def is_model(self) -> bool:
        """Whether the agent is a language model."""
        return self.backend is not None

    @property
    def is_local_model(self) -> bool:
        """Whether the agent is a language model whose weights are loaded on this machine."""
        return self.backend in (Backend.TRANSFORMERS, Backend.VLLM)

    def replace_path(self, path: str) -> str:
        """Return `name` with `path` substituted for its `file_path` or its `model`."""
        if self.file_path is not None:
            return path + self.name.removeprefix(self.file_path)
        return self.name.removesuffix(self.model) + path


def parse_agent_spec(name: str) -> AgentSpec:
    """Split an agent string into its parts. Any string is accepted; `normalize_agent_name` checks it."""
    prefix, _, model = name.partition(":")
    if is_model_name(name):
        return AgentSpec(name, backend=Backend(prefix.lower()), model=model)
    if file_reference := split_label_reference(name) or split_file_reference(name):
        return AgentSpec(name, file_path=file_reference[0])
    return AgentSpec(name)


def normalize_agent_name(agent: str) -> str:
    """Return a built-in agent's name in its standard spelling, and another string stripped.

    Raises:
        AgentError: `agent` has no colon and is not the name of a built-in agent.
    """
    name = agent.strip()
    if ":" in name:
        return name
    if built_in_name := find_name(name, [*KINDS_BY_NAME, PLANNER, POOL, REMOTE]):
        return built_in_name
    if name.endswith(".py"):
        raise AgentError(f"agent {name!r} names only a file; add the function or class, as in {name}:act")
    if name.lower().endswith(".toml"):
        raise AgentError(f"agent {name!r} names only a file; add a label, as in {name}:LABEL, or pass it as --agents")
    suggestion = format_suggestion(name, [*KINDS_BY_NAME, PLANNER])
    other_forms = "file.py:name, module:name, hf:MODEL, vllm:MODEL or openai:MODEL@URL"
    raise AgentError(f"unknown agent {name!r}; {suggestion} (other agents are written {other_forms})")


def find_agent_spec(agent: object) -> AgentSpec:
    """Return the parts of the string of `agent`, which may be in a `Condition`. An object has an empty name."""
    source = get_source(agent)
    return parse_agent_spec(source if isinstance(source, str) else "")


def is_model_agent(agent: object) -> bool:
    """Return whether `agent` names a language model."""
    return find_agent_spec(agent).is_model


def is_local_model(agent: object) -> bool:
    """Return whether `agent` names a language model whose weights are loaded on this machine."""
    return find_agent_spec(agent).is_local_model
