"""The suite of `speedrun bench` as the Inspect task `speedrun/speedrun`."""

from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.model import ChatMessage, GenerateConfig, ModelOutput, get_model
from inspect_ai.scorer import Score, Scorer, Target, grouped, mean, scorer, stderr
from inspect_ai.solver import Generate, Solver, TaskState, solver
from pydantic import TypeAdapter

from speedrun.actions.action import Completion
from speedrun.errors import SpeedRunError
from speedrun.observations.memory import MemoryMode
from speedrun.suite.episode import ChatEpisode, validate_memory_mode
from speedrun.suite.parts import LATEST_SUITE, select_parts

_MESSAGES_ADAPTER = TypeAdapter(list[ChatMessage])
_FINISH_REASONS = {"max_tokens": "length", "model_length": "length", "content_filter": "content_filter"}


@task(name="speedrun")
def create_task(
    suite: int = LATEST_SUITE, memory: MemoryMode = "none", scenarios: str | list[str] | None = None
) -> Task:
    """Return a task with one sample per world of the suite.

    Args:
        suite: The suite's version.
        memory: What the model remembers of its episode.
        scenarios: The names of the scenarios to play. The default is all of the suite's.
    """
    validate_memory_mode(memory)
    samples = [
        Sample(
            f"World {world} of {part.scenario_name}",
            id=f"{part.scenario_name}-{world}",
            metadata={"scenario": part.scenario_name, "world": world},
        )
        for part in select_parts(suite, [scenarios] if isinstance(scenarios, str) else scenarios)
        for world in range(part.episodes)
    ]
    return Task(
        samples,
        solver=play_episode(suite, memory),
        scorer=score_episode(),
        config=GenerateConfig(temperature=0),
        version=suite,
    )


@solver
def play_episode(suite: int, memory: MemoryMode) -> Solver:
    """Return a solver that plays a sample's world, and stores its result."""

    async def solve(state: TaskState, generate: Generate) -> TaskState:
        episode = ChatEpisode.from_suite(
            state.metadata["scenario"], state.metadata["world"], suite=suite, memory=memory
        )
        state.messages = []
        while not episode.is_done:
            prompt, state.output = await _generate_first_fitting(episode)
            state.messages += [*(prompt[-1:] if state.messages else prompt), state.output.message]
            finish_reason = _FINISH_REASONS.get(state.output.stop_reason, "stop")
            episode.play_reply(Completion(state.output.completion, finish_reason=finish_reason))
        result = {"score": episode.score, "reward": episode.reward, "unplayable_count": episode.unplayable_count}
        state.store.set("result", result)
        return state

    return solve


async def _generate_first_fitting(episode: ChatEpisode) -> tuple[list[ChatMessage], ModelOutput]:
    """Return the first of the turn's prompts that fits in the model's context, and the reply to it."""
    for messages in episode.iter_prompts():
        prompt = _MESSAGES_ADAPTER.validate_python(messages)
        output = await get_model().generate(prompt)
        if output.stop_reason != "model_length":
            return prompt, output
    raise SpeedRunError(f"the prompt exceeds the model's context even without memory: {output.completion}")


@scorer(metrics=[grouped(mean(), "scenario", all="groups"), stderr()], name="reward_per_step")
def score_episode() -> Scorer:
    """Return a scorer whose value is an episode's reward per step."""

    async def score(state: TaskState, target: Target) -> Score:
        if (result := state.store.get("result")) is None:
            raise SpeedRunError("a limit of the sample ended its episode early, so it has no score; raise that limit")
        return Score(value=result["score"], metadata=result)

    return score
