"""Hides the recorder's hooks, which have negative keys, from copies of a module and from torch's fused kernels."""

import copy
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from torchember.record.hooks import compiled
from torchember.torch_private.module_hooks import HOOK_TABLE_NAMES

HOOK_TABLES = tuple(HOOK_TABLE_NAMES.values())
HOOK_OPTION_TABLES = ("_forward_pre_hooks_with_kwargs", "_forward_hooks_always_called")


def hide_hooks(module: nn.Module, *, is_fusable: bool) -> None:
    """Make copying, pickling and scripting omit the hooks. If `is_fusable`, also exclude them from `len`."""
    for table_name in HOOK_TABLES:
        if is_fusable and not getattr(module, table_name):
            module.__dict__[table_name] = _UncountedHookTable()
    for name, function in _OVERRIDES.items():
        module.__dict__.setdefault(name, _MethodOverride(function, weakref.ref(module)))


def stop_hiding_hooks(module: nn.Module) -> None:
    """Undo `hide_hooks`."""
    for name, value in list(module.__dict__.items()):
        if isinstance(value, _MethodOverride):
            del module.__dict__[name]
        elif isinstance(value, _UncountedHookTable) and not value:
            module.__dict__[name] = OrderedDict()


class _UncountedHookTable(OrderedDict[int, Any]):
    """A hook table whose `len` excludes the recorder's hooks, except for compiled code.

    `TransformerEncoderLayer` skips its fused kernel if `len` finds a hook, and its outputs then differ.
    """

    def __len__(self) -> int:
        if torch.compiler.is_compiling() or compiled.was_traced():
            return super().__len__()
        return sum(key >= 0 for key in self)

    def __bool__(self) -> bool:
        return super().__len__() > 0

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, ([(key, hook) for key, hook in self.items() if key >= 0],)


class _MethodOverride(partial[Any]):
    """An instance attribute that replaces one of the module's copy methods. The subclass makes it recognizable."""


@contextmanager
def _remove_hooks_temporarily(ref: weakref.ref[nn.Module]) -> Iterator[Any]:
    """Yield the module without the recorder's hooks and method overrides."""
    module = ref()
    state = module.__dict__
    overrides = {name: state.pop(name) for name in _OVERRIDES if isinstance(state.get(name), _MethodOverride)}
    tables = {name: state[name] for name in (*HOOK_TABLES, *HOOK_OPTION_TABLES)}
    for name, table in tables.items():
        state[name] = OrderedDict((key, hook) for key, hook in table.items() if key >= 0)
    try:
        yield module
    finally:
        state.update(tables | overrides)


def _get_state_without_hooks(ref: weakref.ref[nn.Module]) -> Any:
    with _remove_hooks_temporarily(ref) as module:
        state = module.__getstate__()
        return dict(state) if state is module.__dict__ else state


def _deepcopy_without_hooks(ref: weakref.ref[nn.Module], memo: dict[int, Any]) -> nn.Module:
    with _remove_hooks_temporarily(ref) as module:
        return copy.deepcopy(module, memo)


def _prepare_scriptable_without_hooks(ref: weakref.ref[nn.Module]) -> nn.Module:
    """Return a shallow copy. It has its own table of children, because `torch.jit.script` replaces them in place."""
    with _remove_hooks_temporarily(ref) as module:
        clone = object.__new__(type(module))
        clone.__dict__.update(module.__dict__, _modules=dict(module._modules))
    return clone.__prepare_scriptable__() if hasattr(clone, "__prepare_scriptable__") else clone


_OVERRIDES: dict[str, Callable[..., Any]] = {
    "__getstate__": _get_state_without_hooks,
    "__deepcopy__": _deepcopy_without_hooks,
    "__prepare_scriptable__": _prepare_scriptable_without_hooks,
}
