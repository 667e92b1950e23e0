import json
import shutil
import signal
from pathlib import Path
from statistics import fmean

import pytest
from pyarrow.parquet import read_table
from safetensors.torch import load_file
from transformers import AutoTokenizer
from trl.chat_template_utils import qwen3_chat_template

from actors import ModelError, simulate
from actors.backends.chat_template import ChatFormat
from actors.backends.model_source import ModelSource
from replay import verify
from replay.log.reader import LogReader
from speedrun import SpeedRunError
from speedrun.constants import REWARD_COMPONENTS
from tests.support.chat_templates import read_chat_template
from tests.support.logs import read_events, read_rows
from tests.support.models import SMOL, save_tiny_model
from tests.support.processes import find_subprocesses, wait_until
from tests.support.training_runs import (
    SMALL_RUN_OVERRIDES,
    build_set_arguments,
    is_same_adapter,
    read_metric_values,
    read_phase_metrics,
)
from trainers import train
from trainers.run_directory import RunDirectory

NO_EVALUATION_OVERRIDES = ("eval.episodes=0", "validation.states=0")


def test_pretrained_model_learns_from_a_finished_log_and_its_adapter_plays(log_path, tmp_path, process_runner):
    simulate("hermit", episodes=10, seed=1, log=log_path)
    (tmp_path / "custom.py").write_text("def render(observation):\n    return f'Step {observation.step}. Your move?'")
    arguments = build_set_arguments(
        "prompt=custom.py:render",
        "data.teacher=log",
        "data.examples=24",
        "sft.batch=1",
        "sft.optimizer=adamw",
        "sft.learning_rate=1e-3",
        "sft.checkpoint_every=99",
        "grpo.stages=[{pool='wild', steps=2}]",
        "grpo.prompts=1",
        "grpo.temperature=1.5",
        *NO_EVALUATION_OVERRIDES,
    )
    summary = process_runner.start("train", "cpu", "--log", log_path, *arguments, "--json").read_json_output()
    run_path = tmp_path / "runs/cpu"
    assert summary == json.loads((run_path / "summary.json").read_text())
    assert not (run_path / "logs/play.db").exists()
    losses = read_metric_values(run_path, "sft", "loss")
    assert losses[-1] < losses[0] / 10
    assert not is_same_adapter(run_path / "sft", run_path / "adapter")

    agent = f"hf:{summary['adapter']}"
    adapter_log_path = tmp_path / "adapter.db"
    with pytest.raises(ModelError, match=r"trained on the prompt custom\.py:render"):
        simulate(agent, log=adapter_log_path)
    model_options = {"prompt": f"{tmp_path}/custom.py:render"}
    simulate(agent, model=model_options, scenario={"steps": 3}, episodes=1, log=adapter_log_path)
    assert [(row["location"], row["r_format"]) for row in read_rows(adapter_log_path, seat=0)] == [("gym", 0)] * 3
    assert read_events(adapter_log_path)[0].seats[0].details["base"] == SMOL


def count_sft_tokens(model_directory, run_path):
    """Return the number of LLM tokens in the run's Qwen3 data set, with the prompts encoded as in play."""
    tokenizer = AutoTokenizer.from_pretrained(model_directory)
    rows = read_table(run_path / "data").to_pylist()
    prompts = tokenizer.batch_decode(ChatFormat(tokenizer, False).encode([row["prompt"] for row in rows]))
    assert prompts[0].endswith("</think>\n\n")  # Thinking is disabled.
    completions = [f"{row['completion'][0]['content']}<|im_end|>\n" for row in rows]
    texts = [prompt + completion for prompt, completion in zip(prompts, completions, strict=True)]
    return sum(map(len, tokenizer(texts).input_ids))


def read_completion_groups(run_path):
    return [json.loads(line) for line in (run_path / "completions.jsonl").read_text().splitlines()]


def read_evaluation_log_sizes(run_path):
    return {path: path.stat().st_size for path in run_path.glob("evaluation/*.db")}


def test_h200_recipe_completes_every_phase_on_a_tiny_qwen3(tmp_path, capfd):
    model_directory = save_tiny_model(tmp_path / "tiny", qwen3_chat_template)
    run_path = tmp_path / "run"
    overrides = [*SMALL_RUN_OVERRIDES, f"model={model_directory}", "max_tokens=4", "report_to=tensorboard"]
    overrides += ["grpo.sampled_fraction=0.5", "grpo.trl.loss_type=dr_grpo", "sft.trl.lr_scheduler_type=constant"]
    overrides += ["grpo.reward=value", "grpo.scripted_fraction=0.5"]
    with pytest.raises(SpeedRunError, match="--phase sft first"):
        train("h200", run_path, overrides=overrides, phases=["grpo"])
    training = train("h200", run_path, overrides=overrides)
    assert [(stage.pool, stage.steps) for stage in training.stages] == [("easy", 2), ("hard", 4)]
    assert {result.agent for result in training.evaluation.results} == {"base", "sft", "grpo"}
    assert len(training.evaluation.comparisons) == 6
    assert set(training.validation_regret) == {"sft", "grpo"}

    grpo_steps = read_phase_metrics(run_path, "grpo")
    expected_keys = {"reward", "frac_reward_zero_std", "kl", "grad_norm", "completions/mean_length"}
    expected_keys |= {"rewards/speedrun/mean", *(f"components/{name}" for name in REWARD_COMPONENTS)}
    assert all(step.keys() >= expected_keys for step in grpo_steps[1::2])
    assert all(step.keys() >= {"reward", "actions/regret", "grad_norm"} for step in grpo_steps[::2])
    assert len(set(read_metric_values(run_path, "sft", "learning_rate"))) == 1
    assert [step["step"] for step in grpo_steps if "validation/regret" in step] == [2, 4, 6]
    assert grpo_steps[-1]["validation/value_regret"] > 0
    assert (run_path / "curves.png").read_bytes().startswith(b"\x89PNG")
    (tensorboard_file,) = run_path.glob("checkpoints/grpo/**/events.out.tfevents.*")
    assert b"validation/regret" in tensorboard_file.read_bytes()
    assert b"completions/text_summary" in tensorboard_file.read_bytes()
    assert f"grpo: TensorBoard's files are in {run_path}/checkpoints/grpo/runs" in capfd.readouterr().err
    for step in grpo_steps:
        groups = [group for group in read_completion_groups(run_path) if group["training_step"] == step["step"]]
        completions = [completion for group in groups for completion in group["completions"]]
        rewards = [completion["reward"] for completion in completions if completion["kind"] != "best"]
        assert len(rewards) == (2 if "actions/regret" in step else 8)
        assert fmean(rewards) == pytest.approx(step["reward"], abs=1e-5)
    assert read_metric_values(run_path, "sft", "num_tokens")[-1] == count_sft_tokens(model_directory, run_path)

    with LogReader(run_path / "logs") as log:
        file_names = {run.header.run_id: run.file.path.name for run in log.read_runs()}
    state_sources = {file_names[group["run_id"]].partition("-")[0] for group in read_completion_groups(run_path)}
    assert state_sources == {"play.db", "scripted"}

    # A second call reuses the evaluation's logs.
    log_sizes = read_evaluation_log_sizes(run_path)
    assert train(run_path / "recipe.toml").evaluation == training.evaluation
    assert read_evaluation_log_sizes(run_path) == log_sizes


def test_actors_play_each_published_adapter_and_a_killed_run_resumes(action_model_path, tmp_path, process_runner):
    complete_path = tmp_path / "complete"
    arguments = build_set_arguments(
        f"model={action_model_path}",
        "grpo.stages=[{pool='easy', steps=4}, {pool='hard', steps=12}]",
        "grpo.sampled_fraction=0.5",
        "grpo.learning_rate=1e-2",
        "grpo.checkpoint_every=3",
        *NO_EVALUATION_OVERRIDES,
    )
    process_runner.start("train", "cpu", "--out", complete_path, *arguments).assert_success()
    kl_divergences = [step["kl"] for step in read_phase_metrics(complete_path, "grpo")[1::2]]
    assert min(kl_divergences) > 0  # A new stage does not reset the KL reference.
    with LogReader(complete_path / "logs/play.db") as log:
        headers = [run.header for run in log.read_runs()]
    pools_and_agents = [(header.pool, header.seats[0].agent.rpartition("/")[2]) for header in headers]
    assert pools_and_agents[:2] == [("easy", "heuristic"), ("easy", "sft")]
    assert pools_and_agents[2:6] == [("hard", "step-2"), ("easy", "step-2"), ("hard", "step-4"), ("easy", "step-4")]
    revisions = [header.seats[0].details["revision"] for header in headers[1:]]
    assert len(set(revisions)) == 7
    assert revisions[-1] == ModelSource.resolve(f"{complete_path}/published/step-12").revision

    killed_path = tmp_path / "killed"
    grpo_results = shutil.ignore_patterns("adapter", "grpo*", "play.db*", "published", "completions.jsonl")
    shutil.copytree(complete_path, killed_path, ignore=grpo_results)
    killed_process = process_runner.start("train", killed_path / "recipe.toml")
    wait_until(lambda: len(read_phase_metrics(killed_path, "grpo")) >= 4)
    subprocesses = find_subprocesses(killed_process)
    killed_process.send_signal(signal.SIGKILL)
    assert len(subprocesses) == 2  # These are the trainer and the actors.
    # This returns only when the subprocesses have exited too, because they hold the same output pipes.
    assert killed_process.wait_for_exit().returncode == -signal.SIGKILL

    last_step = RunDirectory(killed_path).find_last_checkpoint("grpo").name.removeprefix("checkpoint-")
    (killed_path / "checkpoints/grpo/checkpoint-99").mkdir()  # This simulates an incomplete checkpoint.
    resumed_process = process_runner.start("train", killed_path / "recipe.toml").assert_success()
    assert f"resuming from step {last_step}" in resumed_process.stderr_text
    assert read_metric_values(killed_path, "grpo", "step") == list(range(1, 17))
    assert read_metric_values(killed_path, "grpo", "loss")[:3] == read_metric_values(complete_path, "grpo", "loss")[:3]
    assert [group["training_step"] for group in read_completion_groups(killed_path)] == sorted([*range(1, 17)] * 2)
    assert verify(killed_path / "logs").episodes > 0
    assert is_same_adapter(killed_path / "checkpoints/grpo/checkpoint-16/ref", complete_path / "sft")


def test_two_processes_split_each_step_and_resume_to_an_identical_adapter(action_model_path, tmp_path):
    run_path = tmp_path / "run"
    overrides = [*SMALL_RUN_OVERRIDES, *NO_EVALUATION_OVERRIDES, f"model={action_model_path}", "processes=2"]
    overrides += ["load_in_4bit=false", "prompt=brief", "sft.epochs=1"]
    overrides += ["grpo.prompts=3", "grpo.round_steps=3", "grpo.temperature=0.5"]
    train("classic", run_path, overrides=overrides)

    # Each step samples 6 groups and trains on 3, of which the second is split between the processes.
    sampled_fractions = read_metric_values(run_path, "grpo", "prompts/no_variance")
    kept_fractions = read_metric_values(run_path, "grpo", "frac_reward_zero_std")
    zero_variance_counts = [round(6 * fraction) for fraction in sampled_fractions]
    assert [round(3 * fraction) for fraction in kept_fractions] == [max(count - 3, 0) for count in zero_variance_counts]
    assert any(0 < count < 6 for count in zero_variance_counts), zero_variance_counts
    assert read_metric_values(run_path, "grpo", "kl")[0] == 0  # The KL reference is the SFT adapter.
    assert len(read_phase_metrics(run_path, "sft")) == 2
    assert len(read_phase_metrics(run_path, "grpo")) == 6
    assert (run_path / "checkpoints/grpo/checkpoint-6/rng_state_1.pth").exists()
    assert not is_same_adapter(run_path / "sft", run_path / "adapter")

    resumed_path = tmp_path / "resumed"
    shutil.copytree(run_path, resumed_path, ignore=shutil.ignore_patterns("adapter", "checkpoint-6"))
    train(resumed_path / "recipe.toml")
    assert is_same_adapter(run_path / "adapter", resumed_path / "adapter")


def test_all_action_steps_do_not_depend_on_how_the_batch_is_split(action_model_path, log_path, tmp_path):
    simulate("random", scenario={"steps": 3}, episodes=20, seed=1, log=log_path)
    overrides = [*SMALL_RUN_OVERRIDES, *NO_EVALUATION_OVERRIDES, f"model={action_model_path}", f"log={log_path}"]
    overrides += ["data.examples=0", "grpo.stages=[{pool='wild', steps=2}]", "grpo.prompts=5"]
    overrides += ["grpo.reward=value"]
    train("cpu", tmp_path / "whole", overrides=overrides)
    train("cpu", tmp_path / "split", overrides=[*overrides, "processes=2", "grpo.accumulation=2"])
    for key in ("loss", "grad_norm"):
        expected_values = read_metric_values(tmp_path / "whole", "grpo", key)
        assert read_metric_values(tmp_path / "split", "grpo", key) == pytest.approx(expected_values, rel=0.02)
    assert len(read_completion_groups(tmp_path / "split")) == 10


def test_sampled_steps_scale_the_learning_rate(action_model_path, log_path, tmp_path):
    simulate("random", scenario={"steps": 3}, episodes=20, seed=1, log=log_path)
    overrides = [*SMALL_RUN_OVERRIDES, *NO_EVALUATION_OVERRIDES, f"model={action_model_path}", f"log={log_path}"]
    overrides += ["data.examples=0", "grpo.stages=[{pool='wild', steps=1}]", "grpo.sampled_fraction=1"]
    overrides += ["grpo.optimizer=adamw", "grpo.learning_rate=0.01", "grpo.sampled_rate_factor=0.25"]
    weights = load_file(Path(train("cpu", tmp_path / "run", overrides=overrides).adapter, "adapter_model.safetensors"))
    # Adam's first step moves a weight by the learning rate, and the B matrices start at 0.
    largest_weight = max(weight.abs().max().item() for name, weight in weights.items() if "lora_B" in name)
    assert largest_weight == pytest.approx(0.0025, rel=0.01)


def test_classic_recipe_trains_a_4bit_model(action_model_path, tmp_path):
    pytest.importorskip("bitsandbytes")
    overrides = [*SMALL_RUN_OVERRIDES, *NO_EVALUATION_OVERRIDES, f"model={action_model_path}", "prompt=brief"]
    train("classic", tmp_path, overrides=overrides)
    assert not is_same_adapter(tmp_path / "sft", tmp_path / "adapter")


def test_model_without_a_system_role_trains_and_plays_with_an_opponent_head(tmp_path, log_path):
    model_directory = save_tiny_model(tmp_path / "tiny", read_chat_template("gemma"))
    overrides = [*SMALL_RUN_OVERRIDES, f"model={model_directory}", "max_tokens=2", "head.enabled=true"]
    overrides += ["data.examples=4", "data.pools=easy", "eval.episodes=0"]
    overrides += ["grpo.stages=[{pool='easy', steps=1}]", "actors.agent=hermit"]
    training = train("cpu", tmp_path / "run", overrides=overrides)
    assert read_metric_values(tmp_path / "run", "grpo", "samples/valid") == [pytest.approx(0, abs=1e-6)]
    agent = f"hf:{training.adapter}"
    summary = simulate(agent, model={"max_tokens": 2}, scenario={"steps": 1}, episodes=1, log=log_path)
    assert summary.seats[0].completion_tokens == 2
