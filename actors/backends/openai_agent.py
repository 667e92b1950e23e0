"""The `openai:MODEL@URL` agent, for any server of OpenAI's chat completions API, including vLLM's."""

import concurrent.futures
import contextlib
import math
import re
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence

import anyio
import anyio.from_thread
import openai
from msgspec.structs import replace

from actors.backends.config import (
    REPLY_TOKEN_LIMIT,
    PromptRenderer,
    Question,
    SamplingConfig,
    draw_sampling_seed,
    split_model_url,
)
from actors.backends.openai_api.client import ChatClient, RejectedRequestError
from actors.backends.openai_api.endpoint import ApiEndpoint
from actors.backends.openai_api.negotiation import REASONING_TOKEN_LIMIT, Negotiation
from actors.errors import unwrap_exception_group
from replay.tabular.reply_columns import sum_known_values
from speedrun.actions.action import Completion
from speedrun.observations.memory import Messages
from speedrun.observations.observation import Observation

_DEFAULT_CONCURRENCY = 16
_EPISODES_PER_CONNECTION = 4
_CANCELLATION_POLL_SECONDS = 0.1
# The words with which OpenAI, vLLM, llama.cpp, Anthropic and Gemini reject a prompt that exceeds the context.
_CONTEXT_ERROR = re.compile(r"context[ _](?:length|window|size)|prompt is too long|input token count", re.IGNORECASE)


class OpenAIAgent:
    """An agent that requests its replies from a server.

    Attributes:
        agent_name: The agent's name in the log.
        log_details: The options and the negotiated request fields that the log records.
        episodes_at_once: The preferred number of observations per batch.
        needs_replies: Whether the model's memory consists of its own earlier replies.
    """

    def __init__(self, model_at_url: str, /, **options: object) -> None:
        """Probe the endpoint to determine the request fields, which then stay fixed. This blocks until it is done.

        Args:
            model_at_url: The model's name on the server and the server's URL, as `MODEL@URL`.
            **options: The fields of `SamplingConfig`.

        Raises:
            AgentError: `model_at_url`, an option or an API key is invalid.
            ModelError: The server is unreachable, or rejects the key, the model or an explicit option.
        """
        model_name, url = split_model_url(model_at_url)
        self._config = SamplingConfig.from_options(options)
        endpoint = ApiEndpoint(url, self._config.api_key_env)
        self._prompt_renderer = PromptRenderer(self._config.prompt)
        self._concurrency = self._config.concurrency or _DEFAULT_CONCURRENCY
        self._request_semaphore = anyio.Semaphore(self._concurrency)
        self.agent_name = f"openai:{model_at_url}"
        self.needs_replies = self._config.needs_replies
        self.episodes_at_once = _EPISODES_PER_CONNECTION * self._concurrency

        self._client = ChatClient(self.agent_name, model_name, endpoint)
        negotiation = Negotiation(
            self._client, endpoint.provider, self._config, is_temperature_explicit="temperature" in options
        )
        self._request_format = _run_cancellably(negotiation.find_format)
        self.log_details = self._config.build_details(self._prompt_renderer) | self._request_format.build_details()

    async def act_batch(self, observations: Sequence[Observation], ask: Question | None = None) -> list[Completion]:
        """Return the model's reply to each observation, or to the question that `ask` appends to its prompt.

        Raises:
            ModelError: A request failed permanently or for the entire retry window, or the model's reasoning exceeded
                the default token limit.
        """
        prompts = [self._config.iter_prompts(observation, self._prompt_renderer, ask) for observation in observations]
        return await self._complete_concurrently(prompts, map(draw_sampling_seed, observations))

    talk_batch = act_batch  # The prompt says whether the seat talks or moves.

    async def complete_batch(self, prompts: Sequence[Messages], seeds: Sequence[int]) -> list[Completion]:
        """Return the reply to each of `prompts`, sampled with its seed. It raises like `act_batch`."""
        return await self._complete_concurrently([iter([prompt]) for prompt in prompts], seeds)

    async def _complete_concurrently(
        self, prompts: Sequence[Iterator[Messages]], seeds: Iterable[int]
    ) -> list[Completion]:
        """Return one reply per item of `prompts`, each of which yields a prompt and then shorter alternatives."""
        completions_by_index: dict[int, Completion] = {}
        pending_requests = enumerate(zip(prompts, seeds, strict=True))

        async def complete_pending() -> None:
            async with self._client.open_connection() as connection:
                for index, (alternatives, seed) in pending_requests:
                    async with self._request_semaphore:  # Several seats may share this agent.
                        completions_by_index[index] = await self._complete_first_fitting(connection, alternatives, seed)

        with unwrap_exception_group():
            async with anyio.create_task_group() as tasks:
                for _ in range(min(self._concurrency, len(prompts))):
                    tasks.start_soon(complete_pending)
        return [completions_by_index[index] for index in range(len(prompts))]

    async def _complete_first_fitting(
        self, connection: openai.AsyncOpenAI, alternatives: Iterator[Messages], seed: int
    ) -> Completion:
        """Return the reply to the first of `alternatives` that leaves room for it in the model's context."""
        start_time = time.monotonic()
        replies: list[Completion] = []
        for prompt in alternatives:
            try:
                reply = await self._request_completion(connection, prompt, seed)
            except RejectedRequestError as rejection:
                if not _CONTEXT_ERROR.search(rejection.raw_message):
                    raise
                last_rejection = rejection
                continue
            replies.append(self._config.attach_usage(reply, self._request_format.adapt_messages(prompt), 0.0))
            # llama.cpp accepts any prompt that fits, and ends the reply when the context is full.
            token_counts = [item.completion_tokens or math.inf for item in replies]
            if reply.finish_reason != "length" or token_counts[-1] >= self._request_format.token_limit:
                break
            if len(replies) > 1 and token_counts[-1] <= token_counts[-2]:  # The cause is a limit of the server's own.
                replies.reverse()
                break
        if not replies:
            raise last_rejection
        cost = sum_known_values(item.cost for item in replies)
        return replace(replies[-1], latency=time.monotonic() - start_time, cost=cost)

    async def _request_completion(self, connection: openai.AsyncOpenAI, messages: Messages, seed: int) -> Completion:
        request_format = self._request_format
        result = await request_format.send(self._client, connection, messages, seed)
        completion = result.completion
        if completion.finish_reason != "length":
            return completion
        has_default_limit = self._config.max_tokens is None and request_format.token_limit == REPLY_TOKEN_LIMIT
        if has_default_limit and result.has_reasoning:
            raise self._client.build_error(
                f"the model did not reason when it was probed, but its reasoning has exhausted the default limit of "
                f"{REPLY_TOKEN_LIMIT} LLM tokens; start a new run with --max-tokens {REASONING_TOKEN_LIMIT}"
            )
        if request_format.starts_in_reasoning and "</think>" not in completion.text:
            # Without the opening marker, an action that the truncated reasoning mentions would be played.
            return replace(completion, text=f"<think>{completion.text}")
        return completion


def _run_cancellably[Result](function: Callable[[], Awaitable[Result]]) -> Result:
    """Run `function` on a new event loop. In a worker thread, stop if the awaiting task is canceled."""
    with anyio.from_thread.start_blocking_portal() as portal:
        future = portal.start_task_soon(function)
        while not concurrent.futures.wait([future], _CANCELLATION_POLL_SECONDS).done:
            with contextlib.suppress(anyio.NoEventLoopError):
                anyio.from_thread.check_cancelled()
        return future.result()
