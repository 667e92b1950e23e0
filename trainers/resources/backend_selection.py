"""Selects the back end that generates text for a run: vLLM where it is available, and otherwise Transformers."""

import importlib.util
import os
import sys
from typing import Literal

from msgspec.structs import replace

from actors.agents.loader import LocalModelAgent, load_local_model, load_served_model
from actors.backends.model_source import ModelSource
from actors.backends.vllm_api.client import ServerUnreachableError, VLLMClient
from actors.config import ModelOptions
from trainers.config.launcher_environment import SERVER_ADDRESS_VARIABLE
from trainers.config.recipe import Recipe

_SERVER_START_TIMEOUT_SECONDS = 1200


def uses_vllm(recipe: Recipe) -> bool:
    """Return whether the run's models play episodes with vLLM."""
    if recipe.engine == "auto":
        return bool(recipe.vllm_server) or importlib.util.find_spec("vllm") is not None
    return recipe.engine == "vllm"


def select_sampler(recipe: Recipe) -> Literal["vllm", "transformers"]:
    """Return the back end that samples GRPO's completions."""
    if recipe.vllm_server:
        return "vllm"
    if recipe.load_in_4bit and recipe.engine != "vllm":
        # vLLM would sample from unquantized weights, which differ from the trained ones, so it is not the default.
        return "transformers"
    return "vllm" if uses_vllm(recipe) else "transformers"


def samples_with_vllm(recipe: Recipe) -> bool:
    """Return whether any GRPO step samples its completions with vLLM."""
    return recipe.has_grpo and recipe.grpo.samples_completions and select_sampler(recipe) == "vllm"


def has_acting_model(recipe: Recipe) -> bool:
    """Return whether a model plays while GRPO trains: as an actor, or in the rollouts of the reward."""
    return bool(recipe.is_adapter_acting or recipe.grpo.players or recipe.league.generations)


def needs_vllm_in_training(recipe: Recipe) -> bool:
    """Return whether GRPO or the league needs a vLLM server."""
    return samples_with_vllm(recipe) or (uses_vllm(recipe) and has_acting_model(recipe))


def get_server_address(recipe: Recipe) -> str:
    """Return the recipe's `vllm_server`, or else the address of the run's own server. It is empty without either."""
    return recipe.vllm_server or os.environ.get(SERVER_ADDRESS_VARIABLE, "")


def connect_to_server(recipe: Recipe) -> VLLMClient:
    """Return a client of the server at `get_server_address`, and wait if another node is still starting it.

    Raises:
        ModelError: The server is unreachable, rejects the API key or runs another model.
    """
    client = VLLMClient(get_server_address(recipe))
    try:
        client.get_base_model()
    except ServerUnreachableError as error:
        if not recipe.vllm_server:
            raise
        print(f"{error}; waiting up to {_SERVER_START_TIMEOUT_SECONDS} s for it", file=sys.stderr, flush=True)
        client.wait_until_ready(_SERVER_START_TIMEOUT_SECONDS)
    client.check_base_model(ModelSource.resolve(recipe.model).base)
    return client


def load_model_agent(
    recipe: Recipe,
    model_name: str,
    *,
    temperature: float = 0,
    prompt: str | None = None,
    use_head: bool = True,
) -> LocalModelAgent:
    """Load a model as an agent, with the recipe's back end and generation settings.

    With vLLM, the agent is a client of the run's server, or starts an engine if there is no server. Transformers runs
    a model that the server cannot run.

    Args:
        recipe: The run's settings.
        model_name: The Hub name or the directory of a model or an adapter.
        temperature: The sampling temperature. 0 decodes greedily.
        prompt: The prompt to use instead of `recipe.prompt`.
        use_head: Whether the predictions of the adapter's opponent head, if it has one, are appended to the prompt.
    """
    options: ModelOptions = {
        "temperature": temperature,
        "max_tokens": recipe.max_tokens,
        "prompt": prompt or recipe.prompt,
        "thinking": recipe.thinking,
        "guess": use_head,
    }
    if not uses_vllm(recipe):
        return load_local_model(f"hf:{model_name}", options)
    if not get_server_address(recipe):
        return load_local_model(f"vllm:{model_name}", options | {"engine": {"max_model_len": recipe.context}})
    if is_served_model(recipe, ModelSource.resolve(model_name)):
        return load_served_model(model_name, connect_to_server(recipe), options)
    return load_local_model(f"hf:{model_name}", options)


def load_rollout_agent(recipe: Recipe, model_name: str) -> LocalModelAgent:
    """Load one of `grpo.players` in a training process. Transformers runs it if this process has no server."""
    if not get_server_address(recipe):
        recipe = replace(recipe, engine="transformers")
    return load_model_agent(recipe, model_name, temperature=recipe.actors.temperature)


def is_served_model(recipe: Recipe, source: ModelSource) -> bool:
    """Return whether the run's server can run `source`, as the recipe's base model or a plain adapter of it."""
    return source.base_identity == ModelSource.resolve(recipe.model).base_identity and source.supports_vllm


def find_max_lora_rank(recipe: Recipe) -> int:
    """Return the highest rank among the trained adapter and the adapters in `grpo.players`."""
    trained_rank = ModelSource.resolve(recipe.model).adapter_rank or recipe.lora.rank
    return max([trained_rank, *(ModelSource.resolve(name).adapter_rank or 0 for name in recipe.grpo.players)])
