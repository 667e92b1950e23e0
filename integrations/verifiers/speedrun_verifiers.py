"""The suite of `speedrun bench` as a verifiers environment, in which each episode is one conversation."""

from collections.abc import Iterator
from typing import Any

import verifiers.v1 as vf
from verifiers.v1.harnesses.null.harness import NullHarnessConfig

from speedrun.actions.action import Completion
from speedrun.errors import SpeedRunError
from speedrun.suite.episode import ChatEpisode
from speedrun.suite.parts import LATEST_SUITE, select_parts

__all__ = ["SpeedRunEnv", "SpeedRunTaskset"]


class SpeedRunConfig(vf.TasksetConfig):
    """The suite's version, and the names of the scenarios to play. The default is all of them."""

    suite: int = LATEST_SUITE
    scenarios: list[str] | None = None


class WorldData(vf.TaskData):
    """The arguments of `ChatEpisode.from_suite`."""

    scenario: str
    world: int
    suite: int


class WorldTask(vf.Task[WorldData, vf.State, vf.TaskConfig]):
    """One world of the suite."""


class SpeedRunTaskset(vf.Taskset[WorldTask, SpeedRunConfig]):
    """The worlds of the suite."""

    def load(self) -> Iterator[WorldTask]:
        """Yield one task per world, with the prompt of its first turn."""
        suite = self.config.suite
        for part in select_parts(suite, self.config.scenarios):
            for world in range(part.episodes):
                rules, question = ChatEpisode.from_suite(part.scenario_name, world, suite=suite).build_prompt()
                data = WorldData(
                    name=f"{part.scenario_name}-{world}",
                    system_prompt=rules["content"],
                    prompt=question["content"],
                    scenario=part.scenario_name,
                    world=world,
                    suite=suite,
                )
                yield WorldTask(data, self.config.task)


class SpeedRunEnvConfig(vf.EnvConfig):
    """Runs the player on this machine, with no tools. The defaults of verifiers are a hosted sandbox and a shell."""

    player: vf.AgentConfig = vf.AgentConfig(runtime=vf.SubprocessConfig(), harness=NullHarnessConfig(id="null"))


class SpeedRunEnv(vf.Env[SpeedRunEnvConfig]):
    """Plays the user's side of the conversation, and rewards the player with its reward per step."""

    async def run(self, task: WorldTask, agents: Any) -> None:
        """Play the episode of `task`, or raise `SpeedRunError` if the rollout ends before it does."""
        episode = ChatEpisode.from_suite(task.data.scenario, task.data.world, suite=task.data.suite)
        async with agents.player.interaction(task) as interaction:
            segment = await interaction.turn()
            while not segment.terminated:
                episode.play_reply(
                    Completion(segment.last_reply, finish_reason=interaction.trace.calls[-1].finish_reason)
                )
                if episode.is_done:
                    break
                segment = await interaction.turn(episode.build_prompt()[-1]["content"])
        if not episode.is_done:  # Rewards can be negative, so a partial score would pay for ending early.
            raise SpeedRunError(f"the rollout of {task.data.name} ended early: {interaction.trace.stop_condition}")
        interaction.trace.record_reward("reward_per_step", episode.score, 1.0)
        interaction.trace.info["unplayable_count"] = episode.unplayable_count
