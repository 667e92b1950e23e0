"""Contains every use of a private name of TRL or Transformers.

Other modules use the public methods and functions defined here, so an upgrade of TRL needs a review of this module
only. Each override repeats the signature of the method that it overrides, and a test compares the two. In this module,
"token" means an LLM token.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol, override

import torch
from transformers import Trainer, TrainerCallback, TrainingArguments
from trl import GRPOTrainer, SFTTrainer
from trl.trainer.utils import pad

from actors.backends.decoding import BatchDecoder, supports_custom_mask
from actors.backends.prefix_tree import IGNORE_INDEX, PrefixTreeBatch
from replay.training.dataset import TrainingRow
from speedrun.infra.seeding import derive_seed
from speedrun.observations.memory import Messages
from trainers.core.collectives import gather_items
from trainers.resources.memory_budget import SAMPLING_BATCH_SIZE

# The version of Transformers that vLLM pins has only the older name of this training argument.
ACTIVATION_CHECKPOINTING_ARGUMENT = (
    "activation_checkpointing" if hasattr(TrainingArguments, "activation_checkpointing") else "gradient_checkpointing"
)
_LOSS_FUNCTION_KEY = "loss_function"


class SampledCompletions(NamedTuple):
    """The result of TRL's sampling. Each list has one item per completion.

    Attributes:
        token_ids: The tokens of each completion.
        log_probabilities: The sampler's log-probability of each token. Only vLLM reports them.
        sampling_mask: Always None, because no sampler truncates the distribution. TRL expects this third item.
    """

    token_ids: list[list[int]]
    log_probabilities: list[list[float]] | None
    sampling_mask: None = None


class CompletionSampler(Protocol):
    """Samples outside the trainer's model, as `VLLMSampler` does."""

    def sample(
        self, prompt_ids: list[list[int]], seeds: list[int], step: int
    ) -> tuple[list[list[int]], list[list[float]]]:
        """Return the tokens of one completion per prompt, and their log-probabilities."""


class GenerationBatch(NamedTuple):
    """The part of a GRPO step that belongs to one process.

    Attributes:
        rows: One row per completion, with the rows of each group adjacent.
        completions: The completions of those rows, or None if TRL is to sample them.
    """

    rows: list[TrainingRow]
    completions: SampledCompletions | None = None


# Computes the loss of one forward pass, given the model as the trainer has wrapped it.
type LossFunction = Callable[[torch.nn.Module], torch.Tensor]


def record_training_metric(trainer: SFTTrainer | GRPOTrainer, key: str, value: float) -> None:
    """Add `value` to the values of the metric `key`, whose mean `trainer` logs after the optimizer step."""
    trainer._metrics["train"][key].append(value)


def prepend_callback(trainer: Trainer, callback: TrainerCallback) -> None:
    """Register `callback` to run before all other callbacks, including the experiment trackers."""
    trainer.callback_handler.callbacks.insert(0, callback)


@contextlib.contextmanager
def enter_generation_mode(trainer: Trainer) -> Iterator[None]:
    """Put the trainer's model in evaluation mode with autocast, and restore training mode afterward.

    In training mode, a model with activation checkpointing keeps no key-value cache.
    """
    trainer.model.eval()
    try:
        with trainer.accelerator.autocast():
            yield
    finally:
        trainer.model.train()


class _OneGpuPerProcessTrainer(Trainer):  # type: ignore[misc]
    """Uses one GPU. `Trainer` would use all visible GPUs through `nn.DataParallel`, which TRL rejects."""

    @override
    def create_accelerator_and_postprocess(self) -> None:
        self.args._n_gpu = min(self.args.n_gpu, 1)
        super().create_accelerator_and_postprocess()


class PrefixSharingSFTTrainer(SFTTrainer, _OneGpuPerProcessTrainer):  # type: ignore[misc]
    """An `SFTTrainer` that computes the common prefixes of a batch once, with the same losses and gradients."""

    _total_train_tokens: int

    @override
    def compute_loss(
        self,
        model: torch.nn.Module,
        inputs: dict[str, torch.Tensor],
        return_outputs: bool = False,
        num_items_in_batch: torch.Tensor | None = None,
    ) -> Any:
        if not supports_custom_mask(self.model):
            return super().compute_loss(model, inputs, return_outputs, num_items_in_batch)
        batch = PrefixTreeBatch.from_padded_batch(
            inputs["input_ids"], inputs["attention_mask"], inputs["labels"], self.model, merge_scores=False
        )
        previous_token_count = self._total_train_tokens
        with batch.select_scored_nodes(self.model):
            loss = super().compute_loss(model, dict(batch.inputs), return_outputs, num_items_in_batch)
        # TRL counts tokens by summing the attention mask, which is wrong for the additive mask of a prefix tree.
        batch_token_count = self.accelerator.gather(inputs["attention_mask"].sum()).sum().item()
        self._total_train_tokens = previous_token_count + batch_token_count
        self._metrics["train"]["num_tokens"] = [self._total_train_tokens]
        return loss


class PrefixSharingGRPOTrainer(GRPOTrainer, _OneGpuPerProcessTrainer):  # type: ignore[misc]
    """A `GRPOTrainer` that computes the common prefixes of a batch once, both in sampling and in scoring."""

    _decoder: BatchDecoder | None = None
    _sampler: CompletionSampler | None = None

    def use_sampler(self, sampler: CompletionSampler) -> None:
        """Sample with `sampler`, and apply TRL's importance sampling correction to its completions."""
        self._sampler = sampler
        # TRL has started no engine, because its configuration lacks `use_vllm`. This attribute enables the correction.
        self.use_vllm = True
        self.vllm_generation = SimpleNamespace(sleep=lambda: None)

    def score_completions(
        self, model: torch.nn.Module, prompt_ids: Sequence[list[int]], completion_ids: Sequence[list[int]]
    ) -> torch.Tensor:
        """Return the log-probability of each token of each completion after its prompt, padded on the right with 0."""
        prompts = pad([torch.tensor(ids) for ids in prompt_ids], padding_value=-1, padding_side="left")
        completions = pad([torch.tensor(ids) for ids in completion_ids], padding_value=-1, padding_side="right")
        input_ids = torch.cat([prompts, completions], dim=1).to(self.accelerator.device)
        mask = (input_ids >= 0).long()
        width = completions.shape[1]
        log_probabilities, _, _ = self._get_per_token_logps_and_entropies(model, input_ids.clamp(min=0), mask, width)
        return log_probabilities.masked_fill(mask[:, -width:] == 0, 0)

    @override
    def _generate_single_turn(
        self, prompt_ids: list[list[int]], images: object, num_generations: int
    ) -> SampledCompletions:
        seeds = [
            derive_seed(self.args.seed, self.state.global_step, self.accelerator.process_index, sample_index)
            for sample_index in range(len(prompt_ids))
        ]
        if self._sampler:
            return SampledCompletions(*self._sampler.sample(prompt_ids, seeds, self.state.global_step))
        if self._decoder is None:
            stop_token_ids = set(self.eos_token_ids)
            self._decoder = BatchDecoder(self.model, stop_token_ids, self.temperature, self.max_completion_length)
        self._decoder.clear_prefix_cache()  # The weights have changed since the previous step.
        token_ids = []
        with enter_generation_mode(self):
            for start in range(0, len(seeds), SAMPLING_BATCH_SIZE):
                end = start + SAMPLING_BATCH_SIZE
                token_ids += self._decoder.generate(prompt_ids[start:end], seeds[start:end])
        return SampledCompletions(token_ids, None)

    @override
    def _get_per_token_logps_and_entropies(
        self,
        model: torch.nn.Module,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor,
        logits_to_keep: int,
        batch_size: int | None = None,
        compute_entropy: bool = False,
        compute_aux_loss: bool = False,
        images: object = None,
        sampling_mask: object = None,
    ) -> Any:
        if compute_aux_loss or not supports_custom_mask(self.model):
            return super()._get_per_token_logps_and_entropies(
                model,
                input_ids,
                attention_mask,
                logits_to_keep,
                batch_size=batch_size,
                compute_entropy=compute_entropy,
                compute_aux_loss=compute_aux_loss,
                images=images,
                sampling_mask=sampling_mask,
            )
        labels = input_ids.clone()
        labels[:, :-logits_to_keep] = IGNORE_INDEX
        log_probabilities = []
        entropies = []
        for rows in torch.arange(len(labels)).split(batch_size or len(labels)):
            batch = PrefixTreeBatch.from_padded_batch(
                input_ids[rows], attention_mask[rows], labels[rows], self.model, merge_scores=True
            )
            with batch.select_scored_nodes(self.model), self.accelerator.autocast():
                scores = model(**batch.inputs, fused_lm_head=True)
            log_probabilities.append(batch.unpack_scores(scores.log_probs)[:, -logits_to_keep:])
            entropies.append(batch.unpack_scores(scores.entropy)[:, -logits_to_keep:])
        return torch.cat(log_probabilities), torch.cat(entropies), None


class DynamicBatchGRPOTrainer(PrefixSharingGRPOTrainer):
    """A GRPO trainer whose subclass builds each step's batch when that step begins.

    A data loader reads ahead, so it cannot supply prompts that depend on the current weights. The data set therefore
    holds only placeholders. A subclass implements the methods that raise `NotImplementedError`.
    """

    _loss_functions: Sequence[LossFunction] = ()
    _step_metrics: Sequence[tuple[str, float]] = ()

    _pending_completions: SampledCompletions | None = None

    def build_loss_functions(self) -> Sequence[LossFunction]:
        """Return one function per forward pass of the step that begins, or none if the step uses TRL's own loss.

        The step's loss is the sum of their results, averaged over the processes.
        """
        raise NotImplementedError

    def build_batch(self, row_count: int) -> GenerationBatch:
        """Return this process's batch for the step that begins, with `row_count` rows."""
        raise NotImplementedError

    def adapt_prompt(self, prompt: Messages) -> Messages:
        """Return `prompt` in the form that the model's chat template accepts."""
        raise NotImplementedError

    def on_completions_sampled(self, token_ids: list[list[int]]) -> None:
        """Inspect newly sampled completions, including those that `build_batch` may then discard."""
        raise NotImplementedError

    def on_completions_scored(
        self, rows: list[TrainingRow], token_ids: list[list[int]], all_rewards: list[float]
    ) -> None:
        """Inspect the completions on which this process trains. `all_rewards` has those of every process."""
        raise NotImplementedError

    def sample_completions(self, prompts: list[Messages]) -> SampledCompletions:
        """Sample one completion per item of `prompts`, in which each prompt is repeated `num_generations` times."""
        prompt_ids, images = self._tokenize_prompts(prompts)
        return self._generate_single_turn(prompt_ids, images, self.num_generations)

    def record_step_metric(self, key: str, value: float) -> None:
        """Record a metric of the current step. Its mean over all values of all processes is logged."""
        self._step_metrics = (*self._step_metrics, (key, value))

    @override
    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        for key, value in gather_items(list(self._step_metrics)):
            record_training_metric(self, key, value)
        self._step_metrics = ()
        super().log(logs, start_time)

    @override
    def _prepare_inputs(self, generation_batch: Any) -> Any:
        pass_index = self._step % self.args.gradient_accumulation_steps
        if pass_index == 0:
            self._loss_functions = self.build_loss_functions()
        if self._loss_functions:
            return {_LOSS_FUNCTION_KEY: self._loss_functions[pass_index]}
        return super()._prepare_inputs(generation_batch)

    @override
    def _compute_loss(self, model: torch.nn.Module, inputs: dict[str, Any]) -> Any:
        if _LOSS_FUNCTION_KEY in inputs:
            return inputs[_LOSS_FUNCTION_KEY](model)
        return super()._compute_loss(model, inputs)

    @override
    def _calculate_rewards(
        self, inputs: list[TrainingRow], prompts: object, completions: object, completion_ids_list: list[list[int]]
    ) -> Any:
        rewards = super()._calculate_rewards(inputs, prompts, completions, completion_ids_list)
        self.on_completions_scored(inputs, completion_ids_list, rewards[:, 0].tolist())
        return rewards

    @override
    def _generate_and_score_completions(self, inputs: list[dict[str, object]]) -> Any:
        batch = self.build_batch(len(inputs))
        self._pending_completions = batch.completions
        return super()._generate_and_score_completions(batch.rows)

    @override
    def _tokenize_prompts(self, prompts: list[Messages]) -> Any:
        return super()._tokenize_prompts([self.adapt_prompt(prompt) for prompt in prompts])

    @override
    def _generate_single_turn(
        self, prompt_ids: list[list[int]], images: object, num_generations: int
    ) -> SampledCompletions:
        completions = self._pending_completions
        self._pending_completions = None
        if completions is None:
            completions = super()._generate_single_turn(prompt_ids, images, num_generations)
            self.on_completions_sampled(completions.token_ids)
        return completions
