"""Decides which seats of a log are evaluated, and under which agent and pool names their runs are combined.

Every seat is evaluated, except those of a pool or a fixed opponent. Runs are combined only if their agents and games
are equivalent.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import msgspec
from msgspec.structs import asdict, replace

from replay.log.agent_names import ShortNames, build_short_names
from replay.log.events import AGENT_SOURCE_KEY, PRIVATE_MESSAGES_ABLATION, RunStarted
from replay.log.reader import Run
from replay.log.study_progress import iter_balanced_runs
from speedrun.config.scenario import Scenario, Withheld
from speedrun.constants import Kind

OVERALL_POOL = "overall"
_CODE_CHANGED_SUFFIX = " (code changed)"

type _PlayerKey = tuple[str, int | str]


class EvaluatedSeat(NamedTuple):
    """One seat of one run, and the names under which it is reported.

    Attributes:
        run: The run.
        seat: The seat's index.
        agent: The agent's name, without its ablations.
        ablations: What was withheld from the seat: values of the option `without`, such as "note".
        pool: The name of its opponents.
        is_rated: Whether the run belongs to a complete round of a tournament. A partial round would favor the agents
            that had the better seats in it.
        has_abandoned: Whether the seat forfeits the run's unfinished batch.
    """

    run: Run
    seat: int
    agent: str
    ablations: tuple[str, ...]
    pool: str
    is_rated: bool
    has_abandoned: bool

    @property
    def label(self) -> str:
        """The agent's name with its ablations, as in "planner without note"."""
        return f"{self.agent} without {' and '.join(self.ablations)}" if self.ablations else self.agent


class _NameRegistry:
    """Appends "#2", "#3" and so on to distinct things that share a name, such as one model at two temperatures."""

    def __init__(self) -> None:
        self._numbers_by_name: dict[str, dict[bytes, int]] = defaultdict(dict)

    def assign_name(self, name: str, identity: object) -> str:
        """Return a name that is unique to `name` and `identity`, which must be serializable."""
        numbers = self._numbers_by_name[name]
        number = numbers.setdefault(msgspec.msgpack.encode(identity, order="deterministic"), len(numbers) + 1)
        return name if number == 1 else f"{name} #{number}"


def is_tournament(header: RunStarted) -> bool:
    """Return whether the run is part of a tournament."""
    return header.study is not None and header.study.kind == "tournament"


def remove_ablations(scenario: Scenario, seat: int) -> Scenario:
    """Return a copy of `scenario` that withholds nothing from `seat`."""
    remaining_seats = {
        ablation: tuple(other_seat for other_seat in seats if other_seat != seat)
        for ablation, seats in asdict(scenario.withheld).items()
    }
    return replace(scenario, withheld=Withheld(**remaining_seats))


def iter_evaluated_seats(
    runs: Sequence[Run], abandoning_seats: Mapping[int, Collection[int]]
) -> Iterator[EvaluatedSeat]:
    """Yield, in log order, each seat that the pool did not fill and that finished or abandoned an episode.

    Args:
        runs: All runs of the logs.
        abandoning_seats: The seats that forfeit a batch, by run index, from `classify_unfinished_batches`.
    """
    code_changes = _collect_code_changes(runs)
    short_names = build_short_names(run.header for run in runs)
    scored_runs = [run for run in runs if run.finished_episode_count or run.index in abandoning_seats]
    has_multiple_splits = len({run.header.split for run in scored_runs}) > 1
    rated_run_indices = {
        run.index
        for run in iter_balanced_runs(scored_runs)
        if is_tournament(run.header) and not run.header.has_private_messages_ablation
    }
    agent_names = _NameRegistry()
    pool_names = _NameRegistry()
    pool_names.assign_name(OVERALL_POOL, None)  # This reserves the name, which a scenario could give to a pool.

    for run in scored_runs:
        header = run.header
        changes_by_seat = [code_changes.get(_get_player_key(header, seat)) for seat in range(len(header.seats))]
        for seat, assignment in enumerate(header.seats):
            has_abandoned = seat in abandoning_seats.get(run.index, ())
            is_fixed_opponent = header.study is not None and seat in header.study.opponent_seats
            if assignment.kind is None or is_fixed_opponent or not (run.finished_episode_count or has_abandoned):
                continue

            agent_name = _describe_agent(header, seat, short_names)
            if changes_by_seat[seat]:
                agent_name += _CODE_CHANGED_SUFFIX
            agent_identity = (_get_agent_identity(run, seat), changes_by_seat[seat])

            pool_name = _describe_opponents(header, seat, short_names)
            if has_multiple_splits:
                pool_name += f" ({header.split})"
            pool_identity: object
            if header.study and is_tournament(header):
                pool_identity = header.study.id
                ablations: tuple[str, ...] = ()
            else:
                opponents = [
                    (opponent.details, changes_by_seat[other_seat])
                    for other_seat, opponent in enumerate(header.seats)
                    if other_seat != seat
                ]
                if any(changes for _, changes in opponents):
                    pool_name += _CODE_CHANGED_SUFFIX
                pool_identity = (_normalize_scenario(header, seat), opponents)
                ablations = _list_ablations(header.scenario, seat)
            if header.has_private_messages_ablation:
                ablations += (PRIVATE_MESSAGES_ABLATION,)

            yield EvaluatedSeat(
                run=run,
                seat=seat,
                agent=agent_names.assign_name(agent_name, agent_identity),
                ablations=ablations,
                pool=pool_names.assign_name(pool_name, pool_identity),
                is_rated=run.index in rated_run_indices,
                has_abandoned=has_abandoned,
            )


def _get_player_key(header: RunStarted, seat: int) -> _PlayerKey:
    """Return a key that is the same wherever one entrant or pool plays in a study."""
    if header.study is None:
        return header.run_id, seat
    return header.study.id, header.list_study_players()[seat]


def _collect_code_changes(runs: Sequence[Run]) -> dict[_PlayerKey, list[object]]:
    """Return, by player key, the code fingerprints with which a run or study was resumed after a code change."""
    changes: dict[_PlayerKey, list[object]] = defaultdict(list)
    for run in runs:
        for assignments in run.seat_history:
            for seat, assignment in enumerate(assignments):
                key = _get_player_key(run.header, seat)
                if assignment.changed_code is not None and assignment.changed_code not in changes[key]:
                    changes[key].append(assignment.changed_code)
    return changes


def _normalize_scenario(header: RunStarted, seat: int) -> Scenario:
    """Return the run's scenario without the ablations of `seat`, and without the pools that the run does not use."""
    scenario = remove_ablations(header.scenario, seat)
    if scenario.talk and header.has_private_messages_ablation:
        scenario = replace(scenario, talk=replace(scenario.talk, private=True))
    return replace(scenario, pools={header.pool: header.scenario.pools[header.pool]})


def _get_agent_identity(run: Run, seat: int) -> object:
    """Return a value that is equal for two seats only if they are known to have the same agent.

    User code and a server's model can change under one name, so they count as another agent in each log and study.
    """
    assignment = run.header.seats[seat]
    if assignment.kind != Kind.UNKNOWN or "revision" in assignment.details:
        return assignment.details, None
    study_id = run.header.study.id if run.header.study else None
    return assignment.details, (run.log_index, study_id)


def _list_ablations(scenario: Scenario, seat: int) -> tuple[str, ...]:
    return tuple(ablation for ablation, seats in asdict(scenario.withheld).items() if seat in seats)


def _describe_agent(header: RunStarted, seat: int, short_names: ShortNames) -> str:
    assignment = header.seats[seat]
    if header.study and (entrant_index := header.study.seated[seat]) is not None:
        entrant_name = header.study.entrants[entrant_index]
        if assignment.remote:
            return f"{short_names[entrant_name]}: {short_names[assignment.agent]}"
        # An entrant is named before it is loaded, so a default name is its source and not yet its `agent_name`.
        has_default_name = entrant_name == assignment.details.get(AGENT_SOURCE_KEY)
        return short_names[assignment.agent if has_default_name else entrant_name]
    name = short_names[assignment.agent]
    if seat != 0:
        name += f" in seat {seat}"
    if header.forked_from:
        name += " (fork)"
    return name


def describe_opponent(header: RunStarted, seat: int, short_names: ShortNames) -> str:
    """Return the name of a seat that is not evaluated: that of its pool, or of its fixed opponent."""
    assignment = header.seats[seat]
    return f"pool {header.pool}" if assignment.kind is None else f"{short_names[assignment.agent]} in seat {seat}"


def _describe_opponents(header: RunStarted, seat: int, short_names: ShortNames) -> str:
    if is_tournament(header):
        return "tournament"
    opponents = [assignment for other_seat, assignment in enumerate(header.seats) if other_seat != seat]
    names = ", ".join(short_names[opponent.agent] for opponent in opponents if opponent.kind is not None)
    if all(opponent.kind is not None for opponent in opponents):
        return f"against {names}"
    return f"{header.pool} with {names}" if names else header.pool
