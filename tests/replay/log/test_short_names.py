"""Tests the shortening of agent names that contain absolute paths."""

import pytest

from replay.log.agent_names import shorten_names


@pytest.mark.parametrize(
    "expected",
    [
        {"/home/a/v1/agent.py:act": "v1/agent.py:act", "/home/a/v2/agent.py:act": "v2/agent.py:act"},
        {"/home/Ann Lee/agent.py:act": "agent.py:act", "/home/Ann Lee/agent.py:act 2": "agent.py:act 2"},
        {"hf:/home/a/run/adapter": "hf:adapter", "hf:/home/a/run/adapter/": "hf:adapter", "hf:org/m": "hf:org/m"},
        {"/home/a/agent.py:act": "a/agent.py:act", "agent.py:act": "agent.py:act"},
        {"/a/agent.py:act": "…/a/agent.py:act", "/b/a/agent.py:act": "b/a/agent.py:act"},
        {
            "openai:/models/m@http://host/v1": "openai:m@http://host/v1",
            "openai:a/b@http://h/v1": "openai:a/b@http://h/v1",
        },
        {"C:\\Users\\a\\agent.py:act": "agent.py:act", "win / lose": "win / lose", "</b>": "</b>", "": ""},
    ],
)
def test_short_names_drop_directories_and_stay_distinct(expected):
    assert shorten_names(expected) == expected
