"""Evaluates the base model and the run's adapters in the same worlds."""

import contextlib
import hashlib
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from actors import evaluate
from actors.agents.loader import LocalModelAgent
from actors.backends.config import BUILT_IN_PROMPTS
from actors.backends.model_source import ModelSource
from actors.backends.weights import unload_agents
from replay import Assessment, assess
from replay.log.study_progress import is_log_complete
from replay.report.table_format import format_markdown_tables
from speedrun.config.scenario_loader import load_scenario
from speedrun.infra.atomic_write import write_bytes_atomically
from speedrun.infra.terminal import progress_bar
from trainers.config.recipe import Recipe
from trainers.evaluation.head_accuracy import measure_head_accuracy
from trainers.reporting.code_history import list_code_changes
from trainers.reporting.metrics import HeadAccuracy
from trainers.reporting.tables import build_evaluation_tables
from trainers.resources.backend_selection import load_model_agent
from trainers.resources.inference_server import open_evaluation_server
from trainers.run_directory import RunDirectory


class _Entrant(NamedTuple):
    """One agent of the evaluation.

    Attributes:
        name: The agent's name in its log and in the tables.
        model_name: The Hub name or the directory of the model or the adapter.
        prompt: The prompt with which it plays.
        episode_count: The number of episodes per pool.
        use_head: Whether the predictions of its opponent head, if any, are appended to the prompt.
        measure_head: Whether the accuracy of its opponent head is reported.
        ablations: What is withheld from it in additional episodes, as in the option `without` of `evaluate`.
    """

    name: str
    model_name: str
    prompt: str
    episode_count: int
    use_head: bool = True
    measure_head: bool = False
    ablations: tuple[str, ...] = ()


def evaluate_run(recipe: Recipe, directory: RunDirectory) -> tuple[Assessment, list[HeadAccuracy]]:
    """Evaluate the base model and the finished adapters, and write `evaluation.md`.

    Each agent has its own log. A complete log is reused, and an incomplete one is resumed.

    Returns:
        The assessment of all agents, and the accuracy of the last adapter's opponent head, which is empty if it has
        none.
    """
    # The trainers have freed this machine's GPU, and an evaluation must not depend on a server that may have stopped.
    recipe = replace(recipe, vllm_server="")
    log_paths = {entrant: _build_log_path(recipe, directory, entrant) for entrant in _list_entrants(recipe, directory)}
    pending_logs = {
        entrant: path for entrant, path in log_paths.items() if entrant.measure_head or not is_log_complete(path)
    }
    head_accuracy = []
    with open_evaluation_server(recipe) if pending_logs else contextlib.nullcontext():
        for entrant, log_path in pending_logs.items():
            agent = load_model_agent(recipe, entrant.model_name, prompt=entrant.prompt, use_head=entrant.use_head)
            _play_evaluation(recipe, entrant, agent, log_path)
            if entrant.measure_head:
                head_accuracy = measure_head_accuracy(agent, log_path)
            unload_agents([agent])

    assessment = assess(list(log_paths.values()))
    introduction = (
        f"The models played the {recipe.eval.split} split with seed {recipe.eval.seed}. "
        "Decoding was greedy, and was not constrained to valid actions."
    )
    lines = [introduction, "", *format_markdown_tables(build_evaluation_tables(assessment, head_accuracy)), ""]
    write_bytes_atomically(directory.evaluation_report_path, "\n".join(lines).encode())
    return assessment, head_accuracy


def select_base_prompt(recipe: Recipe) -> str:
    """Return the base model's prompt: the built-in one that it knows, which states the rules if it is untrained."""
    base_prompt = ModelSource.resolve(recipe.model).metadata.prompt
    return base_prompt if recipe.prompt in BUILT_IN_PROMPTS and base_prompt in BUILT_IN_PROMPTS else recipe.prompt


def _list_entrants(recipe: Recipe, directory: RunDirectory) -> list[_Entrant]:
    """Return the base model and the adapters.

    The last adapter also plays without its opponent head if it has one, and without messages in a scenario with talk.
    """
    settings = recipe.eval
    base_episode_count = min(settings.base_episodes, settings.episodes)
    entrants = [_Entrant("base", recipe.model, select_base_prompt(recipe), base_episode_count)]

    adapters = _list_trained_adapters(recipe, directory)
    if settings.last_only:
        adapters = adapters[-1:]
    entrants += [_Entrant(name, str(path), recipe.prompt, settings.episodes) for name, path in adapters]
    if adapters and load_scenario(recipe.scenario).talk:
        entrants[-1] = entrants[-1]._replace(ablations=("messages",))
    if adapters and ModelSource.resolve(entrants[-1].model_name).head_path:
        last_entrant = entrants.pop()
        entrants.append(last_entrant._replace(measure_head=True))
        entrants.append(last_entrant._replace(name=f"{last_entrant.name}, no guesses", use_head=False))
    return [entrant for entrant in entrants if entrant.episode_count]


def _list_trained_adapters(recipe: Recipe, directory: RunDirectory) -> list[tuple[str, Path]]:
    """Return the name and the adapter of each finished phase that has training steps, in order."""
    adapters = []
    if recipe.data.examples:
        adapters.append(("sft", directory.get_adapter_path("sft")))
    if recipe.grpo.stages:
        adapters.append(("grpo", directory.get_adapter_path("grpo")))
    if recipe.league.generations:
        adapters.append(("league", directory.get_final_adapter_path(recipe)))
    return [(name, path) for name, path in adapters if path.exists()]


def _build_log_path(recipe: Recipe, directory: RunDirectory, entrant: _Entrant) -> Path:
    """Return a path that contains a hash of the inputs that may change between two evaluations of one run."""
    settings = recipe.eval
    worlds = {
        "pools": settings.pools,
        "episodes": entrant.episode_count,
        "seed": settings.seed,
        "split": settings.split,
    }
    revision = ModelSource.resolve(entrant.model_name).revision
    inputs = msgspec.json.encode(
        [worlds, revision, recipe.max_tokens, *entrant.ablations, *list_code_changes(directory)]
    )
    slug = entrant.name.replace(", ", "-").replace(" ", "-")
    return directory.evaluation_log_directory / f"{settings.split}-{slug}-{hashlib.sha256(inputs).hexdigest()[:8]}.db"


def _play_evaluation(recipe: Recipe, entrant: _Entrant, agent: LocalModelAgent, log_path: Path) -> None:
    with progress_bar(f"evaluating {entrant.name} (game steps)") as progress:
        evaluate(
            {entrant.name: agent},
            pools=recipe.eval.pools,
            without=entrant.ablations,
            episodes=entrant.episode_count,
            seed=recipe.eval.seed,
            split=recipe.eval.split,
            scenario=recipe.scenario,
            regret=0,
            log=log_path,
            resume=log_path.exists(),
            progress=progress,
        )
