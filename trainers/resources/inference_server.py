"""Runs the one vLLM server that a run's actors, sampler and evaluation share."""

import contextlib
import os
from collections.abc import Iterator

import torch

from actors.backends.device_memory import read_device_memory
from actors.backends.model_source import ModelSource
from actors.backends.vllm_api.memory import build_agent_memory_options, build_cache_options, build_exclusive_options
from actors.backends.vllm_api.server import build_lora_options, run_network_server, start_private_server
from speedrun.infra.validation import require_extra
from trainers.config.launcher_environment import SERVER_ADDRESS_VARIABLE, get_environment_without_launcher
from trainers.config.recipe import Recipe
from trainers.resources.backend_selection import (
    find_max_lora_rank,
    get_server_address,
    needs_vllm_in_training,
    uses_vllm,
)
from trainers.resources.memory_budget import MemoryModel, select_server_gpu


@contextlib.contextmanager
def open_inference_server(recipe: Recipe) -> Iterator[None]:
    """Run the server for GRPO or the league during the context, unless none is needed or one is already running.

    This process and the processes that it starts in the context find the server through the environment. The server
    gets a GPU of its own if the trainers leave one, and otherwise leaves enough memory for them.

    Raises:
        SpeedRunError: The server cannot start.
    """
    if get_server_address(recipe) or not needs_vllm_in_training(recipe):
        yield
        return
    gpu_index = select_server_gpu(recipe)
    memory = read_device_memory(gpu_index)
    cache_bytes = MemoryModel.load(recipe).select_cache_bytes(memory.free_bytes, shares_device=gpu_index == 0)
    with _export_server(recipe, build_cache_options(cache_bytes), gpu_index):
        yield


@contextlib.contextmanager
def open_evaluation_server(recipe: Recipe) -> Iterator[None]:
    """Like `open_inference_server`, but for a time at which no trainer is running."""
    if get_server_address(recipe) or not uses_vllm(recipe):
        yield
        return
    base_model = ModelSource.resolve(recipe.model).base
    memory = read_device_memory()
    if memory.is_gpu:
        memory = memory._replace(free_bytes=memory.free_bytes - MemoryModel.load(recipe).estimate_head_bytes())
    with _export_server(recipe, build_agent_memory_options(base_model, find_max_lora_rank(recipe), {}, memory), 0):
        yield


def run_inference_server(recipe: Recipe, host: str, port: int) -> None:
    """Serve the recipe's model to other machines, with all the memory of the first GPU, until interrupted.

    Args:
        recipe: The run's settings.
        host: The address to listen on.
        port: The TCP port to listen on.

    Raises:
        SpeedRunError: vLLM is not installed, `VLLM_API_KEY` is not set, or the server failed.
    """
    require_extra("vllm", "a vLLM server", "vllm")
    base_model = ModelSource.resolve(recipe.model).base
    memory = read_device_memory()
    memory_options = build_exclusive_options(memory) or build_agent_memory_options(base_model, None, {}, memory)
    options = _build_engine_options(recipe) | memory_options
    run_network_server(base_model, options, get_environment_without_launcher(), host, port)


def _build_engine_options(recipe: Recipe) -> dict[str, object]:
    return {"max_model_len": recipe.context, "seed": recipe.seed, **build_lora_options(find_max_lora_rank(recipe))}


@contextlib.contextmanager
def _export_server(recipe: Recipe, memory_options: dict[str, object], gpu_index: int) -> Iterator[None]:
    """Run a private server on the visible GPU `gpu_index`, with its address in the environment."""
    environment = get_environment_without_launcher()
    if gpu_index:
        visible_gpus = environment.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(torch.cuda.device_count())))
        environment["CUDA_VISIBLE_DEVICES"] = visible_gpus.split(",")[gpu_index].strip()
    options = _build_engine_options(recipe) | memory_options
    with start_private_server(ModelSource.resolve(recipe.model).base, options, environment) as client:
        os.environ[SERVER_ADDRESS_VARIABLE] = client.address
        try:
            yield
        finally:
            del os.environ[SERVER_ADDRESS_VARIABLE]
