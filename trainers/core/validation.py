"""Measures a model's regret on a fixed set of states.

The training states change from step to step, so the training reward cannot show progress.
"""

import copy
import itertools
import random
from statistics import fmean
from typing import NamedTuple

from actors.backends.config import PromptRenderer
from actors.backends.decoding import BatchDecoder
from actors.backends.opponent_head import HeadInput
from replay.counterfactual.regret import create_decision_rollouts, plan_best_move
from replay.log.reader import LogReader
from replay.playback.decisions import Decision, sample_decisions
from speedrun.config.scenario_loader import load_scenario
from speedrun.engine.state import Array
from speedrun.planner.belief import Belief
from speedrun.planner.choices import decode_choices
from speedrun.planner.rollout import RolloutEvaluator
from speedrun.planner.talk_values import TalkEvaluator
from trainers.config.recipe import Data, Recipe
from trainers.core.policy_model import PolicyModel
from trainers.dataset import generate_state_log
from trainers.reporting.metrics import VALIDATION_REGRET, VALIDATION_VALIDITY
from trainers.run_directory import RunDirectory
from trainers.value.network import ValueNetwork
from trainers.value.storage import load_value_function

# The mean regret of the greedy completions, relative to the best move of the learned value function.
VALIDATION_VALUE_REGRET = "validation/value_regret"

_ROLLOUT_COUNT = 128
_BATCH_SIZE = 32


class _LearnedValues(NamedTuple):
    network: ValueNetwork
    belief: Belief
    best_value: float

    def compute_regret(self, move: Array) -> float:
        return self.best_value - float(self.network.estimate_belief_values(self.belief, 0, move)[0])


class _ValidationState(NamedTuple):
    head_input: HeadInput
    rollouts: RolloutEvaluator | TalkEvaluator
    planner_move_value: float
    learned_values: _LearnedValues | None
    is_talking: bool


class ValidationSet:
    """The validation states of a run, with the rollouts that value a move or a talk turn in each.

    The states depend only on the scenario and on `validation.states`, so that different runs can be compared.
    """

    def __init__(self, recipe: Recipe, directory: RunDirectory, policy: PolicyModel) -> None:
        self._policy = policy
        self._scenario = load_scenario(recipe.scenario)
        self._decoder = BatchDecoder(policy.model, policy.chat_format.stop_token_ids, 0, recipe.max_tokens)
        state_count = recipe.validation.states
        render_prompt = PromptRenderer(recipe.prompt)
        log_path = directory.log_directory / f"validation-{state_count}.db"
        generate_state_log(recipe, Data(examples=state_count), log_path, split="validation", seed=0)
        value_function = load_value_function(recipe, directory)
        with LogReader(log_path) as log:
            decisions = sample_decisions(log.read_runs(), 0, state_count, random.Random(0), include_talk=True)
            self._states = [_build_state(decision, render_prompt, value_function) for decision in decisions]
        # Prompts of similar length need less padding in a batch.
        self._states.sort(key=lambda state: len(str(state.head_input.prompt)))

    def compute_metrics(self) -> dict[str, float]:
        """Return the mean regrets and the validity of the model's greedy completions, by metric key."""
        regrets = []
        value_regrets = []
        validities = []
        for state, completion in zip(self._states, self._generate_completions(), strict=True):
            choices = decode_choices([completion], self._scenario, 0, is_talking=state.is_talking)
            regrets.append(state.planner_move_value - state.rollouts.estimate_values(choices)[0])
            validities.append(not choices["fault"][0])
            if state.learned_values:
                value_regrets.append(state.learned_values.compute_regret(choices))
        metrics = {VALIDATION_REGRET: fmean(regrets), VALIDATION_VALIDITY: fmean(validities)}
        if value_regrets:
            metrics[VALIDATION_VALUE_REGRET] = fmean(value_regrets)
        return metrics

    def _generate_completions(self) -> list[str]:
        chat_format = self._policy.chat_format
        self._decoder.clear_prefix_cache()  # The weights have changed since the previous checkpoint.
        completions: list[str] = []
        for states in itertools.batched(self._states, _BATCH_SIZE, strict=False):
            prompt_ids = chat_format.encode(self._policy.build_prompts([state.head_input for state in states]))
            unused_seeds = [0] * len(prompt_ids)
            completions += map(chat_format.decode, self._decoder.generate(prompt_ids, unused_seeds))
        return completions


def _build_state(decision: Decision, render_prompt: PromptRenderer, network: ValueNetwork | None) -> _ValidationState:
    rollouts = create_decision_rollouts(decision, "validate", _ROLLOUT_COUNT)
    observation = decision.observation
    head_input = HeadInput.from_observation(render_prompt(observation), observation)
    learned_values = None
    # A network that was fitted for `recipe.log` may be of another seat or scenario than the validation states.
    if network and network.can_estimate(decision.belief):
        best_value = float(network.estimate_values(decision, network.useful_moves).max())
        learned_values = _LearnedValues(network, copy.deepcopy(decision.belief), best_value)  # The belief is reused.
    planner_move_value = rollouts.estimate_values(plan_best_move(decision))[0]
    return _ValidationState(head_input, rollouts, planner_move_value, learned_values, decision.talk_round > 0)
