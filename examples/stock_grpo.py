"""Uses SpeedRun's training rows and reward in TRL's unmodified GRPOTrainer.

Usage: python examples/stock_grpo.py [MODEL] [STEP_COUNT]
"""

import sys

import torch
from datasets import Dataset
from huggingface_hub import constants
from peft import LoraConfig
from transformers import AutoTokenizer
from trl import GRPOConfig, GRPOTrainer

from actors import simulate
from actors.backends.chat_template import ChatFormat
from replay import ReplayReward, training_rows

LOG_PATH = "runs/stock_grpo/play.db"


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", step_count: int | str = 4) -> GRPOTrainer:
    """Train a LoRA adapter for `model` for `step_count` steps, and return the trainer."""
    constants.HF_HUB_DISABLE_TELEMETRY = True  # TRL would report this run's model and hardware to the Hub.
    simulate("heuristic", episodes=100, log=LOG_PATH)
    config = GRPOConfig(
        "runs/stock_grpo",
        max_steps=int(step_count),
        num_generations=4,
        per_device_train_batch_size=4,
        max_completion_length=40,
        learning_rate=1e-5,
        logging_steps=1,
        use_cpu=not torch.cuda.is_available(),
        bf16=torch.cuda.is_available(),
        report_to="none",
    )
    # Some chat templates lack the system role.
    chat_format = ChatFormat(AutoTokenizer.from_pretrained(model), thinking=False)
    rows = training_rows(LOG_PATH, 256, prompt=lambda observation: chat_format.adapt_messages(observation.messages()))
    lora_config = LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")
    trainer = GRPOTrainer(model, ReplayReward(LOG_PATH), config, Dataset.from_list(list(rows)), peft_config=lora_config)
    trainer.train()
    return trainer


if __name__ == "__main__":
    main(*sys.argv[1:])
