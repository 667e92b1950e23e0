"""Work that is distributed over a Ray cluster has the same results as in a single process.

Ray probes cloud metadata addresses, so it runs only in a network namespace that has no interface except loopback.
"""

import importlib.util
import os
import secrets
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
from pyarrow.parquet import read_table

from actors import ClusterError, evaluate, simulate, tournament
from replay import assess, verify
from tests.support.logs import export_jsonl
from tests.support.models import save_tiny_model
from tests.support.processes import EXAMPLE_AGENTS_PATH, ROOT, SPEEDRUN_COMMAND, ProcessRunner, require_namespaces
from trainers import train

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs Ray")
UNSHARE_COMMAND = ["unshare", "--map-root-user", "--net", "--mount"]
RAY_ADDRESS = "127.0.0.1:6379"
# This mounts an empty file system over the user's directory, so the nodes cannot read the driver's files.
NODE_SETUP_SCRIPT = 'ip link set lo up && mount -t tmpfs none "$0" && cd / && exec "$@"'
TWO_NODE_CLUSTER_SOURCE = """
import sys
from ray.cluster_utils import Cluster

node = {"num_cpus": 1, "node_ip_address": "127.0.0.1", "object_store_memory": 10**8, "include_dashboard": False}
cluster = Cluster()
cluster.add_node(**node, gcs_server_port=6379)
cluster.add_node(**node)
print(len(cluster.list_all_nodes()), "nodes", flush=True)
sys.stdin.read()
cluster.shutdown()
"""
# If the fault file exists, the agent deletes it in episode 25, and then either kills its process or raises an error.
FAULTY_AGENT_SOURCE = """
import os, signal
from pathlib import Path
from example_agents import wary

def act(observation):
    fault_path = Path({fault_path!r})
    if (observation.episode, observation.step) == (25, 7) and fault_path.exists():
        fault = fault_path.read_text()
        fault_path.unlink()
        if fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        raise ZeroDivisionError
    return wary(observation) if observation.random.random() < 0.9 else f"episode {{observation.episode}}"
"""
FAULTY_AGENT = "faulty_agent.py:act"


class IsolatedCluster:
    """Starts commands in the cluster's network namespace, with a working `directory` that its nodes cannot read."""

    def __init__(self, process_runner, namespace_pid, env):
        self.directory = process_runner.directory
        self._process_runner = process_runner
        self._nsenter_command = ["nsenter", "--target", namespace_pid, "--user", "--net", "--preserve-credentials"]
        self._env = env

    def start_command(self, *arguments):
        program = [*self._nsenter_command, *SPEEDRUN_COMMAND]
        return self._process_runner.start(*arguments, "--ray", RAY_ADDRESS, program=program, env=self._env)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    require_namespaces(*UNSHARE_COMMAND, "true")
    with (
        tempfile.TemporaryDirectory() as home_directory,
        ProcessRunner(tmp_path_factory.mktemp("user")) as process_runner,
    ):
        Path(home_directory, "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
        env = {
            "HOME": home_directory,
            "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_TMPDIR": home_directory,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
        }
        setup_command = ["sh", "-c", NODE_SETUP_SCRIPT, process_runner.directory]
        cluster_process = process_runner.start(
            *setup_command, sys.executable, "-c", TWO_NODE_CLUSTER_SOURCE, program=UNSHARE_COMMAND, env=env
        )
        assert cluster_process.stdout.readline() == "2 nodes\n", cluster_process.wait_for_exit().stderr_text
        yield IsolatedCluster(process_runner, cluster_process.pid, env)
        cluster_process.assert_success()


@pytest.fixture
def fault_path(cluster, tmp_path, monkeypatch):
    """Write `FAULTY_AGENT` and a custom scenario to the working directory, and return the path of its fault file."""
    path = tmp_path / "fault"
    monkeypatch.chdir(cluster.directory)
    Path("faulty_agent.py").write_text(FAULTY_AGENT_SOURCE.format(fault_path=str(path)))
    shutil.copy(EXAMPLE_AGENTS_PATH, "example_agents.py")
    for file_name in ("leeches.toml", "opponents.py"):
        shutil.copy(ROOT / "examples" / file_name, file_name)
    return path


@pytest.fixture
def cluster_log_path(tmp_path):
    return tmp_path / "cluster.db"


def format_flags(options):
    return [f"--{name}={value}" for name, value in options.items()]


def test_run_equals_single_process_run_after_worker_is_killed(cluster, fault_path, log_path, cluster_log_path):
    options = {"agent": FAULTY_AGENT, "scenario": "leeches.toml", "pool": "leeches", "episodes": 60, "seed": 3}
    expected_summary = simulate(**options, log=log_path)
    fault_path.write_text("kill")
    process = cluster.start_command("run", *format_flags(options), "--log", cluster_log_path, "--json")
    actual_summary = process.read_json_output()
    assert not fault_path.exists()
    assert export_jsonl(cluster_log_path) == export_jsonl(log_path)
    assert verify(cluster_log_path).episodes == 60
    assert actual_summary["mean_reward"] == expected_summary.mean_reward
    assert actual_summary["seats"][0]["invalid"] == expected_summary.seats[0].invalid


def test_failed_evaluation_resumes_to_single_process_results(cluster, fault_path, log_path, cluster_log_path):
    expected = evaluate([FAULTY_AGENT, "hermit"], pools="easy,heldout", episodes=20, seed=3, regret=0, log=log_path)
    fault_path.write_text("raise")
    arguments = ["eval", "--agent", FAULTY_AGENT, "--agent", "hermit", "--regret", 0, "--log", cluster_log_path]
    failed_process = cluster.start_command(*arguments, "--pool", "easy,heldout", "--episodes", 20, "--seed", 3)
    assert "ZeroDivisionError" in failed_process.read_error_line()
    assert 0 < verify(cluster_log_path).episodes < 80

    cluster.start_command(*arguments, "--resume").assert_success()
    assert export_jsonl(cluster_log_path) == export_jsonl(log_path)
    actual = assess(cluster_log_path, regret=0)
    assert [(row.mean, row.ci_low) for row in actual.results] == [(row.mean, row.ci_low) for row in expected.results]


def test_tournament_sends_model_directory_to_nodes(cluster, log_path, cluster_log_path):
    agents = [f"hf:{save_tiny_model(cluster.directory / 'tiny')}", "friendly"]
    (cluster.directory / "short.toml").write_text("steps = 2")
    options = {"episodes": 2, "seed": 3, "regret": 0, "lineups": 2}
    tournament(agents, scenario={"steps": 2}, model={"max_tokens": 2}, log=log_path, **options)
    flags = [*format_flags(options), *(f"--agent={agent}" for agent in agents), "--scenario=short.toml"]
    cluster.start_command("tournament", *flags, "--max-tokens", 2, "--log", cluster_log_path).assert_success()
    assert export_jsonl(cluster_log_path) == export_jsonl(log_path)


def test_teacher_labels_equal_single_process_labels(cluster, tmp_path):
    overrides = ["data.examples=150", "data.pools=hard", "scenario.steps=5"]
    train("cpu", tmp_path / "expected", overrides=overrides, phases=["data"])
    set_flags = [f"--set={override}" for override in overrides]
    cluster.start_command("train", "cpu", "--phase", "data", *set_flags).assert_success()
    expected_table = read_table(tmp_path / "expected/data").drop_columns("run_id")
    actual_table = read_table(cluster.directory / "runs/cpu/data").drop_columns("run_id")
    assert actual_table == expected_table
    assert len(expected_table) == 150


@pytest.mark.exhaustive
def test_talk_and_teacher_labels_equal_those_of_one_process(cluster, log_path, cluster_log_path, tmp_path, monkeypatch):
    monkeypatch.chdir(cluster.directory)
    (cluster.directory / "echo.py").write_text(
        "class Echo:\n"
        "    def talk(self, observation):\n"
        "        return [{'text': message.text, 'to': 1} for message in observation.conversation[-1:]]\n"
        "    def act(self, observation):\n"
        "        return {'location': 'gym', 'strategy': 'cooperate', 'forecast': {2: 0.5}}\n"
    )
    options = {"agent": "echo.py:Echo", "scenario": "negotiation", "episodes": 6, "seed": 3}
    simulate(**options, log=log_path)
    cluster.start_command("run", *format_flags(options), "--log", cluster_log_path).assert_success()
    assert export_jsonl(cluster_log_path) == export_jsonl(log_path)

    overrides = ["data.examples=20", f"log={cluster_log_path}"]
    train("negotiation", tmp_path / "expected", overrides=overrides, phases=["data"])
    set_flags = [f"--set={override}" for override in overrides]
    cluster.start_command("train", "negotiation", "--phase", "data", *set_flags).assert_success()
    assert read_table(cluster.directory / "runs/negotiation/data") == read_table(tmp_path / "expected/data")


def test_agent_object_and_malformed_address_are_rejected_before_connecting(log_path):
    with pytest.raises(ClusterError, match=r"must be a name such as file\.py:act"):
        simulate(lambda observation: "", ray=RAY_ADDRESS, log=log_path)
    with pytest.raises(ClusterError, match="HOST:PORT"):
        simulate(ray="local", log=log_path)
    assert not log_path.exists()
