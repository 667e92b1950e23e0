"""Tests the line-ups of a tournament."""

import collections

import pytest

from actors.evaluation.matchups import generate_lineups


@pytest.mark.parametrize(("entrant_count", "seat_count"), [(2, 3), (3, 3), (5, 3), (30, 3), (3, 16), (20, 16), (7, 2)])
def test_every_entrant_has_every_seat_equally_often(entrant_count, seat_count):
    lineups = list(generate_lineups(entrant_count, seat_count, 120))
    counts_by_seat_and_entrant = collections.Counter(pair for lineup in lineups for pair in enumerate(lineup))
    assert len(lineups) <= 120
    assert len(counts_by_seat_and_entrant) == entrant_count * seat_count
    assert len(set(counts_by_seat_and_entrant.values())) == 1
    assert {len(set(lineup)) for lineup in lineups} == {min(entrant_count, seat_count)}
