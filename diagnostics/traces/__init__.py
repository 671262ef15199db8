"""Traces: storing, showing and replaying them."""

from tokenglass.diagnostics.traces.folder import stored
from tokenglass.diagnostics.traces.store import find, kind, load

__all__ = ["find", "kind", "load", "stored"]
