"""Limits activation checkpointing to the layers whose activations do not fit in the GPU's free memory.

Checkpointing a layer computes its forward pass twice. The number of tokens in a pass varies with its prompts and their
common prefixes, so the choice is made before each pass. In this module, "token" means an LLM token.
"""

from collections.abc import Callable
from typing import Any

import torch
from transformers.modeling_layers import GradientCheckpointingLayer

from actors.backends.device_memory import read_memory_limit
from actors.backends.model_size import ModelSize
from trainers.resources.memory_budget import (
    TRAINER_WORKSPACE_BYTES,
    MemoryModel,
    count_checkpointed_values,
    select_server_gpu,
)

# A layer keeps fewer values than this multiple of its linear layers' input and output widths. A test measures it.
_KEPT_VALUES_PER_LINEAR_WIDTH = 1.6
_USABLE_MEMORY_FRACTION = 0.8  # The remainder is for fragmentation.


def estimate_layer_bytes(size: ModelSize, token_count: int, bytes_per_value: int) -> float:
    """Return the memory that one layer without checkpointing keeps for the backward pass."""
    return _KEPT_VALUES_PER_LINEAR_WIDTH * size.linear_width_sum / size.layer_count * token_count * bytes_per_value


def limit_checkpointing(model: Any, memory_model: MemoryModel, read_available_bytes: Callable[[], float]) -> None:
    """Make each training pass of `model` checkpoint as few layers as possible.

    This has an effect only while activation checkpointing is enabled for `model`.

    Args:
        model: A PEFT model.
        memory_model: The description of `model`.
        read_available_bytes: The function that returns the memory that the activations of a pass may use.
    """
    backbone = model.get_base_model().base_model
    layers = [module for module in backbone.modules() if isinstance(module, GradientCheckpointingLayer)]
    size, bytes_per_value = memory_model.size, memory_model.bytes_per_value

    def select_layers(_module: torch.nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        is_enabled = getattr(backbone, "gradient_checkpointing", False)
        if not (is_enabled and backbone.training and torch.is_grad_enabled()):
            return
        input_ids = arguments[0] if arguments else keywords.get("input_ids")
        kept_count = 0
        if input_ids is not None:
            token_count = input_ids.numel()
            spare_bytes = read_available_bytes() - token_count * count_checkpointed_values(size) * bytes_per_value
            kept_count = int(spare_bytes // estimate_layer_bytes(size, token_count, bytes_per_value))
        # The last layers keep their activations, which the backward pass frees before it recomputes any others.
        for index, layer in enumerate(reversed(layers)):
            layer.gradient_checkpointing = index >= kept_count

    backbone.register_forward_pre_hook(select_layers, with_kwargs=True)


def create_gpu_memory_reader(memory_model: MemoryModel) -> Callable[[], float]:
    """Return a function that returns the memory on this process's GPU that activations may use."""
    # The actors allocate their batches while the trainer runs.
    reserved_bytes = memory_model.estimate_actor_batch_bytes() + TRAINER_WORKSPACE_BYTES
    limit_bytes = read_memory_limit()
    neighbor_bytes = memory_model.estimate_components().actors - memory_model.estimate_actor_batch_bytes()
    if select_server_gpu(memory_model.recipe) == 0:
        neighbor_bytes += memory_model.estimate_server_bytes(limit_bytes)

    def read_available_bytes() -> float:
        capacity = min(torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved(), limit_bytes - neighbor_bytes)
        return float(_USABLE_MEMORY_FRACTION * (capacity - torch.cuda.memory_allocated() - reserved_bytes))

    return read_available_bytes
