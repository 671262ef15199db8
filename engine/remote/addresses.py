"""A server's address, and what can be reached directly when the server is on this machine."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import httpx

from tokenglass.configs import InputError

LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")

_LOCAL_URL = re.compile(r"https?://(localhost|127\.0\.0\.1|\[::1\])(:\d+)?(/|$)")
_ROUTE_AT_END = re.compile(r"/(?:(?:chat/)?completions|embeddings|models)$")
_VERSION_FOLDER = re.compile(r"/v\d\w*(?:/|$)")
_LAST_PORT = 65535


def base_url(given: str) -> str:
    """The URL that /chat/completions goes after, from any of the ways in which a user may give it."""
    if "@" in given or "?" in given:  # checked first, so that no message repeats a URL that may hold a key
        raise InputError("the URL must not hold credentials or a query; put the key in the --api-key-env variable")
    url = _http_url(given.strip())
    if url is None:
        raise InputError(f"--url must look like http://localhost:8080, not {given!r:.80}")
    path = _ROUTE_AT_END.sub("", url.path.rstrip("/"))
    if not _VERSION_FOLDER.search(path):
        path += "/v1"
    return str(url.copy_with(path=path, fragment=None))


def _http_url(text: str) -> httpx.URL | None:
    """The URL in a text, which may leave out its scheme. None if it is no usable HTTP address."""
    try:
        url = httpx.URL(text if "://" in text else f"http://{text}")
        if url.scheme in ("http", "https") and url.host.encode("idna") and (url.port or 0) <= _LAST_PORT:
            return url
    except (httpx.InvalidURL, ValueError):
        pass
    return None


def is_local(url: str) -> bool:
    """Whether the URL names this machine's loopback."""
    return _LOCAL_URL.match(url) is not None


def local_file(url: str, name: str) -> Path | None:
    """The file or checkpoint folder that the server at `url` calls `name`, if it is on this machine."""
    if not name or not is_local(url):
        return None
    path = Path(name)
    if not path.is_absolute():
        process = local_process(url)
        if process is None:
            return None
        path = process.folder / path
    exists = os.path.isfile(path) or os.path.isfile(path / "config.json")
    return path if exists else None


class ServerProcess(NamedTuple):
    pid: int
    folder: Path  # its working folder
    # These two may hold keys, so they are never kept or shown.
    arguments: list[str]
    environment: dict[str, str]


def local_process(url: str) -> ServerProcess | None:
    """The process that listens at an address, if that is on this machine and the user may look at it."""
    import psutil

    if not is_local(url):
        return None
    port = urlsplit(url).port
    with suppress(psutil.Error, RuntimeError):  # the second is psutil's on a Windows that does not list its sockets
        for connection in psutil.net_connections("tcp"):
            listens = connection.status == psutil.CONN_LISTEN and connection.laddr and connection.laddr.port == port
            if listens and connection.pid:
                process = psutil.Process(connection.pid)
                return ServerProcess(process.pid, Path(process.cwd()), process.cmdline(), process.environ())
    return None
