"""Tests of each control of the run list, the run page and the comparison page, in Chromium."""

import json

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.browser import find_accessibility_violations, wait_until_idle
from tests.runs import append_steps, write_run
from tests.static.page_actions import (
    click_by_title,
    click_control,
    drag_to_zoom,
    evaluate_plot,
    get_chart,
    get_layout,
    get_lines,
    get_pixel_position,
    get_tree_paths,
    get_tree_row,
    get_url_params,
    select_layer,
    select_option,
)
from torchember import open_run

SPIKE_STEP = 1234


def inject_anomalies(columns):
    layer_mask = columns["module"] == "blocks.1.fc2"
    columns["std"][layer_mask & (columns["step"] == SPIKE_STEP)] *= 50
    columns["cnt_nan"][layer_mask & (columns["step"] == 1700)] = 5
    columns["metrics"] = [json.dumps({"top": [1, 2, 3]}) if is_in_layer else None for is_in_layer in layer_mask]


def test_heatmap_cell_opens_layer_whose_charts_zoom_smooth_and_restore_from_url(dashboard, open_page):
    write_run(
        steps=2000,
        layers=6,
        kinds=[("output", "output"), ("grad", "weight")],
        edit=inject_anomalies,
        hist=True,
        steps_per_epoch=500,
    )
    page = open_page(f"{dashboard}/runs/run")
    select_option(page, "Layers in the heatmap", "blocks.*.fc2")
    assert get_layout(page, "heatmap")["meta"]["labels"] == ["blocks.0.fc2", "blocks.1.fc2", "blocks.2.fc2"]
    click_control(page, "change")
    page.mouse.move(*get_pixel_position(page, "heatmap", 1700))
    expect(page.locator(".tooltip")).to_contain_text("NaN or inf")
    page.mouse.move(*get_pixel_position(page, "heatmap", SPIKE_STEP))
    expect(page.locator(".tooltip")).to_contain_text("step 1,234blocks.1.fc2×5")
    page.mouse.click(*get_pixel_position(page, "heatmap", SPIKE_STEP))
    wait_until_idle(page)
    assert (
        get_url_params(page).items()
        >= {"tab": "layer", "layer": "blocks.1.fc2", "kind": "output", "stat": "std", "step": "1234"}.items()
    )

    [line] = get_lines(page, "output/std")
    assert (len(line["x"]) <= 600, line["x"][np.argmax(line["y"])]) == (True, SPIKE_STEP)
    assert evaluate_plot(page, "output/std", "(plot) => [plot.data[1].meta.mark, [...plot.data[1].x]]") == [
        "NaN",
        [1700],
    ]
    page.mouse.move(*get_pixel_position(page, "output/mean", 500))
    expect(get_chart(page, "grad/std").locator(".cursor")).to_be_visible()

    drag_to_zoom(page, "output/mean", 1100, 1400)
    low, high = map(int, get_url_params(page)["range"].split(":"))
    assert (low, high) == (pytest.approx(1100, abs=15), pytest.approx(1400, abs=15))
    assert get_layout(page, "grad/std")["x"]["range"] == [low, high]
    assert set(get_lines(page, "output/std")[0]["x"]) >= set(range(low, high + 1))

    click_control(page, "log")
    assert (get_layout(page, "output/std")["y"]["type"], get_layout(page, "output/mean")["y"]["type"]) == (
        "log",
        "linear",
    )
    peak = max(get_lines(page, "output/std")[0]["y"])
    page.get_by_label("smooth").fill("0.9")
    wait_until_idle(page)
    assert max(get_lines(page, "output/std")[0]["y"]) < peak / 5

    click_by_title(page, "More charts of Output")
    assert [line["y"][0] for line in get_lines(page, "output/top[0]")] == pytest.approx([1, 2, 3])
    assert get_layout(page, "output.output/histogram")["meta"]["title"].startswith("step 1,234")
    edges = evaluate_plot(page, "output.output/density", "(plot) => plot.data[0].y")
    assert get_layout(page, "output.output/density")["y"]["range"] == [edges[0], edges[-1]]
    assert edges[0] < 0
    click_control(page, "Enlarge or shrink norm")
    assert get_chart(page, "output/norm").bounding_box()["width"] > 800

    lines_before_reload, url = get_lines(page, "output/norm"), page.url
    page.reload()
    wait_until_idle(page)
    assert (get_lines(page, "output/norm"), page.url) == (lines_before_reload, url)
    click_by_title(page, "Reset zoom")
    assert "range" not in get_url_params(page)
    page.go_back()
    wait_until_idle(page)
    assert get_layout(page, "output/std")["x"]["range"] == [low, high]
    page.go_forward()
    wait_until_idle(page)
    page.mouse.click(*get_pixel_position(page, "output/std", 0))
    assert (get_url_params(page).get("range"), int(get_url_params(page)["step"]) < 20) == (None, True)


def test_tree_supports_collapsed_repeats_keyboard_search_and_resizing(dashboard, open_page):
    write_run(steps=5, layers=4000, kinds=[("output", "output")], labels={"blocks.900.fc2": "the odd layer"})
    page = open_page(f"{dashboard}/runs/run?tab=data")
    assert get_tree_paths(page) == ["", "blocks", "blocks.0", "blocks.0.fc1", "blocks.0.fc2", "blocks.900"]
    expect(get_tree_row(page, "blocks.0.fc1").locator(".sparkline")).to_be_visible()
    page.get_by_text("show 1998 more").click()
    assert page.get_by_role("treeitem").count() < 60

    tree = page.get_by_role("tree")
    for key in ("Home", "ArrowDown", "ArrowRight", "ArrowLeft", "ArrowDown", "ArrowRight", "ArrowRight", "Enter"):
        tree.press(key)
    expected_params = {"layer": "blocks.1.fc1", "unfold": ["blocks.0*", "blocks.1"], "fold": "blocks.0"}
    assert get_url_params(page) == {"tab": "data", **expected_params}
    get_tree_row(page, "blocks.1").locator(".expander").click()  # hides the selected layer, also in a link
    expected_paths = get_tree_paths(page)
    page.reload()
    wait_until_idle(page)
    assert get_tree_paths(page) == expected_paths
    assert expected_paths[:5] == ["", "blocks", "blocks.0", "blocks.1", "blocks.2"]
    tree.press("End")
    expect(get_tree_row(page, "blocks.1999")).to_be_in_viewport()
    tree.press("Enter")
    expect(get_tree_row(page, "blocks.1999")).to_have_count(0)

    tree.press("/")
    page.keyboard.type("odd")
    assert (get_tree_paths(page), get_url_params(page)["q"]) == (["", "blocks", "blocks.900", "blocks.900.fc2"], "odd")
    page.keyboard.type("ity")
    expect(page.get_by_text("No layer's path, label or type matches")).to_be_visible()

    resize_handle, width = page.get_by_role("separator"), tree.bounding_box()["width"]
    resize_handle.press("ArrowRight")
    assert tree.bounding_box()["width"] == width + 16
    resize_handle.drag_to(page.get_by_role("tab", name="Info"))
    assert tree.bounding_box()["width"] > width + 100


def test_children_pin_rank_and_depth_controls_select_plotted_lines(dashboard, open_page):
    write_run(steps=30, ranks=2)
    run = open_run("run")
    page = open_page(f"{dashboard}/runs/run?layer=blocks.0")
    assert [line["legend"] for line in get_lines(page, "output/std")] == ["fc1", "fc2"]
    page.locator('[data-row-id="output"]').get_by_role("button", name="fc1").click()
    wait_until_idle(page)
    assert [line["legend"] for line in get_lines(page, "output/std")] == ["fc2"]
    select_layer(page, "blocks.1")  # its child of the same name stays visible
    assert [line["legend"] for line in get_lines(page, "output/std")] == ["fc1", "fc2"]
    select_layer(page, "blocks.0")
    click_control(page, "without children")
    expect(page.locator("#panel-layer")).to_contain_text("This module is never called.")

    select_layer(page, "blocks.0.fc1")
    click_control(page, "Pin")
    select_layer(page, "blocks.0.fc2")
    assert [line["legend"] for line in get_lines(page, "output/std")] == ["blocks.0.fc2", "blocks.0.fc1"]
    click_control(page, "Unpin blocks.0.fc1")
    select_option(page, "Rank", "1")
    [line] = get_lines(page, "output/std")
    assert line["y"] == pytest.approx(run.stats("blocks.0.fc2", "output", rank=1)["std"].tolist())
    click_control(page, "time")
    assert get_lines(page, "output/std")[0]["x"][-1] == pytest.approx(2.9, abs=0.1)
    click_control(page, "batch")
    select_option(page, "Rank", "")

    page.get_by_role("tab", name="Layer").press("ArrowLeft")
    page.get_by_label("Slide to a batch").fill("12")
    wait_until_idle(page)
    assert get_lines(page, "depth/grad")[0]["y"] == pytest.approx(run.stats(ttype="grad", batch=12)["norm"].tolist())
    select_option(page, "Trend statistic", "mean")
    assert get_layout(page, "heatmap")["meta"]["title"] == "output mean"
    page.mouse.click(*get_pixel_position(page, "depth/grad", 3))
    assert get_url_params(page)["layer"] == "blocks.1.fc2"


def test_info_tab_lists_errors_and_data_tab_filters_rows(dashboard, open_page, logdir):
    run = write_run(steps=30, status=None, meta={"config": {"lr": 0.5}})
    frozen_entry = {
        "module": "blocks.0.fc1",
        "ttype": "grad",
        "tname": "weight",
        "reason": "frozen",
        "detail": "It is frozen.",
    }
    faults = [{"message": "The metric top raised KeyError", "step": 3, "count": 27}]
    run.writers[0].write_document(
        "state",
        {
            "sampling": {"every": "auto", "budget": 0.02, "interval": 8, "cost": 0.049},
            "unobserved": [frozen_entry],
            "faults": faults,
        },
    )
    run.writers[0].close("failed", {"type": "RuntimeError", "message": "out of memory"})
    (logdir / "run" / "tags.json").write_text("{")

    page = open_page(f"{dashboard}/runs/run")
    expect(page.locator("#summary")).to_contain_text("failedstep 29sampled every 8overhead 4.9%2 problems")
    for text in ("RuntimeError: out of memory", "raised KeyError", "Corrupt file: tags.json"):
        expect(page.locator("#panel-overview")).to_contain_text(text)
    click_control(page, "2 problems", "link")
    for text in (
        "every 8 steps",
        "4.9% of training time",
        "regardless of the budget",
        "It is frozen.blocks.0.fc1",
        "lr0.5",
        "tags.json",
        "27The metric top",
    ):
        expect(page.locator("#panel-info")).to_contain_text(text)
    assert find_accessibility_violations(page) == []

    click_control(page, "Data", "tab")
    rows = page.locator("#panel-data tbody tr")
    assert rows.count() == 20
    click_control(page, "all rows")
    click_control(page, "Next")
    expect(page.locator(".pagination")).to_contain_text("Rows 201–400")
    select_layer(page, "blocks.0.fc2")
    select_option(page, "Tensor type", "grad")
    page.get_by_label("Conditions").fill("epoch=1, phase=train")
    page.keyboard.press("Enter")
    expect(rows).to_have_count(10)
    assert find_accessibility_violations(page) == []
    with page.expect_download() as download:
        page.get_by_role("link", name="Download CSV").click()
    assert len(download.value.path().read_text(encoding="utf-8-sig").splitlines()) == 11

    page.get_by_label("Tensor name").fill("wieght")
    page.keyboard.press("Enter")
    expect(page.locator(".load-error")).to_contain_text("Did you mean 'weight'")
    assert len(page.errors) == 1  # the 404
    page.errors.clear()


def test_live_run_appends_points_and_keeps_zoom_scroll_and_selection(dashboard, open_page):
    run = write_run(steps=0, status=None)
    page = open_page(f"{dashboard}/runs/run?layer=blocks.0.fc2&range=20:80")
    expect(page.locator("#panel-layer")).to_contain_text("Not sampled yet.")
    append_steps(run.writers[0], range(50))
    get_chart(page, "grad/std")
    scroll_top = page.locator("#panel-layer").evaluate("(panel) => panel.scrollTop")
    with page.expect_response("**/api/layer?*since=*") as delta_response:
        append_steps(run.writers[0], range(50, 55))
    assert delta_response.value.json()["rows"][0]["figures"][0]["data"][0]["x"]["shape"][0] < 10
    expect(page.locator("#progress")).to_have_text("step 54")
    wait_until_idle(page)
    assert get_lines(page, "grad/std")[0]["y"] == pytest.approx(
        open_run("run").stats("blocks.0.fc2", "grad")["std"][19:].tolist()
    )
    assert get_layout(page, "grad/std")["x"]["range"] == [20, 80]
    assert page.locator("#panel-layer").evaluate("(panel) => panel.scrollTop") == scroll_top > 0

    click_control(page, "Overview", "tab")
    with page.expect_response("**/heatmap?*since=*"):
        append_steps(run.writers[0], range(55, 60))
    run.writers[0].close()
    expect(page.locator("#summary")).to_contain_text("finishedstep 59")
    wait_until_idle(page)
    cells = evaluate_plot(page, "heatmap", "(plot) => [...plot.data[0].z[1]]")
    assert cells == pytest.approx(open_run("run").stats("blocks.0.fc2", "output")["std"][20:].tolist())


def test_zooming_difference_heatmap_fetches_every_step(dashboard, open_page):
    for seed, name in enumerate("ab"):
        write_run(name, steps=1000, layers=2, kinds=[("output", "output")], seed=seed)
    page = open_page(f"{dashboard}/compare?run=a&run=b")
    drag_to_zoom(page, "heatmap", 500, 600)
    low, high = map(int, get_url_params(page)["range"].split(":"))
    std_a, std_b = (open_run(name).stats("blocks.0.fc1", "output")["std"] for name in "ab")
    cells = evaluate_plot(page, "heatmap", "(plot) => [...plot.data[0].z[0]]")
    assert cells == pytest.approx((std_b / std_a)[low : high + 1].tolist())
    assert page.evaluate("'scatter3d' in Plotly.PlotSchema.get().traces") is False  # unused, so never loaded


def test_run_list_diagnoses_only_runs_in_viewport(dashboard, open_page):
    for index in range(8):
        write_run(f"run{index}", steps=3, layers=1)
    page = open_page(f"{dashboard}/?sort=name", viewport={"width": 1280, "height": 240})
    first_cell, last_cell = page.locator(".health").first, page.locator(".health").last
    assert (first_cell.inner_text().startswith("no findings"), last_cell.inner_text()) == (True, "…")
    last_cell.scroll_into_view_if_needed()
    expect(last_cell).to_contain_text("no findings")
    # The health column has grown into the other columns' unused width, so the table still fits.
    assert page.locator(".table-container").evaluate("(table) => table.scrollWidth <= table.clientWidth")


def test_run_list_sorts_filters_and_opens_sweep_comparison(dashboard, open_page, logdir):
    page = open_page(dashboard)
    expect(page.locator(".page-message")).to_contain_text(f"reads {logdir}")
    for seed, lr in enumerate([0.1, 0.1, 0.01]):
        layers = ["a", "b"] if seed < 2 else ["a", "b", "c"]
        write_run(f"sweep/{seed}", layers=layers, seed=seed, meta={"config": {"lr": lr, "seed": seed, "width": 64}})
    write_run("other", meta={"config": {"lr": 1, "seed": 0, "width": 64}, "tags": ["old"]}, status="failed")

    names = page.locator(".run-name")
    expect(names).to_have_count(4)
    assert page.locator("th.config").all_inner_texts() == ["lr", "seed"]
    click_control(page, "lr")
    assert names.all_inner_texts()[::3] == ["sweep/2", "other"]
    select_option(page, "Add a scalar column", "min:loss")
    click_control(page, "min loss")
    assert names.all_inner_texts() == sorted(
        names.all_inner_texts(), key=lambda name: open_run(name).scalars().query("name == 'loss'")["value"].min()
    )
    click_control(page, "Remove min loss")
    click_control(page, "name")
    for query, expected_count in (("tag=old", 1), ("failed", 1), ("lr=0.1 seed>0", 1), ("nothing", 0), ("lr<0.5", 3)):
        page.get_by_label("Search runs").fill(query)
        expect(names).to_have_count(expected_count)
    page.get_by_label("Select all matching runs").check()
    page.get_by_role("button", name="Compare 3").click()
    page.wait_for_url("**/compare?run=sweep/0&run=sweep/1&run=sweep/2")
    wait_until_idle(page)

    assert [get_tree_row(page, path).locator(".chip").all_inner_texts() for path in "abc"] == [[], [], ["1/3"]]
    page.get_by_label("sweep/1 is a baseline").check()
    expect(page.get_by_text("sweep/2 divided by the mean of the 2 baselines")).to_be_visible()
    select_option(page, "Metric", "output:std")
    assert get_layout(page, "sweep")["meta"]["title"] == "output std at step 19 by lr"
    select_option(page, "Config key", "seed")
    select_option(page, "Metric", "max:loss")
    assert get_layout(page, "sweep")["meta"]["title"] == "highest loss by seed"
    select_option(page, "Group runs", "lr")
    assert [line["legend"] for line in get_lines(page, "loss")] == ["lr=0.1 (2)", "lr=0.01 (1)"]
    select_option(page, "Group runs", "")
    click_control(page, "side by side")
    assert [line["run"] for line in get_lines(page, "loss/sweep/1")] == ["sweep/1"]
    assert get_layout(page, "loss/sweep/1")["y"]["range"] == get_layout(page, "loss/sweep/2")["y"]["range"]

    click_control(page, "Config", "tab")
    config = page.get_by_role("group", name="Config")
    expect(config).not_to_contain_text("width")
    click_control(page, "show equal values")
    expect(config).to_contain_text("width")
    expect(page.get_by_role("group", name="Layers that differ")).to_contain_text("cabsentabsentLinear")
    assert find_accessibility_violations(page) == []


def test_server_selects_baseline_and_compared_run_when_url_values_are_stale(dashboard, open_page):
    for seed, name in enumerate("abc"):
        write_run(name, steps=5, layers=2, seed=seed)
    page = open_page(f"{dashboard}/compare?run=a&run=b&run=c&baseline=deleted&other=a")
    compared_run = page.get_by_label("Run to compare with the baseline")

    def get_baseline():
        wait_until_idle(page)
        return [name for name in "abc" if page.get_by_label(f"{name} is a baseline").is_checked()]

    assert (get_baseline(), compared_run.input_value()) == (["a"], "b")
    page.get_by_label("b is a baseline").click()
    assert get_baseline() == ["a", "b"]
    page.get_by_label("c is a baseline").click()  # the last run that is not a baseline swaps the sides
    assert (get_baseline(), compared_run.input_value()) == (["c"], "a")
    page.get_by_label("c is a baseline").click()
    assert get_baseline() == ["a", "b"]
