"""Measures commands and compares rates, for the benchmark scripts."""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

SPEEDRUN_COMMAND = [sys.executable, "-m", "speedrun"]
PEER_DIRECTORY = Path(__file__).parent / "peers"
PEER_PYTHON = Path(__file__).parent.parent / ".venv-peers/bin/python"  # `make bench` creates this environment.
ROUND_COUNT = int(os.environ.get("ROUNDS", 3))
# A child process inherits its parent's peak memory, so a small intermediate process starts and measures the command.
_MEASURING_SCRIPT = """
import os, sys, time
start_time = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ), 0)
print(time.perf_counter() - start_time, usage.ru_maxrss / 1024)
sys.exit(bool(status))
"""


class Measurement(NamedTuple):
    """The cost and the output of one command.

    Attributes:
        seconds: The wall-clock time, including start-up.
        peak_megabytes: The peak resident memory.
        output: The JSON value on the last line of standard output, or None if it was not parsed.
    """

    seconds: float
    peak_megabytes: float
    output: Any


class Rate(NamedTuple):
    """A throughput.

    Attributes:
        per_second: The number of operations per second.
        peak_megabytes: The peak resident memory, or None if it was not measured in a separate process.
    """

    per_second: float
    peak_megabytes: float | None = None

    @classmethod
    def from_output(cls, measurement: Measurement) -> Rate:
        """Return the rate that a script measured and printed itself."""
        return cls(measurement.output, measurement.peak_megabytes)

    @classmethod
    def from_duration(cls, measurement: Measurement, count: int | None = None) -> Rate:
        """Return `count` divided by a command's total time. `count` defaults to the `steps` in its output."""
        return cls((count or measurement.output["steps"]) / measurement.seconds, measurement.peak_megabytes)

    def format_with_unit(self, unit: str) -> str:
        """Return the rate followed by `unit` and, if it is known, the peak memory."""
        decimal_count = 0 if self.per_second > 100 else 2
        memory_text = f", {self.peak_megabytes:,.0f} MB" if self.peak_megabytes else ""
        return f"{self.per_second:,.{decimal_count}f} {unit}{memory_text}"


def measure_command(*command: object, parse_output: bool = True) -> Measurement:
    """Run a command to completion and measure it.

    Args:
        *command: The program and its arguments, which are converted to strings.
        parse_output: Whether the last line of its standard output is parsed as JSON.

    Raises:
        SystemExit: The command failed.
    """
    arguments = [str(argument) for argument in command]
    process = subprocess.run([sys.executable, "-S", "-c", _MEASURING_SCRIPT, *arguments], stdout=subprocess.PIPE)
    if process.returncode:
        raise SystemExit(f"command failed: {' '.join(arguments)}")
    *output_lines, usage_line = process.stdout.splitlines()
    seconds, peak_megabytes = map(float, usage_line.split())
    return Measurement(seconds, peak_megabytes, json.loads(output_lines[-1]) if parse_output else None)


def measure_peer(name: str, *launcher: object) -> Rate:
    """Run `peers/NAME.py` in the peer environment, under the optional `launcher` command, and return its rate."""
    return Rate.from_output(measure_command(*launcher, PEER_PYTHON, PEER_DIRECTORY / f"{name}.py"))


def format_target_status(is_met: bool) -> str:
    """Return the word that reports whether a target is met."""
    return "met" if is_met else "MISSED"


def compare_rates(
    benchmarks: Mapping[str, Callable[[], Rate]],
    target_ratio: float,
    unit: str = "steps/s",
    round_count: int = ROUND_COUNT,
) -> None:
    """Run the benchmarks in interleaved rounds, and print the best rate of each relative to that of the first.

    Args:
        benchmarks: The function that measures each rate, by label. The first entry is the reference.
        target_ratio: The minimum ratio to the reference that meets the target.
        unit: The unit of the rates.
        round_count: How many times each benchmark runs.
    """
    rounds = [{label: measure() for label, measure in benchmarks.items()} for _ in range(round_count)]
    best_rates = {label: max(rates[label] for rates in rounds) for label in benchmarks}
    reference_label, *other_labels = benchmarks
    reference = best_rates[reference_label]
    print(f"{reference_label}: {reference.format_with_unit(unit)}")
    for label in other_labels:
        rate = best_rates[label]
        ratio = rate.per_second / reference.per_second
        target_text = f"target {target_ratio:g}: {format_target_status(ratio >= target_ratio)}"
        print(f"  {label}: {rate.format_with_unit(unit)}; ratio {ratio:.3g} ({target_text})", flush=True)
