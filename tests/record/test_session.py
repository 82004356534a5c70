"""The lifecycle of a recording session: attaching, forking, internal errors, resuming and exiting."""

import copy
import gc
import subprocess
import sys
import textwrap
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.record.models import ResidualStack, build_mlp, train_steps
from torchember import list_runs, open_run, torchEmber
from torchember.errors import EmberWarning
from torchember.record.buffer.row_buffer import RowBuffer


def run_script(body):
    header = "import torch\nfrom torchember import torchEmber\nmodel = torch.nn.Linear(4, 2)\n"
    return subprocess.run(
        [sys.executable, "-c", header + textwrap.dedent(body)], capture_output=True, text=True, timeout=120
    )


def test_attaching_again_finishes_previous_run():
    model = build_mlp()
    first = torchEmber(model, "same")
    train_steps(model, 1)
    second = torchEmber(model, "same")
    train_steps(model, 2)
    assert [len(te.run.stats("0", "output")) for te in (first, second)] == [1, 2]
    assert dict(list_runs()[["name", "status"]].values) == {"same": "finished", second.name: "running"}
    assert len(model._forward_hooks) == 1


def test_recorders_on_model_and_submodule_are_independent():
    model = ResidualStack()
    model_te, block_te = torchEmber(model), torchEmber(model.blocks[0])
    train_steps(model, 1)
    block_te.close()
    train_steps(copy.deepcopy(model), 1)
    train_steps(model, 1)
    assert (len(model_te.run.stats("blocks.0.act", "output")), len(block_te.run.stats("act", "output"))) == (2, 1)


def test_overlapping_optimizer_steps_in_two_threads_are_recorded_separately():
    barrier, models = threading.Barrier(2, timeout=30), [build_mlp(), build_mlp()]
    recorders = [torchEmber(model) for model in models]
    optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in models]
    for optimizer in optimizers:
        optimizer.register_step_post_hook(lambda *_: barrier.wait())
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(train_steps, models, [20, 20], optimizers))
    for te in recorders:
        assert te.run.stats("0", "update", "bias").step.tolist() == list(range(20))


@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_forked_workers_write_no_rows():
    model = build_mlp()
    te = torchEmber(model)

    def collate(rows):
        te.log(loss=1)
        return model(torch.stack(rows)).detach()

    model(torch.ones(1, 4))
    loader = torch.utils.data.DataLoader(
        torch.randn(8, 4), 2, num_workers=2, collate_fn=collate, multiprocessing_context="fork"
    )
    assert len(list(loader)) == 4
    assert len(te.run.stats("", "output")) == 1
    assert te.run.scalars().empty
    assert list_runs().status.tolist() == ["running"]


def test_recorder_holds_no_strong_reference_to_outputs_or_model():
    model = ResidualStack()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    name, outputs = torchEmber(model, every=2).name, []
    model.blocks[1].register_forward_hook(lambda module, args, output: outputs.append(weakref.ref(output)))
    train_steps(model, 4, optimizer)
    gc.collect()
    assert [output() for output in outputs] == [None] * 4
    weight = weakref.ref(model.stem.weight)
    del model, optimizer
    gc.collect()
    assert weight() is None
    for thread in threading.enumerate():
        if thread.name == "torchember":
            thread.join(30)
    assert list_runs()[["name", "status"]].values.tolist() == [[name, "finished"]]


def test_exception_in_hook_warns_once_and_training_continues(monkeypatch):
    torch.manual_seed(1)
    baseline_losses = train_steps(build_mlp(), 3)
    torch.manual_seed(1)
    model = build_mlp()
    te = torchEmber(model)
    with monkeypatch.context() as patch:
        patch.setattr(RowBuffer, "add_tensor_row", lambda *args: 1 / 0)
        with pytest.warns(EmberWarning, match="ZeroDivisionError") as caught:
            assert train_steps(model, 3) == baseline_losses
    assert len(caught) == 1
    train_steps(model, 1)
    assert "ZeroDivisionError" in te.run.stored.state["faults"][0]["message"]
    assert te.run.stats("0", "output")[["step", "call"]].values.tolist() == [[3, 0]]


def test_resume_appends_steps_or_supersedes_from_marked_step():
    model = build_mlp()
    for step_count, start_step in ((3, None), (3, None), (1, 4)):
        with torchEmber(model, "long", resume=True) as te:
            te.mark(attempt=str(start_step), **({} if start_step is None else {"step": start_step}))
            train_steps(model, step_count)
    rows = open_run("long").stats("", "output")
    assert rows[["step", "attempt"]].values.tolist() == [*([step, "None"] for step in range(4)), [4, "4"]]
    assert rows.batch.is_unique


@pytest.mark.parametrize(
    ("error", "status"),
    [(RuntimeError("training failed"), "failed"), (SystemExit(1), "failed"), (SystemExit(0), "finished")],
)
def test_exception_leaving_with_block_determines_run_status(error, status):
    with pytest.raises(type(error), match=str(error)), torchEmber(build_mlp()) as te:
        raise error
    assert te.run.stored.status == status


def test_stored_error_message_has_secrets_redacted():
    with pytest.raises(OSError, match="hunter2"), torchEmber(build_mlp()) as te:
        raise OSError("403 for url: https://ann:hunter2@example.org/data?token=abc123&page=2")
    assert te.run.meta["error"]["message"] == "403 for url: https://***@example.org/data?token=***&page=2"


def test_exit_without_close_flushes_rows_and_imports_no_pandas_flask_or_plotly():
    result = run_script("""
        import atexit, sys
        atexit.register(lambda: print(sorted({"pandas", "flask", "plotly"} & set(sys.modules))))
        torchEmber(model, "unclosed")
        model(torch.randn(4)).sum().backward()
        assert "torch._dynamo" not in sys.modules
        optimizer = torch.optim.SGD(model.parameters())
        optimizer.step()
        for _ in range(4):
            model(torch.randn(4)).sum().backward()
            optimizer.step()
        raise KeyError("uncaught")
    """)
    assert (result.stdout, result.stderr.splitlines()[-1]) == ("[]\n", "KeyError: 'uncaught'")
    run = open_run("unclosed")
    assert run.stats("", "grad", "bias").step.tolist() == [0, 1, 2, 3, 4]
    assert (run.stored.status, run.meta["error"]) == ("failed", {"type": "KeyError", "message": "'uncaught'"})
