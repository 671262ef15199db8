"""Waiting in a way that Ctrl+C can end. Windows interrupts neither a read from a pipe nor a wait for a lock."""

import sys
import threading
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

_POLL_SECONDS = 0.05


def interruptibly(blocking_call: Callable[[], T]) -> T:
    """Make the call, and let Python's signal handlers run meanwhile. If one raises, the call is abandoned."""
    if sys.platform != "win32" or threading.current_thread() is not threading.main_thread():
        return blocking_call()
    from concurrent.futures import Future, wait  # not above, where every start of the worker would wait for it

    future: Future[T] = Future()

    def call() -> None:
        try:
            future.set_result(blocking_call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    while not future.done():
        wait([future], _POLL_SECONDS)
    return future.result()
