import pytest

from speedrun import SpeedRunError
from trainers import load_recipe
from trainers.run_directory import RunDirectory


def acquire_and_release(directory, *overrides):
    with directory.acquire_lock(load_recipe("cpu", overrides)):
        pass


def test_locked_directory_rejects_a_second_run(tmp_path):
    directory = RunDirectory(tmp_path / "run")
    with directory.acquire_lock(load_recipe("cpu")), pytest.raises(SpeedRunError, match="another training run"):
        acquire_and_release(directory)


def test_only_the_settings_of_started_phases_are_frozen(tmp_path):
    directory = RunDirectory(tmp_path / "run")
    acquire_and_release(directory)
    directory.get_adapter_path("sft").mkdir()
    acquire_and_release(directory, "grpo.beta=0.5", "hub.adapter=me/player", "sft.checkpoint_every=7")
    assert directory.read_recipe().grpo.beta == 0.5
    with pytest.raises(SpeedRunError, match=r"lora\.rank is 8, but the run used 16"):
        acquire_and_release(directory, "lora.rank=8")


def test_directory_with_a_users_recipe_file_is_not_overwritten(tmp_path):
    (tmp_path / "recipe.toml").write_text("seed = 1")
    with pytest.raises(SpeedRunError, match="not empty"):
        acquire_and_release(RunDirectory(tmp_path))
    assert (tmp_path / "recipe.toml").read_text() == "seed = 1"


def test_stored_heading_identifies_a_run_directory(tmp_path):
    (tmp_path / "recipe.toml").write_text("# The recipe of this run, in full.\nseed = 1")
    assert RunDirectory(tmp_path).contains_run()
