"""Tests the `hf:` agent in runs and evaluations."""

import re
import weakref

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from actors import ModelError, evaluate, simulate
from actors.backends.chat_template import ChatFormat
from replay import training_rows, verify
from tests.support.logs import export_jsonl, read_events, read_rows
from tests.support.models import SMOL, save_tiny_model
from tests.support.talk import create_scenario


def save_adapter(base_path, directory, seed):
    """Save a LoRA adapter whose weights and rank depend on `seed`, and return its agent name."""
    torch.manual_seed(seed)
    lora_config = LoraConfig(r=2 + seed, target_modules="all-linear", init_lora_weights=False)
    get_peft_model(AutoModelForCausalLM.from_pretrained(base_path), lora_config).save_pretrained(directory)
    return f"hf:{directory}"


def track_model_loads(monkeypatch):
    """Return a list that receives, at each load of a model, the number of earlier models still in memory."""
    load_model = AutoModelForCausalLM.from_pretrained
    live_models = weakref.WeakSet()
    live_counts = []

    def load_and_track(*arguments, **options):
        live_counts.append(len(live_models))
        model = load_model(*arguments, **options)
        live_models.add(model)
        return model

    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", load_and_track)
    return live_counts


def test_pretrained_model_is_logged_with_its_revision_and_token_counts(log_path):
    summary = simulate(f"hf:{SMOL}", scenario={"steps": 2}, episodes=2, seed=1, model={"max_tokens": 8}, log=log_path)
    details = read_events(log_path)[0].seats[0].details
    assert re.fullmatch("[0-9a-f]{40}", details["revision"])
    assert details["max_tokens"] == 8
    chat_format = ChatFormat(AutoTokenizer.from_pretrained(SMOL), thinking=False)
    prompts = chat_format.encode([row["prompt"] for row in training_rows(log_path)])
    assert summary.seats[0].prompt_tokens == sum(map(len, prompts))
    assert (summary.seats[0].cut_off, summary.seats[0].invalid) == (4, 0)
    assert verify(log_path).runs == [summary]
    assert all(row["reply"] for row in read_rows(log_path, seat=0))


def test_samples_depend_on_the_seed_and_not_on_the_batch_size(tmp_path, monkeypatch):
    agent = f"hf:{save_tiny_model(tmp_path / 'tiny')}"
    # A CPU without bfloat16 selects float32. In bfloat16, rounding depends on the shape of the batch.
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: False)

    def export_run(log_name, temperature, **options):
        model_options = {"temperature": temperature, "max_tokens": 3}
        log_path = tmp_path / log_name
        simulate(agent, scenario={"steps": 2}, episodes=3, seed=1, model=model_options, log=log_path, **options)
        return export_jsonl(log_path)

    expected = export_run("batched.db", 0.5)
    assert export_run("unbatched.db", 0.5, batch=1) == expected
    assert export_run("greedy.db", 0) != expected


def test_model_plays_in_a_subprocess(tmp_path, log_path):
    agent = f"hf:{save_tiny_model(tmp_path / 'tiny')}"
    summary = simulate(agent, scenario={"steps": 2}, episodes=1, transport="ipc", model={"max_tokens": 2}, log=log_path)
    assert summary.seats[0].completion_tokens == 4


@pytest.mark.parametrize(
    ("relative_path", "expected_message"),
    [("missing", "model directory .*missing does not exist"), ("", "neither config.json")],
)
def test_missing_model_raises_an_error_that_names_the_cause(tmp_path, log_path, relative_path, expected_message):
    with pytest.raises(ModelError, match=expected_message):
        simulate(f"hf:{tmp_path / relative_path}", log=log_path)


def test_token_limit_that_exceeds_the_context_length_is_an_error(tmp_path, log_path):
    agent = f"hf:{save_tiny_model(tmp_path / 'tiny')}"
    with pytest.raises(ModelError, match="max_tokens=32768 exceed the model's context length of 32768"):
        simulate(agent, episodes=1, model={"max_tokens": 32_768}, log=log_path)


def test_evaluation_releases_each_model_before_it_loads_the_next(tmp_path, log_path, monkeypatch):
    agents = [f"hf:{save_tiny_model(tmp_path / name)}" for name in ("a", "b")]
    live_counts = track_model_loads(monkeypatch)
    options = {"scenario": {"steps": 1}, "pools": "easy,hard", "episodes": 1, "regret": 1}
    results = evaluate(agents, **options, model={"max_tokens": 2}, log=log_path).results
    assert live_counts == [0, 0]
    assert [(result.agent, result.cut_off_rate) for result in results[::3]] == [("hf:a", 1), ("hf:b", 1)]


def test_seats_share_one_base_model_and_each_uses_its_own_adapter(tmp_path, monkeypatch):
    def create_agents(directory, base_paths):
        first_adapter = save_adapter(base_paths[0], directory / "first", seed=1)
        second_adapter = save_adapter(base_paths[2], directory / "second", seed=2)
        return [first_adapter, f"hf:{base_paths[1]}", second_adapter]

    def play_run(log_name, agents):
        """Return the exported rows without the agents' names, which contain paths."""
        log_path = tmp_path / log_name
        options = {"scenario": {"steps": 2}, "episodes": 2, "seed": 1, "model": {"max_tokens": 6}}
        simulate(seats=dict(enumerate(agents)), log=log_path, **options)
        return [row | {"agent": None} for row in read_rows(log_path)]

    base_paths = [save_tiny_model(tmp_path / f"base{index}") for index in range(4)]  # Their weights are equal.
    shared_agents = create_agents(tmp_path / "shared", [base_paths[0]] * 3)
    separate_agents = create_agents(tmp_path / "separate", base_paths[1:])
    live_counts = track_model_loads(monkeypatch)
    shared_rows = play_run("shared.db", shared_agents)
    assert len(live_counts) == 1
    assert play_run("separate.db", separate_agents) == shared_rows
    assert len(live_counts) == 4
    base_rows = play_run("base.db", [shared_agents[1]] * 3)
    # The first three rows are the three seats at step 1 of episode 0.
    is_base_reply = [shared_rows[seat]["reply"] == base_rows[seat]["reply"] for seat in range(3)]
    assert is_base_reply == [False, True, False]


def test_pretrained_model_replies_in_each_talk_round(log_path):
    model = {"max_tokens": 4, "prompt": "brief"}
    summary = simulate(f"hf:{SMOL}", scenario=create_scenario(steps=1), episodes=1, seed=1, model=model, log=log_path)
    (row,) = read_rows(log_path, seat=0)
    assert row["talk_replies"][0]
    assert summary.seats[0].completion_tokens == 8
