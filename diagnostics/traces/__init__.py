"""Traces: storing, showing and replaying them."""

from tokenglass.diagnostics.traces.deleting import prune
from tokenglass.diagnostics.traces.folder import stored
from tokenglass.diagnostics.traces.store import check_header, find, kind, load, reading
from tokenglass.diagnostics.traces.writing import TraceFile, TraceWriter, trouble

__all__ = ["TraceFile", "TraceWriter", "check_header", "find", "kind", "load", "prune", "reading", "stored", "trouble"]
