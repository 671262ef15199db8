"""The job that reads a server's chat template. Only in the worker can a template be timed out.

It imports nothing of llama.cpp, so that a server can be used where that does not load.
"""

from typing import Any

from tokenglass.configs import Settings
from tokenglass.engine.text.conventions import conventions


def variables(_lab: object, source: str, settings: Settings) -> tuple[dict[str, Any], list[str]]:
    """What the template is to be given, and what it would not read."""
    template_conventions = conventions(source)
    return template_conventions.variables(settings), list(template_conventions.notices(settings))
