"""Reads what a fork needs from its source episode, and compares the two trajectories afterwards.

A fork replays a logged episode up to a step, replaces one action, and continues with the same random draws.
`actors.fork` plays it.
"""

from collections.abc import Mapping

from msgspec import Struct

from replay.counterfactual.regret import plan_best_move
from replay.errors import LogError
from replay.log.events import ForkPoint
from replay.log.reader import Batch, Run
from replay.playback.decisions import iter_decisions, validate_decision_steps
from replay.playback.replayer import Replayer
from replay.tabular.step_table import StepRow, build_episode_record
from speedrun.actions.action import Action, parse_action_fields, validate_action_fields
from speedrun.actions.parser import read_reply
from speedrun.constants import ACTION_ERROR_REASONS
from speedrun.engine.answers import Answer, ReplayedAnswer
from speedrun.engine.turns import select_turn_rows
from speedrun.errors import SpeedRunError

type ForkAction = Action | Mapping[str, object] | str
BEST_ACTION_KEYWORD = "best"


class Trajectory(Struct, frozen=True):
    """One complete episode.

    Attributes:
        total_rewards: Each seat's total reward.
        rows: One row per step and seat, as in the export.
    """

    total_rewards: list[float]
    rows: list[StepRow]


class Fork(Struct, frozen=True):
    """A logged episode, and the episode that results from replacing one of its actions.

    Attributes:
        out: The path of the log that holds the fork.
        run: The index of the fork's run in that log.
        step: The step whose action was replaced, counted from 1.
        seat: The seat whose action was replaced.
        kept: The seats that repeated their logged moves and did not react to the change.
        difference: The total reward of `seat` in the fork minus that in the logged episode.
        original: The logged episode.
        fork: The episode with the replaced action.
        message: The index of the message that was withheld or replaced instead of the action, or None.
    """

    out: str
    run: int
    step: int
    seat: int
    kept: list[int]
    difference: float
    original: Trajectory
    fork: Trajectory
    message: int | None = None


def read_logged_answers(batch: Batch, point: ForkPoint) -> dict[tuple[int, int], dict[int, Answer | None]]:
    """Return the answers of the source episode by (step, turn index) and seat, after verifying its replay.

    Each answer carries its logged move, so the fork's header must have the source run's `parser_version`.

    Raises:
        LogError: The episode lacks the step or the seat of `point`, is unfinished, or does not replay.
    """
    validate_decision_steps(batch, point.episode, point.seat, [point.step])
    if batch.end is None:
        raise LogError(
            f"cannot fork episode {point.episode} of run {batch.run.index}: it is unfinished, so there is no result "
            "to compare with. Choose a finished episode."
        )
    rows = batch.get_row_slice(point.episode)
    talk = batch.run.header.scenario.talk
    answers: dict[tuple[int, int], dict[int, Answer | None]] = {}
    for step in Replayer.from_batch(batch, rows).iter_steps(batch, check_end=True):
        for round_index, turns in enumerate(step.event.talk):
            assert talk is not None
            answers[step.event.step, round_index] = {
                seat: turn and select_turn_rows(turn, len(batch.episode_range), talk.max_messages, rows)
                for seat, turn in enumerate(turns)
            }
        moves = step.decode_moves()
        step_answers: dict[int, Answer | None] = {}
        for seat, answer in enumerate(step.event.answers):
            if answer is None:
                step_answers[seat] = None
            else:
                episode_answer = answer.select_rows(len(batch.episode_range), rows)
                step_answers[seat] = ReplayedAnswer.from_logged(episode_answer, moves[:, seat])
        answers[step.event.step, len(step.event.talk)] = step_answers
    return answers


def parse_fork_action(batch: Batch, point: ForkPoint, action: ForkAction) -> Answer:
    """Return the answer that replaces the logged one at `point`.

    Raises:
        SpeedRunError: `action` is invalid. It is probably a typo, so it is not played as an invalid action.
    """
    if not isinstance(action, str):
        error_reason = ACTION_ERROR_REASONS[validate_action_fields(*parse_action_fields(action))]
    elif action.strip().lower() == BEST_ACTION_KEYWORD:
        decision = next(iter_decisions(batch, point.episode, point.seat, [point.step]))
        return Answer.from_moves(plan_best_move(decision))
    else:
        parsed_reply = read_reply(f"<action>{action}</action>")
        action = parsed_reply.action or action
        error_reason = parsed_reply.reason
    if error_reason:
        raise SpeedRunError(
            f'invalid action: {error_reason}. Pass JSON such as {{"location": "gym", "strategy": "defect"}}, or '
            f"{BEST_ACTION_KEYWORD} for the planner's action."
        )
    return Answer.from_choices([action])


def compare_trajectories(source_run: Run, fork_run: Run, kept_seats: list[int]) -> Fork:
    """Return the episode of `fork_run` beside the episode of `source_run` that it was forked from."""
    point = fork_run.header.forked_from
    assert point is not None
    original = _read_trajectory(source_run, point.episode)
    forked = _read_trajectory(fork_run, 0)
    return Fork(
        out=str(fork_run.file.path),
        run=fork_run.index,
        step=point.step,
        seat=point.seat,
        kept=kept_seats,
        difference=forked.total_rewards[point.seat] - original.total_rewards[point.seat],
        original=original,
        fork=forked,
        message=point.message,
    )


def _read_trajectory(run: Run, episode: int) -> Trajectory:
    rows = build_episode_record(run, episode)["rows"]
    seat_count = len(run.header.seats)
    total_rewards = [sum(row["reward"] for row in rows[seat::seat_count]) for seat in range(seat_count)]
    return Trajectory(total_rewards, rows)
