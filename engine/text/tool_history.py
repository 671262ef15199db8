"""Past tool calls and their results, in the shape that a template takes.

Where the template has no place for a call or a result, it goes in as text, so that the model still sees it.
"""

from collections.abc import Sequence
from dataclasses import replace

from tokenglass.engine.text.call_format import write_calls
from tokenglass.engine.text.calls import ToolCall, short_id
from tokenglass.engine.text.conventions import Record
from tokenglass.engine.text.message import Message
from tokenglass.engine.text.parser import ToolResult
from tokenglass.engine.text.tool_conventions import ToolConventions


def with_tool_history(messages: Sequence[Message], records: list[Record], tools: ToolConventions) -> list[Record]:
    """Add the messages' calls to their `records`, and tie each result to its call."""
    answered_calls = _match_results_to_calls(messages)
    one_call_per_turn = tools.shows_calls and not tools.shows_parallel_calls
    postponed: list[ToolCall] = []  # each gets a turn of its own, just before its result
    history = []
    for index, (message, record) in enumerate(zip(messages, records, strict=True)):
        calls = _calls_with_ids(message, index)
        if calls:
            if one_call_per_turn:
                postponed = calls[1:]
                calls = calls[:1]
            history.append(_with_calls(record, calls, tools))
        elif index in answered_calls:
            call = answered_calls[index]
            if call in postponed:
                history.append(_with_calls({"role": "assistant", "content": ""}, [call], tools))
            history.append(_as_result(record, call, tools))
        else:
            history.append(record)
    return history if tools.shows_results else _join_user_messages(history)


def _calls_with_ids(message: Message, index: int) -> list[ToolCall]:
    """The message's calls. One without an id gets one that is made from its place in the conversation."""
    return [replace(call, id=call.id or short_id((index, number))) for number, call in enumerate(message.calls)]


def _match_results_to_calls(messages: Sequence[Message]) -> dict[int, ToolCall]:
    """The call that each result answers, by the result's index: the call with its id, or else the next in order."""
    answered_calls = {}
    waiting: list[ToolCall] = []
    for index, message in enumerate(messages):
        if message.role != "tool":
            waiting = _calls_with_ids(message, index)
            continue
        result = next((part for part in message.parts if isinstance(part, ToolResult)), ToolResult(""))
        if waiting:
            call = next((call for call in waiting if call.id == result.id), waiting[0])
            waiting.remove(call)
        else:  # a result that no call asked for still needs a name and an id
            call = ToolCall(result.name, arguments="", id=result.id or short_id(index))
        answered_calls[index] = call
    return answered_calls


def _with_calls(record: Record, calls: list[ToolCall], tools: ToolConventions) -> Record:
    """An assistant's message with these calls, and with its text wherever the template can show that."""
    content = record["content"].rstrip()
    if not tools.shows_calls:
        written = write_calls(calls, tools.call_format)
        return record | {"content": f"{content}\n{written}" if content else written}

    field = tools.template.reasoning_field
    if content and field and record.get(field) and tools.refuses_reasoning_with_text:
        record = record | {field: f"{record[field]}\n{content}"}
        content = ""
    if not content or not tools.shows_text_with_calls:
        content = tools.no_content
    return record | {"content": content, "tool_calls": [tools.call_record(call) for call in calls]}


def _as_result(record: Record, call: ToolCall, tools: ToolConventions) -> Record:
    """A tool's message that names its call, or a user's message if the template has no place for results."""
    if not tools.shows_results:
        return record | {"role": "user"}
    return record | {"tool_call_id": tools.call_id(call.id), "name": call.name}


def _join_user_messages(records: list[Record]) -> list[Record]:
    """Make one message of each run of the user's, as results have become, since roles must often alternate."""
    joined: list[Record] = []
    for record in records:
        if joined and joined[-1]["role"] == record["role"] == "user":
            joined[-1] = record | {"content": f"{joined[-1]['content']}\n{record['content']}"}
        else:
            joined.append(record)
    return joined
