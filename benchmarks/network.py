"""Compares a remote agent with OpenEnv's server, and unbatched episodes with Ray actors.

It requires Linux's `unshare` and `ip`. SpeedRun's times include start-up, and the peers' times do not.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from measurement import PEER_DIRECTORY, SPEEDRUN_COMMAND, Rate, compare_rates, measure_command

# Runs the command that follows it in a network namespace that has only the loopback interface.
LOOPBACK_LAUNCHER = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def measure_remote_agent(episode_count: int) -> Rate:
    """Return the steps per second of `speedrun host` with one seat filled by `speedrun join`."""
    with tempfile.TemporaryDirectory() as directory:
        start_time = time.perf_counter()
        log_path = Path(directory, "log.db")
        host_command = [*SPEEDRUN_COMMAND, "host", "--episodes", str(episode_count), "--log", str(log_path), "--json"]
        with subprocess.Popen(host_command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as host:
            assert host.stdout is not None
            invite = host.stdout.readline()
            subprocess.run([*SPEEDRUN_COMMAND, "join", invite, "--agent", "heuristic"], capture_output=True, check=True)
            step_count = json.loads(host.stdout.read())["steps"]
        return Rate(step_count / (time.perf_counter() - start_time))


def measure_unbatched_run(episode_count: int) -> Rate:
    """Return the steps per second of `speedrun run --batch 1`."""
    with tempfile.TemporaryDirectory() as directory:
        options = ("--batch", 1, "--episodes", episode_count, "--log", Path(directory, "log.db"), "--json")
        return Rate.from_duration(measure_command(*SPEEDRUN_COMMAND, "run", *options))


def measure_local_peer(name: str, *launcher: str) -> Rate:
    """Run `peers/NAME.py` with this interpreter, because SpeedRun's own environment has that peer."""
    return Rate.from_output(measure_command(*launcher, sys.executable, PEER_DIRECTORY / f"{name}.py"))


def main() -> None:
    """Print both comparisons."""
    # These two calls fill the Numba cache.
    measure_remote_agent(10)
    measure_unbatched_run(1)

    compare_rates(
        {
            "OpenEnv server": lambda: measure_local_peer("openenv_server"),
            "host and join over CURVE, 100,000 episodes": lambda: measure_remote_agent(100_000),
        },
        target_ratio=10,
    )
    compare_rates(
        {
            "Ray actors": lambda: measure_local_peer("ray_actors", *LOOPBACK_LAUNCHER),
            "speedrun run --batch 1, 3,000 episodes": lambda: measure_unbatched_run(3000),
        },
        target_ratio=8,
    )


if __name__ == "__main__":
    main()
