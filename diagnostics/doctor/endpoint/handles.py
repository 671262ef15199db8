"""This folder's modules of worker jobs, for callers that must not import them. See `engine/job.py`."""

from typing import TYPE_CHECKING

from tokenglass.engine.job import JobModule

if TYPE_CHECKING:
    from tokenglass.diagnostics.doctor.endpoint import teacher_forcing
else:
    teacher_forcing = JobModule("tokenglass.diagnostics.doctor.endpoint.teacher_forcing")

__all__ = ["teacher_forcing"]
