"""Which requests the tap serves. It listens on this machine, where any page in a browser can send it one."""

import ipaddress
import socket

from yarl import URL

from tokenglass.engine.remote.addresses import LOOPBACK_HOSTS


class Guard:
    """Judges a request by its Host and Origin headers.

    `host` is the address that the tap listens on. `names` and `origins` are those that the user allows besides.
    """

    def __init__(self, host: str, names: list[str], origins: list[str]) -> None:
        self._loopback_only = host in LOOPBACK_HOSTS
        self._names = {name.lower() for name in (*LOOPBACK_HOSTS, host, *names)}
        self._origins = {origin.lower().rstrip("/") for origin in origins}

    def is_own_host(self, host_header: str) -> bool:
        """Whether a request is addressed to the tap.

        By DNS rebinding a page can reach the tap under the page's own name, but not under an address.
        """
        try:
            name = (URL(f"http://{host_header}").host or "").lower()
        except ValueError:
            return False
        if name in self._names:
            return True
        if self._loopback_only:
            return False
        return name == socket.gethostname().lower() or _is_ip_address(name)

    def is_foreign_page(self, origin_header: str, host_header: str) -> bool:
        """Whether a page of another site sent a request. A browser posts text/plain for any page, without asking."""
        origin = origin_header.lower()
        if not origin or origin in self._origins:
            return False
        try:
            url = URL(origin)
            name = url.host or ""
        except ValueError:
            return True
        if not url.scheme:  # any page can send "null", from a sandboxed frame
            return True
        if url.scheme not in ("http", "https"):  # an app's own, such as vscode-webview:, which no web page can claim
            return False
        is_this_machine = name in self._names or name == "0.0.0.0" or name.endswith(".localhost")
        is_served_by_the_tap = url.raw_authority == host_header.lower()
        return not (is_this_machine or is_served_by_the_tap)


def _is_ip_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True
