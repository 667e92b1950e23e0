"""Measures the time and peak memory of the commands that read a log, including start-up.

The logs have increasing numbers of episodes, very large episodes, or one run per episode.
"""

import tempfile
from pathlib import Path

import gymnasium
from measurement import SPEEDRUN_COMMAND, measure_command

from actors import simulate
from replay import Recorder


def write_one_run_per_episode(log_path: Path, episode_count: int) -> None:
    """Write a log in which each episode is a separate run, as the OpenEnv server does."""
    with gymnasium.make("speedrun:SpeedRun-v0", recorder=Recorder(log_path)) as env:
        for seed in range(episode_count):
            env.reset(seed=seed)
            is_terminated = False
            while not is_terminated:
                _, _, is_terminated, _, _ = env.step([seed % 4, 0, 0, 0])


def measure_log_readers(label: str, log_path: Path, episode_count: int) -> None:
    """Run each command on a log of `episode_count` episodes, and print one line of results."""
    directory = log_path.parent
    last_episode = ("--episode", episode_count - 1)
    commands: dict[str, tuple[object, ...]] = {
        "show": ("show", log_path, *last_episode),
        "fork": ("fork", log_path, *last_episode, "--step", 10, "--action", "best", "--out", directory / "forks.db"),
        "export": ("export", log_path, "--out", directory / "rows.parquet"),
        "eval": ("eval", log_path),
        "report": ("report", log_path, "--out", directory / "report.html"),
        "data": (
            *("train", "cpu", "--log", log_path, "--phase=data", "--set=data.examples=500"),
            *("--out", directory / log_path.stem),
        ),
    }
    results = []
    for name, arguments in commands.items():
        measurement = measure_command(*SPEEDRUN_COMMAND, *arguments, "--json")
        results.append(f"{name} {measurement.seconds:.1f} s, {measurement.peak_megabytes:.0f} MB")
    print(f"{label}:", "; ".join(results), flush=True)


def main(directory: Path) -> None:
    """Write each log in `directory`, and measure its readers."""
    for episode_count in (1000, 100_000, 1_000_000):
        log_path = directory / f"{episode_count}.db"
        simulate(episodes=episode_count, log=log_path)
        measure_log_readers(f"{episode_count:,}", log_path, episode_count)

    log_path = directory / "large-episodes.db"
    simulate(episodes=100, scenario={"seats": 16, "steps": 1000}, log=log_path)
    measure_log_readers("100 of 16 seats x 1,000 steps", log_path, 100)

    log_path = directory / "many-runs.db"
    write_one_run_per_episode(log_path, 20_000)
    measure_log_readers("20,000 in separate runs", log_path, 20_000)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory))
