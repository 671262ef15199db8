"""This folder's modules of worker jobs, for callers that must not import them. See `engine/job.py`."""

from typing import TYPE_CHECKING

from tokenglass.engine.job import JobModule

if TYPE_CHECKING:
    from tokenglass.diagnostics.doctor.original import checks
else:
    checks = JobModule("tokenglass.diagnostics.doctor.original.checks")

__all__ = ["checks"]
