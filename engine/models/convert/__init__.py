"""Writing a safetensors checkpoint as a GGUF."""

from tokenglass.engine.models.convert.writer import *  # noqa: F403
