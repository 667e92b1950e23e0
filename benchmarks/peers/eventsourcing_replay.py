"""Prints the number of events per second that `eventsourcing` replays from SQLite.

Each event is one step, and holds only its moves and a reward.
"""

import tempfile
import time

from eventsourcing.application import Application
from eventsourcing.domain import Aggregate, event

EPISODE_COUNT = 2000
HORIZON = 20


class Episode(Aggregate):  # type: ignore[misc]
    """An aggregate that sums the rewards of its steps."""

    def __init__(self) -> None:
        self.total_reward = 0.0

    @event("Stepped")  # type: ignore[untyped-decorator]
    def step(self, moves: list[int], reward: float) -> None:
        """Record one step as an event."""
        self.total_reward += reward


def main() -> None:
    """Save the episodes, and time loading them."""
    with tempfile.TemporaryDirectory() as directory:
        app = Application(env={"PERSISTENCE_MODULE": "eventsourcing.sqlite", "SQLITE_DBNAME": f"{directory}/log.db"})
        episodes = [Episode() for _ in range(EPISODE_COUNT)]
        for episode in episodes:
            for _ in range(HORIZON):
                episode.step([1, 2, 3], 1.0)
        app.save(*episodes)
        start_time = time.perf_counter()
        assert all(app.repository.get(episode.id).total_reward == HORIZON for episode in episodes)
        print(EPISODE_COUNT * HORIZON / (time.perf_counter() - start_time))


if __name__ == "__main__":
    main()
