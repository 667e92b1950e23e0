"""Accumulates the summary of a run in constant memory. Only finished episodes and forfeits are counted."""

from collections.abc import Mapping, Sequence

import numpy as np
from msgspec import Struct

from replay.log.agent_names import ShortNames, build_short_names
from replay.log.events import RunStarted
from replay.stats.intervals import Interval, compute_interval, compute_standard_error, format_interval
from speedrun.actions.action import Completion
from speedrun.constants import ActionError
from speedrun.engine.answers import Answer
from speedrun.engine.state import Array

# The columns of `SummaryAccumulator.counts`, which are also the last fields of `SeatSummary`.
COUNTER_NAMES = ("timeouts", "locked_out", "cut_off", "refused", "invalid", "prompt_tokens", "completion_tokens")
_TIMEOUTS, _LOCKED_OUT, _CUT_OFF, _REFUSED, _INVALID, _PROMPT_TOKENS, _COMPLETION_TOKENS = range(len(COUNTER_NAMES))
# The value of the export's `unplayable` column for a refusal.
REFUSED_REASON = "refused"
REFUSAL_FINISH_REASONS = ("refusal", "content_filter")


def is_refused(completion: Completion | None, action_error: int) -> bool:
    """Return whether a model's refusal or a content filter ended `completion`, and it contains no valid action."""
    return (
        completion is not None
        and completion.finish_reason in REFUSAL_FINISH_REASONS
        and action_error >= ActionError.NO_ACTION
    )


class SeatSummary(Struct, frozen=True):
    """The results of one seat in a run.

    Each unplayable move is counted in exactly one of `timeouts`, `locked_out`, `cut_off`, `refused` and `invalid`.

    Attributes:
        agent: The agent's name, without absolute paths.
        mean_reward: The mean total reward per episode, including forfeits, or None without any episode.
        standard_error: The standard error of `mean_reward`, or None with fewer than two episodes.
        ci_low: The lower bound of the 95% confidence interval of `mean_reward`, or None with fewer than two episodes.
        ci_high: The upper bound of that interval.
        abandoned_episodes: The number of episodes that were scored as forfeits.
        timeouts: The number of missed deadlines.
        locked_out: The number of moves to a location from which the seat was locked out.
        cut_off: The number of replies that reached the LLM token limit without a valid action.
        refused: The number of replies that a refusal or a content filter ended without a valid action.
        invalid: The number of other replies without a valid action.
        prompt_tokens: The total number of LLM tokens in the prompts, as reported by the agent.
        completion_tokens: The total number of LLM tokens in the replies, as reported by the agent.
    """

    agent: str
    mean_reward: float | None
    standard_error: float | None
    ci_low: float | None
    ci_high: float | None
    abandoned_episodes: int
    timeouts: int
    locked_out: int
    cut_off: int
    refused: int
    invalid: int
    prompt_tokens: int
    completion_tokens: int

    def format_reward(self) -> str:
        """Return the mean reward with its labeled confidence interval, or "-" without any episode."""
        if self.mean_reward is None:
            return "-"
        return format_interval(Interval(self.mean_reward, self.ci_low, self.ci_high), with_label=True)


class Summary(Struct, frozen=True):
    """The results of one run.

    Attributes:
        run_id: The run's unique identifier.
        status: "complete", "interrupted", "failed", or "no end" for a run that is in progress or was killed.
        pool: The name of the opponent pool.
        split: The split from which the worlds were sampled.
        episodes: The number of finished episodes.
        steps: The total number of steps in the finished episodes.
        mean_reward: The `mean_reward` of seat 0.
        seats: The results of each seat, in seat order.
    """

    run_id: str
    status: str
    pool: str
    split: str
    episodes: int
    steps: int
    mean_reward: float | None
    seats: list[SeatSummary]

    def lines(self) -> list[str]:
        """Format the summary as text.

        Returns:
            One line for the run, and one for each seat that has a mean reward, with its nonzero counters.
        """
        lines = [f"run {self.run_id} ({self.status}): {self.episodes:,} episodes, pool {self.pool}"]
        for index, seat in enumerate(self.seats):
            if seat.mean_reward is None:
                continue
            line = f"  seat {index} {seat.agent}: mean reward {seat.format_reward()}"
            for name in ("abandoned_episodes", *COUNTER_NAMES):
                if count := getattr(seat, name):
                    line += f", {name.replace('_', ' ')} {count:,}"
            lines.append(line)
        return lines


class SummaryAccumulator:
    """Accumulates the rewards and counters of a run, one batch at a time.

    Attributes:
        episode_count: The number of finished episodes.
        counts: The counters of the finished episodes, with shape [seat, counter] in the order of `COUNTER_NAMES`.
    """

    def __init__(self, seat_count: int) -> None:
        self.episode_count = 0
        self.counts = np.zeros((seat_count, len(COUNTER_NAMES)), np.int64)
        self._unfinished_counts = self.counts.copy()
        # The second axis has the sum of the total rewards and the sum of their squares.
        self._reward_sums = np.zeros((1, 2, seat_count))

    def add_step(
        self, outcomes: Array, answers: Sequence[Answer | None], talk: Sequence[Sequence[Answer | None]] = ()
    ) -> None:
        """Count the unplayable moves and LLM tokens of one step of the current batch. `talk` has its rounds."""
        for turns in talk:
            for seat, turn in enumerate(turns):
                if turn and turn.texts:
                    self._add_token_counts(seat, turn.texts)
        action_errors = outcomes["fault"]
        if np.count_nonzero(action_errors):
            for seat, counts in enumerate(self._unfinished_counts):
                counts_by_error = np.bincount(action_errors[:, seat], minlength=len(ActionError))
                counts[_TIMEOUTS] += counts_by_error[ActionError.TIMEOUT]
                counts[_LOCKED_OUT] += counts_by_error[ActionError.LOCKED_OUT]
                counts[_INVALID] += counts_by_error[ActionError.NO_ACTION :].sum()
        for seat, answer in enumerate(answers):
            if answer and answer.texts:
                self._add_completions(seat, answer.texts, action_errors[:, seat])

    def _add_token_counts(self, seat: int, completions: Sequence[Completion | None]) -> None:
        counts = self._unfinished_counts[seat]
        counts[_PROMPT_TOKENS] += sum(completion.prompt_tokens or 0 for completion in completions if completion)
        counts[_COMPLETION_TOKENS] += sum(completion.completion_tokens or 0 for completion in completions if completion)

    def _add_completions(self, seat: int, completions: Sequence[Completion | None], action_errors: Array) -> None:
        """Count LLM tokens, and move truncated and refused replies from the `invalid` counter to their own."""
        self._add_token_counts(seat, completions)
        counts = self._unfinished_counts[seat]
        truncated_count = refused_count = 0
        for row in np.flatnonzero(action_errors >= ActionError.NO_ACTION).tolist():
            completion = completions[row]
            if completion and completion.finish_reason == "length":
                truncated_count += 1
            elif is_refused(completion, action_errors[row]):
                refused_count += 1
        counts[_CUT_OFF] += truncated_count
        counts[_REFUSED] += refused_count
        counts[_INVALID] -= truncated_count + refused_count

    def end_episodes(self, total_rewards: Array) -> None:
        """Finish the current batch, whose `total_rewards` have shape [episode, seat]."""
        self.episode_count += len(total_rewards)
        # A cumulative sum adds the episodes sequentially, so the batch size does not affect the rounding.
        terms = np.stack([total_rewards, total_rewards**2], axis=1)
        self._reward_sums = np.concatenate([self._reward_sums, terms]).cumsum(axis=0)[-1:]
        self.counts += self._unfinished_counts
        self._unfinished_counts[:] = 0

    def add_finished_episodes(self, total_rewards: Array, counts: Sequence[Sequence[int]]) -> None:
        """Add episodes whose `counts` come from another accumulator."""
        self.counts += counts
        self.end_episodes(total_rewards)

    def count_llm_tokens(self) -> list[int]:
        """Return each seat's sum of prompt and completion tokens, including those of unfinished episodes."""
        token_counts = (self.counts + self._unfinished_counts)[:, _PROMPT_TOKENS:]
        return list(token_counts.sum(axis=1).tolist())

    def build_summary(
        self,
        header: RunStarted,
        status: str,
        names: ShortNames | None = None,
        forfeits: Mapping[int, Array] | None = None,
    ) -> Summary:
        """Build the summary of the finished episodes.

        Args:
            header: The run's header.
            status: The run's status.
            names: The short agent names. By default they are computed from this run only.
            forfeits: The total rewards of the abandoned episodes of each seat that has any.
        """
        names = names or build_short_names([header])
        forfeit_rewards = {seat: rewards.tolist() for seat, rewards in (forfeits or {}).items()}
        seats = [
            self._summarize_seat(seat, names[assignment.agent], forfeit_rewards.get(seat, []))
            for seat, assignment in enumerate(header.seats)
        ]
        return Summary(
            run_id=header.run_id,
            status=status,
            pool=header.pool,
            split=header.split,
            episodes=self.episode_count,
            steps=self.episode_count * header.scenario.steps,
            mean_reward=seats[0].mean_reward,
            seats=seats,
        )

    def _summarize_seat(self, seat: int, agent: str, forfeit_rewards: list[float]) -> SeatSummary:
        total, total_of_squares = self._reward_sums[0, :, seat].tolist()
        total += sum(forfeit_rewards)
        total_of_squares += sum(reward**2 for reward in forfeit_rewards)
        episode_count = self.episode_count + len(forfeit_rewards)
        mean = total / episode_count if episode_count else None
        standard_error = compute_standard_error(total, total_of_squares, episode_count)
        interval = compute_interval(mean or 0.0, standard_error, episode_count)
        counts = self.counts[seat].tolist()
        return SeatSummary(
            agent, mean, standard_error, interval.ci_low, interval.ci_high, len(forfeit_rewards), *counts
        )
