import re

import pytest

from speedrun import SpeedRunError
from tests.support.models import save_tiny_model
from trainers import load_recipe
from trainers.pipeline.preflight import check_run


@pytest.fixture
def check_recipe(tmp_path):
    """Return a function that checks a recipe with a vLLM server, to which the check does not connect."""
    model_name = save_tiny_model(tmp_path, max_position_embeddings=4096)
    settings = {"model": model_name, "vllm_server": "http://127.0.0.1:1", "scenario.steps": 2, "max_tokens": 40}
    return lambda overrides: check_run(load_recipe("cpu", settings | overrides), ["eval"])


def test_context_must_hold_the_longest_prompt_and_a_completion(check_recipe):
    with pytest.raises(SpeedRunError, match="context is 50, but a prompt has") as error:
        check_recipe({"context": 50})
    required_length = int(re.search(r"more than (\d+)", str(error.value))[1])
    check_recipe({"context": required_length})
    with pytest.raises(SpeedRunError, match=f"context is {required_length - 1}, but"):
        check_recipe({"context": required_length - 1})


def test_context_above_the_limit_of_the_model_is_rejected(check_recipe):
    with pytest.raises(SpeedRunError, match=r"context is 5000, but .* at most 4096"):
        check_recipe({"context": 5000})


def test_temperature_that_vllm_rejects_is_reported_before_training(check_recipe):
    with pytest.raises(SpeedRunError, match=r"grpo\.temperature is 3, but vLLM allows at most 2"):
        check_recipe({"grpo.temperature": 3, "grpo.sampled_fraction": 1})
