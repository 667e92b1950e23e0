"""The PettingZoo environment that `speedrun.parallel_env()` returns."""

from collections.abc import Iterable, Mapping
from typing import Any

from gymnasium import Space
from pettingzoo import ParallelEnv

from speedrun.config.scenario_loader import DEFAULT_SCENARIO, ScenarioSource
from speedrun.constants import Split
from speedrun.engine.state import Array
from speedrun.envs.core import EnvAction
from speedrun.envs.deep_copy import DeepCopyMixin
from speedrun.envs.env_config import EnvConfig, parse_reset_options
from speedrun.envs.episode_sink import EpisodeSinkFactory
from speedrun.envs.factory import get_batch_env_class
from speedrun.envs.rendering import RENDER_METADATA, Frame, RenderMode, render_frame, validate_render_mode
from speedrun.envs.spaces import build_action_space, build_observation_space, list_observation_names
from speedrun.errors import SpeedRunError
from speedrun.observations.observation import Observation

type ByAgent[Value] = dict[str, Value]
type _Info = dict[str, Any]


class SpeedRunParallelEnv(DeepCopyMixin, ParallelEnv[str, Array, Any]):  # type: ignore[misc]
    """PettingZoo's parallel API, with one agent named `seat_N` for each controlled seat.

    Attributes:
        possible_agents: The names of the controlled seats' agents, in seat order.
        agents: The same names while an episode is in progress, and otherwise an empty list.
        state_space: The space of `state()`.
        feature_names: The name of each feature in one agent's observation.
    """

    metadata = {"name": "speedrun_v0", "is_parallelizable": True, **RENDER_METADATA}  # noqa: RUF012

    def __init__(
        self,
        *,
        seats: Iterable[int] | None = None,
        pool: str | None = None,
        scenario: ScenarioSource = DEFAULT_SCENARIO,
        split: Split = "train",
        recorder: EpisodeSinkFactory | None = None,
        render_mode: RenderMode | None = None,
    ) -> None:
        """Create the environment. Call `reset` before the first step.

        Args:
            seats: The seats that the caller controls, which must include 0. The default is every seat.
            pool: The opponent pool that fills the other seats; "wild" by default. It requires `seats`.
            scenario: A built-in scenario's name, the path of a TOML file, a mapping of overrides or a `Scenario`.
            split: "train", "validation" or "test". One seed generates unrelated episodes in each split.
            recorder: A `replay.Recorder` that logs the episodes, or None.
            render_mode: "ansi", "human", "rgb_array" or None. See `render`.

        Raises:
            SpeedRunError: An argument is invalid, or a custom opponent cannot be loaded.
        """
        if pool is not None and seats is None:
            raise SpeedRunError(
                f"pool={pool!r} has no seat to fill, because the caller controls every seat by default; "
                "list the seats to control, as in seats=[0]"
            )
        config = EnvConfig(scenario, pool, split, seats)
        self._batch_env = get_batch_env_class(config)(config, recorder=recorder)
        self._batch_env.load_opponents(config.pool)
        self._seats_by_agent = {f"seat_{seat}": seat for seat in config.controlled_seats}
        self.possible_agents = list(self._seats_by_agent)
        self.agents: list[str] = []
        self.render_mode = validate_render_mode(render_mode)
        self.action_spaces = {agent: build_action_space(config.scenario) for agent in self.possible_agents}
        self.observation_spaces = {agent: build_observation_space(config.scenario) for agent in self.possible_agents}
        self.state_space = build_observation_space(config.scenario, len(self.possible_agents))
        self.feature_names = list_observation_names(config.scenario)

    def action_space(self, agent: str) -> Space[Any]:
        """Return the action space of `agent`: a `MultiDiscrete` of (location, strategy, offer, signal)."""
        return self.action_spaces[agent]

    def observation_space(self, agent: str) -> Space[Any]:
        """Return the observation space of `agent`: a `Box` of float32 features from -1 to 1."""
        return self.observation_spaces[agent]

    def reset(
        self, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[ByAgent[Array], ByAgent[_Info]]:
        """Start an episode, and abandon any that is in progress.

        Args:
            seed: Starts episode 0 of `speedrun run --seed SEED`. None starts the next episode of the current seed,
                which is random and secret until one is given.
            options: May contain "pool", which applies until another is given, and "episode", the index of the episode
                to start. Other keys are ignored, because PettingZoo's API test passes one.

        Returns:
            The first observation and an empty info dict, each by agent.

        Raises:
            SpeedRunError: An argument is invalid, a custom opponent cannot be loaded, or the log cannot be written.
        """
        self._batch_env.reset(seed, **parse_reset_options(options, strict=False))
        self.agents = list(self._seats_by_agent)
        return self._observe(), {agent: {} for agent in self._seats_by_agent}

    def step(
        self, actions: Mapping[str, EnvAction]
    ) -> tuple[ByAgent[Array], ByAgent[float], ByAgent[bool], ByAgent[bool], ByAgent[_Info]]:
        """Play one step.

        In a scenario with talk, a call plays one talk round or the move. The integers of an action are then followed by
        those of its messages, and the info dict has three more reward components. A talk round also accepts what an
        agent's `talk` may return.

        Args:
            actions: For every agent, the integers (location, strategy, offer, signal), an `Action`, a dict of its
                fields, or a model's text.

        Returns:
            The observations, rewards, terminations, truncations and info dicts, each by agent. Terminations are true
            after the scenario's last step, and truncations are always false. An info dict has the seven `r_*` reward
            components and "unplayable": the reason why the action could not be played, or None.

        Raises:
            SpeedRunError: No episode is in progress, an agent is missing or unknown, or an action has an unsupported
                type or an integer out of range, which changes no state. Or a custom opponent or the log failed, which
                ends the episode.
        """
        batch_env = self._batch_env
        seats_by_agent = self._seats_by_agent
        if actions.keys() != seats_by_agent.keys():
            batch_env.check_in_progress()  # A loop over `agents` builds an empty dict after the last step.
            raise SpeedRunError(f"step needs an action for each of {list(seats_by_agent)}, not for {list(actions)}")
        batch_env.step_single([actions[agent] for agent in seats_by_agent])
        rewards: ByAgent[float] = {}
        infos: ByAgent[_Info] = {}
        for agent, seat in seats_by_agent.items():
            rewards[agent], infos[agent], unplayable_reason = batch_env.get_step_result(seat)
            infos[agent]["unplayable"] = unplayable_reason
        if batch_env.is_done:
            self.agents = []
        terminations = dict.fromkeys(seats_by_agent, batch_env.is_done)
        truncations = dict.fromkeys(seats_by_agent, False)
        return self._observe(), rewards, terminations, truncations, infos

    def _observe(self) -> ByAgent[Array]:
        if self.render_mode == "human":
            self.render()
        features = self._batch_env.compute_features()
        return {agent: features[0, index] for index, agent in enumerate(self._seats_by_agent)}

    def observation(self, agent: str) -> Observation:
        """Return the full current observation of `agent`, with its history and its prompt.

        Raises:
            SpeedRunError: `reset` has not been called.
        """
        return self._batch_env.get_observation(self._seats_by_agent[agent])

    def state(self) -> Array:
        """Return the concatenated observations of all agents, for a centralized critic."""
        return self._batch_env.compute_features().reshape(-1)

    def render(self) -> Frame | None:
        """Render what the controlled seats observe.

        Returns:
            Text if `render_mode` is "ansi", a uint8 array with the shape [height, width, 3] if it is "rgb_array", and
            otherwise None. The mode "human" prints the text, as do `reset` and `step` in that mode.
        """
        return render_frame(self._batch_env, self.render_mode)

    def close(self) -> None:
        """Abandon any episode in progress, release the custom opponents and close the log."""
        self._batch_env.close()
        self.agents = []
