"""Writes one stream of one log: appends to a journal, seals full journals, and merges small segments."""

import math
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from torchember.store.files import journal, layout
from torchember.store.files.documents import CorruptFileError
from torchember.store.files.layout import Log, LogFile, Stream
from torchember.store.write import sealing

_STALE_TEMPORARY_FILE_S = 60.0  # a temporary file that has not grown for this long has no writer
_MAX_JOURNAL_LIMIT_DIVISOR = 32


@dataclass(frozen=True, kw_only=True)
class CompactionPolicy:
    """The thresholds for sealing journals, merging segments and deleting replaced files.

    Attributes:
        max_journal_rows: A journal is sealed once it reaches this, `max_journal_bytes` or `max_journal_frames`.
        fan_in: The number of segments of one level that are merged into one.
        max_merged_rows: The maximum row count of a merged segment.
        merge_at_close: Whether closing merges the newest segments, up to a quarter of `max_merged_rows`.
        grace_period_s: How long a replaced file is kept, for a reader or an rsync that listed the directory earlier.
        retry_delay_s: The delay before sealing or merging is retried after an `OSError`.
    """

    max_journal_rows: int = 1 << 17
    max_journal_bytes: int = 32 << 20
    max_journal_frames: int = 512
    fan_in: int = 16
    max_merged_rows: int = 1 << 22
    merge_at_close: bool = False
    grace_period_s: float = 60.0
    retry_delay_s: float = 10.0

    @staticmethod
    def for_ranks(world_size: int) -> CompactionPolicy:
        """Return the default policy for `world_size` ranks.

        A reader opens every rank's files and keeps every journal in memory, so more ranks get smaller journals and
        fewer segments.
        """
        if world_size <= 1:
            return CompactionPolicy()
        divisor = min(world_size, _MAX_JOURNAL_LIMIT_DIVISOR)
        return CompactionPolicy(
            max_journal_rows=CompactionPolicy.max_journal_rows // divisor,
            max_journal_bytes=CompactionPolicy.max_journal_bytes // divisor,
            max_journal_frames=CompactionPolicy.max_journal_frames // divisor,
            fan_in=4,
            merge_at_close=True,
        )


class _FullJournal(NamedTuple):
    file: LogFile
    batches: list[pa.RecordBatch] | None  # None behind another full journal, so that a backlog takes no memory


class _CompactionJob(NamedTuple):
    task: sealing.SegmentTask
    input_files: list[LogFile]  # one journal to seal, or several segments to merge

    @property
    def is_merge(self) -> bool:
        return self.input_files[0].is_segment


class Appender:
    """The writer of one stream. `append` and `compact_until` may run concurrently: they share only `_full_journals`."""

    def __init__(self, run_path: Path, log: Log, stream: Stream, policy: CompactionPolicy) -> None:
        self._directory, self._log, self._policy = run_path / log.name, log, policy
        self._journal, self._encoder = stream.get_journal(0), journal.FrameEncoder()
        self._journal_bytes = self._journal_rows = 0
        self._journal_batches: list[pa.RecordBatch] = []  # kept so that sealing need not read and verify the file
        self._full_journals: deque[_FullJournal] = deque()
        self._segment_row_counts: dict[LogFile, int] = {}  # of the segments that may still be merged, in order
        self._replaced_files: list[tuple[float, LogFile]] = []  # with the `time.monotonic` of their replacement
        self._job: _CompactionJob | None = None
        self._retry_time = 0.0

    @property
    def journal_counts(self) -> dict[str, int]:
        """Maps the stream's prefix to the number of journals that have rows."""
        return {self._journal.stream.prefix: self._journal.first_index + bool(self._journal_bytes)}

    @property
    def journal_sizes(self) -> dict[str, int]:
        """Maps the current journal's path in the run directory to its size. Empty until that journal has rows."""
        return {f"{self._log.name}/{self._journal.name}": self._journal_bytes} if self._journal_bytes else {}

    def set_run_path(self, run_path: Path) -> None:
        """Follow a renamed run directory. The current job has the old paths, so it is discarded and created again."""
        self._directory, self._job = run_path / self._log.name, None

    def append(self, batch: pa.RecordBatch) -> None:
        """Write `batch` as one frame, to a new journal if the current one is full."""
        if (
            self._journal_rows >= self._policy.max_journal_rows
            or self._journal_bytes >= self._policy.max_journal_bytes
            or len(self._journal_batches) >= self._policy.max_journal_frames
        ):
            self._rotate_journal()
        frame = self._encoder.encode_batch(batch)
        self._journal_bytes = journal.append_frame(self._directory / self._journal.name, self._journal_bytes, frame)
        self._journal_rows += len(batch)
        self._journal_batches.append(batch)

    def compact_until(self, deadline: float) -> None:
        """Seal and merge until `time.monotonic()` reaches `deadline`. An `OSError` loses no rows, so it is retried."""
        if time.monotonic() >= self._retry_time:
            try:
                while time.monotonic() < deadline and (job := self._job or self._create_next_job()):
                    self._advance_job(job)
            except OSError:
                self._retry_time = time.monotonic() + self._policy.retry_delay_s
        self._delete_replaced_files(time.monotonic() - self._policy.grace_period_s)

    def close(self) -> None:
        """Seal all journals and delete the replaced files. If the disk is full, the journals stay readable."""
        if self._journal_bytes:
            self._rotate_journal()
        if self._job and self._job.is_merge:
            self._job.task.close()  # a merge can take seconds, and only makes reading faster
            self._job = None
        self._delete_replaced_files(math.inf)
        with suppress(OSError):
            while job := self._job or self._create_seal_job():
                self._advance_job(job)
            newest_segments = self._select_newest_segments(self._policy.max_merged_rows // 4)
            if self._policy.merge_at_close and len(newest_segments) > 1:
                self._job = self._create_merge_job(newest_segments)
                while self._job:
                    self._advance_job(self._job)
        self._delete_replaced_files(math.inf)

    def _rotate_journal(self) -> None:
        self._full_journals.append(_FullJournal(self._journal, None if self._full_journals else self._journal_batches))
        self._journal = self._journal.stream.get_journal(self._journal.first_index + 1)
        self._journal_bytes = self._journal_rows = 0
        self._journal_batches = []

    def _create_next_job(self) -> _CompactionJob | None:
        """Return a job that seals a full journal, or else merges `fan_in` segments that span equally many journals."""
        if job := self._create_seal_job():
            return job
        # The newest segment is never merged, so that reading the latest batch stays cheap.
        candidates, fan_in = list(self._segment_row_counts)[:-1], self._policy.fan_in
        for start in range(len(candidates) - fan_in + 1):
            files = candidates[start : start + fan_in]
            is_same_level = len({file.last_index - file.first_index for file in files}) == 1
            if is_same_level and self._count_rows(files) <= self._policy.max_merged_rows:
                return self._create_merge_job(files)
        return None

    def _select_newest_segments(self, max_rows: int) -> list[LogFile]:
        files = list(self._segment_row_counts)
        while self._count_rows(files) > max_rows:
            del files[0]
        return files

    def _count_rows(self, segments: list[LogFile]) -> int:
        return sum(self._segment_row_counts[segment] for segment in segments)

    def _create_seal_job(self) -> _CompactionJob | None:
        if not self._full_journals:
            return None
        file, batches = self._full_journals[0]
        return _CompactionJob(sealing.seal_journal(self._directory, self._log, file, batches), [file])

    def _create_merge_job(self, files: list[LogFile]) -> _CompactionJob:
        return _CompactionJob(sealing.merge_segments(self._directory, self._log, files), files)

    def _advance_job(self, job: _CompactionJob) -> None:
        """Run one step of `job`. An `OSError` discards the job, so that it is created again later."""
        self._job = None
        try:
            next(job.task)
            self._job = job
            return
        except StopIteration as result:
            segment, row_count = result.value
            row_counts = {
                file: count for file, count in self._segment_row_counts.items() if file not in job.input_files
            }
            self._segment_row_counts = dict(sorted({**row_counts, segment: row_count}.items()))
            self._replaced_files += [(time.monotonic(), file) for file in job.input_files]
        except CorruptFileError, FileNotFoundError:
            # The file stays, so that readers report it. A merged segment must not span it, since that would hide it.
            self._segment_row_counts.clear()
        if not job.is_merge:
            self._full_journals.popleft()

    def _delete_replaced_files(self, replaced_before: float) -> None:
        for replacement_time, file in list(self._replaced_files):
            if replacement_time <= replaced_before:
                with suppress(OSError):  # fails on Windows while a reader has the file open; the next call retries
                    (self._directory / file.name).unlink(missing_ok=True)
                    self._replaced_files.remove((replacement_time, file))


def seal_abandoned_journals(run_path: Path, log: Log, resume_count: int, rank: int, world_size: int) -> None:
    """Seal the journals that killed processes left, and delete replaced segments, so that Parquet has each row once.

    The journals are kept. Each rank handles the streams with a lower `resume_count` whose rank equals `rank` modulo
    `world_size`, since earlier processes may have had more ranks.
    """
    directory = run_path / log.name
    files = [
        file
        for file in layout.parse_log_files(path.name for path in directory.iterdir())
        if file.stream.resume_count < resume_count and file.stream.rank % world_size == rank
    ]
    covering_files = set(layout.select_covering_files(files))
    for temporary_path in directory.glob(".*.tmp"):
        with suppress(OSError):
            if temporary_path.stat().st_mtime < time.time() - _STALE_TEMPORARY_FILE_S:
                temporary_path.unlink()
    for file in files:
        with suppress(OSError, CorruptFileError):
            if file in covering_files and not file.is_segment:
                for _ in sealing.seal_journal(directory, log, file):
                    pass
            elif file not in covering_files and file.is_segment:
                (directory / file.name).unlink()
