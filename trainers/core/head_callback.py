"""Trains the opponent head, and the adapter below it, in the same steps as SFT or GRPO.

The head is not part of the PEFT model, because vLLM would reject its weights. It therefore has its own optimizer.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import override

import torch
from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from actors.backends.model_source import HEAD_FILE
from actors.backends.opponent_head import HeadInput, OpponentHead
from replay.training.dataset import TrainingRow
from speedrun.observations.memory import Messages
from speedrun.observations.opponent_prompt import get_class_index, list_other_seats
from trainers.core.trl_internals import record_training_metric

_OPTIMIZER_FILE = "opponent_head_optimizer.pt"
# One training prompt in this many has no prediction line, so that the adapter can also play without the head.
_PREDICTION_DROPOUT_PERIOD = 8


class OpponentHeadCallback(TrainerCallback):  # type: ignore[misc]
    """Computes the opponent head's loss, and steps its optimizer together with the trainer's."""

    def __init__(self, head: OpponentHead, trainer: Trainer, loss_weight: float, rate_factor: float = 1) -> None:
        """Create the head's optimizer, and register this callback with `trainer`.

        Args:
            head: The head to train.
            trainer: The SFT or GRPO trainer.
            loss_weight: The weight of the head's loss relative to the trainer's loss.
            rate_factor: The factor on the head's peak learning rate, which is 1 divided by the model's hidden size.
        """
        self._head = head
        self._trainer = trainer
        self._loss_weight = loss_weight
        self._peak_learning_rate = rate_factor / head.layer.in_features
        self._optimizer = torch.optim.Adam(head.layer.parameters(), betas=(0.9, 0.95))
        trainer.add_callback(self)

    def accumulate_gradients(self, rows: Sequence[TrainingRow], step_fraction: float = 1.0) -> list[Messages]:
        """Add the gradients of the head's loss on `rows` to those of the head and the adapter.

        Args:
            rows: The training states, with the true kinds of the other seats.
            step_fraction: The fraction of the optimizer step's batch that `rows` make up.

        Returns:
            The prompt of each row with the head's prediction line, which was computed before training on that row.
            The line is omitted from a fixed fraction of the states.
        """
        inputs = [HeadInput(row["prompt"], list_other_seats(row["seat"], len(row["others"]) + 1)) for row in rows]
        with torch.enable_grad(), self._trainer.accelerator.autocast():
            logits = self._head.compute_logits(inputs)
        labels = torch.tensor([get_class_index(kind) for row in rows for kind in row["others"]], device=logits.device)
        loss = torch.nn.functional.cross_entropy(logits, labels)
        (self._loss_weight * step_fraction * loss).backward()
        record_training_metric(self._trainer, "head/loss", loss.item())
        record_training_metric(self._trainer, "head/accuracy", (logits.argmax(1) == labels).float().mean().item())

        annotated_prompts = self._head.append_predictions(inputs, logits.detach().softmax(1).tolist())
        return [
            row["prompt"] if _is_prediction_dropped(row) else annotated_prompt
            for row, annotated_prompt in zip(rows, annotated_prompts, strict=True)
        ]

    @override
    def on_pre_optimizer_step(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        optimizer: torch.optim.Optimizer,
        **kwargs: object,
    ) -> None:
        # The head follows the trainer's learning-rate schedule.
        learning_rate = self._peak_learning_rate * optimizer.param_groups[0]["lr"] / args.learning_rate
        self._optimizer.param_groups[0]["lr"] = learning_rate
        for parameter in self._head.layer.parameters():
            parameter.grad = self._trainer.accelerator.reduce(parameter.grad, "mean")
        self._optimizer.step()
        self._optimizer.zero_grad()

    def save_checkpoint(self, checkpoint_directory: Path) -> None:
        """Write the head's weights and its optimizer state."""
        self._head.save(checkpoint_directory)
        torch.save(self._optimizer.state_dict(), checkpoint_directory / _OPTIMIZER_FILE)

    def load_checkpoint(self, checkpoint_directory: Path) -> None:
        """Restore the head's weights and its optimizer state."""
        self._head.load(checkpoint_directory / HEAD_FILE)
        optimizer_state = torch.load(checkpoint_directory / _OPTIMIZER_FILE, map_location="cpu", weights_only=True)
        self._optimizer.load_state_dict(optimizer_state)


def _is_prediction_dropped(row: TrainingRow) -> bool:
    return int(row["state_hash"], 16) % _PREDICTION_DROPOUT_PERIOD == 0
