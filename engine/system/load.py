"""How much of the CPU other programs take, and what a process must fetch from disk."""

import mmap
import os
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import psutil

from tokenglass.engine.system.machine import allowed_cpus

# A CPU counts as free while others take less than this of it. A terminal that draws a reply takes about a tenth.
_TOLERATED_SHARE = 0.4


class _Sample(NamedTuple):
    clock: float
    own_seconds: float
    by_cpu: list[tuple[float, float]]  # the seconds for which each was busy, and all its seconds


class LoadMeter:
    """Measures the load on the CPUs that this process may use, without that of the `own` processes."""

    def __init__(self, own: Sequence[psutil.Process]) -> None:
        self._own = own
        self._last = self._sample()

    def read(self) -> float:
        """How many CPUs others kept busy, on average, since the last reading."""
        before = self._last
        now = self._sample()
        self._last = now
        busy = 0.0
        for (busy_before, all_before), (busy_now, all_now) in zip(before.by_cpu, now.by_cpu, strict=False):
            if all_now > all_before:
                busy += (busy_now - busy_before) / (all_now - all_before)
        elapsed = now.clock - before.clock
        own = (now.own_seconds - before.own_seconds) / elapsed if elapsed else 0
        return max(0.0, busy - own)

    def _sample(self) -> _Sample:
        allowed = allowed_cpus()
        niced_work_yields = hasattr(os, "nice") and os.nice(0) <= 0
        by_cpu = []
        for number, times in enumerate(psutil.cpu_times(percpu=True)):
            if number in allowed:
                busy = times.user + times.system + (0 if niced_work_yields else getattr(times, "nice", 0))
                by_cpu.append((busy, sum(times) - getattr(times, "guest", 0)))  # Linux counts guests twice
        own_times = [process.cpu_times() for process in self._own]
        return _Sample(time.monotonic(), sum(times.user + times.system for times in own_times), by_cpu)


class Load(NamedTuple):
    cpus: float  # that other programs keep busy
    busiest: str | None  # the name of one that takes a good part of that


def measure_load(seconds: float) -> Load:
    """The load over the next so many seconds. The caller's model must be idle."""
    own = psutil.Process()
    before = _cpu_seconds_by_process()
    meter = LoadMeter([own])
    time.sleep(seconds)
    cpus = meter.read()
    used = {process: total - before.get(process, total) for process, total in _cpu_seconds_by_process().items()}
    (_, name), most = max(used.items(), key=lambda item: item[1], default=((0, ""), 0.0))
    return Load(cpus, name if most > _TOLERATED_SHARE * seconds else None)


def _cpu_seconds_by_process() -> dict[tuple[int, str], float]:
    """By each one's id and name."""
    seconds = {}
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):  # it has ended, or is not ours to ask about
            times = process.cpu_times()
            seconds[process.pid, process.name()] = times.user + times.system
    return seconds


def bytes_read_by(pids: Sequence[int]) -> int | None:
    """All that these processes have had from disk, mapped files and swap included. None where that is not told."""
    with suppress(psutil.Error, AttributeError):  # a kernel may be built without the counters
        processes = [psutil.Process(pid) for pid in pids]
        if processes and sys.platform == "linux":
            return sum(int(process.io_counters().read_bytes) for process in processes)
        if processes and sys.platform == "darwin":
            return sum(int(process.memory_info().pageins) for process in processes) * mmap.PAGESIZE
    return None


def free_cpus(load: float) -> int:
    """How many threads can each have a CPU of their own beside this load."""
    return max(0, int(len(allowed_cpus()) - load + _TOLERATED_SHARE))
