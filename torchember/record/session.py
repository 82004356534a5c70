"""Constructs the parts of one run's recorder, subscribes them to events, and closes the run."""

import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from torchember.errors import InvalidArgumentError
from torchember.record import lifetime
from torchember.record.buffer.row_buffer import RowBuffer
from torchember.record.buffer.row_context import Batch
from torchember.record.collectors.activations import ActivationCollector
from torchember.record.collectors.gradient_norm import GradientNormCollector
from torchember.record.collectors.gradients import GradientCollector
from torchember.record.collectors.losses.backward_calls import BackwardLossCollector
from torchember.record.collectors.losses.collector import LossCollector
from torchember.record.collectors.non_finite_check import NonFiniteCheck
from torchember.record.collectors.output_gradients import OutputGradientCollector
from torchember.record.collectors.performance import PerformanceCollector
from torchember.record.collectors.row_extras import RowExtrasCalculator
from torchember.record.collectors.scalars import ScalarCollector
from torchember.record.collectors.trace import TraceCollector
from torchember.record.collectors.weights import WeightCollector
from torchember.record.discovery.epochs import EpochCounter
from torchember.record.discovery.optimizers import OptimizerTracker
from torchember.record.discovery.replacement import ReplacementDetector
from torchember.record.discovery.scalers import ScalerTracker
from torchember.record.discovery.wrappers import WrapperDetector
from torchember.record.distributed import RankGroup, SamplingSynchronizer
from torchember.record.flush.maintenance import MaintenanceWorker
from torchember.record.flush.row_writer import RowWriter
from torchember.record.flush.status_publisher import StatusPublisher
from torchember.record.flush.worker import FlushWorker
from torchember.record.hooks.backward import BackwardHooks
from torchember.record.hooks.batches import BatchStarter
from torchember.record.hooks.clipping import observe_clipping
from torchember.record.hooks.compiled import prevent_unhooked_code_reuse
from torchember.record.hooks.forward import ForwardHooks
from torchember.record.hooks.library_calls import LibraryCallHooks
from torchember.record.hooks.module_hooks import remove_copied_hooks
from torchember.record.hooks.optimizer import OptimizerHooks
from torchember.record.hooks.outcome import OutcomeTracker, serialize_failure
from torchember.record.inspection.inspector import Inspector
from torchember.record.inspection.log import ObservationLog
from torchember.record.internals.collector import InternalsCollector
from torchember.record.non_finite.locator import NonFiniteLocator
from torchember.record.non_finite.replayability import ReplayPredictor
from torchember.record.non_finite.step_check import StepCheck
from torchember.record.state.clock import Clock, validate_index
from torchember.record.state.coverage import CoverageTracker
from torchember.record.state.documents import STRUCTURE, DocumentQueue
from torchember.record.state.events import BackwardMode, Events
from torchember.record.state.forward_pass import ForwardPass
from torchember.record.state.guard import FaultLog, Guard, print_line
from torchember.record.state.registry import ModuleRegistry
from torchember.record.state.sampling import Sampler
from torchember.record.state.settings import Settings
from torchember.record.state.spikes import SpikeDetector
from torchember.record.state.status import StatusReporter
from torchember.record.state.tracked import TrackedModel


class RecordingSession:
    """The recorder behind one `torchEmber`. It stays open until it is closed or its models are garbage-collected."""

    def __init__(
        self,
        model: nn.Module | Mapping[str, nn.Module],
        settings: Settings,
        labels: Any,
        *,
        name: str | None,
        logdir: Any,
        metadata: dict[str, Any],
        resume: bool,
    ) -> None:
        self._settings = settings
        self.registry = ModuleRegistry(model, settings, labels)
        self.ranks = RankGroup.from_environment()
        self._buffer = RowBuffer(self.ranks.get_batch_shard(self.registry))
        lifetime.close_sessions_of(self.get_root_modules())
        default_name = f"{metadata['model']}_{time.strftime('%Y%m%d_%H%M%S')}"
        self.writer = self.ranks.open_writer(logdir, name, default_name, metadata, resume)

        self._create_state()
        self._create_hooks()
        self._create_collectors()
        self._create_inspector()
        self._create_flush_worker()
        self._subscribe_handlers()
        self._create_locator()

        # The index of the first batch of a resumed run. Until that batch starts, `mark(step=n)` can rewind the run.
        self._resume_batch_index = self.writer.next_batch if resume else None
        if resume:
            self.clock.resume_at(self.writer.next_step, self.writer.next_batch)
        self._optimizer_hooks.install_hooks()
        self.guard.run(self._backward_hooks.observe_backward_calls)
        self.guard.run(self._outcome.observe_attach_frames)
        self._compile_observer = self.guard.run(prevent_unhooked_code_reuse, self.registry.list_modules())
        self._clip_observer = self.guard.run(observe_clipping, self.guard, self._events)
        self.guard.run(self._inspector.start, self.clock.step > 0)
        self.guard.run(self._library_hooks.install_hooks)
        self.guard.run(self._attach_to_modules)
        self.guard.run(self._backward_hooks.sync_hooks)  # code that was compiled before attaching runs only these hooks
        self.flush()
        lifetime.register_session(self)
        self._flush_worker.start_threads()

    def _create_state(self) -> None:
        self._events, self._backward_mode, self._documents = Events(), BackwardMode(), DocumentQueue()
        self.clock = Clock(self.registry.is_any_model_training)
        self.sampler = Sampler(self._settings.every, self._settings.budget)
        self._faults = FaultLog(self.clock)
        self.guard = Guard(self.sampler, self._faults)
        self._coverage = CoverageTracker(self.registry)
        self._spikes = SpikeDetector(self.sampler)
        self._status = StatusReporter(self.clock, self.sampler, self._coverage, self._faults, self._documents)
        self._optimizers = OptimizerTracker(self.registry, self._coverage, self._documents)
        self._scalers = ScalerTracker(self._buffer, self._optimizers, self._events)
        self._replacement = ReplacementDetector(self.clock, self.registry, self._faults)
        self._publisher = StatusPublisher(self.writer, self.clock, self._faults, self.flush)
        self._outcome = OutcomeTracker(self.guard, self.clock, self._publisher.publish_status)
        self.epochs = EpochCounter(self.clock)
        self._wrappers = WrapperDetector(self.registry, self._coverage)

    def _create_hooks(self) -> None:
        guard, events, clock, sampler, coverage = self.guard, self._events, self.clock, self.sampler, self._coverage
        batches = BatchStarter(events, clock, sampler, self._optimizers, self._scalers, self.epochs)
        self._library_hooks = LibraryCallHooks(guard, events, self._optimizers, self.epochs)
        self._backward_hooks = BackwardHooks(
            guard, events, clock, self.registry, coverage, batches, self._backward_mode
        )
        self.forward_hooks = ForwardHooks(
            guard, events, clock, sampler, coverage, batches, self._backward_hooks, self._settings.ttypes
        )
        self._optimizer_hooks = OptimizerHooks(
            guard, events, clock, sampler, self.registry, self._optimizers, self._scalers, self._replacement
        )

    def _create_collectors(self) -> None:
        buffer, clock, registry, coverage = self._buffer, self.clock, self.registry, self._coverage
        ttypes = self._settings.ttypes
        self.extras = RowExtrasCalculator(buffer, self._faults)
        self.scalars = ScalarCollector(
            buffer, clock, self.sampler, self._faults, self._scalers, self._spikes, self._replacement
        )
        self._losses = LossCollector(buffer, self.sampler, self.scalars)
        self._backward_losses = BackwardLossCollector(
            clock, registry, self._optimizers, self._losses, self._backward_mode
        )
        self.trace = TraceCollector(registry, coverage, self._documents)
        self._non_finite_check = NonFiniteCheck(buffer, self.sampler, self._events, ttypes)
        self._weights = WeightCollector(buffer, clock, registry, coverage, self.extras, ttypes)
        self._output_gradients = OutputGradientCollector(
            self.guard, buffer, coverage, self._scalers, self.extras, self._backward_hooks.schedule_backward_end
        )
        self._activations = ActivationCollector(
            guard=self.guard,
            faults=self._faults,
            sampler=self.sampler,
            buffer=buffer,
            coverage=coverage,
            extras=self.extras,
            output_gradients=self._output_gradients,
            ttypes=ttypes,
        )
        self._internals = InternalsCollector(self.guard, buffer, coverage)
        self.gradients = GradientCollector(
            buffer=buffer,
            clock=clock,
            sampler=self.sampler,
            registry=registry,
            coverage=coverage,
            faults=self._faults,
            optimizers=self._optimizers,
            scalers=self._scalers,
            extras=self.extras,
            weights=self._weights,
            output_gradients=self._output_gradients,
            mode=self._backward_mode,
            ttypes=ttypes,
        )
        self._gradient_norms = GradientNormCollector(
            clock,
            self.sampler,
            registry,
            coverage,
            self._scalers,
            self.scalars,
            self.gradients.are_gradients_unmodified,
        )

    def _create_inspector(self) -> None:
        self.observations = ObservationLog(self.clock, self._documents, self._faults, self.writer, self.ranks.is_leader)
        self._inspector = Inspector(
            guard=self.guard,
            events=self._events,
            clock=self.clock,
            registry=self.registry,
            optimizers=self._optimizers,
            scalers=self._scalers,
            log=self.observations,
        )

    def _create_locator(self) -> None:
        origins, raises = self._status.non_finite_origins, self._settings.raises_on_non_finite
        trackers = (self.registry, self._optimizers, self._scalers)
        self._locator = NonFiniteLocator(
            self._buffer, self.clock, *trackers, self._inspector, origins, is_blocking=raises
        )
        self._locator.subscribe_handlers(self._events)
        ReplayPredictor(self.registry).subscribe_handlers(self._events)
        self._step_check = StepCheck(self.guard, self._optimizers, self._locator) if raises else None
        if self._step_check:
            self._step_check.install_hooks()

    def _create_flush_worker(self) -> None:
        maintenance = MaintenanceWorker(self.writer, self._documents, self._faults)
        row_writer = RowWriter(
            self.writer, maintenance, self.sampler, self._spikes, self._faults, self._status.non_finite_origins
        )
        self._flush_worker = FlushWorker(self.guard, self._events, self._buffer, row_writer, maintenance, self._faults)

    def _subscribe_handlers(self) -> None:
        """Assign the handlers of every event. `Events` documents when each is emitted."""
        events, scalars, gradients, weights = self._events, self.scalars, self.gradients, self._weights
        losses, backward_losses = self._losses, self._backward_losses

        events.on_before_batch = (self._optimizer_hooks.reset_interrupted_step, weights.record_initial_weights)
        events.on_sampling_unit_start = (backward_losses.release_if_no_optimizer, losses.release_losses)
        events.on_rewind = (self._rewind_run,)
        events.on_batch_start = (
            self._outcome.observe_loop_frames,
            self._flush_worker.apply_backpressure,
            self.trace.start_batch,
        )
        events.on_recorded_batch_start = (self._prepare_recorded_batch, weights.schedule_initial_weights)

        events.on_forward_start = (gradients.start_forward,)
        events.try_record_planned = self._activations.try_record_planned
        events.on_recorded_tensors = (self._activations.record_tensors,)
        events.on_checked_tensors = (self._non_finite_check.add_candidate,)
        events.on_forward_end = (losses.capture_returned_loss, self._non_finite_check.check_outputs)  # uses that loss
        events.on_recorded_forward_end = (self._output_gradients.cancel_modified_views,)
        events.on_recorded_calls_end = (self._activations.release_pooled_rows,)

        events.on_traceable_call_enter = (losses.detect_partial_loss, self.trace.start_trace)
        events.on_traceable_call_exit = (self.trace.stop_trace,)
        events.on_compiled_call = (self.trace.disable_tracing,)
        events.on_recomputed_outputs = (self._output_gradients.subscribe_to_recomputed,)
        if "output" in self._settings.ttypes:
            self._internals.subscribe(events)

        events.on_backward_call = (backward_losses.add_backward_call, self.epochs.add_backward)
        events.on_before_accumulation = (gradients.measure_initial_gradient,)
        events.check_probe_gradient = gradients.check_probe_gradient
        events.on_backward_end = (gradients.collect_backward,)

        events.on_step_enter = (weights.clear_samples,)
        events.on_before_closure = (weights.sample_before_closure,)
        events.on_step_start = (
            scalars.log_learning_rates,
            backward_losses.release_for_step,
            self._optimizers.update_base_rates,
            gradients.release_for_step,
        )
        events.on_recorded_step_start = (weights.sample_before_step,)
        if "grad" in self._settings.ttypes:
            events.on_gradients_clipped = (self._gradient_norms.capture_clipped_norm,)
            events.on_step_start += (self._gradient_norms.record_norms,)
        events.on_step_end = (weights.record_updates,)
        performance = PerformanceCollector(self._buffer, self.clock, self.registry)
        events.on_step_exit = (backward_losses.end_step, performance.log_step)
        events.on_unrelated_step = (backward_losses.mark_stale,)
        events.on_loss_scaled = (backward_losses.add_scaled_loss,)
        events.on_scaler_step = (backward_losses.release_for_optimizer,)
        events.on_scaler_update = (scalars.log_scaler_update, self._optimizer_hooks.count_skipped_step)

        events.on_flush_tick = (self._close_if_models_deleted, self._update_status)
        if self.ranks.world_size > 1:
            synchronizer = SamplingSynchronizer(
                self.guard, self.sampler, self._documents, self.writer, self.ranks.is_leader
            )
            events.on_flush_tick = (self._close_if_models_deleted, synchronizer.sync_plans, self._update_status)

    def get_root_modules(self) -> list[nn.Module]:
        return self.registry.get_root_modules()

    def check_open(self) -> None:
        """Raise `InvalidArgumentError` if the session is closed. In a forked child, calls are ignored instead."""
        if self.guard.is_closed and not self.guard.is_forked:
            raise InvalidArgumentError(
                f"The recorder of {self.writer.name!r} is closed. Attach a new one with torchEmber(model)."
            )

    def run_guarded(self, function: Callable[..., None], *args: Any) -> None:
        """Call `function(*args)` under the guard, for a public method that requires an open session."""
        self.check_open()
        self.guard.run(function, *args)

    def rescan_models(self) -> None:
        """Update the tracked modules and their hooks after the models have changed."""
        self.registry.scan_models()
        self.forward_hooks.discard_plans()
        self._optimizers.invalidate()
        self._gradient_norms.invalidate()
        self._attach_to_modules()

    def set_marks(self, marks: dict[str, Any]) -> None:
        """Implement `torchEmber.mark`."""
        if (step := marks.pop("step", None)) is not None:
            step = validate_index("step", step)
        with self.guard.lock:
            self.guard.run(self._scalers.poll_updates)  # a step that was just skipped belongs to the previous marks
            self.clock.update_marks(marks)
            if step is not None:
                self.clock.set_step(step)
                self._replacement.pending_step_count = 0
                if self._resume_batch_index == self.clock.next_batch_index:
                    self._flush_worker.queue_rewind(step)
                self._resume_batch_index = None

    def record_weights_on_request(self) -> None:
        """Implement `torchEmber.record_weight`."""
        batch, has_optimizer = self.clock.get_current_batch(), bool(self._optimizers.relevant_ids)
        self._wrappers.find_wrappers()
        for model in self.registry.models:
            context = self.clock.get_context(batch)
            self._weights.record_weights(model, batch, context, once_per_step=has_optimizer, is_requested=True)

    def flush(self) -> None:
        """Write everything that has been measured, so that a reader in this process sees it."""
        if not self.guard.is_closed:
            self.guard.run(self._release_pending_rows, False)
            self._flush_worker.flush()

    def close(self, error: BaseException | None = None) -> None:
        """Write the remaining rows and remove the hooks, or wait for another thread that is doing so.

        The run is marked as failed if `error`, the exception being handled or one that ended training is a failure.
        """
        if self.guard.is_forked:
            return
        self.report_error(sys.exception())
        with self._publisher.lock:
            with self.guard.lock:
                if self.guard.is_closed:
                    return
                self.guard.run(self._weights.record_initial_weights)
                self.guard.run(self._release_pending_rows, True)
                if self.sampler.every is None and self.sampler.is_armed:
                    self.guard.run(self._weights.record_final_weights)
                self.guard.run(self._remove_hooks)
                self.guard.close()
            self._flush_worker.flush(wait_for_maintenance=False)
            self._status.update_state()  # stores any fault from that flush
            self._flush_worker.stop()
            failure = serialize_failure(error) or self._outcome.get_failure()
            try:
                self.writer.close(status="failed" if failure else "finished", error=failure)
            except Exception as write_error:
                self._faults.report_error("Writing", write_error)
            lifetime.active_sessions.discard(self)
        self.print_if_verbose(f"closed {self.writer.name} after {self.clock.next_batch_index:,} batches")

    def report_error(self, error: BaseException | None) -> None:
        self.guard.run(self._outcome.report_error, error)

    def mark_superseded(self) -> None:
        self._outcome.mark_superseded()

    def print_if_verbose(self, message: str) -> None:
        if self._settings.verbose:
            print_line(f"torchember: {message}", self._faults)

    def disable_after_fork(self) -> None:
        self.guard.disable_after_fork()

    def _attach_to_modules(self) -> None:
        self.forward_hooks.module_hooks.sync_hooks(self.registry.modules)
        remove_copied_hooks(self.get_root_modules())
        self._documents.put_document(STRUCTURE, self.registry.structure)
        self._coverage.invalidate()

    def _remove_hooks(self) -> None:
        self._outcome.remove_observers()
        for observer in filter(None, (self._step_check, self._compile_observer, self._clip_observer)):
            observer.remove()
        self._inspector.close()
        self._locator.release_calls()
        self.trace.abort_trace()
        self._internals.close_observer()
        self.forward_hooks.module_hooks.sync_hooks([])
        remove_copied_hooks(self.get_root_modules())
        self._library_hooks.remove_hooks()
        self._backward_hooks.remove_hooks()
        self._optimizer_hooks.remove_hooks()

    def _prepare_recorded_batch(self, forward_pass: ForwardPass, _model: TrackedModel) -> None:
        if self.registry.has_changed():
            self.rescan_models()
        self._wrappers.find_wrappers()
        context = forward_pass.context
        self.print_if_verbose(f"recording batch {context.batch} (step {context.step}, {context.phase})")

    def _release_pending_rows(self, is_closing: bool) -> None:
        """Move the rows that collectors are still holding to the buffer."""
        self._scalers.poll_updates()
        if (forward_pass := self.forward_hooks.last_recorded_pass) is not None:
            self._activations.release_pooled_rows(forward_pass)
        self.gradients.release_final_rows(is_closing=is_closing)
        self._backward_losses.release_final_rows(is_closing=is_closing)
        self._losses.release_losses()
        self._status.update_state(is_full_update=True)

    def _rewind_run(self, batch: Batch, superseded_batch: Batch) -> None:
        """Make the new rows supersede the old ones, as on resume."""
        self._release_pending_rows(True)
        self._flush_worker.queue_rewind(batch.step)
        self._weights.forget_recorded_rows()
        self._locator.discard_origins(batch.step)
        self.scalars.repeat_backdated_scalars(superseded_batch.index)

    def _close_if_models_deleted(self) -> None:
        if not self.get_root_modules():
            self.close()

    def _update_status(self) -> None:
        self._losses.output_detector.finish_trial()
        self._publisher.retract_if_training()
        with self.guard.lock:
            if not self.guard.is_closed:
                self._losses.release_overdue_losses()
                self._status.update_state()
