"""The configuration that all model agents share: the prompt and the sampling options.

`actors.config.ModelOptions` documents the options for users. This module imports no model library.
"""

import contextlib
import hashlib
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, Self

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from actors.infra.numpy_scalars import convert_numpy_scalars
from actors.protocol.messages import AgentDetails
from speedrun.actions.action import Completion
from speedrun.agents.interface import get_agent_name
from speedrun.config.section import MAX_STEPS
from speedrun.errors import AgentError, wrap_agent_errors
from speedrun.infra.dynamic_import import UserCode
from speedrun.infra.user_code.fingerprints import Fingerprint
from speedrun.infra.validation import find_name
from speedrun.observations.brief_prompt import (
    BRIEF_PROMPT_VERSION,
    DIALOGUE_PROMPT_VERSION,
    build_brief_messages,
    build_dialogue_messages,
)
from speedrun.observations.full_prompt import PROMPT_VERSION
from speedrun.observations.memory import (
    MEMORY_VERSION,
    MODES_WITH_REPLIES,
    MemoryMode,
    Messages,
    extend_last_message,
    iter_prompts,
)
from speedrun.observations.observation import Observation, PromptFunction
from speedrun.planner.forecast import FORECAST_PROMPT_VERSION, build_forecast_messages

# Returns the text of a question that is appended to the prompt of an observation.
type Question = Callable[[Observation], str]

# The default limits on the LLM tokens of a reply, without and with thinking.
REPLY_TOKEN_LIMIT = 256
_THINKING_TOKEN_LIMIT = 4096
# SpeedRun depends on the values of these request fields.
_RESERVED_REQUEST_FIELDS = ("model", "messages", "stream", "n", "max_tokens", "max_completion_tokens")

_Price = Annotated[float, Meta(ge=0, le=1e5)]

# The version that the log records and the function that renders the prompt, by name.
BUILT_IN_PROMPTS: dict[str, tuple[int | str, PromptFunction]] = {
    "full": (PROMPT_VERSION, Observation.messages),
    "brief": (BRIEF_PROMPT_VERSION, build_brief_messages),
    "dialogue": (DIALOGUE_PROMPT_VERSION, build_dialogue_messages),
    "forecast": (FORECAST_PROMPT_VERSION, build_forecast_messages),
}


class PromptRenderer:
    """A callable that converts an observation to chat messages, with a built-in prompt or a user's function.

    Attributes:
        version: The prompt's identifier in the log: a built-in prompt's version, or the name of the user's function.
    """

    def __init__(self, source: str | PromptFunction | None = None) -> None:
        """Select a built-in prompt, or load a user's function.

        Args:
            source: A key of `BUILT_IN_PROMPTS` ("full" by default), a function from an observation to text or chat
                messages, or the name of such a function as `file.py:name` or `module:name`.

        Raises:
            AgentError: `source` is an unknown name, or cannot be imported.
        """
        source = "full" if source is None else source
        self._user_code: UserCode | None = None
        if not isinstance(source, str) or ":" in source:
            self.version: int | str = get_agent_name(source)
            self._user_code = UserCode(source)
            self._render = self._user_code.value
        elif name := find_name(source, BUILT_IN_PROMPTS):
            self.version, self._render = BUILT_IN_PROMPTS[name]
        else:
            names = ", ".join(BUILT_IN_PROMPTS)
            raise AgentError(f"unknown prompt {source!r}; expected {names}, file.py:name or module:name")

    @property
    def fingerprint(self) -> Fingerprint:
        """The fingerprint of the user's code. It is empty for a built-in prompt."""
        return self._user_code.fingerprint if self._user_code else {}

    def __call__(self, observation: Observation) -> Messages:
        """Return the chat messages for `observation`. Plain text becomes one user message.

        Raises:
            AgentError: The function raised, or returned neither text nor a non-empty list of messages.
        """
        with (
            wrap_agent_errors(f"prompt {self.version}"),
            self._user_code.activate() if self._user_code else contextlib.nullcontext(),
        ):
            rendered = self._render(observation)
        return convert_prompt(rendered, f"prompt {self.version} must return")


def convert_prompt(prompt: object, requirement: str) -> Messages:
    """Return text as one user message, or else validate chat messages. `requirement` starts the error message."""
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}]
    try:
        return msgspec.convert(prompt, Annotated[Messages, Meta(min_length=1)])  # type: ignore[no-any-return]
    except msgspec.ValidationError as error:
        raise AgentError(f"{requirement} text or a list of chat messages: {error}") from None


def split_model_url(model_at_url: str) -> tuple[str, str]:
    """Return the model's name and the URL in the `MODEL@URL` of an `openai:` agent, or raise `AgentError`."""
    match = re.fullmatch(r"(.+?)@(https?://[^/].*)", model_at_url, re.IGNORECASE)
    if match is None:
        raise AgentError("write the agent as openai:MODEL@URL, as in openai:my-model@http://localhost:8000/v1")
    return match[1], match[2]


class Prices(Struct, frozen=True, forbid_unknown_fields=True):
    """The price of a million LLM tokens, in any one currency.

    Attributes:
        input: The price of prompt tokens.
        output: The price of completion tokens, including reasoning.
        cached_input: The price of the prompt tokens that the provider read from its cache. The default is `input`.
    """

    input: _Price
    output: _Price
    cached_input: _Price | None = None

    def compute_cost(self, completion: Completion) -> float | None:
        """Return the price of the request of `completion`, or None if it lacks a token count."""
        if completion.prompt_tokens is None or completion.completion_tokens is None:
            return None
        cached_count = 0 if self.cached_input is None else min(completion.cached_tokens or 0, completion.prompt_tokens)
        prompt_cost = (completion.prompt_tokens - cached_count) * self.input + cached_count * (self.cached_input or 0)
        return (prompt_cost + completion.completion_tokens * self.output) / 1e6


class SamplingConfig(Struct, frozen=True, forbid_unknown_fields=True):
    """The validated options of a model agent. None selects the back end's default.

    Attributes:
        temperature: The sampling temperature. 0 decodes greedily.
        max_tokens: The user's limit on the LLM tokens of a reply. `token_limit` applies the default.
        thinking: Whether the model reasons before it answers.
        prompt: The source of a `PromptRenderer`, which validates it.
        concurrency: The maximum number of requests in flight, or of sequences per batch.
        guess: Whether the predictions of an adapter's opponent head are appended to the prompt.
        api_key_env: Maps a host to the name of the environment variable that holds its API key.
        top_p: The probability mass that sampling keeps.
        reasoning_effort: The request field of this name.
        extra_body: Further fields of each request.
        memory: What the model remembers of its episode.
        memory_steps: The maximum number of earlier steps in its memory.
        prices: The prices from which the cost of each reply is computed.
    """

    temperature: Annotated[float, Meta(ge=0, le=100)] = 0.0
    max_tokens: Annotated[int, Meta(ge=1, le=2**20)] | None = None
    thinking: bool | None = None
    prompt: Any = None  # msgspec cannot validate a union with a callable.
    concurrency: Annotated[int, Meta(ge=1, le=4096)] | None = None
    guess: bool = True
    api_key_env: dict[str, str] = {}
    top_p: Annotated[float, Meta(gt=0, le=1)] | None = None
    reasoning_effort: Annotated[str, Meta(pattern="^[a-z]{1,32}$")] | None = None
    extra_body: dict[str, Any] = {}
    memory: MemoryMode = "none"
    memory_steps: Annotated[int, Meta(ge=1, le=MAX_STEPS)] | None = None
    prices: Prices | None = None

    def __post_init__(self) -> None:
        if self.reasoning_effort and self.thinking is not None:
            raise AgentError("reasoning_effort and thinking both control reasoning; set only one")
        if reserved_fields := [name for name in _RESERVED_REQUEST_FIELDS if name in self.extra_body]:
            raise AgentError(f"extra_body cannot set {reserved_fields[0]}, which SpeedRun sends itself")
        try:
            msgspec.json.encode(self.extra_body)
        except TypeError as error:
            raise AgentError(f"extra_body must have only JSON values: {error}") from None
        for host, variable in self.api_key_env.items():
            if not host.strip() or not re.fullmatch(r"[A-Za-z_]\w*", variable, re.ASCII):
                # The message omits the values, because one may be a key that was passed by mistake.
                raise AgentError(
                    "api_key_env takes a host and the name of an environment variable, not a key, "
                    "as in --api-key-env openrouter.ai=OPENROUTER_API_KEY"
                )

    @classmethod
    def from_options(cls, options: Mapping[str, object]) -> Self:
        """Validate the user's `options`, which may contain NumPy scalars.

        Raises:
            AgentError: An option is unknown or invalid.
        """
        try:
            return msgspec.convert(convert_numpy_scalars(options), cls)
        except msgspec.ValidationError as error:
            raise AgentError(f"invalid model option: {error}".replace("$.", "")) from None

    def validate_for_local_model(self) -> None:
        """Raise `AgentError` if an option is set that only a server of the chat completions API has."""
        for name in ("reasoning_effort", "extra_body"):
            if getattr(self, name):
                raise AgentError(f"{name} applies only to openai: agents")

    @property
    def needs_replies(self) -> bool:
        """Whether the model's memory consists of its own earlier replies."""
        return self.memory in MODES_WITH_REPLIES

    def iter_prompts(
        self, observation: Observation, prompt_renderer: PromptRenderer, ask: Question | None
    ) -> Iterator[Messages]:
        """Yield the prompt of `observation` with the model's memory and any question, and then shorter ones."""
        for prompt in iter_prompts(observation, prompt_renderer, self.memory, self.memory_steps):
            yield extend_last_message(prompt, after=ask(observation)) if ask else prompt

    def select_prompt(
        self,
        observation: Observation,
        prompt_renderer: PromptRenderer,
        ask: Question | None,
        fits_context: Callable[[Messages], bool],
    ) -> Messages:
        """Return the first of `iter_prompts` for which `fits_context` is true, or else the last."""
        for prompt in self.iter_prompts(observation, prompt_renderer, ask):
            if self.memory == "none" or fits_context(prompt):
                break
        return prompt

    def attach_usage(self, completion: Completion, prompt: Messages, latency_seconds: float) -> Completion:
        """Return `completion` with its prompt, its latency and, if there are prices, its cost."""
        cost = self.prices and self.prices.compute_cost(completion)
        return replace(completion, prompt=msgspec.json.encode(prompt).decode(), latency=latency_seconds, cost=cost)

    @property
    def token_limit(self) -> int:
        """The maximum number of LLM tokens in a reply: `max_tokens`, or the default for `thinking`."""
        return self.max_tokens or (_THINKING_TOKEN_LIMIT if self.thinking else REPLY_TOKEN_LIMIT)

    def with_reasoning_limit(self) -> Self:
        """Return a copy whose default token limit is that of a model that reasons."""
        return replace(self, max_tokens=self.max_tokens or _THINKING_TOKEN_LIMIT)

    def build_details(self, prompt_renderer: PromptRenderer, *, has_head: bool = False) -> AgentDetails:
        """Return the options that the log records. They include `guess` only if the adapter has an opponent head."""
        details: AgentDetails = {
            "temperature": self.temperature,
            "max_tokens": self.token_limit,
            "thinking": self.thinking,
            "prompt": prompt_renderer.version,
            **prompt_renderer.fingerprint,
        }
        if self.top_p is not None:
            details["top_p"] = self.top_p
        if self.memory != "none":
            details |= {"memory": self.memory, "memory_steps": self.memory_steps, "memory_version": MEMORY_VERSION}
        if self.extra_body:  # A field may hold a credential, so the log has only a hash.
            encoded_fields = msgspec.json.encode(self.extra_body, order="sorted")
            details["extra_body"] = (
                f"{', '.join(sorted(self.extra_body))} {hashlib.sha256(encoded_fields).hexdigest()[:12]}"
            )
        if has_head:
            details["guess"] = self.guess
        return details


def merge_system_message(messages: Messages) -> Messages:
    """Prepend the system message to the first user message, for a model without a system role."""
    system_message, *later_messages = messages
    if system_message.get("role") != "system":
        return messages
    if not later_messages or later_messages[0].get("role") != "user":
        return [system_message | {"role": "user"}, *later_messages]
    user_message, *later_messages = later_messages
    system_content, user_content = system_message["content"], user_message["content"]
    merged_content: str | list[object]
    if isinstance(system_content, str) and isinstance(user_content, str):
        merged_content = f"{system_content}\n\n{user_content}"
    else:
        merged_content = [*_list_content_parts(system_content), *_list_content_parts(user_content)]
    return [user_message | {"content": merged_content}, *later_messages]


def _list_content_parts(content: str | list[object]) -> list[object]:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def draw_sampling_seed(observation: Observation) -> int:
    """Draw a seed from the seat's random stream, so that the run's seed also determines the model's samples."""
    return observation.random.getrandbits(31)
