"""release-1.1/ has what that release added to format 1. Every later release must open it, so never regenerate it.

`internals` has attention, a router, a softmax before `cross_entropy`, and a NaN in sample 2 of step 3. `long` has
cell summaries, and a spike at step 777. expected.json has torch's values, in float64.
"""

import json
from pathlib import Path

import pytest

from torchember import open_run
from torchember.analysis.series.grid import get_layer_grid
from torchember.analysis.series.window import Window
from torchember.store.files.segment import Segment

FIXTURE_LOGDIR = Path(__file__).parent / "release-1.1"
EXPECTED = json.loads((FIXTURE_LOGDIR / "expected.json").read_text())


def test_losses_heads_and_experts_match_torch():
    run = open_run("internals", FIXTURE_LOGDIR)
    assert run.scalars("loss", step=range(3))["value"].tolist() == EXPECTED["loss"]
    heads = run.get_attention_stats(step=range(3))
    for column in ("max_logit", "entropy"):
        assert heads[column].tolist() == pytest.approx(EXPECTED[column], rel=1e-5)
    assert run.get_expert_load(step=range(3))["token_count"].tolist() == EXPECTED["token_count"]
    assert run.problems == []


def test_code_checks_and_nan_origin_become_findings():
    findings = {finding.rule: finding for finding in open_run("internals", FIXTURE_LOGDIR).diagnose()}
    assert (findings["loss_input_mismatch"].module, findings["loss_input_mismatch"].step) == ("3", 0)
    assert (findings["non_finite"].step, list(findings["non_finite"].sample_indices)) == (3, [2])


@pytest.mark.parametrize(("x", "column_width", "spike_x"), [("step", 128, 777), ("epoch", 1, 7)])
def test_cell_summaries_contain_the_spike(monkeypatch, x, column_width, spike_x):
    stored = open_run("long", FIXTURE_LOGDIR).stored
    get_layer_grid(stored, "output", "mean", Window(x=x))  # reads and caches the timeline
    monkeypatch.delattr(Segment, "read_row_groups")
    grid = get_layer_grid(stored, "output", "std", Window(x=x), column_width)
    assert grid.x_values.flat[grid.values.argmax()] == spike_x
    assert grid.values.max() == pytest.approx(EXPECTED["std"][x], rel=1e-5)
