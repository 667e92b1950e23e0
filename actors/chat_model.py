"""Defines `ChatModel`, the client of a language model for agents that users write."""

import functools
from collections.abc import Sequence
from typing import Unpack

from actors.agents.conditions import normalize_agent
from actors.agents.loader import ModelCache, complete_prompts
from actors.agents.spec import is_model_agent
from actors.backends.config import convert_prompt
from actors.config import AgentSource, ModelOptions
from actors.infra.async_bridge import run_blocking
from speedrun.actions.action import Completion
from speedrun.errors import AgentError
from speedrun.observations.memory import Messages


class ChatModel:
    """The client that `hf:`, `vllm:` and `openai:` agents use, with its retries, key handling and usage records.

    An agent that returns the resulting `Completion` gets its prompt, LLM tokens, latency and cost into the log.

    Attributes:
        log_details: The model's settings, which an agent can expose under the same name to have them logged.
    """

    def __init__(self, model: AgentSource, **options: Unpack[ModelOptions]) -> None:
        """Load the model, or probe its server.

        Args:
            model: `hf:MODEL`, `vllm:MODEL`, `openai:MODEL@URL`, or a condition with such an agent.
            **options: The keys of `ModelOptions`. The caller writes the prompts, so `prompt` and `memory` are unused.

        Raises:
            AgentError: `model` is not a language model, or an option is invalid.
            ModelError: The model cannot be loaded, or its server failed.
        """
        agent = normalize_agent(model)
        if not is_model_agent(agent):
            raise AgentError(f"the model must be hf:MODEL, vllm:MODEL or openai:MODEL@URL, not {model!r}")
        self._backend = ModelCache({"prompt": "full", **options}).get_or_load(agent)
        self.log_details = dict(self._backend.log_details)

    def complete(self, prompt: str | Messages, *, seed: int = 0) -> Completion:
        """Return the model's reply.

        Args:
            prompt: Text, or chat messages.
            seed: The seed of the sample. `observation.random.getrandbits(31)` makes it follow the run's seed.

        Raises:
            AgentError: `prompt` is neither text nor a list of chat messages.
            ModelError: The model or its server failed, or `prompt` exceeds its context.
        """
        return self.complete_batch([prompt], seeds=[seed])[0]

    async def complete_async(self, prompt: str | Messages, *, seed: int = 0) -> Completion:
        """Return the result of `complete` without blocking the event loop."""
        return (await self.complete_batch_async([prompt], seeds=[seed]))[0]

    def complete_batch(self, prompts: Sequence[str | Messages], *, seeds: Sequence[int] = ()) -> list[Completion]:
        """Return the reply to each of `prompts`, which are answered concurrently. The default seeds count from 0."""
        return run_blocking(functools.partial(self.complete_batch_async, prompts, seeds=seeds))

    async def complete_batch_async(
        self, prompts: Sequence[str | Messages], *, seeds: Sequence[int] = ()
    ) -> list[Completion]:
        """Return the result of `complete_batch` without blocking the event loop."""
        if isinstance(prompts, str) or (len(seeds) and len(seeds) != len(prompts)):
            raise AgentError("prompts must be a list, and seeds must be empty or have one seed per prompt")
        messages = [convert_prompt(prompt, "a prompt must be") for prompt in prompts]
        seeds = [int(seed) for seed in (seeds if len(seeds) else range(len(prompts)))]
        return await complete_prompts(self._backend, messages, seeds)
