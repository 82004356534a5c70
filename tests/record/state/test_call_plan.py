"""A batch that follows a plan, or leaves it at any point, has the same rows as one without a plan."""

import copy
import random
from contextlib import suppress

import pandas as pd
import pytest
import torch
from torch import nn

from tests.record.reference import ReferenceRecorder
from torchember import torchEmber
from torchember.record.collectors.activations import ActivationCollector
from torchember.schema.columns import MAX_CALLS

STEP_COUNT = 24


class RoutedModel(nn.Module):
    """Runs a list of operations, each of which is a method name and the index of a layer."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(
            [
                nn.Linear(4, 4),
                nn.Tanh(),
                nn.Identity(),
                nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True), nn.Sequential(nn.LayerNorm(4), nn.Identity())),
            ]
        )

    def forward(self, hidden, operations):
        hidden = self.layers[0](hidden)
        for name, index in operations:
            hidden = getattr(self, name)(self.layers[index], hidden)
        return hidden

    def call_layer(self, layer, hidden):
        return layer(hidden)

    def call_with_keyword(self, layer, hidden):
        return layer(input=hidden)

    def call_with_strided_input(self, layer, hidden):
        return layer(hidden.repeat(1, 1, 2)[..., ::2])

    def call_after_unversioned_write(self, layer, hidden):
        hidden.data.mul_(0.5)
        return layer(hidden)

    def call_and_catch_error(self, layer, hidden):
        with suppress(RuntimeError):
            layer(hidden[..., :3])
        return hidden


def generate_programs(seed):
    """Return the operations of each step. Most steps repeat the previous one, and the others change one operation."""
    rng = random.Random(seed)
    names = [name for name in vars(RoutedModel) if name.startswith("call")] + ["call_layer"] * 4
    programs = [[(rng.choice(names), rng.randrange(4)) for _ in range(8)]]
    for _ in range(STEP_COUNT - 1):
        programs.append(programs[-1].copy())
        if rng.random() < 0.4:
            index = rng.randrange(8)
            programs[-1][index : index + 1] = [(rng.choice(names), rng.randrange(4))] * rng.choice([1, 1, 2])
    return programs


def train_model(model, programs, before_step, after_backward=lambda: None):
    torch.manual_seed(0)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step, operations in enumerate(programs):
        before_step(step)
        optimizer.zero_grad()
        model(torch.randn(2, 2 + step // 10, 4), operations).square().mean().backward()
        after_backward()
        optimizer.step()


def record_programs(model, programs, monkeypatch, *, use_plan, **options):
    """Return the recorder and the number of hooks that the plan served."""
    results, try_record = [], ActivationCollector.try_record_planned

    def count_planned(*args):
        results.append(try_record(*args))
        return results[-1]

    with monkeypatch.context() as patch:
        patch.setattr(ActivationCollector, "try_record_planned", count_planned)
        patch.setattr("torchember.record.state.sampling.INITIAL_RECORDED_STEPS", 8)  # later steps have no histograms
        with torchEmber(model, f"plan-{use_plan}", every=1, **options) as te:
            train_model(model, programs, lambda _: use_plan or te._session.forward_hooks.discard_plans())
    assert not te.run.stored.state["faults"]
    return te, sum(results)


@pytest.mark.parametrize(
    ("seed", "options"), [(0, {}), (1, {}), (2, {"ttypes": ("output", "output_grad")}), (3, {"exclude": "layers.3.1"})]
)
def test_rows_do_not_depend_on_the_plan(seed, options, monkeypatch):
    model, programs = RoutedModel(), generate_programs(seed)
    programs[-3:] = [[("call_layer", 1)] * (MAX_CALLS + 2)] * 3
    unplanned, unplanned_count = record_programs(copy.deepcopy(model), programs, monkeypatch, use_plan=False, **options)
    planned, planned_count = record_programs(model, programs, monkeypatch, use_plan=True, **options)
    assert unplanned_count == 0 < 100 < planned_count
    expected, actual = (te.run.stats().drop(columns="ts") for te in (unplanned, planned))
    pd.testing.assert_frame_equal(actual, expected, check_exact=True)
    assert planned.mt_log == unplanned.mt_log != []


def test_planned_rows_match_reference(monkeypatch):
    model = RoutedModel()
    programs = [[item for item in operations if "error" not in item[0]] for operations in generate_programs(4)]
    reference = ReferenceRecorder(copy.deepcopy(model))  # its hooks would prevent the reuse of measurements
    train_model(reference.model, programs, lambda step: setattr(reference, "step", step), reference.record_parameters)
    te, planned_count = record_programs(model, programs, monkeypatch, use_plan=True)
    assert planned_count > 100
    reference.assert_run_matches(te.run)


def test_hook_that_is_added_to_a_planned_module_ends_the_reuse_of_its_input():
    model, inputs = nn.Sequential(nn.Linear(4, 4), nn.Identity()), torch.randn(3, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.0)

    def double_input(_module, args):
        args[0].data.mul_(2)

    with torchEmber(model, every=1) as te:
        for step in range(8):
            if step == 7:
                model[1].register_forward_pre_hook(double_input, prepend=True)
            model(inputs).sum().backward()
            optimizer.step()
    assert (te.run.stats("1", "input")["max"].to_numpy() / te.run.stats("0", "output")["max"].to_numpy()).tolist() == [
        1
    ] * 7 + [2]
