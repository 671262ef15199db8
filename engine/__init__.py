"""Models, prompts, generation, embedding and conversations. docs/api.md describes the Python API."""

from tokenglass.configs import EngineError, InputError, Settings
from tokenglass.engine.backend import Backend, Listener, ignore
from tokenglass.engine.errors import ContextFull, Crashed, InternalError, Interrupted
from tokenglass.engine.local.engine import Engine
from tokenglass.engine.reply import Reply
from tokenglass.engine.request import Request
from tokenglass.engine.text.images import Image, read_image
from tokenglass.engine.text.message import Message
from tokenglass.engine.text.parser import Text

__all__ = [
    "Backend",
    "ContextFull",
    "Crashed",
    "Engine",
    "EngineError",
    "Image",
    "InputError",
    "InternalError",
    "Interrupted",
    "Listener",
    "Message",
    "Reply",
    "Request",
    "Settings",
    "Text",
    "connect",
    "ignore",
    "read_image",
]


def connect(settings: Settings) -> Backend:
    """Make the backend for these settings: an endpoint if they have a URL, and otherwise a local engine."""
    if not settings.url:
        return Engine(settings)
    from tokenglass.engine.remote.endpoint import Endpoint  # only here, so that a local chat starts sooner

    return Endpoint(settings)
