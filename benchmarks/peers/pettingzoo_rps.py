"""Prints the number of joint steps per second of PettingZoo's rps_v2 through its parallel API, excluding start-up."""

import random
import time

import pettingzoo

STEP_COUNT = 40_000


def main() -> None:
    """Time random play, including resets."""
    env = pettingzoo.make("parallel", "classic/rps-v2", max_cycles=20)
    joint_actions = [{agent: random.randrange(3) for agent in env.possible_agents} for _ in range(STEP_COUNT)]
    env.reset(seed=0)
    start_time = time.perf_counter()
    for joint_action in joint_actions:
        env.step(joint_action)
        if not env.agents:
            env.reset()
    print(STEP_COUNT / (time.perf_counter() - start_time))


if __name__ == "__main__":
    main()
