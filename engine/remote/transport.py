"""HTTP that can be cancelled at any moment, with the time at which each read arrived."""

import json
import re
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from queue import Empty, Queue
from typing import Any

import httpx

from tokenglass.configs import MIB, EngineError, Settings
from tokenglass.engine.events import Exchange
from tokenglass.engine.remote import wire
from tokenglass.engine.remote.addresses import LOOPBACK_HOSTS, base_url
from tokenglass.engine.remote.errors import Refused, Unreachable, error_text, refusal, stalled
from tokenglass.engine.remote.secret import Secret
from tokenglass.engine.request import Cancellation

BODY_LIMIT = 256 * MIB
_ERROR_BODY_LIMIT = 64 * 1024
_CONNECT_SECONDS = 10
# A signal that comes just before a wait, or to another thread, does not end that wait. So waits are short.
_WAIT_SECONDS = 0.05


class Transport:
    """Requests to one server. `base` is the URL of its OpenAI-compatible APIs, and `root` is that without /v1."""

    def __init__(self, settings: Settings, cancellation: Cancellation, secret: Secret | None = None) -> None:
        self.base = base_url(settings.url or "")
        self.root = self.base.removesuffix("/v1")
        self.base_path = self.base.removeprefix(self.root)
        self.secret = secret or Secret(settings.api_key_env)
        self.cancellation = cancellation  # each call of the endpoint puts its own here
        self.last_post: Exchange | None = None  # whether or not it was answered
        self._timeout = settings.timeout
        self._client = httpx.Client(
            headers={**self.secret.headers, "Accept-Encoding": "identity"},
            timeout=httpx.Timeout(settings.timeout, connect=min(settings.timeout, _CONNECT_SECONDS)),
            limits=httpx.Limits(max_keepalive_connections=0),  # each request has its own socket to shut down
            verify=not self.base.startswith("http://"),  # plain HTTP is spared loading the certificates
            trust_env=httpx.URL(self.base).host not in LOOPBACK_HOSTS,  # no proxy reaches those
        )

    def close(self) -> None:
        self._client.close()

    def fetch(self, url: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
        """One JSON object: by POST if there is a body, otherwise by GET."""
        with self.open(url, body) as reads:
            return wire.parse(b"".join(data for data, _ in reads), self.secret)

    def fetch_list(self, url: str) -> list[Any]:
        """A JSON array, by GET."""
        with self.open(url, None) as reads:
            value = wire.json_or_none(b"".join(data for data, _ in reads))
        if not isinstance(value, list):
            raise EngineError("the server sent something other than a JSON array")
        return value

    @contextmanager
    def open(self, url: str, body: dict[str, Any] | None) -> Iterator[Iterator[wire.Read]]:
        """The reads of a successful response. Leaving hangs up, which is what stops a server generating."""
        cancellation = self.cancellation
        cancellation.check()
        if body is not None:
            self.last_post = Exchange(url.removeprefix(self.root), body, streamed=bool(body.get("stream")))
        with closing(_BackgroundRequest(self._client, cancellation, self._explained)) as request:
            response = request.send(url, body)
            if not response.is_success:
                raise self._refusal(url, response, request.reads())
            yield request.reads()

    def _explained(self, error: Exception) -> Exception:
        """An error of httpx as one of Tokenglass's own. Any other stays as it is."""
        cause = self.secret.mask(str(error))[:200] or type(error).__name__
        match error:
            case httpx.ConnectError() | httpx.ConnectTimeout() | httpx.ProxyError():
                return Unreachable(f"cannot reach {self.base}: {cause}")
            case httpx.TimeoutException():
                return stalled(self._timeout)
            case httpx.HTTPError():
                return EngineError(f"the connection to the server was cut: {cause}")
        return error

    def _refusal(self, url: str, response: httpx.Response, reads: Iterator[wire.Read]) -> Refused:
        """The error for a response that is no success, in the server's own words."""
        body = b""
        with suppress(EngineError):
            for data, _ in reads:
                body += data
                if len(body) >= _ERROR_BODY_LIMIT:
                    break
        detail = body.decode(errors="replace")
        with suppress(ValueError, RecursionError):
            detail = json.loads(detail, object_hook=self.secret.mask_values)
        return refusal(response.status_code, self.secret.mask(error_text(detail)), self._hint(url, response))

    def _hint(self, url: str, response: httpx.Response) -> str:
        """What the user should know about this status, if anything."""
        if response.is_redirect:
            return "redirects are not followed"
        match response.status_code:
            case 401 | 403:
                verb = "check" if self.secret.headers else "put"
                return f"{verb} the key in ${self.secret.variable}"
            case 404:
                return f"asked for {url}"
            case 429:
                return f"rate limited; {_when_to_retry(response)}"
            case 503:
                return f"it is loading or busy; {_when_to_retry(response)}"
        return ""


def _when_to_retry(response: httpx.Response) -> str:
    seconds = response.headers.get("Retry-After", "")
    return f"try again in {seconds} s" if re.fullmatch(r"\d{1,6}", seconds) else "try again shortly"


class _BackgroundRequest:
    """One request, read on a thread of its own, so that the caller can give up in the middle of any read."""

    def __init__(
        self, client: httpx.Client, cancellation: Cancellation, explain: Callable[[Exception], Exception]
    ) -> None:
        self._client = client
        self._cancellation = cancellation
        self._explain = explain
        self._inbox: Queue[Any] = Queue()  # the response, each read, and None; or at any point an exception
        self._sockets: list[socket.socket] = []
        self._closed = threading.Event()

    def send(self, url: str, body: dict[str, Any] | None) -> httpx.Response:
        """Start the request, and wait for the status and headers of its response."""
        threading.Thread(target=self._receive, args=(url, body), daemon=True, name="endpoint").start()
        response: httpx.Response = self._next()
        return response

    def reads(self) -> Iterator[wire.Read]:
        while read := self._next():
            yield read

    def close(self) -> None:
        """Hang up, which also ends the thread."""
        self._closed.set()
        for connection in self._sockets:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def _next(self) -> Any:
        """Wait for the thread's next item. Raises its error, or Interrupted after a cancel."""
        while True:
            self._cancellation.check()
            try:
                item = self._inbox.get(timeout=_WAIT_SECONDS)
            except Empty:
                continue
            if isinstance(item, Exception):
                raise item
            return item

    def _receive(self, url: str, body: dict[str, Any] | None) -> None:
        """Make the request, and put all that comes of it in the inbox. This is the thread's work."""
        method = "GET" if body is None else "POST"
        began = time.perf_counter()
        size = 0
        try:
            with self._client.stream(method, url, json=body, extensions={"trace": self._note_socket}) as response:
                self._inbox.put(response)
                for data in response.iter_raw():
                    size += len(data)
                    if size > BODY_LIMIT:
                        raise EngineError(f"the server's answer is over the limit of {BODY_LIMIT // MIB} MiB")
                    elapsed_ms = round((time.perf_counter() - began) * 1000, 3)
                    self._inbox.put((data, elapsed_ms))
            self._inbox.put(None)
        except Exception as error:
            self._inbox.put(self._explain(error))

    def _note_socket(self, step: str, info: dict[str, Any]) -> None:
        """Keep each socket that httpx opens. It calls this at every step of a request."""
        if step.endswith(("connect_tcp.complete", "start_tls.complete")):
            self._sockets.append(info["return_value"].get_extra_info("socket"))
            if self._closed.is_set():  # the caller gave up while it was connecting
                self.close()
