"""What the charts say about a value, in Chromium: its step, phase and sample size, and the zoom that it is shown in."""

import re

import numpy as np
import pytest
import torch
from playwright.sync_api import expect
from torch import nn

from tests.browser import serve_app, wait_until_idle
from tests.runs import append_steps, write_run
from tests.static.page_actions import (
    drag_to_zoom,
    evaluate_plot,
    get_chart,
    get_layout,
    get_lines,
    get_pixel_position,
    get_url_params,
    select_option,
)
from torchember import open_run, torchEmber
from torchember.webapp import create_app

NAN_STEP = 205
LOUD_BLOCK = 2

_READ_CAPTION_SCRIPT = """(chart) => [...chart.querySelectorAll(".value")].map((value) => [
  value.title.split(" ")[0],
  (value.closest(".other-position") ?? chart).querySelector(":scope > .position, figcaption > .position").textContent,
  value.querySelector("b").textContent,
])"""


class Block(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.scale, self.fc, self.act = scale, nn.Linear(4, 4), nn.Tanh()

    def forward(self, x):
        return (x + self.act(self.fc(x))) * self.scale


def record_run(name, logdir, step_count, every):
    """Train in epochs of 60 steps and 3 validation batches. A block's output is NaN in the batch of `NAN_STEP`."""
    torch.manual_seed(0)
    model = nn.Sequential(*(Block({LOUD_BLOCK: 10, LOUD_BLOCK + 1: 0.1}.get(index, 1)) for index in range(4)))
    # A user's hook keeps the blocks' hooks attached between samples. Otherwise that depends on the machine's speed.
    model[0].act.register_forward_hook(lambda module, inputs, output: None)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    with torchEmber(model, name, logdir=logdir, every=every, ttypes=["output"]) as te:
        te.set_metric("out")(lambda tensor: None if model.training else {"spread": 1.0, "pair": [1, np.inf]})
        for step in range(step_count):
            te.mark(epoch=step // 60)
            model[1].scale = np.nan if step == NAN_STEP else 1
            loss = model.train()(torch.randn(8, 4)).square().mean()
            optimizer.zero_grad()
            if step != NAN_STEP:
                loss.backward()
            optimizer.step()
            for _ in range(3 if step % 60 == 59 else 0):
                with torch.no_grad():
                    model.eval()(torch.randn(8, 4))
    return open_run(logdir / name)


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """The URL of a server, and its runs by name. The lines of "unsampled" are downsampled on a narrow page."""
    logdir = tmp_path_factory.mktemp("runs")
    runs = {"sampled": record_run("sampled", logdir, 240, 7), "unsampled": record_run("unsampled", logdir, 360, 1)}
    with torchEmber(model := nn.Sequential(Block(1)), "no-epochs", logdir=logdir):
        model(torch.randn(8, 4))
    with serve_app(create_app(logdir)) as url:
        yield url, runs


def read_caption(page, chart_id):
    """Return the phase, x value and text of each value in a chart's caption."""
    values = get_chart(page, chart_id).evaluate(_READ_CAPTION_SCRIPT)
    return [(phase, int(re.sub(r"\D", "", position)), text) for phase, position, text in values]


def set_url_params(page, params):
    script = "(query) => { history.pushState(null, '', `?${query}`); dispatchEvent(new Event('popstate')); }"
    page.evaluate(script, "&".join(f"{key}={value}" for key, value in params.items() if value is not None))
    wait_until_idle(page)


@pytest.mark.parametrize("name", ["sampled", "unsampled"])
def test_every_caption_equals_stored_rows_at_the_x_value_that_it_names(recorded, open_page, name):
    url, runs = recorded
    rng, layer = np.random.default_rng(0), "3.fc"
    stats = runs[name].stats(layer, "output")
    page = open_page(f"{url}/runs/{name}?layer={layer}", viewport={"width": 700, "height": 900})
    assert (len(get_lines(page, "output/mean")[0]["x"]) < 0.9 * stats["step"].nunique()) == (name == "unsampled")
    cases = [("step", NAN_STEP, None, None), ("step", NAN_STEP + 1, None, None), ("batch", 61, None, None)]
    for x in rng.choice(["step", "batch", "epoch"], 7, p=[0.4, 0.4, 0.2]):
        selected, low, high = rng.integers(stats[x].max() + 1), *np.sort(rng.choice(stats[x].max() + 1, 2, False))
        cases.append((x, selected, rng.choice([None, "train", "eval"]), rng.choice([None, f"{low}:{high}"])))

    def check_caption(x, stat):
        caption = read_caption(page, f"output/{stat}")
        for phase, x_value, text in caption:
            rows = stats[(stats["phase"] == phase) & (stats[x] == x_value)]
            assert len(rows)
            if text == "NaN":
                assert (rows["cnt_nan"] == rows["numel"]).all()
                continue
            mean = rows["mean"].mean()  # every batch has the same size
            rows = rows.dropna(subset="mean")
            m2 = (rows["std"] ** 2 * (rows["numel"] - 1) + rows["numel"] * (rows["mean"] - mean) ** 2).sum()
            expected = mean if stat == "mean" else np.sqrt(m2 / (rows["numel"].sum() - 1))
            assert float(text.replace("−", "-")) == pytest.approx(expected, rel=5e-3 if "e" in text else 5e-4)
        return {(phase, x_value) for phase, x_value, _ in caption}

    for x, selected, phase, zoom in cases:
        set_url_params(page, {"layer": layer, "x": x, x: selected, "phase": phase, "range": zoom})
        low, high = get_layout(page, "output/mean")["x"]["range"]
        phases = set(stats["phase"][(stats[x] == selected) & (low <= selected <= high)]) & {
            phase or "train",
            phase or "eval",
        }
        for stat in ("mean", "std"):
            assert check_caption(x, stat) >= {(name, selected) for name in phases}, (x, selected, phase, zoom)
        page.mouse.move(*get_pixel_position(page, "output/mean", rng.uniform(low, high)))
        assert check_caption(x, "std") or zoom
        page.mouse.move(0, 0)


def test_overview_names_the_shown_step_and_includes_blocks_and_validation_metrics(recorded, open_page):
    url, runs = recorded
    page = open_page(f"{url}/runs/sampled", viewport={"width": 1280, "height": 1400})
    page.get_by_label("Selected step").fill("72")
    page.keyboard.press("Enter")
    expect(page.locator(".displayed-x")).to_have_text("showing step 70, the nearest available")
    wait_until_idle(page)
    stds = runs["sampled"].stats(ttype="output", step=70).set_index("module")["std"]
    [line] = get_lines(page, "depth/blocks")
    assert (line["y"], np.argmax(line["y"])) == (pytest.approx(stds[list("0123")].tolist()), LOUD_BLOCK)

    labels = get_layout(page, "heatmap")["meta"]["labels"]
    assert labels[:6] == ["0.fc", "0.act", "0", "1.fc", "1.act", "1"]
    get_trace = "(plot, role) => [...plot.data.findLast((trace) => trace.meta?.role === role).x]"
    assert np.array(evaluate_plot(page, "heatmap", get_trace, "recorded")[:3]) == pytest.approx([0, 7, 14], abs=1)
    set_url_params(page, {"range": f"{NAN_STEP - 5}:{NAN_STEP + 5}"})
    for label, text in (("0.fc", "not recorded"), ("1", "NaN or inf"), ("3.act", "not recorded")):
        page.mouse.move(*get_pixel_position(page, "heatmap", NAN_STEP, (labels.index(label) + 0.5) / len(labels)))
        expect(page.locator(".tooltip")).to_have_text(f"step {NAN_STEP}{label}{text}")
    page.mouse.dblclick(*get_pixel_position(page, "heatmap", NAN_STEP))
    wait_until_idle(page)
    assert get_url_params(page) == {}

    select_option(page, "Heatmap statistic", "spread")
    expect(page.locator("#panel-overview")).to_contain_text("The eval phase is shown.")
    set_url_params(page, {"x": "epoch", "epoch": 1})
    page.mouse.move(*get_pixel_position(page, "heatmap", 1))
    expect(page.locator(".tooltip")).to_contain_text("9 of 60 batches")


def test_layer_charts_show_sample_sizes_legends_and_non_finite_metrics(recorded, open_page):
    url, _ = recorded
    page = open_page(f"{url}/runs/sampled?layer=0.fc&x=epoch&epoch=1&more=output")
    expect(get_chart(page, "output/std").locator(".value").first).to_have_text(re.compile(r"±.*\(9 of 60 batches\)"))
    chart = get_chart(page, "output/pair[0]")
    expect(chart.locator(".legend")).to_have_text("[0][1]")
    assert chart.locator(".value b").all_inner_texts() == ["1", "inf"]

    set_url_params(page, {"layer": "0"})
    chart = get_chart(page, "output/mean")
    frame_box, boxes = (
        chart.locator(".frame").bounding_box(),
        [value.bounding_box() for value in chart.locator(".value").all()],
    )
    assert (len(boxes), chart.locator(".value .dotted").count()) == (3, 0)  # the training lines, not the later eval
    assert all(box["x"] + box["width"] <= frame_box["x"] + frame_box["width"] for box in boxes)
    assert all(box["y"] + box["height"] <= frame_box["y"] + 1 for box in boxes)
    phase_entry = page.locator('[data-row-id="output"]').get_by_role("button", name="eval")
    expect(phase_entry.locator(".dotted")).to_have_count(1)
    phase_entry.click()
    wait_until_idle(page)
    assert {line["phase"] for line in get_lines(page, "output/mean")} == {"train"}

    page.goto(f"{url}/compare?run=no-epochs&run=sampled&x=epoch")
    expect(page.get_by_text("because no epochs were marked: no-epochs.")).to_have_count(3)
    assert get_lines(page, "depth/blocks")[1]["y"]


def test_keyboard_zooms_and_a_zoom_that_reaches_the_newest_step_follows_it(dashboard, open_page):
    run = write_run(steps=101, layers=1, kinds=[("output", "output")], status=None)
    page = open_page(f"{dashboard}/runs/run?layer=blocks.0.fc1")
    frame = get_chart(page, "output/std").locator(".frame")
    for key, expected in (
        ("+", {"range": "25:75"}),
        ("ArrowRight", {"range": "25:75", "step": "25"}),
        ("ArrowRight", {"range": "25:75", "step": "26"}),
        ("Shift+ArrowLeft", {"range": "13:63", "step": "26"}),
        ("-", {"step": "26"}),
        ("+", {"range": "1:51", "step": "26"}),
        ("0", {"step": "26"}),
    ):
        frame.press(key)
        wait_until_idle(page)
        assert get_url_params(page) == {"layer": "blocks.0.fc1", **expected}

    drag_to_zoom(page, "output/std", 60.5, 100.5)
    assert get_url_params(page)["range"] == "60:"
    append_steps(run.writers[0], range(101, 120), 1, kinds=[("output", "output")])
    page.wait_for_function(
        "() => document.querySelector('[data-chart=\"output/std\"] .plot').layout.xaxis.range[1] > 100"
    )
    assert get_layout(page, "output/std")["x"]["range"] == [60, 119]
