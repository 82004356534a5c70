"""`torchEmber`, the public interface of the recorder."""

import copy
import os
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from pathlib import Path
from types import TracebackType
from typing import Any, Literal, Self

from torch import nn
lazy import pandas as pd

from torchember.errors import InvalidArgumentError
from torchember.model.gc_threshold import defer_full_gc
from torchember.model.tree import get_type_name, unwrap_module, validate_models
from torchember.record.collectors.row_extras import CustomMetric
from torchember.record.collectors.scalars import check_scalar
from torchember.record.config.conversion import serialize_config
from torchember.record.session import RecordingSession
from torchember.record.state.metadata import describe_environment
from torchember.record.state.settings import ModulePattern, create_settings, to_tuple
from torchember.schema.names import validate_tags
from torchember.torch_private import skip_dynamo_frame
lazy from torchember.leakage import build_findings, observe_leaks
lazy from torchember.profiling import Profile, profile
lazy from torchember.run import Run, open_run
lazy from torchember.views.findings_display import Findings

_METRIC_TTYPES = {"in": "input", "out": "output", "weight": "weight", "grad": "grad"}
_MAX_MODELS_IN_NAME = 4


class torchEmber:
    """Records statistics of every layer's inputs, outputs, weights and gradients while a model trains.

    Training stays bit-identical. An invalid argument raises at the call. Any other error in the recorder causes one
    `EmberWarning`, and training continues.

    Example:
        te = torchEmber(model)
        for epoch in range(10):
            te.mark(epoch=epoch)
            for x, y in loader:
                ...
                te.log(loss=loss)

    Args:
        model: A module, or a dict of modules by name.
        name: The run's directory under `logdir`. A name that already exists gets a suffix.
        logdir: The directory for runs. Defaults to $TORCHEMBER_DIR, or else ~/.torchember.
        config: Hyperparameters, as a mapping or an object with attributes, such as a dataclass. Secrets are redacted.
        tags: Strings for filtering the run list.
        every: The sampling interval in steps, or "auto" to record as often as `budget` allows.
        budget: The fraction of training time that recording may use with `every="auto"`.
        ttypes: The tensor types to record: any of "input", "output", "output_grad", "weight", "grad", "update" and
            "buffer". Defaults to all.
        include: Record only the modules that match: globs on paths and labels, or module classes.
        exclude: Do not record the modules that match, in the same form as `include`.
        labels: Display names for layers, by module or path.
        resume: Whether to continue the existing run called `name`.
        on_non_finite: "warn" prints one line at the first NaN. "raise" checks every gradient before each optimizer
            step, which waits for the device, and raises `NonFiniteError` instead of applying a NaN or inf.
        verbose: Whether to print the run's directory and each recorded batch.

    Raises:
        InvalidArgumentError: If an argument has an invalid type or value.
        NotFound: If `labels`, `include` or `exclude` names a layer that the model does not have.
        StorageError: If the run's directory cannot be written.
    """

    def __init__(
        self,
        model: nn.Module | Mapping[str, nn.Module],
        name: str | None = None,
        logdir: str | os.PathLike[str] | None = None,
        *,
        config: Any = None,
        tags: str | Iterable[str] = (),
        every: int | Literal["auto"] = "auto",
        budget: float = 0.02,
        ttypes: str | Iterable[str] | None = None,
        include: ModulePattern | Iterable[ModulePattern] | None = None,
        exclude: ModulePattern | Iterable[ModulePattern] | None = None,
        labels: Mapping[Any, str] | None = None,
        resume: bool = False,
        on_non_finite: Literal["warn", "raise"] = "warn",
        verbose: bool = False,
    ) -> None:
        validate_models(model)
        if resume and name is None:
            raise InvalidArgumentError("resume=True needs the name of the run to continue, but name is None.")
        settings = create_settings(
            every=every,
            budget=budget,
            ttypes=ttypes,
            include=include,
            exclude=exclude,
            verbose=verbose,
            on_non_finite=on_non_finite,
        )
        modules = [model] if isinstance(model, nn.Module) else list(model.values())
        model_name = "+".join(get_type_name(unwrap_module(module)) for module in modules[:_MAX_MODELS_IN_NAME])
        devices = {str(parameter.device) for module in modules for parameter in nn.Module.parameters(module)}
        metadata = {
            "model": model_name,
            "config": serialize_config(config),
            "tags": validate_tags(() if tags is None else to_tuple(tags)),
            "device": ", ".join(sorted(devices)),
            **describe_environment(),
        }
        self.model = model
        with defer_full_gc():  # importing Numba alone would trigger two full collections
            self._session = RecordingSession(
                model, settings, labels, name=name, logdir=logdir, metadata=metadata, resume=resume
            )
        if verbose:
            module_count = sum(module.is_selected for module in self._session.registry.modules)
            self._session.print_if_verbose(f"recording {module_count:,} modules of {model_name} to {self.path}")

    @property
    def name(self) -> str:
        """The run's name, including any suffix that made it unique."""
        return self._session.writer.name

    @property
    def path(self) -> Path:
        """The run's directory."""
        return Path(self._session.writer.path)

    @skip_dynamo_frame
    def mark(self, **marks: Any) -> None:
        """Set columns for all later rows.

        Args:
            **marks: `phase` (a string), `epoch` (an integer), or any other name with a number, a string or a list of
                those. None removes a mark. `step` sets the step counter. If training then repeats earlier steps,
                the new rows supersede the old ones.

        Raises:
            InvalidArgumentError: If a name is a built-in column, a value is invalid, or marks and extras together
                exceed 4,096 bytes.
        """
        self._session.set_marks(marks)

    @skip_dynamo_frame
    def add_extra(self, **extras: Any) -> None:
        """Set columns for later rows, until `after_train` is called.

        Args:
            **extras: Names and values, as for `mark`, except `step`.

        Raises:
            InvalidArgumentError: In the same cases as `mark`.
        """
        self._session.clock.update_extras(extras)

    @skip_dynamo_frame
    def after_train(self) -> None:
        """Remove all extras."""
        self._session.clock.clear_extras()

    @skip_dynamo_frame
    def log(self, scalars: Mapping[str, Any] | None = None, /, **named_scalars: Any) -> None:
        """Store scalars, whether or not this step is recorded. A tensor on a device is read later, without a sync.

        Args:
            scalars: Values by name, for names that are not identifiers, such as "val/acc".
            **named_scalars: More values. Each is a real number or a one-element tensor or array.

        Raises:
            InvalidArgumentError: If a name or value is invalid, or the recorder is closed.
        """
        if scalars is not None and not isinstance(scalars, Mapping):
            raise InvalidArgumentError(
                f"log takes named values, not a {type(scalars).__name__}. "
                "Use log(loss=loss) or log({'val/acc': accuracy})."
            )
        values = {name: check_scalar(name, value) for name, value in {**(scalars or {}), **named_scalars}.items()}
        self._session.run_guarded(self._session.scalars.log_values, values)

    def record_weight(self) -> None:
        """Record the weights now, unless this step already has weight rows.

        Raises:
            InvalidArgumentError: If the recorder is closed.
        """
        self._session.run_guarded(self._session.record_weights_on_request)

    def record_grad(self) -> None:
        """Record the gradients as the last backward pass computed them, unless this step already has gradient rows.

        Raises:
            InvalidArgumentError: If the recorder is closed.
        """
        self._session.run_guarded(self._session.gradients.record_on_request)

    def log_model(self) -> None:
        """Call `record_weight` and `record_grad`."""
        self.record_weight()
        self.record_grad()

    def set_metric(self, kind: str) -> Callable[[CustomMetric], CustomMetric]:
        """Return a decorator that registers a custom metric.

        The metric gets a detached copy of each tensor, and returns a dict of numbers or lists, one for each column.

        Args:
            kind: The rows that get the columns: "in", "out", "weight" or "grad".

        Returns:
            A decorator that returns its function unchanged.

        Raises:
            InvalidArgumentError: If `kind` is unknown. The decorator raises it if its argument is not callable or the
                recorder is closed.
        """
        ttype = _METRIC_TTYPES.get(kind, kind) if isinstance(kind, str) else None
        if ttype not in _METRIC_TTYPES.values():
            raise InvalidArgumentError(f'set_metric takes "in", "out", "weight" or "grad", not {kind!r}.')

        def register_metric(metric: CustomMetric) -> CustomMetric:
            if not callable(metric):
                raise InvalidArgumentError(f"A metric must be a function of a tensor, not a {type(metric).__name__}.")
            self._session.run_guarded(self._session.extras.add_metric, ttype, metric)
            self._session.sampler.force_next_batch()
            return metric

        return register_metric

    def disarm(self) -> None:
        """Stop recording layers from the next batch on. Steps and batches are still counted."""
        self._session.sampler.set_armed(False)

    def arm(self) -> None:
        """Resume recording after `disarm`.

        Raises:
            InvalidArgumentError: If the recorder is closed.
        """
        self._session.check_open()
        self._session.sampler.set_armed(True)

    def rearm(self) -> None:
        """Rescan the model for changed modules, and resume recording.

        Raises:
            InvalidArgumentError: If the recorder is closed.
        """
        self._session.run_guarded(self._session.rescan_models)
        self.arm()

    def close(self) -> None:
        """Write the remaining rows and remove the hooks. This also happens at exit.

        The run is marked as failed if an exception is being handled or has ended training, and otherwise as finished.
        """
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, error_type: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._session.close(error)

    def mod_tree(self) -> dict[str, Any]:
        """Return the module tree.

        Returns:
            Nested dicts with `name`, `short`, `path`, `type`, `label`, `params`, `trainable_params` and, except for
            leaves, `children`.
        """
        session = self._session
        if not session.guard.is_closed and session.registry.has_changed():
            session.run_guarded(session.rescan_models)
        return copy.deepcopy(session.registry.structure)

    @property
    def mt_log(self) -> list[str]:
        """The calls of the last recorded batch, in order, as "enter <name>" and "exit <name>"."""
        forward_pass = self._session.forward_hooks.last_recorded_pass
        points = forward_pass.cursor.list_points() if forward_pass else []
        return [
            f"{'enter' if point.ttype == 'input' else 'exit'} {point.module.name}"
            for point in points
            if point.module.is_selected
        ]

    @property
    def run(self) -> Run:
        """The run, with everything that has been recorded so far. Each access flushes the buffered rows."""
        self._session.flush()
        return self._run

    @property
    def latest_df(self) -> pd.DataFrame:
        """The rows of the last recorded batch, in call order."""
        return self.run.latest_df

    def profile(self, *args: Any, **kwargs: Any) -> Profile:
        """Profile and time the model, and store the resulting graph and costs in the run.

        Args:
            *args: The model's positional inputs.
            **kwargs: Its keyword inputs. With several models, each model's inputs under its name.

        Returns:
            The profile, with timings.

        Raises:
            InvalidArgumentError: If the recorder is closed.
        """
        self._session.check_open()
        result = profile(self.model, *args, **kwargs)
        result.time()
        self._session.run_guarded(self._session.trace.replace_trace, result.to_json())
        self._session.flush()
        return result

    def check_leakage(self, /, *args: Any, **kwargs: Any) -> Findings:
        """Call `torchember.check_leakage` on the model, and store the findings in the run.

        Args:
            *args: The model's positional inputs.
            **kwargs: Its keyword inputs, and the options of `check_leakage`.

        Returns:
            The findings.

        Raises:
            InvalidArgumentError: If the recorder is closed or has several models, or the inputs cannot be checked.
        """
        self._session.check_open()
        observations = observe_leaks(self.model, args, kwargs)
        self._session.run_guarded(self._session.observations.add_observations, observations)
        self._session.flush()
        return build_findings(observations)

    def __repr__(self) -> str:
        session = self._session
        state = "closed" if session.guard.is_closed else "recording" if session.sampler.is_armed else "disarmed"
        return f"<torchEmber {self.name!r}, {state}, at step {session.clock.step:,}>"

    def _repr_html_(self) -> str:
        return self.run._repr_html_()

    def __reduce__(self) -> tuple[Any, ...]:
        """Copy and pickle as None, so that a model with its recorder as an attribute can be copied and saved."""
        return type(None), ()

    @cached_property
    def _run(self) -> Run:
        logdir = self.path.parents[len(Path(self.name).parts) - 1]  # the name can have several path segments
        return open_run(self.name, logdir)
