"""The rules of OpenAI's chat completions and completions."""

from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from tokenglass.diagnostics.detectors.protocol.frames import END_MARK, Frame
from tokenglass.diagnostics.detectors.protocol.review import (
    CHOKES,
    ENDLESS,
    ENDS_EARLY,
    FORBIDDEN,
    MISREADS,
    UNCOUNTED,
    Review,
    shown,
)
from tokenglass.engine.remote.apis.api import Record, records_in
from tokenglass.engine.remote.apis.openai_chat import OPENAI_CHAT
from tokenglass.engine.text.calls import ToolCall
from tokenglass.engine.text.literals import member

_CALLS_DUE = ("tool_calls", "function_call")
_FINISH_REASONS = ("stop", "length", "content_filter", *_CALLS_DUE)
_TEXT_FIELDS = ("content", "reasoning_content", "reasoning", "refusal")

_LEAST_GROWING_CHUNKS = 4  # that each hold all of the one before, for a stream to be called cumulative
_LEAST_REPEATED_ARGUMENTS = 2  # characters
_LEAST_REPEATED_CHUNKS = 4  # that one later chunk holds again


@dataclass
class _Call:
    frame: Frame  # that opened it
    id: Any
    name: Any
    arguments: list[tuple[Frame, str]] = field(default_factory=list)


@dataclass
class _Choice:
    """One of the replies in a stream, as far as it has come."""

    texts: list[tuple[Frame, str]] = field(default_factory=list)
    calls: dict[Any, _Call] = field(default_factory=dict)  # by index
    finish_reason: Any = None
    has_role: bool = False


def check_whole(review: Review) -> None:
    (frame,) = review.frames
    record = frame.record
    _check_object(review, frame, "chat.completion")
    if not review.expect(frame, "choices", record.get("choices"), list):
        return
    if not record["choices"]:
        review.flag(frame, "choices", "is empty", CHOKES)
    for position, choice in enumerate(records_in(record["choices"])):
        if review.api is OPENAI_CHAT:
            _check_message(review, frame, choice.get("message"))
        else:
            review.expect(frame, "choices[].text", choice.get("text"), str)
        if choice.get("finish_reason"):
            _check_finish_reason(review, frame, choice["finish_reason"], is_first_choice=position == 0)
        else:
            review.flag_missing(frame, "finish_reason", ENDLESS)
    if review.expect(frame, "usage", record.get("usage"), dict, optional=True):
        _check_usage(review, frame)


def _check_message(review: Review, frame: Frame, message: Any) -> None:
    if not review.expect(frame, "choices[].message", message, dict):
        return
    _check_texts_and_role(review, frame, "message", message)
    calls = records_in(message.get("tool_calls"))
    for call in calls:
        review.expect(frame, "tool_calls[].type", call.get("type"), str, tolerated=True)
        review.expect(frame, "tool_calls[].function.name", member(call, "function", "name"), str, optional=True)
        if call.get("type") != "custom":
            review.expect(frame, "tool_calls[].function.arguments", member(call, "function", "arguments"), str)
    review.check_call_ids("tool_calls[].id", [(frame, call.get("id")) for call in calls])


def _check_texts_and_role(review: Review, frame: Frame, place: str, message: Record) -> None:
    review.expect(frame, f"{place}.content", message.get("content"), str, optional=True)
    review.expect(frame, f"{place}.tool_calls", message.get("tool_calls"), list, optional=True)
    if message.get("role"):
        review.expect_one_of(frame, f"{place}.role", message["role"], ["assistant"])


def check_stream(review: Review) -> None:
    choices: dict[Any, _Choice] = {}
    chunks = [frame for frame in review.frames if frame.record]
    for frame in chunks:
        _check_object(review, frame, "chat.completion.chunk")
        review.expect(frame, "choices", frame.record.get("choices"), list, tolerated="object" not in frame.record)
        for record in records_in(frame.record.get("choices")):
            index = _choice_index(review, frame, record, known=len(choices))
            _take_choice(review, frame, record, choices.setdefault(index, _Choice()), is_first_choice=index == 0)
    _check_one_id(review, chunks)
    for choice in choices.values():
        review.check_call_ids("tool_calls[].id", [(call.frame, call.id) for call in choice.calls.values()])
        _check_add_up(review, "delta.content" if review.api is OPENAI_CHAT else "choices[].text", choice.texts)
        for call in choice.calls.values():
            _check_arguments_add_up(review, call)
    wrong_index = review.violations.get("choices[].index")
    if review.complete and choices and (wrong_index is None or wrong_index.tolerated):
        _check_end(review, chunks, choices)


def _check_object(review: Review, frame: Frame, chat_object: str) -> None:
    """Azure opens a stream with a chunk that has no choice, and an empty `object` and `id`."""
    value = frame.record.get("object")
    if value is None:
        review.flag_missing(frame, "object", FORBIDDEN, tolerated=True)
    elif frame.record.get("choices"):
        review.expect_one_of(frame, "object", value, [chat_object if review.api is OPENAI_CHAT else "text_completion"])


def _check_one_id(review: Review, chunks: list[Frame]) -> None:
    named = [frame for frame in chunks if frame.record.get("id")]
    for frame in named:
        if frame.record["id"] != named[0].record["id"]:
            predicate = f"changes from {shown(named[0].record['id'])} to {shown(frame.record['id'])}"
            review.flag(frame, "id", predicate, "A client that groups chunks by their id takes them for two replies.")
            return


def _choice_index(review: Review, frame: Frame, choice: Record, known: int) -> int:
    index = choice.get("index")
    if not review.expect(frame, "choices[].index", index, int, tolerated="object" not in frame.record):
        return 0
    assert isinstance(index, int)
    asked = review.api.choice_count(review.request) if review.request is not None else None
    if index < 0 or (asked and index >= asked):
        review.flag(frame, "choices[].index", f"is {index}, and no such choice was asked for", CHOKES)
    elif index > 0 and known == 0 and review.api is OPENAI_CHAT:
        review.flag(frame, "choices[].index", f"is {index} before choice 0 has begun", CHOKES)
    return index


def _take_choice(review: Review, frame: Frame, record: Record, choice: _Choice, *, is_first_choice: bool) -> None:
    delta = {"content": record.get("text")}
    if review.api is OPENAI_CHAT:
        has_delta = review.expect(
            frame, "choices[].delta", record.get("delta"), dict, tolerated="object" not in frame.record
        )
        delta = record["delta"] if has_delta else {}
    _check_texts_and_role(review, frame, "delta", delta)
    if delta.get("role"):
        choice.has_role = True

    if choice.finish_reason and any(delta.get(name) for name in (*_TEXT_FIELDS, "tool_calls")):
        review.flag(frame, "finish_reason", "came before the end of the reply", ENDS_EARLY)
    if isinstance(delta.get("content"), str) and delta["content"]:
        choice.texts.append((frame, str(delta["content"])))
    for piece in records_in(delta.get("tool_calls")):
        _take_call_piece(review, frame, piece, choice.calls)

    reason = record.get("finish_reason")
    if reason and choice.finish_reason not in (None, reason):
        predicate = f"is {shown(reason)}, after it was {shown(choice.finish_reason)}"
        review.flag(frame, "finish_reason", predicate, "Clients differ in which of the two they go by.")
    elif reason:
        choice.finish_reason = reason
        _check_finish_reason(review, frame, reason, is_first_choice=is_first_choice)


def _take_call_piece(review: Review, frame: Frame, piece: Record, calls: dict[Any, _Call]) -> None:
    """The official client finds a call by its index alone, and joins the strings of all pieces with that index."""
    call_id = piece.get("id")
    name = member(piece, "function", "name")
    arguments = member(piece, "function", "arguments")
    review.expect(frame, "tool_calls[].function.arguments", arguments, str, optional=True)
    index = piece.get("index")
    if not review.expect(frame, "tool_calls[].index", index, int):
        return
    opens_the_call = index not in calls
    if opens_the_call:
        if index != len(calls):
            review.flag(frame, "tool_calls[].index", f"is {index}, where the next call's is {len(calls)}", CHOKES)
        review.expect(frame, "tool_calls[].type", piece.get("type"), str, tolerated=True)
        calls[index] = _Call(frame, call_id, name)
    call = calls[index]
    if arguments and isinstance(arguments, str):
        call.arguments.append((frame, arguments))
    if opens_the_call:
        return

    if call_id and call.id and call_id != call.id and name:
        predicate = f"is {index} for two calls, {shown(call.id)} and {shown(call_id)}"
        review.flag(frame, "tool_calls[].index", predicate, "The official client joins them into one broken call.")
    elif call_id and call.id:
        review.flag(frame, "tool_calls[].id", "comes again in a later piece of its call", _joined_twice("id"))
    elif name and name == call.name:
        review.flag(frame, "tool_calls[].function.name", "comes again in a later piece", _joined_twice("name"))
    call.id = call.id or call_id
    call.name = call.name or name


def _joined_twice(what: str) -> str:
    return f"The official client joins the pieces, and so gets a wrong {what}."


def _check_arguments_add_up(review: Review, call: _Call) -> None:
    """The pieces of sound arguments never begin again with all that came before."""
    so_far = ""
    for frame, piece in call.arguments:
        comes_again = len(so_far) >= _LEAST_REPEATED_ARGUMENTS and piece.startswith(so_far)
        if comes_again and ToolCall("", "".join(text for _, text in call.arguments)).values is None:
            review.flag(
                frame, "tool_calls[].function.arguments", "holds the earlier pieces again", _joined_twice("call")
            )
        so_far += piece


def _check_add_up(review: Review, field: str, texts: list[tuple[Frame, str]]) -> None:
    """A chunk must bring only what is new."""
    pieces = [text for _, text in texts]
    if len(pieces) >= _LEAST_GROWING_CHUNKS and len(set(pieces[-1])) > 1:
        grows = all(later.startswith(earlier) for earlier, later in pairwise(pieces))
        if grows and len(set(pieces)) >= _LEAST_GROWING_CHUNKS:
            review.flag(texts[1][0], field, "holds all of the reply so far, and not only what is new", MISREADS)
    if len(pieces) > _LEAST_REPEATED_CHUNKS and pieces[-1].strip() == "".join(pieces[:-1]).strip() != "":
        review.flag(texts[-1][0], field, "holds the whole reply again in the last chunk", MISREADS)


def _check_finish_reason(review: Review, frame: Frame, reason: Any, *, is_first_choice: bool) -> None:
    """The reader reads only the first choice, so only that one's reason can be tested."""
    review.expect_one_of(frame, "finish_reason", reason, _FINISH_REASONS)
    if is_first_choice and reason == "stop":
        review.check_natural_end(frame, "finish_reason", reason)
    elif is_first_choice and reason == "length":
        review.check_cut_end(frame, "finish_reason", reason)
    elif is_first_choice and reason in _CALLS_DUE:
        review.check_end_with_calls(frame, "finish_reason", reason)


def _check_end(review: Review, chunks: list[Frame], choices: dict[Any, _Choice]) -> None:
    with_choices = [frame for frame in chunks if frame.record.get("choices")]
    is_finished = all(choice.finish_reason for choice in choices.values())
    if not is_finished:
        review.flag_no_end(with_choices[-1], "finish_reason")

    first = with_choices[0]
    if review.api is OPENAI_CHAT and first.record.get("id") and not any(choice.has_role for choice in choices.values()):
        effect = "The official clients build a message without a role, or fail."
        review.flag(first, "delta.role", "never came", effect)

    end_mark = next((frame for frame in review.frames if frame.is_end_mark), None)
    if end_mark is None and is_finished:
        review.flag(chunks[-1], END_MARK, "never came", "A client that waits for it takes the stream for cut.")
    elif end_mark and chunks[-1].number > end_mark.number:
        review.flag(chunks[-1], END_MARK, "came before the last chunk", "The official client never reads the rest.")

    with_usage = [frame for frame in chunks if isinstance(frame.record.get("usage"), dict)]
    is_asked_for = member(review.request, "stream_options", "include_usage")
    if with_usage and (is_asked_for or review.request is None):
        _check_usage(review, with_usage[-1])
    elif is_asked_for and is_finished:
        review.flag(chunks[-1], "usage", "never came, though the request has stream_options.include_usage", UNCOUNTED)


def _check_usage(review: Review, frame: Frame) -> None:
    usage = frame.record["usage"]
    prompt = ("usage.prompt_tokens", usage.get("prompt_tokens"))
    review.check_counts(frame, prompt, ("usage.completion_tokens", usage.get("completion_tokens")))
    reasoning_tokens = member(usage, "completion_tokens_details", "reasoning_tokens")
    review.check_total(frame, usage, ("prompt_tokens", "completion_tokens"), reasoning_tokens)
