"""Generates the SFT data set: built-in agents play episodes, and a teacher labels a sample of their states."""

import functools
import math
from collections.abc import Iterator
from pathlib import Path

import pyarrow.parquet
from datasets import Dataset
from msgspec.structs import asdict

from actors import simulate
from actors.backends.config import PromptRenderer
from actors.cluster.labeling import label_on_cluster
from actors.cluster.ray_client import connect_to_cluster
from replay import LogError, training_rows
from replay.training.dataset import LabelFunction
from speedrun.config.scenario_loader import load_scenario
from speedrun.constants import Split
from speedrun.infra.atomic_write import write_path_atomically
from speedrun.infra.seeding import derive_seed
from speedrun.planner.teachers import label_states
from trainers.config.recipe import Data, Recipe
from trainers.run_directory import RunDirectory

DATA_FILE = "train.parquet"
# More states are played than sampled, because consecutive steps of one episode are similar.
_PLAYED_STATES_PER_EXAMPLE = 3


def generate_state_log(
    recipe: Recipe, settings: Data, log_path: Path, *, split: Split, seed: int, ray_address: str | None = None
) -> None:
    """Play enough episodes to sample `settings.examples` states, unless `log_path` already exists.

    Args:
        recipe: The recipe that supplies the scenario.
        settings: The number of examples, the pools and the agents that play.
        log_path: The log to create. It appears only when it is complete.
        split: The split from which the worlds are drawn.
        seed: The seed from which the seed of each pool and agent is derived.
        ray_address: The address of a Ray cluster to play on, or None to play on this machine.
    """
    if log_path.exists():
        return
    scenario = load_scenario(recipe.scenario)
    weights_by_agent = asdict(settings.players)
    pools = settings.pools or tuple(name for name, pool in scenario.pools.items() if not pool.is_held_out)
    episodes_per_pool = _PLAYED_STATES_PER_EXAMPLE * settings.examples / scenario.turns_per_episode / len(pools)
    episodes_per_unit_weight = episodes_per_pool / sum(weights_by_agent.values())
    with write_path_atomically(log_path) as temporary_path:
        temporary_path.unlink(missing_ok=True)  # `simulate` would append to the log of an interrupted attempt.
        for pool in pools:
            for agent, weight in weights_by_agent.items():
                if episode_count := math.ceil(weight * episodes_per_unit_weight):
                    simulate(
                        agent,
                        pool=pool,
                        episodes=episode_count,
                        seed=derive_seed(seed, pool, agent),
                        scenario=scenario,
                        split=split,
                        log=temporary_path,
                        ray=ray_address,
                    )


def write_dataset(recipe: Recipe, directory: RunDirectory, ray_address: str | None = None) -> None:
    """Write the run's SFT data set, from the states of `recipe.log` or of newly played episodes.

    Args:
        recipe: The run's settings.
        directory: The run's directory.
        ray_address: The address of a Ray cluster that plays and labels, or None to use this machine.

    Raises:
        LogError: The log has no usable state.
    """
    generated_log_path = directory.log_directory / "teacher.db"
    generated_log_path.unlink(missing_ok=True)  # An earlier attempt may have played it with different settings.
    log_path = recipe.log or generated_log_path
    with connect_to_cluster(ray_address) as cluster:
        if not recipe.log:
            generate_state_log(
                recipe, recipe.data, generated_log_path, split="train", seed=recipe.seed, ray_address=ray_address
            )
        labeler: LabelFunction = functools.partial(map, label_states)
        if cluster:
            labeler = functools.partial(label_on_cluster, cluster)
        examples = list(_iter_examples(recipe, log_path, labeler))
    if not examples:
        raise LogError(
            f"seat {recipe.seat} made no playable move in the states sampled from {log_path}. "
            "Use another log, or set data.teacher=planner."
        )
    with write_path_atomically(directory.data_directory) as temporary_directory:
        temporary_directory.mkdir()
        pyarrow.parquet.write_table(Dataset.from_list(examples).data.table, temporary_directory / DATA_FILE)


def _iter_examples(recipe: Recipe, log_path: str | Path, labeler: LabelFunction) -> Iterator[dict[str, object]]:
    """Yield rows in TRL's prompt-completion format.

    If the labels are the logged moves, those that were unplayable, malformed or timed out are omitted.
    """
    rows = training_rows(
        log_path,
        recipe.data.examples,
        seat=recipe.seat,
        seed=recipe.seed,
        prompt=PromptRenderer(recipe.prompt),
        teacher=None if recipe.data.teacher == "log" else recipe.data.teacher,
        labeler=labeler,
    )
    for row in rows:
        reply = row.pop("reply")
        if reply is not None:
            yield {
                **row,
                "completion": [{"role": "assistant", "content": reply}],
                "chat_template_kwargs": {"enable_thinking": recipe.thinking},
            }
