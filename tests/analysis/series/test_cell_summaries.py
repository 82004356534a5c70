"""A heatmap that is drawn from the segments' cell summaries, against pandas and against the rows."""

import json
from dataclasses import replace

import duckdb
import numpy as np
import pyarrow.parquet as pq
import pytest

from tests.runs import append_steps, make_stats_batch, write_run
from torchember.analysis.series import cells
from torchember.analysis.series import grid as grid_module
from torchember.analysis.series.grid import get_layer_grid
from torchember.analysis.series.window import Window
from torchember.schema.arrays import to_arrow
from torchember.schema.statistics import STATISTICS
from torchember.store.catalog import Catalog
from torchember.store.files import cell_summary
from torchember.store.read.stored_run import StoredRun
from torchember.store.write import sealing
from torchember.store.write.appender import CompactionPolicy
from torchember.store.write.run_writer import RunWriter

STEP_COUNT, SPIKE_STEP, NAN_STEP = 6000, 2777, 4001
OPTIONS = {"layers": 4, "kinds": [("output", "output"), ("grad", "weight")]}
POLICY = CompactionPolicy(max_journal_frames=1, fan_in=3)
WINDOW = Window(points=60)


def inject_anomalies(columns):
    is_target = (columns["module"] == "blocks.1.fc1") & (columns["ttype"] == "output")
    columns["std"][is_target & (columns["step"] == SPIKE_STEP)] *= 50
    columns["cnt_nan"][is_target & (columns["step"] == NAN_STEP)] = 1
    columns["batch"] = np.arange(len(columns["step"])) // 8 + columns["step"][0] * 4


def write_long_run(steps):
    return write_run(steps=steps, steps_per_append=1001, policy=POLICY, edit=inject_anomalies, **OPTIONS)


def assert_cells_are_extremes(run, stat, window=WINDOW):
    """Check that each cell is the minimum or maximum of its column, at its own step."""
    grid = get_layer_grid(run, "output", stat, window)
    for row, series in enumerate(grid.series):
        values = run.read_stats([series.module], "output", columns=["step", stat]).to_pandas().set_index("step")[stat]
        values = values[(values.index >= window.lo) & (values.index <= window.hi)]
        for column, cell in values.groupby(np.searchsorted(grid.edges, values.index) - 1):
            assert grid.values[row, column] in (cell.min(), cell.max())
            assert grid.non_finite[row, column] or cell[grid.x_values[row, column]] == grid.values[row, column]
    return grid


@pytest.fixture
def read_row_counts(monkeypatch):
    """The number of rows, cells and open points that each of the heatmap's reads returned."""
    row_counts, read_summarized_stats = [], StoredRun.read_summarized_stats

    def read_and_count(*args, **kwargs):
        result = read_summarized_stats(*args, **kwargs)
        row_counts.append(len(result.rows) + sum(len(entries.x) for entries in (*result.cells, *result.open_points)))
        return result

    monkeypatch.setattr(StoredRun, "read_summarized_stats", read_and_count)
    return row_counts


@pytest.mark.parametrize("stride", [1, 16])
def test_heatmap_reads_few_rows_and_shows_exact_extremes(stride, read_row_counts):
    run = write_long_run(np.arange(STEP_COUNT) * stride)
    for stat in ("mean", "norm", "max") if stride == 1 else ("std", "zero_pct"):
        read_row_counts.clear()
        assert_cells_are_extremes(run, stat)
        assert 0 < sum(read_row_counts) < 4 * STEP_COUNT / 50


@pytest.mark.parametrize("window", [WINDOW, Window(lo=333, hi=5432, points=60)])
def test_one_step_spike_and_nan_are_shown(window):
    grid = assert_cells_are_extremes(write_long_run(STEP_COUNT), "std", window)
    assert grid.x_values.flat[grid.values.argmax()] == SPIKE_STEP
    assert grid.x_values[grid.non_finite].tolist() == [NAN_STEP]


def test_accumulated_steps_are_pooled_whole_across_segments(read_row_counts):
    run = write_long_run(np.arange(STEP_COUNT // 3).repeat(3))  # an append ends within a step
    grid = get_layer_grid(run, "output", "mean", WINDOW)
    assert sum(read_row_counts) < 4 * STEP_COUNT / 10
    for row, series in enumerate(grid.series):
        rows = run.read_stats([series.module], "output", columns=["step", "mean"]).to_pandas()
        step_means = rows.groupby("step")["mean"].mean()
        is_finite = ~grid.non_finite[row]
        assert grid.values[row][is_finite] == pytest.approx(step_means[grid.x_values[row][is_finite]].to_numpy())


def test_superseded_spike_is_not_shown():
    write_long_run(STEP_COUNT)
    writer = RunWriter.resume(None, "run", {})
    writer.seek_to_step(SPIKE_STEP - 5)
    append_steps(writer, range(SPIKE_STEP - 5, STEP_COUNT), seed=1, **OPTIONS)
    writer.close()
    assert assert_cells_are_extremes(Catalog().open_run("run"), "std").values.max() < 10


def test_other_parquet_readers_ignore_cell_summaries(logdir):
    write_long_run(STEP_COUNT)
    query = "select count(*), max(step) from read_parquet(?)"
    assert duckdb.execute(query, [f"{logdir}/run/stats/*.parquet"]).fetchone() == (8 * STEP_COUNT, STEP_COUNT - 1)


def test_columns_of_a_large_run_are_widened_to_the_buckets(monkeypatch, read_row_counts):
    monkeypatch.setattr(grid_module, "_MAX_DECODED_ROWS", STEP_COUNT)
    grid = assert_cells_are_extremes(write_long_run(STEP_COUNT), "std", Window())
    assert (grid.column_width, sum(read_row_counts) < STEP_COUNT / 10) == (128, True)


def test_corrupt_summary_is_replaced_by_the_rows(logdir):
    expected = get_layer_grid(write_long_run(STEP_COUNT), "output", "std", WINDOW)
    for path in (logdir / "run" / "stats").iterdir():
        index = json.loads(pq.read_metadata(path).metadata[b"torchember"])
        data = bytearray(path.read_bytes())
        data[index["summaries"]["step"]["chunks"]["output"]["std"][0]] ^= 1
        path.write_bytes(data)
    assert_grids_match(get_layer_grid(Catalog().open_run("run"), "output", "std", WINDOW), expected)


def assert_grids_match(actual, expected):
    for name in ("edges", "x_values", "non_finite"):
        np.testing.assert_array_equal(getattr(actual, name), getattr(expected, name))
    np.testing.assert_allclose(actual.values, expected.values, rtol=1e-9)


def append_random_steps(writer, rng, steps, first_batch, batches_per_step, get_epochs):
    """Append training and validation rows of three series, in appends that end anywhere. Return the next batch."""
    is_validated = steps % 97 == 0
    batch_steps = steps.repeat(batches_per_step + 5 * is_validated)
    is_validation = (batch_steps % 97 == 0) & (
        np.arange(len(batch_steps)) - np.searchsorted(batch_steps, batch_steps) < 5
    )
    rows = np.arange(3 * len(batch_steps))
    rows = rows[(rows % 3 < 2) | (rng.random(len(rows)) < 0.7)]
    for chunk in np.split(rows, np.sort(rng.choice(len(rows) - 1, len(rows) // 2500, replace=False)) + 1):
        batches, count = chunk // 3, len(chunk)
        epochs = get_epochs(batch_steps[batches])
        batch = make_stats_batch(
            module=np.array(["a", "b", "c"])[chunk % 3].tolist(),
            step=batch_steps[batches],
            batch=first_batch + batches,
            epoch=to_arrow(epochs, valid=epochs >= 0),
            phase=np.where(is_validation[batches], "valid", "train").tolist(),
            numel=rng.integers(1000, 2000, count),
            mean=rng.normal(size=count),
            std=np.where(rng.random(count) < 0.002, np.inf, rng.lognormal(size=count)),
            min=-rng.lognormal(size=count),
            max=rng.lognormal(size=count),
            cnt_zero=rng.integers(1000, size=count),
            cnt_nan=(rng.random(count) < 0.002).astype(int),
            skipped=rng.random(count) < 0.3,
            dead_pct=to_arrow(rng.random(count, np.float32), valid=rng.random(count) < 0.5),
            attn_max_logit=to_arrow(rng.random(count, np.float32), valid=rng.random(count) < 0.1),
        )
        writer.append(batch, None)
    return first_batch + len(batch_steps)


@pytest.mark.parametrize(
    ("seed", "batches_per_step", "steps_per_epoch", "resume"),
    [(0, 1, 10, None), (1, 3, 300, "rewind"), (2, 1, 7, "restart epochs"), (3, 2, 40, "after release 1.0")],
)
def test_grids_equal_those_from_the_rows(monkeypatch, read_row_counts, seed, batches_per_step, steps_per_epoch, resume):
    rng, step_count = np.random.default_rng(seed), 6000 // batches_per_step
    monkeypatch.setattr(sealing, "_choose_row_group_size", lambda _: 2000)
    writer = RunWriter.create(None, "run", {})
    writer.policy = POLICY
    with monkeypatch.context() as patch:
        if resume == "after release 1.0":
            patch.setattr(cell_summary, "create_builders", lambda *_: [])
        arguments = batches_per_step, lambda steps: (steps - 50) // steps_per_epoch
        next_batch = append_random_steps(writer, rng, np.arange(step_count), 0, *arguments)
        if resume:
            writer.close()
    if resume:
        writer, first_step = (
            RunWriter.resume(None, "run", {}),
            step_count * 3 // 4 if resume == "rewind" else step_count,
        )
        writer.policy = POLICY
        writer.seek_to_step(first_step)
        if resume == "restart epochs":
            arguments = batches_per_step, lambda steps: (steps - first_step) // steps_per_epoch + step_count // 10
        append_random_steps(writer, rng, first_step + np.arange(step_count), next_batch, *arguments)
    run, reference_run = Catalog().open_run("run"), Catalog().open_run("run")  # the last journal is not sealed

    summarized_axes = set()
    for stat in ("std", *sorted(STATISTICS.keys() - {"std", "update_ratio"})[seed::4]):
        for x, steps_per_x in (("step", 1), ("epoch", steps_per_epoch)):
            window = Window(x=x, phase="train" if stat == "std" or rng.random() < 0.6 else "valid")
            if stat != "std" and rng.random() < 0.4:
                lo, hi = rng.uniform(0, step_count / steps_per_x, 2).cumsum()
                window = replace(window, lo=lo, hi=hi)
            column_width = 1 << (256 // steps_per_x).bit_length()
            read_row_counts.clear()
            actual = get_layer_grid(run, "output", stat, window, column_width)
            with monkeypatch.context() as patch:
                patch.setattr(cells.CellSpec, "build_cell_query", lambda *_: None)
                assert_grids_match(actual, get_layer_grid(reference_run, "output", stat, window, column_width))
            if window.lo < 0 and read_row_counts[-1] < 0.8 * len(run.read_stats(columns=["step"])):
                summarized_axes.add(x)
    assert summarized_axes == {"step", "epoch"}
