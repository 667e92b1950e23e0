"""Compares `speedrun run` and `speedrun verify` with their peers, and measures start-up, memory, export and rewards.

The time of a SpeedRun command includes its start-up and writing the log.
"""

import secrets
import statistics
import sys
import tempfile
import time
from pathlib import Path

from measurement import SPEEDRUN_COMMAND, Measurement, Rate, compare_rates, measure_command, measure_peer

from replay import ReplayReward, training_rows
from speedrun import Action
from speedrun.constants import LOCATIONS, STRATEGIES

PYTHON_AGENT = f"{Path(__file__).parent.parent / 'examples' / 'agents.py'}:wary"


def measure_run(log_path: Path, episode_count: int, *options: object) -> Measurement:
    """Measure `speedrun run`, replacing the log at `log_path`."""
    log_path.unlink(missing_ok=True)
    return measure_command(*SPEEDRUN_COMMAND, "run", "--episodes", episode_count, "--log", log_path, "--json", *options)


def measure_run_rate(log_path: Path, episode_count: int, *options: object) -> Rate:
    """Return the steps per second of `speedrun run`."""
    return Rate.from_duration(measure_run(log_path, episode_count, *options))


def measure_start_rate(*command: object) -> Rate:
    """Return the reciprocal of a command's duration."""
    return Rate.from_duration(measure_command(*command, parse_output=False), count=1)


def compare_throughput(log_path: Path) -> None:
    """Compare a scripted agent and a Python agent with PettingZoo."""
    peer = {"PettingZoo rps_v2": lambda: measure_peer("pettingzoo_rps")}
    scripted_run = {"run, 250,000 episodes": lambda: measure_run_rate(log_path, 250_000)}
    python_run = {"run, a Python function": lambda: measure_run_rate(log_path, 25_000, "--agent", PYTHON_AGENT)}
    compare_rates({**peer, **scripted_run}, target_ratio=20)
    compare_rates({**peer, **python_run}, target_ratio=2)


def compare_talk(log_path: Path) -> None:
    """Compare scripted speakers with TextArena."""
    peer = {"TextArena ThreePlayerIPD": lambda: measure_peer("textarena_ipd")}
    options = ("--scenario", "negotiation", "--agent", "Honest")
    compare_rates({**peer, "run, negotiation": lambda: measure_run_rate(log_path, 50_000, *options)}, target_ratio=10)


def compare_start_up(log_path: Path) -> None:
    """Compare `--help` and a run of one episode with importing Numba."""
    numba_import = {"import numba": lambda: measure_start_rate(sys.executable, "-c", "import numba")}
    help_command = {"--help": lambda: measure_start_rate(*SPEEDRUN_COMMAND, "--help")}
    shortest_run = {"run, one episode": lambda: Rate.from_duration(measure_run(log_path, 1), count=1)}
    compare_rates({**numba_import, **help_command}, target_ratio=1, unit="starts/s", round_count=10)
    compare_rates({**numba_import, **shortest_run}, target_ratio=1 / 4, unit="starts/s", round_count=10)


def compare_verification(log_path: Path) -> None:
    """Compare `speedrun verify` with replay in `eventsourcing`, and print the size of the log."""
    step_count = measure_run(log_path, 500_000).output["steps"]
    verify_command = (*SPEEDRUN_COMMAND, "verify", log_path, "--json")
    compare_rates(
        {
            "eventsourcing replay": lambda: measure_peer("eventsourcing_replay"),
            "verify, 500,000 episodes": lambda: Rate.from_duration(measure_command(*verify_command), step_count),
        },
        target_ratio=40,
    )
    print(f"log size: {log_path.stat().st_size / step_count:.0f} bytes per step (target: at most 100)")


def time_exports(log_path: Path) -> None:
    """Print the rows per second of each export format."""
    for file_name in ("rows.parquet", "rows.jsonl"):
        output_path = log_path.with_name(file_name)
        measurement = measure_command(*SPEEDRUN_COMMAND, "export", log_path, "--out", output_path, "--json")
        output_path.unlink()
        print(f"export to {file_name}: {measurement.output['rows'] / measurement.seconds:,.0f} rows/s")


def time_rewards(log_path: Path) -> None:
    """Print the median time that each reward mode takes for a group of eight replies at one state."""
    rows = list(training_rows(log_path, 300, seed=secrets.randbits(32)))
    replies = [Action(location, strategy).to_text() for location in LOCATIONS for strategy in STRATEGIES]
    for mode in ("step", "lookahead"):
        reward = ReplayReward(log_path, mode)
        seconds = []
        for row in rows:
            start_time = time.perf_counter()
            reward(replies, **{name: [value] * len(replies) for name, value in row.items()})
            seconds.append(time.perf_counter() - start_time)
        print(f"{mode} reward, a group of 8 at a random state: median {1000 * statistics.median_high(seconds):.1f} ms")


def main(log_path: Path) -> None:
    """Run the benchmarks, each of which overwrites the log at `log_path`."""
    measure_run(log_path, 10)  # Fills the Numba cache.
    compare_throughput(log_path)
    compare_talk(log_path)
    compare_start_up(log_path)
    for episode_count in (10_000, 100_000, 1_000_000):
        print(f"peak memory, {episode_count:,} episodes: {measure_run(log_path, episode_count).peak_megabytes:.0f} MB")
    for transport in ("ipc", "tcp"):
        rate = measure_run_rate(log_path, 250_000, "--transport", transport)
        print(f"{transport}, 250,000 episodes: {rate.per_second:,.0f} steps/s")
    compare_verification(log_path)
    measure_run(log_path, 20_000)
    time_exports(log_path)
    time_rewards(log_path)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(temporary_directory, "log.db"))
