"""Reads and removes the environment variables that a distributed launcher, such as torchrun, sets."""

import contextlib
import os
from collections.abc import Iterator
from typing import NamedTuple

from speedrun.errors import SpeedRunError
from trainers.config.recipe import Recipe

# The environment variable in which a process that must not open the log receives an empty directory for its replica.
REPLICA_DIRECTORY_VARIABLE = "SPEEDRUN_LOG_REPLICA_DIRECTORY"
_LOCAL_PROCESS_COUNT_VARIABLE = "SPEEDRUN_LOCAL_PROCESS_COUNT"
_VARIABLE_NAMES = {
    "RANK",
    "WORLD_SIZE",
    "LOCAL_RANK",
    "LOCAL_WORLD_SIZE",
    "GROUP_RANK",
    "GROUP_WORLD_SIZE",
    "ROLE_NAME",
    "ROLE_RANK",
    "ROLE_WORLD_SIZE",
    "MASTER_ADDR",
    "MASTER_PORT",
    "ACCELERATE_MIXED_PRECISION",  # The hardware determines the precision.
}
_VARIABLE_PREFIX = "TORCHELASTIC_"
_SHARDING_VARIABLES = ("ACCELERATE_USE_DEEPSPEED", "ACCELERATE_USE_FSDP", "ACCELERATE_USE_MEGATRON_LM")
# `open_inference_server` passes the address of its server to the run's processes in this environment variable.
SERVER_ADDRESS_VARIABLE = "SPEEDRUN_VLLM_ADDRESS"


class ProcessPlacement(NamedTuple):
    """The position of this process among those that a launcher has started. Rank 0 is the main process.

    Attributes:
        rank: The index of this process among all processes.
        world_size: The number of processes on all nodes.
        local_rank: The index of this process on its node, which selects its GPU.
        local_world_size: The number of processes on this node.
        master_addr: The host name or IP address of the main process's node.
        master_port: The launcher's port on that node.
    """

    rank: int
    world_size: int
    local_rank: int
    local_world_size: int
    master_addr: str
    master_port: int

    @property
    def is_single_node(self) -> bool:
        """Whether all processes are on this node."""
        return self.local_world_size == self.world_size

    def to_environment(self) -> dict[str, str]:
        """Return the environment variables with which PyTorch joins a process group at this position."""
        return {name.upper(): str(value) for name, value in self._asdict().items()}


def read_process_placement() -> ProcessPlacement | None:
    """Return this process's placement, or None unless a launcher has started several processes.

    Raises:
        SpeedRunError: A variable is missing or invalid, or Accelerate is configured to shard the model.
    """
    if "WORLD_SIZE" not in os.environ or _read_integer("WORLD_SIZE") <= 1:
        return None
    for name in _SHARDING_VARIABLES:
        if os.environ.get(name, "").lower() == "true":
            raise SpeedRunError(
                f"{name} is true, but every training process holds the whole model. Launch with "
                "`accelerate launch --multi_gpu` or with torchrun."
            )
    placement = ProcessPlacement(
        rank=_read_integer("RANK"),
        world_size=_read_integer("WORLD_SIZE"),
        local_rank=_read_integer("LOCAL_RANK"),
        local_world_size=_read_integer("LOCAL_WORLD_SIZE"),
        master_addr=_read_variable("MASTER_ADDR"),
        master_port=_read_integer("MASTER_PORT"),
    )
    if placement.rank >= placement.world_size:
        raise SpeedRunError(f"RANK is {placement.rank}, but must be less than WORLD_SIZE ({placement.world_size})")
    return placement


def is_main_process() -> bool:
    """Return whether this process has rank 0, or runs without a launcher."""
    placement = read_process_placement()
    return placement is None or placement.rank == 0


def count_local_processes(recipe: Recipe) -> int:
    """Return the number of the recipe's training processes that run on this machine."""
    if placement := read_process_placement():
        return placement.local_world_size
    return int(os.environ.get(_LOCAL_PROCESS_COUNT_VARIABLE, recipe.processes))


def get_environment_without_launcher() -> dict[str, str]:
    """Return the environment for a child process that must not join this process's group."""
    return {name: value for name, value in os.environ.items() if not _is_launcher_variable(name)}


@contextlib.contextmanager
def hide_launcher_variables() -> Iterator[None]:
    """Remove the launcher's variables from `os.environ` in the context, without changing `count_local_processes`."""
    if placement := read_process_placement():
        os.environ[_LOCAL_PROCESS_COUNT_VARIABLE] = str(placement.local_world_size)
    hidden_variables = {name: os.environ.pop(name) for name in list(os.environ) if _is_launcher_variable(name)}
    try:
        yield
    finally:
        os.environ.pop(_LOCAL_PROCESS_COUNT_VARIABLE, None)
        os.environ.update(hidden_variables)


def _is_launcher_variable(name: str) -> bool:
    return name in _VARIABLE_NAMES or name.startswith(_VARIABLE_PREFIX)


def _read_variable(name: str) -> str:
    if not os.environ.get(name):
        raise SpeedRunError(
            f"WORLD_SIZE is set, but {name} is empty or not set. Start the command with torchrun or "
            "`accelerate launch`, or unset WORLD_SIZE."
        )
    return os.environ[name]


def _read_integer(name: str) -> int:
    value = _read_variable(name)
    if not value.isdecimal():
        raise SpeedRunError(f"the environment variable {name} is {value!r}, but must be a non-negative integer")
    return int(value)
