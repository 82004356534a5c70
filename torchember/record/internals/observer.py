"""Observes the torch calls of one outermost module call, and assigns them to the modules that make them."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from torchember.kernels import UnsupportedTensorError
from torchember.model.flatten import NamedTensors
from torchember.record.buffer.row_buffer import IndexedValues
from torchember.record.internals import attention, routing
from torchember.record.internals.data_flow import ModuleCall, Selection, get_argument, list_tensors
from torchember.record.internals.interception import Interceptor
from torchember.record.state.coverage import CoverageTracker
from torchember.record.state.tracked import TrackedModule
from torchember.schema.statistics import ATTENTION, EXPERTS
from torchember.torch_private import disable_torch_modes
from torchember.torch_private.function_mode import is_dynamo_active, is_inside_compiled_call

_STARTING_FUNCTIONS = frozenset({attention.FUSED_FUNCTION, *attention.MATRIX_PRODUCTS, *routing.SELECTIONS})
# Names are used only to report attention that was not observed.
_ATTENTION_CLASS_PATTERN = re.compile(r"(attention|attn|mha)\w{0,2}$", re.IGNORECASE)

_COMPILED_DETAIL = "Attention heads and expert routing are not observed inside compiled code."
_FUSED_DETAIL = "In eval mode without gradients, torch runs this attention as one fused kernel, which hides its heads."
_KERNEL_DETAIL = "The attention runs in the kernel {}, which hides its logits."
_UNRECOGNIZED_DETAIL = "No softmax attention was found in this module's code. It may use a third-party kernel."


@dataclass
class ModuleRoles:
    """What the observed calls have shown about a run's modules."""

    involved_modules: set[TrackedModule] = field(default_factory=set)  # their code takes part in attention or routing
    attention_modules: set[TrackedModule] = field(default_factory=set)
    sorted_selections: set[tuple[TrackedModule, int]] = field(default_factory=set)
    expert_counts: dict[TrackedModule, set[int]] = field(default_factory=dict)  # a cache of `find_expert_counts`


@dataclass(slots=True)
class _Frame:
    module: TrackedModule
    call: ModuleCall | None  # None if its code is not observed
    is_compiled: bool
    attention_count: int  # `ForwardObserver._attention_count` at its start


class ForwardObserver:
    """The state of one outermost call in one thread. Its methods run under the guard."""

    def __init__(self, run_guarded: Callable[..., Any], coverage: CoverageTracker, roles: ModuleRoles) -> None:
        self._run_guarded, self._coverage, self._roles = run_guarded, coverage, roles
        self._interceptor = Interceptor(self._filter_torch_call, self._report_compiled_call)
        self._attention = attention.AttentionRecognizer()
        self._routing = routing.RoutingRecognizer(roles.sorted_selections)
        self._frames: list[_Frame] = []
        # Dynamo guards on the mode stack, so a mode that is enabled in only some steps would cause a recompilation.
        self._is_compiled = is_inside_compiled_call()
        self._attention_count = 0  # attention calls that were measured, or reported as not observed

    def enter_module(self, module: TrackedModule, inputs: list[Tensor] | None, is_compiled: bool) -> None:
        """Start a call of `module`. Its code is observed unless `inputs` is None or it is compiled."""
        is_compiled, call = is_compiled or self._is_compiled or is_dynamo_active(), None
        if is_compiled:
            self._attention_count += 1
            if not any(frame.is_compiled for frame in self._frames):
                self._coverage.add_unobserved(module, ATTENTION.name, None, _COMPILED_DETAIL, "compiled")
        elif inputs is not None:
            shapes = (tuple(tensor.shape) for tensor in inputs if tensor.is_floating_point() and not tensor.is_nested)
            call = ModuleCall(module, next(shapes, ()))
        self._frames.append(_Frame(module, call, is_compiled, self._attention_count))
        self._interceptor.set_enabled(call is not None)

    def exit_module(self, module: TrackedModule, outputs: NamedTensors) -> dict[str, IndexedValues]:
        """End the call of `module`, and return the entries of its indexed statistics, by name."""
        if not self._frames or self._frames[-1].module is not module:
            return {}
        frame = self._frames.pop()
        self._interceptor.set_enabled(bool(self._frames) and self._frames[-1].call is not None)
        if frame.call is None or not outputs:  # there are no outputs after an exception
            return {}
        if self._frames and self._routing.tags:
            self._routing.mark_returned([tensor for _, tensor in outputs])
        entries = {}
        if frame.call.head_statistics:
            self._roles.attention_modules.add(module)
            entries[ATTENTION.name] = attention.number_heads(frame.call.head_statistics)
        elif frame.attention_count == self._attention_count:
            self._report_missing_attention(module)
        if selections := [selection for selection in frame.call.selections if self._is_routing(module, selection)]:
            self._roles.involved_modules.add(module)
            entries[EXPERTS.name] = routing.count_tokens(selections)
        frame.call.selections.clear()
        return entries

    def close(self) -> None:
        self._interceptor.close()
        self._roles.involved_modules |= self._attention.involved_modules

    def _is_routing(self, module: TrackedModule, selection: Selection) -> bool:
        roles = self._roles
        if not selection.is_used:
            return False
        if module not in roles.expert_counts:
            owners = [owner.ref() for owner in (module, *(frame.module for frame in self._frames[-1:]))]
            roles.expert_counts[module] = routing.find_expert_counts(
                [owner for owner in owners if owner is not None], [other.ref() for other in roles.attention_modules]
            )
        expert_count = selection.expert_count
        return expert_count in roles.expert_counts[module] or (module, expert_count) in roles.sorted_selections

    def _filter_torch_call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        """Skip most calls without the cost of the guard."""
        name = getattr(function, "__name__", "")
        if name == "__get__" and not isinstance(result, Tensor):  # an attribute such as `shape`
            return
        if name in _STARTING_FUNCTIONS or self._attention.tags or self._routing.tags or "att" in name:
            self._run_guarded(self._observe_torch_call, name, args, kwargs, result)

    def _observe_torch_call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        call = self._frames[-1].call if self._frames else None
        if call is None:
            return
        head_count, measured_count = self._interceptor.head_count, len(call.head_statistics)
        try:
            with disable_torch_modes():
                if name == attention.FUSED_FUNCTION:
                    self._attention.observe_fused_call(call, args, kwargs, head_count)
                elif "attention" in name or "attn" in name:
                    raise UnsupportedTensorError(_KERNEL_DETAIL.format(name))
                elif not (
                    name in routing.SELECTIONS and self._routing.observe_selection(call, name, args, kwargs, result)
                ):
                    inputs, outputs = list_tensors((*args, *kwargs.values())), list_tensors([result])
                    self._routing.observe_call(name, inputs, outputs)
                    dim = get_argument(args, kwargs, 1, "dim") if name == "softmax" else None
                    self._attention.observe_call(call, name, inputs, outputs, dim, head_count)
        except UnsupportedTensorError as error:
            self._report_unobserved(call.module, str(error))
        self._attention_count += len(call.head_statistics) - measured_count

    def _report_compiled_call(self) -> None:
        """Report a compiled function, such as `flex_attention`, if it is called by attention code."""
        if self._frames and _has_attention_name(module := self._frames[-1].module):
            self._run_guarded(self._report_unobserved, module, _COMPILED_DETAIL, "compiled")

    def _report_missing_attention(self, module: TrackedModule) -> None:
        if isinstance(module.ref(), nn.MultiheadAttention) and not module.is_training():
            self._roles.involved_modules.add(module)  # the next call may have a mask that the kernel does not support
            self._report_unobserved(module, _FUSED_DETAIL, "fused")
        elif _has_attention_name(module):
            self._report_unobserved(module, _UNRECOGNIZED_DETAIL)

    def _report_unobserved(self, module: TrackedModule, detail: str, reason: str = "unsupported") -> None:
        self._attention_count += 1
        self._coverage.add_unobserved(module, ATTENTION.name, None, detail, reason)


def _has_attention_name(module: TrackedModule) -> bool:
    return bool(_ATTENTION_CLASS_PATTERN.search(type(module.ref()).__name__))
