"""The events through which hooks call collectors without importing them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from torchember.model.flatten import NamedTensors
from torchember.record.buffer.row_context import Batch, RowContext
from torchember.record.state.call_plan import CallPoint
from torchember.record.state.forward_pass import ForwardPass
from torchember.record.state.tracked import ScalerCycle, TrackedModel, TrackedModule, TrackedOptimizer, TrackedTensor

type Handlers[**Parameters] = tuple[Callable[Parameters, None], ...]

# The models whose update is recorded in one optimizer step, each with the batch and context of its rows.
type RecordedModels = dict[TrackedModel, tuple[Batch, RowContext]]


@dataclass(slots=True)
class OptimizerStep:
    """One call of `Optimizer.step`. Handlers must not store it, because that would keep the model alive."""

    optimizer: Optimizer
    tracked: TrackedOptimizer
    context: RowContext
    recorded_models: RecordedModels  # filled by the gradient collector


@dataclass(slots=True)
class BackwardMode:
    """Whether the next backward pass needs a hook on every parameter, or on only one for each model.

    The gradient collector sets it in `on_forward_start`, and the backward hooks then apply it.
    """

    observes_all_parameters: bool = True
    has_reached_parameter: bool = False  # the hooks set it, and the loss collector clears it before each pass


@dataclass(slots=True)
class Events:
    """The handlers of each event, which the emitter calls in order. `RecordingSession` assigns all of them.

    Every event except `on_flush_tick` and `try_record_planned` is emitted with `Guard.lock` held. Emitters loop over
    the tuples themselves, because an `emit` function would add a Python call to every hook.
    """

    # A batch is about to start, and the clock has not advanced yet.
    on_before_batch: Handlers[[]] = ()
    # The new batch does not continue the gradient accumulation of a step. The sampler has not decided on it yet.
    on_sampling_unit_start: Handlers[[]] = ()
    # The new batch repeats an earlier step. The second argument is the trained batch that it supersedes.
    on_rewind: Handlers[[Batch, Batch]] = ()
    # The sampler has decided on the new batch.
    on_batch_start: Handlers[[Batch]] = ()
    # Follows `on_batch_start` for a recorded batch, with the model that is called.
    on_recorded_batch_start: Handlers[[ForwardPass, TrackedModel]] = ()

    # An outermost call starts. The last argument is whether gradients are enabled.
    on_forward_start: Handlers[[TrackedModel, Batch, bool]] = ()
    # A single tensor enters or leaves an eager call: (forward_pass, module, ttype, `nn.Module`, tensor). The single
    # handler takes the lock itself. It returns True if it has recorded the tensor, which skips the next three events.
    try_record_planned: Callable[[ForwardPass, TrackedModule, str, nn.Module, Any], bool] = lambda *_: False
    # Tensors enter or leave a module in a recorded batch. The last argument is False if other hooks may modify them.
    on_recorded_tensors: Handlers[[ForwardPass, CallPoint, NamedTensors, bool]] = ()
    # Precedes `on_recorded_tensors` in a batch with histograms.
    on_histogram_tensors: Handlers[[ForwardPass, CallPoint, NamedTensors]] = ()
    # Precedes it too. While this has a handler, no call skips the events.
    on_inspected_tensors: Handlers[[ForwardPass, CallPoint, NamedTensors]] = ()
    # Tensors enter or leave a module in a checked batch: (forward_pass, module, ttype, tensors, whether they may be
    # measured later).
    on_checked_tensors: Handlers[[ForwardPass, TrackedModule, str, NamedTensors, bool]] = ()
    # An outermost eager call of a recorded or checked batch has these args and kwargs.
    on_outermost_call: Handlers[[ForwardPass, TrackedModule, tuple[Any, ...], dict[str, Any]]] = ()
    # Such a call, or a compiled one, has returned outputs that are not known to be finite.
    on_unverified_outputs: Handlers[[ForwardPass, NamedTensors]] = ()
    # An outermost call returns these outputs.
    on_forward_end: Handlers[[ForwardPass, TrackedModule, NamedTensors]] = ()
    # Follows `on_forward_end` in a recorded batch.
    on_recorded_forward_end: Handlers[[ForwardPass]] = ()
    # A recorded batch will have no more forward calls. This can be emitted more than once for a batch.
    on_recorded_calls_end: Handlers[[ForwardPass]] = ()

    # An outermost eager call of a recorded batch starts with these args and kwargs, or returns this output.
    on_traceable_call_enter: Handlers[[ForwardPass, TrackedModule, tuple[Any, ...], dict[str, Any]]] = ()
    on_traceable_call_exit: Handlers[[Any]] = ()
    # A forward call runs in compiled or scripted code.
    on_compiled_call: Handlers[[]] = ()
    # Activation checkpointing has recomputed a module's outputs during backward.
    on_recomputed_outputs: Handlers[[TrackedModule, NamedTensors]] = ()

    # The program calls `backward()` on these tensors, with these explicit gradients (usually None), and their graph is
    # still intact. This is emitted in every batch, and also for a graph that contains none of the recorded models.
    on_backward_call: Handlers[[tuple[Tensor, ...], tuple[Tensor | None, ...]]] = ()
    # Backward is about to add to the gradient of a model's last trainable parameter, in a recorded step.
    on_before_accumulation: Handlers[[TrackedTensor]] = ()
    # Between recorded steps, backward has reached the one hooked parameter. The single handler returns True if the
    # gradient is finite and nothing else needs `on_backward_end`, which is then skipped.
    check_probe_gradient: Callable[[TrackedTensor, Tensor], bool] = lambda parameter, tensor: False
    # A backward pass has ended. It reached these hooked parameters, in this order.
    on_backward_end: Handlers[[list[TrackedTensor]]] = ()

    # An optimizer is about to update the weights for the first time. `on_step_start` follows.
    on_first_step: Handlers[[Optimizer]] = ()
    # `clip_grad_norm_` returns: (parameters, norm_type, the norm before clipping).
    on_gradients_clipped: Handlers[[list[Tensor], float, Tensor]] = ()

    # `Optimizer.step` is entered.
    on_step_enter: Handlers[[]] = ()
    # Follows `on_step_enter` if the step has a closure, which has not run yet.
    on_before_closure: Handlers[[TrackedOptimizer]] = ()
    # The gradients are final, and the optimizer is about to update the weights.
    on_step_start: Handlers[[OptimizerStep]] = ()
    # Follows `on_step_start` if that has filled `recorded_models`.
    on_recorded_step_start: Handlers[[OptimizerStep]] = ()
    # A step that is recorded for at least one model has ended.
    on_step_end: Handlers[[RecordedModels]] = ()
    # `Optimizer.step` has returned, for a relevant optimizer. The argument is whether that is the primary one.
    on_step_exit: Handlers[[bool]] = ()
    # An optimizer that trains no recorded model has stepped.
    on_unrelated_step: Handlers[[]] = ()
    # An enabled `GradScaler` has scaled a loss: (the result, the loss, the scale).
    on_loss_scaled: Handlers[[Tensor, Tensor, Tensor]] = ()
    # `GradScaler.step` has returned for a relevant optimizer, whose step it may have skipped.
    on_scaler_step: Handlers[[TrackedOptimizer]] = ()
    # `GradScaler.update` has ended a cycle in which the scaler handled a relevant optimizer.
    on_scaler_update: Handlers[[ScalerCycle]] = ()

    # The flush thread has woken up.
    on_flush_tick: Handlers[[]] = ()

    def subscribe(self, handlers: Mapping[str, Callable[..., None]]) -> None:
        """Append each of `handlers` to the event of that name."""
        for name, handler in handlers.items():
            setattr(self, name, (*getattr(self, name), handler))

    def unsubscribe(self, handlers: Mapping[str, Callable[..., None]]) -> None:
        """Undo `subscribe`, so that the handlers cost nothing more. A running handler may call this."""
        for name, handler in handlers.items():
            setattr(self, name, tuple(other for other in getattr(self, name) if other is not handler))
