"""Encodes, decodes and validates the views that the clock sends to seats.

Integers take four bytes in every view that a remote seat can receive, so its length reveals nothing about its values.
"""

import numpy as np

from actors.protocol.messages import PackedTalk, PackedView
from speedrun.config.scenario import Scenario
from speedrun.constants import CONTEXTS, LOCATIONS, SIGNALS, STRATEGIES, Note
from speedrun.engine.column_codec import ColumnCodec
from speedrun.engine.state import PRIVATE_STATE_DTYPE, PUBLIC_STATE_DTYPE, Array, State, TalkView, View
from speedrun.engine.talk_batch import find_invalid_acts, find_invalid_messages
from speedrun.engine.talk_state import RELATION_DTYPE, broadcast_unsent_message
from speedrun.engine.turns import MESSAGE_CODEC

_PRIVATE_STATE_CODEC = ColumnCodec(PRIVATE_STATE_DTYPE)
_PUBLIC_STATE_CODEC = ColumnCodec(PUBLIC_STATE_DTYPE)
_RELATION_CODEC = ColumnCodec(RELATION_DTYPE)
_WIRE_TYPE_BY_DTYPE_KIND = {"i": "int32", "f": "float64", "u": "uint64"}
_MEMORY_BYTES_PER_COLUMN = 8


def _describe_fields(record_dtype: np.dtype[np.void]) -> list[tuple[str, str, int]]:
    """Return the name, wire type and column count of each field, in order."""
    fields = []
    for name in record_dtype.names or ():
        field_dtype = record_dtype[name]
        column_count = field_dtype.itemsize // _MEMORY_BYTES_PER_COLUMN
        fields.append((name, _WIRE_TYPE_BY_DTYPE_KIND[field_dtype.base.kind], column_count))
    return fields


# The value of `Welcome.layout`.
VIEW_LAYOUT = {"own": _describe_fields(PRIVATE_STATE_DTYPE), "public": _describe_fields(PUBLIC_STATE_DTYPE)}


def pack_views(state: State, first_episode: int, step: int, *, compact: bool = False) -> list[PackedView]:
    """Return each seat's encoded view of `state`, in seat order. `compact` narrows the integers, for local seats."""
    episode_count, seat_count = state.private.shape
    public = _PUBLIC_STATE_CODEC.pack(state.public, compact=compact)
    trust = state.trust.astype(np.uint8).tobytes()
    return [
        PackedView(
            first_episode,
            episode_count,
            step,
            _PRIVATE_STATE_CODEC.pack(state.private[:, seat], compact=compact),
            public,
            trust,
        )
        for seat in range(seat_count)
    ]


def pack_talk(talk: TalkView) -> PackedTalk:
    """Encode one seat's view of the talk. The acts are omitted before the first round, and for a scripted view."""
    if talk.delivered is None:  # A scripted seat is local, so the length of its view may depend on the values.
        return PackedTalk(talk.round_index, _RELATION_CODEC.pack(talk.relations, compact=True), None, None)
    packed_acts = MESSAGE_CODEC.pack(talk.messages) if talk.round_index else None
    return PackedTalk(talk.round_index, _RELATION_CODEC.pack(talk.relations), packed_acts, talk.delivered)


def unpack_talk(view: PackedView, scenario: Scenario) -> TalkView | None:
    """Decode only the talk of a view. It raises like `unpack_view`."""
    if scenario.talk is None and view.talk is None:
        return None
    if scenario.talk is None or view.talk is None:
        raise ValueError("a view must have talk exactly if its scenario does")
    relations = _RELATION_CODEC.unpack(view.talk.relations, (view.episodes, scenario.seats))
    message_shape = (view.episodes, scenario.talk.rounds, scenario.seats, scenario.talk.max_messages)
    acts = view.talk.acts
    messages = broadcast_unsent_message(message_shape) if acts is None else MESSAGE_CODEC.unpack(acts, message_shape)
    return TalkView(view.talk.round, relations, messages, view.talk.messages)


def unpack_view(view: PackedView, scenario: Scenario) -> View:
    """Decode a view into arrays. Check the result with `validate_view` if the sender is untrusted.

    Raises:
        ValueError: The length of a block does not match `view.episodes` and `scenario`.
    """
    episode_count = view.episodes
    seat_count = scenario.seats
    trust = np.frombuffer(view.trust, np.uint8).reshape(episode_count, seat_count, seat_count).astype(np.int64)
    private = _PRIVATE_STATE_CODEC.unpack(view.own, (episode_count,))
    public = _PUBLIC_STATE_CODEC.unpack(view.public, (episode_count, seat_count))
    return View(private, public, trust, unpack_talk(view, scenario))


def validate_view(view: View, scenario: Scenario, step: int) -> None:
    """Check every field of an untrusted view that is used as an index, because compiled code checks no bounds.

    Raises:
        ValueError: `step` or an index field is out of range, or a record's step differs from `step`.
    """
    if not 1 <= step <= scenario.steps + 1:
        raise ValueError(f"step is {step}, but must be from 1 to {scenario.steps + 1}")
    if (view.private["step"] != step).any():
        raise ValueError(f"step is {step}, but a private record has a different step")
    if view.talk:
        _validate_talk(view.talk, scenario.seats)
    upper_bounds: list[tuple[Array, str, int]] = [
        (view.private, "seat", scenario.seats),
        (view.private, "focus", scenario.seats),
        (view.private, "context", len(CONTEXTS)),
        (view.private, "card", len(scenario.cards.deck) + 1),
        (view.private, "note", len(Note)),
        (view.public, "location", len(LOCATIONS)),
        (view.public, "strategy", len(STRATEGIES)),
        (view.public, "signal", len(SIGNALS)),
    ]
    for records, field_name, upper_bound in upper_bounds:
        # As unsigned integers, negative values exceed every bound.
        if records[field_name].view(np.uint64).max() >= upper_bound:
            raise ValueError(f"{field_name} is out of range: each value must be from 0 to {upper_bound - 1}")


def _validate_talk(talk: TalkView, seat_count: int) -> None:
    episode_count, round_count = talk.messages.shape[:2]
    if talk.round_index > round_count:
        raise ValueError(f"talk.round is {talk.round_index}, but must be from 0 to {round_count}")
    if talk.delivered is not None and len(talk.delivered) != episode_count:
        raise ValueError(f"talk.messages has {len(talk.delivered)} entries, but must have {episode_count}")
    if find_invalid_messages(talk.messages, seat_count).any() or find_invalid_acts(talk.relations).any():
        raise ValueError("a recipient or a speech act is out of range")
