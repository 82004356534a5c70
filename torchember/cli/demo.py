"""`torchember demo`."""

from functools import partial

import click
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn
lazy import torch

from torchember.cli.options import logdir_option, no_browser_option, port_option
lazy from torchember.demo import RUN_CONFIGS, TOTAL_STEPS, train_demo_run
lazy from torchember.webapp.serving import serve_dashboard


@click.command()
@logdir_option
@click.option("--no-serve", is_flag=True, help="Train without starting the dashboard.")
@port_option
@no_browser_option
def demo(logdir: str | None, no_serve: bool, port: int | None, no_browser: bool) -> None:
    """Record four example runs, three with faults, and open the dashboard."""
    torch.set_num_threads(1)  # on a busy machine, threads that spin-wait between such small operators slow it severely
    columns = (TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TextColumn("{task.fields[loss]}"))
    with Progress(*columns) as progress:

        def update_progress(task: TaskID, loss: float) -> None:
            progress.update(task, advance=1, loss=f"loss {loss:.2f}")

        tasks = {name: progress.add_task(name, total=TOTAL_STEPS, loss="") for name in RUN_CONFIGS}
        run_names = [
            train_demo_run(name, config, logdir, partial(update_progress, tasks[name]))
            for name, config in RUN_CONFIGS.items()
        ]
    click.echo(f"Recorded {', '.join(run_names)}.")
    if not no_serve:
        serve_dashboard(logdir, port=port, browser=not no_browser)
