"""Writes segments, by sealing a journal or by merging smaller segments.

Both operations are generators that yield after each row group, so that the writer can append between their steps.
"""

import json
import os
import zlib
from collections.abc import Generator, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from torchember.schema import arrays
from torchember.schema.types import DICTIONARY_STRING
from torchember.store.files import cell_summary, documents, journal, series
from torchember.store.files.cache import Cache
from torchember.store.files.directory import Directory
from torchember.store.files.documents import CorruptFileError
from torchember.store.files.layout import STATS_LOG, Log, LogFile
from torchember.store.files.segment import (
    BLOCK_BYTES,
    INDEX_METADATA_KEY,
    Segment,
    compute_block_checksums,
    read_footer,
)
from torchember.store.files.series import Extent, SeriesKey
from torchember.store.read.filters import NON_FINITE_COLUMNS

SegmentTask = Generator[None, None, tuple[LogFile, int]]  # returns the new segment and its row count

_MAX_UNTRIMMED_DICTIONARY_SIZE = 16
_MERGE_FOOTER_CACHE_BYTES = 64 << 20
_CHECKSUM_READ_BYTES = 1024 * BLOCK_BYTES
# These columns rarely change within a row group, so after encoding, zstd saves too little to justify its startup time.
_UNCOMPRESSED_COLUMNS = {
    *("ttype", "tname", "call", "phase", "training", "dtype", "numel", "sampled", "cnt_nan", "cnt_inf"),
    *("skipped", "tripwire", "part", "parts", "group", "rank", "start"),
}
# Repeated from the file name, for users who read the Parquet files directly.
_STREAM_FIELDS = [pa.field("rank", pa.int32()), pa.field("start", pa.int32())]


def seal_journal(directory: Path, log: Log, file: LogFile, batches: list[pa.RecordBatch] | None = None) -> SegmentTask:
    """Sort a journal's rows by series and write them as a segment.

    The segment keeps the journal's own columns, because a journal left by another release may have more than `log`.

    Args:
        directory: The directory of `log`.
        log: The log that the journal belongs to.
        file: The journal.
        batches: The journal's frames, if they are still in memory. None reads them from the file.

    Raises:
        CorruptFileError: If the journal is read, and has a corrupt frame or no intact one.
    """
    table = pa.Table.from_batches(batches or _read_journal(directory / file.name))
    yield
    key_table = table.select(log.key_columns).combine_chunks()
    unsorted_keys, key_indices = series.factorize_keys(key_table, log)
    keys = sorted(set(unsorted_keys))
    key_indices = _find_key_indices(keys, unsorted_keys)[key_indices]
    order, row_counts = arrays.to_arrow(series.argsort_ids(key_indices)), np.bincount(key_indices)
    group_size = _choose_row_group_size(len(table))
    columns = []
    for name in table.column_names:
        columns.append(_permute_column((key_table if name in log.key_columns else table)[name], order, group_size))
        yield
    table = pa.Table.from_arrays(columns, schema=table.schema)
    row_groups = (table.slice(start, group_size) for start in range(0, len(table), group_size))
    extent = Extent.from_table(table)
    return (yield from _write_segment(directory, table.schema, file, keys, row_counts, extent, row_groups))


def _read_journal(path: Path) -> list[pa.RecordBatch]:
    frames = journal.parse_frames(np.fromfile(path, np.uint8).data)  # NumPy allocates huge pages
    if frames.has_corrupt_frames or frames.has_corrupt_tail or not frames.batches:
        raise CorruptFileError("checksum mismatch in a frame")
    return frames.batches


def _permute_column(column: pa.ChunkedArray, order: pa.Array, group_size: int) -> pa.ChunkedArray:
    """Return `column.take(order)`. Most columns are constant, and then all row groups share one chunk."""
    if column.null_count == len(column):
        chunk = pa.nulls(group_size, column.type)
    else:
        array = arrays.combine_chunks(column)
        if pa.types.is_floating(array.type) or not array[1:].equals(array[:-1]):  # `equals` ignores the sign of 0.0
            return pa.chunked_array([array.take(order)])
        chunk = array.take(order[:group_size])
    return pa.chunked_array([chunk] * -(-len(column) // group_size))[: len(column)]


def merge_segments(directory: Path, log: Log, files: Sequence[LogFile]) -> SegmentTask:
    """Merge consecutive segments that this process wrote into one, with about one row group of each in memory."""
    segments, footer_cache = [], Cache(_MERGE_FOOTER_CACHE_BYTES)
    for file in files:
        file_size = (directory / file.name).stat().st_size
        segments.append(Segment(Directory(str(directory)), log, file, file_size, footer_cache))
        yield
    key_lists = {packed: series.unpack_keys(packed) for packed in {segment.packed_keys for segment in segments}}
    keys = sorted(set().union(*key_lists.values()))
    key_indices = {packed: _find_key_indices(keys, key_list) for packed, key_list in key_lists.items()}
    row_counts = np.zeros((len(keys), len(segments)), np.int64)
    for index, segment in enumerate(segments):
        row_counts[key_indices[segment.packed_keys], index] = segment.row_counts
    target = LogFile(files[0].stream, files[0].first_index, files[-1].last_index, None)
    extent = Extent.from_union([segment.extent for segment in segments])
    row_groups = _interleave_segments(segments, log, row_counts)
    return (yield from _write_segment(directory, log.schema, target, keys, row_counts.sum(axis=1), extent, row_groups))


def _find_key_indices(all_keys: list[SeriesKey], keys: list[SeriesKey]) -> np.ndarray:
    """Return the index in `all_keys` of each of `keys`."""
    index_by_key = {key: index for index, key in enumerate(all_keys)}
    return np.array([index_by_key[key] for key in keys], np.int32)


def _choose_row_group_size(row_count: int) -> int:
    """Small row groups make reading one series cheaper, but each adds to the footer, and every rank has footers."""
    return min(max(row_count // 16, 6144), 16384)


def _interleave_segments(segments: list[Segment], log: Log, row_counts: np.ndarray) -> Iterator[pa.Table]:
    """Yield row groups sorted by series and then by segment. `row_counts` is indexed by [series, segment]."""
    range_ends = np.cumsum(row_counts.ravel())  # the output has one range of rows per series and segment
    group_size = _choose_row_group_size(int(range_ends[-1]))
    buffered_rows = [arrays.make_empty_table(log.schema)] * len(segments)
    next_row_groups = [0] * len(segments)
    for start in range(0, range_ends[-1], group_size):
        stop = min(start + group_size, range_ends[-1])
        ranges = np.arange(np.searchsorted(range_ends, start, "right"), np.searchsorted(range_ends, stop) + 1)
        segment_indices = np.repeat(ranges % len(segments), np.diff(range_ends[ranges].clip(max=stop), prepend=start))
        tables = []
        for index, remaining_count in enumerate(np.bincount(segment_indices).tolist()):
            while remaining_count:
                if not len(buffered_rows[index]):
                    buffered_rows[index] = segments[index].read_row_groups([next_row_groups[index]], log.schema.names)
                    next_row_groups[index] += 1
                tables.append(buffered_rows[index].slice(0, remaining_count))
                buffered_rows[index] = buffered_rows[index].slice(len(tables[-1]))
                remaining_count -= len(tables[-1])
        order = np.empty(len(segment_indices), np.int32)
        order[series.argsort_ids(segment_indices)] = np.arange(len(segment_indices))
        yield pa.concat_tables(tables).combine_chunks().take(arrays.to_arrow(order))


def _trim_dictionary(column: arrays.Column) -> arrays.Column:
    """Remove the unused entries of a large dictionary, which Parquet would repeat in every row group."""
    if column.type != DICTIONARY_STRING:
        return column
    array = arrays.combine_chunks(column)
    if len(array.dictionary) <= _MAX_UNTRIMMED_DICTIONARY_SIZE:
        return column
    used_codes = array.indices.dictionary_encode()
    return pa.DictionaryArray.from_arrays(used_codes.indices, array.dictionary.take(used_codes.dictionary), safe=False)


def _open_parquet_writer(sink: pa.NativeFile, schema: pa.Schema) -> pq.ParquetWriter:
    float_encodings = {field.name: "BYTE_STREAM_SPLIT" for field in schema if pa.types.is_floating(field.type)}
    integer_encodings = {
        field.name: "DELTA_BINARY_PACKED"
        for field in schema
        if pa.types.is_integer(field.type) or pa.types.is_timestamp(field.type)
    }
    return pq.ParquetWriter(
        sink,
        schema,
        compression={name: "none" if name in _UNCOMPRESSED_COLUMNS else "zstd" for name in schema.names},
        use_dictionary=[field.name for field in schema if field.type == DICTIONARY_STRING],
        column_encoding=float_encodings | integer_encodings,
        write_statistics=["module", "ttype", "name", "step", *NON_FINITE_COLUMNS],
        write_page_checksum=True,
        write_batch_size=16384,
        store_schema=False,
    )


def _write_segment(
    directory: Path,
    schema: pa.Schema,
    file: LogFile,
    keys: list[SeriesKey],
    row_counts: np.ndarray,
    extent: Extent,
    row_groups: Iterator[pa.Table],
) -> SegmentTask:
    """Write `row_groups` and their index to a temporary file, sync it, and rename it to `file` with its checksum."""
    file_schema = pa.schema([*schema, *_STREAM_FIELDS])
    temporary_path = documents.make_temporary_path(directory)
    row_count = int(row_counts.sum())
    group_size = _choose_row_group_size(row_count)
    stream_columns = [
        arrays.make_constant_array(value, pa.int32(), group_size)
        for value in (file.stream.rank, file.stream.resume_count)
    ]
    builders = cell_summary.create_builders(keys, row_counts, extent) if schema == STATS_LOG.schema else []
    try:
        with pa.OSFile(str(temporary_path), "wb") as sink, _open_parquet_writer(sink, file_schema) as writer:
            for table in row_groups:
                columns = [*map(_trim_dictionary, table.columns), *(column[: len(table)] for column in stream_columns)]
                writer.write_table(pa.Table.from_arrays(columns, schema=file_schema))
                for builder in builders:
                    builder.add_row_group(table)
                yield
            # Parquet readers ignore the bytes between the last row group and the footer.
            summaries: dict[str, dict[str, Any]] = {}
            for builder in builders:
                for ttype, name, data in builder.iter_chunks():
                    summary = summaries.setdefault(builder.axis, {"bucket_width": builder.bucket_width, "chunks": {}})
                    summary["chunks"].setdefault(ttype, {})[name] = sink.tell(), sink.write(data)
                    yield
            checksums = []
            with open(temporary_path, "rb") as written_file:
                while data := written_file.read(_CHECKSUM_READ_BYTES):
                    checksums += compute_block_checksums(data)
                    yield
            index = {
                "series": series.pack_keys(keys),
                "counts": series.pack_bytes(row_counts.astype("<i4").tobytes()),
                "blocks": series.pack_bytes(np.array(checksums, "<u4").tobytes()),
                "group_rows": group_size,
                "steps": extent.steps,
                "batches": extent.batches,
                "split": extent.has_shards,
                "epochs": extent.epochs,
                "summaries": summaries,
            }
            writer.add_key_value_metadata({INDEX_METADATA_KEY: json.dumps(index)})
        with open(temporary_path, "r+b") as written_file:
            os.fsync(written_file.fileno())  # the files that it replaces will be deleted
        footer = read_footer(Directory(str(directory)), temporary_path.name, temporary_path.stat().st_size)
        segment_file = file._replace(footer_crc=zlib.crc32(footer))
        documents.replace_file(temporary_path, directory / segment_file.name)
    finally:
        with suppress(OSError):  # readers ignore a temporary file, and resuming deletes it
            temporary_path.unlink()
    return segment_file, row_count
