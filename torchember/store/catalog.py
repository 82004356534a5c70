"""`Catalog`, which lists, opens, tags and deletes the runs in a log directory."""

import os
import shutil
import threading
from collections import OrderedDict
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

lazy import filelock

from torchember.errors import InvalidArgumentError, NotFound, StorageError
from torchember.schema.names import format_suggestion, validate_tags
from torchember.store.files import layout, writer_lock
from torchember.store.files.directory import Directory, Listing, Location, is_url, open_directory
from torchember.store.files.documents import describe_error, write_document
from torchember.store.files.threads import map_in_threads
from torchember.store.read.run_info import RunInfo, is_run_directory
from torchember.store.read.stored_run import StoredRun
from torchember.store.read.summary import Summary, separate_phases

_MAX_OPEN_RUNS = 32
_LISTED_META_FIELDS = ("id", "start", "end", "user", "host", "model", "status", "error", "tags", "world_size")
_PATH_PREFIXES = ("./", "../", "~/", ".\\", "..\\", "~\\")

_TAGS_LOCK_FILE = ".tags.lock"  # exists only during an update
_TAGS_LOCK_TIMEOUT_S = 30
_TAGS_LEASE_S = 10  # the lock of a killed process expires after this time


class _ScanResult(NamedTuple):
    """The summary of a directory that is a run, or else its subdirectories, which may be runs."""

    summary: dict[str, Any] | None
    subdirectories: list[str]
    change_token: object = None  # `summary` is valid while this is unchanged; None if it must be read on every scan


class Catalog:
    """The runs in `logdir`. It is thread-safe and reads only what has changed, so a server should keep one instance."""

    def __init__(self, logdir: Location | None = None) -> None:
        self.directory = open_directory(logdir)
        self.location = self.directory.location
        self._scanned_runs: dict[str, _ScanResult] = {}
        self._open_runs: OrderedDict[str, StoredRun] = OrderedDict()  # in LRU order
        self._lock = threading.Lock()
        self._scan_lock = threading.Lock()  # a scan that waits for another then finds the summaries cached

    def list_names(self) -> list[str]:
        return sorted(summary["name"] for summary in self.list_summaries())

    def list_summaries(self) -> list[dict[str, Any]]:
        """Return each run's entry in the run list, newest first. A run that cannot be read has the status "unreadable".

        Raises:
            StorageError: If the log directory cannot be listed.
        """
        runs: dict[str, _ScanResult] = {}
        names = self._list_top_level_directories()
        thread_count = self.directory.thread_count if self.directory.is_remote else 1  # local scans are GIL-bound
        with self._scan_lock:
            for _ in range(layout.MAX_NAME_DEPTH):
                results = dict(zip(names, map_in_threads(self._scan_directory, names, thread_count), strict=True))
                runs |= {name: result for name, result in results.items() if result.summary}
                names = [f"{name}/{child}" for name, result in results.items() for child in result.subdirectories]
            self._scanned_runs = runs
        summaries = separate_phases([result.summary for result in runs.values() if result.summary])
        return sorted(summaries, key=lambda summary: (str(summary["start"] or ""), summary["name"]), reverse=True)

    def open_run(self, name: str) -> StoredRun:
        """Return the refreshed reader of the run `name`.

        Raises:
            InvalidArgumentError: If `name` is not a valid run name.
            NotFound: If the run does not exist.
            StorageError: If the run cannot be read.
        """
        directory = self.directory.get_subdirectory("/".join(layout.split_run_name(name)))
        with self._lock:
            run = self._open_runs.get(name)
        try:
            if run is None:
                run = StoredRun(directory, name)
            else:
                run.refresh()
        except NotFound:
            suggestion = format_suggestion(name, self.list_names())
            raise NotFound(f"There is no run {name!r} in {self.location}.{suggestion}") from None
        except StorageError:
            raise
        except OSError as error:
            raise StorageError(f"Cannot read the run {name!r}: {describe_error(error)}.") from error
        with self._lock:
            run = self._open_runs.setdefault(name, run)
            self._open_runs.move_to_end(name)
            while len(self._open_runs) > _MAX_OPEN_RUNS:
                self._open_runs.popitem(last=False)
        return run

    def find_run(self, name_or_path: Location) -> StoredRun:
        """Like `open_run`, but also accept the path or URL of a run directory.

        It can open any location, so never pass it a value from an HTTP request.
        """
        if not isinstance(name_or_path, str | os.PathLike):
            raise InvalidArgumentError(f"A run must be given by its name or path, not {type(name_or_path).__name__}.")
        reference = os.fspath(name_or_path).rstrip("/")
        if not (is_url(reference) or os.path.isabs(reference) or reference.startswith(_PATH_PREFIXES)):
            try:
                return self.open_run(reference)
            except NotFound, InvalidArgumentError:
                if not reference or not is_run_directory(open_directory(reference).list_entries()):
                    raise
        directory = open_directory(reference)
        is_in_logdir = directory.location.startswith(self.location + ("/" if directory.is_remote else os.sep))
        name = directory.location[len(self.location) + 1 :] if is_in_logdir else os.path.basename(directory.location)
        return StoredRun(directory, name.replace(os.sep, "/"))

    def update_tags(self, name: str, add: Iterable[str] = (), remove: Iterable[str] = ()) -> list[str]:
        """Add and remove tags of the run `name`, which may be recording, and return its tags.

        Raises:
            InvalidArgumentError: If a tag in `add` is invalid, or the log directory is remote.
            NotFound: If the run does not exist, or lacks a tag in `remove`.
            StorageError: If tags.json is corrupt or cannot be written, or its lock times out.
        """
        add, remove = validate_tags(add), list(remove)
        run = self.open_run(name)
        tags_path = run.directory.get_writable_path() / layout.TAGS_FILE
        lock_path = tags_path.with_name(_TAGS_LOCK_FILE)
        try:
            # The lock serializes this read-modify-write. It needs no `flock`, and only the permission that tags need.
            with filelock.SoftFileLease(lock_path, lease_duration=_TAGS_LEASE_S, timeout=_TAGS_LOCK_TIMEOUT_S):
                run.refresh()
                changes = run.read_document("tags") or {}
                if problems := [problem for problem in run.problems if problem.startswith(layout.TAGS_FILE)]:
                    raise StorageError(f"{problems[0]}. Correct or delete that file")
                if unknown_tags := [tag for tag in remove if tag not in run.tags]:
                    suggestion = format_suggestion(unknown_tags[0], run.tags)
                    raise NotFound(f"The run {name!r} has no tag {unknown_tags[0]!r}.{suggestion}")
                added = [tag for tag in dict.fromkeys([*changes.get("added", ()), *add]) if tag not in remove]
                removed = [tag for tag in dict.fromkeys([*changes.get("removed", ()), *remove]) if tag not in added]
                write_document(tags_path, {"added": added, "removed": removed})
        except OSError as error:
            raise StorageError(f"Cannot tag the run {name!r}: {describe_error(error).rstrip('.')}.") from error
        return self.open_run(name).tags

    def get_removable_run(self, name: str) -> StoredRun:
        """Return the run `name` if `remove_run` may delete it.

        Raises:
            InvalidArgumentError: If the run is remote or open in a process, or has no `writers` directory.
            NotFound: If the run does not exist.
        """
        run = self.open_run(name)
        path = run.directory.get_writable_path()
        if layout.WRITERS_DIRECTORY not in run.directory.list_entries().directories:
            raise InvalidArgumentError(
                f"{path} is not a run directory: it has no {layout.WRITERS_DIRECTORY!r} subdirectory. "
                "It was not deleted."
            )
        if run.status == "running":
            raise InvalidArgumentError(f"The run {name!r} is still running. Stop it first.")
        if any(map(writer_lock.is_locked, writer_lock.list_lock_files(path))):
            raise InvalidArgumentError(
                f"The run {name!r} is still open in a process of the job on {run.meta.get('host')}, which may be "
                "suspended. Stop it first."
            )
        return run

    def remove_run(self, name: str) -> None:
        """Delete a run directory and the parents that this leaves empty. Of a symbolic link, delete only the link."""
        path = self.get_removable_run(name).directory.get_writable_path()
        try:
            if path.is_symlink():
                path.unlink()
            else:
                shutil.rmtree(path)
        except OSError as error:
            raise StorageError(f"Cannot remove the run {name!r}: {error.strerror} ({error.filename}).") from error
        with suppress(OSError):
            for parent in path.parents[: name.count("/")]:
                parent.rmdir()

    def _list_top_level_directories(self) -> list[str]:
        try:
            listing = self.directory.list_entries()
        except StorageError:
            raise
        except OSError as error:
            raise StorageError(f"Cannot read {self.location}: {describe_error(error)}.") from error
        if not listing.files and not listing.directories:
            self.directory.check_can_hold_runs()
        return listing.directories

    def _scan_directory(self, name: str) -> _ScanResult:
        directory, cached = self.directory.get_subdirectory(name), self._scanned_runs.get(name)
        # Include run.json, because a copy or an editor may rewrite it without changing the directory.
        change_token = directory.get_change_token(layout.RUN_FILE)
        if cached and change_token and cached.change_token == change_token:
            return cached
        try:
            listing = directory.list_entries()
        except StorageError:
            raise
        except OSError:  # such as another user's directory
            return _ScanResult(None, [])
        if cached and cached.change_token == listing:
            return cached._replace(change_token=change_token or listing)
        if (summary := _read_run_summary(directory, name, listing)) is None:
            return _ScanResult(None, listing.directories)
        is_cacheable = summary["status"] != "running" and not summary["problems"]
        return _ScanResult(summary, [], (change_token or listing) if is_cacheable else None)


def _read_run_summary(directory: Directory, name: str, listing: Listing) -> dict[str, Any] | None:
    """Return the run list's entry, or None for a non-run directory. Reads rows only if summary.json is stale."""
    if not is_run_directory(listing):
        return None
    try:
        info = RunInfo(directory, name, listing)
        log_summary, meta = info.read_stored_summary() or StoredRun(directory, name).summary, info.meta
        meta_fields = {field: meta.get(field) for field in _LISTED_META_FIELDS}
        return {"name": name, **meta_fields, "config": info.config, **log_summary, "problems": info.problems}
    except NotFound:
        return None
    except Exception as error:  # one run must never prevent listing the others
        empty_fields = {**dict.fromkeys(_LISTED_META_FIELDS), "tags": [], "config": {}, **Summary().to_json()}
        return {"name": name, **empty_fields, "status": "unreadable", "problems": [str(error)]}
