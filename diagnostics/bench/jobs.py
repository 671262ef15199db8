"""The small jobs that `bench` runs in the worker."""

import sys
from pathlib import Path

import psutil

from tokenglass.configs import Settings
from tokenglass.diagnostics.doctor.local.backend import against_reference
from tokenglass.diagnostics.doctor.local.exam import Exam
from tokenglass.diagnostics.tokens.texts import prose_tokens
from tokenglass.engine.worker.lab import Lab


def prose(lab: Lab, settings: Settings, count: int) -> list[int]:
    """This many tokens of English prose, in the model's vocabulary."""
    return prose_tokens(lab.model(settings).vocab, count)


def parameter_count(lab: Lab, settings: Settings) -> int:
    return lab.header(settings).parameters


def peak_memory(lab: Lab) -> int:
    """The most that the worker has had resident, in bytes. On Linux, the originals of repacked weights do not count."""
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    if sys.platform == "linux":  # its getrusage would count the parent's peak from before exec
        status = Path("/proc/self/status").read_text()
        kibibytes = status.partition("VmHWM:")[2].split()[0]
        return 1024 * int(kibibytes)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def kl_from_cpu_reference(lab: Lab, settings: Settings) -> float:
    """The mean KL from the same file on the CPU reference, as the doctor's backend checks measure it."""
    lab.memo.clear()
    return against_reference(Exam(lab, settings), settings).mean
