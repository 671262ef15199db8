"""Anthropic's Messages API, in which text, reasoning, tool calls and their results are all blocks of content."""

from collections.abc import Iterator
from typing import Any

from tokenglass.engine.remote.apis import chat_format
from tokenglass.engine.remote.apis.api import Api, Record, Translate, content_parts, records_in, text_of
from tokenglass.engine.text.literals import member

_FINISH_REASONS = {
    "end_turn": "stop",
    "stop_sequence": "stop",
    "max_tokens": "length",
    "model_context_window_exceeded": "length",
    "tool_use": "tool_calls",
}
_STREAM_EVENTS = ("message_start", "content_block_start", "content_block_delta", "message_delta")


class AnthropicMessages(Api):
    name = "Anthropic's Messages API"
    reports_calls = "always"
    path = "/v1/messages"
    sampler_fields = Api.sampler_fields | {"top_k": "top_k", "stop": "stop_sequences"}
    turns_key = "messages"
    system_key = "system"
    setting_aliases = {"stop_sequences": "stop"}
    bare_image_keys = ("data",)

    def forbids_parallel_calls(self, body: Record) -> bool:
        return member(body, "tool_choice", "disable_parallel_tool_use") is True

    def question(self, model: str, text: str, tool: Record | None = None) -> Record:
        body = super().question(model, text)
        if tool:
            body["tools"] = [
                {"name": tool["name"], "description": tool["description"], "input_schema": tool["parameters"]}
            ]
        return body

    def answer_format(self, body: Record) -> Any:
        return member(body, "output_config", "format") or body.get("output_format")

    def turn_messages(self, turn: Record) -> list[Record]:
        """A message for each tool result in the turn, and then one for the rest of it."""
        blocks = records_in(turn.get("content"))
        if not blocks or "role" not in turn:
            return super().turn_messages(turn)

        messages: list[Record] = []
        calls: list[Record] = []
        other_blocks: list[Record] = []
        reasoning = ""
        for block in blocks:
            match block.get("type"):
                case "tool_result":
                    messages.append(chat_format.tool_message(block.get("tool_use_id"), text_of(block.get("content"))))
                case "tool_use":
                    calls.append(chat_format.tool_call(block.get("id"), block.get("name"), block.get("input")))
                case "thinking":
                    reasoning += str(block.get("thinking", ""))
                case _:
                    other_blocks.append(block)
        if other_blocks or calls or reasoning:
            content = content_parts(other_blocks)
            messages.append({"tool_calls": calls, "reasoning": reasoning, **turn, "content": content})
        return messages

    def recognises(self, record: Record) -> bool:
        if record.get("type") == "message":
            return isinstance(record.get("content"), list)
        return record.get("type") in _STREAM_EVENTS

    def is_envelope(self, record: Record) -> bool:
        return "stop_reason" in record or record.get("type") in _STREAM_EVENTS

    def text_in(self, record: Record) -> str:
        arguments = member(record, "delta", "partial_json")
        return arguments if isinstance(arguments, str) else super().text_in(record)

    def translator(self) -> Translate:
        return _Translator().chunks


class _Translator:
    """Reads one response: a stream of events that open and extend its blocks, or the whole message."""

    def __init__(self) -> None:
        self._call_indexes: list[Any] = []  # of the blocks that are tool calls
        self._counts: dict[str, int] = {}  # a stream gives some of them at its start, and some at its end

    def chunks(self, record: Record) -> Iterator[Record]:
        for index, block in enumerate(records_in(record.get("content"))):
            yield self._block_chunk(index, block)
        for block in records_in([record.get("content_block"), record.get("delta")]):
            yield self._block_chunk(record.get("index"), block)
        for usage in records_in([member(record, "message", "usage"), record.get("usage")]):
            self._note_counts(usage)
        stop_reason = record.get("stop_reason") or member(record, "delta", "stop_reason")
        if stop_reason or record.get("type") in ("message", "message_delta"):
            finish_reason = _FINISH_REASONS.get(str(stop_reason), stop_reason)
            yield chat_format.chunk(finish_reason=finish_reason) | self._usage()

    def _block_chunk(self, index: Any, block: Record) -> Record:
        """The chunk for a block, or for a piece of one."""
        if block.get("type") == "tool_use":
            self._call_indexes.append(index)
            arguments = block.get("input") or ""  # a streamed call opens with an empty input
            return chat_format.call_chunk(index, block.get("id"), block.get("name"), arguments)
        if block.get("type") == "input_json_delta" and index in self._call_indexes:
            return chat_format.call_chunk(index, arguments=block.get("partial_json"))
        return chat_format.chunk(content=block.get("text"), reasoning=block.get("thinking"))

    def _note_counts(self, usage: Record) -> None:
        for key, count in usage.items():
            if key.endswith("_tokens") and isinstance(count, int):
                self._counts[key] = count

    def _usage(self) -> Record:
        counts = self._counts
        # This API counts the cached tokens apart from the rest of the prompt.
        prompt_tokens = sum(count for key, count in counts.items() if key.endswith("input_tokens"))
        return chat_format.usage(prompt_tokens, counts.get("output_tokens"), counts.get("cache_read_input_tokens"))


ANTHROPIC_MESSAGES = AnthropicMessages()
