"""Replays runs, and collects the samples and counters from which an agent's metrics in one pool are computed."""

import math
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

import numpy as np

from replay.counterfactual.regret import Regret, compute_regret
from replay.counterfactual.talk_regret import compare_forecasts
from replay.evaluation.baseline_returns import BaselineReturns
from replay.evaluation.external.usage import UsageCounter
from replay.evaluation.grouping import EvaluatedSeat, is_tournament
from replay.evaluation.social_metrics import InteractionAccumulator
from replay.evaluation.talk_counts import TalkCounter
from replay.evaluation.talk_metrics import TalkSamples
from replay.log.annotations import Annotations, Probe
from replay.log.reader import Run
from replay.playback.decisions import iter_decisions, sample_logged_states
from replay.playback.forfeits import compute_forfeit_rewards
from replay.playback.replayer import Replayer
from replay.playback.run_summary import COUNTER_NAMES, SeatSummary, SummaryAccumulator
from replay.stats.behavior_counts import BEHAVIOR_COUNTS_DTYPE, count_behavior, create_behavior_counters
from replay.stats.intervals import ClusteredSample
from replay.stats.jackknife import GROUP_COUNT, assign_groups
from speedrun.constants import CONTEXTS, Signal
from speedrun.engine.state import Array
from speedrun.observations.conversation import ConversationBatch

# "vs_self_play" is a tournament entrant's reward minus that of its seat when the heuristic plays every seat.
type SampleName = Literal["reward", "vs_heuristic", "vs_best_baseline", "vs_self_play", "regret"]
# The `by` and the `value` of a `Slice`.
type SliceKey = tuple[str, str]

ALL_STEPS: SliceKey = ("", "")
BEHAVIOR_COUNT_NAMES = BEHAVIOR_COUNTS_DTYPE.names or ()
_WORLD_IDS_PER_SEED = 2**42


def format_card_label(card: str, is_real: bool) -> str:
    """Return a card's name followed by "(real)" or "(rumour)". It is the `value` of a slice by card."""
    return f"{card} ({'real' if is_real else 'rumour'})"


def list_slice_keys(context: str, card: str | None, card_real: bool, locked_out: bool) -> list[SliceKey]:
    """Return the keys of all slices that contain a step with these properties."""
    card_label = "none" if card is None else format_card_label(card, card_real)
    return [ALL_STEPS, ("context", context), ("card", card_label), ("locked_out", "yes" if locked_out else "no")]


class ReplayedRun(NamedTuple):
    """The counters of a run's first episodes, and the total rewards of all its finished episodes.

    Attributes:
        episode_count: The number of episodes that were replayed.
        behavior_counts: The counters of `create_behavior_counters`.
        seat_summaries: Each seat's summary, with its counts of unplayable moves and LLM tokens.
        interactions: The counts of reciprocity, punishment and exploitation.
        total_rewards: The rewards of all finished episodes, replayed or not, with shape [episode, seat].
        talk: The counts of the talk, or None in a scenario without talk.
        usage: The usage of each seat.
    """

    episode_count: int
    behavior_counts: Array
    seat_summaries: list[SeatSummary]
    interactions: InteractionAccumulator
    total_rewards: Array
    talk: TalkCounter | None
    usage: list[UsageCounter]


def replay_run(
    run: Run, annotations: Annotations, episode_limit: int, report_episodes: Callable[[int], None]
) -> ReplayedRun:
    """Replay the finished batches of `run` until at least `episode_limit` episodes have been counted.

    `annotations` are those of its log file. `report_episodes` is called after each batch with its number of episodes.
    """
    summary_accumulator = SummaryAccumulator(len(run.header.seats))
    behavior_counts = create_behavior_counters(run.parameters_array, GROUP_COUNT)
    interactions = InteractionAccumulator(run.header)
    talk_counter = TalkCounter(run, annotations) if run.header.scenario.talk else None
    usage = [UsageCounter() for _ in run.header.seats]
    for batch in run.iter_finished_batches():
        replayer = Replayer.from_batch(batch)
        groups = assign_groups(run.header.seed, run.header.get_world_range(batch.episode_range))
        interactions.start_batch(replayer.seat_profiles, groups)
        previous_signals = np.full(replayer.seat_profiles.shape, Signal.NONE.value)
        for step in replayer.iter_steps(batch, check_end=True):
            if talk_counter and isinstance(replayer.episodes, ConversationBatch):
                talk_counter.count_step(replayer.episodes, step)
            outcomes = step.resolve()
            summary_accumulator.add_step(outcomes, step.event.answers, step.event.talk)
            count_behavior(
                run.parameters_array, replayer.episodes.state, outcomes, previous_signals, groups, behavior_counts
            )
            for seat, counter in enumerate(usage):
                counter.add_step(step.event, seat)
            interactions.add_step(step.event.step, outcomes)
        if talk_counter:
            talk_counter.end_batch()
        interactions.end_batch(replayer.episodes.total_rewards)
        summary_accumulator.end_episodes(replayer.episodes.total_rewards)
        report_episodes(len(batch.episode_range))
        if summary_accumulator.episode_count >= episode_limit:
            break
    return ReplayedRun(
        episode_count=summary_accumulator.episode_count,
        behavior_counts=behavior_counts,
        seat_summaries=summary_accumulator.build_summary(run.header, run.status).seats,
        interactions=interactions,
        total_rewards=run.read_total_rewards(),
        talk=talk_counter,
        usage=usage,
    )


class WorldIndexer:
    """Assigns each world one integer ID, which is the same in all runs that play it."""

    def __init__(self) -> None:
        self._seed_indices: dict[tuple[str, str], int] = {}

    def get_or_assign_first_world_id(self, run: Run) -> int:
        """Return the ID of the world of the run's first episode. The later episodes have consecutive IDs."""
        seed_index = self._seed_indices.setdefault((run.header.seed, run.header.split), len(self._seed_indices))
        return seed_index * _WORLD_IDS_PER_SEED + run.header.first_world


class MetricAccumulator:
    """The samples and counters of one agent in one pool, over any number of runs.

    Attributes:
        seats: The seats that were added.
        replayed_episode_count: The number of replayed episodes, which the counters cover.
        abandoned_episode_count: The number of forfeited episodes.
        best_baseline: The strongest baseline in the pool, or None if baselines cannot play these opponents.
        summary_counts: The counts of unplayable moves and LLM tokens, by the names in `COUNTER_NAMES`.
        behavior_counts: The counts of each slice, indexed by [name in `BEHAVIOR_COUNT_NAMES`, group].
        note_counts: For each card name and sign of the card's effect, an array whose rows are for a rumour and a real
            card. Its columns count the steps with a private note, and those of them spent at the card's location.
            Its last axis is the group.
        regrets: The sampled decisions, each with its seat.
        trend_counts: The sum of the runs' `InteractionAccumulator.trend_counts`.
        encounter_totals: The sum of the seats' `InteractionAccumulator.encounter_totals`.
        talk: The samples of the talk measures.
        usage: The usage of its replies.
        probes: Its belief probes, each with the ID of its world.
        scores: For each of the user's scorers, the ID of the world and the score of each scored episode.
    """

    def __init__(self, world_indexer: WorldIndexer, baseline_returns: BaselineReturns) -> None:
        self.seats: list[EvaluatedSeat] = []
        self.replayed_episode_count = 0
        self.abandoned_episode_count = 0
        self.best_baseline: str | None = None
        self.summary_counts: Counter[str] = Counter()
        self.behavior_counts: dict[SliceKey, Array] = defaultdict(
            lambda: np.zeros((len(BEHAVIOR_COUNT_NAMES), GROUP_COUNT))
        )
        self.note_counts: dict[tuple[str, float], Array] = defaultdict(lambda: np.zeros((2, 2, GROUP_COUNT)))
        self.regrets: list[tuple[EvaluatedSeat, Regret]] = []
        # These start as scalars, and take their shapes from the first run by broadcasting.
        self.trend_counts: Array = np.zeros(())
        self.encounter_totals: Array = np.zeros(())
        self.talk = TalkSamples()
        self.usage = UsageCounter()
        self.probes: list[tuple[int, Probe]] = []
        self.scores: dict[str, list[tuple[int, float]]] = {}
        self._world_indexer = world_indexer
        self._baseline_returns = baseline_returns
        self._sample_parts: dict[SampleName, list[ClusteredSample]] = defaultdict(list)

    @property
    def is_held_out(self) -> bool:
        """Whether the pool contains held-out opponents."""
        return self.seats[0].run.header.has_held_out_pool

    def build_sample(self, name: SampleName) -> ClusteredSample | None:
        """Return all values of the sample `name` with their worlds, or None if it was not collected."""
        if name not in self._sample_parts:
            return None
        parts = self._sample_parts[name]
        world_ids = np.concatenate([part.world_ids for part in parts])
        return ClusteredSample(world_ids, np.concatenate([part.values for part in parts]))

    def add_seat(self, evaluated_seat: EvaluatedSeat, replayed_run: ReplayedRun) -> None:
        """Add a seat's counters, rewards and forfeits. `replayed_run` is the replay of its run."""
        seat = evaluated_seat.seat
        replayed_count = replayed_run.episode_count
        self.seats.append(evaluated_seat)
        self.replayed_episode_count += replayed_count
        self.trend_counts = self.trend_counts + replayed_run.interactions.trend_counts
        self.encounter_totals = self.encounter_totals + replayed_run.interactions.encounter_totals[seat]
        self.summary_counts.update({name: getattr(replayed_run.seat_summaries[seat], name) for name in COUNTER_NAMES})
        self.usage.merge(replayed_run.usage[seat])
        self._add_behavior_counts(evaluated_seat, replayed_run.behavior_counts[seat])
        if replayed_count:
            self._add_rewards(evaluated_seat, replayed_run.total_rewards[:, seat], range(replayed_count))
            if replayed_run.talk:
                first_world_id = self._world_indexer.get_or_assign_first_world_id(evaluated_seat.run)
                self.talk.add_seat(replayed_run.talk, seat, first_world_id, evaluated_seat.label, evaluated_seat.pool)
        if evaluated_seat.has_abandoned:
            self._add_forfeits(evaluated_seat, replayed_count)

    def accumulate_regrets(self, decision_count: int) -> Iterator[int]:
        """Estimate the regrets of up to `decision_count` random decisions of the seats that were added.

        Yields:
            After each episode, the number of decisions that were sampled from it, for progress reporting.
        """
        runs = [evaluated_seat.run for evaluated_seat in self.seats]
        for run_index, batch, episode, turns in sample_logged_states(runs, decision_count, random.Random(0)):
            evaluated_seat = self.seats[run_index]
            world_id = self._world_indexer.get_or_assign_first_world_id(evaluated_seat.run) + episode
            for decision in iter_decisions(batch, episode, evaluated_seat.seat, {turn.step for turn in turns}):
                regret = compute_regret(decision)
                if regret is not None:
                    self.regrets.append((evaluated_seat, regret))
                    part = ClusteredSample(np.array([world_id]), np.array([regret.regret]))
                    self._sample_parts["regret"].append(part)
                    if regret.turns:
                        self.talk.add_decision(world_id, regret, compare_forecasts(decision))
            yield len(turns)

    def _add_forfeits(self, evaluated_seat: EvaluatedSeat, replayed_count: int) -> None:
        rewards = compute_forfeit_rewards(evaluated_seat.run)[:, evaluated_seat.seat]
        finished_count = evaluated_seat.run.finished_episode_count
        self.abandoned_episode_count += len(rewards)
        # Under a replay limit, the same fraction of forfeits as of finished episodes is compared with the baselines.
        paired_count = math.ceil(len(rewards) * replayed_count / finished_count) if finished_count else len(rewards)
        self._add_rewards(evaluated_seat, rewards, range(finished_count, finished_count + paired_count))

    def _add_rewards(self, evaluated_seat: EvaluatedSeat, rewards: Array, paired_episodes: range) -> None:
        """Add consecutive episodes' `rewards`. They start with `paired_episodes`, which are compared with baselines."""
        first_world_id = self._world_indexer.get_or_assign_first_world_id(evaluated_seat.run) + paired_episodes.start
        world_ids = first_world_id + np.arange(len(rewards))
        self._sample_parts["reward"].append(ClusteredSample(world_ids, rewards))
        paired_count = len(paired_episodes)
        for name, baseline_rewards in self._simulate_baselines(evaluated_seat, paired_episodes).items():
            differences = rewards[:paired_count] - baseline_rewards
            self._sample_parts[name].append(ClusteredSample(world_ids[:paired_count], differences))

    def _simulate_baselines(self, evaluated_seat: EvaluatedSeat, episodes: range) -> dict[SampleName, Array]:
        """Return the baseline returns that apply to the seat in `episodes`, by the name of the difference."""
        header = evaluated_seat.run.header
        seat = evaluated_seat.seat
        baselines = self._baseline_returns
        if evaluated_seat.is_rated:
            return {"vs_self_play": baselines.compute_self_play_returns(header, seat, len(episodes))}
        if is_tournament(header) or header.has_unscripted_opponent(seat):
            return {}
        if self.best_baseline is None:
            self.best_baseline = baselines.select_best_baseline(header, seat)
        return {
            "vs_heuristic": baselines.compute_returns(header, seat, "heuristic", len(episodes), episodes.start),
            "vs_best_baseline": baselines.compute_returns(
                header, seat, self.best_baseline, len(episodes), episodes.start
            ),
        }

    def _add_behavior_counts(self, evaluated_seat: EvaluatedSeat, seat_counts: Array) -> None:
        """Add `seat_counts`, with shape [context, card, card is real, locked out, group], to the slices and notes."""
        cards = evaluated_seat.run.header.scenario.cards
        for context, card, card_real, locked_out in np.argwhere(seat_counts["steps"].any(axis=-1)).tolist():
            counts = seat_counts[context, card, card_real, locked_out]
            card_name = cards.get_card_name(card)
            for key in list_slice_keys(CONTEXTS[context], card_name, bool(card_real), bool(locked_out)):
                self.behavior_counts[key] += counts.view((np.float64, len(BEHAVIOR_COUNT_NAMES))).T
            if card_name:
                effect_sign = np.sign(cards.deck[card_name].factor - 1)
                self.note_counts[card_name, effect_sign][card_real] += counts["noted"], counts["at_card"]
