"""The state that all requests share, and the `ApiRequest` that gives handlers access to it."""

import os
import threading
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from flask import Flask, current_app, request

from torchember.errors import StorageError
from torchember.store.catalog import Catalog
from torchember.store.read.stored_run import StoredRun
from torchember.views.handlers.request import AnalysisResult, ApiRequest, JsonObject
from torchember.webapp.background import AnalysisScheduler


@dataclass
class _AppState:
    catalog: Catalog
    scheduler: AnalysisScheduler = field(default_factory=AnalysisScheduler)
    color_indices: dict[str, int] = field(default_factory=dict)  # by run name
    color_lock: threading.Lock = field(default_factory=threading.Lock)


def install_app_state(app: Flask, logdir: str | os.PathLike[str] | None) -> None:
    app.extensions[__name__] = _AppState(Catalog(logdir))


def preload_run_list(app: Flask) -> None:
    """Read the summaries of a local log directory on a background thread, while the user is opening the page."""
    catalog: Catalog = app.extensions[__name__].catalog

    def list_summaries() -> None:
        with suppress(StorageError):  # the request for the run list reports it
            catalog.list_summaries()

    if not catalog.directory.is_remote:
        threading.Thread(target=list_summaries, name="torchember-preload", daemon=True).start()


class ServerRequest(ApiRequest):
    """The current Flask request. It opens runs in their current state, and runs analyses on a background thread."""

    def __init__(self, run_name: str = "") -> None:
        super().__init__(request.args.to_dict(flat=False), run_name)
        self._state: _AppState = current_app.extensions[__name__]

    def get_catalog(self) -> Catalog:
        return self._state.catalog

    def get_color_indices(self, run_names: Sequence[str]) -> list[int]:
        """Return each run's color index. A run gets the next index when first requested, and then keeps it."""
        color_indices = self._state.color_indices
        with self._state.color_lock:
            return [color_indices.setdefault(name, len(color_indices)) for name in run_names]

    def run_analysis(
        self, key: Hashable, runs: Sequence[StoredRun], analyze: Callable[[], list[JsonObject]], timeout_s: float
    ) -> AnalysisResult:
        cache_key = (key, *((run.name, run.meta.get("id")) for run in runs))
        version = tuple(run.version for run in runs)
        is_live = any(run.status == "running" for run in runs)
        outcome = self._state.scheduler.get_latest(cache_key, version, analyze, is_live=is_live, timeout_s=timeout_s)
        if outcome is None:
            return AnalysisResult([], is_ready=False, is_pending=True)
        if outcome.error:
            raise outcome.error.with_traceback(None)
        return AnalysisResult(outcome.result, is_ready=True, is_pending=outcome.version != version)
