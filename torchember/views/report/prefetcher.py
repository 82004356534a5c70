"""Lists the API requests whose responses a report embeds, in order of priority."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np

from torchember.analysis.series.layers import ACTIVATION_TTYPES
from torchember.analysis.series.merged_tree import merge_module_trees
from torchember.analysis.series.timeline import get_timeline
from torchember.analysis.series.window import Query, Window, get_query_value, parse_query_integer
from torchember.errors import EmberError, InvalidArgumentError
from torchember.schema.statistics import STATISTICS
from torchember.views import outline
from torchember.views.charts.layer import read_lines_by_layer, select_overlaid_children
from torchember.views.plotted_runs import PlottedRun
from torchember.views.profile.responses import GRAPH_QUERY_KEYS
from torchember.views.report.client import EmbeddedResponse, Params, ReportClient, to_query
from torchember.views.row_table import DEFAULT_ROW_LIMIT

type Responses = Iterator[EmbeddedResponse]
type Phases = list[str | None]  # values of the `phase` parameter that select the same rows
type StatisticKey = tuple[str, str]  # ttype, stat
type TensorKey = tuple[str, str, str]  # module, ttype, tname

_MIN_POINTS, _MAX_POINTS = 32, 600  # per line
_BYTES_PER_POINT = 150  # of one series in all its charts, after compression; measured on exports of real runs
_X_VALUE_COUNT = 12  # how many x values the depth profile and the graph's statistic are embedded for
_TABLE_PAGE_COUNT = 5
_MAX_GRAPH_DEPTH = 8
_LAYERS_PER_READ = 12
_MAIN_STATISTICS = (
    ("output", "std"),
    ("grad", "norm"),
    ("update", "update_ratio"),
    ("output", "dead_pct"),
    *(("output", name) for name, statistic in STATISTICS.items() if statistic.summary),  # attention and routing
)


class ReportPrefetcher:
    """Generates a report's responses lazily, so that none is computed after the size limit is reached.

    Args:
        runs: One run, or the runs of a comparison.
        query: The page's URL parameters, which select the initial view.
        limit_bytes: The space for responses, which determines how far the other layers' lines are downsampled.
        max_layers: The maximum number of layers that get charts.
    """

    def __init__(self, runs: Sequence[PlottedRun], query: Query, limit_bytes: int, max_layers: int) -> None:
        self._query, self._max_layers = query, max_layers
        self._client = ReportClient(runs)
        group_key = get_query_value(query, "group")
        self._runs = self._client.group_runs(group_key)
        # The page requests these for its line charts. It hides the lines of the other phases itself.
        self._line_params: Params = {"phase": None, "group": group_key}
        self._stored_runs = [run.stored for run in runs]
        self._timeline = get_timeline(self._stored_runs[0])
        self._merged = merge_module_trees(self._stored_runs)
        self._selected_layer = self._merged.resolve_module(get_query_value(query, "layer") or "")
        self._stats_by_ttype = outline.merge_available_statistics(
            [outline.get_available_statistics(stored) for stored in self._stored_runs]
        )
        self._selected_statistic = self._select_statistic()
        self._baseline_names = [run.name for run in self._stored_runs if run.name in query.get("baseline", ())]

        x = get_query_value(query, "x") or self._timeline.default_x
        self._window_params: Params = {key: get_query_value(query, key) or None for key in ("smooth", "rank", "phase")}
        self._window_params |= {"x": x, "at": get_query_value(query, x), "points": _MAX_POINTS}
        series_count = sum(len(get_timeline(stored).series) for stored in self._stored_runs)
        embedded_series_count = max(series_count * min(max_layers / len(self._merged.paths), 1), 1)
        affordable_points = limit_bytes / (_BYTES_PER_POINT * embedded_series_count)
        self._points_per_line = int(np.clip(affordable_points, _MIN_POINTS, _MAX_POINTS))
        self._phases = self._group_phases()
        self._has_graph = False

    def iter_required_responses(self) -> Responses:
        """Yield what the page needs to open on its initial view."""
        window = self._window_params
        yield self._client.fetch_response("outline")
        yield self._client.fetch_response("pulse")
        yield from self._iter_selected_charts(window)
        if zoom := get_query_value(self._query, "range"):
            lo, _, hi = zoom.partition(":")
            for response in self._iter_selected_charts(window | {"lo": lo, "hi": hi}):
                yield response._replace(params=response.params | to_query({"lo": lo or None, "hi": hi or None}))
        yield from self._iter_depth_charts(window)
        if len(self._runs) == 1:
            yield from self._iter_rows()
        else:
            yield self._fetch_sweep()

    def iter_diagnosis_responses(self) -> Responses:
        """Yield each run's findings, and the comparison if there are several runs."""
        for stored in self._stored_runs:
            yield self._client.fetch_response("runs/{run}/findings", run=stored)
        if len(self._runs) > 1:
            exact = get_query_value(self._query, "exact") if len(self._baseline_names) <= 1 else None
            yield self._client.fetch_response("comparison", {}, {"baseline": self._baseline_names, "exact": exact})

    def iter_profile_responses(self) -> Responses:
        """Yield the Profile tab, and the Graph tab in its default state, in its exported state and at each depth."""
        if len(self._runs) != 1:
            return
        exported_state = {key: list(self._query.get(key, ())) for key in GRAPH_QUERY_KEYS}
        fetch_graph = partial(self._client.fetch_response, "runs/{run}/graph")
        with suppress(EmberError):  # a corrupt trace or an oversized graph must not prevent the rest of the report
            # With `stat`, the same endpoint returns the values that color the nodes.
            yield (default_graph := fetch_graph({"stat": None}))
            yield self._client.fetch_response("runs/{run}/profile")
            if any(exported_state.values()):
                yield fetch_graph(exported_state | {"stat": None})
            self._has_graph = "nodes" in default_graph.body and bool(self._stats_by_ttype)
            for phases in self._phases:
                spread_count = _X_VALUE_COUNT if phases is self._phases[0] else 0
                yield from self._iter_graph_values(self._window_params, self._selected_statistic, phases, spread_count)
            for depth in range(1, min(default_graph.body.get("deepest", 0), _MAX_GRAPH_DEPTH) + 1):
                yield fetch_graph({"depth": depth, "stat": None})

    def iter_optional_responses(self, priority_layers: Collection[str]) -> Responses:
        """Yield the other layers' lines, also on a second x axis, then their distributions and the other statistics.

        The selected phase precedes the others. The layers in `priority_layers` come first, and then the layers nearest
        to the root.
        """
        paths = sorted(self._merged.paths, key=lambda path: (path not in priority_layers, path.count(".") + bool(path)))
        paths = [path for path in paths[: self._max_layers] if path != self._selected_layer]
        statistics = self._list_other_statistics()
        window = self._window_params | {"points": self._points_per_line}
        second_window = None
        if window["x"] != self._timeline.default_x:
            second_window = window | {"x": self._timeline.default_x, "at": None}
        elif any("epoch" in get_timeline(stored).extents for stored in self._stored_runs):
            second_window = window | {"x": "epoch", "at": None}

        main_statistics = [key for key in _MAIN_STATISTICS if key in statistics]
        statistics = [key for key in statistics if key not in main_statistics]
        selected_phases, *other_phases = self._phases

        yield from self._iter_statistics(main_statistics, selected_phases)
        tensors: dict[TensorKey, None] = {}
        for response in self._iter_layer_charts(paths, window):
            yield response
            tensors |= dict.fromkeys(self._list_distribution_tensors(response))
        if second_window:
            yield from self._iter_selected_charts(second_window)
            yield from self._iter_depth_charts(second_window)
            for phases in self._phases:
                yield from self._iter_graph_values(second_window, self._selected_statistic, phases, _X_VALUE_COUNT)
            yield from self._iter_layer_charts(paths, second_window)
        yield from self._iter_distribution_charts(tensors, window, selected_phases)
        yield from self._iter_statistics(statistics, selected_phases)
        for phases in other_phases:
            yield from self._iter_statistics([*main_statistics, *statistics], phases)
            has_parameters = self._has_parameter_rows(phases)
            phase_tensors = [key for key in tensors if has_parameters or key[1] in ACTIVATION_TTYPES]
            yield from self._iter_distribution_charts(phase_tensors, window, phases)
        if second_window:
            yield from self._iter_distribution_charts(tensors, second_window, selected_phases)

    def _select_statistic(self) -> StatisticKey:
        """Return the URL's `kind` and `stat` if they were recorded, and otherwise the outline's defaults."""
        ttype, stat = get_query_value(self._query, "kind"), get_query_value(self._query, "stat")
        if ttype is None or ttype not in self._stats_by_ttype:
            ttype = outline.select_default_ttype(self._stats_by_ttype) or outline.DEFAULT_TTYPE
        stats = self._stats_by_ttype.get(ttype, [])
        return ttype, stat if stat is not None and stat in stats else outline.select_default_stat(stats)

    def _list_other_statistics(self) -> list[StatisticKey]:
        statistics = [(ttype, stat) for ttype, stats in self._stats_by_ttype.items() for stat in stats]
        return [key for key in statistics if key != self._selected_statistic]

    def _group_phases(self) -> list[Phases]:
        """Return the values that the `phase` parameter can have, grouped if equivalent, with the selected one first."""
        phase_lists = [get_timeline(stored).phases for stored in self._stored_runs]
        main_phases = {phases[0] for phases in phase_lists if phases}
        default_phases: Phases = [None, *main_phases] if len(main_phases) == 1 else [None]
        selected_phase = self._window_params["phase"]
        all_phases = dict.fromkeys([selected_phase, *(phase for phases in phase_lists for phase in phases)])
        groups = [default_phases, *([phase] for phase in all_phases if phase not in default_phases)]
        return sorted(groups, key=lambda phases: selected_phase not in phases)

    def _has_parameter_rows(self, phases: Phases) -> bool:
        """Return whether any run recorded its parameters in `phases`. A validation phase usually has none."""
        return any(
            timeline.has_parameter_rows[timeline.phase_indices == index].any()
            for timeline in map(get_timeline, self._stored_runs)
            for index, phase in enumerate(timeline.phases)
            if phase in phases or (index == 0 and None in phases)
        )

    def _iter_for_phases(self, phases: Phases, path: str, params: Params, window: Params) -> Responses:
        """Compute a response once, and yield it for each of the equivalent `phases`."""
        response = self._client.fetch_response(path, params | {"phase": phases[0]}, window)
        for phase in phases:
            yield response._replace(params=response.params | to_query({"phase": phase}))

    def _list_x_values(self, window: Params, spread_count: int) -> list[float | None]:
        """Return the latest recorded x value, the selected one, and `spread_count` evenly spaced ones."""
        parsed_window = Window.from_query(to_query(window))
        recorded = self._timeline.get_recorded_x_values(parsed_window)
        spread = np.linspace(recorded[0], recorded[-1], spread_count).tolist() if len(recorded) else []
        targets = [None, parsed_window.at, *spread]
        return list(dict.fromkeys(self._timeline.find_nearest_x_value(replace(parsed_window, at=at)) for at in targets))

    def _iter_selected_charts(self, window: Params) -> Responses:
        """Yield the scalars, and the charts of the selected statistic and layer."""
        line_window = window | self._line_params
        yield self._client.fetch_response("scalars", {"x": window["x"]}, line_window)
        responses = list(self._iter_layer_charts([self._selected_layer], window))
        if pinned_layers := [layer for layer in self._query.get("pin", ()) if layer != self._selected_layer]:
            params = {"module": [self._selected_layer, *pinned_layers], "x": window["x"]}
            responses.append(self._client.fetch_response("layer", params, line_window))
        yield from responses
        tensors = dict.fromkeys(key for response in responses for key in self._list_distribution_tensors(response))
        for phases in self._phases:
            yield from self._iter_heatmaps(window, self._selected_statistic, phases)
            is_exported_view = phases is self._phases[0] and "layer" in self._query
            yield from self._iter_distribution_charts(tensors, window, phases, is_coarse=not is_exported_view)

    def _iter_statistics(self, statistics: Sequence[StatisticKey], phases: Phases) -> Responses:
        """Yield each statistic's heatmaps and graph colors together, because they read the same cached grid."""
        for statistic in statistics:
            yield from self._iter_heatmaps(self._window_params, statistic, phases)
            yield from self._iter_graph_values(self._window_params, statistic, phases)

    def _iter_heatmaps(self, window: Params, statistic: StatisticKey, phases: Phases) -> Responses:
        """Yield the sparklines and heatmaps of `statistic`."""
        ttype, stat = statistic
        # If nothing is recorded, the page's requests name no statistic.
        params = {"ttype": ttype, "stat": stat, "x": window["x"]} if self._stats_by_ttype else {}
        with suppress(InvalidArgumentError):  # a custom metric that the first run does not have
            yield from self._iter_for_phases(phases, "runs/{run}/trends", params, window)
        if len(self._runs) > 1:
            yield from self._iter_difference_heatmaps(params, window, phases)
            return
        is_selected = statistic == self._selected_statistic
        roles = dict.fromkeys([None, get_query_value(self._query, "role") or None])
        relative_values = [None, 1] if is_selected or statistic in _MAIN_STATISTICS else [None]
        # The heatmap of all layers lists no `match`, so it also serves a search other than the exported one.
        searches = [{}, {"match": search}] if (search := get_query_value(self._query, "q")) else [{}]
        for role, relative, search_params in product(roles, relative_values, searches):
            variant_params = params | search_params | {"relative": relative, "role": role}
            yield from self._iter_for_phases(phases, "runs/{run}/heatmap", variant_params, window)

    def _iter_difference_heatmaps(self, params: Params, window: Params, phases: Phases) -> Responses:
        fixed_params = window | {"baseline": self._baseline_names}
        with suppress(InvalidArgumentError):  # a custom metric that a compared run does not have
            defaults = list(self._iter_for_phases(phases, "difference", params, fixed_params))
            yield from defaults  # they match any `other`, but a response that lists the parameter takes precedence
            for name in defaults[0].body["others"][1:]:
                yield from self._iter_for_phases(phases, "difference", params | {"other": name}, fixed_params)

    def _iter_layer_charts(self, paths: Sequence[str], window: Params) -> Responses:
        window = window | self._line_params
        parsed_window = Window.from_query(to_query(window))
        for container_paths, single_paths, read_paths in self._iter_read_batches(paths):
            lines = read_lines_by_layer(self._runs, read_paths, parsed_window)
            for path in container_paths:
                params = {"module": path, "x": window["x"], "children": 1}
                yield self._client.fetch_response("layer", params, window, prefetched_lines=lines)
            for path in single_paths:
                params = {"module": path, "x": window["x"], "children": None}
                yield self._client.fetch_response("layer", params, window, prefetched_lines=lines)

    def _list_distribution_tensors(self, layer_response: EmbeddedResponse) -> list[TensorKey]:
        """Return the tensor whose distribution each chart row shows: its first that is not hidden in the legend."""
        hidden_legends = self._query.get("hide", ())
        return [
            (tensor["module"], row["ttype"], tensor["tname"])
            for row in layer_response.body["rows"]
            for tensor in [tensor for tensor in row["tensors"] if tensor["legend"] not in hidden_legends][:1]
        ]

    def _iter_read_batches(self, paths: Sequence[str]) -> Iterator[tuple[list[str], list[str], list[str]]]:
        """Yield batches of (containers to plot with their children, layers to plot alone, layers to read for both).

        Batching is faster because adjacent layers are adjacent on disk, and a child plotted alone reuses the lines that
        were read for its container.
        """
        remaining_paths = set(paths)
        container_paths: list[str] = []
        read_paths: list[str] = []
        for path in paths:
            child_paths = select_overlaid_children(self._merged, path)[0] if len(self._runs) == 1 else []
            if child_paths:
                container_paths.append(path)
            if child_paths or path in remaining_paths:
                read_paths = list(dict.fromkeys([*read_paths, path, *child_paths]))
            if len(read_paths) >= _LAYERS_PER_READ or path == paths[-1]:
                yield container_paths, [layer for layer in read_paths if layer in remaining_paths], read_paths
                remaining_paths.difference_update(read_paths)
                container_paths, read_paths = [], []

    def _iter_distribution_charts(
        self, tensors: Collection[TensorKey], window: Params, phases: Phases, is_coarse: bool = True
    ) -> Responses:
        if is_coarse:
            window = window | {"points": max(window["points"] // 10, 16)}
        for path, ttype, tname in tensors:
            params = {"module": path, "ttype": ttype, "tname": tname, "x": window["x"]}
            yield from self._iter_for_phases(phases, "distribution", params, window)

    def _iter_depth_charts(self, window: Params) -> Responses:
        for phases in self._phases:
            spread_count = _X_VALUE_COUNT if phases is self._phases[0] else 0
            for x_value in self._list_x_values(window | {"phase": phases[0]}, spread_count):
                yield from self._iter_for_phases(phases, "depth", {"x": window["x"], "at": x_value or 0}, window)

    def _iter_graph_values(
        self, window: Params, statistic: StatisticKey, phases: Phases, spread_count: int = 0
    ) -> Responses:
        """Yield the values that color the graph's nodes, if the report has a graph."""
        if not self._has_graph:
            return
        ttype, stat = statistic
        for x_value in self._list_x_values(window | {"phase": phases[0]}, spread_count):
            params = {"ttype": ttype, "stat": stat, "x": window["x"], "at": x_value or 0}
            yield from self._iter_for_phases(phases, "runs/{run}/graph", params, window)

    def _iter_rows(self) -> Responses:
        """Yield the Data tab with the exported filters: for all layers, and for the selected one."""
        get_value = partial(get_query_value, self._query)
        params = {"ttype": get_value("only"), "tname": get_value("tname"), "filter": get_value("where")}
        params |= {"latest": None if get_value("rows") == "all" else "1", "rank": self._window_params["rank"]}
        for module in [None] if get_value("layer") is None else [None, self._selected_layer]:
            with suppress(EmberError):  # the URL's filter or page is invalid, or the run lacks a name in it
                page_index = max((parse_query_integer(self._query, "page") or 1) - 1, 0)
                for index in dict.fromkeys([page_index, *range(_TABLE_PAGE_COUNT if module is None else 1)]):
                    page_params = {"module": module, "offset": index * DEFAULT_ROW_LIMIT}
                    yield (response := self._client.fetch_response("runs/{run}/rows", params | page_params))
                    if not response.body["more"] and page_index == 0:
                        break

    def _fetch_sweep(self) -> EmbeddedResponse:
        params = {key: get_query_value(self._query, key) for key in ("by", "metric")}
        params["at"] = get_query_value(self._query, self._timeline.default_x)
        try:
            return self._client.fetch_response("sweep", {}, params)
        except InvalidArgumentError:  # the URL's values are left over from a comparison of other runs
            return self._client.fetch_response("sweep")
