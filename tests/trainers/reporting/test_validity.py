import pytest

from speedrun import SpeedRunError
from tests.support.models import save_tiny_model
from tests.support.training_runs import SMALL_RUN_OVERRIDES, build_set_arguments, read_phase_metrics
from trainers import load_recipe, train
from trainers.reporting.validity import CollapseDetector, describe_invalid_adapter
from trainers.run_directory import RunDirectory

GRPO_ONLY_OVERRIDES = ("data.examples=0", "actors.agent=hermit", "validation.states=0")


def build_steps(key, values):
    return [{key: value} for value in values]


def describe_collapse(steps):
    detector = CollapseDetector(load_recipe("cpu"), "grpo")
    for step in steps:
        detector.add_step(step)
    return detector.describe_collapse()


@pytest.mark.parametrize(
    ("steps", "is_collapse"),
    [
        (build_steps("samples/valid", [1, 0, 0, 0, 0, 0]), True),
        (build_steps("samples/valid", [0.9, 0.9, 0, 0, 0.8, 0]), False),
        (build_steps("samples/valid", [0.2, 0.1] + [0] * 10), False),
        (build_steps("validation/valid", [0, 0.9, 0.05]), True),
        (build_steps("validation/valid", [0.3, 0]), False),
        ([{"samples/valid": 1}, {"samples/valid": 0, "validation/valid": 0}], True),
        ([{"samples/valid": 0, "validation/valid": 0}, *build_steps("samples/valid", [1, 1])], False),
    ],
)
def test_only_a_fall_from_established_validity_is_a_collapse(steps, is_collapse):
    assert bool(describe_collapse(steps)) == is_collapse


def test_collapse_message_names_max_tokens_if_most_completions_are_truncated():
    steps = [{"samples/valid": validity, "completions/clipped_ratio": 1 - validity} for validity in (1, 0, 0, 0, 0, 0)]
    assert "at step 6 " in describe_collapse(steps)
    assert "truncated at max_tokens = 32" in describe_collapse(steps)


def test_collapse_stops_both_the_run_and_its_resumption(action_model_path, tmp_path, capfd):
    overrides = [*SMALL_RUN_OVERRIDES, *GRPO_ONLY_OVERRIDES, f"model={action_model_path}"]
    overrides += ["grpo.stages=[{pool='easy', steps=30}]", "grpo.learning_rate=1", "grpo.temperature=0.5"]
    for _ in range(2):
        with pytest.raises(SpeedRunError, match=r"validity collapsed.*Lower grpo\.learning_rate \(it is 1\)"):
            train("cpu", tmp_path, overrides=overrides)
    assert "valid completions 0%" in capfd.readouterr().err
    assert len(read_phase_metrics(tmp_path, "grpo")) < 10
    assert not (tmp_path / "adapter").exists()


def test_run_with_only_invalid_completions_exits_with_an_error(tmp_path, process_runner):
    arguments = build_set_arguments(
        *GRPO_ONLY_OVERRIDES,
        f"model={save_tiny_model(tmp_path / 'tiny')}",
        "max_tokens=2",
        "grpo.stages=[{pool='easy', steps=1}]",
        "eval.episodes=0",
    )
    for _ in range(2):  # The second command has nothing left to train.
        process = process_runner.start("train", "cpu", *arguments).wait_for_exit()
        assert process.returncode == 1
        assert "is unusable: 0%" in process.stderr_text
        assert "Run directory:" in process.stdout_text
        assert "Use the adapter with" not in process.stdout_text


def finish_phase(directory, phase, metrics_line):
    directory.get_adapter_path(phase).mkdir(parents=True)
    directory.get_metrics_path(phase).parent.mkdir(exist_ok=True)
    directory.get_metrics_path(phase).write_text(f"{metrics_line}\n")


def test_only_the_metrics_of_the_latest_adapter_determine_its_validity(tmp_path):
    directory = RunDirectory(tmp_path)
    recipe = load_recipe("cpu", ["league.generations=1"])
    finish_phase(directory, "sft", '{"validation/valid": 0}')
    assert "sft is unusable: 0%" in describe_invalid_adapter(recipe, directory)
    finish_phase(directory, "grpo", '{"samples/valid": 0.8}')
    assert describe_invalid_adapter(recipe, directory) is None
    finish_phase(directory.get_generation_directory(1), "grpo", '{"samples/valid": 0}')
    assert "generation-1/adapter is unusable" in describe_invalid_adapter(recipe, directory)
