"""Jobs for the worker that time the gaps between its calls of llama_decode, for `speed.py overhead`."""

import functools
import time

import numpy as np

from tokenglass.engine.native import lib
from tokenglass.engine.worker.generation import _Generation

# The start of a reply is left out of the means.
SKIPPED_GAPS = 2
SKIPPED_SENDS = 4

# Each holds the time at which a call began, the time at which it ended, and so on for the next call.
decode_times = []
send_times = []


def timed(function, times):
    """Wraps a function, so that each call adds its start and its end to `times`."""

    def call(*arguments, **keywords):
        times.append(time.perf_counter())
        result = function(*arguments, **keywords)
        times.append(time.perf_counter())
        return result

    return call


@functools.cache
def install_timers():
    """Wraps the two functions, once in each worker."""
    lib.llama.llama_decode = timed(lib.llama.llama_decode, decode_times)
    _Generation.send = timed(_Generation.send, send_times)


def start_timing(_lab):
    install_timers()
    decode_times.clear()
    send_times.clear()


def mean_gaps(_lab):
    """Returns the mean ms between calls of llama_decode since `start_timing`: whole, and less the time in `send`."""
    decode_starts, decode_ends = np.reshape(decode_times, (-1, 2)).T
    gaps = decode_starts[1:] - decode_ends[:-1]
    send_starts, send_ends = np.reshape(send_times, (-1, 2)).T
    sends = send_ends - send_starts
    gap_ms = 1000 * gaps[SKIPPED_GAPS:].mean()
    send_ms = 1000 * sends[SKIPPED_SENDS:].mean()
    return gap_ms, gap_ms - send_ms
