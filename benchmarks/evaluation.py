"""Times the planner, fetching one state from logs of four sizes, and the lookahead reward.

It requires Linux's `taskset`.
"""

import random
import secrets
import statistics
import tempfile
import time
from pathlib import Path

from measurement import SPEEDRUN_COMMAND, Rate, measure_command

from actors import simulate
from replay import ReplayReward, training_rows
from speedrun import Action
from speedrun.constants import LOCATIONS, SIGNALS, STRATEGIES

LOG_EPISODE_COUNTS = (100, 1000, 10_000, 1_000_000)
FETCH_COUNT = 500
GROUP_COUNT = 128
COMPLETIONS_PER_GROUP = 8


def time_planner(log_path: Path) -> None:
    """Print the decisions per second of `speedrun run --agent planner` on one core."""
    command = ("taskset", "-c", 0, *SPEEDRUN_COMMAND, "run", "--agent", "planner", "--log", log_path, "--json")
    measure_command(*command, "--episodes", 1)  # Fills the Numba cache.
    rate = Rate.from_duration(measure_command(*command, "--episodes", 500))
    print(f"planner, one core, including start-up: {rate.per_second:.0f} decisions/s (target 200)")


def time_state_fetch(log_path: Path, episode_count: int) -> None:
    """Write a log, and print the median time of the `step` reward of one reply, which is dominated by the fetch."""
    run_id = simulate(episodes=episode_count, log=log_path).run_id
    warm_reward = ReplayReward(log_path, "step")
    cold_seconds: list[float] = []
    warm_seconds: list[float] = []
    for _ in range(FETCH_COUNT):
        episodes = [random.randrange(episode_count)]
        steps = [random.randint(1, 20)]
        cold_reward = ReplayReward(log_path, "step")
        for reward, seconds in ((cold_reward, cold_seconds), (warm_reward, warm_seconds)):
            start_time = time.perf_counter()
            reward(["pass"], run_id=[run_id], episode=episodes, step=steps)
            seconds.append(time.perf_counter() - start_time)
    cold_ms = 1000 * statistics.median(cold_seconds)
    warm_ms = 1000 * statistics.median(warm_seconds)
    print(f"one state of {episode_count:,} episodes: {cold_ms:.1f} ms with opening the log, {warm_ms:.1f} ms without")


def sample_reply() -> str:
    """Return a random valid reply with a unique prefix, so that no cache of parsed text applies."""
    action = Action(random.choice(LOCATIONS), random.choice(STRATEGIES), random.randint(0, 10), random.choice(SIGNALS))
    return f"Thought {secrets.token_hex(8)}. {action.to_text()}"


def time_lookahead_reward(log_path: Path) -> None:
    """Print the median time of the `lookahead` reward for one batch of GRPO groups."""
    reward = ReplayReward(log_path)
    seconds = []
    for _ in range(5):
        prompt_rows = training_rows(log_path, GROUP_COUNT, seed=secrets.randbits(32))
        rows = [dict(row) for row in prompt_rows for _ in range(COMPLETIONS_PER_GROUP)]
        columns = {name: [row[name] for row in rows] for name in rows[0]}
        replies = [sample_reply() for _ in rows]
        start_time = time.perf_counter()
        reward(replies, **columns)
        seconds.append(time.perf_counter() - start_time)
    median = statistics.median(seconds)
    print(
        f"lookahead, {len(replies):,} completions at {GROUP_COUNT} states of {log_path.stem} episodes: {median:.2f} s"
    )


def main(directory: Path) -> None:
    """Run the benchmarks, with their logs in `directory`."""
    time_planner(directory / "planner.db")
    for episode_count in LOG_EPISODE_COUNTS:
        time_state_fetch(directory / f"{episode_count}.db", episode_count)
    time_lookahead_reward(directory / f"{LOG_EPISODE_COUNTS[-1]}.db")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory))
