"""Reads the memory of a GPU, or of the machine if it has none."""

import math
import os
from typing import NamedTuple

import torch

from speedrun.errors import SpeedRunError

GIB = 2**30
MEMORY_LIMIT_VARIABLE = "SPEEDRUN_GPU_MEMORY_GIB"


class DeviceMemory(NamedTuple):
    """The memory of a device, in bytes.

    Attributes:
        free_bytes: The memory that SpeedRun may allocate. Without a GPU, this is all of the machine's memory.
        total_bytes: The size of the device's memory.
        is_gpu: Whether the device is a GPU.
    """

    free_bytes: float
    total_bytes: float
    is_gpu: bool = True


def read_memory_limit() -> float:
    """Return the bytes to which `SPEEDRUN_GPU_MEMORY_GIB` limits each GPU, or infinity if it is not set.

    Raises:
        SpeedRunError: The variable is not a positive number.
    """
    text = os.environ.get(MEMORY_LIMIT_VARIABLE) or "inf"
    try:
        limit_gib = float(text)
    except ValueError:
        limit_gib = math.nan
    if not limit_gib > 0:
        raise SpeedRunError(f"{MEMORY_LIMIT_VARIABLE} is {text!r}, but must be a positive number, such as 24")
    return limit_gib * GIB


def read_device_memory(gpu_index: int = 0) -> DeviceMemory:
    """Return the memory of the visible GPU `gpu_index`, or the machine's memory if there is no GPU."""
    if torch.cuda.is_available():
        free_bytes, total_bytes = torch.cuda.mem_get_info(gpu_index)
        return DeviceMemory(min(free_bytes, read_memory_limit()), total_bytes)
    total_bytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return DeviceMemory(total_bytes, total_bytes, is_gpu=False)
