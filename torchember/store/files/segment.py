"""Reads a segment: a Parquet file sorted by series, with an index of the series in its footer.

Every byte is verified before Arrow parses it. The file name contains the footer's checksum, and the footer contains a
checksum for each block of the rest of the file, because Parquet's page checksums do not cover the page headers.
"""

import io
import json
import sys
import zlib
from bisect import bisect_right
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from torchember.schema.arrays import conform_to_schema
from torchember.schema.types import DICTIONARY_STRING
from torchember.store.files.cache import Cache
from torchember.store.files.directory import Directory
from torchember.store.files.documents import CorruptFileError
from torchember.store.files.layout import Log, LogFile
from torchember.store.files.series import Extent, unpack_bytes

INDEX_METADATA_KEY = "torchember"
BLOCK_BYTES = 4096

_PARQUET_MAGIC = b"PAR1"
_TRAILER_BYTES = 8  # the footer's length and the magic number
_COLUMN_CHUNK_METADATA_BYTES = 900  # Arrow's memory use for the parsed metadata of one column of one row group
_UNKNOWN_EPOCHS = (-(1 << 63), (1 << 63) - 1)  # of a segment whose index lacks the range
_MAX_REMOTE_GAP_BYTES = 64 << 10  # fetching a gap of this size costs less than another request


def compute_block_checksums(data: bytes | memoryview) -> list[int]:
    """Return the CRC-32 of each `BLOCK_BYTES` of `data`."""
    view = memoryview(data)
    return [zlib.crc32(view[start : start + BLOCK_BYTES]) for start in range(0, len(view), BLOCK_BYTES)]


def read_footer(directory: Directory, name: str, file_size: int) -> bytes:
    """Read a Parquet file's metadata, including the length and magic number that follow it.

    Raises:
        CorruptFileError: If the file does not end with a valid length and magic number.
    """
    trailer = directory.read_ranges(name, [(max(file_size - _TRAILER_BYTES, 0), file_size)])[0] if file_size else b""
    footer_size = int.from_bytes(trailer[:4], "little") + _TRAILER_BYTES
    if trailer[4:] != _PARQUET_MAGIC or footer_size > file_size:
        raise CorruptFileError("truncated file or corrupt footer")
    return directory.read_ranges(name, [(file_size - footer_size, file_size)])[0]


@lru_cache(64)
def _index_columns(names: tuple[str, ...]) -> dict[str, int]:
    """Map each column name to its index. Cached, so that segments with the same columns share one dict."""
    return {name: index for index, name in enumerate(names)}


class _SparseFile(io.RawIOBase):
    """A file object for Arrow that contains only the byte ranges that were fetched and verified."""

    def __init__(self, size: int, chunk_offsets: list[int], chunks: Sequence[bytes]) -> None:
        self._size, self._chunk_offsets, self._chunks = size, chunk_offsets, chunks
        self._position = 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (self._size if whence == io.SEEK_END else 0)
        return self._position

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def read(self, size: int = -1) -> memoryview:
        index = bisect_right(self._chunk_offsets, self._position) - 1
        return memoryview(self._chunks[index])[self._position - self._chunk_offsets[index] :][:size]


class Segment:
    """An opened segment. It holds the footer's bytes and no file handle.

    The parsed footer takes ten times as much memory as its bytes, so it is kept in `footer_cache`.

    Attributes:
        packed_keys: The series in row order, encoded by `series.pack_keys`.
        row_counts: The number of rows of each series.
        extent: The step, batch and epoch ranges of the rows.
        row_group_size: The number of rows in each row group except the last.
        nbytes: The approximate memory use of this object.
    """

    def __init__(self, directory: Directory, log: Log, file: LogFile, file_size: int, footer_cache: Cache) -> None:
        self._directory, self._log, self._file, self._file_size = directory, log, file, file_size
        self._footer_cache, self._cache_key = footer_cache, object()
        self._footer = read_footer(directory, file.name, file_size)
        if zlib.crc32(self._footer) != file.footer_crc:
            raise CorruptFileError("checksum mismatch in the footer")
        metadata = self._get_metadata()
        # The file may be from a release with other columns, so its column indices can differ from `log.schema`.
        self._column_indices = _index_columns(tuple(metadata.schema.names))
        index = json.loads(metadata.metadata[INDEX_METADATA_KEY.encode()])
        self.packed_keys: str = sys.intern(index["series"])
        self.row_counts = np.frombuffer(unpack_bytes(index["counts"]), "<i4")
        epochs = index.get("epochs", _UNKNOWN_EPOCHS)
        self.extent = Extent(tuple(index["steps"]), tuple(index["batches"]), index["split"], epochs and tuple(epochs))
        self.row_group_size: int = index["group_rows"]
        self._block_checksums = np.frombuffer(unpack_bytes(index["blocks"]), "<u4")
        self._summaries: dict[str, dict[str, Any]] = index.get("summaries", {})  # by axis; see `cell_summary.py`
        self.nbytes = len(self._footer) + self.row_counts.nbytes + self._block_checksums.nbytes

    def read_row_groups(self, row_groups: Sequence[int], columns: Sequence[str]) -> pa.Table:
        """Read some columns of some row groups.

        Args:
            row_groups: The row group indices, in ascending order.
            columns: Column names of the log's schema. A column that the file lacks is filled with nulls.

        Raises:
            CorruptFileError: If a block that holds the requested data fails its checksum.
        """
        stored_columns = [name for name in columns if name in self._column_indices]
        if len(stored_columns) == len(columns):
            return self._read_stored_columns(row_groups, columns)
        table = self._read_stored_columns(row_groups, stored_columns or ["step"])  # `step` supplies the row count
        return conform_to_schema(table, pa.schema([self._log.schema.field(name) for name in columns]))

    def get_bucket_width(self, axis: str, ttype: str, stat: str) -> int | None:
        """Return the bucket width of the cell summary on `axis`, or None if it has no cells of `ttype` and `stat`."""
        summary = self._summaries.get(axis)
        return summary["bucket_width"] if summary and stat in summary["chunks"].get(ttype, ()) else None

    def read_summary_chunk(self, axis: str, ttype: str, name: str) -> pa.Table:
        """Read one chunk of the cell summary on `axis`.

        Raises:
            CorruptFileError: If a block that holds it fails its checksum.
        """
        offset, size = self._summaries[axis]["chunks"][ttype][name]
        start, end = self._align_range(offset, size)
        (chunk,) = self._read_verified_ranges([(start, end)])
        stream = pa.py_buffer(chunk).slice(offset - start, size)
        return pa.ipc.open_stream(stream, options=pa.ipc.IpcReadOptions(use_threads=False)).read_all()

    def get_column_bounds(self, row_group: int, column: str) -> tuple[int, int] | None:
        """Return the minimum and maximum of an integer column in a row group, or None if the footer lacks them."""
        if column not in self._column_indices:
            return None
        statistics = self._get_metadata().row_group(row_group).column(self._column_indices[column]).statistics
        return (statistics.min_raw, statistics.max_raw) if statistics is not None and statistics.has_min_max else None

    def _read_stored_columns(self, row_groups: Sequence[int], columns: Sequence[str]) -> pa.Table:
        metadata, column_indices = self._get_metadata(), [self._column_indices[name] for name in columns]
        ranges = self._get_byte_ranges(metadata, row_groups, sorted(column_indices))
        sparse_file = _SparseFile(self._file_size, [start for start, _ in ranges], self._read_verified_ranges(ranges))
        dictionary_indices = [
            self._column_indices[name] for name in columns if self._log.schema.field(name).type == DICTIONARY_STRING
        ]
        reader = pq.ParquetReader()  # `ParquetFile` would traverse the whole schema in Python on each call
        reader.open(sparse_file, metadata=metadata, read_dictionary=dictionary_indices, pre_buffer=False)
        return reader.read_row_groups(row_groups, column_indices=column_indices, use_threads=False)

    def _get_metadata(self) -> pq.FileMetaData:
        if (metadata := self._footer_cache.get(self._cache_key)) is None:
            metadata = pq.read_metadata(pa.BufferReader(_PARQUET_MAGIC + self._footer))
            parsed_bytes = metadata.num_row_groups * metadata.num_columns * _COLUMN_CHUNK_METADATA_BYTES
            self._footer_cache.put(self._cache_key, metadata, parsed_bytes + len(self._footer))
        return metadata

    def _get_byte_ranges(
        self, metadata: pq.FileMetaData, row_groups: Sequence[int], column_indices: list[int]
    ) -> list[tuple[int, int]]:
        """Return the block-aligned byte ranges of the column chunks, with adjacent ranges coalesced."""
        max_gap = _MAX_REMOTE_GAP_BYTES if self._directory.is_remote else 0
        ranges: list[tuple[int, int]] = []
        for row_group in map(metadata.row_group, row_groups):
            for chunk in map(row_group.column, column_indices):
                offset = chunk.dictionary_page_offset or chunk.data_page_offset
                start, end = self._align_range(offset, chunk.total_compressed_size)
                if ranges and start <= ranges[-1][1] + max_gap:
                    start = ranges.pop()[0]
                ranges.append((start, end))
        return ranges

    def _align_range(self, offset: int, size: int) -> tuple[int, int]:
        """Return the start and end of the checksummed blocks that contain `size` bytes from `offset`."""
        end = -(-(offset + size) // BLOCK_BYTES) * BLOCK_BYTES
        return offset // BLOCK_BYTES * BLOCK_BYTES, min(end, self._file_size - len(self._footer))

    def _read_verified_ranges(self, ranges: list[tuple[int, int]]) -> Sequence[bytes]:
        chunks = self._directory.read_ranges(self._file.name, ranges)
        for (start, end), chunk in zip(ranges, chunks, strict=True):
            expected_checksums = self._block_checksums[start // BLOCK_BYTES : -(-end // BLOCK_BYTES)].tolist()
            if compute_block_checksums(chunk) != expected_checksums:
                raise CorruptFileError("checksum mismatch in a row group")
        return chunks
