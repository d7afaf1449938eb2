"""A lock that a busy thread cannot starve others of."""

import threading


class FairLock:
    """A mutex that is handed to a waiting thread. A plain one would go straight back to a thread that loops on it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._queue_lock = threading.Lock()  # held by the thread that is next

    def __enter__(self) -> None:
        with self._queue_lock:
            self._lock.acquire()

    def __exit__(self, *_: object) -> None:
        self._lock.release()
