"""Tests `make gpu-check` and its scheduler on the CPU."""

import importlib
import os
import re
import sys

import psutil
import pytest

from tests.support import fork_server
from tests.support.processes import ROOT, wait_until


@pytest.fixture
def import_benchmark(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module


@pytest.fixture
def gpu_check(import_benchmark):
    return import_benchmark("gpu_check")


@pytest.fixture
def create_job(gpu_check, tmp_path):
    def create(name, code, gpu_fraction=0):
        command = [sys.executable, "-S", "-c", f"import os, subprocess, sys, time; {code}"]
        return gpu_check.Job(name, command, os.environ, tmp_path / f"{name}.txt", gpu_fraction)

    return create


def test_selected_path_passes_and_a_path_without_its_package_is_skipped(gpu_check, tmp_path, monkeypatch, capsys):
    # The fork server saves the worker's imports, but it runs only modules.
    monkeypatch.setattr(gpu_check, "WORKER_COMMAND", (sys.executable, "-m", "gpu_paths"))
    monkeypatch.setattr(fork_server, "FORKED_MODULES", {"gpu_paths"})
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "benchmarks"), prepend=os.pathsep)
    monkeypatch.setattr(gpu_check, "PATHS", (*gpu_check.PATHS, gpu_check.CodePath("other", 1, "absent_package")))
    assert gpu_check.main(["--paths", "hf-play", "other", "--size", "tiny", "--out", str(tmp_path)]) == 0
    output = capsys.readouterr().out
    assert re.search(r"hf-play +tiny +passed +\d+ +\S+ +\d+\.\d +4 episodes, 128 LLM tokens", output)
    assert re.search(r"other +- +skipped .* absent_package is not installed", output)
    assert "1 passed, 0 failed, 1 skipped" in output


def test_every_path_has_a_function(gpu_check, import_benchmark):
    function_names = {name for name in vars(import_benchmark("gpu_paths")) if name.startswith("check_")}
    assert function_names == {f"check_{path.name.replace('-', '_')}" for path in gpu_check.PATHS}


def test_recipe_that_cannot_fit_the_gpu_is_skipped_at_its_default_size(gpu_check):
    (path,) = (path for path in gpu_check.PATHS if path.name == "h200")
    assert gpu_check.find_skip_reason(path, "full", 1, 22 * 2**30) == "needs 70 GiB of free GPU memory"
    assert gpu_check.find_skip_reason(path, "small", 1, 22 * 2**30) is None
    assert gpu_check.find_skip_reason(path, "full", 1, 78 * 2**30) is None


def test_directory_with_other_files_is_rejected(gpu_check, tmp_path, capsys):
    (tmp_path / "sft").mkdir()
    with pytest.raises(SystemExit):
        gpu_check.main(["--out", str(tmp_path)])
    assert "holds other files" in capsys.readouterr().err


def test_failure_and_timeout_are_reported_and_leave_no_process(gpu_check, create_job):
    hanging_code = "print(subprocess.Popen(['sleep', '60'], start_new_session=True).pid); time.sleep(60)"
    jobs = [create_job("failing", "raise ValueError('the cause')"), create_job("hanging", hanging_code)]
    failed, timed_out = gpu_check.run_jobs(jobs, max_job_count=1, timeout_seconds=2)
    path = gpu_check.PATHS[0]
    assert gpu_check.describe_result(path, failed) == ("FAILED", f"ValueError: the cause (see {jobs[0].output_path})")
    assert gpu_check.describe_result(path, timed_out)[0] == "TIMEOUT"
    child_pid, stack_trace = jobs[1].output_path.read_text().split("\n", 1)
    assert "line 1 in <module>" in stack_trace
    wait_until(lambda: not psutil.pid_exists(int(child_pid)) or psutil.Process(int(child_pid)).status() == "zombie")


def test_jobs_run_together_only_if_their_gpu_memory_fits(gpu_check, create_job, tmp_path):
    def create_waiting_job(name, other_name, gpu_fraction):
        own_path, other_path = tmp_path / name, tmp_path / other_name
        code = f"os.mkdir('{own_path}')\nwhile not os.path.exists('{other_path}'): time.sleep(0.01)"
        return create_job(name, code, gpu_fraction)

    jobs = [create_waiting_job("first", "third", 0.6), create_job("second", "pass", 0.6)]
    jobs += [create_job("exclusive", "pass", 1), create_waiting_job("third", "first", 0.4)]
    results = list(gpu_check.run_jobs(jobs, max_job_count=4, timeout_seconds=20))
    names = [result.job.name for result in results]
    assert [result.exit_status for result in results] == [0] * 4
    assert names.index("first") < names.index("second")
    assert names[-1] == "exclusive"


def test_peak_gpu_memory_counts_only_the_job_and_fails_above_a_limit(gpu_check, create_job, tmp_path, monkeypatch):
    """A script replaces `nvidia-smi`. It reports another process, and what the job has written to a file."""
    report_path = tmp_path / "report"
    report_path.touch()
    script_path = tmp_path / "nvidia-smi"
    script_path.write_text(f"#!/bin/sh\necho '{os.getpid()}, 500'; echo '1, [N/A]'; cat {report_path}\n")
    script_path.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("SPEEDRUN_GPU_MEMORY_GIB", "2")
    job = create_job("limited", f"print(f'{{os.getpid()}}, 3072', file=open('{report_path}', 'w')); time.sleep(1)")
    (result,) = gpu_check.run_jobs([job], max_job_count=1, timeout_seconds=20)
    assert result.peak_gpu_bytes == 3 * 2**30
    (tmp_path / "limited").mkdir()
    (tmp_path / "limited" / gpu_check.DESCRIPTION_FILE).write_text("4 steps")
    path = gpu_check.CodePath("limited", 2, fails_above_limit=True)
    assert gpu_check.describe_result(path, result) == ("FAILED", "the peak exceeds 2 GiB; 4 steps")


def test_job_that_runs_alone_is_measured_by_the_device_if_the_driver_hides_its_processes(
    gpu_check, create_job, tmp_path, monkeypatch
):
    report_path = tmp_path / "report"
    report_path.write_text("0, 1024")
    script_path = tmp_path / "nvidia-smi"
    script_path.write_text(f'#!/bin/sh\ncase "$1" in --query-gpu*) cat {report_path};; esac\n')
    script_path.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    job = create_job("alone", f"print('0, 3072', file=open('{report_path}', 'w')); time.sleep(1)", gpu_fraction=0.3)
    (result,) = gpu_check.run_jobs([job], max_job_count=2, timeout_seconds=20)
    assert result.peak_gpu_bytes == 2 * 2**30
