"""Compares the validation regret that SFT, sampled GRPO and the all-action update reach in the same time.

Every method continues the same briefly trained SFT adapter, with the `cpu` recipe's model and prompt. The times include
labeling and the actors' play, and exclude start-up and validation. The numbers of steps are chosen so that the methods
take about the same time on one core, and a target counts as met only if the measured times confirm that.
"""

import argparse
import os
import statistics
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import Queue
from typing import NamedTuple

import msgspec
from measurement import ROUND_COUNT, SPEEDRUN_COMMAND, format_target_status

from trainers import Training
from trainers.reporting.metrics import get_series, read_metrics
from trainers.run_directory import RunDirectory, TrainingPhase

# The measured times of two methods may differ from the intended ratio by this factor.
TIME_TOLERANCE = 1.1


class Method(NamedTuple):
    """A phase of the `cpu` recipe, with its number of steps at `--scale 1`, its states per step and overrides."""

    phase: TrainingPhase
    step_count: int
    batch_size: int
    overrides: Sequence[str] = ()


SAMPLED_OVERRIDES = [
    "grpo.sampled_fraction=1",
    "grpo.scripted_fraction=0",
    "grpo.round_steps=8",
    "grpo.candidates=8",
    "grpo.learning_rate=5e-4",
    "grpo.sampled_rate_factor=1",
]
# The recipe's own settings are for an adapter that has had 20 times as much SFT.
ALL_ACTION_OVERRIDES = [
    "grpo.scripted_fraction=0.85",
    "grpo.round_steps=33",
    "grpo.final_value_temperature=0.02",
    "grpo.learning_rate=2e-3",
]
METHODS = {
    "more SFT": Method("sft", 170, 4),
    "sampled GRPO": Method("grpo", 14, 8, SAMPLED_OVERRIDES),
    "all actions": Method("grpo", 132, 4, ALL_ACTION_OVERRIDES),
    "all actions, half the time": Method("grpo", 66, 4, ALL_ACTION_OVERRIDES),
}


class Result(NamedTuple):
    """The final validation regret of one run, and its minutes of training."""

    regret: float
    minutes: float


class Trainer:
    """Runs `speedrun train` on one free core per run. A finished run in `directory` is reused."""

    def __init__(self, directory: Path, cores: Sequence[int], state_count: int) -> None:
        self._directory = directory
        self._state_count = state_count
        self._free_cores: Queue[int] = Queue()
        for core in cores:
            self._free_cores.put(core)

    def train_method(self, name: str, method: Method, overrides: Sequence[str]) -> Result:
        """Train `method` in the run directory `name`, and validate only after the last step."""
        if method.phase == "sft":
            length = [f"data.examples={method.step_count * method.batch_size}", f"sft.batch={method.batch_size}"]
        else:
            stages = f"grpo.stages=[{{pool='wild', steps={method.step_count}}}]"
            length = ["data.examples=0", stages, f"grpo.prompts={method.batch_size}"]
        validation = [f"validation.states={self._state_count}", f"{method.phase}.checkpoint_every=1000000"]
        settings = [*length, *validation, "grpo.reward=lookahead", *method.overrides, *overrides]
        directory = RunDirectory(self._directory / name)
        command = [*SPEEDRUN_COMMAND, "train", "cpu", "--json", "--phase", method.phase, "--out", str(directory.path)]
        core = self._free_cores.get()
        try:
            output = subprocess.check_output(
                ["taskset", "-c", str(core), *command, *(f"--set={setting}" for setting in settings)],
                env=os.environ | {"OMP_NUM_THREADS": "1"},
            )
        finally:
            self._free_cores.put(core)
        training = msgspec.json.decode(output, type=Training)
        steps = read_metrics(directory, method.phase)
        seconds = get_series(steps, "seconds")[-1] - sum(get_series(steps, "validation/seconds"))
        return Result(training.validation_regret[method.phase], (seconds + training.seconds.get("data", 0)) / 60)


def print_target(description: str, result: Result, reference: Result, regret_ratio: float, time_ratio: float) -> None:
    """Print whether `result` has at most these fractions of the regret and the time of `reference`."""
    measured_regret_ratio = result.regret / reference.regret
    measured_time_ratio = result.minutes / reference.minutes
    is_met = measured_regret_ratio <= regret_ratio and measured_time_ratio <= time_ratio * TIME_TOLERANCE
    print(
        f"{description}: {measured_regret_ratio:.2f} of its regret in {measured_time_ratio:.2f} of its time "
        f"(target {regret_ratio:g} in {time_ratio:g}: {format_target_status(is_met)})"
    )


def compare_methods(directory: Path, arguments: argparse.Namespace) -> None:
    """Train the common adapter and then every method with every seed, and print the means and the targets."""
    cores = sorted(os.sched_getaffinity(0))
    trainer = Trainer(directory, cores, arguments.states)
    start = trainer.train_method("start", Method("sft", 30, 16), [])
    print(f"{'the start':28} regret {start.regret:.3f}", flush=True)

    def train_seed(name: str, seed: int) -> Result:
        method = METHODS[name]._replace(step_count=max(round(METHODS[name].step_count * arguments.scale), 1))
        return trainer.train_method(f"{name}, seed {seed}", method, [f"model={directory}/start/sft", f"seed={seed}"])

    seeds = range(1, arguments.seeds + 1)  # The seed 0 would repeat the examples of the start.
    with ThreadPoolExecutor(len(cores)) as executor:
        futures = {(name, seed): executor.submit(train_seed, name, seed) for seed in seeds for name in METHODS}
    means = {}
    for name in METHODS:
        regrets, minutes = zip(*(futures[name, seed].result() for seed in seeds), strict=True)
        means[name] = Result(statistics.fmean(regrets), statistics.fmean(minutes))
        by_seed = ", ".join(f"{regret:.3f}" for regret in regrets)
        print(f"{name:28} regret {means[name].regret:.3f} ({by_seed}) in {means[name].minutes:.1f} min")
    print_target("against more SFT", means["all actions, half the time"], means["more SFT"], 1, 0.5)
    print_target("against sampled GRPO", means["all actions"], means["sampled GRPO"], 0.5, 1)


def main() -> None:
    """Parse the options, and run the comparison in the directory `--out` or in a temporary one."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=ROUND_COUNT, help="the number of seeds per method")
    parser.add_argument("--scale", type=float, default=1, help="a factor on every method's number of steps")
    parser.add_argument("--states", type=int, default=512, help="the number of validation states")
    parser.add_argument("--out", type=Path, help="a directory that keeps the runs, so that the benchmark can resume")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        compare_methods((arguments.out or Path(temporary_directory)).resolve(), arguments)


if __name__ == "__main__":
    main()
