"""Plays one agent against candidate exploiters, and reads the rewards back from the log."""

import os
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from actors.api import simulate
from actors.config import AgentSource, RunOptions
from replay.log.reader import LogReader
from replay.playback.replayer import replay_to_arrays
from speedrun.config.scenario import Scenario
from speedrun.engine.state import Array
from speedrun.infra.seeding import derive_seed
from speedrun.infra.terminal import ProgressCallback

EXPLOITER_POOL = "exploiter"


class Match(NamedTuple):
    """The rewards of one run, indexed by [episode, step, seat]. The agent has seat 0."""

    rewards: Array

    def compute_agent_returns(self) -> Array:
        """Return the agent's reward in each episode."""
        return np.asarray(self.rewards[:, :, 0].sum(axis=1))

    def compute_opponent_returns(self) -> Array:
        """Return the other seats' mean reward in each episode."""
        return np.asarray(self.rewards[:, :, 1:].mean(axis=2).sum(axis=1))

    def compute_step_leads(self) -> Array:
        """Return what an exploiter maximizes: the other seats' mean reward minus the agent's, by [episode, step]."""
        return np.asarray(self.rewards[:, :, 1:].mean(axis=2) - self.rewards[:, :, 0])


class MatchPlayer:
    """Plays the matches of one search and of its final measurement.

    Attributes:
        episode_count: The number of episodes that the agent has played.
    """

    def __init__(
        self,
        agent: AgentSource,
        scenario: Scenario,
        seed: int,
        log_path: str | os.PathLike[str],
        *,
        logs_search: bool,
        report_episodes: ProgressCallback | None,
        planned_episode_count: int,
    ) -> None:
        """Prepare the matches of `agent`. Those of the search go to `log_path` only if `logs_search` is true."""
        self._agent = agent
        self._scenario = scenario
        self._seed = seed
        self._log_path = log_path
        self._logs_search = logs_search
        self._report_episodes = report_episodes
        self._planned_episode_count = planned_episode_count
        self.episode_count = 0

    def play_search(
        self,
        round_index: int,
        episode_count: int,
        *,
        scenario: Scenario | None = None,
        opponent: AgentSource | None = None,
    ) -> Match:
        """Play the exploiter pool of `scenario`, or `opponent` in every other seat. A round has its own worlds."""
        options = RunOptions(seed=derive_seed(self._seed, round_index), split="validation", episodes=episode_count)
        if opponent is None:
            options |= RunOptions(scenario=scenario, pool=EXPLOITER_POOL)
        else:
            options |= RunOptions(
                scenario=self._scenario, seats=dict.fromkeys(range(1, self._scenario.seats), opponent)
            )
        with tempfile.TemporaryDirectory() as directory:
            options["log"] = self._log_path if self._logs_search else Path(directory, "search.db")
            return self._play(self._agent, options)

    def play_test(self, scenario: Scenario, pool: str, episode_count: int, agent: AgentSource | None = None) -> Match:
        """Play the agent, or else `agent`, in the test worlds, which are the same in every call."""
        options = RunOptions(scenario=scenario, pool=pool, seed=self._seed, split="test", episodes=episode_count)
        return self._play(agent or self._agent, options | RunOptions(log=self._log_path))

    def _play(self, agent: AgentSource, options: RunOptions) -> Match:
        summary = simulate(agent, **options)
        if agent is self._agent:
            self.episode_count += summary.episodes
            if self._report_episodes:
                self._report_episodes(self.episode_count, self._planned_episode_count)
        with LogReader(options["log"]) as log:
            batches = log.read_runs()[-1].iter_finished_batches()
            return Match(
                np.concatenate([replay_to_arrays(batch).outcomes["reward"].swapaxes(0, 1) for batch in batches])
            )
