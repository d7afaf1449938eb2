"""Configures and starts the web server of `--serve`, for the command line and the Python API alike."""

import logging
import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

from pagecast.stream.core.secret import Secret
from pagecast.stream.engines.shutdown import wait_for_stop
from pagecast.stream.pipeline.handle import EngineHandle
from pagecast.web.access import ServerAccess

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ServerConfig:
    """The validated settings of the web server.

    Attributes:
        access: The listen address, the token and the public URL.
        metric_pages: Pages that have Prometheus metrics, or empty for the busiest.
    """

    access: ServerAccess
    metric_pages: Sequence[str] = ()

    @classmethod
    def parse(
        cls,
        serve: str | int,
        token: str | Secret | None = None,
        public_url: str | None = None,
        metric_page: str | Sequence[str] | None = None,
    ) -> ServerConfig:
        """Validate the web server's settings, without opening a socket.

        Args:
            serve: `HOST:PORT`, or a port on loopback. Port 0 is any free port.
            token: The secret that clients must present.
            public_url: The page's URL as users reach it, for links in alerts.
            metric_page: One page or several to have Prometheus metrics.

        Raises:
            ConfigurationError: `serve` or `public_url` is malformed, or a non-loopback `serve` has no `token`.
        """
        access = ServerAccess.parse(serve, Secret(token) if token else None, public_url)
        metric_pages = [metric_page] if isinstance(metric_page, str) else metric_page
        return cls(access, metric_pages or ())


def start_server(config: ServerConfig) -> AbstractContextManager[EngineHandle]:
    """Return a context manager that runs the web server on a thread, and yields the engine's handle to it.

    Entering it raises `ConfigurationError` if the address cannot be bound, or there are too many metric pages.
    """
    from pagecast.web import server

    return server.run_server(config.access, config.metric_pages)


def serve_until_stopped(handle: EngineHandle | None, stop: threading.Event) -> None:
    """If a server is running, mark its input as ended and block until `stop` is set."""
    if handle and not stop.is_set():
        handle.source = "ended"
        log.info("The input has ended. The page stays up until Ctrl-C.")
        wait_for_stop(stop)
