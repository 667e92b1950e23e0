"""Trains PPO on the vector environment, and compares it with the heuristic on the test split.

Usage: python examples/ppo.py [ITERATION_COUNT]
"""

import sys
import tempfile
from typing import NamedTuple

import gymnasium
import numpy as np
import torch
from torch import Tensor, nn

from actors import simulate
from replay.stats.intervals import compute_interval, format_interval

ENVIRONMENT_COUNT = 512
HORIZON = 20
TEST_EPISODE_COUNT = 10_000
EPOCH_COUNT = 2
MINIBATCH_SIZE = 1024
DISCOUNT = 0.95
GAE_LAMBDA = 0.5
CLIP_RANGE = 0.2
VALUE_COEFFICIENT = 0.1
ENTROPY_COEFFICIENT = 0.01


class Trajectories(NamedTuple):
    """One episode from each environment. Every tensor is indexed by [step, episode]."""

    observations: Tensor
    actions: Tensor
    log_probabilities: Tensor
    values: Tensor
    rewards: Tensor


class Policy(nn.Module):  # type: ignore[misc]
    """A network with one output head for the state's value, and one for each of an action's four fields."""

    def __init__(self, feature_count: int, field_sizes: list[int]) -> None:
        super().__init__()
        self.head_sizes = [1, *field_sizes]
        self.network = nn.Sequential(
            nn.Linear(feature_count, 128),
            nn.ReLU(),
            nn.Linear(128, 128),
            nn.ReLU(),
            nn.Linear(128, sum(self.head_sizes)),
        )

    def forward(self, observations: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return the state values, and the log probabilities of each action field's choices."""
        values, *field_logits = self.network(observations).split(self.head_sizes, -1)
        return values[..., 0], [logits.log_softmax(-1) for logits in field_logits]


def compute_log_probability(fields: list[Tensor], actions: Tensor) -> Tensor:
    """Return the log probability of `actions`, given the log probabilities of each field's choices."""
    return sum(field.gather(-1, actions[..., [index]])[..., 0] for index, field in enumerate(fields))


def play_episodes(policy: Policy, env: gymnasium.vector.VectorEnv, seed: int, greedy: bool = False) -> Trajectories:
    """Play one episode in each environment of `env`."""
    observation_array, _ = env.reset(seed=seed)
    steps = []
    for _ in range(HORIZON):
        observations = torch.from_numpy(observation_array)
        with torch.no_grad():
            values, fields = policy(observations)
        choices = [field.argmax(-1, keepdim=True) if greedy else field.exp().multinomial(1) for field in fields]
        actions = torch.cat(choices, -1)
        observation_array, rewards, *_ = env.step(actions.numpy())
        log_probabilities = compute_log_probability(fields, actions)
        steps.append((observations, actions, log_probabilities, values, torch.from_numpy(rewards).float()))
    return Trajectories(*(torch.stack(column) for column in zip(*steps, strict=True)))


def compute_advantages(trajectories: Trajectories) -> Tensor:
    """Return the generalized advantage estimate of each step."""
    advantages = torch.zeros_like(trajectories.rewards)
    next_return = 0
    for step in reversed(range(HORIZON)):
        advantages[step] = trajectories.rewards[step] + DISCOUNT * next_return - trajectories.values[step]
        next_return = trajectories.values[step] + GAE_LAMBDA * advantages[step]
    return advantages


def update_policy(policy: Policy, optimizer: torch.optim.Optimizer, trajectories: Trajectories) -> None:
    """Optimize PPO's clipped objective on `trajectories` for `EPOCH_COUNT` epochs."""
    all_advantages = compute_advantages(trajectories)
    columns = [
        trajectories.observations,
        trajectories.actions,
        trajectories.log_probabilities,
        all_advantages,
        trajectories.values + all_advantages,
    ]
    columns = [column.flatten(0, 1) for column in columns]
    for _ in range(EPOCH_COUNT):
        for rows in torch.randperm(all_advantages.numel()).split(MINIBATCH_SIZE):
            observations, actions, old_log_probabilities, advantages, returns = (column[rows] for column in columns)
            values, fields = policy(observations)
            ratio = (compute_log_probability(fields, actions) - old_log_probabilities).exp()
            advantages = advantages - advantages.mean()
            objective = torch.min(ratio * advantages, ratio.clamp(1 - CLIP_RANGE, 1 + CLIP_RANGE) * advantages)
            entropy = -sum((field.exp() * field).sum(-1) for field in fields)
            loss = VALUE_COEFFICIENT * (values - returns) ** 2 - objective - ENTROPY_COEFFICIENT * entropy
            optimizer.zero_grad()
            loss.mean().backward()
            optimizer.step()


def main(iteration_count: int | str = 600) -> float:
    """Train a policy, print its score and the heuristic's, and return its mean episode reward."""
    torch.manual_seed(0)
    env = gymnasium.make_vec("speedrun:SpeedRun-v0", ENVIRONMENT_COUNT, pool="wild")
    assert isinstance(env.single_observation_space, gymnasium.spaces.Box)
    assert isinstance(env.single_action_space, gymnasium.spaces.MultiDiscrete)
    policy = Policy(env.single_observation_space.shape[0], env.single_action_space.nvec.tolist())
    optimizer = torch.optim.Adam(policy.parameters())
    for seed, learning_rate in enumerate(np.linspace(2e-3, 0, int(iteration_count), endpoint=False)):
        optimizer.param_groups[0]["lr"] = learning_rate
        update_policy(policy, optimizer, play_episodes(policy, env, seed))

    test_env = gymnasium.make_vec("speedrun:SpeedRun-v0", TEST_EPISODE_COUNT, pool="wild", split="test")
    scores = play_episodes(policy, test_env, seed=1, greedy=True).rewards.sum(0)
    with tempfile.TemporaryDirectory() as directory:
        heuristic = simulate(episodes=TEST_EPISODE_COUNT, seed=1, split="test", log=f"{directory}/log.db").seats[0]
    score = compute_interval(float(scores.mean()), float(scores.std()) / TEST_EPISODE_COUNT**0.5, TEST_EPISODE_COUNT)
    print(f"PPO: {format_interval(score, with_label=True)}; the heuristic: {heuristic.format_reward()}")
    return score.mean


if __name__ == "__main__":
    main(*sys.argv[1:])
