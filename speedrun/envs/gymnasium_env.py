"""The Gymnasium environment that `gymnasium.make("speedrun:SpeedRun-v0")` returns."""

from typing import Any

import gymnasium

from speedrun.config.scenario_loader import DEFAULT_SCENARIO, ScenarioSource
from speedrun.constants import Split
from speedrun.engine.state import Array
from speedrun.envs.core import EnvAction
from speedrun.envs.deep_copy import DeepCopyMixin
from speedrun.envs.env_config import EnvConfig, parse_reset_options
from speedrun.envs.episode_sink import EpisodeSinkFactory
from speedrun.envs.factory import get_batch_env_class
from speedrun.envs.rendering import RENDER_METADATA, RenderMode, render_frame, validate_render_mode
from speedrun.envs.spaces import build_action_space, build_observation_space, list_observation_names
from speedrun.observations.observation import Observation


class SpeedRunEnv(DeepCopyMixin, gymnasium.Env[Array, Any]):
    """One episode at a time, in which the caller controls seat 0 and an opponent pool fills the other seats.

    Attributes:
        action_space: A `MultiDiscrete` of (location, strategy, offer, signal).
        observation_space: A `Box` of float32 features from -1 to 1.
        feature_names: The name of each feature in an observation.
    """

    metadata = dict(RENDER_METADATA)  # noqa: RUF012

    def __init__(
        self,
        *,
        pool: str | None = None,
        scenario: ScenarioSource = DEFAULT_SCENARIO,
        split: Split = "train",
        recorder: EpisodeSinkFactory | None = None,
        render_mode: RenderMode | None = None,
    ) -> None:
        """Create the environment. Call `reset` before the first step.

        Args:
            pool: The opponent pool; "wild" by default.
            scenario: A built-in scenario's name, the path of a TOML file, a mapping of overrides or a `Scenario`.
            split: "train", "validation" or "test". One seed generates unrelated episodes in each split.
            recorder: A `replay.Recorder` that logs the episodes, or None.
            render_mode: "ansi", "human", "rgb_array" or None. See `render`.

        Raises:
            SpeedRunError: An argument is invalid, or a custom opponent cannot be loaded.
        """
        config = EnvConfig(scenario, pool, split, [0])
        self._batch_env = get_batch_env_class(config)(config, recorder=recorder)
        self._batch_env.load_opponents(config.pool)
        self.render_mode = validate_render_mode(render_mode)
        self.action_space = build_action_space(config.scenario)
        self.observation_space = build_observation_space(config.scenario)
        self.feature_names = list_observation_names(config.scenario)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Array, dict[str, Any]]:
        """Start an episode, and abandon any that is in progress.

        Args:
            seed: Starts episode 0 of `speedrun run --seed SEED`. None starts the next episode of the current seed,
                which is random and secret until one is given.
            options: May contain "pool", which applies until another is given, and "episode", the index of the episode
                to start.

        Returns:
            The first observation, and an empty info dict.

        Raises:
            SpeedRunError: An argument is invalid, a custom opponent cannot be loaded, or the log cannot be written.
        """
        self._batch_env.reset(seed, **parse_reset_options(options))
        super().reset(seed=None if seed is None else int(seed))
        return self._observe(), {}

    def step(self, action: EnvAction) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        """Play one step.

        In a scenario with talk, a call plays one talk round or the move. The integers of an action are then followed by
        those of its messages, and the info dict has three more reward components. A talk round also accepts what an
        agent's `talk` may return.

        Args:
            action: The integers (location, strategy, offer, signal), an `Action`, a dict of its fields, or a model's
                text.

        Returns:
            The observation, the reward, `terminated`, `truncated` and the info dict. `terminated` is true after the
            scenario's last step, and `truncated` is always false. The info dict has the seven `r_*` reward components
            and "unplayable": the reason why the action could not be played, or None.

        Raises:
            SpeedRunError: No episode is in progress, or `action` has an unsupported type or an integer out of range,
                which changes no state. Or a custom opponent or the log failed, which ends the episode.
        """
        batch_env = self._batch_env
        batch_env.step_single([action])
        reward, components, unplayable_reason = batch_env.get_step_result(0)
        info = {**components, "unplayable": unplayable_reason}
        return self._observe(), reward, batch_env.is_done, False, info

    def _observe(self) -> Array:
        if self.render_mode == "human":
            self.render()
        features: Array = self._batch_env.compute_features()[0, 0]
        return features

    def observation(self) -> Observation:
        """Return the full current observation of seat 0, with its history and its prompt.

        Raises:
            SpeedRunError: `reset` has not been called.
        """
        return self._batch_env.get_observation(0)

    def render(self) -> Any:
        """Render what seat 0 observes.

        Returns:
            Text if `render_mode` is "ansi", a uint8 array with the shape [height, width, 3] if it is "rgb_array", and
            otherwise None. The mode "human" prints the text, as do `reset` and `step` in that mode.
        """
        return render_frame(self._batch_env, self.render_mode)

    def close(self) -> None:
        """Abandon any episode in progress, release the custom opponents and close the log."""
        self._batch_env.close()
