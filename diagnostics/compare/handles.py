"""This folder's modules of worker jobs, for callers that must not import them. See `engine/job.py`."""

from typing import TYPE_CHECKING

from tokenglass.engine.job import JobModule

if TYPE_CHECKING:
    from tokenglass.diagnostics.compare import diff, forcing, lens, lens_report, trials
else:
    diff = JobModule("tokenglass.diagnostics.compare.diff")
    forcing = JobModule("tokenglass.diagnostics.compare.forcing")
    lens = JobModule("tokenglass.diagnostics.compare.lens")
    lens_report = JobModule("tokenglass.diagnostics.compare.lens_report")
    trials = JobModule("tokenglass.diagnostics.compare.trials")

__all__ = ["diff", "forcing", "lens", "lens_report", "trials"]
