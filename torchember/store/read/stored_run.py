"""`StoredRun`, the reader of one run directory. The run may be finished, killed or still recording."""

import math
import threading
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from torchember.errors import NotFound
from torchember.schema import arrays
from torchember.schema.types import check_ttype
from torchember.store.files import layout
from torchember.store.files.directory import Directory, FileEntry
from torchember.store.files.layout import SCALARS_LOG, STATS_LOG, Log, LogFile, Stream
from torchember.store.files.threads import map_in_threads
from torchember.store.read.cell_query import CellQuery, SummarizedRows, estimate_read_fraction, execute_cell_query
from torchember.store.read.filters import IntegerFilter, Range, RowFilter
from torchember.store.read.log_reader import LogReader, LogSnapshot
from torchember.store.read.module_index import ModuleIndex, Node, build_tree_from_paths
from torchember.store.read.query import (
    ALL_SERIES,
    Query,
    Rank,
    SeriesMatch,
    execute_query,
    find_matching_series,
    resolve_columns,
)
from torchember.store.read.run_info import RunInfo
from torchember.store.read.summary import Summary

Names = Collection[str] | None  # None selects all

_LAST_BATCH_SEARCH_ROWS = 1 << 17
_MAX_LISTED_RANKS = 8


class Series(NamedTuple):
    """The key of one series in the stats log."""

    module: str
    ttype: str
    tname: str
    call: int


class ResumePoint(NamedTuple):
    """The position at which a resumed run continues."""

    next_step: int  # the number of steps taken
    first_empty_step: int  # above `next_step` if validation ran after the last step
    next_batch: int


@dataclass(frozen=True)
class LogManifest:
    """A description of the stats log's contents, for finding what changed between two reads."""

    files: frozenset[tuple[LogFile, int, int]]  # (file, row count, first step)
    global_state: object  # a change in it can affect any step

    def find_first_changed_step(self, earlier: LogManifest) -> float:
        """Return a step below which both manifests have the same rows. It is inf if nothing changed."""
        if self.global_state != earlier.global_state:
            return -math.inf
        return min((first_step for _, _, first_step in self.files ^ earlier.files), default=math.inf)


def _wrap_single_name(names: Names) -> Names:
    return [names] if isinstance(names, str) else names


class StoredRun(RunInfo):
    """A run's documents and logs as of the last `refresh`. It is thread-safe and keeps no file open."""

    def __init__(self, directory: Directory, name: str) -> None:
        super().__init__(directory, name)
        self._lock = threading.Lock()
        self._run_id: object = object()
        self._module_index: ModuleIndex | None = None
        self._writer_files: dict[str, FileEntry] | None = None
        self._refresh_logs()

    def refresh(self) -> None:
        """List the run's files again. Later calls read only those that changed."""
        with self._lock:
            self._apply_listing(self.directory.list_entries())
            self._refresh_logs()

    @property
    def version(self) -> str:
        """A token that changes whenever `refresh` finds a change other than a new heartbeat."""
        entries = sorted(
            (name, entry)
            for name, entry in self._files.items()
            if name != layout.SUMMARY_FILE and not name.startswith(".")
        )
        log_tokens = [(reader.change_token, reader.corruption_token) for reader in self._log_readers.values()]
        is_unreadable = [self.read_document(name) is None for name in ("run", "structure", "state")]
        fingerprint = repr((self._run_id, self.status, entries, log_tokens, is_unreadable)).encode()
        return f"{zlib.crc32(fingerprint):08x}{zlib.adler32(fingerprint):08x}"

    @property
    def ranks(self) -> list[int]:
        """The ranks that have written rows, in ascending order."""
        return sorted({stream.rank for stream in self._list_streams()})

    @property
    def is_empty(self) -> bool:
        return not self.list_scalar_names() and not self.list_series()

    @property
    def structure(self) -> Node:
        """The root of the module tree."""
        return self._get_module_index().structure

    @property
    def modules(self) -> dict[str, Node]:
        """The nodes of the module tree by path, in pre-order."""
        return self._get_module_index().nodes

    @property
    def state(self) -> dict[str, Any]:
        """The contents of state.json, with the faults and the NaN origins of the other ranks added."""
        state, ranks = self.read_document("state") or {}, self.ranks
        rank_states = self._read_writer_documents([layout.format_state_file_name(rank) for rank in ranks])
        faults = [
            {**fault, "message": f"Rank {rank}: {fault.get('message')}"}
            for rank, rank_state in zip(ranks, rank_states, strict=True)
            for fault in rank_state.get("faults", ())
        ]
        origins = [
            {**origin, "rank": rank}
            for rank, rank_state in zip(ranks, rank_states, strict=True)
            for origin in rank_state.get("non_finite", ())
        ]
        added = {"faults": faults, "non_finite": origins}
        return state | {key: [*state.get(key, ()), *items] for key, items in added.items() if items}

    @property
    def summary(self) -> dict[str, Any]:
        """The run's `Summary.to_json()`: from summary.json if that is current, otherwise computed from the logs."""
        if stored_summary := self.read_stored_summary():
            return stored_summary
        # An unfinished run is summarized from one rank, because merging hundreds is too slow for the run list.
        is_finished = self.status == "finished"
        return self.compute_summary(None if is_finished else min(self.ranks, default=None)).to_json(is_finished)

    @property
    def step_count(self) -> int:
        """The number of steps taken. It comes from the logs until the run is closed: the summary lags by up to 1 s."""
        if self.status in ("finished", "failed"):
            return self.summary["steps"]
        return self.get_resume_point(math.inf).next_step

    @property
    def problems(self) -> list[str]:
        """The corrupt or missing files, each as "path: reason". A corrupt row group is listed once it has been read."""
        writers = layout.parse_writer_file_names(self._list_writer_files())
        writer_infos = self._read_writer_documents([layout.format_writer_file_name(*writer) for writer in writers])
        log_problems = []
        for log, reader in self._log_readers.items():
            journal_counts: dict[str, int] = {}
            for writer_info in writer_infos:
                journal_counts |= writer_info.get("journals", {}).get(log.name, {})
            log_problems += reader.find_problems(journal_counts)
        self.read_document("structure")  # reading a document verifies it
        self.read_document("state")
        return super().problems + log_problems

    def resolve_module(self, module: str) -> str:
        """Return the path of `module`, which is a path, label or long name.

        Raises:
            NotFound: If the run has no such module.
        """
        try:
            return self._get_module_index().resolve_path(module, self.name)
        except NotFound:
            # A module that was removed from the model during the run has rows, but is not in the tree.
            if any(series.module == module for series in self.list_series([module])):
                return module
            raise

    def list_series(self, modules: Names = None) -> list[Series]:
        """Return the series of the module paths `modules` that have rows, sorted by `ttype` and then by module."""
        find_series = partial(find_matching_series, matches=self._build_matches(modules, None, None))
        matching_series = self._log_readers[STATS_LOG].run_on_snapshot(find_series)
        return [Series(module, ttype, tname, call) for (ttype, module, tname, call), _ in matching_series]

    def list_scalar_names(self) -> list[str]:
        find_series = partial(find_matching_series, matches=ALL_SERIES)
        return [name for (name,), _ in self._log_readers[SCALARS_LOG].run_on_snapshot(find_series)]

    def read_stats(
        self,
        modules: Names = None,
        ttypes: Names = None,
        tnames: Names = None,
        *,
        steps: Range | np.ndarray | None = None,
        batches: Range | np.ndarray | None = None,
        non_finite: bool = False,
        columns: Sequence[str] | None = None,
        rank: Rank = None,
    ) -> pa.Table:
        """Read rows of the stats log. For each filter, None selects all.

        Args:
            modules: Module paths.
            ttypes: Tensor types.
            tnames: Tensor names.
            steps: An inclusive range or an array of steps.
            batches: An inclusive range or an array of batches.
            non_finite: Whether to return only the rows with a NaN or inf count above 0.
            columns: The columns to read, by default all but `key`. Besides those of `STATS_SCHEMA` and the derived
                statistics, these exist: `complete` (False if a rank's shard is missing), `rank`, `series` (an index
                that the rows of one series share) and `key` (the four key columns, as a dictionary-encoded struct).
            rank: One rank, or None to merge the ranks. "each" returns every rank's rows, and adds the column
                `alignment_key`, which is equal for the rows that would be merged.

        Returns:
            The rows, sorted by series and then by time.

        Raises:
            InvalidArgumentError: If a tensor type or a column is unknown.
            NotFound: If the run has no such `rank`.
        """
        row_filter = RowFilter(IntegerFilter.from_argument(steps), IntegerFilter.from_argument(batches), non_finite)
        return self._query_log(STATS_LOG, self._build_matches(modules, ttypes, tnames), row_filter, columns, rank)

    def read_scalars(
        self,
        names: Names = None,
        *,
        steps: Range | np.ndarray | None = None,
        batches: Range | np.ndarray | None = None,
        columns: Sequence[str] | None = None,
        rank: Rank = None,
    ) -> pa.Table:
        """Read the scalars `names`, sorted by name and then by time. The other arguments are as in `read_stats`."""
        row_filter = RowFilter(IntegerFilter.from_argument(steps), IntegerFilter.from_argument(batches))
        matches = [SeriesMatch({"name": _wrap_single_name(names)})]
        return self._query_log(SCALARS_LOG, matches, row_filter, columns, rank)

    def read_summarized_stats(
        self,
        series_indices: Mapping[Series, int],
        cell_query: CellQuery,
        *,
        steps: Range | None = None,
        batches: Range | None = None,
        columns: Sequence[str],
        rank: int | None,
    ) -> SummarizedRows:
        """Like `read_stats` for the modules of `series_indices`, but read the segments' cell summaries where possible.

        `steps` and `batches` must select all rows in the x range of `cell_query`. The entries of the summaries refer to
        a series by its value in `series_indices`, or by -1 if it has none.
        """
        matches = self._build_matches({series.module for series in series_indices}, cell_query.ttype, None)
        row_filter = RowFilter(IntegerFilter.from_argument(steps), IntegerFilter.from_argument(batches))
        query = Query(matches, row_filter, resolve_columns(STATS_LOG, columns, rank), rank)
        get_key = attrgetter(*STATS_LOG.key_columns)
        key_indices = {get_key(series): index for series, index in series_indices.items()}
        execute = partial(execute_cell_query, query=query, cell_query=cell_query, series_indices=key_indices)
        return self._run_on_snapshot(STATS_LOG, execute, rank)

    def estimate_read_fraction(self, cell_query: CellQuery, rank: int | None) -> float:
        """Return the approximate size of the result of `read_summarized_stats`, relative to that of `read_stats`."""
        estimate = partial(estimate_read_fraction, cell_query=cell_query, is_merged=rank is None)
        return self._run_on_snapshot(STATS_LOG, estimate, rank)

    def get_manifest(self) -> LogManifest:
        reader = self._log_readers[STATS_LOG]
        global_state = self._run_id, self._list_streams(), reader.corruption_token
        sources = reader.run_on_snapshot(lambda snapshot: snapshot.sources)
        files = frozenset(
            (file, int(source.row_counts.sum()), source.extent.steps[0])
            for file, source in sources.items()
            if source.extent
        )
        return LogManifest(files, global_state)

    def find_last_batch(self, rank: int | None = None) -> int | None:
        """Return the last batch with stats rows on `rank`, by default the lowest rank, or None if there is none."""
        rank = next(iter(self.ranks), None) if rank is None else rank
        for first, last in reversed(list(self.iter_batch_ranges(_LAST_BATCH_SEARCH_ROWS, rank=rank))):
            for batches in ((last, last), (first, last)):  # `last` has rows unless a resume superseded them
                if len(table := self.read_stats(batches=batches, columns=["batch"], rank=rank)):
                    return int(arrays.to_numpy(table["batch"]).max())
        return None

    def iter_batch_ranges(
        self, rows_per_range: int, log: Log = STATS_LOG, rank: int | None = None
    ) -> Iterator[tuple[int, int]]:
        """Yield consecutive inclusive batch ranges of about `rows_per_range` stored rows, to read a run in chunks."""
        sources = self._log_readers[log].run_on_snapshot(
            lambda snapshot: snapshot.sources.values(), lambda stream: rank in (None, stream.rank)
        )
        file_ranges = [(*source.extent.batches, source.row_counts.sum()) for source in sources if source.extent]
        if not file_ranges:
            return
        # Assume that each file's rows are spread evenly over its batches, and invert the cumulative row count.
        first_batches, last_batches, row_counts = np.array(file_ranges).T
        edges, densities = np.unique([first_batches, last_batches + 1]), row_counts / (last_batches + 1 - first_batches)
        density_changes = np.zeros(len(edges))
        np.add.at(density_changes, np.searchsorted(edges, first_batches), densities)
        np.subtract.at(density_changes, np.searchsorted(edges, last_batches + 1), densities)
        cumulative_rows = np.append(0, np.cumsum(np.cumsum(density_changes)[:-1].clip(min=0) * np.diff(edges)))
        targets = np.arange(rows_per_range, cumulative_rows[-1], rows_per_range)
        boundaries = np.unique([edges[0], *np.interp(targets, cumulative_rows, edges).astype(int), edges[-1]])
        yield from zip(boundaries[:-1].tolist(), (boundaries[1:] - 1).tolist(), strict=True)

    def compute_summary(self, rank: int | None = None, before_step: int | None = None) -> Summary:
        """Compute the summary from the logs of `rank` (None merges the ranks), over the steps below `before_step`."""
        summary, steps = Summary(), (None, None if before_step is None else before_step - 1)
        summary.add_scalars(self.read_scalars(steps=steps, columns=Summary.SCALARS_COLUMNS, rank=rank))
        if before_step is None and (last_batch := self.find_last_batch(rank)) is not None:
            batches, stats_rank = (last_batch, last_batch), self.ranks[0] if rank is None else rank
            summary.add_stats(self.read_stats(batches=batches, columns=Summary.STATS_COLUMNS, rank=stats_rank))
        return summary

    def get_resume_point(self, resume_count: float) -> ResumePoint:
        """Return the end position of the streams with a lower `resume_count`.

        Every rank must get the same result, so only the lowest rank of the latest generation is read.
        """
        earlier_streams = [stream for stream in self._list_streams() if stream.resume_count < resume_count]
        if not earlier_streams:
            return ResumePoint(0, 0, 0)
        latest_generation = max(stream.generation for stream in earlier_streams)
        reference = min(stream for stream in earlier_streams if stream.generation == latest_generation)
        summary, last_step = Summary(), -1
        for log, reader in self._log_readers.items():
            if extents := reader.run_on_snapshot(lambda snapshot: snapshot.extents, lambda stream: stream == reference):
                step, batch = max(extent.steps[1] for extent in extents), max(extent.batches[1] for extent in extents)
                row_filter = RowFilter(IntegerFilter(step, step), IntegerFilter(batch, batch))
                query = Query(ALL_SERIES, row_filter, resolve_columns(log, None, reference.rank), reference.rank)
                last_rows = reader.run_on_snapshot(
                    partial(execute_query, query=query), lambda stream: stream.rank == reference.rank
                )
                (summary.add_stats if log is STATS_LOG else summary.add_scalars)(last_rows)
                last_step, summary.batch_count = max(last_step, step), max(summary.batch_count, batch + 1)
        return ResumePoint(
            max(summary.step_count, last_step), max(last_step + 1, reference.from_step), summary.batch_count
        )

    def _refresh_logs(self) -> None:
        # The ID changes if the run was deleted and a new one was created under the same name.
        if (run_id := self._read_stored_meta().get("id")) != self._run_id:
            self._run_id, self._log_readers = run_id, {log: LogReader(self.directory, log) for log in layout.LOGS}
        for reader in self._log_readers.values():
            reader.refresh()
        self._writer_files = None

    def _query_log(
        self, log: Log, matches: list[SeriesMatch], row_filter: RowFilter, columns: Sequence[str] | None, rank: Rank
    ) -> pa.Table:
        query = Query(matches, row_filter, resolve_columns(log, columns, rank), rank)
        return self._run_on_snapshot(log, partial(execute_query, query=query), rank)

    def _run_on_snapshot[Result](self, log: Log, function: Callable[[LogSnapshot], Result], rank: Rank) -> Result:
        streams = self._list_streams()
        if rank not in (None, "each") and rank not in (ranks := sorted({stream.rank for stream in streams}) or [0]):
            available = f"{ranks[0]} to {ranks[-1]}" if len(ranks) > _MAX_LISTED_RANKS else ", ".join(map(str, ranks))
            raise NotFound(f"The run {self.name!r} has no rank {rank!r}. Available: {available}.")
        return self._log_readers[log].run_on_snapshot(
            function, lambda stream: rank in (None, "each", stream.rank), layout.find_cutoff_steps(streams)
        )

    def _build_matches(self, modules: Names, ttypes: Names, tnames: Names) -> list[SeriesMatch]:
        modules, ttypes, tnames = map(_wrap_single_name, (modules, ttypes, tnames))
        for ttype in ttypes or ():
            check_ttype(ttype)
        if modules is None:
            return [SeriesMatch({"ttype": ttypes, "tname": tnames})]
        return self._get_module_index().build_matches(modules, ttypes, tnames)

    def _list_streams(self) -> set[Stream]:
        return {file.stream for reader in self._log_readers.values() for file in reader.file_sizes}

    def _get_module_index(self) -> ModuleIndex:
        structure, index = self.read_document("structure"), self._module_index
        if structure is None:
            return ModuleIndex(build_tree_from_paths(series.module for series in self.list_series()))
        if index is None or index.structure is not structure:
            index = self._module_index = ModuleIndex(structure)
        return index

    def _list_writer_files(self) -> dict[str, FileEntry]:
        if (files := self._writer_files) is None:
            files = self._writer_files = self.directory.get_subdirectory(layout.WRITERS_DIRECTORY).list_entries().files
        return files

    def _read_writer_documents(self, file_names: list[str]) -> list[dict[str, Any]]:
        """Read documents in the `writers` directory. One that is missing or corrupt is returned as an empty dict."""
        entries = self._list_writer_files()

        def read_writer_document(name: str) -> dict[str, Any]:
            return self._read_json_file(f"{layout.WRITERS_DIRECTORY}/{name}", entries.get(name)) or {}

        thread_count = self.directory.thread_count if self.directory.is_remote else 1
        return map_in_threads(read_writer_document, file_names, thread_count)
