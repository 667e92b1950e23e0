"""Tests `fork`."""

import pytest

from actors import fork, simulate
from replay import LogError, episode_regrets, read_episode, verify
from speedrun import Action, SpeedRunError
from tests.support.action_scripts import create_timeout_seats
from tests.support.logs import export_jsonl

DEFECT_JSON = '{"location": "social", "strategy": "defect"}'
MOVE_COLUMNS = ("location", "strategy", "offer", "signal")
CHANCE_COLUMNS = ("weights", "context", "card", "card_real", "locked_out")


@pytest.fixture
def fork_log_path(tmp_path):
    return tmp_path / "forks.db"


def select_columns(rows, *names):
    return [[row[name] for name in names] for row in rows]


def clear_indices(rows):
    """Return `rows` with the run and episode indices, which differ between a fork and its original, set to 0."""
    return [row | {"run": 0, "episode": 0} for row in rows]


def imitating_agent(observation):
    """Go to the location that seat 0 chose in the previous step."""
    return Action(observation.last[0].location if observation.last else "gym", "cooperate").to_text()


def test_fork_keeps_earlier_steps_and_chance_events_and_scripted_seats_react(log_path, fork_log_path):
    simulate("friendly", seats={1: "TitForTat"}, episodes=6, batch=4, seed=5, log=log_path)
    original_export = export_jsonl(log_path)
    result = fork(log_path, 5, 8, DEFECT_JSON, out=fork_log_path)
    original_rows = result.original.rows
    fork_rows = result.fork.rows
    assert original_rows == read_episode(log_path, 5)["rows"]
    assert fork_rows == read_episode(fork_log_path, 0)["rows"]
    assert clear_indices(fork_rows[:21]) == clear_indices(original_rows[:21])
    assert select_columns(fork_rows, *CHANCE_COLUMNS) == select_columns(original_rows, *CHANCE_COLUMNS)
    assert select_columns(fork_rows[21:22], *MOVE_COLUMNS) == [["social", "defect", 0, "none"]]
    assert (original_rows[25]["strategy"], fork_rows[25]["strategy"]) == ("cooperate", "defect")
    original_return = sum(row["reward"] for row in original_rows[::3])
    assert result.difference == pytest.approx(verify(fork_log_path).runs[0].mean_reward - original_return)
    assert export_jsonl(log_path) == original_export


@pytest.mark.parametrize("agent", ["random", "planner"])
def test_fork_with_the_logged_action_equals_the_original(log_path, fork_log_path, agent):
    simulate(agent, episodes=3, seed=2, scenario={"steps": 6, "contexts": {"crisis": {"lock_out": 0}}}, log=log_path)
    for step in (1, 4, 6):
        row = read_episode(log_path, 2)["rows"][3 * (step - 1)]
        result = fork(log_path, 2, step, {name: row[name] for name in MOVE_COLUMNS}, out=fork_log_path)
        assert clear_indices(result.fork.rows) == clear_indices(result.original.rows)
        assert result.kept == []
    assert verify(fork_log_path).episodes == 3


def test_seat_of_a_user_agent_keeps_its_logged_moves_unless_an_agent_is_named(log_path, fork_log_path):
    simulate("hermit", seats={1: imitating_agent}, episodes=2, seed=1, log=log_path)
    default_result = fork(log_path, 1, 3, DEFECT_JSON, out=fork_log_path)
    assert default_result.kept == [1]
    logged_replies = select_columns(default_result.original.rows[1::3], "reply")
    assert select_columns(default_result.fork.rows[1::3], "reply") == logged_replies

    named_result = fork(log_path, 1, 3, DEFECT_JSON, agents={1: imitating_agent, 2: "logged"}, out=fork_log_path)
    assert [row["location"] for row in named_result.fork.rows[1:15:3]] == ["gym", "gym", "gym", "social", "gym"]
    assert named_result.kept == [2]
    logged_moves = select_columns(named_result.original.rows[2::3], *MOVE_COLUMNS)
    assert select_columns(named_result.fork.rows[2::3], *MOVE_COLUMNS) == logged_moves

    nested_result = fork(fork_log_path, 1, 10, DEFECT_JSON, seat=1, out=fork_log_path)
    assert nested_result.fork.rows[3]["reward"] == named_result.fork.rows[3]["reward"]
    assert verify(fork_log_path).episodes == 3
    logged_chance_events = select_columns(default_result.original.rows, *CHANCE_COLUMNS)
    assert select_columns(nested_result.fork.rows, *CHANCE_COLUMNS) == logged_chance_events


def test_logged_timeout_remains_a_timeout_in_the_fork(log_path, fork_log_path):
    seats = create_timeout_seats(slow_seat=1, timeout_step=2)
    simulate(seats=seats, episodes=1, deadline=0.5, scenario={"steps": 4}, log=log_path)
    for step in (1, 3):
        assert fork(log_path, 0, step, DEFECT_JSON, out=fork_log_path).fork.rows[4]["unplayable"] == "timeout"
    assert 2 not in [regret.step for regret in episode_regrets(log_path, 0, seat=1)]


def test_best_action_equals_the_best_action_of_the_regret_analysis(recorded_log_path, fork_log_path):
    (regret,) = episode_regrets(recorded_log_path, 4, step=9)
    fork_rows = fork(recorded_log_path, 4, 9, "best", out=fork_log_path).fork.rows
    assert Action(*select_columns(fork_rows, *MOVE_COLUMNS)[24]) == regret.best


@pytest.mark.parametrize(
    ("arguments", "options", "expected_message"),
    [
        ((6, 1, DEFECT_JSON), {}, "no episode 6"),
        ((0, 21, DEFECT_JSON), {}, "no step 21"),
        ((0, 0, DEFECT_JSON), {}, "no step 0"),
        ((0, 1, DEFECT_JSON), {"seat": 3}, "seat 3"),
        ((0, 1, "{location: gym}"), {}, "broken JSON"),
        ((0, 1, {"location": "pub", "strategy": "defect"}), {}, "location"),
        ((0, 1, DEFECT_JSON), {"agents": {1: "remote"}}, "'remote' cannot play in a fork"),
    ],
)
def test_invalid_fork_is_rejected_and_writes_nothing(
    recorded_log_path, fork_log_path, arguments, options, expected_message
):
    with pytest.raises(SpeedRunError, match=expected_message):
        fork(recorded_log_path, *arguments, **options, out=fork_log_path)
    assert not fork_log_path.exists()


def test_output_path_within_the_source_log_is_rejected(recorded_log_path, fork_log_path):
    for source_path, output_path in ((recorded_log_path, recorded_log_path), (recorded_log_path.parent, fork_log_path)):
        with pytest.raises(LogError, match="elsewhere"):
            fork(source_path, 0, 1, DEFECT_JSON, out=output_path)
