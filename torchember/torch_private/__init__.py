"""Wrappers for the private torch APIs that recording uses. Check this package against each new torch release."""

import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from operator import attrgetter, methodcaller
from typing import Any

import torch

_UNINITIALIZED_TYPES = frozenset([torch.nn.UninitializedParameter, torch.nn.UninitializedBuffer])

# `NOT_IN_BACKWARD` outside a backward pass. A forward call inside a backward pass is a checkpoint recomputation.
get_graph_task_id = torch._C._current_graph_task_id
NOT_IN_BACKWARD = -1
# The sequence number that this thread's next autograd node will get.
get_next_sequence_number = torch._C._autograd._get_sequence_nr
DisableTorchFunction = torch._C.DisableTorchFunction
is_jit_tracing = torch._C._is_tracing
# The sequence number of an autograd node. Each thread numbers its nodes in creation order.
get_sequence_number: Callable[[Any], int] = methodcaller("_sequence_nr")
# The tensor that a tensor is a view of, or None if it is not a view.
get_view_base: Callable[[torch.Tensor], torch.Tensor | None] = attrgetter("_base")
# Whether `vmap`, `grad` or another function transform has wrapped a tensor.
is_functorch_wrapped = torch._C._functorch.is_functorch_wrapped_tensor
# If False, CUDA is not initialized. Unlike `torch.cuda.is_initialized`, this runs no Python code.
may_cuda_be_initialized = partial(vars(torch.cuda).__getitem__, "_initialized")


@contextmanager
def disable_torch_modes() -> Iterator[None]:
    """Disable autograd, autocast, functorch, `__torch_dispatch__` and `__torch_function__` for our own operators.

    Selective checkpointing counts the operators that it observes, so an extra one in a hook changes the gradients.
    """
    with (
        torch._C._DisableTorchDispatch(),
        torch._C.DisableTorchFunction(),
        torch._C._DisableAutocast(),
        torch._C._DisableFuncTorch(),
    ):
        was_grad_enabled = torch.is_grad_enabled()
        torch._C._set_grad_enabled(False)  # `torch.no_grad` would make eight Python calls
        try:
            yield
        finally:
            torch._C._set_grad_enabled(was_grad_enabled)


def is_in_custom_function() -> bool:
    """Return whether this is the forward pass of an `autograd.Function`, which also disables forward-mode autograd."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def queue_post_backward_callback(callback: Callable[[], None]) -> None:
    """Run `callback` when the current backward pass ends. Call this only during a backward pass.

    Queuing twice puts `callback` after the callbacks in which DDP and FSDP reduce the gradients.
    """
    queue_callback = torch.autograd.Variable._execution_engine.queue_callback
    queue_callback(lambda: queue_callback(callback))


class GradientHook:
    """A gradient hook on a parameter, which can detect that it was lost in `torch.utils.swap_tensors`.

    It holds no weak reference to the parameter: under FSDP, `Module.to()` swaps tensors, which fails if one exists.
    """

    def __init__(self, parameter: Any, hook: Callable[..., Any], *, after_accumulation: bool) -> None:
        register_hook = parameter.register_post_accumulate_grad_hook if after_accumulation else parameter.register_hook
        self._hooks_attribute = "_post_accumulate_grad_hooks" if after_accumulation else "_backward_hooks"
        self._hook, self._key, self._impl_address = hook, register_hook(hook).id, parameter._cdata
        # A swap keeps the Python hook dict but disconnects it from the C++ tensor. Assigning it again reconnects it.
        table = getattr(parameter, self._hooks_attribute)
        setattr(parameter, self._hooks_attribute, table)
        self._table_ref = weakref.ref(table)  # other hooks in the table may refer to the model

    def restore(self, parameter: Any) -> bool:
        """Undo any `remove`. Return False instead if the hook was not registered on this tensor and hook table."""
        table = self._table_ref()
        if (
            table is None
            or table is not getattr(parameter, self._hooks_attribute)
            or parameter._cdata != self._impl_address
        ):
            return False
        table[self._key] = self._hook
        return True

    def remove(self) -> None:
        if (table := self._table_ref()) is not None:
            table.pop(self._key, None)


def get_registered_tensors(entries: Collection[Any]) -> list[torch.Tensor | None]:
    """Return the parameter or buffer for each entry, which has `module_ref`, `registry_name` and `name`.

    The result is None for a tensor that was deleted or is not initialized yet.
    This avoids `registry[name]`, which under DeepSpeed starts a collective that the other ranks do not join.
    """
    try:  # `Module.__getattr__` disables Python's fast path for attributes
        tensors = [vars(entry.module_ref())[entry.registry_name].get(entry.name) for entry in entries]
    except TypeError, KeyError, AttributeError:  # a module was deleted, or is scripted and has no dict as its registry
        tensors = [dict(getattr(item.module_ref(), item.registry_name, {}).items()).get(item.name) for item in entries]
    if _UNINITIALIZED_TYPES.isdisjoint(map(type, tensors)):
        return tensors
    return [None if type(tensor) in _UNINITIALIZED_TYPES else tensor for tensor in tensors]


def get_tensor_version(tensor: torch.Tensor) -> int | None:
    """Return the in-place version counter, or None for an inference tensor.

    Writes through `.data` and by fused kernels do not increment it.
    """
    try:
        return tensor._version
    except RuntimeError:
        return None


def get_tensor_versions(tensors: Sequence[torch.Tensor]) -> list[int | None]:
    """Return `get_tensor_version` of each of `tensors`."""
    try:
        return list(map(attrgetter("_version"), tensors))
    except RuntimeError:
        return list(map(get_tensor_version, tensors))


def is_dtensor(tensor: Any) -> bool:
    """Return whether `tensor` is a DTensor, without importing `torch.distributed.tensor`."""
    return type(tensor) is not torch.Tensor and hasattr(tensor, "_local_tensor")


def get_local_tensor(tensor: Any) -> torch.Tensor:
    """Remove DTensor, async-collective and functorch wrappers, and return this process's values.

    Under `vmap`, the result includes the mapped dimension.
    """
    if is_dtensor(tensor):
        tensor = tensor._local_tensor  # `to_local()` would add a node to the autograd graph
    if type(tensor).__name__ == "AsyncCollectiveTensor":
        with disable_torch_modes():
            tensor = tensor.trigger_wait()  # the model started this collective, and its next layer would wait anyway
    while is_functorch_wrapped(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def skip_dynamo_frame[Function: Callable[..., Any]](function: Function, *, callees: bool = True) -> Function:
    """Stop Dynamo from compiling `function` as a top-level frame and, if `callees`, the functions that it calls.

    Dynamo still inlines `function` into a caller that it is tracing. `torch.compiler.disable` is not used, because it
    imports Dynamo, which takes 1.5 s.
    """
    eval_frame = torch._C._dynamo.eval_frame
    skip, default = eval_frame._FrameAction.SKIP, eval_frame._FrameAction.DEFAULT
    strategy = eval_frame._FrameExecStrategy(skip, skip if callees else default)
    eval_frame.set_code_exec_strategy(function.__code__, strategy)
    return function


def disable_dynamo[Function: Callable[..., Any]](function: Function) -> Function:
    """Like `skip_dynamo_frame`, but also prevent inlining.

    A traced caller then has a graph break at the call, instead of one with a warning at an unsupported builtin inside.
    """
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return skip_dynamo_frame(function)


def assume_constant_result[Function: Callable[..., Any]](function: Function) -> Function:
    """Like `torch.compiler.assume_constant_result`, without importing Dynamo.

    `function` runs while Dynamo traces its caller, and not when the compiled graph runs.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def get_cuda_stream_handle(device_index: int) -> int:
    """Return `torch.cuda.current_stream(device_index).cuda_stream` without the cost of creating a `Stream` object."""
    return torch._C._cuda_getCurrentRawStream(device_index)


def get_scaler_optimizer_states(scaler: Any) -> dict[int, dict[str, Any]]:
    """Return a GradScaler's state by `id(optimizer)`. `update()` replaces this dict and leaves the old one intact."""
    return scaler._per_optimizer_states


def get_scaler_scale(scaler: Any) -> tuple[torch.Tensor, bool]:
    """Return a GradScaler's scale without synchronizing the device, and whether it has ever scaled a loss."""
    if scaler._scale is None:
        return torch.tensor(scaler._init_scale, device="cpu"), False
    return scaler._scale, True


def get_rendezvous_store() -> Any:
    """Return the default process group's key-value store, without the key prefixes that torch adds."""
    store: Any = torch.distributed.distributed_c10d._get_default_store()
    return getattr(store, "_underlying_non_prefix_store", store)


def is_fully_sharded(module: torch.nn.Module) -> bool:
    """Return whether `fully_shard` was applied to `module` or to one of its ancestors."""
    return getattr(module, "_is_fsdp_managed_module", False)
