"""Recognizes expert routing among torch calls, and counts the tokens of each expert.

A module is a router if it selects the largest of N scores for each token, the selected indices are used on activations
or returned, and there are N experts. The experts are a list of N modules or a parameter with N slices, in the module or
next to it. If the indices are sorted to permute the tokens, as with expert parallelism, no experts need to be found.
"""

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchember.record.buffer.row_buffer import IndexedValues
from torchember.record.internals.attention import is_readable
from torchember.record.internals.data_flow import ModuleCall, Selection, TensorTags, get_argument, is_last_dim
from torchember.record.state.tracked import TrackedModule
from torchember.torch_private import disable_torch_modes

MAX_EXPERTS = 4096
SELECTIONS = {"topk": 2, "max": 1, "argmax": 1}  # each with the index of its `dim` argument

_MAX_EXPERT_DEPTH = 2  # below the router or its parent
_SORTS = frozenset({"sort", "argsort"})
_REDUCTIONS = frozenset(
    {"sum", "mean", "all", "bincount", "histc", "count_nonzero"}
)  # as in accuracy or a balance loss
_HOST_READS = frozenset({"tolist", "item", "__index__", "__int__"})  # as in `experts[index]`


class RoutingRecognizer:
    """The state of one outermost call.

    Args:
        sorted_selections: The modules and expert counts whose indices were sorted. It is shared between calls, because
            another module may sort the indices after the router's row has been added.
    """

    def __init__(self, sorted_selections: set[tuple[TrackedModule, int]]) -> None:
        self.tags: TensorTags[tuple[TrackedModule, Selection]] = TensorTags()
        self._sorted_selections = sorted_selections

    def observe_selection(
        self, call: ModuleCall, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any
    ) -> bool:
        """Handle one of `SELECTIONS`, and return whether it selects along the last dimension of scores."""
        scores = get_argument(args, kwargs, 0, "input")
        dim = get_argument(args, kwargs, SELECTIONS[name], "dim", -1 if name == "topk" else None)
        if not (is_last_dim(dim, scores) and scores.is_floating_point() and scores.ndim > 1 and is_readable(scores)):
            return False
        indices = result if name == "argmax" else result[1]
        if not 1 < scores.shape[-1] <= MAX_EXPERTS or indices.numel() >= scores.numel():
            return False
        call.selections.append(Selection(indices.flatten().clone(), scores.shape[-1]))  # the model may modify them
        self.tags.set_tag([indices], (call.module, call.selections[-1]))
        return True

    def observe_call(self, name: str, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        """Handle any other function: follow the indices until they meet an activation."""
        tag = self.tags.find_tag(inputs)
        if tag is None or name in _REDUCTIONS:
            return
        module, selection = tag
        if any(tensor.is_floating_point() and self.tags.get_tag(tensor) is None for tensor in inputs):
            selection.is_used = True
            if selection.is_sorted:
                self._sorted_selections.add((module, selection.expert_count))
        elif name in _HOST_READS:
            selection.is_used = True
        else:
            selection.is_sorted |= name in _SORTS
            self.tags.set_tag(outputs, tag)

    def mark_returned(self, outputs: list[Tensor]) -> None:
        """Note that a submodule returns `outputs` to its caller."""
        for tag in filter(None, map(self.tags.get_tag, outputs)):
            tag[1].is_used = True


def count_tokens(selections: list[Selection]) -> IndexedValues:
    """Return an entry of (expert, token count) for each expert of each selection. `bincount` would wait for a GPU."""
    with disable_torch_modes():
        counts = [
            item.indices.new_zeros(item.expert_count).index_add_(0, item.indices, torch.ones_like(item.indices))
            for item in selections
        ]
    return IndexedValues(counts, _number_experts)


def _number_experts(*all_counts: np.ndarray) -> np.ndarray:
    return np.concatenate([np.column_stack([np.arange(len(counts)), counts]) for counts in all_counts])


def find_expert_counts(modules: Collection[nn.Module], attention_modules: Collection[nn.Module | None]) -> set[int]:
    """Return the sizes of the sets of experts in `modules`: a router and its parent.

    A list that contains the router or one of `attention_modules` is a stack of layers, and not a set of experts.
    """
    excluded_ids = set(map(id, (*modules, *attention_modules)))

    def iter_counts(module: nn.Module, depth: int) -> Iterator[int]:
        if isinstance(module, nn.ModuleList | nn.ModuleDict | nn.ParameterList):
            if excluded_ids.isdisjoint(map(id, module.modules())):
                yield len(module)
        elif not hasattr(module, "kernel_size"):  # a convolution's weight also has more than two dimensions
            yield from (len(tensor) for tensor in module.parameters(recurse=False) if tensor.ndim > 2)
            for child in module.children() if depth < _MAX_EXPERT_DEPTH else ():
                yield from iter_counts(child, depth + 1)

    return {count for module in modules for count in iter_counts(module, 0)}
