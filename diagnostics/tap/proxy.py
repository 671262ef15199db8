"""Passing requests and replies through as they come, and keeping a copy of those that are understood."""

import asyncio
import ipaddress
import socket
import time
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from typing import Any

import aiohttp
from aiohttp import web
from multidict import CIMultiDict, CIMultiDictProxy
from yarl import URL

from tokenglass.configs import MIB, InputError
from tokenglass.diagnostics.tap.capture import Capture
from tokenglass.engine.remote.apis import api_at
from tokenglass.engine.remote.served import is_local

BODY_LIMIT = 32 * MIB  # of a request and of a reply, each, to be recorded
_HOP = ("connection", "keep-alive", "proxy-authorization", "proxy-connection", "te", "trailer", "transfer-encoding")
_GIVEN = web.RequestKey[Any]("given")  # the server's headers
_ADDED = ("Accept", "Accept-Encoding", "User-Agent", "Content-Type")  # aiohttp would make these up
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


def _passed(headers: CIMultiDictProxy[str], *own: str) -> CIMultiDict[str]:
    """Without those that are about one connection."""
    named = {name.strip().lower() for name in headers.get("Connection", "").split(",")}
    return CIMultiDict((k, v) for k, v in headers.items() if k.lower() not in (*_HOP, "upgrade", *named, *own))


def _refusal(status: int, message: str) -> web.Response:
    return web.json_response({"error": {"message": f"tokenglass tap: {message}"}}, status=status)


class Proxy:
    """`root` is the one upstream. `finished` is given each understood exchange, and must neither block nor raise."""

    def __init__(
        self, root: str, host: str, names: list[str], origins: list[str], finished: Callable[[Capture], None]
    ) -> None:
        self._origins = {origin.lower().rstrip("/") for origin in origins}
        self.root, self._host, self._finished = root, host, finished
        self._names = {each.lower() for each in (*_LOOPBACK, host, *names)}
        self.port = self.open = 0  # `open` counts the understood exchanges under way

    async def start(self, port: int) -> None:
        if is_local(self.root) and URL(self.root).port == port:
            raise InputError(f"--port {port} is the server's own: choose another, and point the client at that")
        app = web.Application()
        app.router.add_route("*", "/{path:.*}", self._handle)
        app.on_response_prepare.append(self._unadorn)
        options: dict[str, Any] = {"auto_decompress": False, "max_line_size": 65536, "max_field_size": 65536}
        self._runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=0.2, **options)
        await self._runner.setup()
        try:
            await web.TCPSite(self._runner, self._host, port, backlog=1024).start()
        except (OSError, UnicodeError) as error:
            raise InputError(f"cannot listen on {self._host}:{port}: {getattr(error, 'strerror', error)}") from None
        self.port = self._runner.addresses[0][1]
        # A kept connection that the server has just closed would fail a request. Only TLS is worth that risk.
        kept: dict[str, Any] = {"keepalive_timeout": 2} if self.root.startswith("https") else {"force_close": True}
        self._client = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, **kept),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=10),
            skip_auto_headers=_ADDED,
            **options,
        )

    async def stop(self) -> None:
        await self._runner.cleanup()
        await self._client.close()

    @staticmethod
    async def _unadorn(request: web.Request, response: web.StreamResponse) -> None:
        for name in ("Server", "Date", "Content-Type") if _GIVEN in request else ():
            if name not in request[_GIVEN]:
                response.headers.popall(name, None)

    def _is_ours(self, request: web.Request) -> bool:
        """A page in a browser can reach loopback under its own name, by DNS rebinding, but not under an address."""
        with suppress(ValueError):
            name = (URL(f"http://{request.headers.get('Host', '')}").host or "").lower()
            if name in self._names or self._host in _LOOPBACK:
                return name in self._names
            return name == socket.gethostname().lower() or bool(ipaddress.ip_address(name))
        return False

    def _is_foreign_page(self, request: web.Request) -> bool:
        """Whether a page of another site sent this. A browser posts text/plain for any page, without asking first.

        Editors and other apps have schemes of their own, such as vscode-webview:, which no web page can claim.
        """
        origin = request.headers.get("Origin", "").lower()
        if not origin or origin in self._origins:
            return False
        try:
            url = URL(origin)
            name = url.host or ""
        except ValueError:
            return True
        if url.scheme not in ("http", "https"):
            return not url.scheme  # any page can send "null", from a sandboxed frame
        served_by_the_tap = url.raw_authority == request.headers["Host"].lower()
        return not (name in self._names or name == "0.0.0.0" or name.endswith(".localhost") or served_by_the_tap)

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        if not self._is_ours(request) or not request.raw_path.startswith("/"):
            return _refusal(403, "this Host is not the tap's own; --allow-host adds a name")
        if self._is_foreign_page(request):
            return _refusal(403, "this Origin is a foreign web page's; --allow-origin adds one")
        copy = Capture(request.path, list(request.headers.items()), list(request.query.items()))
        understood = request.method == "POST" and api_at(request.path) is not None
        copy.room, self.open = BODY_LIMIT if understood else -1, self.open + understood
        try:
            return await self._relay(request, copy)
        except asyncio.CancelledError:
            copy.hung_up = True
            raise
        finally:
            if understood:
                self.open -= 1
                self._finished(copy)

    async def _relay(self, request: web.Request, copy: Capture) -> web.StreamResponse:
        began, reply = time.perf_counter(), web.StreamResponse()

        async def body() -> AsyncIterator[bytes]:
            async for data in request.content.iter_any():
                copy.sending(data)
                yield data

        whole = await anext(body(), b"") if request.content.is_eof() and request.content_length else None
        try:
            async with self._client.request(
                request.method,
                URL(self.root + request.raw_path, encoded=True),
                headers=_passed(request.headers, "host", "expect"),
                data=whole or (body() if request.body_exists else None),  # in one write, if it came in one
                allow_redirects=False,
            ) as answer:
                copy.status, copy.encoding = answer.status, answer.headers.get("Content-Encoding", "")
                request[_GIVEN] = _passed(answer.headers)
                reply = web.StreamResponse(status=answer.status, reason=answer.reason, headers=request[_GIVEN])
                await reply.prepare(request)
                async for data in answer.content.iter_any():
                    copy.receiving(data, round((time.perf_counter() - began) * 1000, 3))
                    await reply.write(data)
                await reply.write_eof()
        except (aiohttp.ClientError, OSError) as error:
            if not (transport := request.transport) or transport.is_closing():
                copy.hung_up = True
            elif isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError):
                copy.error = f"cannot reach {self.root}: {getattr(error, 'strerror', None) or 'no answer'}"
                async for _ in body():
                    pass
                return _refusal(502, copy.error)
            else:  # the client must meet the same cut, not a reply that looks whole
                copy.error = "the connection to the server was cut before the reply ended"
                transport.close()
        return reply
