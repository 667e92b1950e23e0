"""Batched decoding that avoids repeated computation and returns the same LLM tokens as plain decoding.

- The prompts' common prefix is computed once, and cached across calls.
- Samples of one prompt share a batch row until their tokens differ.
- Each forward pass also verifies a draft of the next tokens, and accepts the part that matches the model's samples.
- A finished reply leaves the batch.
- The host waits for the device once per forward pass, to read the sampled tokens. Its own state is in NumPy arrays.
"""

import copy
import inspect
import itertools
import statistics
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from transformers import LlamaModel
from transformers.cache_utils import DynamicCache, DynamicLayer

from actors.backends.ngram_draft import NgramDraftModel

# The Transformers version that vLLM pins uses the older name, and would silently ignore the newer one.
_CACHE_ARGUMENT = "cache" if "cache" in inspect.signature(LlamaModel.forward).parameters else "past_key_values"
# The number of logits that are sampled at once. They fit in a CPU's cache, and need about 0.5 GiB on a GPU.
_CPU_SAMPLING_CHUNK_SIZE = 2**18
_GPU_SAMPLING_CHUNK_SIZE = 2**25


def supports_custom_mask(model: Any) -> bool:
    """Return whether the attention mask of `model` may exclude tokens at any position.

    It may not if the model has a sliding window or a recurrent state, which masked tokens would shift.
    """
    layers = DynamicCache(config=model.config).layers
    return bool(model.is_backend_compatible()) and all(type(layer) is DynamicLayer for layer in layers)


def find_common_prefix(sequences: Sequence[list[int]] | Sequence[tuple[int, ...]]) -> list[int]:
    """Return the longest prefix of all `sequences`, which is that of the lexicographically first and last."""
    pairs = zip(min(sequences), max(sequences), strict=False)
    return [token for token, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)]


class _Row(NamedTuple):
    """One row of the batch.

    Attributes:
        sample_indices: The samples that have this row's prompt and, so far, this row's reply.
        reply: The tokens generated so far.
        pending_tokens: The tokens that are not yet in the KV cache.
    """

    sample_indices: list[int]
    reply: list[int]
    pending_tokens: Sequence[int]


class BatchDecoder:
    """Generates replies with a Transformers causal language model.

    Attributes:
        stop_token_ids: The tokens that end a reply.
        cancel_event: Once it is set, from any thread, `generate` returns incomplete replies after the current pass.
    """

    def __init__(
        self, model: Any, stop_token_ids: set[int], temperature: float, token_limit: int, top_p: float = 1.0
    ) -> None:
        self.model = model
        self.stop_token_ids = stop_token_ids
        self.cancel_event = threading.Event()
        self._temperature = temperature
        self._top_p = top_p
        self._token_limit = token_limit
        self._supports_custom_mask = supports_custom_mask(model)
        self._draft_model = NgramDraftModel()
        self._prefix: list[int] | None = None
        self._prefix_cache: DynamicCache | None = None

    def clear_prefix_cache(self) -> None:
        """Discard the cached prefix. Call this after the weights change."""
        self._prefix = None
        self._prefix_cache = None

    def generate(self, prompts: list[list[int]], seeds: list[int]) -> list[list[int]]:
        """Sample one reply per prompt.

        Args:
            prompts: The token IDs of each prompt.
            seeds: One seed per prompt. A reply's random numbers depend only on its own seed.

        Returns:
            The token IDs of each reply, including its stop token.
        """
        sample_indices_by_prompt = defaultdict(list)
        for sample_index, prompt in enumerate(prompts):
            sample_indices_by_prompt[tuple(prompt)].append(sample_index)
        replies: list[list[int]] = [[] for _ in prompts]
        uniform_samples = torch.stack([_sample_uniform(seed, self._token_limit) for seed in seeds]).numpy()
        with torch.no_grad():
            prefix_length, cache = self._create_cache([list(prompt) for prompt in sample_indices_by_prompt])
            rows = [_Row(indices, [], prompt[prefix_length:]) for prompt, indices in sample_indices_by_prompt.items()]
            mask = np.ones((len(rows), prefix_length), dtype=np.bool_)
            while rows and not self.cancel_event.is_set():
                drafts = self._propose_drafts(rows)
                logits, mask = self._score_drafts(rows, drafts, mask, cache)
                tokens_by_row = self._sample_tokens(rows, drafts, logits, uniform_samples)
                next_rows, parent_indices, rejected_counts = [], [], []
                for row_index, (row, draft) in enumerate(zip(rows, drafts, strict=True)):
                    for branch in _split_row(row, draft, tokens_by_row[row_index]):
                        for sample_index in branch.sample_indices:
                            replies[sample_index] = branch.reply
                        if branch.reply[-1] not in self.stop_token_ids and len(branch.reply) < self._token_limit:
                            accepted_count = len(branch.reply) - len(row.reply) - 1
                            next_rows.append(branch)
                            parent_indices.append(row_index)
                            rejected_counts.append(len(draft) - accepted_count)
                if not next_rows:
                    break
                if parent_indices != list(range(len(rows))):
                    cache.reorder_cache(self._create_tensor(parent_indices))
                mask = _mask_rejected_tokens(mask[parent_indices], rejected_counts)
                rows = next_rows
        for reply in replies:
            self._draft_model.update_counts(reply)
        return replies

    def _create_cache(self, prompts: list[list[int]]) -> tuple[int, DynamicCache]:
        """Return the length of the common prefix, and a KV cache that holds the prefix once per prompt.

        The cached prefix can only shrink. After one or two steps it is the text of the rules, and is never recomputed.
        """
        prefix = []
        if self._supports_custom_mask:
            # A prompt's last token is excluded, because its logits are needed.
            sequences = [prompt[:-1] for prompt in prompts]
            if self._prefix is not None:
                sequences.append(self._prefix)
            prefix = find_common_prefix(sequences)
        if not prefix:
            return 0, DynamicCache(config=self.model.config)
        if prefix != self._prefix or self._prefix_cache is None:
            self._prefix = prefix
            self._prefix_cache = DynamicCache(config=self.model.config)
            self._run_model([prefix], self._prefix_cache, logits_to_keep=1)
        cache = copy.deepcopy(self._prefix_cache)
        cache.batch_repeat_interleave(len(prompts))
        return len(prefix), cache

    def _propose_drafts(self, rows: list[_Row]) -> list[list[int]]:
        """Return a draft per row, truncated near the median length, because all rows are padded to the longest."""
        if not self._supports_custom_mask:  # Rejected tokens could not be masked.
            return [[] for _ in rows]
        drafts = [
            self._draft_model.propose_tokens(row.reply, self._token_limit - len(row.reply) - 1, self.stop_token_ids)
            for row in rows
        ]
        median_length = statistics.median_high(map(len, drafts))
        max_length = median_length + 1 if median_length else 0
        return [draft[:max_length] for draft in drafts]

    def _score_drafts(
        self, rows: list[_Row], drafts: list[list[int]], mask: NDArray[np.bool_], cache: DynamicCache
    ) -> tuple[torch.Tensor, NDArray[np.bool_]]:
        """Run one forward pass over each row's pending tokens and draft, padded on the left.

        Returns:
            The logits of the last positions, which verify the drafts, and `mask` extended by the new positions.
        """
        inputs = [[*row.pending_tokens, *draft] for row, draft in zip(rows, drafts, strict=True)]
        width = max(map(len, inputs))
        padding_lengths = np.array([width - len(tokens) for tokens in inputs])
        mask = np.hstack([mask, np.arange(width) >= padding_lengths[:, None]])
        logit_count = max(map(len, drafts)) + 1
        output = self._run_model(
            [[0] * (width - len(tokens)) + tokens for tokens in inputs],
            cache,
            attention_mask=self._create_attention_mask(mask, width),
            position_ids=self._create_tensor((mask.cumsum(axis=1)[:, -width:] - 1).clip(min=0)),
            # An integer would select a slice, for which PyTorch copies the output layer's weights once per row.
            logits_to_keep=self._create_tensor(range(width - logit_count, width)),
        )
        return output.logits, mask

    def _create_attention_mask(self, mask: NDArray[np.bool_], width: int) -> torch.Tensor | None:
        """Return the model's attention mask for the last `width` positions of `mask`.

        Transformers would read a two-dimensional mask back from the device, to find out whether it excludes any token.
        """
        if not self._supports_custom_mask:
            return self._create_tensor(mask).long()
        if mask.all():
            return None
        positions = torch.arange(mask.shape[1], device=self.model.device)
        can_attend = self._create_tensor(mask)[:, None, None] & (positions <= positions[-width:, None])
        additive_mask = torch.zeros_like(can_attend, dtype=self.model.dtype)
        return additive_mask.masked_fill_(~can_attend, torch.finfo(additive_mask.dtype).min)

    def _sample_tokens(
        self, rows: list[_Row], drafts: list[list[int]], logits: torch.Tensor, uniform_samples: NDArray[np.float64]
    ) -> list[list[list[int]]]:
        """Return the token that each sample draws before and after each token of its draft, by row and by sample."""
        logit_count = logits.shape[1]
        # The positions of all rows are concatenated, without those of the padding.
        logit_indices = [
            (row_index + 1) * logit_count + offset
            for row_index, draft in enumerate(drafts)
            for offset in range(-len(draft) - 1, 0)
        ]
        bounds = itertools.accumulate((len(draft) + 1 for draft in drafts), initial=0)
        spans = list(itertools.starmap(slice, itertools.pairwise(bounds)))
        quantiles = np.zeros((len(logit_indices), max(len(row.sample_indices) for row in rows)))
        for row, draft, span in zip(rows, drafts, spans, strict=True):
            positions = slice(len(row.reply), len(row.reply) + len(draft) + 1)
            quantiles[span, : len(row.sample_indices)] = uniform_samples[row.sample_indices, positions].T

        chunk_size = _CPU_SAMPLING_CHUNK_SIZE if logits.is_cpu else _GPU_SAMPLING_CHUNK_SIZE
        chunk_length = max(chunk_size // logits.shape[2], 1)
        index_chunks = self._create_tensor(logit_indices).split(chunk_length)
        quantile_chunks = self._create_tensor(quantiles).split(chunk_length)
        logits = logits.flatten(0, 1)
        token_chunks = [
            self._select_tokens(logits.index_select(0, indices), chunk_quantiles)
            for indices, chunk_quantiles in zip(index_chunks, quantile_chunks, strict=True)
        ]
        tokens = torch.cat(token_chunks).numpy(force=True)
        return [tokens[span, : len(row.sample_indices)].T.tolist() for row, span in zip(rows, spans, strict=True)]

    def _select_tokens(self, logits: torch.Tensor, quantiles: torch.Tensor) -> torch.Tensor:
        """Return the token at each of `quantiles[i]` in the distribution of `logits[i]`, for each i."""
        if self._temperature == 0:
            return logits.max(dim=1, keepdim=True).indices.expand_as(quantiles)
        probabilities = (logits.float() / self._temperature).softmax(dim=1)
        if self._top_p < 1:
            sorted_probabilities, token_ids = probabilities.sort(dim=1, descending=True)
            is_kept = sorted_probabilities.cumsum(dim=1) - sorted_probabilities < self._top_p
            probabilities.scatter_(1, token_ids, sorted_probabilities * is_kept)
        cdf = probabilities.cumsum(dim=1, dtype=torch.float64)
        return torch.searchsorted(cdf, quantiles * cdf[:, -1:])

    def _run_model(self, token_ids: list[list[int]], cache: DynamicCache, **options: object) -> Any:
        return self.model(self._create_tensor(token_ids), use_cache=True, **{_CACHE_ARGUMENT: cache}, **options)

    def _create_tensor(self, values: ArrayLike) -> torch.Tensor:
        """Copy `values` to the model's device, without waiting for the work that is queued there."""
        return torch.from_numpy(np.asarray(values)).to(self.model.device, non_blocking=True)


def _split_row(row: _Row, draft: list[int], tokens_by_sample: list[list[int]]) -> Iterator[_Row]:
    """Yield one row per distinct continuation of the samples in `row`.

    Each sample accepts the draft up to the first position at which it has sampled another token, and adds that token.
    """
    sample_indices_by_continuation = defaultdict(list)
    for sample_index, tokens in zip(row.sample_indices, tokens_by_sample, strict=True):
        accepted_count = len(find_common_prefix([tokens, draft]))
        sample_indices_by_continuation[tuple(tokens[: accepted_count + 1])].append(sample_index)
    for continuation, sample_indices in sample_indices_by_continuation.items():
        yield _Row(sample_indices, [*row.reply, *continuation], continuation[-1:])


def _mask_rejected_tokens(mask: NDArray[np.bool_], rejected_counts: list[int]) -> NDArray[np.bool_]:
    """Return `mask` without the last `rejected_counts[i]` positions of row i. Those tokens stay in the KV cache."""
    distance_from_end = np.arange(mask.shape[1])[::-1]
    return mask & (distance_from_end >= np.array(rejected_counts)[:, None])


def _sample_uniform(seed: int, count: int) -> torch.Tensor:
    return torch.rand(count, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
