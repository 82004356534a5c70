"""The recorder's state for each model, module, tensor, optimizer and scaler. None of it keeps its object alive."""

import weakref
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from torchember import torch_private
from torchember.model.flatten import ForwardSignature
from torchember.record.buffer.measurements import MeasurementRef
from torchember.record.buffer.row_buffer import Series
from torchember.record.buffer.row_context import Batch
from torchember.schema.statistics import STATISTICS
from torchember.torch_private import get_registered_tensors


@dataclass(eq=False, slots=True)
class TrackedModule:
    """One module. It is kept across rescans of the model, and so are its hooks and series."""

    ref: weakref.ref[nn.Module]
    path: str = ""
    name: str = ""  # the long name, with class names
    model: TrackedModel = None  # type: ignore[assignment]
    signature: ForwardSignature = ((), "args")
    is_selected: bool = False  # by `include` and `exclude`
    unhookable_reason: str | None = None  # why its calls cannot be observed
    activation: str | None = None  # the kind of activation function that it is, if any
    unit_dim: int | None = None  # the dimension that indexes an activation function's units
    is_leaf: bool = False
    is_builtin: bool = False  # it is one of torch's own, with no attention or routing in its code
    is_builtin_leaf: bool = False
    is_container: bool = False  # it has no `forward`, like `ModuleList`
    is_entry_point: bool = False  # it is called from outside the model, so its calls can start a batch
    is_observed_when_compiled: bool = False
    is_observed_in_cuda_graph: bool = False  # it is an entry point, or `include` asks for splitting the graph
    is_hidden_by_cuda_graph: bool = False  # it was compiled into one without its hooks
    is_block: bool = False  # the non-finite check covers its output
    is_output_overwritten: bool = False  # a following layer modifies its output in place
    can_defer_measurement: bool = False  # no following layer is known to modify its output
    can_reuse_measurements: bool = False  # no unobserved code runs between its hooks and its children's
    is_fusable: bool = False  # inside a `TransformerEncoderLayer`, where any visible hook disables the fused kernel
    was_called: bool = False  # in a recorded batch
    entry_sequence_number: int = 2**62  # autograd's next node number when its last recorded call started
    series_cache: dict[tuple[str, str, int], Series] = field(default_factory=dict)

    def is_training(self) -> bool:
        module = self.ref()
        return module is not None and module.training

    def get_series(self, ttype: str, tname: str, call: int = 0) -> Series:
        try:
            return self.series_cache[ttype, tname, call]
        except KeyError:
            statistics = tuple(
                statistic
                for statistic in STATISTICS.values()
                if statistic.compute and ttype in statistic.ttypes and statistic.applies_to(self.activation)
            )
            return self.series_cache.setdefault((ttype, tname, call), Series(self.path, ttype, tname, call, statistics))


@dataclass(eq=False, slots=True)
class TrackedTensor:
    """One parameter or buffer. It is looked up by name each time, because FSDP and lazy modules replace the tensor."""

    module: TrackedModule
    name: str
    is_buffer: bool
    has_received_gradient: bool = False
    optimizer_id: int | None = None  # `id()` of the last optimizer that was found to contain it
    module_ref: weakref.ref[nn.Module] = field(init=False)
    registry_name: str = field(init=False)  # the attribute of the module that has it

    def __post_init__(self) -> None:
        self.module_ref, self.registry_name = self.module.ref, "_buffers" if self.is_buffer else "_parameters"

    def get_tensor(self) -> Tensor | None:
        """Return the tensor, or None if it was deleted or is not initialized yet."""
        return get_registered_tensors((self,))[0]

    def get_gradient(self) -> Tensor | None:
        return get_gradients((self,))[0]

    def is_packed(self) -> bool:
        """Return whether it stores the quantization codes of a bitsandbytes weight instead of its values."""
        return type(self.get_tensor()).__name__ in ("Params4bit", "Int8Params")

    def is_trainable(self) -> bool:
        tensor = self.get_tensor()
        return tensor is not None and tensor.requires_grad


@dataclass(eq=False)
class TrackedModel:
    """One of the run's models."""

    root: TrackedModule
    scalar_suffix: str  # appended to the names of its scalars, as in "grad_norm/G"
    parameters: list[TrackedTensor] = field(default_factory=list)
    buffers: list[TrackedTensor] = field(default_factory=list)
    batch: Batch | None = None  # its latest batch with gradients enabled
    gradient_divisor: float = 1  # data parallelism divides the sum of the ranks' gradients by this
    is_replayable: bool = False  # repeating a forward call is expected to find the origin of a NaN
    are_gradients_clipped: bool = False  # by `torch.nn.utils`, since the last backward pass
    last_backward_order: list[TrackedTensor] = field(default_factory=list)  # in the last fully observed backward pass
    series_lists: dict[str, tuple[list[TrackedTensor], list[Series]]] = field(default_factory=dict)  # by ttype

    def get_series(self, ttype: str, tracked_tensors: list[TrackedTensor]) -> list[Series]:
        """Return the series of each of these parameters or buffers, which are usually the same at every step."""
        last_tensors, series = self.series_lists.get(ttype) or (None, [])
        if tracked_tensors != last_tensors:
            series = [tracked.module.get_series(ttype, tracked.name) for tracked in tracked_tensors]
            self.series_lists[ttype] = (tracked_tensors.copy(), series)
        return series

    def get_backward_order(self) -> list[TrackedTensor]:
        """Return the parameters in the order in which backward reached them, or else in reverse order of definition."""
        return self.last_backward_order or [
            parameter for parameter in reversed(self.parameters) if accepts_gradient_hook(parameter.get_tensor())
        ]


@dataclass(eq=False)
class TrackedOptimizer:
    """One optimizer of the process. It may belong to a model that is not recorded."""

    id: int
    ref: weakref.ref[Optimizer]
    is_relevant: bool = False  # it trains a recorded model
    has_master_weights: bool = False  # it contains float32 copies of the parameters instead of the parameters
    parameter_count: int | None = None  # when its parameters were last matched; None if they must be matched again
    shares_parameters: bool = False  # some of its parameters have since been assigned to another optimizer
    last_step: int | None = None
    last_recorded_step: int = 0
    first_lr_index: int | None = None  # N in the scalar name "lr/N" of its first group; set at its first step


@dataclass(eq=False)
class ScalerCycle:
    """The period between two `update()` calls of one `GradScaler`, during which its scale is constant."""

    scaler_ref: weakref.ref[GradScaler]
    optimizer_states: dict[int, dict[str, Any]]  # by optimizer id; the scaler fills it in `unscale_` and `step`
    scale: MeasurementRef
    is_bypassed: bool = False  # a relevant optimizer has stepped without this scaler

    def get_active_scale(self) -> Tensor | None:
        """Return the scale, or None if the cycle has ended or the scaler has never scaled a loss."""
        scaler = self.scaler_ref()
        if scaler is None or torch_private.get_scaler_optimizer_states(scaler) is not self.optimizer_states:
            return None
        scale, is_in_use = torch_private.get_scaler_scale(scaler)
        return scale if is_in_use else None

    def has_unscaled(self, optimizer_id: int | None) -> bool:
        """Return whether the scaler has unscaled that optimizer's gradients in this cycle."""
        return optimizer_id in self.optimizer_states and self.optimizer_states[optimizer_id]["stage"].name != "READY"


def get_gradients(parameters: Collection[TrackedTensor]) -> list[Tensor | None]:
    """Return the gradient of each of `parameters`, or None where there is none."""
    tensors = get_registered_tensors(parameters)
    return [tensor.grad if tensor is not None and tensor.is_leaf else None for tensor in tensors]


def accepts_gradient_hook(tensor: Tensor | None) -> bool:
    """Return whether `tensor` accumulates a gradient. A tensor that `functional_call` substitutes usually does not."""
    return (
        tensor is not None
        and tensor.requires_grad
        and tensor.is_leaf
        and not torch_private.is_functorch_wrapped(tensor)
    )
