"""Runs a self-play league.

In each generation, the latest adapter plays against the population, GRPO trains on that log, and the resulting
adapter joins the population. A tournament then rates the population.
"""

import shutil
import sys
from collections.abc import Callable
from pathlib import Path

import msgspec
from msgspec.structs import replace

from actors import simulate, tournament
from actors.agents.loader import LocalModelAgent
from actors.backends.model_source import ModelSource
from actors.backends.weights import unload_agents
from actors.config import TournamentOptions
from replay import assess
from replay.evaluation.schema import Rating
from replay.log.reader import LogReader
from replay.log.study_progress import is_log_complete
from speedrun.config.scenario_loader import DEFAULT_POOL, load_scenario
from speedrun.infra.atomic_write import write_bytes_atomically, write_path_atomically
from speedrun.infra.seeding import derive_seed
from speedrun.infra.terminal import progress_bar
from trainers.config.recipe import League, Recipe, Stage
from trainers.league.matchmaking import compute_member_scores, compute_sampling_weights, sample_lineups
from trainers.reporting.code_history import list_code_changes
from trainers.reporting.metrics import GenerationMetrics, LeagueMetrics, read_metrics
from trainers.resources.backend_selection import load_model_agent
from trainers.run_directory import RunDirectory

# The directory of each adapter by its name, such as "generation 1", from the oldest to the newest.
type _Adapters = dict[str, Path]


def run_league(
    recipe: Recipe, directory: RunDirectory, train_generation: Callable[[Recipe, RunDirectory], None]
) -> LeagueMetrics:
    """Play and train each generation, and rate the population. Existing logs and adapters are reused.

    Args:
        recipe: The run's settings.
        directory: The run's directory, whose GRPO adapter is generation 0.
        train_generation: The function that runs GRPO for a generation's recipe in that generation's directory.
    """
    settings = recipe.league
    seat_count = load_scenario(recipe.scenario).seats
    adapters = {"generation 0": directory.get_adapter_path("grpo")}
    latest_scores: dict[str, float] = {}
    generations = []
    for number in range(1, settings.generations + 1):
        print(f"league: generation {number} of {settings.generations}", file=sys.stderr, flush=True)
        generation_directory = directory.get_generation_directory(number)
        log_path = generation_directory.play_log_path
        learner = f"generation {number - 1}"
        seed = derive_seed("league", recipe.seed, number)

        recent_adapters = _select_recent_adapters(adapters, settings)
        probabilities = compute_sampling_weights([*recent_adapters, *settings.scripted], latest_scores)
        lineups = sample_lineups(learner, probabilities, settings.tables, seat_count, seed)
        seated_members = {member for lineup in lineups for member in lineup}
        seated_adapters = {name: path for name, path in recent_adapters.items() if name in seated_members}
        if not log_path.exists():
            _play_lineups(recipe, seated_adapters, lineups, seed, log_path)
        scores = _read_scores(settings, seated_adapters, log_path)
        latest_scores |= scores

        if not generation_directory.has_adapter("grpo"):
            previous_directory = directory.get_generation_directory(number - 1) if number > 1 else directory
            _copy_starting_point(previous_directory, generation_directory)
            generation_recipe = _build_generation_recipe(recipe, seated_adapters, log_path)
            generation_directory.write_recipe(generation_recipe)
            train_generation(generation_recipe, generation_directory)
        adapters[f"generation {number}"] = generation_directory.get_adapter_path("grpo")
        step_count = len(read_metrics(generation_directory, "grpo"))
        generations.append(GenerationMetrics(number, probabilities, scores, step_count))
    return LeagueMetrics(generations, _rate_population(recipe, directory, _select_recent_adapters(adapters, settings)))


def _select_recent_adapters(adapters: _Adapters, settings: League) -> _Adapters:
    return dict(list(adapters.items())[-settings.memory :])


def _load_agents(recipe: Recipe, adapters: _Adapters, temperature: float) -> dict[str, LocalModelAgent]:
    return {name: load_model_agent(recipe, str(path), temperature=temperature) for name, path in adapters.items()}


def _compute_revision(adapter_path: Path) -> str:
    return ModelSource.resolve(str(adapter_path)).revision


def _play_lineups(recipe: Recipe, adapters: _Adapters, lineups: list[list[str]], seed: int, log_path: Path) -> None:
    agents = _load_agents(recipe, adapters, recipe.actors.temperature)
    with write_path_atomically(log_path) as temporary_path:
        temporary_path.unlink(missing_ok=True)  # `simulate` would append to the log of an interrupted attempt.
        for lineup_index, lineup in enumerate(lineups):
            simulate(
                # A member that is not an adapter is the name of a scripted agent.
                seats={seat: agents.get(member, member) for seat, member in enumerate(lineup)},
                episodes=recipe.league.episodes,
                seed=derive_seed(seed, lineup_index),
                scenario=recipe.scenario,
                log=temporary_path,
            )
    unload_agents(agents.values())


def _read_scores(settings: League, adapters: _Adapters, log_path: Path) -> dict[str, float]:
    member_names = {_compute_revision(path): name for name, path in adapters.items()}
    member_names |= {name: name for name in settings.scripted}
    with LogReader(log_path) as log:
        return compute_member_scores(log.read_runs(), member_names)


def _copy_starting_point(source: RunDirectory, destination: RunDirectory) -> None:
    """Copy the GRPO adapter of `source`, and its value function if it has one, as the inputs of the next generation."""
    # GRPO starts from a directory's SFT adapter, and uses it as the KL reference.
    with write_path_atomically(destination.get_adapter_path("sft")) as temporary_directory:
        shutil.copytree(source.get_adapter_path("grpo"), temporary_directory)
    if source.value_function_path.exists():
        write_bytes_atomically(destination.value_function_path, source.value_function_path.read_bytes())


def _build_generation_recipe(recipe: Recipe, seated_adapters: _Adapters, log_path: Path) -> Recipe:
    """Return the recipe of GRPO on one generation's log."""
    grpo = replace(
        recipe.grpo,
        stages=(Stage(DEFAULT_POOL, recipe.league.steps),),
        learning_rate=recipe.grpo.learning_rate * recipe.league.rate_factor,
        shortlist=1,  # With dynamic sampling, the models would also have to play rollouts for the discarded groups.
        reward="lookahead" if recipe.grpo.reward == "step" else recipe.grpo.reward,
        value_temperature=recipe.grpo.final_value_temperature,  # A higher one would flatten the trained policy.
        players=tuple(map(str, seated_adapters.values())),
    )
    return replace(recipe, log=str(log_path), seat=0, grpo=grpo, league=League())


def _rate_population(recipe: Recipe, directory: RunDirectory, adapters: _Adapters) -> list[Rating]:
    """Play a tournament of `adapters` and the scripted members on the validation split, or reuse its log."""
    settings = recipe.league
    if not settings.rating_episodes:
        return []
    lineup_count = settings.rating_rounds * (len(adapters) + len(settings.scripted))
    options: TournamentOptions = {
        "episodes": settings.rating_episodes,
        "lineups": lineup_count,
        "seed": recipe.eval.seed,
        "split": "validation",
    }
    # The log's name is a hash of these inputs, so that a longer league or edited code gets a new tournament.
    revisions = [_compute_revision(path) for path in adapters.values()]
    inputs = msgspec.json.encode([options, settings.scripted, revisions, *list_code_changes(directory)])
    log_path = directory.league_directory / f"tournament-{derive_seed(inputs):016x}.db"
    if not is_log_complete(log_path):
        agents = _load_agents(recipe, adapters, temperature=0)
        entrants: dict[str, str | LocalModelAgent] = {**agents, **{name: name for name in settings.scripted}}
        with progress_bar("rating the league (game steps)") as progress:
            options |= {
                "scenario": recipe.scenario,
                "regret": 0,
                "log": log_path,
                "resume": log_path.exists(),
                "progress": progress,
            }
            tournament(entrants, **options)
        unload_agents(agents.values())
    return assess(log_path, regret=0).ratings
