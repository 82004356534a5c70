"""Follows tensors through torch calls, by tagging the results of each call that has a tagged argument."""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from torchember.kernels.attention import HeadSums
from torchember.record.state.tracked import TrackedModule


@dataclass(eq=False)
class Selection:
    """One choice of experts. It counts as routing once the indices are used; see `routing.py`."""

    indices: Tensor
    expert_count: int
    is_used: bool = False
    is_sorted: bool = False


@dataclass(eq=False)
class ModuleCall:
    """What has been observed in the code of one module call, without that of its submodules."""

    module: TrackedModule
    input_shape: tuple[int, ...]  # of its first floating-point input, or ()
    head_statistics: list[HeadSums] = field(default_factory=list)  # one for each attention call
    selections: list[Selection] = field(default_factory=list)


class TensorTags[Tag]:
    """A mapping from tensors to tags, which keeps no tensor alive."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[Tensor], Tag]] = {}

    def __bool__(self) -> bool:
        return bool(self._entries)

    def set_tag(self, tensors: Iterable[Tensor], tag: Tag) -> None:
        for tensor in tensors:
            self._entries[id(tensor)] = (weakref.ref(tensor), tag)

    def get_tag(self, tensor: Tensor) -> Tag | None:
        entry = self._entries.get(id(tensor))
        return entry[1] if entry and entry[0]() is tensor else None

    def find_tag(self, tensors: Iterable[Tensor]) -> Tag | None:
        """Return the tag of the first of `tensors` that has one."""
        for tensor in tensors:
            if (tag := self.get_tag(tensor)) is not None:
                return tag
        return None


def list_tensors(values: Iterable[Any]) -> list[Tensor]:
    """Return the tensors among `values` and inside its tuples and lists."""
    tensors = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
        elif isinstance(value, tuple | list):
            tensors += [item for item in value if isinstance(item, Tensor)]
    return tensors


def get_argument(args: tuple[Any, ...], kwargs: dict[str, Any], index: int, name: str, default: Any = None) -> Any:
    return args[index] if index < len(args) else kwargs.get(name, default)


def is_last_dim(dim: Any, tensor: Tensor) -> bool:
    return isinstance(dim, int) and dim in (-1, tensor.ndim - 1)
