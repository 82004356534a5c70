"""Measures the gradient at each module's output, with hooks on autograd nodes.

Module backward hooks would wrap outputs in views, which breaks in-place operations. A node hook changes nothing, keeps
no tensor alive, and receives the gradient of the output as it was before any later in-place operation.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchember import torch_private
from torchember.kernels import UnsupportedTensorError
from torchember.model.flatten import NamedTensors
from torchember.record.buffer.measurements import MeasurementRef
from torchember.record.buffer.row_buffer import RowBuffer, RowExtras, Series
from torchember.record.buffer.row_context import Batch, RowContext
from torchember.record.buffer.shards import TensorMetadata
from torchember.record.collectors.row_extras import RowExtrasCalculator
from torchember.record.discovery.scalers import ScalerTracker
from torchember.record.state.call_plan import CallPoint
from torchember.record.state.coverage import CoverageTracker
from torchember.record.state.forward_pass import ForwardPass
from torchember.record.state.guard import Guard
from torchember.record.state.tracked import TrackedModule
from torchember.schema.columns import MAX_CALLS

type GradientSubscriber = tuple[TrackedModule, Series, Batch, RowContext]  # a row that waits for a gradient
type OutputGradient = tuple[GradientSubscriber, MeasurementRef, RowExtras | None]

_AMBIGUOUS_CALL_DETAIL = (
    "The module ran more than once under a reentrant checkpoint, so its gradients cannot be matched to calls."
)
_LEAF_DETAIL = "The output is a leaf tensor, such as a parameter or the model's input, so it has no autograd node."
_MODIFIED_VIEW_DETAIL = "The output is a view that was later modified in place, so its gradient cannot be observed."


class OutputGradientCollector:
    """Measures gradients as backward computes them. `GradientCollector` takes them when the backward pass ends."""

    def __init__(
        self,
        guard: Guard,
        buffer: RowBuffer,
        coverage: CoverageTracker,
        scalers: ScalerTracker,
        extras: RowExtrasCalculator,
        schedule_backward_end: Callable[[], None],
    ) -> None:
        self._run_guarded, self._buffer, self._coverage = guard.run, buffer, coverage
        self._scalers, self._extras, self._schedule_backward_end = scalers, extras, schedule_backward_end
        self._measured: list[OutputGradient] = []
        # Outputs that were computed without a graph, by module and tname. None marks one with several calls.
        self._graphless_outputs: dict[tuple[TrackedModule, str], GradientSubscriber | None] = {}

    def subscribe_to_gradient(
        self, forward_pass: ForwardPass, point: CallPoint, series: Series, output: Tensor
    ) -> None:
        """Subscribe `series` to the gradient of `output`. A module that returns its child's output shares its hook."""
        if "output_grad" in self._coverage.hidden_ttypes:
            return
        module, tname = point.module, series.tname
        subscriber = (module, series, forward_pass.batch, forward_pass.context)
        with torch_private.DisableTorchFunction():  # a function mode would observe each attribute of `output`
            if (node := output.grad_fn) is not None:
                if forward_pass.hooked_outputs_index < point.index - 1:
                    forward_pass.hooked_outputs.clear()  # the nodes keep their saved tensors alive
                key, forward_pass.hooked_outputs_index = (node, output.output_nr), point.index
                if (subscribers := forward_pass.hooked_outputs.get(key)) is None:
                    subscribers = forward_pass.hooked_outputs[key] = []
                    if self._register_hook(module, output, subscribers):
                        version = torch_private.get_tensor_version(output)
                        forward_pass.hooked_views.append((output, version, subscribers))
                subscribers.append(subscriber)
            elif output.requires_grad:
                self._coverage.add_unobserved(module, "output_grad", tname, _LEAF_DETAIL)
            elif not torch.is_grad_enabled():  # possibly a reentrant checkpoint, which builds its graph during backward
                is_repeated = (module, tname) in self._graphless_outputs
                self._graphless_outputs[module, tname] = None if is_repeated else subscriber

    def subscribe_to_recomputed(self, module: TrackedModule, outputs: NamedTensors) -> None:
        """Hook the outputs that a reentrant checkpoint has recomputed, for the rows of the original call."""
        for tname, output in outputs:
            if (module, tname) not in self._graphless_outputs or not output.requires_grad:
                continue
            subscriber = self._graphless_outputs[module, tname]
            if subscriber is None:
                self._coverage.add_unobserved(module, "output_grad", tname, _AMBIGUOUS_CALL_DETAIL)
                continue
            subscribers = [subscriber]
            is_view_hooked = self._register_hook(module, output, subscribers)
            if is_view_hooked and module.is_output_overwritten:
                subscribers.clear()

    def cancel_modified_views(self, forward_pass: ForwardPass) -> None:
        """Unsubscribe from views that were modified in place. Their nodes receive a partial gradient, or none."""
        for view, version, subscribers in forward_pass.hooked_views:
            if torch_private.get_tensor_version(view) != version:
                for module, series, _, _ in subscribers:
                    self._coverage.add_unobserved(module, "output_grad", series.tname, _MODIFIED_VIEW_DETAIL)
                subscribers.clear()
        forward_pass.hooked_views.clear()

    def take_measured(self) -> list[OutputGradient]:
        measured, self._measured = self._measured, []
        return measured

    def clear_graphless_outputs(self) -> None:
        self._graphless_outputs.clear()

    def _register_hook(self, module: TrackedModule, output: Tensor, subscribers: list[GradientSubscriber]) -> bool:
        """Hook the node of `output`, and return whether the hooked tensor is a view.

        If `output` is a view of a whole tensor that this call created, as `Linear` returns for 3-D input, that base
        tensor is hooked instead, because its hook also works after an in-place operation.
        """
        if torch_private.is_functorch_wrapped(output):
            return False
        base, view_metadata = torch_private.get_view_base(output), None
        if (
            base is not None
            and (node := base.grad_fn) is not None
            and base.numel() == output.numel()
            and torch_private.get_sequence_number(node) >= module.entry_sequence_number  # created by this call
            and (type(output) is Tensor or not torch_private.is_dtensor(output))
        ):
            shard = self._buffer.batch_shard
            view_metadata = shard.metadata_cache.get((output.shape, output.dtype)) or shard.resolve_tensor(output)[1]
            output, base = base, None
        else:
            node = output.grad_fn
        if node is not None:
            node.register_prehook(
                partial(self._run_guarded, self._measure_gradient, subscribers, output.output_nr, view_metadata)
            )
        return base is not None

    def _measure_gradient(
        self,
        subscribers: list[GradientSubscriber],
        output_index: int,
        view_metadata: TensorMetadata | None,
        gradients: tuple[Any, ...],
    ) -> None:
        self._schedule_backward_end()
        gradient = gradients[output_index]
        if gradient is None or not subscribers:
            return
        module, series, batch, _ = subscribers[0]
        try:
            measurement = self._buffer.measure_tensor(gradient, self._buffer.batch_shard, batch.has_histograms)
        except UnsupportedTensorError as error:
            self._coverage.add_unobserved(module, "output_grad", series.tname, str(error))
            return
        if view_metadata is not None:
            measurement = (view_metadata, *measurement[1:])
        for subscriber in reversed(subscribers):  # in backward order: a parent comes before its child
            extras = self._compute_extras(subscriber, gradient) if subscriber[1].statistics else None
            self._measured.append((subscriber, measurement, extras))

    def _compute_extras(self, subscriber: GradientSubscriber, gradient: Tensor) -> RowExtras | None:
        module, series, _, context = subscriber
        if series.call == MAX_CALLS:
            return None  # the extras of pooled calls cannot be merged
        if module.model.gradient_divisor != 1:
            gradient = torch_private.get_local_tensor(gradient)
            with torch_private.disable_torch_modes():
                gradient = gradient / module.model.gradient_divisor
        loss_scale = self._scalers.get_probable_scale(self._scalers.cycles)
        return self._extras.compute_extras(module, series, context.phase, gradient, loss_scale)
