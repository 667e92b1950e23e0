"""Sizes a vLLM engine's key-value cache, so that the engine leaves room for other models on its device.

By default, vLLM takes nearly the whole GPU. In this module, "token" means an LLM token.
"""

from actors.backends.device_memory import GIB, DeviceMemory
from actors.backends.model_size import ModelSize, load_model_config
from actors.backends.vllm_api.server import GPU_ADAPTER_COUNT, round_lora_rank
from actors.errors import ModelError

BYTES_PER_VALUE = 2  # vLLM runs models in 16 bits.
ENGINE_WORKSPACE_BYTES = 3 * GIB  # The CUDA context, CUDA graphs, activations and logits.

_MAX_FREE_MEMORY_FRACTION = 0.92
# An agent's cache takes this fraction of the memory that its weights leave, within the following limits.
_AGENT_CACHE_FRACTION = 0.25
_MIN_AGENT_CACHE_TOKENS = 2**15
_MAX_AGENT_CACHE_TOKENS = {"gpu": 2**18, "cpu": 2**15}
_USER_MEMORY_OPTIONS = {"gpu_memory_utilization", "kv_cache_memory_bytes"}
# These options change the size of the weights on each GPU.
_WEIGHT_OPTIONS = {"quantization", "tensor_parallel_size", "pipeline_parallel_size", "cpu_offload_gb"}


def estimate_engine_bytes(size: ModelSize, lora_rank: int | None, *, on_gpu: bool) -> int:
    """Return the memory of an engine without its cache: the weights, the adapters up to `lora_rank` and workspace."""
    adapter_values = GPU_ADAPTER_COUNT * size.linear_width_sum * round_lora_rank(lora_rank) if lora_rank else 0
    return (size.parameter_count + adapter_values) * BYTES_PER_VALUE + (ENGINE_WORKSPACE_BYTES if on_gpu else 0)


def compute_cache_bytes(size: ModelSize, token_count: int) -> int:
    """Return the size of a key-value cache for `token_count` tokens."""
    return token_count * size.cache_values_per_token * BYTES_PER_VALUE


def build_cache_options(cache_bytes: float) -> dict[str, object]:
    """Return the engine options for a cache of `cache_bytes`.

    With a fixed size, vLLM does not profile the GPU's free memory, which other processes may change meanwhile. It
    then uses `gpu_memory_utilization` only to check that this fraction is free.
    """
    return {"kv_cache_memory_bytes": int(cache_bytes), "gpu_memory_utilization": 0.01}


def build_exclusive_options(memory: DeviceMemory) -> dict[str, object]:
    """Return the engine options with which vLLM measures the model itself, and takes nearly all the free memory."""
    if not memory.is_gpu:
        return {}
    return {"gpu_memory_utilization": round(_MAX_FREE_MEMORY_FRACTION * memory.free_bytes / memory.total_bytes, 4)}


def select_agent_cache_bytes(size: ModelSize, spare_bytes: float, *, on_gpu: bool) -> float:
    """Return the size of an agent's cache, given the `spare_bytes` that remain beside its weights."""
    minimum = compute_cache_bytes(size, _MIN_AGENT_CACHE_TOKENS)
    maximum = compute_cache_bytes(size, _MAX_AGENT_CACHE_TOKENS["gpu" if on_gpu else "cpu"])
    return min(max(_AGENT_CACHE_FRACTION * spare_bytes, minimum), maximum, spare_bytes)


def build_agent_memory_options(
    model_name: str, lora_rank: int | None, user_options: dict[str, object], memory: DeviceMemory
) -> dict[str, object]:
    """Return the memory options of a `vllm:` agent's engine. They are empty if `user_options` size the engine.

    The engine takes all the free memory if the model barely fits, or if its configuration does not determine its size.
    """
    if user_options.keys() & _USER_MEMORY_OPTIONS:
        return {}
    try:
        config = load_model_config(model_name)
        size = ModelSize.from_config(config)
    except ModelError, ValueError, AttributeError:  # vLLM supports architectures that Transformers lacks.
        return build_exclusive_options(memory)
    spare_bytes = memory.free_bytes - estimate_engine_bytes(size, lora_rank, on_gpu=memory.is_gpu)
    has_other_size = getattr(config, "quantization_config", None) or user_options.keys() & _WEIGHT_OPTIONS
    if spare_bytes < compute_cache_bytes(size, _MIN_AGENT_CACHE_TOKENS) or has_other_size:
        return build_exclusive_options(memory)
    return build_cache_options(select_agent_cache_bytes(size, spare_bytes, on_gpu=memory.is_gpu))
