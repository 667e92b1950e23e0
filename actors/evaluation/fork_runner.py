"""Plays a fork: a logged episode in which one action is replaced, or one message is withheld or replaced.

The clock forces every seat's logged answers up to the fork's step. After it, each seat either has an agent that reacts
or keeps its logged moves.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import NoReturn

from msgspec.structs import replace

from actors.agents.conditions import normalize_agent
from actors.agents.spec import POOL, REMOTE
from actors.config import AgentSource, RunConfig
from actors.infra.async_bridge import run_in_thread
from actors.infra.numpy_scalars import convert_numpy_scalars
from actors.runner import execute_run
from actors.runtime.run_plan import RunPlan, build_run_plan, build_seat_assignment, restore_built_in_agent
from replay.counterfactual.forks import Fork, ForkAction, compare_trajectories, parse_fork_action, read_logged_answers
from replay.counterfactual.message_forks import MessageEdit, build_edited_turn
from replay.errors import LogError
from replay.log.event_builder import build_run_started
from replay.log.events import ForkPoint
from replay.log.prompts import iter_step_prompts
from replay.log.reader import Batch, LogPath, LogReader, Run
from replay.playback.replayer import Replayer
from speedrun.engine.answers import Answer
from speedrun.errors import SpeedRunError
from speedrun.infra.validation import validate_integer

LOGGED = "logged"  # In place of an agent, this makes a seat keep its logged moves.
_REPLAY_NAME_SUFFIX = " (logged moves)"
_MAX_REPLAY_NAME_LENGTH = 1000


class _ReplayOnlyAgent:
    """Occupies a seat whose answers are all forced."""

    def __init__(self, logged_name: str) -> None:
        self.agent_name = logged_name.removesuffix(_REPLAY_NAME_SUFFIX)[:_MAX_REPLAY_NAME_LENGTH] + _REPLAY_NAME_SUFFIX

    def act(self, observation: object) -> NoReturn:
        raise AssertionError("a seat whose answers are all forced receives no request")


async def play_fork(
    log_path: LogPath,
    episode: int,
    step: int,
    change: ForkAction | MessageEdit,
    *,
    seat: int,
    run: int | None,
    agents: Mapping[int, AgentSource],
    config: RunConfig,
) -> Fork:
    """Play a fork into `config.log`, and compare it with the original. `actors.fork` describes the parameters."""
    with LogReader(log_path) as source_log:
        original_run, episode_in_run = source_log.find_episode(episode, run)
        _validate_output_path(Path(config.log), source_log, original_run)
        point = ForkPoint(original_run.header.run_id, *map(convert_numpy_scalars, (episode_in_run, step, seat)))
        if isinstance(change, MessageEdit):
            point = replace(point, message=convert_numpy_scalars(change.message_index))
        plan, replayed_seats = await run_in_thread(_plan_fork, original_run, point, change, agents)
        await execute_run(config, plan)
        with LogReader(config.log) as fork_log:
            fork_run = next(run for run in fork_log.read_runs() if run.header.run_id == plan.header.run_id)
            return compare_trajectories(original_run, fork_run, replayed_seats)


def _validate_output_path(output_path: Path, source_log: LogReader, original_run: Run) -> None:
    """Reject a path within the source log, where the fork would be trained on and would shift episode indices."""
    resolved_path = output_path.resolve()
    if not original_run.header.forked_from and source_log.path.resolve() in (resolved_path, resolved_path.parent):
        raise LogError(f"{output_path} would be part of the log that is forked; write the fork elsewhere, with --out")


def _plan_fork(
    run: Run, point: ForkPoint, change: ForkAction | MessageEdit, requested_agents: Mapping[int, AgentSource]
) -> tuple[RunPlan, list[int]]:
    """Return the fork's plan, and the seats that keep their logged moves."""
    header = run.header
    batch = run.read_batch(point.episode)
    answers_by_turn = read_logged_answers(batch, point)
    if isinstance(change, MessageEdit):
        turn_index, answer = build_edited_turn(batch, point, change)
    else:
        turn_index, answer = header.scenario.turns_per_step - 1, parse_fork_action(batch, point, change)
    _restore_prompts(answers_by_turn, batch, point, turn_index)
    answers_by_turn[point.step, turn_index][point.seat] = answer
    for seat in requested_agents:
        validate_integer("a seat", seat, 0, len(header.seats) - 1)

    kinds = Replayer.from_batch(batch, batch.get_row_slice(point.episode)).seat_profiles["kind"][0].tolist()
    names_by_kind = header.scenario.pools[header.pool].names_by_kind
    agents: list[AgentSource] = []
    replayed_seats = []
    for seat, (kind, assignment) in enumerate(zip(kinds, header.seats, strict=True)):
        is_custom_opponent = kind < 0
        default_agent = None if is_custom_opponent else restore_built_in_agent(assignment)
        agent = _resolve_fork_agent(requested_agents.get(seat), default_agent)
        if agent is None:
            agent = _ReplayOnlyAgent(names_by_kind[kind] or assignment.agent)
            replayed_seats.append(seat)
        agents.append(agent)

    fork_header = build_run_started(
        scenario=header.scenario,
        pool=header.pool,
        seed=header.seed,
        split=header.split,
        episodes=1,
        seats=[build_seat_assignment(agent) for agent in agents],
        first_world=header.first_world + point.episode,
        forked_from=point,
        parser_version=header.parser_version,  # The forced replies keep the moves that this parser version produced.
    )
    forced_answers = {
        turn: answers if turn <= (point.step, turn_index) else {seat: answers[seat] for seat in replayed_seats}
        for turn, answers in answers_by_turn.items()
    }
    return build_run_plan(fork_header, agents)._replace(forced_answers=forced_answers), replayed_seats


def _restore_prompts(
    answers_by_turn: Mapping[tuple[int, int], Mapping[int, Answer | None]],
    batch: Batch,
    point: ForkPoint,
    turn_index: int,
) -> None:
    """Put the logged prompts into the completions up to the changed turn. The fork's later states differ."""
    steps = [record.event for record in batch.steps[: point.step]]
    for step, prompts in enumerate(iter_step_prompts(steps, batch.get_row_slice(point.episode)), 1):
        for (index, seat), (prompt,) in prompts.items():
            answer = answers_by_turn[step, index][seat]
            if (step, index) <= (point.step, turn_index) and answer and answer.texts and answer.texts[0]:
                answer.texts[0] = replace(answer.texts[0], prompt=prompt)


def _resolve_fork_agent(requested_agent: AgentSource | None, default_agent: AgentSource | None) -> AgentSource | None:
    """Return the agent that plays a seat after the fork's step, or None if the seat keeps its logged moves."""
    if requested_agent is None:
        return default_agent
    if isinstance(requested_agent, str) and requested_agent.strip().lower() == LOGGED:
        return None
    agent = normalize_agent(requested_agent)
    if agent in (POOL, REMOTE):
        raise SpeedRunError(f"{agent!r} cannot play in a fork; name an agent on this machine, or {LOGGED!r}")
    return agent
