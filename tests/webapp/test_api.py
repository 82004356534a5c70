"""The HTTP API: errors, compression, edge-case runs, paging, incremental responses and background analysis."""

import gzip
import json
import re
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

from tests.runs import append_steps, make_scalars_batch, make_stats_batch, write_run
from torchember import create_app
from torchember.schema.statistics import STATISTICS
from torchember.schema.types import TTYPES
from torchember.store.files.directory import Directory
from torchember.store.write.run_writer import RunWriter
from torchember.views.handlers import charts, diagnosis
from torchember.views.labels import build_page_metadata
from torchember.webapp.app_state import preload_run_list


def list_run_requests(run_name):
    """Return a valid (path, parameters) pair for each endpoint that reads the statistics of one run."""
    layer_params = {"run": run_name, "module": ""}
    run_endpoints = ("info", "series", "scalars", "values", "rows", "heatmap", "trends")
    return [
        *((f"runs/{run_name}/{endpoint}", {"module": ""}) for endpoint in run_endpoints),
        *((path, layer_params) for path in ("pulse", "outline", "scalars", "layer", "depth", "sweep")),
        ("distribution", {**layer_params, "ttype": "output", "tname": "output"}),
    ]


def list_array_traces(response):
    figures = response.get("figures") or [figure for row in response["rows"] for figure in row["figures"]]
    return [trace for figure in figures for trace in figure["data"] if isinstance(trace["x"], np.ndarray)]


@pytest.mark.parametrize(
    ("path", "params", "status", "message"),
    [
        ("runs/unknown/series", {"module": ""}, 404, "no run 'unknown'"),
        ("runs/run/series", {}, 400, "module is missing. Pass ?module=PATH"),
        ("runs/run/series", {"module": "blocks.0.fc9"}, 404, "Did you mean 'blocks.0.fc"),
        ("runs/run/series", {"module": "", "ttype": "bias"}, 400, "ttype must be one of"),
        ("runs/run/series", {"module": "", "stat": "median"}, 400, "stat must be one of"),
        ("runs/run/series", {"module": "", "points": "many"}, 400, "points must be a number"),
        ("runs/run/series", {"module": "", "points": 10**7}, 400, "points must be from 8 to 100,000"),
        ("runs/run/series", {"module": "", "lo": "nan"}, 400, "lo must be a number"),
        ("runs/run/series", {"module": "", "lo": 5, "hi": 1}, 400, "above hi"),
        ("runs/run/series", {"module": "", "x": "week"}, 400, "x must be one of"),
        ("runs/run/series", {"module": "", "smooth": 1}, 400, "smooth must be"),
        ("runs/run/series", {"module": "", "rank": 3}, 404, "no rank 3"),
        ("runs/run/series", {"module": "", "rank": -1}, 400, "rank must be a non-negative integer"),
        ("runs/run/scalars", {"name": "los"}, 404, "Did you mean 'loss'"),
        ("runs/run/rows", {"where": "epoch"}, 400, "KEY=VALUE"),
        ("runs/run/rows", {"where": "epoch=two"}, 400, "epoch= takes an integer"),
        ("runs/run/rows", {"where": "color=red"}, 404, "no mark or extra 'color'"),
        ("runs/run/rows", {"limit": 10**6}, 400, "limit must be"),
        ("runs/run/rows.csv", {"module": "unknown"}, 404, "no layer 'unknown'"),
        ("layer", {"module": ""}, 400, "at least one run"),
        ("layer", {"run": "run"}, 400, "module is missing"),
        ("layer", {"run": "run", "module": [""] * 33}, 400, "At most 32 layers"),
        ("scalars", {"run": [f"run{index}" for index in range(21)]}, 400, "1 to 20 runs"),
        ("scalars", {"run": "run", "group": "seed"}, 400, "config key 'seed'"),
        ("difference", {"run": "run"}, 400, "no run to compare"),
        ("unknown", {}, 404, "not found"),
    ],
)
def test_invalid_request_returns_status_and_reason(get_json, path, params, status, message):
    write_run(steps=2)
    assert message in get_json(path, status, **params)["error"]


def test_page_of_unknown_run_suggests_similar_name(client):
    write_run("resnet", steps=2)
    response = client.get("/runs/resnte")
    assert (response.status_code, response.mimetype) == (404, "text/html")
    assert "Did you mean &#39;resnet&#39;" in response.text


def test_internal_error_response_has_no_traceback(get_json, monkeypatch):
    write_run(steps=2)
    monkeypatch.setattr(charts, "build_depth_charts", lambda *_: 1 / 0)
    expected_message = "Internal server error. The server's terminal output has the traceback."
    assert get_json("depth", 500, run="run") == {"error": expected_message}


def test_responses_and_scripts_are_gzipped_and_have_correct_mime_types(client, monkeypatch):
    monkeypatch.setattr("mimetypes.guess_type", lambda *_, **__: ("text/plain", None))  # as on some Windows machines
    write_run(steps=200)
    script_path = "/static/tree/tree-view.js"
    for path, mimetype in (("/api/runs/run/scalars", "application/json"), (script_path, "text/javascript")):
        plain, gzipped = client.get(path), client.get(path, headers={"Accept-Encoding": "gzip"})
        assert (plain.mimetype, plain.content_encoding, gzipped.content_encoding) == (mimetype, None, "gzip")
        assert gzip.decompress(gzipped.data) == plain.data
    assert client.get(script_path, headers={"If-None-Match": plain.headers["ETag"]}).status_code == 304
    assert client.get("/static/../webapp/static_files.py").status_code == 404


@pytest.mark.parametrize(
    "columns",
    [
        None,
        {"step": [0]},
        {"step": range(40), "mean": np.nan, "std": np.nan, "min": np.nan, "max": np.nan, "cnt_nan": 2048},
        {"step": range(40), "std": np.geomspace(1e-300, 1e300, 40), "mean": -1e300},
        {"step": range(40), "std": 0.0, "numel": 0, "epoch": [None] * 20 + [3] * 20},
    ],
    ids=["no rows", "one row", "all NaN", "huge range", "empty tensors"],
)
@pytest.mark.filterwarnings("error")
def test_every_endpoint_handles_edge_case_runs(get_json, columns):
    writer = RunWriter.create(None, "edge", {"config": {"eps": 1e-8}})
    if columns:
        scalars = make_scalars_batch(step=columns["step"], value=columns.get("std", 1.0))
        writer.append(make_stats_batch(**columns), scalars)
    writer.close()
    for window in (
        {},
        {"x": "epoch"},
        {"x": "time", "smooth": 0.5},
        {"lo": 900, "hi": 999, "at": 950},
        {"phase": "none", "relative": 1},
    ):
        for path, params in list_run_requests("edge"):
            assert get_json(path, **params, **window)


def test_run_list_includes_nested_and_corrupt_runs(get_json, logdir):
    for name in ("a", "sweep/lr-0.1/seed-1", "corrupt"):
        write_run(name, steps=5)
    (logdir / "corrupt" / "run.json").write_text("{")
    listing = get_json("runs")
    runs = {run["name"]: run for run in listing["runs"]}
    assert runs.keys() == {"a", "sweep/lr-0.1/seed-1", "corrupt"}
    assert runs["corrupt"]["problems"][0].startswith("run.json")
    assert get_json("runs/corrupt/series", module="blocks.0.fc1")["series"][0]["x"] == [0, 1, 2, 3, 4]
    assert get_json("runs", since=listing["cursor"]) == {"cursor": listing["cursor"]}


def test_run_color_is_stable_across_requests(get_json):
    for name in "abc":
        write_run(name, steps=3)
    colors = {run["name"]: run["color"] for run in get_json("runs")["runs"]}
    write_run("newer", steps=3)
    assert len(set(colors.values())) == 3
    assert get_json("runs/b")["color"] == colors["b"]
    for names in (["c"], ["c", "a"], ["b", "c", "a"]):
        traces = get_json("scalars", run=names)["figures"][0]["data"]
        assert [trace["line"]["color"] for trace in traces] == [colors[name] for name in names]


def test_outline_has_defaults_roles_and_search_text(get_json):
    layers = ["blocks.0.fc", "blocks.1.fc", "blocks.2.fc", "pair.0", "pair.1"]
    write_run("gradients", layers=layers, labels={"pair.0": "First"}, kinds=[("grad", "weight")])
    write_run("outputs", layers=layers, kinds=[("output", "output")])
    write_run("empty", steps=0)
    outline = get_json("outline", run="gradients")
    assert (outline["default_ttype"], outline["default_stats"]) == ("grad", {"grad": "std"})
    assert outline["roles"] == ["blocks.*", "blocks.*.fc"]
    labeled_node = outline["tree"]["children"][1]["children"][0]
    assert labeled_node["search_text"] == f"pair.0 first {labeled_node['type'].lower()}"
    assert "search_text" not in get_json("runs/gradients")["structure"]
    assert get_json("outline", run=["gradients", "outputs"])["default_ttype"] == "output"
    assert get_json("outline", run="empty")["default_ttype"] is None


def test_page_metadata_covers_every_tensor_type_and_statistic():
    metadata = build_page_metadata()
    assert (metadata["ttypes"].keys(), metadata["statistics"].keys()) == (set(TTYPES), STATISTICS.keys())
    assert metadata["statistics"]["dead_pct"] == {
        "label": "dead units",
        "format": "percent",
        "counts_non_finite": False,
    }
    assert metadata["ttypes"]["output_grad"] == {"label": "output gradient", "per_call": True}


def test_difference_reports_the_selected_run(get_json):
    names = [write_run(name, steps=3).name for name in "abc"]
    for params, expected in (
        ({}, ("b", ["b", "c"])),
        ({"other": "c"}, ("c", ["b", "c"])),
        ({"baseline": "b", "other": "b"}, ("a", ["a", "c"])),
    ):
        response = get_json("difference", run=names, **params)
        assert (response["other"], response["others"]) == expected


def test_rows_are_filtered_paged_and_downloaded(get_json, client):
    def add_fold_marks(columns):
        columns["marks"] = [json.dumps({"fold": int(step % 3)}) for step in columns["step"]]

    write_run(steps=30, edit=add_fold_marks)
    latest = get_json("runs/run/rows", latest=1)
    assert ({row["batch"] for row in latest["rows"]}, len(latest["rows"]), latest["more"]) == ({29}, 20, False)
    assert "dead_pct" not in latest["columns"]
    filters = {"module": "blocks.1.fc1", "ttype": "grad", "where": ["fold=1", "epoch=2"]}
    assert [row["step"] for row in get_json("runs/run/rows", **filters)["rows"]] == [28, 25, 22]
    page = get_json("runs/run/rows", **filters, offset=1, limit=1)
    assert ([row["step"] for row in page["rows"]], page["more"]) == ([25], True)
    download = client.get("/api/runs/run/rows.csv", query_string=filters)
    assert (len(download.text.splitlines()), download.headers["Content-Disposition"][-7:]) == (4, "run.csv")


@pytest.mark.parametrize(("path", "array_key"), [("layer", "y"), ("scalars", "y"), ("runs/run/heatmap", "z")])
def test_incremental_response_has_only_new_points_unless_history_changed(get_json, path, array_key):
    run = write_run(steps=1030, status=None)
    params = {"run": "run", "module": "blocks.0.fc1", "points": 600, "smooth": 0.5}
    previous = get_json(path, **params)
    append_steps(run.writers[0], range(1030, 1040))
    incremental, complete = get_json(path, **params, since=previous["cursor"]), get_json(path, **params)
    for old, new, expected in zip(*map(list_array_traces, (previous, incremental, complete)), strict=True):
        assert new[array_key].shape[-1] < 20
        combined = np.concatenate([old[array_key][..., : new["keep"]], new[array_key]], axis=-1)
        np.testing.assert_allclose(combined, expected[array_key], rtol=1e-6)

    run.writers[0].close()
    resumed_writer = RunWriter.resume(None, "run", {})
    resumed_writer.seek_to_step(500)
    append_steps(resumed_writer, range(500, 1040), seed=1)
    assert not any("keep" in trace for trace in list_array_traces(get_json(path, **params, since=complete["cursor"])))
    resumed_writer.close()


def test_slow_diagnoses_run_one_at_a_time_without_blocking_requests(get_json, monkeypatch):
    for name in "abc":
        write_run(name, steps=3)
    may_finish, started_names = threading.Event(), []

    def diagnose_slowly(stored):
        started_names.append(stored.name)
        may_finish.wait(30)
        return []

    monkeypatch.setattr(diagnosis, "diagnose_run", diagnose_slowly)
    monkeypatch.setattr(diagnosis, "ANALYSIS_TIMEOUT_S", 0.05)
    try:
        for _ in range(3):
            assert get_json("health")["pending"]
            expected = {"ready": False, "pending": True, "findings": [], "skipped_rules": {}}
            assert get_json("runs/a/findings") == expected
        assert len(started_names) <= 1
    finally:
        may_finish.set()
    for thread in threading.enumerate():
        if thread.name == "torchember-analysis":
            thread.join(30)
    assert not get_json("health")["pending"]
    assert sorted(started_names) == ["a", "b", "c"]


def test_serving_charts_imports_no_heavy_library():
    write_run(hist=True)
    script = f"""
import sys
from torchember.webapp import create_app
client = create_app().test_client()
for path, params in {list_run_requests("run")!r}:
    assert client.get("/api/" + path, query_string=params | {{"module": "blocks.0.fc1"}}).status_code == 200, path
print(sorted({{"pandas", "plotly", "torch", "numba"}} & set(sys.modules)))
"""
    assert subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stdout == "[]\n"


def test_every_endpoint_is_documented(client):
    docs = (Path(__file__).parents[2] / "docs" / "http-api.md").read_text(encoding="utf-8")
    routes = [re.sub("<.*?>", "NAME", rule.rule) for rule in client.application.url_map.iter_rules()]
    assert [route for route in routes if route.startswith("/api/") and f"`{route}`" not in docs] == []


def test_run_list_reuses_the_summaries_that_are_being_preloaded(monkeypatch):
    write_run(steps=1)
    app, is_reading, reader_names, read_file = create_app(), threading.Event(), set(), Directory.read_file

    def read_and_record(directory, name):
        reader_names.add(threading.current_thread().name)
        is_reading.set()
        return read_file(directory, name)

    monkeypatch.setattr(Directory, "read_file", read_and_record)
    preload_run_list(app)
    assert is_reading.wait(60)
    assert [run["name"] for run in app.test_client().get("/api/runs").json["runs"]] == ["run"]
    assert reader_names == {"torchember-preload"}
