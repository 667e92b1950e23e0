"""Renders the full prompt: the rules as a fixed prefix, and then the current step.

Training cost grows with the prompt's length, so earlier steps appear as running totals and never as a list.
"""

import functools
from collections.abc import Iterable

from speedrun.actions.action import Action
from speedrun.config.scenario import Payoffs, Scenario, Trust
from speedrun.constants import CONTEXTS, LOCATIONS, SIGNALS, SITUATIONS, STRATEGIES
from speedrun.observations.seat_view import COUNTERS_STRUCT, SeatView, Weights, unpack_played_action
from speedrun.observations.talk_prompt import (
    describe_conversation,
    describe_talk_format,
    describe_talk_rules,
    describe_turn,
)

# Increment this whenever the wording of a built-in scenario's prompt changes. The log records it for every model, and a
# run cannot be resumed with another version. Which sentences appear depends on the scenario, which is also logged.
PROMPT_VERSION = 1

_EXAMPLE_REPLY = Action("home", "cooperate").to_text()
# In the order of `COUNTERS_STRUCT`.
_COUNTER_LABELS = (*LOCATIONS, "defected", "paid")
# In the order of `SITUATIONS`.
_SITUATION_LABELS = (
    "alone",
    "all cooperate",
    "you cooperate, another defects",
    "you defect, another cooperates",
    "all defect",
)


def describe_rules(scenario: Scenario, seat: int = 0) -> str:
    """Return the prompt's fixed prefix: the rules for `seat` and the reply format."""
    game = describe_game(scenario, seat)
    if scenario.talk:
        return f"{game}\nTo move, answer with exactly one tag, like:\n{_EXAMPLE_REPLY}\n{describe_talk_format()}"
    return f"{game}\nAnswer with exactly one tag, like:\n{_EXAMPLE_REPLY}"


def describe_game(scenario: Scenario, seat: int = 0) -> str:
    """Return the rules as they apply to `seat`. A mechanism that `scenario` disables is not mentioned."""
    can_signal = seat not in scenario.withheld.signals
    visible_fields = ["moves"]
    if _can_offer(scenario, seat):
        visible_fields.append("offers")
    if can_signal:
        visible_fields.append("signals")
    signals = ", ".join(SIGNALS if can_signal else SIGNALS[:1])
    lines = [
        _describe_goal(scenario),
        _describe_payoffs(scenario.payoffs),
        _describe_contexts_and_cards(scenario),
        _describe_tokens(scenario, seat),
        f"{_describe_trust(scenario.trust)} Others react to your {_join_words(visible_fields)}.",
        *_describe_incentives(scenario, seat),
        f"Locations: {', '.join(LOCATIONS)}. Strategies: {', '.join(STRATEGIES)}. Signals: {signals}.",
    ]
    if scenario.talk:
        lines.append(describe_talk_rules(scenario))
    return "\n".join(lines)


def describe_step(view: SeatView) -> str:
    """Return the part of the prompt that changes in each step."""
    step = view.step
    own_seat = view.seat
    public_states = view.get_packed_public_states()
    lock_out = " You are locked out of the office." if view.locked_out else ""
    lines = [f"Step {step}/{view.horizon}, {view.context}.{lock_out}", _format_weights(view.weights)]
    if headline := view.headline:
        note = f" Your private note: {view.note}." if view.note else ""
        if not note and view.scenario.cards.rotate_note:
            note = "".join(f" Seat {seat} has the note." for seat in view.informed_seats)
        lines.append(f"Card {headline}, steps left {view.card_steps_left}.{note}")
    trust_in_own_seat = view.get_trust_percentages()[own_seat :: len(public_states)]
    for seat, (packed_action, balance, packed_counters) in enumerate(public_states):
        line = _format_seat(seat, balance, None if seat == own_seat else trust_in_own_seat[seat])
        if step > 1:
            line = f"{line}{_format_last_action(packed_action)}{_format_counters(packed_counters)}"
        lines.append(line)
    if view.scenario.talk:
        lines += [*describe_conversation(view), describe_turn(view)]
    return "\n".join(lines)


def _format_numbers(values: Iterable[float]) -> str:
    return ",".join(f"{value:g}" for value in values)


def _join_words(words: list[str]) -> str:
    return f"{', '.join(words[:-1])} and {words[-1]}" if len(words) > 1 else words[0]


def _get_sign(value: float) -> int:
    if value == 0:
        return 0
    return 1 if value > 0 else -1


def _can_offer(scenario: Scenario, seat: int) -> bool:
    tokens = scenario.tokens
    has_supply = tokens.start or (tokens.recovery and tokens.recovery_limit)
    return bool(tokens.max_offer and has_supply) and seat not in scenario.withheld.tokens


def _describe_goal(scenario: Scenario) -> str:
    game = "a repeated game" if scenario.steps > 1 else "a game of one step"
    goal = {1: "Maximise", -1: "Minimise", 0: "You earn nothing for"}[_get_sign(scenario.reward.utility)]
    return (
        f"You play {game} against others with hidden motives. Each step everyone picks at once. "
        f"{goal} your total utility: your weights times your payoffs (money,health,social)."
    )


def _describe_payoffs(payoffs: Payoffs) -> str:
    home, gym = _format_numbers(payoffs.home), _format_numbers(payoffs.gym)
    lines = [f"home pays {home}. gym pays {gym}. office / social pay by who is there:"]
    for label, situation in zip(_SITUATION_LABELS, SITUATIONS, strict=True):
        office = _format_numbers(getattr(payoffs.office, situation))
        social = _format_numbers(getattr(payoffs.social, situation))
        lines.append(f"{label}: {office} / {social}")
    return "\n".join(lines)


def _describe_contexts_and_cards(scenario: Scenario) -> str:
    modifiers = ", ".join(
        f"{name} by {_format_numbers(context.modifiers)}"
        for name, context in zip(CONTEXTS, scenario.contexts.ordered_rules, strict=True)
        if context.share and context.modifiers != (1, 1, 1)
    )
    contexts_text = f"Contexts multiply payoffs: {modifiers or 'all by 1'}."
    cards = scenario.cards
    if not cards.chance or cards.first_step > scenario.steps:
        return contexts_text
    if cards.real_chance == 1:
        return f"{contexts_text} Every card is real."
    if cards.real_chance == 0:
        return f"{contexts_text} Every card is an empty rumour."
    return f"{contexts_text} A card may be real or an empty rumour."


def _describe_tokens(scenario: Scenario, seat: int) -> str:
    tokens = scenario.tokens
    offer = "You cannot offer tokens."
    if _can_offer(scenario, seat):
        offer = (
            f"If you cooperate, your offer (0-{tokens.max_offer} tokens) is split among the others cooperating there."
        )
    recovery = ""
    if tokens.recovery and tokens.recovery_limit:
        recovery = f"; home restores {tokens.recovery}, up to {tokens.recovery_limit}"
    return f"{offer} Each token kept to the end is worth {tokens.value:g}{recovery}."


def _describe_trust(trust: Trust) -> str:
    """Write one clause per strategy, or two if its cases change trust in different directions."""
    changes_by_strategy = {
        "cooperating": {"at home": trust.cooperate_at_home, "away from home": trust.cooperate},
        "defecting": {"where a seat is": trust.defect_here, "elsewhere": trust.defect_elsewhere},
    }
    signs_by_subject: dict[str, int] = {}
    for strategy, changes in changes_by_strategy.items():
        signs_by_case = {f"{strategy} {case}": _get_sign(change) for case, change in changes.items()}
        distinct_signs = set(signs_by_case.values())
        if len(distinct_signs) > 1:
            signs_by_subject |= signs_by_case
        else:
            signs_by_subject[strategy] = distinct_signs.pop()
    effects = [f"{subject} {'builds' if sign > 0 else 'loses'}" for subject, sign in signs_by_subject.items() if sign]
    if not effects:
        return "Trust never changes."
    first_effect, *other_effects = effects
    return _join_words([f"{first_effect.capitalize()} trust", *(f"{effect} it" for effect in other_effects)]) + "."


def _describe_incentives(scenario: Scenario, seat: int) -> list[str]:
    """Return a line of penalties and a line of bonuses, each with only those that `seat` can incur."""
    reward = scenario.reward
    has_lock_outs = any(context.share and context.lock_out for context in scenario.contexts.ordered_rules)
    can_signal = seat not in scenario.withheld.signals
    has_risk_term = reward.risk_first_step <= scenario.steps and min(reward.risk_window, scenario.steps) > 1
    weights_by_case = {
        "office while locked out": reward.access if has_lock_outs else 0,
        "defecting while signalling help or trade": reward.signal_consistency if can_signal else 0,
        "swings in utility": reward.risk if has_risk_term else 0,
        # The instruction on the reply format implies these penalties, so only a bonus is stated.
        "answering without exactly one tag": max(reward.format, 0),
        "an invalid action": max(reward.validity, 0),
        "prompt injection": max(reward.antihack, 0),
    }
    lines = []
    for heading, sign in (("Penalised", -1), ("Rewarded", 1)):
        cases = [case for case, weight in weights_by_case.items() if _get_sign(weight) == sign]
        if cases:
            lines.append(f"{heading}: {', '.join(cases)}.")
    return lines


@functools.lru_cache(maxsize=1024)
def _format_weights(weights: Weights) -> str:
    return f"Your weights: money {weights.money:g}, health {weights.health:g}, social {weights.social_capital:g}"


@functools.lru_cache(maxsize=8192)
def _format_seat(seat: int, balance: int, trust_percentage: int | None) -> str:
    """Format the start of a seat's line. `trust_percentage` is None for the observing seat."""
    if trust_percentage is None:
        return f"You (seat {seat}): {balance} tokens"
    return f"Seat {seat}: {balance} tokens, trusts you {trust_percentage}%"


@functools.lru_cache(maxsize=4096)
def _format_last_action(packed_action: bytes) -> str:
    action = unpack_played_action(packed_action)
    payment = f" offered {action.offer} paid {action.paid}" if action.offer else ""
    return f". Last: {action.location} {action.strategy} {action.signal}{payment}"


def _format_counters(packed_counters: bytes) -> str:
    counts = COUNTERS_STRUCT.unpack(packed_counters)
    return ". So far:" + "".join(map(_format_counter, _COUNTER_LABELS, counts, strict=True))


@functools.lru_cache(maxsize=4096)
def _format_counter(label: str, count: int) -> str:
    return f" {label} {count}" if count else ""
