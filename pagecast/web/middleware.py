"""The ASGI middleware in front of every route: access checks, security headers, and proxying between workers."""

import httpx
from starlette.datastructures import Headers
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from pagecast.stream.pipeline.handle import EngineHandle
from pagecast.web.access import ServerAccess

PROXY_TIMEOUT_S = 5
_PROXIED_HEADER = "x-pagecast-relayed"  # marks a request from another worker, which must not be proxied again
_PROBE_PATHS = ("/healthz", "/readyz")  # They need no token: they expose no data, and an orchestrator has none.
_PROXIED_PATH_PREFIXES = ("/api/", "/metrics", "/readyz")
_PROXIED_RESPONSE_HEADERS = ("content-type", "content-disposition", "retry-after")
_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'self'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)
_SECURITY_HEADERS = [
    (b"content-security-policy", _CONTENT_SECURITY_POLICY.encode()),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"no-referrer"),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"cache-control", b"no-cache, private"),
]


class GatewayMiddleware:
    """Rejects a request, proxies it to the worker that owns the models, or passes it to the application."""

    def __init__(self, app: ASGIApp, access: ServerAccess, handle: EngineHandle) -> None:
        """Wrap `app` with the checks of `access`. `handle` supplies the addresses of this worker and of the owner."""
        self._app = app
        self._access = access
        self._handle = handle
        self._client: httpx.AsyncClient | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Serve one HTTP request, and add the security headers to its response."""

        async def send_with_security_headers(message: Message) -> None:
            """Send an ASGI `message`, with the security headers appended if it starts the response."""
            if message["type"] == "http.response.start":
                message = {**message, "headers": [*message["headers"], *_SECURITY_HEADERS]}
            await send(message)

        headers = Headers(scope=scope)
        responder = self._check_access(scope["path"], headers) or await self._proxy_request(scope, headers) or self._app
        await responder(scope, receive, send_with_security_headers)

    def _check_access(self, path: str, headers: Headers) -> Response | None:
        """Return a 400 response for a foreign `Host`, a 401 for a missing or wrong token, or None if both are valid."""
        if not self._access.is_host_allowed(headers.get("host", "")):
            return JSONResponse({"detail": "The Host header is not this server's. See --public-url."}, 400)
        if path not in _PROBE_PATHS and not self._access.is_authorized(headers.get("authorization", "")):
            detail = "Give the token, as a bearer's or as the password of any user."
            challenge = {"WWW-Authenticate": 'Basic realm="pagecast", charset="UTF-8"'}
            return JSONResponse({"detail": detail}, 401, challenge)
        return None

    async def _proxy_request(self, scope: Scope, headers: Headers) -> Response | None:
        """Forward a GET request that needs the models to the worker that owns them, and return its response.

        Returns None if this worker should respond itself: the request needs no proxying, or the owner is unreachable.
        """
        owner_address = self._handle.owner_address
        if owner_address in (None, self._handle.address) or _PROXIED_HEADER in headers:
            return None
        if scope["method"] != "GET" or not scope["path"].startswith(_PROXIED_PATH_PREFIXES):
            return None
        if self._client is None:
            self._client = httpx.AsyncClient(timeout=PROXY_TIMEOUT_S, trust_env=False)
        request_headers = {
            _PROXIED_HEADER.encode(): b"1",
            b"authorization": headers.get("authorization", "").encode("latin-1"),
        }
        try:
            url = httpx.URL(str(owner_address)).copy_with(raw_path=scope["raw_path"] + b"?" + scope["query_string"])
            response = await self._client.get(url, headers=request_headers)
        except httpx.HTTPError, httpx.InvalidURL, UnicodeError:
            return None
        kept_headers = {name: response.headers[name] for name in _PROXIED_RESPONSE_HEADERS if name in response.headers}
        return Response(response.content, response.status_code, kept_headers)
