"""The server's listening address, and its host and token checks."""

import base64
import binascii
import hmac
import ipaddress
import re
import socket
from contextlib import suppress
from dataclasses import dataclass
from typing import Self
from urllib.parse import urlsplit

from pagecast.stream.core.errors import ConfigurationError
from pagecast.stream.core.secret import Secret

MAX_PORT = 65_535
_WILDCARD_HOSTS = ("0.0.0.0", "::")
_SERVE_PATTERN = r"(?:(?:\[(?P<ipv6>[\da-fA-F:.]+)\]|(?P<name>[\w.-]*)):)?(?P<port>\d{1,5})"
_HOST_HEADER_PATTERN = r"(?:\[(?P<ipv6>[\da-f:.]+)\]|(?P<name>[\w.-]+))(?::\d+)?"
_PUBLIC_URL_PATTERN = r"https?://[\w.:\[\]-]+(/[\w./~%-]*)?"


@dataclass(frozen=True)
class ServerAccess:
    """Where the server listens, and which requests it accepts.

    Attributes:
        host: The name or IP address to bind.
        port: The TCP port, or 0 for any free one.
        token: The credential that requests must carry, if any.
        public_url: The URL at which users reach the server, if that is not its own. It has no trailing slash.
    """

    host: str
    port: int
    token: Secret | None = None
    public_url: str | None = None

    @classmethod
    def parse(cls, serve: str | int, token: Secret | None = None, public_url: str | None = None) -> Self:
        """Validate the flags of these names. `serve` is `HOST:PORT`, or a port on loopback.

        Raises:
            ConfigurationError: `serve` or `public_url` is malformed, or the host is not loopback and there is no
                `token`. A malformed value is not quoted, since it may contain a credential.
        """
        match = re.fullmatch(_SERVE_PATTERN, str(serve))
        if not match or int(match["port"]) > MAX_PORT:
            raise ConfigurationError("--serve takes HOST:PORT or PORT, as in 127.0.0.1:8000.")
        host = match["ipv6"] or match["name"] or "127.0.0.1"
        if not token and not _is_loopback(host):
            raise ConfigurationError(f"--serve needs a token on {host}, which is not loopback. Set PAGECAST_TOKEN.")
        if public_url and not re.fullmatch(_PUBLIC_URL_PATTERN, public_url):
            raise ConfigurationError("--public-url takes a plain URL, as in https://traffic.example.org.")
        return cls(host, int(match["port"]), token or None, public_url and public_url.rstrip("/"))

    def build_url(self, bound_port: int) -> str:
        """Return the server's base URL. A wildcard host is replaced with this machine's IP address or host name.

        In that case the host name is resolved, which may block on DNS.
        """
        host = self.host
        if host in _WILDCARD_HOSTS:
            host = socket.gethostname()
            with suppress(OSError):  # An IP address is preferred, since a container's name may not resolve elsewhere.
                ip_address = socket.gethostbyname(host)
                if not _is_loopback(ip_address):
                    host = ip_address
        if ":" in host:
            host = f"[{host}]"
        return f"http://{host}:{bound_port}"

    def is_host_allowed(self, host_header: str) -> bool:
        """Return whether a request's `Host` header is acceptable.

        With a token, any is. Without one, it must name loopback or the public URL's host, to prevent DNS rebinding.
        """
        if self.token:
            return True
        match = re.fullmatch(_HOST_HEADER_PATTERN, host_header.lower())
        host = (match["ipv6"] or match["name"]) if match else ""
        return _is_loopback(host) or host == urlsplit(self.public_url or "").hostname

    def is_authorized(self, authorization_header: str) -> bool:
        """Return whether no token is required, or the header has it as a bearer token or a Basic password.

        Only the `Basic` scheme is recognized: the credentials of any other are compared as a bearer token.
        """
        if not self.token:
            return True
        scheme, _, credentials = authorization_header.partition(" ")
        request_token = credentials.strip().encode("latin-1")
        if scheme.lower() == "basic":
            try:
                request_token = base64.b64decode(request_token).partition(b":")[2]
            except binascii.Error:
                return False
        return hmac.compare_digest(request_token, self.token.reveal_value().encode())


def _is_loopback(host: str) -> bool:
    """Return whether `host` is `localhost` or a loopback IP address. Names are not resolved."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
