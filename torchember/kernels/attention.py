"""The maximum logit and mean entropy of each attention head, from a bounded number of query rows.

Both measuring functions return `HeadSums`, and never wait for the device. Call them inside `disable_torch_modes`.
On small tensors the cost is the number of operators, so whatever can be computed from the sums is left to the host.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

MAX_EXACT_LOGITS = 2**18  # a call with more logits is sampled down to about this many, but to no fewer rows than:
MIN_SAMPLED_ROWS = 64  # per head
_ROWS_PER_SEQUENCE = 16  # a sample takes at least this many from each of its sequences, whose keys it must read
_CHUNK_NUMEL = 2**21  # the size of a temporary tensor
_MASKED_LOGIT = -1e8  # a row whose logits are all this low is fully masked, and is left out
_MIN_EXPONENT = -80.0  # avoids 0 * -inf and slow subnormal values
_MIN_ENTROPY = 1e-20  # a smaller one results from that limit, and becomes 0

type _Slices = tuple[slice, ...]


class HeadSums(NamedTuple):
    values: Tensor  # (3, heads) on the inputs' device: the maximum logit, the sum of entropies, the masked row count
    row_count: int  # per head
    is_sampled: bool

    def finalize(self, values: np.ndarray) -> np.ndarray:
        """Convert a host copy of `values` to one row per head: the maximum logit, the mean entropy, the number of query
        rows behind them, and 1 if those are a sample."""
        max_logits, entropy_sums, masked_counts = values
        results = np.empty((len(max_logits), 4))
        counts = results[:, 2] = self.row_count - masked_counts
        entropies = np.divide(entropy_sums, counts, out=np.full(len(counts), np.nan), where=counts > 0)
        results[:, 0] = np.where(counts > 0, max_logits, -np.inf)
        results[:, 1], results[:, 3] = np.where(entropies <= _MIN_ENTROPY, 0, entropies), self.is_sampled
        return results


def measure_logits(logits: Tensor, head_count: int) -> HeadSums:
    """Measure the input of a softmax. See `_expose_heads` for how `head_count` relates to its shape."""
    logits = _expose_heads(logits, head_count)
    masked_logit = max(_MASKED_LOGIT, torch.finfo(logits.dtype).min)

    def get_logits(batches: _Slices, heads: slice, rows: slice) -> Tensor:
        return _upcast(logits[*batches, heads, rows])

    return _measure_heads(logits.shape, get_logits, masked_logit)


def measure_scaled_dot_product(
    query: Tensor, key: Tensor, mask: Tensor | None, *, is_causal: bool, scale: float | None, head_count: int
) -> HeadSums:
    """Measure the logits that `scaled_dot_product_attention` computes from these arguments."""
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    is_grouped = query.ndim > 2 and key.ndim > 2 and 1 < key.shape[-3] < query.shape[-3]
    if is_grouped:
        leading_shape = (*np.broadcast_shapes(query.shape[:-3], key.shape[:-3]), query.shape[-3])
        head_count = query.shape[-3]
    elif (leading_shape := query.shape[:-2]) != key.shape[:-2]:
        leading_shape = np.broadcast_shapes(query.shape[:-2], key.shape[:-2])
    query = _expose_heads(_expand(query, leading_shape), head_count)
    if is_grouped:
        key = key.expand(*leading_shape[:-1], -1, -1, -1)
    else:
        key = _expose_heads(_expand(key, leading_shape), head_count)
    query_count, key_count, device = query.shape[-2], key.shape[-2], query.device
    masked_logit = _MASKED_LOGIT
    if mask is not None:
        mask = _expose_heads(mask.expand(*leading_shape, query_count, key_count), head_count)
        if mask.is_floating_point():
            masked_logit = max(masked_logit, torch.finfo(mask.dtype).min / 2)

    def get_logits(batches: _Slices, heads: slice, rows: slice) -> Tensor:
        queries = _upcast(query[*batches, heads, rows]) * scale
        key_heads: Tensor | slice = heads
        if is_grouped:
            key_heads = torch.arange(head_count, device=device)[heads] // (head_count // key.shape[-3])
        chunk_length = max(_CHUNK_NUMEL * queries.shape[-2] // queries.numel(), 1)
        chunks = [
            queries @ _upcast(key[*batches, key_heads, start : start + chunk_length]).mT
            for start in range(0, key_count, chunk_length)
        ]
        logits = torch.cat(chunks, -1) if len(chunks) > 1 else chunks[0]
        if mask is not None:
            rows_mask = mask[*batches, heads, rows]
            logits = logits.add_(rows_mask) if mask.is_floating_point() else logits.where(rows_mask, -math.inf)
        if is_causal:
            positions = torch.arange(max(query_count, key_count), device=device)
            logits.masked_fill_(positions[:key_count] > positions[rows, None], -math.inf)
        return logits

    return _measure_heads((*query.shape[:-1], key_count), get_logits, masked_logit)


def _expand(tensor: Tensor, leading_shape: tuple[int, ...]) -> Tensor:
    return tensor if tensor.shape[:-2] == leading_shape else tensor.expand(*leading_shape, -1, -1)


def _expose_heads(tensor: Tensor, head_count: int) -> Tensor:
    """Return `tensor` with the shape (batch dimensions..., `head_count`, rows, columns).

    The heads are the third dimension from the end, the minor part of it, or that dimension together with the one
    before it. Only the last case, which is for grouped heads in five dimensions, can copy.
    """
    tensor = tensor if tensor.ndim > 2 else tensor[None]
    if head_count > tensor.shape[-3]:
        return tensor.flatten(-4, -3)
    return tensor.unflatten(-3, (-1, head_count)) if head_count < tensor.shape[-3] else tensor


def _upcast(tensor: Tensor) -> Tensor:
    return tensor if tensor.itemsize >= 4 else tensor.float()


def _select_evenly(size: int, max_count: int) -> slice:
    """Return a slice of at most `max_count` evenly spaced indices below `size`."""
    stride = math.ceil(size / max(max_count, 1))
    return slice((size - 1) % stride - (size - 1) % stride // 2, size, stride)


def _select_rows(shape: tuple[int, ...]) -> tuple[_Slices, slice, int]:
    """Return the slices of the batch dimensions and of the query rows to measure, and the row count per head."""
    *batch_shape, head_count, query_count, key_count = shape
    max_row_count = max(MAX_EXACT_LOGITS // (head_count * key_count), min(MIN_SAMPLED_ROWS, _CHUNK_NUMEL // key_count))
    max_sequence_count, sequence_count, batches = max_row_count // min(query_count, _ROWS_PER_SEQUENCE), 1, []
    for size in batch_shape:
        batches.append(_select_evenly(size, max_sequence_count // sequence_count))
        sequence_count *= len(range(size)[batches[-1]])
    rows = _select_evenly(query_count, max_row_count // sequence_count)
    return tuple(batches), rows, sequence_count * len(range(query_count)[rows])


def _measure_heads(
    shape: tuple[int, ...], get_logits: Callable[[_Slices, slice, slice], Tensor], masked_logit: float
) -> HeadSums:
    """Measure logits of shape (batch dimensions..., heads, queries, keys), a few heads at a time."""
    *batch_shape, head_count, query_count, key_count = shape
    batches, rows, row_count = _select_rows(shape)
    heads_per_chunk = max(_CHUNK_NUMEL // (row_count * key_count), 1)
    chunks = [
        _sum_rows(get_logits(batches, slice(start, start + heads_per_chunk), rows), masked_logit)
        for start in range(0, head_count, heads_per_chunk)
    ]
    values = torch.cat(chunks, 1) if len(chunks) > 1 else chunks[0]
    return HeadSums(values, row_count, row_count < math.prod(batch_shape) * query_count)


def _sum_rows(logits: Tensor, masked_logit: float) -> Tensor:
    """Return `HeadSums.values` for logits of shape (batch dimensions..., heads, rows, keys)."""
    maxima = logits.amax(-1, keepdim=True)
    shifted = (logits - maxima).clamp_(min=_MIN_EXPONENT)
    weights = shifted.exp()
    totals, is_masked = weights.sum(-1, keepdim=True), maxima <= masked_logit
    entropies = totals.log().addcdiv_(weights.mul_(shifted).sum(-1, keepdim=True), totals, value=-1)
    dims = (*range(logits.ndim - 3), -2, -1)
    entropy_sums, masked_counts = (
        entropies.masked_fill_(is_masked, 0).sum(dims),
        is_masked.sum(dims, dtype=maxima.dtype),
    )
    return torch.stack([maxima.amax(dims), entropy_sums, masked_counts])
