"""Samples GRPO's prompts from a finished log, or from a live log that the actors write during training."""

import bisect
import contextlib
import itertools
import math
import random
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from fractions import Fraction
from pathlib import Path
from typing import Protocol, override

import msgspec
from msgspec.structs import replace

from actors.backends.config import PromptRenderer
from actors.infra.child_process import ChildProcess, start_child_process
from replay import LogError
from replay.log.reader import LogReader, Run
from replay.playback.decisions import sample_decisions
from replay.training.dataset import select_training_runs
from speedrun.config.scenario_loader import load_scenario
from speedrun.infra.seeding import derive_seed
from trainers.config.launcher_environment import get_environment_without_launcher
from trainers.config.recipe import Recipe
from trainers.grpo.actor_worker import PlayRequest
from trainers.grpo.candidates import PromptCandidate, rank_candidates, score_candidates
from trainers.grpo.curriculum import Round, iter_rounds
from trainers.grpo.scripted_states import count_scripted_prompts, generate_scripted_logs
from trainers.run_directory import RunDirectory
from trainers.value.network import ValueNetwork

# A function that saves the current adapter to the directory that it is given.
type SaveAdapter = Callable[[Path], None]

ACTOR_WORKER_MODULE = "trainers.grpo.actor_worker"
_POLL_INTERVAL_SECONDS = 0.1
_MAX_PUBLISHED_ADAPTERS = 3  # The actors are at most two adapters behind the trainer.


class RunSource(Protocol):
    """Supplies the logged runs from which each round's prompts are sampled."""

    def request_runs(self, rounds: list[Round], step: int, save_adapter: SaveAdapter) -> None:
        """Start to produce the runs of `rounds`, without waiting for them.

        Args:
            rounds: The round that begins, and the next one if there is one.
            step: The current optimizer step, counted from 0.
            save_adapter: The function that saves the adapter of this step.
        """

    def wait_for_runs(self, round_: Round, pool: str) -> list[Run]:
        """Return the runs of `pool` for a requested round, blocking until they are complete."""


class FinishedLogSource(RunSource):
    """Supplies the training runs of a log that is no longer written."""

    def __init__(self, recipe: Recipe, log: LogReader) -> None:
        """Select the runs of `log` that may be trained on.

        Raises:
            LogError: `log` has no such run for the pool of one of the recipe's stages.
        """
        self._runs = select_training_runs(log, recipe.seat)
        logged_pools = list(dict.fromkeys(run.header.pool for run in self._runs))
        for stage in recipe.grpo.stages:
            if stage.pool not in logged_pools:
                example = f"""--set 'grpo.stages=[{{pool="{logged_pools[0]}", steps=100}}]'"""
                raise LogError(
                    f"grpo.stages contains the pool {stage.pool}, but {log.path} has training episodes only of "
                    f"{', '.join(logged_pools)}. Set the stages, as in {example}"
                )

    @override
    def request_runs(self, rounds: list[Round], step: int, save_adapter: SaveAdapter) -> None:
        pass

    @override
    def wait_for_runs(self, round_: Round, pool: str) -> list[Run]:
        return [run for run in self._runs if run.header.pool == pool]


class LiveLogSource(RunSource):
    """Supplies runs that the actors play one round ahead of the trainer. A run in the log is not played again."""

    def __init__(self, recipe: Recipe, directory: RunDirectory, log: LogReader, actor_process: ChildProcess) -> None:
        self._recipe = recipe
        self._directory = directory
        self._log = log
        self._actor_process = actor_process
        self._turns_per_episode = load_scenario(recipe.scenario).turns_per_episode
        self._sent_requests: set[PlayRequest] = set()
        self._published_adapters: list[Path] = []

    @override
    def request_runs(self, rounds: list[Round], step: int, save_adapter: SaveAdapter) -> None:
        complete_runs = self._read_complete_runs()
        requests = [self._build_request(round_, pool) for round_ in rounds for pool in round_.prompt_counts]
        new_requests = [
            request for request in requests if request.seed not in complete_runs and request not in self._sent_requests
        ]
        if not new_requests:
            return
        if step > 0 and self._recipe.is_adapter_acting:
            adapter_path = self._publish_adapter(step, save_adapter)
        else:
            adapter_path = self._directory.get_adapter_path("sft")
        for request in new_requests:
            self._sent_requests.add(request)
            self._actor_process.send(msgspec.json.encode(replace(request, adapter_path=str(adapter_path))))

    @override
    def wait_for_runs(self, round_: Round, pool: str) -> list[Run]:
        seed = self._build_request(round_, pool).seed
        return [_wait_until(lambda: self._read_complete_runs().get(seed), self._actor_process)]

    def _build_request(self, round_: Round, pool: str) -> PlayRequest:
        recipe = self._recipe
        prompt_count = round_.prompt_counts[pool] - count_scripted_prompts(recipe, round_.prompt_counts[pool])
        episode_count = math.ceil(prompt_count * recipe.grpo.candidates / self._turns_per_episode)
        seed = derive_seed(recipe.seed, recipe.actors, round_.steps.start, pool, episode_count)
        return PlayRequest(pool, episode_count, seed, uses_heuristic=round_.steps.start < recipe.actors.opening_steps)

    def _read_complete_runs(self) -> dict[int, Run]:
        """Return the runs whose episodes have all finished, by seed."""
        runs = self._log.read_runs()
        return {int(run.header.seed): run for run in runs if run.finished_episode_count == run.header.episodes}

    def _publish_adapter(self, step: int, save_adapter: SaveAdapter) -> Path:
        """Save the current adapter for the actors, and delete those that they can no longer need."""
        adapter_path = self._directory.published_directory / f"step-{step}"
        save_adapter(adapter_path)
        self._published_adapters.append(adapter_path)
        recent_adapters = set(self._published_adapters[-_MAX_PUBLISHED_ADAPTERS:])
        for stale_adapter in set(self._directory.published_directory.iterdir()) - recent_adapters:
            shutil.rmtree(stale_adapter)
        return adapter_path


def _wait_until[Result](poll: Callable[[], Result | None], actor_process: ChildProcess) -> Result:
    """Return the first true result of `poll`, or raise the error of `actor_process` if it fails before that."""
    while not (result := poll()):
        actor_process.raise_if_failed()
        time.sleep(_POLL_INTERVAL_SECONDS)
    return result


class PromptSampler:
    """Selects the prompts of a whole round when that round begins, and divides them between its steps."""

    def __init__(
        self,
        recipe: Recipe,
        source: RunSource,
        value_function: ValueNetwork | None = None,
        scripted_runs: Mapping[str, list[Run]] | None = None,
    ) -> None:
        """Create the sampler. `scripted_runs` has the runs of each pool that `grpo.scripted_fraction` draws from."""
        self._scripted_runs = scripted_runs or {}
        self._value_function = value_function
        self._recipe = recipe
        self._source = source
        self._render_prompt = PromptRenderer(recipe.prompt)
        self._rounds = list(iter_rounds(recipe.grpo))
        self._round_index: int | None = None
        self._round_candidates: list[PromptCandidate] = []

    def get_candidates(self, step: int, save_adapter: SaveAdapter) -> list[PromptCandidate]:
        """Return the prompts for which an optimizer step samples completions, before dynamic sampling.

        The first call in each round blocks until the round's episodes are in the log.

        Args:
            step: The optimizer step, counted from 0.
            save_adapter: The function that saves the adapter of this step, if the actors need it.

        Raises:
            LogError: Every sampled state is in a step with a timeout.
            SpeedRunError: The actors' process has failed.
        """
        round_index = bisect.bisect_right(self._rounds, step, key=lambda round_: round_.steps.start) - 1
        if round_index != self._round_index:
            self._source.request_runs(self._rounds[round_index : round_index + 2], step, save_adapter)
            self._round_candidates = self._sample_round(round_index)
            self._round_index = round_index
        settings = self._recipe.grpo
        start = sum(map(settings.count_step_prompts, range(self._rounds[round_index].steps.start, step)))
        return self._round_candidates[start : start + settings.count_step_prompts(step)]

    def _sample_round(self, round_index: int) -> list[PromptCandidate]:
        settings = self._recipe.grpo
        round_ = self._rounds[round_index]
        rng = random.Random(derive_seed("draw", self._recipe.seed, round_index))
        mean_oversampling_factor = Fraction(
            sum(map(settings.count_step_prompts, round_.steps)), sum(round_.prompt_counts.values())
        )
        candidates = []
        for pool, prompt_count in round_.prompt_counts.items():
            scripted_count = count_scripted_prompts(self._recipe, prompt_count)
            played_count = prompt_count - scripted_count
            runs = self._source.wait_for_runs(round_, pool)
            kept_count = math.ceil(played_count * mean_oversampling_factor)
            candidates += self._sample_runs(runs, pool, played_count * settings.candidates, kept_count, rng)
            if scripted_count:  # All of these are kept, because a scripted agent's regret is not the adapter's.
                kept_count = math.ceil(scripted_count * mean_oversampling_factor)
                candidates += self._sample_runs(self._scripted_runs[pool], pool, kept_count, kept_count, rng)
        rng.shuffle(candidates)
        return candidates

    def _sample_runs(
        self, runs: list[Run], pool: str, sample_count: int, kept_count: int, rng: random.Random
    ) -> list[PromptCandidate]:
        """Sample `sample_count` states, and return the `kept_count` best-ranked. Too few states are repeated."""
        decisions = sample_decisions(runs, self._recipe.seat, sample_count, rng, include_talk=True)
        candidates = score_candidates(decisions, self._render_prompt, self._value_function)
        if not candidates:
            raise LogError(
                f"a seat timed out in every step that was sampled from the pool {pool}, so there is no state to "
                "train on. Record the log with a longer --deadline."
            )
        rng.shuffle(candidates)  # This breaks ties in the ranking at random.
        ranked_candidates = itertools.cycle(rank_candidates(candidates))
        return list(itertools.islice(ranked_candidates, kept_count))


@contextlib.contextmanager
def open_prompt_sampler(
    recipe: Recipe, directory: RunDirectory, actor_thread_count: int, value_function: ValueNetwork | None
) -> Iterator[PromptSampler]:
    """Open the recipe's finished log, or start the actors' process for the duration of the context.

    This waits until the actors have loaded their model.

    Args:
        recipe: The run's settings.
        directory: The run's directory.
        actor_thread_count: The number of CPU threads of the actors' model.
        value_function: The function by which states are ranked, or None for the planner's rollouts.
    """
    if recipe.log:
        with LogReader(recipe.log) as log:
            yield PromptSampler(recipe, FinishedLogSource(recipe, log), value_function)
        return
    scripted_logs = generate_scripted_logs(recipe, directory)
    environment = get_environment_without_launcher() | {"OMP_NUM_THREADS": str(actor_thread_count)}
    with tempfile.TemporaryDirectory() as temporary_directory, LogReader(directory.log_directory) as log:
        ready_file = Path(temporary_directory, "ready")
        arguments = ["-m", ACTOR_WORKER_MODULE, directory.path, ready_file]
        with start_child_process("the actors' process", arguments, environment) as actor_process:
            _wait_until(ready_file.exists, actor_process)
            runs = log.read_runs()
            scripted_runs = {
                pool: [run for run in runs if run.file.path.name == path.name] for pool, path in scripted_logs.items()
            }
            source = LiveLogSource(recipe, directory, log, actor_process)
            yield PromptSampler(recipe, source, value_function, scripted_runs)
