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


def answering(calls: list[ToolCall], typed: Message) -> Message:
    if calls and typed.images:
        raise InputError("a tool's result is text: /say sends an image to the model")
    return result(calls[0], typed.content) if calls else typed


def next_request(session: Session, composer: Composer) -> Request:
    """What Enter would send now."""
    tree = session.conversation
    parent = composer.editing.parent if composer.editing else tree.head
    calls, text = awaited(session, composer), _typed(composer)
    typed = answering(calls, composer.asking(text))
    return Request(tree.messages(parent, *tree.pending(parent, [typed])), session.settings)


async def room(session: Session, composer: Composer) -> Content | None:
    """None while only a busy engine, or an endpoint, could count."""
    if not (loaded := session.runner.loaded):
        return None

    def measure(engine: Backend) -> Content:
        count = engine.count(text, request.settings) or 0
        tokens = counted(count, "token") + (f" and {counted(shown, 'image')}" if shown else "") + " · " if text else ""
        try:
            preview = engine.preview(request)
        except ContextFull:
            return Content.styled(
                f"{tokens}too long for the context of {loaded.context_limit or loaded.context:,}", "$error"
            )
        left = f"{tokens}{preview.capacity - preview.tokens:,} left"
        return Content(f"{left} · without the oldest {preview.dropped}" if preview.dropped else left)

    try:
        typed, request = composer.asking(_typed(composer)), next_request(session, composer)
        text, shown = typed.content, len(typed.images)
        return await session.runner.ask(measure)
    except InputError:  # sending will say what is wrong
        return None
