"""Renders the brief prompts, for a model that learns the rules in training.

They have only the seat's observation, and are about one seventh as long as the full prompt. A number follows its label
without a space, because the space would be a separate LLM token.
"""

from speedrun.constants import LOCATIONS
from speedrun.observations.seat_view import SeatView
from speedrun.observations.talk_prompt import describe_conversation

# Change these whenever the wording changes. The log records them for every model.
BRIEF_PROMPT_VERSION = "brief 1"
DIALOGUE_PROMPT_VERSION = "dialogue 1"

_MOTIVE_LABELS = ("money", "health", "social")


def build_brief_messages(view: SeatView) -> list[dict[str, str]]:
    """Return the brief prompt as chat messages."""
    seat_lines = [_describe_seat(view, seat) for seat in _list_seats(view)] if view.last else []
    return _build_messages(view, shows_tokens=True, seat_lines=seat_lines)


def build_dialogue_messages(view: SeatView) -> list[dict[str, str]]:
    """Return the brief prompt without the last moves and the visits, which the messages replace as evidence."""
    seat_lines = [
        f"{_get_seat_label(view, seat)} {' '.join(words)}"
        for seat in _list_seats(view)
        if (words := _list_reputation_words(view, seat))
    ]
    return _build_messages(
        view, shows_tokens=view.tokens[view.seat] != view.scenario.tokens.start, seat_lines=seat_lines
    )


def _build_messages(view: SeatView, *, shows_tokens: bool, seat_lines: list[str]) -> list[dict[str, str]]:
    motives = sorted(zip(_MOTIVE_LABELS, view.weights, strict=True), key=lambda motive: -motive[1])
    words = [f"{label}{100 * weight:02.0f}" for label, weight in motives]
    words += [view.context.lower(), f"step{view.step}"]
    if shows_tokens:
        words.append(f"tokens{view.tokens[view.seat]}")
    lines = [" ".join(words)]
    if view.locked_out:
        lines.append("locked out")
    if view.card:
        card = view.scenario.cards.deck[view.card]
        lines.append(f"{view.note or 'news'} {card.location} x{card.factor:g}")
    lines += seat_lines
    if view.scenario.talk:
        lines += [f"note{seat}" for seat in view.informed_seats if seat != view.seat]
        lines += describe_conversation(view, earlier_step_count=0, is_brief=True)
        lines.append(f"talk{view.talk_round}" if view.talk_round else "move")
    # Without a system message, some chat templates insert a long one of their own.
    return [{"role": "system", "content": "Play."}, {"role": "user", "content": "\n".join(lines)}]


def _list_seats(view: SeatView) -> list[int]:
    """Return all seats, with the observer's first."""
    return sorted(range(view.scenario.seats), key=lambda seat: seat != view.seat)


def _get_seat_label(view: SeatView, seat: int) -> str:
    return "I" if seat == view.seat else str(seat)


def _describe_seat(view: SeatView, seat: int) -> str:
    action = view.last[seat]
    action_words = [_get_seat_label(view, seat), action.location, action.strategy, action.signal]
    if action.paid:
        action_words.append(f"paid{action.paid}")
    visits = view.records[seat].visits
    history_words = [f"{location}{visits[location]}" for location in LOCATIONS if visits[location]]
    return f"{' '.join(action_words)}; {' '.join(history_words + _list_reputation_words(view, seat))}"


def _list_reputation_words(view: SeatView, seat: int) -> list[str]:
    """Return the number of defections of `seat` unless it is 0, and its trust in the observer if that has fallen."""
    defection_count = view.records[seat].defections
    words = [f"defect{defection_count}"] if defection_count else []
    trust_row = view.trust[seat]
    initial_trust = trust_row[seat]  # The diagonal of the trust matrix never changes.
    if trust_row[view.seat] < initial_trust:
        words.append(f"trust{100 * trust_row[view.seat]:02.0f}")
    return words
