"""The `hf:MODEL` agent: a model or a LoRA adapter that Transformers runs on a CPU or a CUDA GPU."""

import functools
import math
import threading
import time
import weakref
from collections.abc import Sequence

from actors.backends.adapter_pool import AdapterPool
from actors.backends.config import PromptRenderer, Question, draw_sampling_seed
from actors.backends.decoding import BatchDecoder
from actors.backends.model_source import ModelSource
from actors.backends.opponent_head import HeadInput, OpponentHead
from actors.errors import ModelError
from actors.infra.token_meter import record_billed_tokens
from speedrun.actions.action import Completion
from speedrun.observations.memory import Messages
from speedrun.observations.observation import Observation

_CPU_BATCH_SIZE = 32
_GPU_BATCH_SIZE = 128
_PREDICTION_TOKENS_PER_SEAT = 16  # This exceeds the length of one seat's part of the opponent head's line.


class HuggingFaceAgent:
    """An agent that generates its replies in this process. Agents with the same base model share its weights.

    Attributes:
        agent_name: The agent's name in the log.
        log_details: The model's revision and the options that the log records.
        episodes_at_once: The number of sequences per batch.
        needs_replies: Whether the model's memory consists of its own earlier replies.
    """

    def __init__(self, model_name: str, /, **options: object) -> None:
        """Load the model.

        Args:
            model_name: The Hub name or directory of a model or an adapter.
            **options: The fields of `SamplingConfig`.

        Raises:
            AgentError: An option is unknown or invalid.
            ModelError: The model cannot be loaded.
        """
        source = ModelSource.resolve(model_name)
        config = source.metadata.merge_options(options)
        self._prompt_renderer = PromptRenderer(config.prompt)
        self._chat_format = source.load_chat_format(source.load_tokenizer(), bool(config.thinking))
        if self._chat_format.always_reasons:
            config = config.with_reasoning_limit()
        self._config = config
        self.needs_replies = config.needs_replies

        self._adapter_pool = AdapterPool.get_or_load(source)
        self._adapter_name: str | None = None
        self._inference_lock = threading.Lock()
        self._load_adapter(model_name, source)
        model = self._adapter_pool.get_model(self._adapter_name)
        self._decoder = BatchDecoder(
            model, self._chat_format.stop_token_ids, config.temperature, config.token_limit, config.top_p or 1.0
        )
        context_length = getattr(model.config.get_text_config(), "max_position_embeddings", None) or math.inf
        self._max_prompt_length = context_length - config.token_limit
        # PyTorch aborts the process if Python exits while an abandoned thread is still running inference.
        weakref.finalize(self, _cancel_inference, self._decoder.cancel_event, self._inference_lock)
        default_batch_size = _CPU_BATCH_SIZE if model.device.type == "cpu" else _GPU_BATCH_SIZE
        self.episodes_at_once = config.concurrency or default_batch_size

    def _load_adapter(self, model_name: str, source: ModelSource) -> None:
        """Replace the adapter and the opponent head with those of `source`, which may have neither."""
        previous_adapter_name = self._adapter_name
        self._adapter_name = self._adapter_pool.load_adapter(source.adapter) if source.adapter else None
        self._adapter_pool.unload_adapter(previous_adapter_name)
        model = self._adapter_pool.get_model(self._adapter_name)
        self._head = OpponentHead(model, self._chat_format, source.head_path) if source.head_path else None
        self.agent_name = f"hf:{model_name}"
        option_details = self._config.build_details(self._prompt_renderer, has_head=bool(source.head_path))
        self.log_details = source.details | option_details

    def switch_adapter(self, adapter: str) -> None:
        """Replace the adapter with `adapter`, which must have the same base model. Call this only between runs."""
        with self._inference_lock:
            self._load_adapter(adapter, ModelSource.resolve(adapter))
            self._decoder.clear_prefix_cache()

    def unload(self) -> None:
        """Release the adapter and this agent's references to the base model. The agent cannot be used afterwards."""
        self._adapter_pool.unload_adapter(self._adapter_name)
        del self._decoder, self._adapter_pool, self._head

    def predict_opponents(self, observations: Sequence[Observation]) -> list[list[float]]:
        """Return the opponent head's probabilities of `OPPONENT_CLASSES`, for each other seat of each observation.

        Raises:
            ModelError: The model has no opponent head.
        """
        if self._head is None:
            raise ModelError(f"{self.agent_name} has no opponent head")
        with self._inference_lock, self._adapter_pool.use_adapter(self._adapter_name):
            head_inputs = [
                HeadInput.from_observation(self._prompt_renderer(observation), observation)
                for observation in observations
            ]
            return self._head.predict_probabilities(head_inputs)

    def build_prompts(
        self, observations: Sequence[Observation], ask: Question | None = None, max_length: float = math.inf
    ) -> list[Messages]:
        """Return the prompt of each observation, with the opponent head's prediction line if it is enabled.

        The memory in a prompt is shortened until it fits both this model's context and `max_length` LLM tokens.
        """
        max_length = min(max_length, self._max_prompt_length)
        if self._head and observations:
            max_length -= _PREDICTION_TOKENS_PER_SEAT * observations[0].scenario.seats
        fits_context = functools.partial(self._chat_format.is_prompt_within, max_length)
        prompts = [self._config.select_prompt(item, self._prompt_renderer, ask, fits_context) for item in observations]
        if self._head is None or not self._config.guess:
            return prompts
        head_inputs = list(map(HeadInput.from_observation, prompts, observations, strict=True))
        with self._adapter_pool.use_adapter(self._adapter_name):
            return self._head.append_predictions(head_inputs)

    def act_batch(self, observations: Sequence[Observation], ask: Question | None = None) -> list[Completion]:
        """Return the model's reply to each observation, or to the question that `ask` appends to its prompt.

        Raises:
            ModelError: A prompt and the token limit together exceed the model's context length.
        """
        with self._inference_lock:
            prompts = [] if self._decoder.cancel_event.is_set() else self.build_prompts(observations, ask)
        return self.complete_batch(prompts, list(map(draw_sampling_seed, observations)))

    talk_batch = act_batch  # The prompt says whether the seat talks or moves.

    def complete_batch(self, prompts: Sequence[Messages], seeds: Sequence[int]) -> list[Completion]:
        """Return the reply to each of `prompts`, sampled with its seed. It raises like `act_batch`."""
        completions = []
        for start in range(0, len(prompts), self.episodes_at_once):
            rows = slice(start, start + self.episodes_at_once)
            with self._inference_lock, self._adapter_pool.use_adapter(self._adapter_name):
                if not self._decoder.cancel_event.is_set():
                    completions += self._generate_completions(prompts[rows], seeds[rows])
        return completions

    def _generate_completions(self, messages: Sequence[Messages], seeds: Sequence[int]) -> list[Completion]:
        start_time = time.monotonic()
        prompts = self._chat_format.encode(messages)
        prompt_length = max(map(len, prompts))
        if prompt_length > self._max_prompt_length:
            token_limit = self._config.token_limit
            raise ModelError(
                f"{self.agent_name}: a prompt of {prompt_length} LLM tokens and max_tokens={token_limit} exceed the "
                f"model's context length of {self._max_prompt_length + token_limit}; lower --max-tokens, or shorten "
                "the prompt"
            )
        replies = self._decoder.generate(prompts, list(seeds))
        latency_seconds = time.monotonic() - start_time
        completions = []
        for prompt_messages, prompt, reply in zip(messages, prompts, replies, strict=True):
            finish_reason = "stop" if reply[-1] in self._decoder.stop_token_ids else "length"
            completion = Completion(self._chat_format.decode(reply), len(prompt), len(reply), finish_reason)
            record_billed_tokens(len(prompt) + len(reply))
            completions.append(self._config.attach_usage(completion, prompt_messages, latency_seconds))
        return completions


def _cancel_inference(cancel_event: threading.Event, inference_lock: threading.Lock) -> None:
    """Cancel decoding, and wait until no thread is running the model."""
    cancel_event.set()
    with inference_lock:
        pass
