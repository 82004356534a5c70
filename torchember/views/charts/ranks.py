"""The chart of one tensor's std on each rank."""

import numpy as np
import pyarrow as pa

from torchember.analysis.series.outlier_rank import find_outlier_rank
from torchember.analysis.series.result_cache import get_cached
from torchember.analysis.series.timeline import AXIS_COLUMNS, compute_x_values, get_timeline
from torchember.analysis.series.window import Window
from torchember.schema.arrays import get_dictionary_codes, to_arrow, to_numpy
from torchember.store.read.stored_run import StoredRun
from torchember.views.charts.figure import DETAIL_TIER, PRIMARY_TIER, Figure, LineStyle, build_figure
from torchember.views.labels import format_number
from torchember.views.plotted_runs import PlottedRun

_KEY_COLUMNS = ("series", "ttype", "tname", "call", "phase", "rank", *AXIS_COLUMNS.values())
_COLUMNS = (*_KEY_COLUMNS, "std", "numel", "cnt_nan", "cnt_inf")


def build_rank_chart(
    run: PlottedRun, path: str, ttype: str, tname: str, window: Window
) -> tuple[Figure | None, list[str]]:
    """Plot the tensor's std by rank, at the recorded x value nearest to `window.at`.

    Returns:
        The figure (None if there are no rows) and its notes. If one rank is an outlier, a note names it and the figure
        is in the primary tier.
    """
    stored, timeline = run.stored, get_timeline(run.stored)
    if (x_value := timeline.find_nearest_x_value(window)) is None:
        return None, []
    rows = _read_layer_rows(stored, path, window.x, x_value)
    is_selected = compute_x_values(rows, window.x, timeline.origin_ms) == x_value
    for column, expected in (("ttype", ttype), ("tname", tname), ("phase", timeline.resolve_phase(window))):
        codes, values = get_dictionary_codes(rows[column])
        is_selected &= np.array([*(value == expected for value in values), False])[codes]
    rows = rows.filter(to_arrow(is_selected))
    if not len(rows):
        return None, []
    outlier = find_outlier_rank(rows, "std")
    batches = to_numpy(rows["batch"])
    shown_batch = outlier.batch if outlier else batches.max()
    rows = rows.filter(to_arrow((batches == shown_batch) & (to_numpy(rows["call"]) == 0)))
    order = np.argsort(to_numpy(rows["rank"]))
    ranks, stds = to_numpy(rows["rank"])[order], to_numpy(rows["std"])[order]
    is_non_finite = (to_numpy(rows["cnt_nan"]) + to_numpy(rows["cnt_inf"]))[order] > 0

    style = LineStyle(label="std", color=run.color, run=stored.name)
    traces = [style.build_points(ranks[np.isfinite(stds)], stds[np.isfinite(stds)], size=5)]
    if is_non_finite.any():
        traces.append(style.build_flag_markers(ranks[is_non_finite], "non_finite"))
    last_rank = max(stored.ranks)
    # One batch is shown, so an x value that pools several is not its position.
    position = f"{window.x} {x_value:,.12g}" if batches.min() == batches.max() else f"batch {shown_batch:,}"
    figure = build_figure(
        traces,
        figure_id=f"{ttype}.{tname}/ranks",
        title=f"std by rank at {position}",
        xaxis={"range": [-0.5, last_rank + 0.5], "dtick": last_rank // 8 + 1},
        tier=PRIMARY_TIER if outlier else DETAIL_TIER,
        labels=[f"rank {rank}" for rank in range(last_rank + 1)],
    )
    if not outlier:
        return figure, []
    if is_non_finite[ranks == outlier.rank].any():
        reason = "it has NaN or inf"
    else:
        reason = f"its std is {format_number(outlier.value)}, and about {format_number(outlier.median)} on the others"
    return figure, [f"Rank {outlier.rank} differs at step {outlier.step:,}: {reason}."]


def _read_layer_rows(stored: StoredRun, path: str, x: str, x_value: float) -> pa.Table:
    """Return each rank's rows of a layer around `x_value`. They are cached, because each of its tensors has a chart."""
    row_filter = get_timeline(stored).build_row_filter(x, x_value, x_value)
    return get_cached(
        ("rank rows", stored, path, x, x_value),
        stored.version,
        lambda: stored.read_stats([path], columns=_COLUMNS, rank="each", **row_filter),
        lambda rows: rows.nbytes,
    )
