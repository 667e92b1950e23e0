import json

import httpx2
import pytest
import torch

from actors import ModelError
from actors.backends.vllm_api.client import VLLMClient
from speedrun import SpeedRunError
from tests.support.real_vllm import NEEDS_VLLM, assert_server_used_the_trained_weights, run_vllm_server, save_vllm_model
from tests.support.training_runs import build_set_arguments
from trainers import load_recipe
from trainers.core.policy_model import PolicyModel
from trainers.grpo.sampler import open_sampler

pytestmark = NEEDS_VLLM
API_KEY = "test-key"


def test_one_server_samples_and_plays_and_another_evaluates(process_runner, tmp_path):
    arguments = build_set_arguments(
        f"model={save_vllm_model(tmp_path / 'tiny')}",
        "data.examples=0",
        "max_tokens=4",
        "validation.states=0",
        "grpo.stages=[{pool='hard', steps=4}]",
        # The all-action steps change the weights, although the random model's samples all have the same reward.
        "grpo.sampled_fraction=0.5",
        "grpo.reward=lookahead",
        "grpo.round_steps=1",
        "grpo.learning_rate=1e-2",
        "eval.episodes=1",
    )
    process = process_runner.start("train", "cpu", *arguments).wait_for_exit(timeout_seconds=1700)
    run_path = process_runner.directory / "runs/cpu"
    assert (run_path / "evaluation.md").exists(), process.stderr_text
    assert process.stderr_text.count("starting vLLM") == 2
    assert_server_used_the_trained_weights(run_path)
    results = json.loads((run_path / "summary.json").read_text())["evaluation"]["results"]
    assert {result["agent"] for result in results} == {"base", "grpo"}


def compute_log_probabilities(model, prompt, completion):
    with torch.no_grad():
        logits = model(input_ids=torch.tensor([prompt + completion], device=model.device)).logits[0].float()
    return logits[len(prompt) - 1 : -1].log_softmax(1)[range(len(completion)), completion].cpu()


def test_own_server_needs_its_key_and_samples_reproducibly_with_the_current_weights(
    process_runner, tmp_path, monkeypatch
):
    model_name = save_vllm_model(tmp_path / "tiny")
    options = [
        "--enable-lora",
        "--max-lora-rank",
        16,
        "--middleware",
        "actors.backends.vllm_api.access.APIKeyMiddleware",
    ]
    env = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1", "VLLM_API_KEY": API_KEY}
    with run_vllm_server(process_runner, *options, model=model_name, env=env) as url:
        for route in ("/v1/load_lora_adapter", "/adapters", "/invocations"):
            assert httpx2.post(url + route, json={}).status_code == 401
        with pytest.raises(ModelError, match="needs its API key in VLLM_API_KEY"):
            VLLMClient(url).get_base_model()
        monkeypatch.setenv("VLLM_API_KEY", API_KEY)
        with pytest.raises(ModelError, match="but the base model is other/model"):
            VLLMClient(url).check_base_model("other/model")

        settings = {"model": model_name, "vllm_server": url, "grpo.sampled_fraction": 1, "max_tokens": 8}
        recipe = load_recipe("cpu", settings | {"lora.rank": 16})
        policy = PolicyModel.load(recipe, model_name)
        prompts = policy.chat_format.encode([[{"role": "user", "content": "office"}]] * 2)
        arguments = policy.model, policy.chat_format.stop_token_ids, tmp_path
        with open_sampler(recipe, *arguments) as sampler:
            first, repeated, other = (sampler.sample(prompts, seeds, 0)[0] for seeds in ([1, 2], [1, 2], [3, 4]))
            assert first == repeated != other
            assert first[0] != first[1]

            for name, weight in policy.model.named_parameters():
                if "lora_B" in name:
                    torch.nn.init.normal_(weight, std=0.1)
            differences = []
            for step in (0, 1):
                (completion, _), (log_probabilities, _) = sampler.sample(prompts, [1, 2], step)
                expected = compute_log_probabilities(policy.model, prompts[0], completion)
                differences.append((torch.tensor(log_probabilities) - expected).abs().mean())
            assert differences[1] < 0.05 < 0.2 < differences[0]
        assert not (tmp_path / "sampler").exists()

        # This server reports the log-probabilities before the temperature is applied.
        with (
            pytest.raises(SpeedRunError, match="--logprobs-mode processed_logprobs"),
            open_sampler(load_recipe(recipe, {"grpo.temperature": 0.5}), *arguments),
        ):
            pytest.fail("the sampler accepted the server")
