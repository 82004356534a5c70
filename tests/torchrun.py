"""Runs a script under torchrun with forked ranks, so that torch is imported once instead of once per rank."""

import gc
import os
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

lazy import torch
lazy from torch.distributed import run as torchrun

lazy from torchember.kernels import create_meter


def run_ranks(script, logdirs, *arguments):
    """Run `script` once per item of `logdirs`, which maps a world size to its log directory, until a launch fails."""
    launches = os.pathsep.join(f"{world_size}={logdir}" for world_size, logdir in logdirs.items())
    return subprocess.run(
        [sys.executable, "-m", __name__, launches, script, *arguments],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=600,
    )


def main():
    gc.disable()
    torch.optim.SGD(torch.nn.Linear(1, 1).parameters())  # imports Dynamo before the forks
    create_meter("cpu").measure(torch.ones(1))  # loads or compiles the Numba kernels
    gc.freeze()  # or each rank's collections would copy the whole heap
    gc.enable()
    os.register_at_fork(after_in_child=partial(signal.signal, signal.SIGTERM, signal.SIG_DFL))  # not the agent's
    for launch in sys.argv[1].split(os.pathsep):
        world_size, _, os.environ["TORCHEMBER_DIR"] = launch.partition("=")
        options = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        torchrun.main([*options, f"--nproc-per-node={world_size}", "--start-method=fork", "--run-path", *sys.argv[2:]])


if __name__ == "__main__":
    main()
