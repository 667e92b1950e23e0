"""Fits the value function of a training run once, and keeps it in the run's directory."""

import sys

from replay import LogError
from replay.log.reader import LogReader, Run
from replay.training.dataset import select_training_runs
from speedrun.config.scenario import Scenario
from speedrun.config.scenario_loader import load_scenario
from trainers.config.recipe import Recipe
from trainers.run_directory import RunDirectory
from trainers.value.fitting import fit_value_network
from trainers.value.network import FitArguments, ValueNetwork


def load_value_function(recipe: Recipe, directory: RunDirectory) -> ValueNetwork | None:
    """Return the run's value function, or None unless `grpo.reward` is "value" in a scenario without talk.

    The function is fitted and stored unless the directory holds one for the same settings and at least the same pools.
    Only the main training process may call this, and the run's lock excludes other writers.

    Raises:
        SpeedRunError: The stored file cannot be read.
        LogError: `recipe.log` has no training run, or has training runs of different scenarios.
    """
    if recipe.grpo.reward != "value" or load_scenario(recipe.scenario).talk:
        return None
    scenario, used_pools = _read_logged_setup(recipe) if recipe.log else _get_played_setup(recipe)
    training_pools = [name for name, pool in scenario.pools.items() if not pool.is_held_out]
    pools = tuple([name for name in training_pools if name in used_pools] or training_pools)
    path = directory.value_function_path
    if path.exists():
        network = ValueNetwork.load(path)
        stored_pools = network.arguments.pools
        has_same_settings = network.arguments == FitArguments(
            scenario, stored_pools, recipe.value, recipe.seed, recipe.seat
        )
        if has_same_settings and set(pools) <= set(stored_pools):
            return network
    print(f"value: fitting the value function for {recipe.value.steps:,} steps", file=sys.stderr, flush=True)
    network = fit_value_network(scenario, pools, recipe.value, recipe.seed, seat=recipe.seat)
    network.save(path)
    return network


def _get_played_setup(recipe: Recipe) -> tuple[Scenario, set[str]]:
    """Return the recipe's scenario, and the pools that its data and GRPO phases play."""
    scenario = load_scenario(recipe.scenario)
    return scenario, {*(recipe.data.pools or scenario.pools), *(stage.pool for stage in recipe.grpo.stages)}


def _read_logged_setup(recipe: Recipe) -> tuple[Scenario, set[str]]:
    """Return the scenario and the pools of the training runs in `recipe.log`."""
    with LogReader(recipe.log) as log:
        runs = select_training_runs(log, recipe.seat)
        check_single_scenario(runs, recipe.log)
        return runs[0].header.scenario, {run.header.pool for run in runs}


def check_single_scenario(runs: list[Run], log_path: str) -> None:
    """Check that one value function can cover `runs`, which are the training runs of `log_path`.

    Raises:
        LogError: The runs have different scenarios.
    """
    scenario = runs[0].header.scenario.copy_without_pools()
    if any(run.header.scenario.copy_without_pools() != scenario for run in runs):
        raise LogError(
            f'grpo.reward = "value" needs a log of one scenario, but the training runs of {log_path} have several. '
            "Set grpo.reward=lookahead, or use another log."
        )
