"""Splits runs into shards for a Ray cluster, and appends the results to the log in order.

The resulting log is equivalent to that of a single process.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence

import anyio.to_thread
import msgspec
import numpy as np
from msgspec.structs import replace

from actors.agents.loader import check_conditions, list_pool_agents
from actors.agents.spec import POOL, REMOTE, is_local_model
from actors.cluster.file_bundle import FileBundle
from actors.cluster.ray_client import RayCluster
from actors.cluster.shard_worker import Shard, ShardResult, play_shard
from actors.config import Condition, ExecutionConfig, get_source
from actors.errors import ClusterError, build_run_ended
from actors.protocol.agent_identity import describe_agent_mismatch, record_code_change
from actors.runtime.run_plan import RunPlan
from replay.log.event_builder import build_run_completed, build_run_resumed
from replay.log.events import Event, RunStarted, compute_max_batch_size
from replay.log.storage import CompressedEvent
from replay.log.writer import LogWriter
from speedrun.constants import KINDS_BY_NAME
from speedrun.errors import AgentError

# Ray restarts a lost task from its beginning, so these limits keep each task short.
_MAX_SCRIPTED_SHARD_EPISODES = 16_384
_MAX_UNSCRIPTED_SHARD_EPISODES = 256
_MAX_BATCHES_PER_SHARD = 4
_MIN_MODEL_SHARD_EPISODES = 32
_SHARDS_PER_CPU = 4


async def run_on_cluster(plans: Sequence[RunPlan], config: ExecutionConfig, writer: LogWriter) -> list[RunStarted]:
    """Play the remaining episodes of `plans` on the cluster at `config.ray`, and append them to `writer`.

    Returns:
        The header of each run, with the seat assignments that the nodes reported.

    Raises:
        ClusterError: A plan cannot run on a cluster, the cluster is unreachable, or a task failed.
        SpeedRunError: An agent or a model failed on a node, or an agent differs from the one in the log.
    """
    assert config.ray is not None
    bundle = _build_file_bundle(plans, config)
    shard_writer = _ShardWriter(plans, config, writer)
    with await anyio.to_thread.run_sync(RayCluster, config.ray) as cluster:
        shards = list(_split_into_shards(plans, cluster.cpu_count))
        bundle_reference = cluster.put_object(msgspec.msgpack.encode(bundle))
        task_arguments = (
            (bundle.id, bundle_reference, _encode_shard(plan, episodes, config))
            for plan, episodes in shards
            if episodes
        )
        uses_gpu = cluster.gpu_count > 0 and any(map(_has_local_model, plans))
        results = cluster.stream_results(play_shard, task_arguments, gpus_per_task=1 if uses_gpu else 0)
        with contextlib.closing(results), shard_writer.end_run_on_error():
            for plan, episodes in shards:
                result = await _wait_for_result(results) if episodes else None
                await anyio.to_thread.run_sync(shard_writer.write_shard, plan, result)
    return shard_writer.headers


async def _wait_for_result(results: Iterator[bytes | None]) -> ShardResult:
    """Return the next result. Cancellation takes effect whenever `results` yields None."""
    encoded_result = None
    while encoded_result is None:
        encoded_result = await anyio.to_thread.run_sync(next, results)
    return msgspec.msgpack.decode(encoded_result, type=ShardResult)


def _build_file_bundle(plans: Sequence[RunPlan], config: ExecutionConfig) -> FileBundle:
    """Check that every plan can run on a cluster, and collect the files of its agents, opponents and prompt."""
    bundle = FileBundle()
    for plan in plans:
        if plan.unfinished_batch:
            raise ClusterError(
                f"cannot resume {config.log} on a cluster, because it ends with an unfinished batch. "
                "Resume it without --ray"
            )
        opponents = plan.header.scenario.pools[plan.header.pool].custom_opponents
        check_conditions([*plan.agents, *list_pool_agents(opponents).values()], config.model, on_cluster=True)
        for agent in [*plan.agents, *opponents, *list_pool_agents(opponents).values()]:
            prompts = [
                config.model.get("prompt"),
                agent.options.get("prompt") if isinstance(agent, Condition) else None,
            ]
            for source in (get_source(agent), *filter(None, prompts)):
                bundle.add_referenced_files(_validate_cluster_source(source))
    return bundle


def _validate_cluster_source(source: object) -> str:
    """Return the agent, opponent or prompt `source` if it is a string that a node can load."""
    if not isinstance(source, str):
        raise ClusterError(
            "on a cluster, each agent and prompt must be a name such as file.py:act, "
            f"not a Python object of type {type(source).__name__}"
        )
    if source == REMOTE:
        raise ClusterError(f"the agent {REMOTE!r} cannot play on a cluster. Omit --ray to host remote agents")
    return source


def _has_local_model(plan: RunPlan) -> bool:
    opponents = list_pool_agents(plan.header.scenario.pools[plan.header.pool].custom_opponents)
    return any(map(is_local_model, [*plan.agents, *opponents.values()]))


def _split_into_shards(plans: Sequence[RunPlan], cpu_count: int) -> Iterator[tuple[RunPlan, range]]:
    """Yield the plan and the episode range of each shard. A plan that lacks only its end event has one empty shard."""
    remaining_episode_count = sum(plan.header.episodes - plan.accumulator.episode_count for plan in plans)
    balanced_size = math.ceil(remaining_episode_count / (_SHARDS_PER_CPU * cpu_count))
    for plan in plans:
        remaining_episodes = range(plan.accumulator.episode_count, plan.header.episodes)
        if not remaining_episodes:
            yield plan, remaining_episodes
            continue
        shard_size = _choose_shard_size(plan, balanced_size)
        for start in range(0, len(remaining_episodes), shard_size):
            yield plan, remaining_episodes[start : start + shard_size]


def _choose_shard_size(plan: RunPlan, balanced_size: int) -> int:
    """Return `balanced_size`, clamped to the limits for the plan's agents and scenario."""
    scenario = plan.header.scenario
    has_only_scripted_agents = all(get_source(agent) in (POOL, *KINDS_BY_NAME) for agent in plan.agents)
    is_scripted = has_only_scripted_agents and not scenario.pools[plan.header.pool].custom_opponents
    min_size = _MIN_MODEL_SHARD_EPISODES if _has_local_model(plan) else 1
    max_size = min(
        _MAX_SCRIPTED_SHARD_EPISODES if is_scripted else _MAX_UNSCRIPTED_SHARD_EPISODES,
        _MAX_BATCHES_PER_SHARD * compute_max_batch_size(scenario),
    )
    return min(max(balanced_size, min_size), max_size)


def _encode_shard(plan: RunPlan, episodes: range, config: ExecutionConfig) -> bytes:
    shard = Shard(
        header=plan.header,
        agents=[agent if isinstance(agent, Condition) else _validate_cluster_source(agent) for agent in plan.agents],
        first_episode=episodes.start,
        stop_episode=episodes.stop,
        episode_offset=plan.episode_offset,
        batch=config.batch,
        deadline=config.deadline,
        max_missed=config.max_missed,
        model_options=dict(config.model),
    )
    return msgspec.msgpack.encode(shard)


def _get_assignment_key(plan: RunPlan, seat: int) -> tuple[object, str | None]:
    """Return a key that is equal for all seats, in any run, that the same agent or the same pool occupies."""
    agent = plan.agents[seat]
    pool = plan.header.pool if agent == POOL else None
    return agent, pool


class _ShardWriter:
    """Appends each shard to the log in one transaction, so that a run can be resumed after any shard.

    Attributes:
        headers: The header of each run that has been started or resumed, in order.
    """

    def __init__(self, plans: Sequence[RunPlan], config: ExecutionConfig, writer: LogWriter) -> None:
        self._plans = plans
        self._report_progress = config.progress
        self._allows_code_change = config.allow_code_change
        self._writer = writer
        self._is_run_open = False
        self._assignments_by_agent = {
            _get_assignment_key(plan, seat): assignment
            for plan in plans
            for seat, assignment in plan.expected_assignments.items()
        }
        self.headers: list[RunStarted] = []

    def write_shard(self, plan: RunPlan, result: ShardResult | None) -> None:
        """Append a shard's events, with the run's start and end events if it is the first or last shard.

        Args:
            plan: The run to which the shard belongs.
            result: The node's result, or None for an empty shard.

        Raises:
            SpeedRunError: The shard failed on its node, or was played by a different agent from earlier shards.
        """
        if result is not None:
            if result.error:
                raise result.error.to_error()
            self._check_seat_assignments(plan, result)

        events: list[CompressedEvent] = []
        if not self._is_run_open:
            events.append(self._writer.compress(self._start_run(plan)))
        if result is not None:
            total_rewards = np.frombuffer(result.total_rewards).reshape(-1, len(plan.agents))
            plan.accumulator.add_finished_episodes(total_rewards, result.counts)
            events += result.events
        is_complete = plan.accumulator.episode_count == plan.header.episodes
        if is_complete:
            events.append(self._writer.compress(build_run_completed()))
        self._writer.append(events)
        self._is_run_open = not is_complete

        if self._report_progress:
            step_count = plan.header.scenario.steps
            finished_episode_count = plan.episode_offset + plan.accumulator.episode_count
            total_episode_count = self._plans[-1].episode_offset + self._plans[-1].header.episodes
            self._report_progress(finished_episode_count * step_count, total_episode_count * step_count)

    @contextlib.contextmanager
    def end_run_on_error(self) -> Iterator[None]:
        """Log the end of the open run, if there is one, when the block raises an exception."""
        try:
            yield
        except BaseException as error:
            if self._is_run_open:
                self._writer.append([self._writer.compress(build_run_ended(error))])
            raise

    def _start_run(self, plan: RunPlan) -> Event:
        """Add the run's header to `headers`, and return the event that starts or resumes the run."""
        seats = range(len(plan.agents))
        assignments = [self._assignments_by_agent[_get_assignment_key(plan, seat)] for seat in seats]
        header = replace(plan.header, seats=assignments)
        self.headers.append(header)
        if plan.logged_status:
            return build_run_resumed(assignments, [plan.expected_assignments.get(seat) for seat in seats])
        return header

    def _check_seat_assignments(self, plan: RunPlan, result: ShardResult) -> None:
        """Raise `AgentError` if an agent differs from its earlier shards. Only a run's first shard may change code."""
        allow_code_change = self._allows_code_change and not self._is_run_open
        for seat, actual in enumerate(result.seat_assignments):
            agent_key = _get_assignment_key(plan, seat)
            expected = self._assignments_by_agent.setdefault(agent_key, actual)
            mismatch = describe_agent_mismatch(f"seat {seat}", expected, actual, allow_code_change=allow_code_change)
            if mismatch:
                raise AgentError(mismatch)
            self._assignments_by_agent[agent_key] = record_code_change(expected, actual)
