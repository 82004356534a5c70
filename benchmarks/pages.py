"""Measure the first request to each endpoint and page of a real server, at three data sizes.

    python -m benchmarks.pages

It serves the logs of benchmarks.store: a directory of many runs, and one long run of 1,000 series. Graph and Profile
are timed by benchmarks.profiling, and the export by benchmarks.dashboard and benchmarks.interfaces.
"""

import argparse
import os
import shutil
import tempfile
from pathlib import Path

from benchmarks.support.measurement import measure_ms
from benchmarks.support.server import fetch, run_server, wait_until
from benchmarks.support.store_logs import LAYER_COUNT, RUN_COUNT, STEP_COUNT, build_case_logs
from tests.browser import launch_chromium, wait_until_idle
from tests.runs import make_layer_paths

SCALES = (0.01, 1, 10)
SERIES_LAYER, CHART_LAYER, PAGE_LAYER = make_layer_paths(LAYER_COUNT)[::70]


def measure_long_run(directory, scale, browser):
    run_name = f"big-{scale:g}"
    run_params, layer_params = {"run": run_name}, {"module": SERIES_LAYER, "ttype": "output"}
    requests = {
        "pulse": run_params,
        "outline": run_params,
        "runs/NAME/series": layer_params,
        "runs/NAME/scalars": {},
        "runs/NAME/values": {"ttype": "output", "stat": "std"},
        "runs/NAME/rows": {},
        "runs/NAME/heatmap": {"ttype": "grad"},
        "runs/NAME/trends": {"ttype": "weight"},
        "scalars": run_params,
        "layer": run_params | {"module": CHART_LAYER},
        "distribution": run_params | layer_params | {"tname": "output"},
        "depth": run_params,
    }
    with tempfile.TemporaryDirectory(dir=directory) as logdir, run_server(logdir) as (url, _):
        shutil.copytree(directory / run_name, Path(logdir, run_name), copy_function=os.link)
        wait_until(lambda: fetch(url, "api/runs"))
        durations_ms = {
            f"`/api/{path}`": measure_ms(
                lambda path=path, params=params: fetch(url, f"api/{path.replace('NAME', run_name)}", **params)
            )
            for path, params in requests.items()
        }
        durations_ms["`/api/runs/NAME/heatmap` by epoch"] = measure_ms(
            lambda: fetch(url, f"api/runs/{run_name}/heatmap", ttype="input", x="epoch")
        )
        durations_ms["`/api/runs/NAME/findings`, until ready"] = measure_ms(
            lambda: wait_until(lambda: fetch(url, f"api/runs/{run_name}/findings")["ready"])
        )
        durations_ms["`/api/pulse` again, as a page polls it"] = measure_ms(
            lambda: fetch(url, "api/pulse", run=run_name)
        )
        tabs = {"Overview": "", "Layer": f"layer={PAGE_LAYER}", "Data": "tab=data", "Info": "tab=info"}
        return durations_ms | {
            f"the {tab} tab": measure_page_load_ms(browser, f"{url}/runs/{run_name}?{query}")
            for tab, query in tabs.items()
        }


def measure_many_runs(directory, scale, browser):
    with run_server(directory / f"many-{scale:g}") as (url, _):
        wait_until(lambda: fetch(url, "api/pulse", run="sweep-0/run-0"))
        compare_url = f"{url}/compare?run=sweep-0/run-0&run=sweep-0/run-1"
        return {
            "`/api/runs`": measure_ms(lambda: fetch(url, "api/runs")),
            "the run list": measure_page_load_ms(browser, url),
            "two of those runs compared": measure_page_load_ms(browser, compare_url),
        }


def measure_page_load_ms(browser, url):
    """Measure the time until `url` is fully drawn, in a browser with an empty cache."""
    with browser.new_page(viewport={"width": 1280, "height": 800}) as page:
        return measure_ms(lambda: (page.goto(url), wait_until_idle(page)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--directory", type=Path, default=Path(tempfile.gettempdir(), "torchember-store-benchmark"))
    parser.add_argument("--scales", type=float, nargs="+", default=SCALES)
    options = parser.parse_args()
    directory = options.directory
    directory.mkdir(exist_ok=True)
    columns = {}
    with launch_chromium() as browser:
        for scale in options.scales:
            for case in ("read", "list"):
                build_case_logs(case, directory, scale)
            title = f"{int(LAYER_COUNT * 5 * STEP_COUNT * scale):,} rows; {int(RUN_COUNT * scale):,} runs"
            columns[title] = measure_long_run(directory, scale, browser) | measure_many_runs(directory, scale, browser)
    print(f"| milliseconds | {' | '.join(columns)} |\n{'|---' * (len(columns) + 1)}|")
    for row in next(iter(columns.values())):
        print(f"| {row} | {' | '.join(f'{durations_ms[row]:,.0f}' for durations_ms in columns.values())} |")


if __name__ == "__main__":
    main()
