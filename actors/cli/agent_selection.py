"""Resolves the flags `--agents`, `--agent` and `--seat` to agents."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from actors.agents.conditions import load_agents, normalize_agent
from actors.config import AgentSource
from actors.evaluation.fork_runner import LOGGED
from speedrun.errors import AgentError, SpeedRunError
from speedrun.infra.validation import find_name

_MAX_SEAT_DIGITS = 8

AgentsFileFlag = Annotated[
    Path | None,
    Parameter(
        help="A TOML file in which each table is an agent with a label and its own options. --agent and --seat then "
        "also take these labels. If --agent names none, the tables that no --seat names are the agents."
    ),
]


class AgentSelection:
    """The labels of an optional agents file, and the seats that `--seat` assigns.

    Attributes:
        seats: The agent of each assigned seat.
    """

    def __init__(self, agents_path: Path | None, seat_assignments: Sequence[str] | None = None) -> None:
        """Read the file at `agents_path`, and parse the `N=AGENT` values in `seat_assignments`."""
        self._path = agents_path
        self._conditions = load_agents(agents_path) if agents_path else {}
        names_by_seat = _parse_seats(seat_assignments or ())
        self.seats = {seat: self._resolve_name(name) for seat, name in names_by_seat.items()}

    def select_entrants(self, names: Sequence[str]) -> list[AgentSource]:
        """Return the agents of a study, given the values of `--agent`."""
        agents = list(map(self._resolve_name, names))
        if any(map(self._find_label, names)):
            return agents
        return [*self._list_unseated_conditions(), *agents]

    def select_agent(self, name: str | None, seat: int = 0) -> AgentSource | None:
        """Return the one agent for `seat`, given the value of `--agent`, or None if no flag names one."""
        if name is not None:
            return self._resolve_name(name)
        conditions = [] if seat in self.seats else self._list_unseated_conditions()
        if len(conditions) > 1:
            labels = ", ".join(self._conditions)
            raise SpeedRunError(f"{self._path} has several agents; select one of {labels} with --agent LABEL")
        return next(iter(conditions), None)

    def require_agent(self, name: str | None) -> AgentSource:
        """Return the result of `select_agent`, which must not be None."""
        if (agent := self.select_agent(name)) is None:
            raise SpeedRunError("name an agent with --agent or --agents")
        return agent

    def _list_unseated_conditions(self) -> list[AgentSource]:
        return [condition for condition in self._conditions.values() if condition not in self.seats.values()]

    def _find_label(self, name: str) -> str | None:
        return name if name in self._conditions else find_name(name, self._conditions)

    def _resolve_name(self, name: str) -> AgentSource:
        if label := self._find_label(name):
            return self._conditions[label]
        if self._conditions and ":" not in name and name.strip().lower() != LOGGED:
            try:
                normalize_agent(name)
            except AgentError as error:
                raise AgentError(f"{error}; the labels of {self._path} are {', '.join(self._conditions)}") from None
        return name


def _parse_seats(assignments: Sequence[str]) -> dict[int, str]:
    """Parse the `N=AGENT` values of `--seat` into agent strings by seat number.

    Raises:
        SpeedRunError: A value is malformed, or assigns a seat twice.
    """
    agents_by_seat = {}
    for assignment in assignments:
        seat_text, _, agent = (part.strip() for part in assignment.partition("="))
        if not (seat_text.isdecimal() and len(seat_text) <= _MAX_SEAT_DIGITS and agent):
            raise SpeedRunError(f"--seat takes N=AGENT, as in 1=hermit, not {assignment!r}")
        seat = int(seat_text)
        if seat in agents_by_seat:
            raise SpeedRunError(f"seat {seat} is assigned twice; name one agent for each seat")
        agents_by_seat[seat] = agent
    return agents_by_seat
