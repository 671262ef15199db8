"""This folder's modules of worker jobs, for callers that must not import them. See `engine/job.py`."""

from typing import TYPE_CHECKING

from tokenglass.engine.job import JobModule

if TYPE_CHECKING:
    from tokenglass.engine.worker import contents, context_use, generation, inspection, jobs, template_jobs
else:
    contents = JobModule("tokenglass.engine.worker.contents")
    context_use = JobModule("tokenglass.engine.worker.context_use")
    generation = JobModule("tokenglass.engine.worker.generation")
    inspection = JobModule("tokenglass.engine.worker.inspection")
    jobs = JobModule("tokenglass.engine.worker.jobs")
    template_jobs = JobModule("tokenglass.engine.worker.template_jobs")

__all__ = ["contents", "context_use", "generation", "inspection", "jobs", "template_jobs"]
