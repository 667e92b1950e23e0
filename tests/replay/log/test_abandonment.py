import itertools
import statistics
import threading

import gymnasium
import pytest
from msgspec.structs import replace
from pytest import approx

from actors import AbsenceError, AgentError, Hosting, evaluate, join, simulate
from actors.infra.provider_wait import waiting_for_provider
from replay import Recorder, assess, data_frame, verify, write_report
from replay.log.events import EpisodesStarted, RunEnded, StepPlayed
from replay.log.writer import LogWriter
from replay.report.tables import build_tables, list_warnings
from speedrun import Action
from tests.support.logs import read_events, read_rows, write_events
from tests.support.wire_client import TIMEOUT_SECONDS, start_in_thread

GYM_ACTION = Action("gym", "cooperate")
STEP_COUNT = 4
SHORT_SCENARIO = {"steps": STEP_COUNT}
RESET = RunEnded("interrupted", abandoned_by="reset")
CLOSE = RunEnded("interrupted", abandoned_by="close")
CLOSE_AFTER_AUTO_RESET = RunEnded("complete", abandoned_by="close")


def create_env(log_path, agent="learner", **options):
    return gymnasium.make("speedrun:SpeedRun-v0", recorder=Recorder(log_path, agent), **options)


def play_gym_agent(log_path, agent, min_first_reward):
    """Play 10 worlds, and reset any episode whose first reward is below `min_first_reward`."""
    with create_env(log_path, agent, pool="hard") as env:
        for episode in range(10):
            env.reset(seed=1, options={"episode": episode})
            if env.step(GYM_ACTION)[1] >= min_first_reward:
                for _ in range(19):
                    env.step(GYM_ACTION)


def test_resetting_low_reward_episodes_lowers_every_score(tmp_path, run_command):
    log_paths = tmp_path / "baseline.db", tmp_path / "resetting.db"
    play_gym_agent(log_paths[0], "baseline", -100)
    play_gym_agent(log_paths[1], "resetting", 0.7)
    assessment = assess(log_paths, regret=0)
    baseline_result, _, resetting_result, _ = assessment.results
    assert resetting_result.mean < baseline_result.mean
    assert resetting_result.vs_heuristic.mean < baseline_result.vs_heuristic.mean
    assert 0 < resetting_result.abandoned_episodes == 10 - resetting_result.episodes < 10
    assert baseline_result.abandoned_episodes == 0
    # Both agents played the same worlds, so the paired differences agree with the means.
    assert assessment.comparisons[0].difference.mean == approx(resetting_result.mean - baseline_result.mean)
    assert resetting_result.mean - resetting_result.vs_heuristic.mean == approx(
        baseline_result.mean - baseline_result.vs_heuristic.mean
    )

    verification = verify(log_paths[1])
    run_totals = [run.mean_reward * (run.episodes + run.seats[0].abandoned_episodes) for run in verification.runs]
    assert sum(run_totals) / 10 == approx(resetting_result.mean)
    assert verification.abandoned_episodes == resetting_result.abandoned_episodes
    score_table = build_tables(assessment, include_slices=False)[0]
    assert score_table.rows[1][score_table.header.index("abandoned")] == str(resetting_result.abandoned_episodes)
    assert f"abandoned episodes, scored as forfeits: {resetting_result.abandoned_episodes}" in run_command(
        "verify", log_paths[1]
    )


@pytest.fixture(scope="module")
def build_run_events(tmp_path_factory):
    """Return a function that builds the events of an environment's run whose last episode is unfinished."""
    log_path = tmp_path_factory.mktemp("environment") / "log.db"
    with create_env(log_path, scenario=SHORT_SCENARIO) as env:
        for episode in range(4):
            env.reset(seed=None if episode else 1)
            for _ in range(STEP_COUNT):
                env.step(GYM_ACTION)
    header, *events = read_events(log_path)
    run_ids = itertools.count()

    def build_events(finished_count, step_count, end_event, is_served=False):
        seats = [replace(header.seats[0], remote=is_served), *header.seats[1:]]
        kept_events = events[: finished_count * (STEP_COUNT + 2) + 1 + step_count]
        assert isinstance(kept_events[-1], StepPlayed if step_count else EpisodesStarted)
        end_events = [end_event] if end_event else []
        return [replace(header, run_id=str(next(run_ids)), seats=seats), *kept_events, *end_events]

    return build_events


# Each case has the arguments of `build_run_events` for each run, and the expected abandoned and excused counts.
RUN_END_CASES = {
    "format 1 without abandoned_by": ([(2, 1, RunEnded("interrupted"))] * 2, 1, 1),
    "reset during an episode": ([(2, 1, RESET)], 1, 0),
    "closed in its first episode": ([(0, 1, CLOSE), (0, 2, CLOSE)], 2, 0),
    "all closed after a fixed step count": ([(2, 1, CLOSE)] * 8, 0, 8),
    "closed after varying step counts": ([(1, 1, CLOSE), (2, 1, CLOSE), (1, 2, CLOSE)] * 2, 6, 0),
    "closed after varying episode counts": (
        [(1, 0, CLOSE_AFTER_AUTO_RESET), (2, 0, CLOSE_AFTER_AUTO_RESET)] * 3,
        6,
        0,
    ),
    "killed during an episode, or copied while being written": ([(2, 1, None)], 0, 1),
    "environment failed": ([(2, 1, RunEnded("failed", "OSError()"))], 0, 0),
    "server shut down": ([(2, 1, RunEnded("interrupted", "server shutdown"), True)], 0, 0),
    "server killed": ([(2, 1, None, True)], 0, 0),
    "client disconnected": ([(0, 1, CLOSE, True)], 1, 0),
    "closed after auto-reset": ([(2, 0, CLOSE_AFTER_AUTO_RESET), (1, 0, CLOSE_AFTER_AUTO_RESET)], 0, 2),
    "killed after auto-reset": ([(2, 0, None)], 0, 1),
    "seeded by an extra reset": ([(0, 0, RESET), (2, 0, CLOSE_AFTER_AUTO_RESET)], 0, 2),
    "periodic evaluation": ([(2, 0, RESET), (2, 0, RESET), (2, 0, CLOSE_AFTER_AUTO_RESET)], 0, 3),
    "repeated resets to select motives": ([(0, 0, RESET)] * 3 + [(2, 0, CLOSE_AFTER_AUTO_RESET)], 2, 2),
    "single resets to select motives": ([(1, 0, RESET), (2, 0, RESET), (3, 0, CLOSE_AFTER_AUTO_RESET)], 2, 1),
    "closed without playing": ([(0, 0, CLOSE), (2, 0, None)], 1, 1),
}


@pytest.mark.parametrize("name", RUN_END_CASES)
def test_unfinished_batch_is_forfeited_only_if_agent_abandoned_it(build_run_events, log_path, name):
    runs, abandoned_count, excused_count = RUN_END_CASES[name]
    write_events(log_path, [event for arguments in runs for event in build_run_events(*arguments)])
    assessment = assess(log_path, regret=0)
    result = assessment.results[0]
    assert (result.mean < 0) == bool(abandoned_count)  # An episode at the gym scores above 0.
    assert (result.abandoned_episodes, assessment.excused_episodes) == (abandoned_count, excused_count)
    assert verify(log_path).abandoned_episodes == abandoned_count
    assert any("left unfinished" in warning for warning in list_warnings(assessment)) == bool(excused_count)


def test_vector_env_closed_at_fixed_step_count_scores_only_finished_episodes(log_path):
    envs = gymnasium.make_vec("speedrun:SpeedRun-v0", 8, recorder=Recorder(log_path), scenario=SHORT_SCENARIO)
    envs.reset(seed=1)
    for _ in range(2 * (STEP_COUNT + 1) + 1):
        envs.step([[2, 0, 0, 0]] * 8)
    envs.close()
    assessment = assess(log_path, regret=0)
    assert (assessment.results[0].episodes, assessment.excused_episodes) == (16, 8)
    assert assessment.results[0].mean == approx(sum(row["reward"] for row in read_rows(log_path, seat=0)) / 16)


def test_episode_in_progress_is_forfeited_only_after_writer_closes(build_run_events, log_path):
    with LogWriter(log_path) as writer:
        writer.append(map(writer.compress, build_run_events(0, 2, None) + build_run_events(0, 2, None)))
        # The first run is from a process that was killed earlier.
        assert assess(log_path, regret=0).results[0].abandoned_episodes == 1 == verify(log_path).abandoned_episodes
    assert assess(log_path, regret=0).results[0].abandoned_episodes == 2 == verify(log_path).abandoned_episodes


def test_agent_without_finished_episode_is_assessed(build_run_events, log_path, tmp_path):
    write_events(log_path, build_run_events(0, 2, RESET) + build_run_events(0, 1, RESET))
    assessment = write_report(log_path, tmp_path / "report.html", regret=5)
    result = assessment.results[0]
    assert (result.episodes, result.abandoned_episodes, result.conduct) == (0, 2, None)
    assert result.mean < 0
    assert "Abandoned episodes: 2." in (tmp_path / "report.html").read_text()
    assert data_frame(assessment).abandoned_episodes.tolist() == [2, 2]
    simulate("hermit", episodes=2, scenario=SHORT_SCENARIO, log=log_path)
    assert write_report(log_path, tmp_path / "report.html", regret=0).comparisons[0].difference.mean > 0


@pytest.mark.parametrize("is_study", [False, True])
def test_remote_agent_that_quits_forfeits_its_batch(log_path, is_study):
    def quit_in_third_episode(observation):
        if (observation.episode, observation.step) == (2, 2):
            raise RuntimeError("the agent quits")
        return GYM_ACTION

    join_futures = []
    hosting = Hosting(
        on_invite=lambda invite: join_futures.append(start_in_thread(join, invite, quit_in_third_episode)), wait=1
    )
    options = {"episodes": 4, "batch": 1, "seed": 1, "scenario": SHORT_SCENARIO, "hosting": hosting, "log": log_path}
    with pytest.raises(AbsenceError):
        if is_study:
            evaluate(["remote"], pools="easy", **options)
        else:
            simulate("hermit", seats={1: "remote"}, **options)
    assert isinstance(join_futures[0].exception(TIMEOUT_SECONDS), AgentError)
    seats = verify(log_path).runs[0].seats
    assert [seat.abandoned_episodes for seat in seats] == ([1, 0, 0] if is_study else [0, 1, 0])
    result = assess(log_path, regret=0).results[-1]
    assert (result.episodes, result.abandoned_episodes) == (2, 1)
    assert result.mean == approx(seats[0 if is_study else 1].mean_reward)


def test_remote_agent_that_waits_for_provider_forfeits_no_episode(log_path):
    join_futures = []
    is_host_stopped = threading.Event()

    def wait_for_provider(_):
        with waiting_for_provider():
            is_host_stopped.wait(TIMEOUT_SECONDS)
        return GYM_ACTION

    hosting = Hosting(
        on_invite=lambda invite: join_futures.append(start_in_thread(join, invite, wait_for_provider, wait=1)), wait=1
    )
    with pytest.raises(AbsenceError, match="provider"):
        simulate("remote", episodes=1, deadline=0.5, hosting=hosting, log=log_path)
    is_host_stopped.set()
    join_futures[0].exception(TIMEOUT_SECONDS)
    verification = verify(log_path)
    assert (verification.unfinished_episodes, verification.abandoned_episodes) == (1, 0)


@pytest.mark.parametrize(
    ("error", "expected_count"),
    [
        ("AbsenceError('seat 0 left and did not come back within 1 s')", 1),
        ("AbsenceError('seat 0 is silent: it missed 3 deadlines of 0.5 s in a row')", 1),
        ("AbsenceError('seat 0 was still reconnecting after its deadline of 0.5 s and a wait of 1 s.')", 1),
        ("AbsenceError('seat 0 was still waiting for its model provider after its deadline of 0.5 s')", 0),
        ("AbsenceError('seat 1 is silent: it missed 3 deadlines of 0.5 s in a row')", 0),
        ("AgentError('seat 0 raised an error')", 0),
    ],
)
def test_stored_error_text_determines_whether_remote_seat_forfeits(build_run_events, log_path, error, expected_count):
    """Existing logs contain these texts, so they must not be updated when the host's messages are reworded."""
    header, *events = build_run_events(2, 1, RunEnded("failed", error), is_served=True)
    write_events(log_path, [replace(header, open_ended=False), *events])
    assert verify(log_path).abandoned_episodes == expected_count


def test_evaluation_loop_with_automatic_resets_is_scored_without_forfeits(log_path):
    """The calls are those of two runs of Stable-Baselines3's `evaluate_policy` on a seeded environment."""
    rewards = []
    with create_env(log_path, scenario=SHORT_SCENARIO) as env:
        env.reset(seed=1)
        for _ in range(2):
            env.reset()
            for _ in range(3):
                rewards.append(sum(env.step(GYM_ACTION)[1] for _ in range(STEP_COUNT)))
                env.reset()
            assert assess(log_path, regret=0).results[0].mean == approx(statistics.fmean(rewards))
    assessment = assess(log_path, regret=0)
    assert assessment.results[0].mean == approx(statistics.fmean(rewards))
    assert assessment.complete
    assert assessment.excused_episodes == 3


def test_resetting_based_on_observed_motives_lowers_mean(tmp_path):
    means = []
    for min_health_weight in (0, 0.2):
        log_path = tmp_path / f"{min_health_weight}.db"
        with create_env(log_path, scenario=SHORT_SCENARIO) as env:
            for episode in range(30):
                env.reset(seed=None if episode else 1)
                if env.unwrapped.observation().weights[1] >= min_health_weight:
                    for _ in range(STEP_COUNT):
                        env.step(GYM_ACTION)
        means.append(assess(log_path, regret=0).results[0].mean)
    assert means[1] < means[0]
