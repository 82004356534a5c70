"""Bounds the Python calls that the recorder adds to a step, which its host cost is proportional to."""

import gc
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import torchember
from torchember import torchEmber
from torchember.record import lifetime

_PACKAGE_DIRECTORY = str(Path(torchember.__file__).parent)


def count_recorder_calls(layer_count, *, are_blocks_over_budget=False, **options):
    """Return the calls of the package's functions in the sixth step of `layer_count` Linear layers."""
    assert not lifetime.active_sessions  # each would add its process-wide hooks, until it closes at some later time
    model, inputs = nn.Sequential(*(nn.Linear(4, 4) for _ in range(layer_count))), torch.ones(3, 4)
    optimizer, filenames = torch.optim.SGD(model.parameters(), 0.01), []

    def record_call(frame, event, _argument):
        if event == "call":
            filenames.append(frame.f_code.co_filename)

    def train_step():
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()

    with torchEmber(model, **options) as te:
        te._session.sampler.are_blocks_over_budget = are_blocks_over_budget
        for _ in range(5):
            train_step()
        with te._session.guard.lock:  # the flush thread would otherwise drain the buffer or release the loss
            gc.disable()  # a collection would run the finalizers of earlier tests
            sys.setprofile(record_call)
            try:
                train_step()
            finally:
                sys.setprofile(None)
                gc.enable()
    return sum(filename.startswith(_PACKAGE_DIRECTORY) for filename in filenames)


def test_calls_between_recorded_steps_do_not_depend_on_model_size_when_over_budget():
    counts = {count_recorder_calls(layer_count, every=1000, are_blocks_over_budget=True) for layer_count in (4, 24)}
    assert len(counts) == 1
    assert 0 < counts.pop() <= 115


@pytest.mark.parametrize(
    ("options", "max_calls_per_layer"),
    [
        ({"every": 1000}, 4),
        ({"every": 1, "ttypes": ("weight", "grad", "update")}, 10),
        ({"every": 1, "ttypes": ("input", "output", "weight", "grad")}, 14),
        ({"every": 1}, 22),
    ],
)
def test_calls_per_layer_are_bounded(options, max_calls_per_layer):
    calls_per_layer = (count_recorder_calls(24, **options) - count_recorder_calls(4, **options)) / 20
    assert 0 < calls_per_layer <= max_calls_per_layer
