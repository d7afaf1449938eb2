"""Waiting on the main thread for a request to stop."""

import threading


def wait_for_stop(stop: threading.Event) -> None:
    """Block until `stop` is set, while letting Python's signal handlers run."""
    while not stop.wait(1):  # polars' own SIGINT handler would restart a wait that has no timeout.
        pass
