"""Loads a recipe from its name or file, merges overrides into it, and runs the checks that need no model."""

import itertools
import os
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import msgspec
from msgspec.structs import astuple, replace

from actors.backends.config import BUILT_IN_PROMPTS
from speedrun.config.scenario import Scenario
from speedrun.config.scenario_loader import load_scenario, read_overrides, resolve_paths, resolve_pool_name
from speedrun.config.toml_loader import (
    TomlTable,
    convert_config,
    list_packaged_files,
    merge_overrides,
    merge_tables,
    read_toml,
    resolve_extends,
    wrap_config_errors,
)
from speedrun.constants import HELD_OUT_KINDS, KINDS_BY_NAME, SPEAKER_KINDS
from speedrun.errors import SpeedRunError
from speedrun.infra.user_files import resolve_user_path, split_file_reference
from speedrun.infra.validation import find_name, format_suggestion
from trainers.config.recipe import TALK_DEFAULTS, Recipe

# The name of a packaged recipe, the path of a TOML file, or a recipe.
type RecipeSource = str | os.PathLike[str] | Recipe
# Either KEY=VALUE strings or a mapping. In both, a key may be dotted, as in "sft.epochs".
type Overrides = Iterable[str] | Mapping[str, object]

PACKAGED_RECIPES = {name: Path(str(file)) for name, file in list_packaged_files("trainers", "recipes").items()}
# This line identifies the recipe.toml of a run directory, so its text must not change.
STORED_RECIPE_HEADING = b"# The recipe of this run, in full."
_MAX_KEY_SEPARATORS = 8  # This limits the nesting that one dotted key can create.


class RecipeError(SpeedRunError):
    """A recipe cannot be read, or has an invalid setting or combination of settings."""


def get_recipe_name(source: RecipeSource) -> str:
    """Return the name that the default run directory and the default job repository are derived from."""
    if isinstance(source, Recipe):
        return "recipe"
    return find_name(str(source), PACKAGED_RECIPES) or Path(source).stem


def is_stored_recipe(path: Path) -> bool:
    """Return whether `path` is a recipe file that a training run has written."""
    return path.is_file() and path.read_bytes().startswith(STORED_RECIPE_HEADING)


def load_recipe(source: RecipeSource, overrides: Overrides = ()) -> Recipe:
    """Load and validate a recipe, without loading a model.

    Args:
        source: The name of a packaged recipe ("cpu", "h200", "gpu24", "league", "negotiation" or "classic"), the
            path of a TOML file, or a `Recipe`. Relative paths in a file are resolved against that file's directory.
        overrides: Settings that replace those of `source`, either as strings such as `["sft.epochs=2"]`, whose
            values are parsed as TOML, or as a mapping such as `{"sft.epochs": 2}`. Relative paths are resolved
            against the working directory.

    Returns:
        The recipe with every setting. Its paths are absolute, and its `scenario` holds the contents of a scenario file
        instead of the file's name.

    Raises:
        RecipeError: The file cannot be read, a key or a value is invalid, or the settings contradict each other.
        SpeedRunError: The scenario is invalid, or lacks a pool that the recipe names.
    """
    assignments = list(overrides.items() if isinstance(overrides, Mapping) else map(_parse_assignment, overrides))
    recipe = _merge_recipe(source, assignments, defaults={})
    with wrap_config_errors("recipe", RecipeError):
        scenario = load_scenario(recipe.scenario)
        if scenario.talk:
            recipe = _merge_recipe(source, assignments, TALK_DEFAULTS)
        return _validate_recipe(recipe, scenario)


def _merge_recipe(source: RecipeSource, assignments: Iterable[tuple[str, object]], defaults: TomlTable) -> Recipe:
    """Apply `source` and then `assignments` to `defaults`, which take precedence over the schema's defaults."""
    if isinstance(source, Recipe):
        values = _apply_overrides({}, msgspec.to_builtins(source), origin="recipe", base_directory=Path())
    else:
        values = _read_recipe_file(source, defaults)
    for dotted_key, value in assignments:
        values = _apply_overrides(values, _build_nested_table(dotted_key, value), origin="--set", base_directory=Path())
    with wrap_config_errors("recipe", RecipeError):
        return convert_config(values, Recipe)


def read_unvalidated_recipe(path: Path) -> Recipe:
    """Read a recipe that was stored on another machine, without opening the files to which it refers.

    Raises:
        RecipeError: The file cannot be read, or has an unknown key or a value of the wrong type.
    """
    with wrap_config_errors(path, RecipeError):
        return convert_config(_read_recipe_file(path, {}), Recipe)


def _parse_assignment(assignment: str) -> tuple[str, object]:
    """Split KEY=VALUE. The value is parsed as TOML, and otherwise taken as a string."""
    key, separator, text = assignment.partition("=")
    if not separator or not key.strip():
        raise RecipeError(f"--set expects KEY=VALUE, such as sft.epochs=2, but got {assignment!r}")
    text = text.strip()
    if text in ("True", "False"):
        return key, text == "True"
    try:
        return key, tomllib.loads(f"value = {text}")["value"]
    except (ValueError, RecursionError) as error:
        if text.startswith(("[", "{")):
            raise RecipeError(
                f"--set {key}: the value is not valid TOML ({error}). A string inside brackets or braces needs quotes."
            ) from None
        return key, text


def _build_nested_table(dotted_key: str, value: object) -> TomlTable:
    *table_keys, last_key = (key.strip() for key in dotted_key.split(".", _MAX_KEY_SEPARATORS))
    table: TomlTable = {last_key: os.fspath(value) if isinstance(value, os.PathLike) else value}
    for key in reversed(table_keys):
        table = {key: table}
    return table


def _read_recipe_file(source: str | os.PathLike[str], defaults: TomlTable) -> TomlTable:
    """Return every setting of a packaged recipe or a file, including those that it inherits."""
    packaged_name = find_name(str(source), PACKAGED_RECIPES)
    path = PACKAGED_RECIPES[packaged_name] if packaged_name else Path(source).expanduser()
    with wrap_config_errors(source, RecipeError):
        try:
            table = read_toml(path)
        except FileNotFoundError:
            suggestion = format_suggestion(str(source), PACKAGED_RECIPES)
            raise RecipeError(f"no recipe file {path}; for a packaged recipe, {suggestion}") from None
        inherited_values, overrides = resolve_extends(
            Recipe, table, PACKAGED_RECIPES, lambda parent: _read_recipe_file(parent, defaults)
        )
    if not find_name("extends", table):
        inherited_values = merge_tables(inherited_values, defaults)
    if is_stored_recipe(path):
        # A stored recipe has every key of its release, and a release without this key samples in every step.
        inherited_values = merge_tables(inherited_values, {"grpo": {"sampled_fraction": 1}})
    return _apply_overrides(inherited_values, overrides, origin=source, base_directory=path.parent)


def _apply_overrides(values: TomlTable, overrides: TomlTable, origin: object, base_directory: Path) -> TomlTable:
    """Merge `overrides` into `values`.

    Args:
        values: The settings so far, whose paths are already absolute.
        overrides: The settings to apply.
        origin: The file or the option that an error message names.
        base_directory: The directory against which the relative paths in `overrides` are resolved.
    """
    overrides = dict(overrides)
    scenario = values.get("scenario", {})
    with wrap_config_errors(origin, RecipeError):
        if scenario_key := find_name("scenario", overrides):
            scenario_override = overrides.pop(scenario_key)
            if isinstance(scenario_override, str):  # A name or a file replaces the scenario, and a table edits it.
                scenario = read_overrides(scenario_override, base_directory)
            elif isinstance(scenario_override, Mapping):
                scenario = merge_tables(scenario, resolve_paths(scenario_override, base_directory))
            else:
                scenario = scenario_override  # `convert_config` reports the wrong type.
        recipe = convert_config(merge_overrides(Recipe, values | {"scenario": scenario}, overrides), Recipe)
        return dict(msgspec.to_builtins(_resolve_recipe_paths(recipe, base_directory)))


def _resolve_recipe_paths(recipe: Recipe, base_directory: Path) -> Recipe:
    def resolve_path(path: str) -> str:
        return str(resolve_user_path(path, base_directory))

    def resolve_model_name(name: str) -> str:
        is_directory = name.startswith(("/", ".", "~")) or os.path.isdir(base_directory / name)
        return resolve_path(name) if is_directory else name

    def resolve_reference(reference: str) -> str:
        file_reference = split_file_reference(reference)
        return f"{resolve_path(file_reference[0])}:{file_reference[1]}" if file_reference else reference

    prompt = resolve_reference(recipe.prompt)
    return replace(
        recipe,
        model=resolve_model_name(recipe.model),
        grpo=replace(
            recipe.grpo,
            players=tuple(map(resolve_model_name, recipe.grpo.players)),
            terms=tuple(map(resolve_reference, recipe.grpo.terms)),
        ),
        log=resolve_path(recipe.log) if recipe.log else "",
        prompt=find_name(prompt, BUILT_IN_PROMPTS) or prompt,
    )


def _validate_recipe(recipe: Recipe, scenario: Scenario) -> Recipe:
    """Check the settings against each other, and return `recipe` with canonical names of pools and opponents."""
    if recipe.grpo.sampled_fraction == "auto":
        is_sampled = recipe.thinking or recipe.data.teacher == "log" or recipe.grpo.reward == "step"
        recipe = replace(recipe, grpo=replace(recipe.grpo, sampled_fraction=float(is_sampled)))
    if conflict := next(itertools.chain(_iter_conflicts(recipe), _iter_talk_conflicts(recipe, scenario)), None):
        raise RecipeError(f"recipe: {conflict}")
    data_pools = _resolve_pool_names(recipe.data.pools, scenario)
    stages = tuple(replace(stage, pool=resolve_pool_name(stage.pool, scenario)) for stage in recipe.grpo.stages)
    for key, pools in (("data.pools", data_pools), ("grpo.stages", tuple(stage.pool for stage in stages))):
        for pool in pools:
            if scenario.pools[pool].is_held_out:
                raise RecipeError(
                    f"recipe: {key} contains the pool {pool}, whose held-out opponents are reserved for evaluation. "
                    "Train on another pool."
                )
    scripted_opponents = tuple(
        dict.fromkeys(_resolve_scripted_opponent(name, scenario) for name in recipe.league.scripted)
    )
    return replace(
        recipe,
        data=replace(recipe.data, pools=data_pools),
        grpo=replace(recipe.grpo, stages=stages),
        league=replace(recipe.league, scripted=scripted_opponents),
        eval=replace(recipe.eval, pools=_resolve_pool_names(recipe.eval.pools, scenario)),
    )


def _iter_conflicts(recipe: Recipe) -> Iterator[str]:
    """Yield an error message for each rule about several settings that `recipe` violates."""
    data, sft, grpo = recipe.data, recipe.sft, recipe.grpo
    if not recipe.log and recipe.seat:
        yield f"seat is {recipe.seat}, but it applies only to a finished log. Name one with --log."
    if not recipe.log and data.teacher == "log":
        yield "data.teacher is 'log', but no log is named. Name one with --log."
    if not any(astuple(data.players)):
        yield "every weight in data.players is 0. Give at least one agent a positive weight."
    if not data.examples and not recipe.has_grpo:
        yield "data.examples is 0 and grpo.stages is empty, so there is nothing to train"
    if grpo.players and not recipe.log:
        yield "grpo.players lists the models of a finished log, but no log is named. Name one with --log."
    if data.examples and sft.batch % (recipe.processes * sft.accumulation):
        yield (
            f"sft.batch is {sft.batch}, but must be a multiple of processes x sft.accumulation "
            f"({recipe.processes} x {sft.accumulation})"
        )
    if recipe.has_grpo and grpo.prompts * grpo.generations % (recipe.processes * grpo.accumulation):
        yield (
            f"grpo.prompts x grpo.generations is {grpo.prompts} x {grpo.generations}, but must be a multiple of "
            f"processes x grpo.accumulation ({recipe.processes} x {grpo.accumulation})"
        )
    if recipe.has_grpo and grpo.sampled_fraction != 1:
        if recipe.thinking:
            yield (
                f"grpo.sampled_fraction is {grpo.sampled_fraction:g}, but an all-action step would train replies "
                "without reasoning although thinking is true. Set grpo.sampled_fraction = 1."
            )
        if grpo.reward == "step":
            yield (
                f"grpo.sampled_fraction is {grpo.sampled_fraction:g}, but grpo.reward is 'step', with which an "
                "all-action step would train the best action in hindsight. Set grpo.sampled_fraction = 1."
            )
        if grpo.prompts < recipe.processes * grpo.accumulation:
            yield (
                f"grpo.prompts is {grpo.prompts}, but an all-action step needs at least processes x grpo.accumulation "
                f"({recipe.processes} x {grpo.accumulation}). Raise it, or lower grpo.accumulation."
            )
    if recipe.max_tokens >= recipe.context:
        yield (
            f"max_tokens is {recipe.max_tokens}, which leaves no room for a prompt in a context of {recipe.context} "
            "LLM tokens. Raise context, or lower max_tokens."
        )
    # The next two messages omit the value, which may contain a password.
    if recipe.vllm_server and not recipe.vllm_server.startswith(("http://", "https://")):
        yield "vllm_server must be a URL, such as http://127.0.0.1:8000"
    if "@" in recipe.vllm_server:
        yield "vllm_server must not contain a user name or password, because the recipe is saved with the run"
    if not recipe.eval.pools:
        yield "eval.pools is empty. To skip the evaluation, set eval.episodes = 0 instead."
    if recipe.hub.dataset and not data.examples:
        yield f"hub.dataset is {recipe.hub.dataset!r}, but data.examples is 0, so there is no data set to upload"


def _iter_talk_conflicts(recipe: Recipe, scenario: Scenario) -> Iterator[str]:
    """Yield an error message for each setting of `recipe` that the talk of `scenario` rules out."""
    if scenario.talk is None:
        return
    if recipe.data.teacher == "classic" and recipe.data.examples:
        yield "data.teacher is 'classic', which cannot label the talk turns of this scenario. Set data.teacher=planner."
    if recipe.head.enabled:
        yield "head.enabled is true, but the opponent head has no classes for the speakers of a scenario with talk"
    if recipe.prompt == "forecast":
        yield "prompt is 'forecast', which needs a scenario without talk. Set prompt=brief."


def _resolve_pool_names(input_names: Iterable[str], scenario: Scenario) -> tuple[str, ...]:
    """Return the pools in the scenario's spelling, without duplicates."""
    return tuple(dict.fromkeys(resolve_pool_name(input_name, scenario) for input_name in input_names))


def _resolve_scripted_opponent(input_name: str, scenario: Scenario) -> str:
    excluded_kinds = HELD_OUT_KINDS if scenario.talk else HELD_OUT_KINDS | SPEAKER_KINDS
    allowed_names = [name for name, kind in KINDS_BY_NAME.items() if kind not in excluded_kinds]
    name = find_name(input_name, allowed_names)
    if name is None:
        suggestion = format_suggestion(input_name, allowed_names)
        raise RecipeError(
            f"recipe: league.scripted contains the unknown or held-out agent {input_name!r}; {suggestion}"
        )
    return name
