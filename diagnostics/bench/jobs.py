"""What `bench` asks of the worker."""

import sys
from pathlib import Path

import psutil

from tokenglass.configs import Settings
from tokenglass.diagnostics.doctor.local.backend import against_reference
from tokenglass.diagnostics.doctor.local.exam import Exam
from tokenglass.diagnostics.tokens.texts import prose_tokens
from tokenglass.engine.worker.lab import Lab


def prose(lab: Lab, settings: Settings, count: int) -> list[int]:
    return prose_tokens(lab.model(settings).vocab, count)


def parameters(lab: Lab, settings: Settings) -> int:
    return lab.header(settings).parameters


def peak_memory(lab: Lab) -> int:
    """The most that the worker has had resident, in bytes; on Linux, without the originals of repacked weights."""
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    if sys.platform == "linux":  # its getrusage would count the parent's peak from before exec
        return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def divergence(lab: Lab, settings: Settings) -> float:
    """Mean KL from the plain CPU reference, as the doctor's backend checks measure it."""
    lab.memo.clear()
    return against_reference(Exam(lab, settings), settings).mean
