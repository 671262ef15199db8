"""Explaining a recorded reply, by running it again with one thing changed at a time. `verdict.py` is the way in."""

from tokenglass.diagnostics.why.explanation import Explanation
from tokenglass.diagnostics.why.verdict import explain

__all__ = ["Explanation", "explain"]
