"""Aggregates the runs of one or more logs into an `Assessment`."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from replay.counterfactual.regret import PRECISE_ROLLOUT_COUNT, compute_regrets
from replay.errors import LogError
from replay.evaluation.accumulator import MetricAccumulator, WorldIndexer, replay_run
from replay.evaluation.baseline_returns import BaselineReturns
from replay.evaluation.collusion import CollusionTracker, describe_pair
from replay.evaluation.external.probes import compute_probe_scores
from replay.evaluation.external.scorers import Scorers, iter_episode_scores, load_scorers
from replay.evaluation.external.usage import UsageByAgent
from replay.evaluation.grouping import OVERALL_POOL, EvaluatedSeat, describe_opponent, iter_evaluated_seats
from replay.evaluation.metrics import collect_samples, compute_result, compute_slices
from replay.evaluation.schema import (
    DEFAULT_REGRET_DECISIONS,
    AblationResult,
    Assessment,
    Comparison,
    Encounter,
    HighRegretDecision,
    ProbeScores,
    Rating,
    Result,
    Slice,
    Trend,
)
from replay.evaluation.social_metrics import compute_encounters, compute_trends
from replay.evaluation.talk_metrics import iter_judged_talk, select_worst_lies
from replay.evaluation.talk_schema import JudgedTalk
from replay.log.abandonment import classify_unfinished_batches
from replay.log.agent_names import build_short_names
from replay.log.annotations import read_annotations
from replay.log.reader import LogPaths, Run, open_runs
from replay.log.study_progress import group_runs_by_study, is_study_complete
from replay.stats.intervals import Interval, compute_clustered_interval
from speedrun.infra.dynamic_import import UserCode
from speedrun.infra.terminal import ProgressCallback
from speedrun.infra.validation import validate_integer

_MAX_HIGH_REGRET_DECISIONS = 10  # per agent
_MAX_AGENTS_FOR_ALL_PAIRS = 16
# Estimating one regret takes about as long as replaying this many episodes.
_WORK_PER_REGRET = 100
_ROUNDING_TOLERANCE = 1e-9

type _AccumulatorsByPool = dict[str, MetricAccumulator]
type _AccumulatorsByAgent = dict[str, _AccumulatorsByPool]


def assess(
    logs: LogPaths,
    *,
    regret: int = DEFAULT_REGRET_DECISIONS,
    replay_limit: int | None = None,
    scorers: Scorers = (),
    progress: ProgressCallback | None = None,
) -> Assessment:
    """Compute the metrics of every agent in existing logs, without calling any agent.

    Args:
        logs: A log file, a directory of log files, or a sequence of these.
        regret: The number of decisions to sample per agent and pool to estimate regret. 0 skips regret.
        replay_limit: The approximate number of episodes to replay, taken from the start of each run, or None for
            all. The mean reward and the regret always cover all episodes.
        scorers: Functions from an episode's rows to a number, or their names as `file.py:name`. Each adds its mean to
            `Result.scores`. The keys of a dict are their names.
        progress: A function that is called with the percentage done and 100.

    Returns:
        The results of each agent in each pool, and the comparisons between the agents.

    Raises:
        LogError: A log cannot be read or replayed, a run is given twice, or there is no finished episode.
        SpeedRunError: `regret` or `replay_limit` is not an integer in its range.
    """
    with open_runs(logs) as runs:
        return assess_runs(runs, regret, replay_limit, progress, scorers)


def assess_runs(
    runs: Sequence[Run],
    regret_decision_count: int,
    replay_limit: int | None,
    progress: ProgressCallback | None,
    scorers: Scorers = (),
) -> Assessment:
    """Compute the assessment of `runs`, whose logs are open. See `assess` for the other parameters and the errors."""
    validate_integer("regret", regret_decision_count, 0, math.inf)
    if replay_limit is not None:
        validate_integer("replay_limit", replay_limit, 1, math.inf)
        replay_limit = int(replay_limit)
    unfinished_batches = classify_unfinished_batches(runs)
    evaluated_seats = list(iter_evaluated_seats(runs, unfinished_batches.abandoning_seats))
    if not evaluated_seats:
        raise LogError("there is no finished episode to assess")
    collusion_tracker = CollusionTracker()
    usage = UsageByAgent()
    accumulators = _accumulate_metrics(
        evaluated_seats,
        collusion_tracker,
        usage,
        load_scorers(scorers),
        int(regret_decision_count),
        replay_limit,
        progress,
    )
    pairs = list(collusion_tracker.iter_pairs())
    for pair in pairs:
        for seat in pair.evaluated_seats:
            if dict(zip(pair.seats, pair.sent_counts, strict=True)).get(seat.seat):
                accumulators[seat.label][seat.pool].talk.collusion_gains.append(pair.gain)
                accumulators[seat.label][seat.pool].talk.collusion_losses.append(pair.loss)

    results: list[Result] = []
    slices: list[Slice] = []
    encounters: list[Encounter] = []
    trends: list[Trend] = []
    judged: list[JudgedTalk] = []
    probe_scores: list[ProbeScores] = []
    high_regret_decisions: list[HighRegretDecision] = []
    for agent, accumulators_by_pool in accumulators.items():
        for row_name, pools in _group_pools(accumulators_by_pool, list(accumulators_by_pool)).items():
            row_accumulators = [accumulators_by_pool[pool] for pool in pools]
            results.append(compute_result(agent, row_name, row_accumulators))
            slices += compute_slices(agent, row_name, row_accumulators)
            judged += iter_judged_talk(agent, row_name, [accumulator.talk for accumulator in row_accumulators])
            if probes := [probe for accumulator in row_accumulators for probe in accumulator.probes]:
                probe_scores.append(compute_probe_scores(agent, row_name, probes))
        for pool, accumulator in accumulators_by_pool.items():
            if accumulator.replayed_episode_count:
                encounters += compute_encounters(agent, pool, accumulator.encounter_totals)
                trends += compute_trends(agent, pool, accumulator.trend_counts, accumulator.replayed_episode_count)
        high_regret_decisions += _find_high_regret_decisions(agent, accumulators_by_pool)

    excused_counts = unfinished_batches.excused_episode_counts
    have_runs_ended = all(run.status == "complete" or (run.end and run.index in excused_counts) for run in runs)
    return Assessment(
        results=results,
        slices=slices,
        comparisons=list(_compare_agents(accumulators)),
        worth=list(_compute_ablation_results(accumulators)),
        ratings=list(_compute_ratings(accumulators)),
        costliest=high_regret_decisions,
        complete=have_runs_ended and all(map(is_study_complete, group_runs_by_study(runs))),
        encounters=encounters,
        trends=trends,
        excused_episodes=sum(excused_counts.values()),
        lies=[
            lie for pools in accumulators.values() for lie in select_worst_lies([item.talk for item in pools.values()])
        ],
        collusion=sorted(map(describe_pair, pairs), key=lambda row: -(row.gain.mean or 0)),
        judged=judged,
        probes=probe_scores,
        usage=list(usage.iter_rows()),
    )


def _accumulate_metrics(
    evaluated_seats: Sequence[EvaluatedSeat],
    collusion_tracker: CollusionTracker,
    usage: UsageByAgent,
    scorers: Mapping[str, UserCode],
    regret_decision_count: int,
    replay_limit: int | None,
    progress: ProgressCallback | None,
) -> _AccumulatorsByAgent:
    """Replay each run once and sample the regrets. Return the accumulators by agent label and pool."""
    runs = {seat.run.index: seat.run for seat in evaluated_seats}
    episode_count = sum(run.finished_episode_count for run in runs.values())
    replay_fraction = replay_limit / episode_count if replay_limit and replay_limit < episode_count else 1
    accumulator_count = len({(seat.label, seat.pool) for seat in evaluated_seats})
    total_work = round(replay_fraction * episode_count) + _WORK_PER_REGRET * regret_decision_count * accumulator_count
    completed_work = 0

    def report_work(work: int) -> None:
        nonlocal completed_work
        completed_work += work
        if progress:
            progress(min(100 * completed_work // max(total_work, 1), 100), 100)

    world_indexer = WorldIndexer()
    baseline_returns = BaselineReturns()
    accumulators: _AccumulatorsByAgent = defaultdict(
        lambda: defaultdict(lambda: MetricAccumulator(world_indexer, baseline_returns))
    )
    short_names = build_short_names(run.header for run in runs.values())
    get_annotations = functools.cache(read_annotations)
    for run_index, seat_group in itertools.groupby(evaluated_seats, lambda seat: seat.run.index):
        run = runs[run_index]
        run_seats = list(seat_group)
        episode_limit = math.ceil(replay_fraction * run.finished_episode_count)
        annotations = get_annotations(run.file.path)
        replayed_run = replay_run(run, annotations, episode_limit, report_work)
        first_world_id = world_indexer.get_or_assign_first_world_id(run)
        collusion_tracker.add_run(run_seats, replayed_run, first_world_id)
        accumulators_by_seat = {seat.seat: accumulators[seat.label][seat.pool] for seat in run_seats}
        for seat in run_seats:
            accumulator = accumulators_by_seat[seat.seat]
            accumulator.add_seat(seat, replayed_run)
            accumulator.scores = {name: accumulator.scores.get(name, []) for name in scorers}
            probes = [probe for probe in annotations.probes.get(run.header.run_id, ()) if probe.seat == seat.seat]
            accumulator.probes += [(first_world_id + probe.episode, probe) for probe in probes]
            usage.add_probes(seat.label, probes, replayed_run.episode_count)
        if scorers:
            scores = iter_episode_scores(
                run, list(accumulators_by_seat), replayed_run.episode_count, scorers, short_names
            )
            for episode, seat_index, name, score in scores:
                accumulators_by_seat[seat_index].scores[name].append((first_world_id + episode, score))
        labels_by_seat = {seat.seat: seat.label for seat in run_seats}
        for seat_index, counter in enumerate(replayed_run.usage):
            name = labels_by_seat.get(seat_index) or describe_opponent(run.header, seat_index, short_names)
            usage.add_seat(name, counter, replayed_run.episode_count)
    for accumulators_by_pool in accumulators.values():
        for accumulator in accumulators_by_pool.values():
            for decision_count in accumulator.accumulate_regrets(regret_decision_count):
                report_work(_WORK_PER_REGRET * decision_count)
    return {agent: _sort_pools(accumulators_by_pool) for agent, accumulators_by_pool in accumulators.items()}


def _sort_pools(accumulators: _AccumulatorsByPool) -> _AccumulatorsByPool:
    """Return `accumulators` in the scenario's order of pools, because a study may play them in a secret order."""

    def get_scenario_index(pool: str) -> int:
        header = accumulators[pool].seats[0].run.header
        return list(header.scenario.pools).index(header.pool)

    return {pool: accumulators[pool] for pool in sorted(accumulators, key=get_scenario_index)}


def _group_pools(accumulators: _AccumulatorsByPool, pools: list[str]) -> dict[str, list[str]]:
    """Return the pools that each row covers, by row name: each of `pools` alone, and then `OVERALL_POOL`.

    The overall row excludes held-out pools, unless there is no other pool.
    """
    ordinary_pools = [pool for pool in pools if not accumulators[pool].is_held_out]
    return {pool: [pool] for pool in pools} | {OVERALL_POOL: ordinary_pools or pools}


def _compute_reward_differences(first: _AccumulatorsByPool, second: _AccumulatorsByPool) -> dict[str, Interval]:
    """Return the mean reward of `first` minus that of `second` in each pool that both played, and overall."""
    shared_pools = [pool for pool in first if pool in second]
    if not shared_pools:
        return {}
    differences = {}
    for row_name, pools in _group_pools(first, shared_pools).items():
        added = collect_samples([first[pool] for pool in pools], "reward")
        subtracted = collect_samples([second[pool] for pool in pools], "reward", -1)
        differences[row_name] = compute_clustered_interval(added + subtracted)
    return differences


def _get_first_seat(accumulators: _AccumulatorsByPool) -> EvaluatedSeat:
    return next(iter(accumulators.values())).seats[0]


def _compare_agents(accumulators: _AccumulatorsByAgent) -> Iterator[Comparison]:
    """Compare all pairs of agents without ablations or, if there are too many, each agent with the first."""
    agents = [agent for agent in accumulators if not _get_first_seat(accumulators[agent]).ablations]
    for other, agent in itertools.combinations(agents, 2):
        if len(agents) <= _MAX_AGENTS_FOR_ALL_PAIRS or other == agents[0]:
            for pool, difference in _compute_reward_differences(accumulators[agent], accumulators[other]).items():
                yield Comparison(agent, other, pool, difference)


def _compute_ablation_results(accumulators: _AccumulatorsByAgent) -> Iterator[AblationResult]:
    for ablated in accumulators.values():
        seat = _get_first_seat(ablated)
        if seat.ablations:
            unablated = accumulators.get(seat.agent, {})
            for pool, reward_loss in _compute_reward_differences(unablated, ablated).items():
                yield AblationResult(seat.agent, " and ".join(seat.ablations), pool, reward_loss)


def _compute_ratings(accumulators: _AccumulatorsByAgent) -> Iterator[Rating]:
    """Yield each tournament's ratings by rank.

    Each reward is taken relative to the heuristic's self-play in the same seat and world, which reduces the variance.
    """
    entrants_by_tournament: dict[str, dict[str, MetricAccumulator]] = defaultdict(dict)
    for agent, accumulators_by_pool in accumulators.items():
        for pool, accumulator in accumulators_by_pool.items():
            if accumulator.build_sample("vs_self_play") is not None:
                entrants_by_tournament[pool][agent] = accumulator
    for tournament, entrants in entrants_by_tournament.items():
        negative_mean = collect_samples(list(entrants.values()), "vs_self_play", -1)
        ratings = {
            agent: compute_clustered_interval(collect_samples([accumulator], "vs_self_play") + negative_mean)
            for agent, accumulator in entrants.items()
        }
        ranking = sorted(ratings.items(), key=lambda item: -item[1].mean)
        for rank, (agent, rating) in enumerate(ranking, start=1):
            yield Rating(rank, agent, tournament, rating)


def _find_high_regret_decisions(agent: str, accumulators: _AccumulatorsByPool) -> list[HighRegretDecision]:
    """Return those of the agent's worst sampled decisions whose regret exceeds two standard errors, worst first.

    Each is estimated again from new rollouts, because the highest of many noisy estimates is biased upward.
    """
    sampled_regrets = [item for accumulator in accumulators.values() for item in accumulator.regrets]
    sampled_regrets.sort(key=lambda item: -item[1].regret)
    decisions = []
    for seat, sampled in sampled_regrets[:_MAX_HIGH_REGRET_DECISIONS]:
        episode = sampled.episode - seat.run.episode_offset
        steps = range(sampled.step, sampled.step + 1)
        (precise,) = compute_regrets(seat.run, episode, seat.seat, steps, PRECISE_ROLLOUT_COUNT)
        if precise.regret > 2 * precise.standard_error + _ROUNDING_TOLERANCE:
            decisions.append(HighRegretDecision(agent, seat.pool, precise))
    return sorted(decisions, key=lambda row: -row.decision.regret)
