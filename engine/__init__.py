"""Models, prompts, generation, embedding and conversations. docs/api.md describes the Python API."""

from tokenglass.configs import EngineError, InputError, Settings
from tokenglass.engine.backend import Backend, Listener, ignore
from tokenglass.engine.errors import ContextFull, Crashed, InternalError, Interrupted
from tokenglass.engine.local import Engine
from tokenglass.engine.reply import Reply
from tokenglass.engine.request import Message, Request

__all__ = ["Backend", "Engine", "EngineError", "InputError", "Message", "Reply", "Request", "Settings", "connect"]
__all__ += ["ContextFull", "Crashed", "InternalError", "Interrupted", "Listener", "ignore"]


def connect(settings: Settings) -> Backend:
    """An endpoint if the settings have a URL, otherwise a local engine."""
    if not settings.url:
        return Engine(settings)
    from tokenglass.engine.remote.endpoint import Endpoint

    return Endpoint(settings)
