"""The Gymnasium vector environment that `gymnasium.make_vec("speedrun:SpeedRun-v0", num_envs)` returns."""

from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from speedrun.config.scenario_loader import DEFAULT_SCENARIO, ScenarioSource
from speedrun.constants import Split
from speedrun.engine.state import Array
from speedrun.envs.deep_copy import DeepCopyMixin
from speedrun.envs.env_config import EnvConfig, parse_reset_options
from speedrun.envs.episode_sink import EpisodeSinkFactory
from speedrun.envs.factory import get_batch_env_class
from speedrun.envs.rendering import RENDER_METADATA, RenderMode, render_frames, validate_render_mode
from speedrun.envs.spaces import build_action_space, build_observation_space, list_observation_names
from speedrun.errors import SpeedRunError
from speedrun.infra.thread_pool import choose_thread_count
from speedrun.infra.validation import validate_integer

MAX_TOTAL_SEATS = 2**20
_MAX_THREAD_COUNT = 1024


class SpeedRunVectorEnv(DeepCopyMixin, VectorEnv[Array, Array, Array]):
    """`num_envs` episodes that advance in one compiled call per step, and that end and reset together.

    The caller controls seat 0 of each episode, and an opponent pool fills the other seats.

    Attributes:
        single_action_space: A `MultiDiscrete` of (location, strategy, offer, signal).
        single_observation_space: A `Box` of float32 features from -1 to 1.
        feature_names: The name of each feature in an observation.
    """

    def __init__(
        self,
        num_envs: int,
        *,
        pool: str | None = None,
        scenario: ScenarioSource = DEFAULT_SCENARIO,
        split: Split = "train",
        recorder: EpisodeSinkFactory | None = None,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
        threads: int | None = None,
        render_mode: RenderMode | None = None,
    ) -> None:
        """Create the environment. Call `reset` before the first step.

        Args:
            num_envs: The number of episodes in a batch. The batch may have up to 1,048,576 seats in total.
            pool: The opponent pool; "wild" by default.
            scenario: A built-in scenario's name, the path of a TOML file, a mapping of overrides or a `Scenario`.
            split: "train", "validation" or "test". One seed generates unrelated episodes in each split.
            recorder: A `replay.Recorder` that logs the episodes, or None.
            autoreset_mode: Gymnasium's "NextStep", "SameStep" or "Disabled".
            threads: The number of threads, which does not affect results. The default is one core per 1,024 episodes.
            render_mode: "ansi", "human", "rgb_array" or None. See `render`.

        Raises:
            SpeedRunError: An argument is invalid, or a custom opponent cannot be loaded.
            ValueError: `autoreset_mode` is not one of Gymnasium's modes.
        """
        config = EnvConfig(scenario, pool, split, [0])
        validate_integer("num_envs", num_envs, 1, MAX_TOTAL_SEATS // config.scenario.seats)
        self.num_envs = int(num_envs)
        self._autoreset_mode = AutoresetMode(autoreset_mode)
        thread_count = choose_thread_count(self.num_envs) if threads is None else threads
        validate_integer("threads", thread_count, 1, min(self.num_envs, _MAX_THREAD_COUNT))
        self._batch_env = get_batch_env_class(config)(config, self.num_envs, recorder, thread_count)
        self._batch_env.load_opponents(config.pool)
        self.metadata = {"autoreset_mode": self._autoreset_mode, **RENDER_METADATA}
        self.render_mode = validate_render_mode(render_mode)
        self.single_action_space = build_action_space(config.scenario)
        self.single_observation_space = build_observation_space(config.scenario)
        self.action_space = batch_space(self.single_action_space, self.num_envs)
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.feature_names = list_observation_names(config.scenario)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Array, dict[str, Any]]:
        """Start a batch of episodes, and abandon any that are in progress.

        Args:
            seed: One seed for the batch: environment i plays episode i of `speedrun run --seed SEED`. None starts the
                next `num_envs` episodes of the current seed, which is random and secret until one is given.
            options: May contain "pool", which applies until another is given; "episode", the index of the batch's
                first episode; and Gymnasium's "reset_mask", which must select every environment.

        Returns:
            The first observations, with the shape [environment, feature], and an empty info dict.

        Raises:
            SpeedRunError: An argument is invalid, a custom opponent cannot be loaded, or the log cannot be written.
        """
        options = dict(options or {})
        if not np.all(options.pop("reset_mask", True)):
            raise SpeedRunError("reset_mask must be true for every environment, because the episodes run in lockstep")
        self._batch_env.reset(seed, **parse_reset_options(options))
        super().reset(seed=None if seed is None else int(seed))
        return self._observe(), {}

    def step(self, actions: Array) -> tuple[Array, Array, Array, Array, dict[str, Any]]:
        """Play one step of every episode.

        In a scenario with talk, a call plays one talk round or the move. The integers of an action are then followed by
        those of its messages, and the info dict has three more reward components.

        In the mode "NextStep", the call that follows the last step ignores `actions` and resets. In the mode
        "SameStep", the last step resets, and its info dict holds the results as "final_obs" and "final_info".

        Args:
            actions: Integers with the shape [environment, 4], for (location, strategy, offer, signal).

        Returns:
            The observations, the rewards, `terminations`, `truncations` and the info dict. `truncations` are always
            false. The info dict has an array for each of the seven `r_*` reward components.

        Raises:
            SpeedRunError: No episode is in progress or `actions` is invalid, which changes no state. Or a custom
                opponent or the log failed, which ends the episodes.
        """
        batch_env = self._batch_env
        simulator = batch_env.simulator
        if simulator.steps_played == simulator.horizon and self._autoreset_mode == AutoresetMode.NEXT_STEP:
            return self.reset()[0], np.zeros(self.num_envs), self._fill_flags(False), self._fill_flags(False), {}
        actions = np.asarray(actions)
        if actions.shape != self.action_space.shape:
            raise SpeedRunError(f"actions must have the shape {self.action_space.shape}, not {actions.shape}")
        batch_env.step_batch(actions[:, None])
        observations = self._observe()
        info: dict[str, Any]
        rewards, info = batch_env.get_batch_rewards(0)
        is_done = batch_env.is_done
        if is_done and self._autoreset_mode == AutoresetMode.SAME_STEP:
            final_observations = np.fromiter(observations, object, self.num_envs)
            observations = self.reset()[0]
            info = {"final_obs": final_observations, "final_info": self._add_info_masks(info)}
        return observations, rewards, self._fill_flags(is_done), self._fill_flags(False), self._add_info_masks(info)

    def _observe(self) -> Array:
        if self.render_mode == "human":
            self.render()
        return self._batch_env.compute_features()[:, 0]

    def _fill_flags(self, value: bool) -> Array:
        return np.full(self.num_envs, value)

    def _add_info_masks(self, info: dict[str, Any]) -> dict[str, Any]:
        """Return `info` with Gymnasium's `_name` masks, which state that every environment has every key."""
        return info | {f"_{name}": self._fill_flags(True) for name in info}

    def render(self) -> tuple[Any, ...] | None:
        """Render what seat 0 observes in each episode.

        Returns:
            One frame per environment: text if `render_mode` is "ansi", or a uint8 array with the shape
            [height, width, 3] if it is "rgb_array". Otherwise None. The mode "human" prints the text, as do `reset`
            and `step` in that mode.
        """
        return render_frames(self._batch_env, self.render_mode)

    def close_extras(self, **_: object) -> None:
        """Abandon any episodes in progress, release the custom opponents and close the log. `close` calls this."""
        self._batch_env.close()
