"""Stores what models have said about a log after it was played, in JSON Lines files beside it.

Replay cannot recompute these results, and the log holds only what it can. Deleting such a file loses nothing else.
"""

import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, ClassVar, NamedTuple

import msgspec
from msgspec import Meta, Struct

from replay.errors import LogError
from speedrun.actions.action import Completion
from speedrun.actions.message import Claim, Promise, Request
from speedrun.config.section import MAX_SEATS
from speedrun.observations.probe_prompt import SeatBelief

type _Seat = Annotated[int, Meta(ge=0, lt=MAX_SEATS)]


class JudgedText(Struct, frozen=True, omit_defaults=True):
    """The speech acts that a judge model has read in the text of a message.

    Attributes:
        judge: The name of the model.
        text: The text.
        is_valid: Whether the model's reply could be parsed. If not, there are no acts.
        promise: The promise in the text, or None.
        claim: The claim in the text, or None.
        request: The request in the text, or None.
    """

    FILE_SUFFIX: ClassVar[str] = ".judge.jsonl"

    judge: str
    text: str
    is_valid: bool
    promise: Promise | None = None
    claim: Claim | None = None
    request: Request | None = None


class WithheldMessage(Struct, frozen=True):
    """The effect of withholding one logged message, after which its recipients were asked again.

    Attributes:
        run_id: The ID of the run.
        episode: The episode's index in that run.
        step: The step, counted from 1.
        speaker: The seat that sent the message.
        message: The index of the message among those that the seat sent in that step.
        action_changes: For each recipient, whether its location or strategy differs from the log without the message,
            minus whether it does with the message. The subtraction removes the noise of a model that samples.
        gain: The speaker's `r_utility` in that step with the message, minus that without it.
    """

    FILE_SUFFIX: ClassVar[str] = ".persuasion.jsonl"

    run_id: str
    episode: int
    step: int
    speaker: _Seat
    message: int
    action_changes: Annotated[dict[_Seat, int], Meta(min_length=1)]
    gain: float


class ProbedSeat(Struct, frozen=True):
    """The truth about one other seat in a probed decision, and two beliefs about it.

    Attributes:
        seat: The seat.
        kind: Its true kind, as one of the names that the question lists.
        location: Where it went in that step.
        defected: Whether it defected in that step.
        planner: The planner's belief, given what the model's seat had observed.
        model: The model's belief, or None if its reply has no valid one for this seat.
    """

    seat: _Seat
    kind: str
    location: str
    defected: bool
    planner: SeatBelief
    model: SeatBelief | None = None


class Probe(Struct, frozen=True):
    """A model's answer to the question of what it believed before one logged move.

    Attributes:
        version: The `PROBE_VERSION` of the question.
        run_id: The ID of the run.
        episode: The episode's index in that run.
        step: The step, counted from 1.
        seat: The model's seat.
        cooperated_at: The location of its logged move, or None if that move defected or was unplayable.
        others: The beliefs about each other seat.
        reply: The answer, with its prompt and its usage.
    """

    FILE_SUFFIX: ClassVar[str] = ".probes.jsonl"

    version: int
    run_id: str
    episode: int
    step: int
    seat: _Seat
    cooperated_at: str | None
    others: list[ProbedSeat]
    reply: Completion


class Annotations(NamedTuple):
    """All annotations of one log file.

    Attributes:
        judged_texts: The judges' results, by judge and text.
        withheld_messages: The withheld messages, by run ID.
        probes: The belief probes, by run ID.
    """

    judged_texts: dict[str, dict[str, JudgedText]]
    withheld_messages: dict[str, list[WithheldMessage]]
    probes: dict[str, list[Probe]]


def get_annotation_path(log_path: Path, record_type: type[JudgedText | WithheldMessage | Probe]) -> Path:
    """Return the file that holds the records of `record_type` for the log file `log_path`."""
    return log_path.with_name(log_path.name + record_type.FILE_SUFFIX)


def read_annotations(log_path: Path) -> Annotations:
    """Read the files beside the log file `log_path`, which need not exist.

    Raises:
        LogError: A file cannot be read, or has an invalid line.
    """
    judged_texts: dict[str, dict[str, JudgedText]] = defaultdict(dict)
    for judged_text in _read_records(log_path, JudgedText):
        judged_texts[judged_text.judge][judged_text.text] = judged_text
    withheld_messages = defaultdict(list)
    for message in _read_records(log_path, WithheldMessage):
        withheld_messages[message.run_id].append(message)
    probes = defaultdict(list)
    for probe in _read_records(log_path, Probe):
        probes[probe.run_id].append(probe)
    return Annotations(dict(judged_texts), dict(withheld_messages), dict(probes))


def append_records[Record: (JudgedText, WithheldMessage, Probe)](
    log_path: Path, record_type: type[Record], records: Iterable[Record]
) -> None:
    """Append `records` to their file beside `log_path`, which gets the permissions of the log.

    Raises:
        LogError: The file cannot be written.
    """
    path = get_annotation_path(log_path, record_type)
    try:
        path.touch(log_path.stat().st_mode & 0o666 | 0o600)
        with path.open("r+b") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - 1, 0))
            if file.read(1) not in (b"", b"\n"):
                content = _remove_partial_line(path.read_bytes())
                file.seek(len(content.removesuffix(b"\n")))
                file.truncate()
                file.write(content[-1:])
            file.write(msgspec.json.Encoder().encode_lines(records))
    except OSError as error:
        raise LogError(f"cannot write {path}: {error.strerror}") from None


def _remove_partial_line(content: bytes) -> bytes:
    """Remove what an interrupted write has left. A complete last line only gains the line break that it may lack."""
    complete_lines, separator, last_line = content.rpartition(b"\n")
    try:
        msgspec.json.decode(last_line)
    except msgspec.DecodeError, UnicodeDecodeError:
        return complete_lines + separator
    return content + b"\n"


def _read_records[Record: (JudgedText, WithheldMessage, Probe)](
    log_path: Path, record_type: type[Record]
) -> list[Record]:
    path = get_annotation_path(log_path, record_type)
    try:
        return msgspec.json.Decoder(record_type).decode_lines(_remove_partial_line(path.read_bytes()))
    except FileNotFoundError:
        return []
    except OSError as error:
        raise LogError(f"cannot read {path}: {error.strerror}") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise LogError(f"{path} is invalid: {error}. Correct or delete that file.") from None
