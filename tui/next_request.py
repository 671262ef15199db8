"""What the input would send if Enter were pressed now: a message to the model, or the result of a tool call."""

from tokenglass.engine import InputError, Message, Request
from tokenglass.engine.conversations.turn import result
from tokenglass.engine.text.calls import ToolCall
from tokenglass.tui.session import Session
from tokenglass.tui.widgets.composer import Composer, is_command


def typed_message(composer: Composer) -> Message:
    """The message in the input. It is empty while the input holds a slash command."""
    text = "" if is_command(composer.text) else composer.expanded_text
    return composer.user_message(text)


def awaited_calls(session: Session, composer: Composer) -> list[ToolCall]:
    """The tool calls that wait for a result. The input answers the first of them."""
    editing = composer.editing
    if session.live_reply or session.running_call or (editing and editing.role != "tool"):
        return []
    return session.conversation.open_calls(_parent_of_input(session, composer))


def as_result_if_awaited(message: Message, calls: list[ToolCall]) -> Message:
    """The typed message as the result of the first of `calls`, or as it is if there are none."""
    if not calls:
        return message
    if message.images:
        raise InputError("a tool's result is text: /say sends an image to the model")
    return result(calls[0], message.content)


def next_request(session: Session, composer: Composer) -> Request:
    """The request that Enter would send now."""
    conversation = session.conversation
    parent = _parent_of_input(session, composer)
    message = as_result_if_awaited(typed_message(composer), awaited_calls(session, composer))
    new_entries = conversation.pending(parent, [message])
    return Request(
        conversation.messages(parent, *new_entries), session.request_settings(after_result=message.role == "tool")
    )


def _parent_of_input(session: Session, composer: Composer) -> str | None:
    """The id of the message that the input would follow."""
    return composer.editing.parent if composer.editing else session.conversation.head
