"""Reads agents files, in which each table is a condition: an agent with a label and its own options."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta

from actors.agents.spec import POOL, REMOTE, normalize_agent_name, parse_agent_spec
from actors.backends.config import BUILT_IN_PROMPTS, SamplingConfig, split_model_url
from actors.config import AgentSource, Condition
from speedrun.agents.interface import get_agent_name
from speedrun.config.toml_loader import convert_config, merge_overrides, read_toml, wrap_config_errors
from speedrun.constants import Backend
from speedrun.errors import AgentError, SpeedRunError
from speedrun.infra.user_files import resolve_user_path, split_label_reference
from speedrun.infra.validation import find_name, format_suggestion

_MAX_LABEL_LENGTH = 200


class _ConditionTable(SamplingConfig, frozen=True, kw_only=True):
    """The keys of a table, apart from `agent`."""

    engine: Annotated[dict[str, Any], Meta(max_length=200)] | None = None


def load_agents(path: str | os.PathLike[str]) -> dict[str, Condition]:
    """Read an agents file, and check the keys and values of every table.

    Args:
        path: A TOML file. A relative path in it is resolved against its directory.

    Returns:
        The condition of each table by its label, in the order of the file.

    Raises:
        AgentError: The file cannot be read, or a table is invalid. The message names the table and the key.
    """
    path = Path(path).expanduser()
    try:
        with wrap_config_errors(path, AgentError):
            tables = list(_iter_tables(read_toml(path), path))
    except FileNotFoundError:
        raise AgentError(f"no agents file {path}") from None
    if not tables:
        raise AgentError(f'{path} has no table; write one per agent, as in [baseline] and then agent = "hermit"')
    conditions = {}
    for label, table in tables:
        if label in conditions:
            raise AgentError(f"{path}: the label {label} is defined twice")
        conditions[label] = build_condition(label, table, path)
    return conditions


def _iter_tables(document: Mapping[str, Any], path: Path, prefix: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each label and its table. TOML reads a label such as `gpt-4.1` as nested tables, which are joined again."""
    for key, table in document.items():
        if not isinstance(table, dict):
            raise AgentError(f"{path}: {key} must be inside a table, such as [baseline]; each table is one agent")
        nested_tables = {
            name: value
            for name, value in table.items()
            if _contains_agent(value) and not find_name(name, _ConditionTable.__struct_fields__)
        }
        own_values = {name: value for name, value in table.items() if name not in nested_tables}
        if own_values or not nested_tables:
            yield prefix + key, own_values
        yield from _iter_tables(nested_tables, path, f"{prefix}{key}.")


def _contains_agent(value: object) -> bool:
    return isinstance(value, dict) and bool(find_name("agent", value) or any(map(_contains_agent, value.values())))


def build_condition(label: str, table: Mapping[str, Any], path: Path | None = None) -> Condition:
    """Validate one table, without importing or contacting its agent. `path` is its file, if it has one.

    Raises:
        AgentError: The label, a key or a value is invalid.
    """
    origin = f"{path}: [{label}]" if path else f"[{label}]"
    with prefix_errors(origin):
        if not label.strip() or len(label) > _MAX_LABEL_LENGTH or find_name(label, (POOL, REMOTE)):
            raise AgentError(f"a label must have 1 to {_MAX_LABEL_LENGTH} characters, and be neither pool nor remote")
        values = dict(table)
        agent = values.pop(find_name("agent", values) or "agent", None)
        if agent is None:
            raise AgentError('the key agent is missing, as in agent = "openai:MODEL@URL"')
        with prefix_errors("agent"):
            agent = _normalize_table_agent(agent, path)
        options = _convert_options(values, agent, path)
    return Condition(label, agent, options, origin)


@contextlib.contextmanager
def prefix_errors(prefix: str) -> Iterator[None]:
    """Put `prefix` at the start of the message of a `SpeedRunError`."""
    try:
        yield
    except SpeedRunError as error:
        error.args = (f"{prefix}: {error}",)
        raise


def _normalize_table_agent(agent: Any, path: Path | None) -> Any:
    if not isinstance(agent, str):
        if path:
            raise AgentError(f"expected a string, not {type(agent).__name__}")
        return agent
    name = normalize_agent_name(agent)
    if name == POOL or split_label_reference(name):
        raise AgentError(f"{name!r} is not an agent that a table can name")
    return _resolve_reference(name, path)


def _resolve_reference(reference: str, path: Path | None) -> str:
    """Return an agent or a prompt with its file or directory relative to the agents file at `path`."""
    spec = parse_agent_spec(reference)
    if path is None or (relative_path := spec.file_path or (spec.model if spec.is_local_model else None)) is None:
        return reference
    resolved_path = resolve_user_path(relative_path, path.parent)
    return spec.replace_path(str(resolved_path)) if spec.file_path or resolved_path.is_dir() else reference


def _convert_options(values: dict[str, Any], agent: object, path: Path | None) -> dict[str, Any]:
    spec = parse_agent_spec(agent if isinstance(agent, str) else "")
    if spec.backend is Backend.OPENAI:
        with prefix_errors("agent"):
            _, url = split_model_url(spec.model)
        key = find_name("api_key_env", values)
        if key and isinstance(values[key], str):
            values[key] = {url: values[key]}
    with wrap_config_errors(None, AgentError):
        options = merge_overrides(_ConditionTable, {}, values)
        if options and not spec.is_model:
            raise AgentError(f"{next(iter(options))} applies only to hf:, vllm: and openai: agents")
        config = convert_config(options, _ConditionTable)
    if "engine" in options and spec.backend is not Backend.VLLM:
        raise AgentError("engine applies only to vllm: agents")
    if spec.is_local_model:
        config.validate_for_local_model()
    prompt = config.prompt
    if isinstance(prompt, str) and ":" in prompt:
        options["prompt"] = _resolve_reference(prompt, path)
    elif not (prompt is None or callable(prompt) or find_name(str(prompt), BUILT_IN_PROMPTS)):
        suggestion = format_suggestion(str(prompt), BUILT_IN_PROMPTS)
        raise AgentError(f"prompt: unknown value {prompt!r}; {suggestion} (write your own as file.py:name)")
    return options


def select_condition(conditions: Mapping[str, Condition], label: str, path: object) -> Condition:
    """Return the condition with `label`, out of those of the file at `path`.

    Raises:
        AgentError: There is no such label.
    """
    if (known_label := label if label in conditions else find_name(label, conditions)) is None:
        raise AgentError(f"{path} has no table [{label}]; {format_suggestion(label, conditions)}")
    return conditions[known_label]


def normalize_agent(agent: AgentSource, label: str | None = None) -> AgentSource:
    """Return a table or a `file.toml:label` as a `Condition`, a name in its standard spelling, and an object unchanged.

    Args:
        agent: An agent as the user specified it.
        label: The label of a table. The default is the name of its agent.

    Raises:
        AgentError: `agent` is an unknown name, or an invalid table.
    """
    if isinstance(agent, str):
        if not (reference := split_label_reference(agent.strip())):
            return normalize_agent_name(agent)
        agent = select_condition(load_agents(reference[0]), reference[1], reference[0])
    elif type(agent) is dict:
        agent = build_condition(label or get_agent_name(agent.get("agent", "agent"))[-_MAX_LABEL_LENGTH:], agent)
    # A remote agent names itself and has its own options.
    return REMOTE if isinstance(agent, Condition) and agent.agent == REMOTE else agent
