"""The functions of this folder's checks, by id."""

from tokenglass.diagnostics.doctor.chat import reasoning, tools, vision

FUNCTIONS = tools.FUNCTIONS | reasoning.FUNCTIONS | vision.FUNCTIONS
