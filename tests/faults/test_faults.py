import sys

import pytest

from tests.faults.faults import FAULT_COUNTS
from tests.support.processes import ROOT


@pytest.mark.slow
@pytest.mark.exhaustive
def test_sample_of_each_fault_causes_no_data_loss(process_runner):
    harness = process_runner.start(
        "-m", "tests.faults", "--fraction", 0.04, program=[sys.executable], env={"PYTHONPATH": str(ROOT)}
    )
    lines = harness.assert_success().stdout_text.splitlines()
    fault_counts = dict(line.removesuffix(" survived").split(": ") for line in lines)
    assert list(fault_counts) == [injector.__name__ for injector in FAULT_COUNTS]
    assert all(int(count) > 0 for count in fault_counts.values())
