"""Measures how much reward information about the opponents adds to the brief prompt in `cutthroat`.

Usage: python benchmarks/opponent_information.py

A small network is distilled from the learned action values of the complete state. Its input is the fields that the
brief prompt shows, alone, with the opponents' true kinds, or with the forecast of their next moves. The true kinds are
what a perfect opponent head would predict.
"""

import argparse
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from replay.stats.intervals import compute_array_standard_error, compute_interval, format_interval
from speedrun import load_scenario
from speedrun.constants import Context, Kind, Location, Note, Signal, Split
from speedrun.engine.dealing import DealGenerator
from speedrun.engine.parameters import build_parameters
from speedrun.engine.state import MAX_TRUST, Array, State, View
from speedrun.planner.belief import Belief
from speedrun.planner.forecast import forecast_moves
from speedrun.simulator import BatchSimulator
from trainers.config.recipe import MAIN_POOLS
from trainers.config.value import Value
from trainers.value.fitting import run_value_iteration
from trainers.value.network import FitArguments

SCENARIO = load_scenario("cutthroat")
PARAMETERS_ARRAY = build_parameters(SCENARIO)
KIND_COUNT = Kind.CHAMELEON + 1
WIDTH = 96
BATCH_SIZE = 256
LEARNING_RATE = 8e-3
MAX_REGRET = 6

# Maps the complete states to one move per episode.
type Policy = Callable[[State], Array]
# Maps the complete states to a network's inputs.
type Encoder = Callable[[State], Tensor]


def flatten_fields(fields: Sequence[Array]) -> Tensor:
    """Concatenate `fields`, whose first axis is the episode, to a tensor that is indexed by [episode, input]."""
    return torch.from_numpy(np.hstack([np.asarray(field, np.float32).reshape(len(field), -1) for field in fields]))


def encode_prompt(states: State) -> Tensor:
    """Return the fields of seat 0's brief prompt."""
    private, public = states.private[:, 0], states.public
    step = private["step"]
    played_steps = np.maximum(step - 1, 1)[:, None]
    tokens = public["tokens"][:, 0]
    trust = states.trust[:, 1:, 0] / MAX_TRUST
    card_effects = np.sqrt(PARAMETERS_ARRAY[0].cards.factors[private["card"]]) - 1
    is_real = (private["note"] == Note.REAL)[:, None]
    fields = [
        private["weights"] * 3 - 1,
        np.eye(len(Context))[private["context"]],
        *(step / 10 - 1, step == SCENARIO.steps, step == 1),
        *(tokens / 7, np.minimum(tokens, SCENARIO.opponents.bribe)),
        private["locked_out"],
        *(card_effects * is_real, card_effects * ~is_real),
        np.eye(len(Location))[public["location"]],
        public["strategy"],
        np.eye(len(Signal))[public["signal"]],
        *(public["paid"] > 0, public["paid"] / 2),
        *(public["visits"] / played_steps[:, None] * 2, public["defections"] / played_steps * 2),
        # The prompt shows trust only below its initial value.
        *(np.minimum(trust, SCENARIO.trust.start) * 4 - 1, trust < SCENARIO.opponents.grudge_trust),
    ]
    return flatten_fields(fields)


def encode_kinds(states: State) -> Tensor:
    """Return the fields of the brief prompt, and the opponents' true kinds. A held-out kind is unknown."""
    kinds = states.private["kind"][:, 1:]
    one_hot_kinds = np.eye(KIND_COUNT)[np.where(kinds < KIND_COUNT, kinds, Kind.UNKNOWN)]
    return torch.hstack([encode_prompt(states), flatten_fields([one_hot_kinds])])


class ForecastEncoder:
    """Encodes the fields of the forecast prompt. It must be called once for each step of a batch, in order."""

    def __init__(self) -> None:
        self._belief = Belief(PARAMETERS_ARRAY)

    def __call__(self, states: State) -> Tensor:
        """Return the fields of the brief prompt, and the forecast of each opponent's move in tenths."""
        self._belief.update_belief(View(states.private[:, 0], states.public, states.trust))
        forecasts = [np.column_stack(forecast_moves(self._belief, row))[1:] for row in range(len(states.deal))]
        return torch.hstack([encode_prompt(states), flatten_fields([2 * np.round(forecasts, 1)])])


def play_pools(policy: Policy, pools: Sequence[str], split: Split, seed: int, episode_count: int) -> Array:
    """Play `policy` in seat 0, and return each world's total reward, averaged over `pools`."""
    kinds = [Kind.UNKNOWN, *[None] * (SCENARIO.seats - 1)]
    rewards = []
    for pool in pools:
        worlds = DealGenerator(PARAMETERS_ARRAY, SCENARIO.pools[pool], kinds, seed, split, range(episode_count))
        simulator = BatchSimulator(PARAMETERS_ARRAY, worlds, external_seat_mask=1)
        for _ in range(SCENARIO.steps):
            with torch.no_grad():
                simulator.moves[:, 0] = policy(simulator.state)
            simulator.play_steps()
        rewards.append(simulator.total_rewards[:, 0].copy())
    return np.asarray(np.mean(rewards, axis=0))


def distill_policy(encode: Encoder, inputs: Tensor, advantages: Tensor, moves: Array, step_count: int) -> Policy:
    """Return the greedy policy of a network that maximizes `advantages`, given the `inputs` that `encode` made."""
    torch.manual_seed(0)
    input_count = inputs.shape[1]
    network = nn.Sequential(
        nn.Linear(input_count, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, len(moves))
    )
    optimizer = torch.optim.Adam(network.parameters(), fused=True)
    for step in range(step_count):
        remaining_fraction = 1 - step / step_count
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * remaining_fraction
        rows = torch.randint(len(inputs), (BATCH_SIZE,))
        log_probabilities = network(inputs[rows]).log_softmax(1)
        expected_advantage = (log_probabilities.exp() * advantages[rows]).sum(1).mean()
        entropy = -(log_probabilities.exp() * log_probabilities).sum(1).mean()
        cross_entropy = -((advantages[rows] / 0.15).softmax(1) * log_probabilities).sum(1).mean()
        optimizer.zero_grad()
        (-expected_advantage - 0.05 * entropy + 0.3 * remaining_fraction * cross_entropy).backward()
        optimizer.step()
    return lambda states: moves[network(encode(states)).argmax(1).numpy()]


def main() -> None:
    """Print the mean reward of the teacher and of each distilled policy."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--episodes", type=int, default=1000, help="the number of validation episodes per pool")
    parser.add_argument("--fit-steps", type=int, default=Value().steps, help="the teacher's optimizer steps")
    parser.add_argument("--distill-steps", type=int, default=2500, help="each policy's optimizer steps")
    options = parser.parse_args()
    if options.episodes < 2:
        parser.error("--episodes must be at least 2")
    torch.set_num_threads(1)
    teacher = run_value_iteration(FitArguments(SCENARIO, (*MAIN_POOLS, "wild"), Value(options.fit_steps), 7, 0))
    move_indices = np.flatnonzero(teacher.moves["offer"] <= SCENARIO.opponents.bribe)
    moves = teacher.moves[move_indices]
    rng = np.random.default_rng(0)
    encoders: dict[str, Encoder] = {
        "the brief prompt": encode_prompt,
        "with the true kinds": encode_kinds,
        "with the forecast": ForecastEncoder(),
    }
    input_batches: dict[str, list[Tensor]] = {name: [] for name in encoders}
    value_batches = []

    def record_examples(states: State) -> Array:
        values = teacher.predict_action_values(states)[1][:, move_indices]
        for name, encode in encoders.items():
            input_batches[name].append(encode(states))
        value_batches.append(values)
        temperatures = np.where(rng.random((len(values), 1)) < 0.2, 0.7, 0.1)  # A fifth of the moves explore.
        return np.asarray(moves[(values.numpy() + temperatures * rng.gumbel(size=values.shape)).argmax(1)])

    play_pools(record_examples, MAIN_POOLS, "train", 5, 2 * options.episodes)
    values = torch.cat(value_batches)
    advantages = (values - values.amax(1, keepdim=True)).clamp(min=-MAX_REGRET)
    policies = {
        name: distill_policy(encode, torch.cat(input_batches[name]), advantages, moves, options.distill_steps)
        for name, encode in encoders.items()
    }
    policies["the teacher"] = lambda states: teacher.moves[teacher.predict_action_values(states)[1].argmax(1).numpy()]
    for pools in (MAIN_POOLS, ["heldout"]):
        rewards = {
            name: play_pools(policy, pools, "validation", 1, options.episodes) for name, policy in policies.items()
        }
        reference_rewards = rewards.pop("the brief prompt")
        print(f"{', '.join(pools)}\n  the brief prompt: {reference_rewards.mean():.2f}")
        for name, world_rewards in rewards.items():
            gains = world_rewards - reference_rewards
            gain = compute_interval(float(gains.mean()), float(compute_array_standard_error(gains)), len(gains))
            print(f"  {name}: {world_rewards.mean():.2f}, a gain of {format_interval(gain)}", flush=True)


if __name__ == "__main__":
    main()
