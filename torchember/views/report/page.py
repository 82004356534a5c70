"""Renders the dashboard of one or more runs as a self-contained HTML file."""

import base64
import gzip
import os
import posixpath
import re
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import jinja2

from torchember.analysis.series.merged_tree import merge_module_trees
from torchember.analysis.series.window import Query
from torchember.errors import InvalidArgumentError, StorageError
from torchember.store.read.stored_run import StoredRun
from torchember.views import assets
from torchember.views.labels import build_page_metadata, format_page_title
from torchember.views.plotted_runs import build_plotted_runs, check_run_count
from torchember.views.report.client import EmbeddedResponse, ReportClient
from torchember.views.report.prefetcher import ReportPrefetcher
from torchember.views.serialization import encode_json

MAX_BYTES = 19_000_000
MAX_LAYERS = 1000
MAX_PAGE_REQUESTS = 64

_SECTION_FRACTION = 1 / 8  # the fraction of the file that the diagnosis and the profile may each use
_TEMPLATE_BYTES = 20_000
_SCRIPT_TAG_BYTES = 64  # the markup around each response
_MAX_ESCAPING_FACTOR = 5  # how much HTML escaping can enlarge an index entry
_RELATIVE_IMPORT = re.compile(r'^((?:import|export|\}) (?:[^"\n]* )?)"(\.\.?/[^"]+)"', re.MULTILINE)


def write_report(runs: Sequence[StoredRun], path: str | os.PathLike[str], query: Query | None = None) -> None:
    """Write the result of `render_report(runs, query)` to `path`.

    Raises:
        StorageError: If the file cannot be written.
    """
    html = render_report(runs, query)
    try:
        Path(path).write_text(html, encoding="utf-8", errors="replace")
    except OSError as error:
        raise StorageError(f"Cannot write {os.fspath(path)}: {error.strerror}.") from error


def render_report(
    runs: Sequence[StoredRun],
    query: Query | None = None,
    *,
    color_indices: Sequence[int] | None = None,
    max_bytes: int = MAX_BYTES,
    max_layers: int = MAX_LAYERS,
) -> str:
    """Render the dashboard with its scripts and data embedded.

    Long series are downsampled to fit `max_bytes`. Charts that still do not fit are omitted, and their panels say so.

    Args:
        runs: One run, or the runs of a comparison. The first is the default baseline.
        query: The page's URL parameters, which select the initial view. `request` lists up to `MAX_PAGE_REQUESTS` API
            URLs that the page loaded for that view. Their responses are embedded unchanged, so it opens the same.
        color_indices: Each run's index into the palette.
        max_bytes: The maximum size of the file.
        max_layers: The maximum number of layers that get charts.

    Returns:
        The HTML document.

    Raises:
        InvalidArgumentError: If there are too many runs, `query` is invalid, or the initial view exceeds `max_bytes`.
        NotFound: If `query` names an unknown layer or rank.
    """
    check_run_count(len(runs))
    page_requests = (query or {}).get("request", ())
    if len(page_requests) > MAX_PAGE_REQUESTS:
        raise InvalidArgumentError(f"request is given {len(page_requests)} times; the limit is {MAX_PAGE_REQUESTS}.")
    query = {key: values for key, values in (query or {}).items() if key not in ("run", "token", "request")}
    inline_assets = _read_inline_assets()
    asset_texts = [_compress_plotly_js(), inline_assets["style"], *inline_assets["modules"].values()]
    bundle = _ResponseBundle(max_bytes - sum(map(len, asset_texts)) - _TEMPLATE_BYTES)
    plotted_runs = build_plotted_runs(runs, color_indices)
    prefetcher = ReportPrefetcher(plotted_runs, query, bundle.remaining_bytes, max_layers)
    page_responses = map(ReportClient(plotted_runs).fetch_page_request, page_requests)
    if not (
        bundle.add_responses(page_responses, is_exact=True)
        and bundle.add_responses(prefetcher.iter_required_responses())
    ):
        raise InvalidArgumentError(
            f"The initial view alone exceeds the limit of {max_bytes / 1e6:.0f} MB. Export fewer runs or layers."
        )
    diagnosis_responses = list(prefetcher.iter_diagnosis_responses())
    for section in (diagnosis_responses, prefetcher.iter_profile_responses()):
        bundle.add_responses(section, max_bytes=int(max_bytes * _SECTION_FRACTION))
    merged = merge_module_trees(runs)
    finding_layers = {
        merged.get_merged_path(run_index, finding["module"])
        for run_index, response in enumerate(diagnosis_responses)
        for finding in response.body.get("findings", ())
    }
    bundle.add_responses(prefetcher.iter_optional_responses(finding_layers))

    run_names = [run.name for run in runs]
    boot = {
        "root": "",
        "page": "run" if len(runs) == 1 else "compare",
        "runs": run_names,
        "metadata": build_page_metadata(),
        "view": urlencode(query, doseq=True),
        "responses": bundle.index,
    }
    blobs = [("plotly", _compress_plotly_js())]
    blobs += [(f"response-{blob_id}", blob) for blob, blob_id in bundle.blob_ids.items()]
    environment = jinja2.Environment(loader=jinja2.FileSystemLoader(assets.TEMPLATE_DIRECTORY), autoescape=True)
    template = environment.get_template("report.html")
    return template.render(title=format_page_title(run_names), boot=boot, blobs=blobs, **inline_assets)


class _ResponseBundle:
    """Compressed responses and their index, up to a total size."""

    def __init__(self, capacity_bytes: int) -> None:
        self.remaining_bytes = capacity_bytes
        self.blob_ids: dict[str, int] = {}  # by compressed content, so that equal responses are stored once
        self.index: list[dict[str, Any]] = []

    def add_responses(
        self, responses: Iterable[EmbeddedResponse], max_bytes: int | None = None, *, is_exact: bool = False
    ) -> bool:
        """Add `responses` until one exceeds the capacity or, in total, `max_bytes`. Return whether all were added.

        With `is_exact`, a response takes precedence for a request with the same parameters, and matches no other.
        """
        reserved_bytes = 0 if max_bytes is None else max(self.remaining_bytes - max_bytes, 0)
        for path, params, body in responses:
            blob = _compress_to_base64(encode_json(body).encode())
            entry = {"path": path, "params": params, "id": self.blob_ids.get(blob, len(self.blob_ids))}
            if is_exact:
                entry["exact"] = True
            size_bytes = _MAX_ESCAPING_FACTOR * len(encode_json(entry))
            if blob not in self.blob_ids:
                size_bytes += len(blob) + _SCRIPT_TAG_BYTES
            if self.remaining_bytes - size_bytes < reserved_bytes:
                return False
            self.remaining_bytes -= size_bytes
            self.blob_ids.setdefault(blob, len(self.blob_ids))
            self.index.append(entry)
        return True


def _compress_to_base64(data: bytes) -> str:
    return base64.b64encode(gzip.compress(data, compresslevel=6, mtime=0)).decode()


@cache
def _compress_plotly_js() -> str:
    return _compress_to_base64(assets.read_plotly_js())


def _read_inline_assets() -> dict[str, Any]:
    """Return the template variables that hold the dashboard's icon, styles, classic scripts and modules."""
    return {
        "icon": _build_data_url("image/svg+xml", _read_static_file("icon.svg")),
        "style": "".join(map(_read_static_file, assets.list_style_sheets())),
        "script": _read_static_file("theme.js") + _read_static_file("report-loader.js"),
        "modules": {f"ember/{path}": _build_module_url(path) for path in assets.list_run_page_modules()},
    }


def _build_module_url(path: str) -> str:
    """Return a JavaScript module as a data URL. That has no base URL, so relative imports become import map keys."""

    def rewrite_import(match: re.Match[str]) -> str:
        imported_path = posixpath.normpath(posixpath.join(posixpath.dirname(path), match[2]))
        return f'{match[1]}"ember/{imported_path}"'

    return _build_data_url("text/javascript", _RELATIVE_IMPORT.sub(rewrite_import, _read_static_file(path)))


def _read_static_file(path: str) -> str:
    return (assets.STATIC_DIRECTORY / path).read_text(encoding="utf-8")


def _build_data_url(mimetype: str, text: str) -> str:
    return f"data:{mimetype};base64,{base64.b64encode(text.encode()).decode()}"
