import re

import msgspec
import pytest

from speedrun import SpeedRunError, load_scenario
from tests.support.processes import ROOT
from trainers import Recipe, RecipeError, load_recipe, train
from trainers.config.loader import PACKAGED_RECIPES
from trainers.grpo.curriculum import iter_rounds


@pytest.mark.parametrize("name", PACKAGED_RECIPES)
def test_resolved_recipe_round_trips_through_toml(name, tmp_path):
    recipe = load_recipe(name, ["scenario.tokens.value=0.5"])
    (tmp_path / "resolved.toml").write_bytes(msgspec.toml.encode(recipe))
    assert load_recipe(tmp_path / "resolved.toml") == recipe
    assert load_recipe(recipe) == recipe
    assert load_scenario(recipe.scenario).tokens.value == 0.5


@pytest.mark.parametrize("name", ["more_grpo", "short_grpo", "short_league"])
def test_example_recipe_trains_by_all_action_steps(name):
    recipe = load_recipe(ROOT / "examples" / f"{name}.toml")
    assert recipe.has_grpo
    assert recipe.grpo.sampled_fraction == 0


def test_classic_recipe_has_the_published_settings():
    recipe = load_recipe("classic")
    assert (recipe.model, recipe.load_in_4bit, recipe.lora.rank) == ("Qwen/Qwen3-8B", True, 16)
    assert (recipe.data.examples, recipe.data.teacher, recipe.sft.learning_rate) == (300, "classic", 2e-4)
    assert (recipe.sft.epochs, recipe.grpo.reward, recipe.grpo.generations) == (3, "step", 8)
    expected_prompt_counts = [{"easy": 25}, {"mixed": 30}, {"hard": 30}, {"deceptive": 20}]
    assert [round_.prompt_counts for round_ in iter_rounds(recipe.grpo)] == expected_prompt_counts


def test_file_with_bom_crlf_and_mixed_case_extends_a_recipe_and_resolves_relative_paths(tmp_path):
    (tmp_path / "short.toml").write_text("steps = 5")
    lines = ['Extends = "CPU"', 'Scenario = "short.toml"', 'prompt = "custom.py:render"']
    lines += ["[GRPO]", "Learning-Rate = 1e-3", 'reward = "Step"']
    (tmp_path / "custom.toml").write_text("\n".join(lines), encoding="utf-8-sig", newline="\r\n")
    recipe = load_recipe(tmp_path / "custom.toml", ["eval.pools=Hard, easy", "thinking=True", "scenario.seats=4"])
    assert (recipe.grpo.learning_rate, recipe.grpo.reward) == (1e-3, "step")
    assert recipe.sft == load_recipe("cpu").sft
    assert recipe.scenario == {"steps": 5, "seats": 4}
    assert recipe.prompt == f"{tmp_path}/custom.py:render"
    assert recipe.eval.pools == ("hard", "easy")
    assert recipe.thinking is True


@pytest.mark.parametrize(
    ("override", "expected_message"),
    [
        ("sft.epoch=2", "did you mean 'epochs'"),
        ("sft.epochs", "KEY=VALUE"),
        ("sft.epochs=two", "sft.epochs: Expected `int`"),
        ("grpo.beta=nan", "grpo.beta"),
        ("grpo.stages=[{pool=easy, steps=1}]", "needs quotes"),
        ("grpo.stages=[{pool='hrad', steps=1}]", "did you mean 'hard'"),
        ("scenario.step=3", "did you mean 'steps'"),
        ("processes=3", "sft.batch is 16, but must be a multiple of processes"),
        ("data.teacher=log", "--log"),
        ("vllm_server=http://me:secret@host", "must not contain a user name or password"),
        ("prompt=short", "unknown prompt"),
        ("report_to=nowhere", "report_to"),
        ("model=./missing", "model directory .*missing does not exist"),
        ("log=missing.db", "no log at"),
        ("sft.trl.weight_decai=0.1", "not an argument of SFTConfig.*weight_decay"),
        ("grpo.trl.learning_rate=0.1", "Set grpo.learning_rate instead"),
        ("grpo.trl.max_grad_norm=high", "must have the type of its default, 1.0"),
        ("grpo.trl.hub_token=secret", "grpo.trl.hub_token cannot be set"),
    ],
)
def test_invalid_setting_is_reported_before_the_run_directory_is_created(override, expected_message, tmp_path):
    with pytest.raises(SpeedRunError, match=expected_message):
        train("cpu", tmp_path / "run", overrides=[override])
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        (["seat=1"], "seat is 1, but it applies only to a finished log"),
        (
            ["data.players={planner=0, heuristic=0, friendly=0, hermit=0, random=0}"],
            "every weight in data.players is 0",
        ),
        (["data.examples=0", "grpo.stages=[]"], "nothing to train"),
        (["grpo.players=user/model"], "grpo.players lists the models of a finished log"),
        (["grpo.accumulation=3"], "grpo.prompts x grpo.generations is 8 x 8, but must be a multiple"),
        (["thinking=true", "grpo.sampled_fraction=0.5"], "would train replies without reasoning"),
        (["grpo.reward=step", "grpo.sampled_fraction=0"], "would train the best action in hindsight"),
        (["grpo.prompts=1", "grpo.accumulation=2"], "an all-action step needs at least processes x grpo.accumulation"),
        (["max_tokens=640"], "max_tokens is 640, which leaves no room for a prompt"),
        (["eval.pools=[]"], "eval.pools is empty"),
        (["data.examples=0", "hub.dataset=moves"], "hub.dataset is 'moves', but data.examples is 0"),
    ],
)
def test_conflicting_settings_are_rejected(overrides, expected_message):
    with pytest.raises(RecipeError, match=expected_message):
        load_recipe("cpu", overrides)


@pytest.mark.parametrize("url", ["http://me:secret@host", "me:secret@host"])
def test_invalid_vllm_server_error_omits_the_password(url):
    with pytest.raises(RecipeError, match="vllm_server must") as error:
        load_recipe("cpu", {"vllm_server": url})
    assert "secret" not in str(error.value)


@pytest.mark.parametrize(
    ("recipe_name", "overrides", "expected_fraction"),
    [
        ("cpu", [], 0),
        ("cpu", ["thinking=true"], 1),
        ("cpu", ["log=a.db", "data.teacher=log"], 1),
        ("cpu", ["grpo.reward=step"], 1),
        ("classic", [], 1),
    ],
)
def test_only_free_text_and_the_step_reward_are_sampled_by_default(recipe_name, overrides, expected_fraction):
    assert load_recipe(recipe_name, overrides).grpo.sampled_fraction == expected_fraction


def test_every_setting_is_documented_in_its_struct():
    pending_types = [msgspec.inspect.type_info(Recipe)]
    while pending_types:
        struct_type = pending_types.pop()
        documented_names = re.findall(r"^    (\w+): ", struct_type.cls.__doc__, re.MULTILINE)
        assert documented_names == [field.name for field in struct_type.fields]
        field_types = [getattr(field.type, "item_type", field.type) for field in struct_type.fields]
        pending_types += [item for item in field_types if isinstance(item, msgspec.inspect.StructType)]


@pytest.mark.parametrize("name", ["h200", "gpu24"])
def test_scenario_with_talk_changes_only_the_defaults(name):
    recipe = load_recipe(name, ["scenario=negotiation"])
    assert (recipe.context, recipe.max_tokens, recipe.grpo.depth) == (2048, 160, 14)
    assert "Betrayer" in recipe.league.scripted
    assert recipe.grpo.prompts == load_recipe(name).grpo.prompts
    assert load_recipe(name, ["grpo.depth=4", "scenario=negotiation"]).grpo.depth == 4


@pytest.mark.parametrize("override", ["data.teacher=classic", "head.enabled=true", "prompt=forecast"])
def test_setting_that_needs_a_scenario_without_talk_is_rejected(override):
    with pytest.raises(RecipeError, match=f"{override.partition('=')[0]} is .* talk"):
        load_recipe("negotiation", [override])
