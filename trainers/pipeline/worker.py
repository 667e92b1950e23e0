"""Runs SFT or GRPO in a subprocess, so that the GPU's memory is released when the phase ends.

Usage: `python -m trainers.pipeline.worker RUN_DIRECTORY sft|grpo`. There is one such process per GPU.
"""

import datetime
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

from actors.infra.child_process import run_child_main
from trainers.resources.allocator import keep_freed_memory
from trainers.run_directory import RunDirectory

# The other processes wait in a collective operation for as long as the main process waits for the actors.
_PROCESS_GROUP_TIMEOUT = datetime.timedelta(hours=2)


def _train_phase(_requests: Iterator[bytes]) -> None:
    keep_freed_memory()
    # These imports take seconds. Here they run after `run_child_main` has started to watch for the parent's exit.
    import datasets
    import torch
    from accelerate import PartialState

    from trainers.core.collectives import replace_object_collectives
    from trainers.grpo.trainer import train_grpo
    from trainers.sft import train_sft

    datasets.disable_progress_bars()
    # Without the Hub, PEFT warns at every save that it assumes an unchanged vocabulary. No phase changes it.
    warnings.filterwarnings("ignore", "Could not find a config file", UserWarning, "peft")
    replace_object_collectives()
    directory = RunDirectory(Path(sys.argv[1]))
    train_phase = train_sft if sys.argv[2] == "sft" else train_grpo
    # This joins the process group, and selects this process's GPU.
    distributed_state = PartialState(cpu=not torch.cuda.is_available(), timeout=_PROCESS_GROUP_TIMEOUT)
    train_phase(directory.read_recipe(), directory)
    distributed_state.wait_for_everyone()
    distributed_state.destroy_process_group()


if __name__ == "__main__":
    run_child_main(_train_phase)
