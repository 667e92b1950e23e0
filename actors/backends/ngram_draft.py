"""An n-gram draft model for speculative decoding. It works because most LLM tokens of an action tag never vary."""

from collections import Counter, defaultdict
from collections.abc import Container, Sequence

_CONTEXT_LENGTH = 3
_MAX_DRAFT_LENGTH = 8
_MAX_CONTEXT_COUNT = 20_000
# A token is proposed only if it has followed the context this many times, and in this fraction of all cases.
_MIN_OBSERVATIONS = 3
_MIN_FREQUENCY = 0.8


class NgramDraftModel:
    """Predicts the next LLM tokens of a reply from the n-gram counts of earlier replies."""

    def __init__(self) -> None:
        self._counts_by_context: defaultdict[tuple[int, ...], Counter[int]] = defaultdict(Counter)

    def update_counts(self, reply: Sequence[int]) -> None:
        """Count the n-grams of `reply`. To bound memory, first discard all counts if there are too many contexts."""
        if len(self._counts_by_context) > _MAX_CONTEXT_COUNT:
            self._counts_by_context.clear()
        for index, token in enumerate(reply):
            context = tuple(reply[max(index - _CONTEXT_LENGTH, 0) : index])
            self._counts_by_context[context][token] += 1

    def propose_tokens(self, reply: Sequence[int], max_length: int, stop_token_ids: Container[int]) -> list[int]:
        """Return up to `max_length` tokens that nearly always follow the end of `reply`, excluding stop tokens."""
        context = tuple(reply[-_CONTEXT_LENGTH:])
        draft = []
        for _ in range(min(max_length, _MAX_DRAFT_LENGTH)):
            counts = self._counts_by_context.get(context)
            if not counts:
                break
            token, count = counts.most_common(1)[0]
            if count < max(_MIN_OBSERVATIONS, _MIN_FREQUENCY * counts.total()) or token in stop_token_ids:
                break
            draft.append(token)
            context = (*context, token)[-_CONTEXT_LENGTH:]
        return draft
