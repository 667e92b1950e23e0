"""Checks that the agent that claims a seat has the name, settings and code that the log records for that seat."""

from msgspec.structs import replace

from actors.protocol.messages import Hello
from replay.log.events import AGENT_SOURCE_KEY, SeatAssignment
from speedrun.infra.user_code.fingerprints import CODE_PREFIX, extract_fingerprint, list_changed_files


def describe_agent_mismatch(
    seat_name: str, expected: SeatAssignment, actual: Hello | SeatAssignment, *, allow_code_change: bool = False
) -> str | None:
    """Return the reason why `actual` may not continue in the seat that `expected` held, or None if it may.

    The result is also sent to remote agents, as the `reason` of a `refused` message.

    Args:
        seat_name: The seat's name in the result, such as "seat 0".
        expected: The assignment that the log records.
        actual: The agent that claims the seat.
        allow_code_change: Whether to accept an agent whose code fingerprint differs from the logged one.
    """
    agent_name = actual.agent
    details = dict(actual.details)
    if not extract_fingerprint(expected.details) and details.get(AGENT_SOURCE_KEY) == expected.agent:
        agent_name = str(details.pop(AGENT_SOURCE_KEY))  # Log format 1 names a class by its source.
    if agent_name != expected.agent:
        return f"{seat_name} is played by {expected.agent} in this run, not {agent_name}"

    setting_names = sorted(
        name for name in expected.details.keys() | details.keys() if not name.startswith(CODE_PREFIX)
    )
    if changed_settings := [name for name in setting_names if expected.details.get(name) != details.get(name)]:
        return f"{seat_name} is played by {expected.agent} with another {', '.join(changed_settings)} in this run"

    if not allow_code_change and (changed_files := _list_changed_files(expected, actual)):
        return (
            f"{seat_name} is played by {expected.agent}, and its code has changed in {', '.join(changed_files)}. "
            "Start a new run, or continue with the new code by --resume --allow-code-change"
        )
    return None


def record_code_change(expected: SeatAssignment, actual: Hello | SeatAssignment) -> SeatAssignment:
    """Return `expected`, with `changed_code` set to the fingerprint of `actual` if the code has changed."""
    if not _list_changed_files(expected, actual):
        return expected
    return replace(expected, changed_code=extract_fingerprint(actual.details))


def _list_changed_files(expected: SeatAssignment, actual: Hello | SeatAssignment) -> list[str]:
    """Return the source files of `actual` that differ from the latest logged fingerprint."""
    original_fingerprint = extract_fingerprint(expected.details)
    if not original_fingerprint:  # Log format 1 stores no fingerprints.
        return []
    latest_fingerprint = original_fingerprint if expected.changed_code is None else expected.changed_code
    return list_changed_files(latest_fingerprint, extract_fingerprint(actual.details))
