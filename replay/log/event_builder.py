"""Builds the events of runs and batches.

The clock, the cluster driver and the environments all log through these functions, so that they write the same bytes.
"""

import secrets
from collections.abc import Sequence

from msgspec.structs import replace

from replay.log.events import (
    OUTCOME_CODEC,
    EpisodesEnded,
    EpisodesStarted,
    ForkPoint,
    RunEnded,
    RunResumed,
    RunStarted,
    SeatAssignment,
    StepPlayed,
    Study,
    format_current_time,
)
from speedrun.actions.parser import PARSER_VERSION
from speedrun.config.scenario import Scenario
from speedrun.constants import RULES_VERSION, Split
from speedrun.engine.answers import Answer
from speedrun.engine.state import Array
from speedrun.engine.turns import MESSAGE_CODEC

_MAX_ERROR_LENGTH = 1000


def build_run_started(
    *,
    scenario: Scenario,
    pool: str,
    seed: str,
    split: Split,
    episodes: int,
    seats: list[SeatAssignment],
    first_world: int = 0,
    study: Study | None = None,
    forked_from: ForkPoint | None = None,
    open_ended: bool = False,
    parser_version: int = PARSER_VERSION,
) -> RunStarted:
    """Build the header of a new run, with a random run ID, the current time and the current rules version.

    Each parameter sets the `RunStarted` field of the same name.
    """
    return RunStarted(
        run_id=secrets.token_hex(8),
        rules_version=RULES_VERSION,
        started_at=format_current_time(),
        scenario=scenario,
        pool=pool,
        seed=seed,
        split=split,
        episodes=episodes,
        seats=seats,
        first_world=first_world,
        study=study,
        forked_from=forked_from,
        open_ended=open_ended,
        parser_version=parser_version,
    )


def build_run_resumed(seats: list[SeatAssignment], logged_seats: Sequence[SeatAssignment | None]) -> RunResumed:
    """Build the event that resumes a run. It stores `seats` only if they differ from `logged_seats`."""
    has_changed_seats = seats != list(logged_seats)
    return RunResumed(format_current_time(), seats if has_changed_seats else None)


def build_run_completed() -> RunEnded:
    """Build the event that ends a run after its last batch."""
    return RunEnded("complete")


def build_run_failed(error: BaseException) -> RunEnded:
    """Build the event that ends a run because of `error`.

    The event stores the start of `ascii(error)`, which `replay.log.abandonment` parses to find an absent seat.
    """
    return RunEnded("failed", ascii(error)[:_MAX_ERROR_LENGTH])


def build_episodes_started(first_episode: int, episode_count: int, packed_seat_profiles: bytes) -> EpisodesStarted:
    """Build the event that starts a batch.

    Args:
        first_episode: The index, within the run, of the batch's first episode.
        episode_count: The batch size.
        packed_seat_profiles: The result of `SEAT_PROFILE_CODEC.pack` with `compact=True`, as the dealer sends it.
    """
    return EpisodesStarted(first_episode, episode_count, packed_seat_profiles)


def build_step_played(
    first_episode: int, step: int, packed_deals: bytes, answers: Sequence[Answer | None], outcomes: Array
) -> StepPlayed:
    """Build the event for one step of a batch.

    Args:
        first_episode: The index, within the run, of the batch's first episode.
        step: The step number, starting at 1.
        packed_deals: The result of `DEAL_CODEC.pack` with `compact=True`, as the dealer sends it.
        answers: Each seat's answer, or None for a timeout.
        outcomes: The outcome records, with shape [episode, seat].
    """
    packed_outcomes = OUTCOME_CODEC.pack(outcomes, compact=True)
    return StepPlayed(first_episode, len(outcomes), step, packed_deals, list(answers), packed_outcomes)


def attach_talk(event: StepPlayed, talk: list[list[Answer | None]], messages: Array) -> StepPlayed:
    """Return `event` with the seats' turns in each round of `talk`, from which `messages` were decoded."""
    has_text = any(answer and answer.texts for answers in talk for answer in answers)
    return replace(event, talk=talk, acts=MESSAGE_CODEC.pack(messages, compact=True) if has_text else None)


def build_episodes_ended(first_episode: int, total_rewards: Array) -> EpisodesEnded:
    """Build the event that ends a batch. `total_rewards` is a float64 array with shape [episode, seat]."""
    return EpisodesEnded(first_episode, len(total_rewards), total_rewards.tobytes())
