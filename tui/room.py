"""The input's token count against the room left in the context."""

from textual.content import Content

from tokenglass.engine import Backend, ContextFull, InputError, Message, Request
from tokenglass.engine.conversations.turn import result
from tokenglass.engine.text.calls import ToolCall
from tokenglass.tui.lines import counted
from tokenglass.tui.session import Session
from tokenglass.tui.widgets.composer import COMMAND, Composer


def _typed(composer: Composer) -> str:
    return "" if COMMAND.fullmatch(composer.text) else composer.message


def awaited(session: Session, composer: Composer) -> list[ToolCall]:
    """The open tool calls, of which the input answers the first."""
    tree, editing = session.conversation, composer.editing
    if session.live or (editing and editing.role != "tool"):
        return []
    return tree.awaited(editing.parent if editing else tree.head)


def next_request(session: Session, composer: Composer) -> Request:
    """What Enter would send now."""
    tree = session.conversation
    parent = composer.editing.parent if composer.editing else tree.head
    calls, text = awaited(session, composer), _typed(composer)
    typed = result(calls[0], text) if calls else Message("user", text)
    return Request(tree.messages(parent, *tree.pending(parent, [typed])), session.settings)


async def room(session: Session, composer: Composer) -> Content | None:
    """None while only a busy engine, or an endpoint, could count."""
    if not (loaded := session.runner.loaded):
        return None

    def measure(engine: Backend) -> Content:
        tokens = counted(engine.count(text, request.settings) or 0, "token") + " · " if text else ""
        try:
            preview = engine.preview(request)
        except ContextFull:
            return Content.styled(f"{tokens}too long for the context of {loaded.context:,}", "$error")
        left = f"{tokens}{preview.capacity - preview.tokens:,} left"
        return Content(f"{left} · without the oldest {preview.dropped}" if preview.dropped else left)

    try:
        text, request = _typed(composer), next_request(session, composer)
        return await session.runner.ask(measure)
    except InputError:  # sending will say what is wrong
        return None
