"""Defines the flags of language model agents, which correspond to the keys of `ModelOptions`."""

from dataclasses import asdict, dataclass
from typing import Annotated, cast

from cyclopts import Parameter

from actors.config import ModelOptions
from speedrun.errors import SpeedRunError
from speedrun.observations.memory import MemoryMode


@Parameter(name="*", group="Language models")
@dataclass(kw_only=True)
class ModelFlags:
    """The flags of `hf:`, `vllm:` and `openai:` agents. None leaves the choice to the back end or the adapter."""

    temperature: float | None = None
    """The sampling temperature. The default, 0, always selects the most probable LLM token. It is not sent to an
    openai: model that rejects it."""
    top_p: float | None = None
    """The probability mass of the most probable LLM tokens that sampling keeps. The default keeps all."""
    reasoning_effort: str | None = None
    """The reasoning effort of openai: models, such as low or high."""
    memory: MemoryMode | None = None
    """What a model remembers of its episode: history shows it the recent steps, conversation its earlier prompts and
    replies, and scratchpad its own notes. The default is none."""
    memory_steps: int | None = None
    """The maximum number of earlier steps in the history (20 by default) or in the conversation (all)."""
    max_tokens: int | None = None
    """The maximum number of LLM tokens in a reply. The default is 256, or 4,096 with --thinking, or 16,384 for an
    openai: model that reasons."""
    thinking: Annotated[bool | None, Parameter(negative="--no-thinking")] = None
    """Let the model reason before it answers. By default, hf: and vllm: models reason only if their adapter was trained
    to, and an openai: server keeps its own default."""
    prompt: str | None = None
    """The prompt: full, brief, dialogue, forecast, or your own function from an observation to text or chat messages,
    written file.py:name or module:name. The default is the prompt that the adapter was trained on, or full."""
    guess: Annotated[bool | None, Parameter(negative="--no-guess")] = None
    """Append the predictions of an adapter's opponent head to the prompt. This is on by default for an adapter that has
    such a head."""
    concurrency: int | None = None
    """The maximum number of concurrent requests to an openai: server (16 by default), or of sequences per batch for hf:
    (32 on a CPU, 128 on a GPU) and vllm: (512)."""
    api_key_env: Annotated[list[str] | None, Parameter(negative=())] = None
    """Send the API key in an environment variable to one openai: host, written HOST=VARIABLE. Repeat the flag for each
    host. OPENAI_API_KEY is sent only to OpenAI and to OPENAI_BASE_URL."""


def build_model_options(flags: ModelFlags | None) -> ModelOptions:
    """Return the `model=` keyword that has only those of `flags` that the user has set.

    Raises:
        SpeedRunError: `--api-key-env` names a host twice.
    """
    if flags is None:
        return {}
    options = cast(ModelOptions, {name: value for name, value in asdict(flags).items() if value is not None})
    if flags.api_key_env is not None:
        options["api_key_env"] = _parse_key_variables(flags.api_key_env)
    return options


def _parse_key_variables(assignments: list[str]) -> dict[str, str]:
    """Parse `HOST=VARIABLE` values. `SamplingConfig` validates the hosts and the variables."""
    variables_by_host = {}
    for assignment in assignments:
        host, _, variable = (part.strip() for part in assignment.partition("="))
        if host in variables_by_host:  # The value is not printed, because it may be a key that was passed by mistake.
            raise SpeedRunError("--api-key-env names one host twice; pass one variable for each host")
        variables_by_host[host] = variable
    return variables_by_host
