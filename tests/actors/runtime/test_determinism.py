"""Tests that a run's episodes depend only on its seed and its agents."""

import random

import anyio
import pytest

from actors import simulate
from tests.support.logs import export_jsonl
from tests.support.processes import EXAMPLE_AGENTS_PATH

TEXT_AGENT = f"{EXAMPLE_AGENTS_PATH}:chatty"
STATEFUL_AGENT = f"{EXAMPLE_AGENTS_PATH}:Grim"
RUN_ARGUMENTS = ["run", "--agent", TEXT_AGENT, "--seat", f"2={STATEFUL_AGENT}", "--episodes", 12, "--seed", 9, "--json"]


@pytest.mark.parametrize(
    ("flags", "environment"),
    [
        (["--transport", "ipc"], {}),
        (["--transport", "tcp", "--batch", 5], None),
        (["--batch", 1], {"PYTHONHASHSEED": "7"}),
        ([], {"NUMBA_DISABLE_JIT": "1", "PYTHONWARNINGS": "error"}),
    ],
)
def test_export_does_not_depend_on_transport_batch_or_jit(process_runner, log_path, tmp_path, flags, environment):
    expected_summary = simulate(TEXT_AGENT, seats={2: STATEFUL_AGENT}, episodes=12, seed=9, log=log_path)
    output = process_runner.start(*RUN_ARGUMENTS, *flags, "--log", "other.db", env=environment).read_json_output()
    assert output["mean_reward"] == expected_summary.mean_reward
    assert export_jsonl(tmp_path / "other.db") == export_jsonl(log_path)


def test_export_does_not_depend_on_reply_order(tmp_path):
    def play_and_export(log_path, max_delay_seconds):
        async def agent(observation):
            await anyio.sleep(random.random() * max_delay_seconds)
            return {"location": observation.random.choice(["office", "social"]), "strategy": "cooperate", "offer": 3}

        simulate(agent, seats={1: agent, 2: agent}, episodes=4, batch=2, seed=1, log=log_path)
        return export_jsonl(log_path)

    assert play_and_export(tmp_path / "immediate.db", 0) == play_and_export(tmp_path / "delayed.db", 0.005)


def test_runs_without_a_seed_differ(log_path):
    assert len({simulate(episodes=5, log=log_path).mean_reward for _ in range(3)}) == 3
