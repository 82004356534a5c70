"""The Triton kernels without a GPU: executed by Triton's interpreter, and compiled for real GPU targets."""

import re
from collections import Counter, namedtuple
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tests.kernels.conftest import CPU, USES_TRITON_INTERPRETER, create_triton_meter
from tests.kernels.reference import assert_record_matches, compute_reference_histogram, drain_results, to_float64_array
from tests.kernels.test_cpu import run_python
from torchember.kernels import UnitActivity

triton = pytest.importorskip("triton")

Launch = namedtuple("Launch", "name binary program_count arguments")


@pytest.mark.skipif(USES_TRITON_INTERPRETER, reason="already in the interpreter subprocess")
def test_meter_tests_pass_under_triton_interpreter():
    output = run_python("-m", "pytest", str(Path(__file__).parent), "-k", "interpreted", TRITON_INTERPRET="1")
    assert int(re.search(r"(\d+) passed", output)[1]) > 50


@pytest.mark.skipif(not USES_TRITON_INTERPRETER, reason="runs only in the interpreter subprocess")
def test_interpreted_launches_merge_partials_and_grow_tables_at_capacity(monkeypatch):
    for name, limit in {
        "plans._SPAN_GRANULARITY": 64,
        "meter._PARTIAL_CAPACITY": 9,
        "plans.MAX_JOBS": 3,
        "meter._INITIAL_ROW_CAPACITY": 1,
    }.items():
        monkeypatch.setattr(f"torchember.kernels.cuda.{name}", limit)
    tensors = [torch.randn(size) + size for size in (130, 1, 190, 70, 0, 150, 64)]
    tensors[3] = tensors[3].half()
    meter = create_triton_meter("cpu")
    meter.measure(tensors[0], histogram=True)
    meter.measure_many(tensors[1:], histogram=True)
    for tensor, record, bin_counts in zip(tensors, *drain_results(meter), strict=True):
        assert_record_matches(record, to_float64_array(tensor))
        assert bin_counts.tolist() == compute_reference_histogram(to_float64_array(tensor)).tolist()


@pytest.fixture
def install_fake_driver(tmp_path, monkeypatch):
    """Return a function that installs a fake driver for a compute capability and returns its list of launches.

    Argument binding and compilation are Triton's own.
    """
    from triton.backends.compiler import GPUTarget
    from triton.runtime import driver

    def install_driver(capability):
        launches = []

        def create_launcher(source, metadata):
            def record_launch(program_count, _y, _z, _stream, binary, *rest):
                launches.append(Launch(metadata.name, binary, program_count, rest[-len(source.signature) :]))

            return record_launch

        fake_driver = SimpleNamespace(
            get_current_device=lambda: f"sm_{capability}",
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
            launcher_cls=create_launcher,
            utils=SimpleNamespace(
                get_device_properties=lambda device: {"max_shared_mem": 48 * 1024},
                load_binary=lambda name, binary, shared, device: (name, binary, 0, 0, 1024),
                unload_module=lambda module: None,
            ),
        )
        monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
        monkeypatch.setattr(driver, "_active", fake_driver)
        return launches

    return install_driver


def assert_cached_launch_matches_regular_launch(launches, dtype):
    meter, x = create_triton_meter("cpu"), torch.ones(100_003, dtype=dtype)
    for _ in range(2):
        meter.measure_with_out_of_range(x, 0.25, 2)
        meter.drain()
    first, cached = [launch for launch in launches if launch.name == "measure_one"]
    assert any(isinstance(value, torch.Tensor) for value in first.arguments)
    addresses = tuple(value.data_ptr() if isinstance(value, torch.Tensor) else value for value in first.arguments)
    assert cached == first._replace(arguments=addresses)


@pytest.mark.skipif(USES_TRITON_INTERPRETER, reason="needs the compiler")
@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(("capability", "dtype"), [(80, torch.float32), (90, torch.bfloat16)])
def test_kernels_compile_once_for_all_sizes_and_launch_from_the_cache(install_fake_driver, tmp_path, capability, dtype):
    launches, meter = install_fake_driver(capability), create_triton_meter("cpu")
    assert_cached_launch_matches_regular_launch(launches, dtype)
    for tensor_count, size in [(1, 1), (16, 16), (3, 100_003)]:
        tensors = [torch.ones(size, dtype=dtype)] * tensor_count
        meter.measure(tensors[0], histogram=tensor_count > 1)
        meter.measure_with_out_of_range(tensors[0], 0, 1)
        meter.measure_with_dead_units(tensors[0][None, :16], UnitActivity(1, min(size, 16), CPU, tensor_count))
        meter.measure_many(tensors)
        meter.measure_change(tensors, meter.sample_tensors(tensors))
        meter.drain()
    binaries = {launch.binary: launch.name for launch in launches}
    assert Counter(binaries.values()) == {
        "measure_one": 2,
        "measure_many": 2,
        "measure_with_dead_units": 1,
        "gather_samples": 1,
        "merge_partials": 1,
    }
    assert all(binary.startswith(b"\x7fELF") for binary in binaries)
    ptx = {path: path.read_text() for path in tmp_path.glob("*/*.ptx")}
    assert all(f".target sm_{capability}" in code for code in ptx.values())
    vectorized_kernels = [path.stem for path, code in ptx.items() if "ld.global.v4.b32" in code]
    # Every measuring kernel has 16-byte loads, except the `measure_many` variant for the float64 samples.
    assert sorted(vectorized_kernels) == ["measure_many", "measure_one", "measure_one", "measure_with_dead_units"]
