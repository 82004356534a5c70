"""Turns the calls of hooked modules into batch and tensor events.

Eager hooks and the operator in compiled code both reduce a call to `(target, named tensors)`, and pass it to
`_observe_tensors`. Collectors do not see which source it came from.
"""

import inspect
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from torchember.model.flatten import NamedTensors, flatten_inputs, flatten_output
from torchember.model.pause import is_recording_paused
from torchember.record.hooks import compiled
from torchember.record.hooks.backward import BackwardHooks
from torchember.record.hooks.batches import BatchStarter
from torchember.record.hooks.module_hooks import ModuleHooks
from torchember.record.state.call_plan import CallPoint, PlanCursor, create_plan
from torchember.record.state.clock import Clock
from torchember.record.state.coverage import CoverageTracker
from torchember.record.state.events import Events
from torchember.record.state.forward_pass import (
    MAX_NON_FINITE_CANDIDATES,
    ForwardPass,
    ThreadPasses,
    is_cheap_to_retain,
)
from torchember.record.state.guard import Guard
from torchember.record.state.sampling import Sampler
from torchember.record.state.tracked import TrackedModule
from torchember.torch_private import (
    NOT_IN_BACKWARD,
    get_graph_task_id,
    get_next_sequence_number,
    get_tensor_version,
    is_jit_tracing,
)
from torchember.torch_private.module_hooks import count_hooks

# Estimated seconds per hook that only stores an output reference. Most are in torch's slow path for a hooked module.
_UNGUARDED_HOOK_S = 1e-5
# Estimated seconds to dispatch a module's two operators in compiled code, which happens outside the guard's timer.
_COMPILED_CALL_S = 2.5e-5

_COMPILED_BACKWARD_DETAIL = "The module's backward pass runs in compiled code."


class ForwardHooks:
    """Receives every hooked call. The four `on_*` methods for calls run outside the guard, so they do minimal work."""

    def __init__(
        self,
        guard: Guard,
        events: Events,
        clock: Clock,
        sampler: Sampler,
        coverage: CoverageTracker,
        batches: BatchStarter,
        backward_hooks: BackwardHooks,
        ttypes: frozenset[str],
    ) -> None:
        self._run_guarded, self._events, self._clock, self._sampler = guard.run, events, clock, sampler
        self._coverage, self._batches, self._backward_hooks, self._ttypes = coverage, batches, backward_hooks, ttypes
        self._thread = ThreadPasses()
        self._plans: dict[TrackedModule, CallPoint] = {}  # by the module whose call starts the batch
        self._called_count = 0  # the modules in the last recorded batch, or 0 if they have not been counted
        self._active_recorded_passes: set[ForwardPass] = set()  # in all threads
        self._latest_pass: ForwardPass | None = None  # in any thread
        self._first_replica_ref: Callable[[], nn.Module | None] = lambda: None  # the replica that started it, if any
        self.module_hooks = ModuleHooks(self, events, self._thread)
        self.last_recorded_pass: ForwardPass | None = None

    def on_enter(self, target: TrackedModule, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        forward_pass = self._thread.active_pass
        if forward_pass is None or target.is_entry_point:
            self._run_guarded(self._enter_entry_point, target, module, args, kwargs)
        elif forward_pass.is_recorded and get_graph_task_id() == NOT_IN_BACKWARD:
            self._run_guarded(self._record_eager_inputs, forward_pass, target, module, args, kwargs)

    def on_exit(self, target: TrackedModule, module: nn.Module, output: Any) -> None:
        forward_pass = self._thread.active_pass
        if forward_pass is None or target is forward_pass.outermost or get_graph_task_id() != NOT_IN_BACKWARD:
            self._run_guarded(self._exit_entry_point, target, module, output)
        elif forward_pass.is_recorded:
            self._run_guarded(self._record_eager_outputs, forward_pass, target, module, output)
        elif (
            forward_pass.is_checked
            and target.is_block
            and len(candidates := forward_pass.non_finite_candidates) < MAX_NON_FINITE_CANDIDATES
        ):
            if target.can_defer_measurement and type(output) is Tensor and is_cheap_to_retain(output):
                # The most frequent hook of all. This is what `NonFiniteCheck` would do, without the guard's cost.
                candidates.append((target, "output", "output", output, get_tensor_version(output)))
            else:
                self._run_guarded(self._observe_tensors, forward_pass, target, "output", flatten_output(output), True)

    def on_compiled_enter(self, target: TrackedModule, inputs: NamedTensors, grad_enabled: bool) -> None:
        forward_pass = self._thread.active_pass
        self._sampler.overhead_s += _COMPILED_CALL_S
        is_needed = forward_pass is None or forward_pass.is_recorded or target.is_entry_point
        if is_needed and get_graph_task_id() == NOT_IN_BACKWARD and not is_recording_paused():
            self._run_guarded(self._enter_compiled, target, inputs, grad_enabled)

    def on_compiled_exit(self, target: TrackedModule, outputs: NamedTensors) -> None:
        forward_pass = self._thread.active_pass
        is_needed = forward_pass is not None and (
            forward_pass.is_recorded
            or target is forward_pass.outermost
            or (forward_pass.is_checked and target.is_block)
        )
        if is_needed and get_graph_task_id() == NOT_IN_BACKWARD:
            self._run_guarded(self._exit_compiled, forward_pass, target, outputs)

    def discard_plans(self) -> None:
        """Call this after a rescan, because the points depend on the classification of their modules."""
        self._plans.clear()

    def on_dynamo_trace(self) -> None:
        self.module_hooks.freeze()
        self._coverage.mark_compiled_code_seen()

    def _observe_tensors(
        self, forward_pass: ForwardPass, target: TrackedModule, ttype: str, tensors: NamedTensors, is_versioned: bool
    ) -> None:
        """Emit the inputs or outputs of a call.

        `is_versioned` is False where a tensor can be modified without a new version: compiled code reuses its buffers,
        and another hook may write through `.data`. A measurement can then be neither reused nor deferred.
        """
        events = self._events
        if not forward_pass.is_recorded:
            for on_checked_tensors in events.on_checked_tensors:
                on_checked_tensors(forward_pass, target, ttype, tensors, is_versioned and target.can_defer_measurement)
            return
        is_outermost_entry = ttype == "input" and target is forward_pass.outermost and forward_pass.recursion_depth == 1
        point = forward_pass.cursor.advance(target, ttype, is_outermost_entry)
        for on_inspected_tensors in events.on_inspected_tensors:
            on_inspected_tensors(forward_pass, point, tensors)
        if forward_pass.batch.has_histograms:
            for on_histogram_tensors in events.on_histogram_tensors:
                on_histogram_tensors(forward_pass, point, tensors)
        for on_recorded_tensors in events.on_recorded_tensors:
            on_recorded_tensors(forward_pass, point, tensors, is_versioned)

    def _record_eager_inputs(
        self,
        forward_pass: ForwardPass,
        target: TrackedModule,
        module: nn.Module,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> None:
        inputs = flatten_inputs(target.signature, args, kwargs)
        self._observe_tensors(forward_pass, target, "input", inputs, count_hooks(module._forward_pre_hooks) == 1)

    def _record_eager_outputs(
        self, forward_pass: ForwardPass, target: TrackedModule, module: nn.Module, output: Any
    ) -> None:
        self._observe_tensors(
            forward_pass, target, "output", flatten_output(output), count_hooks(module._forward_hooks) == 1
        )

    def _enter_entry_point(
        self, target: TrackedModule, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        """Handle an eager call that may be outermost. An entry point can also be called from inside the model."""
        if get_graph_task_id() != NOT_IN_BACKWARD:
            self._enter_recomputation(target)
            return
        forward_pass = self._thread.active_pass
        if forward_pass is not None:
            expected_call_count = 2 if target is forward_pass.outermost else 1
            if not _is_on_call_stack(forward_pass.outermost, expected_call_count):
                forward_pass = None  # KeyboardInterrupt ended that call without running its exit hook
        if forward_pass is None and (is_recording_paused() or is_jit_tracing()):
            return
        is_outermost = forward_pass is None
        if forward_pass is None:
            replica = module if "_is_replica" in module.__dict__ else None
            forward_pass = self._start_outermost_call(target, torch.is_grad_enabled(), replica)
            if replica is None and (forward_pass.is_checked or forward_pass.is_recorded):
                for on_outermost_call in self._events.on_outermost_call:
                    on_outermost_call(forward_pass, target, args, kwargs)
        elif target is forward_pass.outermost:
            forward_pass.recursion_depth += 1
        if forward_pass.is_recorded:
            self._record_eager_inputs(forward_pass, target, module, args, kwargs)
            for on_traceable_call_enter in self._events.on_traceable_call_enter if is_outermost else ():
                on_traceable_call_enter(forward_pass, target, args, kwargs)
        elif is_outermost and forward_pass.is_checked:
            self._observe_tensors(forward_pass, target, "input", flatten_inputs(target.signature, args, kwargs), True)

    def _exit_entry_point(self, target: TrackedModule, module: nn.Module, output: Any) -> None:
        forward_pass = self._thread.active_pass
        if get_graph_task_id() != NOT_IN_BACKWARD:
            for on_recomputed_outputs in self._events.on_recomputed_outputs:
                on_recomputed_outputs(target, flatten_output(output))
        elif forward_pass is None:
            # A block was called directly. Between recorded steps it has only this hook, so the entry was missed.
            if not is_recording_paused() and not is_jit_tracing():
                self._add_entry_point(target)
        else:
            outputs = flatten_output(output)
            try:
                if forward_pass.is_recorded:
                    if forward_pass.recursion_depth == 1:
                        for on_traceable_call_exit in self._events.on_traceable_call_exit:
                            on_traceable_call_exit(output)
                        self._backward_hooks.hook_model_outputs(outputs)
                    self._record_eager_outputs(forward_pass, target, module, output)
            finally:
                self._end_outermost_call(forward_pass, target, outputs)

    def _enter_compiled(self, target: TrackedModule, inputs: NamedTensors, grad_enabled: bool) -> None:
        forward_pass = self._thread.active_pass
        if forward_pass is None or target is forward_pass.outermost:
            forward_pass = self._start_outermost_call(target, grad_enabled)
        if forward_pass.is_recorded:
            for on_compiled_call in self._events.on_compiled_call:
                on_compiled_call()
        if forward_pass.is_recorded or (forward_pass.is_checked and target is forward_pass.outermost):
            self._observe_tensors(forward_pass, target, "input", inputs, False)

    def _exit_compiled(self, forward_pass: ForwardPass, target: TrackedModule, outputs: NamedTensors) -> None:
        is_outermost, is_recorded = target is forward_pass.outermost, forward_pass.is_recorded
        try:
            if is_recorded and forward_pass.grad_enabled and "output_grad" in self._ttypes and target.is_selected:
                self._coverage.add_unobserved(target, "output_grad", None, _COMPILED_BACKWARD_DETAIL, "compiled")
            if is_recorded or not is_outermost:
                self._observe_tensors(forward_pass, target, "output", outputs, False)
        finally:
            if is_outermost:
                self._end_outermost_call(forward_pass, target, outputs)

    def _enter_recomputation(self, target: TrackedModule) -> None:
        """Handle a call that activation checkpointing repeats during backward.

        If a reentrant checkpoint wraps the outermost call, the forward pass ran without gradients. It is then only now
        known to be the batch that produces the model's gradients.
        """
        target.entry_sequence_number = get_next_sequence_number()
        # Autograd runs a device's nodes in a thread of its own, which has had no forward pass.
        forward_pass, model = self._thread.last_pass or self._latest_pass, target.model
        if (
            forward_pass is not None
            and not forward_pass.grad_enabled
            and forward_pass.batch.is_training
            and target in (forward_pass.first_submodule, model.root)
            and model.batch is not forward_pass.batch
        ):
            for on_forward_start in self._events.on_forward_start:
                on_forward_start(model, forward_pass.batch, True)
            self._backward_hooks.sync_hooks()

    def _start_outermost_call(
        self, target: TrackedModule, grad_enabled: bool, replica: nn.Module | None = None
    ) -> ForwardPass:
        """Start a call from outside the model. It starts a batch, unless it continues one of direct submodule calls."""
        thread, is_root = self._thread, target is target.model.root
        forward_pass, thread.active_pass = thread.last_pass, None
        if forward_pass is not None and forward_pass.is_recorded:
            thread.planned_pass = None
            self._active_recorded_passes.discard(forward_pass)
        if replica is not None and (joined_pass := self._join_replica_batch(replica)):
            forward_pass = joined_pass
        elif forward_pass is None or is_root or not forward_pass.is_continued_by(target, grad_enabled, self._clock):
            if forward_pass is None:
                self._coverage.mark_forward_seen()
            elif forward_pass.is_recorded:
                self._end_recorded_calls(forward_pass)
            forward_pass = thread.last_pass = self._latest_pass = self._batches.start_batch(target, grad_enabled)
            if replica is not None:
                self._first_replica_ref = weakref.ref(replica)
            if forward_pass.is_recorded:
                # Replicas run at the same time and share their call counts, so they cannot follow a plan.
                start = create_plan() if replica is not None else self._plans.setdefault(target, create_plan())
                forward_pass.cursor, self._called_count = PlanCursor(start), 0
            elif not self._called_count and self.last_recorded_pass:
                self._called_count = len(self.last_recorded_pass.cursor.count_calls())
            enable_all = forward_pass.is_recorded or bool(self._active_recorded_passes)
            self.module_hooks.set_hooks_enabled(enable_all, self._called_count)
        if not is_root:
            forward_pass.first_submodule = forward_pass.first_submodule or target
            self._add_entry_point(target)
        forward_pass.outermost, forward_pass.recursion_depth, forward_pass.grad_enabled = target, 1, grad_enabled
        forward_pass.was_grad_enabled |= grad_enabled
        if forward_pass.is_recorded:
            if not forward_pass.has_global_hooks and not self._events.on_inspected_tensors:
                thread.planned_pass = forward_pass
            self._active_recorded_passes.add(forward_pass)
            self.last_recorded_pass = forward_pass
        elif is_root and self._sampler.are_blocks_over_budget and target.model.is_replayable:
            self.module_hooks.suspend_block_hooks()
        for on_forward_start in self._events.on_forward_start:
            on_forward_start(target.model, forward_pass.batch, grad_enabled)
        if grad_enabled:
            self._backward_hooks.sync_hooks()
        thread.active_pass = forward_pass
        return forward_pass

    def _join_replica_batch(self, replica: nn.Module) -> ForwardPass | None:
        """Return a pass in the batch of the `DataParallel` call that created `replica`, or None if it has none yet.

        Each replica runs in its own thread and counts as one call of each module. Replicas are freed after the call.
        """
        latest, first_replica = self._latest_pass, self._first_replica_ref()
        if latest is None or latest.boundary_count != self._clock.boundary_count or first_replica is replica:
            return None
        if first_replica is None and not isinstance(latest.outermost and latest.outermost.ref(), nn.DataParallel):
            return None
        forward_pass = ForwardPass(latest.batch, latest.context, latest.boundary_count, latest.is_checked)
        if latest.is_recorded:
            forward_pass.cursor = PlanCursor(create_plan(), latest.cursor.count_calls())
        return forward_pass

    def _end_outermost_call(self, forward_pass: ForwardPass, target: TrackedModule, outputs: NamedTensors) -> None:
        forward_pass.recursion_depth -= 1
        if forward_pass.recursion_depth:
            return
        self._thread.active_pass = forward_pass.outermost = None
        if self.module_hooks.are_block_hooks_suspended:
            self.module_hooks.resume_block_hooks()
        self._sampler.overhead_s += _UNGUARDED_HOOK_S * len(forward_pass.non_finite_candidates)
        if forward_pass.is_recorded:
            self._active_recorded_passes.discard(forward_pass)
            self._thread.planned_pass = forward_pass.reusable_tensor = None
            forward_pass.hooked_outputs.clear()
        for on_forward_end in self._events.on_forward_end:
            on_forward_end(forward_pass, target, outputs)
        if forward_pass.is_recorded:
            for on_recorded_forward_end in self._events.on_recorded_forward_end:
                on_recorded_forward_end(forward_pass)
            if target is target.model.root:
                self._end_recorded_calls(forward_pass)

    def _end_recorded_calls(self, forward_pass: ForwardPass) -> None:
        for on_recorded_calls_end in self._events.on_recorded_calls_end:
            on_recorded_calls_end(forward_pass)

    def _add_entry_point(self, target: TrackedModule) -> None:
        if not target.is_entry_point:
            target.is_entry_point = True
            if not compiled.was_traced():
                self.module_hooks.update_hook_tables()


def _is_on_call_stack(target: TrackedModule | None, call_count: int) -> bool:
    """Return whether the Python stack has at least `call_count` calls of the module."""
    module, frame = target and target.ref(), inspect.currentframe()
    while frame is not None and call_count:
        call_count -= frame.f_code is nn.Module._call_impl.__code__ and frame.f_locals["self"] is module
        frame = frame.f_back
    return not call_count
