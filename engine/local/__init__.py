"""The parent's side of the worker."""

from tokenglass.engine.local.engine import *  # noqa: F403
