"""Scores a batch of sequences while computing each common prefix once.

All prompts share the rules, a GRPO group shares its prompt, and its replies share their first LLM tokens. The sequences
are therefore packed into rows as prefix trees, with a mask that lets each token attend only to its ancestors. Values
and gradients equal those of the padded batch.
"""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from actors.backends.decoding import find_common_prefix

type _TokenIds = tuple[int, ...]

# The label of a position that is not scored, as in PyTorch's cross entropy.
IGNORE_INDEX = -100
# The row length at which attention costs as much as the rest of the model, as a multiple of the hidden size.
_ATTENTION_BREAK_EVEN = 2
_ROW_LIMIT_SEARCH_STEPS = 128


class _PrefixTree:
    """A prefix tree whose nodes are in depth-first order.

    The last token of a sequence is only a label and never an input, so it has no node.

    Attributes:
        tokens: The token of each node.
        depths: The position of each node within its sequences.
        subtree_ends: For each node, the index that follows its last descendant.
        paths: For each sequence, the indices of its nodes.
    """

    def __init__(self, sorted_sequences: Sequence[_TokenIds]) -> None:
        self.tokens: list[int] = []
        self.depths: list[int] = []
        self.subtree_ends: list[int] = []
        self.paths: list[list[int]] = []
        path: list[int] = []
        for sequence, shared_length in zip(sorted_sequences, _count_shared_nodes(sorted_sequences), strict=True):
            new_tokens = sequence[shared_length:-1]
            first_new_node = len(self.tokens)
            self.tokens += new_tokens
            self.depths += range(shared_length, len(sequence) - 1)
            self.subtree_ends += [0] * len(new_tokens)
            path = [*path[:shared_length], *range(first_new_node, len(self.tokens))]
            for node in path:
                self.subtree_ends[node] = len(self.tokens)
            self.paths.append(path)


def _count_shared_nodes(sequences: Sequence[_TokenIds]) -> list[int]:
    """Return, for each sequence, the number of input tokens that it shares with the previous sequence."""
    return [
        len(find_common_prefix([previous[:-1], current[:-1]]))
        for previous, current in itertools.pairwise([(), *sequences])
    ]


def _split_into_rows(sorted_sequences: list[_TokenIds], hidden_size: int) -> list[list[_TokenIds]]:
    """Split the sequences into the consecutive groups that have the lowest estimated cost as one tree per row.

    Long rows share more prefixes, and short rows make attention cheaper.
    """
    new_node_counts = [
        len(sequence) - 1 - shared_length
        for sequence, shared_length in zip(sorted_sequences, _count_shared_nodes(sorted_sequences), strict=True)
    ]

    def evaluate_limit(max_row_length: int) -> tuple[int, list[int]]:
        """Fill rows greedily. Return the cost, and the index of each row's first sequence."""
        row_starts = [0]
        row_lengths = [0]
        for index, sequence in enumerate(sorted_sequences):
            if index > 0 and row_lengths[-1] + new_node_counts[index] > max_row_length:
                row_starts.append(index)
                row_lengths.append(len(sequence) - 1)
            else:
                row_lengths[-1] += new_node_counts[index]
        padded_length = max(row_lengths)
        cost_per_token = _ATTENTION_BREAK_EVEN * hidden_size + padded_length
        return len(row_starts) * padded_length * cost_per_token, row_starts

    # The candidates form a geometric series, from the longest sequence to one row that holds every sequence.
    min_limit = max(map(len, sorted_sequences)) - 1
    max_limit = sum(new_node_counts)
    candidate_limits = (
        round(min_limit * (max_limit / min_limit) ** (step / _ROW_LIMIT_SEARCH_STEPS))
        for step in range(_ROW_LIMIT_SEARCH_STEPS + 1)
    )
    _, row_starts = min(map(evaluate_limit, candidate_limits))
    return [sorted_sequences[start:stop] for start, stop in itertools.pairwise([*row_starts, len(sorted_sequences)])]


def _build_model_inputs(
    trees: list[_PrefixTree], row_length: int, input_ids: torch.Tensor, dtype: torch.dtype
) -> dict[str, torch.Tensor]:
    """Return the model's inputs with one tree per row, on the device of `input_ids`. `dtype` is that of the mask."""

    def pad_rows(rows: list[list[int]]) -> torch.Tensor:
        return input_ids.new_tensor([row + [0] * (row_length - len(row)) for row in rows])

    key_indices = torch.arange(row_length, device=input_ids.device)
    query_indices = key_indices[:, None]
    # A padding token attends to itself.
    subtree_ends = torch.maximum(pad_rows([tree.subtree_ends for tree in trees]), key_indices + 1)
    # A query attends to each key whose subtree contains it. The shape is [row, 1, query, key].
    can_attend = (key_indices <= query_indices) & (query_indices < subtree_ends[:, None, None, :])
    return {
        "input_ids": pad_rows([tree.tokens for tree in trees]),
        "position_ids": pad_rows([tree.depths for tree in trees]),
        "attention_mask": torch.where(can_attend, 0, torch.finfo(dtype).min).to(dtype),
    }


class PrefixTreeBatch(NamedTuple):
    """A padded batch, repacked as prefix trees for TRL's fused output layer.

    A score is the model's output for one node and one label.

    Attributes:
        inputs: The model's keyword arguments. "shift_labels" holds the label of each score.
        scored_nodes: The node of each score, as an index into the flattened rows.
        score_indices: For each position of the padded batch, the index of its score, or -1 if it has no label.
    """

    inputs: dict[str, torch.Tensor]
    scored_nodes: torch.Tensor
    score_indices: torch.Tensor

    @classmethod
    def from_padded_batch(
        cls,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor,
        labels: torch.Tensor,
        model: Any,
        *,
        merge_scores: bool,
    ) -> PrefixTreeBatch:
        """Repack a padded batch.

        Args:
            input_ids: Token IDs with the shape [sequence, position].
            attention_mask: Zero at padding, with the same shape.
            labels: The token to score at each position, or `IGNORE_INDEX`, with the same shape. They are not shifted.
            model: The model, whose hidden size and dtype are used.
            merge_scores: Whether sequences with the same prefix and label share one score. A loss that sums over the
                scores needs False.
        """
        columns_by_sequence = [
            [column for column, is_token in enumerate(mask) if is_token] for mask in attention_mask.tolist()
        ]
        sequences = [
            tuple(token_ids[column] for column in columns)
            for token_ids, columns in zip(input_ids.tolist(), columns_by_sequence, strict=True)
        ]
        rows = _split_into_rows(sorted(set(sequences)), model.config.get_text_config().hidden_size)
        trees = [_PrefixTree(row) for row in rows]
        row_length = max(len(tree.tokens) for tree in trees)
        paths_by_sequence = {}
        for row_index, (row, tree) in enumerate(zip(rows, trees, strict=True)):
            for sequence, path in zip(row, tree.paths, strict=True):
                paths_by_sequence[sequence] = row_index * row_length, path

        # A score's key is (node, label, group). Scores are merged only within a group.
        score_indices_by_key: dict[tuple[int, int, int], int] = {}
        score_indices = [[-1] * input_ids.shape[1] for _ in sequences]
        for index, (sequence, sequence_labels) in enumerate(zip(sequences, labels.tolist(), strict=True)):
            row_offset, path = paths_by_sequence[sequence]
            group = 0 if merge_scores else index
            for node, column in zip(path, columns_by_sequence[index][1:], strict=True):
                if sequence_labels[column] != IGNORE_INDEX:
                    key = row_offset + node, sequence_labels[column], group
                    score_indices[index][column] = score_indices_by_key.setdefault(key, len(score_indices_by_key))

        if not score_indices_by_key:  # The loss of a batch without labels must still depend on the weights.
            score_indices_by_key[0, 0, 0] = 0

        inputs = _build_model_inputs(trees, row_length, input_ids, model.dtype)
        inputs["shift_labels"] = input_ids.new_tensor([[label for _, label, _ in score_indices_by_key]])
        scored_nodes = input_ids.new_tensor([node for node, _, _ in score_indices_by_key])
        return cls(inputs, scored_nodes, input_ids.new_tensor(score_indices))

    @contextlib.contextmanager
    def select_scored_nodes(self, model: Any) -> Iterator[None]:
        """Within this context, pass only the scored nodes' hidden states to the output layer of the PEFT `model`."""

        def select_hidden_states(module: object, arguments: object, output: Any) -> None:
            output.last_hidden_state = output.last_hidden_state.flatten(0, 1)[self.scored_nodes][None]

        with model.get_base_model().base_model.register_forward_hook(select_hidden_states):
            yield

    def unpack_scores(self, scores: torch.Tensor) -> torch.Tensor:
        """Convert `scores` from the shape [1, score] to that of the padded batch, with 0 where there is no label."""
        has_label = self.score_indices >= 0
        return scores[0, self.score_indices].masked_fill(~has_label, 0)
