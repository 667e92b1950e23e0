"""Formats actions, episodes and forks as text. No other module of this package formats a move.

The lines may contain control characters from replies and names, so escape them before printing.
"""

import itertools
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from operator import eq, itemgetter
from typing import Any

from msgspec.structs import astuple

from replay.counterfactual.forks import Fork
from replay.counterfactual.regret import Regret
from replay.evaluation.accumulator import format_card_label
from replay.playback.run_summary import REFUSED_REASON
from replay.playback.talk_columns import MessageRow, describe_acts
from replay.tabular.step_table import EpisodeRecord, StepRow
from speedrun.actions.action import Action
from speedrun.actions.message import Message
from speedrun.constants import REWARD_COMPONENTS
from speedrun.engine.talk_state import TALK_REWARD_COMPONENTS

EPISODE_LEGEND = (
    "The numbers after an agent's name are the weights of its hidden motives. Each step is headed by its context and",
    "event card. A seat's line has its location, strategy and signal, the game tokens that it offered, paid and holds,",
    "its utility (the payoff weighted by its motives), and its reward, with any penalties in parentheses.",
)
_EPISODE_MOVE_FORMAT = (
    "  {seat:>2}  {location:<6} {strategy:<9} {signal:<8} offer {offer:>2} paid {paid:>2} tokens {tokens:>2}"
    "  utility {utility:>5.2f} reward {reward:>5.2f}"
)
_FORK_MOVE_FORMAT = "{location:<6} {strategy:<9} {signal:<8} paid {paid:>2} reward {reward:>5.2f}"


def format_action(action: Action) -> str:
    """Return `action` as words, such as "office cooperate offer 2 help", omitting a zero offer and a "none" signal."""
    words = [action.location, action.strategy]
    if action.offer:
        words.append(f"offer {action.offer}")
    if action.signal != "none":
        words.append(action.signal)
    return " ".join(words)


def format_played_action(decision: Regret) -> str:
    """Return the action that the agent chose in `decision`, or the reason why no action could be parsed."""
    if decision.played is None:
        return REFUSED_REASON if decision.invalid == REFUSED_REASON else f"invalid: {decision.invalid}"
    text = format_action(decision.played)
    if decision.locked_out and decision.played.location == "office":
        return f"{text} (locked out)"
    return text


def format_turn(messages: Iterable[Message]) -> str:
    """Return the acts of `messages` as words, or "silence"."""
    descriptions = []
    for message in messages:
        words = [] if message.to == "all" else [f"to {message.to}:"]
        for group in ("promise", "claim", "request"):
            if act := getattr(message, group):
                words += [group, *(str(value) for value in astuple(act) if value is not None)]
        descriptions.append(" ".join(words))
    return "; ".join(filter(None, descriptions)) or "silence"


def format_message(message: MessageRow) -> str:
    """Return the recipient and the quoted text of `message`, followed by its acts and verdicts in brackets."""
    recipient = "all" if message["to"] is None else message["to"]
    remarks = "; ".join(filter(None, [describe_acts(message), "truncated" * message["truncated"]]))
    line = f"to {recipient}: {json.dumps(message['text'], ensure_ascii=False)}"
    return f"{line}  [{remarks}]" if remarks else line


def format_episode(episode: EpisodeRecord) -> Iterator[str]:
    """Yield the lines of a result of `read_episode`. `EPISODE_LEGEND` explains them."""
    title = _format_episode_title(episode["episode"], episode["run"], episode["index"])
    yield f"{title}: pool {episode['pool']}, split {episode['split']}, seed {episode['seed']}"
    total_rewards: dict[int, float] = defaultdict(float)
    previous_prompts: dict[int, list[dict[str, Any]]] = defaultdict(list)
    for step, step_rows in itertools.groupby(episode["rows"], itemgetter("step")):
        rows = list(step_rows)
        if step == 1:
            yield from map(_format_seat_profile, rows)
        yield ""
        yield _format_step_heading(rows[0])
        for row in rows:
            yield from _format_prompts(row, "talk_prompts", previous_prompts)
        yield from _format_talk(rows)
        for row in rows:
            yield from _format_prompts(row, "prompt", previous_prompts)
            total_rewards[row["seat"]] += row["reward"]
            yield _format_episode_move(row)
            if row["reply"] is not None:
                yield f"      said: {row['reply']}"
            if forecasts := [
                f"seat {seat} {value:.0%}" for seat, value in enumerate(row.get("forecast", ())) if value is not None
            ]:
                yield f"      forecast: {', '.join(forecasts)}"
    yield ""
    totals = ", ".join(f"seat {seat} {total:.2f}" for seat, total in total_rewards.items())
    yield f"total reward: {totals}" if episode["finished"] else f"unfinished; reward so far: {totals}"


def _format_prompts(
    row: Mapping[str, Any], column: str, previous_prompts: dict[int, list[dict[str, Any]]]
) -> Iterator[str]:
    """Yield the prompts in one `column` of `row`, without the leading messages of the seat's previous prompt."""
    seat = row["seat"]
    for prompt in filter(None, [row.get(column)] if column == "prompt" else row.get(column) or ()):
        shared_count = len(list(itertools.takewhile(bool, map(eq, prompt[:-1], previous_prompts[seat], strict=False))))
        previous_prompts[seat] = prompt
        omission = f", after the first {shared_count} of the messages in its previous prompt" if shared_count else ""
        yield f"      prompt of seat {seat}{omission}:"
        for message in prompt[shared_count:]:
            content = message.get("content")
            yield f"        {message.get('role')}:"
            text = content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)
            yield from (f"        | {line}" for line in text.split("\n"))


def format_fork(fork: Fork) -> Iterator[str]:
    """Yield the lines of `speedrun fork`: both trajectories side by side, from the step of the changed action on."""
    row_pairs = [
        (logged_row, fork_row)
        for logged_row, fork_row in zip(fork.original.rows, fork.fork.rows, strict=True)
        if logged_row["step"] >= fork.step
    ]
    move_width = len(_format_fork_move(fork.fork.rows[0]))
    change = "new action" if fork.message is None else f"edited message {fork.message}"
    fork_heading = f"fork ({change} for seat {fork.seat} in step {fork.step})"
    yield f"seat  {'logged episode':<{move_width}}   {fork_heading}"
    for logged_row, fork_row in row_pairs:
        if logged_row["seat"] == 0:
            yield _format_step_heading(logged_row)
        logged_move = _format_fork_move(logged_row)
        fork_move = _format_fork_move(fork_row)
        separator = "|" if logged_move == fork_move else "*"
        yield f"  {logged_row['seat']:>2}  {logged_move} {separator} {fork_move}"

    yield "total reward of the episode"
    total_width = move_width - 2  # The totals align with the rewards, which precede the two-character marker.
    total_pairs = zip(fork.original.total_rewards, fork.fork.total_rewards, strict=True)
    for seat, (logged_total, fork_total) in enumerate(total_pairs):
        line = f"  {seat:>2}  {logged_total:>{total_width}.2f}     {fork_total:>{total_width}.2f}"
        line += f"  ({fork_total - logged_total:+.2f})"
        yield f"{line}  kept its logged moves" if seat in fork.kept else line

    yield "* marks a move or a reward that differs between the two"
    if any(row["unplayable"] for row in itertools.chain.from_iterable(row_pairs)):
        yield "! marks an unplayable move"
    yield f"the fork is logged as run {fork.run} of {fork.out}"


def select_penalties(row: StepRow) -> dict[str, float]:
    """Return the reward components of `row`, except utility, that are nonzero when rounded to two decimals."""
    columns: Mapping[str, Any] = row  # A TypedDict cannot be indexed with a variable key.
    names = (*REWARD_COMPONENTS, *TALK_REWARD_COMPONENTS)
    rounded = {name: round(columns.get(name, 0), 2) for name in names if name != "r_utility"}
    return {name: value for name, value in rounded.items() if value}


def _format_episode_title(episode: int, run: int, index: int) -> str:
    """Return a title that starts with `episode`, the number that the user gave. `index` is its index in `run`."""
    if episode == index:
        return f"episode {episode} of run {run}"
    return f"episode {episode} (index {index} in run {run})"


def _format_seat_profile(row: StepRow) -> str:
    money, health, social_capital = row["weights"]
    return f"seat {row['seat']}: {row['agent']}, money {money:g}, health {health:g}, social {social_capital:g}"


def _format_step_heading(row: StepRow) -> str:
    heading = f"step {row['step']}: {row['context']}"
    return f"{heading}, {format_card_label(row['card'], row['card_real'])}" if row["card"] else heading


def _format_talk(rows: list[StepRow]) -> Iterator[str]:
    """Yield a line for each message of one step's `rows`, by round, and for each reason that one was dropped."""
    messages = [(row["seat"], message) for row in rows for message in row.get("messages", ())]
    for seat, message in sorted(messages, key=lambda item: item[1]["round"]):
        yield f"  {seat:>2}  {format_message(message)}"
    for row in rows:
        for reason in row.get("talk_errors", ()):
            yield f"  {row['seat']:>2}  talk error: {reason}"


def _format_episode_move(row: StepRow) -> str:
    remarks = []
    if row["unplayable"]:
        remarks.append(f"unplayable: {row['unplayable']}")
    elif row["locked_out"]:
        remarks.append("locked out")
    remarks += [f"{name} {value:.2f}" for name, value in select_penalties(row).items()]
    line = _EPISODE_MOVE_FORMAT.format_map(row)
    return f"{line}  ({', '.join(remarks)})" if remarks else line


def _format_fork_move(row: StepRow) -> str:
    return _FORK_MOVE_FORMAT.format_map(row) + (" !" if row["unplayable"] else "  ")
