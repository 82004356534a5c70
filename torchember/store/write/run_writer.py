"""`RunWriter`, which writes one process's part of a run. No two processes append to one file."""

import getpass
import os
import shutil
import socket
import threading
import time
import warnings
from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa

from torchember.errors import EmberWarning, InvalidArgumentError, NotFound, StorageError
from torchember.schema.columns import FORMAT_VERSION
from torchember.store.files import documents, layout
from torchember.store.files.directory import Directory, Location, open_directory
from torchember.store.files.layout import SCALARS_LOG, STATS_LOG, Stream
from torchember.store.read.run_info import RunInfo, get_pid_namespace
from torchember.store.read.stored_run import StoredRun
from torchember.store.read.summary import Summary
from torchember.store.write import ownership
from torchember.store.write.appender import Appender, CompactionPolicy, seal_abandoned_journals

_COMPACTION_BUDGET_S = 0.2  # per call, because `close` or a reader in this process may be waiting
_COMPACTION_BUDGET_PER_ROW_S = 5e-6  # extends the budget after a large append, so that no backlog builds up
_SUMMARY_INTERVAL_S = 0.4  # below the recorder's flush interval, so that the summary is usually current after a kill
_MAX_SUMMARIZED_STEPS = 1_000_000  # summed over the ranks


def format_timestamp(timestamp: float) -> str:
    """Format seconds since the epoch as ISO 8601, in UTC with milliseconds."""
    return datetime.fromtimestamp(timestamp, UTC).isoformat(timespec="milliseconds")


def _add_default_meta(meta: dict[str, Any]) -> dict[str, Any]:
    """Return `meta` with the fields of a new run.json that it lacks."""
    user = None
    with suppress(KeyError, OSError):  # a container's user often has no name
        user = getpass.getuser()
    return {
        "format": FORMAT_VERSION,
        "id": os.urandom(8).hex(),
        "start": format_timestamp(time.time()),
        "user": user,
        "host": socket.gethostname(),
        "status": "running",
        "resumes": 0,
        **meta,
    }


def _choose_resume_count(run: RunInfo, rank: int, is_resuming: bool) -> int:
    """Return the run's latest resume count, plus 1 if `is_resuming` or if `rank` already wrote with that count."""
    file_names = run.directory.get_subdirectory(layout.WRITERS_DIRECTORY).list_entries().files
    if not (writers := layout.parse_writer_file_names(file_names)):
        return 0
    latest_count = writers[-1][0]
    return latest_count + (is_resuming or (latest_count, rank) in writers)


class RunWriter:
    """Appends rows to a run. Construct it with `create`, `resume` or `join`.

    The process that calls `create` or `resume` is the leader, and also writes the run's JSON documents.

    It follows its directory through a rename. If the directory is deleted, or another writer resumes the run, nothing
    more is written to it, and later rows go to a new run.

    Attributes:
        path: The current run directory.
        name: The run name, including any suffix that `create` added.
        next_step: The step at which a resumed run continues.
        next_batch: The batch at which a resumed run continues.
        policy: When files are sealed and merged. It can be replaced before the first rows are added.
    """

    def __init__(
        self, path: Path, name: str, meta: dict[str, Any], rank: int, resume_count: int, is_leader: bool
    ) -> None:
        self.path, self.name, self.rank, self._is_leader = path, name, rank, is_leader
        self.next_step = self.next_batch = 0
        self._meta = meta
        self._world_size = max(meta.get("world_size") or 1, rank + 1)
        self.policy = CompactionPolicy.for_ranks(self._world_size)
        self._stream = Stream(resume_count, 0, rank, 0)
        self._appenders: dict[layout.Log, Appender] = {}
        self._journal_counts: dict[str, dict[str, int]] = {log.name: {} for log in layout.LOGS}  # of closed streams
        self._pending_scalars: pa.RecordBatch | None = None  # a batch whose write failed after its stats were written
        self._summary = Summary()
        self._next_summary_time = self._next_heartbeat_time = 0.0
        self._last_step = -1
        self._is_closed = False
        self._lock, self._meta_lock = threading.RLock(), threading.Lock()
        self._maintenance_lock = threading.RLock()  # held during slow disk I/O, so never acquire it inside `_lock`
        self._logdir = path.parents[name.count("/")]
        self._documents: dict[str, dict[str, Any]] = {}  # the latest versions, for `_continue_in_new_run`
        self._is_directory_lost = False
        self._claim_directory()

    @classmethod
    def create(cls, logdir: Location | None, name: str, meta: dict[str, Any], rank: int = 0) -> RunWriter:
        """Create a run. If `name` exists, add the suffix `_2`, `_3` and so on; `mkdir` makes that choice atomic.

        Raises:
            InvalidArgumentError: If `name` is invalid or inside another run, or `logdir` is a remote URL.
            StorageError: If the directory cannot be written.
        """
        with ownership.prepare_run_path(logdir, name) as requested_path:
            suffix = ownership.create_unique_directory(requested_path)
            path = requested_path.with_name(requested_path.name + suffix)
            try:
                writer = cls(path, name + suffix, _add_default_meta(meta), rank, resume_count=0, is_leader=True)
                writer._write_summary()
            except BaseException:
                shutil.rmtree(path, ignore_errors=True)
                raise
            return writer

    @classmethod
    def resume(cls, logdir: Location | None, name: str, meta: dict[str, Any], rank: int = 0) -> RunWriter:
        """Continue a run at `next_step` and `next_batch`, or create it if it does not exist.

        Raises:
            InvalidArgumentError: As in `create`, if the directory is neither a run nor empty, or if another
                process is recording the run.
            StorageError: If the directory cannot be written, or the run has a newer format.
        """
        with ownership.prepare_run_path(logdir, name) as path:
            path.mkdir(exist_ok=True)
            directory = Directory(str(path))
            listing = directory.list_entries()
            if layout.RUN_FILE not in listing.files and layout.WRITERS_DIRECTORY not in listing.directories:
                if listing.directories or any(not file_name.startswith(".") for file_name in listing.files):
                    raise InvalidArgumentError(f"Cannot resume {name!r}: {path} is not a run and is not empty.")
                documents.write_document(path / layout.RUN_FILE, _add_default_meta(meta))
            try:
                run = StoredRun(directory, name)
            except NotFound as error:
                raise InvalidArgumentError(f"Cannot resume {name!r}. {error}") from error
            return cls._open_existing(run, meta, rank, is_resuming=True)

    @classmethod
    def join(cls, logdir: Location | None, name: str, rank: int) -> RunWriter:
        """Write as the non-leader `rank` to a run that the leader has created or resumed.

        Raises:
            NotFound: If the run does not exist.
            StorageError: If the directory cannot be written.
        """
        path = open_directory(logdir).get_writable_path().joinpath(*layout.split_run_name(name))
        run = StoredRun(Directory(str(path)), name)
        with ownership.prepare_run_path(logdir, name):
            return cls._open_existing(run, {}, rank, is_resuming=False)

    @classmethod
    def _open_existing(cls, run: StoredRun, meta: dict[str, Any], rank: int, is_resuming: bool) -> RunWriter:
        resume_count = _choose_resume_count(run, rank, is_resuming)
        if is_resuming and resume_count:
            ownership.check_resumable(run, resume_count - 1)
            run.refresh()
        stored_meta = run.read_document("run") or {}
        kept_fields = {key: value for key, value in stored_meta.items() if key not in ("end", "error")}
        new_fields = {key: value for key, value in meta.items() if value or key not in kept_fields}
        meta = _add_default_meta({**kept_fields, **new_fields, "status": "running", "host": socket.gethostname()})
        writer = cls(Path(run.directory.location), run.name, meta, rank, resume_count, is_leader=is_resuming)
        writer.next_step, first_empty_step, writer.next_batch = run.get_resume_point(resume_count)
        writer._stream = writer._stream._replace(from_step=first_empty_step)
        if resume_count:
            for log in layout.LOGS:
                seal_abandoned_journals(writer.path, log, resume_count, rank, writer._world_size)
        writer._restore_summary(before_step=None)
        writer._write_summary()
        return writer

    def seek_to_step(self, step: int) -> None:
        """Continue at `step`. Once rows are added, they supersede the run's rows from `step` on, which stay on disk."""
        with self._maintenance_lock, self._lock:
            if self._stream.seek_count and self._appenders and step >= self._last_step:
                return
            self._locate_directory()
            self._close_appenders()
            self._stream = self._stream._replace(seek_count=self._stream.seek_count + 1, from_step=step)
            self.next_step = step

    def append(self, stats: pa.RecordBatch | None, scalars: pa.RecordBatch | None) -> None:
        """Call `add_rows`, and then `run_maintenance` with a time budget that grows with the number of rows."""
        self.add_rows(stats, scalars)
        row_count = sum(len(batch) for batch in (stats, scalars) if batch)
        self.run_maintenance(max(_COMPACTION_BUDGET_S, _COMPACTION_BUDGET_PER_ROW_S * row_count))

    def add_rows(self, stats: pa.RecordBatch | None, scalars: pa.RecordBatch | None) -> None:
        """Append rows to the two logs.

        Raises:
            InvalidArgumentError: If a batch does not have its log's schema, or the run is closed.
            OSError: If writing fails, for example on a full disk. No row was added, so the call can be repeated.
        """
        batches = [(log, batch) for log, batch in ((STATS_LOG, stats), (SCALARS_LOG, scalars)) if batch]
        for log, batch in batches:
            if not batch.schema.equals(log.schema):
                raise InvalidArgumentError(f"{log.name} must have the schema of that log, not:\n{batch.schema}")
        with self._lock:
            if self._is_closed:
                raise InvalidArgumentError(f"The run {self.name!r} is closed.")
            if batches and not self._locate_directory():
                self._continue_in_new_run()
            if batches and not self._appenders:
                if self._stream.seek_count:
                    self._restore_summary(before_step=self._stream.from_step)
                self._appenders = {log: Appender(self.path, log, self._stream, self.policy) for log in layout.LOGS}
            self._flush_pending_scalars()
            for index, (log, batch) in enumerate(batches):
                try:
                    self._appenders[log].append(batch)
                except OSError:
                    if index == 0:
                        raise
                    self._pending_scalars = batch  # raising here would make a retry write the stats twice
                (self._summary.add_stats if log is STATS_LOG else self._summary.add_scalars)(batch)
            if batches:
                self._last_step, self._next_heartbeat_time = batches[-1][1]["step"][-1].as_py(), 0.0

    def write_document(self, name: str, document: dict[str, Any]) -> None:
        """Replace `<name>.json`. A non-leader rank writes only its own "state" document, and ignores other names."""
        with self._lock:
            self._documents[name] = document
            if not self._locate_directory():
                return
        if self._is_leader:
            documents.write_document(self.path / f"{name}.json", document)
        elif name == "state":
            file_name = layout.format_state_file_name(self.rank)
            documents.write_document(self.path / layout.WRITERS_DIRECTORY / file_name, document)

    def update_meta(self, **fields: Any) -> None:
        """Set fields of run.json. Only the leader writes the file."""
        self._locate_directory()
        with self._meta_lock:
            self._meta = {**self._meta, **fields}
            if self._is_leader and not self._is_directory_lost:
                documents.write_document(self.path / layout.RUN_FILE, self._meta)

    def set_status(self, status: str, error: dict[str, str] | None = None) -> None:
        """Store `status`, `error` and a current summary, as `close` would, but stay open for more rows."""
        with self._maintenance_lock:
            if not self._is_closed and self._locate_directory():
                end = None if status == "running" else format_timestamp(time.time())
                self.update_meta(status=status, end=end, error=error)
                self._write_summary()

    def run_maintenance(self, budget_s: float = _COMPACTION_BUDGET_S) -> None:
        """Renew the heartbeat, and seal and merge for about `budget_s`. Another thread may add rows meanwhile."""
        with self._maintenance_lock:
            if self._is_closed or not self._locate_directory():
                return
            with self._lock, suppress(OSError):
                self._flush_pending_scalars()
            now = time.monotonic()
            if now >= max(self._next_summary_time, self._next_heartbeat_time):
                with suppress(OSError):
                    self._write_summary()
            for appender in reversed(self._appenders.values()):  # scalars first, because they take little time
                appender.compact_until(now + budget_s)

    def close(self, status: str = "finished", error: dict[str, str] | None = None) -> None:
        """Seal the logs and store the run's final status. A second call does nothing.

        Args:
            status: "finished" or "failed".
            error: The `type` and `message` of the exception that failed the run.

        Raises:
            OSError: If a document or the last scalars could not be written.
        """
        with self._maintenance_lock, self._lock, ExitStack() as cleanup:
            if self._is_closed:
                return
            self._is_closed = True
            cleanup.callback(lambda: self._writer_lock.release(self.path))
            if not self._locate_directory():
                return
            self._meta = {**self._meta, "status": status, "end": format_timestamp(time.time()), "error": error}
            with suppress(OSError):
                self._write_summary()  # before sealing, because the last rank to seal replaces it with a merged one
            self._close_appenders()
            self._write_writer_info(journals=self._journal_counts)
            self.update_meta()
            if not self._is_leader and status == "failed":
                failure = {"start": self._stream.resume_count, "error": {**(error or {}), "rank": self.rank}}
                documents.write_document(self.path / layout.FAILURE_FILE, failure)
            if self._world_size > 1:
                self._write_merged_summary()
            if self._pending_scalars is not None:
                raise StorageError(
                    f"Cannot write the last {len(self._pending_scalars)} scalar rows of the run {self.name!r}."
                )

    def _claim_directory(self) -> None:
        """Take this process's lock in `path`, and write the documents that announce it."""
        resume_count = self._stream.resume_count
        for subdirectory in (layout.WRITERS_DIRECTORY, STATS_LOG.name, SCALARS_LOG.name):
            (self.path / subdirectory).mkdir(exist_ok=True)
        lock_rank = None if self._is_leader else self.rank
        self._writer_lock = ownership.acquire_lock(self.path, self._meta["id"], resume_count, lock_rank)
        self._is_directory_lost = False
        self.update_meta(resumes=resume_count)
        self._write_writer_info()

    def _locate_directory(self) -> bool:
        """Update `path` and `name` if the run directory was moved. Return False if this writer no longer has one."""
        with self._lock:
            lock = self._writer_lock
            if lock.is_in_directory(self.path):
                self._is_directory_lost = False
            elif not self._is_directory_lost:
                candidates = chain(lock.get_kernel_run_paths(), ownership.iter_run_paths(self._logdir))
                if path := next(filter(lock.has_moved_to, candidates), None):
                    self._set_path(path)
                self._is_directory_lost = path is None
            return not self._is_directory_lost

    def _set_path(self, path: Path) -> None:
        resolved_path, logdir = path.resolve(), self._logdir.resolve()
        if not resolved_path.is_relative_to(logdir):
            self._logdir = logdir = resolved_path.parent
        self.name = resolved_path.relative_to(logdir).as_posix()
        self.path = self._logdir / self.name
        for appender in self._appenders.values():
            appender.set_run_path(self.path)

    def _continue_in_new_run(self) -> None:
        """Create a run for the rows that follow the loss of the directory. A non-leader rank joins the leader's."""
        lost_name, lost_id = self.name, self._meta["id"]
        if self._is_leader:
            with ownership.prepare_run_path(self._logdir, lost_name) as path:
                path = path.with_name(path.name + ownership.create_unique_directory(path))
            run_id = os.urandom(8).hex()
        else:
            path, run_id = ownership.find_continuation(self._logdir, lost_id)
        self._appenders, self._journal_counts = {}, {log.name: {} for log in layout.LOGS}
        self._summary = Summary()
        self._set_path(path)
        with self._meta_lock:
            self._meta = {**self._meta, "id": run_id, "continues": lost_id}
        self._claim_directory()
        for name, document in list(self._documents.items()):
            self.write_document(name, document)
        warnings.warn(
            f"The run {lost_name!r} was deleted, or resumed by another recorder. Recording continues in {self.path}.",
            EmberWarning,
            stacklevel=1,
        )

    def _close_appenders(self) -> None:
        if self._is_directory_lost:
            self._appenders = {}
        with suppress(OSError):
            self._flush_pending_scalars()
        for log, appender in self._appenders.items():
            appender.close()
            self._journal_counts[log.name] |= appender.journal_counts
        self._appenders = {}

    def _flush_pending_scalars(self) -> None:
        if self._pending_scalars is not None and self._appenders:
            self._appenders[SCALARS_LOG].append(self._pending_scalars)
            self._pending_scalars = None

    def _write_writer_info(self, **fields: Any) -> None:
        file_name = layout.format_writer_file_name(self._stream.resume_count, self.rank)
        writer_info = {"world_size": self._world_size, **fields}
        documents.write_document(self.path / layout.WRITERS_DIRECTORY / file_name, writer_info)

    def _write_summary(self, merged_summary: Summary | None = None) -> None:
        """Write summary.json, which includes the heartbeat. A non-leader rank writes only a `merged_summary`."""
        now = time.monotonic()
        self._next_summary_time, self._next_heartbeat_time = (
            now + _SUMMARY_INTERVAL_S,
            now + ownership.HEARTBEAT_INTERVAL_S,
        )
        if not self._is_leader and not merged_summary:
            return
        with self._lock:
            log_summary = (merged_summary or self._summary).to_json(self._meta["status"] == "finished")
            journal_sizes = {
                path: size for appender in self._appenders.values() for path, size in appender.journal_sizes.items()
            }
        document = {
            "heartbeat": time.time(),
            "pid": os.getpid(),
            "space": get_pid_namespace(),
            "status": self._meta["status"],
            "rank": self.rank,
            "ends": journal_sizes,
            "logs": log_summary,
        }
        documents.write_document(self.path / layout.SUMMARY_FILE, document)

    def _restore_summary(self, before_step: int | None) -> None:
        """Initialize the leader's summary from its rank's stored rows below `before_step`."""
        if self._is_leader and self.rank in (run := StoredRun(Directory(str(self.path)), self.name)).ranks:
            self._summary = run.compute_summary(self.rank, before_step)

    def _write_merged_summary(self) -> None:
        """Summarize all ranks if this one is the last to close, unless reading them would delay the job's exit."""
        files = layout.select_covering_files(layout.parse_log_files(os.listdir(self.path / SCALARS_LOG.name)))
        ranks = {file.stream.rank for file in files if file.stream.resume_count == self._stream.resume_count}
        is_last_rank = len(ranks) > 1 and all(file.is_segment for file in files)
        if is_last_rank and self._summary.step_count * len(ranks) <= _MAX_SUMMARIZED_STEPS:
            self._write_summary(StoredRun(Directory(str(self.path)), self.name).compute_summary())
