"""A client of vLLM's HTTP server that exchanges token IDs. It does not need vLLM to be installed."""

import contextlib
import http.client
import os
import secrets
import socket
import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, override
from urllib.parse import urlsplit

import msgspec
from msgspec import Struct

from actors.errors import ModelError

API_KEY_VARIABLE = "VLLM_API_KEY"
UNIX_ADDRESS_PREFIX = "unix:"
MAX_TEMPERATURE = 2  # vLLM rejects higher values.
# The number of sequences that a server decodes at once, and therefore the number of requests that a client sends.
MAX_SEQUENCES = 256

_CONNECT_TIMEOUT_SECONDS = 10
_RESPONSE_TIMEOUT_SECONDS = 3600
_POLL_INTERVAL_SECONDS = 0.2
_MAX_ERROR_LENGTH = 400
# Without these fields, a server applies the model's generation config, and does not sample from the model's softmax.
_NEUTRAL_SAMPLING_FIELDS = {"top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}


class ServerUnreachableError(ModelError):
    """No connection to a vLLM server could be made, or the connection was lost."""


class ServedModel(Struct, frozen=True):
    """An entry of the server's list of models.

    Attributes:
        id: The name by which requests select the model.
        root: The Hub name or the path from which the server loaded it.
        parent: The base model if this is an adapter, and otherwise None.
        max_model_len: The base model's limit on the tokens of a prompt plus its reply.
    """

    id: str
    root: str | None = None
    parent: str | None = None
    max_model_len: int | None = None


class GenerationSettings(NamedTuple):
    """The settings that all sequences of one `VLLMClient.generate` call share.

    Attributes:
        temperature: The sampling temperature. 0 decodes greedily.
        max_tokens: The maximum number of tokens in a reply.
        stop_token_ids: The tokens that end a reply.
        with_log_probabilities: Whether the server reports the log-probability of each token.
        top_p: The probability mass that sampling keeps.
    """

    temperature: float
    max_tokens: int
    stop_token_ids: Collection[int]
    with_log_probabilities: bool = False
    top_p: float = 1.0


class _LogProbabilities(Struct):
    token_logprobs: list[float]


class GeneratedReply(Struct):
    """One reply of the server.

    Attributes:
        index: The index of the reply's prompt in its request.
        token_ids: The reply's tokens, including its stop token.
        finish_reason: "stop" or "length".
        logprobs: The log-probability of each token, if it was requested.
    """

    index: int
    token_ids: list[int]
    finish_reason: str
    logprobs: _LogProbabilities | None = None

    @property
    def log_probabilities(self) -> list[float]:
        """The log-probability of each token. It is empty unless it was requested."""
        return self.logprobs.token_logprobs if self.logprobs else []


class _CompletionResponse(Struct):
    choices: list[GeneratedReply]


class _ModelList(Struct):
    data: list[ServedModel]


class _UnixConnection(http.client.HTTPConnection):
    def __init__(self, socket_path: str) -> None:
        super().__init__("localhost")
        self._socket_path = socket_path

    @override
    def connect(self) -> None:
        self.sock = socket.socket(socket.AF_UNIX)
        self.sock.connect(self._socket_path)


class VLLMClient:
    """A thread-safe client of one server. It sends the API key in the environment variable `VLLM_API_KEY`, if any.

    Every method raises `ModelError` if the server is unreachable or rejects a request.

    Attributes:
        address: The server's URL, or `unix:` and the path of its socket.
    """

    def __init__(self, address: str) -> None:
        """Create a client without connecting."""
        self.address = address
        self._headers = {"Content-Type": "application/json"}
        if api_key := os.environ.get(API_KEY_VARIABLE):
            if not (api_key.isascii() and api_key.isprintable()):
                raise ModelError(f"{API_KEY_VARIABLE} must contain only printable ASCII characters")
            self._headers["Authorization"] = f"Bearer {api_key}"
        self._base_model: ServedModel | None = None

    def wait_until_ready(self, timeout_seconds: float, check_process: Callable[[], None] = lambda: None) -> None:
        """Block until the server answers. `check_process` is called between attempts, and may raise to end them."""
        deadline = time.monotonic() + timeout_seconds
        while True:
            try:
                self.get_base_model()
            except ServerUnreachableError as error:
                check_process()
                if time.monotonic() > deadline:
                    raise ServerUnreachableError(f"{error}; waited {timeout_seconds:g} s for it to start") from None
                time.sleep(_POLL_INTERVAL_SECONDS)
            else:
                return

    def get_base_model(self) -> ServedModel:
        """Return the server's base model. Only the first successful call sends a request."""
        if self._base_model is None:
            models = self._decode(self._send("/v1/models"), _ModelList).data
            self._base_model = next((model for model in models if model.parent is None), None)
        if self._base_model is None:
            raise ModelError(f"the vLLM server at {self.address} lists no base model")
        return self._base_model

    def check_base_model(self, model_name: str) -> None:
        """Check that the server runs `model_name`. Its parent directory or Hub owner may differ on the server."""
        served = self.get_base_model()
        if Path(model_name).name.casefold() not in (
            Path(name).name.casefold() for name in (served.id, served.root or "")
        ):
            raise ModelError(
                f"the vLLM server at {self.address} runs {served.id}, but the base model is {model_name}. If these "
                f"are the same weights, start the server with --served-model-name {model_name}"
            )

    def load_adapter(self, adapter: str) -> str:
        """Load the adapter with the Hub name or directory `adapter`, and return its name on the server.

        The server reads the directory again if it has evicted the adapter, so keep it until `unload_adapter`.
        """
        # vLLM keys its prefix cache by the adapter's name, so a name is never reused.
        name = f"speedrun-{secrets.token_hex(8)}"
        path = str(Path(adapter).absolute()) if Path(adapter).is_dir() else adapter
        try:
            self._send("/v1/load_lora_adapter", {"lora_name": name, "lora_path": path})
        except ServerUnreachableError:
            raise
        except ModelError as error:
            raise ModelError(
                f"cannot load the adapter {adapter}: {error}. vLLM needs a plain LoRA adapter that it can read at that "
                "path, and a server with --enable-lora, a sufficient --max-lora-rank and "
                "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"
            ) from None
        return name

    def unload_adapter(self, name: str | None) -> None:
        """Remove the adapter `name` from the server. This does nothing if `name` is None or already gone."""
        if name:
            with contextlib.suppress(ModelError):
                self._send("/v1/unload_lora_adapter", {"lora_name": name})

    def generate(
        self, adapter_name: str | None, prompts: Sequence[list[int]], seeds: Sequence[int], settings: GenerationSettings
    ) -> list[GeneratedReply]:
        """Return one reply to each prompt.

        Args:
            adapter_name: The result of `load_adapter`, or None for the base model.
            prompts: The token IDs of each prompt.
            seeds: The seed of each reply.
            settings: The sampling settings.

        Raises:
            ModelError: A prompt and `settings.max_tokens` exceed the server's context, or the server aborted a reply.
        """
        if not prompts:
            return []
        self._check_context(max(map(len, prompts)), settings.max_tokens)
        fields = _NEUTRAL_SAMPLING_FIELDS | {
            "model": adapter_name or self.get_base_model().id,
            "temperature": settings.temperature,
            "top_p": settings.top_p,
            "max_tokens": settings.max_tokens,
            "stop_token_ids": sorted(settings.stop_token_ids),
            "logprobs": 0 if settings.with_log_probabilities else None,
        }
        # A request has only one seed, so only greedy replies can share a request.
        requests: list[dict[str, object]]
        if settings.temperature:
            requests = [{"prompt": [prompt], "seed": seed % 2**63} for prompt, seed in zip(prompts, seeds, strict=True)]
        else:
            requests = [
                {"prompt": prompts[start : start + MAX_SEQUENCES]} for start in range(0, len(prompts), MAX_SEQUENCES)
            ]
        executor = ThreadPoolExecutor(MAX_SEQUENCES)
        try:
            batches = executor.map(self._request_replies, [fields | request for request in requests])
            return [reply for batch in batches for reply in batch]
        finally:
            executor.shutdown(wait=False, cancel_futures=True)

    def has_processed_log_probabilities(self) -> bool:
        """Return whether the server's log-probabilities include the temperature and the other sampling settings."""
        fields = {"model": self.get_base_model().id, "prompt": [[0]], "max_tokens": 1, "logprobs": 0}
        # With `top_k` of 1, the processed probability of the sampled token is 1.
        (reply,) = self._request_replies(fields | {"temperature": 1.0, "top_k": 1})
        return reply.log_probabilities[0] > -1e-4

    def _check_context(self, prompt_length: int, max_tokens: int) -> None:
        context_length = self.get_base_model().max_model_len
        if context_length and prompt_length + max_tokens > context_length:
            raise ModelError(
                f"a prompt of {prompt_length} LLM tokens and max_tokens={max_tokens} exceed vLLM's context length of "
                f"{context_length}; lower max_tokens, shorten the prompt, or raise the recipe's context or the "
                "engine's max_model_len"
            )

    def _request_replies(self, fields: dict[str, object]) -> list[GeneratedReply]:
        response = self._send("/v1/completions", fields | {"return_token_ids": True})
        replies = sorted(self._decode(response, _CompletionResponse).choices, key=lambda reply: reply.index)
        if failure_reasons := {reply.finish_reason for reply in replies} - {"stop", "length"}:
            raise ModelError(f"vLLM ended a reply with the finish reason {failure_reasons.pop()!r}")
        return replies

    def _decode[Body](self, response: bytes, body_type: type[Body]) -> Body:
        try:
            return msgspec.json.decode(response, type=body_type)
        except msgspec.DecodeError as error:
            raise ModelError(f"the response of {self.address} is not that of a vLLM server: {error}") from None

    def _send(self, route: str, body: dict[str, object] | None = None) -> bytes:
        """GET `route`, or POST `body` to it, and return the body of the response.

        Each request opens a connection, which costs less than managing a pool of `MAX_SEQUENCES` connections.
        """
        try:
            connection, path_prefix = self._create_connection()
            with contextlib.closing(connection):
                connection.connect()
                connection.sock.settimeout(_RESPONSE_TIMEOUT_SECONDS)
                method, content = ("GET", None) if body is None else ("POST", msgspec.json.encode(body))
                connection.request(method, path_prefix + route, content, self._headers)
                response = connection.getresponse()
                response_body = response.read()
        except (OSError, http.client.HTTPException) as error:
            raise ServerUnreachableError(f"cannot reach the vLLM server at {self.address}: {error}") from None
        if response.status == http.HTTPStatus.UNAUTHORIZED:
            raise ModelError(f"the vLLM server at {self.address} needs its API key in {API_KEY_VARIABLE}")
        if response.status != http.HTTPStatus.OK:
            reason = " ".join(response_body.decode(errors="replace").split())[:_MAX_ERROR_LENGTH]
            raise ModelError(f"the vLLM server at {self.address} answered {route} with {response.status}: {reason}")
        return response_body

    def _create_connection(self) -> tuple[http.client.HTTPConnection, str]:
        """Return an unopened connection, and the path that precedes each route."""
        if self.address.startswith(UNIX_ADDRESS_PREFIX):
            return _UnixConnection(self.address.removeprefix(UNIX_ADDRESS_PREFIX)), ""
        try:
            url = urlsplit(self.address)
            connection_type = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
            connection = connection_type(url.netloc, timeout=_CONNECT_TIMEOUT_SECONDS)
        except (ValueError, http.client.InvalidURL) as error:
            raise ModelError(f"{self.address} is not a valid URL of a vLLM server: {error}") from None
        return connection, url.path.rstrip("/").removesuffix("/v1")
