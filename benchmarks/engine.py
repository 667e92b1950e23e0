"""Compares the engine, with scripted seats and no actors, with JaxMARL on one core, and then one core with two.

It requires Linux's `taskset`.
"""

import os
import secrets
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from measurement import Measurement, Rate, compare_rates, measure_command, measure_peer

from speedrun import load_scenario
from speedrun.constants import Kind
from speedrun.engine.parameters import build_parameters
from speedrun.simulator import simulate_scripted_returns

EPISODE_COUNT = 300_000
# With this argument, the script prints the rate of its own process.
WORKER_ARGUMENT = "worker"


def measure_steps_per_second(episode_count: int) -> float:
    """Return the engine's rate in this process, including the time to sample the worlds."""
    scenario = load_scenario()
    start_time = time.perf_counter()
    kinds = [Kind.HEURISTIC, None, None]
    seed = secrets.randbits(128)
    pool = scenario.pools["wild"]
    simulate_scripted_returns(build_parameters(scenario), pool, kinds, seed, "train", range(episode_count))
    return episode_count * scenario.steps / (time.perf_counter() - start_time)


def measure_on_cores(*cores: int) -> Rate:
    """Run one worker process on each of `cores` concurrently, and return their total rate."""

    def run_worker(core: int) -> Measurement:
        return measure_command("taskset", "-c", core, sys.executable, __file__, WORKER_ARGUMENT)

    with ThreadPoolExecutor() as executor:
        workers = list(executor.map(run_worker, cores))
    return Rate(sum(worker.output for worker in workers), sum(worker.peak_megabytes for worker in workers))


def main() -> None:
    """Print both comparisons, or this process's rate if it is a worker."""
    measure_steps_per_second(1)  # Compiles the rules.
    if sys.argv[1:] == [WORKER_ARGUMENT]:
        print(measure_steps_per_second(EPISODE_COUNT))
        return
    first_core, second_core, *_ = sorted(os.sched_getaffinity(0))
    jaxmarl = {"JaxMARL coin_game, one core": lambda: measure_peer("jaxmarl_coin_game", "taskset", "-c", first_core)}
    one_core = {"the engine, one core": lambda: measure_on_cores(first_core)}
    two_cores = {"the engine, two cores": lambda: measure_on_cores(first_core, second_core)}
    compare_rates({**jaxmarl, **one_core}, target_ratio=4)
    compare_rates({**one_core, **two_cores}, target_ratio=1.8)


if __name__ == "__main__":
    main()
