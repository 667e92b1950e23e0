"""Runs a compiled loop over episodes in several threads.

Episodes are independent, so the thread count does not affect any result.
"""

import itertools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

# With fewer episodes, waking a thread costs more time than it saves.
_MIN_EPISODES_PER_THREAD = 1024


def choose_thread_count(episode_count: int) -> int:
    """Return how many threads a batch of `episode_count` episodes benefits from, at most one per available core."""
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(min(core_count, episode_count // _MIN_EPISODES_PER_THREAD), 1)


class RangeThreadPool:
    """Splits `range(episode_count)` into one contiguous range per thread.

    The calling thread processes the first range, so a pool with a `thread_count` of 1 starts no thread.
    """

    def __init__(self, episode_count: int, thread_count: int = 1) -> None:
        boundaries = [episode_count * index // thread_count for index in range(thread_count + 1)]
        self._caller_range, *self._worker_ranges = itertools.pairwise(boundaries)
        self._create_executor()

    def _create_executor(self) -> None:
        self._executor = ThreadPoolExecutor(len(self._worker_ranges)) if self._worker_ranges else None
        self._process_id = os.getpid()

    def run_loop(self, loop: Callable[..., object], *arguments: object) -> None:
        """Call `loop(start, stop, *arguments)` for each range concurrently, and wait until all calls have returned."""
        if self._executor is not None and self._process_id != os.getpid():
            self._create_executor()  # A forked process inherits none of the executor's threads.
        if self._executor is None:
            loop(*self._caller_range, *arguments)
            return
        futures = [self._executor.submit(loop, *worker_range, *arguments) for worker_range in self._worker_ranges]
        loop(*self._caller_range, *arguments)
        for future in futures:
            future.result()
