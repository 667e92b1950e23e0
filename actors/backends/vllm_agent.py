"""The `vllm:MODEL` agent: a model or a LoRA adapter that a vLLM engine runs."""

import functools
import math
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from actors.backends.config import PromptRenderer, Question, draw_sampling_seed
from actors.backends.model_source import ModelSource
from actors.backends.vllm_api.client import MAX_TEMPERATURE, GenerationSettings, VLLMClient
from actors.backends.vllm_api.engine import Engine, PrivateEngine
from actors.errors import ModelError
from actors.infra.token_meter import record_billed_tokens
from speedrun.actions.action import Completion
from speedrun.errors import AgentError
from speedrun.observations.memory import Messages
from speedrun.observations.observation import Observation

if TYPE_CHECKING:
    from actors.backends.transformers_agent import HuggingFaceAgent

_BATCH_SIZE = 512


class VLLMAgent:
    """An agent that generates its replies with vLLM. Agents with the same base model share an engine.

    Attributes:
        agent_name: The agent's name in the log.
        log_details: The model's revision and the options that the log records.
        episodes_at_once: The number of sequences per batch.
        needs_replies: Whether the model's memory consists of its own earlier replies.
    """

    def __init__(self, model_name: str, /, *, engine: Any = None, **options: object) -> None:
        """Start an engine for the model, or reuse one.

        Args:
            model_name: The Hub name or directory of a model or an adapter.
            engine: A dict of further keyword arguments of `vllm.LLM`, such as `gpu_memory_utilization`, or the
                `VLLMClient` of a server that already runs the base model.
            **options: The fields of `SamplingConfig`.

        Raises:
            AgentError: An option is unknown or invalid.
            SpeedRunError: The model cannot be loaded.
        """
        source = ModelSource.resolve(model_name)
        self._config = source.metadata.merge_options(options)
        if self._config.temperature > MAX_TEMPERATURE:
            raise AgentError(f"temperature is {self._config.temperature:g}, but vLLM allows at most {MAX_TEMPERATURE}")
        self._prompt_renderer = PromptRenderer(self._config.prompt)
        self._chat_format = source.load_chat_format(source.load_tokenizer(), bool(self._config.thinking))
        if self._chat_format.always_reasons:
            self._config = self._config.with_reasoning_limit()
        self.episodes_at_once = self._config.concurrency or _BATCH_SIZE
        self.needs_replies = self._config.needs_replies
        self._engine = _select_engine(source, engine)
        # vLLM does not return hidden states, so Transformers runs the opponent head. Its weights are loaded first, so
        # that the engine is sized for the memory that they leave.
        self._head_agent: HuggingFaceAgent | None = None
        if source.head_path and self._config.guess:
            from actors.backends import transformers_agent

            self._head_agent = transformers_agent.HuggingFaceAgent(model_name, **options)
        self._engine_key = object()
        self._load_adapter(model_name, source)

    def _load_adapter(self, model_name: str, source: ModelSource) -> None:
        self._engine.attach(self._engine_key, source)
        self.agent_name = f"vllm:{model_name}"
        option_details = self._config.build_details(self._prompt_renderer, has_head=bool(source.head_path))
        self.log_details = source.details | option_details

    def switch_adapter(self, adapter: str) -> None:
        """Replace the adapter with `adapter`, which must have the same base model. Call this only between runs."""
        self._load_adapter(adapter, ModelSource.resolve(adapter))
        if self._head_agent:
            self._head_agent.switch_adapter(adapter)

    def predict_opponents(self, observations: Sequence[Observation]) -> list[list[float]]:
        """Return the opponent head's probabilities of `OPPONENT_CLASSES`, for each other seat of each observation.

        Raises:
            ModelError: The model has no opponent head, or the `guess` option is false.
        """
        if self._head_agent is None:
            raise ModelError(f"{self.agent_name} has no opponent head, or its guess option is false")
        return self._head_agent.predict_opponents(observations)

    def unload(self) -> None:
        """Release the engine and the opponent head. The agent cannot be used afterwards."""
        self._engine.detach(self._engine_key)
        if self._head_agent:
            self._head_agent.unload()
        del self._engine

    def act_batch(self, observations: Sequence[Observation], ask: Question | None = None) -> list[Completion]:
        """Return the model's reply to each observation, or to the question that `ask` appends to its prompt.

        Raises:
            ModelError: A prompt and the token limit together exceed the engine's context length, or the engine failed.
        """
        max_length = math.inf
        if self._config.memory != "none":
            max_length = self._engine.get_context_length() - self._config.token_limit
        if self._head_agent:
            prompts = self._head_agent.build_prompts(observations, ask, max_length)
        else:
            fits_context = functools.partial(self._chat_format.is_prompt_within, max_length)
            prompts = [
                self._config.select_prompt(item, self._prompt_renderer, ask, fits_context) for item in observations
            ]
        return self.complete_batch(prompts, list(map(draw_sampling_seed, observations)))

    talk_batch = act_batch  # The prompt says whether the seat talks or moves.

    def complete_batch(self, prompts: Sequence[Messages], seeds: Sequence[int]) -> list[Completion]:
        """Return the reply to each of `prompts`, sampled with its seed. It raises like `act_batch`."""
        start_time = time.monotonic()
        config, chat_format = self._config, self._chat_format
        prompt_ids = chat_format.encode(prompts) if prompts else []
        settings = GenerationSettings(
            config.temperature, config.token_limit, chat_format.stop_token_ids, top_p=config.top_p or 1.0
        )
        replies = self._engine.generate(self._engine_key, prompt_ids, seeds, settings)
        latency_seconds = time.monotonic() - start_time
        completions = []
        for prompt, token_ids, reply in zip(prompts, prompt_ids, replies, strict=True):
            text = chat_format.decode(reply.token_ids)
            completion = Completion(text, len(token_ids), len(reply.token_ids), reply.finish_reason)
            record_billed_tokens(len(token_ids) + len(reply.token_ids))
            completions.append(config.attach_usage(completion, prompt, latency_seconds))
        return completions


def _select_engine(source: ModelSource, engine_option: object) -> Engine:
    if isinstance(engine_option, VLLMClient):
        engine_option.check_base_model(source.base)
        return Engine(engine_option)
    if not isinstance(engine_option, dict | None):
        raise AgentError(f"the engine option is {engine_option!r}, but must be a dict of arguments for vllm.LLM")
    return PrivateEngine.get_or_create(source, engine_option or {})
