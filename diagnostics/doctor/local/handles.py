"""This folder's modules of worker jobs, for callers that must not import them. See `engine/job.py`."""

from typing import TYPE_CHECKING

from tokenglass.engine.job import JobModule

if TYPE_CHECKING:
    from tokenglass.diagnostics.doctor.local import checks, result_key
else:
    checks = JobModule("tokenglass.diagnostics.doctor.local.checks")
    result_key = JobModule("tokenglass.diagnostics.doctor.local.result_key")

__all__ = ["checks", "result_key"]
