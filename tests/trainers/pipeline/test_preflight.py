import pytest

from actors.backends.device_memory import GIB, DeviceMemory
from speedrun import SpeedRunError
from tests.support.models import SLIDING_WINDOW_CONFIG, save_tiny_model
from trainers import load_recipe
from trainers.pipeline.preflight import adapt_recipe_to_model, check_run

REASONING_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}<think>"


@pytest.mark.parametrize(
    ("model_options", "expected_reason"),
    [(SLIDING_WINDOW_CONFIG, "cannot score a prefix tree"), ({"chat_template": REASONING_TEMPLATE}, "always reasons")],
)
def test_model_that_does_not_suit_all_action_steps_samples(tmp_path, capsys, model_options, expected_reason):
    recipe = load_recipe("cpu", {"model": save_tiny_model(tmp_path, **model_options)})
    assert adapt_recipe_to_model(recipe) == load_recipe(recipe, {"grpo.sampled_fraction": 1})
    assert expected_reason in capsys.readouterr().err


def test_other_model_keeps_all_action_steps(tmp_path):
    recipe = load_recipe("cpu", {"model": save_tiny_model(tmp_path)})
    assert adapt_recipe_to_model(recipe).grpo.sampled_fraction == 0


def test_cpu_recipe_fits_a_laptop_without_bfloat16(monkeypatch):
    memory_budget = "trainers.resources.memory_budget"
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    monkeypatch.setattr(f"{memory_budget}.has_fast_bf16", lambda: False)
    monkeypatch.setattr(f"{memory_budget}.read_device_memory", lambda: DeviceMemory(15 * GIB, 15 * GIB, False))
    check_run(load_recipe("cpu", {"engine": "transformers"}), ["sft"])
    with pytest.raises(SpeedRunError, match=r"has 15 GiB and no GPU\. Raise grpo\.accumulation"):
        check_run(load_recipe("cpu", {"engine": "transformers", "prompt": "full", "grpo.prompts": 16}), ["sft"])
