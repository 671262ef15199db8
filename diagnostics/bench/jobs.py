"""What `bench` asks of the worker."""

import sys
from pathlib import Path

import psutil

from tokenglass.configs.schema import Settings
from tokenglass.diagnostics.doctor.backend import against_reference
from tokenglass.diagnostics.doctor.exam import Exam
from tokenglass.diagnostics.texts import prose_tokens
from tokenglass.engine.host import Host


def prose(host: Host, settings: Settings, count: int) -> list[int]:
    return prose_tokens(host.chat(settings).context.model.vocab, count)


def peak_memory(host: Host) -> int:
    """The most that the worker has had resident, in bytes."""
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    if sys.platform == "linux":  # its getrusage would count the parent's peak from before exec
        return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def divergence(host: Host, settings: Settings) -> float:
    """Mean KL from the plain CPU reference, as the doctor's backend checks measure it."""
    host.memo.clear()
    return against_reference(Exam(host, settings), settings).mean
