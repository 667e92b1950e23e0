"""Tunes the glibc allocator for tensor operations on a CPU."""

import ctypes
import platform

# These are parameter numbers of mallopt(3), from <malloc.h>.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4


def keep_freed_memory() -> None:
    """Make glibc reuse freed memory in this process instead of returning it to the kernel.

    By default, each large tensor is unmapped when it is freed, and the page faults of the next allocation take a
    large part of a training step on a CPU. With another C library, this function does nothing.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)
