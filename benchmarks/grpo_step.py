"""Times a sampled GRPO step with one prompt and 8 completions, in SpeedRun and in stock TRL.

Where vLLM is installed, both sample with it. On a GPU the model is Qwen3-8B or, with --random, its architecture with
random weights. Random weights neither stop early nor repeat a completion, so every completion has 32 LLM tokens and
none is shared. The published step, which uses stock TRL without vLLM, takes about 10 s on an H200. SpeedRun's target is
2.5 s with vLLM.
"""

import argparse
import contextlib
import importlib.util
import itertools
import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import torch
from datasets import Dataset
from huggingface_hub import constants
from llvmlite.binding import ffi
from measurement import format_target_status, measure_command
from peft import LoraConfig
from random_model import CONFIGS_BY_SIZE, save_random_model
from transformers import Qwen3Config, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from actors import simulate
from actors.backends.model_size import ModelSize, load_model_config
from actors.backends.model_source import ModelSource
from actors.backends.weights import load_weights
from replay import training_rows
from trainers import load_recipe
from trainers.config.recipe import DEFAULT_MODEL, Recipe
from trainers.core.policy_model import PolicyModel
from trainers.core.trl_internals import PrefixSharingGRPOTrainer
from trainers.grpo.rewards import build_reward_function, create_reward
from trainers.grpo.sampler import open_sampler
from trainers.grpo.trainer import build_grpo_config
from trainers.resources.allocator import keep_freed_memory
from trainers.resources.inference_server import open_inference_server

constants.HF_HUB_DISABLE_TELEMETRY = True  # TRL would report each trainer's model and hardware to the Hub.
PUBLISHED_SECONDS = 10
TARGET_SECONDS = 2.5
LABELS_BY_TRAINER = {"speedrun": "SpeedRun", "stock": "stock TRL"}
# The fraction of the GPU for the engine in stock TRL's process. On an 80 GB GPU, it holds Qwen3-8B and a cache.
STOCK_VLLM_GPU_FRACTION = 0.35


class StepClock(TrainerCallback):  # type: ignore[misc]
    """Records the time at which each optimizer step has finished on the device.

    TRL's own `step_time` omits the optimizer, and the work that is still queued on a GPU.
    """

    def __init__(self) -> None:
        self.end_times: list[float] = []

    def on_step_end(self, *_arguments: object, **_options: object) -> None:
        """Wait for the GPU, and record the time."""
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.end_times.append(time.perf_counter())


def enable_stock_vllm(config: GRPOConfig, recipe: Recipe) -> None:
    """Make stock TRL sample with a vLLM engine in its own process, which is its default mode."""
    config.use_vllm = True
    config.vllm_mode = "colocate"
    config.vllm_max_model_length = recipe.context
    config.vllm_gpu_memory_utilization = STOCK_VLLM_GPU_FRACTION
    os.environ.setdefault("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    if not torch.cuda.is_available():
        # vLLM calls vars() on every module's globals, and Numba's LLVM binding would look up `__dict__` as a C symbol.
        ffi.lib._fntab["__dict__"] = {}


def time_training_steps(
    trainer_name: str, model: str, engine: str, step_count: int, directory: Path
) -> dict[str, float]:
    """Return the median seconds of `step_count` steps after one warm-up step, and the mean completion length."""
    keep_freed_memory()
    overrides = {
        "model": model,
        "engine": engine,
        "max_tokens": 32,
        "grpo.sampled_fraction": 1,
        "grpo.reward": "lookahead",
        "grpo.prompts": 1,
        "grpo.generations": 8,
        "grpo.accumulation": 1,
        "grpo.stages": [{"pool": "wild", "steps": step_count + 1}],
    }
    recipe = load_recipe("h200", overrides)
    log_path = directory / "log.db"
    simulate(episodes=100, seed=1, log=log_path)
    config = build_grpo_config(recipe, directory)
    config.save_strategy = "no"
    dataset = Dataset.from_list(list(training_rows(log_path, step_count + 1)))
    source = ModelSource.resolve(model)
    chat_format = source.load_chat_format(source.load_tokenizer(), recipe.thinking)
    reward = build_reward_function(create_reward(recipe, log_path), chat_format)
    clock = StepClock()
    with contextlib.ExitStack() as exit_stack:
        if trainer_name == "stock":
            if engine == "vllm":
                enable_stock_vllm(config, recipe)
            lora_config = LoraConfig(
                r=recipe.lora.rank, lora_alpha=recipe.lora.alpha, target_modules="all-linear", task_type="CAUSAL_LM"
            )
            trainer = GRPOTrainer(load_weights(source), reward, config, dataset, peft_config=lora_config)
        else:
            exit_stack.enter_context(open_inference_server(recipe))
            policy = PolicyModel.load(recipe, model)
            trainer = PrefixSharingGRPOTrainer(policy.model, reward, config, dataset)
            if sampler := exit_stack.enter_context(
                open_sampler(recipe, policy.model, trainer.eos_token_ids, directory)
            ):
                trainer.use_sampler(sampler)
        trainer.add_callback(clock)
        trainer.train()
    timed_steps = [entry for entry in trainer.state.log_history if "loss" in entry][1:]
    return {
        "seconds": statistics.median(end - start for start, end in itertools.pairwise(clock.end_times)),
        "completion_length": statistics.fmean(step["completions/mean_length"] for step in timed_steps),
    }


def parse_options(has_gpu: bool) -> argparse.Namespace:
    """Parse the command line, and exit with a message if it is invalid."""
    has_vllm = importlib.util.find_spec("vllm") is not None
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="Qwen/Qwen3-8B" if has_gpu else DEFAULT_MODEL)
    parser.add_argument("--random", action="store_true", help="use Qwen3-8B's architecture without downloading it")
    parser.add_argument("--layers", type=int, help="the number of layers with --random; reduce it for a smaller GPU")
    parser.add_argument("--steps", type=int, default=10 if has_gpu else 3)
    parser.add_argument(
        "--engine",
        choices=["transformers", "vllm"],
        default="vllm" if has_vllm else "transformers",
        help="the sampler of both trainers (default: %(default)s)",
    )
    parser.add_argument("--only", choices=LABELS_BY_TRAINER, help="time one trainer in this process, and print JSON")
    parser.add_argument("--result-file", type=Path, help="with --only, write the JSON to this file instead")
    options = parser.parse_args()
    if options.steps < 1:
        parser.error(f"--steps is {options.steps}, but must be at least 1")
    if options.engine == "vllm" and not has_vllm:
        parser.error("--engine is vllm, but vLLM is not installed")
    return options


def main() -> None:
    """Time each trainer in a separate process, and print the comparison."""
    # Both trainers get one GPU. Stock TRL rejects several, and SpeedRun would move its server to the second.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    has_gpu = torch.cuda.is_available()
    options = parse_options(has_gpu)
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        model = options.model
        if options.random:
            model = str(directory / "model")
            save_random_model(Path(model), "full", options.layers)
        has_target_shape = ModelSize.from_config(load_model_config(model)) == ModelSize.from_config(
            Qwen3Config(**CONFIGS_BY_SIZE["full"])
        )
        if options.only:
            result = json.dumps(time_training_steps(options.only, model, options.engine, options.steps, directory))
            if options.result_file:  # vLLM logs to standard output until the process exits.
                options.result_file.write_text(result)
            else:
                print(result)
            return

        print(torch.cuda.get_device_name() if has_gpu else "CPU", flush=True)
        result_path = directory / "result.json"
        command = [sys.executable, __file__, "--model", model, "--engine", options.engine, "--steps", options.steps]
        seconds_by_trainer = {}
        for name, label in LABELS_BY_TRAINER.items():
            run = measure_command(*command, "--only", name, "--result-file", result_path, parse_output=False)
            figures = json.loads(result_path.read_bytes())
            seconds_by_trainer[name] = figures["seconds"]
            print(
                f"{label} ({options.engine}): {figures['seconds']:.2f} s per step, {figures['completion_length']:.1f} "
                f"LLM tokens per completion, {run.peak_megabytes:,.0f} MB of RAM",
                flush=True,
            )

    print(f"{seconds_by_trainer['stock'] / seconds_by_trainer['speedrun']:.1f} times as fast")
    if has_gpu and has_target_shape:
        status = format_target_status(seconds_by_trainer["speedrun"] <= TARGET_SECONDS)
        print(f"published for Qwen3-8B on an H200: {PUBLISHED_SECONDS} s (target {TARGET_SECONDS} s: {status})")


if __name__ == "__main__":
    main()
