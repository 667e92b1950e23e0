"""Calls every entry point repeatedly in one process, and fails on a resource leak.

Usage: python -m tests.faults.soak [MINUTES]
"""

import contextlib
import gc
import itertools
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import gymnasium
import psutil
from openenv.core import GenericEnvClient

from actors import evaluate, fork, join, simulate
from replay import Recorder, ReplayReward, export, training_rows, verify
from tests.support.processes import EXAMPLE_AGENTS_PATH, SPEEDRUN_COMMAND
from tests.support.wire_client import TIMEOUT_SECONDS, host_run

# Resident memory also varies with fragmentation, so the heap size and the object count have tighter limits. Those allow
# for one resize of Python's table of interned strings, for its method cache and for the planner's cache.
MAX_GROWTH = {"resident_megabytes": 20, "heap_megabytes": 5, "thousand_objects": 5}


def run_round(directory, server_url, transport):
    log_path = directory / "log.db"
    agent = f"{EXAMPLE_AGENTS_PATH}:chatty"
    simulate(agent, episodes=40, transport=transport, log=log_path)
    simulate(episodes=3000, log=log_path)
    with host_run(log_path, episodes=20) as (run_future, invite):
        join(invite, agent)
        run_future.result(TIMEOUT_SECONDS)
    evaluate([agent, "planner"], pools="hard", episodes=2, regret=2, log=directory / "eval.db")
    fork(log_path, 0, 5, "best", out=directory / "forks.db")
    with gymnasium.make("speedrun:SpeedRun-v0", recorder=Recorder(log_path)) as env:
        env.reset()
        env.step(env.action_space.sample())
    (row,) = training_rows(log_path, 1, teacher="planner")
    ReplayReward(log_path)([row["reply"]], **{name: [value] for name, value in row.items()})
    verify(log_path)
    export(directory / "eval.db", directory / "rows.jsonl")
    with GenericEnvClient(server_url).sync() as client:
        for _ in range(10):
            result = client.reset()
            while not result.done:
                result = client.step({"text": f"{time.time()} {row['reply']}"})


def measure_usage(process):
    return {
        "resident_megabytes": process.memory_info().rss // 2**20,
        "descriptors": process.num_fds(),
        "threads": process.num_threads(),
    }


def measure_current_process_usage():
    psutil.heap_trim()
    heap = psutil.heap_info()
    allocations = {
        "heap_megabytes": (heap.heap_used + heap.mmap_used) / 2**20,
        "thousand_objects": sys.getallocatedblocks() / 1000,
    }
    return measure_usage(psutil.Process()) | allocations


def collect_samples(minutes):
    """Run rounds for `minutes`, and return the usage of this process and of a server after each round."""
    samples = []
    with tempfile.TemporaryDirectory() as server_directory, contextlib.ExitStack() as resources:
        command = [*SPEEDRUN_COMMAND, "serve", "--port", "0", "--log", f"{server_directory}/served.db"]
        server = resources.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        resources.callback(server.terminate)
        server_url = server.stdout.readline().strip()
        deadline = time.monotonic() + 60 * minutes
        for transport in itertools.cycle(["ipc", "tcp", *["inproc"] * 18]):
            with tempfile.TemporaryDirectory() as directory:
                run_round(Path(directory), server_url, transport)
            gc.collect()
            client_usage = measure_current_process_usage()
            samples.append({"client": client_usage, "server": measure_usage(psutil.Process(server.pid))})
            if time.monotonic() > deadline:
                return samples


def report_leaks(samples):
    """Print the early and the late value of each metric, and return whether any grew by more than its limit."""
    # Caches fill during the first fifth of the rounds, so the second fifth is compared with the last.
    window_size = len(samples) // 5
    early_samples = samples[window_size : 2 * window_size]
    late_samples = samples[-window_size:]
    has_leak = False
    for process_name, usage in samples[0].items():
        for metric in usage:
            # The minimum ignores threads and sockets that close shortly after a round.
            early_value = min(sample[process_name][metric] for sample in early_samples)
            late_value = min(sample[process_name][metric] for sample in late_samples)
            print(f"{process_name} {metric}: {early_value:g} early, {late_value:g} late")
            has_leak |= late_value - early_value > MAX_GROWTH.get(metric, 0)
    return has_leak


def main():
    samples = collect_samples(float(sys.argv[1]) if len(sys.argv) > 1 else 10)
    print(f"{len(samples)} rounds")
    return 1 if report_leaks(samples) else 0


if __name__ == "__main__":
    sys.exit(main())
