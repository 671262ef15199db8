"""Models, prompts, generation, embedding and conversations. docs/api.md describes the Python API."""

from tokenglass.configs import EngineError, InputError, Settings
from tokenglass.engine.backend import Backend, Listener, ignore
from tokenglass.engine.errors import ContextFull, Crashed, InternalError, Interrupted
from tokenglass.engine.local.engine import Engine
from tokenglass.engine.reply import Reply
from tokenglass.engine.request import Image, Message, Request, read_image
from tokenglass.engine.text.parser import Text

__all__ = ["Backend", "Engine", "EngineError", "InputError", "Message", "Reply", "Request", "Settings", "connect"]
__all__ += [
    "ContextFull",
    "Crashed",
    "Image",
    "InternalError",
    "Interrupted",
    "Listener",
    "Text",
    "ignore",
    "read_image",
]


def connect(settings: Settings) -> Backend:
    """An endpoint if the settings have a URL, otherwise a local engine."""
    if not settings.url:
        return Engine(settings)
    from tokenglass.engine.remote.endpoint import Endpoint

    return Endpoint(settings)
