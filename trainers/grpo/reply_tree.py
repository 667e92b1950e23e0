"""Converts the values of a state's actions into a target distribution over their replies.

The replies form a prefix tree of LLM tokens. Wherever it branches, the target probability of a branch is the softmax
of the best value in each branch. A softmax over whole replies would instead favor the branch that has the most good
replies, and greedy decoding would follow it. In this module, "token" means an LLM token.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from actors.backends.decoding import find_common_prefix


class ReplyTarget(NamedTuple):
    """A reply, or the prefix that several replies share, with its probability under the target distribution.

    Attributes:
        token_ids: The tokens to score.
        probability: The total target probability of the replies that begin with `token_ids`.
        reply_index: The index of the best of those replies.
    """

    token_ids: list[int]
    probability: float
    reply_index: int


class _Branch(NamedTuple):
    """The replies that share their first `prefix_length` tokens, the last of which sets them apart from the others."""

    prefix_length: int
    reply_indices: list[int]
    children: list[_Branch]


class ReplyTree:
    """The prefix tree of distinct replies, none of which is a prefix of another."""

    def __init__(self, replies: Sequence[list[int]]) -> None:
        self._replies = replies
        self._root = self._build_branch(0, list(range(len(replies))))

    def _build_branch(self, prefix_length: int, reply_indices: list[int]) -> _Branch:
        if len(reply_indices) == 1:
            return _Branch(prefix_length, reply_indices, [])
        position, child_indices = split_at_first_difference(self._replies, reply_indices)
        children = [self._build_branch(position + 1, indices) for indices in child_indices]
        return _Branch(prefix_length, reply_indices, children)

    def build_targets(
        self,
        values: NDArray[np.float64],
        temperature: float,
        min_probability: float,
        class_indices: NDArray[np.intp] | None = None,
    ) -> list[ReplyTarget]:
        """Return targets that cover every reply exactly once, so that their probabilities sum to 1.

        The probability of a branch's first token comes from the logits that precede it, so it needs no further
        computation. Only the tokens after it do.

        Args:
            values: The value of each reply.
            temperature: The temperature of the softmax, in units of value.
            min_probability: A branch with a lower target probability is truncated after its first token, unless it is
                the best among its siblings. With 0, every target is a whole reply.
            class_indices: A class for each reply. A branch with replies of several classes is never truncated.
        """

        def iter_targets(branch: _Branch, probability: float) -> Iterator[ReplyTarget]:
            if not branch.children:
                (index,) = branch.reply_indices
                yield ReplyTarget(self._replies[index], probability, index)
                return
            best_indices = [max(child.reply_indices, key=values.item) for child in branch.children]
            best_values = values[best_indices]
            weights = np.exp((best_values - best_values.max()) / temperature)
            probabilities = (probability * weights / weights.sum()).tolist()
            best_child = branch.children[best_values.argmax()]
            for child, index, child_probability in zip(branch.children, best_indices, probabilities, strict=True):
                has_several_classes = class_indices is not None and len(set(class_indices[child.reply_indices])) > 1
                if child is best_child or child_probability >= min_probability or has_several_classes:
                    yield from iter_targets(child, child_probability)
                else:
                    yield ReplyTarget(self._replies[index][: child.prefix_length], child_probability, index)

        return list(iter_targets(self._root, 1.0))


def split_at_first_difference(sequences: Sequence[list[int]], indices: list[int]) -> tuple[int, list[list[int]]]:
    """Return the first position at which the `sequences` at `indices` differ, and those indices by their token there.

    `indices` must select at least two sequences, none of which is a prefix of another.
    """
    position = len(find_common_prefix([sequences[index] for index in indices]))
    indices_by_token = defaultdict(list)
    for index in indices:
        indices_by_token[sequences[index][position]].append(index)
    return position, list(indices_by_token.values())


def find_greedy_target(targets: Sequence[ReplyTarget], log_probabilities: Sequence[Sequence[float]]) -> int:
    """Return the index of the target that greedy decoding reaches, given the scores of all targets' tokens."""
    indices = list(range(len(targets)))
    while len(indices) > 1:
        position = len(find_common_prefix([targets[index].token_ids for index in indices]))
        _, token = max((log_probabilities[index][position], targets[index].token_ids[position]) for index in indices)
        indices = [index for index in indices if targets[index].token_ids[position] == token]
    return indices[0]
