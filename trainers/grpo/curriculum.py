"""Splits the stages of GRPO into rounds. Each round takes its prompts from episodes that were played for it."""

from collections.abc import Iterator
from typing import NamedTuple

from trainers.config.recipe import Grpo


class Round(NamedTuple):
    """Consecutive optimizer steps within one stage.

    Attributes:
        stage_index: The index of the stage in `grpo.stages`.
        steps: The optimizer steps, counted from 0 over all stages.
        prompt_counts: The number of prompts to take from each pool, over all these steps.
    """

    stage_index: int
    steps: range
    prompt_counts: dict[str, int]


def iter_rounds(settings: Grpo) -> Iterator[Round]:
    """Yield the rounds of all stages, in order.

    A round revisits at most one earlier pool, because one large batch of episodes plays faster than several small
    ones. The earlier pools are revisited in rotation.
    """
    stage_start = 0
    revisit_count = 0
    for stage_index, stage in enumerate(settings.stages):
        previous_pools = dict.fromkeys(previous.pool for previous in settings.stages[:stage_index])
        revisitable_pools = [pool for pool in previous_pools if pool != stage.pool]
        stage_end = stage_start + stage.steps
        for round_start in range(stage_start, stage_end, settings.round_steps):
            steps = range(round_start, min(round_start + settings.round_steps, stage_end))
            prompt_count = len(steps) * settings.prompts
            revisited_prompt_count = int(prompt_count * settings.revisit) if revisitable_pools else 0
            prompt_counts = {stage.pool: prompt_count - revisited_prompt_count}
            if revisited_prompt_count:
                prompt_counts[revisitable_pools[revisit_count % len(revisitable_pools)]] = revisited_prompt_count
                revisit_count += 1
            yield Round(stage_index, steps, prompt_counts)
        stage_start = stage_end
