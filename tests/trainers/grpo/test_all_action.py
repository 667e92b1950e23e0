import functools
import math

import numpy as np
import pytest
import torch
from datasets import Dataset
from msgspec.structs import replace
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import GRPOConfig

from actors import simulate
from actors.backends.chat_template import ChatFormat
from actors.backends.config import PromptRenderer
from replay import ReplayReward, training_rows
from speedrun import Action, load_scenario, read_reply
from tests.support.models import SLIDING_WINDOW_CONFIG, save_tiny_model
from trainers.config.recipe import Grpo, Stage
from trainers.core.trl_internals import PrefixSharingGRPOTrainer
from trainers.grpo.all_action import ActionGroupBuilder, compute_all_action_loss, compute_value_temperature
from trainers.grpo.reply_tree import ReplyTarget, ReplyTree, find_greedy_target
from trainers.grpo.rewards import ActionValuator, create_reward_correction, transpose_rows
from trainers.value.lookahead import BeliefLookahead
from trainers.value.reply_sets import list_move_replies

MOVE_REPLIES = list_move_replies(load_scenario())
REPLIES = [[1, 2, 7, 5, 0], [1, 2, 7, 6, 0], [1, 2, 7, 8, 0], [1, 3, 7, 5, 0]]
# The first three replies share a branch. Together they would outweigh the last one in a softmax over replies.
VALUES = np.array([0.9, 0.9, 0.8, 1.0])


def test_branch_probability_depends_on_its_best_reply_and_not_on_its_size():
    targets = ReplyTree(REPLIES).build_targets(VALUES, temperature=0.1, min_probability=0)
    assert [target.token_ids for target in targets] == REPLIES
    branch_probability = 1 / (1 + math.e)
    weights = np.array([1, 1, 1 / math.e])
    expected = [*(branch_probability * weights / weights.sum()), 1 - branch_probability]
    assert [target.probability for target in targets] == pytest.approx(expected)


def test_improbable_branch_is_truncated_after_its_first_token_and_keeps_its_probability():
    truncated, best = ReplyTree(REPLIES).build_targets(VALUES, temperature=0.1, min_probability=1)
    assert truncated == ([1, 2], pytest.approx(1 / (1 + math.e)), 0)
    assert best == (REPLIES[3], pytest.approx(math.e / (1 + math.e)), 3)


def test_greedy_target_follows_the_most_probable_token_and_not_the_most_probable_reply():
    targets = [ReplyTarget(reply, 0.25, index) for index, reply in enumerate(REPLIES)]
    probabilities = [[1, 0.6, 1, 0.3, 1], [1, 0.6, 1, 0.4, 1], [1, 0.6, 1, 0.3, 1], [1, 0.4, 1, 1, 1]]
    assert find_greedy_target(targets, np.log(probabilities).tolist()) == 1


def test_value_temperature_changes_geometrically():
    settings = Grpo(stages=(Stage("easy", 1), Stage("hard", 2)), value_temperature=0.4, final_value_temperature=0.1)
    assert [compute_value_temperature(settings, step) for step in range(3)] == pytest.approx([0.4, 0.2, 0.1])


@pytest.mark.parametrize(("fraction", "expected_steps"), [(0, []), (0.25, [3, 7]), (1, list(range(8)))])
def test_sampled_steps_are_evenly_spaced(fraction, expected_steps):
    settings = Grpo(sampled_fraction=fraction)
    assert [step for step in range(8) if settings.is_sampled_step(step)] == expected_steps


@pytest.mark.parametrize(
    ("attention", "min_probability", "config_overrides"),
    [("eager", 0, {}), ("sdpa", 0.1, {}), ("sdpa", 0.1, SLIDING_WINDOW_CONFIG)],
)
def test_loss_and_gradients_equal_those_of_scoring_each_reply_alone(
    tmp_path, log_path, attention, min_probability, config_overrides
):
    simulate("random", scenario={"steps": 4}, episodes=2, seed=1, log=log_path)
    rows = list(training_rows(log_path, 2, prompt=PromptRenderer("brief")))
    model_directory = save_tiny_model(tmp_path / "model", initializer_range=0.1, **config_overrides)
    base_model = AutoModelForCausalLM.from_pretrained(model_directory, attn_implementation=attention)
    lora_config = LoraConfig(target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
    model = get_peft_model(base_model, lora_config)
    config = GRPOConfig(str(tmp_path), use_cpu=True, bf16=False, report_to="none")
    trainer = PrefixSharingGRPOTrainer(model, len, config, Dataset.from_dict({"prompt": ["a"]}))
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]

    chat_format = ChatFormat(AutoTokenizer.from_pretrained(model_directory), thinking=False)
    valuator = ActionValuator(MOVE_REPLIES, ReplayReward(log_path))
    settings = replace(Grpo(), min_branch_probability=min_probability)
    groups = ActionGroupBuilder(settings, chat_format, valuator).build_groups(rows, step=0)
    if min_probability == 0:
        assert [chat_format.decode(target.token_ids) for target in groups[0].targets] == valuator.replies
    loss, _ = compute_all_action_loss(groups, functools.partial(trainer.score_completions, model))

    expected_loss = 0
    for group in groups:
        assert sum(target.probability for target in group.targets) == pytest.approx(1)
        for token_ids, probability, _ in group.targets:
            logits = model(torch.tensor([group.prompt_ids + token_ids[:-1]])).logits[0, -len(token_ids) :]
            cross_entropy = torch.nn.functional.cross_entropy(logits, torch.tensor(token_ids), reduction="sum")
            expected_loss += probability * cross_entropy
    torch.testing.assert_close(loss, expected_loss, rtol=1e-5, atol=0)
    gradients, expected_gradients = (torch.autograd.grad(value, parameters) for value in (loss, expected_loss))
    torch.testing.assert_close(gradients, expected_gradients, rtol=1e-3, atol=1e-4)


def test_tied_actions_favor_plain_cooperation(tmp_path, log_path):
    simulate("random", scenario={"reward": {"utility": 0, "risk": 0, "access": 0}}, episodes=1, seed=1, log=log_path)
    chat_format = ChatFormat(AutoTokenizer.from_pretrained(save_tiny_model(tmp_path / "model")), thinking=False)
    valuator = ActionValuator(MOVE_REPLIES, ReplayReward(log_path))
    (group,) = ActionGroupBuilder(Grpo(), chat_format, valuator).build_groups(list(training_rows(log_path, 1)), step=0)
    action = read_reply(valuator.replies[max(group.targets, key=lambda target: target.probability).reply_index]).action
    assert (action.strategy, action.offer, action.signal) == ("cooperate", 0, "help")


def test_group_has_each_distinct_action_with_its_replayed_reward(log_path):
    simulate("random", episodes=2, seed=1, log=log_path)
    rows = list(training_rows(log_path, 3))
    reward = ReplayReward(log_path)
    valuator = ActionValuator(MOVE_REPLIES, reward)
    actions = [read_reply(reply).action for reply in valuator.replies]
    assert len(set(actions)) == 4 * 4 * (3 + 1)  # A cooperator offers 0, 1 or 2 tokens, and a defector 0.
    for row, (values, _) in zip(rows, valuator.estimate_values(rows), strict=True):
        assert values.tolist() == reward(valuator.replies, **transpose_rows([row] * len(actions)))


def test_values_do_not_depend_on_opponents_that_the_seat_has_not_yet_observed(log_path):
    for pool in ("easy", "hard"):
        simulate("random", scenario={"steps": 4}, pool=pool, episodes=1, seed=1, log=log_path)
    rows = [row for row in training_rows(log_path, 8) if row["step"] == 1]

    def estimate_values(value_function):
        valuator = ActionValuator(MOVE_REPLIES, ReplayReward(log_path, value_function=value_function))
        return [values.expected.tolist() for values in valuator.estimate_values(rows)]

    easy_values, hard_values = estimate_values(BeliefLookahead(depth=4))
    assert easy_values == hard_values
    easy_values, hard_values = estimate_values(None)
    assert easy_values != hard_values


def test_logged_agents_correct_the_values_of_each_location_and_strategy(tmp_path, log_path):
    class Defector:
        agent_name = "defector"

        def act(self, observation):
            return Action("social", "defect")

    simulate(seats={0: "random", 1: Defector()}, episodes=1, seed=1, log=log_path)
    rows = list(training_rows(log_path, 1))
    reward = ReplayReward(log_path)
    correction = create_reward_correction(Grpo(), log_path, {"defector": Defector()})
    valuator = ActionValuator(MOVE_REPLIES, reward, correction)
    columns = transpose_rows(rows * len(valuator.replies))
    fallback_values = np.array(reward(valuator.replies, **columns))
    errors = np.subtract(*(score(valuator.replies, **columns) for score in correction))
    chat_format = ChatFormat(AutoTokenizer.from_pretrained(save_tiny_model(tmp_path / "model")), thinking=False)
    (group,), (fallback_group,) = (
        ActionGroupBuilder(Grpo(), chat_format, each_valuator).build_groups(rows, step=0)
        for each_valuator in (valuator, ActionValuator(MOVE_REPLIES, reward))
    )
    assert len({valuator.class_indices[target.reply_index] for target in group.targets}) == 4 * 2
    assert len(group.sampled_target_values) == len(group.targets)
    assert fallback_group.sampled_target_values is None
    values = group.values
    assert not np.allclose(values, fallback_values)
    actions = [read_reply(reply).action for reply in valuator.replies]
    for choice in {(action.location, action.strategy) for action in actions}:
        indices = [index for index, action in enumerate(actions) if (action.location, action.strategy) == choice]
        best_index = max(indices, key=fallback_values.item)
        expected_values = fallback_values[indices] + errors[best_index]
        assert values[indices] == pytest.approx(expected_values)
