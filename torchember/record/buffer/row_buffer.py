"""Measures tensors and buffers the rows between two flushes. The results stay on their device until then."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchember.kernels import UnitActivity, UnsupportedTensorError, create_meter
from torchember.record.buffer.measurements import MeasurementRef, Measurements, SlotTable, is_known_finite
from torchember.record.buffer.row_context import Batch, RowContext
from torchember.record.buffer.shards import ShardSpec, TensorMetadata
from torchember.schema.statistics import Statistic
from torchember.torch_private import disable_torch_modes

ROW_WIDTH = 6  # items per row: series, context, order in the batch, and the three items of a `MeasurementRef`

_NO_METADATA = TensorMetadata("[]", "", 0, 0, 0, 1, None)  # for a measurement that is not a row of its own

# How several tensors become one scalar: their joint L2 norm, their smallest L2 norm, or 1 if any is nonzero.
type Reduction = Literal["norm", "min_norm", "any"]


@dataclass(eq=False, slots=True)
class Series:
    """The identity of a tensor across steps. The fields up to `call` are named after their columns."""

    module: str
    ttype: str
    tname: str
    call: int
    statistics: tuple[Statistic, ...]  # the optional statistics to compute for each row


@dataclass(slots=True)
class RowExtras:
    """The optional statistics and custom metrics of one row."""

    measurements: list[tuple[str, MeasurementRef]]  # with the name of each one's statistic
    metrics_json: str | None
    is_unscaled: bool  # they were computed after dividing the tensor by a GradScaler's factor


class IndexedValues(NamedTuple):
    """The tensors from which the flush thread computes one row's entries of an indexed statistic."""

    tensors: list[Tensor]
    finalize: Callable[..., np.ndarray]  # takes one array for each tensor, and returns (entry count, 1 + field count)


@dataclass
class PendingRows:
    """Everything that was collected between two flushes.

    Attributes:
        items: The rows as one flat list, `ROW_WIDTH` items each, so that adding a row allocates no object.
        statistic_measurements: For each optional statistic, by name, pairs of a row index and its measurement.
        indexed_values: For each indexed statistic, by name: a row index, the series expected there, and its entries.
        metrics_json: The custom metrics, by row index.
        deduplicated_rows: The indices of rows to drop if they equal the previous row of their series.
        scalars: Each scalar's name, context and value.
        unchecked_scalars: The name, phase and value of scalars that are still on a device, and so have not been checked
            for spikes.
        reduced_scalars: The name, context, reduction and inputs of each scalar that is computed from several tensors.
    """

    items: list[Any] = field(default_factory=list)
    statistic_measurements: dict[str, list[tuple[int, MeasurementRef]]] = field(
        default_factory=lambda: defaultdict(list)
    )
    indexed_values: dict[str, list[tuple[int, Series, IndexedValues]]] = field(default_factory=dict)
    metrics_json: dict[int, str] = field(default_factory=dict)
    deduplicated_rows: list[int] = field(default_factory=list)
    scalars: list[tuple[str, RowContext, float | MeasurementRef]] = field(default_factory=list)
    unchecked_scalars: list[tuple[str, str, MeasurementRef]] = field(default_factory=list)
    reduced_scalars: list[tuple[str, RowContext, Reduction, Measurements]] = field(default_factory=list)


class RowBuffer:
    """One meter for each device, and the pending rows. It is not thread-safe: callers hold `Guard.lock`."""

    def __init__(self, batch_shard: ShardSpec) -> None:
        self.batch_shard = batch_shard  # for activations, of which each rank has a shard
        self.replicated = ShardSpec()  # for parameters, of which each rank has a full copy
        self.pending = PendingRows()
        self._cpu_table = self._recent_table = SlotTable(create_meter("cpu"))  # the latter is tried first
        self._device_tables: dict[torch.device, SlotTable] = {}
        self.zero_measurement = self.measure_tensor(torch.zeros((), device="cpu"), self.replicated)
        self.take_pending()

    @property
    def pending_value_count(self) -> int:
        """The number of slots and scalars that wait to be written."""
        device_slot_count = sum(table.meter.slot_count for table in self._device_tables.values())
        return self._cpu_table.meter.slot_count + device_slot_count + len(self.pending.scalars)

    def get_table(self, tensor: Tensor) -> SlotTable:
        """Return the current table for the device of `tensor`."""
        if tensor.is_cpu:
            return self._cpu_table
        device = tensor.device
        if device not in self._device_tables:
            self._device_tables[device] = SlotTable(create_meter(device))
        return self._device_tables[device]

    def is_synchronous(self, tensor: Tensor) -> bool:
        """Return whether a measurement of `tensor` can be read at once, without waiting for a device."""
        return self.get_table(tensor).meter.is_synchronous

    def is_known_finite(self, tensor: Tensor) -> bool:
        """Return whether one kernel call shows that `tensor` is finite, without a copy and without waiting."""
        table = self.get_table(tensor)
        meter = table.meter
        if not (meter.is_synchronous and meter.measure_in_place(tensor, False)):
            return False
        return is_known_finite((_NO_METADATA, table, meter.slot_count - 1))

    def group_by_table(self, tensors: Sequence[Tensor]) -> dict[SlotTable, list[int]]:
        """Return the indices of `tensors`, grouped by the table of their device."""
        groups = defaultdict(list)
        for index, tensor in enumerate(tensors):
            groups[self.get_table(tensor)].append(index)
        return groups

    def measure_tensor(self, tensor: Tensor, shard: ShardSpec, histogram: bool = False) -> MeasurementRef:
        """Measure `tensor` without waiting for its device. Raise `UnsupportedTensorError` if it cannot be read."""
        table = self._recent_table
        meter = table.meter
        if layout_key := meter.measure_in_place(tensor, histogram):
            metadata = shard.metadata_cache.get(layout_key) or shard.cache_metadata(layout_key, tensor)
            return metadata, table, meter.slot_count - 1
        tensor, metadata = shard.resolve_tensor(tensor)
        table = self._recent_table = self.get_table(tensor)
        return metadata, table, table.meter.measure(tensor, histogram)

    def measure_scalar(self, tensor: Tensor) -> MeasurementRef:
        """Measure a one-element tensor for `read_scalar`.

        A record counts inf without its sign, so for a floating-point tensor the next slot stores the sign.
        """
        if tensor.is_floating_point():
            return self.measure_with_out_of_range(tensor, self.replicated, False, 0.0, math.inf)[0]
        return self.measure_tensor(tensor, self.replicated)

    def measure_tensors(
        self, tensors: list[Tensor], shard: ShardSpec, histogram: bool
    ) -> tuple[Measurements, dict[int, str]]:
        """Measure `tensors`, with one kernel call if they are all plain, dense and on one device.

        Returns:
            The measurements of the readable tensors, and the error message of each other one by its index.
        """
        with suppress(UnsupportedTensorError):
            if tensors:
                table = self.get_table(tensors[0])
                slot = table.meter.slot_count
                if layout_key := table.meter.measure_many_in_place(tensors, histogram):
                    return Measurements.from_table(shard.get_metadata_list(layout_key, tensors), table, slot), {}
                return Measurements.from_refs(self._measure_by_device(tensors, shard, histogram)), {}
        refs, errors = [], {}
        for index, tensor in enumerate(tensors):
            try:
                refs.append(self.measure_tensor(tensor, shard, histogram))
            except UnsupportedTensorError as error:
                errors[index] = str(error)
        return Measurements.from_refs(refs), errors

    def measure_with_dead_units(
        self, tensor: Tensor, shard: ShardSpec, histogram: bool, units: UnitActivity
    ) -> tuple[MeasurementRef, MeasurementRef]:
        """Measure a plain, strided tensor and its fraction of dead units, in one pass."""
        table = self.get_table(tensor)
        slot = table.meter.measure_with_dead_units(tensor, units, histogram)
        return (shard.resolve_tensor(tensor)[1], table, slot), (_NO_METADATA, table, slot + 1)

    def try_measure_with_dead_units(
        self, tensor: Tensor, shard: ShardSpec, histogram: bool, units: UnitActivity
    ) -> tuple[MeasurementRef, MeasurementRef] | None:
        """Like `measure_with_dead_units`, but return None unless `tensor` fits `units` and can be read in place."""
        table = self._recent_table
        if not (layout_key := table.meter.measure_dead_units_in_place(tensor, units, histogram)):
            return None
        metadata = shard.metadata_cache.get(layout_key) or shard.cache_metadata(layout_key, tensor)
        slot = table.meter.slot_count - 2
        return (metadata, table, slot), (_NO_METADATA, table, slot + 1)

    def measure_with_out_of_range(
        self, tensor: Tensor, shard: ShardSpec, histogram: bool, low: float, high: float
    ) -> tuple[MeasurementRef, MeasurementRef]:
        """Measure `tensor` and the fraction of its values outside `[low, high]`, in one pass."""
        table = self._recent_table
        if layout_key := table.meter.measure_out_of_range_in_place(tensor, low, high, histogram):
            metadata = shard.metadata_cache.get(layout_key) or shard.cache_metadata(layout_key, tensor)
        else:
            tensor, metadata = shard.resolve_tensor(tensor)
            table = self.get_table(tensor)
            table.meter.measure_with_out_of_range(tensor, low, high, histogram)
        slot = table.meter.slot_count - 2
        return (metadata, table, slot), (_NO_METADATA, table, slot + 1)

    def add_row(
        self,
        series: Series,
        batch: Batch,
        context: RowContext,
        measurement: MeasurementRef,
        extras: RowExtras | None = None,
    ) -> None:
        metadata, table, slot = measurement
        items = self.pending.items
        items.extend((series, context, batch.row_count, metadata, table, slot))
        batch.row_count += 1
        if extras is not None:
            self.add_extras(len(items) // ROW_WIDTH - 1, extras)

    def add_tensor_row(
        self, series: Series, batch: Batch, context: RowContext, tensor: Tensor, measurement: MeasurementRef | None
    ) -> MeasurementRef:
        """Add the row of an activation and return its measurement. It is measured unless `measurement` is given."""
        if measurement is None:
            measurement = self.measure_tensor(tensor, self.batch_shard, batch.has_histograms)
        metadata, table, slot = measurement
        self.pending.items += (series, context, batch.row_count, metadata, table, slot)
        batch.row_count += 1
        return measurement

    def add_rows(
        self, series: Sequence[Series], batch: Batch, context: RowContext, measurements: Measurements
    ) -> range:
        """Add one row for each of `series` without a Python loop, and return their indices in `pending`."""
        items, row_count = self.pending.items, len(series)
        first_index = len(items) // ROW_WIDTH
        if row_count:
            block: list[Any] = [context] * (ROW_WIDTH * row_count)
            block[0::ROW_WIDTH], block[2::ROW_WIDTH] = series, range(batch.row_count, batch.row_count + row_count)
            block[3::ROW_WIDTH], block[4::ROW_WIDTH] = measurements.metadata, measurements.tables
            block[5::ROW_WIDTH] = measurements.slots
            items += block
            batch.row_count += row_count
        return range(first_index, first_index + row_count)

    def add_extras(self, row_index: int, extras: RowExtras) -> None:
        for name, measurement in extras.measurements:
            self.pending.statistic_measurements[name].append((row_index, measurement))
        if extras.metrics_json:
            self.pending.metrics_json[row_index] = extras.metrics_json

    def add_indexed_values(self, series: Series, name: str, values: IndexedValues) -> None:
        """Add the entries of the indexed statistic `name` to the next row, provided that it belongs to `series`.

        The copy to the host is queued before that row's measurement, so it has ended when the row's result arrives.
        """
        if not values.tensors[0].is_cpu:
            with disable_torch_modes():
                values = values._replace(tensors=[tensor.to("cpu", non_blocking=True) for tensor in values.tensors])
        self.pending.indexed_values.setdefault(name, []).append((len(self.pending.items) // ROW_WIDTH, series, values))

    def get_pending_device_types(self) -> set[str]:
        """Return the device types, other than "cpu", that have measurements to drain."""
        return {device.type for device, table in self._device_tables.items() if table.meter.slot_count}

    def take_pending(self) -> PendingRows:
        """Remove and return the pending rows, and start one copy to the host for each device."""
        # If a drain raises, its slots and all pending rows are kept for the next call.
        self._recent_table = self._cpu_table
        for device, table in self._device_tables.items():
            self._device_tables[device] = table.rotate()
        self._cpu_table = self._recent_table = self._cpu_table.rotate()
        pending, self.pending = self.pending, PendingRows()
        return pending

    def _measure_by_device(self, tensors: Sequence[Tensor], shard: ShardSpec, histogram: bool) -> list[Any]:
        local_tensors, metadata = zip(*map(shard.resolve_tensor, tensors), strict=True)
        measurements: list[Any] = [None] * len(tensors)
        for table, indices in self.group_by_table(local_tensors).items():
            first_slot = table.meter.measure_many([local_tensors[index] for index in indices], histogram)
            for slot, index in enumerate(indices, first_slot):
                measurements[index] = (metadata[index], table, slot)
        return measurements
