"""Defines the classes that an opponent head predicts, and the prompt line that shows its predictions to the model."""

from collections.abc import Iterable, Sequence

OTHER_CLASS = "other"
# The word for each class in the prompt is a single LLM token. Adapters are trained on these words.
CLASS_WORDS = {
    "GreedyMoney": "greedy",
    "TitForTat": "revenge",
    "Coordinator": "follower",
    "Chameleon": "copy",
    OTHER_CLASS: OTHER_CLASS,
}
OPPONENT_CLASSES = list(CLASS_WORDS)
_MAX_LABEL_COUNT = 2
_PROBABILITY_THRESHOLD = 0.05


def get_class_index(kind_name: str | None) -> int:
    """Return the index in `OPPONENT_CLASSES` of a kind. Any name that is not a class maps to `OTHER_CLASS`."""
    return OPPONENT_CLASSES.index(kind_name if kind_name in CLASS_WORDS else OTHER_CLASS)


def list_other_seats(seat: int, seat_count: int) -> list[int]:
    """Return every seat index except `seat`, in ascending order."""
    return [other_seat for other_seat in range(seat_count) if other_seat != seat]


def format_prediction_prefix(other_seats: Sequence[int]) -> str:
    """Return the start of the prediction line. The head reads the model's hidden state at each seat's number."""
    return "\nSeats" + "".join(f" {seat}" for seat in other_seats)


def format_prediction_line(other_seats: Sequence[int], probabilities: Sequence[Sequence[float]]) -> str:
    """Return the line with each seat's most probable classes, each followed by its probability in tenths (at most 9).

    Args:
        other_seats: The seats that are predicted.
        probabilities: For each of `other_seats`, the probability of each of `OPPONENT_CLASSES`.
    """
    predictions = [format_top_probabilities(CLASS_WORDS.values(), row) for row in probabilities]
    return f"{format_prediction_prefix(other_seats)} seem {', '.join(predictions)}"


def format_top_probabilities(labels: Iterable[str], probabilities: Iterable[float]) -> str:
    """Return the most probable of `labels`, each followed by its probability in tenths."""
    ranked_labels = sorted(zip(probabilities, labels, strict=True), reverse=True)
    return " ".join(
        f"{label}{round_to_tenths(probability)}"
        for probability, label in ranked_labels[:_MAX_LABEL_COUNT]
        if probability > _PROBABILITY_THRESHOLD
    )


def round_to_tenths(probability: float) -> int:
    """Return `probability` in tenths, limited to 9 so that it is one digit."""
    return min(round(10 * probability), 9)
