"""Handles for jobs: the functions that run in the worker, beside the model.

A job's module imports numpy and llama.cpp, which the parent process must not wait for. So each folder with jobs has a
`handles.py`. There mypy and import-linter see the real modules, and the running program gets a `JobModule` for each:

    from tokenglass.engine.worker.handles import jobs

    header = engine.call(jobs.header, settings)
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any


class JobModule:
    """Stands for a module of jobs without importing it. Its attributes hold only what `job_name` reads."""

    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, function: str) -> SimpleNamespace:
        return SimpleNamespace(__module__=self._module, __name__=function)


def job_name(job: Callable[..., Any]) -> str:
    """The "module:function" by which the worker finds a job, given the function itself or its handle."""
    return f"{job.__module__}:{job.__name__}"
