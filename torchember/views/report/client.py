"""Calls the endpoint handlers in process, to produce the responses that a report embeds."""

from collections.abc import Callable, Hashable, Sequence
from itertools import product
from typing import Any, NamedTuple
from urllib.parse import parse_qs, unquote

from torchember.analysis.series.window import Query, get_query_value
from torchember.errors import EmberError, InvalidArgumentError, NotFound
from torchember.store.catalog import Catalog
from torchember.store.read.stored_run import StoredRun
from torchember.views.charts.layer import LinesByLayer
from torchember.views.endpoints import ENDPOINTS
from torchember.views.handlers.request import AnalysisResult, ApiRequest, JsonObject
from torchember.views.plotted_runs import PlottedRun, build_plotted_runs

type Params = dict[str, Any]  # each value is a string, a number, a list of those, or None for an absent parameter


class EmbeddedResponse(NamedTuple):
    """A response in a report.

    The page uses it for a request to `path` whose parameters equal those in `params`, where an empty list matches an
    absent parameter. `at` is an exception: the response with the nearest value is used.
    """

    path: str
    params: dict[str, list[str]]
    body: JsonObject


class ReportClient:
    """An API client for a fixed list of ungrouped runs. As on the server, a request's `group` parameter groups them."""

    def __init__(self, runs: Sequence[PlottedRun]) -> None:
        self._runs = list(runs)

    def group_runs(self, group_key: str | None) -> list[PlottedRun]:
        """Return the runs grouped by the config key `group_key`, or unchanged if it is empty."""
        if not group_key:
            return self._runs
        color_indices = [run.color_index for run in self._runs]
        return build_plotted_runs([run.stored for run in self._runs], color_indices, group_key)

    def fetch_response(
        self,
        path: str,
        matched_params: Params | None = None,
        fixed_params: Params | None = None,
        *,
        run: StoredRun | None = None,
        prefetched_lines: LinesByLayer | None = None,
    ) -> EmbeddedResponse:
        """Call the handler of an endpoint.

        Args:
            path: A key of `ENDPOINTS`.
            matched_params: The parameters that the page's request must have for this response to be used.
            fixed_params: Further parameters for the handler. The page's values for them are ignored.
            run: The `{run}` in `path`. Defaults to the first run.
            prefetched_lines: See `ApiRequest`.

        Returns:
            The response with the path and the parameters that select it.
        """
        run = run or self._runs[0].stored
        matched_query = to_query(matched_params or {})
        query = to_query(fixed_params or {}) | matched_query
        request = _ReportRequest(query, run, self.group_runs(get_query_value(query, "group")))
        request.prefetched_lines = prefetched_lines
        return EmbeddedResponse(path.format(run=run.name), matched_query, ENDPOINTS[path].handler(request))

    def fetch_page_request(self, url: str) -> EmbeddedResponse:
        """Answer a request that a page made, given as a URL relative to /api/ without its `run` parameters.

        If the handler raises an `EmberError`, the body is `{"error": message}`, as the page received from the server.

        Raises:
            InvalidArgumentError: If `url` names no endpoint of these runs.
        """
        encoded_path, _, query_string = url.partition("?")
        path, query = unquote(encoded_path), parse_qs(query_string, keep_blank_values=True)
        for endpoint, run in product(ENDPOINTS, self._runs):
            if endpoint.format(run=run.stored.name) == path:
                try:
                    return self.fetch_response(endpoint, query, run=run.stored)
                except EmberError as error:
                    return EmbeddedResponse(path, query, {"error": str(error)})
        raise InvalidArgumentError(f"request={url[:200]!r} names no endpoint of the exported runs.")


def to_query(params: Params) -> dict[str, list[str]]:
    """Convert each value of `params` to a list of strings."""
    return {
        key: [str(item) for item in (value if isinstance(value, list) else [value]) if item is not None]
        for key, value in params.items()
    }


class _ReportRequest(ApiRequest):
    """A request whose runs are given as objects, because they may come from different log directories."""

    def __init__(self, query: Query, run: StoredRun, plotted_runs: list[PlottedRun]) -> None:
        super().__init__(query, run.name)
        self.run = run
        self.runs = [plotted_run.stored for plotted_run in plotted_runs]
        self.plotted_runs = plotted_runs

    def get_catalog(self) -> Catalog:
        raise NotFound("A report contains only its own runs and has no log directory.")

    def get_color_indices(self, run_names: Sequence[str]) -> list[int]:
        color_indices = {run.stored.name: run.color_index for run in self.plotted_runs}
        return [color_indices[name] for name in run_names]

    def run_analysis(
        self, key: Hashable, runs: Sequence[StoredRun], analyze: Callable[[], list[JsonObject]], timeout_s: float
    ) -> AnalysisResult:
        return AnalysisResult(analyze(), is_ready=True, is_pending=False)
