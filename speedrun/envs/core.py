"""The reset and step logic that the Gymnasium, PettingZoo and OpenEnv environments share.

It uses no actors or sockets. `move_env` and `talk_env` play the turns.
"""

import contextlib
import os
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from speedrun.actions.action import AgentChoice
from speedrun.actions.message import TalkChoice
from speedrun.agents.custom_opponents import CustomOpponentSeat, load_opponents
from speedrun.config.scenario_loader import resolve_pool_name
from speedrun.constants import MAX_SEED, MAX_WORLD
from speedrun.engine.answers import Answer
from speedrun.engine.dealing import DealGenerator
from speedrun.engine.episode_batch import EpisodeBatch
from speedrun.engine.rng import generate_seed
from speedrun.engine.state import Array
from speedrun.envs.env_config import EnvConfig
from speedrun.envs.episode_sink import BatchSpec, EpisodeSink, EpisodeSinkFactory
from speedrun.envs.features import FeatureEncoder
from speedrun.errors import SpeedRunError
from speedrun.infra.dynamic_import import UserCode
from speedrun.infra.thread_pool import RangeThreadPool
from speedrun.infra.validation import validate_integer
from speedrun.observations.observation import Observation, ObservationHistory

type OpponentLoader = Callable[[Sequence[str]], dict[str, UserCode]]
# The integers of the action space, or any value that an agent may return.
type EnvAction = Array | list[int] | tuple[int, ...] | AgentChoice | TalkChoice

# A process ID alone does not identify a process, because IDs repeat across machines and over time.
_INTERPRETER_ID = secrets.token_hex(8)


class SeatSnapshot(NamedTuple):
    """The state of a controlled seat that a rendered frame shows.

    Attributes:
        observation: The seat's current observation, without its history.
        reward: The seat's reward for the last step.
    """

    observation: Observation
    reward: float


class BatchEnv[Simulator: EpisodeBatch](ABC):
    """A batch of episodes that advance in lockstep, in which the caller chooses the controlled seats' actions.

    World n of a seed is episode n of `speedrun run` with that seed. A call with invalid arguments changes no state.
    A copy continues exactly as the original would, but only the original records.

    Attributes:
        config: The settings that are constant across episodes.
        is_done: Whether no episode is in progress, so that `reset` must precede the next step.
    """

    # The attributes that a pickle omits: threads, the open log, views of other arrays, and caches.
    _TRANSIENT_ATTRIBUTES = frozenset({"_thread_pool", "_feature_encoder", "_sink", "_histories_by_seat"})

    def __init__(
        self,
        config: EnvConfig,
        batch_size: int = 1,
        recorder: EpisodeSinkFactory | None = None,
        thread_count: int = 1,
        opponent_loader: OpponentLoader = load_opponents,
    ) -> None:
        """Create an environment with a secret random seed and no episode in progress.

        Args:
            config: The settings that are constant across episodes.
            batch_size: The number of episodes that advance together.
            recorder: Opens the sink that receives the episodes, at the first `reset`.
            thread_count: The number of threads that share the batch.
            opponent_loader: Loads one seat's instances of the named custom opponents.
        """
        self.config = config
        self._batch_size = batch_size
        self._recorder = recorder
        self._thread_count = thread_count
        self._opponent_loader = opponent_loader
        self._controlled_seats = np.array(config.controlled_seats)
        self._opponents_by_pool: dict[str, dict[int, dict[str, UserCode]]] = {}
        self._sink: EpisodeSink | None = None

        self._pool = config.pool
        self._seed = generate_seed()
        self._first_world = 0
        self._next_world = 0
        self._simulator: Simulator | None = None
        self._custom_seats: dict[int, CustomOpponentSeat] = {}
        self._histories_by_seat: dict[int, ObservationHistory] = {}
        self.is_done = True
        self._has_failed = False
        self._create_workers()

    def _create_workers(self) -> None:
        self._thread_pool = RangeThreadPool(self._batch_size, self._thread_count)
        self._feature_encoder = FeatureEncoder(
            self.config.parameters_array, self.config.controlled_seats, self._batch_size, self._thread_pool
        )

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name not in self._TRANSIENT_ATTRIBUTES}
        state["_simulator"] = self._simulator and self._save_progress()
        if self._sink:
            state["_recorder"] = None
        state["source_process"] = _identify_process()
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        # An environment that is sent to another process before its first reset records there. No other copy records.
        if vars(self).pop("source_process") == _identify_process():
            self._recorder = None
        self._sink = None
        self._create_workers()
        if state["_simulator"] is not None:
            deal_generator = self._create_deal_generator(self._pool, self._seed, self._first_world)
            self._restore_progress(deal_generator, state["_simulator"])

    @property
    def simulator(self) -> Simulator:
        """The simulator of the current episodes. Access before `reset` or after `close` raises `SpeedRunError`."""
        if self._simulator is None:
            raise SpeedRunError("no episode is in progress: call reset first")
        return self._simulator

    @property
    def has_custom_opponents(self) -> bool:
        """Whether the pool of the current episodes has custom opponents."""
        return bool(self._custom_seats)

    @property
    def has_loaded_opponents(self) -> bool:
        """Whether this environment holds the custom opponents of any pool."""
        return any(self._opponents_by_pool.values())

    def load_opponents(self, pool: str) -> dict[int, dict[str, UserCode]]:
        """Return the custom opponents of `pool`, by seat and name.

        Each seat that the pool fills has its own instances, which are loaded once and kept until `close`.
        """
        if pool not in self._opponents_by_pool:
            names = self.config.scenario.pools[pool].custom_opponents
            seats = self.config.pool_seats if names else ()
            self._opponents_by_pool[pool] = {seat: self._opponent_loader(names) for seat in seats}
        return self._opponents_by_pool[pool]

    def reset(self, seed: int | None = None, pool: str | None = None, episode: int | None = None) -> None:
        """Start a batch of episodes, and abandon any that are in progress.

        Args:
            seed: The seed of this batch and of later ones. None keeps the current seed.
            pool: The opponent pool of this batch and of later ones. None keeps the current pool.
            episode: The first world of the batch. The default is 0 if `seed` is given, and otherwise the world that
                follows the previous batch.

        Raises:
            SpeedRunError: An argument is invalid, a custom opponent cannot be loaded, or the log cannot be written.
        """
        if seed is not None:
            validate_integer("seed", seed, 0, MAX_SEED)
        if episode is not None:
            validate_integer("episode", episode, 0, MAX_WORLD // 2)  # The upper half is left for later resets.
            first_world = int(episode)
        else:
            first_world = self._next_world if seed is None else 0
        config = self.config
        seed = self._seed if seed is None else int(seed)
        pool = self._pool if pool is None else resolve_pool_name(pool, config.scenario)
        worlds = range(first_world, first_world + self._batch_size)
        custom_seats = {seat: CustomOpponentSeat(opponents) for seat, opponents in self.load_opponents(pool).items()}
        deal_generator = self._create_deal_generator(pool, seed, first_world)
        if self._recorder:
            self._sink = self._sink or self._recorder.open()
            spec = BatchSpec(config.scenario, config.controlled_seats, pool, seed, config.split, worlds)
            fingerprints_by_seat = {seat: custom_seat.code_fingerprint for seat, custom_seat in custom_seats.items()}
            self._sink.start_batch(spec, deal_generator.seat_profiles, fingerprints_by_seat)

        self._pool = pool
        self._seed = seed
        self._first_world = first_world
        self._next_world = worlds.stop
        self._custom_seats = custom_seats
        self.is_done = False
        self._has_failed = False
        self._start_episodes(deal_generator)

    def _create_deal_generator(self, pool: str, seed: int, first_world: int) -> DealGenerator:
        config = self.config
        worlds = range(first_world, first_world + self._batch_size)
        return DealGenerator(
            config.parameters_array, config.scenario.pools[pool], config.seat_kinds, seed, config.split, worlds
        )

    @abstractmethod
    def _start_episodes(self, deal_generator: DealGenerator) -> None:
        """Create `_simulator` for the worlds of `deal_generator`, and let the custom opponents observe it."""

    @abstractmethod
    def _save_progress(self) -> object:
        """Return what a pickle needs, apart from the seed, to restore the state of the episodes in progress."""

    @abstractmethod
    def _restore_progress(self, deal_generator: DealGenerator, progress: Any) -> None:
        """Create `_simulator` in the state that `_save_progress` returned."""

    @abstractmethod
    def _play_turn(self, answers_by_seat: dict[int, Answer]) -> None:
        """Let the other seats answer, play the turn, and record it."""

    @abstractmethod
    def step_batch(self, actions: Array) -> None:
        """Play one turn of every episode: a step or, in a scenario with talk, one of its rounds or its move.

        Args:
            actions: Integers with the shape [episode, controlled seat, field].

        Raises:
            SpeedRunError: No episode is in progress or an action is invalid, which changes no state. Or a custom
                opponent or the log failed, which ends the episodes.
        """

    @abstractmethod
    def step_single(self, actions: Sequence[EnvAction]) -> None:
        """Play one turn of a batch of one episode.

        Args:
            actions: For each controlled seat, the integers of the action space, or what an agent may return.

        Raises:
            SpeedRunError: As for `step_batch`.
        """

    def check_in_progress(self) -> None:
        """Raise `SpeedRunError` if no episode is in progress."""
        if self.is_done:
            cause = "an error" if self._has_failed else f"step {self.simulator.horizon}"
            raise SpeedRunError(f"the episode ended with {cause}: call reset")

    def _advance(self, answers_by_seat: dict[int, Answer]) -> None:
        """Play the turn. An error ends the episodes, because the opponents or the log may disagree with the state."""
        try:
            self._play_turn(answers_by_seat)
        except BaseException as error:
            self.is_done = True
            self._has_failed = True
            # After a KeyboardInterrupt the run stays open, and the next `reset` or `close` abandons it.
            if self._sink and isinstance(error, Exception):
                with contextlib.suppress(SpeedRunError):  # If the log itself has failed, `error` already reports that.
                    self._sink.record_failure(str(error))
            raise

    def compute_features(self) -> Array:
        """Return the numeric observations as a new array with the shape [episode, controlled seat, feature]."""
        return self._feature_encoder.encode(self.simulator.state)

    @abstractmethod
    def get_observation(self, seat: int) -> Observation:
        """Return the full observation of `seat`, with its history. The batch must have one episode."""

    def record_replies(self, seat: int, replies: list[str | None]) -> None:
        """Keep the text that `seat` answered the last turn with, by episode, for `Observation.get_reply`.

        The seat must have been observed, and this must be called after every turn.
        """
        self._histories_by_seat[seat].replies.append(replies)

    @abstractmethod
    def get_snapshots(self) -> list[tuple[SeatSnapshot, ...]]:
        """Return the current state for rendering, indexed by episode and controlled seat."""

    @abstractmethod
    def get_step_result(self, seat: int) -> tuple[float, dict[str, float], str | None]:
        """Return the result of the last turn for `seat`. The batch must have one episode.

        Returns:
            The reward, its components by name, and the reason why the action was unplayable or a message was dropped,
            or None.
        """

    @abstractmethod
    def get_batch_rewards(self, seat: int) -> tuple[Array, dict[str, Array]]:
        """Return the last turn's reward for `seat` and its components by name, as new arrays indexed by episode."""

    def close(self) -> None:
        """Abandon the episodes in progress, release the custom opponents and close the log. `reset` may follow."""
        sink = self._sink
        self._sink = None
        self._simulator = None
        self._opponents_by_pool = {}
        self._custom_seats = {}
        self.is_done = True
        self._has_failed = False
        if sink:
            sink.close()


def _identify_process() -> tuple[str, int]:
    return _INTERPRETER_ID, os.getpid()
