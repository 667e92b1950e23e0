"""Runs between real processes produce the same log as one process, even after a crash or a network partition."""

import pytest

from actors import JoinError, join, simulate
from actors.transport import sockets
from actors.transport.invites import Invite
from replay import verify
from replay.log.events import StepPlayed
from speedrun import Action, Message, Request
from tests.support.logs import export_jsonl, read_events, read_rows
from tests.support.processes import ROOT, SPEEDRUN_COMMAND, require_namespaces, wait_until
from tests.support.talk import FixedAgent, create_scenario
from tests.support.wire_client import TIMEOUT_SECONDS, TcpProxy, find_free_port, host_run, start_in_thread

RUN_FLAGS = ["--seed", 3, "--episodes", 6, "--batch", 2]
# The action depends on the complete history. While the file `pause` exists, the agent blocks in step 7 of episode 2,
# and creates the file `paused`.
HISTORY_DEPENDENT_AGENT_SOURCE = """
import pathlib, time

def act(observation):
    while (observation.episode, observation.step) == (2, 7) and pathlib.Path("pause").exists():
        pathlib.Path("paused").touch()
        time.sleep(0.01)
    location = ("office", "social", "gym")[len(repr((observation.history, observation.rewards))) % 3]
    return {"location": location, "strategy": "cooperate"}
"""
AGENT_FLAGS = ["--agent", "history_dependent_agent.py:act"]


@pytest.fixture
def single_process_export(process_runner, tmp_path):
    """Return the export of the same run in one process, and make the agent pause in later runs."""
    (tmp_path / "history_dependent_agent.py").write_text(HISTORY_DEPENDENT_AGENT_SOURCE)
    process_runner.start("run", *AGENT_FLAGS, *RUN_FLAGS, "--log", "expected.db").assert_success()
    (tmp_path / "pause").touch()
    return export_jsonl(tmp_path / "expected.db")


def test_killed_and_restarted_agent_receives_its_history_and_open_request(
    process_runner, log_path, tmp_path, single_process_export
):
    host = process_runner.start("host", "--seat", "0=remote", *RUN_FLAGS, "--log", log_path, "--json")
    invite = host.stdout.readline()
    assert Invite.parse(invite).address.host == "127.0.0.1"
    agent = process_runner.start("join", invite, *AGENT_FLAGS)
    wait_until((tmp_path / "paused").exists)
    # Every step that the remote seat has observed is already on disk.
    assert verify(log_path).episodes == 2
    last_event = read_events(log_path)[-1]
    assert isinstance(last_event, StepPlayed)
    assert (last_event.first_episode, last_event.step) == (2, 6)

    agent.kill()
    agent.wait()
    (tmp_path / "pause").unlink()
    restarted_agent = process_runner.start("join", *AGENT_FLAGS, "--json", env={"SPEEDRUN_INVITE": invite})
    assert restarted_agent.read_json_output()["episodes"] == 4
    assert host.read_json_output()["seats"][0]["timeouts"] == 0
    assert verify(log_path).episodes == 6
    assert export_jsonl(log_path) == single_process_export


def test_killed_and_resumed_host_produces_same_log_as_uninterrupted_run(
    process_runner, log_path, tmp_path, single_process_export
):
    host = process_runner.start("host", *RUN_FLAGS, "--log", log_path)
    invite = host.stdout.readline()
    agent = process_runner.start("join", invite, *AGENT_FLAGS, "--json")
    wait_until((tmp_path / "paused").exists)
    host.kill()
    host.wait()
    (tmp_path / "pause").unlink()
    assert verify(log_path).runs_without_end == 1

    resumed_host = process_runner.start("host", "--resume", "--log", log_path)
    assert resumed_host.stdout.readline() == invite
    resumed_host.assert_success()
    assert agent.read_json_output()["mean_reward"] == pytest.approx(verify(log_path).runs[0].mean_reward)
    assert export_jsonl(log_path) == single_process_export


@pytest.mark.slow
def test_network_partition_loses_no_step_and_repeats_no_agent_call(log_path, tmp_path, monkeypatch):
    monkeypatch.setattr(sockets, "HEARTBEAT_TIMEOUT_SECONDS", 1.0)
    requested_steps = []

    def partition_in_step_5(observation):
        requested_steps.append(observation.step)
        proxy.is_partitioned = observation.step == 5
        return Action("gym", "cooperate")

    partition_in_step_5.agent_name = "hermit"
    with TcpProxy() as proxy:
        proxy.target_port = find_free_port()
        hosting = {"bind": f"tcp://127.0.0.1:{proxy.target_port}", "advertise": f"localhost:{proxy.port}"}
        with host_run(log_path, hosting=hosting, episodes=1, seed=1) as (run_future, invite):
            join_future = start_in_thread(join, invite, partition_in_step_5)
            wait_until(lambda: proxy.is_partitioned)
            wait_until(lambda: proxy.connection_count > 1)  # The heartbeat timeout has caused a reconnection.
            proxy.is_partitioned = False
            assert run_future.result(timeout=90).seats[0].timeouts == 0
            assert join_future.result(timeout=30).episodes == 1
    simulate("hermit", episodes=1, seed=1, log=tmp_path / "expected.db")
    assert requested_steps == list(range(1, 21))
    assert export_jsonl(log_path) == export_jsonl(tmp_path / "expected.db")


def test_agent_that_starts_before_host_joins_with_secret_file(process_runner, log_path, tmp_path):
    address = f"tcp://127.0.0.1:{find_free_port()}"
    host_arguments = ["host", "--secret-file", "secret", "--bind", address, "--log", log_path]
    invite = process_runner.start(*host_arguments, "--invites-only").assert_success().stdout_text
    agent = process_runner.start("join", invite, "--agent", "friendly", "--json")
    assert "connecting" in agent.stderr.readline()
    process_runner.start(*host_arguments).assert_success()
    assert agent.read_json_output()["episodes"] == 100
    assert verify(log_path).episodes == 100
    assert read_events(log_path)[0].invite_secret is None
    assert (tmp_path / "secret").stat().st_mode & 0o077 == 0


def test_join_times_out_without_host(log_path):
    with host_run(log_path) as (_, invite):
        pass
    with pytest.raises(JoinError, match="no response from a host"):
        join(invite, "hermit", wait=0.3)


THREE_NAMESPACES_SCRIPT = """
set -e
mount -t tmpfs none /run
for n in 1 2; do
  ip netns add agent$n
  ip link add host$n type veth peer name eth0 netns agent$n
  ip address add 10.0.$n.1/24 dev host$n && ip link set host$n up
  ip -n agent$n address add 10.0.$n.2/24 dev eth0 && ip -n agent$n link set eth0 up
  ip -n agent$n route add default via 10.0.$n.1
done
"$@" host --bind 'tcp://*:7420' --advertise 10.0.1.1 --seat 0=remote --seat 2=remote --seed 3 --episodes 50 \\
    --wait 60 --log log.db | {
  read first_invite && read second_invite
  ip netns exec agent1 "$@" join "$first_invite" --agent heuristic --wait 60 &
  ip netns exec agent2 "$@" join "$second_invite" --agent TitForTat --wait 60
  wait && cat
}
"""
UNSHARE_COMMAND = ["unshare", "--map-root-user", "--net", "--mount", "--pid", "--fork", "--kill-child"]


@pytest.mark.slow
def test_run_across_three_network_namespaces_equals_single_process_run(process_runner, log_path, tmp_path):
    require_namespaces(*UNSHARE_COMMAND, "ip", "link", "add", "type", "veth")
    command = [*UNSHARE_COMMAND, "sh", "-c", THREE_NAMESPACES_SCRIPT, "sh", *SPEEDRUN_COMMAND]
    process_runner.start(program=command).assert_success()
    simulate("heuristic", seats={2: "TitForTat"}, seed=3, episodes=50, log=tmp_path / "expected.db")
    assert export_jsonl(log_path) == export_jsonl(tmp_path / "expected.db")


NODE_AGENT_PATH = ROOT / "examples" / "node" / "agent.mjs"


@pytest.mark.skipif(
    not (NODE_AGENT_PATH.parent / "node_modules").exists(), reason="needs Node.js 26, and npm install in examples/node"
)
def test_node_example_agent_plays_same_actions_as_python_equivalent(process_runner, log_path, tmp_path):
    def python_agent(observation):
        strategies_at_social = {
            action.strategy
            for seat, action in enumerate(observation.last)
            if seat != observation.seat and action.location == "social"
        }
        if strategies_at_social == {"cooperate"} and observation.weights.social_capital >= 0.4:
            return Action("social", "cooperate", 0, "help")
        return Action("gym", "cooperate")

    python_agent.agent_name = "node-example"
    with host_run(log_path, [1], episodes=300, seed=2) as (run_future, invite):
        process_runner.start(invite, program=["node", NODE_AGENT_PATH]).assert_success()
        run_future.result(timeout=TIMEOUT_SECONDS)
    simulate(seats={1: python_agent}, episodes=300, seed=2, log=tmp_path / "expected.db")
    assert export_jsonl(log_path) == export_jsonl(tmp_path / "expected.db")
    assert read_rows(log_path, seat=1, location="social")


@pytest.mark.skipif(
    not (NODE_AGENT_PATH.parent / "node_modules").exists(), reason="needs Node.js 26, and npm install in examples/node"
)
def test_node_example_agent_speaks_and_listens(process_runner, log_path):
    host = FixedAgent(Message(to=1, request=Request("social")))
    with host_run(log_path, [1], agent=host, scenario=create_scenario(), episodes=3, seed=2) as (run_future, invite):
        process_runner.start(invite, program=["node", NODE_AGENT_PATH]).assert_success()
        run_future.result(timeout=TIMEOUT_SECONDS)
    rows = read_rows(log_path, seat=1)
    assert {(row["location"], row["messages"][0]["promise_result"]) for row in rows} == {("social", "kept")}
    assert any(row["messages"][0]["claim_card"] for row in rows)
    assert not any(row["messages"][0]["false_claims"] for row in rows)
