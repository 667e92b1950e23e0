"""Runs commands concurrently within a GPU's memory, and measures the time and the peak memory of each."""

import contextlib
import signal
import subprocess
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

_POLL_INTERVAL_SECONDS = 0.25
_ABORT_TIMEOUT_SECONDS = 2
_QUERY_TIMEOUT_SECONDS = 10
_PROCESS_QUERY = "--query-compute-apps=pid,used_memory"
_DEVICE_QUERY = "--query-gpu=index,memory.used"


class Job(NamedTuple):
    """A command and the resources that it needs.

    Attributes:
        name: The job's identifier.
        command: The program and its arguments.
        environment: All environment variables of the process.
        output_path: The file that receives standard output and standard error.
        gpu_fraction: The fraction of the GPU's memory that is set aside for the job. With 1, it runs alone.
    """

    name: str
    command: Sequence[str]
    environment: Mapping[str, str]
    output_path: Path
    gpu_fraction: float = 0


class JobResult(NamedTuple):
    """The outcome of a job. Memory is sampled, and summed over the job's process and its descendants.

    Attributes:
        job: The job.
        exit_status: The exit status, or None if the job timed out.
        seconds: The wall-clock time.
        peak_host_bytes: The peak resident memory.
        peak_gpu_bytes: The peak GPU memory including the CUDA contexts, or 0 if none was measured.
    """

    job: Job
    exit_status: int | None
    seconds: float
    peak_host_bytes: int
    peak_gpu_bytes: int


class _RunningJob:
    """The process of a job, and its peak memory so far.

    Attributes:
        job: The job.
        is_alone: Whether no other job has run since this one started.
    """

    def __init__(self, job: Job) -> None:
        self.job = job
        self.is_alone = True
        self._initial_device_bytes = _query_gpu_memory(_DEVICE_QUERY).total()
        with job.output_path.open("wb") as output_file:
            self._process = subprocess.Popen(
                job.command,
                stdin=subprocess.DEVNULL,
                stdout=output_file,
                stderr=subprocess.STDOUT,
                env={**job.environment, "PYTHONFAULTHANDLER": "1", "PYTHONUNBUFFERED": "1"},
            )
        self._start_time = time.monotonic()
        self._root = psutil.Process(self._process.pid)
        self._processes = {self._root}
        self._peak_host_bytes = 0
        self._peak_gpu_bytes = 0

    def sample_memory(self, gpu_bytes_by_pid: Counter[int]) -> None:
        """Find the job's new processes, and update its peak memory."""
        with contextlib.suppress(psutil.NoSuchProcess):
            self._processes.update(self._root.children(recursive=True))
        self._processes = {process for process in self._processes if process.is_running()}
        host_bytes = 0
        for process in self._processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                host_bytes += process.memory_info().rss
        gpu_bytes = sum(gpu_bytes_by_pid[process.pid] for process in self._processes)
        if not gpu_bytes and self.is_alone:
            # In a container, the driver may report the host's process IDs.
            gpu_bytes = _query_gpu_memory(_DEVICE_QUERY).total() - self._initial_device_bytes
        self._peak_host_bytes = max(self._peak_host_bytes, host_bytes)
        self._peak_gpu_bytes = max(self._peak_gpu_bytes, gpu_bytes)

    def poll_result(self, timeout_seconds: float) -> JobResult | None:
        """Return None while the job runs within its timeout. Otherwise, end its processes and return its result."""
        exit_status = self._process.poll()
        seconds = time.monotonic() - self._start_time
        if exit_status is None:
            if seconds < timeout_seconds:
                return None
            self._send_signal(signal.SIGABRT)  # Python's fault handler writes each thread's stack to the output file.
            psutil.wait_procs(self._processes, _ABORT_TIMEOUT_SECONDS)
        self.kill_processes()
        return JobResult(self.job, exit_status, seconds, self._peak_host_bytes, self._peak_gpu_bytes)

    def kill_processes(self) -> None:
        """Kill the job's process and all of its descendants that have been seen."""
        self._send_signal(signal.SIGKILL)
        self._process.wait()

    def _send_signal(self, signal_number: int) -> None:
        for process in self._processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(signal_number)


def _query_gpu_memory(query: str) -> Counter[int]:
    """Return the bytes by ID for an `nvidia-smi` query of an ID and a memory size. Without a GPU, it is empty."""
    command = ["nvidia-smi", query, "--format=csv,noheader,nounits"]
    bytes_by_id: Counter[int] = Counter()
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        for line in subprocess.check_output(command, text=True, timeout=_QUERY_TIMEOUT_SECONDS).splitlines():
            identifier, _, mebibytes = line.partition(", ")
            if identifier.isdigit() and mebibytes.isdigit():  # Some drivers report "[N/A]".
                bytes_by_id[int(identifier)] += int(mebibytes) * 2**20
    return bytes_by_id


def _has_capacity(job: Job, running_jobs: Sequence[Job], max_job_count: int) -> bool:
    if not running_jobs:
        return True
    fractions = [other.gpu_fraction for other in (job, *running_jobs)]
    return len(running_jobs) < max_job_count and max(fractions) < 1 and sum(fractions) <= 1


def run_jobs(jobs: Iterable[Job], max_job_count: int, timeout_seconds: float) -> Iterator[JobResult]:
    """Run `jobs`, and yield each result as it arrives. A failure does not stop the other jobs.

    Args:
        jobs: The jobs by priority. A later job starts first if only it fits in the GPU's remaining memory.
        max_job_count: The maximum number of jobs that run at once.
        timeout_seconds: The time after which a job is killed.
    """
    pending_jobs = list(jobs)
    running_jobs: list[_RunningJob] = []
    try:
        while pending_jobs or running_jobs:
            for job in list(pending_jobs):
                if _has_capacity(job, [running.job for running in running_jobs], max_job_count):
                    pending_jobs.remove(job)
                    running_jobs.append(_RunningJob(job))
            for running in running_jobs:
                running.is_alone &= len(running_jobs) == 1
            time.sleep(_POLL_INTERVAL_SECONDS)
            gpu_bytes_by_pid = _query_gpu_memory(_PROCESS_QUERY)
            for running in list(running_jobs):
                running.sample_memory(gpu_bytes_by_pid)
                if result := running.poll_result(timeout_seconds):
                    running_jobs.remove(running)
                    yield result
    finally:
        for running in running_jobs:
            running.kill_processes()
