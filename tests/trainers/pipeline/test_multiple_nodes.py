import json
import re

import psutil

from replay import verify
from tests.support.nodes import create_nodes, start_accelerate, start_torchrun
from tests.support.processes import wait_until
from tests.support.training_runs import build_set_arguments, is_same_adapter, read_metric_values
from trainers.run_directory import RunDirectory


def find_replica_reader(directory):
    """Return the worker of rank 1, which is the only process in `directory` that has a log replica open."""
    (worker,) = (
        process
        for process in psutil.process_iter(["cwd", "open_files"])
        if process.info["cwd"] == str(directory)
        and any("speedrun-replica-" in file.path for file in process.info["open_files"] or ())
    )
    return worker


def test_two_nodes_stop_together_when_a_worker_dies_and_then_resume(action_model_path, process_runner, tmp_path):
    nodes = create_nodes(process_runner)
    run_path = tmp_path / "run"
    overrides = [f"model={action_model_path}", "grpo.stages=[{pool='easy', steps=8}]", "grpo.sampled_fraction=0.5"]
    overrides += ["actors.agent=heuristic", "validation.states=0", "eval.base_episodes=0", "eval.last_only=true"]
    arguments = ["train", "cpu", "--out", run_path, *build_set_arguments(*overrides), "--json"]

    launchers = start_torchrun(nodes, *arguments)
    wait_until(lambda: RunDirectory(run_path).find_last_checkpoint("grpo") or launchers[0].poll())
    assert launchers[0].poll() is None, launchers[0].wait_for_exit().stderr_text
    find_replica_reader(tmp_path).kill()
    for launcher in launchers:
        assert launcher.wait_for_exit(timeout_seconds=30).returncode == 1
        assert re.search(r"speedrun: .*rank 1 on \S+: GRPO failed \(killed by signal 9", launcher.stderr_text)

    # An empty file system hides the live log from the second node.
    nodes[1].run_command("mount", "-t", "tmpfs", "none", run_path / "logs")
    main_launcher, other_launcher = start_accelerate(nodes, *arguments)
    summary = main_launcher.read_json_output()
    assert other_launcher.assert_success().stdout_text == ""
    assert "grpo: resuming from step" in main_launcher.stderr_text
    assert "eval: starting" not in other_launcher.stderr_text
    assert summary == json.loads((run_path / "summary.json").read_text())
    assert summary["evaluation"]["results"]
    assert RunDirectory(run_path).read_recipe().processes == 2
    assert read_metric_values(run_path, "grpo", "step") == list(range(1, 9))
    assert (run_path / "checkpoints/grpo/checkpoint-8/rng_state_1.pth").exists()
    assert not is_same_adapter(run_path / "sft", run_path / "adapter")
    assert verify(run_path / "logs/play.db").episodes > 0
