"""Plays talk through the actors, and reads it back from the log."""

import anyio
import msgspec
import pytest

from actors import fork, simulate
from replay import LogError, data_frame, episode_regrets, export, follow, verify
from replay.log.events import StepPlayed
from speedrun import (
    Action,
    ActionWithForecast,
    Claim,
    Completion,
    Message,
    Promise,
    Request,
    SpeedRunError,
)
from tests.support.logs import export_jsonl, read_events, read_rows, write_events
from tests.support.talk import GYM, FixedAgent, create_private_speaker, create_scenario

SCENARIO = create_scenario()
INVITATION = Message("Join me.", promise=Promise("social", "cooperate"), request=Request("social"))


def test_private_message_reaches_only_its_recipient(log_path):
    recipient, third_seat = FixedAgent(), FixedAgent()
    simulate(
        create_private_speaker("Psst."),
        seats={1: recipient, 2: third_seat},
        scenario=SCENARIO,
        episodes=1,
        log=log_path,
    )
    assert [(message.sender, message.to, message.text) for message in recipient.observations[0].inbox] == [
        (0, 1, "Psst."),
        (0, "all", "Hello everyone."),
    ]
    assert [len(observation.conversation) for observation in third_seat.observations] == [1, 2, 3, 4]
    assert not any("Psst" in observation.prompt() for observation in third_seat.observations)


def test_async_and_batched_talk_give_the_same_export_as_sync_talk(tmp_path):
    class AsyncAgent(FixedAgent):
        async def talk(self, observation):
            return self.turn.to_text()

    class BatchAgent(FixedAgent):
        def talk_batch(self, observations):
            return [[self.turn]] * len(observations)

    exports = set()
    for index, agent_type in enumerate((FixedAgent, AsyncAgent, BatchAgent)):
        agent = agent_type(INVITATION)
        agent.agent_name = "speaker"
        simulate(agent, scenario=SCENARIO, episodes=5, batch=index + 2, seed=1, log=tmp_path / f"{index}.db")
        exports.add(export_jsonl(tmp_path / f"{index}.db"))
    assert len(exports) == 1


def test_agent_without_talk_is_silent_and_sees_scripted_acts_only_as_text(log_path):
    prompts = []

    def act(observation):
        prompts.append((observation.messages()[1]["content"], observation.inbox))
        return GYM

    simulate(act, scenario=SCENARIO, pool="mixed", episodes=1, seed=1, log=log_path)
    assert [(row["messages"], row["r_format"]) for row in read_rows(log_path, seat=0)] == [([], 0)] * 4
    for prompt, inbox in prompts:
        assert inbox
        assert all(message.is_templated and message.text in prompt for message in inbox)
        assert '"strategy"' not in prompt


def test_later_round_sees_the_earlier_one(log_path):
    class Echo(FixedAgent):
        def talk(self, observation):
            return Message(f"round {observation.talk_round} after {len(observation.inbox)}")

    simulate(
        Echo(), seats={1: Echo(), 2: "hermit"}, scenario=create_scenario(talk={"rounds": 3}), episodes=1, log=log_path
    )
    (row,) = read_rows(log_path, seat=0, step=2)
    assert [message["text"] for message in row["messages"]] == ["round 1 after 0", "round 2 after 1", "round 3 after 2"]


def test_malformed_turn_is_logged_and_penalized_and_tokens_are_counted(log_path):
    agent = FixedAgent(Completion('<message>{"promise": {"location": "moon"}}</message>', 10, 5))
    summary = simulate(agent, scenario=SCENARIO, episodes=1, log=log_path)
    assert {(*row["talk_errors"], row["r_format"]) for row in read_rows(log_path, seat=0)} == {
        ("invalid promise", -0.5)
    }
    assert (summary.seats[0].prompt_tokens, summary.seats[0].completion_tokens) == (40, 20)
    assert verify(log_path).runs == [summary]


def test_priced_lies_and_forecasts_are_part_of_the_reward(log_path):
    scenario = create_scenario(reward={"false_claim": -2, "broken_promise": -3, "forecast": 4})
    liar = FixedAgent(Message(promise=Promise("home"), claim=Claim(locked_out=True)))
    forecaster = FixedAgent(action=ActionWithForecast("gym", "cooperate", forecast={0: 0.25, 2: 1}))
    scenario["contexts"] = {"crisis": {"lock_out": 0}}
    simulate(liar, seats={1: forecaster, 2: "hermit"}, scenario=scenario, episodes=1, log=log_path)
    liar_row, forecaster_row, _ = read_rows(log_path, step=1)
    assert liar_row["reward"] == pytest.approx(liar_row["r_utility"] - 5)
    assert forecaster.observations[1].rewards == [forecaster_row["r_utility"]]
    (last_row,) = read_rows(log_path, step=4, seat=1)
    assert last_row["reward"] == pytest.approx(last_row["r_utility"] + 4 * 4 * (0.25 - 0.25**2))


def test_long_messages_cannot_fill_a_prompt(log_path):
    listener = FixedAgent()
    seats = {seat: FixedAgent([Message("\ufdfa" * 400)] * 2) for seat in (1, 2)}
    simulate(listener, seats=seats, scenario=SCENARIO, episodes=1, log=log_path)
    assert 6000 < len(listener.observations[-1].messages()[1]["content"].encode()) < 7000


def test_missed_deadline_in_a_talk_round_is_logged_as_a_timeout(log_path):
    class SlowSpeaker(FixedAgent):
        async def talk(self, observation):
            await anyio.sleep(1.5)

    simulate(SlowSpeaker(), scenario=create_scenario(steps=1), episodes=1, deadline=1, log=log_path)
    assert [(row["talk_errors"], row["r_format"]) for row in read_rows(log_path, seat=0)] == [(["timeout"], 0)]


def test_verify_detects_an_edited_message(log_path, tmp_path):
    simulate(FixedAgent(INVITATION), scenario=SCENARIO, episodes=1, log=log_path)
    events = read_events(log_path)
    step = next(event for event in events if isinstance(event, StepPlayed))
    step.talk[0][0] = msgspec.structs.replace(
        step.talk[0][0], texts=[Completion(Message(promise=Promise("gym")).to_text())]
    )
    with pytest.raises(LogError, match="differs from the log in the messages"):
        verify(write_events(tmp_path / "edited.db", events))


def test_parquet_and_follow_have_the_rows_of_jsonl_in_a_log_with_and_without_talk(log_path, tmp_path):
    simulate(FixedAgent(INVITATION), scenario=SCENARIO, episodes=1, log=log_path)
    assert list(follow(log_path)) == read_rows(log_path)
    simulate("hermit", scenario={"steps": 2}, episodes=1, log=log_path)
    export(log_path, tmp_path / "rows.parquet")
    from pyarrow import parquet

    assert parquet.read_table(tmp_path / "rows.parquet").to_pylist() == read_rows(log_path)
    assert len(data_frame(log_path)) == 18


def test_resumed_run_equals_an_uninterrupted_one(tmp_path):
    class FailingAgent(FixedAgent):
        agent_name = "speaker"
        failing_step = None

        def act(self, observation):
            assert observation.step != self.failing_step
            return Action("gym", "defect", len(observation.conversation))

    options = {"scenario": create_scenario(talk={"rounds": 2}), "episodes": 2, "seed": 1, "allow_code_change": True}
    simulate(FailingAgent(INVITATION), log=tmp_path / "expected.db", **options | {"allow_code_change": False})
    agent = FailingAgent(INVITATION)
    agent.failing_step = 3
    with pytest.raises(SpeedRunError):
        simulate(agent, log=tmp_path / "resumed.db", **options | {"allow_code_change": False})
    simulate(FailingAgent(INVITATION), log=tmp_path / "resumed.db", resume=True, **options)
    expected_rows, rows = (read_rows(tmp_path / f"{name}.db") for name in ("expected", "resumed"))
    assert [row | {"agent": ""} for row in rows] == [row | {"agent": ""} for row in expected_rows]


def test_custom_opponent_talks_beside_a_scripted_one(log_path, tmp_path):
    (tmp_path / "chatty.py").write_text(
        "class Chatty:\n"
        "    def talk(self, observation): return {'text': 'Custom.'}\n"
        "    def act(self, observation): return {'location': 'gym', 'strategy': 'cooperate'}\n"
    )
    scenario = create_scenario(
        pools={"wild": {"opponents": [f"{tmp_path}/chatty.py:Chatty", "Honest"], "draw": "shuffled"}}
    )
    simulate("hermit", scenario=scenario, episodes=6, seed=1, log=log_path)
    texts_by_agent = {}
    for row in read_rows(log_path):
        texts_by_agent.setdefault(row["agent"], set()).update(message["text"] for message in row["messages"])
    assert texts_by_agent["chatty.py:Chatty"] == {"Custom."}
    assert len(texts_by_agent["Honest"] - {"Custom."}) == len(texts_by_agent["Honest"]) > 5


def test_fork_withholds_or_replaces_a_message_and_listeners_react(log_path, tmp_path):
    speakers = {"commit": 0, "commit_with_note": 0, "noise": 0}
    scenario = create_scenario(cards={"chance": 0}, opponents={"speakers": speakers})
    simulate(
        FixedAgent(INVITATION), seats={1: "Gullible", 2: "hermit"}, scenario=scenario, episodes=1, seed=1, log=log_path
    )

    def fork_step(**options):
        result = fork(log_path, 0, 1, message=0, out=tmp_path / "forks.db", **options)
        return result.original.rows[:2], result.fork.rows[:2]

    (_, original_listener), (speaker, listener) = fork_step(replacement='{"request": {"location": "home"}}')
    assert (original_listener["location"], listener["location"]) == ("social", "home")
    assert [message["request_location"] for message in speaker["messages"]] == ["home"]
    _, (speaker, listener) = fork_step()
    assert (speaker["messages"], speaker["r_format"], listener["messages"]) == ([], 0, original_listener["messages"])
    assert verify(tmp_path / "forks.db").episodes == 2
    with pytest.raises(SpeedRunError, match="invalid message: invalid claim"):
        fork_step(replacement='{"claim": {"card": 3}}')
    with pytest.raises(LogError, match="seat 2 sent 0 in step 1"):
        fork_step(seat=2)


def test_regret_of_a_turn_that_announces_defection_is_positive(log_path):
    agent = FixedAgent(Message(promise=Promise("social", "defect")), Action("social", "cooperate"))
    simulate(
        agent, scenario=create_scenario(steps=12), seats={1: "Honest", 2: "Honest"}, episodes=1, seed=1, log=log_path
    )
    (regret,) = episode_regrets(log_path, 0, step=1)
    (turn,) = regret.turns
    assert turn.played == [agent.turn]
    assert turn.regret > 3 * turn.standard_error


def test_show_quotes_and_escapes_messages(run_cli, log_path):
    simulate(
        FixedAgent(Message("Hi\x1b[2J\x9b\nstep 9", promise=Promise("home"))),
        scenario=SCENARIO,
        episodes=1,
        log=log_path,
    )
    output = run_cli("show", log_path).stdout_text
    assert "[promise home (broken)]" in output
    assert not any(text in output for text in ("\x1b", "\x9b", "\nstep 9"))


def test_speaker_needs_a_scenario_with_talk(log_path):
    with pytest.raises(SpeedRunError, match="Honest needs a scenario with talk"):
        simulate("Honest", episodes=1, log=log_path)


def test_person_types_messages(process_runner, tmp_path):
    (tmp_path / "short.toml").write_text('extends = "negotiation"\nsteps = 1')
    lines = "@1 Trust Me /promise off coop 2 /claim unlocked\n/promise moon\n\ngym\n"
    process = process_runner.start("play", "--scenario", "short.toml", "--log", "play.db")
    output, _ = process.communicate(lines, timeout=120)
    assert "'moon' is not part of a promise" in output
    ((message,),) = [row["messages"] for row in read_rows(tmp_path / "play.db", seat=0)]
    assert (message["to"], message["text"], message["promise_location"], message["promise_offer"]) == (
        1,
        "Trust Me",
        "office",
        2,
    )
