"""Finds the channels with the largest magnitudes in a block's output."""

import numpy as np
import torch
from torch import Tensor, nn

from torchember.record.buffer.row_buffer import IndexedValues
from torchember.schema.statistics import CHANNELS

_MAX_COPIED_NUMEL = 2**16  # a copy of a small output saves two operators


def find_channel_dim(block: nn.Module, shape: tuple[int, ...]) -> int:
    """Return the dimension of the channels in the output of `block`: 1 after a convolution, else the last.

    If only the other one has the width of the block's last weight, the block has permuted its output.
    """
    weight = next((tensor for tensor in reversed(list(block.parameters())) if tensor.ndim > 1), None)
    if weight is None:
        return 1 if len(shape) > 3 else -1
    is_convolution = any(weight is getattr(module, "weight", None) for module in block.modules() if _has_kernel(module))
    widths = weight.shape[:2] if is_convolution else weight.shape[-2:]
    dims = (1, -1) if is_convolution else (-1, 1)
    return next((dim for dim in dims if shape[dim] in widths), dims[0])


def find_top_channels(output: Tensor, channel_dim: int) -> IndexedValues:
    """Return an entry of (channel, largest magnitude) for each top channel."""
    dims = [dim for dim in range(output.ndim) if dim != channel_dim % output.ndim]
    if output.numel() <= _MAX_COPIED_NUMEL:
        magnitudes = output.abs().amax(dims)
    else:
        magnitudes = torch.maximum(output.amax(dims), output.amin(dims).neg_())
    return IndexedValues([magnitudes if output.itemsize >= 4 else magnitudes.float()], _select_largest)


def _select_largest(magnitudes: np.ndarray) -> np.ndarray:
    """NumPy sorts NaN last, so it counts as the largest."""
    first_index = max(len(magnitudes) - (CHANNELS.max_entries or 0), 0)
    channels = magnitudes.argpartition(first_index)[first_index:]
    return np.column_stack([channels, magnitudes[channels]])


def _has_kernel(module: nn.Module) -> bool:
    return hasattr(module, "kernel_size")
