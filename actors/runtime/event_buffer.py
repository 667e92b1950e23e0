"""Buffers the clock's events, and commits them to the log in groups from a worker thread."""

from collections.abc import Callable, Iterable
from typing import Protocol

import anyio
import anyio.to_thread

from replay.log.events import Event
from replay.log.storage import CompressedEvent

_FLUSH_INTERVAL_SECONDS = 0.05
_MAX_PENDING_BYTES = 4 * 2**20


class EventWriter(Protocol):
    """The destination of a run's events: a `LogWriter`, or the collector of a cluster shard."""

    def compress(self, event: Event) -> CompressedEvent:
        """Serialize and compress `event` without writing it."""

    def append(self, events: Iterable[CompressedEvent]) -> None:
        """Write `events` in one transaction."""


class EventBuffer:
    """Holds compressed events until the next flush.

    Attributes:
        step_count: The number of episode steps played in the run. The caller updates it after recording a step.
    """

    def __init__(self, writer: EventWriter, report_progress: Callable[[int], None]) -> None:
        """Create an empty buffer. `report_progress` receives `step_count` only after those steps are committed."""
        self._writer = writer
        self._report_progress = report_progress
        self._pending_events: list[CompressedEvent] = []
        self._pending_bytes = 0
        self._write_lock = anyio.Lock()
        self.step_count = 0

    @property
    def is_full(self) -> bool:
        """Whether the caller must await `flush` before it records more, which bounds the buffer's memory."""
        return self._pending_bytes > _MAX_PENDING_BYTES

    def record(self, event: Event) -> None:
        """Compress `event`, and queue it for the next flush."""
        compressed_event = self._writer.compress(event)
        self._pending_events.append(compressed_event)
        self._pending_bytes += len(compressed_event.body)

    async def flush(self) -> None:
        """Commit all recorded events. The call is shielded from cancellation, so no event is lost."""
        with anyio.CancelScope(shield=True):
            async with self._write_lock:
                events = self._pending_events.copy()
                step_count = self.step_count
                self._pending_bytes = 0
                if events:
                    await anyio.to_thread.run_sync(self._writer.append, events)
                    del self._pending_events[: len(events)]
                    self._report_progress(step_count)

    async def flush_periodically(self) -> None:
        """Flush at a fixed interval until cancelled."""
        while True:
            await anyio.sleep(_FLUSH_INTERVAL_SECONDS)
            await self.flush()
