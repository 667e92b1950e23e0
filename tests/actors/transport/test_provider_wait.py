"""Time inside `waiting_for_provider` is never scored as a timeout, and is bounded by the host's `wait`."""

import concurrent.futures
import logging
import threading
import time

import anyio
import pytest

from actors import AbsenceError, Hosting, ModelError, join, simulate, waiting_for_provider
from replay import verify
from replay.log.events import EpisodesStarted, RunEnded, RunStarted
from speedrun import Action
from tests.support.logs import export_jsonl, read_events
from tests.support.processes import wait_until
from tests.support.wire_client import TIMEOUT_SECONDS, TcpProxy, WireClient, find_free_port, host_run

GAME = {"seed": 8, "episodes": 2, "scenario": {"steps": 3}}
DEADLINE_SECONDS = 0.4
DELAY_SECONDS = 1.5 * DEADLINE_SECONDS
STRICT_DEADLINE_OPTIONS = {"deadline": DEADLINE_SECONDS, "max_missed": 1}
HERMIT_ACTION = Action("gym", "cooperate")


def sleep_in_provider_wait():
    with waiting_for_provider():
        time.sleep(DELAY_SECONDS)


def wrap_single_call(function):
    """Return a function that calls `function` the first time, and does nothing afterwards."""
    pending_calls = [function]

    def call_if_pending():
        if pending_calls:
            pending_calls.pop()()

    return call_if_pending


class SyncAgent:
    agent_name = "hermit"

    def __init__(self, on_step_2=sleep_in_provider_wait):
        self._on_step_2 = on_step_2

    def act_batch(self, observations):
        if observations[0].step == 2:
            self._on_step_2()
        return [HERMIT_ACTION] * len(observations)


class ThreadPoolAgent(SyncAgent):
    """A thread pool does not propagate context variables."""

    def act_batch(self, observations):
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            return pool.submit(super().act_batch, observations).result()


class OverlappingBlocksAgent:
    agent_name = "hermit"

    async def act(self, observation):
        if observation.step == 2:
            with waiting_for_provider():
                with waiting_for_provider():
                    await anyio.lowlevel.checkpoint()
                await anyio.sleep(DELAY_SECONDS * observation.episode)
        return HERMIT_ACTION


class EpisodeHookAgent:
    """Its hook runs while the next batch's first request is already open."""

    agent_name = "hermit"
    episodes_at_once = 1

    def act(self, observation):
        return HERMIT_ACTION

    def end_episode(self, observation):
        if observation.episode == 0:
            sleep_in_provider_wait()


@pytest.fixture
def block_thread():
    """Yield a function that blocks until the test has ended."""
    has_test_ended = threading.Event()
    yield lambda: has_test_ended.wait(20)
    has_test_ended.set()


@pytest.mark.parametrize("agent_class", [SyncAgent, ThreadPoolAgent, OverlappingBlocksAgent, EpisodeHookAgent])
def test_provider_wait_of_joined_agent_does_not_change_run_result(log_path, expected_export, agent_class):
    with host_run(log_path, **STRICT_DEADLINE_OPTIONS, **GAME) as (run_future, invite):
        assert join(invite, agent_class()).episodes == 2
        run_future.result(timeout=TIMEOUT_SECONDS)
    assert export_jsonl(log_path) == expected_export


def test_provider_wait_of_local_agent_does_not_change_run_result(log_path, expected_export):
    simulate(SyncAgent(), log=log_path, **STRICT_DEADLINE_OPTIONS, **GAME)
    assert export_jsonl(log_path) == expected_export


def test_thousands_of_short_blocks_do_not_overflow_the_send_queue(log_path, expected_export):
    async def act(observation):
        for _ in range(2000):
            with waiting_for_provider():
                pass
        return HERMIT_ACTION

    act.agent_name = "hermit"
    simulate(act, log=log_path, deadline=60, **GAME)
    assert export_jsonl(log_path) == expected_export


def test_deadline_applies_again_after_provider_wait(log_path, block_thread):
    def block_after_provider_wait():
        with waiting_for_provider():
            pass
        block_thread()

    with pytest.raises(AbsenceError, match="seat 0 is silent"):
        simulate(SyncAgent(block_after_provider_wait), log=log_path, **STRICT_DEADLINE_OPTIONS, **GAME)


def test_provider_wait_of_one_seat_does_not_suspend_another_seats_deadline(log_path, block_thread):
    seats = {0: SyncAgent(waiting_for_provider()(block_thread)), 1: SyncAgent(block_thread)}
    with pytest.raises(AbsenceError, match="seat 1 is silent"):
        simulate(seats=seats, log=log_path, **STRICT_DEADLINE_OPTIONS, **GAME)


def test_provider_wait_beyond_limit_stops_local_run_resumably(log_path, expected_export, block_thread):
    agent = SyncAgent(wrap_single_call(waiting_for_provider()(block_thread)))
    with pytest.raises(AbsenceError, match="seat 0 was still waiting for its model provider"):
        simulate(agent, log=log_path, deadline=DEADLINE_SECONDS, hosting=Hosting(wait=0.01), **GAME)
    simulate(agent, log=log_path, resume=True)
    assert export_jsonl(log_path) == expected_export


def test_permanent_provider_failure_of_joined_agent_scores_no_timeout(log_path):
    def fail_after_retries():
        sleep_in_provider_wait()
        raise ModelError("HTTP 429")

    agent = SyncAgent(wrap_single_call(fail_after_retries))
    with host_run(log_path, deadline=DEADLINE_SECONDS, **GAME) as (run_future, invite):
        with pytest.raises(ModelError, match="HTTP 429"):
            join(invite, agent)
        time.sleep(DELAY_SECONDS)
        assert join(invite, agent).episodes == 2
        assert run_future.result(timeout=TIMEOUT_SECONDS).seats[0].timeouts == 0


def test_provider_wait_survives_reconnection(log_path, expected_export, caplog):
    def reconnect_in_provider_wait():
        with waiting_for_provider():
            time.sleep(0.25)  # The host rejects a second hello within this interval.
            proxy.reset_connections()
            wait_until(lambda: "seat 0 reconnected" in caplog.text)
            time.sleep(DELAY_SECONDS)

    with TcpProxy() as proxy, caplog.at_level(logging.INFO, "speedrun"):
        proxy.target_port = find_free_port()
        addresses = {"bind": f"tcp://127.0.0.1:{proxy.target_port}", "advertise": f"127.0.0.1:{proxy.port}"}
        with host_run(log_path, hosting=addresses, **STRICT_DEADLINE_OPTIONS, **GAME) as (run_future, invite):
            assert join(invite, SyncAgent(reconnect_in_provider_wait)).episodes == 2
            run_future.result(timeout=TIMEOUT_SECONDS)
    assert export_jsonl(log_path) == expected_export


def test_repeated_provider_wait_messages_cannot_extend_a_step_beyond_the_limit(log_path, caplog):
    with (
        caplog.at_level(logging.INFO, "speedrun"),
        host_run(log_path, deadline=DEADLINE_SECONDS, hosting={"wait": 1}, **GAME) as (run_future, invite),
        WireClient(invite) as client,
    ):
        client.send_hello()
        client.receive("request")
        while not run_future.done():
            client.send(type="provider_wait", waiting=True)
            client.send(type="provider_wait", waiting=False)
            time.sleep(0.01)
        assert "--wait" in client.receive("stop")["reason"]
        assert isinstance(run_future.exception(), AbsenceError)
    verify(log_path)
    assert [type(event) for event in read_events(log_path)] == [RunStarted, EpisodesStarted, RunEnded]
    assert caplog.text.count("its deadline is suspended") == 1


def test_block_outside_a_seat_propagates_exceptions():
    with pytest.raises(KeyError), waiting_for_provider():
        raise KeyError
