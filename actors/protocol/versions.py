"""Decides which protocol versions may play a scenario, and adapts the `Welcome` to version 1."""

import msgspec
from msgspec.structs import replace

from actors.protocol.messages import PROTOCOL_VERSION, PROTOCOL_VERSION_WITHOUT_TALK, Welcome
from speedrun.config.scenario import Scenario

# The keys that the scenario of protocol 1 lacks, by table. A Python agent of that version rejects unknown keys.
_TALK_KEYS_BY_TABLE = {
    "cards": ("rotate_note",),
    "reward": ("false_claim", "broken_promise", "forecast"),
    "withheld": ("messages", "speech"),
    "opponents": ("speakers",),
}


def describe_version_mismatch(peer_version: int, scenario: Scenario | None) -> str | None:
    """Return why an agent that speaks `peer_version` cannot play `scenario`, or None if it can or that is not known."""
    if peer_version == PROTOCOL_VERSION_WITHOUT_TALK:
        if scenario and (scenario.talk or scenario.cards.rotate_note):
            return f"a scenario with talk or cards.rotate_note needs protocol {PROTOCOL_VERSION}; upgrade the agent"
        return None
    if peer_version != PROTOCOL_VERSION:
        return f"the host speaks protocol {PROTOCOL_VERSION} and this agent {peer_version}; upgrade the older one"
    return None


def adapt_welcome(welcome: Welcome, peer_version: int) -> Welcome:
    """Return `welcome` as an agent that speaks `peer_version` expects it. The result is only for encoding."""
    if peer_version != PROTOCOL_VERSION_WITHOUT_TALK:
        return welcome
    scenario = msgspec.to_builtins(welcome.scenario)
    del scenario["talk"]
    for table, keys in _TALK_KEYS_BY_TABLE.items():
        for key in keys:
            del scenario[table][key]
    return replace(welcome, scenario=scenario)
