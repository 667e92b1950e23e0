import random

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

from actors.backends.prefix_tree import PrefixTreeBatch
from tests.support.models import save_tiny_model
from trainers import load_recipe
from trainers.core.policy_model import PolicyModel, preserve_adapter_precision
from trainers.core.trl_internals import PrefixSharingGRPOTrainer, PrefixSharingSFTTrainer

PROMPT_LENGTH = 70
COMPLETION_LENGTH = 5
SLIDING_WINDOW_CONFIG = {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 0}
CPU_ARGUMENTS = {"use_cpu": True, "bf16": False, "report_to": "none", "logging_steps": 1, "save_strategy": "no"}
parametrize_attention = pytest.mark.parametrize(
    ("attention", "uses_checkpointing", "config_overrides"),
    [("eager", False, {}), ("sdpa", True, {}), ("sdpa", False, SLIDING_WINDOW_CONFIG)],
)


def load_with_random_adapter(model_directory, attention):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(model_directory, attn_implementation=attention)
    lora_config = LoraConfig(target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
    return get_peft_model(model, lora_config)


def flatten_gradients(model):
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters() if parameter.requires_grad])


def build_group_batch():
    """Return the ids and the mask of 5 left-padded prompts with 4 right-padded completions each, some identical."""
    rng = random.Random(0)
    prompts = [[5] * 30 + rng.choices(range(6, 9), k=rng.randrange(1, 40)) for _ in range(5)]
    completions = [rng.choices((3, 4), k=rng.randrange(1, COMPLETION_LENGTH + 1)) for _ in range(20)]
    rows = []
    for prompt, completion in zip(prompts * 4, completions, strict=True):
        left_padding = [0] * (PROMPT_LENGTH - len(prompt))
        right_padding = [0] * (COMPLETION_LENGTH - len(completion))
        rows.append(left_padding + prompt + completion + right_padding)
    input_ids = torch.tensor(rows)
    return input_ids, (input_ids > 0).long()


@parametrize_attention
def test_grpo_scores_and_gradients_match_stock_trl(tmp_path, attention, uses_checkpointing, config_overrides):
    model_directory = save_tiny_model(tmp_path, **config_overrides)
    input_ids, attention_mask = build_group_batch()
    loss_weights = torch.randn(len(input_ids), COMPLETION_LENGTH)

    def compute_scores_and_gradients(trainer_class):
        config = GRPOConfig(str(tmp_path), temperature=0.7, **CPU_ARGUMENTS)
        model = load_with_random_adapter(model_directory, attention)
        trainer = trainer_class(model, len, config, Dataset.from_dict({"prompt": ["a"]}))
        if uses_checkpointing:
            trainer.model.activation_checkpointing_enable()
        log_probabilities, entropies, _ = trainer._get_per_token_logps_and_entropies(
            trainer.model.train(), input_ids, attention_mask, COMPLETION_LENGTH, batch_size=12, compute_entropy=True
        )
        (log_probabilities * loss_weights).sum().backward()
        return log_probabilities, entropies, flatten_gradients(trainer.model)

    expected = compute_scores_and_gradients(GRPOTrainer)
    torch.testing.assert_close(expected, compute_scores_and_gradients(PrefixSharingGRPOTrainer), rtol=2e-3, atol=2e-3)


def test_pass_whose_completions_are_all_masked_has_zero_gradients(tmp_path):
    input_ids, attention_mask = build_group_batch()
    attention_mask[:, -COMPLETION_LENGTH:] = 0  # TRL's `mask_truncated_completions` does this.
    model = load_with_random_adapter(save_tiny_model(tmp_path), "sdpa")
    config = GRPOConfig(str(tmp_path), **CPU_ARGUMENTS)
    trainer = PrefixSharingGRPOTrainer(model, len, config, Dataset.from_dict({"prompt": ["a"]}))
    scores, _, _ = trainer._get_per_token_logps_and_entropies(model, input_ids, attention_mask, COMPLETION_LENGTH)
    scores.sum().backward()
    assert not flatten_gradients(model).any()


def test_adapter_of_a_quantized_model_keeps_its_float32_weights(tmp_path):
    pytest.importorskip("bitsandbytes")
    recipe = load_recipe("classic", {"model": save_tiny_model(tmp_path)})
    model = PolicyModel.load(recipe, recipe.model).model
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    expected_weights = [parameter.detach().clone() for parameter in parameters]
    config = GRPOConfig(str(tmp_path), **CPU_ARGUMENTS | {"bf16": True})
    with preserve_adapter_precision(model):
        PrefixSharingGRPOTrainer(model, len, config, Dataset.from_dict({"prompt": ["a"]}))
        assert {parameter.dtype for parameter in parameters} == {torch.bfloat16}
    torch.testing.assert_close(parameters, expected_weights, rtol=0, atol=0)


@parametrize_attention
def test_sft_losses_and_token_counts_match_stock_trl(tmp_path, attention, uses_checkpointing, config_overrides):
    model_directory = save_tiny_model(tmp_path, **config_overrides)
    rows = [
        {"prompt": "the rules " * 9 + "go on " * (index % 3), "completion": " yes" * (1 + index % 2)}
        for index in range(12)
    ]

    def train_and_read_metrics(trainer_class):
        config = SFTConfig(
            str(tmp_path),
            activation_checkpointing=uses_checkpointing,
            per_device_train_batch_size=3,
            gradient_accumulation_steps=2,
            num_train_epochs=1,
            **CPU_ARGUMENTS,
        )
        tokenizer = AutoTokenizer.from_pretrained(model_directory)
        model = load_with_random_adapter(model_directory, attention)
        trainer = trainer_class(model, config, train_dataset=Dataset.from_list(rows), processing_class=tokenizer)
        trainer.train()
        keys = ("loss", "grad_norm", "entropy", "num_tokens")
        return [step[key] for step in trainer.state.log_history[:2] for key in keys]

    expected = train_and_read_metrics(SFTTrainer)
    assert train_and_read_metrics(PrefixSharingSFTTrainer) == pytest.approx(expected, rel=1e-3)


def test_prefix_tree_has_under_a_third_of_the_tokens_of_its_groups(tmp_path):
    input_ids, attention_mask = build_group_batch()
    model = load_with_random_adapter(save_tiny_model(tmp_path), "sdpa")
    batch = PrefixTreeBatch.from_padded_batch(input_ids, attention_mask, input_ids, model, merge_scores=True)
    assert batch.inputs["input_ids"].numel() < attention_mask.sum() / 3
