"""The message schemas of the wire protocol, which docs/reference/protocol.md specifies.

Each message is one MessagePack map whose `type` key holds the struct's tag. The tags and the field names are the wire
format, so changing one requires a new `PROTOCOL_VERSION`.
"""

from typing import Annotated

from msgspec import Meta, Struct

from replay.log.events import RunStatus
from speedrun.actions.message import DeliveredMessage
from speedrun.config.scenario import Scenario
from speedrun.engine.answers import MAX_BATCH_SIZE, Answer

PROTOCOL_VERSION = 2
# An agent with this version plays every scenario without talk.
PROTOCOL_VERSION_WITHOUT_TALK = 1
MAX_MESSAGE_BYTES = 64 * 2**20
MAX_HELLO_BYTES = 16 * 2**10
ROUTING_ID_BYTES = 16
DEFAULT_BATCH_SIZE = 128

BatchSize = Annotated[int, Meta(ge=1, le=MAX_BATCH_SIZE)]
AgentDetails = dict[str, str | int | float | bool | None]


class Hello(Struct, frozen=True, tag="hello"):
    """An actor's claim to a slot, sent after every handshake.

    Attributes:
        protocol: The sender's `PROTOCOL_VERSION`.
        token: The secret that identifies and authorizes the slot.
        agent: The agent's name in the log.
        batch: The agent's preferred maximum number of episodes per batch. The host may override it.
        details: The agent's settings and code fingerprint, which are stored in the log.
        debrief: Whether the agent requests `Stop.debrief`.
        replies: Whether the agent requests `PackedView.replies`.
    """

    protocol: int
    token: str
    agent: Annotated[str, Meta(min_length=1, max_length=1024)]
    batch: BatchSize = DEFAULT_BATCH_SIZE
    details: AgentDetails = {}
    debrief: bool = False
    replies: bool = False


class VersionHello(Struct, frozen=True, tag="hello"):
    """The part of `Hello` that every protocol version shares, so that a version mismatch can be reported.

    Attributes:
        protocol: The sender's `PROTOCOL_VERSION`.
    """

    protocol: int


class Reply(Struct, frozen=True, tag="reply"):
    """A seat's response to a `Request`.

    Attributes:
        tick: The tick of the request. Only the first well-formed reply to the open tick is accepted.
        answer: The seat's action or text for each episode of the batch.
    """

    tick: int
    answer: Answer


class ProviderWait(Struct, frozen=True, tag="provider_wait"):
    """Suspends or restarts a seat's deadline.

    Attributes:
        waiting: Whether the agent is waiting for its model provider. The value applies until the next `ProviderWait`
            or the next accepted `Hello`, which resets it to false.
    """

    waiting: bool


class Welcome(Struct, frozen=True, tag="welcome"):
    """Starts a run for a seat, or confirms its reconnection. The seat discards any batch in progress.

    Attributes:
        seat: The receiver's seat index.
        scenario: The run's scenario, without its pools.
        episodes: The number of episodes in the run.
        deadline: The number of seconds allowed for each reply, or None for no limit.
        layout: The name, type and column count of each field of the `own` and `public` blocks of a `PackedView`.
    """

    seat: int
    scenario: Scenario
    episodes: int
    deadline: float | None
    layout: dict[str, list[tuple[str, str, int]]]


class Refused(Struct, frozen=True, tag="refused"):
    """The rejection of a `Hello`.

    Attributes:
        reason: A description for the user.
        retry: Whether a later `Hello` may succeed, because the seat's previous connection may yet time out.
    """

    reason: str
    retry: bool = False


class PackedTalk(Struct, frozen=True):
    """The part of a `PackedView` that concerns talk.

    Attributes:
        round: The number of rounds that have ended in the step. The seat talks if that is less than `talk.rounds`.
        relations: The seat's record of each speaker in each episode, stored by column.
        acts: The step's messages that the seat sent or received, without text, stored by column. It is None
            before the first round, and for a local scripted seat.
        messages: For each episode, those of the last round with their text. It is None for a local scripted seat.
    """

    round: Annotated[int, Meta(ge=0)]
    relations: bytes
    acts: bytes | None
    messages: list[list[DeliveredMessage]] | None


class PackedView(Struct, frozen=True, omit_defaults=True):
    """One seat's view of one step of a batch, as encoded by `actors.protocol.view_codec`.

    Attributes:
        first_episode: The index of the batch's first episode, counted through all runs of a study.
        episodes: The number of episodes in the batch.
        step: The step number, starting at 1.
        own: The seat's private state in each episode, stored by column.
        public: The public state of every seat in each episode, stored by column.
        trust: The trust matrix of each episode, in hundredths, with one byte per entry.
        talk: What the seat observes of the talk. It is omitted in a scenario without talk. After a talk round, a
            local seat may receive empty blocks for `own`, `public` and `trust`, which have not changed.
        replies: The text that the clock accepted from this seat in the previous turn of each episode, or None. It is
            omitted in the first view of a batch, and unless the seat's `Hello` requested it.
    """

    first_episode: Annotated[int, Meta(ge=0)]
    episodes: BatchSize
    step: int
    own: bytes
    public: bytes
    trust: bytes
    talk: PackedTalk | None = None
    replies: list[str | None] | None = None

    @property
    def round_index(self) -> int:
        """The number of talk rounds that have ended in the step."""
        return self.talk.round if self.talk else 0


class Request(Struct, frozen=True, tag="request"):
    """Requests a `Reply` from a seat.

    Attributes:
        tick: The request's id, which the reply repeats.
        view: The step to act in.
    """

    tick: int
    view: PackedView


class History(Struct, frozen=True, tag="history"):
    """A step of the current batch that needs no reply, for example one that was played before the seat joined.

    Attributes:
        view: The view at that step.
    """

    view: PackedView


class Results(Struct, frozen=True, tag="results"):
    """Ends a batch. It needs no reply.

    Attributes:
        view: The view after the last step.
    """

    view: PackedView


class Notice(Struct, frozen=True, tag="notice"):
    """Reports a dropped message or a missed deadline to a seat.

    Attributes:
        text: A description for the user.
    """

    text: str


class Ping(Struct, frozen=True, tag="ping"):
    """A liveness check that needs no reply. The clock detects a closed connection when sending it fails."""


class EpisodeDebrief(Struct, frozen=True):
    """The hidden identities and motives of one finished episode.

    Attributes:
        episode: The episode's index.
        agents: The name of the agent or opponent in each seat.
        weights: Each seat's motive weights: money, health and social capital.
    """

    episode: int
    agents: list[str]
    weights: list[tuple[float, float, float]]


class Stop(Struct, frozen=True, tag="stop"):
    """The last message to an actor, which then closes its connection.

    Attributes:
        status: How the run or study ended.
        reason: The cause of a failure, if it reveals no secret.
        debrief: The last few episodes, if the agent requested them and the host allows it.
    """

    status: RunStatus
    reason: str | None = None
    debrief: list[EpisodeDebrief] = []


class DealRequest(Struct, frozen=True, tag="deal_request"):
    """Requests the random events of one step from the dealer.

    Attributes:
        tick: The request's id, which the reply repeats.
        first_episode: The index of the batch's first episode in its run.
        episodes: The number of episodes in the batch.
        step: The step number, starting at 1.
    """

    tick: int
    first_episode: int
    episodes: int
    step: int


class DealReply(Struct, frozen=True, tag="dealt"):
    """The dealer's response to a `DealRequest`.

    Attributes:
        tick: The tick of the request.
        deals: The deal of each episode, stored by column.
        cast: In step 1, the seat profiles of each episode, stored by column. None in later steps.
    """

    tick: int
    deals: bytes
    cast: bytes | None


MessageToClock = Hello | Reply | ProviderWait | DealReply
MessageFromClock = Welcome | Refused | Request | History | Results | Notice | Ping | Stop | DealRequest
