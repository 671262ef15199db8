"""This folder's modules of worker jobs, for callers that must not import them. See `engine/job.py`."""

from typing import TYPE_CHECKING

from tokenglass.engine.job import JobModule

if TYPE_CHECKING:
    from tokenglass.engine.embedding import job
else:
    job = JobModule("tokenglass.engine.embedding.job")

__all__ = ["job"]
