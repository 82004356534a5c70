"""References to measurements, whose results may still be on their device."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, compress

import numpy as np

from torchember.kernels import AsyncResults, Meter, MeterResults
from torchember.record.buffer.shards import TensorMetadata
from torchember.schema.moments import INFS, MEAN, NANS


class SlotTable:
    """The slots that one meter fills between two drains. It is freed with the last `MeasurementRef` to it."""

    def __init__(self, meter: Meter) -> None:
        self.meter = meter
        self.async_results: AsyncResults | None = None  # set when the meter is drained

    @cached_property
    def results(self) -> MeterResults:
        """The drained slots. The first access waits for the copy from the device."""
        assert self.async_results is not None
        return self.async_results.wait()

    def rotate(self) -> SlotTable:
        """Drain the meter into this table, unless it is empty, and return the table for later measurements."""
        if not self.meter.slot_count:
            return self
        self.async_results = self.meter.drain()
        return SlotTable(self.meter)


# One measured tensor: its metadata, its table and its slot. A plain tuple, because one is created for every row.
type MeasurementRef = tuple[TensorMetadata, SlotTable, int]


@dataclass(slots=True)
class Measurements:
    """A sequence of `MeasurementRef` as three columns, so that measuring all parameters creates no object for each."""

    metadata: Sequence[TensorMetadata]
    tables: Sequence[SlotTable]
    slots: Sequence[int]

    @staticmethod
    def from_refs(refs: Sequence[MeasurementRef]) -> Measurements:
        return Measurements(*zip(*refs, strict=True)) if refs else Measurements((), (), ())

    @staticmethod
    def from_table(
        metadata: Sequence[TensorMetadata], table: SlotTable, first_slot: int, stride: int = 1
    ) -> Measurements:
        slots = range(first_slot, first_slot + stride * len(metadata), stride)
        return Measurements(metadata, [table] * len(metadata), slots)

    @staticmethod
    def concatenate(parts: Sequence[Measurements]) -> Measurements:
        if len(parts) == 1:
            return parts[0]
        columns = zip(*((part.metadata, part.tables, part.slots) for part in parts), strict=True)
        return Measurements(*(list(chain.from_iterable(column)) for column in columns))

    def __len__(self) -> int:
        return len(self.slots)

    def __iter__(self) -> Iterator[MeasurementRef]:
        return zip(self.metadata, self.tables, self.slots, strict=True)

    def __getitem__(self, index: int) -> MeasurementRef:
        return self.metadata[index], self.tables[index], self.slots[index]

    def select(self, mask: Sequence[bool]) -> Measurements:
        metadata, tables, slots = compress(self.metadata, mask), compress(self.tables, mask), compress(self.slots, mask)
        return Measurements(list(metadata), list(tables), list(slots))


def peek_record(measurement: MeasurementRef) -> tuple[float, ...] | None:
    """Return the moment record of `measurement`, or None if reading it would wait for a device."""
    _, table, slot = measurement
    if table.async_results is None:
        return table.meter.peek(slot)
    return tuple(table.results.records[slot]) if table.meter.is_synchronous else None


def read_record(measurement: MeasurementRef) -> np.ndarray:
    """Return the moment record of a drained `measurement`. This may wait for its device."""
    _, table, slot = measurement
    return table.results.records[slot]


def read_scalar(measurement: MeasurementRef) -> float:
    """Return the value given to `RowBuffer.measure_scalar`, including NaN and inf. This may wait for its device."""
    metadata, table, slot = measurement
    record = read_record(measurement)
    if record[INFS]:
        is_negative = read_record((metadata, table, slot + 1))[MEAN]
        return -math.inf if is_negative else math.inf
    return math.nan if record[NANS] else float(record[MEAN])


def is_known_finite(measurement: MeasurementRef) -> bool:
    """Return whether the tensor had no NaN or inf. False while the result is still on a device."""
    record = peek_record(measurement)
    return record is not None and not record[NANS] and not record[INFS]
