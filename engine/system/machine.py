"""What this machine offers the decoder."""

import math
import os
import platform
import re
from contextlib import suppress
from functools import cache
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


@cache
def usable_cores() -> int:
    """Physical cores, within this process's affinity and its container's quota: spare threads spin and slow it."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cores = min(allowed, max(2, psutil.cpu_count(logical=False) or allowed))
    limit = _CGROUP / "cpu.max"
    quota, period = limit.read_text().split() if limit.exists() else ("max", "1")
    return cores if quota == "max" else min(cores, math.ceil(int(quota) / int(period)))


def free_memory() -> int:
    """Bytes that can be allocated without swapping, within the limit of this process's container."""
    available: int = psutil.virtual_memory().available
    limit_file = _CGROUP / "memory.max"
    limit = limit_file.read_text().strip() if limit_file.exists() else "max"
    if limit == "max":
        return available
    usage = dict(map(str.split, (_CGROUP / "memory.stat").read_text().splitlines()))
    return min(available, int(limit) - int(usage["anon"]) - int(usage["shmem"]))  # cached files give way


@cache
def environment() -> dict[str, str]:
    """What a bug report or a benchmark must say of where it ran."""
    from importlib.metadata import version

    import psutil

    cpu = platform.processor() or platform.machine()
    with suppress(OSError):
        cpu = next(iter(re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())), cpu)
    memory = psutil.virtual_memory().total / 2**30
    versions = {name: version(name) for name in ("tokenglass", "llama-cpp-python")}
    return versions | {"platform": platform.platform(), "hardware": f"{cpu}, {usable_cores()} cores, {memory:.0f} GiB"}
