"""Finds the request fields that a model accepts, by probing it before the first step.

Only the server's rejections and the presence of reasoning affect the result, so a resumed run finds the same fields.
"""

import dataclasses
import re

import openai

from actors.backends.config import REPLY_TOKEN_LIMIT, SamplingConfig, merge_system_message
from actors.backends.openai_api.client import ChatClient, RejectedRequestError
from actors.backends.openai_api.providers import GENERIC, Parameters, Provider, find_provider_by_fingerprint
from actors.backends.openai_api.responses import ChatResult
from actors.infra.diagnostics import diagnostics
from actors.protocol.messages import AgentDetails
from speedrun.observations.memory import Messages

REASONING_TOKEN_LIMIT = 16_384
PROBE_MESSAGES = [
    {"role": "system", "content": "Reply with one number and nothing else."},
    {"role": "user", "content": "What is 17 + 26?"},
]
_SYSTEM_ROLE_ERROR = re.compile(
    r"system (?:role|message|prompt|instruction)|support 'system'|developer instruction|roles must alternate", re.I
)
_THINKING_ERROR = re.compile("think|reasoning|chat_template_kwargs", re.I)
_LIMIT_SIZE_ERROR = re.compile(
    r"context (?:length|window)|(?:max_\w*tokens|output tokens)\b.*(?:too large|greater than|less than|exceed|>)",
    re.I | re.DOTALL,
)


@dataclasses.dataclass(kw_only=True)
class RequestFormat:
    """The fields of every request of a run, apart from its prompt and its seed.

    Attributes:
        temperature: The sampling temperature, or None if it is not sent.
        token_limit_name: The name of the field that holds `token_limit`.
        token_limit: The maximum number of LLM tokens in a reply, including reasoning.
        thinking_parameters: The fields that enable or disable reasoning.
        overrides: Neutral values that replace the server's sampling and penalty defaults.
        user_parameters: The fields that the user has set, which replace any others.
        accepts_seed: Whether the server accepts the `seed` field.
        has_system_role: Whether the model accepts a system message.
        starts_in_reasoning: Whether the chat template opens `<think>` and the server leaves the reasoning in `content`.
    """

    temperature: float | None
    token_limit_name: str
    token_limit: int
    thinking_parameters: Parameters
    overrides: Parameters
    user_parameters: Parameters
    accepts_seed: bool
    has_system_role: bool = True
    starts_in_reasoning: bool = False

    @property
    def is_sampled(self) -> bool:
        """Whether replies are sampled, which they also are at the provider's default temperature."""
        return self.temperature != 0

    def build_parameters(self, seed: int) -> Parameters:
        """Return all fields of a request except the model and the messages."""
        parameters: dict[str, object] = {}
        if self.temperature is not None:
            parameters["temperature"] = self.temperature
        parameters[self.token_limit_name] = self.token_limit
        parameters.update(self.thinking_parameters)
        parameters.update(self.overrides)
        if self.is_sampled and self.accepts_seed:
            parameters["seed"] = seed
        return parameters | dict(self.user_parameters)

    def build_details(self) -> AgentDetails:
        """Return the fields for the log, with nested names flattened. A temperature of None was not sent."""
        details: AgentDetails = {"temperature": self.temperature, "max_tokens": self.token_limit, **self.overrides}
        for name, value in self.thinking_parameters.items():
            if isinstance(value, dict):
                details |= {f"{name}.{key}": item for key, item in value.items()}
            else:
                details[name] = value
        if "reasoning_effort" in self.user_parameters:
            details["reasoning_effort"] = str(self.user_parameters["reasoning_effort"])
        if self.is_sampled and not self.accepts_seed:
            details["seed"] = False
        if not self.has_system_role:
            details["system_role"] = False
        return details

    async def send(
        self, client: ChatClient, connection: openai.AsyncOpenAI, messages: Messages, seed: int
    ) -> ChatResult:
        """Request a completion of `messages` in this format. `ChatClient.complete` lists the errors."""
        parameters = self.build_parameters(seed)
        return await client.complete(connection, self.adapt_messages(messages), parameters, self.token_limit)

    def adapt_messages(self, messages: Messages) -> Messages:
        """Return `messages` as they are sent."""
        return messages if self.has_system_role else merge_system_message(messages)


class Negotiation:
    """The search for a `RequestFormat` that the model accepts.

    A default that the model rejects is changed. An option that the user set is sent, or the negotiation fails.
    """

    def __init__(
        self, client: ChatClient, provider: Provider, config: SamplingConfig, *, is_temperature_explicit: bool
    ) -> None:
        self._client = client
        self._config = config
        self._is_temperature_explicit = is_temperature_explicit
        self._rejected_names: set[str] = set()
        self._is_limit_rejected = False
        self._thinking_error_suffix = ""
        named_parameters = {"top_p": config.top_p, "reasoning_effort": config.reasoning_effort}
        self._format = RequestFormat(
            user_parameters={name: value for name, value in named_parameters.items() if value} | config.extra_body,
            temperature=config.temperature,
            token_limit_name=provider.token_limit_name,
            token_limit=config.max_tokens or REPLY_TOKEN_LIMIT,
            thinking_parameters={},
            overrides={},
            accepts_seed=provider.accepts_seed,
        )
        self._set_provider(provider)

    async def find_format(self) -> RequestFormat:
        """Probe until the model accepts a request and its reply requires no change of the fields.

        Raises:
            ModelError: The model rejects an explicit option or every format, or the server fails.
        """
        async with self._client.open_connection() as connection:
            needs_probe = True
            while needs_probe:
                self._update_format()
                try:
                    result = await self._format.send(self._client, connection, PROBE_MESSAGES, seed=0)
                except RejectedRequestError as rejection:
                    self._adapt_to_rejection(rejection)
                else:
                    needs_probe = self._adapt_to_result(result)
        text = result.completion.text
        self._format.starts_in_reasoning = "</think>" in text and "<think>" not in text
        if self._format.temperature is None:
            diagnostics.warning("the model accepts no temperature, so it samples at its provider's default")
        return self._format

    def _set_provider(self, provider: Provider) -> None:
        self._provider = provider
        thinking = self._config.thinking
        alternatives = provider.thinking_on if thinking else provider.thinking_off
        self._thinking_alternatives: list[Parameters] = [{}] if thinking is None else list(alternatives)

    def _try_next_thinking_alternative(self) -> None:
        self._thinking_alternatives.pop(0)
        if not self._thinking_alternatives:
            action, flag = ("enabled", "--thinking") if self._config.thinking else ("disabled", "--no-thinking")
            message = f"this model's reasoning cannot be {action}; omit {flag}{self._thinking_error_suffix}"
            raise self._client.build_error(message) from None
        # Try the temperature again, because whether it is accepted depends on the thinking field.
        self._format.temperature = self._config.temperature

    def _update_format(self) -> None:
        """Apply the current provider, thinking alternative and rejected fields to the format."""
        request_format = self._format
        provider = self._provider
        request_format.thinking_parameters = self._thinking_alternatives[0]
        overrides = dict(provider.penalty_overrides)
        if request_format.is_sampled:
            overrides.update(provider.sampling_overrides)
        omitted_names = self._rejected_names | request_format.user_parameters.keys()
        request_format.overrides = {name: overrides[name] for name in overrides if name not in omitted_names}
        request_format.accepts_seed = provider.accepts_seed and "seed" not in self._rejected_names
        is_thinking_disabled = self._config.thinking is False and bool(request_format.thinking_parameters)
        has_effort = request_format.user_parameters.get("reasoning_effort", "none") != "none"
        if self._config.thinking or has_effort or (provider.has_adaptive_reasoning and not is_thinking_disabled):
            self._increase_token_limit()

    def _increase_token_limit(self) -> bool:
        """Increase the default token limit to `REASONING_TOKEN_LIMIT`, and return whether it changed."""
        if self._config.max_tokens or self._is_limit_rejected or self._format.token_limit == REASONING_TOKEN_LIMIT:
            return False
        self._format.token_limit = REASONING_TOKEN_LIMIT
        return True

    def _adapt_to_rejection(self, rejection: RejectedRequestError) -> None:
        """Change the field that the server names, or raise. A message may name several, so the order matters."""
        request_format = self._format
        message = rejection.raw_message
        optional_names = {*request_format.overrides, "seed"} & request_format.build_parameters(0).keys()
        optional_names -= request_format.user_parameters.keys()
        if mentioned_names := {name for name in optional_names if re.search(rf"\b{name}\b", message)}:
            self._rejected_names |= mentioned_names
        elif request_format.has_system_role and _SYSTEM_ROLE_ERROR.search(message):
            request_format.has_system_role = False
        elif request_format.temperature is not None and "temperature" in message.lower():
            if self._is_temperature_explicit:
                raise self._client.build_error(
                    f"the model rejects temperature={request_format.temperature}; omit --temperature to use its "
                    f"provider's default ({rejection.summary})"
                ) from None
            request_format.temperature = None
        elif request_format.thinking_parameters and _THINKING_ERROR.search(message):
            self._thinking_error_suffix = f" ({rejection.summary})"
            self._try_next_thinking_alternative()
        elif _LIMIT_SIZE_ERROR.search(message):
            if self._config.max_tokens or request_format.token_limit <= REPLY_TOKEN_LIMIT:
                raise rejection
            request_format.token_limit //= 2
            self._is_limit_rejected = True
        elif "max_completion_tokens" in message and request_format.token_limit_name == self._provider.token_limit_name:
            is_legacy_name = request_format.token_limit_name == "max_tokens"
            request_format.token_limit_name = "max_completion_tokens" if is_legacy_name else "max_tokens"
        elif optional_names:  # The message names no field.
            self._rejected_names |= optional_names
        else:
            raise rejection

    def _adapt_to_result(self, result: ChatResult) -> bool:
        """Change the fields that the probe's reply shows to be unsuitable, and return whether any changed."""
        if self._provider is GENERIC:
            provider = find_provider_by_fingerprint(result.fingerprint)
            if provider is not GENERIC:
                self._set_provider(provider)
                return True
        thinking = self._config.thinking
        has_thinking_field = bool(self._format.thinking_parameters)
        # A model that rejects a temperature is a reasoning model, even if it hides its reasoning.
        is_reasoning = result.has_reasoning or (self._format.temperature is None and not has_thinking_field)
        # A model whose reasoning is enabled may skip it on a question as simple as the probe.
        if thinking is not None and thinking != is_reasoning and not (thinking and has_thinking_field):
            self._try_next_thinking_alternative()
            return True
        # If the template opens the reasoning, no marker precedes its end, so a truncated reply counts as reasoning.
        if is_reasoning or result.completion.finish_reason == "length":
            return self._increase_token_limit()
        return False
