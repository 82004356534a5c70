"""The lock file that a process holds in a run's `writers` directory while it records.

Its `flock` shows that the process exists, even if it is suspended, and the kernel releases it when the process dies.
Its random contents identify the run directory, so that the process detects a rename, a deletion or a later resume.
"""

import os
import sys
import weakref
from contextlib import suppress
from pathlib import Path

from torchember.store.files.layout import WRITERS_DIRECTORY

if sys.platform != "win32":
    import fcntl

_open_locks: weakref.WeakSet[WriterLock] = weakref.WeakSet()


def format_lock_name(resume_count: int, rank: int | None = None) -> str:
    """Return the name of a lock file. `rank` is None for the leader, so that two leaders contend for one file."""
    return f".s{resume_count:03}.lock" if rank is None else f".s{resume_count:03}-r{rank:05}.lock"


def list_lock_files(run_path: Path) -> list[Path]:
    return list((run_path / WRITERS_DIRECTORY).glob(".s*.lock"))


def is_locked(path: Path) -> bool:
    """Return whether a process holds the lock file `path`. False if its file system has no locks."""
    with suppress(OSError), open(path, "rb") as file:
        return not _try_lock(file.fileno(), is_exclusive=False)
    return False


def _try_lock(descriptor: int, *, is_exclusive: bool) -> bool:
    """Return False if another descriptor holds a conflicting lock."""
    try:
        if sys.platform != "win32":
            fcntl.flock(descriptor, (fcntl.LOCK_EX if is_exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
    except OSError as error:  # recording must also work without locks, as on Lustre mounted with `noflock`
        return not isinstance(error, BlockingIOError)
    return True


class WriterLock:
    """Creates and holds the lock file `name` of the run at `run_path`.

    Raises:
        BlockingIOError: If another writer holds it.
    """

    def __init__(self, run_path: Path, name: str) -> None:
        self._relative_path, self._token = Path(WRITERS_DIRECTORY, name), os.urandom(16).hex().encode()
        self._descriptor = os.open(run_path / self._relative_path, os.O_RDWR | os.O_CREAT, 0o666)
        self.close_descriptor = weakref.finalize(self, os.close, self._descriptor)
        self.close_descriptor.atexit = False  # runs are closed at exit, and need the lock until then
        _open_locks.add(self)
        if not _try_lock(self._descriptor, is_exclusive=True):
            raise BlockingIOError(f"{run_path / self._relative_path} is locked")
        os.write(self._descriptor, self._token)

    def is_in_directory(self, run_path: Path) -> bool:
        """Return whether the directory `run_path` contains this lock file."""
        try:
            with open(os.path.join(run_path, self._relative_path), "rb", buffering=0) as file:
                return file.read(len(self._token) + 1) == self._token
        except FileNotFoundError, NotADirectoryError:
            return False

    def has_moved_to(self, run_path: Path) -> bool:
        """Return whether `run_path` contains this very file, and not a copy whose journals may be incomplete."""
        with suppress(OSError):
            return os.path.samestat(os.fstat(self._descriptor), (run_path / self._relative_path).stat())
        return False

    def get_kernel_run_paths(self) -> list[Path]:
        """Return the run directory according to Linux, which tracks local renames. Empty on other systems."""
        with suppress(OSError):
            return [Path(os.readlink(f"/proc/self/fd/{self._descriptor}")).parent.parent]
        return []

    def release(self, run_path: Path) -> None:
        """Release the lock, and delete its file if that is in `run_path`."""
        self.close_descriptor()
        with suppress(OSError):
            if self.is_in_directory(run_path):
                (run_path / self._relative_path).unlink()


def _close_inherited_locks() -> None:
    """A forked child, such as a `DataLoader` worker, would otherwise keep the lock after its parent is killed."""
    for lock in _open_locks:
        lock.close_descriptor()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_close_inherited_locks)
