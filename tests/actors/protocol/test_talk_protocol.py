import struct

import pytest

from actors import join
from actors.errors import AbsenceError
from replay import verify
from speedrun import Claim, Message
from tests.support.logs import read_rows
from tests.support.talk import FixedAgent, create_private_speaker, create_scenario
from tests.support.wire_client import WireClient, host_run

OPTIONS = {"scenario": create_scenario(), "episodes": 1, "seed": 1}


def play_talk_until_stop(client, turn_answer):
    while (request := client.receive("request", "stop"))["type"] == "request":
        if request["view"]["talk"]["round"] == 0:
            client.send_reply(request, answer=turn_answer)
        else:
            client.send_reply(request)


def record_third_seat_frames(log_path, speaker):
    with host_run(log_path, remote_seats=(2,), agent=speaker, seats={1: "hermit"}, **OPTIONS) as (future, invite):
        with WireClient(invite) as client:
            client.send_hello(protocol=2)
            play_talk_until_stop(client, {})
        future.result()
    return client.frames


def test_private_message_changes_no_byte_sent_to_a_third_seat(log_path):
    expected_frames = record_third_seat_frames(log_path, FixedAgent(Message("Hello everyone.")))
    assert any(b"Hello everyone." in frame for frame in expected_frames)
    private_lie = Message("Trust me.", to=1, claim=Claim("real", locked_out=True))
    for speaker in (create_private_speaker("Psst."), FixedAgent([private_lie, Message("Hello everyone.")])):
        assert record_third_seat_frames(log_path, speaker) == expected_frames


def test_protocol_1_is_refused_only_with_talk(log_path):
    with host_run(log_path, **OPTIONS) as (_, invite), WireClient(invite) as client:
        client.send_hello(protocol=1)
        assert "needs protocol 2" in client.receive("refused")["reason"]
    with host_run(log_path, episodes=1) as (_, invite), WireClient(invite) as client:
        client.send_hello(protocol=1)
        scenario = client.receive("welcome")["scenario"]
        assert "talk" not in scenario
        assert list(scenario["withheld"]) == ["signals", "tokens", "note"]
        assert client.play_until_stop()["status"] == "complete"


def test_packed_act_out_of_range_is_dropped_with_a_reason(log_path):
    columns = [1, 0, -1, -1, 2**31 - 1, -1, *[-1] * 16]
    with host_run(log_path, **OPTIONS) as (future, invite), WireClient(invite) as client:
        client.send_hello(protocol=2)
        play_talk_until_stop(client, {"actions": struct.pack("<22i", *columns)})
        future.result()
    assert {tuple(row["talk_errors"]) for row in read_rows(log_path, seat=0)} == {
        ("a recipient or an act is out of range",)
    }


@pytest.mark.parametrize("agent", ["planner", "Bluffer"])
def test_built_in_agent_joins_a_scenario_with_talk(log_path, agent):
    with host_run(log_path, **OPTIONS) as (future, invite):
        join(invite, agent)
        future.result()
    assert any(row["messages"] for row in read_rows(log_path, seat=0))


def test_remote_seat_cannot_repeat_a_round_that_it_has_observed(log_path):
    def build_answer(text):
        return {"texts": [{"text": Message(text).to_text()}]}

    with host_run(log_path, hosting={"wait": 1}, **OPTIONS) as (future, invite):
        with WireClient(invite) as client:
            client.send_hello(protocol=2)
            client.send_reply(client.receive("request"), answer=build_answer("First."))
            client.receive("request")
        with pytest.raises(AbsenceError):
            future.result()
    with host_run(log_path, resume=True) as (future, invite), WireClient(invite) as client:
        client.send_hello(protocol=2)
        play_talk_until_stop(client, build_answer("Second."))
        future.result()
    assert [row["messages"][0]["text"] for row in read_rows(log_path, seat=0)] == ["First.", *["Second."] * 3]
    assert verify(log_path).episodes == 1
