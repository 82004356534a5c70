"""Under torch.compile, rows match eager mode, with no graph break and no extra recompilation."""

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

from tests.record.models import ResidualBlock, ResidualStack, get_scalar_rows, get_unobserved_reasons
from tests.record.reference import ReferenceRecorder, assert_row_matches, get_single_row
from torchember import torchEmber
from torchember.torch_private import compile_cache

BATCH_SIZES = (3, 4, 5, 6, 7)


@pytest.fixture(autouse=True)
def reset_dynamo():
    torch._dynamo.config.skip_nnmodule_hook_guards = True
    compile_cache._checked_code.clear()
    torch._dynamo.reset()


def train_on_batches(model, reference=None, batch_sizes=BATCH_SIZES):
    torch.manual_seed(1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step, batch_size in enumerate(batch_sizes):
        if reference:
            reference.step = step
        optimizer.zero_grad()
        model(torch.randn(batch_size, 4)).square().mean().backward()
        if reference:
            reference.record_parameters()
        optimizer.step()


def compile_whole_model(model, **options):
    return torch.compile(model, **options)


def compile_in_place(model, **options):
    model.compile(**options)
    return model


def compile_blocks(model, **options):
    for index, block in enumerate(model.blocks):
        model.blocks[index] = torch.compile(block, **options)
    return model


def compile_blocks_in_place(model, **options):
    for block in model.blocks:
        block.compile(**options)
    return model


def compile_calling_function(model, **options):
    class Caller:
        parameters = model.parameters
        __call__ = staticmethod(torch.compile(lambda x: model(x) * 1, **options))

    return Caller()


def build_sequential():
    return nn.Sequential(nn.Linear(4, 8), ResidualBlock(), ResidualBlock())


def build_checkpointed_stack():
    return ResidualStack(2, call_block=lambda block, x: checkpoint(block, x, use_reentrant=False))


def compute_expected_rows(build_model):
    torch.manual_seed(0)
    model = build_model()
    reference = ReferenceRecorder(model)
    train_on_batches(model, reference)
    return reference.rows


@pytest.mark.parametrize(
    ("build_model", "compile_model", "attach_first", "block"),
    [
        (ResidualStack, compile_whole_model, True, "blocks.1"),
        (build_sequential, compile_whole_model, False, "1"),
        (ResidualStack, compile_in_place, False, "blocks.1"),
        (ResidualStack, compile_calling_function, True, "blocks.1"),
        (lambda: ResidualStack(12), compile_blocks, False, "blocks.11"),
        (lambda: ResidualStack(12), compile_blocks_in_place, True, "blocks.11"),
        (build_checkpointed_stack, compile_whole_model, True, "blocks.1"),
    ],
)
def test_compiled_rows_match_eager_without_recompilation(build_model, compile_model, attach_first, block):
    baseline_counter = CompileCounterWithBackend("eager")
    train_on_batches(compile_model(build_model(), backend=baseline_counter, fullgraph=True))
    torch._dynamo.reset()
    settings = torch._dynamo.config.get_config_copy()
    torch.manual_seed(0)
    model, counter = build_model(), CompileCounterWithBackend("aot_eager")
    te = torchEmber(model, every=2) if attach_first else None
    model = compile_model(model, backend=counter, fullgraph=True)
    te = te or torchEmber(model, every=2)
    train_on_batches(model)
    assert counter.frame_count == baseline_counter.frame_count
    assert torch._dynamo.config.get_config_copy() == settings | {"skip_nnmodule_hook_guards": False}
    expected, rows = compute_expected_rows(build_model), te.run.stats()
    rows = rows[rows.ttype.isin(["input", "output", "weight", "grad"])]
    for row in rows.itertuples():
        assert_row_matches(row, expected[row.step, row.module, row.ttype, row.tname][0], row, rel=1e-4)
    for module, ttype in (("", "output"), (block, "input"), (block, "output"), (f"{block}.linear", "grad")):
        assert sorted(set(te.run.stats(module, ttype).step)) == [0, 2, 4]
    assert get_unobserved_reasons(te, f"{block}.act")["output"] == "compiled"


def test_include_records_modules_inside_blocks_under_inductor():
    torch.manual_seed(0)
    model = ResidualStack(1)
    te = torchEmber(model, include="*")
    train_on_batches(torch.compile(model, fullgraph=True), batch_sizes=BATCH_SIZES[:1])
    expected = compute_expected_rows(lambda: ResidualStack(1))
    for ttype, tname in (("input", "input"), ("output", "output")):
        assert_row_matches(
            get_single_row(te.run.stats("blocks.0.act", ttype)), expected[0, "blocks.0.act", ttype, tname][0], rel=1e-4
        )


@pytest.mark.parametrize("build_model", [ResidualStack, build_sequential])
def test_attaching_after_compiled_call_records_parameters_and_activations(build_model):
    model = torch.compile(build_model(), backend="aot_eager", fullgraph=True)
    train_on_batches(model, batch_sizes=(3,))
    te = torchEmber(model)
    train_on_batches(model, batch_sizes=(3, 3, 3))
    inner, name = ("blocks.0", "blocks.0.linear") if build_model is ResidualStack else ("1", "1.linear")
    assert te.run.stats(name, "weight", "bias").step.tolist() == [0, 1, 2]
    assert_row_matches(
        get_single_row(te.run.stats(name, "grad", "bias", step=2)), model._orig_mod.get_submodule(name).bias.grad
    )
    assert te.run.stats(inner, "output").step.tolist() == [0, 1, 2]


@pytest.mark.parametrize("is_twin_compiled_first", [True, False])
@pytest.mark.parametrize(("build_model", "block"), [(ResidualStack, "blocks.0"), (build_sequential, "1")])
def test_model_does_not_reuse_code_of_unrecorded_twin(build_model, block, is_twin_compiled_first):
    twin, model = (torch.compile(build_model(), backend="eager", fullgraph=True) for _ in range(2))
    if is_twin_compiled_first:
        train_on_batches(twin, batch_sizes=(3,))
    te = torchEmber(model)
    for _ in range(3):
        train_on_batches(twin, batch_sizes=(3,))
        train_on_batches(model, batch_sizes=(3,))
    assert te.run.stats(block, "output").step.tolist() == [0, 1, 2]


def test_compiling_between_recorded_steps_compiles_once_and_close_stops_recording():
    model, counter = ResidualStack(), CompileCounterWithBackend("aot_eager")
    te = torchEmber(model, every=3)
    train_on_batches(model, batch_sizes=(3, 3))
    compiled_model = torch.compile(model, backend=counter, fullgraph=True)
    train_on_batches(compiled_model, batch_sizes=[3] * 6)
    assert counter.frame_count == 1
    assert te.run.stats("blocks.1", "output").step.tolist() == [0, 3, 6]
    te.close()
    train_on_batches(compiled_model, batch_sizes=[3])
    assert te.run.stats().step.max() == 6


def test_compiled_encoder_layer_compiles_once_per_mode():
    model = nn.Sequential(nn.Linear(4, 8), nn.TransformerEncoderLayer(8, 2, 8, batch_first=True))
    te, counter = torchEmber(model), CompileCounterWithBackend("aot_eager")
    compiled_model = torch.compile(model, backend=counter, fullgraph=True)
    x = torch.randn(2, 3, 4)
    for _ in range(2):
        compiled_model.train()(x).sum().backward()
        with torch.no_grad():
            output = compiled_model.eval()(x)
    assert counter.frame_count == 2
    assert_row_matches(get_single_row(te.run.stats("1", "output", batch=3)), output)


@pytest.mark.filterwarnings("error:Dynamo does not know")
def test_compiled_training_step_with_graph_breaks_is_recorded():
    model = ResidualStack(1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    te = torchEmber(model)

    @torch.compile(backend="aot_eager")
    def train_step(x):
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        te.log(loss=loss)
        return loss

    losses = [train_step(torch.randn(3, 4)).item() for _ in range(3)]
    assert get_scalar_rows(te, "loss").value.tolist() == losses
    assert te.run.stats("blocks.0", "output").step.tolist() == [0, 1, 2]
    assert_row_matches(get_single_row(te.run.stats("head", "grad", "bias", step=2)), model.head.bias.grad)
