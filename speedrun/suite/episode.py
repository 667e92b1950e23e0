"""Plays one world as a sequence of chat prompts and text replies, for a tool that calls the model itself."""

from collections.abc import Callable, Iterator
from typing import Self, get_args

from speedrun.actions.action import Completion
from speedrun.config.scenario_loader import ScenarioSource
from speedrun.constants import Split
from speedrun.engine.answers import Answer
from speedrun.envs.env_config import EnvConfig
from speedrun.envs.factory import get_batch_env_class
from speedrun.errors import SpeedRunError
from speedrun.observations.memory import MemoryMode, Messages, iter_prompts
from speedrun.observations.observation import Observation
from speedrun.suite.parts import LATEST_SUITE, SUITE_POOL, select_parts


class ChatEpisode:
    """One episode in seat 0, with the prompts and rewards that a model agent has in the same world of a run.

    Attributes:
        reward: The total reward so far.
        unplayable_count: The number of moves that could not be played, and of talk turns with a dropped message.
    """

    def __init__(
        self,
        scenario: ScenarioSource,
        seed: int,
        world: int = 0,
        *,
        pool: str | None = None,
        split: Split = "train",
        memory: MemoryMode = "none",
        prompt: Callable[[Observation], Messages] = Observation.messages,
    ) -> None:
        """Start the episode.

        Args:
            scenario: Any source that `load_scenario` accepts.
            seed: The seed of the worlds.
            world: The index of the world among those of `seed`.
            pool: The name of an opponent pool, or None for the default pool.
            split: The split from which the world is generated.
            memory: What the prompts show of the earlier turns.
            prompt: The function that converts an observation to chat messages without memory.

        Raises:
            SpeedRunError: An argument is invalid.
        """
        validate_memory_mode(memory)
        config = EnvConfig(scenario, pool, split, [0])
        self._env = get_batch_env_class(config)(config)
        self._env.reset(seed, episode=world)
        self._observation = self._env.get_observation(0)
        self._memory = memory
        self._render_prompt = prompt
        self.reward = 0.0
        self.unplayable_count = 0

    @classmethod
    def from_suite(
        cls, scenario_name: str, world: int, *, suite: int = LATEST_SUITE, memory: MemoryMode = "none"
    ) -> Self:
        """Start the episode that `speedrun bench` plays in `world` of the suite's part `scenario_name`."""
        (part,) = select_parts(suite, [scenario_name])
        if world not in range(part.episodes):
            raise SpeedRunError(f"world must be from 0 to {part.episodes - 1} in suite {suite}; got {world!r}")
        return cls(scenario_name, part.seed, world, pool=SUITE_POOL, split="test", memory=memory)

    @property
    def is_done(self) -> bool:
        """Whether the last move has been played."""
        return self._env.is_done

    @property
    def score(self) -> float:
        """The reward per step of the scenario, which is the unit of the suite's scores."""
        return self.reward / self._env.config.scenario.steps

    def iter_prompts(self) -> Iterator[Messages]:
        """Yield the prompt of this turn, and then shorter ones for a model whose context is full."""
        self._env.check_in_progress()
        return iter_prompts(self._observation, self._render_prompt, self._memory, None)

    def build_prompt(self) -> Messages:
        """Return the prompt of this turn."""
        return next(self.iter_prompts())

    def play_reply(self, reply: str | Completion) -> None:
        """Play a model's reply as this talk turn or move, or raise `SpeedRunError` if the episode has ended."""
        self._env.step_single([reply])
        self._env.record_replies(0, Answer.from_choices([reply]).list_texts(1))
        reward, _, reason = self._env.get_step_result(0)
        self.reward += reward
        self.unplayable_count += reason is not None
        self._observation = self._env.get_observation(0)


def validate_memory_mode(memory: object) -> None:
    """Raise `SpeedRunError` unless `memory` is a `MemoryMode`."""
    if memory not in get_args(MemoryMode):
        raise SpeedRunError(f"memory must be one of {', '.join(get_args(MemoryMode))}; got {memory!r}")
