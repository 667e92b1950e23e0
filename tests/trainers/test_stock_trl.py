"""Tests that `ReplayReward` and `training_rows` work in an unmodified `GRPOTrainer`."""

import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM
from trl import GRPOConfig, GRPOTrainer

from replay import ReplayReward, training_rows
from speedrun import Observation
from tests.support.chat_templates import DRAFT_ACTION, FINAL_ACTION, build_tokenizer, read_chat_template
from tests.support.models import save_tiny_model


def build_single_step_config(output_directory, group_size, **options):
    return GRPOConfig(
        str(output_directory),
        use_cpu=True,
        bf16=False,
        report_to="none",
        max_steps=1,
        num_generations=group_size,
        per_device_train_batch_size=group_size,
        **options,
    )


def score_completions(reward, row, completions):
    return reward(completions, **{name: [value] * len(completions) for name, value in row.items()})


@pytest.mark.parametrize("render_prompt", [Observation.messages, Observation.prompt], ids=["messages", "text"])
def test_stock_trainer_logs_the_replay_reward(recorded_log_path, tmp_path, render_prompt):
    (row,) = training_rows(recorded_log_path, 1, prompt=render_prompt)
    reward = ReplayReward(recorded_log_path, "step")
    config = build_single_step_config(tmp_path, group_size=2, max_completion_length=3, logging_steps=1)
    trainer = GRPOTrainer(save_tiny_model(tmp_path / "tiny"), reward, config, Dataset.from_list([row]))
    trainer.train()
    (invalid_reward,) = score_completions(reward, row, ["not an action"])
    assert trainer.state.log_history[0]["rewards/speedrun_step/mean"] == pytest.approx(invalid_reward)


def test_reward_scores_the_special_tokens_that_the_stock_trainer_strips(recorded_log_path, tmp_path):
    tokenizer = build_tokenizer(read_chat_template("mistral_large_4"), ["[THINK]", "[/THINK]"])
    model = AutoModelForCausalLM.from_pretrained(save_tiny_model(tmp_path / "tiny", vocab_size=len(tokenizer)))
    completions = [
        f"[THINK]{DRAFT_ACTION}[/THINK]{FINAL_ACTION}<|im_end|>",
        f"[THINK]{DRAFT_ACTION}",
        f"{FINAL_ACTION}<|im_start|>user<|im_end|>",
    ]
    reward = ReplayReward(recorded_log_path, "step")
    (row,) = training_rows(recorded_log_path, 1)
    rewards_by_step = []

    class ScriptedTrainer(GRPOTrainer):
        def _generate_single_turn(self, *_):
            return [tokenizer.encode(completion) for completion in completions], None, None

        def _calculate_rewards(self, *arguments):
            rewards_by_step.append(super()._calculate_rewards(*arguments))
            return rewards_by_step[-1]

    config = build_single_step_config(tmp_path, group_size=3, save_strategy="no")
    ScriptedTrainer(model, reward, config, Dataset.from_list([row]), processing_class=tokenizer).train()
    valid_reward, invalid_reward = score_completions(reward, row, [FINAL_ACTION, ""])
    expected_rewards = torch.tensor([valid_reward, invalid_reward, valid_reward - 2])
    torch.testing.assert_close(rewards_by_step[0].flatten(), expected_rewards)
