import pytest


@pytest.fixture
def run_command(run_cli):
    """Return a function that runs a `speedrun` command in this process, asserts success and returns its stdout."""

    def run_successful_command(*arguments):
        result = run_cli(*arguments)
        assert result.status == 0, result.stderr_text
        return result.stdout_text

    return run_successful_command
