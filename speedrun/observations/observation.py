"""Builds the observations that agents receive, which add the prompt to the data attributes of a `SeatView`."""

from collections.abc import Callable

from speedrun.config.scenario import Scenario
from speedrun.observations.full_prompt import describe_rules, describe_step
from speedrun.observations.seat_view import SeatView, ViewHistory

# Renders an observation as text or as chat messages.
type PromptFunction = Callable[[Observation], object]


class ObservationHistory(ViewHistory):
    """A `ViewHistory` that builds observations of its latest view.

    Attributes:
        rules_text: The system message, cached for all observations of this history when one first needs it.
    """

    def __init__(self, scenario: Scenario, first_episode: int) -> None:
        super().__init__(scenario, first_episode)
        self.rules_text: str | None = None

    def build_observation(self, row: int) -> Observation:
        """Return the observation of the episode in `row` of the batch."""
        snapshot = self.snapshots[-1]
        return Observation(self, snapshot, row, snapshot.unpack_private_state(row))

    def build_observations(self) -> list[Observation]:
        """Return one observation per episode of the batch."""
        snapshot = self.snapshots[-1]
        return [Observation(self, snapshot, row, state) for row, state in enumerate(snapshot.iter_private_states())]


class Observation(SeatView):
    """Everything that one seat may know when it chooses an action.

    It is immutable, so an agent may keep it. The data attributes, such as `step`, `weights`, `last` and `trust`, are
    inherited from `SeatView`.
    """

    __slots__ = ()
    _history: ObservationHistory

    def messages(self) -> list[dict[str, str]]:
        """Return the prompt as chat messages.

        Returns:
            A system message with the rules, which is the same in every step, and a user message with this step.
        """
        return [{"role": "system", "content": self._get_rules_text()}, {"role": "user", "content": describe_step(self)}]

    def prompt(self) -> str:
        """Return the contents of `messages()` as one text, separated by a blank line."""
        return f"{self._get_rules_text()}\n\n{describe_step(self)}"

    def _get_rules_text(self) -> str:
        if self._history.rules_text is None:
            self._history.rules_text = describe_rules(self.scenario, self.seat)
        return self._history.rules_text

    def __repr__(self) -> str:
        return f"<Observation: episode {self.episode}, step {self.step}, seat {self.seat}>"
