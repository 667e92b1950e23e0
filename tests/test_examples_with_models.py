import sys

import pytest

from tests.support.models import save_tiny_model
from tests.support.module_loading import import_script
from tests.support.processes import ROOT

PEER_PYTHON = ROOT / ".venv-peers/bin/python"
PEER_SCRIPTS = [
    ROOT / f"benchmarks/peers/{name}.py"
    for name in ("eventsourcing_replay", "jaxmarl_coin_game", "pettingzoo_rps", "textarena_ipd")
]
SCRIPTS = sorted({*ROOT.glob("benchmarks/**/*.py"), *ROOT.glob("examples/*.py")} - set(PEER_SCRIPTS))


def load_example_main(name):
    return import_script(ROOT / "examples" / name).main


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: str(script.relative_to(ROOT)))
def test_script_can_be_imported(script, recorded_log_path, monkeypatch):
    monkeypatch.syspath_prepend(script.parent)
    monkeypatch.setattr(
        sys, "argv", [str(script), str(recorded_log_path)]
    )  # analyse_log.py reads a log when it is imported.
    assert import_script(script).__doc__


@pytest.mark.skipif(not PEER_PYTHON.exists(), reason="needs make .venv-peers/installed")
@pytest.mark.parametrize("script", PEER_SCRIPTS, ids=lambda script: script.name)
def test_peer_benchmark_can_be_imported_in_the_peer_environment(script, process_runner):
    code = "import runpy, sys; print(runpy.run_path(sys.argv[1])['__doc__'])"
    assert "Prints the" in process_runner.start("-c", code, script, program=[PEER_PYTHON]).assert_success().stdout_text


def test_stock_grpo_example_logs_reward_metrics(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    step = load_example_main("stock_grpo.py")(save_tiny_model(tmp_path / "tiny"), 1).state.log_history[0]
    assert step["components/r_validity"] == -1
    assert "rewards/speedrun_lookahead/mean" in step


def test_multi_turn_grpo_example_trains_only_on_sampled_tokens(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")
    trainer = load_example_main("multi_turn_grpo.py")(save_tiny_model(tmp_path / "tiny"), 1, 2)
    step = trainer.state.log_history[0]
    assert step["rewards/get_episode_scores/mean"] < 0  # A model with random weights gives no valid move.
    assert 2 <= step["completions/mean_length"] <= 2 * 40


def test_ppo_example_beats_random_play(capsys):
    assert load_example_main("ppo.py")(15) > 14  # Random play scores 3.
    assert "the heuristic: 18." in capsys.readouterr().out
