"""One model's measured gradients between backward and the optimizer step, and their conversion to rows and scalars."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import compress
from operator import is_not_none, not_
from typing import Any

from torch import Tensor

from torchember.kernels import UnsupportedTensorError
from torchember.record.buffer.measurements import MeasurementRef, Measurements
from torchember.record.buffer.row_buffer import RowBuffer, RowExtras, Series
from torchember.record.buffer.row_context import Batch, RowContext
from torchember.record.collectors.output_gradients import OutputGradient
from torchember.record.collectors.row_extras import RowExtrasCalculator
from torchember.record.discovery.scalers import ScalerCycles, ScalerTracker
from torchember.record.state.coverage import CoverageTracker
from torchember.record.state.tracked import TrackedModel, TrackedTensor, get_gradients
from torchember.schema.columns import MAX_CALLS
from torchember.torch_private import NOT_IN_BACKWARD, get_graph_task_id, get_tensor_versions

_MULTIPLE_BACKWARD_DETAIL = (
    "Several backward passes went through one call, and autograd never computes the sum of their output gradients."
)


@dataclass(eq=False, slots=True)
class BackwardContext:
    """What the measurements of one backward pass have in common."""

    batch: Batch
    row_context: RowContext
    cycles: ScalerCycles
    is_scaled: bool = True  # the values include the loss scale, if one of `cycles` turns out to be used


@dataclass(slots=True)
class MeasuredGradients:
    """Gradients that were measured together. The lists have one item for each parameter."""

    parameters: list[TrackedTensor]
    measurements: Measurements
    versions: list[int | None]  # of the tensors at that time
    extras: list[RowExtras | None]
    backward: BackwardContext

    def select(self, mask: list[bool]) -> MeasuredGradients:
        if all(mask):
            return self
        parameters, versions = list(compress(self.parameters, mask)), list(compress(self.versions, mask))
        extras = list(compress(self.extras, mask))
        return MeasuredGradients(parameters, self.measurements.select(mask), versions, extras, self.backward)

    def find_changed(self) -> list[TrackedTensor]:
        """Return the parameters whose gradients have since been cleared or modified."""
        parameters, gradients = _find_gradients(self.parameters)
        versions = get_tensor_versions(gradients)
        if versions == self.versions:
            return []
        current_versions = dict(zip(parameters, versions, strict=True))
        pairs = zip(self.parameters, self.versions, strict=True)
        return [parameter for parameter, version in pairs if current_versions.get(parameter, -1) != version]


class PendingGradients:
    def __init__(
        self,
        model: TrackedModel,
        buffer: RowBuffer,
        coverage: CoverageTracker,
        scalers: ScalerTracker,
        extras: RowExtrasCalculator,
    ) -> None:
        self._model, self._buffer, self._coverage = model, buffer, coverage
        self._scalers, self._extras = scalers, extras
        self.gradients: list[MeasuredGradients] = []  # none is empty, and no parameter is in two
        self.cycles: ScalerCycles = ()  # during the latest backward pass
        self.needs_rows = False  # the parameters' gradients will be stored
        self.is_requested = False  # by `record_grad()`
        self.has_backward = False
        self.is_measured = False  # `gradients` includes the latest backward pass
        self.has_stepped = False
        self._has_unreadable_gradient = False  # which the norms then lack
        # One parameter's gradient at the start of each backward pass, for `stale_grad_norm`.
        self._initial_gradients: list[tuple[TrackedTensor, MeasurementRef]] = []
        # A key has several measurements only for the pooled calls.
        self._outputs: dict[tuple[Series, Batch], tuple[list[MeasurementRef], BackwardContext, RowExtras | None]] = {}
        self._seen_output_keys: set[tuple[Series, Batch]] = set()
        self._released_parameters: set[TrackedTensor] = set()
        self._norm_inputs: dict[str, tuple[RowContext, list[Measurements]]] = {}  # by scalar name

    def add_output_gradients(self, output_gradients: list[OutputGradient]) -> None:
        """Add those of one backward pass. An output that an earlier pass also reached gets no row."""
        backward_contexts: dict[RowContext, BackwardContext] = {}
        for (module, series, batch, context), measurement, extras in output_gradients:
            key = (series, batch)
            if key in self._seen_output_keys:
                self._outputs.pop(key, None)
                self._coverage.add_unobserved(module, "output_grad", series.tname, _MULTIPLE_BACKWARD_DETAIL)
            elif series.call == MAX_CALLS and key in self._outputs:
                self._outputs[key][0].append(measurement)
            else:
                if context not in backward_contexts:
                    divisor = self._model.gradient_divisor
                    row_context = context if divisor == 1 else replace(context, gradient_divisor=divisor)
                    backward_contexts[context] = BackwardContext(batch, row_context, self.cycles)
                self._outputs[key] = ([measurement], backward_contexts[context], extras)
        self._seen_output_keys.update([(series, batch) for (_, series, batch, _), _, _ in output_gradients])

    def measure_initial_gradient(self, parameter: TrackedTensor) -> None:
        """Measure the gradient that `parameter` has before backward adds to it."""
        gradient, buffer = parameter.get_gradient(), self._buffer
        with suppress(UnsupportedTensorError):  # `measure_gradients` reports it
            measurement = (
                buffer.zero_measurement if gradient is None else buffer.measure_tensor(gradient, buffer.replicated)
            )
            self._initial_gradients.append((parameter, measurement))

    def measure_gradients(self, parameters: list[TrackedTensor], backward: BackwardContext) -> None:
        """Measure the gradients of `parameters`, replacing any earlier measurements of them."""
        if "grad" in self._coverage.hidden_ttypes:
            return
        (parameters, gradients), buffer = _find_gradients(parameters), self._buffer
        measurements, errors = buffer.measure_tensors(gradients, buffer.replicated, backward.batch.has_histograms)
        if errors:
            self._has_unreadable_gradient = True
            for index, message in errors.items():
                self._coverage.add_unobserved(parameters[index].module, "grad", parameters[index].name, message)
            is_readable = [index not in errors for index in range(len(parameters))]
            parameters, gradients = list(compress(parameters, is_readable)), list(compress(gradients, is_readable))
        if parameters:
            extras = self._compute_extras(parameters, gradients, backward)
            self.gradients = _select_groups(self.gradients, parameters, is_inverted=True)
            self.gradients.append(
                MeasuredGradients(parameters, measurements, get_tensor_versions(gradients), extras, backward)
            )

    def get_measurement(self, parameter: TrackedTensor) -> MeasurementRef | None:
        for group in self.gradients:
            with suppress(ValueError):
                return group.measurements[group.parameters.index(parameter)]
        return None

    def measure_current_gradients(
        self, parameters: Collection[TrackedTensor], batch: Batch, context: RowContext
    ) -> None:
        """Measure gradients some time after backward, when a `GradScaler` may have unscaled some of them."""
        if not self.has_backward:
            self._scalers.find_scalers()
            self.cycles = self._scalers.cycles
        cycle = self._scalers.find_used_cycle(self.cycles)
        for is_scaled in (True, False):
            group = [item for item in parameters if bool(cycle and cycle.has_unscaled(item.optimizer_id)) != is_scaled]
            self.measure_gradients(group, BackwardContext(batch, context, self.cycles, is_scaled))

    def discard_changed(self) -> list[TrackedTensor]:
        """Discard the measurements of gradients that have been cleared or modified, and return their parameters."""
        changed = [parameter for group in self.gradients for parameter in group.find_changed()]
        self.gradients = _select_groups(self.gradients, changed, is_inverted=True)
        return changed

    def add_to_norms(self, parameters: list[TrackedTensor], step: BackwardContext, were_modified: bool) -> None:
        """Before an optimizer's step, include the gradients of its `parameters` in the norm scalars.

        Only gradients that an optimizer uses are counted: a critic, for example, also receives the actor's gradients.
        `were_modified` forces `grad_norm_clipped`, for a change that the tensors' versions do not show.
        """
        groups = _select_groups([item for item in self.gradients if not item.backward.row_context.tripwire], parameters)
        if not groups:
            return
        buffer, optimizer_id = self._buffer, parameters[0].optimizer_id
        self._release_stale_norm(optimizer_id, step.row_context)
        self._add_to_grad_norm(groups)
        if were_modified or "grad_norm_clipped" in self._norm_inputs or any(group.find_changed() for group in groups):
            _, gradients = _find_gradients([parameter for group in groups for parameter in group.parameters])
            measurements, _ = buffer.measure_tensors(gradients, buffer.replicated, False)
            cycle = self._scalers.find_used_cycle(self.cycles)
            backward = replace(step, is_scaled=cycle is not None and not cycle.has_unscaled(optimizer_id))
            self._add_to_norm("grad_norm_clipped", backward, measurements)

    def release_rows(self, parameters: Collection[TrackedTensor]) -> None:
        """Add all output gradients, and the gradients of `parameters`, to the buffer."""
        buffer = self._buffer
        contexts: dict[BackwardContext, RowContext] = {}
        for (series, batch), (measurements, backward, extras) in self._outputs.items():
            context = contexts.get(backward) or contexts.setdefault(backward, self.resolve_context(backward))
            for measurement in measurements:
                buffer.add_row(series, batch, context, measurement, extras and _filter_extras(extras, context))
        self._outputs.clear()
        due_groups = [group for group in self.gradients if self.needs_rows or group.backward.row_context.tripwire]
        for group in _select_groups(due_groups, parameters):
            self._release_gradients(group, contexts)
        # With one optimizer for each parameter, steps run inside backward, and more gradients follow.
        if not self.gradients and get_graph_task_id() == NOT_IN_BACKWARD:
            self._release_norms()

    def release_remaining_rows(self, include_norm: bool) -> None:
        """Release the gradients that no optimizer step has released.

        If one optimizer has stepped, the gradients of another one's parameters are a side effect of its backward pass.
        They are stored only if `record_grad()` requested them.
        """
        remaining = [
            item for group in self.gradients for item in group.parameters if item not in self._released_parameters
        ]
        relevant = [parameter for parameter in remaining if parameter.optimizer_id is None or not self.has_stepped]
        if include_norm and self.needs_rows and relevant:
            self._add_to_grad_norm(_select_groups(self.gradients, relevant))
        self.release_rows(remaining if self.is_requested else relevant)
        self._release_norms()

    def resolve_context(self, backward: BackwardContext) -> RowContext:
        """Return the row context of `backward`, with the loss scale and overflow flags of the scaler that was used."""
        cycle = self._scalers.find_used_cycle(backward.cycles) if backward.cycles else None
        if cycle is None:
            return backward.row_context
        return replace(
            backward.row_context,
            loss_scale=cycle.scale if backward.is_scaled else None,
            overflow_flags=self._scalers.measure_overflow_flags(cycle),
        )

    def _compute_extras(
        self, parameters: list[TrackedTensor], gradients: list[Tensor], backward: BackwardContext
    ) -> list[RowExtras | None]:
        if backward.row_context.tripwire or not self._extras.has_extras("grad"):
            return [None] * len(parameters)
        loss_scale = self._scalers.get_probable_scale(backward.cycles) if backward.is_scaled else None
        all_series, phase = self._model.get_series("grad", parameters), backward.row_context.phase
        return [
            self._extras.compute_extras(item.module, series, phase, gradient, loss_scale)
            if item.module.is_selected
            else None
            for item, series, gradient in zip(parameters, all_series, gradients, strict=True)
        ]

    def _release_gradients(self, group: MeasuredGradients, contexts: dict[BackwardContext, RowContext]) -> None:
        """Replace `group` by its rows. `contexts` caches the results of `resolve_context`."""
        others = [other for other in self.gradients if other is not group]
        self.gradients = _select_groups(others, group.parameters, is_inverted=True)
        self._released_parameters.update(group.parameters)
        group, backward = group.select([parameter.module.is_selected for parameter in group.parameters]), group.backward
        if not group.parameters:
            return
        context = contexts.get(backward) or contexts.setdefault(backward, self.resolve_context(backward))
        series = self._model.get_series("grad", group.parameters)
        rows = self._buffer.add_rows(series, backward.batch, context, group.measurements)
        for row_index, extras in zip(rows, group.extras, strict=True) if any(group.extras) else ():
            if extras and _filter_extras(extras, context):
                self._buffer.add_extras(row_index, extras)

    def _add_to_grad_norm(self, groups: list[MeasuredGradients]) -> None:
        for group in reversed(groups):  # the latest backward pass gives the context
            self._add_to_norm("grad_norm", group.backward, group.measurements)

    def _add_to_norm(self, name: str, backward: BackwardContext, measurements: Measurements) -> None:
        if name in self._norm_inputs:
            self._norm_inputs[name][1].append(measurements)
        elif measurements:
            self._norm_inputs[name] = (self.resolve_context(backward), [measurements])

    def _release_norms(self) -> None:
        suffix = ("_lower_bound" if self._has_unreadable_gradient else "") + self._model.scalar_suffix
        for name, (context, parts) in self._norm_inputs.items():
            self._buffer.pending.reduced_scalars.append(
                (name + suffix, context, "norm", Measurements.concatenate(parts))
            )
        self._norm_inputs.clear()

    def _release_stale_norm(self, optimizer_id: int | None, context: RowContext) -> None:
        """Add `stale_grad_norm`. It is above 0 if the gradient was nonzero at the start of every backward pass."""
        entries = self._initial_gradients
        if measurements := [value for parameter, value in entries if parameter.optimizer_id == optimizer_id]:
            name = f"stale_grad_norm{self._model.scalar_suffix}"
            self._buffer.pending.reduced_scalars.append(
                (name, context, "min_norm", Measurements.from_refs(measurements))
            )
            self._initial_gradients = [entry for entry in entries if entry[0].optimizer_id != optimizer_id]


def _filter_extras(extras: RowExtras, context: RowContext) -> RowExtras | None:
    """Extras cannot be rescaled, so they are dropped if they were computed with a wrong guess about scaling."""
    return extras if extras.is_unscaled == (context.loss_scale is not None) else None


def _select_groups(
    groups: list[MeasuredGradients], parameters: Collection[TrackedTensor], *, is_inverted: bool = False
) -> list[MeasuredGradients]:
    """Return the non-empty parts of `groups` that are among `parameters`, or if `is_inverted`, that are not."""
    selected, parameter_set = [], set(parameters if groups else ())
    for group in groups:
        is_member = map(parameter_set.__contains__, group.parameters)
        if any(mask := list(map(not_, is_member) if is_inverted else is_member)):
            selected.append(group.select(mask))
    return selected


def _find_gradients(parameters: list[TrackedTensor]) -> tuple[list[TrackedTensor], list[Tensor]]:
    """Return those of `parameters` that have a gradient, and their gradients."""
    gradients: list[Any] = get_gradients(parameters)
    has_gradient = list(map(is_not_none, gradients))
    return list(compress(parameters, has_gradient)), list(compress(gradients, has_gradient))
