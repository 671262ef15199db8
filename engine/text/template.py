"""Messages as a model's chat template wants them, and the prompt's text that it makes of them."""

from collections.abc import Sequence

from tokenglass.configs import Settings
from tokenglass.engine import structured
from tokenglass.engine.markers import Framing
from tokenglass.engine.text.calls import ToolCall
from tokenglass.engine.text.conventions import Conventions, Record, conventions
from tokenglass.engine.text.images import Image
from tokenglass.engine.text.media import media_marker
from tokenglass.engine.text.message import Message
from tokenglass.engine.text.parser import Markup, Part, Reasoning, is_field_reasoning, parse, spell, split
from tokenglass.engine.text.reply_markers import derive_framing, past_turn_framing
from tokenglass.engine.text.tool_conventions import tooling
from tokenglass.engine.text.tool_history import with_tool_history


def render(
    source: str,
    messages: Sequence[Message],
    *,
    bos: str = "",
    eos: str = "",
    thinking: str = "auto",
    settings: Settings | None = None,
) -> str:
    """Render the prompt for the next reply with the template that has this source.

    `settings` gives the tools and the template's variables. Without it, `thinking` is the only one.
    """
    template = conventions(source)
    settings = settings or Settings().changed(thinking=thinking)

    records = [_record(message, template) for message in messages]
    if uses_tools(messages):
        records = with_tool_history(messages, records, tooling(template))
    soft_switch = template.soft_switch(settings)
    if soft_switch and records:
        records[-1]["content"] = (records[-1]["content"] or "") + soft_switch

    variables: Record = {"bos_token": bos, "eos_token": eos}
    tools = structured.offered(settings)
    if tools:
        variables |= tooling(template).offer(tools)
    variables |= template.variables(settings)
    return template.render(records, variables)


def uses_tools(messages: Sequence[Message]) -> bool:
    """Whether the conversation has a tool call or a result."""
    return any(message.calls or message.role == "tool" for message in messages)


def reparsed(message: Message, framing: Framing) -> Message:
    """Parse a reply that came as bare text, from a file or an older conversation, for this model's own markers."""
    is_bare_reply = message.role == "assistant" and message.parts == parse(message.content)
    if not is_bare_reply:
        return message
    return Message(message.role, parse(message.content, framing=framing))


def content_with_media_markers(message: Message) -> str:
    """The message's content with a marker for each image, and without reasoning that came in a field of its own."""
    parts: list[Part] = []
    for part in message.parts:
        if isinstance(part, Image):
            parts.append(Markup(media_marker(part)))
        elif not is_field_reasoning(part):
            parts.append(part)
    return spell(parts)


def _record(message: Message, template: Conventions) -> Record:
    """A message as the template takes it, without its tool calls."""
    if message.role == "assistant":
        return _reply_record(message, template)
    return {"role": message.role, "content": content_with_media_markers(message)}


def _reply_record(message: Message, template: Conventions) -> Record:
    """A past reply as the template takes it.

    Its reasoning goes in the template's field for that. Without such a field it stays in the text as it was written,
    unless the template puts markers of its own around an answer, and so must get the answer alone.
    """
    framing = derive_framing(template)
    parts = [part for part in reparsed(message, framing).parts if not isinstance(part, ToolCall)]
    reply = split(parts)
    if template.reasoning_field and any(isinstance(part, Reasoning) for part in parts):
        return {"role": "assistant", "content": reply.answer, template.reasoning_field: reply.reasoning}
    if past_turn_framing(template).leads:
        return {"role": "assistant", "content": reply.answer}
    kept = [part for part in parts if not is_field_reasoning(part) and not _is_foreign_markup(part, framing)]
    return {"role": "assistant", "content": spell(kept)}


def _is_foreign_markup(part: Part, framing: Framing) -> bool:
    """Whether the part is another model's markup, which would be control tokens or noise to this one."""
    return isinstance(part, Markup) and part.text.strip() not in (*framing.leads, framing.tail)
