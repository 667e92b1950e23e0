"""Implements the GRPO phase. One trainer runs all stages, so that the KL reference remains the SFT adapter."""

import functools
import itertools
import os
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import override

import torch
from accelerate import PartialState
from datasets import Dataset
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from trl import GRPOConfig

from replay.log.reader import LogReader
from replay.training.dataset import TrainingRow, select_training_runs
from speedrun.config.scenario import Scenario
from speedrun.config.scenario_loader import load_scenario
from speedrun.observations.memory import Messages
from speedrun.planner.choices import decode_choices
from trainers.config.recipe import Grpo, Recipe
from trainers.core.collectives import broadcast_value, gather_items
from trainers.core.head_callback import OpponentHeadCallback
from trainers.core.policy_model import PolicyModel, preserve_adapter_precision
from trainers.core.training_loop import build_training_arguments, create_optimizer, run_training_loop
from trainers.core.trl_arguments import create_trl_config
from trainers.core.trl_internals import DynamicBatchGRPOTrainer, GenerationBatch, LossFunction, SampledCompletions
from trainers.grpo.all_action import ActionGroup, ActionGroupBuilder, compute_all_action_loss
from trainers.grpo.candidates import PromptCandidate
from trainers.grpo.completion_log import CompletionLogCallback, LoggedCompletion, LoggedGroup
from trainers.grpo.dynamic_sampling import compute_reward_dispersion, select_top_groups
from trainers.grpo.rewards import (
    ActionValuator,
    build_reward_function,
    create_reward,
    create_reward_correction,
    load_players,
    transpose_rows,
)
from trainers.grpo.sampler import open_sampler
from trainers.grpo.shared_prompts import SharedPrompts, open_shared_prompts
from trainers.reporting.metrics import ACTION_REGRET, SAMPLE_VALIDITY
from trainers.resources.memory_budget import limit_gpu_allocator
from trainers.run_directory import RunDirectory
from trainers.value.lookahead import BeliefLookahead
from trainers.value.reply_sets import list_move_replies, list_turn_replies

# A GRPO step has few states, so the full learning rate would undo what a trained head has learned.
_TRAINED_HEAD_RATE_FACTOR = 0.1


class _SampledRateCallback(TrainerCallback):  # type: ignore[misc]
    """Scales the learning rate of each sampled step. The scheduler overwrites the rate after every step."""

    def __init__(self, settings: Grpo) -> None:
        self._settings = settings

    @override
    def on_pre_optimizer_step(
        self,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        optimizer: torch.optim.Optimizer,
        **kwargs: object,
    ) -> None:
        if self._settings.is_sampled_step(state.global_step):
            for parameter_group in optimizer.param_groups:
                parameter_group["lr"] *= self._settings.sampled_rate_factor


class _CurriculumTrainer(DynamicBatchGRPOTrainer):
    """Takes each step's prompts from the curriculum, and trains on all their actions or on sampled completions.

    Attributes:
        head_callback: The trainer of the opponent head, if the model has one.
    """

    def __init__(self, recipe: Recipe, directory: RunDirectory, policy: PolicyModel, prompts: SharedPrompts) -> None:
        settings = recipe.grpo
        belief_lookahead = BeliefLookahead(settings.depth)
        # A scenario with talk has no learned value function.
        value_function = (prompts.value_function or belief_lookahead) if settings.reward == "value" else None
        players = load_players(recipe)
        reward = create_reward(recipe, prompts.log_path, value_function, players)
        placeholder_prompts = [[{"role": "user", "content": ""}]] * (settings.total_steps * settings.prompts)
        super().__init__(
            policy.model,
            build_reward_function(reward, policy.chat_format),
            build_grpo_config(recipe, directory.get_checkpoint_directory("grpo")),
            Dataset.from_dict({"prompt": placeholder_prompts}),
            processing_class=policy.tokenizer,
            optimizers=(create_optimizer(policy, settings), None),
        )
        self._settings = settings
        self._policy = policy
        self._prompts = prompts
        self._scenario = _share_scenario(recipe)
        # The rows of the completions that are sampled next.
        self._sampled_rows: list[TrainingRow] = []
        if settings.sampled_fraction != 1:
            belief_reward = create_reward(recipe, prompts.log_path, value_function or belief_lookahead)
            correction = create_reward_correction(settings, prompts.log_path, players)
            replies = {False: list_move_replies(self._scenario)}
            if self._scenario.talk:
                replies[True] = list_turn_replies()
            # The key is whether the builder's rows are talk turns.
            self._group_builders = {
                is_talking: ActionGroupBuilder(
                    settings, policy.chat_format, ActionValuator(group_replies, belief_reward, correction)
                )
                for is_talking, group_replies in replies.items()
            }
        self._completion_log = CompletionLogCallback(directory.completions_path, self)
        self.head_callback = None
        if policy.head:
            is_head_trained = bool(policy.head.layer.weight.any())  # A new head has zero weights.
            rate_factor = _TRAINED_HEAD_RATE_FACTOR if is_head_trained else 1
            self.head_callback = OpponentHeadCallback(policy.head, self, recipe.head.grpo_weight, rate_factor)
        self.add_callback(_SampledRateCallback(settings))  # It follows the head, whose rate it must not change.

    @override
    def build_loss_functions(self) -> Sequence[LossFunction]:
        step = self.state.global_step
        if self._settings.is_sampled_step(step):
            return ()
        candidates = self._take_candidates()
        rows = self._append_predictions([candidate.row for candidate in self._select_local_shard(candidates)])
        groups = []
        for is_talking, builder in self._group_builders.items():
            if builder_rows := [row for row in rows if bool(row["talk_round"]) == is_talking]:
                groups += builder.build_groups(builder_rows, step)
        pass_count = self.args.gradient_accumulation_steps
        return [
            functools.partial(self._compute_all_action_loss, _select_shard(groups, index, pass_count))
            for index in range(pass_count)
        ]

    def _compute_all_action_loss(self, groups: list[ActionGroup], model: torch.nn.Module) -> torch.Tensor:
        loss, predictions = compute_all_action_loss(groups, functools.partial(self.score_completions, model))
        for group, (greedy_index, probability) in zip(groups, predictions, strict=True):
            best_index = int(group.values.argmax())
            self.record_step_metric("reward", group.values.item(greedy_index))
            self.record_step_metric(ACTION_REGRET, group.values.item(best_index) - group.values.item(greedy_index))
            self.record_step_metric(SAMPLE_VALIDITY, probability)
            completions = [
                LoggedCompletion(kind, group.replies[index], group.values.item(index))
                for kind, index in (("greedy", greedy_index), ("best", best_index))
            ]
            self._completion_log.add_group(LoggedGroup.from_row(self.state.global_step + 1, group.row, completions))
        return loss * self.accelerator.num_processes / self._settings.prompts

    @override
    def adapt_prompt(self, prompt: Messages) -> Messages:
        return self._policy.chat_format.adapt_messages(prompt)

    @override
    def on_completions_sampled(self, token_ids: list[list[int]]) -> None:
        # Validity is measured before dynamic sampling, which favors the groups that contain an invalid completion.
        for row, completion in zip(self._sampled_rows, token_ids, strict=True):
            reply = self._policy.chat_format.decode(completion)
            (choice,) = decode_choices([reply], self._scenario, row["seat"], is_talking=row["talk_round"] > 0)
            self.record_step_metric(SAMPLE_VALIDITY, float(not choice["fault"]))

    @override
    def on_completions_scored(
        self, rows: list[TrainingRow], token_ids: list[list[int]], all_rewards: list[float]
    ) -> None:
        all_rows = gather_items(rows)
        texts = gather_items([self._policy.chat_format.decode(completion) for completion in token_ids])
        if self.accelerator.is_main_process:
            for indices in itertools.batched(range(len(texts)), self.num_generations, strict=True):
                completions = [LoggedCompletion("sampled", texts[index], all_rewards[index]) for index in indices]
                group = LoggedGroup.from_row(self.state.global_step + 1, all_rows[indices[0]], completions)
                self._completion_log.add_group(group)

    @override
    def build_batch(self, row_count: int) -> GenerationBatch:
        candidates = self._take_candidates()
        # There is one index per completion. A group may be split between two processes.
        all_indices = [index for index in range(len(candidates)) for _ in range(self.num_generations)]
        local_indices = self._select_local_shard(all_indices)
        distinct_indices = list(dict.fromkeys(local_indices))
        distinct_rows = self._append_predictions([candidates[index].row for index in distinct_indices])
        rows_by_index = dict(zip(distinct_indices, distinct_rows, strict=True))
        rows = self._sampled_rows = [rows_by_index[index] for index in local_indices]
        return self._filter_groups(rows, row_count) if len(rows) > row_count else GenerationBatch(rows)

    def _take_candidates(self) -> list[PromptCandidate]:
        """Return the candidates of the current step, and record their metrics."""
        candidates = self._prompts.get_candidates(self.state.global_step, self._policy.save)
        # With `grpo.players`, the logged models act in the reward's rollouts, so no fallback policy is needed.
        approximate_fraction = 0.0
        if not self._settings.players:
            approximate_fraction = fmean(candidate.row["approximate"] for candidate in candidates)
        self.record_step_metric("prompts/mistakes", fmean(candidate.has_high_regret for candidate in candidates))
        self.record_step_metric("prompts/regret", fmean(candidate.regret for candidate in candidates))
        self.record_step_metric("prompts/approximate", approximate_fraction)
        return candidates

    def _append_predictions(self, rows: list[TrainingRow]) -> list[TrainingRow]:
        """Train the opponent head on `rows`, if there is one, and return them with its predictions in the prompts."""
        if self.head_callback is None:
            return rows
        pass_count = min(self.args.gradient_accumulation_steps, len(rows))
        prompts = []
        for index in range(pass_count):
            shard = _select_shard(rows, index, pass_count)
            prompts += self.head_callback.accumulate_gradients(shard, len(shard) / len(rows))
        return [row | {"prompt": prompt} for row, prompt in zip(rows, prompts, strict=True)]

    def _select_local_shard[Item](self, items: list[Item]) -> list[Item]:
        return _select_shard(items, self.accelerator.process_index, self.accelerator.num_processes)

    def _filter_groups(self, rows: list[TrainingRow], row_count: int) -> GenerationBatch:
        """Sample a completion for each of `rows`, and keep the groups with the largest reward dispersion.

        The groups of all processes are ranked together, and each process receives `row_count` of the kept rows.
        """
        group_size = self.num_generations
        columns = transpose_rows(rows)
        completions = self.sample_completions(columns["prompt"])
        rewards = gather_items(self.reward_funcs[0](completion_ids=completions.token_ids, **columns))
        dispersions = compute_reward_dispersion(rewards, group_size)
        self.record_step_metric("prompts/no_variance", float((dispersions == 0).mean()))
        kept_group_count = row_count * self.accelerator.num_processes // group_size
        kept_indices = self._select_local_shard(select_top_groups(dispersions, kept_group_count, group_size))

        def gather_kept[Item](local_items: list[Item]) -> list[Item]:
            all_items = gather_items(local_items)
            return [all_items[index] for index in kept_indices]

        token_ids, log_probabilities, _ = completions
        kept_completions = SampledCompletions(
            gather_kept(token_ids),
            gather_kept(log_probabilities) if log_probabilities else log_probabilities,
        )
        return GenerationBatch(gather_kept(rows), kept_completions)


def _share_scenario(recipe: Recipe) -> Scenario:
    """Return the scenario of the training states. A finished log has its own, which only the main process reads."""
    scenario = load_scenario(recipe.scenario)
    if recipe.log and PartialState().is_main_process:
        with LogReader(recipe.log) as log:
            scenario = select_training_runs(log, recipe.seat)[0].header.scenario
    return broadcast_value(scenario, Scenario)


def _select_shard[Item](items: list[Item], index: int, shard_count: int) -> list[Item]:
    """Split `items` into `shard_count` consecutive parts whose lengths differ by at most 1, and return one."""
    return items[len(items) * index // shard_count : len(items) * (index + 1) // shard_count]


def build_grpo_config(recipe: Recipe, output_directory: str | os.PathLike[str]) -> GRPOConfig:
    """Return TRL's configuration for `recipe`, with the checkpoints in `output_directory`."""
    settings = recipe.grpo
    completions_per_step = settings.prompts * settings.generations
    arguments = {
        **build_training_arguments(recipe, settings, settings.total_steps, output_directory),
        "max_steps": settings.total_steps,
        "shuffle_dataset": False,
        "num_generations": settings.generations,
        "per_device_train_batch_size": completions_per_step // recipe.processes // settings.accumulation,
        "max_completion_length": recipe.max_tokens,
        "temperature": settings.temperature if settings.samples_completions else 1.0,
        "beta": settings.beta if settings.samples_completions else 0,  # With 0, TRL keeps no reference adapter.
        "scale_rewards": settings.scale_rewards,
        "chat_template_kwargs": {"enable_thinking": recipe.thinking},
        "pad_to_multiple_of": None,
    }
    return create_trl_config(recipe, "grpo", arguments)


def train_grpo(recipe: Recipe, directory: RunDirectory) -> None:
    """Train the run's SFT adapter through all stages of `recipe.grpo`, and save the GRPO adapter."""
    half_thread_count = max(torch.get_num_threads() // 2, 1)
    if recipe.is_adapter_acting and not torch.cuda.is_available():
        # The trainer and the actors each take half of the cores. Two thread pools on the same cores nearly stall.
        torch.set_num_threads(half_thread_count)
    with open_shared_prompts(recipe, directory, half_thread_count) as prompts:
        policy = PolicyModel.load(recipe, str(directory.get_adapter_path("sft")))
        limit_gpu_allocator(recipe, "grpo")
        with preserve_adapter_precision(policy.model):
            trainer = _CurriculumTrainer(recipe, directory, policy, prompts)
        with open_sampler(recipe, policy.model, trainer.eos_token_ids, Path(trainer.args.output_dir)) as sampler:
            if sampler:
                trainer.use_sampler(sampler)
            run_training_loop(trainer, policy, trainer.head_callback, recipe, directory, "grpo")
