"""Past calls and their results, in the shape that a template takes."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from tokenglass.engine.text.calls import ToolCall, short_id
from tokenglass.engine.text.conventions import Record
from tokenglass.engine.text.message import Message
from tokenglass.engine.text.parser import ToolResult
from tokenglass.engine.text.tooling import Tooling


def _calls(at: int, message: Message) -> list[ToolCall]:
    return [replace(call, id=call.id or short_id((at, number))) for number, call in enumerate(message.calls)]


def _answers(messages: Sequence[Message]) -> dict[int, ToolCall]:
    """The call that each result answers, by the result's place: the one with its id, or else the next in order."""
    found, waiting = {}, list[ToolCall]()
    for at, message in enumerate(messages):
        if message.role != "tool":
            waiting = _calls(at, message)
            continue
        given = next((part for part in message.parts if isinstance(part, ToolResult)), ToolResult(""))
        call = next((call for call in waiting if call.id == given.id), waiting[0] if waiting else None)
        waiting = [each for each in waiting if each is not call]
        found[at] = call or ToolCall(given.name, "", given.id or short_id(at))
    return found


def _shaped(messages: Sequence[Message], records: list[Record], tools: Tooling) -> Iterator[Record]:
    """Where the template has no place for a call or a result, it goes in as text, so that the model still sees it."""
    answers, held = _answers(messages), list[ToolCall]()

    def calling(calls: list[ToolCall], record: Record) -> Record:
        content = record["content"].rstrip()
        if not tools.shows_calls:
            return record | {"content": content + "\n" * bool(content) + tools.written(calls)}
        if tools.either and content and record.get(field := tools.template.field or ""):
            record, content = record | {field: f"{record[field]}\n{content}"}, ""
        content = content if content and tools.shows_both else tools.blank
        return record | {"content": content, "tool_calls": [*map(tools.record, calls)]}

    for at, (message, record) in enumerate(zip(messages, records, strict=True)):
        if calls := _calls(at, message):
            held = [] if tools.parallel or not tools.shows_calls else calls[1:]  # each then comes before its result
            yield calling(calls[: len(calls) - len(held)], record)
        elif call := answers.get(at):
            if call in held:
                yield calling([call], {"role": "assistant", "content": ""})
            named = {"tool_call_id": tools.id(call.id), "name": call.name}
            yield record | (named if tools.shows_results else {"role": "user"})
        else:
            yield record


def _joined(records: Iterable[Record]) -> list[Record]:
    """Results that became the user's messages are one message, since roles must often alternate."""
    found: list[Record] = []
    for record in records:
        if found and found[-1]["role"] == record["role"] == "user":
            record = record | {"content": f"{found.pop()['content']}\n{record['content']}"}
        found.append(record)
    return found


def with_exchanges(messages: Sequence[Message], records: list[Record], tools: Tooling) -> list[Record]:
    """`records` are the messages without their calls."""
    shaped = _shaped(messages, records, tools)
    return list(shaped) if tools.shows_results else _joined(shaped)
