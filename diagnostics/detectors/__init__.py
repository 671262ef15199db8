"""Detectors that name what is wrong with a reply, live on the stream or on finished text."""

from tokenglass.diagnostics.detectors.recovery import recover_markers
from tokenglass.diagnostics.detectors.scanner import Scanner, scan_text

__all__ = ["Scanner", "recover_markers", "scan_text"]
