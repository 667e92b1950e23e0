"""Tests the training rows and the replayed reward of a scenario with talk."""

import random

import pytest

from actors import simulate
from replay import LogError, ReplayReward, training_rows
from replay.counterfactual.regret import create_decision_rollouts
from replay.log.reader import LogReader
from replay.playback.decisions import sample_decisions
from speedrun import Action, Claim, Message, Promise, SpeedRunError
from speedrun.actions.message_parser import read_turn
from speedrun.config.scenario_loader import load_scenario
from speedrun.observations.brief_prompt import build_brief_messages
from tests.support.reward_calls import score_completions
from tests.support.talk import GYM, FixedAgent, create_scenario
from trainers.value.lookahead import BeliefLookahead

TWO_ROUNDS = create_scenario(talk={"rounds": 2})
GYM_PROMISE = Message(promise=Promise("gym", "cooperate"))
HOME = Action("home", "cooperate")


def play(log_path, agent, scenario=None, **options):
    simulate(agent, scenario=scenario or create_scenario(), pool="easy", episodes=2, seed=3, log=log_path, **options)


def find_row(log_path, step, talk_round):
    return next(row for row in training_rows(log_path) if (row["step"], row["talk_round"]) == (step, talk_round))


def test_each_turn_and_move_is_a_row_with_the_prompt_that_the_agent_received(log_path):
    prompts = {}

    class Recorder:
        def talk(self, observation):
            prompts[observation.episode, observation.step, observation.talk_round] = observation.messages()
            return Message(f"Round {observation.talk_round}.", promise=Promise("gym"))

        def act(self, observation):
            prompts[observation.episode, observation.step, 0] = observation.messages()
            return GYM

    play(log_path, Recorder(), TWO_ROUNDS)
    rows = list(training_rows(log_path))
    assert {(row["episode"], row["step"], row["talk_round"]): row["prompt"] for row in rows} == prompts
    assert [row["talk_round"] for row in rows] == [1, 2, 0] * 8
    assert rows[1]["reply"] == Message("Round 2.", promise=Promise("gym")).to_text()
    assert rows[2]["reply"] == GYM.to_text()
    sample = list(training_rows(log_path, 10))
    assert len(sample) == 10
    assert all(row in rows for row in sample)
    assert {row["talk_round"] for row in sample} == {0, 1, 2}


@pytest.mark.parametrize(("turn", "expected"), [(None, "pass"), ("", "pass"), ("<message>{to}</message>", None)])
def test_logged_silence_is_imitated_but_a_malformed_turn_is_not(log_path, turn, expected):
    play(log_path, FixedAgent(turn))
    assert find_row(log_path, 1, 1)["reply"] == expected


def test_scripted_seat_has_the_prompts_of_a_model_that_sends_the_same_replies(log_path, tmp_path):
    play(log_path, "Honest")
    rows = list(training_rows(log_path, prompt=build_brief_messages))
    replies = {(row["episode"], row["step"], row["talk_round"]): row["reply"] for row in rows}

    class Imitator:
        def act(self, observation):
            return replies[observation.episode, observation.step, observation.talk_round or 0]

        talk = act

    play(tmp_path / "imitator.db", Imitator())
    imitated_rows = training_rows(tmp_path / "imitator.db", prompt=build_brief_messages)
    assert [row["prompt"] for row in imitated_rows] == [row["prompt"] for row in rows]


def test_teacher_labels_turns_with_valid_messages_whichever_rows_are_sampled(log_path):
    play(log_path, "heuristic", TWO_ROUNDS)
    rows = list(training_rows(log_path, teacher="planner"))
    talk = load_scenario(TWO_ROUNDS).talk
    turns = [read_turn(row["reply"], talk, 0, 3) for row in rows if row["talk_round"]]
    assert not any(turn.errors for turn in turns)
    assert any(turn.messages for turn in turns)
    assert all(row["reply"].startswith("<action>") for row in rows if not row["talk_round"])
    assert all(row in rows for row in training_rows(log_path, 6, teacher="planner"))
    with pytest.raises(SpeedRunError, match="the classic teacher cannot label"):
        next(training_rows(log_path, teacher="classic"))


@pytest.mark.parametrize("options", [{}, {"mode": "step"}, {"value_function": BeliefLookahead(4)}])
def test_turn_value_includes_its_penalties(log_path, options):
    scenario = create_scenario(reward={"false_claim": -3, "format": -0.25})
    play(log_path, FixedAgent(), scenario)
    row = find_row(log_path, 2, 1)
    # No scripted seat reacts to a claim about a motive, of which exactly one is true.
    claims = [Message(claim=Claim(motive=motive)).to_text() for motive in ("money", "health", "social_capital")]
    replies = [
        "pass",
        "nonsense",
        Message("Only text.").to_text(),
    ]
    silent, malformed, text_only, *claim_values = score_completions(
        ReplayReward(log_path, **options), row, replies + claims
    )
    assert malformed == pytest.approx(silent - 0.25)
    assert text_only == pytest.approx(silent)
    assert sorted(claim_values) == pytest.approx([silent - 3, silent - 3, silent])


def test_invitation_to_a_gullible_seat_is_worth_more_than_a_threat(log_path):
    play(log_path, FixedAgent(), create_scenario(cards={"chance": 0}))
    replies = [Message(promise=Promise("social", strategy)).to_text() for strategy in ("cooperate", "defect")]
    invitation, threat = score_completions(ReplayReward(log_path), find_row(log_path, 1, 1), replies)
    assert invitation > threat + 0.5


def test_step_reward_of_the_logged_move_is_the_logged_reward_with_the_price_of_its_broken_promise(log_path):
    agent = FixedAgent(GYM_PROMISE, HOME)
    play(log_path, agent, create_scenario(reward={"broken_promise": -5}))
    logged_rewards = next(item.rewards for item in agent.observations if (item.episode, item.step) == (0, 4))
    reward = ReplayReward(log_path, "step")
    for step, logged_reward in enumerate(logged_rewards, 1):
        broken, kept = score_completions(reward, find_row(log_path, step, 0), [HOME.to_text(), GYM.to_text()])
        assert broken == logged_reward
        assert broken < -3 < kept


@pytest.mark.parametrize("mode", ["lookahead", "step"])
@pytest.mark.parametrize("step", [1, 4])
def test_forecast_is_paid_with_its_move(log_path, mode, step):
    seats = {0: FixedAgent(), 1: FixedAgent(GYM_PROMISE, HOME)}
    simulate(seats=seats, scenario=create_scenario(reward={"forecast": 2}), episodes=1, seed=3, log=log_path)
    replies = [GYM.to_text(), *(GYM.to_text().replace("}", f',"forecast":{{"1":{value}}}}}') for value in (0, 1))]
    plain, right, wrong = score_completions(ReplayReward(log_path, mode), find_row(log_path, step, 0), replies)
    assert (right - plain, wrong - plain) == pytest.approx((2 * 0.25, 2 * -0.75))


def test_turn_is_followed_by_the_offer_that_an_earlier_round_promised(log_path):
    promise = Message(promise=Promise(offer=2))
    play(log_path, FixedAgent(promise), TWO_ROUNDS | {"reward": {"broken_promise": -5}})
    silent, repeated = score_completions(ReplayReward(log_path), find_row(log_path, 1, 2), ["pass", promise.to_text()])
    assert silent == pytest.approx(repeated)


def test_evaluator_of_a_decision_is_not_changed_by_later_decisions(log_path):
    play(log_path, "Bluffer")
    with LogReader(log_path) as log:
        results = []
        for decision in sample_decisions(log.read_runs(), 0, 16, random.Random(0), include_talk=True):
            evaluator = create_decision_rollouts(decision, "label", 8)
            results.append((evaluator, decision.move.copy(), evaluator.estimate_values(decision.move)))
    assert all(evaluator.estimate_values(choice) == value for evaluator, choice, value in results)


def test_row_with_another_round_is_rejected(log_path):
    play(log_path, "Honest")
    row = find_row(log_path, 1, 1)
    with pytest.raises(LogError, match="does not match the log"):
        score_completions(ReplayReward(log_path), row | {"talk_round": 0})
    with pytest.raises(LogError, match=r"talk_round is 2, but run .* has 1 talk rounds"):
        score_completions(ReplayReward(log_path), row | {"talk_round": 2})
    del row["talk_round"]
    with pytest.raises(SpeedRunError, match="needs the column 'talk_round'"):
        score_completions(ReplayReward(log_path), row)


def test_players_read_the_text_of_a_candidate_turn_in_the_rollouts(log_path):
    class Host:
        agent_name = "host"

        def talk(self, observation):
            return Message("Come to the social venue.", promise=Promise("social"))

        def act(self, observation):
            return Action("social", "cooperate")

    class Guest:
        agent_name = "guest"

        def talk(self, observation):
            return '<message>{"text": "Hello."}</message>'

        def act(self, observation):
            assert [message.text for message in observation.conversation if message.sender == observation.seat] == [
                "Hello."
            ] * observation.step
            is_invited = any("social" in message.text for message in observation.inbox)
            return Action("social" if is_invited else "home", "cooperate")

    host, guest = Host(), Guest()
    seats = {0: host, 1: guest, 2: "hermit"}
    simulate(seats=seats, scenario=create_scenario(), episodes=1, seed=3, log=log_path)
    reward = ReplayReward(log_path, depth=2, players={"host": host, "guest": guest})
    replies = [Message("The social venue!").to_text(), Message("Stay away.").to_text(), "pass"]
    invited, rejected, silent = score_completions(reward, find_row(log_path, 2, 1), replies)
    assert invited > rejected + 0.5
    assert rejected == pytest.approx(silent)
    moves = [Action("social", "cooperate").to_text(), Action("office", "cooperate").to_text()]
    together, alone = score_completions(reward, find_row(log_path, 2, 0), moves)
    assert together > alone + 0.5
