"""Stores a final status for a run that stays open, as in a notebook, and retracts it if training continues."""

import threading
from collections.abc import Callable

from torchember.record.state.clock import Clock
from torchember.record.state.guard import FaultLog
from torchember.store.write.run_writer import RunWriter


class StatusPublisher:
    def __init__(self, writer: RunWriter, clock: Clock, faults: FaultLog, flush_rows: Callable[[], None]) -> None:
        self._writer, self._clock, self._faults, self._flush_rows = writer, clock, faults, flush_rows
        self.lock = threading.RLock()  # held while the run is closed too; acquire it before `Guard.lock`
        self._published_batch_index: int | None = None  # set while the open run is stored as finished or failed

    def publish_status(self, get_failure: Callable[[], dict[str, str] | None]) -> None:
        """Store all rows, and then the status "failed" if `get_failure` returns an error, or else "finished"."""
        with self.lock:
            self._flush_rows()
            self._published_batch_index, failure = self._clock.next_batch_index, get_failure()
            self._write_status("failed" if failure else "finished", failure)

    def retract_if_training(self) -> None:
        """Make the status "running" again if a batch has started since `publish_status`."""
        with self.lock:
            if self._published_batch_index not in (None, self._clock.next_batch_index):
                self._published_batch_index = None
                self._write_status("running", None)

    def _write_status(self, status: str, failure: dict[str, str] | None) -> None:
        try:
            self._writer.set_status(status, failure)
        except Exception as error:
            self._faults.report_error("Writing", error)
