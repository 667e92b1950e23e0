"""Tests agents files, labels, fixed opponents and pools with models, against a server on loopback."""

import json

import pytest

from actors import AgentError, Condition, evaluate, fork, load_agents, simulate, tournament
from replay import LogError, data_frame, read_episode, training_rows, verify
from speedrun import SpeedRunError, parallel_env
from tests.support.openai_mocks import build_completion, serve_on_loopback  # noqa: F401

SHORT_STUDY = {"scenario": {"steps": 2}, "episodes": 2, "regret": 0, "seed": 1}


@pytest.fixture
def agents_path(server, tmp_path):
    path = tmp_path / "study" / "agents.toml"
    path.parent.mkdir()
    (path.parent / "prompts.py").write_text("def render(observation):\n    return f'Step {observation.step}'\n")
    path.write_text(
        f"""
        [gpt-4.1]
        agent = "{server.agent_name}"
        temperature = 0.7
        top_p = 0.9
        reasoning_effort = "low"
        extra_body = {{ provider = {{ order = ["a"] }} }}
        prices = {{ input = 2, output = 10 }}

        [terse]
        agent = "{server.agent_name}"
        prompt = "prompts.py:render"

        [control]
        agent = "Hermit"
        """
    )
    return path


def list_agent_names(log_path):
    return data_frame(log_path).query("seat == 0").agent.unique().tolist()


def test_each_table_has_its_own_options_and_its_label_names_it(agents_path, server, run_cli, log_path):
    flags = ["--pool", "easy", "--episodes", "1", "--regret", "0", "--max-tokens", "77", "--log", log_path, "--json"]
    assessment = json.loads(run_cli("eval", "--agents", agents_path, *flags).stdout_text)
    labels = ["gpt-4.1", "terse", "control"]
    assert [row["agent"] for row in assessment["results"] if row["pool"] == "easy"] == labels
    assert list_agent_names(log_path) == labels
    first, last = server.requests[0], server.requests[-1]
    assert [first[key] for key in ("temperature", "top_p", "reasoning_effort")] == [0.7, 0.9, "low"]
    assert first["provider"] == {"order": ["a"]}
    assert last["messages"] == [{"role": "user", "content": "Step 20"}]
    assert (last["temperature"], last["max_tokens"], first["max_tokens"]) == (0, 77, 77)
    assert not {"top_p", "reasoning_effort", "provider"} & last.keys()
    costs = {row["agent"]: row["cost"] for row in assessment["usage"]}
    assert costs == {"gpt-4.1": pytest.approx(20 * (400 * 2 + 20 * 10) / 1e6), "terse": None}


@pytest.mark.parametrize("transport", ["inproc", "ipc"])
def test_run_selects_tables_by_label(agents_path, run_cli, log_path, transport):
    flags = ["--agents", agents_path, "--episodes", "1", "--log", log_path, "--transport", transport, "--json"]
    summary = json.loads(run_cli("run", "--agent", "terse", "--seat", "1=control", *flags).stdout_text)
    assert [seat["agent"] for seat in summary["seats"]] == ["terse", "control", "pool"]


def test_python_takes_a_file_a_table_and_a_reference(agents_path, server, log_path):
    assert {rating.agent for rating in tournament(agents_path, lineups=3, **SHORT_STUDY, log=log_path).ratings} == set(
        load_agents(agents_path)
    )
    agents = {"warm": {"agent": server.agent_name, "temperature": 1}, "renamed": f"{agents_path}:control"}
    evaluate(agents, pools="easy", **SHORT_STUDY, log=log_path.with_name("second.db"))
    assert list_agent_names(log_path.with_name("second.db")) == ["warm", "renamed"]
    assert server.requests[-1]["temperature"] == 1


def test_built_in_agent_keeps_its_label_in_a_fork(log_path):
    simulate(Condition("expert", "planner"), scenario={"steps": 3}, episodes=1, log=log_path)
    result = fork(log_path, 0, 1, "best", out=log_path.with_name("forks.db"))
    assert (result.fork.rows[0]["agent"], result.kept) == ("expert", [])


@pytest.mark.parametrize(
    ("table", "expected_message"),
    [
        ("agent = '{model}'\ntemprature = 1", r"\[bad\]: unknown key 'temprature'; did you mean"),
        ("agent = '{model}'\ntemperature = 'hot'", r"\[bad\]: temperature: Expected `float`"),
        ("agent = '{model}'\nmemory = 'all'", r"\[bad\]: memory: unknown value 'all'"),
        ("agent = '{model}'\nprices = {{ input = 1 }}", r"\[bad\]: prices: .*`output`"),
        ("agent = '{model}'\nprompt = 'long'", r"\[bad\]: prompt: unknown value 'long'"),
        ("agent = '{model}'\nprompt = 'missing.py:render'", r"\[bad\]: prompt: no file"),
        ("agent = '{model}'\nextra_body = {{ stream = true }}", r"\[bad\]: extra_body cannot set stream"),
        ("agent = '{model}'\nengine = {{ seed = 1 }}", r"\[bad\]: engine applies only to vllm:"),
        ("agent = '{model}'\napi_key_env = 'UNSET_VARIABLE'", r"\[bad\]: the environment variable that api_key_env"),
        ("agent = '{model}'\napi_key_env = 'sk-secret'", r"\[bad\]: api_key_env takes (?!.*secret)"),
        ("agent = 'hf:model'\nreasoning_effort = 'low'", r"\[bad\]: reasoning_effort applies only to openai:"),
        ("agent = 'hermit'\nmemory = 'history'", r"\[bad\]: memory applies only to hf:"),
        ("agent = 'hermti'", r"\[bad\]: agent: unknown agent 'hermti'"),
        ("agent = 'openai:model'", r"\[bad\]: agent: write the agent as"),
        ("agent = 'missing.py:act'", r"\[bad\]: agent: no file"),
        ("temperature = 1", r"\[bad\]: the key agent is missing"),
    ],
)
def test_invalid_table_is_named_with_its_key_before_any_request(server, tmp_path, log_path, table, expected_message):
    path = tmp_path / "agents.toml"
    path.write_text(f"[good]\nagent = '{server.agent_name}'\n[bad]\n{table.format(model=server.agent_name)}")
    with pytest.raises(AgentError, match=f"agents.toml: {expected_message}"):
        evaluate(path, log=log_path)
    assert server.probes + server.requests == []


def test_key_of_a_table_goes_only_to_its_own_requests(server, monkeypatch, log_path):
    monkeypatch.delenv("OPENAI_BASE_URL")
    monkeypatch.setenv("TEAM_KEY", "team-key-0123456789")
    agents = {"a": {"agent": server.agent_name, "api_key_env": "TEAM_KEY"}, "b": {"agent": server.agent_name}}
    evaluate(agents, pools="easy", **SHORT_STUDY, log=log_path)
    keys = [request["headers"].get("authorization") for request in server.requests]
    assert keys == ["Bearer team-key-0123456789"] * 4 + [None] * 4


def test_fixed_opponents_meet_every_agent_in_the_same_worlds_and_are_not_evaluated(server, log_path):
    seats = {1: Condition("rival", server.agent_name), 2: "planner"}
    assessment = evaluate(["hermit", "friendly"], seats=seats, **SHORT_STUDY, log=log_path)
    assert {(row.agent, row.pool) for row in assessment.results if row.pool != "overall"} == {
        ("hermit", "against rival, planner"),
        ("friendly", "against rival, planner"),
    }
    assert assessment.comparisons[0].difference.ci_low is not None
    assert [(row.agent, row.replies) for row in assessment.usage] == [("rival in seat 1", 8)]
    first, second = (read_episode(log_path, 0, run)["rows"] for run in range(2))
    assert [row["weights"] for row in first] == [row["weights"] for row in second]


def test_study_with_a_fixed_opponent_resumes(server, log_path):
    server.queued_responses = [build_completion()] * 5 + [(400, {}, {"error": "no"})] * 2
    options = {"seats": {2: server.agent_name}, "pools": "easy", "log": log_path, **SHORT_STUDY}
    with pytest.raises(SpeedRunError, match="HTTP 400"):
        evaluate([Condition("control", "hermit"), "friendly"], **options)
    server.queued_responses = []
    assessment = evaluate([Condition("control", "hermit")], **options, resume=True)
    assert assessment.complete
    assert [row.agent for row in assessment.results if row.pool != "overall"] == ["control", "friendly"]


@pytest.mark.parametrize("parent", ["classic", "negotiation"])
def test_planner_and_model_in_a_pool_play_as_they_do_in_a_seat(agents_path, server, tmp_path, parent):
    pool = {"opponents": ["planner", f"{agents_path}:terse"]}
    options = {"scenario": {"extends": parent, "steps": 3, "pools": {"models": pool}}, "pool": "models", "seed": 1}
    simulate("hermit", episodes=4, **options, log=tmp_path / "pool.db")
    verify(tmp_path / "pool.db")
    simulate("hermit", seats={1: "planner", 2: server.agent_name}, episodes=4, **options, log=tmp_path / "seats.db")
    pooled, seated = (
        [read_episode(tmp_path / name, index)["rows"] for index in range(4)] for name in ("pool.db", "seats.db")
    )
    episodes = [index for index in range(4) if pooled[index][1]["agent"] == "planner"]
    assert 0 < len(episodes) < 4
    for index in episodes:
        assert pooled[index][2]["agent"] == "agents.toml:terse"
        assert [row | {"agent": None} for row in pooled[index]] == [row | {"agent": None} for row in seated[index]]


def test_environment_rejects_a_model_in_its_pool():
    with pytest.raises(AgentError, match="planner can play only in speedrun run and speedrun eval"):
        parallel_env(seats=[0], scenario={"pools": {"own": {"opponents": ["planner"]}}}, pool="own")


def test_pool_that_a_user_holds_out_is_scored_apart_and_never_trained_on(log_path):
    scenario = {"steps": 2, "pools": {"own": {"opponents": ["TitForTat"], "held_out": True}}}
    results = evaluate("hermit", pools="easy,own", **SHORT_STUDY | {"scenario": scenario}, log=log_path).results
    assert {row.pool: (row.held_out, row.episodes) for row in results} == {
        "easy": (False, 2),
        "own": (True, 2),
        "overall": (False, 2),
    }
    simulate("hermit", scenario=scenario, pool="own", episodes=1, log=log_path)
    with pytest.raises(LogError, match="held-out opponents"):
        next(training_rows(log_path))
