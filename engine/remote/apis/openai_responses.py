"""OpenAI's Responses API, in which a conversation and a reply are both lists of typed items."""

from collections.abc import Iterator
from typing import Any

from tokenglass.engine.remote.apis import chat_format
from tokenglass.engine.remote.apis.api import Api, Record, Translate, records_in, text_of
from tokenglass.engine.remote.errors import INSIDE_A_REPLY, error_text, refusal
from tokenglass.engine.text.literals import member

# The events that bring a piece of text, each with the field of a chat chunk that it goes in.
_DELTA_FIELDS = {
    "output_text.delta": "content",
    "refusal.delta": "refusal",
    "reasoning_text.delta": "reasoning",
    "reasoning_summary_text.delta": "reasoning",
}
_LAST_EVENTS = ("completed", "incomplete", "failed")  # each holds the whole response


class OpenAiResponses(Api):
    name = "OpenAI's Responses API"
    path = "/responses"
    turns_key = "input"
    system_key = "instructions"
    limit_key = "max_output_tokens"
    requires_cached_count = True

    def tools(self, body: Record) -> list[Record]:
        """A namespace stands for the tools inside it, since a call names one of those."""
        tools: list[Record] = []
        for tool in super().tools(body):
            if tool.get("type") == "namespace":
                tools += records_in(tool.get("tools"))
            else:
                tools.append(tool)
        return tools

    def asks_for_reply(self, body: Record) -> bool:
        """The reply to a request in the background is fetched later."""
        return not body.get("background") or self.is_streamed(body)

    def forbids_parallel_calls(self, body: Record) -> bool:
        return body.get("parallel_tool_calls") is False

    def holds_whole_conversation(self, body: Record) -> bool:
        return not body.get("previous_response_id") and not body.get("conversation")

    def question(self, model: str, text: str, tool: Record | None = None) -> Record:
        body = super().question(model, text)
        if tool:
            body["tools"] = [{"type": "function", **tool}]
        return body

    def answer_format(self, body: Record) -> Any:
        return member(body, "text", "format")

    def turn_messages(self, turn: Record) -> list[Record]:
        kind = turn.get("type")
        if kind in ("function_call", "custom_tool_call"):
            arguments = turn.get("arguments", turn.get("input"))
            call = chat_format.tool_call(turn.get("call_id"), turn.get("name"), arguments)
            return [{"role": "assistant", "tool_calls": [call]}]
        if kind in ("function_call_output", "custom_tool_call_output"):
            return [chat_format.tool_message(turn.get("call_id"), text_of(turn.get("output")))]
        if kind == "reasoning":  # which may come back encrypted
            text = text_of(turn.get("content")) or text_of(turn.get("summary")) or "[reasoning]"
            return [{"role": "assistant", "reasoning": text}]
        return super().turn_messages(turn)

    def recognises(self, record: Record) -> bool:
        return record.get("object") == "response" or str(record.get("type")).startswith("response.")

    def text_in(self, record: Record) -> str:
        """Every other event repeats what the deltas have brought."""
        name = member(record, "item", "name")
        if name and record.get("type") == "response.output_item.added":
            return f" → {name} "
        return text_of(record.get("delta"))

    def translator(self) -> Translate:
        return _Translator().chunks


class _Translator:
    """Reads one response: a stream of events that ends with the whole response, or the whole response alone."""

    def __init__(self) -> None:
        self._streamed = False  # the items have come in events, so the whole response only repeats them
        self._called = False

    def chunks(self, record: Record) -> Iterator[Record]:
        event = str(record.get("type", "")).removeprefix("response.")
        if not event:
            yield from self._response_chunks(record)
        elif event in _DELTA_FIELDS:
            self._streamed = True
            yield chat_format.chunk(**{_DELTA_FIELDS[event]: record.get("delta")})
        elif event == "output_item.done" and str(member(record, "item", "type")).endswith("_call"):
            self._streamed = True
            yield self._item_chunk(record.get("output_index"), record["item"])
        elif event in _LAST_EVENTS and isinstance(record.get("response"), dict):
            yield from self._response_chunks(record["response"])

    def _response_chunks(self, response: Record) -> Iterator[Record]:
        """The chunks for a whole response: its items unless they were streamed, and then its end."""
        if response.get("error"):
            raise refusal(INSIDE_A_REPLY, error_text(response))
        if not self._streamed:
            for index, item in enumerate(records_in(response.get("output"))):
                yield self._item_chunk(index, item)
        usage = chat_format.usage(
            member(response, "usage", "input_tokens"),
            member(response, "usage", "output_tokens"),
            member(response, "usage", "input_tokens_details", "cached_tokens"),
        )
        yield chat_format.chunk(finish_reason=self._finish_reason(response)) | usage

    def _item_chunk(self, index: Any, item: Record) -> Record:
        """The chunk for one item of the output: a call, reasoning or a message."""
        kind = str(item.get("type"))
        if kind == "function_call":
            self._called = True
            return chat_format.call_chunk(index, item.get("call_id"), item.get("name"), item.get("arguments"))
        if kind.endswith("_call"):  # a built-in or free-form tool has no schema to check, so it is only named
            return chat_format.chunk(content=f"[{kind}]")
        text = item.get("content") or item.get("summary")
        if kind == "reasoning":
            return chat_format.chunk(reasoning=text)
        return chat_format.chunk(content=text)

    def _finish_reason(self, response: Record) -> str:
        if response.get("status") == "incomplete":
            return "length"
        return "tool_calls" if self._called else "stop"


OPENAI_RESPONSES = OpenAiResponses()
