"""Estimates the memory of the trainer, the vLLM server and the actors, and divides a device between them.

The estimate uses only the model's configuration, so it precedes the download of any weights. In this module, "token"
means an LLM token.
"""

import math
from typing import Literal, NamedTuple, Self

import torch

from actors.backends.device_memory import GIB, DeviceMemory, read_device_memory, read_memory_limit
from actors.backends.model_size import ModelSize, load_model_config
from actors.backends.model_source import ModelSource
from actors.backends.vllm_api.client import MAX_SEQUENCES
from actors.backends.vllm_api.memory import compute_cache_bytes, estimate_engine_bytes
from actors.backends.weights import has_fast_bf16
from speedrun.errors import SpeedRunError
from trainers.config.launcher_environment import count_local_processes
from trainers.config.recipe import Recipe
from trainers.resources.backend_selection import (
    has_acting_model,
    needs_vllm_in_training,
    select_sampler,
    uses_vllm,
)

# The maximum number of completions that Transformers samples per batch.
SAMPLING_BATCH_SIZE = 192
# The CUDA context, kernels and the tiles of the fused language-model head.
TRAINER_WORKSPACE_BYTES = 2 * GIB

_CUDA_CONTEXT_BYTES = GIB
_BYTES_PER_4BIT_WEIGHT = 0.53
_BYTES_PER_TRAINED_WEIGHT = 20  # The weight, its gradient, two optimizer moments and the KL reference's copy.
_ACTION_TREE_TOKENS = 256  # The prefix tree of the replies that the all-action update scores in one state.
_TRANSFORMERS_ACTOR_SEQUENCES = 128
_HEAD_SEQUENCES = 32
# The server's cache holds at least this many sequences of full length. vLLM queues the sequences that do not fit.
_MIN_CACHE_SEQUENCES = 8
# The cache takes this fraction of the memory that no component needs. The trainer keeps activations in the rest.
_SPARE_CACHE_FRACTION = 1 / 3
_MAX_CPU_CACHE_BYTES = GIB


class MemoryEstimate(NamedTuple):
    """The least memory that each component needs, in bytes. An unused component has 0.

    Attributes:
        sft_trainer: One SFT process: the model, its optimizer state and its activations.
        grpo_trainer: One GRPO process.
        server: The run's own vLLM server, which samples completions and plays episodes.
        actors: The copy of the model in Transformers that plays episodes, or that runs their opponent head.
    """

    sft_trainer: float
    grpo_trainer: float
    server: float
    actors: float

    def compute_peak_bytes(self, *, trainer_count: int = 1, with_server: bool = True) -> float:
        """Return the memory of the larger phase on a device that has the actors and `trainer_count` trainers."""
        grpo_bytes = trainer_count * self.grpo_trainer + self.actors + (self.server if with_server else 0)
        return max(trainer_count * self.sft_trainer, grpo_bytes)


class MemoryModel(NamedTuple):
    """The inputs from which the memory of a run is estimated.

    Attributes:
        recipe: The run's settings.
        size: The dimensions of the base model.
        lora_rank: The rank of the trained adapter.
        on_gpu: Whether the run uses a GPU.
        bytes_per_value: The size of a weight or an activation in PyTorch: 2 for bfloat16, and 4 for float32.
        has_head: Whether the adapter has an opponent head.
    """

    recipe: Recipe
    size: ModelSize
    lora_rank: int
    on_gpu: bool = True
    bytes_per_value: int = 2
    has_head: bool = False

    @classmethod
    def load(cls, recipe: Recipe) -> Self:
        """Describe `recipe` on this machine.

        Raises:
            ModelError: The model's configuration cannot be loaded.
        """
        source = ModelSource.resolve(recipe.model)
        return cls(
            recipe,
            ModelSize.from_config(load_model_config(source.base)),
            source.adapter_rank or recipe.lora.rank,
            on_gpu=torch.cuda.is_available(),
            bytes_per_value=2 if has_fast_bf16() else 4,
            has_head=recipe.head.enabled or bool(source.head_path),
        )

    def estimate_components(self) -> MemoryEstimate:
        """Estimate each component, with activation checkpointing on a GPU and with the server's smallest cache."""
        recipe = self.recipe
        sft_tokens = recipe.sft.batch // recipe.processes // recipe.sft.accumulation * recipe.context
        sft_bytes = self._estimate_trainer_bytes(self._estimate_activation_bytes(sft_tokens))
        # Sampling and the backward pass do not overlap.
        grpo_peak = max(self._estimate_activation_bytes(self._count_grpo_tokens()), self._estimate_sampling_bytes())
        server_bytes = 0
        if needs_vllm_in_training(recipe) and not recipe.vllm_server:
            server_bytes = estimate_engine_bytes(self.size, self.lora_rank, on_gpu=self.on_gpu) + self._min_cache_bytes
        actor_batch_bytes = self.estimate_actor_batch_bytes()
        return MemoryEstimate(
            sft_trainer=sft_bytes if recipe.data.examples else 0,
            grpo_trainer=self._estimate_trainer_bytes(grpo_peak) if recipe.has_grpo else 0,
            server=server_bytes,
            actors=self._inference_copy_bytes + actor_batch_bytes if actor_batch_bytes else 0,
        )

    def estimate_actor_batch_bytes(self) -> float:
        """Return the memory of a batch in the actors' copy of the model, or 0 if they have no copy."""
        if not has_acting_model(self.recipe):
            return 0
        if not uses_vllm(self.recipe):
            return self._estimate_transformers_cache_bytes(_TRANSFORMERS_ACTOR_SEQUENCES)
        return self._head_batch_bytes if self.has_head else 0

    def estimate_head_bytes(self) -> float:
        """Return the memory of the copy of the model that runs an opponent head beside vLLM, or 0 without a head."""
        return self._inference_copy_bytes + self._head_batch_bytes if self.has_head else 0

    def select_cache_bytes(self, free_bytes: float, *, shares_device: bool) -> float:
        """Return the size of the server's key-value cache.

        Args:
            free_bytes: The free memory of the server's device before any component has started.
            shares_device: Whether a trainer and the actors also run on that device.
        """
        estimate = self.estimate_components()
        spare_bytes = free_bytes - estimate.server
        if shares_device:
            spare_bytes = (spare_bytes - estimate.grpo_trainer - estimate.actors) * _SPARE_CACHE_FRACTION
        else:
            spare_bytes -= _CUDA_CONTEXT_BYTES  # This is a margin.
        useful_bytes = compute_cache_bytes(self.size, MAX_SEQUENCES * self.recipe.context)
        limit_bytes = useful_bytes if self.on_gpu else min(useful_bytes, _MAX_CPU_CACHE_BYTES)
        return max(self._min_cache_bytes, min(self._min_cache_bytes + spare_bytes, limit_bytes))

    def estimate_server_bytes(self, free_bytes: float) -> float:
        """Return the memory of a server that shares a device with `free_bytes`, or 0 if the run starts no server."""
        minimum_bytes = self.estimate_components().server
        if not minimum_bytes:
            return 0
        return minimum_bytes - self._min_cache_bytes + self.select_cache_bytes(free_bytes, shares_device=True)

    @property
    def _min_cache_bytes(self) -> int:
        return compute_cache_bytes(self.size, _MIN_CACHE_SEQUENCES * self.recipe.context)

    @property
    def _inference_copy_bytes(self) -> int:
        return self.size.parameter_count * self.bytes_per_value + (_CUDA_CONTEXT_BYTES if self.on_gpu else 0)

    @property
    def _head_batch_bytes(self) -> float:
        """The activations of one layer, because a pass without gradients frees those of the previous layer."""
        values_per_token = self.size.linear_width_sum / self.size.layer_count
        return _HEAD_SEQUENCES * self.recipe.context * values_per_token * self.bytes_per_value

    def _count_grpo_tokens(self) -> int:
        """Return the number of tokens in the largest forward pass of GRPO."""
        recipe, grpo = self.recipe, self.recipe.grpo
        pass_count = recipe.processes * grpo.accumulation
        prompt_length = recipe.context - recipe.max_tokens
        # A group's prompt is computed once, however many of its completions are in the pass.
        prompt_count = -(-grpo.prompts // pass_count)
        token_counts = []
        if grpo.samples_completions:
            completion_count = grpo.prompts * grpo.generations // pass_count
            # TRL shuffles a step's completions before it divides them between the passes.
            distinct_count = min(completion_count, -(-grpo.prompts // recipe.processes))
            token_counts.append(distinct_count * prompt_length + completion_count * recipe.max_tokens)
        if grpo.sampled_fraction != 1:
            tree_tokens = _ACTION_TREE_TOKENS
            if grpo.min_branch_probability:  # Besides the best reply, only those of this probability are complete.
                tree_tokens = min(tree_tokens, (int(1 / grpo.min_branch_probability) + 1) * recipe.max_tokens)
            token_counts.append(prompt_count * (prompt_length + tree_tokens))
        return max(token_counts)

    def _estimate_activation_bytes(self, token_count: int) -> float:
        size = self.size
        values_per_token: float = size.linear_width_sum
        if self.on_gpu:
            values_per_token = count_checkpointed_values(size)
        return token_count * values_per_token * self.bytes_per_value

    def _estimate_transformers_cache_bytes(self, sequence_count: int) -> int:
        return sequence_count * self.recipe.context * self.size.cache_values_per_token * self.bytes_per_value

    def _estimate_sampling_bytes(self) -> int:
        grpo = self.recipe.grpo
        if not grpo.samples_completions or select_sampler(self.recipe) != "transformers":
            return 0
        sample_count = grpo.prompts * grpo.generations * grpo.oversampling_factor // self.recipe.processes
        return self._estimate_transformers_cache_bytes(min(sample_count, SAMPLING_BATCH_SIZE))

    def _estimate_trainer_bytes(self, batch_bytes: float) -> float:
        base_bytes: float = self.size.parameter_count * self.bytes_per_value
        if self.recipe.load_in_4bit:
            base_bytes -= self.size.linear_parameter_count * (self.bytes_per_value - _BYTES_PER_4BIT_WEIGHT)
        adapter_bytes = self.size.linear_width_sum * self.lora_rank * _BYTES_PER_TRAINED_WEIGHT
        return base_bytes + adapter_bytes + batch_bytes + (TRAINER_WORKSPACE_BYTES if self.on_gpu else 0)


def count_checkpointed_values(size: ModelSize) -> float:
    """Return the number of activation values per token if every layer is checkpointed.

    Each layer keeps only its input, and one layer at a time keeps everything, together with its gradients.
    """
    return size.layer_count * size.hidden_size + 3 * size.linear_width_sum / size.layer_count


def select_server_gpu(recipe: Recipe) -> int:
    """Return the index of the GPU for the run's server: the first that has no trainer, or else 0."""
    trainer_count = count_local_processes(recipe)
    return trainer_count if torch.cuda.device_count() > trainer_count else 0


def compute_grpo_trainer_limit(model: MemoryModel, limit_bytes: float) -> float:
    """Return the part of `limit_bytes` that the server and the actors leave for a GRPO trainer on their GPU."""
    server_bytes = model.estimate_server_bytes(limit_bytes) if select_server_gpu(model.recipe) == 0 else 0
    return limit_bytes - server_bytes - model.estimate_components().actors


def limit_gpu_allocator(recipe: Recipe, phase: Literal["sft", "grpo"]) -> None:
    """Keep this trainer within its part of `SPEEDRUN_GPU_MEMORY_GIB`, if that is set and there is a GPU.

    PyTorch caches freed blocks until an allocation fails, so batches of varying shapes would fill the whole GPU.
    """
    limit_bytes = read_memory_limit()
    if limit_bytes == math.inf or not torch.cuda.is_available():
        return
    if phase == "grpo":
        limit_bytes = compute_grpo_trainer_limit(MemoryModel.load(recipe), limit_bytes)
    _, total_bytes = torch.cuda.mem_get_info()
    torch.cuda.set_per_process_memory_fraction(min(max(limit_bytes - _CUDA_CONTEXT_BYTES, 0) / total_bytes, 1.0))


def estimate_peak_bytes(recipe: Recipe) -> float:
    """Return the memory that `recipe` needs on this machine's first device, with the cache that the server selects.

    A trainer may use more, because it keeps activations in the memory that is still free.
    """
    model = MemoryModel.load(recipe)
    estimate = model.estimate_components()._replace(server=model.estimate_server_bytes(read_device_memory().free_bytes))
    return estimate.compute_peak_bytes(with_server=select_server_gpu(recipe) == 0)


def validate_memory(
    estimate: MemoryEstimate, memory: DeviceMemory, *, trainer_count: int = 1, with_server: bool = True
) -> None:
    """Check that the components fit in `memory`. The keywords are those of `MemoryEstimate.compute_peak_bytes`.

    Raises:
        SpeedRunError: A phase needs more than the free memory.
    """
    required_bytes = estimate.compute_peak_bytes(trainer_count=trainer_count, with_server=with_server)
    if required_bytes <= memory.free_bytes:
        return
    phase = "sft" if trainer_count * estimate.sft_trainer == required_bytes else "grpo"
    if not memory.is_gpu:
        raise SpeedRunError(
            f"the recipe needs about {required_bytes / GIB:.0f} GiB of memory, but this machine has "
            f"{memory.total_bytes / GIB:.0f} GiB and no GPU. Raise {phase}.accumulation, train a small model as the "
            "cpu recipe does, or rent a GPU with `speedrun launch`."
        )
    details = ""
    if phase == "grpo":
        server_bytes = estimate.server if with_server else 0
        parts = {"trainer": estimate.grpo_trainer, "vLLM": server_bytes, "actors": estimate.actors}
        details = f" ({', '.join(f'{name} {size / GIB:.1f}' for name, size in parts.items() if size)})"
    raise SpeedRunError(
        f"{phase.upper()} needs about {required_bytes / GIB:.1f} GiB{details}, but {_describe_free_memory(memory)}. "
        f"Raise {phase}.accumulation, lower context, or train a smaller model, as the gpu24 recipe does."
    )


def _describe_free_memory(memory: DeviceMemory) -> str:
    return f"{memory.free_bytes / GIB:.1f} of the GPU's {memory.total_bytes / GIB:.1f} GiB are available"


def check_memory(recipe: Recipe) -> None:
    """Check that this machine has the GPUs and the memory that `recipe` needs, without downloading weights.

    Raises:
        SpeedRunError: There are too few GPUs, or the estimate exceeds the available memory.
        ModelError: The model's configuration cannot be loaded.
    """
    estimate = MemoryModel.load(recipe).estimate_components()
    trainer_count = count_local_processes(recipe)
    if not torch.cuda.is_available():
        validate_memory(estimate, read_device_memory(), trainer_count=trainer_count)
        return
    gpu_count = torch.cuda.device_count()
    if trainer_count > gpu_count:
        raise SpeedRunError(
            f"processes is {trainer_count} on this machine, but the number of GPUs is {gpu_count}. Use one process "
            "per GPU."
        )
    server_gpu = select_server_gpu(recipe)
    validate_memory(estimate, read_device_memory(), with_server=server_gpu == 0)
    if server_gpu and estimate.server > (memory := read_device_memory(server_gpu)).free_bytes:
        raise SpeedRunError(
            f"vLLM needs about {estimate.server / GIB:.1f} GiB on GPU {server_gpu}, but "
            f"{_describe_free_memory(memory)}. Select other GPUs with CUDA_VISIBLE_DEVICES."
        )
