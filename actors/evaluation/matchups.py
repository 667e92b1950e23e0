"""Enumerates the matchups of a study: each line-up, pool and ablation, with the seed of its worlds."""

import hashlib
import itertools
import math
import random
from collections.abc import Iterator
from typing import NamedTuple

from replay.log.events import Study
from speedrun.errors import SpeedRunError

# For each seat, the index of its entrant, or None if the pool fills it.
type Lineup = tuple[int | None, ...]


class Matchup(NamedTuple):
    """One configuration that a study plays in `Study.episodes` worlds. The log calls it a cell.

    Attributes:
        lineup: The entrant of each seat.
        pool: The name of the opponent pool.
        ablation: The field of `Withheld` that applies to seat 0, `PRIVATE_MESSAGES_ABLATION`, or None.
        seed: The seed of its worlds, as a decimal string.
    """

    lineup: Lineup
    pool: str
    ablation: str | None
    seed: str


def list_matchups(study: Study, seat_count: int, max_lineups: int) -> list[Matchup]:
    """Return the study's matchups. The result is deterministic, so a resumed study computes the same list.

    Raises:
        SpeedRunError: A tournament has too few entrants to seat a remote one, or more entrants than `max_lineups`.
    """
    entrant_count = len(study.entrants)
    if study.kind == "eval":
        return [
            matchup
            for entrant in range(entrant_count - len(study.opponent_seats))
            for matchup in _list_evaluation_matchups(study, entrant, seat_count)
        ]
    if study.remote_entrants and entrant_count < seat_count:
        raise SpeedRunError(
            f"a remote agent takes one seat at a time, so this tournament needs {seat_count} agents or more, "
            f"not {entrant_count}"
        )
    return [
        Matchup(lineup, study.pools[0], ablation, _choose_matchup_seed(study, lineup, index, *filter(None, [ablation])))
        for ablation in (None, *study.without)
        for index, lineup in enumerate(generate_lineups(entrant_count, seat_count, max_lineups))
    ]


def generate_lineups(entrant_count: int, seat_count: int, max_lineups: int) -> Iterator[Lineup]:
    """Yield at most `max_lineups` line-ups in which each entrant has each seat equally often.

    If the limit allows, these are all line-ups that have as many distinct entrants as possible. Otherwise they are
    rotations of pseudorandom orders.

    Raises:
        SpeedRunError: `max_lineups` is less than `entrant_count`.
    """
    if max_lineups < entrant_count:
        raise SpeedRunError(
            f"lineups is {max_lineups}, but {entrant_count} agents need {entrant_count} lineups or more, "
            "so that each agent has each seat once"
        )
    if entrant_count >= seat_count and math.perm(entrant_count, seat_count) <= max_lineups:
        yield from itertools.permutations(range(entrant_count), seat_count)
    elif entrant_count < seat_count and _count_surjections(entrant_count, seat_count) <= max_lineups:
        all_lineups = itertools.product(range(entrant_count), repeat=seat_count)
        yield from (lineup for lineup in all_lineups if len(set(lineup)) == entrant_count)
    else:
        rng = random.Random(0)
        for _ in range(max_lineups // entrant_count):
            entrant_order = _sample_permutation(rng, entrant_count)
            seat_offsets = _sample_permutation(rng, seat_count)
            for rotation in range(entrant_count):
                yield tuple(entrant_order[(rotation + offset) % entrant_count] for offset in seat_offsets)


def _sample_permutation(rng: random.Random, length: int) -> list[int]:
    """Shuffle `range(length)` using only `random()`, the one method whose output is stable across Python versions."""
    return sorted(range(length), key=lambda _: rng.random())


def _count_surjections(entrant_count: int, seat_count: int) -> int:
    """Return the number of line-ups that contain every entrant, by the inclusion-exclusion principle."""
    return sum(
        (-1) ** absent_count * math.comb(entrant_count, absent_count) * (entrant_count - absent_count) ** seat_count
        for absent_count in range(entrant_count)
    )


def _list_evaluation_matchups(study: Study, entrant: int, seat_count: int) -> list[Matchup]:
    """Return the matchups of one entrant of an evaluation.

    The order of the pools depends on the secret seed, so that an episode's index does not reveal its pool.
    """
    first_opponent = len(study.entrants) - len(study.opponent_seats)
    opponents_by_seat = {seat: opponent for opponent, seat in enumerate(study.opponent_seats, first_opponent)}
    lineup = (entrant, *map(opponents_by_seat.get, range(1, seat_count)))
    has_remote_opponent = any(item >= first_opponent for item in study.remote_entrants)
    matchups = []
    for ablation in (None, *study.without):
        sort_keys = {pool: _derive_study_seed(study, "order", entrant, ablation, pool) for pool in study.pools}
        # A local entrant plays each ablation in the same worlds, for a paired comparison.
        seed_ablation = ablation if any(item in study.remote_entrants for item in lineup) else None
        for pool in sorted(study.pools, key=sort_keys.__getitem__):
            seed = _choose_matchup_seed(study, pool, seed_ablation, *([entrant] if has_remote_opponent else []))
            matchups.append(Matchup(lineup, pool, ablation, seed))
    return matchups


def _choose_matchup_seed(study: Study, *labels: object) -> str:
    """Return the study's seed or, if any entrant is remote, a separate seed for each `labels`.

    A remote agent could otherwise remember a world's deals and predict them in a later matchup.
    """
    return _derive_study_seed(study, *labels) if study.remote_entrants else study.seed


def _derive_study_seed(study: Study, *labels: object) -> str:
    digest = hashlib.blake2b(repr((study.seed, *labels)).encode(), digest_size=16).digest()
    return str(int.from_bytes(digest))
