"""Tests of the Graph and Profile tabs, on runs recorded with torchEmber."""

import json
import re

import pytest
import torch
from playwright.sync_api import expect
from torch import nn

from tests.browser import find_accessibility_violations, serve_app, wait_until_idle
from tests.static.page_actions import click_control, get_url_params, select_option
from torchember import create_app, open_run, profile, torchEmber

MARKUP_NAME = "<img src=x>&amp;"
INPUT = torch.linspace(-1, 1, 32).view(4, 8)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.act, self.down = nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 8)

    def forward(self, x):
        return self.act(x + self.down(self.act(self.up(x))))


def make_model():
    torch.manual_seed(0)
    model = nn.Sequential()
    model.add_module("stem", nn.Sequential(nn.Sequential(nn.Linear(8, 8)), nn.BatchNorm1d(8)))
    model.add_module("blocks", nn.Sequential(*(Block() for _ in range(10))))
    model.add_module(MARKUP_NAME, nn.Linear(8, 100))
    return model


def train_model(model, steps):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(steps):
        optimizer.zero_grad()
        model(INPUT).square().mean().backward()
        optimizer.step()


@pytest.fixture(scope="module")
def run_logdir(tmp_path_factory):
    """A log directory with one run, in which blocks.6.down outputs NaN at step 3."""
    run_logdir, model = tmp_path_factory.mktemp("runs"), make_model()
    with torchEmber(model, name="sweep/net", logdir=run_logdir) as te:
        for epoch, step_count in enumerate((2, 1)):
            te.mark(epoch=epoch)
            train_model(model, step_count)
        te.mark(phase="valid")
        with torch.no_grad():
            model(2 * INPUT.flip(1).square())
        te.mark(epoch=2, phase="train")
        model.blocks[6].down.bias.data.fill_(torch.nan)
        train_model(model, 1)
    return run_logdir


@pytest.fixture(scope="module")
def url(run_logdir):
    with serve_app(create_app(run_logdir)) as url:
        yield url


def get_graph_node(page, node_id):
    return page.locator(f'.node[data-id="{node_id}"]')


def get_layer_row(page, path):
    return page.locator(f'.costs tr[data-path="{path}"]')


def test_recorded_run_has_same_costs_as_profile_function(run_logdir):
    client, expected = create_app(run_logdir).test_client(), profile(make_model(), INPUT)
    response = client.get("/api/runs/sweep/net/profile").json
    for name in ("params", "macs", "other_ops", "output_bytes"):
        assert response["layers"][0][name] == getattr(expected, name) > 0
    assert response["layers"][0].get("saved_bytes") == expected.saved_bytes
    graph = client.get("/api/runs/sweep/net/graph?depth=3").json
    assert graph["svg"] == expected.graph().to_svg(3)
    assert client.get(f"/api/runs/sweep/net/graph?unless={graph['stamp']}").json == {"unchanged": True}
    for query in ("depth=-1", "depth=x", "&".join(f"open={index}" for index in range(501))):
        assert client.get(f"/api/runs/sweep/net/graph?{query}").status_code == 400


def test_response_names_corrupt_trace_file(logdir):
    model = nn.Linear(8, 1)
    with torchEmber(model, name="run"):
        model(INPUT)
    trace_path = logdir / "run" / "trace.json"
    document = json.loads(trace_path.read_text(encoding="utf-8"))
    document["layers"][0]["macs"] = "many"
    for text in ("{", '{"format": 1}', json.dumps(document)):
        trace_path.write_text(text)
        response = create_app(logdir).test_client().get("/api/runs/run/profile").json
        assert "trace.json" in response.get("reason", response.get("error"))


def test_graph_nodes_expand_collapse_and_select_and_viewport_pans_and_zooms(url, open_page):
    page = open_page(f"{url}/runs/sweep/net?tab=graph&depth=1")
    expect(get_graph_node(page, MARKUP_NAME)).to_contain_text(MARKUP_NAME)
    expect(get_graph_node(page, "blocks").locator(".flow-badge.error")).to_be_visible()

    get_graph_node(page, "blocks").click()
    expect(page.locator("[role=treeitem][aria-selected=true]")).to_have_attribute("data-path", "blocks")
    expect(get_graph_node(page, "blocks.0*")).to_contain_text("Block ×10")
    get_graph_node(page, "blocks.0*").click()
    get_graph_node(page, "blocks.1").press("Enter")
    expect(get_graph_node(page, "blocks.1/add")).to_be_attached()
    expect(get_graph_node(page, "blocks.1.act#2")).to_be_attached()
    page.reload()
    get_graph_node(page, "blocks.1").click()
    expect(get_graph_node(page, "blocks.1/add")).to_have_count(0)

    # Selecting a layer in the tree reveals it, even inside a block that the user collapsed.
    page.get_by_role("searchbox").fill("blocks.1.down")
    page.locator('[role=treeitem][data-path="blocks.1.down"]').click()
    expect(get_graph_node(page, "blocks.1.down")).to_have_class(re.compile("selected"))
    expect(get_graph_node(page, "blocks.1.down")).to_be_in_viewport()
    expect(page.locator(".flow-footer")).to_contain_text("1.02 K MACs")

    svg, viewport = page.locator(".ember-flow"), page.locator(".flow-viewport")
    width = svg.bounding_box()["width"]
    page.get_by_label("Zoom in").click()
    assert svg.bounding_box()["width"] == pytest.approx(1.25 * width, abs=1)
    scroll_top, node_rect = (
        viewport.evaluate("element => element.scrollTop"),
        get_graph_node(page, "blocks.1.down").bounding_box(),
    )
    page.mouse.move(node_rect["x"] + 9, node_rect["y"] + 9)
    page.mouse.down()
    page.mouse.move(node_rect["x"] + 9, node_rect["y"] - 51, steps=3)
    page.mouse.up()
    assert viewport.evaluate("element => element.scrollTop") == pytest.approx(scroll_top + 60, abs=1)
    assert get_url_params(page)["layer"] == "blocks.1.down"

    # The link restores the scale and the scroll position, even with the selected layer out of view.
    zoom = get_url_params(page)["zoom"]
    viewport.evaluate("element => element.scrollBy(0, 900)")
    page.wait_for_function("(zoom) => new URLSearchParams(location.search).get('zoom') !== zoom", arg=zoom)
    expected_rect = svg.bounding_box()
    page.reload()
    wait_until_idle(page)
    assert svg.bounding_box() == pytest.approx(expected_rect, abs=1.5)
    page.get_by_label("Fit the whole graph").click()
    assert svg.bounding_box()["height"] <= viewport.bounding_box()["height"]
    assert find_accessibility_violations(page) == []


def test_graph_nodes_are_colored_by_cost_or_statistic(url, run_logdir, open_page):
    def get_detail(node_id):
        return get_graph_node(page, node_id).locator(".detail")

    page = open_page(f"{url}/runs/sweep/net?tab=graph&depth=1&color=macs&reveal=blocks.6.down")
    expect(get_detail(MARKUP_NAME)).to_have_text("3.2 K")
    expect(get_detail("blocks.0*")).to_have_text("2.05 K ×6")
    fills = [
        get_graph_node(page, node_id).locator("rect").evaluate("rect => getComputedStyle(rect).fill")
        for node_id in (MARKUP_NAME, "stem")
    ]
    assert fills[0] != fills[1]

    page.get_by_label("Color by").select_option("statistic")
    expect(get_detail("blocks.6.down")).to_have_text("NaN or inf")
    legend = page.locator(".flow-legend")
    expect(legend).to_contain_text("The train phase is shown.")
    legend_text = legend.text_content()
    page.get_by_label("Slide to a step").fill("1")
    expect(get_detail("blocks.6.down")).not_to_contain_text("NaN")
    assert legend.text_content() == legend_text
    rows = open_run("sweep/net", run_logdir).stats(ttype="output", step=1).set_index(["module", "call"])
    for node_id, row in {"blocks.6.down": ("blocks.6.down", 0), "blocks.6.act#2": ("blocks.6.act", 1)}.items():
        assert float(get_detail(node_id).text_content()) == pytest.approx(rows["std"][row], rel=1e-3)

    def assert_node_shows(node_id, prefix, expected):
        wait_until_idle(page)
        text = get_detail(node_id).text_content()
        assert text.startswith(prefix)
        assert float(text.removeprefix(prefix).replace("−", "-")) == pytest.approx(expected, rel=1e-3)

    # A collapsed node shows the most extreme value inside it, and an expanded one its own.
    assert_node_shows("blocks.0*", "up to ", rows["std"].filter(regex=r"'blocks\.[0-5]['.]").max())
    assert_node_shows("blocks.6", "", rows["std"]["blocks.6", 0])

    run = open_run("sweep/net", run_logdir)
    page.goto(f"{url}/runs/sweep/net?tab=graph&depth=2&color=statistic&stat=max&x=epoch&epoch=0")
    assert_node_shows("stem.1", "", run.stats("stem.1", "output", epoch=0)["max"].max())
    page.get_by_label("Slide to an epoch").fill("1")
    select_option(page, "Phase", "valid")
    assert_node_shows("stem.1", "", run.stats("stem.1", "output", phase="valid")["max"].item())
    page.goto(f"{url}/runs/sweep/net?tab=graph&depth=2&color=statistic&stat=max&x=batch&batch=3&epoch=1")
    expect(legend).to_contain_text("The valid phase is shown.")
    click_control(page, "epoch")
    select_option(page, "Graph tensor type", "buffer")
    buffers = run.stats("stem.1", "buffer", epoch=1, phase="train").set_index("tname")
    assert_node_shows("stem.1", "", buffers["max"]["running_mean"])


def test_profile_tab_sorts_table_and_selects_layer_from_treemap(url, open_page):
    page = open_page(f"{url}/runs/sweep/net?tab=profile", color_scheme="dark")
    expect(page.locator(".totals")).to_contain_text("23.9 K")  # 4 x (64 + 10 x 512 + 800) MACs
    page.get_by_label("Layers in blocks", exact=True).click()
    page.get_by_role("button", name="MACs", exact=True).click()
    expect(page.locator(".costs tbody a")).to_have_text(["model", "blocks", MARKUP_NAME, "stem", "0", "1"])
    expect(page.locator(".treemap .slice").filter(has_text=MARKUP_NAME)).to_have_count(1)

    page.locator(".treemap .slice").filter(has_text=MARKUP_NAME).click(force=True)
    expect(get_layer_row(page, MARKUP_NAME)).to_have_class("selected")
    page.reload()
    expect(page.locator(".costs tbody a")).to_have_text(["model", "blocks", MARKUP_NAME, "stem", "0", "1"])
    # stem has all its MACs in stem.0, and that in stem.0.0.
    expect(page.locator(".treemap .slice").filter(has_text="stem")).to_have_text([re.compile(r"^stem\.0\.0")])

    click_control(page, "top layers")
    expect(page.locator(".costs tbody tr")).to_have_count(22)
    expect(page.locator(".costs tbody tr").first.locator("td")).to_have_text(
        [f"{MARKUP_NAME}Linear", "3.2 K", "13.4%", "13.4%", "1"]
    )
    click_control(page, "top types")
    expect(page.locator(".costs tbody td")).to_have_text(["Linear", "23.9 K", "100.0%", "100.0%", "22"])
    click_control(page, "tree")

    page.set_viewport_size({"width": 375, "height": 700})
    name_cell = get_layer_row(page, "stem").locator("td").first
    assert page.locator(".costs-card .table-container").evaluate("table => (table.scrollLeft = 9999, table.scrollLeft)")
    assert 0 <= name_cell.bounding_box()["x"] < 30
    page.set_viewport_size({"width": 1280, "height": 800})
    page.get_by_role("button", name="Memory").click()
    expect(get_layer_row(page, "stem")).to_contain_text("352 B")
    wait_until_idle(page)
    assert find_accessibility_violations(page) == []
    page.get_by_role("button", name="Time").click()
    expect(page.locator("#panel-profile")).to_contain_text("te.profile(*inputs)")


def test_compiled_run_explains_missing_trace_until_profiled(logdir, open_page):
    torch.compiler.reset()
    eager_model = nn.Sequential(nn.Linear(8, 2), nn.ReLU())
    eager_model.offset = nn.Parameter(torch.zeros(7))  # the root's own cost in the treemap
    model = torch.compile(eager_model, backend="eager")
    with torchEmber(model, name="run") as te, serve_app(create_app(logdir)) as url:
        train_model(model, 1)
        page = open_page(f"{url}/runs/run?tab=graph")
        expect(page.locator("#panel-graph")).to_contain_text("compiled")
        te.profile(INPUT)
        expect(get_graph_node(page, "0")).to_be_visible()
        page.goto(f"{url}/runs/run?tab=profile&table=ittp")
        expect(get_layer_row(page, "0")).to_contain_text("/s")
        click_control(page, "Parameters")
        expect(page.locator(".treemap .slice").filter(has_text="own cost")).to_have_text("own cost7")
        page.goto("about:blank")
