import gc
import os
import signal
import sys
from unittest import mock

import pytest
from click.testing import CliRunner

from torchember.cli import main
from torchember.store.write import run_writer

pytest_plugins = ["tests.api_client"]

# Test processes run on the same cores, where spin-waiting OpenMP threads slow each other down tenfold.
os.environ.setdefault("OMP_NUM_THREADS", "1")  # tests of parallel kernels call `torch.set_num_threads`
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # required for deterministic cuBLAS
# A shell's background job ignores SIGINT, and the commands that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Import the test modules without garbage collections, which would traverse the libraries' objects repeatedly."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.enable()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol():
    """Freeze the heap again after a test that imported a library."""
    module_count = len(sys.modules)
    result = yield
    if len(sys.modules) > module_count + 20:
        gc.collect()
        gc.freeze()
    return result


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs a CUDA device")


def pytest_sessionfinish():
    gc.unfreeze()  # Triton reports the objects that are not freed at exit


@pytest.fixture(autouse=True, scope="session")
def finish_compaction():
    """Make `RunWriter.append` finish sealing and merging, so that a run's files do not depend on the machine's load."""
    with mock.patch.object(run_writer, "_COMPACTION_BUDGET_S", 3600):
        yield


@pytest.fixture(autouse=True, scope="module")
def freeze_heap():
    """Hide the imported libraries' million objects from the garbage collector and from the recorder's heap search."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def logdir(tmp_path, monkeypatch):
    """Give each test a temporary log directory, so that no test reads or writes the user's."""
    directory = tmp_path / "runs"
    monkeypatch.setenv("TORCHEMBER_DIR", str(directory))
    return directory


@pytest.fixture
def cli():
    """Return a function that runs `torchember ARGUMENTS` in this process. Unhandled exceptions propagate."""

    def invoke_command(*arguments, stdin=None):
        return CliRunner().invoke(main, [*map(str, arguments)], input=stdin, catch_exceptions=False)

    return invoke_command
