"""Mock servers of the chat completions API, on a loopback socket or in this process, and their pytest fixtures."""

import http.server
import json
import random
import threading
import types

import anyio
import httpx2
import pytest

from actors.agents.loader import load_model
from actors.backends.openai_api import client
from speedrun import Action

API_KEY = "sk-test-0123456789"
GYM_REPLY = Action("gym", "cooperate").to_text()
SHORT_RUN_OPTIONS = {"scenario": {"steps": 2}, "episodes": 1, "seed": 1}
# The only attribute that the agent reads when its prompt ignores the observation.
STUB_OBSERVATION = types.SimpleNamespace(random=random.Random(0))


def build_completion(content=GYM_REPLY, finish_reason="stop", **message):
    """Return a response as (status, headers, body)."""
    choice = {"message": {"role": "assistant", "content": content, **message}, "finish_reason": finish_reason}
    return 200, {}, {"choices": [choice], "usage": {"prompt_tokens": 400, "completion_tokens": 20}}


def build_choice_response(**choice):
    """Return a response with exactly this choice, and without usage."""
    return 200, {}, {"choices": [choice]}


def build_error(status, message, headers=None, **fields):
    return status, headers or {}, {"error": {"message": message, **fields}}


def is_probe(request):
    return "17 + 26" in request["messages"][-1]["content"]


def encode_body(body):
    return body if isinstance(body, bytes) else json.dumps(body).encode()


class MockServer:
    """Records requests and answers them.

    It answers probes with `respond_to_probe`, and other requests from `queued_responses` and then with `respond`.
    """

    def __init__(self):
        self.requests = []
        self.probes = []
        self.queued_responses = []
        self.respond = self.respond_to_probe = lambda request: build_completion()

    def handle_request(self, url, headers, content):
        request = json.loads(content) | {"url": url, "headers": {name.lower(): value for name, value in headers}}
        if is_probe(request):
            self.probes.append(request)
            return self.respond_to_probe(request)
        self.requests.append(request)
        return self.queued_responses.pop(0) if self.queued_responses else self.respond(request)


def request_completion(server, response):
    """Return the completion that an agent produces from `response`, without a run."""
    server.queued_responses = [response]
    agent = load_model(server.agent_name, {"prompt": lambda observation: "Play.", "max_tokens": 99})
    return anyio.run(agent.act_batch, [STUB_OBSERVATION])[0]


class MockRequestHandler(http.server.BaseHTTPRequestHandler):
    """Forwards requests to a `MockServer`. A status of None closes the connection without a response."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        content = self.rfile.read(int(self.headers["Content-Length"]))
        status, headers, body = self.server.mock.handle_request(self.path, self.headers.items(), content)
        if status is None:
            self.close_connection = True
            return
        data = encode_body(body)
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(data)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *_):
        pass


@pytest.fixture(name="server")
def serve_on_loopback(monkeypatch):
    """Yield a `MockServer` on a loopback port, with its `origin` and the `agent_name` that connects to it."""
    mock = MockServer()
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), MockRequestHandler) as http_server:
        http_server.mock = mock
        mock.origin = f"http://127.0.0.1:{http_server.server_port}"
        mock.agent_name = f"openai:org/model@v2@{mock.origin}"
        monkeypatch.setenv("OPENAI_API_KEY", API_KEY + "\n")
        monkeypatch.setenv("OPENAI_BASE_URL", f"{mock.origin}/v1")
        threading.Thread(target=http_server.serve_forever, args=(0.01,)).start()
        yield mock
        http_server.shutdown()


@pytest.fixture(name="transport")
def replace_transport(monkeypatch):
    """Return a `MockServer` that answers requests to every host in this process, so that no socket is opened."""
    mock = MockServer()

    async def handle_request(_, request):
        status, headers, body = mock.handle_request(str(request.url), request.headers.items(), request.content)
        return httpx2.Response(status, headers=headers, content=encode_body(body))

    monkeypatch.setattr(httpx2.AsyncHTTPTransport, "handle_async_request", handle_request)
    monkeypatch.setenv("OPENAI_API_KEY", API_KEY)
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    return mock


@pytest.fixture(name="retry_delays")
def skip_retry_delays(monkeypatch):
    """Retry without sleeping, and return the list of the skipped delays in seconds."""
    delays = []

    async def record_delay(seconds):
        delays.append(seconds)
        await anyio.sleep(0)

    monkeypatch.setattr(client, "sleep", record_delay)
    return delays
