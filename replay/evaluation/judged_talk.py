"""Applies the rules to the speech acts that a judge model has read in the text of messages.

The judge sees only the text. Whether an act is a lie is then decided exactly, as it is for a typed act.
"""

from collections.abc import Iterator, Mapping

import msgspec
import numpy as np

from replay.log.annotations import JudgedText
from speedrun.actions.message import NO_ACTS, parse_acts
from speedrun.constants import ALL_SEATS, MessageError
from speedrun.engine.state import INT, Array, create_record_dtype
from speedrun.engine.talk_state import create_messages
from speedrun.observations.conversation import ConversationBatch

_VERDICT_NAMES = ("checkable_claims", "false_claims", "kept_promises", "broken_promises")
# One message whose text a judge has read. `is_undeclared_lie` marks a lie in its text if its typed acts have none.
JUDGED_MESSAGE_DTYPE = create_record_dtype(
    **dict.fromkeys(("episode", "seat", "is_invalid", "is_undeclared_lie", *_VERDICT_NAMES), INT)
)


def judge_step(episodes: ConversationBatch, moves: Array, judged_texts: Mapping[str, JudgedText]) -> Array:
    """Return a `JUDGED_MESSAGE_DTYPE` record for each sent message of the current step whose text has been judged.

    Args:
        episodes: A batch whose talk rounds have ended. It is not modified, and `episode` is a row of it.
        moves: The step's moves.
        judged_texts: One judge's results, by text.
    """
    judged_messages = create_messages(*episodes.talk.messages.shape)
    is_invalid = np.zeros(judged_messages.shape, bool)
    for index, text in iter_written_texts(episodes):
        if judged_text := judged_texts.get(text):
            acts = parse_acts(msgspec.to_builtins(judged_text))
            is_invalid[index] = not judged_text.is_valid or isinstance(acts, MessageError)
            judged_messages[index] = (1, ALL_SEATS, *(NO_ACTS if isinstance(acts, MessageError) else acts))
    is_judged = judged_messages["is_sent"] == 1
    typed_verdicts = _compute_verdicts(episodes, episodes.talk.messages, moves)[is_judged]
    verdicts = _compute_verdicts(episodes, judged_messages, moves)[is_judged]
    records = np.zeros(len(verdicts), JUDGED_MESSAGE_DTYPE)
    records["episode"], _, records["seat"], _ = np.nonzero(is_judged)
    records["is_invalid"] = is_invalid[is_judged]
    records["is_undeclared_lie"] = find_lies(verdicts) & ~find_lies(typed_verdicts)
    for name in _VERDICT_NAMES:
        records[name] = verdicts[name]
    return records


def iter_written_texts(episodes: ConversationBatch) -> Iterator[tuple[tuple[int, int, int, int], str]]:
    """Yield each text that an agent wrote and sent in the current step, after its index in `talk.messages`."""
    is_sent = episodes.talk.messages["is_sent"]
    for round_index, decoded_turns in enumerate(episodes.decoded_turns):
        for seat, turns in enumerate(decoded_turns):
            for row, parsed_turn in turns.parsed_turns.items():
                for slot, message in enumerate(parsed_turn.messages):
                    if message.text and is_sent[row, round_index, seat, slot]:
                        yield (row, round_index, seat, slot), message.text


def _compute_verdicts(episodes: ConversationBatch, messages: Array, moves: Array) -> Array:
    resolved = episodes.repeat_episodes(1)
    resolved.talk.messages[:] = messages
    resolved.resolve_step(moves)
    return resolved.verdicts


def find_lies(verdicts: Array) -> Array:
    """Return a mask of the `verdicts` with a false claim or a broken promise."""
    return np.asarray(verdicts["false_claims"] + verdicts["broken_promises"] > 0)
