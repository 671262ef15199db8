"""Explaining a recorded reply: the runtime, the model file, the prompt, the sampling, the model, or nothing."""

from tokenglass.diagnostics.why.explanation import Explanation
from tokenglass.diagnostics.why.verdict import explain

__all__ = ["Explanation", "explain"]
