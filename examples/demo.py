"""Simulates, verifies, reports, trains and compares, at a size that suits two cores."""

import argparse
import tempfile
import time
from pathlib import Path

from actors import RunOptions, simulate
from replay import verify, write_report
from speedrun.infra.terminal import progress_bar
from trainers import train
from trainers.resources.allocator import keep_freed_memory

# Without weak play in the log, a model learns to repeat its own last move.
EPISODE_COUNTS = {"heuristic": 500, "random": 150, "planner": 200}
OVERRIDES = {
    # SFT only teaches the reply format.
    "data.examples": 128,
    "sft.batch": 4,
    "grpo.stages": [{"pool": "wild", "steps": 120}],
    "grpo.final_value_temperature": 0.02,
    "grpo.round_steps": 8,
    "grpo.learning_rate": 1.5e-3,
    "validation.states": 0,
    "eval.episodes": 0,
}
SIMULATION_OPTIONS: RunOptions = {"episodes": 48, "seed": 1, "split": "test"}
SHORT_OVERRIDES = OVERRIDES | {
    "data.examples": 8,
    "grpo.stages": [{"pool": "wild", "steps": 1}],
    "grpo.prompts": 1,
    "value.steps": 1,
    "max_tokens": 4,
}
SHORT_SIMULATION_OPTIONS: RunOptions = {
    **SIMULATION_OPTIONS,
    "episodes": 2,
    "scenario": {"steps": 2},
    "model": {"max_tokens": 4},
}
START_TIME = time.monotonic()


def print_stage(description: str) -> None:
    """Print `description` with the seconds since the demo started."""
    print(f"\n[{time.monotonic() - START_TIME:3.0f} s] {description}", flush=True)


def main() -> None:
    """Run the four stages of the demo in a new directory under `runs/`."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--short", action="store_true", help="run every stage, but too briefly to learn the game")
    is_short = parser.parse_args().short
    overrides, options = (SHORT_OVERRIDES, SHORT_SIMULATION_OPTIONS) if is_short else (OVERRIDES, SIMULATION_OPTIONS)
    episode_counts = dict.fromkeys(EPISODE_COUNTS, 10) if is_short else EPISODE_COUNTS
    keep_freed_memory()
    Path("runs").mkdir(exist_ok=True)
    directory = Path("runs", Path(tempfile.mkdtemp(prefix="demo-", dir="runs")).name)
    train_log, test_log = directory / "train.db", directory / "test.db"

    print_stage(f"1/4 Two baselines and the planner play into {train_log} (the first run also compiles the rules)")
    for seed, (agent, episode_count) in enumerate(episode_counts.items(), 1):
        print(*simulate(agent, episodes=episode_count, seed=seed, log=train_log).lines(), sep="\n", flush=True)

    print_stage("2/4 Replaying the log and writing a report")
    print(f"{verify(train_log).episodes:,} episodes replay exactly", flush=True)
    write_report(train_log, directory / "baselines.html", regret=0)
    print(f"While the model trains, open {directory / 'baselines.html'} in a browser.")

    print_stage("3/4 Training SmolLM2-135M: SFT on the planner's actions, then GRPO on every action, valued by replay")
    overrides = {"log": train_log} | overrides
    adapter = train("cpu", directory / "run", overrides=overrides).adapter

    print_stage(f"4/4 The adapter and three baselines play the same {options['episodes']} test episodes")
    options = {**options, "log": test_log}
    with progress_bar("steps") as progress:
        summaries = [simulate(f"hf:{adapter}", **options | {"progress": progress})]
    summaries += [simulate(baseline, **options) for baseline in ("random", "hermit", "heuristic")]
    write_report(test_log, directory / "report.html")

    print_stage("Mean episode reward")
    for seat in (summary.seats[0] for summary in summaries):
        unplayable_count = seat.invalid + seat.refused + seat.cut_off + seat.locked_out
        print(f"{seat.format_reward():>29}  {seat.agent} ({unplayable_count} unplayable actions)")
    print(f"\n{directory / 'report.html'} compares them, and shows the episodes step by step.")
    print("`.venv/bin/speedrun train cpu` trains for longer, and plays better.")


if __name__ == "__main__":
    main()
