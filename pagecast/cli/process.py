"""Process-wide setup for the command line: logging, thread pools, signal handlers and the exit status."""

import gc
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING, NoReturn

from pagecast.api.launch import run_worker
from pagecast.stream.core.errors import PagecastError

if TYPE_CHECKING:
    from pagecast.stream.engines.kafka.worker import KafkaJob

log = logging.getLogger("pagecast")


class _StderrHandler(logging.Handler):
    """Looks up `sys.stderr` for each record, since a progress bar replaces it to keep messages above the bar."""

    def emit(self, record: logging.LogRecord) -> None:
        """Print the formatted `record` on the current standard error."""
        print(self.format(record), file=sys.stderr, flush=True)


def configure_process() -> None:
    """Log to standard error, collect garbage rarely, and default to one BLAS thread. Call it before importing numpy.

    The BLAS default is set through the environment variable `OPENBLAS_NUM_THREADS`.
    """
    log.addHandler(_StderrHandler())  # Not on the root logger: httpx would log a webhook's URL.
    log.setLevel(logging.INFO)
    gc.set_threshold(500_000)  # Batches hold no reference cycles.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Its threads would busy-wait for longer than they compute.


def configure_worker_process() -> threading.Event:
    """Default to one polars thread, and install the signal handlers. Call it before importing polars.

    The polars default is set through the environment variable `POLARS_MAX_THREADS`.

    Returns:
        The event that SIGINT and SIGTERM set.
    """
    os.environ.setdefault("POLARS_MAX_THREADS", "1")  # A Kafka worker's batches are too small to gain from more.
    stop = threading.Event()
    install_signal_handlers(stop)
    return stop


def install_signal_handlers(stop: threading.Event) -> None:
    """Make the first SIGINT or SIGTERM set `stop`, for a checkpoint and a clean exit, and a second exit at once.

    Call it on the main thread. It imports polars, whose own SIGINT handler it replaces.
    """
    # On import, polars installs a SIGINT handler that cancels queries on any thread. Import it first, to replace that.
    import polars  # noqa: F401

    def handle_signal(signal_number: int, _: FrameType | None) -> None:
        """Set `stop`, or exit with status 128 + `signal_number` if it is set already."""
        if stop.is_set():
            os._exit(128 + signal_number)
        threading.Thread(target=stop.set).start()  # The interrupted code may hold the event's lock.

    signal.signal(signal.SIGINT, handle_signal)
    signal.signal(signal.SIGTERM, handle_signal)


def run_command(command: Callable[[], object]) -> int:
    """Call `command`, and return the exit status: 0, or 2 after logging a `PagecastError` or `OSError` in one line."""
    try:
        command()
    except (PagecastError, OSError) as error:
        if isinstance(error, OSError) and error.filename:
            log.error("Error: %s: %s.", error.filename, error.strerror)
        else:
            log.error("Error: %s", error)
        return 2
    return 0


def run_worker_and_exit(job: KafkaJob, stop: threading.Event) -> NoReturn:
    """Run a Kafka worker until `stop` is set, then exit the process, even if the worker's shutdown times out.

    The status is that of `run_command`, or 0 on a timeout. `os._exit` is used, so no cleanup handler runs.
    """
    from pagecast.stream.engines.kafka.worker import SHUTDOWN_TIMEOUT_S

    threading.Thread(target=_exit_after_timeout, args=[stop, SHUTDOWN_TIMEOUT_S + 1], daemon=True).start()
    # Skip interpreter cleanup, which a client blocks while its broker is down.
    os._exit(run_command(lambda: run_worker(job, stop)))


def _exit_after_timeout(stop: threading.Event, timeout_s: int) -> NoReturn:
    """Exit the process with status 0, `timeout_s` seconds after `stop` is set."""
    stop.wait()
    time.sleep(timeout_s)
    os._exit(0)
