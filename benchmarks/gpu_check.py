"""Runs every code path that uses CUDA on a model with random weights, and prints its result, time and peak memory.

Each path runs in its own process. Without a GPU, the same paths run on a tiny model.
"""

import argparse
import importlib.util
import os
import shutil
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from job_scheduler import Job, JobResult, run_jobs
from random_model import CONFIGS_BY_SIZE, save_random_model

from actors.backends.device_memory import GIB, MEMORY_LIMIT_VARIABLE, read_device_memory

DESCRIPTION_FILE = "description.txt"
WORKER_COMMAND = (sys.executable, str(Path(__file__).with_name("gpu_paths.py")))
_MAX_ERROR_LENGTH = 200


class CodePath(NamedTuple):
    """The requirements of a path. `gpu_paths.py` has its function, whose name is `check_` and the path's name.

    Attributes:
        name: The name on the command line.
        gpu_gib: The GPU memory that the path may use at its default size, or None for the whole GPU.
        package: An optional package that the path needs.
        size: The default size of the model on a GPU.
        gpu_count: The number of GPUs that the path needs on a machine that has any.
        min_gpu_gib: The free GPU memory below which the path is skipped at its default size.
        fails_above_limit: Whether the path fails if its peak exceeds `gpu_gib`.
    """

    name: str
    gpu_gib: int | None
    package: str | None = None
    size: str = "small"
    gpu_count: int = 1
    min_gpu_gib: int = 0
    fails_above_limit: bool = False


# The slowest paths come first, so that those that share the GPU finish together.
PATHS = (
    # A GPU of 80 GB has about 79 GiB, and one of 24 GB about 22.
    CodePath("h200", 79, size="full", min_gpu_gib=70, fails_above_limit=True),
    CodePath("gpu24", 22, "vllm", size="medium", min_gpu_gib=20, fails_above_limit=True),
    CodePath("negotiation", 22, "vllm", size="medium", min_gpu_gib=20),
    CodePath("league", 9),
    CodePath("head", 11),
    CodePath("resume", 9),
    CodePath("vllm-models", 9, "vllm"),
    CodePath("grpo-vllm", 9, "vllm"),
    CodePath("vllm-play", 6, "vllm"),
    CodePath("vllm-head", 6, "vllm"),
    CodePath("grpo-all-action", 7),
    CodePath("grpo-transformers", 7),
    CodePath("4bit", 5, "bitsandbytes"),
    CodePath("sft", 5),
    CodePath("hf-play", 6),
    CodePath("two-processes", None, gpu_count=2),
)


def find_skip_reason(path: CodePath, size: str, gpu_count: int, gpu_bytes: float) -> str | None:
    """Return why `path` cannot run on this machine with a model of `size`, or None if it can."""
    if path.package and importlib.util.find_spec(path.package) is None:
        return f"{path.package} is not installed"
    if 0 < gpu_count < path.gpu_count:
        return f"needs {path.gpu_count} GPUs"
    if gpu_count and size == path.size and gpu_bytes < path.min_gpu_gib * GIB:
        return f"needs {path.min_gpu_gib} GiB of free GPU memory"
    return None


def prepare_job(path: CodePath, size: str, gpu_bytes: float, output_directory: Path) -> Job:
    """Return the job of `path`, after emptying its directory and building its model unless that exists."""
    model_directory = output_directory / "models" / size
    if not model_directory.exists():
        save_random_model(model_directory, size)
    directory = output_directory / path.name
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir()
    environment = {"OMP_NUM_THREADS": "1", **os.environ}
    # Engines that start together would write the same files of vLLM's compilation cache.
    environment["VLLM_CACHE_ROOT"] = str(output_directory / "vllm-cache" / path.name)
    gpu_fraction = 0.0
    if gpu_bytes:
        gpu_fraction = 1
        if path.gpu_gib and size in (path.size, "tiny"):
            gpu_fraction = min(path.gpu_gib * GIB / gpu_bytes, 1)
            environment[MEMORY_LIMIT_VARIABLE] = str(min(path.gpu_gib, gpu_bytes / GIB))
    command = [*WORKER_COMMAND, path.name, size, str(model_directory), str(directory)]
    return Job(path.name, command, environment, output_directory / f"{path.name}.txt", gpu_fraction)


def describe_result(path: CodePath, result: JobResult) -> tuple[str, str]:
    """Return the status of `path` and its description, which for a failure is the last error in its output."""
    output_path = result.job.output_path
    if result.exit_status is None:
        return "TIMEOUT", f"the stack traces are in {output_path}"
    if result.exit_status:
        lines = output_path.read_text(errors="replace").splitlines()
        error_line = next((line for line in reversed(lines) if "Error: " in line), f"exit status {result.exit_status}")
        return "FAILED", f"{error_line[:_MAX_ERROR_LENGTH]} (see {output_path})"
    description = (output_path.parent / path.name / DESCRIPTION_FILE).read_text()
    limit_gib = float(result.job.environment.get(MEMORY_LIMIT_VARIABLE) or "inf")
    if path.fails_above_limit and result.peak_gpu_bytes > limit_gib * GIB:
        return "FAILED", f"the peak exceeds {limit_gib:g} GiB; {description}"
    if path.fails_above_limit and result.job.gpu_fraction and not result.peak_gpu_bytes:
        description = f"the driver reports no memory per process, so check the peak with --jobs 1; {description}"
    return "passed", description


def print_row(name: str, size: str, status: str, figures: Sequence[str], description: str) -> None:
    """Print one row of the table, with `figures` in its numeric columns."""
    figure_text = "".join(f"{figure:>9}" for figure in figures)
    print(f"{name:<18} {size:<6} {status:<7}{figure_text}  {description}", flush=True)


def parse_options(arguments: Sequence[str] | None, has_gpu: bool) -> argparse.Namespace:
    """Parse the command line, and exit with a message if it is invalid."""
    parser = argparse.ArgumentParser(description=__doc__)
    path_names = [path.name for path in PATHS]
    parser.add_argument(
        "--paths", nargs="+", choices=path_names, default=path_names, metavar="PATH", help="some of %(choices)s"
    )
    parser.add_argument(
        "--size",
        choices=list(CONFIGS_BY_SIZE),
        default=None if has_gpu else "tiny",
        help="the model of every path; full is Qwen3-8B's shape (default on a GPU: each recipe's own, and else small)",
    )
    parser.add_argument("--timeout", type=float, default=480, help="the seconds per path (default: %(default)s)")
    parser.add_argument(
        "--jobs",
        type=int,
        default=os.process_cpu_count(),
        help="the maximum number of paths that run at once (default: one per core)",
    )
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("runs/gpu-check"),
        help="the directory of each path's output and of the models, which are reused (default: %(default)s)",
    )
    options = parser.parse_args(arguments)
    for name in ("timeout", "jobs"):
        if not getattr(options, name) > 0:
            parser.error(f"--{name} is {getattr(options, name):g}, but must be positive")
    output_directory = options.out.expanduser().resolve()
    if output_directory.is_file() or (any(output_directory.glob("*")) and not (output_directory / "models").is_dir()):
        parser.error(f"--out is {output_directory}, which holds other files. Choose a new or empty directory.")
    options.out = output_directory
    return options


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the selected paths, and return the exit status, which is 1 if any has failed."""
    start_time = time.monotonic()
    gpu_count = torch.cuda.device_count()
    options = parse_options(arguments, gpu_count > 0)
    (options.out / "models").mkdir(parents=True, exist_ok=True)
    gpu_bytes = read_device_memory().free_bytes if gpu_count else 0
    device_name = f"{torch.cuda.get_device_name()}, {gpu_bytes / GIB:.0f} GiB free" if gpu_count else "no GPU"
    print(f"{device_name}; PyTorch {torch.__version__}; the output of each path is in {options.out}")
    print_row("path", "size", "result", ["seconds", "GPU GiB", "RAM GiB"], "details")

    paths_by_name = {path.name: path for path in PATHS if path.name in options.paths}
    sizes = {name: options.size or path.size for name, path in paths_by_name.items()}
    jobs = []
    for path in paths_by_name.values():
        if skip_reason := find_skip_reason(path, sizes[path.name], gpu_count, gpu_bytes):
            print_row(path.name, "-", "skipped", ["-"] * 3, skip_reason)
        else:
            jobs.append(prepare_job(path, sizes[path.name], gpu_bytes, options.out))
    failure_count = 0
    for result in run_jobs(jobs, options.jobs, options.timeout):
        status, description = describe_result(paths_by_name[result.job.name], result)
        failure_count += status != "passed"
        memory = [f"{size / GIB:.1f}" if size else "-" for size in (result.peak_gpu_bytes, result.peak_host_bytes)]
        print_row(result.job.name, sizes[result.job.name], status, [f"{result.seconds:.0f}", *memory], description)
    counts = f"{len(jobs) - failure_count} passed, {failure_count} failed, {len(sizes) - len(jobs)} skipped"
    print(f"{counts} in {time.monotonic() - start_time:.0f} s")
    return int(failure_count > 0)


if __name__ == "__main__":
    sys.exit(main())
