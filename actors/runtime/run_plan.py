"""Determines what a run plays: from the options for a new run, or from the log for a resumed one."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from actors.agents.conditions import normalize_agent
from actors.agents.loader import ModelCache
from actors.agents.python_player import PythonPlayer
from actors.agents.spec import POOL, REMOTE, find_agent_spec
from actors.config import (
    DEFAULT_AGENT,
    DEFAULT_RUN_EPISODES,
    DEFAULT_RUN_SPLIT,
    AgentSource,
    Condition,
    ExecutionConfig,
    RunConfig,
)
from actors.runtime.resume_selection import select_run
from actors.runtime.token_budget import TokenBudget
from replay.log.event_builder import build_run_started
from replay.log.events import RoundPlayed, RunStarted, SeatAssignment
from replay.log.reader import Batch, LogReader, Run
from replay.log.writer import LogWriter
from replay.playback.run_summary import SummaryAccumulator
from replay.playback.verification import verify_run
from speedrun.config.scenario import Scenario
from speedrun.config.scenario_loader import DEFAULT_SCENARIO, load_scenario, resolve_pool_name
from speedrun.constants import KIND_NAMES, KINDS_BY_NAME, PLANNER, Kind
from speedrun.engine.answers import Answer
from speedrun.engine.rng import generate_seed
from speedrun.errors import SpeedRunError
from speedrun.infra.validation import validate_integer

# What plays a seat: a normalized agent, or a player that a study keeps loaded between its runs.
type SeatAgent = AgentSource | PythonPlayer

# An error message omits the values of these options: a seed is a secret, and a scenario is too long.
_UNPRINTED_OPTIONS = ("seed", "scenario")


class RunPlan(NamedTuple):
    """Everything that is decided before a run's actors start.

    Attributes:
        header: The run's first event. In a new run, the agents' names and details are filled in once they connect.
        agents: The agent of each seat.
        accumulator: The totals of the finished episodes. Playing the run updates it.
        logged_status: The status in the log if the run is resumed, otherwise None.
        unfinished_batch: The logged batch that a resumed run must finish first.
        episode_offset: In a study, the number of episodes in its earlier runs. It is added to the episode indices
            that seats observe.
        expected_assignments: In a study or a resumed run, the agent that must take each seat.
        token_budget: In a study, the limit on LLM tokens that all its runs share.
        model_cache: In a study or on a cluster node, the models that stay loaded between runs.
        forced_answers: In a fork, the answers that replace the seats' own, by (step number, turn index) and seat.
        pending_rounds: The logged talk rounds of the step with which `unfinished_batch` continues.
    """

    header: RunStarted
    agents: Sequence[SeatAgent]
    accumulator: SummaryAccumulator
    logged_status: str | None = None
    unfinished_batch: Batch | None = None
    episode_offset: int = 0
    expected_assignments: Mapping[int, SeatAssignment] = {}
    token_budget: TokenBudget | None = None
    model_cache: ModelCache | None = None
    forced_answers: Mapping[tuple[int, int], Mapping[int, Answer | None]] = {}
    pending_rounds: Sequence[RoundPlayed] = ()


def resolve_scenario(config: ExecutionConfig) -> Scenario:
    """Load `config.scenario`, or the default scenario."""
    return load_scenario(DEFAULT_SCENARIO if config.scenario is None else config.scenario)


def resolve_seed(config: ExecutionConfig) -> str:
    """Return `config.seed` as a decimal string or, if it is None, a new random seed on each call."""
    return str(generate_seed() if config.seed is None else int(config.seed))


def build_seat_assignment(agent: AgentSource) -> SeatAssignment:
    """Build the header entry of a seat whose agent has not connected yet."""
    name = find_agent_spec(agent).name
    kind = None if name == POOL else KINDS_BY_NAME.get(name, Kind.UNKNOWN)
    return SeatAssignment(name, kind, remote=name == REMOTE)


def build_run_plan(header: RunStarted, agents: Sequence[AgentSource]) -> RunPlan:
    """Build the plan of a run that has played no episode."""
    return RunPlan(header, agents, SummaryAccumulator(header.scenario.seats))


def plan_new_run(config: RunConfig) -> RunPlan:
    """Plan a new standalone run.

    Raises:
        SpeedRunError: The scenario, the pool, a seat index or an agent name in `config` is invalid.
    """
    scenario = resolve_scenario(config)
    agents_by_seat = _collect_agents_by_seat(config, scenario)
    agents_by_seat.setdefault(0, DEFAULT_AGENT)
    agents = [agents_by_seat.get(seat, POOL) for seat in range(scenario.seats)]
    header = build_run_started(
        scenario=scenario,
        pool=resolve_pool_name(config.pool, scenario),
        seed=resolve_seed(config),
        split=config.split or DEFAULT_RUN_SPLIT,
        episodes=int(config.episodes or DEFAULT_RUN_EPISODES),
        seats=[build_seat_assignment(agent) for agent in agents],
    )
    return build_run_plan(header, agents)


def plan_resumed_run(config: RunConfig, writer: LogWriter) -> RunPlan:
    """Plan the rest of the log's unfinished run, and make `writer` append to that run.

    Raises:
        SpeedRunError: The log has no run that `config` can resume.
    """
    with LogReader(config.log) as log:
        run = select_run(config, log.read_runs(), functools.partial(_resolve_resumed_agents, config))
        writer.select_run(run.start.file_run_index)
        return plan_remaining_episodes(run, _resolve_resumed_agents(config, run))


def plan_remaining_episodes(run: Run, agents: Sequence[AgentSource]) -> RunPlan:
    """Verify the logged part of `run` by replaying it, and plan the rest."""
    verifier = verify_run(run)
    unfinished_batch = run.read_batch(verifier.replayer.episode_range.start) if verifier.replayer else None
    return RunPlan(
        run.header,
        agents,
        verifier.accumulator,
        logged_status=verifier.status,
        unfinished_batch=unfinished_batch,
        pending_rounds=unfinished_batch.read_pending_rounds() if unfinished_batch else (),
        expected_assignments=dict(enumerate(run.seat_history[-1])),
    )


def validate_resume_options(
    config: ExecutionConfig, run: Run, logged_seed: str, logged_episodes: int, **other_options: tuple[object, object]
) -> None:
    """Check that each option that the user has set equals its logged value.

    Args:
        config: The options of the resuming command.
        run: The run that has the logged scenario and split.
        logged_seed: The seed of the run, or of its study.
        logged_episodes: The episode count of the run, or of its study.
        **other_options: For each further flag, its requested value, or None if it is unset, and its logged value.

    Raises:
        SpeedRunError: A requested value differs from the logged one.
    """
    common_options: dict[str, tuple[object, object]] = {
        "scenario": (None if config.scenario is None else load_scenario(config.scenario), run.header.scenario),
        "seed": (None if config.seed is None else str(config.seed), logged_seed),
        "split": (config.split, run.header.split),
        "episodes": (config.episodes, logged_episodes),
    }
    for name, (requested, logged) in (common_options | other_options).items():
        if requested is None or requested == logged:
            continue
        if name in _UNPRINTED_OPTIONS:
            difference = f"{name} differs from the logged {name}"
        else:
            difference = f"{name} is {requested!r}, but the logged run has {logged!r}"
        raise SpeedRunError(
            f"cannot resume run {run.index} of {config.log}: {difference}. Omit --{name} to use the logged value."
        )


def validate_custom_opponents_named(config: ExecutionConfig, scenario: Scenario, pools: Iterable[str]) -> None:
    """Check that the user has passed the logged scenario again if any of `pools` has custom opponents.

    A name in a log is never imported, because the log may come from someone else.

    Raises:
        SpeedRunError: A pool has a custom opponent, and `config.scenario` is None.
    """
    custom_opponents = [name for pool in pools for name in scenario.pools[pool].custom_opponents]
    if custom_opponents and config.scenario is None:
        raise SpeedRunError(
            f"the logged pool has the custom opponent {custom_opponents[0]}; name the scenario again to resume"
        )


def restore_built_in_agent(assignment: SeatAssignment) -> AgentSource | None:
    """Return the built-in agent, with its label, or `POOL` that played a logged seat. Return None for any other."""
    if assignment.kind is None:
        return POOL
    if assignment.kind == Kind.UNKNOWN and (assignment.source != PLANNER or assignment.remote):
        return None
    name = PLANNER if assignment.kind == Kind.UNKNOWN else KIND_NAMES[assignment.kind]
    return name if assignment.source == assignment.agent else Condition(assignment.agent, name)


def _collect_agents_by_seat(config: RunConfig, scenario: Scenario) -> dict[int, AgentSource]:
    """Merge `config.agent` and `config.seats`, and normalize the agents."""
    for seat in config.seats:
        validate_integer("a seat", seat, 0, scenario.seats - 1)
    if config.agent is not None and 0 in config.seats:
        raise SpeedRunError("seat 0 is assigned twice, by --agent and by --seat; omit one of them")
    requested_agents = {0: config.agent, **config.seats}
    agents: dict[int, AgentSource] = {
        seat: normalize_agent(agent) for seat, agent in requested_agents.items() if agent is not None
    }
    if agents.get(0) == POOL:
        raise SpeedRunError("seat 0 needs an agent, because the pool fills only the other seats")
    return agents


def _resolve_resumed_agents(config: RunConfig, run: Run) -> list[AgentSource]:
    """Return each seat's agent. Raise SpeedRunError if `config` cannot resume `run`."""
    header = run.header
    run_label = f"run {run.index} of {config.log}"
    if header.open_ended:
        raise SpeedRunError(f"{run_label} was played through an environment, and cannot be resumed")
    if header.study:
        raise SpeedRunError(f"{run_label} is part of a study: resume it with speedrun {header.study.kind}")
    if header.forked_from:
        raise SpeedRunError(f"{run_label} is a fork, and cannot be resumed; run speedrun fork again")
    requested_pool = None if config.pool is None else resolve_pool_name(config.pool, header.scenario)
    validate_resume_options(config, run, header.seed, header.episodes, pool=(requested_pool, header.pool))
    validate_custom_opponents_named(config, header.scenario, [header.pool])
    agents_by_seat = _collect_agents_by_seat(config, header.scenario)
    return [
        _resolve_resumed_agent(seat, agents_by_seat.get(seat), assignment)
        for seat, assignment in enumerate(header.seats)
    ]


def _resolve_resumed_agent(seat: int, requested_agent: AgentSource | None, logged: SeatAssignment) -> AgentSource:
    if requested_agent is None:
        agent = REMOTE if logged.remote else restore_built_in_agent(logged)
        if agent is None:  # A name in a log is never imported.
            raise SpeedRunError(
                f"seat {seat} was played by {logged.agent}; name that agent again to resume, with --agent or --seat"
            )
        return agent
    if build_seat_assignment(requested_agent).kind != logged.kind:
        logged_name = "a remote agent" if logged.remote else logged.agent
        raise SpeedRunError(f"seat {seat} was played by {logged_name}, and cannot be resumed with a different agent")
    return requested_agent
