"""End-to-end tests: train the demo's runs, start `torchember serve`, and navigate the pages in Chromium."""

import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.browser import find_accessibility_violations, wait_until_idle
from tests.static.page_actions import (
    click_control,
    evaluate_plot,
    get_layout,
    get_lines,
    get_tree_paths,
    get_tree_row,
    get_url_params,
    select_layer,
    select_option,
)
from torchember import compare, demo, open_run

DEAD_LAYER = "blocks.2.mlp.act"


@pytest.fixture(scope="module")
def demo_logdir(tmp_path_factory):
    """A log directory with two of the demo's runs, trained with a smaller model and fewer epochs."""
    demo_logdir = tmp_path_factory.mktemp("demo")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(demo, "EPOCHS", 2)
        for name in ("healthy", "dead-relus"):
            demo.train_demo_run(
                name, replace(demo.RUN_CONFIGS[name], blocks=3, batch_size=8), str(demo_logdir), lambda loss: None
            )
    return demo_logdir


@pytest.fixture(scope="module")
def url(demo_logdir):
    command = [sys.executable, "-m", "torchember", "serve", "--logdir", demo_logdir, "--port", "0", "--no-browser"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        yield next(match[0] for line in server.stdout if (match := re.search(r"http://[\d.:]+", line)))
        server.terminate()


def compute_pooled_std(rows):
    mean = np.average(rows["mean"], weights=rows["numel"])
    squared_deviations = (rows["numel"] - 1) * rows["std"] ** 2 + rows["numel"] * (rows["mean"] - mean) ** 2
    return np.sqrt(squared_deviations.sum() / (rows["numel"].sum() - 1))


def test_navigation_from_run_list_to_comparison_is_restored_from_url(url, demo_logdir, open_page):
    stats = {
        name: open_run(f"demo/{name}", demo_logdir).stats("blocks.2.mlp.up", "output")
        for name in ("healthy", "dead-relus")
    }
    page = open_page(url)
    assert find_accessibility_violations(page) == []
    page.get_by_role("link", name="demo/healthy").click()
    page.wait_for_url("**/runs/demo/healthy")
    wait_until_idle(page)

    get_tree_row(page, "blocks").locator(".expander").click()
    assert not any(path.startswith("blocks.") for path in get_tree_paths(page))
    for path in ("blocks", "blocks.2", "blocks.2.mlp"):
        get_tree_row(page, path).locator(".expander").click()
        expect(get_tree_row(page, path)).to_have_attribute("aria-expanded", "true")
    select_layer(page, "blocks.2.mlp.up")
    assert get_url_params(page)["unfold"] == ["blocks.2", "blocks.2.mlp"]

    train_rows = stats["healthy"].query("phase == 'train'")
    for stat in ("mean", "std", "zero_pct"):
        line, validation_line = get_lines(page, f"output/{stat}")
        assert (line["x"], line["y"]) == (
            train_rows["step"].tolist(),
            pytest.approx(train_rows[stat].tolist(), rel=1e-6),
        )
        assert (validation_line["phase"], validation_line["x"]) == ("eval", [50, 100])
    assert page.locator(".tensor-row h3").all_inner_texts() == [
        "Output",
        "Input",
        "Output gradient",
        "Weight",
        "Gradient",
        "Update",
    ]
    assert find_accessibility_violations(page) == []

    click_control(page, "epoch")
    assert get_lines(page, "output/std")[0]["y"] == pytest.approx(
        train_rows.groupby("epoch").apply(compute_pooled_std).tolist(), rel=1e-6
    )

    click_control(page, "Compare")
    page.get_by_role("checkbox", name="demo/dead-relus").check()
    page.get_by_role("button", name="Compare 2 runs").click()
    page.wait_for_url(re.compile("/compare"))
    wait_until_idle(page)
    select_option(page, "Phase", "train")
    compared_lines = get_lines(page, "output/std")
    assert [line["legend"] for line in compared_lines] == [
        "demo/healthy (bias_decay=0.0)",
        "demo/dead-relus (bias_decay=0.04)",
    ]
    for line, rows in zip(compared_lines, stats.values(), strict=True):
        assert line["y"] == pytest.approx(
            rows.query("phase == 'train'").groupby("epoch").apply(compute_pooled_std).tolist(), rel=1e-6
        )

    reopened_page = open_page(page.url)
    assert get_url_params(reopened_page) == {
        "run": ["demo/healthy", "demo/dead-relus"],
        "layer": "blocks.2.mlp.up",
        "x": "epoch",
        "phase": "train",
    }
    assert get_lines(reopened_page, "output/std") == compared_lines
    expect(get_tree_row(reopened_page, "blocks.2.mlp.up")).to_have_attribute("aria-selected", "true")


def test_dead_unit_chart_is_two_clicks_from_run_list(url, open_page):
    page = open_page(url, color_scheme="dark")
    expect(page.locator('tr[data-run="demo/dead-relus"] .health')).to_contain_text(f"dead units in {DEAD_LAYER}")
    expect(page.locator('tr[data-run="demo/healthy"] .health')).to_contain_text("no findings")
    evidence_url = page.locator('tr[data-run="demo/dead-relus"] .health a').get_attribute("href")

    page.get_by_role("link", name="demo/dead-relus").click()
    finding = page.get_by_role("link", name=re.compile(f"{DEAD_LAYER}: .* dead"))
    finding.wait_for()
    wait_until_idle(page)
    expect(get_tree_row(page, "blocks.2").locator(".badge")).to_be_visible()
    expect(get_tree_row(page, "blocks.1").locator(".badge")).to_have_count(0)
    assert find_accessibility_violations(page) == []
    finding.click()
    wait_until_idle(page)

    highlighted_chart = page.locator("#panel-layer .chart.highlighted")
    expect(highlighted_chart).to_have_attribute("data-chart", "output/dead_pct")
    expect(highlighted_chart).to_be_in_viewport(ratio=1)
    expect(highlighted_chart.locator(".selected-x")).to_be_visible()
    assert get_lines(page, "output/dead_pct")[0]["y"][-1] > 0.9
    assert page.url.endswith(evidence_url.removeprefix("."))  # the health column links to the same view


def test_comparison_links_to_first_divergence(url, demo_logdir, open_page):
    page = open_page(f"{url}/compare?run=demo/healthy&run=demo/dead-relus")
    divergence_link = page.get_by_role("group", name="Runs").get_by_role("link", name=re.compile("blocks.2.mlp"))
    divergence_link.wait_for()
    ratios = evaluate_plot(page, "heatmap", "(plot) => plot.data[0].z.map((row) => row.at(-1))")
    assert get_layout(page, "heatmap")["meta"]["modules"][np.argmin(ratios)] in (DEAD_LAYER, "blocks.2.mlp.down")
    expect(page.get_by_role("group", name="Layers that differ most")).to_contain_text("blocks.2.mlp")
    assert find_accessibility_violations(page) == []
    click_control(page, "exact")
    exact_comparison = compare(
        *(open_run(f"demo/{name}", demo_logdir) for name in ("healthy", "dead-relus")), exact=True
    )
    expect(divergence_link).to_contain_text(exact_comparison.first_divergence.message)
    divergence_link.click()
    wait_until_idle(page)
    assert get_url_params(page)["layer"].startswith("blocks.2.mlp")
    assert len(get_lines(page, "output.output/quantiles")) == 2
