"""The label under the input: how many tokens it holds, and how many the context would have left."""

from textual.content import Content

from tokenglass.engine import Backend, ContextFull, InputError, Message, Request
from tokenglass.engine.events import Loaded
from tokenglass.tui.formatting import counted
from tokenglass.tui.next_request import next_request, typed_message
from tokenglass.tui.session import Session
from tokenglass.tui.widgets.composer import Composer


async def budget_label(session: Session, composer: Composer) -> Content | None:
    """The label for the input as it is now. Only an idle local engine can count, so otherwise there is none."""
    loaded = session.runner.loaded
    if not loaded:
        return None
    try:
        message = typed_message(composer)
        request = next_request(session, composer)
        return await session.runner.ask(lambda engine: _measure(engine, loaded, message, request))
    except InputError:  # sending will say what is wrong
        return None


def _measure(engine: Backend, loaded: Loaded, message: Message, request: Request) -> Content:
    """Count the message, and the whole request that it ends. This runs on the backend's thread."""
    token_count = engine.count(message.content, request.settings) or 0
    label = ""
    if message.content:
        label = counted(token_count, "token")
        if message.images:
            label += f" and {counted(len(message.images), 'image')}"
        label += " · "
    try:
        preview = engine.preview(request)
    except ContextFull:
        largest_context = loaded.context_limit or loaded.context
        return Content.styled(f"{label}too long for the context of {largest_context:,}", "$error")
    label += f"{preview.capacity - preview.tokens:,} left"
    if preview.dropped:
        label += f" · without the oldest {preview.dropped}"
    return Content(label)
