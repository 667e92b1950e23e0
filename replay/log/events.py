"""Defines the events that a log stores.

A run consists of `RunStarted`, its batches and `RunEnded`. A batch consists of `EpisodesStarted`, one `StepPlayed` per
step and `EpisodesEnded`. `RunResumed` continues a run from the point at which it was interrupted. The events of
different runs may interleave.

The field names and tags in this module are part of the log format.
"""

import datetime
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from speedrun.config.scenario import Scenario
from speedrun.constants import HELD_OUT_KINDS, MAX_WORLD, Kind, Split
from speedrun.engine.answers import MAX_BATCH_SIZE, Answer
from speedrun.engine.column_codec import ColumnCodec
from speedrun.engine.state import DEAL_DTYPE, OUTCOME_DTYPE, SEAT_PROFILE_DTYPE

FORMAT_VERSION = 3
# The complete history of a batch is held in memory, so this limits episodes x steps x seats x seats.
MAX_BATCH_CELLS = 4_000_000
# The limit on the messages of one talk round in a view, which is half of the wire protocol's limit.
_MAX_ROUND_BYTES = 32 * 2**20
_MAX_MESSAGE_OVERHEAD_BYTES = 1024
MAX_ENTRANTS = 100
# The key in `SeatAssignment.details` for the agent string that the user passed, if the agent has another name.
AGENT_SOURCE_KEY = "loaded_from"
# Occurs in `RunEnded.error` if a seat stayed connected during an outage of its provider. Stored logs contain this text.
PROVIDER_OUTAGE_TEXT = "was still waiting for its model provider"

SEAT_PROFILE_CODEC = ColumnCodec(SEAT_PROFILE_DTYPE)
DEAL_CODEC = ColumnCodec(DEAL_DTYPE)
OUTCOME_CODEC = ColumnCodec(OUTCOME_DTYPE, last_field="reward")

Seed = Annotated[str, Meta(pattern=r"^[0-9]{1,100}$")]  # A string, because MessagePack integers have at most 64 bits.
RunStatus = Literal["complete", "interrupted", "failed"]
StudyKind = Literal["eval", "tournament"]


def compute_max_batch_size(scenario: Scenario) -> int:
    """Return the maximum number of episodes in a logged batch of `scenario`."""
    max_batch_size = min(MAX_BATCH_SIZE, MAX_BATCH_CELLS // (scenario.steps * scenario.seats**2))
    if talk := scenario.talk:
        message_count = scenario.seats * talk.max_messages
        max_round_bytes = message_count * (4 * talk.max_characters + _MAX_MESSAGE_OVERHEAD_BYTES)
        step_cell_count = scenario.turns_per_step * talk.rounds * message_count
        limits = (_MAX_ROUND_BYTES // max_round_bytes, MAX_BATCH_CELLS // (scenario.steps * step_cell_count))
        return max(min(max_batch_size, *limits), 1)
    return max_batch_size


def format_current_time() -> str:
    """Return the current UTC time in ISO 8601 format, with a precision of one second."""
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")


class SeatAssignment(Struct, frozen=True, omit_defaults=True):
    """The agent that played a seat.

    Attributes:
        agent: The agent's name.
        kind: The agent's scripted kind, `Kind.UNKNOWN` for any other agent, or None if the pool fills the seat.
        remote: Whether the agent connected over the network.
        details: The agent's settings, and the fingerprint of the code with which the run or study started.
        changed_code: The fingerprint that replaced that one, after a resume that allowed a code change.
    """

    agent: str
    kind: Kind | None
    remote: bool = False
    details: dict[str, Any] = {}
    changed_code: dict[str, Any] | None = None

    @property
    def source(self) -> str:
        """The agent string that was loaded. It differs from `agent` if the agent has a label or names itself."""
        return str(self.details.get(AGENT_SOURCE_KEY, self.agent))


# In a study with this ablation, each line-up also plays with `talk.private` off. The others are fields of `Withheld`.
PRIVATE_MESSAGES_ABLATION = "private-messages"


class Study(Struct, frozen=True):
    """The evaluation or tournament that a run belongs to.

    Attributes:
        id: The identifier that all runs of the study share.
        kind: The command that played the study.
        seed: The seed from which the seeds of the runs are derived.
        entrants: The names of the evaluated agents.
        built_in: For each entrant, "remote", the name of a built-in agent, or None for any other agent.
        pools: The names of the opponent pools.
        without: The names of the ablations.
        episodes: The number of worlds that each matchup plays.
        cells: The number of matchups.
        cell: The index of this run's matchup.
        seated: For each seat of this run, the index of its entrant, or None if the pool fills it.
        opponent_seats: In an evaluation, the seat of each fixed opponent. These are the last of `entrants`, and are not
            evaluated.
    """

    id: str
    kind: StudyKind
    seed: Seed
    entrants: Annotated[list[str], Meta(min_length=1, max_length=MAX_ENTRANTS)]
    built_in: list[str | None]
    pools: list[str]
    without: list[str]
    episodes: Annotated[int, Meta(ge=1)]
    cells: Annotated[int, Meta(ge=1, le=10**6)]
    cell: Annotated[int, Meta(ge=0)] = 0
    seated: list[Annotated[int, Meta(ge=0)] | None] = []
    opponent_seats: list[Annotated[int, Meta(ge=1)]] = []

    def __post_init__(self) -> None:
        entrant_count = len(self.entrants)
        if self.cell >= self.cells:
            raise ValueError(f"study.cell is {self.cell}, but must be less than study.cells ({self.cells})")
        if any((entrant or 0) >= entrant_count for entrant in self.seated):
            raise ValueError(f"study.seated is {self.seated}, but the study has {entrant_count} entrants")
        if len(self.built_in) != entrant_count:
            raise ValueError(
                f"study.built_in has {len(self.built_in)} items, but the study has {entrant_count} entrants"
            )

    @property
    def remote_entrants(self) -> list[int]:
        """The indices of the entrants that connect over the network."""
        return [entrant for entrant, name in enumerate(self.built_in) if name == "remote"]


class ForkPoint(Struct, frozen=True):
    """The logged decision that a fork replaces.

    Attributes:
        run_id: The ID of the source run.
        episode: The episode's index in the source run.
        step: The step number, starting at 1.
        seat: The seat whose action is replaced.
        message: The index of the seat's message in that step that is withheld or replaced instead, or None.
    """

    run_id: str
    episode: int
    step: int
    seat: int
    message: int | None = None


class RunStarted(Struct, frozen=True, tag="run_started"):
    """The first event of a run, also called its header.

    Attributes:
        run_id: A random identifier that is unique across logs.
        rules_version: The `RULES_VERSION` of the release that played the run.
        started_at: The start time in ISO 8601 format.
        scenario: The complete scenario.
        pool: The name of the opponent pool in `scenario`.
        seed: The seed, as a decimal string.
        split: The split from which the worlds are sampled.
        episodes: The number of episodes to play.
        seats: The agent of each seat.
        invite_secret: The secret of a hosted run, stored so that its invites remain valid after a resume.
        invite_port: The port of a hosted run, stored for the same reason.
        first_world: The index, among the seed's worlds, of the first episode's world.
        study: The evaluation or tournament that the run belongs to.
        forked_from: The decision from which the run was forked.
        open_ended: Whether an environment played the run. If so, `episodes` is only an upper limit.
        parser_version: The `PARSER_VERSION` that parsed the run's text replies.
    """

    run_id: str
    rules_version: int
    started_at: str
    scenario: Scenario
    pool: str
    seed: Seed
    split: Split
    episodes: Annotated[int, Meta(ge=1)]
    seats: list[SeatAssignment]
    invite_secret: bytes | None = None
    invite_port: int | None = None
    first_world: Annotated[int, Meta(ge=0, le=MAX_WORLD)] = 0
    study: Study | None = None
    forked_from: ForkPoint | None = None
    open_ended: bool = False
    parser_version: int = 1

    def __post_init__(self) -> None:
        seat_count = self.scenario.seats
        if len(self.seats) != seat_count:
            raise ValueError(f"seats has {len(self.seats)} items, but the scenario has {seat_count} seats")
        if self.pool not in self.scenario.pools:
            raise ValueError(f"pool is {self.pool!r}, but the scenario has no pool of that name")
        if self.study and len(self.study.seated) != seat_count:
            raise ValueError(
                f"study.seated has {len(self.study.seated)} items, but the scenario has {seat_count} seats"
            )

    @property
    def has_private_messages_ablation(self) -> bool:
        """Whether the run's study has disabled private messages in it."""
        talk = self.scenario.talk
        return bool(self.study and PRIVATE_MESSAGES_ABLATION in self.study.without and talk and not talk.private)

    def list_study_players(self) -> list[int | str]:
        """Return, for each seat, the index of its entrant in the study or the name of the pool that fills it."""
        assert self.study is not None
        return [self.pool if entrant is None else entrant for entrant in self.study.seated]

    def has_unscripted_opponent(self, seat: int) -> bool:
        """Return whether a seat other than `seat` may be played by an agent that is not a built-in scripted policy."""
        kinds = {assignment.kind for other_seat, assignment in enumerate(self.seats) if other_seat != seat}
        return Kind.UNKNOWN in kinds or (None in kinds and self.has_custom_pool)

    @property
    def has_custom_pool(self) -> bool:
        """Whether a pool with custom opponents fills any seat."""
        return bool(self.scenario.pools[self.pool].custom_opponents) and self._has_pool_seat

    @property
    def has_held_out_pool(self) -> bool:
        """Whether a held-out pool fills any seat."""
        return self.scenario.pools[self.pool].is_held_out and self._has_pool_seat

    @property
    def _has_pool_seat(self) -> bool:
        return any(assignment.kind is None for assignment in self.seats)

    @property
    def has_held_out_opponent(self) -> bool:
        """Whether any seat may be played by a held-out opponent."""
        return self.has_held_out_pool or any(assignment.kind in HELD_OUT_KINDS for assignment in self.seats)

    def has_opponent_outside_prior(self, seat: int) -> bool:
        """Return whether an opponent of `seat` may have a kind that is missing from the planner's prior."""
        return self.has_unscripted_opponent(seat) or self.has_held_out_opponent

    def get_world_range(self, episodes: range) -> range:
        """Return the indices of the seed's worlds in which the run plays `episodes`."""
        return range(self.first_world + episodes.start, self.first_world + episodes.stop)


class RunResumed(Struct, frozen=True, tag="run_resumed"):
    """Continues an interrupted run.

    Attributes:
        resumed_at: The time in ISO 8601 format.
        seats: The new seat assignments if the code of any seat has changed, and otherwise None.
    """

    resumed_at: str
    seats: list[SeatAssignment] | None = None


class RunEnded(Struct, frozen=True, tag="run_ended"):
    """Ends a run, until a `RunResumed` event continues it.

    Attributes:
        status: How the run ended.
        error: The cause of a failure or of a server's interruption.
        unlogged_tokens: Under a token budget, the billed LLM tokens since the previous such event that no logged reply
            accounts for: those of probes, failed requests and late replies.
        abandoned_by: The call that ended an environment's run while a batch was in progress.
    """

    status: RunStatus
    error: str | None = None
    abandoned_by: Literal["reset", "close"] | None = None
    unlogged_tokens: Annotated[int, Meta(ge=0)] = 0


class BatchEvent(Struct, frozen=True):
    """The fields that identify the batch to which an event belongs.

    Attributes:
        first_episode: The index, within the run, of the batch's first episode.
        episodes: The batch size.
    """

    first_episode: Annotated[int, Meta(ge=0)]
    episodes: Annotated[int, Meta(ge=1, le=MAX_BATCH_SIZE)]

    @property
    def episode_range(self) -> range:
        """The indices, within the run, of the batch's episodes."""
        return range(self.first_episode, self.first_episode + self.episodes)


class EpisodesStarted(BatchEvent, frozen=True, tag="episodes_started"):
    """Starts a batch.

    Attributes:
        cast: The seat profiles, with shape [episode, seat], packed by `SEAT_PROFILE_CODEC`.
    """

    cast: bytes


class RoundPlayed(BatchEvent, frozen=True, tag="round_played"):
    """Records a talk round before a remote seat observes it, so that a resumed run cannot play it differently.

    The step's `StepPlayed` repeats it.

    Attributes:
        step: The step number, starting at 1.
        answers: Each seat's turn as it was received, or None for a timeout.
    """

    step: int
    answers: list[Answer | None]


class PromptDeltas(Struct, frozen=True, array_like=True):
    """The prompts of one seat in one turn, as `replay.log.prompts` encodes them.

    Attributes:
        turn: The index of the talk round in the step. The move follows the last round.
        seat: The seat.
        deltas: For each episode with a prompt, the number of leading characters that it shares with the seat's
            previous prompt in that episode, and the rest of it.
    """

    turn: int
    seat: int
    deltas: list[tuple[Annotated[int, Meta(ge=0)], str] | None]


class StepPlayed(BatchEvent, frozen=True, omit_defaults=True, tag="step_played"):
    """Records one step of every episode in a batch.

    Attributes:
        step: The step number, starting at 1.
        deals: One deal per episode, packed by `DEAL_CODEC`.
        answers: Each seat's answer as it was received, or None for a timeout.
        outcomes: The outcomes, with shape [episode, seat], packed by `OUTCOME_CODEC`.
        talk: For each talk round, each seat's turn as it was received, or None for a timeout.
        acts: If any turn has text, the step's delivered messages, with shape [episode, round, seat, slot], packed by
            `MESSAGE_CODEC`. Replay checks the parsed turns against them.
        prompts: The prompts of the text replies.
    """

    step: int
    deals: bytes
    answers: list[Answer | None]
    outcomes: bytes
    talk: list[list[Answer | None]] = []
    acts: bytes | None = None
    prompts: list[PromptDeltas] = []

    @property
    def turns(self) -> list[list[Answer | None]]:
        """The seats' answers in each talk round, and then their moves."""
        return [*self.talk, self.answers]


class EpisodesEnded(BatchEvent, frozen=True, tag="episodes_ended"):
    """Ends a batch.

    Attributes:
        total_rewards: The bytes of a float64 array with shape [episode, seat].
    """

    total_rewards: bytes


Event = RunStarted | RunResumed | RunEnded | EpisodesStarted | RoundPlayed | StepPlayed | EpisodesEnded
