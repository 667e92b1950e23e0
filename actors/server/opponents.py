"""Gives each session its own copy of the custom opponents' modules."""

import contextvars
import gc
import threading
from collections.abc import Sequence

from speedrun.agents.custom_opponents import is_code_opponent, load_opponents
from speedrun.config.scenario import Scenario
from speedrun.infra.dynamic_import import UserCode
from speedrun.infra.user_code.sources import freeze_sources

_COLLECTION_DELAY_SECONDS = 1.0


class SessionOpponents:
    """Loads custom opponents for sessions.

    The constructor loads every pool of `scenario` once, so that a broken opponent fails at start-up, not in a session.
    """

    def __init__(self, scenario: Scenario) -> None:
        self._collection_lock = threading.Lock()  # This is held while a garbage collection is scheduled.
        # All sessions run the source that was read here, even if a file is edited while the server runs.
        with freeze_sources():
            self._context = contextvars.copy_context()
        for pool in scenario.pools.values():
            self.load(list(filter(is_code_opponent, pool.custom_opponents)))

    def load(self, names: Sequence[str]) -> dict[str, UserCode]:
        """Return the custom opponents in `names`, each loaded from a new copy of its modules."""
        return self._context.copy().run(load_opponents, names, isolate_modules=True)

    def schedule_collection(self) -> None:
        """Schedule a garbage collection that frees the modules of closed sessions, unless one is already scheduled.

        A module and its functions form reference cycles. The collector counts objects and not bytes, so it would leave
        the weights of hundreds of sessions in memory.
        """
        if self._collection_lock.acquire(blocking=False):
            timer = threading.Timer(_COLLECTION_DELAY_SECONDS, self._collect_garbage)
            timer.daemon = True
            timer.start()

    def _collect_garbage(self) -> None:
        self._collection_lock.release()
        gc.collect()
