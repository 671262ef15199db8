"""Messages as a model's chat template wants them, and the prompt that it makes of them."""

from collections.abc import Sequence

from tokenglass.configs import Settings
from tokenglass.engine import structured
from tokenglass.engine.markers import Framing
from tokenglass.engine.text.calls import ToolCall
from tokenglass.engine.text.conventions import MEDIA, Conventions, Record, conventions
from tokenglass.engine.text.exchanges import with_exchanges
from tokenglass.engine.text.framing import derive, written
from tokenglass.engine.text.images import Image
from tokenglass.engine.text.message import Message
from tokenglass.engine.text.parser import Markup, Reasoning, is_apart, parse, spell, split
from tokenglass.engine.text.sandbox import SECONDS_LIMIT, SIZE_LIMIT
from tokenglass.engine.text.tooling import tooling

__all__ = ["SECONDS_LIMIT", "SIZE_LIMIT", "marked", "render", "reread", "uses_tools"]


def reread(message: Message, framing: Framing) -> Message:
    """A reply that came as bare text, from a file or an older conversation, may hold this model's markers."""
    if message.role != "assistant" or message.parts != parse(message.content):
        return message
    return Message(message.role, parse(message.content, framing=framing))


def marked(message: Message) -> str:
    """The content, with a marker for each image."""
    parts = (Markup(MEDIA.format(part.digest)) if isinstance(part, Image) else part for part in message.parts)
    return spell([part for part in parts if not is_apart(part)])


def _record(message: Message, template: Conventions) -> Record:
    """Past reasoning goes in the template's field for it. Without one, it stays in the text, as it was written.

    A template that puts markers of its own around an answer gets the answer alone.
    """
    if message.role != "assistant":
        return {"role": message.role, "content": marked(message)}
    framing = derive(template)
    parts = tuple(part for part in reread(message, framing).parts if not isinstance(part, ToolCall))
    thought, answer, _ = split(parts)
    if template.field and any(isinstance(part, Reasoning) for part in parts):
        return {"role": message.role, "content": answer, template.field: thought}
    if written(template).leads:
        return {"role": message.role, "content": answer}
    own = *framing.leads, framing.tail  # another model's markup would be control tokens or noise to this one
    ours = (part for part in parts if not isinstance(part, Markup) or part.text.strip() in own)
    return {"role": message.role, "content": spell([part for part in ours if not is_apart(part)])}


def uses_tools(messages: Sequence[Message]) -> bool:
    return any(message.calls or message.role == "tool" for message in messages)


def render(
    source: str,
    messages: Sequence[Message],
    *,
    bos: str = "",
    eos: str = "",
    thinking: str = "auto",
    settings: Settings | None = None,
) -> str:
    """The prompt for the next reply. `settings` gives `thinking` and the template's other variables."""
    template, settings = conventions(source), settings or Settings().changed(thinking=thinking)
    records = [_record(message, template) for message in messages]
    records = with_exchanges(messages, records, tooling(template)) if uses_tools(messages) else records
    for record in records[-1:] if template.soft_switch(settings) else ():
        record["content"] = (record["content"] or "") + template.soft_switch(settings)
    offer = tooling(template).offer(tools) if (tools := structured.offered(settings)) else {}
    return template.render(records, {"bos_token": bos, "eos_token": eos, **offer, **template.variables(settings)})
