"""Tests evaluations and tournaments that have remote agents."""

import collections
import contextlib
import json
import queue

import pytest

from actors import AbsenceError, AgentError, Hosting, evaluate, join, tournament
from replay import verify
from replay.log.events import RunStarted
from speedrun import Action, SpeedRunError
from tests.support.logs import read_events
from tests.support.processes import count_finished_episodes, wait_until
from tests.support.wire_client import TIMEOUT_SECONDS, start_in_thread

SHORT_STUDY = {"scenario": {"steps": 3}, "seed": 1, "regret": 0}
GYM_ACTION = Action("gym", "cooperate")


class RecordingAgent:
    """Plays as the hermit does, and records the world, the index and the seat of each episode."""

    def __init__(self):
        self.world_samples = []  # The first random number of an episode identifies its world.
        self.episode_indices = []
        self.counts_by_seat = collections.Counter()
        self.has_received_debrief = False

    def act(self, observation):
        if observation.step == 1:
            self.world_samples.append(observation.random.random())
            self.episode_indices.append(observation.episode)
            self.counts_by_seat[observation.seat] += 1
        return GYM_ACTION

    def debrief(self, _):
        self.has_received_debrief = True


@contextlib.contextmanager
def host_study(run_study, agents, wait_seconds=TIMEOUT_SECONDS, **options):
    """Run a short study in a thread, and yield its future and the invite of each remote agent."""
    invites = queue.Queue()
    hosting = Hosting(on_invite=invites.put, wait=wait_seconds)
    future = start_in_thread(run_study, agents, hosting=hosting, **SHORT_STUDY, **options)
    yield future, *(invites.get(timeout=TIMEOUT_SECONDS) for agent in agents if agent == "remote")
    future.exception(TIMEOUT_SECONDS)


def test_remote_agent_is_evaluated_with_one_invite_and_never_plays_a_world_twice(log_path):
    agent = RecordingAgent()
    agents = ["hermit", "remote", "remote"]
    with host_study(evaluate, agents, without="note", episodes=4, log=log_path) as (study_future, *invites):
        other_future = start_in_thread(join, invites[1], "friendly")
        assert join(invites[0], agent).episodes == 48
        assert other_future.result(TIMEOUT_SECONDS).episodes == 48
    assert len(set(agent.world_samples)) == 48
    assert len(set(agent.episode_indices)) == 48
    assert not agent.has_received_debrief
    results = {(result.agent, result.pool): result for result in study_future.result().results}
    assert results[f"remote 1: {__name__}:RecordingAgent", "hard"].mean == results["hermit", "hard"].mean
    assert results["remote 2: friendly", "overall"].episodes == 20
    assert verify(log_path).episodes == 144


def test_remote_agent_takes_every_seat_of_a_tournament_in_distinct_worlds(log_path):
    agent = RecordingAgent()
    agents = ["remote", "heuristic", "random", "friendly"]
    with host_study(tournament, agents, episodes=2, log=log_path) as (study_future, invite):
        join(invite, agent)
    assert len(set(agent.world_samples)) == 36
    assert agent.counts_by_seat == {0: 12, 1: 12, 2: 12}
    assert len({event.seed for event in read_events(log_path) if isinstance(event, RunStarted)}) == 24
    assert study_future.result().ratings[-1].agent == "random"


def test_tournament_with_a_remote_agent_needs_as_many_agents_as_seats(log_path):
    with pytest.raises(SpeedRunError, match="3 agents or more"):
        tournament(["remote", "hermit"], log=log_path)


@pytest.mark.slow
def test_remote_agent_that_disconnects_between_runs_stops_the_study(log_path):
    def failing_agent(observation):
        if observation.episode == 2:
            raise RuntimeError("failure in the second run")
        return GYM_ACTION

    with (
        host_study(evaluate, ["remote"], wait_seconds=4, episodes=2, log=log_path) as (study_future, invite),
        pytest.raises(AgentError),
    ):
        join(invite, failing_agent, wait=TIMEOUT_SECONDS)
    assert isinstance(study_future.exception(), AbsenceError)
    assert verify(log_path).episodes == 2


@pytest.mark.slow
def test_killed_evaluation_resumes_with_the_same_invite(process_runner, log_path):
    common_flags = ("--regret", 0, "--log", log_path)
    host_process = process_runner.start("eval", "--agent", "remote", "--episodes", 30, "--batch", 1, *common_flags)
    invite = host_process.stdout.readline()
    agent_process = process_runner.start("join", invite, "--agent", "heuristic")
    wait_until(lambda: count_finished_episodes(log_path) > 31)
    host_process.kill()
    host_process.wait_for_exit()

    resumed_process = process_runner.start("eval", "--resume", "--json", *common_flags).assert_success()
    resumed_invite, assessment_json = resumed_process.stdout_text.splitlines()
    agent_process.assert_success()
    overall_result = json.loads(assessment_json)["results"][-1]
    assert resumed_invite == invite.strip()
    assert (overall_result["episodes"], overall_result["vs_heuristic"]["ci_high"]) == (150, 0)
