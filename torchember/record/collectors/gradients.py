"""Decides when gradients are measured, and when they become `grad` and `output_grad` rows.

They are measured at the end of each backward pass, before anything can clip them. A later pass of the same step
replaces those measurements, so the rows describe the step's accumulated gradient. The rows are released at the
optimizer step, when it is known whether a `GradScaler` scaled them.
"""

from dataclasses import replace

from torch import Tensor

from torchember.errors import InvalidArgumentError
from torchember.record.buffer.row_buffer import RowBuffer
from torchember.record.buffer.row_context import Batch
from torchember.record.collectors.gradient_probe import GradientProbe
from torchember.record.collectors.output_gradients import OutputGradientCollector
from torchember.record.collectors.pending_gradients import BackwardContext, PendingGradients
from torchember.record.collectors.row_extras import RowExtrasCalculator
from torchember.record.collectors.weights import WeightCollector
from torchember.record.discovery.optimizers import OptimizerTracker
from torchember.record.discovery.scalers import ScalerTracker
from torchember.record.state.clock import MAX_BATCHES_PER_STEP, Clock
from torchember.record.state.coverage import CoverageTracker
from torchember.record.state.events import BackwardMode, OptimizerStep
from torchember.record.state.guard import FaultLog
from torchember.record.state.registry import ModuleRegistry
from torchember.record.state.sampling import Sampler
from torchember.record.state.tracked import TrackedModel, TrackedTensor

# This many other batches can run between a step's forward and backward pass without replacing `TrackedModel.batch`.
_MAX_INTERLEAVED_BATCHES = 64

_GRADIENTS_MODIFIED_MESSAGE = (
    "the gradients were clipped or cleared before the call. From now on they are measured after every backward pass"
)


class GradientCollector:
    def __init__(
        self,
        *,
        buffer: RowBuffer,
        clock: Clock,
        sampler: Sampler,
        registry: ModuleRegistry,
        coverage: CoverageTracker,
        faults: FaultLog,
        optimizers: OptimizerTracker,
        scalers: ScalerTracker,
        extras: RowExtrasCalculator,
        weights: WeightCollector,
        output_gradients: OutputGradientCollector,
        mode: BackwardMode,
        ttypes: frozenset[str],
    ) -> None:
        self._buffer, self._clock, self._sampler, self._registry = buffer, clock, sampler, registry
        self._coverage, self._faults, self._optimizers, self._scalers = coverage, faults, optimizers, scalers
        self._extras, self._weights, self._output_gradients, self._mode = extras, weights, output_gradients, mode
        self._is_grad_selected = "grad" in ttypes
        self._pending: dict[TrackedModel, PendingGradients] = {}
        self._probe = GradientProbe(buffer)
        self._measures_every_backward = False  # set by `record_grad()`, whose later calls may come after clipping

    def start_forward(self, model: TrackedModel, batch: Batch, grad_enabled: bool) -> None:
        """Release the gradients of the model's previous batch if they are final, and choose the `BackwardMode`."""
        previous = model.batch
        if (
            previous is not None
            and previous is not batch
            and (previous.is_recorded or model in self._pending)
            and (previous.step != batch.step or (grad_enabled and not self._is_accumulating(previous, batch)))
        ):
            self._output_gradients.clear_graphless_outputs()
            if (pending := self._pending.pop(model, None)) is not None:
                self._release_remaining_rows(model, pending)
        if not grad_enabled:
            return
        is_interleaved = (
            not batch.is_stepping
            and previous is not None
            and previous.step == batch.step
            and (previous.is_stepping or (model in self._pending and not batch.is_recorded))
            and batch.index - previous.index <= _MAX_INTERLEAVED_BATCHES
        )
        if not is_interleaved:
            model.batch = batch
        needs_all = self._measures_every_backward or batch.is_recorded
        if self._mode.observes_all_parameters and not needs_all:
            # If a part of this step's gradient is recorded, the rest of it must be too.
            needs_all = any(pending.needs_rows for pending in self._pending.values()) or any(
                self._clock.get_gradient_batch(other).is_recorded for other in self._registry.models
            )
        self._mode.observes_all_parameters = needs_all

    def measure_initial_gradient(self, parameter: TrackedTensor) -> None:
        model = parameter.module.model
        if self._clock.get_gradient_batch(model).is_stepping:
            self._get_pending(model).measure_initial_gradient(parameter)

    def check_probe_gradient(self, parameter: TrackedTensor, tensor: Tensor) -> bool:
        """Return True if the backward pass needs no more work: one process, no scaler, and a finite CPU gradient."""
        gradient = tensor.grad
        if gradient is None or self._scalers.has_found_scaler or self._buffer.batch_shard.parts > 1:
            return False
        self._clock.end_batch()
        return self._probe.check_gradient_finite(parameter, gradient)

    def collect_backward(self, reached: list[TrackedTensor]) -> None:
        """At the end of a backward pass, measure the gradients of the `reached` parameters."""
        self._scalers.find_scalers()
        models, all_outputs = self._registry.models, self._output_gradients.take_measured()
        for model in models:
            parameters, outputs = reached, all_outputs
            if len(models) > 1:
                parameters = [parameter for parameter in reached if parameter.module.model is model]
                outputs = [output for output in all_outputs if output[0][0].model is model]
            # Ignore a pass that reaches no parameter of a trainable model, such as `autograd.grad` for a penalty.
            # Under a wrapper that hides gradients, no pass reaches one.
            if parameters or (
                outputs
                and (
                    "grad" in self._coverage.hidden_ttypes
                    or not any(parameter.is_trainable() for parameter in model.parameters)
                )
            ):
                pending = self._get_pending(model)
                pending.has_backward, pending.cycles = True, self._scalers.cycles
                pending.add_output_gradients(outputs)
                self._measure_parameters(model, pending, parameters)

    def release_for_step(self, step: OptimizerStep) -> None:
        """Release the gradients and weights that the optimizer is about to use, and fill `step.recorded_models`."""
        if not self._pending and not self._mode.observes_all_parameters:
            return
        for model in self._registry.models:
            batch = self._clock.get_gradient_batch(model)
            if not batch.is_recorded and not (model in self._pending and self._pending[model].gradients):
                continue
            parameters = [parameter for parameter in model.parameters if parameter.optimizer_id == step.tracked.id]
            if not parameters:
                continue
            pending = self._get_pending(model)
            if batch.is_recorded:
                context = self._clock.get_context(batch)
                if not pending.has_backward:  # the user assigned the gradients, or this step runs inside backward
                    with_gradient = [parameter for parameter in parameters if parameter.get_gradient() is not None]
                    self._coverage.mark_gradients_received(with_gradient)
                    pending.needs_rows |= self._is_grad_selected
                    pending.measure_current_gradients(parameters if pending.needs_rows else [], batch, context)
                backward = BackwardContext(batch, context, pending.cycles, is_scaled=False)
                self._weights.record_weights(model, batch, context, once_per_step=True)
                were_modified = pending.has_backward and not self._probe.is_unmodified(
                    model, has_scaler=bool(pending.cycles)
                )
                pending.add_to_norms(parameters, backward, were_modified)
                step.recorded_models[model] = (batch, pending.resolve_context(backward))
            pending.release_rows(parameters)
            pending.has_stepped = True

    def are_gradients_unmodified(self, model: TrackedModel) -> bool:
        """Return whether nothing but a `GradScaler` has changed the gradients of `model` since backward."""
        return self._probe.is_unmodified(model, has_scaler=bool(self._scalers.cycles))

    def record_on_request(self) -> None:
        """Implement `torchEmber.record_grad`."""
        self._measures_every_backward = True
        for model in self._registry.models:
            pending = self._get_pending(model)
            if not pending.is_measured:
                if self._probe.is_unmodified(model, has_scaler=self._scalers.has_found_scaler):
                    batch = self._clock.get_current_batch()
                    pending.measure_current_gradients(model.parameters, batch, self._clock.get_context(batch))
                    pending.is_measured = True
                else:
                    error = InvalidArgumentError(_GRADIENTS_MODIFIED_MESSAGE)
                    self._faults.report_error("One call of record_grad()", error)
            pending.needs_rows = pending.is_requested = True
            if pending.has_stepped or self._clock.is_step_complete:
                pending.release_remaining_rows(include_norm=False)

    def release_final_rows(self, *, is_closing: bool) -> None:
        """Before a read or close, release the gradients that were requested or can no longer accumulate."""
        for model, pending in self._pending.items():
            if is_closing or pending.is_requested or pending.has_stepped or not self._optimizers.relevant_ids:
                self._release_remaining_rows(model, pending)

    def _is_accumulating(self, previous: Batch, batch: Batch) -> bool:
        """Return whether `batch` adds to the gradient of `previous`, a batch of the same step.

        Batches in eval mode may accumulate too: that a model is trained in eval mode is known only at its first step.
        """
        return previous.is_stepping or (
            previous.is_training == batch.is_training
            and not batch.is_stepping
            and bool(self._optimizers.relevant_ids)
            and self._clock.step_batch_count <= MAX_BATCHES_PER_STEP
        )

    def _get_pending(self, model: TrackedModel) -> PendingGradients:
        if model not in self._pending:
            self._pending[model] = PendingGradients(model, self._buffer, self._coverage, self._scalers, self._extras)
        return self._pending[model]

    def _release_remaining_rows(self, model: TrackedModel, pending: PendingGradients) -> None:
        if pending.cycles and self._scalers.is_scaling_unknown(pending.cycles):
            return  # the values could include the loss scale, so they are not stored
        batch = model.batch or self._clock.get_current_batch()
        is_recorded = batch.is_recorded and pending.has_backward
        if is_recorded and not pending.has_stepped:
            context = batch.context or self._clock.get_context(batch)
            self._weights.record_weights(model, batch, context, once_per_step=batch.is_stepping)
        pending.release_remaining_rows(include_norm=is_recorded)

    def _measure_parameters(self, model: TrackedModel, pending: PendingGradients, reached: list[TrackedTensor]) -> None:
        """Measure every gradient for a recorded step. Otherwise measure some only if the probe may be non-finite."""
        batch, observes_all = self._clock.get_gradient_batch(model), self._mode.observes_all_parameters
        if observes_all and reached:
            model.last_backward_order = reached
            self._coverage.mark_gradients_received(reached)
        context = self._clock.get_context(batch)
        pending.needs_rows |= batch.is_recorded and self._is_grad_selected
        pending.is_measured = observes_all and (pending.needs_rows or self._measures_every_backward)
        probe_gradient = reached[-1].get_gradient() if reached else None
        if pending.is_measured:
            parameters = [*dict.fromkeys([*reached, *pending.discard_changed()])] if pending.gradients else reached
            pending.measure_gradients(parameters, BackwardContext(batch, context, pending.cycles))
            if probe_gradient is not None and (measurement := pending.get_measurement(reached[-1])):
                self._probe.save_snapshot(reached[-1], probe_gradient, measurement)
        elif probe_gradient is not None:
            is_finite = self._probe.check_gradient_finite(reached[-1], probe_gradient)
            if not is_finite and batch.is_stepping and self._sampler.is_armed and self._is_grad_selected:
                context = replace(context, tripwire=True)
                order = reached if len(reached) > 1 else model.get_backward_order()  # a sparse model keeps its hooks
                parameters = self._probe.select_parameters_to_check(reached[-1], order)
                pending.measure_gradients(parameters, BackwardContext(batch, context, pending.cycles))
        if batch.is_recorded and not self._optimizers.relevant_ids:  # a manual weight update may follow immediately
            self._weights.record_weights(model, batch, context, once_per_step=False)
