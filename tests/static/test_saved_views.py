"""A view opens the same from its link and from an exported file."""

import pytest
import torch
from playwright.sync_api import expect
from torch import nn

from tests.analysis.injection import scale_std
from tests.browser import find_accessibility_violations, serve_app, wait_until_idle
from tests.runs import write_run
from tests.static.page_actions import (
    click_by_title,
    click_control,
    get_layout,
    get_lines,
    select_layer,
    select_option,
)
from torchember import create_app, torchEmber

TENSOR_KINDS = [("output", "output"), ("grad", "weight")]

# Scrolls each chart into view, because it is drawn only then, and returns what the active tab shows.
_READ_VIEW_SCRIPT = """async () => {
  const panel = document.querySelector(".panel:not([hidden])");
  const waitUntil = async (isDone) => {
    do await new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
    while (!isDone());
  };
  const listAll = (selector, read) => [...panel.querySelectorAll(selector)].map(read);
  const toList = (values) => (values?.map ? Array.from(values, toList) : String(values));
  const readChart = (chart) => ({
    id: chart.dataset.chart,
    traces: chart.querySelector(".plot").data.map(({ x, y, z }) => toList([x, y, z])),
    text: chart.textContent,
  });
  for (const element of panel.querySelectorAll(".card")) {
    element.scrollIntoView();
    await waitUntil(() => true);
    await waitUntil(() => !document.querySelector("[aria-busy]"));
  }
  const charts = [];
  for (const chart of panel.querySelectorAll("[data-chart]")) {
    chart.scrollIntoView();
    await waitUntil(() => chart.querySelector(".main-svg"));
    charts.push(readChart(chart));
  }
  const viewport = panel.querySelector(".flow-viewport");
  const zoom = viewport && [viewport.firstChild.getAttribute("width"), viewport.scrollLeft, viewport.scrollTop];
  return {
    charts,
    errors: [...document.querySelectorAll(".load-error")].map((error) => error.textContent),
    rows: listAll("tbody tr, dd, .finding, .note, .flow-legend, .slice, .legend", (element) => element.textContent),
    nodes: listAll(".node", (node) => [node.textContent, node.getAttribute("style"), [...node.classList].sort()]),
    zoom: zoom?.map(Math.round),
    tree: [...document.querySelectorAll(".tree [data-path]")].map((row) => row.dataset.path),
  };
}"""


def read_view(page):
    wait_until_idle(page)
    return page.evaluate(_READ_VIEW_SCRIPT)


def export_view(page, output_directory):
    with page.expect_download() as download:
        page.get_by_role("button", name="Export").click()
    download.value.save_as(path := output_directory / download.value.suggested_filename)
    return path


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    """A server with two runs of three epochs. Their model calls one activation twice."""
    logdir = tmp_path_factory.mktemp("runs")
    for name, learning_rate in (("sweep/a b", 0.1), ("c", 0.5)):
        torch.manual_seed(0)
        activation = nn.ReLU()
        model = nn.Sequential(nn.Sequential(nn.Linear(4, 8), activation), nn.Linear(8, 2), activation)
        optimizer = torch.optim.SGD(model.parameters(), lr=learning_rate)
        with torchEmber(model, name, logdir=logdir, every=1, config={"lr": learning_rate}) as te:
            for epoch in range(3):
                te.mark(epoch=epoch, phase="train")
                for _ in range(5):
                    optimizer.zero_grad()
                    (model(torch.randn(8, 4)) - 1).square().mean().backward()
                    optimizer.step()
                te.mark(phase="valid")
                with torch.no_grad():
                    model(3 * torch.randn(8, 4))
    with serve_app(create_app(logdir)) as url:
        yield url


def test_exported_run_shows_each_tab_as_the_server_does(url, open_page, tmp_path):
    state = "tab=graph&color=statistic&stat=max&x=epoch&epoch=1&phase=valid&depth=1&zoom=2.5:60:80&q=linear"
    page = open_page(f"{url}/runs/sweep/a b?{state}&layer=0.0&rows=all&only=output&where=epoch=1&top=layers")
    report = open_page(export_view(page, tmp_path).as_uri(), offline=True)
    for tab in ("Graph", "Data", "Overview", "Profile"):
        for each_page in (page, report):
            click_control(each_page, tab, "tab")
        expected = read_view(page)
        assert expected["errors"] == []
        assert read_view(report) == expected, tab

    # The file also has the other depths and phases of the graph.
    for each_page in (page, report):
        click_control(each_page, "Graph", "tab")
        for label, value in (("Depth", "2"), ("Phase", "train")):
            select_option(each_page, label, value)
    expected_nodes = read_view(page)["nodes"]
    assert sum("colored" in class_names for _, _, class_names in expected_nodes) == 5
    assert read_view(report)["nodes"] == expected_nodes


def test_exported_comparison_shows_its_view_as_the_server_does(url, open_page, tmp_path):
    page = open_page(f"{url}/compare?run=sweep/a b&run=c&step=7&range=3:12&kind=grad&stat=norm&baseline=c&group=lr")
    report = open_page(export_view(page, tmp_path).as_uri(), offline=True)
    expected = read_view(page)
    assert expected["errors"] == []
    assert len(expected["charts"]) > 3
    assert read_view(report) == expected


def test_exported_report_has_other_layers_axes_and_statistics(dashboard, open_page, tmp_path):
    write_run("sweep/run", steps=100, kinds=TENSOR_KINDS, steps_per_epoch=50, edit=scale_std("output", 20, 1e4))
    page = open_page(f"{dashboard}/runs/sweep/run?layer=blocks.1.fc1&pin=blocks.0.fc2&range=10:60&smooth=0.5&step=40")
    path = export_view(page, tmp_path)
    assert path.name == "sweep-run.html"

    report = open_page(path.as_uri(), offline=True)
    assert get_lines(report, "output/std") == get_lines(page, "output/std")
    assert get_layout(report, "output/std")["x"]["range"] == [10, 60]
    expect(report.locator("#panel-layer .finding")).to_contain_text("blocks.1.fc1")
    click_by_title(report, "Reset zoom")
    select_layer(report, "blocks.0.fc2")
    assert len(get_lines(report, "output/std")[0]["x"]) == 100
    click_control(report, "epoch")
    assert get_lines(report, "output/std")[0]["x"] == [0, 1]
    expect(report.get_by_role("button", name="time")).to_be_disabled()
    report.go_back()
    for tab in report.get_by_role("tab").all_inner_texts():
        click_control(report, tab, "tab")
        assert report.locator(".load-error").all_inner_texts() == [], tab
    click_control(report, "Overview", "tab")
    select_option(report, "Heatmap tensor type", "grad")
    assert get_layout(report, "heatmap")["meta"]["title"] == "gradient std"
    assert find_accessibility_violations(report) == []
