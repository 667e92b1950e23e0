"""Defines the frozen suites of `speedrun bench`. A change to a suite's worlds or rules needs a new version."""

from collections.abc import Sequence
from typing import NamedTuple

from speedrun.config.scenario import Scenario
from speedrun.config.scenario_loader import load_scenario
from speedrun.errors import SpeedRunError

SUITE_POOL = "heldout"


class SuitePart(NamedTuple):
    """The first `episodes` test worlds of `seed` in a built-in scenario, against its held-out opponents."""

    scenario_name: str
    seed: int
    episodes: int

    def load_scenario(self) -> Scenario:
        """Return the part's scenario."""
        return load_scenario(self.scenario_name)

    def count_requests(self) -> int:
        """Return the number of talk turns and moves that the agent is asked for."""
        return self.episodes * self.load_scenario().turns_per_episode


SUITES = {
    1: (
        SuitePart("classic", 1001, 16),
        SuitePart("cutthroat", 1002, 16),
        SuitePart("negotiation", 1003, 16),
        SuitePart("society", 1004, 16),
    ),
}
LATEST_SUITE = max(SUITES)


def get_suite(version: int) -> tuple[SuitePart, ...]:
    """Return the parts of a suite, or raise `SpeedRunError` if this release has no such version."""
    if version not in SUITES:
        raise SpeedRunError(f"unknown suite {version!r}; this release has the versions {', '.join(map(str, SUITES))}")
    return SUITES[version]


def select_parts(version: int, scenario_names: Sequence[str] | None) -> list[SuitePart]:
    """Return the parts of a suite that have `scenario_names`, or all of them for None."""
    parts_by_name = {part.scenario_name: part for part in get_suite(version)}
    if unknown_names := [name for name in scenario_names or () if name not in parts_by_name]:
        raise SpeedRunError(f"suite {version} has no scenario {unknown_names[0]!r}; it has {', '.join(parts_by_name)}")
    return [part for name, part in parts_by_name.items() if not scenario_names or name in scenario_names]
