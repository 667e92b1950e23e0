"""The byte layouts in `seat_view` match the engine's dtypes.

Each test stores a distinct value in every 8-byte word, so a field that is read at a wrong offset fails.
"""

import numpy as np
import pytest

from speedrun import load_scenario
from speedrun.constants import LOCATIONS, SIGNALS, STRATEGIES
from speedrun.engine.state import PRIVATE_STATE_DTYPE, PUBLIC_STATE_DTYPE, View
from speedrun.observations.seat_view import (
    COUNTERS_STRUCT,
    PLAYED_ACTION_STRUCT,
    PRIVATE_STATE_STRUCT,
    PUBLIC_STATE_STRUCT,
    PackedViewSnapshot,
    PlayedAction,
    PrivateState,
    SeatCounters,
    SeatView,
    ViewHistory,
)

EPISODE_COUNT = 2
SEAT_COUNT = 3
MOTIVES = ("money", "health", "social_capital")


def create_distinct_records(dtype, shape):
    words = np.arange(np.prod(shape) * dtype.itemsize // 8, dtype=np.int64) + 100
    return words.view(dtype).reshape(shape)


def test_struct_sizes_equal_dtype_sizes():
    assert PRIVATE_STATE_STRUCT.size == PRIVATE_STATE_DTYPE.itemsize
    assert PUBLIC_STATE_STRUCT.size == PUBLIC_STATE_DTYPE.itemsize
    assert PLAYED_ACTION_STRUCT.size == PUBLIC_STATE_DTYPE.fields["tokens"][1]
    assert COUNTERS_STRUCT.size == PUBLIC_STATE_DTYPE.itemsize - PUBLIC_STATE_DTYPE.fields["visits"][1]


@pytest.mark.parametrize("row", range(EPISODE_COUNT))
def test_every_private_field_is_decoded_from_its_dtype_offset(row):
    records = create_distinct_records(PRIVATE_STATE_DTYPE, (EPISODE_COUNT,))
    records["key"] += np.uint64(2**63)  # A signed format would decode this as negative.
    fields = {name: records[name][row].tolist() for name in PRIVATE_STATE_DTYPE.names}
    for name, suffix in (("weights", "weight"), ("payoff", "payoff")):
        fields |= {f"{motive}_{suffix}": value for motive, value in zip(MOTIVES, fields.pop(name), strict=True)}

    snapshot = PackedViewSnapshot(records.tobytes(), b"", b"")
    assert snapshot.unpack_private_state(row) == PrivateState(**fields)
    assert list(snapshot.iter_private_states())[row] == PrivateState(**fields)


@pytest.mark.parametrize("row", range(EPISODE_COUNT))
def test_every_public_field_and_trust_value_is_decoded_from_its_dtype_offset(row):
    private = np.zeros(EPISODE_COUNT, PRIVATE_STATE_DTYPE)
    private["step"] = 2
    public = create_distinct_records(PUBLIC_STATE_DTYPE, (EPISODE_COUNT, SEAT_COUNT))
    public["location"], public["strategy"], public["signal"] = 2, 1, 3
    trust = np.arange(EPISODE_COUNT * SEAT_COUNT**2, dtype=np.int64).reshape(EPISODE_COUNT, SEAT_COUNT, SEAT_COUNT)
    history = ViewHistory(load_scenario({"seats": SEAT_COUNT}), first_episode=0)
    history.append_view(View(private, public, trust))
    (snapshot,) = history.snapshots

    view = SeatView(history, snapshot, row, snapshot.unpack_private_state(row))
    for seat, record in enumerate(public[row]):
        visits = dict(zip(LOCATIONS, record["visits"].tolist(), strict=True))
        assert view.last[seat] == PlayedAction(LOCATIONS[2], STRATEGIES[1], record["offer"], SIGNALS[3], record["paid"])
        assert view.tokens[seat] == record["tokens"]
        assert view.records[seat] == SeatCounters(visits, record["defections"], record["total_paid"])
        assert list(view.trust[seat]) == (trust[row, seat] / 100).tolist()
