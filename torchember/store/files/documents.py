"""A run's JSON documents. They are replaced atomically, and checksummed because a corrupt digit is still valid JSON."""

import json
import os
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import msgspec

MAX_DOCUMENT_BYTES = 256 << 20

_CHECKSUM_PREFIX = b'{"crc32":"'
_BODY_OFFSET = len(_CHECKSUM_PREFIX) + len('12345678",')
_REPLACE_RETRY_DELAYS_S = (0.002, 0.01, 0.05, 0.2)


class CorruptFileError(Exception):
    """A file fails its checksum or cannot be parsed. The message omits the file's name."""


def describe_error(error: Exception) -> str:
    """Return the reason of an I/O error, without the file's path."""
    return getattr(error, "strerror", None) or str(error)


def _encode_document(document: dict[str, Any], min_bytes: int) -> bytes:
    """Encode `document` with a leading `crc32` field, padded with spaces to at least `min_bytes`."""
    if not document:
        return b"{}".ljust(min_bytes)
    body = json.dumps(document, separators=(",", ":")).encode()[1:].ljust(min_bytes - _BODY_OFFSET)
    return b'%s%08x",%s' % (_CHECKSUM_PREFIX, zlib.crc32(body), body)


def decode_document(data: bytes) -> dict[str, Any]:
    """Parse a document, and verify and remove its `crc32` field if it has one.

    Raises:
        CorruptFileError: If the checksum does not match, or `data` is not a JSON object.
    """
    stored_checksum = data[len(_CHECKSUM_PREFIX) : _BODY_OFFSET]
    if data.startswith(_CHECKSUM_PREFIX) and stored_checksum != b'%08x",' % zlib.crc32(data[_BODY_OFFSET:]):
        raise CorruptFileError('checksum mismatch (if you edited the file, delete its "crc32" field)')
    try:
        document = _parse_json(data)
    except (ValueError, RecursionError) as error:
        raise CorruptFileError(f"not valid JSON ({error})") from error
    if not isinstance(document, dict):
        raise CorruptFileError("not a JSON object")
    document.pop("crc32", None)
    return document


def _parse_json(data: bytes) -> Any:
    """Parse with msgspec, which is faster but rejects NaN, lone surrogates and a byte-order mark."""
    try:
        return msgspec.json.decode(data)
    except msgspec.MsgspecError, UnicodeError:
        return json.loads(data)


def write_document(path: Path, document: dict[str, Any]) -> None:
    """Replace the file at `path` atomically.

    rsync skips a file whose size and modification time, in whole seconds, are unchanged. So a version written in the
    same second as the previous one is padded to be longer.
    """
    with open_atomic(path) as file:
        min_bytes = 0
        with suppress(FileNotFoundError):
            previous_stat = path.stat()
            if int(previous_stat.st_mtime) >= int(os.fstat(file.fileno()).st_mtime):
                min_bytes = previous_stat.st_size + 1
        file.write(_encode_document(document, min_bytes))


def make_temporary_path(directory: Path) -> Path:
    """Return a unique path in `directory` that torchember's readers, pandas and `*.parquet` globs all ignore."""
    return directory / f".{os.urandom(6).hex()}.tmp"


@contextmanager
def open_atomic(path: Path) -> Iterator[IO[bytes]]:
    """Open a temporary file for writing, and rename it to `path` on success. On failure, `path` is unchanged."""
    temporary_path = make_temporary_path(path.parent)
    try:
        with open(temporary_path, "wb") as file:
            yield file
        replace_file(temporary_path, path)
    except BaseException:
        temporary_path.unlink(missing_ok=True)
        raise


def replace_file(source: Path, target: Path) -> None:
    """Call `os.replace`, with retries: on Windows it raises `PermissionError` while a reader has `target` open."""
    for delay_s in _REPLACE_RETRY_DELAYS_S:
        try:
            return os.replace(source, target)
        except PermissionError:
            time.sleep(delay_s)
    os.replace(source, target)
