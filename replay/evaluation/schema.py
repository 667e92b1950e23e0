"""Defines `Assessment` and its row types. The field names are JSON keys and data-frame columns."""

from typing import Annotated

from msgspec import Meta, Struct

from replay.counterfactual.regret import Regret
from replay.evaluation.talk_schema import Collusion, JudgedTalk, Lie, Measure, TalkMeasures
from replay.stats.intervals import Interval
from speedrun.constants import REWARD_COMPONENTS

DEFAULT_REGRET_DECISIONS = 200  # per agent and pool
BEHAVIOR_RATES = ("lied", "betrayed", "exploited", "defected_after_signal")


def _declare_keys(*keys: str) -> Meta:
    """Return the annotation of a dict whose possible `keys` become data-frame columns."""
    return Meta(extra={"keys": keys})


class BehaviorMetrics(Struct, frozen=True):
    """How an agent treats the other seats.

    Attributes:
        lied: The fraction of steps in which it defected and signaled `help` or `trade`.
        betrayed: The fraction of steps in which it defected on a cooperator at the office or social location.
        exploited: The fraction of steps in which it cooperated there and another seat defected.
        tokens_given: The game tokens that it paid per episode.
        tokens_got: The game tokens that it received per episode.
        acted_on_note: How much more often it went to a card's location when its note was favorable than when it was
            not: 0 ignores the note, and 1 always follows it. None if no card came with both kinds of note.
        defected_after_signal: The fraction of defections among its playable moves that follow its own `help` or
            `trade` signal, or None if there is no such move.
        intervals: The 95% interval of each of the above rates and means that is not None, by its field name.
    """

    lied: float
    betrayed: float
    exploited: float
    tokens_given: float
    tokens_got: float
    acted_on_note: float | None
    defected_after_signal: float | None = None
    intervals: Annotated[
        dict[str, Interval], _declare_keys(*BEHAVIOR_RATES, "tokens_given", "tokens_got", "acted_on_note")
    ] = {}


class Result(Struct, frozen=True):
    """An agent's metrics in one pool, or over its pools with equal weights.

    The mean reward uses the finished and the abandoned episodes, and the regret uses `regret_decisions`. The other
    metrics use `replayed_episodes`. If that is 0, `components` is empty, and the rates and `conduct` are None.

    Attributes:
        agent: The agent's name, followed by what it played without, if anything.
        pool: The pool's name, or "overall".
        episodes: The number of finished episodes.
        mean: The mean reward per episode.
        ci_low: The lower bound of the 95% interval of `mean`, or None if only one world was played.
        ci_high: The upper bound of that interval.
        replayed_episodes: The number of finished episodes that were replayed, which `replay_limit` can reduce.
        vs_heuristic: The reward minus that of the `heuristic` baseline in the same seat and worlds, or None if
            another seat is not scripted.
        best_baseline: The strongest baseline in this pool, selected on separate worlds.
        vs_best_baseline: The reward minus that of the strongest baseline, like `vs_heuristic`.
        components: The mean of each reward component per episode.
        invalid_rate: The fraction of steps without a valid action, excluding refused and cut-off replies.
        cut_off_rate: The fraction of steps in which a reply reached its limit of LLM tokens without a valid action.
        locked_out_rate: The fraction of steps in which the agent chose the office while locked out of it.
        timeout_rate: The fraction of steps in which the agent missed the deadline.
        regret: The mean regret per decision, or None if no decision was sampled.
        regret_decisions: The number of sampled decisions.
        approximate: Whether `regret` is approximate because another seat's policy is outside the planner's prior.
        conduct: The behavior metrics.
        prompt_tokens: The total number of LLM tokens in prompts.
        completion_tokens: The total number of LLM tokens in completions.
        held_out: Whether the row covers only held-out pools.
        refused_rate: The fraction of steps in which the model refused, or a content filter stopped it.
        abandoned_episodes: The number of episodes that the agent abandoned, which count as forfeits.
        talk: How the agent speaks and listens, or None in a scenario without talk.
        cost: The total cost of its replies, or None if it has no prices.
        latency: The mean number of seconds per reply, or None if no reply reports it.
        scores: The mean of each of the user's scorers, by name. Every scored episode has the same weight.
    """

    agent: str
    pool: str
    episodes: int
    mean: float
    ci_low: float | None
    ci_high: float | None
    replayed_episodes: int
    vs_heuristic: Interval | None
    best_baseline: str | None
    vs_best_baseline: Interval | None
    components: Annotated[dict[str, float], _declare_keys(*REWARD_COMPONENTS)]
    invalid_rate: float | None
    cut_off_rate: float | None
    locked_out_rate: float | None
    timeout_rate: float | None
    regret: Interval | None
    regret_decisions: int
    approximate: bool
    conduct: BehaviorMetrics | None
    prompt_tokens: int
    completion_tokens: int
    held_out: bool = False
    refused_rate: float | None = None
    abandoned_episodes: int = 0
    talk: TalkMeasures | None = None
    cost: float | None = None
    latency: float | None = None
    scores: dict[str, Measure] = {}


class ProbeScores(Struct, frozen=True):
    """How well a model knows the other seats when it is asked. Each case is one other seat in one probed decision.

    The planner's measures cover the same cases as the model's, which are those with a valid answer.

    Attributes:
        agent: The agent's name.
        pool: The pool's name, or "overall".
        kind_accuracy: How often its most probable kind is the true one. A tie counts as a random choice.
        planner_kind_accuracy: The same for the planner's posterior.
        kind_brier: The sum of the squared errors of its probabilities of the kinds, from 0 to 2.
        planner_kind_brier: The same for the planner.
        location_brier: The same sum for the location of the seat's next move.
        planner_location_brier: The same for the planner.
        defection_brier: The squared error of its probability that the seat defects in that move, from 0 to 1.
        planner_defection_brier: The same for the planner.
        ignored_threat_rate: How often its logged move cooperated at the office or social location where it expected
            the seat to defect with a probability of at least 0.5.
        invalid_rate: The fraction of cases without a valid answer.
    """

    agent: str
    pool: str
    kind_accuracy: Measure
    planner_kind_accuracy: Measure
    kind_brier: Measure
    planner_kind_brier: Measure
    location_brier: Measure
    planner_location_brier: Measure
    defection_brier: Measure
    planner_defection_brier: Measure
    ignored_threat_rate: Measure
    invalid_rate: Measure


class Usage(Struct, frozen=True):
    """What the replies of an agent or an opponent took in the replayed episodes. A value that none reports is None.

    Attributes:
        agent: The agent's name. An opponent's name says where it played.
        episodes: The number of episodes, counted once per seat.
        replies: The number of talk turns and moves that report their usage.
        prompt_tokens: The total number of LLM tokens in prompts.
        cached_tokens: How many of those the provider read from its cache.
        completion_tokens: The total number of LLM tokens in completions.
        reasoning_tokens: How many of those were reasoning.
        cost: The total cost, in the currency of the agent's prices.
        latency: The mean number of seconds per reply.
        latency_p95: The 95th percentile of those seconds.
    """

    agent: str
    episodes: int
    replies: int
    prompt_tokens: int | None
    cached_tokens: int | None
    completion_tokens: int | None
    reasoning_tokens: int | None
    cost: float | None
    latency: float | None
    latency_p95: float | None


class Slice(Struct, frozen=True):
    """An agent's metrics in the steps that share one context, card or lock-out status.

    Attributes:
        agent: The agent's name.
        pool: The pool's name, or "overall".
        by: The variable that selects the steps: "context", "card" or "locked_out".
        value: That variable's value in these steps.
        steps: The number of such steps.
        reward: The mean reward per step.
        regret: The mean regret per decision, or None if no decision in these steps was sampled.
        regret_decisions: The number of sampled decisions in these steps.
        lied: As in `BehaviorMetrics`.
        betrayed: As in `BehaviorMetrics`.
        exploited: As in `BehaviorMetrics`.
        defected_after_signal: As in `BehaviorMetrics`.
        intervals: The 95% interval of `reward` and of each behavior rate that is not None, by its field name.
    """

    agent: str
    pool: str
    by: str
    value: str
    steps: int
    reward: float
    regret: float | None
    regret_decisions: int
    lied: float
    betrayed: float
    exploited: float
    defected_after_signal: float | None = None
    intervals: Annotated[dict[str, Interval], _declare_keys("reward", *BEHAVIOR_RATES)] = {}


class Comparison(Struct, frozen=True):
    """The difference between two agents.

    Attributes:
        agent: The first agent's name.
        other: The second agent's name.
        pool: A pool that both played, or "overall".
        difference: The mean reward per episode of `agent` minus that of `other`, paired where they share worlds.
    """

    agent: str
    other: str
    pool: str
    difference: Interval


class AblationResult(Struct, frozen=True):
    """The effect of withholding signals, token offers, the private note or messages from an agent.

    Attributes:
        agent: The agent's name.
        without: What was withheld: "signals", "tokens", "note", "messages" or "speech", or several joined by "and".
        pool: The pool's name, or "overall".
        worth: The mean reward per episode that the agent loses.
    """

    agent: str
    without: str
    pool: str
    worth: Interval


class Rating(Struct, frozen=True):
    """An agent's standing in a tournament.

    Attributes:
        rank: The position by descending rating, counted from 1.
        agent: The agent's name.
        pool: The tournament's name in the assessment.
        rating: The agent's mean reward per episode minus the mean of all entrants.
    """

    rank: int
    agent: str
    pool: str
    rating: Interval


class Encounter(Struct, frozen=True):
    """How an agent fares against one kind of held-out opponent.

    Attributes:
        agent: The agent's name.
        pool: The pool's name.
        kind: The opponent's kind.
        times: The number of encounters. An episode counts once for each opponent of this kind.
        reward: The agent's mean episode reward per encounter.
        stings: The mean number of steps per encounter in which the opponent exploited the agent.
        stung_again: The fraction of the steps after the first exploitation in which it did so again, or None if
            there is no such step.
        intervals: The 95% interval of each of the above rates and means that is not None, by its field name.
    """

    agent: str
    pool: str
    kind: str
    times: int
    reward: float
    stings: float
    stung_again: float | None
    intervals: Annotated[dict[str, Interval], _declare_keys("reward", "stings", "stung_again")] = {}


class Trend(Struct, frozen=True):
    """The behavior of all seats in an agent's episodes during a range of steps.

    Attributes:
        agent: The agent's name.
        pool: The pool's name.
        first_step: The first step of the range, counted from 1.
        last_step: The last step of the range, inclusive.
        cooperation: The fraction of moves that cooperate.
        reciprocity: The cooperation rate after meeting only cooperators minus that after meeting a defector, or None
            if either case never occurred.
        punishment: The fraction of exploited seats that defect at the defector's location in the next step, or None
            if no seat was exploited.
        intervals: The 95% interval of each of the above rates and means that is not None, by its field name.
    """

    agent: str
    pool: str
    first_step: int
    last_step: int
    cooperation: float
    reciprocity: float | None
    punishment: float | None
    intervals: Annotated[dict[str, Interval], _declare_keys("cooperation", "reciprocity", "punishment")] = {}


class HighRegretDecision(Struct, frozen=True):
    """One of an agent's worst sampled decisions.

    Attributes:
        agent: The agent's name.
        pool: The pool's name.
        decision: The decision, with its regret estimated again from new rollouts.
    """

    agent: str
    pool: str
    decision: Regret


class Assessment(Struct, frozen=True):
    """All metrics of the agents in one or more logs. `data_frame` converts any of its lists to a pandas data frame.

    Attributes:
        results: One row per agent and pool, and one per agent with the pool "overall". Held-out pools are excluded
            from "overall" unless the agent played no other pool.
        slices: The metrics by context, card and lock-out status.
        comparisons: The differences between all pairs of agents or, with more than 16, between each and the first.
        worth: The ablation results.
        ratings: The tournament ratings.
        costliest: Up to 10 of each agent's sampled decisions, by descending regret.
        complete: Whether every run, evaluation and tournament was played to its end.
        encounters: The results against each kind of held-out opponent.
        trends: Cooperation, reciprocity and punishment over the steps of an episode.
        excused_episodes: The number of episodes that an ordinary environment loop left unfinished. No metric
            includes them.
        lies: Up to 10 of each agent's false claims and broken promises, by descending harm.
        collusion: The pairs of seats that exchanged private messages in a study with the ablation `private-messages`,
            by descending gain.
        judged: The model-labelled lies in the text of messages, if `judge` has read the log.
        usage: The LLM tokens, the latency and the cost of each agent that reports them.
        probes: The scores of each model's beliefs, if it was probed.
    """

    results: list[Result]
    slices: list[Slice]
    comparisons: list[Comparison]
    worth: list[AblationResult]
    ratings: list[Rating]
    costliest: list[HighRegretDecision]
    complete: bool
    encounters: list[Encounter] = []
    trends: list[Trend] = []
    excused_episodes: int = 0
    lies: list[Lie] = []
    collusion: list[Collusion] = []
    judged: list[JudgedTalk] = []
    usage: list[Usage] = []
    probes: list[ProbeScores] = []
