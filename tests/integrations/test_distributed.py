"""Compares runs of real gloo processes on loopback with a single process that trains on the global batch."""

from importlib.util import find_spec
from pathlib import Path

import pandas as pd
import pytest

from tests.integrations import distributed_job
from tests.record.reference import assert_row_matches
from tests.torchrun import run_ranks
from torchember import list_runs, open_run, torchEmber


@pytest.fixture(scope="module")
def logdirs(tmp_path_factory):
    logdirs = {world_size: tmp_path_factory.mktemp(f"ranks{world_size}") for world_size in (4, 2)}
    process = run_ranks(distributed_job.__file__, logdirs)
    assert "EmberWarning" not in process.stderr, process.stderr
    assert "SIGKILL" in process.stderr, process.stderr[-4000:]  # the job of two ranks ends by killing rank 1
    return logdirs


@pytest.fixture
def reference_run():
    model = distributed_job.build_model()
    with torchEmber(model) as te:
        distributed_job.train_model(model, te=te)
    return te.run


def select_complete_rows(rows):
    return rows[rows.complete] if "complete" in rows else rows


def assert_rows_match(run, reference_run, ttypes):
    """Assert that the complete rows of `run` are exactly the reference rows of `ttypes`.

    Output gradients are compared only if `ttypes` includes them.
    """
    keys = ["step", "module", "ttype", "tname"]
    merged, expected = (
        select_complete_rows(run.stats()).query("ttype != 'output_grad' or ttype in @ttypes"),
        reference_run.stats(ttype=ttypes),
    )
    merged, expected = (rows.astype({"ttype": str}).set_index(keys).sort_index() for rows in (merged, expected))
    assert merged.index.tolist() == expected.index.tolist()
    expected_rows = expected[["numel", "mean", "std", "min", "max", "norm", "cnt_zero"]].to_dict("records")
    for row, expected_row in zip(merged.itertuples(), expected_rows, strict=True):
        is_update = row.Index[2] == "update"
        assert_row_matches(row, expected_row, row.Index, rel=1e-3 if is_update else 1e-5)


def get_unsupported_ttypes(run):
    return {entry["ttype"] for entry in run.stored.state["unobserved"] if entry["reason"] == "unsupported"}


@pytest.mark.parametrize(
    ("world_size", "strategy"), [(2, "ddp"), (2, "fsdp"), (2, "tp"), (4, "ddp"), (4, "fsdp"), (4, "fsdp+tp")]
)
def test_merged_rows_match_single_process(logdirs, reference_run, world_size, strategy):
    (default_name,) = [name for name in list_runs(logdirs[world_size]).name if name.startswith("Sequential_")]
    run = open_run(default_name if strategy == "ddp" else strategy, logdirs[world_size])
    assert_rows_match(run, reference_run, ["input", "output", "output_grad", "weight", "grad", "update"])
    assert "complete" not in run.stats()
    for name in ("loss", "grad_norm"):
        assert run.scalars(name).value.tolist() == pytest.approx(reference_run.scalars(name).value.tolist(), rel=1e-5)
    if strategy == "fsdp":
        assert run.stats("0", "weight", "weight", rank=world_size - 1).numel.tolist() == [{2: 15, 4: 5}[world_size]] * 3


def test_gradients_reduced_after_backward_are_marked_incomplete(logdirs, reference_run):
    run = open_run("manual-all-reduce", logdirs[2])
    assert_rows_match(run, reference_run, ["input", "output", "weight", "update"])
    assert run.scalars("grad_norm").complete.tolist() == [False] * distributed_job.STEP_COUNT


def get_recorded_values(run, name):
    return run.scalars(name).query("step in (0, 2)").value.tolist()


@pytest.mark.parametrize("strategy", ["deferred", "pipeline", "pipeline+fsdp"])
def test_gradients_are_measured_after_late_reduction_and_scaling(logdirs, strategy):
    run = open_run(strategy, logdirs[2])
    expected = get_recorded_values(run, "expected_norm")
    assert get_recorded_values(run, "grad_norm") == pytest.approx(expected, rel=1e-5)
    assert run.stats("0", "grad", "weight").step.tolist() == [0, 2]
    assert set(run.stats("0", "output_grad").step) == {0, 2}
    if strategy == "deferred":
        assert get_recorded_values(run, "grad_norm_clipped") == pytest.approx([distributed_job.MAX_NORM] * 2, rel=1e-3)


def test_norm_without_unreduced_gradients_is_stored_as_lower_bound(logdirs):
    run = open_run("sequence-parallel", logdirs[2])
    bounds, norms = (get_recorded_values(run, name) for name in ("grad_norm_lower_bound", "expected_norm"))
    assert all(0 < bound < norm for bound, norm in zip(bounds, norms, strict=True))
    assert "grad_norm" not in set(run.scalars().query("step in (0, 2)").name)
    assert get_unsupported_ttypes(run) == {"grad"}


def test_fsdp1_flat_parameters_are_reported_as_unsupported(logdirs, reference_run):
    run = open_run("flat-shards", logdirs[2])
    assert_rows_match(run, reference_run, ["input", "output", "output_grad"])
    assert get_unsupported_ttypes(run) == {"weight", "grad", "update"}


@pytest.mark.skipif(not find_spec("deepspeed"), reason="needs deepspeed, which takes a minute to compile")
def test_deepspeed_stages_record_supported_tensor_types(reference_run, tmp_path):
    process = run_ranks(Path(__file__).with_name("deepspeed_job.py"), {2: tmp_path})
    assert (process.returncode, "EmberWarning" in process.stderr) == (0, False), process.stderr
    for stage in range(4):
        run = open_run(f"stage-{stage}", tmp_path)
        assert_rows_match(run, reference_run, ["input", "output", *["weight"] * (stage < 3)])
        assert get_unsupported_ttypes(run) == {"grad", "update", *["weight"] * (stage == 3)}


def test_shard_recorded_by_one_rank_is_marked_incomplete(logdirs):
    rows = open_run("one-rank", logdirs[2]).stats("0", "grad", "weight")
    assert rows.complete.tolist() == [False] * distributed_job.STEP_COUNT


def test_ranks_with_different_budgets_sample_same_steps(logdirs):
    run = open_run("auto", logdirs[2])
    rank0_steps, rank1_steps = (run.stats("", "output", rank=rank).step.tolist() for rank in (0, 1))
    assert rank0_steps == rank1_steps
    assert len(rank0_steps) < rank0_steps[-1]


def test_run_is_readable_after_rank_is_killed(logdirs):
    rows = open_run("killed", logdirs[2]).stats("0", "output")
    assert select_complete_rows(rows).step.tolist() == list(range(distributed_job.STEP_COUNT))


@pytest.mark.parametrize("world_size", [2, 4])
def test_heads_experts_and_channels_equal_those_of_one_process(logdirs, world_size):
    run, expected_run = open_run("internals", logdirs[world_size]), distributed_job.record_internals("expected")
    for method in ("get_attention_stats", "get_expert_load", "get_top_channels"):
        expected = getattr(expected_run, method)()
        assert len(expected)
        pd.testing.assert_frame_equal(getattr(run, method)(), expected, rtol=1e-5)
    columns = ["attn_max_logit", "attn_min_entropy", "expert_max_load", "outlier_ratio"]
    pd.testing.assert_frame_equal(
        run.stats(ttype="output")[columns], expected_run.stats(ttype="output")[columns], rtol=1e-5
    )
    assert run.get_expert_load(rank="each").groupby("rank")["token_count"].sum().iloc[-1] == 6 * (5 // world_size)
