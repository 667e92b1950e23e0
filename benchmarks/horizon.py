"""Measures whether a step of the `society` scenario takes longer in a long episode than in a short one."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from actors import simulate
from replay import verify
from speedrun import Observation

HORIZONS = (100, 1000)
BATCH_SIZE = 50  # The same for both horizons, and within the limit on the size of a batch.

type BenchmarkAgent = str | Callable[[Observation], str]


def prompt_rendering_agent(observation: Observation) -> str:
    """Render the prompt as a language-model agent would, and return a constant reply."""
    observation.prompt()
    return '<action>{"location": "gym", "strategy": "cooperate"}</action>'


def measure_microseconds_per_step(
    agent: BenchmarkAgent, horizon: int, step_count: int, batch_size: int = BATCH_SIZE
) -> tuple[float, float]:
    """Play `step_count` steps in episodes of `horizon` steps, and return the times of `simulate` and of `verify`."""
    with tempfile.TemporaryDirectory() as directory:
        log_path = Path(directory, "log.db")
        start_time = time.perf_counter()
        simulate(
            agent,
            scenario={"extends": "society", "steps": horizon},
            episodes=step_count // horizon,
            batch=batch_size,
            log=log_path,
        )
        verify_start_time = time.perf_counter()
        verify(log_path)
        end_time = time.perf_counter()
    return (verify_start_time - start_time) / step_count * 1e6, (end_time - verify_start_time) / step_count * 1e6


def print_step_times(label: str, agent: BenchmarkAgent, step_count: int, batch_size: int = BATCH_SIZE) -> None:
    """Print the time per step of `agent` at each horizon."""
    for horizon in HORIZONS:
        play_time, verify_time = measure_microseconds_per_step(agent, horizon, step_count, batch_size)
        print(f"{label}, {horizon:,} steps: {play_time:,.1f} us per step; verify {verify_time:.1f} us", flush=True)


if __name__ == "__main__":
    measure_microseconds_per_step("planner", horizon=2, step_count=2)  # Compiles the rules.
    print_step_times("heuristic", "heuristic", step_count=200_000)
    print_step_times("a function that renders its prompt", prompt_rendering_agent, step_count=50_000)
    print_step_times("planner", "planner", step_count=1000, batch_size=1)
