"""Messages as a model's chat template wants them, and the prompt that it makes of them."""

from collections.abc import Sequence

from tokenglass.configs import Settings
from tokenglass.engine.markers import Framing
from tokenglass.engine.text.conventions import Conventions, Record, conventions
from tokenglass.engine.text.framing import derive, written
from tokenglass.engine.text.message import Message
from tokenglass.engine.text.parser import Markup, Reasoning, is_apart, parse, spell, split
from tokenglass.engine.text.sandbox import SECONDS_LIMIT, SIZE_LIMIT

__all__ = ["SECONDS_LIMIT", "SIZE_LIMIT", "render", "reread"]


def reread(message: Message, framing: Framing) -> Message:
    """A reply that came as bare text, from a file or an older conversation, may hold this model's markers."""
    if message.role != "assistant" or message.parts != parse(message.content):
        return message
    return Message(message.role, parse(message.content, framing=framing))


def _record(message: Message, template: Conventions) -> Record:
    """Past reasoning goes in the template's field for it. Without one, it stays in the text, as it was written.

    A template that puts markers of its own around an answer gets the answer alone.
    """
    if message.role != "assistant":
        return {"role": message.role, "content": spell([part for part in message.parts if not is_apart(part)])}
    framing = derive(template)
    parts = reread(message, framing).parts
    thought, answer, _ = split(parts)
    if template.field and any(isinstance(part, Reasoning) for part in parts):
        return {"role": message.role, "content": answer, template.field: thought}
    if written(template).leads:
        return {"role": message.role, "content": answer}
    own = *framing.leads, framing.tail  # another model's markup would be control tokens or noise to this one
    ours = (part for part in parts if not isinstance(part, Markup) or part.text.strip() in own)
    return {"role": message.role, "content": spell([part for part in ours if not is_apart(part)])}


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
    for record in records[-1:]:
        record["content"] += template.soft_switch(settings)
    return template.render(records, {"bos_token": bos, "eos_token": eos, **template.variables(settings)})
