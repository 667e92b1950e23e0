"""Implements the code paths of `gpu_check.py`, each through SpeedRun's own commands or functions.

Usage: python benchmarks/gpu_paths.py PATH SIZE MODEL_DIRECTORY WORKING_DIRECTORY

A function raises if its path fails. Otherwise it returns a description of its result, which is written to a file.
"""

import gc
import math
import shutil
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from statistics import median
from typing import NamedTuple

import torch
from gpu_check import DESCRIPTION_FILE
from random_model import save_random_model

from actors import simulate
from actors.agents.loader import load_local_model
from actors.backends.device_memory import GIB
from actors.backends.weights import unload_agents
from actors.config import AgentSource, ModelOptions
from replay import training_rows, verify
from speedrun import Completion, read_reply
from trainers import load_recipe, train
from trainers.config.recipe import Recipe
from trainers.core.policy_model import PolicyModel
from trainers.pipeline.phases import Training
from trainers.reporting.metrics import get_series, read_metrics
from trainers.resources.memory_budget import estimate_peak_bytes
from trainers.run_directory import RunDirectory, TrainingPhase

type Overrides = Mapping[str, object]

_SCENARIO = {"steps": 4}
# These shorten a run without changing its batch sizes.
_SHORT_RUN: Overrides = {
    "grpo.stages": [{"pool": "hard", "steps": 4}],
    "grpo.round_steps": 2,
    "grpo.checkpoint_every": 2,
    "actors.opening_steps": 0,
    "validation.states": 8,
    "value.steps": 20,
    "eval": {"episodes": 4, "base_episodes": 0, "pools": ["hard"], "last_only": True},
}
_SMALL_BATCHES: Overrides = {
    "scenario": _SCENARIO,
    "prompt": "brief",
    "max_tokens": 8,
    "data.pools": ["hard"],
    "sft.batch": 4,
    "sft.accumulation": 1,
    "grpo.prompts": 2,
    "grpo.generations": 4,
    "grpo.candidates": 2,
    "grpo.accumulation": 1,
}
_SFT_STEP_COUNT = 3
_WITHOUT_SFT: Overrides = {"data.examples": 0}
_WITHOUT_EVALUATION: Overrides = {"eval.episodes": 0}
_WITH_TRANSFORMERS: Overrides = {"engine": "transformers"}
_WITH_BOTH_UPDATES: Overrides = {"grpo.sampled_fraction": 0.5}


class CheckError(Exception):
    """A path ran without an error, but its result is wrong."""


class Context(NamedTuple):
    """The inputs of one path.

    Attributes:
        size: The name of the model's size.
        model: The directory of the model.
        directory: The path's own empty directory.
    """

    size: str
    model: str
    directory: Path

    @property
    def run_directory(self) -> RunDirectory:
        """The directory of the path's training run."""
        return RunDirectory(self.directory / "run")

    @property
    def model_options(self) -> ModelOptions:
        """The options of the path's agents."""
        return {"max_tokens": 4 if self.size == "tiny" else 32, "temperature": 1}


def _require(condition: object, message: str) -> None:
    if not condition:
        raise CheckError(message)


def _save_random_adapter(context: Context, rank: int, *, has_head: bool = False) -> str:
    """Save an adapter whose random weights change the model's replies, and return its directory."""
    overrides = {"model": context.model, "lora.rank": rank, "lora.alpha": 2 * rank, "head.enabled": has_head}
    recipe = load_recipe("h200", overrides)
    policy = PolicyModel.load(recipe, context.model)
    for parameter in policy.model.parameters():
        if parameter.requires_grad:
            torch.nn.init.normal_(parameter, std=0.1)
    adapter_directory = context.directory / f"adapter-{rank}"
    policy.save(adapter_directory)
    del policy, parameter
    gc.collect()
    torch.cuda.empty_cache()
    return str(adapter_directory)


def _play_episodes(context: Context, *agents: AgentSource) -> str:
    """Play `agents` in the first seats, and check their replies and the log."""
    log_path = context.directory / "play.db"
    episode_count = 4 if context.size == "tiny" else 128
    summary = simulate(
        seats=dict(enumerate(agents)),
        model=context.model_options if isinstance(agents[0], str) else {},
        scenario=_SCENARIO,
        episodes=episode_count,
        seed=1,
        log=log_path,
    )
    _require(verify(log_path).episodes == episode_count, f"{log_path} does not hold {episode_count} episodes")
    seats = summary.seats[: len(agents)]
    for seat in seats:
        _require(seat.completion_tokens, f"{seat.agent} generated no LLM tokens")
    return f"{episode_count} episodes, {sum(seat.completion_tokens for seat in seats):,} LLM tokens"


def _play_base_and_adapter(context: Context, backend: str) -> str:
    """Play the base model and an adapter together, and check that the adapter changes the greedy replies."""
    log_path = context.directory / "states.db"
    simulate(episodes=100, scenario=_SCENARIO, seed=1, log=log_path)
    state_count = 4 if context.size == "tiny" else 128
    observations = [row["prompt"] for row in training_rows(log_path, state_count, prompt=lambda state: state)]
    model_names = [_save_random_adapter(context, rank=16), context.model]
    options = context.model_options | {"temperature": 0}
    agents = [load_local_model(f"{backend}:{name}", options) for name in model_names]
    description = _play_episodes(context, *agents)
    start_time = time.perf_counter()
    adapter_replies, base_replies = (agent.act_batch(observations) for agent in agents)
    rate = len(agents) * len(observations) / (time.perf_counter() - start_time)
    _require(adapter_replies != base_replies, "the adapter's replies equal those of the base model")
    _require_valid_replies(adapter_replies + base_replies)
    unload_agents(agents)
    return f"{description}, {rate:,.0f} decisions/s"


def _require_valid_replies(completions: list[Completion]) -> None:
    for completion in completions:  # The model's greedy token is always an action, unless its logits are wrong.
        _require(read_reply(completion.text).action, f"the greedy reply {completion.text!r} has no valid action")


def check_hf_play(context: Context) -> str:
    """Play the base model and an adapter with Transformers."""
    return _play_base_and_adapter(context, "hf")


def check_vllm_play(context: Context) -> str:
    """Play the base model and an adapter with vLLM."""
    return _play_base_and_adapter(context, "vllm")


def check_vllm_models(context: Context) -> str:
    """Play an adapter, an adapter of a higher rank and a second base model in one run."""
    second_model = context.directory / "second-model"
    save_random_model(second_model, "tiny" if context.size == "tiny" else "small", layer_count=1)
    model_names = [_save_random_adapter(context, rank=8), _save_random_adapter(context, rank=64), second_model]
    return _play_episodes(context, *(f"vllm:{name}" for name in model_names))


def check_vllm_head(context: Context) -> str:
    """Play an adapter that has an opponent head with vLLM."""
    return _play_episodes(context, f"vllm:{_save_random_adapter(context, rank=16, has_head=True)}")


def _shorten_recipe(context: Context, recipe_name: str, *overrides: Overrides) -> Recipe:
    """Return a recipe with few steps. Each item of `overrides` takes precedence over the earlier ones."""
    # The scenario is set first, because the defaults of other settings depend on it.
    scenarios = [f"scenario={table['scenario']}" for table in overrides if isinstance(table.get("scenario"), str)]
    recipe = load_recipe(load_recipe(recipe_name, scenarios), {"model": context.model})
    for table in (_SHORT_RUN, *overrides):
        recipe = load_recipe(recipe, table)
    example_count = min(recipe.data.examples, _SFT_STEP_COUNT * recipe.sft.batch)
    return load_recipe(recipe, {"data.examples": example_count, "sft.epochs": 1})


def _train(context: Context, *overrides: Overrides, recipe_name: str = "h200") -> Training:
    return train(_shorten_recipe(context, recipe_name, *overrides), context.run_directory.path)


def _check_steps(directory: RunDirectory, phase: TrainingPhase) -> str:
    """Check that `phase` has finished with finite losses and a gradient, and describe the times of its steps."""
    steps = read_metrics(directory, phase)
    _require(directory.has_adapter(phase), f"{phase} saved no adapter")
    step_numbers = get_series(steps, "step")
    _require(step_numbers == list(range(1, len(steps) + 1)), f"{phase} recorded the steps {step_numbers}")
    for key in ("loss", "grad_norm"):
        values = [step.get(key) for step in steps]  # JSON stores NaN and infinity as null.
        _require(all(value is not None and math.isfinite(value) for value in values), f"{phase}'s {key} is {values}")
    _require(any(get_series(steps, "grad_norm")), f"every gradient of {phase} is zero")
    end_times = get_series(steps, "seconds")
    step_seconds = median(end - start for start, end in zip([0, *end_times], end_times, strict=False))
    return f"{len(steps)} {phase.upper()} steps, median {step_seconds:.2f} s"


def _check_both_phases(context: Context) -> str:
    return "; ".join((_check_steps(context.run_directory, "sft"), _check_steps(context.run_directory, "grpo")))


def _check_grpo(context: Context, *overrides: Overrides) -> str:
    _train(context, _SMALL_BATCHES, _WITHOUT_SFT, _WITHOUT_EVALUATION, *overrides)
    return _check_steps(context.run_directory, "grpo")


def check_sft(context: Context) -> str:
    """Train with SFT and the Muon optimizer."""
    overrides = {"grpo.stages": [], "sft.optimizer": "muon"}
    _train(context, _SMALL_BATCHES, _WITHOUT_EVALUATION, _WITH_TRANSFORMERS, overrides)
    return _check_steps(context.run_directory, "sft")


def check_grpo_all_action(context: Context) -> str:
    """Train with the all-action update."""
    return _check_grpo(context, _WITH_TRANSFORMERS, {"grpo.sampled_fraction": 0})


def check_grpo_transformers(context: Context) -> str:
    """Train with sampled GRPO, and sample with Transformers."""
    return _check_grpo(context, _WITH_TRANSFORMERS, {"grpo.sampled_fraction": 1})


def check_grpo_vllm(context: Context) -> str:
    """Train with sampled GRPO, and sample and play with vLLM."""
    return _check_grpo(context, {"engine": "vllm", "grpo.sampled_fraction": 1})


def check_4bit(context: Context) -> str:
    """Train on 4-bit weights with the classic recipe."""
    _train(context, _SMALL_BATCHES, _WITHOUT_EVALUATION, recipe_name="classic")
    return _check_both_phases(context)


def check_head(context: Context) -> str:
    """Train and evaluate an adapter with an opponent head."""
    training = _train(context, _SMALL_BATCHES, _WITH_BOTH_UPDATES, {"head.enabled": True})
    _require(training.guesses, "the evaluation reports no accuracy of the opponent head")
    return _check_both_phases(context)


def check_league(context: Context) -> str:
    """Train one generation of the league, and rate the population."""
    league = {"generations": 1, "tables": 2, "episodes": 2, "steps": 2, "rating_episodes": 2, "rating_rounds": 1}
    overrides = {"league": league, "grpo.stages": [], "grpo.played_futures": 1, "grpo.depth": 2}
    training = _train(context, _SMALL_BATCHES, _WITHOUT_SFT, _WITHOUT_EVALUATION, _WITH_BOTH_UPDATES, overrides)
    _require(training.league and training.league.ratings, "the league reports no ratings")
    return _check_steps(context.run_directory.get_generation_directory(1), "grpo")


def check_resume(context: Context) -> str:
    """Resume GRPO from a checkpoint in the middle of the run."""
    _check_grpo(context, _WITH_BOTH_UPDATES)
    directory = context.run_directory
    first_steps = read_metrics(directory, "grpo")
    shutil.rmtree(directory.get_adapter_path("grpo"))
    shutil.rmtree(directory.get_checkpoint_directory("grpo") / "checkpoint-4")
    train(directory.recipe_path)
    resumed_steps = read_metrics(directory, "grpo")
    # A repeated step would have another value of "seconds".
    _require(resumed_steps[:2] == first_steps[:2], "the steps before the checkpoint were repeated")
    _require(len(resumed_steps) == len(first_steps), f"the resumed run has {len(resumed_steps)} steps")
    return _check_steps(directory, "grpo")


def check_two_processes(context: Context) -> str:
    """Train with two processes."""
    _train(context, _SMALL_BATCHES, _WITHOUT_EVALUATION, _WITH_BOTH_UPDATES, {"processes": 2})
    return _check_both_phases(context)


def _check_recipe(context: Context, recipe_name: str, *overrides: Overrides) -> str:
    batch_overrides = _SMALL_BATCHES if context.size == "tiny" else {}
    recipe = _shorten_recipe(context, recipe_name, batch_overrides, _WITH_BOTH_UPDATES, *overrides)
    estimate_text = f"estimated {estimate_peak_bytes(recipe) / GIB:.1f} GiB"
    print(estimate_text)
    training = train(recipe, context.run_directory.path)
    _require(training.evaluation, "the run has no evaluation")
    return f"{estimate_text}; {_check_both_phases(context)}"


def check_h200(context: Context) -> str:
    """Run every phase of the h200 recipe at its own batch sizes."""
    return _check_recipe(context, "h200")


def check_gpu24(context: Context) -> str:
    """Run every phase of the gpu24 recipe at its own batch sizes."""
    return _check_recipe(context, "gpu24")


def check_negotiation(context: Context) -> str:
    """Run every phase of a GPU recipe in the negotiation scenario: h200 at the full size, and otherwise gpu24."""
    recipe_name = "h200" if context.size == "full" else "gpu24"
    return _check_recipe(context, recipe_name, {"scenario": "negotiation"}, {"scenario": _SCENARIO, "max_tokens": 160})


def main() -> None:
    """Run the path that the command line names."""
    name, size, model, directory = sys.argv[1:]
    check: Callable[[Context], str] = globals()[f"check_{name.replace('-', '_')}"]
    description = check(Context(size, model, Path(directory)))
    Path(directory, DESCRIPTION_FILE).write_text(description)


if __name__ == "__main__":
    main()
