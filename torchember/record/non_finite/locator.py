"""Keeps references to a step's inputs, and searches for the origin of a NaN or inf before the weights are updated."""

import math
import sys
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.module import register_module_forward_hook

from torchember.model.flatten import NamedTensors
from torchember.model.source_lines import format_source_line
from torchember.record.buffer.row_buffer import RowBuffer
from torchember.record.discovery.optimizers import OptimizerTracker
from torchember.record.discovery.scalers import ScalerTracker
from torchember.record.inspection.inspector import Inspector
from torchember.record.inspection.origins import get_module_paths
from torchember.record.non_finite.explanations import describe_masked_loss, describe_producer, explain_weight
from torchember.record.non_finite.loss_graph import LossGraphSearch
from torchember.record.non_finite.provenance import UnsafeReplayError
from torchember.record.non_finite.replay import COMPILED_REASON, RandomState, SavedCall, replay_call
from torchember.record.non_finite.replayed_outputs import ReplayedOutputs
from torchember.record.non_finite.values import NonFiniteValue, find_non_finite_value, select_sample_indices
from torchember.record.state.clock import Clock
from torchember.record.state.events import Events
from torchember.record.state.forward_pass import ForwardPass
from torchember.record.state.registry import ModuleRegistry
from torchember.record.state.tracked import TrackedModule, TrackedTensor
from torchember.schema.non_finite import NonFiniteOrigin, Stage
from torchember.torch_private import disable_torch_modes, is_functorch_wrapped
from torchember.torch_private.replay import has_suspendable_forward_hooks

MAX_SEARCHES = 4  # per run, unless `on_non_finite` is "raise"
_MAX_SAVED_CALLS = 4  # before one backward pass
_MAX_TEMPLATE_CALLS = 8  # of `backward()`

_NOT_REPRODUCED_REASON = "repeating the batch gave finite values"
_NO_RANDOM_STATE: RandomState = []


class NonFiniteLocator:
    """Appends at most one origin per batch to `origins`. It waits for a device only if `is_blocking`."""

    def __init__(
        self,
        buffer: RowBuffer,
        clock: Clock,
        registry: ModuleRegistry,
        optimizers: OptimizerTracker,
        scalers: ScalerTracker,
        inspector: Inspector,
        origins: list[NonFiniteOrigin],
        *,
        is_blocking: bool,
    ) -> None:
        self._clock, self._registry, self._optimizers, self._scalers = clock, registry, optimizers, scalers
        self._inspector, self._origins, self._is_blocking = inspector, origins, is_blocking
        self._buffer, self._loss_graph = buffer, LossGraphSearch()
        self._calls: deque[tuple[Any, ...]] = deque(maxlen=_MAX_SAVED_CALLS)  # the fields of `SavedCall`
        self._has_backward = False  # since the last of `_calls`
        self._is_enabled = True
        self._template_call_count = self._search_count = 0
        self._searched_batch_index: int | None = None
        # Recorded batches update these, so that other batches do not have to.
        self._autocast_dtypes: dict[str, torch.dtype] = {}
        self._generators: list[torch.Generator] = []
        self._uses_generators = False

    def subscribe_handlers(self, events: Events) -> None:
        handlers: dict[str, Callable[..., None]] = {
            "on_outermost_call": self.save_call,
            "on_unverified_outputs": self.check_outputs,
            "on_backward_call": self.check_losses,
            "on_backward_end": self.check_gradients,
            "on_step_start": self.release_calls,
        }
        events.subscribe(handlers)

    def discard_origins(self, first_step: int) -> None:
        """After a rewind to `first_step`, remove the origins in the superseded steps."""
        self._origins[:] = [origin for origin in self._origins if origin.step < first_step]

    def save_call(
        self, forward_pass: ForwardPass, target: TrackedModule, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        if not forward_pass.grad_enabled:
            return
        if self._has_backward:
            self.release_calls()
        if forward_pass.is_recorded:
            self._read_environment(target)
        if self._is_enabled:
            state = _NO_RANDOM_STATE
            if self._uses_generators or forward_pass.is_recorded:
                state = [(generator, generator.get_state()) for generator in self._generators]
            self._calls.append((target, args, kwargs, state, self._autocast_dtypes))

    def release_calls(self, _step: object = None) -> None:
        self._has_backward = False
        self._calls.clear()
        self._loss_graph.gradients.clear()

    def check_outputs(self, forward_pass: ForwardPass, outputs: NamedTensors) -> None:
        """Search the call that returned `outputs` if they have a NaN. An inf may be an intentional mask."""
        if not self._is_enabled or not forward_pass.grad_enabled:
            return
        if forward_pass.is_recorded and forward_pass.batch.has_histograms and self._calls and not self._uses_generators:
            with disable_torch_modes():
                states = SavedCall(*self._calls[-1]).random_state
                self._uses_generators = any(not item.get_state().equal(state) for item, state in states)
        has_nan = any(self._can_read(tensor) and self._find_value(tensor) == "NaN" for _, tensor in outputs)
        if has_nan and self._should_search():
            origin = self._find_non_finite_weight() or self._replay_last_call(forward_pass)
            if origin and origin.stage == "input":
                origin = replace(origin, source=format_source_line(sys._getframe()))
            self._add_origin(origin or _create_incomplete_origin("forward", _NOT_REPRODUCED_REASON))

    def check_losses(self, losses: tuple[Tensor, ...], _gradients: object) -> None:
        self._has_backward = True
        if not self._is_enabled or not losses:
            return
        loss = losses[0]
        if self._template_call_count < _MAX_TEMPLATE_CALLS:
            self._template_call_count += 1
            self._loss_graph.add_template(loss, self._inspector.get_origin_tracker())
        if self._loss_graph.watched_nodes:
            self._loss_graph.watch_nodes(loss)
        if not self._can_read(loss) or loss.numel() != 1 or math.isfinite(abs(loss.item())):
            return
        if self._calls and self._should_search():
            origin = self._find_non_finite_weight() or self._search_loss(loss)
            self._add_origin(origin or _create_incomplete_origin("loss", "the loss has no autograd graph"))

    def check_gradients(self, reached: list[TrackedTensor]) -> None:
        """At the end of a backward pass, search it if the gradients that it computed last are non-finite."""
        if not self._is_enabled or self._scalers.get_probable_scale(self._scalers.cycles) is not None:
            return
        gradients = [item for parameter in reached[-2:] if (item := parameter.get_gradient()) is not None]
        gradient = min(filter(self._can_read, gradients), key=Tensor.numel, default=None)
        if gradient is not None and self._find_value(gradient) and self._should_search():
            self._add_origin(self._search_backward())

    def locate_gradient(self) -> NonFiniteOrigin:
        """Return the origin of a non-finite gradient that an optimizer is about to apply, and search if necessary."""
        if self._should_search():
            self._add_origin(self._find_non_finite_weight() or self._search_backward())
        return self._origins[-1]

    def _find_value(self, tensor: Tensor) -> NonFiniteValue | None:
        """Like `find_non_finite_value`, whose torch operators take several times as long as the meter's kernel."""
        if self._buffer.is_known_finite(tensor):
            return None
        with disable_torch_modes():
            return find_non_finite_value(tensor)

    def _can_read(self, tensor: Tensor) -> bool:
        return type(tensor) is Tensor and (tensor.is_cpu or self._is_blocking) and not is_functorch_wrapped(tensor)

    def _should_search(self) -> bool:
        is_new_batch = self._searched_batch_index != self._clock.get_current_batch().index
        return is_new_batch and (self._is_blocking or self._search_count < MAX_SEARCHES)

    def _add_origin(self, origin: NonFiniteOrigin) -> None:
        batch = self._clock.get_current_batch()
        self._searched_batch_index = batch.index
        self._search_count += 1
        # Accumulated gradients stay non-finite in the later batches of a step, whose searches then find nothing.
        if not (origin.stop_reason and self._origins and self._origins[-1].step == batch.step):
            del self._origins[MAX_SEARCHES:]
            self._origins.append(replace(origin, step=batch.step, batch=batch.index))

    def _read_environment(self, target: TrackedModule) -> None:
        parameters = (parameter.get_tensor() for parameter in target.model.parameters)
        device = next((tensor.device for tensor in parameters if tensor is not None), torch.device("cpu"))
        self._is_enabled = self._is_blocking or device.type == "cpu"
        self._generators = [torch.default_generator]
        if self._is_enabled and device.type == "cuda":
            self._generators.append(torch.cuda.default_generators[device.index])
        is_autocast = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
        self._autocast_dtypes = {device.type: torch.get_autocast_dtype(device.type)} if is_autocast else {}

    def _find_non_finite_weight(self) -> NonFiniteOrigin | None:
        for parameter in self._registry.iter_parameters():
            tensor = parameter.get_tensor()
            if tensor is None or not tensor.requires_grad:
                continue
            with disable_torch_modes():
                if (value := find_non_finite_value(tensor)) is None:
                    continue
                cause, advice = explain_weight(tensor.dtype, self._list_epsilons(parameter))
            return NonFiniteOrigin(
                stage="weight",
                value=value,
                module=parameter.module.path,
                tname=parameter.name,
                location=f"in its {parameter.name}",
                cause=cause,
                advice=advice,
            )
        return None

    def _list_epsilons(self, parameter: TrackedTensor) -> list[float]:
        tracked = self._optimizers.tracked_by_id.get(parameter.optimizer_id or 0)
        groups = optimizer.param_groups if tracked and (optimizer := tracked.ref()) else []
        return [group["eps"] for group in groups if isinstance(group.get("eps"), float)]

    def _search_loss(self, loss: Tensor) -> NonFiniteOrigin | None:
        with disable_torch_modes():
            producer = self._loss_graph.find_forward_producer(loss)
        if producer is None:
            return None
        if producer.site.module is not None or producer.site.source is None:  # the model may have returned an inf
            origin = self._replay_calls(list(self._calls), "forward")
            if origin and not origin.stop_reason:
                return origin
        return describe_producer(producer, select_sample_indices(self._find_batch_size(), producer.row_flags))

    def _search_backward(self) -> NonFiniteOrigin:
        with disable_torch_modes():
            producer = self._loss_graph.find_backward_producer()
        if producer:
            return describe_producer(producer, select_sample_indices(self._find_batch_size(), producer.row_flags))
        reason = f"{_NOT_REPRODUCED_REASON}, so it depends on the loss, a hook or code that modifies the gradients"
        origin = self._replay_calls(list(self._calls), "backward")
        if origin is None and self._loss_graph.masked_site:
            return describe_masked_loss(self._loss_graph.masked_site)
        return origin or _create_incomplete_origin("backward", reason)

    def _find_batch_size(self) -> int | None:
        return SavedCall(*self._calls[0]).find_batch_size() if self._calls else None

    def _replay_last_call(self, forward_pass: ForwardPass) -> NonFiniteOrigin | None:
        """Between recorded steps, a faithful replay also supplies the rows of the layers whose output has a NaN."""
        calls, modules = list(self._calls)[-1:], self._registry.list_modules()
        if forward_pass.is_recorded or has_suspendable_forward_hooks(modules):
            return self._replay_calls(calls, "forward")
        outputs = ReplayedOutputs(self._buffer, self._registry.modules)
        with register_module_forward_hook(outputs.measure_output):
            origin = self._replay_calls(calls, "forward")
        if origin and not origin.stop_reason:
            forward_pass.non_finite_candidates = outputs.merge_into(forward_pass.non_finite_candidates)
        return origin

    def _replay_calls(self, calls: list[tuple[Any, ...]], stage: Stage) -> NonFiniteOrigin | None:
        if not calls:
            return _create_incomplete_origin(stage, f"{COMPILED_REASON}, or its call was not observed")
        paths, with_backward = get_module_paths(self._registry), stage == "backward"
        for call in map(SavedCall._make, reversed(calls) if with_backward else calls):
            try:
                result = replay_call(call, paths, with_backward=with_backward)
            except UnsafeReplayError as error:
                return _create_incomplete_origin(stage, str(error))
            if result:
                producer, output_flags = result
                indices = select_sample_indices(call.find_batch_size(), producer.row_flags, output_flags)
                return describe_producer(producer, indices, is_forward_finite=with_backward)
        return None


def _create_incomplete_origin(stage: Stage, reason: str) -> NonFiniteOrigin:
    location = {"forward": "in its output", "loss": "with finite model outputs"}.get(stage, "in its gradients")
    return NonFiniteOrigin(stage=stage, module=None if stage == "loss" else "", location=location, stop_reason=reason)
