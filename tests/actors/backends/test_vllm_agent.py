"""Opt-in tests against a real vLLM. docs/reference/development.md describes how to run them."""

import os
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from actors import simulate
from actors.agents.loader import load_local_model
from actors.backends.model_source import HEAD_FILE
from actors.backends.weights import unload_agents
from replay import verify
from speedrun import SpeedRunError
from tests.support.logs import read_events, read_rows
from tests.support.models import SMOL
from tests.support.processes import wait_until
from tests.support.real_vllm import NEEDS_VLLM, VLLM_TIMEOUT_SECONDS, run_vllm_server, save_vllm_model

pytestmark = NEEDS_VLLM

# A prompt function that asserts that its process runs exactly one server.
SERVER_COUNT_PROMPT_SOURCE = """
import psutil


def render(observation):
    commands = [" ".join(child.cmdline()) for child in psutil.Process().children(recursive=True)]
    assert sum("vllm_api.supervisor" in command for command in commands) == 1
    return observation.messages()
"""


def save_adapter(directory, model_name, rank):
    torch.manual_seed(0)
    lora_config = LoraConfig(r=rank, lora_alpha=32, target_modules="all-linear", init_lora_weights=False)
    get_peft_model(AutoModelForCausalLM.from_pretrained(model_name), lora_config).save_pretrained(directory)
    return directory


@pytest.fixture
def model_name(tmp_path):
    return save_vllm_model(tmp_path / "tiny")


@pytest.fixture
def adapter_path(tmp_path, model_name):
    return save_adapter(tmp_path / "adapter", model_name, rank=4)


def list_server_processes(process_id):
    """Return the supervisors among the descendants of a process, and their descendants."""
    descendants = psutil.Process(process_id).children(recursive=True)
    supervisors = [child for child in descendants if is_running(child) and "vllm_api.supervisor" in child.cmdline()[-1]]
    return [process for supervisor in supervisors for process in (supervisor, *supervisor.children(recursive=True))]


def is_running(process):
    return process.is_running() and process.status() != psutil.STATUS_ZOMBIE


def run_command(process_runner, *arguments, step_count):
    """Run a command with `--json` in a scenario of `step_count` steps, and return the finished process."""
    (process_runner.directory / "short.toml").write_text(f"steps = {step_count}")
    process = process_runner.start(*arguments, "--scenario", "short.toml", "--json")
    return process.wait_for_exit(timeout_seconds=VLLM_TIMEOUT_SECONDS)


def play_and_read_replies(process_runner, agent, log_path):
    options = ["--episodes", 2, "--seed", 1, "--max-tokens", 32, "--log", log_path]
    seat = run_command(process_runner, "run", "--agent", agent, *options, step_count=2).read_json_output()["seats"][0]
    assert verify(log_path).episodes == 2
    assert seat["prompt_tokens"] > 4 * 400
    assert seat["completion_tokens"] > 4
    return [row["reply"] for row in read_rows(log_path, seat=0)]


def test_agents_share_one_engine_across_adapter_ranks_and_threads(model_name, adapter_path, tmp_path):
    log_paths = (tmp_path / f"{index}.db" for index in range(100))

    def play(agent, seed=1):
        log_path = next(log_paths)
        with ThreadPoolExecutor(1) as executor:
            executor.submit(simulate, agent, episodes=2, seed=seed, scenario={"steps": 1}, log=log_path).result()
        return [row["reply"] for row in read_rows(log_path, seat=0)]

    options = {"max_tokens": 12}
    adapter_agent = load_local_model(f"vllm:{adapter_path}", options)
    base_agent = load_local_model(f"vllm:{model_name}", options)
    adapter_replies, base_replies = play(adapter_agent), play(base_agent)
    assert adapter_replies != base_replies
    assert read_events(tmp_path / "0.db")[0].seats[0].details["base"] == model_name

    first_processes = list_server_processes(os.getpid())
    high_rank_agent = load_local_model(f"vllm:{save_adapter(tmp_path / 'large', model_name, rank=16)}", options)
    assert not any(map(is_running, first_processes))
    assert play(high_rank_agent) not in (adapter_replies, base_replies)
    assert play(adapter_agent) == adapter_replies

    sampling_agent = load_local_model(f"vllm:{model_name}", options | {"temperature": 2})
    assert play(sampling_agent) == play(sampling_agent) != play(sampling_agent, seed=2)
    verbose_agent = load_local_model(f"vllm:{model_name}", {"max_tokens": 2000})
    with pytest.raises(SpeedRunError, match="max_tokens=2000 exceed vLLM's context length of 2048"):
        play(verbose_agent)

    processes = list_server_processes(os.getpid())
    assert len(processes) >= 3
    unload_agents([adapter_agent, base_agent, high_rank_agent, sampling_agent, verbose_agent])
    wait_until(lambda: not any(map(is_running, processes)))


def test_model_is_asked_in_each_talk_round(model_name, log_path):
    scenario = {"extends": "negotiation", "steps": 2, "talk": {"rounds": 2}}
    options = {"prompt": "brief", "max_tokens": 4}
    summary = simulate(f"vllm:{model_name}", scenario=scenario, episodes=2, seed=1, model=options, log=log_path)
    rows = read_rows(log_path, seat=0)
    assert [len(list(filter(None, row["talk_replies"]))) for row in rows] == [2] * 4
    assert summary.seats[0].completion_tokens == 4 * 3 * 4


def test_invalid_engine_option_is_reported(model_name):
    with pytest.raises(SpeedRunError, match=f"vLLM exited with status 2 while it ran {model_name}"):
        load_local_model(f"vllm:{model_name}", {"engine": {"no_such_option": 1}})


def test_server_stops_if_its_parent_is_killed(process_runner, model_name):
    process = process_runner.start("run", "--agent", f"vllm:{model_name}")
    wait_until(lambda: len(list_server_processes(process.pid)) >= 3, VLLM_TIMEOUT_SECONDS)
    server_processes = list_server_processes(process.pid)
    process.kill()
    wait_until(lambda: not any(map(is_running, server_processes)), 60)


def test_seats_share_one_engine_and_an_opponent_head_extends_the_prompt(process_runner, model_name, adapter_path):
    save_file({"weight": torch.zeros(5, 64), "bias": torch.tensor([9.0, 0, 0, 0, 0])}, adapter_path / HEAD_FILE)
    seats = "--agent", f"vllm:{adapter_path}", "--seat", f"1=vllm:{model_name}", "--seat", f"2=vllm:{adapter_path}"
    process = run_command(process_runner, "run", *seats, "--episodes", 1, "--max-tokens", 8, step_count=1)
    head_seat, base_seat, _ = process.read_json_output()["seats"]
    assert process.stderr_text.count("starting vLLM") == 1
    assert head_seat["prompt_tokens"] > base_seat["prompt_tokens"] + 8


def test_evaluation_releases_each_engine_before_it_starts_the_next(process_runner, model_name, adapter_path):
    (process_runner.directory / "probe.py").write_text(SERVER_COUNT_PROMPT_SOURCE)
    agents = "--agent", f"vllm:{model_name}", "--agent", f"vllm:{adapter_path}"
    options = "--prompt", "probe.py:render", "--episodes", 1, "--pool", "easy", "--max-tokens", 8
    results = run_command(process_runner, "eval", *agents, *options, step_count=1).read_json_output()["results"]
    assert [result["completion_tokens"] > 0 for result in results] == [True] * 4


def test_openai_agent_plays_against_a_vllm_server(process_runner, log_path):
    with run_vllm_server(process_runner) as url:
        replies = play_and_read_replies(process_runner, f"openai:{SMOL}@{url}/v1", log_path)
    assert any("<action>" in reply for reply in replies)
