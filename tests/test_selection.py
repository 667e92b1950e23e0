import sys

import pytest

from tests.support.processes import ROOT
from tests.support.selection import VLLM_SKIP_REASON

SKIPPING_TESTS = f"""
import pytest

def test_missing_program():
    pytest.skip("needs chromium")

@pytest.mark.skipif(True, reason={VLLM_SKIP_REASON!r})
def test_opt_in():
    pass
"""


@pytest.mark.parametrize(("ci", "expected"), [("true", "1 failed, 1 skipped, 1 error"), ("", "3 skipped")])
def test_skip_for_a_missing_tool_fails_only_in_ci(process_runner, tmp_path, ci, expected):
    (tmp_path / "test_program.py").write_text(SKIPPING_TESTS)
    (tmp_path / "test_library.py").write_text("import pytest\npytest.importorskip('missing_library')")
    options = (
        "-m",
        "pytest",
        "-p",
        "tests.support.selection",
        "--disable-plugin-autoload",
        "--continue-on-collection-errors",
    )
    result = process_runner.start(
        *options, program=[sys.executable], env={"CI": ci, "PYTHONPATH": str(ROOT)}
    ).wait_for_exit()
    assert expected in result.stdout_text.splitlines()[-1]
