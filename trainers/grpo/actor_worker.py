"""Runs the actors' process, which plays the episodes that GRPO requests and appends them to the run's log.

Usage: `python -m trainers.grpo.actor_worker RUN_DIRECTORY READY_FILE`. The process creates READY_FILE when it has
loaded its model, and then reads one `PlayRequest` as JSON from each line of its standard input.
"""

import sys
from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec import Struct

from actors import simulate
from actors.agents.loader import LocalModelAgent
from actors.infra.child_process import run_child_main
from speedrun.infra.user_code.sources import freeze_sources
from trainers.resources.allocator import keep_freed_memory
from trainers.resources.backend_selection import load_model_agent
from trainers.run_directory import RunDirectory


class PlayRequest(Struct, frozen=True):
    """A request to play one run.

    Attributes:
        pool: The opponent pool.
        episode_count: The number of episodes.
        seed: The run's seed, which also identifies the run in the log.
        uses_heuristic: Whether the heuristic plays instead of the adapter; see `actors.opening_steps`.
        adapter_path: The directory of the adapter to play with.
    """

    pool: str
    episode_count: int
    seed: int
    uses_heuristic: bool = False
    adapter_path: str = ""


def _play_requests(request_lines: Iterator[bytes]) -> None:
    keep_freed_memory()
    directory = RunDirectory(Path(sys.argv[1]))
    ready_file = Path(sys.argv[2])
    recipe = directory.read_recipe()
    adapter_path = str(directory.get_adapter_path("sft"))
    model_agent = None
    if recipe.is_adapter_acting:
        model_agent = load_model_agent(recipe, adapter_path, temperature=recipe.actors.temperature)
    ready_file.touch()

    for line in request_lines:
        request = msgspec.json.decode(line, type=PlayRequest)
        agent: str | LocalModelAgent = recipe.actors.agent
        if model_agent:
            if request.adapter_path != adapter_path:
                adapter_path = request.adapter_path
                model_agent.switch_adapter(adapter_path)
            agent = "heuristic" if request.uses_heuristic else model_agent
        simulate(
            agent,
            pool=request.pool,
            episodes=request.episode_count,
            seed=request.seed,
            scenario=recipe.scenario,
            log=directory.play_log_path,
        )


if __name__ == "__main__":
    # Each request loads the custom opponents again, and must not see edits that were made during the run.
    with freeze_sources():
        run_child_main(_play_requests)
