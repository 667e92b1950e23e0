"""Totals the LLM tokens, the latency and the cost of each agent's replies, including those of opponents."""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from replay.evaluation.schema import Usage
from replay.log.annotations import Probe
from replay.log.events import StepPlayed
from replay.tabular.reply_columns import sum_known_values
from speedrun.actions.action import Completion

_SUMMED_FIELDS = ("prompt_tokens", "cached_tokens", "completion_tokens", "reasoning_tokens", "cost")


class UsageCounter:
    """The usage of the replies that report any.

    Attributes:
        reply_count: The number of those replies.
        totals: The sum of each numeric field of `Completion` except the latency, or None if no reply has it.
        latencies: The latency of each reply that has one.
    """

    def __init__(self) -> None:
        self.reply_count = 0
        self.totals: dict[str, Any] = dict.fromkeys(_SUMMED_FIELDS)
        self.latencies = array("f")

    def add_step(self, step: StepPlayed, seat: int) -> None:
        """Count the replies of `seat` in every turn of `step`."""
        for answers in step.turns:
            if (answer := answers[seat]) and answer.texts:
                self.add_completions(filter(None, answer.texts))

    def add_completions(self, completions: Iterable[Completion]) -> None:
        """Count those of `completions` that report any usage."""
        counted = [
            item
            for item in completions
            if (item.prompt_tokens, item.completion_tokens, item.latency, item.cost) != (None,) * 4
        ]
        self.reply_count += len(counted)
        self.latencies.extend(item.latency for item in counted if item.latency is not None)
        for name, total in self.totals.items():
            self.totals[name] = sum_known_values([total, *(getattr(item, name) for item in counted)])

    def merge(self, other: UsageCounter) -> None:
        """Add the replies of `other`."""
        self.reply_count += other.reply_count
        self.latencies += other.latencies
        self.totals = {name: sum_known_values([total, other.totals[name]]) for name, total in self.totals.items()}

    def compute_mean_latency(self) -> float | None:
        """Return the mean number of seconds per reply, or None if no reply has a latency."""
        return float(np.mean(self.latencies, dtype=float)) if self.latencies else None


class UsageByAgent:
    """The usage of every agent in an assessment."""

    def __init__(self) -> None:
        self._counters: dict[str, UsageCounter] = defaultdict(UsageCounter)
        self._episode_counts: dict[str, int] = defaultdict(int)

    def add_seat(self, agent: str, counter: UsageCounter, episode_count: int) -> None:
        """Add the usage of one seat in `episode_count` episodes under the name `agent`."""
        if counter.reply_count:
            self._counters[agent].merge(counter)
            self._episode_counts[agent] += episode_count

    def add_probes(self, agent: str, probes: Iterable[Probe], episode_count: int) -> None:
        """Add the usage of the belief probes of one seat, in a row of their own."""
        counter = UsageCounter()
        counter.add_completions(probe.reply for probe in probes)
        self.add_seat(f"{agent}, probes", counter, episode_count)

    def iter_rows(self) -> Iterator[Usage]:
        """Yield the row of each agent that has reported any usage."""
        for agent, counter in self._counters.items():
            yield Usage(
                agent=agent,
                episodes=self._episode_counts[agent],
                replies=counter.reply_count,
                **counter.totals,
                latency=counter.compute_mean_latency(),
                latency_p95=float(np.quantile(counter.latencies, 0.95)) if counter.latencies else None,
            )
