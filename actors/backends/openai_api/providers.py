"""The differences between servers of the chat completions API. Negotiation detects those between models."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

# Fields of a request's JSON body.
type Parameters = Mapping[str, Any]

_NO_FIELDS: Parameters = {}
# The last alternative is for a model whose reasoning is not configurable and already matches the request.
_EFFORT_ON = {"reasoning_effort": "medium"}, _NO_FIELDS
_EFFORT_OFF = {"reasoning_effort": "none"}, _NO_FIELDS
_NO_TRUNCATION = {"top_p": 1.0, "top_k": 0, "min_p": 0.0}
_NO_PENALTIES = {"presence_penalty": 0.0, "frequency_penalty": 0.0}


class Provider(NamedTuple):
    """The request fields of one kind of server. The defaults describe an unrecognized server, such as a gateway.

    Attributes:
        default_path: The API's base path, for a URL without one.
        token_limit_name: The request field for the token limit.
        thinking_on: The alternative request fields that enable reasoning, in the order in which they are tried.
        thinking_off: The alternative request fields that disable reasoning, in the order in which they are tried.
        sampling_overrides: Neutral values for the server's own defaults that affect only temperatures above 0.
        penalty_overrides: Neutral values for the server's own defaults that affect every temperature.
        accepts_seed: Whether the server reads `seed`.
        has_adaptive_reasoning: Whether a model may reason on a game's prompt although it did not on the probe.
    """

    default_path: str = "/v1"
    token_limit_name: str = "max_tokens"
    thinking_on: tuple[Parameters, ...] = ({"chat_template_kwargs": {"enable_thinking": True}}, *_EFFORT_ON)
    thinking_off: tuple[Parameters, ...] = ({"chat_template_kwargs": {"enable_thinking": False}}, *_EFFORT_OFF)
    sampling_overrides: Parameters = _NO_TRUNCATION
    penalty_overrides: Parameters = _NO_FIELDS
    accepts_seed: bool = True
    has_adaptive_reasoning: bool = False


GENERIC = Provider()
OPENAI = Provider("/v1", "max_completion_tokens", _EFFORT_ON, _EFFORT_OFF, sampling_overrides={})
AZURE = OPENAI._replace(default_path="/openai/v1")
# The thinking budget must be below the token limit. Anthropic's compatibility API has no adaptive thinking type.
ANTHROPIC = Provider(
    thinking_on=tuple({"thinking": {"type": "enabled", "budget_tokens": budget}} for budget in (4096, 1024)),
    thinking_off=({"thinking": {"type": "disabled"}}, {"thinking": {"type": "between_tools"}}),
    sampling_overrides={},
    accepts_seed=False,
    has_adaptive_reasoning=True,
)
GEMINI = Provider(
    default_path="/v1beta/openai",
    thinking_on=_EFFORT_ON,
    thinking_off=_EFFORT_OFF,
    sampling_overrides={"top_p": 1.0},
    accepts_seed=False,
    has_adaptive_reasoning=True,
)
OPENROUTER = Provider(
    default_path="/api/v1",
    thinking_on=({"reasoning": {"enabled": True}},),
    thinking_off=({"reasoning": {"enabled": False}},),
    has_adaptive_reasoning=True,
)
# Ollama ignores the fields that it does not know, among them top_k, min_p and chat_template_kwargs.
OLLAMA = Provider(thinking_on=_EFFORT_ON, thinking_off=_EFFORT_OFF, sampling_overrides={"top_p": 1.0})
# vLLM takes its defaults from the model's generation config, and llama.cpp from its options or the GGUF file.
VLLM = Provider(penalty_overrides={"repetition_penalty": 1.0} | _NO_PENALTIES)
LLAMA_CPP = Provider(penalty_overrides={"repeat_penalty": 1.0} | _NO_PENALTIES)

_PROVIDERS_BY_DOMAIN = {
    "api.openai.com": OPENAI,
    "openai.azure.com": AZURE,
    "openai.azure.us": AZURE,
    "cognitiveservices.azure.com": AZURE,
    "services.ai.azure.com": AZURE,
    "api.anthropic.com": ANTHROPIC,
    "generativelanguage.googleapis.com": GEMINI,
    "openrouter.ai": OPENROUTER,
}
_PROVIDERS_BY_FINGERPRINT = {"fp_ollama": OLLAMA, "vllm-": VLLM, r"b\d+-": LLAMA_CPP}


def find_provider_by_host(host: str) -> Provider:
    """Return the provider whose domain contains `host`, or `GENERIC`.

    Subdomains match, because OpenAI's regional hosts and Azure's resources are subdomains.
    """
    matches = (provider for domain, provider in _PROVIDERS_BY_DOMAIN.items() if f".{host}".endswith(f".{domain}"))
    return next(matches, GENERIC)


def find_provider_by_fingerprint(fingerprint: str) -> Provider:
    """Return the self-hosted server that a response's `system_fingerprint` identifies, or `GENERIC`."""
    matches = (provider for pattern, provider in _PROVIDERS_BY_FINGERPRINT.items() if re.match(pattern, fingerprint))
    return next(matches, GENERIC)
