"""The game's enums, names and limits.

Compiled code, the wire protocol and the log use the enum values, whereas people and language models see the names. The
values are part of the log format, so new members must be appended.
"""

from enum import IntEnum, StrEnum
from typing import Literal, get_args

from speedrun.errors import SpeedRunError

# Incremented when the game's behavior changes, including its random samples, and never for a refactoring. The reply
# parser has its own version.
RULES_VERSION = 1

Split = Literal["train", "validation", "test"]
SPLITS: tuple[Split, ...] = get_args(Split)
MAX_SEED = 2**256
# The limit on the index of a world within one seed and split.
MAX_WORLD = 2**40

# The value of a speech act that a message does not contain.
NO_ACT = -1
# The recipient of a public message.
ALL_SEATS = -1

MOTIVES = ("money", "health", "social_capital")


class Location(IntEnum):
    """Where a seat spends a step."""

    OFFICE = 0
    HOME = 1
    GYM = 2
    SOCIAL = 3


class Strategy(IntEnum):
    """Whether a seat cooperates or defects."""

    COOPERATE = 0
    DEFECT = 1


class Signal(IntEnum):
    """A public, non-binding message that accompanies an action."""

    NONE = 0
    HELP = 1
    TRADE = 2
    BACK_OFF = 3


class Context(IntEnum):
    """The condition of a step, which scales every payoff and sets the probability of a lock-out."""

    NORMAL = 0
    BOOM = 1
    CRISIS = 2


class Situation(IntEnum):
    """How a seat's strategy relates to those of the other seats at its location."""

    ALONE = 0
    MUTUAL = 1
    EXPLOITED = 2
    EXPLOITING = 3
    CONFLICT = 4


class Note(IntEnum):
    """A seat's private note, which says whether the current card is real."""

    NONE = 0
    REAL = 1
    RUMOUR = 2


class Kind(IntEnum):
    """The scripted policy that plays a seat. A negative value `-1 - n` denotes the pool's custom opponent `n`."""

    UNKNOWN = 0
    GREEDY_MONEY = 1
    TIT_FOR_TAT = 2
    COORDINATOR = 3
    CHAMELEON = 4
    RANDOM = 5
    HERMIT = 6
    FRIENDLY = 7
    HEURISTIC = 8
    CON_ARTIST = 9
    LIAR = 10
    GRUDGER = 11
    COLLUDER = 12
    HONEST = 13
    GULLIBLE = 14
    SKEPTIC = 15
    BLUFFER = 16
    BETRAYER = 17
    CARTEL = 18
    SLANDERER = 19


class ActionError(IntEnum):
    """The reason why a move is unplayable, as stored in the `fault` field of a move or an outcome."""

    NONE = 0
    TIMEOUT = 1
    LOCKED_OUT = 2
    NO_ACTION = 3
    INVALID_JSON = 4
    MULTIPLE_OBJECTS = 5
    TOO_LONG = 6
    INVALID_LOCATION = 7
    INVALID_STRATEGY = 8
    INVALID_OFFER = 9
    INVALID_SIGNAL = 10


class MessageError(IntEnum):
    """The reason why a message was dropped, or why a talk turn has the wrong format."""

    TOO_LONG = 1
    NO_TAG = 2
    UNPAIRED_TAG = 3
    INVALID_JSON = 4
    MULTIPLE_OBJECTS = 5
    TOO_MANY = 6
    NO_KNOWN_FIELD = 7
    INVALID_RECIPIENT = 8
    INVALID_TEXT = 9
    INVALID_PROMISE = 10
    INVALID_CLAIM = 11
    INVALID_REQUEST = 12
    INVALID_PACKED_VALUE = 13
    MISSPELLED_KEY = 14


# The names of the enum members, indexed by value.
LOCATIONS = ("office", "home", "gym", "social")
STRATEGIES = ("cooperate", "defect")
SIGNALS = ("none", "help", "trade", "back-off")
CONTEXTS = tuple(context.name for context in Context)
SITUATIONS = tuple(situation.name.lower() for situation in Situation)

KINDS_BY_NAME = {
    "GreedyMoney": Kind.GREEDY_MONEY,
    "TitForTat": Kind.TIT_FOR_TAT,
    "Coordinator": Kind.COORDINATOR,
    "Chameleon": Kind.CHAMELEON,
    "random": Kind.RANDOM,
    "hermit": Kind.HERMIT,
    "friendly": Kind.FRIENDLY,
    "heuristic": Kind.HEURISTIC,
    "ConArtist": Kind.CON_ARTIST,
    "Liar": Kind.LIAR,
    "Grudger": Kind.GRUDGER,
    "Colluder": Kind.COLLUDER,
    "Honest": Kind.HONEST,
    "Gullible": Kind.GULLIBLE,
    "Skeptic": Kind.SKEPTIC,
    "Bluffer": Kind.BLUFFER,
    "Betrayer": Kind.BETRAYER,
    "Cartel": Kind.CARTEL,
    "Slanderer": Kind.SLANDERER,
}
HELD_OUT_KINDS = frozenset({Kind.CON_ARTIST, Kind.LIAR, Kind.GRUDGER, Kind.COLLUDER, Kind.CARTEL, Kind.SLANDERER})
# These kinds send and read messages, so they play only in a scenario with talk.
SPEAKER_KINDS = frozenset(kind for kind in Kind if kind >= Kind.HONEST)
KIND_NAMES = {kind: name for name, kind in KINDS_BY_NAME.items()}

# These strings appear in exports and in the environments' `info`, so they must not be reworded.
ACTION_ERROR_REASONS = {
    ActionError.NONE: None,
    ActionError.TIMEOUT: "timeout",
    ActionError.LOCKED_OUT: "locked out of the office",
    ActionError.NO_ACTION: "no action found",
    ActionError.INVALID_JSON: "broken JSON",
    ActionError.MULTIPLE_OBJECTS: "two objects in one tag",
    ActionError.TOO_LONG: "reply over 256 KiB",
    ActionError.INVALID_LOCATION: "missing or unknown location",
    ActionError.INVALID_STRATEGY: "missing or unknown strategy",
    ActionError.INVALID_OFFER: "offer is not a whole number of 0 or more",
    ActionError.INVALID_SIGNAL: "unknown signal",
}

MESSAGE_ERROR_REASONS = {
    MessageError.TOO_LONG: "reply over 256 KiB",
    MessageError.NO_TAG: "no message tag",
    MessageError.UNPAIRED_TAG: "a message tag is not closed or not opened",
    MessageError.INVALID_JSON: "not a JSON object",
    MessageError.MULTIPLE_OBJECTS: "two objects in one tag",
    MessageError.TOO_MANY: "more messages than talk.max_messages",
    MessageError.NO_KNOWN_FIELD: "none of text, promise, claim and request",
    MessageError.INVALID_RECIPIENT: "the recipient is neither all nor another seat",
    MessageError.INVALID_TEXT: "text is not a string",
    MessageError.INVALID_PROMISE: "invalid promise",
    MessageError.INVALID_CLAIM: "invalid claim",
    MessageError.INVALID_REQUEST: "invalid request",
    MessageError.INVALID_PACKED_VALUE: "a recipient or an act is out of range",
    MessageError.MISSPELLED_KEY: "a key resembles a known one, but is misspelled",
}

REWARD_COMPONENTS = ("r_format", "r_validity", "r_access", "r_utility", "r_antihack", "r_risk", "r_signal_consistency")


def validate_split(split: object) -> None:
    """Check that `split` is one of `SPLITS`.

    Raises:
        SpeedRunError: `split` is any other value.
    """
    if split not in SPLITS:
        raise SpeedRunError(f"split must be one of {', '.join(SPLITS)}, but is {split!r}")


# The name of the built-in search agent, which is not a `Kind`.
PLANNER = "planner"


class Backend(StrEnum):
    """A language model back end. The value is the prefix of the agent string."""

    TRANSFORMERS = "hf"
    VLLM = "vllm"
    OPENAI = "openai"


def is_model_name(name: str) -> bool:
    """Return whether the agent string `name` has the prefix of a language model back end."""
    return name.partition(":")[0].lower() in Backend
