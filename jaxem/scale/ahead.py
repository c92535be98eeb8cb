"""Work that is done one turn ahead, on a thread of its own."""

import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Ahead(Generic[T]):
    """Calls a function for the value that is wanted now and for the next one, and holds no others."""

    def __init__(self, function: Callable[[Any], T]) -> None:
        self._function, self._lock = function, threading.Lock()
        self._thread: ThreadPoolExecutor | None = None
        self._held: dict[Hashable, Future[T]] = {}

    def get(self, now: Hashable, then: Hashable) -> T:
        """Return the function of `now`, and start on that of `then`."""
        with self._lock:
            thread = self._thread = self._thread or ThreadPoolExecutor(1, thread_name_prefix="jaxem-stream")
            wanted = dict.fromkeys((now, then))
            self._held = {key: self._held.get(key) or thread.submit(self._function, key) for key in wanted}
            return self._held[now].result()

    def rest(self) -> None:
        """Wait for the call in progress, and let the values and the thread go."""
        with self._lock:
            if self._thread is not None:
                self._thread.shutdown(cancel_futures=True)
            self._held, self._thread = {}, None
