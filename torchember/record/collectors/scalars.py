"""Collects scalars: those that the user logs, learning rates and the loss scale."""

from collections import deque
from numbers import Real
from typing import Any, TypeGuard

import numpy as np
from torch import Tensor

from torchember.errors import InvalidArgumentError
from torchember.kernels import UnsupportedTensorError
from torchember.record.buffer.measurements import MeasurementRef, Measurements
from torchember.record.buffer.row_buffer import RowBuffer
from torchember.record.buffer.row_context import RowContext
from torchember.record.discovery.optimizers import MAX_LEARNING_RATES
from torchember.record.discovery.replacement import ReplacementDetector
from torchember.record.discovery.scalers import ScalerTracker
from torchember.record.state.clock import Clock
from torchember.record.state.events import OptimizerStep
from torchember.record.state.guard import FaultLog
from torchember.record.state.sampling import Sampler
from torchember.record.state.spikes import SpikeDetector
from torchember.record.state.tracked import ScalerCycle
from torchember.torch_private import is_functorch_wrapped

MAX_NAME_LENGTH = 256
_MAX_LOGGED_LOSSES = 4096
_MAX_BACKDATED_SCALARS = 1024
_LR_NAMES = ("lr", *(f"lr/{index}" for index in range(1, MAX_LEARNING_RATES)))


def check_scalar(name: Any, value: Any) -> Any:
    """Validate one scalar for `torchEmber.log`, and return it as a float or a one-element tensor.

    Raises:
        InvalidArgumentError: If `name` is not a string of 1 to `MAX_NAME_LENGTH` characters, or `value` is not one real
            number.
    """
    if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME_LENGTH:
        raise InvalidArgumentError(
            f"A scalar's name must be a string of 1 to {MAX_NAME_LENGTH} characters, not {name!r:.80}."
        )
    if type(value) is float or (type(value) is Tensor and not value.ndim and value.is_floating_point()):
        return value
    if isinstance(value, Tensor | np.ndarray):
        if (value.numel() if isinstance(value, Tensor) else value.size) != 1:
            raise InvalidArgumentError(
                f"{name} must be a single number, but has shape {list(value.shape)}. Log its mean or its sum."
            )
        if isinstance(value, Tensor) and not value.is_complex():
            return value
        value = value.item()
    if not isinstance(value, Real | np.bool_):
        raise InvalidArgumentError(
            f"{name} must be a real number or a one-element tensor, not a {type(value).__name__}."
        )
    return float(value)


class ScalarCollector:
    def __init__(
        self,
        buffer: RowBuffer,
        clock: Clock,
        sampler: Sampler,
        faults: FaultLog,
        scalers: ScalerTracker,
        spikes: SpikeDetector,
        replacement: ReplacementDetector,
    ) -> None:
        self._buffer, self._clock, self._sampler = buffer, clock, sampler
        self._faults, self._scalers, self._spikes = faults, scalers, spikes
        self._replacement = replacement
        # Logged for a step before the last trained one. They belong to the new pass if training continues there.
        self._backdated: deque[tuple[str, RowContext, float | MeasurementRef]] = deque(maxlen=_MAX_BACKDATED_SCALARS)
        self.logged_losses: set[tuple[str, str]] = set()  # names and phases in which automatic losses are omitted

    def log_values(self, values: dict[str, float | Tensor]) -> None:
        """Implement `torchEmber.log`."""
        if self._replacement.pending_step_count:
            self._replacement.count_pending_steps()
        context = self._clock.get_context(self._clock.get_current_batch())
        for name, value in values.items():
            if name.startswith("loss") and len(self.logged_losses) < _MAX_LOGGED_LOSSES:
                self.logged_losses.add((name, context.phase))
            try:
                self.add_checked_scalar(name, context, self.read_or_measure(value))
            except UnsupportedTensorError as error:
                self._faults.report_error(f"Logging {name}", error)

    def add_scalar(self, name: str, context: RowContext, tensor: Tensor, *, is_stored: bool) -> None:
        """Check a one-element tensor for a spike, and store it if `is_stored`."""
        value = self.read_or_measure(tensor)
        if is_stored:
            self._buffer.pending.scalars.append((name, context, value))
        self._check_for_spike(name, context, value)

    def repeat_backdated_scalars(self, first_batch_index: int) -> None:
        """After a rewind, add again the scalars that were logged for the current step since `first_batch_index`."""
        self._buffer.pending.scalars += [
            (name, context, value)
            for name, context, value in self._backdated
            if context.step == self._clock.step and context.batch >= first_batch_index
        ]
        self._backdated.clear()

    def log_learning_rates(self, step: OptimizerStep) -> None:
        index = step.tracked.first_lr_index or 0
        for group in step.optimizer.param_groups:  # `zip` with a keyword argument costs more than the rest of this
            if index >= MAX_LEARNING_RATES:
                break
            if type(rate := group.get("lr")) is float:
                self._buffer.pending.scalars.append((_LR_NAMES[index], step.context, rate))
            elif isinstance(rate, Tensor | Real | np.ndarray):
                self._buffer.pending.scalars.append((_LR_NAMES[index], step.context, self.read_or_measure(rate)))
            index += 1

    def log_scaler_update(self, cycle: ScalerCycle) -> None:
        context, pending = self._clock.get_context(self._clock.get_current_batch()), self._buffer.pending
        pending.scalars.append(("loss_scale", context, cycle.scale))
        overflow_flags = self._scalers.measure_overflow_flags(cycle) or [self._buffer.zero_measurement]
        pending.reduced_scalars.append(("skipped", context, "any", Measurements.from_refs(overflow_flags)))

    def add_checked_scalar(self, name: str, context: RowContext, value: float | MeasurementRef) -> None:
        self._buffer.pending.scalars.append((name, context, value))
        if (trained_batch := self._clock.trained_batch) is not None and context.step < trained_batch.step:
            self._backdated.append((name, context, value))
        self._check_for_spike(name, context, value)

    def _check_for_spike(self, name: str, context: RowContext, value: float | MeasurementRef) -> None:
        """Check `value` now, or when it has been copied from its device."""
        if isinstance(value, float):
            self._spikes.check_value(name, context.phase, value)
        else:
            self._buffer.pending.unchecked_scalars.append((name, context.phase, value))

    def read_or_measure(self, value: Any) -> float | MeasurementRef:
        """Return `value` as a float, or if that would wait for a device, as a measurement to read later."""
        if is_readable_without_sync(value):
            return float(value.item())
        return self._buffer.measure_scalar(value) if isinstance(value, Tensor) else float(value)


def is_readable_without_sync(value: object) -> TypeGuard[Tensor]:
    return type(value) is Tensor and value.is_cpu and not is_functorch_wrapped(value)
