"""What Tokenglass needs to know about a wire format.

OpenAI's chat format is the common ground: every API turns its requests into that format's messages, and its responses
into that format's chunks. Either may hold anything, so what has the wrong shape is passed over and fails nothing.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal

from tokenglass.engine.text.codec import IMAGE_TYPES
from tokenglass.engine.text.literals import member

Record = dict[str, Any]  # a JSON object
Translate = Callable[[Record], Iterable[Record]]  # from one object of a response to chat chunks

COMMON_SAMPLERS = ("temperature", "top_p", "presence_penalty", "frequency_penalty", "stop")
_TEXT_FIELDS = ("reasoning_content", "reasoning", "content")
_PATH_PREFIX = r"(/[\w-][\w.-]*)*"  # a gateway may serve an API under folders of its own


class Api(ABC):
    """One wire format: how to read a request in it, how to change one, and how to read the response."""

    name: str
    path: str | None  # a pattern for the end of its path; None if only saved responses are read
    turns_key: str  # where a request has its conversation or its text
    system_key: str | None = None  # where it has its system prompt, if that is not one of the turns
    limit_key = "max_tokens"
    sampling_place: tuple[str, ...] = ()  # the keys that lead to the object with the sampling settings
    setting_aliases: dict[str, str] = {}  # the setting that a sampling field stands for, where their names differ
    sampler_fields = {"temperature": "temperature", "top_p": "top_p"}  # by setting: those that the API itself has
    bare_image_keys: tuple[str, ...] = ()  # the keys under which an image is base64 without a data: URL
    takes_seed = False
    requires_cached_count = False  # so a server that does not count them, such as Ollama, fills in 0
    # Whether its finish reason tells that the reply calls a tool.
    reports_calls: Literal["always", "unless forced", "never"] = "never"
    embeds = False  # it answers with vectors, not with text
    streams_by_default = False
    streams_lines = False  # its stream is lines of JSON, not server-sent events

    def is_at(self, path: str) -> bool:
        if self.path is None:
            return False
        return re.fullmatch(rf"{_PATH_PREFIX}{self.path}/?", path, re.ASCII) is not None

    # The request

    def is_streamed(self, body: Record) -> bool:
        stream = body.get("stream")
        return self.streams_by_default if stream is None else bool(stream)

    def asks_for_reply(self, body: Record) -> bool:
        """False for a request whose response holds no reply, such as one that only loads a model."""
        return True

    def asking_for_usage(self, body: Record) -> Record:
        """The body of a streamed request, with whatever makes the server report its counts of tokens."""
        return body

    def sampling(self, body: Record) -> Record:
        """The object in a request that holds its sampling settings."""
        holder: Any = body
        for key in self.sampling_place:
            holder = holder.get(key)
            if not isinstance(holder, dict):
                return {}
        return dict(holder)

    def limit_field(self, body: Record) -> str:
        """The field in which a request limits the tokens of its reply, or would."""
        return self.limit_key

    def limit(self, body: Record) -> int | None:
        limit = self.sampling(body).get(self.limit_field(body))
        return limit if type(limit) is int and limit > 0 else None

    def stop_strings(self, body: Record) -> list[str]:
        """The strings that must end the reply, and be left out of it."""
        stops = self.sampling(body).get(self.sampler_fields["stop"]) if "stop" in self.sampler_fields else None
        listed = stops if isinstance(stops, list | tuple) else [stops]
        return [stop for stop in listed if stop and isinstance(stop, str)]

    def choice_count(self, body: Record) -> int | None:
        """How many replies a request asks for, if this API can give several."""
        return None

    def forbids_parallel_calls(self, body: Record) -> bool:
        return False

    def holds_whole_conversation(self, body: Record) -> bool:
        """False for a request that goes on from a conversation which the server keeps."""
        return True

    def question(self, model: str, text: str, tool: Record | None = None) -> Record:
        """The plainest request that asks this. `tool` has a name, a description and parameters."""
        body: Record = {"model": model, self.turns_key: [{"role": "user", "content": text}]}
        if tool:
            body["tools"] = [{"type": "function", "function": tool}]
        return body

    def settings(self, body: Record) -> dict[str, Any]:
        """The settings that a request gives in this API's own way. The values are unchecked, and None is not given."""
        return {}

    def tools(self, body: Record) -> list[Record]:
        """The tools that a request offers. `functions` is OpenAI's older name for them."""
        return records_in(body.get("tools") or body.get("functions"))

    def answer_format(self, body: Record) -> Any:
        """The format that a request wants for the answer, if this API has a place of its own for that."""
        return None

    def messages(self, body: Record) -> list[Record]:
        """A request's system prompt and conversation, as chat messages."""
        messages: list[Record] = []
        system = text_of(body.get(self.system_key)) if self.system_key else ""
        if system:
            messages.append({"role": "system", "content": system})
        turns = body.get(self.turns_key)
        for text in turns if isinstance(turns, list) else [turns]:
            if isinstance(text, str):
                messages.append(self.text_message(text, body))
        for turn in records_in(turns):
            messages += self.turn_messages(turn)
        return messages

    def text_message(self, text: str, body: Record) -> Record:
        """The chat message for a turn that is a bare text."""
        return {"role": "user", "content": text}

    def turn_messages(self, turn: Record) -> list[Record]:
        """The chat messages for a turn that is an object."""
        if "role" not in turn:
            return []
        blocks = records_in(turn.get("content"))
        if blocks:
            return [turn | {"content": content_parts(blocks)}]
        return [turn | {"reasoning": turn.get("reasoning") or turn.get("thinking")}]

    # The response

    @abstractmethod
    def recognises(self, record: Record) -> bool:
        """Whether an object has the shape of this API's response, or of a piece of its stream."""

    def is_envelope(self, record: Record) -> bool:
        """Whether an object that it `recognises` is surely a server's. A model's own JSON can have a `content` too."""
        return True

    def is_chunk(self, record: Record) -> bool:
        """Whether an object that it `recognises` is surely a piece of a stream, and not a whole response."""
        return False

    @abstractmethod
    def translator(self) -> Translate:
        """A function to be given each object of one response, in order."""

    def text_in(self, record: Record) -> str:
        """What one object of a stream adds to the reasoning, the answer or a call. It judges nothing."""
        pieces: list[Any] = []
        for chunk in self.translator()(record):
            for choice in records_in(chunk.get("choices"))[:1]:
                delta = choice.get("delta")
                pieces += [choice.get("text"), *(member(delta, name) for name in _TEXT_FIELDS)]
                for call in records_in(member(delta, "tool_calls")):
                    name = member(call, "function", "name")
                    pieces += [f" → {name} " if name else "", member(call, "function", "arguments")]
        return "".join(piece for piece in pieces if isinstance(piece, str))

    def holds_non_finite(self, response: Record) -> bool:
        """Whether an object of a response has a vector with NaN or infinity in it."""
        return False


@dataclass
class Outgoing:
    """A request that Tokenglass itself is about to send."""

    api: Api
    path: str  # after the server's address
    required: Record
    optional: Record  # a reply is still worth having without these


@dataclass(frozen=True)
class SendOptions:
    """What goes into an outgoing request besides the Request itself."""

    model: str
    base_path: str  # where the server has its OpenAI-compatible APIs, such as /v1
    seed: int
    logprobs: int  # alternatives to ask for with each token; 0 asks for none
    variables: dict[str, Any]  # for the chat template
    context: int | None  # the server's, if it is known


def records_in(value: Any) -> list[Record]:
    """The objects in a JSON list. Anything but a list holds none."""
    if not isinstance(value, list):
        return []
    return [item for item in value if isinstance(item, dict)]


def text_of(content: Any) -> str:
    """Content as one text, whether it is a string or a list of blocks."""
    if isinstance(content, list):
        return "\n".join(_block_text(block) for block in records_in(content))
    return content if isinstance(content, str) else ""


def content_parts(blocks: list[Record]) -> list[Record]:
    """Blocks as the parts of a chat message: images as they are, and everything else as text."""
    return [block if block.get("type") in IMAGE_TYPES else {"text": _block_text(block)} for block in blocks]


def _block_text(block: Record) -> str:
    """A block's text, or its type in brackets if it has none."""
    return str(block.get("text", f"[{block.get('type')}]"))
