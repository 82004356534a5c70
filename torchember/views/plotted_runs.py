"""Assigns a color and a legend label to each run on a chart."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from torchember.analysis.series.timeline import get_timeline
from torchember.errors import InvalidArgumentError
from torchember.store.read.stored_run import StoredRun
from torchember.views import palette
from torchember.views.labels import format_config_value

MAX_RUNS = 20
_MAX_LEGEND_KEYS = 3
_MAX_LEGEND_VALUE_LENGTH = 24


@dataclass(frozen=True)
class PlottedRun:
    """A run with its chart color and labels."""

    stored: StoredRun
    color_index: int
    legend_label: str
    group: str | None = None  # the runs of one group are drawn as their mean, with a min-max band

    @property
    def color(self) -> str:
        return palette.get_line_color(self.color_index)

    @property
    def cursor_label(self) -> str:
        """The label next to the value at the cursor, where the legend's config values would be too long."""
        return self.legend_label if self.group else self.stored.name

    def get_phase_index(self, phase: str) -> int:
        """Return the index of `phase` among the run's phases. The main phase has index 0."""
        return self._phases.index(phase) if phase in self._phases else len(self._phases)

    @cached_property
    def _phases(self) -> Sequence[str]:
        return get_timeline(self.stored).phases


def check_run_count(run_count: int) -> None:
    if not 1 <= run_count <= MAX_RUNS:
        raise InvalidArgumentError(f"A page can show 1 to {MAX_RUNS} runs, not {run_count}.")


def get_config_text(run: StoredRun, key: str) -> str:
    """Return the run's config value for `key` as text, or "unset"."""
    config = run.config
    return format_config_value(config[key]) if key in config else "unset"


def find_differing_config_keys(runs: Sequence[StoredRun]) -> list[str]:
    """Return the config keys whose values are not the same in all `runs`."""
    keys = dict.fromkeys(key for run in runs for key in run.config)
    return [key for key in keys if len({get_config_text(run, key) for run in runs}) > 1]


def build_plotted_runs(
    runs: Sequence[StoredRun], color_indices: Sequence[int] | None = None, group_key: str | None = None
) -> list[PlottedRun]:
    """Assign a color and a legend label to each of `runs`.

    Args:
        runs: The runs on the chart.
        color_indices: Each run's preferred index into the palette. Defaults to 0, 1, 2, ...
        group_key: A config key. Runs with the same value form a group, which has one color and one label.

    Returns:
        One `PlottedRun` per run, in the same order.

    Raises:
        InvalidArgumentError: If no run has the config key `group_key`.
    """
    color_indices = palette.resolve_color_collisions(color_indices or range(len(runs)))
    if group_key is None:
        legend_keys = _select_legend_keys(runs)
        return [
            PlottedRun(run, color_index, _format_legend_label(run, legend_keys))
            for run, color_index in zip(runs, color_indices, strict=True)
        ]
    if not any(group_key in run.config for run in runs):
        raise InvalidArgumentError(f"Cannot group the runs: none of them has the config key {group_key!r}.")
    groups = [f"{group_key}={get_config_text(run, group_key)}" for run in runs]
    return [
        PlottedRun(run, color_indices[groups.index(group)], f"{group} ({groups.count(group)})", group)
        for run, group in zip(runs, groups, strict=True)
    ]


def _select_legend_keys(runs: Sequence[StoredRun]) -> list[str]:
    """Return the differing config keys to show in the legend, with the optimizer's keys last."""
    differing_keys = find_differing_config_keys(runs)
    # Of keys that have the same values in all runs, such as `optimizer.lr` and `lr`, keep the shortest.
    keys_by_values = {
        tuple(get_config_text(run, key) for run in runs): key for key in sorted(differing_keys, key=len, reverse=True)
    }
    keys = sorted(keys_by_values.values(), key=lambda key: (key.startswith("optimizer"), differing_keys.index(key)))
    return keys[:_MAX_LEGEND_KEYS]


def _format_legend_label(run: StoredRun, keys: Sequence[str]) -> str:
    settings = [f"{key}={get_config_text(run, key)[:_MAX_LEGEND_VALUE_LENGTH]}" for key in keys if key in run.config]
    return f"{run.name} ({' '.join(settings)})" if settings else run.name
