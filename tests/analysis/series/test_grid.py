"""The heatmap grid is the same whether it is read at once, in tiles, or incrementally while the run grows."""

import dataclasses

import numpy as np
import pytest

from tests.runs import append_steps, make_stats_batch, write_run
from torchember.analysis.series import cells
from torchember.analysis.series.grid import get_layer_grid
from torchember.analysis.series.timeline import get_timeline
from torchember.analysis.series.window import AXES, Window
from torchember.store.catalog import Catalog
from torchember.store.read.stored_run import StoredRun
from torchember.store.write.appender import CompactionPolicy
from torchember.store.write.run_writer import RunWriter

OUTPUTS_ONLY = {"layers": 3, "kinds": [("output", "output")]}


def inject_nan_counts(columns):
    columns["cnt_nan"] = (columns["std"] * 1e6 % 40 < 1).astype(int)


def assert_grids_match_new_reader(run, windows):
    run.refresh()
    for window in windows:
        grids = (get_layer_grid(reader, "output", "std", window) for reader in (run, Catalog().open_run("run")))
        np.testing.assert_equal(*map(dataclasses.asdict, grids))


def test_cell_holds_its_minimum_or_maximum_for_any_tile_size(monkeypatch):
    run = write_run(steps=[*range(50), *range(64, 900, 8)], edit=inject_nan_counts, **OUTPUTS_ONLY)
    window = Window(lo=7, hi=801, points=60)
    grid = get_layer_grid(run, "output", "std", window)
    for row, series in enumerate(grid.series):
        stats = run.read_stats([series.module], steps=(7, 801)).to_pandas()
        for column, cell in stats.groupby(np.searchsorted(grid.edges, stats["step"]) - 1):
            assert grid.values[row, column] in (cell["std"].min(), cell["std"].max())
            assert grid.non_finite[row, column] == cell["cnt_nan"].any()
            is_shown = cell["cnt_nan"] > 0 if cell["cnt_nan"].any() else cell["std"] == grid.values[row, column]
            assert grid.x_values[row, column] == cell["step"][is_shown].iloc[0]
    windows = [window, *(Window(x=x, points=60) for x in AXES)]
    assert_grids_match_new_reader(run, windows)
    monkeypatch.setattr(cells, "_RUN_ROWS_PER_TILE_RANGE", 150)
    monkeypatch.setattr(cells, "_TILE_ROWS", 60)
    assert_grids_match_new_reader(run, windows)


@pytest.mark.parametrize("x", AXES)
def test_live_grid_updates_after_new_rows_lagging_rank_and_resume(x):
    options = {"ranks": 2, "edit": inject_nan_counts, **OUTPUTS_ONLY}
    policy = CompactionPolicy(max_journal_frames=1, fan_in=3)
    run = write_run(steps=200, steps_per_append=50, status=None, policy=policy, **options)
    windows = [Window(x=x, points=90)]
    assert_grids_match_new_reader(run, windows)
    for rank, steps in ((0, range(200, 204)), (0, range(204, 208)), (1, range(200, 207)), (1, [207, 207])):
        append_steps(run.writers[rank], steps, **options)
        assert_grids_match_new_reader(run, windows)
    writer = RunWriter.resume(None, "run", {})
    writer.seek_to_step(150)
    append_steps(writer, range(150, 208), seed=1, **OUTPUTS_ONLY)
    assert_grids_match_new_reader(run, windows)


def test_live_grid_reads_only_newest_columns(monkeypatch):
    policy = CompactionPolicy(max_journal_frames=1, fan_in=100)
    run = write_run(steps=1000, steps_per_append=50, status=None, policy=policy, **OUTPUTS_ONLY)
    get_layer_grid(run, "output", "std", Window())
    append_steps(run.writers[0], [1000], **OUTPUTS_ONLY)
    run.refresh()
    row_counts, read_summarized_stats = [], StoredRun.read_summarized_stats

    def read_and_count(*args, **kwargs):
        result = read_summarized_stats(*args, **kwargs)
        row_counts.append(len(result.rows))
        return result

    monkeypatch.setattr(StoredRun, "read_summarized_stats", read_and_count)
    assert get_layer_grid(run, "output", "std", Window()).x_values.max() == 1000
    assert 0 < sum(row_counts) < 3 * 60


def test_grid_shows_models_that_train_sequentially():
    writer = RunWriter.create(None, "run", {})
    writer.append(make_stats_batch(module=["decoder.fc"] * 5 + ["encoder.fc"] * 5, step=range(10)), None)
    writer.close()
    run = Catalog().open_run("run")
    assert np.isfinite(get_layer_grid(run, "output", "std", Window()).values).sum(axis=1).tolist() == [5, 5]
    assert get_timeline(run).find_nearest_x_value(Window()) == 9
