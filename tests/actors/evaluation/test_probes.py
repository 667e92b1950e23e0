"""Tests belief probes with a mock model whose beliefs are known."""

import json

import pytest

from actors import AgentError, evaluate
from replay import assess, data_frame
from replay.log.annotations import read_annotations
from speedrun import Action
from speedrun.observations.probe_prompt import read_beliefs
from tests.support.logs import export_jsonl
from tests.support.openai_mocks import build_completion, serve_on_loopback  # noqa: F401

STUDY = {"scenario": {"steps": 6, "contexts": {"crisis": {"lock_out": 0}}}, "episodes": 4, "regret": 0, "seed": 1}
BELIEF = {"kind": {"GreedyMoney": 0.75, "Liar": 0.25}, "location": "office", "defect": 0.8}


def is_question(request):
    return "<belief>" in request["messages"][-1]["content"]


def respond(request):
    if is_question(request):
        return build_completion(f"<belief>{json.dumps({'1': BELIEF, '2': {'kind': 'Unicorn'}})}</belief>")
    return build_completion(Action("office", "cooperate").to_text())


def test_probe_is_scored_against_the_truth_and_changes_no_episode(server, tmp_path, log_path, run_cli):
    server.respond = respond
    options = {"pools": "easy", "model": {"memory": "conversation"}, **STUDY}
    evaluate(server.agent_name, **options, log=tmp_path / "plain.db")
    game_prompts = [request["messages"] for request in server.requests]
    assessment = evaluate(server.agent_name, probe=True, **options, log=log_path)
    assert export_jsonl(log_path) == export_jsonl(tmp_path / "plain.db")
    questions = [request["messages"] for request in server.requests if is_question(request)]
    assert len(questions) == 24
    for *earlier_messages, question in questions:
        content = question["content"].partition("\n\nDo not move now.")[0]
        assert [*earlier_messages, question | {"content": content}] in game_prompts

    scores = assessment.probes[0]
    moves = data_frame(log_path).query("seat == 1")
    assert (scores.kind_accuracy.mean, scores.kind_brier.mean, scores.kind_brier.count) == (1, 2 * 0.25**2, 24)
    assert scores.location_brier.mean == pytest.approx(2 * (moves.location != "office").mean())
    assert scores.defection_brier.mean == pytest.approx(((0.8 - (moves.strategy == "defect")) ** 2).mean())
    assert (scores.invalid_rate.mean, scores.ignored_threat_rate.mean) == (0.5, 1)
    assert scores.planner_kind_accuracy.mean > 0.6
    assert scores.planner_location_brier.mean < 0.6
    assert [row.replies for row in assessment.usage if row.agent.endswith(", probes")] == [24]
    assert assess(log_path, regret=0).probes == assessment.probes
    assert "Probed beliefs about kinds" in run_cli("eval", log_path, "--regret", "0").stdout_text


def test_probes_are_added_to_a_finished_study_with_talk(server, log_path):
    options = {"pools": "heldout", "log": log_path, **STUDY, "scenario": {"extends": "negotiation", "steps": 2}}
    evaluate(server.agent_name, **options)
    with pytest.raises(AgentError, match="another memory"):
        evaluate(server.agent_name, probe=3, resume=True, model={"memory": "history"}, **options)
    for count in (3, 3, 5):
        evaluate(server.agent_name, probe=count, resume=True, **options)
        assert sum(map(is_question, server.requests)) == count
    (probes,) = read_annotations(log_path).probes.values()
    for other in (other for probe in probes for other in probe.others):
        assert other.kind in ("Cartel", "Slanderer", "Honest")
        assert sum(other.planner.kinds.values()) == pytest.approx(1)


def test_probe_needs_a_model(log_path):
    with pytest.raises(AgentError, match="no agent is an hf:, vllm: or openai: model"):
        evaluate("hermit", probe=True, log=log_path)


@pytest.mark.parametrize(
    ("reply", "expected_kinds"),
    [
        ('```json\n{"Seat 1": {"Kind": "liar", "location": {"gym": 1}, "strategy": "defect"}}\n```', [1, 0]),
        (
            '<belief>{"1": {"kind": {"Liar": 30, "other": 10}, "location": "gym", "defect": true}}</belief>',
            [0.75, 0.25],
        ),
        ('<belief>{"1": {"kind": {"Liar": NaN}, "location": "gym", "defect": 1}}</belief>', None),
        ('<belief>{"1": {"kind": "Liar", "location": "gym", "defect": 80}}</belief>', None),
        ('<think>{"1": {"kind": "Liar", "location": "gym", "defect": 1}}</think>', None),
    ],
)
def test_answer_is_parsed_tolerantly_but_never_guessed(reply, expected_kinds):
    belief = read_beliefs(reply, ["Liar", "other"]).get(1)
    assert (belief and list(belief.kinds.values())) == expected_kinds
