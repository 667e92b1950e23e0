"""Samples GRPO's completions on the run's vLLM server, with the adapter's current weights."""

import contextlib
import shutil
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from accelerate import PartialState
from peft import PeftModel, get_peft_model_state_dict
from safetensors.torch import save_file

from actors.backends.model_source import ModelSource
from actors.backends.vllm_api.client import GeneratedReply, GenerationSettings, VLLMClient
from speedrun.errors import SpeedRunError
from trainers.config.recipe import Recipe
from trainers.core.collectives import broadcast_value, gather_items
from trainers.resources.backend_selection import connect_to_server, samples_with_vllm
from trainers.resources.inference_server import open_inference_server

_ADAPTER_DIRECTORY = "sampler"


type _Completions = tuple[list[list[int]], list[list[float]]]


class VLLMSampler:
    """Samples completions with the weights that the model has at each step.

    Every training process has one. The main process samples for all, so only it needs to reach the server.
    """

    def __init__(
        self, client: VLLMClient | None, model: PeftModel, settings: GenerationSettings, adapter_directory: Path
    ) -> None:
        """Create a sampler that owns `adapter_directory`. Only the main process has a `client`."""
        self._client = client
        self._model = model
        self._settings = settings
        self._adapter_directory = adapter_directory
        self._adapter_name: str | None = None
        self._loaded_step: int | None = None

    def sample(self, prompt_ids: Sequence[list[int]], seeds: Sequence[int], step: int) -> _Completions:
        """Sample one completion per prompt. Every process must call this, with the same number of prompts.

        Args:
            prompt_ids: The LLM tokens of each prompt.
            seeds: The seed of each completion.
            step: The optimizer step. The adapter is sent to the server whenever it changes.

        Returns:
            The LLM tokens of each completion, and the log-probability with which the server sampled each token.

        Raises:
            ModelError: A prompt exceeds the context, or the server failed.
        """
        all_prompt_ids, all_seeds = gather_items(list(prompt_ids)), gather_items(list(seeds))
        replies = []
        if self._client:
            if step != self._loaded_step:
                self.remove_adapter()
                self._adapter_name = self._client.load_adapter(str(self._save_adapter(step)))
                self._loaded_step = step
            replies = self._client.generate(self._adapter_name, all_prompt_ids, all_seeds, self._settings)
        start = PartialState().process_index * len(prompt_ids)
        replies = broadcast_value(replies, list[GeneratedReply])[start : start + len(prompt_ids)]
        return [reply.token_ids for reply in replies], [reply.log_probabilities for reply in replies]

    def remove_adapter(self) -> None:
        """Remove the last adapter from the server and from the disk."""
        if self._client:
            self._client.unload_adapter(self._adapter_name)
            self._adapter_name = self._loaded_step = None
            shutil.rmtree(self._adapter_directory, ignore_errors=True)

    def _save_adapter(self, step: int) -> Path:
        # Each step has its own path, because a network file system may serve a cached copy of a replaced file.
        path = self._adapter_directory / f"step-{step}"
        path.mkdir(parents=True)
        # vLLM converts the weights to 16 bits, so converting them here halves the data if the base model has 16 bits.
        dtype = self._model.get_input_embeddings().weight.dtype
        weights = get_peft_model_state_dict(self._model, adapter_name="default", save_embedding_layers=False)
        save_file({name: weight.to(dtype) for name, weight in weights.items()}, path / "adapter_model.safetensors")
        self._model.peft_config["default"].save_pretrained(path)
        return path


@contextlib.contextmanager
def open_sampler(
    recipe: Recipe, model: PeftModel, stop_token_ids: Collection[int], output_directory: Path
) -> Iterator[VLLMSampler | None]:
    """Yield the sampler of `model`, or None if the recipe samples nothing with vLLM.

    Args:
        recipe: The run's settings. If no server is running for it, one runs for the duration of the context.
        model: The model that is trained.
        stop_token_ids: The LLM tokens that end a completion.
        output_directory: A directory that the server can read, in which the adapter of each step is stored.

    Raises:
        SpeedRunError: The server is unreachable, or is not configured for the recipe.
    """
    if not (samples_with_vllm(recipe) and ModelSource.resolve(recipe.model).supports_vllm):
        yield None
        return
    with contextlib.ExitStack() as exit_stack:
        client = None
        if PartialState().is_main_process:
            exit_stack.enter_context(open_inference_server(recipe))
            client = connect_to_server(recipe)
            _check_log_probabilities(client, recipe.grpo.temperature)
        settings = GenerationSettings(
            recipe.grpo.temperature, recipe.max_tokens, stop_token_ids, with_log_probabilities=True
        )
        sampler = VLLMSampler(client, model, settings, output_directory / _ADAPTER_DIRECTORY)
        exit_stack.callback(sampler.remove_adapter)
        yield sampler


def _check_log_probabilities(client: VLLMClient, temperature: float) -> None:
    if temperature != 1 and not client.has_processed_log_probabilities():
        raise SpeedRunError(
            f"grpo.temperature is {temperature:g}, but the vLLM server reports log-probabilities at temperature 1, "
            "which would bias the importance sampling correction. Start it with --logprobs-mode processed_logprobs."
        )
