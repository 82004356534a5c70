"""Runs the checks during a run's first steps, and then unsubscribes them from the recorder's events."""

import sys
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from torchember.model.flatten import NamedTensors
from torchember.model.source_lines import format_source_line
from torchember.record.discovery.optimizers import OptimizerTracker, get_parameter_ids
from torchember.record.discovery.scalers import ScalerTracker
from torchember.record.hooks.call_monitor import CallObserver, observe_calls
from torchember.record.inspection.context_checks import check_adversarial_training, check_reinforcement_learning
from torchember.record.inspection.gradient_order import BackwardSite, GradientOrderChecker
from torchember.record.inspection.graph import Graph
from torchember.record.inspection.log import ObservationLog
from torchember.record.inspection.mode_checks import EvalDropoutChecker, check_reentrant_checkpoint
from torchember.record.inspection.optimizer_checks import OptimizerChecker
from torchember.record.inspection.origins import OriginTracker, get_call_stack_key, get_module_paths
from torchember.record.inspection.parameter_checks import ParameterChecker
from torchember.record.inspection.validation_checks import ValidationModeChecker
from torchember.record.state.call_plan import CallPoint
from torchember.record.state.clock import Clock
from torchember.record.state.events import Events, OptimizerStep
from torchember.record.state.forward_pass import ForwardPass
from torchember.record.state.guard import Guard
from torchember.record.state.registry import ModuleRegistry
from torchember.record.state.tracked import TrackedModel, TrackedModule
from torchember.schema.observations import Observation
from torchember.torch_private import disable_torch_modes
from torchember.torch_private.tracing import is_inside_compiled_function

# The inspection ends after this many steps in which an optimizer stepped, or after this many `backward()` calls.
INSPECTED_STEPS, MAX_BACKWARD_CALLS, MAX_BACKWARD_CALLS_WITHOUT_OPTIMIZER = 3, 4096, 4
_INSPECTIONS_PER_SITE, _MAX_SITES = 2, 16


class Inspector:
    """After the first steps, only each new optimizer and, in recorded batches, the first evaluation are checked."""

    def __init__(
        self,
        *,
        guard: Guard,
        events: Events,
        clock: Clock,
        registry: ModuleRegistry,
        optimizers: OptimizerTracker,
        scalers: ScalerTracker,
        log: ObservationLog,
    ) -> None:
        self._guard, self._events, self._clock, self._registry = guard, events, clock, registry
        self._optimizers, self._log = optimizers, log
        self._origins, self._parameters = OriginTracker(), ParameterChecker()
        self._order, self._optimizer_checker = GradientOrderChecker(scalers), OptimizerChecker()
        self._dropout, self._validation = EvalDropoutChecker(events, registry, log), ValidationModeChecker(events, log)
        self._sites: dict[object, BackwardSite] = {}
        self._called_models: set[TrackedModel] = set()  # since the last backward pass
        self._steps: set[int] = set()
        self._backward_count = self._site_count = 0
        self._has_rollout = self._is_resumed = False
        # Each with its site, whether it is the site's first, and its step.
        self._queued_graphs: deque[tuple[Graph, BackwardSite, bool, int]] = deque()
        self._queue_handlers = {"on_batch_start": self._check_queued_graphs}
        self._observers: list[CallObserver] = []
        self._handlers: dict[str, Callable[..., None]] = {
            "on_batch_start": self._start_batch,
            "on_forward_start": self._start_forward,
            "on_traceable_call_enter": self._enter_model,
            "on_inspected_tensors": self._check_module_call,
            "on_backward_call": self._inspect_backward,
            "on_backward_end": self._order.record_backward_end,
            "on_scaler_update": self._order.forget_skipped_step,
            "on_step_start": self._inspect_step,
        }

    def start(self, is_resumed: bool) -> None:
        self._is_resumed = is_resumed
        self._events.subscribe(self._handlers)
        self._events.subscribe({"on_first_step": self._check_new_optimizer})
        self._dropout.start()
        self._validation.start()
        for zero_grad in (Optimizer.zero_grad, nn.Module.zero_grad):
            on_start = partial(self._guard.run, self._order.record_zero_grad)
            self._observers.append(observe_calls(zero_grad, on_start=on_start))
        for clip in (nn.utils.clip_grad_norm_, nn.utils.clip_grad_value_):
            self._observers.append(observe_calls(clip, on_return=partial(self._guard.run, self._order.record_clip)))

    def get_origin_tracker(self) -> OriginTracker:
        return self._origins

    def close(self) -> None:
        self._end_inspection()
        self._dropout.stop()
        self._validation.stop()
        self._guard.run(partial(self._check_queued_graphs, wait=True))

    def _end_inspection(self) -> None:
        self._events.unsubscribe(self._handlers)
        self._origins.stop()
        while self._observers:
            self._observers.pop().remove()
        self._origins, self._parameters, self._sites = OriginTracker(), ParameterChecker(), {}

    def _check_new_optimizer(self, optimizer: Optimizer) -> None:
        self._log.add_observations(
            self._optimizer_checker.check_first_step(optimizer, self._clock.step, self._is_resumed)
        )

    def _start_batch(self, _batch: object) -> None:
        if len(self._steps) >= INSPECTED_STEPS and self._clock.step not in self._steps:
            self._end_inspection()

    def _start_forward(self, model: TrackedModel, _batch: object, grad_enabled: bool) -> None:
        if grad_enabled:
            self._called_models.add(model)

    def _enter_model(
        self, forward_pass: ForwardPass, _module: TrackedModule, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        if not forward_pass.grad_enabled:
            self._has_rollout |= forward_pass.batch.is_training
        elif not is_inside_compiled_function():
            self._origins.start(get_module_paths(self._registry), args, kwargs)

    def _check_module_call(self, forward_pass: ForwardPass, point: CallPoint, _tensors: NamedTensors) -> None:
        if not self._steps and point.ttype == "input" and forward_pass.grad_enabled and not torch.is_grad_enabled():
            self._log.add_observations(check_reentrant_checkpoint(point.module))

    def _inspect_backward(self, losses: tuple[Tensor, ...], gradients: tuple[Tensor | None, ...]) -> None:
        self._origins.stop()
        self._backward_count += 1
        # A loop over several models calls `backward()` from one line, with a different graph for each.
        key, self._called_models = (get_call_stack_key(sys._getframe()), frozenset(self._called_models)), set()
        site = self._sites.get(key)
        if site is None and len(self._sites) >= _MAX_SITES:
            self._end_inspection()
            return
        if site is None or site.inspection_count < _INSPECTIONS_PER_SITE:
            graph = Graph(losses, self._origins)
            try:
                if site is None:
                    site = self._sites[key] = self._describe_site(graph, all(x is None for x in gradients))
                    self._site_count += 1
                    self._log.add_observations(check_adversarial_training(list(self._sites.values())))
                else:
                    site.inspection_count += 1
                with disable_torch_modes():
                    self._queue_graph(graph, site)
            except Exception:
                graph.release()
                raise
        self._origins.clear_inputs()
        self._order.record_backward(site)
        has_optimizer = bool(self._optimizers.relevant_ids)
        if self._backward_count >= (MAX_BACKWARD_CALLS if has_optimizer else MAX_BACKWARD_CALLS_WITHOUT_OPTIMIZER):
            self._end_inspection()

    def _inspect_step(self, step: OptimizerStep) -> None:
        self._steps.add(self._clock.step)
        with disable_torch_modes():
            self._log.add_observations(self._order.check_step(step.optimizer))

    def _describe_site(self, graph: Graph, has_default_gradients: bool) -> BackwardSite:
        leaves = [node.grad_fn.variable for node in graph.select_nodes("leaf")]
        tracked_by_id = {id(parameter.get_tensor()): parameter for parameter in self._registry.iter_parameters()}
        reached = [tracked_by_id[id(leaf)] for leaf in reversed(leaves) if id(leaf) in tracked_by_id]
        optimized_ids = self._get_optimized_ids()
        is_parameter = [isinstance(leaf, nn.Parameter) or id(leaf) in optimized_ids for leaf in leaves]
        is_scaled = any(node.origin.function == "scale" for node in graph.loss_nodes)
        has_origins = has_default_gradients and all(node.origin.source for node in graph.roots)
        return BackwardSite(
            source=format_source_line(sys._getframe()),
            probes={parameter.optimizer_id: parameter for parameter in reached if parameter.optimizer_id is not None},
            leaf_ids=frozenset(id(leaf) for leaf in leaves if id(leaf) in optimized_ids),
            is_scaled=is_scaled if has_origins else None,
            has_input_gradients=not all(is_parameter),
            is_detached=graph.is_complete and not any(is_parameter) and not graph.select_nodes("custom"),
        )

    def _queue_graph(self, graph: Graph, site: BackwardSite) -> None:
        """Check the leaves now, and the rest when the saved values are on the host."""
        modules = {tracked.path: module for tracked in self._registry.modules if (module := tracked.ref()) is not None}
        self._log.add_observations(self._parameters.check_leaves(graph, modules, self._get_optimized_ids()))
        if self._reaches_model(graph):
            graph.detach()
            if not self._queued_graphs:
                self._events.subscribe(self._queue_handlers)
            self._queued_graphs.append((graph, site, site.inspection_count == 1, self._clock.step))
            self._check_queued_graphs()
        else:
            graph.release()

    def _check_queued_graphs(self, _batch: object = None, *, wait: bool = False) -> None:
        while self._queued_graphs and self._queued_graphs[0][0].has_values(wait=wait):
            graph, site, is_first, step = self._queued_graphs.popleft()
            if not self._queued_graphs:
                self._events.unsubscribe(self._queue_handlers)
            with disable_torch_modes():
                self._log.add_observations(self._check_graph(graph, site, is_first), step)
            graph.release()

    def _check_graph(self, graph: Graph, site: BackwardSite, is_first: bool) -> Iterator[Observation]:
        if not is_first:
            yield from site.checker.check_second_graph(graph, self._site_count == 1 and not site.has_input_gradients)
            return
        if any(node.origin.path is not None for node in graph.nodes):  # a compiled model is one opaque node
            self._log.mark_graph_inspected()
        yield from check_reinforcement_learning(graph, self._registry.get_root_modules(), self._has_rollout)
        yield from site.checker.check_first_graph(graph)

    def _reaches_model(self, graph: Graph) -> bool:
        leaf_ids = {id(node.grad_fn.variable) for node in graph.select_nodes("leaf")}
        return any(id(parameter.get_tensor()) in leaf_ids for parameter in self._registry.iter_parameters())

    def _get_optimized_ids(self) -> set[int]:
        optimizers = (tracked.ref() for tracked in list(self._optimizers.tracked_by_id.values()))
        return {key for optimizer in optimizers if optimizer is not None for key in get_parameter_ids(optimizer)}
