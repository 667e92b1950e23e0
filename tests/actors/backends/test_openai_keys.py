"""Tests which endpoint receives which credential. No request to a named host leaves this process."""

import pytest

from actors import AgentError, ModelError, evaluate
from actors.agents.loader import load_model
from tests.support.openai_mocks import API_KEY, build_error, replace_transport, serve_on_loopback  # noqa: F401


@pytest.mark.parametrize(
    ("url", "base_url", "is_key_expected"),
    [
        ("https://api.openai.com/v1", "", True),
        ("https://EU.api.openai.com:443", "", True),
        ("http://api.openai.com/v1", "", False),
        ("https://api.openai.com.example.com/v1", "", False),
        ("https://notapi.openai.com/v1", "", False),
        ("https://example.com/api.openai.com", "", False),
        ("https://resource.openai.azure.com", "", False),
        ("http://localhost:8000/v1", "", False),
        ("https://example.com/v1", "https://EXAMPLE.com:443/other", True),
        ("http://example.com/v1", "https://example.com/v1", False),
        ("https://example.com:8443/v1", "https://example.com/v1", False),
        ("https://other.example.com/v1", "https://example.com/v1", False),
    ],
)
def test_openai_variables_go_only_to_openai_and_its_base_url(transport, monkeypatch, url, base_url, is_key_expected):
    monkeypatch.setenv("OPENAI_BASE_URL", base_url)
    for name in ("OPENAI_ORG_ID", "OPENAI_PROJECT_ID", "OPENAI_ADMIN_KEY", "AZURE_OPENAI_API_KEY"):
        monkeypatch.setenv(name, f"sk-{name}")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "Authorization: Bearer sk-custom\nX-Gateway-Key: sk-gateway")
    load_model(f"openai:model@{url}", {})
    headers = transport.probes[0]["headers"]
    expected = {
        "authorization": f"Bearer {API_KEY}",
        "openai-organization": "sk-OPENAI_ORG_ID",
        "openai-project": "sk-OPENAI_PROJECT_ID",
    }
    assert {name: value for name, value in headers.items() if "sk-" in value} == (expected if is_key_expected else {})
    assert ("authorization" in headers) == is_key_expected


def test_each_endpoint_of_an_evaluation_gets_only_its_own_key(transport, monkeypatch, log_path):
    for name in ("A", "B", "C"):
        monkeypatch.setenv(f"KEY_{name}", f"key-{name}")
    expected = {
        "https://api.openai.com/v1": f"Bearer {API_KEY}",
        "https://a.example.com/v1": "Bearer key-A",
        "http://localhost:8000/v1": "Bearer key-B",
        "http://localhost:8001/v1": None,
        "http://c.example.com/v1": None,
    }
    key_variables = {"A.example.com": "KEY_A", "localhost:8000": "KEY_B", "https://c.example.com/v1": "KEY_C"}
    options = {"scenario": {"steps": 1}, "pools": "easy", "episodes": 1, "regret": 0, "log": log_path}
    evaluate([f"openai:model@{url}" for url in expected], model={"api_key_env": key_variables}, **options)
    for requests in (transport.probes, transport.requests):
        actual = {(request["url"], request["headers"].get("authorization")) for request in requests}
        assert actual == {(f"{url}/chat/completions", key) for url, key in expected.items()}


def test_api_key_env_flag_applies_to_an_agent_in_a_subprocess(server, monkeypatch, process_runner):
    monkeypatch.delenv("OPENAI_BASE_URL")
    monkeypatch.setenv("MY_KEY", "my-key")
    flags = ["--api-key-env", f"{server.origin.removeprefix('http://')}=MY_KEY", "--api-key-env", "example.com=UNSET"]
    process_runner.start(
        "run", "--agent", server.agent_name, "--episodes", 1, "--transport", "ipc", *flags
    ).assert_success()
    assert {request["headers"]["authorization"] for request in server.requests} == {"Bearer my-key"}


def test_azure_gets_an_entra_token_as_a_bearer_token(transport, monkeypatch):
    monkeypatch.setenv("TOKEN", "eyJhbGci.x.y")
    load_model("openai:model@https://x.openai.azure.com", {"api_key_env": {"x.openai.azure.com": "TOKEN"}})
    headers = transport.probes[0]["headers"]
    assert headers["authorization"] == "Bearer eyJhbGci.x.y"
    assert "api-key" not in headers


def test_rejected_request_without_a_key_names_the_option(transport):
    transport.respond_to_probe = lambda request: build_error(401, "No credentials")
    with pytest.raises(ModelError, match=r"no key was sent.*--api-key-env example\.com=VARIABLE"):
        load_model("openai:model@https://example.com", {})


def test_named_key_is_redacted_with_json_escapes(transport, monkeypatch):
    monkeypatch.setenv("MY_KEY", "secret/1")
    transport.respond_to_probe = lambda request: (401, {}, rb'{"error": "secret\/1 or secret/1"}')
    with pytest.raises(ModelError, match=r"\[key\] or \[key\].*came from MY_KEY"):
        load_model("openai:model@https://example.com", {"api_key_env": {"example.com": "MY_KEY"}})


@pytest.mark.parametrize("key_variables", [{"example.com": "sk-secret"}, {"example.com": "secret"}, {"secret": ""}])
def test_key_passed_as_a_variable_name_is_rejected_without_being_printed(transport, key_variables):
    with pytest.raises(AgentError, match="api_key_env") as error:
        load_model("openai:model@https://example.com", {"api_key_env": key_variables})
    assert "secret" not in str(error.value)
    assert not transport.probes


def test_only_loopback_bypasses_the_proxy(server, monkeypatch):
    for name in ("http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY"):
        monkeypatch.setenv(name, server.origin)
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    load_model(server.agent_name, {})
    load_model(server.agent_name.replace("127.0.0.1", "localhost"), {})
    load_model("openai:model@http://model.invalid/v1", {})
    # A proxy receives the absolute URL.
    expected = ["/v1/chat/completions", "/v1/chat/completions", "http://model.invalid/v1/chat/completions"]
    assert [probe["url"] for probe in server.probes] == expected
