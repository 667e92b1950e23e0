"""The tags and field names of the messages are those of protocol version 2."""

import typing

from actors.protocol.messages import PROTOCOL_VERSION, MessageFromClock, MessageToClock

FIELDS_BY_TAG = {
    "hello": ("protocol", "token", "agent", "batch", "details", "debrief", "replies"),
    "reply": ("tick", "answer"),
    "provider_wait": ("waiting",),
    "dealt": ("tick", "deals", "cast"),
    "welcome": ("seat", "scenario", "episodes", "deadline", "layout"),
    "refused": ("reason", "retry"),
    "request": ("tick", "view"),
    "history": ("view",),
    "results": ("view",),
    "notice": ("text",),
    "ping": (),
    "stop": ("status", "reason", "debrief"),
    "deal_request": ("tick", "first_episode", "episodes", "step"),
}


def test_message_tags_and_fields_match_protocol_version_2():
    message_types = typing.get_args(MessageToClock | MessageFromClock)
    actual = {struct.__struct_config__.tag: struct.__struct_encode_fields__ for struct in message_types}
    assert PROTOCOL_VERSION == 2
    assert actual == FIELDS_BY_TAG
