"""Checks a run's prompt, log, model, memory and repositories before any phase starts."""

import sys
import tempfile
from collections.abc import Collection
from pathlib import Path

import torch
from msgspec.structs import replace
from transformers.integrations import get_reporting_integration_callbacks

from actors import simulate
from actors.backends.chat_template import ChatFormat
from actors.backends.config import PromptRenderer
from actors.backends.decoding import supports_custom_mask
from actors.backends.model_size import build_empty_model, load_model_config
from actors.backends.model_source import ModelSource
from actors.backends.vllm_api.client import MAX_TEMPERATURE
from actors.errors import ModelError
from replay import training_rows
from replay.log.reader import LogReader, Run
from replay.training.agent_rollout import resolve_rollout_agents
from replay.training.dataset import select_training_runs
from replay.training.reward_terms import load_terms
from speedrun.config.scenario_loader import DEFAULT_POOL, load_scenario
from speedrun.errors import SpeedRunError
from speedrun.infra.validation import require_extra
from speedrun.observations.memory import Messages
from trainers.config.recipe import Recipe
from trainers.core.trl_arguments import check_trl_arguments
from trainers.evaluation.adapters import select_base_prompt
from trainers.grpo.prompt_source import FinishedLogSource
from trainers.hub import open_repositories
from trainers.resources.backend_selection import samples_with_vllm, uses_vllm
from trainers.resources.memory_budget import check_memory
from trainers.run_directory import Phase
from trainers.value.reply_sets import list_turn_replies
from trainers.value.storage import check_single_scenario

# The prompts that are compared with `context` come from this many episodes, or this many states of a finished log.
_CONTEXT_CHECK_EPISODES = 16
_CONTEXT_CHECK_STATES = 512


def adapt_recipe_to_model(recipe: Recipe) -> Recipe:
    """Return `recipe` with sampled steps only, and print why, if all-action steps do not suit its model.

    Raises:
        ModelError: The model's configuration or tokenizer cannot be loaded.
    """
    if not recipe.has_grpo or recipe.grpo.sampled_fraction == 1:
        return recipe
    source = ModelSource.resolve(recipe.model)
    tokenizer = source.load_tokenizer()
    if tokenizer.chat_template and source.load_chat_format(tokenizer, recipe.thinking).always_reasons:
        reason = "the model always reasons"
    elif not supports_custom_mask(build_empty_model(load_model_config(source.base))):
        reason = "the model's architecture cannot score a prefix tree"  # Each reply would need a copy of the prompt.
    else:
        return recipe
    print(f"grpo: every step is sampled, because {reason}", file=sys.stderr, flush=True)
    return replace(recipe, grpo=replace(recipe.grpo, sampled_fraction=1))


def check_run(recipe: Recipe, phases: Collection[Phase]) -> None:
    """Check the prerequisites of `phases`. If they include "push", this creates the Hub repositories.

    Raises:
        SpeedRunError: One of the phases would fail.
    """
    PromptRenderer(recipe.prompt)  # This raises if the prompt cannot be loaded.
    load_terms(recipe.grpo.terms)
    if recipe.log and ("data" in phases or "grpo" in phases):
        with LogReader(recipe.log) as log:
            runs = select_training_runs(log, recipe.seat)
            _check_logged_talk(recipe, runs)
            if "grpo" in phases and recipe.grpo.stages:
                FinishedLogSource(recipe, log)  # This raises if the log lacks the pool of a stage.
                _check_rollout_agents(recipe, runs)
                if recipe.grpo.reward == "value":
                    check_single_scenario(runs, recipe.log)
    if any(phase in phases for phase in ("sft", "grpo", "league")):
        _check_training_prerequisites(recipe)
    if any(phase in phases for phase in ("sft", "grpo", "league", "eval")) and (
        uses_vllm(recipe) or samples_with_vllm(recipe)
    ):
        _check_vllm_prerequisites(recipe)
    if "push" in phases:
        open_repositories(recipe.hub)


def _check_logged_talk(recipe: Recipe, runs: list[Run]) -> None:
    """Check that the log has talk exactly if the recipe's scenario does, in which the adapter is then evaluated."""
    has_talk = load_scenario(recipe.scenario).talk is not None
    for run in runs:
        if (run.header.scenario.talk is not None) != has_talk:
            raise SpeedRunError(
                f"run {run.index} of {recipe.log} has {'no ' if has_talk else ''}talk, but the recipe's scenario has "
                f"{'talk' if has_talk else 'none'}. Set scenario to that of the log, as in --set scenario=negotiation."
            )


def _check_turn_length(recipe: Recipe, chat_format: ChatFormat) -> None:
    """Check that `max_tokens` does not truncate the talk turns that the teacher and all-action steps train."""
    turn_length = max(map(len, chat_format.encode_replies([reply.text for reply in list_turn_replies()])))
    if turn_length > recipe.max_tokens:
        raise SpeedRunError(
            f"max_tokens is {recipe.max_tokens}, but a talk turn has up to {turn_length} LLM tokens. Raise max_tokens."
        )


def _check_rollout_agents(recipe: Recipe, runs: list[Run]) -> None:
    """Check that no rollout of the reward would replace a logged model with the fallback policy."""
    names_by_revision = {ModelSource.resolve(name).revision: name for name in recipe.grpo.players}
    if recipe.grpo.reward == "step":
        return
    for run in runs:
        if names_by_revision:
            if run.header.has_unscripted_opponent(recipe.seat):
                resolve_rollout_agents(run.header, names_by_revision)  # This raises if a model is not listed.
            continue
        for seat, assignment in enumerate(run.header.seats):
            is_model = "prompt" in assignment.details
            if is_model and seat != recipe.seat:
                raise SpeedRunError(
                    f"the model {assignment.agent} is an opponent in {recipe.log}, but grpo.players is empty. List "
                    "all models of that log in grpo.players, so that they can act in the reward's rollouts, or set "
                    "grpo.reward=step."
                )


def _check_training_prerequisites(recipe: Recipe) -> None:
    check_trl_arguments(recipe)
    if recipe.load_in_4bit:
        require_extra("quantized", "load_in_4bit", "bitsandbytes")
    try:
        for tracker_class in get_reporting_integration_callbacks(list(recipe.report_to)):
            tracker_class()  # This raises if the tracker's package is not installed.
    except (ValueError, RuntimeError, ImportError) as error:
        raise SpeedRunError(f"report_to: {error}") from None
    source = ModelSource.resolve(recipe.model)
    tokenizer = source.load_tokenizer()
    if tokenizer.chat_template is None:
        raise ModelError(f"the model {recipe.model} has no chat template. Train an instruction-tuned model.")
    chat_format = source.load_chat_format(tokenizer, recipe.thinking)
    if load_scenario(recipe.scenario).talk:
        _check_turn_length(recipe, chat_format)
    if not torch.cuda.is_available():
        # Without activation checkpointing, prompts that fill `context` would overestimate the memory several times.
        prompt_length = _measure_prompt_length(recipe, chat_format, [recipe.prompt])
        recipe = replace(recipe, context=prompt_length + recipe.max_tokens)
    check_memory(recipe)


def _check_vllm_prerequisites(recipe: Recipe) -> None:
    if not recipe.vllm_server or (recipe.engine == "vllm" and recipe.eval.episodes):
        require_extra("vllm", "generating with vLLM", "vllm")
    temperatures = {
        "grpo.temperature": recipe.grpo.temperature if samples_with_vllm(recipe) else 0,
        "actors.temperature": recipe.actors.temperature if uses_vllm(recipe) else 0,
    }
    for key, temperature in temperatures.items():
        if temperature > MAX_TEMPERATURE:
            raise SpeedRunError(f"{key} is {temperature:g}, but vLLM allows at most {MAX_TEMPERATURE}")
    check_context(recipe)


def check_context(recipe: Recipe) -> None:
    """Check that the model supports `recipe.context`, and that a sample of prompts and their completions fit in it.

    A longer prompt that the sample misses is rejected when it is sent to vLLM.

    Raises:
        SpeedRunError: `context` is too large or too small.
    """
    source = ModelSource.resolve(recipe.model)
    model_limit = getattr(load_model_config(source.base).get_text_config(), "max_position_embeddings", None)
    if model_limit and recipe.context > model_limit:
        raise SpeedRunError(f"context is {recipe.context}, but {source.base} supports at most {model_limit} LLM tokens")
    prompt_names = {recipe.prompt}
    if recipe.eval.episodes and recipe.eval.base_episodes:
        prompt_names.add(select_base_prompt(recipe))
    chat_format = source.load_chat_format(source.load_tokenizer(), recipe.thinking)
    prompt_length = _measure_prompt_length(recipe, chat_format, prompt_names)
    if prompt_length + recipe.max_tokens > recipe.context:
        raise SpeedRunError(
            f"context is {recipe.context}, but a prompt has {prompt_length} LLM tokens and max_tokens is "
            f"{recipe.max_tokens}. Raise context to more than {prompt_length + recipe.max_tokens}."
        )


def _measure_prompt_length(recipe: Recipe, chat_format: ChatFormat, prompt_names: Collection[str]) -> int:
    """Return the number of LLM tokens of the longest prompt in a sample of states."""
    prompts = _sample_prompts(recipe, prompt_names)
    return max(map(len, chat_format.encode(prompts))) if prompts else 0


def _sample_prompts(recipe: Recipe, prompt_names: Collection[str]) -> list[Messages]:
    """Render the same sample of states with each of `prompt_names`."""
    with tempfile.TemporaryDirectory() as directory:
        log_path = Path(recipe.log)
        if not (recipe.log and log_path.exists()):  # The phases after GRPO do not need the run's log.
            log_path = Path(directory, "prompts.db")
            pool = next((stage.pool for stage in recipe.grpo.stages), DEFAULT_POOL)
            simulate(
                "random", pool=pool, episodes=_CONTEXT_CHECK_EPISODES, seed=0, scenario=recipe.scenario, log=log_path
            )
        return [
            row["prompt"]
            for name in prompt_names
            for row in training_rows(log_path, _CONTEXT_CHECK_STATES, seat=recipe.seat, prompt=PromptRenderer(name))
        ]
