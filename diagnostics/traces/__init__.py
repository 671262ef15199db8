"""Traces: storing, showing and replaying them."""

from tokenglass.diagnostics.traces.store import *  # noqa: F403
