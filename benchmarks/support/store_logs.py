"""The synthetic runs that the store and dashboard benchmarks read."""

import math
import shutil
from pathlib import Path
from unittest import mock

from tests.runs import write_run

# Sizes at scale 1. Each layer has five series, so the long run has 10 million rows.
LAYER_COUNT = 200
STEP_COUNT = 10_000
RUN_COUNT = 1_000
RANK_COUNT = 256


def build_case_logs(case: str, directory: Path, scale: float) -> None:
    """Write the runs that `case` of `benchmarks.store` reads, unless they already exist under `directory`."""
    if case in ("read", "export", "frames") and not (directory / f"big-{scale:g}").exists():
        # Rows arrive faster than in training, so with a time limit on merging, the files would depend on the load.
        with mock.patch("torchember.store.write.run_writer._COMPACTION_BUDGET_S", math.inf):
            write_run(f"big-{scale:g}", directory, steps=int(STEP_COUNT * scale), layers=LAYER_COUNT)
    if case == "list" and not (logdir := directory / f"many-{scale:g}").exists():
        config = {f"key{index}": index for index in range(20)}
        template = write_run("sweep-0/run-0", logdir, steps=200, meta={"config": config})
        for index in range(1, int(RUN_COUNT * scale)):
            shutil.copytree(template.directory.location, logdir / f"sweep-{index // 100}" / f"run-{index}")
    if case in ("ranks", "served") and not (directory / f"ranks-{scale:g}").exists():
        rank_count = int(RANK_COUNT * scale)
        write_run(f"ranks-{scale:g}", directory, steps=200, layers=48, ranks=rank_count, steps_per_append=50)
