"""Implements the SFT phase, which trains on the teacher's moves with a loss on the completion only."""

import math
from typing import Any, override

import pyarrow.parquet
import torch
from accelerate import PartialState
from datasets import Dataset

from actors.backends.chat_template import ChatFormat
from actors.backends.prefix_tree import IGNORE_INDEX
from trainers.config.recipe import Recipe
from trainers.core.head_callback import OpponentHeadCallback
from trainers.core.policy_model import PolicyModel, preserve_adapter_precision
from trainers.core.training_loop import build_training_arguments, create_optimizer, run_training_loop
from trainers.core.trl_arguments import create_trl_config
from trainers.core.trl_internals import PrefixSharingSFTTrainer
from trainers.dataset import DATA_FILE
from trainers.resources.memory_budget import limit_gpu_allocator
from trainers.run_directory import RunDirectory

# This column holds each example's index, by which a collated batch refers to the rows of the data set.
_INDEX_COLUMN = "example"


class _OpponentHeadSFTTrainer(PrefixSharingSFTTrainer):
    """Trains the opponent head on each batch, and then trains on the prompts with the head's predictions appended."""

    def attach_head(self, head_callback: OpponentHeadCallback, chat_format: ChatFormat) -> None:
        """Set the head's callback, and make the collator keep the example indices. Call this before training."""
        self._head_callback = head_callback
        self._chat_format = chat_format
        collate = self.data_collator  # type: ignore[has-type]

        def collate_with_indices(rows: list[dict[str, object]]) -> dict[str, torch.Tensor]:
            return {**collate(rows), _INDEX_COLUMN: torch.tensor([row[_INDEX_COLUMN] for row in rows])}

        self.data_collator = collate_with_indices

    @override
    def compute_loss(
        self,
        model: torch.nn.Module,
        inputs: dict[str, torch.Tensor],
        return_outputs: bool = False,
        num_items_in_batch: torch.Tensor | None = None,
    ) -> Any:
        rows = [self.train_dataset[index] for index in inputs[_INDEX_COLUMN].tolist()]
        prompts = self._head_callback.accumulate_gradients(rows, 1 / self.current_gradient_accumulation_steps)
        annotated_inputs = _replace_prompts(inputs["labels"], self._chat_format.encode(prompts))
        return super().compute_loss(model, annotated_inputs, return_outputs, num_items_in_batch)


def _replace_prompts(labels: torch.Tensor, prompt_ids: list[list[int]]) -> dict[str, torch.Tensor]:
    """Return a right-padded batch in which the completions in `labels` follow the prompts in `prompt_ids`."""
    sequences = []
    sequence_labels = []
    for prompt, row_labels in zip(prompt_ids, labels, strict=True):
        completion = row_labels[row_labels != IGNORE_INDEX].tolist()
        sequences.append(labels.new_tensor(prompt + completion))
        sequence_labels.append(labels.new_tensor([IGNORE_INDEX] * len(prompt) + completion))
    padded_ids = torch.nn.utils.rnn.pad_sequence(sequences, batch_first=True, padding_value=IGNORE_INDEX)
    return {
        "input_ids": padded_ids.clamp(min=0),
        "attention_mask": (padded_ids != IGNORE_INDEX).long(),
        "labels": torch.nn.utils.rnn.pad_sequence(sequence_labels, batch_first=True, padding_value=IGNORE_INDEX),
    }


def _load_examples(directory: RunDirectory, chat_format: ChatFormat) -> Dataset:
    examples = Dataset(pyarrow.parquet.read_table(directory.data_directory / DATA_FILE))
    examples = examples.add_column(_INDEX_COLUMN, list(range(len(examples))))
    if not chat_format.has_system_role:
        prompts = [chat_format.adapt_messages(prompt) for prompt in examples["prompt"]]
        examples = examples.remove_columns("prompt").add_column("prompt", prompts)
    return examples


def train_sft(recipe: Recipe, directory: RunDirectory) -> None:
    """Train `recipe.model` on the run's data set, and save the SFT adapter.

    If `data.examples` is 0, the adapter is saved without training, because GRPO starts from it in any case.
    """
    policy = PolicyModel.load(recipe, recipe.model)
    limit_gpu_allocator(recipe, "sft")
    if not recipe.data.examples:
        if PartialState().is_main_process:
            policy.save(directory.get_adapter_path("sft"))
        return

    settings = recipe.sft
    examples = _load_examples(directory, policy.chat_format)
    step_count = settings.epochs * math.ceil(len(examples) / settings.batch)
    arguments = {
        **build_training_arguments(recipe, settings, step_count, directory.get_checkpoint_directory("sft")),
        "num_train_epochs": settings.epochs,
        "per_device_train_batch_size": settings.batch // recipe.processes // settings.accumulation,
        "completion_only_loss": True,
        "remove_unused_columns": policy.head is None,
        "max_length": None,  # Truncating a long example would remove its completion.
    }
    config = create_trl_config(recipe, "sft", arguments)
    trainer_class = _OpponentHeadSFTTrainer if policy.head else PrefixSharingSFTTrainer
    with preserve_adapter_precision(policy.model):
        trainer = trainer_class(
            policy.model,
            config,
            train_dataset=examples,
            processing_class=policy.tokenizer,
            optimizers=(create_optimizer(policy, settings), None),
        )
    head_callback = None
    if policy.head:
        head_callback = OpponentHeadCallback(policy.head, trainer, recipe.head.sft_weight)
        trainer.attach_head(head_callback, policy.chat_format)
    run_training_loop(trainer, policy, head_callback, recipe, directory, "sft")
