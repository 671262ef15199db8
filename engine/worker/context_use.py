"""The job that tells what fills the context."""

from tokenglass.engine import structured
from tokenglass.engine.request import Request
from tokenglass.engine.text.calls import ToolCall
from tokenglass.engine.text.message import Message
from tokenglass.engine.text.old_turns import count_system_messages
from tokenglass.engine.text.parser import Reasoning, Text, ToolResult
from tokenglass.engine.text.preview import ContextUse, MessageUse
from tokenglass.engine.worker.host import Host, Slot


def measure(host: Host, request: Request, files: list[list[str]]) -> ContextUse:
    """How a request's prompt divides. `files` has, for each of its messages, the texts of the files in that.

    The whole and the tools are exact. Each other text is tokenised by itself, so it may be off by a token at its edges.
    """
    slot = host.slot_for(request)
    request = host.advised_request(request)
    rendered = slot.prepare(request).rendered
    messages = request.with_system()
    system_count = count_system_messages(messages)
    files = [[]] * (len(messages) - len(files)) + files  # the system setting has none
    first_kept = system_count + rendered.dropped

    tools = 0
    if structured.offered(request.settings):
        kept = messages[:system_count] + messages[first_kept:]
        without_tools = slot.prompter.build(kept, request.settings.changed(structured.NONE))
        tools = len(rendered.ids) - len(without_tools.ids)
    system = sum(_use(slot, message, [], rendered.text).total for message in messages[:system_count])
    uses = [_use(slot, messages[at], files[at], rendered.text) for at in range(first_kept, len(messages))]
    return ContextUse(len(rendered.ids), slot.growth.limit, system, tools, uses, rendered.dropped)


def _use(slot: Slot, message: Message, files: list[str], prompt: str) -> MessageUse:
    def count(text: str) -> int:
        return len(slot.sequence.vocab.encode(text)) if text else 0

    tokens = 0
    for part in message.parts:
        if isinstance(part, ToolCall):
            tokens += count(part.name) + count(part.arguments)
        elif isinstance(part, Text | ToolResult) or (isinstance(part, Reasoning) and part.text.strip() in prompt):
            tokens += count(part.text.strip())
    file_tokens = [count(text) for text in files]
    image_tokens = [len(slot.sequence.image_ids(image)) for image in message.images]
    return MessageUse(max(0, tokens - sum(file_tokens)), file_tokens, image_tokens)
