"""Passing requests and replies through as they come, and keeping a copy of those that are understood."""

import asyncio
from collections.abc import AsyncIterator, Callable
from typing import Any

import aiohttp
from aiohttp import web
from multidict import CIMultiDict, CIMultiDictProxy
from yarl import URL

from tokenglass.configs import MIB, InputError
from tokenglass.diagnostics.tap.capture import Capture
from tokenglass.diagnostics.tap.guard import Guard
from tokenglass.engine.remote.addresses import is_local
from tokenglass.engine.remote.apis import api_at
from tokenglass.engine.remote.wire import CUT

BODY_LIMIT = 32 * MIB  # of a request and of a reply, each, to be recorded

_CONNECTION_HEADERS = (
    "connection",
    "keep-alive",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
)
# aiohttp makes these up where the client or the server sent none.
_INVENTED_REQUEST_HEADERS = ("Accept", "Accept-Encoding", "User-Agent", "Content-Type")
_INVENTED_RESPONSE_HEADERS = ("Server", "Date", "Content-Type")
_SERVER_HEADERS = web.RequestKey[Any]("server_headers")  # where a request keeps the headers of the server's response

_LONGEST_HEADER = 64 * 1024
_HTTP_OPTIONS: dict[str, Any] = {  # for both sides of the proxy
    "auto_decompress": False,
    "max_line_size": _LONGEST_HEADER,
    "max_field_size": _LONGEST_HEADER,
}
_LISTEN_BACKLOG = 1024  # connections
_CONNECT_SECONDS = 10
_TLS_KEEPALIVE_SECONDS = 2
_SHUTDOWN_SECONDS = 0.2  # for the exchanges that are under way


class Proxy:
    """Relays every request to the one server at `root`.

    Each exchange in a known API is given to `began`, and when it is over to `finished`. They must not block or raise.
    """

    def __init__(
        self, root: str, guard: Guard, began: Callable[[Capture], None], finished: Callable[[Capture], None]
    ) -> None:
        self.root = root
        self.port = 0  # known once it has started
        self._count = 0  # of the exchanges in a known API
        self._began = began
        self._guard = guard
        self._finished = finished

    async def start(self, host: str, port: int) -> None:
        """Listen at this address. Port 0 takes a free one."""
        if is_local(self.root) and URL(self.root).port == port:
            raise InputError(f"--port {port} is the server's own: choose another, and point the client at that")
        app = web.Application()
        app.router.add_route("*", "/{path:.*}", self._handle)
        app.on_response_prepare.append(_remove_invented_headers)
        self._runner = web.AppRunner(
            app, handler_cancellation=True, access_log=None, shutdown_timeout=_SHUTDOWN_SECONDS, **_HTTP_OPTIONS
        )
        await self._runner.setup()
        try:
            await web.TCPSite(self._runner, host, port, backlog=_LISTEN_BACKLOG).start()
        except (OSError, UnicodeError) as error:
            raise InputError(f"cannot listen on {host}:{port}: {getattr(error, 'strerror', error)}") from None
        self.port = self._runner.addresses[0][1]
        self._client = _client_for(self.root)

    async def stop(self) -> None:
        await self._runner.cleanup()
        await self._client.close()

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        """Turn a request away or relay it. If it is in a known API, hand on its capture however it ends."""
        host = request.headers.get("Host", "")
        if not self._guard.is_own_host(host) or not request.raw_path.startswith("/"):
            return _error_response(403, "this Host is not the tap's own; --allow-host adds a name")
        if self._guard.is_foreign_page(request.headers.get("Origin", ""), host):
            return _error_response(403, "this Origin is a foreign web page's; --allow-origin adds one")

        capture = Capture(request.path, list(request.headers.items()), list(request.query.items()), BODY_LIMIT)
        if request.method != "POST" or api_at(request.path) is None:
            capture.given_up = True
            return await self._relay(request, capture)
        self._count += 1
        capture.number = self._count
        self._began(capture)
        try:
            return await self._relay(request, capture)
        except asyncio.CancelledError:
            capture.hung_up = True
            raise
        finally:
            capture.total_ms = capture.elapsed_ms
            self._finished(capture)

    async def _relay(self, request: web.Request, capture: Capture) -> web.StreamResponse:
        """Pass a request to the server and its response to the client, copying both into `capture`."""
        reply = web.StreamResponse()
        body = await _outgoing_body(request, capture)
        try:
            async with self._client.request(
                request.method,
                URL(self.root + request.raw_path, encoded=True),
                headers=_end_to_end(request.headers, "host", "expect"),
                data=body,
                allow_redirects=False,
            ) as response:
                capture.status = response.status
                capture.encoding = response.headers.get("Content-Encoding", "")
                headers = _end_to_end(response.headers)
                request[_SERVER_HEADERS] = headers
                reply = web.StreamResponse(status=response.status, reason=response.reason, headers=headers)
                await reply.prepare(request)
                async for data in response.content.iter_any():
                    capture.add_response_bytes(data)
                    await reply.write(data)
                await reply.write_eof()
        except (aiohttp.ClientError, OSError) as error:
            to_client = request.transport
            if to_client is None or to_client.is_closing():
                capture.hung_up = True
            elif isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError):
                capture.error = f"cannot reach {self.root}: {getattr(error, 'strerror', None) or 'no answer'}"
                async for _ in _copied_body(request, capture):  # the trace still needs the request
                    pass
                return _error_response(502, capture.error)
            else:  # the client must meet the same cut, not a reply that looks whole
                capture.error = CUT
                to_client.close()
        return reply


def _client_for(root: str) -> aiohttp.ClientSession:
    """A client that adds nothing of its own to a request, and waits for a reply as long as that takes."""
    # A kept connection that the server has just closed would fail a request. Only TLS is worth that risk.
    if root.startswith("https"):
        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=_TLS_KEEPALIVE_SECONDS)
    else:
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
    return aiohttp.ClientSession(
        connector=connector,
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_SECONDS),
        skip_auto_headers=_INVENTED_REQUEST_HEADERS,
        **_HTTP_OPTIONS,
    )


async def _outgoing_body(request: web.Request, capture: Capture) -> bytes | AsyncIterator[bytes] | None:
    """The body to pass on: in one write if it has all come, and otherwise piece by piece as it does."""
    if request.content.is_eof() and request.content_length:
        whole = await anext(_copied_body(request, capture), b"")
        if whole:
            return whole
    return _copied_body(request, capture) if request.body_exists else None


async def _copied_body(request: web.Request, capture: Capture) -> AsyncIterator[bytes]:
    async for data in request.content.iter_any():
        capture.add_request_bytes(data)
        capture.is_sent = request.content.at_eof()
        yield data
    capture.is_sent = True


def _end_to_end(headers: CIMultiDictProxy[str], *also_dropped: str) -> CIMultiDict[str]:
    """The headers without those that are about one connection."""
    listed = [name.strip().lower() for name in headers.get("Connection", "").split(",")]
    dropped = {*_CONNECTION_HEADERS, *listed, *also_dropped}
    return CIMultiDict((name, value) for name, value in headers.items() if name.lower() not in dropped)


async def _remove_invented_headers(request: web.Request, response: web.StreamResponse) -> None:
    if _SERVER_HEADERS not in request:  # the response is the tap's own
        return
    for name in _INVENTED_RESPONSE_HEADERS:
        if name not in request[_SERVER_HEADERS]:
            response.headers.popall(name, None)


def _error_response(status: int, message: str) -> web.Response:
    return web.json_response({"error": {"message": f"tokenglass tap: {message}"}}, status=status)
