"""Process-wide caches with a byte limit, shared by all open runs."""

import random
import threading
import time
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

_RECENT_USE_S = 10.0


class Cache:
    """A thread-safe LRU cache that holds up to `limit_bytes`.

    If even the least recently used entry was used in the last `_RECENT_USE_S` seconds, a random entry is evicted
    instead. Under strict LRU, a repeated scan of slightly more files than fit would miss on every file.
    """

    def __init__(self, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        self._entries: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()  # key -> (value, nbytes)
        self._last_use_times: dict[Hashable, float] = {}
        self._rng = random.Random(0)
        self._total_bytes = 0
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> Any:
        """Return the value for `key`, or None."""
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            self._last_use_times[key] = time.monotonic()
            return self._entries[key][0]

    def put(self, key: Hashable, value: Any, nbytes: int) -> None:
        """Store `value`, which occupies `nbytes`, and evict other entries to stay within the limit."""
        with self._lock:
            self._remove_entry(key)
            now = time.monotonic()
            while self._total_bytes + nbytes > self.limit_bytes and self._entries:
                oldest_key = next(iter(self._entries))
                is_idle = now - self._last_use_times[oldest_key] > _RECENT_USE_S
                self._remove_entry(oldest_key if is_idle else self._rng.choice([*self._last_use_times]))
            self._entries[key], self._last_use_times[key] = (value, nbytes), now
            self._total_bytes += nbytes

    def discard(self, key: Hashable) -> None:
        with self._lock:
            self._remove_entry(key)

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
            self._last_use_times.clear()
            self._total_bytes = 0

    def _remove_entry(self, key: Hashable) -> None:
        self._total_bytes -= self._entries.pop(key, (None, 0))[1]
        self._last_use_times.pop(key, None)


SOURCE_CACHE = Cache(128 << 20)  # opened files; the journals of live runs take most of it
FOOTER_CACHE = Cache(288 << 20)  # parsed Parquet footers; enough for 100 million rows
SELECTION_CACHE = Cache(32 << 20)  # the rows that recent queries selected from segments
