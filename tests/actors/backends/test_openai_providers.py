"""Tests the negotiation of the `openai:` agent with a mock of each provider."""

import pytest

from actors import ModelError, simulate
from tests.support.logs import read_events
from tests.support.openai_mocks import build_completion, build_error, replace_transport  # noqa: F401
from tests.support.provider_mocks import (
    REASONING_TOKENS,
    VLLM,
    Anthropic,
    Azure,
    Gateway,
    Gemini,
    LlamaCpp,
    Ollama,
    OpenAI,
    OpenRouter,
)

PROVIDERS = OpenAI, Azure, Gateway, Anthropic, Gemini, OpenRouter, Ollama, VLLM, LlamaCpp


@pytest.fixture
def play_step(transport, monkeypatch, log_path):
    """Return a function that plays one step against a mock and returns the agent's log details.

    The function asserts that the action is valid and that the log records the fields that were sent.
    """
    monkeypatch.setenv("PROVIDER_KEY", "provider-key")

    def play_and_verify(mock, **options):
        transport.respond = transport.respond_to_probe = mock.respond
        options["api_key_env"] = {mock.url: "PROVIDER_KEY"}
        summary = simulate(f"openai:model@{mock.url}", model=options, scenario={"steps": 1}, episodes=1, log=log_path)
        assert (summary.seats[0].invalid, summary.seats[0].cut_off) == (0, 0)
        expected_reasoning_tokens = REASONING_TOKENS if mock.reasoning_states == {True} else 0
        assert summary.seats[0].completion_tokens == 20 + expected_reasoning_tokens
        (request,) = transport.requests
        details = read_events(log_path)[0].seats[0].details
        assert details["temperature"] == request.get("temperature")
        assert details["max_tokens"] == mock.get_token_limit(request)
        for name in request.keys() - {"url", "headers", "model", "messages", "seed", "max_completion_tokens"}:
            value = request[name]
            if isinstance(value, dict):
                assert all(details[f"{name}.{key}"] == item for key, item in value.items())
            else:
                assert details[name] == value
        return details

    return play_and_verify


@pytest.mark.parametrize("provider", PROVIDERS)
def test_default_token_limit_is_increased_for_a_reasoning_model(play_step, provider):
    details = play_step(provider("always"))
    assert details["max_tokens"] == 16_384
    assert details["temperature"] == (None if issubclass(provider, OpenAI | Anthropic) else 0)


@pytest.mark.parametrize("provider", PROVIDERS)
def test_defaults_are_greedy_for_a_model_that_does_not_reason(play_step, provider):
    details = play_step(provider("optional"))
    assert details["temperature"] == 0
    assert details["max_tokens"] == (16_384 if provider in (Anthropic, Gemini, OpenRouter) else 256)


@pytest.mark.parametrize("thinking", [True, False])
@pytest.mark.parametrize("provider", PROVIDERS)
def test_thinking_option_overrides_the_models_default(play_step, provider, thinking):
    mock = provider("optional" if thinking else "default")
    assert play_step(mock, thinking=thinking)["max_tokens"] == (16_384 if thinking else 256)
    assert mock.reasoning_states == {thinking}


@pytest.mark.parametrize("provider", [OpenAI, Gemini, Ollama])
def test_no_thinking_is_accepted_for_a_model_that_cannot_reason(play_step, provider):
    assert play_step(provider("never"), thinking=False)["thinking"] is False


@pytest.mark.parametrize("provider", PROVIDERS)
def test_no_thinking_fails_for_a_model_that_must_reason(play_step, provider):
    with pytest.raises(ModelError, match="cannot be disabled; omit --no-thinking"):
        play_step(provider("always"), thinking=False)


@pytest.mark.parametrize("provider", [OpenAI, Gemini, Ollama])
def test_thinking_fails_for_a_model_that_cannot_reason(play_step, provider):
    with pytest.raises(ModelError, match=r"cannot be enabled; omit --thinking \(HTTP 400"):
        play_step(provider("never"), thinking=True)


NO_TRUNCATION = {"top_p": 1, "top_k": 0, "min_p": 0}
NO_PENALTIES = {"presence_penalty": 0, "frequency_penalty": 0}


@pytest.mark.parametrize(
    ("provider", "expected"),
    [
        (OpenAI, {}),
        (Azure, {}),
        (Gateway, {"top_p": 1}),
        (Anthropic, {"seed": False}),
        (Gemini, {"top_p": 1, "seed": False}),
        (OpenRouter, NO_TRUNCATION),
        (Ollama, {"top_p": 1}),
        (VLLM, NO_TRUNCATION | NO_PENALTIES | {"repetition_penalty": 1}),
        (LlamaCpp, NO_TRUNCATION | NO_PENALTIES | {"repeat_penalty": 1}),
    ],
)
def test_sampling_overrides_the_servers_own_defaults(play_step, transport, provider, expected):
    details = play_step(provider("optional"), temperature=0.7, max_tokens=99)
    assert details == {"temperature": 0.7, "max_tokens": 99, "thinking": None, "prompt": 1} | expected
    assert ("seed" in transport.requests[0]) == ("seed" not in expected)


def test_explicit_option_that_the_model_rejects_is_an_error(play_step):
    with pytest.raises(ModelError, match=r"rejects temperature=0\.7; omit --temperature"):
        play_step(OpenAI("always"), temperature=0.7)
    with pytest.raises(ModelError, match="max_tokens=9000 cannot be greater"):
        play_step(VLLM("never", max_token_limit=8192), max_tokens=9000)


def test_default_limit_shrinks_to_fit_the_context(play_step):
    assert play_step(VLLM("always", max_token_limit=10_000))["max_tokens"] == 8192


@pytest.mark.parametrize("provider", [VLLM, Gemini])
def test_model_without_a_system_role_gets_the_rules_in_the_user_message(play_step, transport, provider):
    assert play_step(provider("never", has_system_role=False), prompt="brief")["system_role"] is False
    (message,) = transport.requests[0]["messages"]
    assert message["role"] == "user"
    assert message["content"].startswith("Play.\n\n")
    assert "step1" in message["content"]


def test_rejection_that_names_no_field_drops_the_optional_fields(transport, log_path):
    transport.respond_to_probe = lambda request: build_error(400, "Bad") if "min_p" in request else build_completion()
    simulate("openai:m@https://example.com", model={"temperature": 1}, scenario={"steps": 1}, episodes=1, log=log_path)
    assert transport.requests[0].keys() == {"url", "headers", "model", "messages", "temperature", "max_tokens"}


@pytest.mark.parametrize(
    "message", ["Bad", "top_k temperature thinking max_completion_tokens context length system role"]
)
def test_negotiation_ends_when_every_request_is_rejected(transport, log_path, message):
    transport.respond_to_probe = lambda request: build_error(400, message)
    with pytest.raises(ModelError, match=message):
        simulate("openai:model@https://example.com", model={"thinking": True}, log=log_path)
    assert len(transport.probes) < 20
    assert not transport.requests
