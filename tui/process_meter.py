"""What no event tells: the worker's use of the CPU and of memory, and the load from other programs."""

from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import psutil

    from tokenglass.engine.system.load import LoadMeter


class ProcessUse(NamedTuple):
    cpu_percent: float | None = None
    resident_bytes: int | None = None
    other_load: float | None = None  # in CPUs
    is_crowded: bool = False  # that leaves too few for the model's threads


class ProcessMeter:
    def __init__(self) -> None:
        self._worker: psutil.Process | None = None
        self._load_meter: LoadMeter | None = None

    def read(self, pid: int | None, threads: int | None) -> ProcessUse:
        """The use since the last call. The first call for a worker only starts the clocks."""
        import psutil

        from tokenglass.engine.system.load import LoadMeter, free_cpus
        from tokenglass.engine.system.machine import usable_cores

        if not pid:
            return ProcessUse()
        with suppress(psutil.Error):
            if not (self._worker and self._load_meter and self._worker.pid == pid):
                self._worker = psutil.Process(pid)
                self._worker.cpu_percent()
                self._load_meter = LoadMeter([psutil.Process(), self._worker])
                return ProcessUse(resident_bytes=self._worker.memory_info().rss)
            other_load = self._load_meter.read()
            wanted_cpus = min(threads or 0, usable_cores())  # spare threads are not others' doing
            is_crowded = free_cpus(other_load) < wanted_cpus
            return ProcessUse(self._worker.cpu_percent(), self._worker.memory_info().rss, other_load, is_crowded)
        return ProcessUse()
