"""Creates the `weight`, `buffer` and `update` rows."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import compress

from torch import Tensor

from torchember.kernels import TensorSamples, UnsupportedTensorError
from torchember.kernels.layouts import PLAIN_TENSOR_TYPES
from torchember.record.buffer.measurements import Measurements
from torchember.record.buffer.row_buffer import RowBuffer
from torchember.record.buffer.row_context import Batch, RowContext
from torchember.record.buffer.shards import TensorMetadata
from torchember.record.collectors.row_extras import RowExtrasCalculator
from torchember.record.state.clock import Clock
from torchember.record.state.coverage import PACKED_WEIGHT_DETAIL, CoverageTracker
from torchember.record.state.events import OptimizerStep, RecordedModels
from torchember.record.state.forward_pass import ForwardPass
from torchember.record.state.registry import ModuleRegistry
from torchember.record.state.tracked import TrackedModel, TrackedOptimizer, TrackedTensor
from torchember.torch_private import get_registered_tensors, get_tensor_version

# Fused kernels and writes through `.data` do not increment a tensor's version. So a buffer or frozen weight whose
# version is unchanged is still measured: at every recorded step if it is small, and otherwise at every 16th. Its row is
# stored only if the statistics differ from its previous row.
_SMALL_NUMEL = 4096
_RECHECK_INTERVAL = 16
# A step records this many of the trainable parameters without a gradient, such as those of experts that got no token.
MAX_IDLE_PARAMETERS = 1024


@dataclass
class _SampledWeights:
    """The weights of one model on one device, and samples of their values from before the optimizer step."""

    parameters: list[TrackedTensor]
    metadata: list[TensorMetadata]
    tensors: list[Tensor]
    samples: TensorSamples


class WeightCollector:
    def __init__(
        self,
        buffer: RowBuffer,
        clock: Clock,
        registry: ModuleRegistry,
        coverage: CoverageTracker,
        extras: RowExtrasCalculator,
        ttypes: frozenset[str],
    ) -> None:
        self._buffer, self._clock, self._registry = buffer, clock, registry
        self._coverage, self._extras, self._ttypes = coverage, extras, ttypes
        self._last_contexts: dict[tuple[TrackedModel, str], RowContext] = {}  # by model and ttype
        # For each large buffer or frozen weight: its id and version, and the recorded steps since it was measured.
        self._static_tensors: dict[TrackedTensor, tuple[tuple[int, int | None], int]] = {}
        self._sampled_groups: list[_SampledWeights] = []
        self._initial_weights_pass: ForwardPass | None = None
        self._idle_offset = 0  # of the next idle parameter to record

    def forget_recorded_rows(self) -> None:
        """Record every tensor again, because a rewind has superseded its last row."""
        self._last_contexts.clear()
        self._static_tensors.clear()

    def record_weights(
        self, model: TrackedModel, batch: Batch, context: RowContext, *, once_per_step: bool, is_requested: bool = False
    ) -> None:
        """Add the `weight` and `buffer` rows of `model`, unless they exist.

        Args:
            once_per_step: Whether rows from another batch of the same step count as existing.
            is_requested: Whether the user called `record_weight()`, which records all weights and no buffers.
        """
        ttypes = ({"weight"} if is_requested else self._ttypes) - self._coverage.hidden_ttypes.keys()
        for ttype, tensors in (("weight", model.parameters), ("buffer", model.buffers)):
            if ttype in ttypes and not _is_duplicate(self._last_contexts.get((model, ttype)), context, once_per_step):
                self._last_contexts[model, ttype] = context
                is_complete = is_requested or ttype == "buffer" or not batch.is_recorded or not batch.is_stepping
                selected = tensors if is_complete else self._limit_idle_parameters(tensors)
                self._add_rows(model, ttype, selected, batch, context, is_requested)

    def record_final_weights(self) -> None:
        """At close, record the weights and buffers under the last trained step, unless it has them."""
        batch = self._clock.trained_batch
        if batch is None or batch.is_recorded or batch.context is None:
            return
        batch.has_histograms = True
        for model in self._registry.models:
            last_context = self._last_contexts.get((model, "weight"))
            if last_context is None or last_context.step < batch.step:
                self.record_weights(model, batch, batch.context, once_per_step=True)

    def schedule_initial_weights(self, forward_pass: ForwardPass, model: TrackedModel) -> None:
        """Arrange to record the weights after this batch, so that a model that is never trained has them once."""
        if not forward_pass.batch.is_stepping and not self._has_rows(model):
            self._initial_weights_pass = forward_pass

    def record_initial_weights(self) -> None:
        if (forward_pass := self._initial_weights_pass) is None:
            return
        self._initial_weights_pass = None
        for model in self._registry.models:
            if not self._has_rows(model):
                self.record_weights(model, forward_pass.batch, forward_pass.context, once_per_step=False)

    def clear_samples(self) -> None:
        self._sampled_groups = []

    def sample_before_closure(self, optimizer: TrackedOptimizer) -> None:
        """Record and sample the weights if this step already has a batch. SAM runs its closure at other weights."""
        clock = self._clock
        for model in self._registry.models:
            if (batch := model.batch) and batch.is_recorded and batch.step == clock.step and not clock.is_step_complete:
                self.record_weights(model, batch, clock.get_context(batch), once_per_step=True)
                self._sample_weights(optimizer, [model])

    def sample_before_step(self, step: OptimizerStep) -> None:
        self._sample_weights(step.tracked, step.recorded_models)

    def record_updates(self, recorded_models: RecordedModels) -> None:
        """After the optimizer step, add an `update` row for each sampled weight."""
        buffer = self._buffer
        groups, self._sampled_groups = self._sampled_groups, []
        for group in groups:
            table = buffer.get_table(group.tensors[0])
            model = group.parameters[0].module.model
            batch, context = recorded_models[model]
            first_slot = table.meter.measure_change(group.tensors, group.samples, batch.has_histograms)
            # Each change is followed by a slot with the values from before the step.
            changes, previous_values = (
                Measurements.from_table(group.metadata, table, first_slot + offset, 2) for offset in range(2)
            )
            series = model.get_series("update", group.parameters)
            rows = buffer.add_rows(series, batch, context, changes)
            buffer.pending.statistic_measurements["update_ratio"] += zip(rows, previous_values, strict=True)

    def _has_rows(self, model: TrackedModel) -> bool:
        return (model, "weight") in self._last_contexts or (model, "buffer") in self._last_contexts

    def _limit_idle_parameters(self, parameters: list[TrackedTensor]) -> list[TrackedTensor]:
        """Return the parameters that are not idle, and the next `MAX_IDLE_PARAMETERS` idle ones in rotation."""
        active, idle = _split_idle_parameters(parameters)
        start = self._idle_offset if self._idle_offset < len(idle) else 0
        if idle:
            self._idle_offset = start + MAX_IDLE_PARAMETERS
        return active + idle[start : start + MAX_IDLE_PARAMETERS]

    def _sample_weights(self, optimizer: TrackedOptimizer, models: Iterable[TrackedModel]) -> None:
        """Keep a bounded sample of each weight that `optimizer` may change, unless this step already has one."""
        if "update" not in self._ttypes or "update" in self._coverage.hidden_ttypes or optimizer.has_master_weights:
            return
        sampled = {parameter for group in self._sampled_groups for parameter in group.parameters}
        for model in models:
            parameters = [
                parameter
                for parameter in _split_idle_parameters(model.parameters)[0]
                if parameter.optimizer_id == optimizer.id
                and parameter.module.is_selected
                and parameter.has_received_gradient
                and parameter not in sampled
            ]
            pairs = zip(parameters, get_registered_tensors(parameters), strict=True)
            weights = {parameter: tensor for parameter, tensor in pairs if tensor is not None and tensor.requires_grad}
            try:
                self._sampled_groups += self._sample_by_device(weights)
            except UnsupportedTensorError:
                for parameter, tensor in weights.items():
                    try:
                        self._sampled_groups += self._sample_by_device({parameter: tensor})
                    except UnsupportedTensorError as error:
                        self._coverage.add_unobserved(parameter.module, "update", parameter.name, str(error))

    def _sample_by_device(self, weights: dict[TrackedTensor, Tensor]) -> list[_SampledWeights]:
        parameters, tensors, shard = list(weights), list(weights.values()), self._buffer.replicated
        if tensors and (samples := self._buffer.get_table(tensors[0]).meter.sample_in_place(tensors)):
            return [_SampledWeights(parameters, shard.get_metadata_list(samples.layout_key, tensors), tensors, samples)]
        resolved, groups = list(map(shard.resolve_tensor, tensors)), []
        for table, indices in self._buffer.group_by_table([tensor for tensor, _ in resolved]).items():
            tensors, metadata = [resolved[index][0] for index in indices], [resolved[index][1] for index in indices]
            samples = table.meter.sample_tensors(tensors)
            groups.append(_SampledWeights([parameters[index] for index in indices], metadata, tensors, samples))
        return groups

    def _add_rows(
        self,
        model: TrackedModel,
        ttype: str,
        candidates: list[TrackedTensor],
        batch: Batch,
        context: RowContext,
        is_requested: bool,
    ) -> None:
        buffer = self._buffer
        selected: dict[TrackedTensor, Tensor] = {}
        static_tensors: set[TrackedTensor] = set()
        for tracked, tensor in zip(candidates, get_registered_tensors(candidates), strict=True):
            if tensor is None or not tracked.module.is_selected:
                continue
            if tensor.requires_grad:
                selected[tracked] = tensor
            elif type(tensor) not in PLAIN_TENSOR_TYPES and tracked.is_packed():
                self._coverage.add_unobserved(tracked.module, ttype, tracked.name, PACKED_WEIGHT_DETAIL)
            elif is_requested:
                selected[tracked] = tensor
            elif tensor.numel() <= _SMALL_NUMEL or self._is_due_for_measurement(tracked, tensor):
                selected[tracked] = tensor
                static_tensors.add(tracked)
        tracked_tensors = list(selected)
        measurements, errors = buffer.measure_tensors([*selected.values()], buffer.replicated, batch.has_histograms)
        for index, message in errors.items():
            tracked = tracked_tensors[index]
            self._coverage.add_unobserved(tracked.module, ttype, tracked.name, message)
            del selected[tracked]
        all_series = model.get_series(ttype, list(selected))
        rows = buffer.add_rows(all_series, batch, context, measurements)
        if static_tensors:
            buffer.pending.deduplicated_rows += compress(rows, map(static_tensors.__contains__, selected))
        if self._extras.has_extras(ttype):
            for row_index, series, (tracked, tensor) in zip(rows, all_series, selected.items(), strict=True):
                buffer.add_extras(row_index, self._extras.compute_extras(tracked.module, series, context.phase, tensor))

    def _is_due_for_measurement(self, tracked: TrackedTensor, tensor: Tensor) -> bool:
        """For a large buffer or frozen weight; see `_RECHECK_INTERVAL`."""
        identity = (id(tensor), get_tensor_version(tensor))
        last_identity, skipped_count = self._static_tensors.get(tracked, (None, 0))
        skipped_count = (skipped_count + 1) % _RECHECK_INTERVAL if identity == last_identity else 0
        self._static_tensors[tracked] = (identity, skipped_count)
        return skipped_count == 0


def _split_idle_parameters(parameters: list[TrackedTensor]) -> tuple[list[TrackedTensor], list[TrackedTensor]]:
    """Return the active and the idle parameters. An idle one is trainable but has no gradient, so a step skips it.

    All count as active if at most `MAX_IDLE_PARAMETERS` are idle, or if none has a gradient, as before a closure.
    """
    if len(parameters) <= MAX_IDLE_PARAMETERS:
        return parameters, []
    active, idle, has_gradient = [], [], False
    for parameter, tensor in zip(parameters, get_registered_tensors(parameters), strict=True):
        if tensor is None or not tensor.requires_grad or not tensor.is_leaf:
            active.append(parameter)
        elif tensor.grad is None:
            idle.append(parameter)
        else:
            active.append(parameter)
            has_gradient = True
    return (active, idle) if has_gradient and len(idle) > MAX_IDLE_PARAMETERS else (parameters, [])


def _is_duplicate(last: RowContext | None, current: RowContext, once_per_step: bool) -> bool:
    if last is None or (last.step, last.phase, last.epoch) != (current.step, current.phase, current.epoch):
        return False
    return once_per_step or last.batch == current.batch
