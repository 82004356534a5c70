"""Detects backward passes and the parameters that each one reaches, and emits the backward events."""

import sys
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import has_torch_function

from torchember import torch_private
from torchember.model.flatten import NamedTensors
from torchember.model.pause import is_recording_paused
from torchember.record.hooks.batches import BatchStarter
from torchember.record.hooks.call_monitor import CallObserver, observe_calls
from torchember.record.state.clock import Clock
from torchember.record.state.coverage import CoverageTracker
from torchember.record.state.events import BackwardMode, Events
from torchember.record.state.guard import Guard
from torchember.record.state.registry import ModuleRegistry
from torchember.record.state.sampling import is_sparsely_used
from torchember.record.state.tracked import TrackedModel, TrackedTensor, accepts_gradient_hook, get_gradients
from torchember.torch_private import GradientHook
from torchember.torch_private.distributed import CLIPPING_FUNCTIONS, ModuleGetter, iter_gradient_finalizers

_MAX_HOOKED_OUTPUTS = 8
_FULL_CHECK_PERIOD = 16  # batches in which the hooks of a sparsely used model are all checked once


class GradientHooks:
    """One kind of hook on a changing set of parameters. A removed hook is kept, because restoring it is faster."""

    def __init__(self, create_hook: Callable[[TrackedTensor, Tensor], GradientHook]) -> None:
        self._create_hook = create_hook
        self.active: dict[TrackedTensor, GradientHook] = {}
        self._created: dict[TrackedTensor, GradientHook] = {}

    def set_parameters(self, parameters: list[TrackedTensor]) -> list[TrackedTensor]:
        """Keep one hook on the current tensor of each of `parameters` and no others. Return those that have none.

        While `functional_call` substitutes a tensor that accepts no hook, the hook on the real parameter is kept.
        """
        created, previous, active, unhooked = self._created, self.active, {}, []
        for parameter, tensor in zip(parameters, torch_private.get_registered_tensors(parameters), strict=True):
            hook = created.get(parameter)
            if hook and tensor is not None and hook.restore(tensor):
                active[parameter] = hook
            elif tensor is not None and accepts_gradient_hook(tensor):
                if hook:
                    hook.remove()
                active[parameter] = created[parameter] = self._create_hook(parameter, tensor)
            elif parameter in previous:
                active[parameter] = previous[parameter]
            else:
                unhooked.append(parameter)
        for parameter in previous.keys() - active.keys():
            previous[parameter].remove()
        self.active = active
        return unhooked

    def discard_removed(self) -> None:
        """Free the removed hooks, whose parameters a rescan may have dropped."""
        self._created = self.active.copy()


class BackwardHooks:
    """In a recorded step every parameter has a hook. Otherwise only each model's probe parameter has one.

    A model of which few parameters are used in each step keeps all its hooks.
    """

    def __init__(
        self,
        guard: Guard,
        events: Events,
        clock: Clock,
        registry: ModuleRegistry,
        coverage: CoverageTracker,
        batches: BatchStarter,
        mode: BackwardMode,
    ) -> None:
        self._run_guarded, self._events, self._clock, self._registry = guard.run, events, clock, registry
        self._coverage, self._batches, self._mode = coverage, batches, mode
        self._post_accumulation_hooks = GradientHooks(self._create_post_accumulation_hook)
        self._pre_accumulation_hooks = GradientHooks(self._create_pre_accumulation_hook)
        self._has_all_hooks = False
        self._unhooked_parameters: list[TrackedTensor] = []  # frozen, lazy, or substituted by `functional_call`
        self._reached_parameters: dict[TrackedTensor, None] = {}  # an ordered set, for the current backward pass
        self._is_end_scheduled = False
        self._reached_count = 0  # in the previous backward pass
        self._synced_structure: object = None  # `ModuleRegistry.structure`, which a rescan replaces
        self._kept_count = 0
        self._call_observers: dict[Callable[..., Any], CallObserver] = {}  # by observed function

    def observe_backward_calls(self) -> None:
        on_start = partial(self._run_guarded, self._emit_backward_call)
        self._call_observers[torch.autograd.backward] = observe_calls(torch.autograd.backward, on_start=on_start)

    def sync_hooks(self) -> None:
        """Before a forward pass, apply `BackwardMode`, and reset the state of any backward pass that raised."""
        self._is_end_scheduled = False
        self._reached_parameters.clear()
        needs_all_hooks = self._mode.observes_all_parameters
        if not needs_all_hooks and not self._has_all_hooks:
            return
        if self._has_all_hooks and self._can_keep_all_hooks():
            return
        if self._synced_structure is not self._registry.structure:
            self._synced_structure = self._registry.structure
            self._post_accumulation_hooks.discard_removed()
            self._pre_accumulation_hooks.discard_removed()
        self._has_all_hooks, models, hooks = needs_all_hooks, self._registry.models, self._post_accumulation_hooks
        if needs_all_hooks:
            self._observe_distributed_calls()
            parameters = list(self._registry.iter_parameters())
            self._unhooked_parameters = hooks.set_parameters(parameters)
            last_parameters = list(filter(None, map(_find_last_trained_parameter, models)))
        else:
            probe_parameters = list(filter(None, map(_select_probe_parameter, models)))
            hooks.set_parameters(probe_parameters)
            last_parameters = []
        self._pre_accumulation_hooks.set_parameters(last_parameters)

    def remove_hooks(self) -> None:
        while self._call_observers:
            self._call_observers.popitem()[1].remove()
        self._post_accumulation_hooks.set_parameters([])
        self._pre_accumulation_hooks.set_parameters([])

    def hook_model_outputs(self, outputs: NamedTensors) -> None:
        """Schedule `on_backward_end` as soon as backward reaches one of `outputs`.

        Scheduling it from a parameter's hook can be too late: a reentrant checkpoint runs a nested backward pass, and
        the event would be emitted at the end of that one.
        """
        nodes = [
            tensor.grad_fn for _, tensor in outputs if not torch_private.is_functorch_wrapped(tensor) and tensor.grad_fn
        ]
        for node in nodes[:_MAX_HOOKED_OUTPUTS]:
            node.register_prehook(self.schedule_backward_end)

    def schedule_backward_end(self, _gradients: object = None) -> None:
        """From inside backward, arrange for `on_backward_end`. Repeated calls in one pass have no effect."""
        # FSDP2's deferred reduction calls the parameters' hooks outside backward; see `_finalize_gradients`.
        if not self._is_end_scheduled and torch_private.get_graph_task_id() != torch_private.NOT_IN_BACKWARD:
            self._is_end_scheduled = True
            callback = partial(self._run_guarded, self._end_backward)
            self._run_guarded(torch_private.queue_post_backward_callback, callback)

    def _can_keep_all_hooks(self) -> bool:
        """Return whether the model is sparsely used, and a rotating part of its hooks is still on the right tensors."""
        hooks, reached_count = self._post_accumulation_hooks.active, self._reached_count
        if self._synced_structure is not self._registry.structure or not is_sparsely_used(reached_count, len(hooks)):
            return False
        self._kept_count += 1
        parameters = list(hooks)[self._kept_count % _FULL_CHECK_PERIOD :: _FULL_CHECK_PERIOD]
        return all(
            tensor is not None and hooks[parameter].restore(tensor)
            for parameter, tensor in zip(parameters, torch_private.get_registered_tensors(parameters), strict=True)
        )

    def _observe_distributed_calls(self) -> None:
        """Observe the functions that change gradients after backward, once the program has imported their packages."""
        observers = self._call_observers
        # Without observers, no `sys.monitoring` tool id is free, which `observe_backward_calls` has reported.
        if not observers or not (torch.distributed.is_available() and torch.distributed.is_initialized()):
            return
        handlers: dict[Callable[..., Any], Callable[..., None]] = {
            function: partial(self._finalize_gradients, get_modules)
            for function, get_modules in iter_gradient_finalizers()
        }
        if "torch.distributed.tensor" in sys.modules:
            handlers |= dict.fromkeys(CLIPPING_FUNCTIONS, self._mark_clipped_models)
        for function in handlers.keys() - observers.keys():
            observers[function] = observe_calls(function, on_return=partial(self._run_guarded, handlers[function]))

    def _finalize_gradients(self, get_modules: ModuleGetter, frame: FrameType, _: None) -> None:
        """Emit `on_backward_end` again, after FSDP2 has reduced the gradients or a pipeline stage has scaled them."""
        if torch_private.get_graph_task_id() != torch_private.NOT_IN_BACKWARD or is_recording_paused():
            return
        if self._has_all_hooks:
            modules = {module for root in get_modules(frame.f_locals["self"]) for module in nn.Module.modules(root)}
            for model in self._registry.models:
                for parameter in reversed(model.parameters):
                    if parameter.module.ref() in modules and parameter.get_gradient() is not None:
                        self._reached_parameters[parameter] = None
        if self._reached_parameters:
            self._end_backward()

    def _mark_clipped_models(self, frame: FrameType, _: None) -> None:
        """Detect clipping by its call, because foreach operators do not increment a DTensor's version."""
        if self._has_all_hooks:
            clipped_ids = set(map(id, frame.f_locals.get("grads", ())))
            for model in self._registry.models:
                model.are_gradients_clipped |= not clipped_ids.isdisjoint(map(id, get_gradients(model.parameters)))

    def _emit_backward_call(self, frame: FrameType) -> None:
        is_nested = torch_private.get_graph_task_id() != torch_private.NOT_IN_BACKWARD  # as in a reentrant checkpoint
        if is_nested or is_recording_paused():
            return
        arguments = frame.f_locals
        tensors, gradients = arguments["tensors"], arguments["grad_tensors"]
        if isinstance(tensors, Tensor):
            tensors = (tensors,)
        elif isinstance(tensors, tuple | list) and all(isinstance(tensor, Tensor) for tensor in tensors):
            tensors = tuple(tensors)
        else:  # gradient edges, or an iterator, which reading would exhaust
            return
        if has_torch_function(tensors):  # the override calls `backward` again
            return
        gradients = tuple(gradients) if isinstance(gradients, tuple | list) else (gradients,) * len(tensors)
        for on_backward_call in self._events.on_backward_call:
            on_backward_call(tensors, gradients)

    def _create_post_accumulation_hook(self, parameter: TrackedTensor, tensor: Tensor) -> GradientHook:
        return GradientHook(tensor, partial(self._on_gradient_accumulated, parameter), after_accumulation=True)

    def _create_pre_accumulation_hook(self, parameter: TrackedTensor, tensor: Tensor) -> GradientHook:
        return GradientHook(
            tensor, lambda _: self._run_guarded(self._emit_before_accumulation, parameter), after_accumulation=False
        )

    def _emit_before_accumulation(self, parameter: TrackedTensor) -> None:
        for on_before_accumulation in self._events.on_before_accumulation if self._mode.observes_all_parameters else ():
            on_before_accumulation(parameter)

    @torch_private.skip_dynamo_frame
    def _on_gradient_accumulated(self, parameter: TrackedTensor, tensor: Tensor) -> None:
        self._mode.has_reached_parameter = True
        if not self._has_all_hooks and self._run_guarded(self._events.check_probe_gradient, parameter, tensor):
            return
        self._reached_parameters[parameter] = None
        if not self._is_end_scheduled:
            self.schedule_backward_end()

    def _end_backward(self) -> None:
        reached = list(self._reached_parameters)
        self._reached_parameters, self._is_end_scheduled, self._reached_count = {}, False, len(reached)
        if self._has_all_hooks and self._unhooked_parameters:
            reached += [
                parameter
                for parameter in self._unhooked_parameters
                if parameter.is_trainable() and parameter.get_gradient() is not None
            ]
        self._clock.end_batch()
        if not self._coverage.has_seen_forward:
            self._start_unobserved_batch()
        for on_backward_end in self._events.on_backward_end:
            on_backward_end(reached)

    def _start_unobserved_batch(self) -> None:
        """Start a batch for a model whose forward hooks never run: it is scripted, or was compiled before attaching."""
        for on_compiled_call in self._events.on_compiled_call:
            on_compiled_call()
        if self._registry.models:
            batch = self._batches.start_batch(self._registry.models[0].root, True).batch
            for model in self._registry.models:
                for on_forward_start in self._events.on_forward_start:
                    on_forward_start(model, batch, True)
        self._mode.observes_all_parameters = True  # whether the next batch is recorded is not known before its backward
        self.sync_hooks()


def _select_probe_parameter(model: TrackedModel) -> TrackedTensor | None:
    """Return the smaller of the last two parameters that backward reaches. A NaN reaches a bias like its weight."""
    sizes = {
        parameter: tensor.numel()
        for parameter in model.get_backward_order()[-2:]
        if (tensor := parameter.get_tensor()) is not None
    }
    return min(sizes, key=sizes.__getitem__, default=None)


def _find_last_trained_parameter(model: TrackedModel) -> TrackedTensor | None:
    """Return the last trainable parameter that is in an optimizer, preferring one that has received a gradient.

    The choice does not depend on the path of one backward pass, so that its gradient can be compared between passes.
    """
    trained = (item for item in reversed(model.parameters) if item.optimizer_id is not None and item.is_trainable())
    last = next(trained, None)
    if last is None or last.has_received_gradient:
        return last
    return next((parameter for parameter in trained if parameter.has_received_gradient), last)
