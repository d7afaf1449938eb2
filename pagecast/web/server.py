"""The HTTP server, which runs on a thread in the engine's process."""

import logging
import socket
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import uvicorn

from pagecast.stream.core.errors import ConfigurationError
from pagecast.stream.pipeline.handle import EngineHandle
from pagecast.web.access import ServerAccess
from pagecast.web.middleware import GatewayMiddleware
from pagecast.web.routes import create_app

MAX_METRIC_PAGES = 200
SHUTDOWN_TIMEOUT_S = 3
# A request acquires the GIL dozens of times, and at Python's default interval would wait 5 ms each time.
GIL_SWITCH_INTERVAL_S = 0.0005

log = logging.getLogger(__name__)


@contextmanager
def run_server(access: ServerAccess, metric_pages: Sequence[str] = ()) -> Iterator[EngineHandle]:
    """Serve the page, the API and the metrics on a daemon thread until the context exits.

    Meanwhile, the whole interpreter's thread switch interval is `GIL_SWITCH_INTERVAL_S`.

    Args:
        access: The address to bind, and the token.
        metric_pages: The pages that have Prometheus metrics. By default, the busiest.

    Yields:
        The handle through which an engine exposes its pipeline and health to the server.

    Raises:
        ConfigurationError: There are too many `metric_pages`, or the address cannot be bound.
    """
    if len(metric_pages) > MAX_METRIC_PAGES:
        raise ConfigurationError(
            f"--metric-page may be given {MAX_METRIC_PAGES} times at most, not {len(metric_pages):,}."
        )
    listener = _open_listener(access.host, access.port)
    handle = EngineHandle(access.build_url(listener.getsockname()[1]))
    config = uvicorn.Config(
        GatewayMiddleware(create_app(handle, metric_pages), access, handle),
        lifespan="off",
        ws="none",
        timeout_graceful_shutdown=1,
        log_config=None,
        log_level="error",
        access_log=False,
        server_header=False,
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=[[listener]], name="web", daemon=True)
    previous_interval_s = sys.getswitchinterval()
    sys.setswitchinterval(GIL_SWITCH_INTERVAL_S)
    thread.start()
    log.info("The page is at %s", access.public_url or handle.address)
    try:
        yield handle
    finally:
        server.should_exit = True
        thread.join(SHUTDOWN_TIMEOUT_S)
        sys.setswitchinterval(previous_interval_s)


def _open_listener(host: str, port: int) -> socket.socket:
    """Return a listening TCP socket with `TCP_NODELAY`, or raise `ConfigurationError` if it cannot be bound."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0]
        raise ConfigurationError(f"Cannot serve at {host}:{port}: {cause}. Give --serve another address.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
