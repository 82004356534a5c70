"""Detection of NaN and inf between recorded steps."""

import io
from contextlib import redirect_stderr

import pytest
import torch
from torch import nn

from tests.record.models import LambdaModule, ResidualStack, build_mlp, train_steps
from torchember import torchEmber
from torchember.errors import EmberWarning


class _NanInBackward(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.clone())
    backward = staticmethod(lambda context, gradient: gradient * torch.nan)


@pytest.mark.parametrize(
    ("nan_source", "expected_location"),
    [
        ("forward", "blocks.1.act: first NaN at step 7, from mul in its forward pass"),
        ("data", "model: first NaN at step 7, in the input x"),
        ("backward", "blocks.1.act: first NaN at step 7, from mul in its backward pass"),
    ],
)
def test_nan_on_unsampled_step_is_reported_with_step_and_layer(nan_source, expected_location, capsys):
    model, state = ResidualStack(), {"step": 0}

    def activate(_, x):
        if state["step"] == 7 and nan_source != "data":
            return x * torch.nan if nan_source == "forward" else _NanInBackward.apply(x)
        return x.relu()

    model.blocks[1].act = LambdaModule(activate)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    te = torchEmber(model, every=1000)
    for state["step"] in range(12):
        optimizer.zero_grad()
        model(torch.randn(5, 4) * (torch.nan if (nan_source, state["step"]) == ("data", 7) else 1)).sum().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    steps = set(te.run.stats().step)
    assert {0, 7} <= steps <= {0, 7, 8}
    (message,) = capsys.readouterr().err.splitlines()
    assert f"torchember: {expected_location}" in message


@pytest.mark.parametrize(
    ("budget", "has_user_hook", "are_blocks_checked"), [(1e-6, False, False), (1e-6, True, True), (1e6, False, True)]
)
def test_blocks_are_omitted_only_if_over_budget_and_replay_finds_the_layer(budget, has_user_hook, are_blocks_checked):
    model, state = ResidualStack(), {"step": 0}
    model.blocks[1].act = LambdaModule(lambda _, x: x * (torch.nan if state["step"] in (110, 220) else 1))
    if has_user_hook:  # a replay would not run it
        model.blocks[0].register_forward_hook(lambda *_: None)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    te = torchEmber(model, every=1000)
    te._session.sampler.budget = budget
    for state["step"] in range(221):
        if state["step"] == 105:
            te._session.flush()  # updates the cost estimate, as the flush thread does periodically
        optimizer.zero_grad()
        loss = model(torch.randn(5, 4)).square().mean()
        if loss.isfinite():
            loss.backward()
        optimizer.step()
    rows = te.run.stats(ttype="output")
    first_rows = rows[rows.step == 110]
    assert ("blocks.0" in set(first_rows.module)) == are_blocks_checked  # it is finite, so the replay adds no row
    expected_sources = ["blocks.1"] if has_user_hook else ["blocks.1.act", "blocks.1"]
    assert first_rows[first_rows.cnt_nan > 0].module.tolist()[: len(expected_sources)] == expected_sources
    assert not first_rows.module.duplicated().any()
    assert "blocks.0" in set(rows[rows.step == 220].module)  # after a NaN, blocks are always checked
    finding = next(finding for finding in te.run.diagnose() if finding.rule == "non_finite")
    assert (finding.step, finding.module, finding.operator) == (110, "blocks.1.act", "mul")


def test_direct_call_of_block_is_detected_while_blocks_are_omitted():
    model = ResidualStack()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    te = torchEmber(model, every=1000)
    te._session.sampler.are_blocks_over_budget = True
    train_steps(model, 3, optimizer)
    with torch.no_grad():
        for _ in range(2):  # the first call makes it an entry point
            model.blocks[1](torch.randn(5, 8))
    assert set(te.run.stats("blocks.1", "output").phase) == {"train", "no_grad"}


def test_nan_in_second_model_output_is_reported(capsys):
    model = LambdaModule(
        lambda self, x: (self.policy(x), self.value(x)), value=ResidualStack(2), policy=ResidualStack(2)
    )
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    te = torchEmber(model, every=100)
    for step in range(5):
        if step == 3:
            model.value.blocks[1].linear.bias.data[0] = torch.nan
        optimizer.zero_grad()
        sum(output.sum() for output in model(torch.randn(3, 4))).backward()
        optimizer.step()
    te.close()
    assert "value.blocks.1.linear: first NaN at step 3, in its bias" in capsys.readouterr().err


def test_rows_are_stored_when_printing_nan_alert_fails():
    model, closed_stream = build_mlp(), io.StringIO()
    closed_stream.close()
    with (
        pytest.warns(EmberWarning, match="Printing failed"),
        redirect_stderr(closed_stream),
        torchEmber(model) as te,
    ):
        model(torch.full((3, 4), torch.nan))
    assert te.run.stats("", "output").cnt_nan.tolist() == [6]
