"""The task that runs on a cluster node: it plays a range of a run's episodes with local actors, and returns the events.

The driver's file paths do not exist on a node. The worker therefore replaces each agent, opponent and prompt name with
a local name that refers to an unpacked copy, and restores the original names in its result.
"""

import functools
from collections.abc import Iterable, Mapping

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from actors.agents.loader import ModelCache, list_pool_agents
from actors.cluster.file_bundle import FileBundle
from actors.config import Condition, ExecutionConfig
from actors.infra.async_bridge import run_blocking
from actors.infra.child_process import SerializedError
from actors.runtime.run_plan import RunPlan
from actors.runtime.supervisor import RunSupervisor
from actors.transport.clock_server import open_clock_server
from replay.log.events import EpisodesEnded, Event, RunStarted, SeatAssignment
from replay.log.storage import CompressedEvent, compress_event, create_compressor
from replay.playback.run_summary import SummaryAccumulator
from speedrun.errors import SpeedRunError


class Shard(Struct):
    """A contiguous range of a run's episodes, with everything that is needed to play it.

    Attributes:
        header: The header of the complete run.
        agents: The name or the condition of each seat's agent.
        first_episode: The index of the first episode to play.
        stop_episode: The index after the last episode to play.
        episode_offset: The value of `RunPlan.episode_offset`.
        batch: The value of `ExecutionConfig.batch`.
        deadline: The value of `ExecutionConfig.deadline`.
        max_missed: The value of `ExecutionConfig.max_missed`.
        model_options: The value of `ExecutionConfig.model`. It is the same in all shards of a job.
    """

    header: RunStarted
    agents: list[str | Condition]
    first_episode: int
    stop_episode: int
    episode_offset: int
    batch: int | None
    deadline: float | None
    max_missed: int
    model_options: dict[str, object]


class ShardResult(Struct):
    """The outcome of one `Shard`.

    Attributes:
        seat_assignments: The agent that played each seat, under its original name.
        events: The events of the shard's batches, with episodes numbered as in the complete run.
        total_rewards: The bytes of a float64 array with shape [episode, seat].
        counts: The value of `SummaryAccumulator.counts` after the shard.
        error: The error that ended the shard, in which case the other fields are empty.
    """

    seat_assignments: list[SeatAssignment] = []
    events: list[CompressedEvent] = []
    total_rewards: bytes = b""
    counts: list[list[int]] = []
    error: SerializedError | None = None


class _EventCollector:
    """An `EventWriter` that keeps batch events in memory. It drops run events, which the driver writes."""

    def __init__(self) -> None:
        self._compressor = create_compressor()
        self.events: list[CompressedEvent] = []
        self.total_rewards = b""

    def compress(self, event: Event) -> CompressedEvent:
        if isinstance(event, EpisodesEnded):
            self.total_rewards += event.total_rewards
        return compress_event(event, self._compressor)

    def append(self, events: Iterable[CompressedEvent]) -> None:
        self.events += [event for event in events if event.first_episode is not None]


class _WorkerCache:
    """The unpacked files and loaded models that a worker process keeps between the shards of one job."""

    def __init__(self, bundle: FileBundle, model_options: Mapping[str, object]) -> None:
        self._local_names = bundle.unpack()
        self._original_names = {local_name: name for name, local_name in self._local_names.items()}
        self.model_options = self._localize_options(model_options)
        self.models = ModelCache(self.model_options)

    def get_local_name(self, name: str) -> str:
        """Return the name that refers to the unpacked copy of `name`, or `name` if it was not bundled."""
        return self._local_names.get(name, name)

    def _localize_options(self, options: Mapping[str, object]) -> dict[str, object]:
        return {key: self.get_local_name(value) if isinstance(value, str) else value for key, value in options.items()}

    def localize_agent(self, agent: str | Condition) -> str | Condition:
        """Return `agent` with the local names of its files."""
        if isinstance(agent, str):
            return self.get_local_name(agent)
        return Condition(agent.label, self.get_local_name(agent.agent), self._localize_options(agent.options))

    def unload_models(self) -> None:
        """Free the memory of all models, so that those of the next job fit."""
        self.models.unload_local_models(keep=())

    def restore_original_names(self, assignment: SeatAssignment) -> SeatAssignment:
        """Return `assignment` with the driver's names in its agent name and its details."""
        details = {
            key: self._original_names.get(value, value) if isinstance(value, str) else value
            for key, value in assignment.details.items()
        }
        return replace(assignment, agent=self._original_names.get(assignment.agent, assignment.agent), details=details)


# This contains at most one entry, for the latest job.
_caches_by_bundle_id: dict[str, _WorkerCache] = {}


def play_shard(bundle_id: str, encoded_bundle: bytes, encoded_shard: bytes) -> bytes:
    """Play one shard on a node.

    Args:
        bundle_id: The `id` of the job's `FileBundle`.
        encoded_bundle: That bundle in MessagePack. It is decoded only for a worker's first shard of the job.
        encoded_shard: A `Shard` in MessagePack.

    Returns:
        A `ShardResult` in MessagePack. A `SpeedRunError` is returned in it, and not raised.
    """
    shard = msgspec.msgpack.decode(encoded_shard, type=Shard)
    try:
        if bundle_id not in _caches_by_bundle_id:
            while _caches_by_bundle_id:
                _caches_by_bundle_id.popitem()[1].unload_models()
            bundle = msgspec.msgpack.decode(encoded_bundle, type=FileBundle)
            _caches_by_bundle_id[bundle_id] = _WorkerCache(bundle, shard.model_options)
        result = run_blocking(functools.partial(_play_episodes, shard, _caches_by_bundle_id[bundle_id]))
    except SpeedRunError as error:
        result = ShardResult(error=SerializedError.from_error(error))
    return msgspec.msgpack.encode(result)


async def _play_episodes(shard: Shard, cache: _WorkerCache) -> ShardResult:
    # The shard is played as a run that ends at `stop_episode` and has already finished `first_episode` episodes.
    header = _build_local_header(shard, cache)
    accumulator = SummaryAccumulator(len(shard.agents))
    accumulator.episode_count = shard.first_episode
    config = ExecutionConfig(
        batch=shard.batch, deadline=shard.deadline, max_missed=shard.max_missed, model=cache.model_options
    )
    agents = list(map(cache.localize_agent, shard.agents))
    pool_agents = list_pool_agents(header.scenario.pools[header.pool].custom_opponents)
    cache.models.unload_local_models(keep=[*agents, *pool_agents.values()])
    plan = RunPlan(header, agents, accumulator, episode_offset=shard.episode_offset, model_cache=cache.models)
    collector = _EventCollector()
    with open_clock_server(config, "inproc", header.scenario.turns_per_episode, {}, None) as clock_server:
        logged_header = await RunSupervisor(config, plan, clock_server, collector).run()
    return ShardResult(
        seat_assignments=[cache.restore_original_names(assignment) for assignment in logged_header.seats],
        events=collector.events,
        total_rewards=collector.total_rewards,
        counts=accumulator.counts.tolist(),
    )


def _build_local_header(shard: Shard, cache: _WorkerCache) -> RunStarted:
    """Return the run's header, truncated to `shard.stop_episode` and with local names for the pool's opponents."""
    header = shard.header
    pool = header.scenario.pools[header.pool]
    local_pool = replace(pool, opponents=tuple(map(cache.get_local_name, pool.opponents)))
    local_scenario = replace(header.scenario, pools={header.pool: local_pool})
    return replace(header, episodes=shard.stop_episode, scenario=local_scenario)
