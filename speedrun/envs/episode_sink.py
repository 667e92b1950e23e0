"""The protocols through which an environment reports its episodes to a log. `replay.Recorder` implements them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from speedrun.config.scenario import Scenario
from speedrun.constants import Split
from speedrun.engine.answers import Answer
from speedrun.engine.state import Array
from speedrun.infra.user_code.fingerprints import Fingerprint


class BatchSpec(NamedTuple):
    """The inputs that determine a batch of episodes, apart from the actions.

    Attributes:
        scenario: The complete scenario.
        controlled_seats: The seats that the environment's caller controls.
        pool: The name of the opponent pool that fills the other seats.
        seed: The seed from which the worlds are generated.
        split: The split from which the worlds are generated.
        worlds: The indices of the batch's worlds, one per episode.
    """

    scenario: Scenario
    controlled_seats: tuple[int, ...]
    pool: str
    seed: int
    split: Split
    worlds: range


class StepTalk(NamedTuple):
    """The talk of one step.

    Attributes:
        rounds: The answer of each seat in each round.
        messages: The messages that were decoded from them, indexed by [episode, round, speaker, slot].
    """

    rounds: Sequence[Sequence[Answer]]
    messages: Array


class EpisodeSink(Protocol):
    """The receiver of one environment's episodes."""

    def start_batch(
        self, spec: BatchSpec, seat_profiles: Array, fingerprints_by_seat: Mapping[int, Fingerprint], /
    ) -> None:
        """Start a batch, and abandon any that is in progress.

        Args:
            spec: The inputs that determine the batch.
            seat_profiles: The dealt profiles, indexed by episode and seat.
            fingerprints_by_seat: The code fingerprint of each seat that custom opponents may fill.
        """

    def record_round(self, answers: Sequence[Answer], /) -> None:
        """Record each seat's answer in a talk round. `record_step` receives them again."""

    def record_step(
        self,
        deals: Array,
        answers: Sequence[Answer],
        outcomes: Array,
        total_rewards: Array,
        talk: StepTalk | None = None,
        /,
    ) -> None:
        """Record a step. The scenario's last step also ends the batch.

        Args:
            deals: The step's deal for each episode.
            answers: The answer of each seat.
            outcomes: The step's outcomes, indexed by episode and seat.
            total_rewards: The total rewards, indexed by episode and seat. Only those of the last step are final.
            talk: The step's talk, or None in a scenario without talk.
        """

    def record_failure(self, error: str, /) -> None:
        """End the run because of an error that the agent did not cause."""

    def close(self) -> None:
        """End the run, and abandon any batch that is in progress."""


class EpisodeSinkFactory(Protocol):
    """The `recorder` argument of an environment."""

    def open(self) -> EpisodeSink:
        """Return a sink for one environment, which calls this at its first `reset`."""
