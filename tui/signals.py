"""Ending an app in good order when the process is told to end."""

import asyncio
import signal
from collections.abc import Callable
from contextlib import suppress


def handle_termination(handler: Callable[[int], None]) -> None:
    """Have the running event loop call `handler`, with the signal's number, on SIGTERM, SIGHUP and SIGINT."""
    loop = asyncio.get_running_loop()
    for name in ("SIGTERM", "SIGHUP", "SIGINT"):
        with suppress(AttributeError, NotImplementedError):  # Windows
            number = getattr(signal, name)
            loop.add_signal_handler(number, handler, number)
