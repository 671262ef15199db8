"""This folder's modules of worker jobs, for callers that must not import them. See `engine/job.py`."""

from typing import TYPE_CHECKING

from tokenglass.engine.job import JobModule

if TYPE_CHECKING:
    from tokenglass.diagnostics.doctor import abilities
else:
    abilities = JobModule("tokenglass.diagnostics.doctor.abilities")

__all__ = ["abilities"]
