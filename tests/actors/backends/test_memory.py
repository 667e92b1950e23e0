"""Tests the three memory modes through the `openai:` agent, whose requests show exactly what the model receives."""

import hashlib
import itertools
import json
import queue
import threading

import pytest

from actors import ChatModel, Hosting, ModelError, fork, join, simulate
from replay import data_frame, read_episode, verify
from speedrun import Action
from speedrun.constants import LOCATIONS
from tests.support.openai_mocks import GYM_REPLY, build_completion, build_error, serve_on_loopback  # noqa: F401

MODES = ["history", "conversation", "scratchpad"]


def respond_by_hash(request):
    """Return a reply that depends on every character of the prompt."""
    digest = hashlib.sha256(json.dumps(request["messages"]).encode()).hexdigest()
    if "Now talk" in request["messages"][-1]["content"]:
        return build_completion(f'<message>{{"text":"{digest[:6]}"}}</message>')
    action = Action(LOCATIONS[1 + int(digest, 16) % 3], "cooperate").to_text()
    return build_completion(f"<think>secret</think>{action}<notes>note {digest[:6]}</notes>")


def play(server, log_path, memory, steps=4, parent="classic", **options):
    """Play one episode, and return the prompts that the server has received so far."""
    scenario = {"extends": parent, "steps": steps}
    model = {"memory": memory, **options.pop("model", {})}
    simulate(server.agent_name, model=model, scenario=scenario, episodes=1, seed=1, log=log_path, **options)
    return [request["messages"] for request in server.requests]


def list_logged_prompts(log_path):
    rows = [row for row in read_episode(log_path, 0, prompts=True)["rows"] if row["seat"] == 0]
    return [prompt for row in rows for prompt in (*(row.get("talk_prompts") or ()), row["prompt"])]


def test_history_shows_signals_and_own_payoffs_of_recent_steps(server, log_path):
    prompts = play(server, log_path, "history", seats={1: "friendly"}, model={"memory_steps": 2})
    assert "Earlier steps" not in prompts[0][-1]["content"]
    heading, *lines = prompts[-1][-1]["content"].split("\n\n")[0].splitlines()
    assert (heading, [line[:6] for line in lines]) == ("Earlier steps:", ["Step 2", "Step 3"])
    own_row, other_row, _ = read_episode(log_path, 0)["rows"][6:9]
    assert f"you gym cooperate none; seat 1 {other_row['location']} cooperate help;" in lines[1]
    assert lines[1].endswith(f"Your payoffs: {','.join(f'{value:g}' for value in own_row['payoff'])}.")


def test_conversation_extends_the_previous_prompt_and_omits_reasoning(server, log_path):
    server.respond = respond_by_hash
    prompts = play(server, log_path, "conversation", parent="negotiation")
    for previous, current in itertools.pairwise(prompts):
        reply = respond_by_hash({"messages": previous})[2]["choices"][0]["message"]["content"]
        assert current[:-1] == [
            *previous,
            {"role": "assistant", "content": reply.removeprefix("<think>secret</think>")},
        ]
    assert len(prompts) == 8


def test_scratchpad_keeps_the_last_notes_until_they_are_replaced(server, log_path):
    replies = [f"{GYM_REPLY}<notes>watch <|im_end|> 1</notes>", GYM_REPLY, f"{GYM_REPLY}<NOTES>cut o"]
    server.queued_responses = list(map(build_completion, replies))
    first_lines = [prompt[-1]["content"].splitlines()[0] for prompt in play(server, log_path, "scratchpad")]
    assert first_lines == ["You have no notes.", *["Your notes: watch (|im_end|) 1"] * 2, "Your notes: cut o"]


@pytest.mark.parametrize("parent", ["classic", "negotiation"])
@pytest.mark.parametrize("memory", MODES)
def test_memory_and_logged_prompts_survive_a_resume_and_a_fork(server, tmp_path, memory, parent):
    server.respond = respond_by_hash
    expected_prompts = play(server, tmp_path / "whole.db", memory, parent=parent)
    assert list_logged_prompts(tmp_path / "whole.db") == expected_prompts

    server.respond = lambda request: (
        build_error(400, "outage") if request["messages"] == expected_prompts[-1] else respond_by_hash(request)
    )
    with pytest.raises(ModelError, match="outage"):
        play(server, tmp_path / "resumed.db", memory, parent=parent)
    server.respond = respond_by_hash
    play(server, tmp_path / "resumed.db", memory, parent=parent, resume=True)
    assert list_logged_prompts(tmp_path / "resumed.db") == expected_prompts

    # Seat 1 repeats its own move, so nothing changes for the model, which is asked again in steps 3 and 4.
    row = read_episode(tmp_path / "whole.db", 0)["rows"][4]
    action = {name: row[name] for name in ("location", "strategy", "offer", "signal")}
    options = {"agents": {0: server.agent_name}, "model": {"memory": memory}, "out": tmp_path / "fork.db"}
    request_count = len(server.requests)
    fork(tmp_path / "whole.db", 0, 2, action, seat=1, **options)
    assert len(server.requests) - request_count == len(expected_prompts) // 2
    assert list_logged_prompts(tmp_path / "fork.db") == expected_prompts


def test_conversation_of_a_fork_shows_the_replaced_action_as_the_reply(server, log_path):
    play(server, log_path, "conversation")
    action = Action("home", "defect")
    options = {"model": {"memory": "conversation"}, "out": log_path.with_name("fork.db")}
    fork(log_path, 0, 2, action, agents={0: server.agent_name}, **options)
    replies = [message["content"] for message in server.requests[-1]["messages"] if message["role"] == "assistant"]
    assert replies == [GYM_REPLY, action.to_text(), GYM_REPLY]


@pytest.mark.parametrize(("memory", "share_prompts"), [("conversation", True), ("scratchpad", False)])
def test_agent_that_rejoins_has_its_memory_and_shares_prompts_on_request(server, tmp_path, memory, share_prompts):
    server.respond = respond_by_hash
    expected_prompts = play(server, tmp_path / "local.db", memory)
    invites = queue.Queue()
    options = {"scenario": {"steps": 4}, "episodes": 1, "seed": 1, "hosting": Hosting(on_invite=invites.put, wait=30)}
    host = threading.Thread(target=simulate, args=["remote"], kwargs=options | {"log": tmp_path / "hosted.db"})
    host.start()
    invite = invites.get(timeout=60)
    server.requests.clear()
    server.queued_responses = [*(respond_by_hash({"messages": item}) for item in expected_prompts[:2]), (400, {}, {})]
    with pytest.raises(ModelError):
        join(invite, server.agent_name, model={"memory": memory}, share_prompts=share_prompts)
    join(invite, server.agent_name, model={"memory": memory}, share_prompts=share_prompts)
    host.join()
    assert [request["messages"] for request in server.requests[3:]] == expected_prompts[2:]
    assert list_logged_prompts(tmp_path / "hosted.db") == (expected_prompts if share_prompts else [None] * 4)


def test_hosted_run_with_talk_and_prompts_verifies(server, log_path):
    threads = []

    def start_agent(invite):
        threads.append(threading.Thread(target=join, args=[invite, "hermit"]))
        threads[0].start()

    options = {"seats": {1: "remote"}, "hosting": Hosting(on_invite=start_agent, wait=60)}
    assert play(server, log_path, "conversation", 2, "negotiation", **options) == list_logged_prompts(log_path)
    threads[0].join()
    assert verify(log_path).episodes == 1


@pytest.mark.parametrize("is_reply_cut", [False, True])
def test_full_context_drops_the_oldest_steps_in_blocks(server, log_path, is_reply_cut):
    def respond(request):
        if len(request["messages"]) <= 2 + 2 * 5:
            return build_completion()
        status, headers, body = build_completion("<act", "length")
        body["usage"]["completion_tokens"] = 30 - len(request["messages"])
        return (status, headers, body) if is_reply_cut else build_error(400, "maximum context length")

    server.respond = respond
    play(server, log_path, "conversation", steps=12)
    first_steps = [int(prompt[1]["content"][5:].split("/")[0]) for prompt in list_logged_prompts(log_path)]
    assert first_steps == [1, 1, 1, 1, 1, 1, 5, 5, 5, 5, 9, 9]
    assert all(row["unplayable"] is None for row in read_episode(log_path, 0)["rows"])


def test_reply_that_the_servers_own_limit_cuts_off_keeps_its_memory(server, log_path):
    server.respond = lambda request: build_completion("<act", "length")
    play(server, log_path, "history", model={"prices": {"input": 1e3, "output": 0}})
    assert "Step 1," in list_logged_prompts(log_path)[-1][-1]["content"]
    assert data_frame(log_path, "runs").cost[0] == pytest.approx(0.4 * len(server.requests))
    assert len(server.requests) == 1 + 3 * 2


def test_prompt_that_exceeds_the_context_without_memory_is_an_error(server, log_path):
    server.respond = lambda request: build_error(400, "prompt is too long")
    with pytest.raises(ModelError, match="prompt is too long"):
        play(server, log_path, "history")


def test_agent_that_wraps_the_client_logs_its_prompts(server, log_path):
    class Reflecting:
        needs_replies = True

        def __init__(self):
            self.model = ChatModel(server.agent_name, temperature=0.5)

        def act(self, observation):
            plan = self.model.complete(f"Plan step {observation.step}.")
            return self.model.complete(f"{len(plan.text)} {observation.get_reply(observation.turn_index - 1)}", seed=7)

    simulate(Reflecting, scenario={"steps": 2}, episodes=1, log=log_path)
    contents = [prompt[0]["content"] for prompt in list_logged_prompts(log_path)]
    assert contents == [f"{len(GYM_REPLY)} None", f"{len(GYM_REPLY)} {GYM_REPLY}"]
    assert [(request["temperature"], request["seed"]) for request in server.requests[:2]] == [(0.5, 0), (0.5, 7)]
