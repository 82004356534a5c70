"""A statistic that is declared only in the registry reaches every interface."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.schema.new_statistic_job import STEP_COUNT, STEPS_PER_EPOCH, build_model, make_batch
from tests.torchrun import run_ranks
from torchember.schema.statistics import Statistic, register_statistic

ROOT = Path(__file__).parents[2]
FORMAT_1_DIRECTORY = ROOT / "tests/store/format-1"


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    script = Path(__file__).with_name("new_statistic_job.py")
    process = run_ranks(script, {2: tmp_path_factory.mktemp("runs")}, FORMAT_1_DIRECTORY)
    assert process.returncode == 0, process.stderr[-4000:]
    return json.loads(process.stdout.splitlines()[-1])


def compute_expected_values(ranks):
    model = build_model().double()
    batches = [torch.cat([make_batch(step, rank) for rank in ranks]) for step in range(STEP_COUNT)]
    return np.array([model(batch.double()).abs().mean().item() for batch in batches])


def test_new_statistic_is_in_run_stats_for_its_ttypes(results):
    assert results["rank_1"] == pytest.approx(compute_expected_values([1]), rel=1e-5)
    assert results["weight"] == pytest.approx([build_model()[0].weight.abs().mean().item()] * STEP_COUNT, rel=1e-5)
    assert "abs_mean" not in results["input_columns"]


def test_new_statistic_is_merged_across_ranks(results):
    assert results["merged"] == pytest.approx(compute_expected_values([0, 1]), rel=1e-5)


def test_new_statistic_is_pooled_by_epoch_in_http_api(results):
    expected = compute_expected_values([0, 1]).reshape(-1, STEPS_PER_EPOCH).mean(axis=1)
    assert results["by_epoch"] == pytest.approx(expected, rel=1e-5)


def test_new_statistic_is_offered_and_charted_by_dashboard(results):
    assert {ttype for ttype, names in results["available"].items() if "abs_mean" in names} == {"output", "weight"}
    assert "mean magnitude" in results["layer_charts"]


def test_format_1_run_opens_with_new_statistic_registered(results):
    expected = json.loads((FORMAT_1_DIRECTORY / "expected.json").read_text())
    assert results["format_1_std"] == pytest.approx(expected["std"], rel=1e-5)
    assert "abs_mean" not in results["format_1_columns"]
    assert results["format_1_status"] == 200


def test_duplicate_name_is_rejected():
    with pytest.raises(ValueError, match="'std' is already registered"):
        register_statistic(Statistic(name="std", label="std"))
