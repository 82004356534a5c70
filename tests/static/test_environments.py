"""Tests of the pages with a token, behind a path prefix, with markup in names, on a phone and in a notebook."""

import json
import re

import pytest
from playwright.sync_api import expect
from werkzeug.exceptions import NotFound

from tests.browser import find_accessibility_violations, serve_app, wait_until_idle
from tests.runs import make_scalars_batch, write_run
from tests.static.page_actions import (
    click_by_title,
    click_control,
    get_chart,
    get_layout,
    get_lines,
    get_pixel_position,
    get_url_params,
    select_layer,
)
from torchember import open_run
from torchember.store.catalog import Catalog
from torchember.views.report.page import render_report, write_report
from torchember.webapp import create_app

MARKUP = '</script><img src=x onerror="document.title=1"> <a href="https://example.invalid">%{x} $x$ =SUM(A1) &amp; 层'
MARKUP_LAYER = "<b>a/b [0]&x=#%2F"


def test_token_is_removed_from_url_and_copied_link_restores_view(logdir, open_page):
    write_run("sweep/a b")
    with serve_app(create_app(logdir, token="s3cret")) as url:
        page = open_page(
            f"{url}/runs/sweep/a b?layer=blocks.0.fc2", wait=False, permissions=["clipboard-read", "clipboard-write"]
        )
        expect(page.get_by_role("heading")).to_have_text("Token needed")
        page.errors.clear()  # the 401
        page.get_by_label("Token").fill("s3cret")
        page.keyboard.press("Enter")
        page.locator(".tensor-row").first.wait_for()
        click_control(page, "epoch")
        assert (get_url_params(page), page.evaluate("document.cookie")) == ({"layer": "blocks.0.fc2", "x": "epoch"}, "")

        page.get_by_role("button", name="Copy link").click()
        expect(page.get_by_role("button", name="Copied")).to_be_visible()
        link = page.evaluate("navigator.clipboard.readText()")
        assert link == f"{url}/runs/sweep/a%20b?layer=blocks.0.fc2&x=epoch&token=s3cret"
        teammate_page = open_page(link)
        assert (teammate_page.url, get_lines(teammate_page, "output/std")) == (page.url, get_lines(page, "output/std"))

        teammate_page.evaluate("Object.defineProperty(navigator, 'clipboard', {value: undefined})")  # as on plain HTTP
        click_control(teammate_page, "Copy link")
        expect(teammate_page.get_by_label("Link to this view")).to_have_value(link)
        teammate_page.goto("about:blank")
    expect(page.get_by_role("alert")).to_contain_text("Cannot connect to the server")
    page.goto("about:blank")
    page.errors.clear()  # the failed polling requests


def test_links_work_behind_proxy_that_strips_prefix_without_forwarded_header(logdir, open_page):
    write_run("sweep/a")
    app, prefix = create_app(logdir), "/user/me/proxy/8080"

    def strip_prefix(environ, start_response):
        if not environ["PATH_INFO"].startswith(f"{prefix}/"):
            return NotFound()(environ, start_response)
        return app(environ | {"PATH_INFO": environ["PATH_INFO"].removeprefix(prefix)}, start_response)

    with serve_app(strip_prefix) as url:
        page = open_page(f"{url}{prefix}/")
        page.get_by_role("link", name="sweep/a").click()
        page.wait_for_url(f"{url}{prefix}/runs/sweep/a")
        assert len(get_lines(page, "loss")[0]["x"]) == 20
        page.evaluate("Object.defineProperty(navigator, 'clipboard', {value: undefined})")
        click_control(page, "Copy link")
        expect(page.get_by_label("Link to this view")).to_have_value(page.url)
        click_control(page, "Close")
        page.get_by_role("link", name="torchember").click()
        page.wait_for_url(f"{url}{prefix}/")
        wait_until_idle(page)
        page.goto("about:blank")


def test_markup_in_names_is_displayed_as_text(dashboard, open_page, tmp_path):
    def insert_markup(columns):
        columns.update(
            marks=json.dumps({MARKUP: MARKUP}),
            metrics=json.dumps({MARKUP: 1, "__proto__": 2}),
            phase=MARKUP,
            tname=MARKUP,
        )

    names = ["a #b%2F&c/é=层 [1]", "__proto__"]
    for name in names:
        meta = {"model": MARKUP, "tags": [MARKUP], "config": {MARKUP: MARKUP + name, "constructor": name}}
        run = write_run(
            name,
            layers=[MARKUP_LAYER, "__proto__"],
            labels={"__proto__": MARKUP},
            meta=meta,
            edit=insert_markup,
            hist=True,
            status=None,
        )
        run.writers[0].append(None, make_scalars_batch(name=MARKUP, step=range(3)))
        run.writers[0].close("failed", {"type": MARKUP, "message": MARKUP})

    def check_every_tab(page):
        for tab in page.get_by_role("tab").all_inner_texts():
            click_control(page, tab, "tab")
            assert page.locator(".load-error").all_inner_texts() == [], tab
        assert (
            page.locator('img[src="x"], a[*|href*="example"]:not([href^="?"], [href^="#"], [href^="."])').count() == 0
        )
        assert page.title() != "1"

    page = open_page(dashboard)
    expect(page.locator("tbody .chip").first).to_have_text(MARKUP)
    page.get_by_role("link", name=names[0]).click()
    expect(page.get_by_role("heading", level=1)).to_have_text(names[0])
    wait_until_idle(page)
    assert get_chart(page, "heatmap").locator(".ytick").all_text_contents() == [MARKUP_LAYER, f"…{MARKUP[-29:]}"]
    page.mouse.click(*get_pixel_position(page, "heatmap", 5, y_fraction=0.25))
    wait_until_idle(page)
    assert get_url_params(page)["layer"] == MARKUP_LAYER
    click_by_title(page, "More charts of Output")
    assert {MARKUP, "__proto__"} <= set(page.locator("#panel-layer .title").all_text_contents())
    check_every_tab(page)

    write_report(
        [Catalog().open_run(name) for name in names], path := tmp_path / "report.html", {"layer": [MARKUP_LAYER]}
    )
    report = open_page(path.as_uri())
    assert [line["run"] for line in get_lines(report, "output/std")] == names
    check_every_tab(report)


def test_phone_layout_fits_viewport_and_theme_choice_persists(dashboard, open_page):
    write_run()
    page = open_page(
        f"{dashboard}/runs/run", viewport={"width": 375, "height": 700}, has_touch=True, color_scheme="dark"
    )
    for tab in ("Overview", "Data", "Info", "Layer"):
        click_control(page, tab, "tab")
        assert page.evaluate("document.documentElement.scrollWidth") <= 375, tab
    page.get_by_role("button", name="Layers").tap()
    page.get_by_role("treeitem", name=re.compile("fc2")).first.tap()
    wait_until_idle(page)
    expect(page.get_by_role("tree")).to_be_hidden()
    assert get_chart(page, "output/std").bounding_box()["width"] > 300
    assert find_accessibility_violations(page) == []

    dark_grid_color = get_layout(page, "output/std")["y"]["gridcolor"]
    click_control(page, "Switch between the light and dark themes")
    assert get_layout(page, "output/std")["y"]["gridcolor"] != dark_grid_color
    page.goto(dashboard)
    expect(page.locator("html")).to_have_attribute("data-theme", "light")


def test_run_list_shows_import_command_for_legacy_logs(dashboard, open_page, logdir):
    (legacy_directory := logdir / "log" / "Net_20200101_120000").mkdir(parents=True)
    (legacy_directory / "init-00.log").write_text("[]")
    expect(open_page(dashboard).locator(".notice")).to_contain_text(f"torchember import {logdir}")


def test_notebook_cell_contains_tree_and_charts(open_page, tmp_path):
    write_run(meta={"config": {"note": MARKUP}})
    run = open_run("run")
    cell = tmp_path / "cell.html"
    cell.write_text(f'<meta charset="utf-8">{run._repr_html_()}{run.show()._repr_html_()}', encoding="utf-8")
    page = open_page(cell.as_uri(), wait=False, offline=True)
    expect(page.locator("table")).to_contain_text(f"note={MARKUP[:40]}")
    frame = page.locator("iframe").element_handle().content_frame()
    wait_until_idle(frame)
    frame.get_by_role("treeitem", name=re.compile("fc2")).first.click()
    wait_until_idle(frame)
    assert get_lines(frame, "output/std")[0]["y"] == pytest.approx(run.stats("blocks.0.fc2", "output")["std"].tolist())


def test_report_respects_size_limit_and_reports_omitted_views(open_page, tmp_path):
    run = write_run(steps=300, layers=120, kinds=[("output", "output")])
    html = render_report([run], {"layer": ["blocks.59.fc2"]}, max_bytes=3_400_000, max_layers=100)
    assert len(html.encode()) <= 3_400_000
    (path := tmp_path / "report.html").write_text(html, encoding="utf-8")
    page = open_page(path.as_uri())
    assert len(get_lines(page, "output/std")[0]["x"]) == 300
    select_layer(page, "blocks.0.fc1")
    expect(page.locator("#panel-layer")).to_contain_text("The quantiles and the distribution are not in the exported")
    page.go_back()
    page.locator('[data-path="blocks.59.fc1"]').click()
    expect(page.locator("#panel-layer")).to_contain_text("not in the exported file")
