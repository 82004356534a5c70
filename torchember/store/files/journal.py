"""The journal: an append-only file of Arrow batches.

Each batch is framed with its length and checksum, because Arrow's IPC format does not detect corruption.
"""

import os
import re
import struct
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

_MAGIC = b"EMB1"
_MAGIC_PATTERN = re.compile(_MAGIC)  # a memoryview has no `find`
_HEADER = struct.Struct("<4sII4x")  # magic, payload length, payload CRC-32, and padding that aligns Arrow's buffers

_INITIAL_BUFFER_BYTES = 1 << 14
_WRITE_OPTIONS = pa.ipc.IpcWriteOptions(use_threads=False)
_READ_OPTIONS = pa.ipc.IpcReadOptions(use_threads=False)


class ParsedFrames(NamedTuple):
    batches: list[pa.RecordBatch]  # one per intact frame, with the schema that it was written with
    end_offset: int  # the end of the last intact frame
    has_corrupt_frames: bool  # bytes before `end_offset` were skipped
    has_corrupt_tail: bool  # the bytes after `end_offset` cannot be a partially written frame


class FrameEncoder:
    """Encodes frames into one reused buffer, because page faults in a new one cost more than the encoding."""

    def __init__(self) -> None:
        self._buffer = memoryview(bytearray(_INITIAL_BUFFER_BYTES))

    def encode_batch(self, batch: pa.RecordBatch) -> memoryview:
        """Return `batch` as a frame, which is valid until the next call."""
        try:
            payload_size = self._write_payload(batch)
        except OSError:  # the buffer is too small
            self._buffer = np.empty(_HEADER.size + 2 * _write_stream(pa.MockOutputStream(), batch), np.uint8).data
            payload_size = self._write_payload(batch)
        frame = self._buffer[: _HEADER.size + payload_size]
        _HEADER.pack_into(frame, 0, _MAGIC, payload_size, zlib.crc32(frame[_HEADER.size :]))
        return frame

    def _write_payload(self, batch: pa.RecordBatch) -> int:
        return _write_stream(pa.FixedSizeBufferWriter(pa.py_buffer(self._buffer[_HEADER.size :])), batch)


def _write_stream(sink: pa.NativeFile, batch: pa.RecordBatch) -> int:
    """Write `batch` as an Arrow IPC stream, and return its size."""
    with pa.ipc.new_stream(sink, batch.schema, options=_WRITE_OPTIONS) as stream:
        stream.write_batch(batch)
    return sink.tell()


def append_frame(path: Path, offset: int, frame: memoryview) -> int:
    """Write `frame` at `offset`, and return its end offset.

    Raises:
        OSError: If the write fails. The file is first truncated to `offset`, or deleted if `offset` is 0.
    """
    try:
        # NFS makes written data visible to other machines only when the file is closed.
        with open(path, "r+b" if offset else "wb") as file:
            file.seek(offset)
            file.write(frame)
    except OSError:
        if offset:
            os.truncate(path, offset)
        else:
            path.unlink(missing_ok=True)
        raise
    return offset + len(frame)


def parse_frames(data: bytes | memoryview) -> ParsedFrames:
    """Parse every intact frame. After corrupt bytes, parsing resumes at the next frame with a valid checksum."""
    batches, view = [], memoryview(data)
    offset = end_offset = 0
    has_corrupt_frames = False
    while offset <= len(data) - _HEADER.size:
        magic, length, checksum = _HEADER.unpack_from(data, offset)
        payload = view[offset + _HEADER.size :][:length]
        if magic == _MAGIC and 0 < length == len(payload) and zlib.crc32(payload) == checksum:
            batches.append(pa.ipc.open_stream(pa.py_buffer(payload), options=_READ_OPTIONS).read_next_batch())
            has_corrupt_frames |= offset != end_offset
            offset = end_offset = offset + _HEADER.size + length
        else:
            next_magic = _MAGIC_PATTERN.search(data, offset + 1)
            offset = next_magic.start() if next_magic else len(data)
    has_corrupt_tail = False
    if len(data) - end_offset >= _HEADER.size:
        magic, length, _ = _HEADER.unpack_from(data, end_offset)
        has_corrupt_tail = magic != _MAGIC or end_offset + _HEADER.size + length <= len(data)
    return ParsedFrames(batches, end_offset, has_corrupt_frames, has_corrupt_tail)
