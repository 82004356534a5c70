"""After any corruption of a file, the reader returns only intact rows and reports the file."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.runs import append_steps, make_stats_batch, write_run
from torchember import create_app, list_runs, open_run
from torchember.errors import EmberWarning
from torchember.store.catalog import Catalog
from torchember.store.files import journal
from torchember.store.write import sealing
from torchember.store.write.appender import CompactionPolicy
from torchember.store.write.run_writer import RunWriter


def read_everything(logdir):
    """Return the rows (as strings), documents and problems of the run "run"."""
    run = Catalog(logdir).open_run("run")
    tables = run.read_stats(rank="each"), run.read_scalars(rank="each", columns=["name", "step", "value"])
    rows = [repr(row) for table in tables for row in table.drop_columns(["series", "alignment_key"]).to_pylist()]
    documents = {name: run.read_document(name) for name in ("run", "structure", "state", "tags", "summary")}
    assert [summary["name"] for summary in Catalog(logdir).list_summaries()] == ["run"]
    assert run.summary["steps"] <= 8
    return rows, documents, run.problems


@pytest.fixture(scope="module")
def intact_logdir(tmp_path_factory):
    """A log directory whose run has every type of file: it has two ranks, journals, segments, a resume and a tag."""
    logdir = tmp_path_factory.mktemp("intact")
    write_run("run", logdir, steps=6, layers=1, ranks=2, hist=True)
    writer = RunWriter.resume(logdir, "run", {})
    writer.policy = CompactionPolicy(max_journal_frames=2, grace_period_s=0)
    writer.seek_to_step(4)
    for step in range(4, 8):
        append_steps(writer, [step], 1, seed=1)
    Catalog(logdir).update_tags("run", ["best"])
    return logdir


def flip_bit(data, rng):
    offset = rng.integers(len(data))
    return data[:offset] + bytes([data[offset] ^ 1 << rng.integers(8)]) + data[offset + 1 :]


def truncate_data(data, rng):
    return data[: rng.choice([0, 3, rng.integers(len(data)), len(data) - 1])]


def zero_tail(data, rng):
    return data[: rng.integers(len(data))].ljust(len(data), b"\0")


def overwrite_range(data, rng):
    offset = rng.integers(len(data))
    return (data[:offset] + rng.bytes(64) + data[offset + 64 :])[: len(data)]


def append_garbage(data, rng):
    return data + b"x" + rng.bytes(100)


@pytest.mark.parametrize("corrupt_data", [flip_bit, truncate_data, zero_tail, overwrite_range, append_garbage])
def test_corrupting_any_file_never_yields_wrong_values(corrupt_data, intact_logdir, logdir):
    intact_rows, intact_documents, intact_problems = read_everything(intact_logdir)
    assert intact_problems == []
    shutil.copytree(intact_logdir, logdir)
    rng = np.random.default_rng(list(corrupt_data.__name__.encode()))
    paths = sorted(path for path in (logdir / "run").rglob("*") if path.is_file() and path.suffix != ".lock")
    assert {path.suffix for path in paths} == {".json", ".journal", ".parquet"}
    for path in paths * 2:
        intact_data = path.read_bytes()
        path.write_bytes(corrupt_data(intact_data, rng))
        rows, documents, problems = read_everything(logdir)
        path.write_bytes(intact_data)
        assert set(rows) <= set(intact_rows), path
        assert len(set(rows)) == len(rows), path
        assert all(path.name in problem for problem in problems), path
        for name, document in documents.items():
            # A bit flip in the key "crc32" leaves an unverified document with one extra field.
            assert problems if document is None else intact_documents[name].items() <= document.items(), path
        # A truncated journal is indistinguishable from one that is still being written.
        may_be_growing = path.suffix == ".journal" and corrupt_data in (truncate_data, flip_bit)
        assert rows == intact_rows or problems or may_be_growing, path


def test_bit_flip_anywhere_in_journal_frame_is_detected(tmp_path):
    path, batch = tmp_path / "journal", make_stats_batch(step=[1, 2])
    frame = journal.FrameEncoder().encode_batch(batch)
    frame_size = journal.append_frame(path, 0, frame)
    journal.append_frame(path, frame_size, frame)
    data = path.read_bytes()
    for offset in [*range(12), *range(16, frame_size, 7)]:  # bytes 12 to 15 are padding
        corrupt_data = bytearray(data)
        corrupt_data[offset] ^= 1 << offset % 8
        frames = journal.parse_frames(bytes(corrupt_data))
        assert (frames.batches, frames.has_corrupt_frames) == ([batch], True)


def test_bit_flip_in_page_header_is_detected(logdir):
    """Parquet's own checksums do not cover page headers."""
    intact_rows = write_run(steps=2, layers=1).read_stats()
    (path,) = (logdir / "run" / "stats").iterdir()
    data = path.read_bytes()
    for offset in range(4, 60):
        path.write_bytes(data[:offset] + bytes([data[offset] ^ 1]) + data[offset + 1 :])
        run = Catalog().open_run("run")
        assert (len(intact_rows), len(run.read_stats())) == (10, 0)
        assert path.name in run.problems[0]


def test_intact_row_groups_of_corrupt_segment_are_read(logdir, monkeypatch):
    monkeypatch.setattr(sealing, "_choose_row_group_size", lambda row_count: 500)
    write_run(steps=500)
    intact_stats = open_run("run").stats()
    (path,) = (logdir / "run" / "stats").iterdir()
    data = bytearray(path.read_bytes())
    data[len(data) // 3] ^= 1
    path.write_bytes(data)
    run = open_run("run")
    version = run.stored.version
    with pytest.warns(EmberWarning, match=path.name):
        stats = run.stats()
    assert run.stored.version != version  # so that an open page reloads
    assert len(intact_stats) - 1000 <= len(stats) < len(intact_stats)
    assert len(stats.merge(intact_stats, on=["module", "ttype", "step", "mean", "std"])) == len(stats)


@pytest.mark.parametrize(
    ("pattern", "status"), [("stats/*.journal", None), ("stats/*.parquet", "finished"), ("structure.json", None)]
)
def test_temporarily_zeroed_tail_is_read_again_on_refresh(pattern, status, logdir):
    """On NFS, a file's size can become visible before its data, and no later listing shows a change."""
    write_run(steps=4, steps_per_append=1, status=status)
    (path,) = (logdir / "run").glob(pattern)
    data, stat = path.read_bytes(), path.stat()
    path.write_bytes(data[:-200] + bytes(200))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    run = Catalog().open_run("run")
    assert len(run.read_stats()) < 80 or path.suffix == ".json"
    assert path.name in run.problems[0]
    version = run.version
    path.write_bytes(data)
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    run.refresh()
    assert run.version != version
    assert (len(run.read_stats()), run.problems) == (80, [])


def test_corrupt_segment_falls_back_to_replaced_journal(logdir):
    write_run(steps=3, steps_per_append=1, status=None, policy=CompactionPolicy(max_journal_frames=2))
    (path,) = (logdir / "run" / "stats").glob("*.parquet")
    path.write_bytes(path.read_bytes()[:1000])
    assert len(Catalog().open_run("run").read_stats()) == 60


@pytest.mark.parametrize("index", [0, 1, 2])
def test_missing_segment_is_reported(index, logdir):
    write_run(steps=3, steps_per_append=1, policy=CompactionPolicy(max_journal_frames=1))
    path = sorted((logdir / "run" / "stats").iterdir())[index]
    path.unlink()
    (problem,) = Catalog().open_run("run").problems
    assert problem.endswith(": file is missing")
    assert Path(problem.partition("*")[0]).name in path.name


@pytest.mark.parametrize(("is_abandoned", "expected_counts"), [(False, (60, 0)), (True, (40, 1))])
def test_corrupt_journal_is_sealed_only_from_memory(logdir, is_abandoned, expected_counts):
    run = write_run(steps=3, steps_per_append=1, status=None)
    (path,) = (logdir / "run" / "stats").iterdir()
    path.write_bytes(b"????" + path.read_bytes()[4:])
    (RunWriter.resume(logdir, "run", {}) if is_abandoned else run.writers[0]).close()
    run.refresh()
    assert (len(run.read_stats()), len(run.problems)) == expected_counts


def test_run_with_corrupt_documents_is_listed_read_and_served(logdir):
    for name in ("good", "bad"):
        write_run(name)
    for path in [*(logdir / "bad").glob("*.json"), *(logdir / "bad" / "scalars").iterdir()]:
        path.write_bytes(b"\xff{")
    assert sorted(list_runs()["name"]) == ["bad", "good"]
    with pytest.warns(EmberWarning, match=r"run\.json.*structure\.json.*scalars/"):
        assert open_run("bad").stats("blocks.0.fc1").equals(open_run("good").stats("blocks.0.fc1"))
    client = create_app(logdir).test_client()
    for url in ("/api/runs", "/runs/bad", "/api/runs/bad/series?module=blocks.0.fc1&ttype=output&stat=std"):
        assert client.get(url).status_code == 200, url
    assert "structure.json" in client.get("/api/runs/bad").text
