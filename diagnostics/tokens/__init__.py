"""Text to tokens and back, for any vocabulary."""

from tokenglass.diagnostics.tokens.ids import *  # noqa: F403
