"""Loads a model's weights for PyTorch, on a GPU if there is one, and releases them."""

import gc
from collections.abc import Iterable
from typing import Any, Protocol

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM
from transformers.utils import logging

from actors.backends.model_source import ModelSource, wrap_model_load_errors


class SupportsUnload(Protocol):
    """An agent that holds a model's weights in this process."""

    def unload(self) -> None:
        """Release the weights. The agent cannot be used afterwards."""


def has_fast_bf16() -> bool:
    """Return whether the GPU, or else the CPU, supports bfloat16 natively. Emulation is much slower than float32."""
    if torch.cuda.is_available():
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("amx_bf16") or capabilities.get("avx512_bf16"))


def load_weights(source: ModelSource, *, trainable: bool = False, **options: object) -> Any:
    """Load the model of `source`, in bfloat16 if that is fast and otherwise in float32.

    An adapter is never merged into its base model, because merging in bfloat16 would round small updates to zero.

    Args:
        source: The model, or the adapter and its base model.
        trainable: Whether the adapter will be trained. Only then are its weights converted to float32.
        **options: Further arguments of `AutoModelForCausalLM.from_pretrained`.

    Returns:
        A PEFT model if `source` has an adapter, and otherwise a Transformers model.

    Raises:
        ModelError: The files cannot be loaded.
    """
    logging.disable_progress_bar()
    with wrap_model_load_errors(source.adapter or source.base):
        model = AutoModelForCausalLM.from_pretrained(
            source.base,
            dtype=torch.bfloat16 if has_fast_bf16() else torch.float32,
            device_map=f"cuda:{torch.cuda.current_device()}" if torch.cuda.is_available() else "cpu",
            trust_remote_code=False,
            **options,
        )
        if source.adapter is None:
            return model
        return PeftModel.from_pretrained(
            model, source.adapter, is_trainable=trainable, autocast_adapter_dtype=trainable
        )


def unload_agents(agents: Iterable[SupportsUnload]) -> None:
    """Unload `agents` and free their memory immediately, so that the next model fits."""
    for agent in agents:
        agent.unload()
    gc.collect()
    torch.cuda.empty_cache()
