"""An OpenEnv client talks, listens and is logged in a scenario with talk."""

import pytest

from actors import simulate
from actors.server.client import SpeedRunClient
from actors.server.space_builder import write_space
from replay import data_frame, verify
from speedrun import ActionWithForecast, Message, Promise, load_scenario
from tests.support.openenv_server import start_server
from tests.support.talk import GYM, FixedAgent

MESSAGE = Message("See you there.", to=1, promise=Promise("office"))
MOVE = ActionWithForecast("gym", "cooperate", forecast={1: 0.75})


def test_client_plays_talk_like_a_local_agent(process_runner, log_path):
    agent = FixedAgent(MESSAGE, MOVE)
    summary = simulate(agent, scenario="negotiation", episodes=1, seed=2)
    server = start_server(process_runner, "--scenario", "negotiation", "--log", log_path)
    turn_forms = [
        MESSAGE,
        [MESSAGE],
        MESSAGE.to_text(),
        {"messages": [{"text": MESSAGE.text, "to": 1, "promise": {"location": "office"}}]},
    ]
    with SpeedRunClient(server.url).sync() as client:
        result = client.reset(seed=2)
        with pytest.raises(RuntimeError, match="this turn is a talk round"):
            client.step(GYM)
        for index, expected in enumerate(agent.observations):
            assert result.observation.view.talk_round == 1
            result = client.step(turn_forms[index % len(turn_forms)])
            view = result.observation.view
            assert (result.reward, view.talk_round, tuple(view.informed_seats)) == (0, None, expected.informed_seats)
            assert result.observation.messages() == expected.messages()
            assert [message.text for message in view.messages if message.sender] == [
                message.text for message in expected.inbox
            ]
            result = client.step(MOVE)
        assert result.done
        assert result.observation.view.total_reward == pytest.approx(summary.mean_reward)

        client.reset()
        assert client.step({"messages": [1, [[]]]}).observation.unplayable
        with pytest.raises(RuntimeError, match="no talk round comes next"):
            client.step(None)
    server.terminate()
    server.wait_for_exit()
    assert verify(log_path).episodes == 1
    steps = data_frame(log_path, "steps").query("seat == 0")
    assert {messages[0]["text"] for messages in steps["messages"]} == {MESSAGE.text}
    assert {forecast[1] for forecast in steps["forecast"]} == {0.75}


def test_messages_need_a_scenario_with_talk(server_url):
    with SpeedRunClient(server_url).sync() as client:
        client.reset()
        with pytest.raises(RuntimeError, match="'messages' needs a scenario with talk"):
            client.step(MESSAGE)


def test_space_keeps_the_talk_of_its_scenario(tmp_path):
    write_space(tmp_path, "negotiation")
    assert load_scenario(tmp_path / "scenario/scenario.toml") == load_scenario("negotiation")
