"""`torchember run` runs a script as Python does, and with the tools that scripts use."""

import os
import signal

import pytest

from tests.launcher.conftest import run_python
from torchember import list_runs, open_run

RUN = ("-m", "torchember", "run")
NO_RUN_MESSAGE = "torchember: nothing was recorded, because the script trained no nn.Module with a torch optimizer.\n"
TRAINING_SOURCE = """
import torch
def train(wrap=lambda model: model, log=lambda step: None, inputs=torch.ones(2, 2)):
    model = wrap(torch.nn.Linear(2, 2))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(3):
        model(inputs).sum().backward()
        optimizer.step()
        log(step)
"""


@pytest.mark.parametrize("target", [["package/main.py"], ["-m", "package.main"]])
@pytest.mark.parametrize("ending", ["sys.exit(3)", "1 / 0", "os.kill(os.getpid(), 15)", "os.kill(os.getpid(), 2)"])
def test_script_runs_as_under_python(tmp_path, write_script, target, ending):
    source = f"""
        import os, sys
        print(sys.argv, sys.orig_argv[1], sys.path, __name__, __file__, sorted(globals()), "torch" in sys.modules)
        print(sys.modules["sitecustomize"].VALUE)
        {ending}
    """
    write_script(source, "package/main.py")
    write_script("VALUE = 7", "site/sitecustomize.py")
    arguments = [*target, "--name", "x", "--", "-m", "--help"]
    python_path = os.pathsep.join(filter(None, ["site", os.environ.get("PYTHONPATH")]))
    expected = run_python(tmp_path, "-u", *arguments, PYTHONPATH=python_path)
    actual = run_python(tmp_path, "-u", *RUN, *arguments, PYTHONPATH=python_path)
    assert expected.stdout.endswith("7\n")
    assert (actual.returncode, actual.stdout) == (expected.returncode, expected.stdout)
    assert actual.stderr == expected.stderr + ("" if actual.returncode == -signal.SIGTERM else NO_RUN_MESSAGE)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.py"], "'absent.py' does not exist"),
        (["--name", "../outside", "-m", "absent"], "../outside"),
        (["--logdir", "memory://runs", "-m", "absent"], "local --logdir"),
    ],
)
def test_invalid_arguments_are_rejected_before_the_script_starts(tmp_path, arguments, message):
    process = run_python(tmp_path, *RUN, *arguments)
    assert process.returncode == 1
    assert message in process.stderr
    assert "Traceback" not in process.stderr


def test_ranks_under_torchrun_write_one_run(tmp_path, write_script):
    source = """
torch.distributed.init_process_group("gloo")
train(torch.nn.parallel.DistributedDataParallel)
torch.distributed.destroy_process_group()
"""
    write_script(TRAINING_SOURCE + source)
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    process = run_python(tmp_path, *torchrun, *RUN, "--name", "ddp", "train.py")
    assert process.returncode == 0, process.stderr
    assert list_runs(tmp_path / "runs")["name"].tolist() == ["ddp"]
    run = open_run("ddp", tmp_path / "runs")
    assert len(run.scalars("loss", rank=0)) == len(run.scalars("loss", rank=1)) == 3
    assert process.stderr.count("recording the run") == process.stderr.count("findings of") == 1


def test_child_process_is_recorded_with_wandb_values_and_stops_at_a_nan(tmp_path, write_script):
    pytest.importorskip("wandb")
    source = """
import wandb
run = wandb.init(mode="disabled", config={"width": 2})
train(log=lambda step: wandb.log({"val": {"accuracy": step}, "lr": 9, "note": "text"}))
print(run.summary["lr"])
train(inputs=torch.full((2, 2), torch.nan))
"""
    write_script(TRAINING_SOURCE + source, "child.py")
    write_script("import subprocess, sys; sys.exit(subprocess.call([sys.executable, 'child.py']))")
    arguments = ["--name", "child", "--on-non-finite", "raise", "train.py"]
    process = run_python(tmp_path, *RUN, *arguments, WANDB_ERROR_REPORTING="false")
    assert (process.returncode, process.stdout) == (1, "9\n"), process.stderr
    assert NO_RUN_MESSAGE not in process.stderr
    assert open_run("child_2", tmp_path / "runs").meta["error"]["type"] == "NonFiniteError"
    run = open_run("child", tmp_path / "runs")
    assert run.meta["config"] == {"width": 2}
    values = {name: run.scalars(name)["value"].tolist() for name in ("val/accuracy", "wandb/lr", "lr")}
    assert values == {"val/accuracy": [0, 1, 2], "wandb/lr": [9] * 3, "lr": [0.1] * 3}


def test_each_hydra_job_has_its_config(tmp_path, write_script):
    pytest.importorskip("hydra")
    write_script(TRAINING_SOURCE + "import hydra\nhydra.main(version_base=None)(lambda config: train())()")
    arguments = ["train.py", "--multirun", "+lr=1,2", "+peak='${lr}'", "hydra.job.chdir=true"]
    process = run_python(tmp_path, *RUN, "--logdir", "relative", *arguments)
    assert process.returncode == 0, process.stderr
    runs = [open_run(name, tmp_path / "relative") for name in sorted(list_runs(tmp_path / "relative")["name"])]
    assert [run.meta["config"] for run in runs] == [{"lr": 1, "peak": 1}, {"lr": 2, "peak": 2}]
