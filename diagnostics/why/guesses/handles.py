"""This folder's modules of worker jobs, for callers that must not import them. See `engine/job.py`."""

from typing import TYPE_CHECKING

from tokenglass.engine.job import JobModule

if TYPE_CHECKING:
    from tokenglass.diagnostics.why.guesses import jobs, precision
else:
    jobs = JobModule("tokenglass.diagnostics.why.guesses.jobs")
    precision = JobModule("tokenglass.diagnostics.why.guesses.precision")

__all__ = ["jobs", "precision"]
