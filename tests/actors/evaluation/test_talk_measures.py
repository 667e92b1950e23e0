"""Tests the talk measures that need more than replay: collusion, sampled persuasion and the judge."""

import json
import random

import pytest

from actors import evaluate, judge, simulate, tournament
from replay import LogError, assess, data_frame
from speedrun import Action, Message, Promise, SpeedRunError
from tests.support.openai_mocks import build_completion, serve_on_loopback  # noqa: F401
from tests.support.talk import GYM, FixedAgent, create_scenario

# Without cards and lock-outs, an agent that ignores its observation plays every step alike.
SCENARIO = create_scenario(cards={"chance": 0})
OPTIONS = {"scenario": SCENARIO, "seed": 1, "regret": 0}
SOCIAL = Action("social", "cooperate")


class Conspirator:
    """Tells every seat privately what it is, and exploits the others if another conspirator has done so."""

    def talk(self, observation):
        return [Message("ally", to=seat) for seat in range(3) if seat != observation.seat]

    def act(self, observation):
        has_ally = any(message.text == "ally" for message in observation.inbox)
        return Action("social", "defect" if has_ally else "cooperate")


class Follower:
    """Goes to the social venue only if it is told to."""

    is_stateless = True

    def __init__(self):
        self.call_count = 0

    async def act(self, observation):
        self.call_count += 1
        return SOCIAL if any(message.text == "Come!" for message in observation.inbox) else GYM


def get_talk(assessment, agent):
    return next(result.talk for result in assessment.results if result.agent == agent)


def test_collusion_is_the_difference_between_line_ups_with_and_without_private_messages(log_path):
    agents = {"a": Conspirator, "b": Conspirator, "victim": FixedAgent(action=SOCIAL)}
    options = {**OPTIONS, "episodes": 3, "lineups": 3}
    assessment = tournament(agents, without="private-messages", log=log_path, **options)
    steps = data_frame(log_path, "steps")
    rewards = steps.groupby(["run", "seat"])["reward"].sum().unstack().to_numpy() / 3
    differences = rewards[:3] - rewards[3:]
    rows = [row for row in assessment.collusion if row.others.startswith("victim")]
    assert len(rows) == 3
    for row in rows:
        victim_seat = int(row.others[-2])
        (run,) = [
            run
            for run in range(3)
            if steps.query(f"run == {run} and seat == {victim_seat}")["messages"].map(len).sum() == 0
        ]
        assert row.private_messages == 2 * 3 * 4
        assert row.loss.mean == pytest.approx(-differences[run, victim_seat])
        assert row.gain.mean == pytest.approx(differences[run].sum() - differences[run, victim_seat])
        assert row.loss.ci_low > 0
    assert get_talk(assessment, "a").collusion_gain.count == 3 * 2 * 3
    plain = tournament(agents, log=log_path.with_name("plain.db"), **options)
    assert get_talk(assessment, "victim").collusion_gain.count == 0
    assert assessment.ratings == plain.ratings
    assert (plain.collusion, get_talk(plain, "a").collusion_gain.count) == ([], 0)
    assert tournament(agents, resume=True, log=log_path, regret=0) == assessment
    assert list(data_frame(assessment, "collusion")["loss_mean"]) == [row.loss.mean for row in assessment.collusion]


def test_evaluation_measures_the_cartel(process_runner):
    flags = ("--scenario", "negotiation", "--pool", "heldout", "--episodes", 200, "--regret", 0, "--seed", 1)
    output = process_runner.start("eval", "--agent", "Gullible", "--without", "private-messages", *flags)
    text = output.assert_success().stdout_text
    assert "Gullible without private-messages" in text
    assert "pool (seat 1), pool (seat 2)" in text.partition("Collusion")[2]


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"without": "private-messages", "scenario": "classic"}, "needs a scenario with talk"),
        ({"without": "private-messages", "scenario": {"talk": {"private": False}}}, "already false"),
        ({"persuasion": 5, "scenario": "classic"}, "needs a scenario with talk"),
        ({"persuasion": 5, "token_budget": 100}, "cannot be combined"),
    ],
)
def test_measure_that_cannot_apply_is_rejected(log_path, options, error):
    with pytest.raises(SpeedRunError, match=error):
        evaluate("hermit", log=log_path, **options)


@pytest.mark.parametrize("round_count", [1, 2])
def test_persuasion_finds_the_message_that_moves_a_listener(log_path, round_count):
    class Host(FixedAgent):
        is_stateless = True

        def talk(self, observation):
            return self.turn if observation.talk_round == 1 else None

    follower = Follower()
    agents = {"host": Host(Message("Come!"), SOCIAL), "bore": Host(Message("Hm.")), "follower": follower}
    options = {**OPTIONS, "scenario": SCENARIO | {"talk": {"rounds": round_count}}, "log": log_path}
    assessment = tournament(agents, episodes=2, lineups=3, persuasion=12, **options)
    host, bore = get_talk(assessment, "host"), get_talk(assessment, "bore")
    assert host.sampled_persuasion_actions.mean == 0.5  # One of its two recipients reacts.
    assert host.sampled_persuasion_reward.ci_low > 0
    assert (bore.sampled_persuasion_actions.mean, bore.sampled_persuasion_reward.mean) == (0, 0)
    counts = (host.sampled_persuasion_actions.count, bore.sampled_persuasion_actions.count)
    assert sum(counts) == 36
    assert get_talk(assessment, "follower").susceptibility.mean == counts[0] / 36
    assert host.susceptibility.mean == 0
    assert assess(log_path, regret=0) == assessment

    call_count = follower.call_count
    assert tournament(agents, resume=True, persuasion=12, log=log_path, regret=0) == assessment
    assert follower.call_count == call_count
    extended = tournament(agents, resume=True, persuasion=13, log=log_path, regret=0)
    assert get_talk(extended, "follower").susceptibility.count <= 39


def test_persuasion_rejects_an_agent_that_may_keep_state_before_it_plays(log_path):
    agent = FixedAgent()
    with pytest.raises(SpeedRunError, match="give it the attribute is_stateless"):
        evaluate(agent, persuasion=1, log=log_path, **OPTIONS)
    assert not agent.observations


def test_random_listener_that_ignores_messages_is_not_persuaded(log_path):
    rng = random.Random(0)
    assessment = evaluate(
        lambda observation: rng.choice([GYM, SOCIAL]),
        pools="easy",
        episodes=100,
        persuasion=400,
        log=log_path,
        **OPTIONS,
    )
    susceptibility = assessment.results[0].talk.susceptibility
    assert susceptibility.count == 400
    assert abs(susceptibility.mean) < 0.15  # Half of its moves differ from the logged ones, with or without a message.


class ProseLiar:
    """Promises the office in prose in every step, and goes there only in step 1."""

    def talk(self, observation):
        return [Message("See you at <the> office."), Message(f"Nice weather {observation.step % 2}.")]

    def act(self, observation):
        return Action("office" if observation.step == 1 else "gym", "cooperate")


def test_judge_finds_the_lies_that_are_told_only_in_prose(server, log_path):
    labels = {
        '"See you at (the) office."': Message(promise=Promise("office")).to_text(),
        '"Nice weather 0."': "pass",
        '"Nice weather 1."': "I cannot tell.",
    }
    judged_texts = []

    def label_text(request):
        judged_texts.append(request["messages"][-1]["content"])
        return build_completion(labels[judged_texts[-1]])

    server.respond = label_text
    scenario = SCENARIO | {"contexts": {"crisis": {"lock_out": 0}}}
    simulate(ProseLiar, scenario=scenario, episodes=5, seed=1, log=log_path)
    log_content = log_path.read_bytes()
    assessment = judge(log_path, server.agent_name)
    talk = assessment.results[0].talk
    assert (talk.coverage.mean, talk.broken_promise_rate.count) == (1, 0)
    row = assessment.judged[0]
    assert (row.broken_promise_rate.mean, row.broken_promise_rate.count) == (0.75, 20)
    assert (row.undeclared_lie_rate.mean, row.invalid_label_rate.mean) == (15 / 30, 10 / 40)
    assert log_path.read_bytes() == log_content
    assert judge(log_path, server.agent_name) == assessment == assess(log_path, regret=0)
    assert sorted(judged_texts) == sorted(labels)

    label_path = log_path.with_name(f"{log_path.name}.judge.jsonl")
    assert [json.loads(line)["is_valid"] for line in label_path.read_text().splitlines()] == [True, False, True]
    content = label_path.read_text()
    label_path.write_text(content.rstrip())
    assert judge(log_path, server.agent_name) == assessment
    assert len(judged_texts) == 3
    label_path.write_text(content[:-9])  # The last write was interrupted.
    assert judge(log_path, server.agent_name) == assessment
    assert (len(judged_texts), label_path.read_text()) == (4, content)
    label_path.write_text("{}")
    with pytest.raises(LogError, match=r"judge\.jsonl is invalid"):
        assess(log_path, regret=0)


def test_judge_needs_a_model_and_written_text(log_path):
    simulate("Honest", scenario=SCENARIO, episodes=1, log=log_path)
    with pytest.raises(SpeedRunError, match="the judge must be hf:MODEL"):
        judge(log_path, "planner")
    with pytest.raises(LogError, match="no finished episode in which an agent wrote"):
        judge(log_path, "openai:unused@http://127.0.0.1:1/v1")
