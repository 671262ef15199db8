"""OpenAI's chat completions, which nearly every server offers."""

from dataclasses import replace

from tokenglass.engine.remote.apis.api import Outgoing, Record, SendOptions
from tokenglass.engine.remote.apis.openai import OpenAiTextApi, first_choice
from tokenglass.engine.request import Request
from tokenglass.engine.text.codec import to_openai
from tokenglass.engine.text.literals import member
from tokenglass.engine.text.message import Message
from tokenglass.engine.text.parser import Reasoning


class OpenAiChat(OpenAiTextApi):
    name = "OpenAI's chat completions"
    reports_calls = "unless forced"  # OpenAI itself says stop after a call that tool_choice demanded
    path = "/chat/completions"
    turns_key = "messages"

    def recognises(self, record: Record) -> bool:
        choice = first_choice(record)
        return (
            isinstance(choice.get("delta"), dict)
            or isinstance(member(choice, "message", "content"), str)
            or member(choice, "message", "role") == "assistant"
        )

    def is_chunk(self, record: Record) -> bool:
        choice = first_choice(record)
        return "delta" in choice and not choice.get("message")

    def outgoing(
        self, request: Request, options: SendOptions, required: Record, optional: Record, reasoning_field: str
    ) -> Outgoing:
        """A request of these fields and the conversation. The server takes earlier reasoning in `reasoning_field`."""
        messages = [_message(message, reasoning_field) for message in request.with_system()]
        if request.prefix:
            messages.append(_unfinished_message(request.prefix, reasoning_field))
        if options.logprobs:
            optional = optional | {"logprobs": True, "top_logprobs": options.logprobs}
        return Outgoing(self, f"{options.base_path}/chat/completions", required | {"messages": messages}, optional)


def _message(message: Message, reasoning_field: str) -> Record:
    """A message with its reasoning in a field. In the content, a template may render it as the answer."""
    parts = [replace(part, markers=None) if isinstance(part, Reasoning) else part for part in message.parts]
    return to_openai(Message(message.role, parts), reasoning_field)


def _unfinished_message(prefix: str, reasoning_field: str) -> Record:
    """The start of a reply, for the server to continue."""
    message = Message("assistant", prefix)
    record = _message(message, reasoning_field)
    last_part = message.parts[-1]
    if isinstance(last_part, Reasoning):
        record[reasoning_field] = last_part.text.lstrip()  # the space at its end is part of what is continued
    return record


OPENAI_CHAT = OpenAiChat()
