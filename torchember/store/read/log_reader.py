"""Reads one log of a run across its files, ranks and resumes, while writers append to, seal and merge those files."""

import errno
import math
import threading
import zlib
from collections.abc import Callable, Collection, Mapping
from functools import cached_property, partial
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from torchember.errors import StorageError
from torchember.schema import arrays
from torchember.store.files import layout
from torchember.store.files.cache import FOOTER_CACHE, SELECTION_CACHE, SOURCE_CACHE
from torchember.store.files.directory import Directory
from torchember.store.files.documents import CorruptFileError, describe_error
from torchember.store.files.layout import Log, LogFile, Stream
from torchember.store.files.segment import Segment
from torchember.store.files.series import SeriesIndex
from torchember.store.files.threads import map_in_threads
from torchember.store.read.filters import IntegerFilter, RowFilter
from torchember.store.read.sources import JournalSource, RetryRead, SegmentSource, SelectedRows, Source

_MAX_READ_ATTEMPTS = 20
_MAX_LISTING_ATTEMPTS = 3
_COLUMN_OVERHEAD_BYTES = 1000
_MIN_THREADED_ROWS = 100_000  # a smaller local log is read in less time than starting threads takes


class StreamRows(NamedTuple):
    """Rows in file order: by generation, then by rank, and within a series by time."""

    table: pa.Table
    series_ids: np.ndarray  # one per row
    streams: list[Stream]
    row_counts: list[int]  # the number of consecutive rows from each of `streams`

    def expand_stream_field(self, field: str) -> np.ndarray:
        """Return a field of each row's stream, such as "rank"."""
        return np.array([getattr(stream, field) for stream in self.streams], np.int32).repeat(self.row_counts)


class LogSnapshot:
    """A fixed set of opened files that hold each row of some streams exactly once."""

    def __init__(self, reader: LogReader, sources: dict[LogFile, Source], cutoff_steps: Mapping[Stream, int]) -> None:
        self._reader, self._cutoff_steps = reader, cutoff_steps
        self.log, self.sources = reader.log, sources
        self.keys = reader.series_index.keys.copy()  # indexed by series ID
        self.extents = [source.extent for source in sources.values() if source.extent]

    @cached_property
    def thread_count(self) -> int:
        """The number of threads to read with."""
        directory, row_counts = self._reader.directory, (source.row_counts.sum() for source in self.sources.values())
        is_large = directory.is_remote or any(total >= _MIN_THREADED_ROWS for total in accumulate(row_counts))
        return directory.thread_count if is_large else 1

    def exclude_files(self, files: Collection[LogFile]) -> LogSnapshot:
        """Return a snapshot of the other files."""
        sources = {file: source for file, source in self.sources.items() if file not in files}
        return LogSnapshot(self._reader, sources, self._cutoff_steps)

    def has_superseded_rows(self, file: LogFile) -> bool:
        """Return whether a resume may have superseded some rows of `file`."""
        extent = self.sources[file].extent
        return extent is not None and self._cutoff_steps.get(file.stream, math.inf) <= extent.steps[1]

    def get_axis_ranges(self, axis: str) -> dict[LogFile, tuple[int, int]]:
        """Return each file's inclusive range of "step" or "epoch". A file with no current row on `axis` is omitted."""
        ranges = {}
        for file, source in self.sources.items():
            cutoff_step = self._cutoff_steps.get(file.stream)
            if source.extent and (x_range := source.extent.get_axis_range(axis)):
                steps = IntegerFilter(high=cutoff_step).clip_range(*source.extent.steps)
                if steps[0] <= steps[1]:
                    ranges[file] = steps if axis == "step" else x_range
        return ranges

    def match_series(self, allowed_values: Mapping[str, Collection[Any] | None]) -> np.ndarray:
        """Return `SeriesIndex.match_series` for the series of this snapshot."""
        return self._reader.series_index.match_series(allowed_values)[: len(self.keys)]

    def select_rows(self, series_mask: np.ndarray, row_filter: RowFilter, columns: Collection[str]) -> StreamRows:
        """Read the stored non-key `columns` of the selected series, without the rows that a resume superseded."""
        names = [name for name in self.log.schema.names if name in columns and name not in self.log.key_columns]
        names = names or ["step"]  # a table needs one column to have a row count
        file_filters = {}
        for file, source in self.sources.items():
            cutoff_filter = row_filter.apply_cutoff(self._cutoff_steps.get(file.stream))
            if source.extent and (file_filter := cutoff_filter.simplify_for_extent(source.extent)):
                file_filters[file] = file_filter
        threads_per_file = self.thread_count // max(len(file_filters), 1)

        def select_from_file(file: LogFile) -> list[tuple[Stream, SelectedRows]]:
            source, file_filter = self.sources[file], file_filters[file]
            chunks = self._reader.select_file_rows(file, source, series_mask, file_filter, names, threads_per_file)
            return [(file.stream, chunk) for chunk in chunks]

        results = map_in_threads(select_from_file, list(file_filters), self.thread_count)
        streams = [stream for result in results for stream, _ in result]
        chunks = [chunk for result in results for _, chunk in result]
        tables = [chunk.table for chunk in chunks if len(chunk.series_ids)]
        return StreamRows(
            pa.concat_tables(tables) if tables else arrays.make_empty_table(self.log.schema).select(names),
            np.concatenate([np.empty(0, np.int32), *(chunk.series_ids for chunk in chunks)]),
            streams,
            [len(chunk.series_ids) for chunk in chunks],
        )


class _Corruption(NamedTuple):
    reason: str
    retry: RetryRead


class LogReader:
    """Tracks the files of one log and which of them are corrupt, as of the last `refresh`. Thread-safe."""

    def __init__(self, run_directory: Directory, log: Log) -> None:
        self.log, self.directory = log, run_directory.get_subdirectory(log.name)
        self.series_index = SeriesIndex(log)
        self.file_sizes: dict[LogFile, int] = {}
        self.change_token = 0  # changes when a file is added, removed or resized
        self._recovery_count = 0  # the number of times that unreadable bytes became readable
        self._cache_id = object()  # identifies this reader in cache keys without keeping it alive
        self._covering_files: list[LogFile] = []
        self._corruptions: dict[LogFile, _Corruption] = {}
        self._unopenable_files: set[LogFile] = set()
        self._lock = threading.RLock()

    @property
    def corruption_token(self) -> tuple[int, int]:
        """Changes when a file is found to be corrupt or becomes readable again."""
        return len(self._corruptions), self._recovery_count

    def refresh(self) -> None:
        """List the files again, and retry the reads that failed."""
        with self._lock:
            self._update_listing()
            for file, corruption in list(self._corruptions.items()):
                try:
                    if file in self.file_sizes:
                        corruption.retry()
                except CorruptFileError, OSError:
                    continue
                del self._corruptions[file]
                self._unopenable_files.discard(file)
                self._recovery_count += 1
            previous_files = self._covering_files
            self._update_covering_files()
            for file in set(previous_files).difference(self._covering_files):
                SOURCE_CACHE.discard((self._cache_id, file))

    def find_problems(self, expected_journal_counts: Mapping[str, int]) -> list[str]:
        """Describe each corrupt or missing file as "path: reason".

        Args:
            expected_journal_counts: The number of journals that each closed stream wrote, by `Stream.prefix`.
        """
        self.run_on_snapshot(lambda _: None)  # opening a file verifies it
        problems = sorted(f"{file.name}: {corruption.reason}" for file, corruption in self._corruptions.copy().items())
        covering_files = layout.select_covering_files(self.file_sizes)
        gaps = [(file.stream.prefix, file.first_index) for file in layout.find_gaps(covering_files)]
        journal_counts = {file.stream.prefix: file.last_index + 1 for file in covering_files}
        for prefix, expected_count in expected_journal_counts.items():
            if (count := journal_counts.get(prefix, 0)) < expected_count:
                gaps.append((prefix, count))
        problems += [f"{prefix}-{index:06}-*.parquet: file is missing" for prefix, index in gaps]
        return [f"{self.log.name}/{problem}" for problem in problems]

    def run_on_snapshot[Result](
        self,
        function: Callable[[LogSnapshot], Result],
        stream_filter: Callable[[Stream], bool] = lambda _: True,
        cutoff_steps: Mapping[Stream, int] | None = None,
    ) -> Result:
        """Call `function` on a snapshot, and again on a new one if a writer deleted one of its files meanwhile.

        Args:
            function: Reads from the snapshot and returns the result.
            stream_filter: Returns whether the snapshot includes a stream.
            cutoff_steps: The first superseded step of each stream; see `layout.find_cutoff_steps`.

        Raises:
            StorageError: If a file disappeared in each of `_MAX_READ_ATTEMPTS` attempts.
        """
        for _ in range(_MAX_READ_ATTEMPTS):
            try:
                return function(LogSnapshot(self, self._open_sources(stream_filter), cutoff_steps or {}))
            except OSError as error:
                if not _is_deleted_file_error(error):
                    raise
                self.refresh()
        raise StorageError(
            f"The files in {self.directory.location} changed during each of {_MAX_READ_ATTEMPTS} read attempts. "
            "Try again."
        )

    def select_file_rows(
        self,
        file: LogFile,
        source: Source,
        series_mask: np.ndarray,
        row_filter: RowFilter,
        columns: list[str],
        thread_count: int,
    ) -> list[SelectedRows]:
        """Select rows from one file, and record any corruption that the read finds."""
        if isinstance(source, JournalSource):
            return list(source.select_rows(series_mask, row_filter, columns))
        # Segments are immutable, so with this cache, polling a live run decodes only the new ones.
        packed_mask = np.packbits(series_mask[source.series_ids]).tobytes()
        cache_key = (self._cache_id, file, packed_mask, row_filter, *columns)
        if (chunks := SELECTION_CACHE.get(cache_key)) is None:
            chunks, retries = source.select_rows(series_mask, row_filter, columns, thread_count)
            nbytes = sum(chunk.table.get_total_buffer_size() + chunk.series_ids.nbytes for chunk in chunks)
            if retries:
                self._corruptions[file] = _Corruption("checksum mismatch in a row group", retries[0])
            elif nbytes < SELECTION_CACHE.limit_bytes // 16:
                overhead_bytes = len(packed_mask) + _COLUMN_OVERHEAD_BYTES * len(columns)
                SELECTION_CACHE.put(cache_key, chunks, nbytes + overhead_bytes)
        return chunks

    def _update_listing(self) -> None:
        """List the directory, repeatedly if journals seem to be missing.

        A listing is not atomic, so it can miss both a file and the segment that replaces it.
        """
        previous_indices = {file.stream: file.last_index for file in layout.select_covering_files(self.file_sizes)}
        for _ in range(_MAX_LISTING_ATTEMPTS):
            entries = self.directory.list_entries().files
            file_sizes = {file: entries[file.name].size for file in layout.parse_log_files(entries)}
            covering_files = layout.select_covering_files(file_sizes)
            last_indices = {file.stream: file.last_index for file in covering_files}
            has_shrunk = any(last_indices.get(stream, -1) < index for stream, index in previous_indices.items())
            if not has_shrunk and not layout.find_gaps(covering_files):
                break
        if file_sizes != self.file_sizes:
            change_token = zlib.crc32(repr(sorted(map(repr, file_sizes.items()))).encode())
            self.file_sizes, self.change_token = file_sizes, change_token

    def _update_covering_files(self) -> None:
        self._covering_files = layout.select_covering_files(self.file_sizes.keys() - self._unopenable_files)

    def _open_sources(self, stream_filter: Callable[[Stream], bool]) -> dict[LogFile, Source]:
        while True:
            with self._lock:
                files = [file for file in self._covering_files if stream_filter(file.stream)]
                file_sizes = self.file_sizes
            sources: dict[LogFile, Any] = {file: SOURCE_CACHE.get((self._cache_id, file)) for file in files}
            stale_files = [file for file, source in sources.items() if not source or not file.is_segment]
            open_source = partial(self._open_source, file_sizes, sources)
            opened_sources = map_in_threads(open_source, stale_files, self.directory.thread_count)
            sources.update(zip(stale_files, opened_sources, strict=True))
            if None not in opened_sources:
                return sources
            with self._lock:
                self._update_covering_files()  # the files that a corrupt segment replaced may still exist

    def _open_source(
        self, file_sizes: Mapping[LogFile, int], cached_sources: Mapping[LogFile, Any], file: LogFile
    ) -> Source | None:
        """Open a segment, or read a journal's new frames. If that fails, record the reason and return None."""
        try:
            if file.is_segment:
                return self._open_segment(file, file_sizes[file])
            source = cached_sources[file] or JournalSource()
            if source.file_size != file_sizes[file]:
                source = self._extend_journal(source, file, file_sizes[file])
        except (CorruptFileError, OSError) as error:
            if _is_deleted_file_error(error) or isinstance(error, StorageError):
                raise
            self._unopenable_files.add(file)
            self._corruptions[file] = _Corruption(describe_error(error), partial(self._reopen_file, file))
            return None
        if reason := _find_journal_corruption(file, source, file_sizes):
            self._corruptions[file] = _Corruption(reason, partial(self._reopen_file, file))
        return source

    def _open_segment(self, file: LogFile, file_size: int) -> SegmentSource:
        source = SegmentSource(Segment(self.directory, self.log, file, file_size, FOOTER_CACHE), self.series_index)
        SOURCE_CACHE.put((self._cache_id, file), source, source.nbytes)
        return source

    def _extend_journal(self, source: JournalSource, file: LogFile, file_size: int) -> JournalSource:
        source = source.read_new_frames(self.directory, file, file_size, self.series_index)
        SOURCE_CACHE.put((self._cache_id, file), source, source.nbytes)
        return source

    def _reopen_file(self, file: LogFile) -> None:
        """Read a corrupt file again. On NFS, its bytes can become valid without any change in a listing."""
        if file.is_segment:
            self._open_segment(file, self.file_sizes[file])
            return
        cached = SOURCE_CACHE.get((self._cache_id, file)) or JournalSource()
        source = JournalSource() if cached.has_corrupt_frames else cached
        source = self._extend_journal(source, file, self.file_sizes[file])
        self._recovery_count += int(source.row_counts.sum() != cached.row_counts.sum())
        if reason := _find_journal_corruption(file, source, self.file_sizes):
            raise CorruptFileError(reason)


def _is_deleted_file_error(error: Exception) -> bool:
    return isinstance(error, FileNotFoundError) or getattr(error, "errno", None) == errno.ESTALE  # NFS reports ESTALE


def _find_journal_corruption(file: LogFile, source: JournalSource, file_sizes: Mapping[LogFile, int]) -> str | None:
    """Return the reason why the journal is corrupt, or None if it is intact."""
    if source.has_corrupt_frames or source.has_corrupt_tail:
        return "checksum mismatch in a frame"
    # Only a stream's newest journal may end in a partial frame, from a write that is in progress or was killed.
    if source.nbytes < file_sizes[file] and file.stream.get_journal(file.first_index + 1) in file_sizes:
        return "truncated file"
    return None
