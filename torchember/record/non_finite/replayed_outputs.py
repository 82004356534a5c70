"""Measures each layer's output during a replay, because between recorded steps most layers have no hook."""

from collections import defaultdict, deque
from contextlib import suppress
from typing import Any

from torch import nn

from torchember.kernels import UnsupportedTensorError
from torchember.model.flatten import flatten_output
from torchember.record.buffer.measurements import peek_record
from torchember.record.buffer.row_buffer import RowBuffer
from torchember.record.state.forward_pass import NonFiniteCandidate
from torchember.record.state.tracked import TrackedModule
from torchember.schema.moments import NANS
from torchember.torch_private import disable_torch_modes


class ReplayedOutputs:
    def __init__(self, buffer: RowBuffer, modules: list[TrackedModule]) -> None:
        self._buffer = buffer
        self._modules_by_id = {id(module.ref()): module for module in modules}
        self._candidates: list[NonFiniteCandidate] = []  # with None for an output without a NaN, which gets no row

    def measure_output(self, module: nn.Module, _args: Any, output: Any) -> None:
        """A forward hook for all modules. Like the non-finite check, it measures the first floating-point tensor."""
        if (tracked := self._modules_by_id.get(id(module))) is None:
            return
        with disable_torch_modes(), suppress(UnsupportedTensorError):
            for tname, tensor in flatten_output(output):
                if tensor.is_floating_point():
                    measurement = self._buffer.measure_tensor(tensor, self._buffer.batch_shard)
                    has_nan = (record := peek_record(measurement)) is not None and record[NANS] > 0
                    self._candidates.append((tracked, "output", tname, measurement if has_nan else None, None))
                    return

    def merge_into(self, originals: list[NonFiniteCandidate]) -> list[NonFiniteCandidate]:
        """Return `originals`, which are from the call itself, with the outputs that they lack, in call order."""
        queues: dict[tuple[Any, ...], deque[NonFiniteCandidate]] = defaultdict(deque)
        for candidate in originals:
            queues[candidate[:3]].append(candidate)
        inputs = [item for key in list(queues) if key[1] == "input" for item in queues.pop(key)]
        outputs = [queue.popleft() if (queue := queues.get(item[:3])) else item for item in self._candidates]
        return [*inputs, *outputs, *(item for queue in queues.values() for item in queue)]
