"""Runs a `speedrun` command in a forked process, which avoids the start-up time of a new interpreter."""

import os
import signal
import sys
import tempfile
import time
import traceback

from speedrun.cli import main

_TIMEOUT_SECONDS = 120
_MAX_OUTPUT_BYTES = 2**20


class ForkedCommand:
    """Starts a command. `setup`, if given, is called in the child process first."""

    def __init__(self, *arguments, setup=None):
        self._arguments = [str(argument) for argument in arguments]
        self._exit_status = None
        self._stdout_file = tempfile.TemporaryFile()  # noqa: SIM115
        self._stderr_file = tempfile.TemporaryFile()  # noqa: SIM115
        sys.stdout.flush()
        self._process_id = os.fork()
        if self._process_id == 0:
            self._run_child(setup)

    def _run_child(self, setup):
        exit_status = os.EX_SOFTWARE
        try:
            os.dup2(self._stdout_file.fileno(), 1)
            os.dup2(self._stderr_file.fileno(), 2)
            if setup:
                setup()
            exit_status = main(self._arguments)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(exit_status)

    @property
    def is_running(self):
        if self._exit_status is None:
            exited_process_id, wait_status = os.waitpid(self._process_id, os.WNOHANG)
            if exited_process_id:
                self._exit_status = os.waitstatus_to_exitcode(wait_status)
        return self._exit_status is None

    def kill(self):
        """Send SIGKILL, and return whether the process was terminated by it and had not already exited."""
        if self.is_running:
            os.kill(self._process_id, signal.SIGKILL)
        return self._wait_for_exit() == -signal.SIGKILL

    def _wait_for_exit(self):
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while self.is_running:
            if time.monotonic() > deadline:
                os.kill(self._process_id, signal.SIGKILL)
                raise AssertionError(f"{self._arguments} did not exit within {_TIMEOUT_SECONDS} s")
            time.sleep(0.002)
        return self._exit_status

    def wait_for_error(self):
        """Wait for the exit, and return the error line, or None on success. Any other exit fails an assertion."""
        exit_status = self._wait_for_exit()
        if exit_status == 0:
            return None
        stderr_text = _read_text(self._stderr_file)
        description = f"{self._arguments} exited with status {exit_status}:\n{stderr_text}"
        assert exit_status == 1, description
        assert "Traceback" not in stderr_text, description
        error_line = stderr_text.splitlines()[-1]
        assert error_line.startswith("speedrun: "), description
        return error_line

    def assert_success(self):
        error_line = self.wait_for_error()
        assert error_line is None, f"{self._arguments}: {error_line}"

    def read_stdout(self):
        return _read_text(self._stdout_file)


def _read_text(file):
    return os.pread(file.fileno(), _MAX_OUTPUT_BYTES, 0).decode()
