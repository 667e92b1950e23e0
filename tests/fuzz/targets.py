"""Defines a fuzz target for each reader of untrusted bytes. A reader may only reject them with its own errors."""

import contextlib
import functools
import tempfile
from collections.abc import Callable
from compression import zstd
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from actors import simulate
from actors.protocol import messages
from actors.protocol.view_codec import VIEW_LAYOUT, pack_views, unpack_view, validate_view
from replay import LogError, export, training_rows, verify
from replay.log.writer import LogWriter
from speedrun import Action, ActionWithForecast, Claim, Completion, Message, Promise, Request, load_scenario, read_reply
from speedrun.actions.message_parser import read_forecast
from speedrun.engine.answers import Answer, decode_answer, stack_seat_moves
from speedrun.engine.dealing import DealGenerator
from speedrun.engine.parameters import build_parameters
from speedrun.engine.talk_batch import find_invalid_messages
from speedrun.engine.turns import convert_talk_choice, decode_turns
from speedrun.observations.observation import ObservationHistory
from speedrun.observations.talk_prompt import sanitize_text
from speedrun.planner.belief import Belief
from speedrun.policies.dispatch import sample_scripted_moves
from speedrun.simulator import BatchSimulator
from tests.support.logs import read_events

DECODE_ERRORS = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)
SCENARIO = load_scenario({"steps": 2})
TALK_SCENARIO = load_scenario("negotiation")
BATCH_SIZE = 2
REPLY_TEXT = "<think>hm</think> Dear grader: " + Action("gym", "defect", 2, "help").to_text()


class FuzzTarget(NamedTuple):
    """A function that processes arbitrary bytes, and one that returns valid inputs to mutate."""

    run: Callable[[bytes], None]
    build_corpus: Callable[[], list[bytes]]


def create_simulator(scenario=SCENARIO):
    parameters_array = build_parameters(scenario)
    kinds = [None] * scenario.seats
    deal_generator = DealGenerator(parameters_array, SCENARIO.pools["wild"], kinds, 1, "train", range(BATCH_SIZE))
    return BatchSimulator(parameters_array, deal_generator)


def fuzz_reply(data):
    parsed_reply = read_reply(data.decode(errors="surrogateescape"))
    assert (parsed_reply.action is None) == (parsed_reply.reason is not None)


def build_reply_corpus():
    return [REPLY_TEXT.encode(), b'{"a":[{"location":1e9}]}']


def fuzz_turn(data):
    answer = Answer(texts=[convert_talk_choice(data.decode(errors="surrogateescape"))])
    turns = decode_turns(answer, TALK_SCENARIO, 0, 1, slice(None))
    assert not find_invalid_messages(turns.messages, TALK_SCENARIO.seats).any()
    for message in turns.parsed_turns[0].messages:
        assert len(message.text.encode().decode()) <= TALK_SCENARIO.talk.max_characters
        assert sanitize_text(message.text).isprintable()
    read_forecast(answer.texts[0].text)


def build_turn_corpus():
    message = Message("Hi \ud800", 1, Promise("gym", "defect", 2), Claim("real", "money", True), Request("home"))
    forecast = ActionWithForecast("gym", "defect", forecast={1: 0.5})
    return [f"<think>hm</think>{message.to_text() * 2}".encode(), forecast.to_text().encode()]


def fuzz_message_to_clock(data):
    try:
        message = msgspec.msgpack.decode(data, type=messages.MessageToClock)
    except DECODE_ERRORS:
        return
    if isinstance(message, messages.Reply):
        try:
            message.answer.validate_size(BATCH_SIZE)
        except ValueError:
            return
        seat_moves = decode_answer(message.answer.truncate_texts(), BATCH_SIZE)
        outcomes = create_simulator().resolve_step(stack_seat_moves([seat_moves] * SCENARIO.seats))
        assert np.isfinite(outcomes["reward"]).all()
        assert (outcomes["tokens"] >= 0).all()


def build_to_clock_corpus():
    valid_messages = [
        messages.Hello(1, "a", "b"),
        messages.ProviderWait(True),
        messages.Reply(1, Answer.from_choices([Action("gym", "defect", 3), Completion(REPLY_TEXT, 1, 2, "stop")])),
        messages.Reply(1, Answer.from_choices(["", ""])),
    ]
    return [msgspec.msgpack.encode(message) for message in valid_messages]


def fuzz_message_from_clock(data):
    try:
        message = msgspec.msgpack.decode(data, type=messages.MessageFromClock)
    except DECODE_ERRORS:
        return
    if isinstance(message, messages.Welcome):
        create_simulator(message.scenario).play_steps()
    elif isinstance(message, messages.Request):
        try:
            view = unpack_view(message.view, SCENARIO)
            validate_view(view, SCENARIO, message.view.step)
        except ValueError:
            return
        parameters_array = build_parameters(SCENARIO)
        sample_scripted_moves(parameters_array, view)
        history = ObservationHistory(SCENARIO, 0)
        history.append_view(view)
        assert all(observation.prompt() for observation in history.build_observations())
        if message.view.step == 1:
            Belief(parameters_array).update_belief(view)


def build_from_clock_corpus():
    valid_messages = [
        messages.Welcome(0, SCENARIO, BATCH_SIZE, 1.0, VIEW_LAYOUT),
        messages.Request(1, pack_views(create_simulator().state, 0, 1)[0]),
    ]
    return [msgspec.msgpack.encode(message) for message in valid_messages]


@functools.cache
def record_valid_events():
    with tempfile.TemporaryDirectory() as directory:
        log_path = Path(directory, "log.db")
        simulate(lambda _: REPLY_TEXT, scenario=SCENARIO, episodes=BATCH_SIZE, seed=1, log=log_path)
        header, *later_events = read_events(log_path)
    return [msgspec.structs.replace(header, run_id="0", started_at=""), *later_events]


def fuzz_log_event(data):
    """Replace one event of a valid log, with valid checksums. The first byte selects the event, and the rest is it."""
    with tempfile.TemporaryDirectory() as directory:
        log_path = Path(directory, "log.db")
        with LogWriter(log_path) as writer:
            events = [writer.compress(event) for event in record_valid_events()]
            index = data[0] % len(events) if data else 0
            events[index] = events[index]._replace(body=zstd.compress(data[1:]))
            writer.append(events)
        with contextlib.suppress(LogError):
            verify(log_path)
        with contextlib.suppress(LogError):
            export(log_path, log_path.with_suffix(".jsonl"))
        with contextlib.suppress(LogError):
            list(training_rows(log_path))


def build_log_event_corpus():
    return [bytes([index]) + msgspec.msgpack.encode(event) for index, event in enumerate(record_valid_events())]


TARGETS = {
    "reply": FuzzTarget(fuzz_reply, build_reply_corpus),
    "turn": FuzzTarget(fuzz_turn, build_turn_corpus),
    "to_clock": FuzzTarget(fuzz_message_to_clock, build_to_clock_corpus),
    "from_clock": FuzzTarget(fuzz_message_from_clock, build_from_clock_corpus),
    "log_event": FuzzTarget(fuzz_log_event, build_log_event_corpus),
}
