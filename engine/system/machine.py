"""What this machine offers the decoder: its cores and its memory, within the limits of a container."""

import math
import os
import platform
import re
import sys
from functools import cache
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")
_NO_LIMIT = "max"  # as a cgroup's files spell it
_MIN_PHYSICAL_CORES = 2  # a machine that reports fewer counts as having these, if it allows that many threads
_GIB = 1 << 30
# Drivers and other programs need some memory: a tenth of what is free, up to a limit.
_RESERVE_DIVISOR = 10
_LARGEST_RESERVE = _GIB


@cache
def usable_cores() -> int:
    """Physical cores, within this process's affinity and its container's quota: spare threads spin and slow it."""
    allowed = len(allowed_cpus())
    physical = psutil.cpu_count(logical=False) or allowed
    cores = min(allowed, max(_MIN_PHYSICAL_CORES, physical))
    quota = _cpu_quota()
    return cores if quota is None else min(cores, quota)


def allowed_cpus() -> set[int]:
    """The numbers of the logical CPUs that this process may run on."""
    if sys.platform == "linux":
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def _cpu_quota() -> int | None:
    """How many cores' worth of time the container may use, rounded up; None if there is no limit."""
    file = _CGROUP / "cpu.max"
    if not file.exists():
        return None
    quota, period = file.read_text().split()
    if quota == _NO_LIMIT:
        return None
    return math.ceil(int(quota) / int(period))


def free_memory() -> int:
    """Bytes that can be allocated without swapping, within the limits of this process and its container."""
    available = int(min(psutil.virtual_memory().available, _address_space_left()))
    limit_file = _CGROUP / "memory.max"
    limit = limit_file.read_text().strip() if limit_file.exists() else _NO_LIMIT
    if limit == _NO_LIMIT:
        return available
    stat_lines = (_CGROUP / "memory.stat").read_text().splitlines()
    usage = dict(line.split() for line in stat_lines)
    used = int(usage["anon"]) + int(usage["shmem"])  # cached files do not count, since they give way
    return min(available, int(limit) - used)


def _address_space_left() -> float:
    """What `ulimit -v` still allows."""
    if sys.platform == "linux":
        process = psutil.Process()
        limit, _ = process.rlimit(psutil.RLIMIT_AS)
        if limit != psutil.RLIM_INFINITY:
            return max(0, limit - process.memory_info().vms)
    return math.inf


def usable(free: int) -> int:
    """How many of a device's free bytes may be used."""
    return free - min(free // _RESERVE_DIVISOR, _LARGEST_RESERVE)


def with_reserve(usable_bytes: int) -> int:
    """The free bytes of which this many may be used."""
    return usable_bytes + min(usable_bytes // (_RESERVE_DIVISOR - 1), _LARGEST_RESERVE)


def free_swap() -> int:
    try:
        return int(psutil.swap_memory().free)
    except RuntimeError:  # Windows with its performance counters turned off
        return 0


@cache
def environment() -> dict[str, str]:
    """What a bug report or a benchmark must say of where it ran."""
    from importlib.metadata import version

    memory_gib = psutil.virtual_memory().total / _GIB
    return {
        "tokenglass": version("tokenglass"),
        "llama-cpp-python": version("llama-cpp-python"),
        "platform": platform.platform(),
        "hardware": f"{cpu_name()}, {usable_cores()} cores, {memory_gib:.0f} GiB",
    }


def cpu_name() -> str:
    try:
        cpuinfo = Path("/proc/cpuinfo").read_text()
    except OSError:
        cpuinfo = ""
    model = re.search(r"model name\s*: (.*)", cpuinfo)
    if model:
        return model[1]
    return platform.processor() or platform.machine()
