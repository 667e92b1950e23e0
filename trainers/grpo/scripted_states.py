"""Supplies the part of GRPO's states that built-in agents reach.

The adapter plays few episodes per round, and the steps of one episode share their motives and opponents. Scripted play
costs almost nothing, so nearly each of its states can come from another episode.
"""

from collections import Counter
from pathlib import Path

from msgspec.structs import replace

from speedrun.infra.seeding import derive_seed
from trainers.config.recipe import Recipe
from trainers.dataset import generate_state_log
from trainers.grpo.curriculum import iter_rounds
from trainers.run_directory import RunDirectory


def count_scripted_prompts(recipe: Recipe, prompt_count: int) -> int:
    """Return how many of a round's `prompt_count` prompts of one pool come from scripted play. It is never all."""
    return int(prompt_count * recipe.grpo.scripted_fraction) if recipe.is_adapter_acting else 0


def generate_scripted_logs(recipe: Recipe, directory: RunDirectory) -> dict[str, Path]:
    """Let `data.players` play enough episodes for all rounds, unless they have. Return the log of each pool."""
    state_counts: Counter[str] = Counter()
    for round_ in iter_rounds(recipe.grpo):
        for pool, prompt_count in round_.prompt_counts.items():
            state_counts[pool] += count_scripted_prompts(recipe, prompt_count) * recipe.grpo.oversampling_factor
    log_paths = {}
    for pool, state_count in (+state_counts).items():
        settings = replace(recipe.data, examples=state_count, pools=(pool,))
        # The name covers the settings that may change before the first checkpoint, so a stale log is never reused.
        seed = derive_seed("scripted", recipe.seed, pool, state_count, recipe.data.players, recipe.scenario)
        log_paths[pool] = directory.log_directory / f"scripted-{seed:016x}.db"
        generate_state_log(recipe, settings, log_paths[pool], split="train", seed=seed)
    return log_paths
