"""Removes absolute paths from agent names, so that shared output does not reveal the user's directories."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from replay.log.events import RunStarted, SeatAssignment
from speedrun.infra.user_code.fingerprints import CODE_PREFIX, extract_fingerprint

# Maps each logged name to its short name, and each version key (see `_get_version_key`) to a suffix such as " #2".
type ShortNames = Mapping[str, str]

# A path starts the name or follows a delimiter, as in `hf:/models/a`. An `@URL` after it is not part of it.
_ABSOLUTE_PATH_PATTERN = re.compile(
    r"(?P<prefix>|.*?[\s:(=])(?:/|[A-Za-z]:[\\/])(?P<path>[^\s/].*?)(?P<suffix>@\w+://.*|)", re.DOTALL
)


class _ParsedName(NamedTuple):
    """A name split around its absolute path. A name without one consists of `prefix` only."""

    prefix: str
    path_parts: tuple[str, ...] = ()
    suffix: str = ""

    def list_candidates(self) -> list[str]:
        """Return the name with 1, 2, ... trailing parts of its path, or unchanged if it has no absolute path."""
        if not self.path_parts:
            return [self.prefix]
        start_indices = reversed(range(len(self.path_parts)))
        return [self.prefix + "/".join(self.path_parts[start:]) + self.suffix for start in start_indices]

    def choose_candidate(self, candidate_counts: Counter[str]) -> str:
        """Return the shortest candidate that no other name has."""
        for candidate in self.list_candidates():
            if candidate_counts[candidate] == 1 or not self.path_parts:
                return candidate
        # The complete path is a suffix of another name's path.
        return self.prefix + "/".join(("…", *self.path_parts)) + self.suffix


def _parse_name(name: str) -> _ParsedName:
    if match := _ABSOLUTE_PATH_PATTERN.fullmatch(name):
        return _ParsedName(match["prefix"], tuple(re.findall(r"[^\\/]+", match["path"])), match["suffix"])
    return _ParsedName(name)


def shorten_names(names: Iterable[str]) -> ShortNames:
    """Map each name to one that keeps the fewest trailing path parts that distinguish it from the other names."""
    parsed_names = {name: _parse_name(name) for name in set(names)}
    candidate_counts = Counter(
        candidate for parsed_name in set(parsed_names.values()) for candidate in parsed_name.list_candidates()
    )
    return {name: parsed_name.choose_candidate(candidate_counts) for name, parsed_name in parsed_names.items()}


def iter_agent_names(header: RunStarted) -> Iterator[str]:
    """Yield the names of the run's seats, of its pool's opponents and of its study's entrants."""
    yield from (assignment.agent for assignment in header.seats)
    yield from header.scenario.pools[header.pool].opponents
    if header.study:
        yield from header.study.entrants


def build_short_names(headers: Iterable[RunStarted]) -> ShortNames:
    """Return the short names and version suffixes of all agents in runs that are displayed together."""
    headers = list(headers)
    names = dict(shorten_names(name for header in headers for name in iter_agent_names(header)))
    for header in headers:
        add_version_suffixes(names, header)
    return names


def add_version_suffixes(names: dict[str, str], header: RunStarted) -> None:
    """Add a suffix to `names` for each new version of an agent's code. The first version has an empty suffix."""
    for assignment in header.seats:
        version_key = _get_version_key(assignment)
        if version_key not in names:
            version_count = sum(key.startswith(f"{assignment.agent}\0") for key in names)
            names[version_key] = f" #{version_count + 1}" if version_count else ""


def get_versioned_name(names: ShortNames, assignment: SeatAssignment) -> str:
    """Return the short name of the seat's agent, followed by the suffix of its code version."""
    return names[assignment.agent] + names[_get_version_key(assignment)]


def _get_version_key(assignment: SeatAssignment) -> str:
    return f"{assignment.agent}\0{sorted(extract_fingerprint(assignment.details).items())}"


def build_public_settings(assignment: SeatAssignment) -> dict[str, object]:
    """Return the seat's details without its code fingerprint, and with every absolute path shortened."""
    settings = {key: value for key, value in assignment.details.items() if not key.startswith(CODE_PREFIX)}
    short_values = shorten_names(value for value in settings.values() if isinstance(value, str))
    return {key: short_values[value] if isinstance(value, str) else value for key, value in settings.items()}
