"""Plays a frozen suite, and writes a result file that can be checked against its log."""

import hashlib
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from msgspec import Struct

from actors.agents.conditions import normalize_agent
from actors.agents.loader import load_model_once
from actors.agents.spec import POOL, REMOTE
from actors.api import simulate
from actors.config import AgentSource, ModelOptions
from replay.errors import LogError
from replay.evaluation.assessor import assess_runs
from replay.evaluation.schema import Result
from replay.log.agent_names import build_public_settings, shorten_names
from replay.log.reader import LogReader, Run
from replay.playback.scripted_seats import verify_scripted_seats
from replay.playback.verification import verify
from replay.stats.intervals import ClusteredSample, Interval, compute_clustered_interval, weight_equally
from replay.tabular.file_export import write_output_atomically
from speedrun.errors import AgentError, SpeedRunError
from speedrun.infra.terminal import ProgressCallback
from speedrun.suite.parts import LATEST_SUITE, SUITE_POOL, SuitePart, get_suite

DEFAULT_BENCH_LOG = "bench.db"
DEFAULT_BENCH_RESULT = "bench.json"
_RELATIVE_TOLERANCE = 1e-9


class ScenarioScore(Struct, frozen=True):
    """An agent's result in one scenario of a suite.

    Attributes:
        scenario: The scenario's name.
        score: The mean reward per step.
        reward: The mean reward per episode.
        vs_best_baseline: That reward minus the best scripted baseline's in the same worlds.
        episode_rewards: The reward in each world.
        unplayable_rate: The fraction of its moves that could not be played.
        prompt_tokens: The total number of LLM tokens in prompts.
        completion_tokens: The total number of LLM tokens in completions.
        cost: The total cost, or None if the agent has no prices.
    """

    scenario: str
    score: float
    reward: Interval
    vs_best_baseline: Interval | None
    episode_rewards: list[float]
    unplayable_rate: float
    prompt_tokens: int
    completion_tokens: int
    cost: float | None


class BenchResult(Struct, frozen=True):
    """The content of a result file. Every field is computed from the log.

    Attributes:
        suite: The suite's version.
        agent: The agent's name.
        settings: Its logged settings.
        score: The mean of the scenarios' scores.
        scenarios: The result in each scenario.
        requests: The number of talk turns and moves that the agent answered.
        log_digest: A hash of the checksums that chain the log's events.
    """

    suite: int
    agent: str
    settings: dict[str, Any]
    score: Interval
    scenarios: list[ScenarioScore]
    requests: int
    log_digest: str


def bench(
    agent: AgentSource,
    *,
    out: str | os.PathLike[str] = DEFAULT_BENCH_RESULT,
    log: str | os.PathLike[str] = DEFAULT_BENCH_LOG,
    suite: int = LATEST_SUITE,
    resume: bool = False,
    model: ModelOptions | None = None,
    on_start: Callable[[int], object] | None = None,
    progress: ProgressCallback | None = None,
) -> BenchResult:
    """Play a frozen suite, in which `agent` meets the held-out opponents of every built-in scenario.

    Args:
        agent: The agent in seat 0, in any form that `simulate` accepts except `remote`.
        out: The result file to write, as JSON.
        log: The log, which holds this suite and nothing else.
        suite: The suite's version.
        resume: Whether to continue the suite in `log`.
        model: The options of a language model agent; see `ModelOptions`.
        on_start: A function that is called before any request, with the number of those that are left.
        progress: A function that is called with the number of logged steps and the total number of steps.

    Returns:
        The content of the result file.

    Raises:
        SpeedRunError: `log` has runs and `resume` is false, it has other runs than the suite's, or a run failed with
            one of the errors of `simulate`.
    """
    parts = get_suite(suite)
    agent = normalize_agent(agent)
    if agent in (POOL, REMOTE):
        raise AgentError(f"{agent!r} cannot play the suite, whose worlds are public; name an agent on this machine")
    log_path = Path(log).expanduser().absolute()
    played_counts = _count_played_steps(log_path, parts, resume=resume)
    scenarios = [part.load_scenario() for part in parts]
    step_counts = [part.episodes * scenario.steps for part, scenario in zip(parts, scenarios, strict=True)]
    with write_output_atomically(Path(out).expanduser().absolute(), [log_path]) as temporary_path:
        if on_start:
            played_requests = (count * scenarios[index].turns_per_step for index, count in enumerate(played_counts))
            on_start(sum(part.count_requests() for part in parts) - sum(played_requests))
        agent = load_model_once(agent, model or {})
        # The last logged run is resumed even if it is complete, which checks that it has the same agent.
        for index in range(max(len(played_counts) - 1, 0), len(parts)):

            def report_progress(step_count: int, _: int, offset: int = sum(step_counts[:index])) -> None:
                if progress:
                    progress(offset + step_count, sum(step_counts))

            part = parts[index]
            simulate(
                agent,
                scenario=part.scenario_name,
                pool=SUITE_POOL,
                seed=part.seed,
                split="test",
                episodes=part.episodes,
                log=log_path,
                resume=index < len(played_counts),
                progress=report_progress,
            )
        result = compute_bench_result(log_path, suite)
        temporary_path.write_bytes(msgspec.json.format(msgspec.json.encode(result)) + b"\n")
    return result


def check_bench(result_file: str | os.PathLike[str], log: str | os.PathLike[str] = DEFAULT_BENCH_LOG) -> BenchResult:
    """Replay the log of a result file, and check that it is the whole suite and gives that result.

    This proves that the logged replies earn the score against the suite's opponents, but not who wrote them.

    Args:
        result_file: A file that `bench` has written.
        log: Its log.

    Returns:
        The content of the result file.

    Raises:
        SpeedRunError: A file cannot be read, the log does not replay or is not the suite, or a value differs.
    """
    try:
        claimed = msgspec.json.decode(Path(result_file).expanduser().read_text("utf-8-sig"), type=BenchResult)
    except (OSError, ValueError) as error:
        raise SpeedRunError(f"{result_file} is not a result of speedrun bench: {error}") from None
    actual = compute_bench_result(Path(log).expanduser(), claimed.suite)
    if (key := _find_difference(msgspec.to_builtins(claimed), msgspec.to_builtins(actual))) is not None:
        raise SpeedRunError(f"{result_file} differs from the replay of {log} in {key.removeprefix('.')}")
    return claimed


def _find_difference(claimed: Any, actual: Any) -> str | None:
    """Return the path of the first value that differs by more than rounding, or None."""
    if isinstance(claimed, list) and isinstance(actual, list):
        claimed, actual = dict(enumerate(claimed)), dict(enumerate(actual))
    if isinstance(claimed, dict) and isinstance(actual, dict) and claimed.keys() == actual.keys():
        paths = ((key, _find_difference(claimed[key], actual[key])) for key in claimed)
        return next((f".{key}{path}" for key, path in paths if path is not None), None)
    if isinstance(claimed, float) and isinstance(actual, float):
        return None if abs(claimed - actual) <= _RELATIVE_TOLERANCE * max(abs(actual), 1) else ""
    return None if claimed == actual else ""


def _count_played_steps(log_path: Path, parts: Sequence[SuitePart], *, resume: bool) -> list[int]:
    """Return the number of logged steps of each part that has a run in the log."""
    if not log_path.exists():
        return []
    with LogReader(log_path) as log:
        runs = log.read_runs()
        if runs and not resume:
            raise LogError(f"{log_path} already has runs; continue them with --resume, or choose another --log")
        _check_runs(runs, parts, log_path)
        step_counts = []
        for run in runs:
            step_count = run.finished_episode_count * run.header.scenario.steps
            if run.find_batch_start(run.header.episodes) == run.finished_episode_count:
                batch = run.read_batch(run.finished_episode_count)
                step_count += len(batch.episode_range) * len(batch.steps)
            step_counts.append(step_count)
        return step_counts


def _check_runs(runs: Sequence[Run], parts: Sequence[SuitePart], log_path: Path) -> None:
    """Raise `LogError` unless `runs` are the first parts of the suite, played by one agent."""
    if len(runs) > len(parts):
        raise LogError(f"{log_path} has {len(runs)} runs, but the suite has {len(parts)}")
    for run, part in zip(runs, parts, strict=False):
        header = run.header
        expected = (part.load_scenario(), SUITE_POOL, str(part.seed), "test", part.episodes, 0, None)
        actual = (
            header.scenario,
            header.pool,
            header.seed,
            header.split,
            header.episodes,
            header.first_world,
            header.forked_from,
        )
        if actual != expected or any(assignment.kind is not None for assignment in header.seats[1:]):
            raise LogError(f"run {run.index} of {log_path} is not the suite's part {part.scenario_name}")
        if run.seat_history != [runs[0].header.seats[:1] + header.seats[1:]]:
            raise LogError(f"run {run.index} of {log_path} was played by another agent, settings or code than run 0")


def compute_bench_result(log_path: Path, suite: int) -> BenchResult:
    """Verify the log of a complete suite, including its opponents' moves, and return its result."""
    parts = get_suite(suite)
    verify(log_path)
    with LogReader(log_path) as log:
        runs = log.read_runs()
        _check_runs(runs, parts, log_path)
        if len(runs) < len(parts) or any(run.status != "complete" for run in runs):
            raise LogError(f"{log_path} does not hold the complete suite; continue it with speedrun bench --resume")
        scores = []
        samples = []
        for index, (run, part) in enumerate(zip(runs, parts, strict=True)):
            verify_scripted_seats(run)
            rewards = run.read_total_rewards()[:, 0]
            samples.append(
                ClusteredSample(index * 2**32 + np.arange(len(rewards)), rewards / run.header.scenario.steps)
            )
            result = assess_runs([run], 0, None, None).results[0]
            scores.append(_build_score(part, result, rewards.tolist(), float(samples[-1].values.mean())))
        checksums = runs[0].file.query("SELECT checksum FROM events ORDER BY seq")
    assignment = runs[0].header.seats[0]
    return BenchResult(
        suite=suite,
        agent=shorten_names([assignment.agent])[assignment.agent],
        settings=build_public_settings(assignment),
        score=compute_clustered_interval(weight_equally(samples)),
        scenarios=scores,
        requests=sum(part.count_requests() for part in parts),
        log_digest=hashlib.sha256(b"".join(checksum for (checksum,) in checksums)).hexdigest(),
    )


def _build_score(part: SuitePart, result: Result, episode_rewards: list[float], score: float) -> ScenarioScore:
    rates = (result.invalid_rate, result.refused_rate, result.cut_off_rate, result.locked_out_rate, result.timeout_rate)
    return ScenarioScore(
        scenario=part.scenario_name,
        score=score,
        reward=Interval(result.mean, result.ci_low, result.ci_high),
        vs_best_baseline=result.vs_best_baseline,
        episode_rewards=episode_rewards,
        unplayable_rate=sum(rate or 0.0 for rate in rates),
        prompt_tokens=result.prompt_tokens,
        completion_tokens=result.completion_tokens,
        cost=result.cost,
    )
