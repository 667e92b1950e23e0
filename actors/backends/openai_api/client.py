"""Sends chat requests through OpenAI's SDK, and retries the provider's transient failures."""

import contextlib
import itertools
import math
import random
import time
from typing import Any

import anyio
import httpx2
import openai
from anyio import sleep
from msgspec.structs import replace

from actors.backends.openai_api.endpoint import ApiEndpoint
from actors.backends.openai_api.providers import Parameters
from actors.backends.openai_api.responses import ChatResult, PermanentError, TransientError, parse_response
from actors.errors import ModelError, unwrap_exception_group
from actors.infra.diagnostics import diagnostics
from actors.infra.provider_wait import waiting_for_provider
from speedrun.observations.memory import Messages

# Retries end when no request of the agent has succeeded for this long.
RETRY_WINDOW_SECONDS = 300
# The shorter window for failures that suggest a wrong URL. It applies until the endpoint's first success.
FIRST_CONTACT_WINDOW_SECONDS = 30
MAX_RETRY_AFTER_SECONDS = 600
SLOW_RESPONSE_SECONDS = 30.0
_INITIAL_BACKOFF_SECONDS = 1.0
_MAX_BACKOFF_SECONDS = 60.0
_NOTICE_INTERVAL_SECONDS = 10
_CONNECT_TIMEOUT_SECONDS = 10
_BASE_TIMEOUT_SECONDS = 600
_TIMEOUT_SECONDS_PER_TOKEN = 0.1
_MAX_RESPONSE_BYTES = 16 * 2**20
_MAX_SUMMARY_LENGTH = 400
_MAX_RAW_MESSAGE_LENGTH = 4000


class RejectedRequestError(ModelError):
    """The server rejected a request as invalid, with HTTP 400 or 422.

    Attributes:
        raw_message: The server's response. It may contain the API key, so it must never be printed.
        summary: The response on one line, truncated and with the API key redacted.
    """

    raw_message = ""
    summary = ""


class _BoundedHttpClient(httpx2.AsyncClient):
    """Limits the decompressed size of every body. The SDK reads the body of an error without a limit."""

    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        body = bytearray()
        options.update(stream=True, follow_redirects=False)
        response = await super().send(request, **options)
        async with contextlib.aclosing(response), contextlib.aclosing(response.aiter_bytes()) as chunks:
            async for chunk in chunks:
                body += chunk
                if len(body) > _MAX_RESPONSE_BYTES:
                    raise PermanentError(f"the response is over {_MAX_RESPONSE_BYTES // 2**20} MiB")
        response.headers.pop("Content-Encoding", None)
        return httpx2.Response(response.status_code, headers=response.headers, content=bytes(body), request=request)


class _IsolatedSdkClient(openai.AsyncOpenAI):
    """Sends none of the headers that the SDK builds from environment variables, such as OPENAI_CUSTOM_HEADERS."""

    @property
    def default_headers(self) -> dict[str, str | openai.Omit]:
        return {"Accept": "application/json", "Content-Type": "application/json", "User-Agent": self.user_agent}


class ChatClient:
    """One agent's client of its endpoint. Concurrent requests share the retry window and the rate limit on notices.

    The SDK's retries are disabled, because they handle neither a failure inside HTTP 200 nor a Retry-After above two
    minutes.
    """

    def __init__(self, agent_name: str, model_name: str, endpoint: ApiEndpoint) -> None:
        self._agent_name = agent_name
        self._model_name = model_name
        self._endpoint = endpoint
        self._ssl_context = httpx2.create_ssl_context()
        self._success_count = 0
        self._reports_finish_reasons = False
        self._last_notice_time = -math.inf

    def open_connection(self) -> openai.AsyncOpenAI:
        """Return an SDK client for one task, because the overhead of a shared pool is quadratic in its connections."""
        # An explicit transport bypasses proxies: httpx2 reads the proxy variables only if it builds the transport.
        transport = httpx2.AsyncHTTPTransport(verify=self._ssl_context) if self._endpoint.is_loopback else None
        return _IsolatedSdkClient(
            api_key="unused",  # Without one, the SDK reads OPENAI_API_KEY. `_send_request` sets the credentials.
            base_url=self._endpoint.base_url,
            max_retries=0,
            http_client=_BoundedHttpClient(verify=self._ssl_context, transport=transport),
        )

    async def complete(
        self, connection: openai.AsyncOpenAI, messages: Messages, parameters: Parameters, token_limit: int
    ) -> ChatResult:
        """Request a completion, and retry transient failures. While it retries, the seat's deadline is suspended.

        Args:
            connection: The calling task's client, from `open_connection`.
            messages: The prompt.
            parameters: All fields of the request except the model and the messages.
            token_limit: The limit on LLM tokens that `parameters` contains. It determines the timeout.

        Returns:
            The model's reply, with the API key redacted.

        Raises:
            RejectedRequestError: The server rejected the request as invalid.
            ModelError: Any other failure is permanent, or has lasted for the entire retry window.
        """
        schedule = _RetrySchedule()
        with contextlib.ExitStack() as provider_wait:
            for attempt_count in itertools.count(1):
                try:
                    response = await self._send_with_notices(connection, messages, parameters, token_limit)
                    result = parse_response(response, token_limit, requires_finish_reason=self._reports_finish_reasons)
                    break
                except PermanentError as error:
                    raise self._convert_permanent_error(error) from None
                except TransientError as error:
                    delay_seconds = self._choose_delay(error, schedule, attempt_count)
                    summary = self._summarize_error(error)
                    self._print_notice("retrying", seconds=round(delay_seconds, 1), problem=summary)
                if attempt_count == 1:
                    provider_wait.enter_context(waiting_for_provider())
                await sleep(delay_seconds)
        self._success_count += 1
        self._reports_finish_reasons |= result.completion.finish_reason is not None
        redacted_text = self._endpoint.redact_reply(result.completion.text)
        return result._replace(completion=replace(result.completion, text=redacted_text))

    def build_error(self, message: str) -> ModelError:
        """Return an error whose `message` is prefixed with the agent's name."""
        return ModelError(f"{self._agent_name}: {message}")

    def _choose_delay(self, error: TransientError, schedule: _RetrySchedule, attempt_count: int) -> float:
        """Return the seconds to wait before the next attempt, or raise `ModelError` if retries must end."""
        summary = self._summarize_error(error)
        if error.retry_after_seconds > MAX_RETRY_AFTER_SECONDS:
            raise self.build_error(
                f"the server requests a retry after {error.retry_after_seconds:.0f} s, which exceeds the limit of "
                f"{MAX_RETRY_AFTER_SECONDS} s: {summary}"
            ) from None
        is_first_contact = error.suggests_wrong_url and not self._success_count
        failing_seconds = schedule.measure_failing_seconds(self._success_count)
        window_seconds = FIRST_CONTACT_WINDOW_SECONDS if is_first_contact else RETRY_WINDOW_SECONDS
        if failing_seconds >= window_seconds:
            message = f"the request failed after {attempt_count} attempts in {failing_seconds:.0f} s: {summary}"
            raise self.build_error(message) from None
        return schedule.add_delay(error.retry_after_seconds)

    async def _send_with_notices(
        self, connection: openai.AsyncOpenAI, messages: Messages, parameters: Parameters, token_limit: int
    ) -> httpx2.Response:
        with unwrap_exception_group():
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self._report_slow_response)
                response = await self._send_request(connection, messages, parameters, token_limit)
                tasks.cancel_scope.cancel()
        return response

    async def _report_slow_response(self) -> None:
        """Print periodic notices and suspend the seat's deadline. A stalled request is treated as a slow one."""
        await anyio.sleep(SLOW_RESPONSE_SECONDS)
        with waiting_for_provider():
            for interval_count in itertools.count(1):
                self._print_notice("waiting for a response", seconds=interval_count * SLOW_RESPONSE_SECONDS)
                await anyio.sleep(SLOW_RESPONSE_SECONDS)

    async def _send_request(
        self, connection: openai.AsyncOpenAI, messages: Messages, parameters: Parameters, token_limit: int
    ) -> httpx2.Response:
        timeout_seconds = _BASE_TIMEOUT_SECONDS + token_limit * _TIMEOUT_SECONDS_PER_TOKEN
        try:
            # A read timeout is insufficient: OpenRouter sends whitespace while it waits for its upstream provider.
            with anyio.fail_after(timeout_seconds):
                raw_response = await connection.chat.completions.with_raw_response.create(
                    model=self._model_name,
                    messages=[],
                    # In `extra_body`, the messages skip the SDK's conversion of typed arguments.
                    extra_body={"messages": messages, **parameters},
                    extra_headers={"Authorization": openai.omit, **self._endpoint.headers},
                    timeout=httpx2.Timeout(None, connect=_CONNECT_TIMEOUT_SECONDS),
                )
        except openai.APIStatusError as error:
            return error.response
        except openai.APIConnectionError as error:
            cause = error.__cause__ or error
            raise TransientError(f"{type(cause).__name__}: {cause}", suggests_wrong_url=True) from None
        except TimeoutError:
            raise TransientError(f"no response within {timeout_seconds:.0f} s") from None
        return raw_response.http_response

    def _convert_permanent_error(self, error: PermanentError) -> ModelError:
        summary = self._summarize_error(error)
        if error.status in (401, 403) or (error.status == 400 and "API key" in summary):
            return self.build_error(f"{summary} ({self._endpoint.describe_key_source()})")
        if error.status in (400, 422):
            rejection = RejectedRequestError(f"{self._agent_name}: {summary}")
            rejection.raw_message = str(error)[:_MAX_RAW_MESSAGE_LENGTH]
            rejection.summary = summary
            return rejection
        return self.build_error(summary)

    def _summarize_error(self, error: Exception) -> str:
        """Return the message of `error` on one line, truncated and with the API key redacted."""
        words = self._endpoint.redact_key(str(error)).split(maxsplit=_MAX_SUMMARY_LENGTH)
        return " ".join(words)[:_MAX_SUMMARY_LENGTH]

    def _print_notice(self, event: str, **fields: object) -> None:
        if time.monotonic() - self._last_notice_time >= _NOTICE_INTERVAL_SECONDS:
            self._last_notice_time = time.monotonic()
            diagnostics.warning(event, agent=self._agent_name, **fields)


class _RetrySchedule:
    """The exponential backoff of one request, and how long the provider has been failing."""

    def __init__(self) -> None:
        self._backoff_seconds = _INITIAL_BACKOFF_SECONDS
        self._success_count: int | None = None
        self._start_time = 0.0
        self._delayed_seconds = 0.0

    def measure_failing_seconds(self, success_count: int) -> float:
        """Return the seconds since the first failure that followed the agent's latest success.

        A success of any request restarts the time, because under a low quota some requests fail while others succeed.
        """
        if success_count != self._success_count:
            self._success_count = success_count
            self._start_time = time.monotonic()
            self._delayed_seconds = 0.0
        return max(self._delayed_seconds, time.monotonic() - self._start_time)

    def add_delay(self, retry_after_seconds: float) -> float:
        """Return the next delay, which has jitter and is at least `retry_after_seconds`, and double the backoff."""
        delay_seconds = max(retry_after_seconds, self._backoff_seconds * random.uniform(0.5, 1))
        self._backoff_seconds = min(2 * self._backoff_seconds, _MAX_BACKOFF_SECONDS)
        self._delayed_seconds += delay_seconds
        return delay_seconds
