"""Tests each form of Python agent, and how its errors and timeouts affect a run."""

import sys
import threading

import anyio
import pytest

from actors import AbsenceError, AgentError, simulate, simulate_async
from replay import verify
from replay.log.events import StepPlayed
from speedrun import Action, Completion
from tests.support.logs import read_events, read_rows

GYM_ACTION = Action("gym", "cooperate")


async def async_agent(observation):
    return GYM_ACTION.to_text()


class AsyncBatchAgent:
    async def act_batch(self, observations):
        return [GYM_ACTION] * len(observations)


class AsyncCallableAgent:
    async def __call__(self, observation):
        return {"Location": "GYM", "strategy": "cooperate"}


class SingleReplyBatchAgent:
    def act_batch(self, observations):
        return [GYM_ACTION]


@pytest.mark.parametrize(
    "agent",
    [
        lambda _: GYM_ACTION,
        async_agent,
        AsyncBatchAgent,
        AsyncBatchAgent(),
        AsyncCallableAgent,
        f"{__name__}:async_agent",
    ],
)
def test_each_agent_form_scores_the_same_as_the_hermit(agent, log_path):
    options = {"episodes": 5, "seed": 1, "log": log_path}
    assert simulate(agent, **options).mean_reward == simulate("Hermit", **options).mean_reward


async def test_blocking_and_async_api_agree_inside_a_running_loop(log_path):
    options = {"episodes": 2, "seed": 1, "log": log_path}
    assert simulate(**options).seats == (await simulate_async(**options)).seats


async def test_async_agent_is_called_concurrently_for_the_entire_batch(log_path):
    all_calls_started = anyio.Event()
    observations = []

    async def agent(observation):
        observations.append(observation)
        if len(observations) == 8:
            all_calls_started.set()
        await all_calls_started.wait()
        return GYM_ACTION

    assert (await simulate_async(agent, episodes=8, log=log_path)).episodes == 8


async def test_cancelled_run_leaves_a_valid_log(log_path):
    async def cancelling_agent(observation):
        if observation.episode == 2:
            cancel_scope.cancel()
        return GYM_ACTION

    with anyio.CancelScope() as cancel_scope:
        await simulate_async(cancelling_agent, episodes=9, batch=1, log=log_path)
    (run,) = verify(log_path).runs
    assert (run.status, run.episodes) == ("interrupted", 2)


@pytest.mark.parametrize(("seat_count", "step_count"), [(2, 1), (16, 1000)])
@pytest.mark.slow
def test_smallest_and_largest_scenarios_play_and_verify(log_path, seat_count, step_count):
    scenario = {"seats": seat_count, "steps": step_count}
    summary = simulate(lambda _: GYM_ACTION, scenario=scenario, episodes=2, log=log_path)
    assert verify(log_path).runs == [summary]
    assert summary.steps == 2 * step_count


def test_end_episode_hook_observes_the_complete_episode(log_path):
    hook_calls = []

    class HookAgent(AsyncBatchAgent):
        def end_episode(self, observation):
            hook_calls.append((len(observation.history), observation.total_reward))

    summary = simulate(HookAgent, episodes=1, log=log_path)
    assert hook_calls == [(20, summary.mean_reward)]


@pytest.mark.parametrize("transport", ["inproc", "ipc"])
def test_agent_exception_stops_the_run_and_prints_its_traceback(process_runner, log_path, transport):
    source = "def act(observation):\n    return str(1 / (3 - observation.step))"
    (process_runner.directory / "bad.py").write_text(source)
    process = process_runner.start("run", "--seat", "1=bad.py:act", "--transport", transport, "--log", log_path)
    assert process.read_error_line() == "speedrun: agent bad.py:act raised ZeroDivisionError: division by zero"
    assert 'bad.py", line 2, in act' in process.stderr_text
    assert [run.status for run in verify(log_path).runs] == ["failed"]
    assert [event.step for event in read_events(log_path) if isinstance(event, StepPlayed)] == [1, 2]


def test_exit_of_an_actor_process_stops_the_run(process_runner):
    (process_runner.directory / "bad.py").write_text("import os\ndef act(observation):\n    os._exit(0)")
    process = process_runner.start("run", "--agent", "bad.py:act", "--transport", "tcp")
    assert "seat 0 died" in process.read_error_line()


@pytest.mark.parametrize(
    ("agent", "expected_message"),
    [
        (lambda _: None, "not NoneType"),
        (lambda _: sys.exit(), "SystemExit"),
        (lambda _: Completion("", prompt_tokens="many"), "prompt_tokens"),
        (SingleReplyBatchAgent, "1 replies to 2 observations"),
        (3, "neither a function"),
        (f"{__name__}:async_agnet", "did you mean 'async_agent'"),
    ],
)
def test_invalid_agent_raises_agent_error(agent, expected_message, log_path):
    with pytest.raises(AgentError, match=expected_message):
        simulate(agent, episodes=2, log=log_path)


def test_late_reply_is_a_timeout_and_is_not_used_for_the_next_step(log_path):
    step_three_started = threading.Event()

    def slow_agent(observation):
        if observation.step == 2:
            step_three_started.wait()
            return Action("social", "defect")
        return "pass" if observation.step == 4 else GYM_ACTION

    def releasing_agent(observation):
        if observation.step == 3:
            step_three_started.set()
        return GYM_ACTION

    summary = simulate(
        slow_agent, seats={1: releasing_agent}, scenario={"steps": 4}, episodes=1, deadline=1, log=log_path
    )
    assert [row["unplayable"] for row in read_rows(log_path, seat=0)] == [None, "timeout", None, "no action found"]
    assert (summary.seats[0].timeouts, summary.seats[0].invalid) == (1, 1)
    assert not read_rows(log_path, seat=0, location="social")


def test_agent_that_never_replies_fails_the_run(log_path):
    async def unresponsive_agent(observation):
        await anyio.sleep_forever()

    with pytest.raises(AbsenceError, match="seat 0 is silent"):
        simulate(unresponsive_agent, deadline=0.05, log=log_path)
    assert verify(log_path).runs[0].status == "failed"


def test_truncated_reply_is_counted_separately_from_invalid_reply(log_path):
    completions = [
        Completion("<act", 7, 2, "length"),
        Completion("no", 7, 1, "stop"),
        Completion(GYM_ACTION.to_text(), 7, 9, "length"),
    ]
    summary = simulate(
        lambda observation: completions[observation.step - 1], scenario={"steps": 3}, episodes=1, log=log_path
    )
    seat = summary.seats[0]
    assert (seat.cut_off, seat.invalid, seat.prompt_tokens, seat.completion_tokens) == (1, 1, 21, 12)
