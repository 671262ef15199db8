"""HTTP that can be cancelled at any moment, with the time at which each read arrived."""

import json
import re
import socket
import threading
import time
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from queue import Empty, Queue
from typing import Any

import httpx

from tokenglass.configs import MIB, EngineError, InputError, Settings
from tokenglass.engine.remote import wire
from tokenglass.engine.remote.errors import Refused, Unreachable, refusal, stalled, words
from tokenglass.engine.remote.secret import Secret
from tokenglass.engine.request import Cancellation

BODY_LIMIT = 256 * MIB
_ERROR_LIMIT = 64 * 1024
_CONNECT_SECONDS = 10


def base_url(given: str) -> str:
    """The URL that /chat/completions goes after. No message repeats a URL that may hold a key."""
    if "@" in given or "?" in given:
        raise InputError("the URL must not hold credentials or a query; put the key in the --api-key-env variable")
    try:
        url = httpx.URL(given.strip() if "://" in given else f"http://{given.strip()}")
        valid = url.scheme in ("http", "https") and url.host.encode("idna") and (url.port or 0) < 1 << 16
    except (httpx.InvalidURL, ValueError):
        valid = False
    if not valid:
        raise InputError(f"--url must look like http://localhost:8080, not {given!r:.80}")
    path = re.sub(r"/(?:(?:chat/)?completions|embeddings|models)$", "", url.path.rstrip("/"))
    return str(url.copy_with(path=path if re.search(r"/v\d\w*(?:/|$)", path) else f"{path}/v1", fragment=None))


def _take(inbox: Queue[Any], cancellation: Cancellation) -> Any:
    """Waits in short steps: a signal that comes just before a wait, or to another thread, does not end it."""
    while True:
        cancellation.check()
        with suppress(Empty):
            return inbox.get(timeout=0.05)


class Transport:
    def __init__(self, settings: Settings, cancellation: Cancellation) -> None:
        self.base, self.secret = base_url(settings.url or ""), Secret(settings.api_key_env)
        self.root = self.base.removesuffix("/v1")
        self.cancellation, self._timeout = cancellation, settings.timeout  # each call brings its own cancellation
        self._client = httpx.Client(
            headers={**self.secret.headers, "Accept-Encoding": "identity"},
            timeout=httpx.Timeout(settings.timeout, connect=min(settings.timeout, _CONNECT_SECONDS)),
            limits=httpx.Limits(max_keepalive_connections=0),  # each request has its own socket to shut down
            verify=not self.base.startswith("http://"),  # plain HTTP is spared loading the certificates
            trust_env=httpx.URL(self.base).host not in ("localhost", "127.0.0.1", "::1"),  # no proxy reaches these
        )

    def close(self) -> None:
        self._client.close()

    def fetch(self, url: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
        """One JSON object: by POST if there is a body, otherwise by GET."""
        with self.open(url, body) as reads:
            return wire.parse(b"".join(data for data, _ in reads), self.secret)

    @contextmanager
    def open(self, url: str, body: dict[str, Any] | None) -> Iterator[Iterator[wire.Read]]:
        """The reads of a successful response. Leaving hangs up, which is what stops a server generating."""
        with closing(self._receive(url, body)) as items:
            response: httpx.Response = next(items)
            if not response.is_success:
                raise self._refusal(url, response, items)
            yield items

    def _receive(self, url: str, body: dict[str, Any] | None) -> Generator[Any, None, None]:
        inbox: Queue[Any] = Queue()
        (cancellation := self.cancellation).check()
        sockets: list[socket.socket] = []
        abandoned = threading.Event()

        def hang_up() -> None:
            for each in sockets:
                with suppress(OSError):
                    each.shutdown(socket.SHUT_RDWR)

        def note_socket(step: str, info: dict[str, Any]) -> None:
            if step.endswith(("connect_tcp.complete", "start_tls.complete")):
                sockets.append(info["return_value"].get_extra_info("socket"))
                if abandoned.is_set():
                    hang_up()

        def read() -> None:
            began, size, method = time.perf_counter(), 0, "GET" if body is None else "POST"
            try:
                with self._client.stream(method, url, json=body, extensions={"trace": note_socket}) as response:
                    inbox.put(response)
                    for data in response.iter_raw():
                        if (size := size + len(data)) > BODY_LIMIT:
                            raise EngineError(f"the server's answer is over the limit of {BODY_LIMIT // MIB} MiB")
                        inbox.put((data, round((time.perf_counter() - began) * 1000, 3)))
                inbox.put(None)
            except Exception as error:
                inbox.put(self._explained(error))

        threading.Thread(target=read, daemon=True, name="endpoint").start()
        try:
            while (item := _take(inbox, cancellation)) is not None:
                if isinstance(item, Exception):
                    raise item
                yield item
        finally:
            abandoned.set()
            hang_up()

    def _explained(self, error: Exception) -> Exception:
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
        body = b""
        with suppress(EngineError):
            while len(body) < _ERROR_LIMIT and (read := next(reads, None)):
                body += read[0]
        detail = body.decode(errors="replace")
        with suppress(ValueError, RecursionError):
            detail = json.loads(detail, object_hook=self.secret.mask_values)
        key = f"{'check' if self.secret.headers else 'put'} the key in ${self.secret.variable}"
        wait = response.headers.get("Retry-After", "")
        later = f"try again in {wait} s" if re.fullmatch(r"\d{1,6}", wait) else "try again shortly"
        hints = {401: key, 403: key, 404: f"asked for {url}", 429: f"rate limited; {later}"}
        hints[503] = f"it is loading or busy; {later}"
        hint = "redirects are not followed" if response.is_redirect else hints.get(response.status_code, "")
        return refusal(response.status_code, self.secret.mask(words(detail)), hint)
