"""Recognizes attention among torch calls, and measures its heads.

Attention is a call of `scaled_dot_product_attention`, or this sequence: a matrix product of two activations, a softmax
over its last dimension, and a matrix product with the result. Other calls may come between, such as masks and dropout.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchember.kernels import UnsupportedTensorError
from torchember.kernels.attention import HeadSums, measure_logits, measure_scaled_dot_product
from torchember.kernels.layouts import PLAIN_TENSOR_TYPES
from torchember.record.buffer.row_buffer import IndexedValues
from torchember.record.internals.data_flow import ModuleCall, TensorTags, get_argument, is_last_dim, list_tensors
from torchember.record.state.tracked import TrackedModule
from torchember.torch_private import get_view_base, is_functorch_wrapped

MAX_HEADS = 1024  # in one module call
FUSED_FUNCTION = "scaled_dot_product_attention"
MATRIX_PRODUCTS = frozenset({"matmul", "__matmul__", "bmm", "baddbmm", "baddbmm_", "mm", "einsum"})
_PROJECTIONS = frozenset({"linear", "addmm", "conv1d", "conv2d", "conv3d", "embedding"})


@dataclass(eq=False)
class _Scores:
    """The tag of a product of two activations, and of the tensors that are computed from it."""

    modules: set[TrackedModule] = field(default_factory=set)  # whose code has handled those tensors
    is_normalized: bool = False  # by a softmax
    head_statistics: HeadSums | UnsupportedTensorError | None = None  # until the probabilities are first used


class AttentionRecognizer:
    """The state of one outermost call. Call its methods inside `disable_torch_modes`.

    Attributes:
        involved_modules: The modules that must be observed to see the same attention again.
    """

    def __init__(self) -> None:
        self.tags: TensorTags[_Scores] = TensorTags()
        self.involved_modules: set[TrackedModule] = set()

    def observe_fused_call(
        self, call: ModuleCall, args: tuple[Any, ...], kwargs: dict[str, Any], head_count: int | None
    ) -> None:
        """Handle `scaled_dot_product_attention`. Raise `UnsupportedTensorError` if its tensors cannot be read."""
        self.involved_modules.add(call.module)
        query, key = get_argument(args, kwargs, 0, "query"), get_argument(args, kwargs, 1, "key")
        mask, is_causal = get_argument(args, kwargs, 3, "attn_mask"), get_argument(args, kwargs, 5, "is_causal", False)
        _check_readable(list_tensors([query, key, mask]))
        if query.numel() and key.numel():
            head_count = query.shape[-3] if query.ndim > 3 else head_count or _infer_head_count(query, call)
            statistics = measure_scaled_dot_product(
                query, key, mask, is_causal=is_causal, scale=kwargs.get("scale"), head_count=head_count
            )
            call.head_statistics.append(statistics)

    def observe_call(
        self, call: ModuleCall, name: str, inputs: list[Tensor], outputs: list[Tensor], dim: Any, head_count: int | None
    ) -> None:
        """Handle any other function. `dim` is its dimension argument, if it is a softmax."""
        scores = self.tags.find_tag(inputs)
        if name in MATRIX_PRODUCTS and len(inputs) > 1:
            if scores is not None and scores.is_normalized:
                self._complete_attention(call, scores)
            elif not any(map(_is_parameter, inputs[-2:])):
                self.tags.set_tag(outputs, _Scores({call.module}))
        elif scores is not None and name not in _PROJECTIONS:
            scores.modules.add(call.module)
            if name == "softmax" and is_last_dim(dim, logits := inputs[0]) and logits.ndim > 1 and logits.numel():
                scores = _Scores(scores.modules, True, _measure_softmax_input(logits, call, head_count))
            self.tags.set_tag(outputs, scores)

    def _complete_attention(self, call: ModuleCall, scores: _Scores) -> None:
        self.involved_modules |= {call.module, *scores.modules}
        statistics, scores.head_statistics = scores.head_statistics, None
        if isinstance(statistics, UnsupportedTensorError):
            raise statistics
        if statistics is not None:
            call.head_statistics.append(statistics)


def number_heads(head_statistics: list[HeadSums]) -> IndexedValues:
    """Return the entries of a module call's heads. Those of several attention calls are numbered consecutively."""

    def finalize(*arrays: np.ndarray) -> np.ndarray:
        values = np.concatenate(list(map(HeadSums.finalize, head_statistics, arrays, strict=True)))[:MAX_HEADS]
        return np.column_stack([np.arange(len(values)), values])

    return IndexedValues([sums.values for sums in head_statistics], finalize)


def is_readable(tensor: Tensor) -> bool:
    """Return whether torch operators on `tensor` give this process's values, and have no other effect."""
    return type(tensor) in PLAIN_TENSOR_TYPES and not (
        tensor.is_nested or tensor.layout != torch.strided or tensor.is_meta or is_functorch_wrapped(tensor)
    )


def _check_readable(tensors: list[Tensor]) -> None:
    if not all(map(is_readable, tensors)):
        raise UnsupportedTensorError("The attention's tensors are nested, a tensor subclass, or inside torch.func.")


def _measure_softmax_input(
    logits: Tensor, call: ModuleCall, head_count: int | None
) -> HeadSums | UnsupportedTensorError:
    """Measure `logits` at once, because keeping them until the softmax is known to be attention would cost memory."""
    try:
        _check_readable([logits])
    except UnsupportedTensorError as error:
        return error.with_traceback(None)
    return measure_logits(logits, head_count or _infer_head_count(logits, call))


def _is_parameter(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) or isinstance(get_view_base(tensor), nn.Parameter)


def _infer_head_count(tensor: Tensor, call: ModuleCall) -> int:
    """Return the number of heads in queries or logits, whose second dimension from the end indexes the queries.

    With three dimensions, the first may be batch * heads. With five, the heads may be grouped. Both show as more
    rows than the module's input has tokens.
    """
    shape, token_shape = tensor.shape, call.input_shape[:-1]
    rows_per_token = 0.0
    if len(token_shape) <= 2 and shape[-2] in token_shape and all(token_shape):
        rows_per_token = math.prod(shape[:-1]) / math.prod(token_shape)
    if len(shape) == 3 and rows_per_token >= 1 and rows_per_token.is_integer() and shape[0] % rows_per_token == 0:
        return int(rows_per_token)
    if len(shape) > 4 and rows_per_token == shape[-4] * shape[-3]:
        return int(rows_per_token)
    return shape[-3] if len(shape) > 3 else 1
