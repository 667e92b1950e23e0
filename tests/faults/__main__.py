"""Injects faults into runs. Each run must produce the export of a run without faults, or a one-line error.

Under `unshare --map-root-user --mount`, the full disk is a real file system. The seed determines every random choice,
but not the timing.
"""

import argparse
import contextlib
import io
import itertools
import tempfile
from pathlib import Path
from random import Random

from speedrun import cli
from tests.faults.faults import FAULT_COUNTS, WORKLOADS, FaultTrial, Reference
from tests.support.logs import export_jsonl


def record_references(directory):
    """Run each workload without faults. This also imports and compiles everything that the forked commands use."""
    log_paths = {workload: directory / f"{workload}.db" for workload in WORKLOADS}
    with contextlib.redirect_stdout(io.StringIO()):
        for workload, log_path in log_paths.items():
            assert cli.main([*map(str, WORKLOADS[workload]), "--log", str(log_path)]) == 0
        assert cli.main(["verify", str(log_paths["run"])]) == 0
    return {workload: Reference(log_path, export_jsonl(log_path)) for workload, log_path in log_paths.items()}


def run_trials(injector, min_fault_count, seed, root_directory, references):
    """Call `injector` until it has injected `min_fault_count` faults, and return the actual number."""
    fault_count = 0
    for trial_index in itertools.count():
        if fault_count >= min_fault_count:
            return fault_count
        trial_name = f"{injector.__name__}-{seed}-{trial_index}"
        with tempfile.TemporaryDirectory(prefix=trial_name, dir=root_directory) as directory:
            try:
                fault_count += injector(FaultTrial(Random(trial_name), Path(directory), references))
            except Exception as error:
                error.add_note(f"in the trial {trial_name}")
                raise


def main():
    injector_names = ", ".join(injector.__name__ for injector in FAULT_COUNTS)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--fraction", type=float, default=1, help="the fraction of each injector's full fault count")
    parser.add_argument("injectors", nargs="*", help=f"the injectors to run, by default all of: {injector_names}")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as directory:
        references = record_references(Path(directory))
        for injector, full_count in FAULT_COUNTS.items():
            if not options.injectors or injector.__name__ in options.injectors:
                fault_count = run_trials(injector, full_count * options.fraction, options.seed, directory, references)
                print(f"{injector.__name__}: {fault_count} survived", flush=True)


if __name__ == "__main__":
    main()
