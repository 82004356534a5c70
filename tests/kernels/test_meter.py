"""Slot allocation, sampling and updates, and the absence of side effects."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.kernels.conftest import USES_TRITON_INTERPRETER
from tests.kernels.reference import assert_record_matches, compute_reference_histogram, drain_results, to_float64_array
from torchember.kernels import SAMPLE_SIZE, UnitActivity, UnsupportedTensorError, create_meter, sampling
from torchember.schema.moments import COUNT, M2, MEAN, RECORD_WIDTH


def test_slots_are_consecutive_and_restart_after_drain(meter):
    x = torch.ones(3, device=meter.device)
    assert [meter.measure(x), meter.measure_many([x * 2, x.half() * 3, x[::2] * 4]), meter.measure(x * 5)] == [0, 1, 4]
    assert meter.slot_count == 5
    first = meter.drain()
    assert meter.measure(x * 6, histogram=True) == 0
    second = meter.drain()
    with ThreadPoolExecutor(1) as executor:
        records, _, histograms = executor.submit(first.wait).result()
    assert (records[:, MEAN].tolist(), len(histograms)) == ([1, 2, 3, 4, 5], 0)
    assert (records.dtype, second.wait().histograms.dtype) == (np.float64, np.uint16)
    assert second.wait().records[:, MEAN].tolist() == [6]
    assert drain_results(meter)[0].shape == (0, RECORD_WIDTH)


def test_histograms_are_stored_only_where_requested(meter):
    x = torch.ones(3, device=meter.device)
    for size, histogram in enumerate([False, True, False, True]):
        meter.measure(x[:size], histogram)
    results = meter.drain().wait()
    assert results.histogram_rows.tolist() == [-1, 0, -1, 1]
    assert results.histograms.sum(axis=1).tolist() == [1, 3]


def test_truncate_discards_records_and_histograms(meter):
    x = torch.ones(3, device=meter.device)
    meter.measure(x, histogram=True)
    meter.measure_many([x * 9, torch.eye(3, device=meter.device).to_sparse()], histogram=True)
    meter.truncate(1)
    meter.measure_many([x * 2, x * 3])
    records, histograms = drain_results(meter)
    assert records[:, [COUNT, MEAN]].tolist() == [[3, 1], [3, 2], [3, 3]]
    assert histograms.sum(axis=1).tolist() == [3, 0, 0]


@pytest.mark.skipif(USES_TRITON_INTERPRETER, reason="too slow; test_triton.py tests this with a smaller table")
def test_record_table_grows_beyond_initial_capacity(meter):
    tensors = torch.arange(1.0, 1101, device=meter.device).split(1)
    meter.measure_many(tensors[:40], histogram=True)
    meter.measure_many(tensors[40:])
    records, histograms = drain_results(meter)
    assert records[:, MEAN].tolist() == list(range(1, 1101))
    assert histograms.sum(axis=1).tolist() == [1] * 40 + [0] * 1060


def test_later_in_place_write_does_not_affect_measurement(meter):
    x = torch.randn(100, device=meter.device)
    before = to_float64_array(x)
    meter.measure(x, histogram=True)
    x.data.relu_()
    meter.measure(x)
    records, histograms = drain_results(meter)
    assert_record_matches(records[0], before)
    assert_record_matches(records[1], before.clip(0))
    assert histograms[0].tolist() == compute_reference_histogram(before).tolist()


@pytest.mark.skipif(USES_TRITON_INTERPRETER, reason="the interpreter runs torch operators itself")
def test_measuring_has_no_side_effects(meter):
    class FailOnOperator(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            raise AssertionError(f"a dispatch mode saw {func}")

    x = torch.randn(40, 50, device=meter.device, requires_grad=True) * 1
    sliced, units = x[:, ::2], UnitActivity(1, 25, meter.device, window=1)
    random_state, version = torch.get_rng_state(), x._version
    with FailOnOperator():
        meter.measure(x, histogram=True)
        meter.measure_change([sliced], meter.sample_tensors([sliced]), histogram=True)
        meter.measure_with_dead_units(sliced, units)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert x._version == version
    x.untyped_storage().resize_(0)  # would raise if the meter had called .numpy()
    tensor_ref = weakref.ref(x)
    gc.disable()
    try:
        del x, sliced
        assert tensor_ref() is None
    finally:
        gc.enable()


def test_meter_first_used_in_inference_mode_works_outside_it(meter):
    x = torch.ones(4, 4, device=meter.device)
    with torch.inference_mode():
        meter.measure(x)
    with torch.autocast(meter.device.type, torch.bfloat16):
        meter.measure(x[:, ::2] / 3)
    assert drain_results(meter)[0][:, MEAN].tolist() == [1, np.float32(1 / 3)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64], ids=str)
def test_change_of_small_tensor_uses_all_values(meter, dtype):
    weights = [torch.randn(shape, device=meter.device).to(dtype) for shape in [(30, 20), (), (0,)]]
    before = [weight.clone() for weight in weights]
    samples = meter.sample_tensors(weights)
    for weight in weights:
        weight.mul_(-0.5)
    assert meter.measure_change(weights, samples, histogram=True) == 0
    records, histograms = drain_results(meter)
    for index, old_weight in enumerate(before):
        change = to_float64_array(old_weight) * (1.5 if dtype.is_complex else -1.5)
        assert_record_matches(records[2 * index], change, value_error=0 if meter.has_float64 else 1e-7)
        assert_record_matches(records[2 * index + 1], to_float64_array(old_weight))
        assert histograms[2 * index].tolist() == compute_reference_histogram(change).tolist()


@pytest.mark.parametrize("update_type", ["in_place", "new_layout", "sliced"])
def test_change_of_large_tensor_compares_same_elements(meter, update_type):
    weight = torch.randperm(24_000, device=meter.device).float().view(10, 8, 20, 15)
    weight = weight[:, :, ::2] if update_type == "sliced" else weight.contiguous(memory_format=torch.channels_last)
    samples = meter.sample_tensors([weight])
    weight += 0.25
    meter.measure_change([weight.contiguous() if update_type == "new_layout" else weight], samples)
    (change, before), _ = drain_results(meter)
    assert change[[COUNT, MEAN, M2]].tolist() == [SAMPLE_SIZE, 0.25, 0]
    assert before[MEAN] == pytest.approx(12_000, rel=0.06)


def test_measure_change_rejects_changed_shape(meter):
    x = torch.ones(4, device=meter.device)
    with pytest.raises(UnsupportedTensorError, match=r"from \[4\] to \[2\]"):
        meter.measure_change([x, x[:2]], meter.sample_tensors([x, x]))
    assert meter.slot_count == 0


def test_measure_dead_units_rejects_mismatched_unit_dim(meter):
    x = torch.ones(4, 5, device=meter.device)
    for dim in (1, 2):
        with pytest.raises(UnsupportedTensorError, match="Expected 4 units"):
            meter.measure_with_dead_units(x, UnitActivity(dim, 4, meter.device, window=1))
    assert meter.slot_count == 0


def test_unit_that_fires_only_in_last_value_is_not_dead(meter):
    x = torch.zeros(6, 4, 5, 5, device=meter.device)
    x[0, :2], x[-1, 2, -1, -1] = 1, 1e-30
    for layout in (torch.contiguous_format, torch.channels_last):
        units = UnitActivity(1, 4, meter.device, window=3)
        meter.measure_with_dead_units(x.contiguous(memory_format=layout), units)
        assert units.last_fired.tolist() == [0, 0, 0, -3]
    assert drain_results(meter)[0][1::2, MEAN].tolist() == [0.25, 0.25]


@pytest.mark.parametrize(
    ("shape", "unit_dim"),
    [((170, 101), -1), ((3, 70, 6, 15), 1), ((5, 2, 4099), 1), ((29, 601), 1)]  # still above a span of 16,384 values
    if USES_TRITON_INTERPRETER
    else [((700, 101), -1), ((3, 70, 23, 15), 1), ((5, 3, 4099), 1), ((9, 7001), 1)],
)
def test_fractions_of_tensor_that_spans_several_blocks_and_threads(meter, shape, unit_dim):
    x = -torch.rand(shape, device=meter.device)
    x.view(-1)[torch.randint(x.numel(), (shape[unit_dim],))] = 1
    has_fired = (x > 0).movedim(unit_dim, 0).flatten(1).any(1)
    units = UnitActivity(unit_dim, shape[unit_dim], meter.device, window=1)
    assert [meter.measure_with_dead_units(x, units, True), meter.measure_with_out_of_range(x, -0.5, 0, True)] == [0, 2]
    records, histograms = drain_results(meter)
    assert (units.last_fired == 0).tolist() == has_fired.tolist()
    for record, expected in zip(records, [x, ~has_fired, x, (x < -0.5) | (x > 0)], strict=True):
        assert_record_matches(record, to_float64_array(expected))
    assert histograms.sum(axis=1).tolist() == [SAMPLE_SIZE, 0, SAMPLE_SIZE, 0]


def test_repeated_batch_follows_changed_values_addresses_and_shapes(meter):
    tensors = [torch.full((size,), 1.0, device=meter.device) for size in (3, 5)]
    meter.measure_many(tensors)
    tensors[0] += 1
    meter.measure_many(tensors, histogram=True)
    tensors[1] = tensors[1] * 3
    meter.measure_many(tensors)
    tensors[1] = tensors[1][:2]
    meter.measure_many(tensors, histogram=True)
    records, histograms = drain_results(meter)
    assert records[:, MEAN].tolist() == [1, 1, 2, 1, 2, 3, 2, 3]
    assert records[:, COUNT].tolist() == [3, 5, 3, 5, 3, 5, 3, 2]
    assert histograms.sum(axis=1).tolist() == [0, 0, 3, 5, 0, 0, 3, 2]


def test_all_meters_select_same_sample(meter):
    x = torch.randn(3, 12_000).exp()
    cpu_meter = create_meter("cpu")
    cpu_meter.measure(x.t(), histogram=True)
    meter.measure(x.to(meter.device).t(), histogram=True)
    (record,), (bin_counts,) = drain_results(meter)
    assert_record_matches(record, to_float64_array(x))
    assert bin_counts.tolist() == drain_results(cpu_meter)[1][0].tolist()
    assert (
        np.abs(
            np.cumsum(bin_counts) / SAMPLE_SIZE
            - np.cumsum(compute_reference_histogram(to_float64_array(x))) / x.numel()
        ).max()
        < 0.05
    )


@pytest.mark.parametrize("channel_count", [2, 3, 4, 16, 64, 1024])
@pytest.mark.parametrize("numel", [3 * 2**10, 3 * 2**15, 3 * 2**20, 3 * 2**28])
def test_sample_does_not_alias_with_channel_stride(channel_count, numel):
    strata = np.arange(SAMPLE_SIZE)
    indices = sampling.compute_sample_index(strata, sampling.compute_jitter(strata), numel, SAMPLE_SIZE)
    assert 0 <= indices.min() <= indices.max() < numel
    for channel in (indices % channel_count, indices // (numel // channel_count)):
        expected = SAMPLE_SIZE / channel_count
        chi_squared = ((np.bincount(channel, minlength=channel_count) - expected) ** 2 / expected).sum()
        assert chi_squared < channel_count + 5 * (2 * channel_count) ** 0.5
