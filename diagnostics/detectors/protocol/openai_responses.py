"""The rules of OpenAI's Responses API."""

from dataclasses import dataclass, field
from typing import Any

from tokenglass.diagnostics.detectors.protocol.frames import Frame
from tokenglass.diagnostics.detectors.protocol.review import CHOKES, ENDS_EARLY, Review, shown
from tokenglass.engine.remote.apis.api import Record, records_in
from tokenglass.engine.remote.secret import MASK
from tokenglass.engine.text.literals import member

_STATUSES = ("completed", "incomplete", "failed", "in_progress", "queued", "cancelled")
_LAST_EVENTS = ("completed", "incomplete", "failed")
_ITEM_EVENTS = ("output_item.", "content_part.", "output_text.", "function_call_arguments.", "reasoning_", "refusal.")
_HELPER_FAILS = "The official client's `responses.stream()` fails on it. One that takes the events singly may work."
_TWO_REPLIES = "A client shows one reply as it streams, and keeps another."


@dataclass
class _Item:
    """An item of the output, as its events have built it."""

    record: Record  # as it was added
    parts: int = 0  # of its content
    deltas: list[str] = field(default_factory=list)  # of its text or its arguments
    is_done: bool = False


def check_whole(review: Review) -> None:
    (frame,) = review.frames
    _check_response(review, frame, frame.record)


def _check_response(review: Review, frame: Frame, response: Record) -> None:
    if response.get("status") is None:
        review.flag_no_end(frame, "status")
    else:
        review.expect_one_of(frame, "status", response["status"], _STATUSES)
    review.expect(frame, "output", response.get("output"), list, optional=frame.number > 0)
    items = records_in(response.get("output"))
    for item in items:
        if item.get("type") == "message":
            review.expect(frame, "output[].content", item.get("content"), list)
    calls = [item for item in items if item.get("type") == "function_call"]
    for call in calls:
        review.expect(frame, "output[].arguments", call.get("arguments"), str)
    review.check_call_ids("call_id", [(frame, call.get("call_id")) for call in calls])

    usage: Any = response.get("usage")
    if review.expect(frame, "usage", usage, dict, tolerated=True):
        prompt = ("usage.input_tokens", usage.get("input_tokens"))
        review.check_counts(frame, prompt, ("usage.output_tokens", usage.get("output_tokens")))
        reasoning_tokens = member(usage, "output_tokens_details", "reasoning_tokens")
        review.check_total(frame, usage, ("input_tokens", "output_tokens"), reasoning_tokens)


def check_stream(review: Review) -> None:
    events = [frame for frame in review.frames if frame.record]
    if not events:
        return
    if _kind(events[0]) != "created":
        review.flag(events[0], "response.created", "is not the first event", _HELPER_FAILS)
    _check_sequence_numbers(review, events)
    items: dict[int, _Item] = {}
    last = None
    for frame in events:
        if last:
            review.flag(frame, last.record["type"], "is not the last event", ENDS_EARLY)
        elif _kind(frame) in _LAST_EVENTS:
            last = frame
        elif _kind(frame).startswith(_ITEM_EVENTS):
            _take_item_event(review, frame, items)
    if last:
        _check_last_event(review, last, events[0], items)
    elif review.complete:
        review.flag_no_end(events[-1], "response.completed")


def _kind(frame: Frame) -> str:
    return str(frame.record.get("type")).removeprefix("response.")


def _check_sequence_numbers(review: Review, events: list[Frame]) -> None:
    previous = -1
    for frame in events:
        review.expect(frame, "type", frame.record.get("type"), str)
        number = frame.record.get("sequence_number")
        if isinstance(number, int):
            if number <= previous:
                effect = "A client that resumes or orders the events by it gets them wrong."
                review.flag(frame, "sequence_number", f"is {number}, after {previous}", effect, tolerated=True)
            previous = number


def _take_item_event(review: Review, frame: Frame, items: dict[int, _Item]) -> None:
    record = frame.record
    kind = _kind(frame)
    index = record.get("output_index")
    if not isinstance(index, int):
        review.flag_missing(frame, "output_index", _HELPER_FAILS)
        return
    if kind == "output_item.added":
        if index in items:
            review.flag(frame, "output_index", f"is {index} for two items", _HELPER_FAILS)
        if review.expect(frame, "item", record.get("item"), dict):
            items[index] = _Item(record["item"])
        return
    item = items.get(index)
    if item is None:
        if kind != "output_item.done":  # which holds the whole item
            review.flag(frame, "response.output_item.added", f"did not come before item {index}", _HELPER_FAILS)
        return

    if item.record.get("id") and record.get("item_id") not in (None, item.record["id"]):
        predicate = f"is {shown(record['item_id'])}, in an event for the item {shown(item.record['id'])}"
        review.flag(frame, "item_id", predicate, "A client that finds an item by its id fails.")
    if kind == "content_part.added":
        item.parts += 1
    elif kind == "output_text.delta":
        _check_part(review, frame, item)
        _take_delta(review, frame, item, "message")
    elif kind == "function_call_arguments.delta":
        _take_delta(review, frame, item, "function_call")
    elif kind == "output_text.done":
        _check_part(review, frame, item)
        if item.parts == 1:
            _check_adds_up(review, frame, "text", item, record.get("text"))
    elif kind == "function_call_arguments.done":
        _check_adds_up(review, frame, "arguments", item, record.get("arguments"))
    elif kind == "output_item.done" and review.expect(frame, "item", record.get("item"), dict):
        item.is_done = True
        _check_same_item(review, frame, item, record["item"])


def _check_part(review: Review, frame: Frame, item: _Item) -> None:
    index = frame.record.get("content_index")
    if not isinstance(index, int):
        review.flag_missing(frame, "content_index", _HELPER_FAILS)
    elif index >= item.parts + len(records_in(item.record.get("content"))):
        review.flag(frame, "response.content_part.added", f"did not come before part {index}", _HELPER_FAILS)


def _take_delta(review: Review, frame: Frame, item: _Item, item_type: str) -> None:
    if item.record.get("type") != item_type:
        predicate = f"is that of a {shown(item.record.get('type'))} item, in an event for a {item_type}"
        review.flag(frame, "output_index", predicate, _HELPER_FAILS)
    elif review.expect(frame, "delta", frame.record.get("delta"), str):
        item.deltas.append(frame.record["delta"])


def _check_same_item(review: Review, frame: Frame, item: _Item, final: Record) -> None:
    for key in ("type", "id", "call_id"):
        before = item.record.get(key)
        if before and final.get(key) not in (None, before):
            review.flag(frame, f"item.{key}", f"changes from {shown(before)} to {shown(final[key])}", _HELPER_FAILS)
    _check_adds_up(review, frame, "item", item, _text_of(final))


def _text_of(item: Record) -> Any:
    """A call's arguments, or a message's text."""
    if item.get("type") == "function_call":
        return item.get("arguments")
    parts = [part for part in records_in(item.get("content")) if part.get("type") == "output_text"]
    return "".join(str(part.get("text")) for part in parts)


def _check_adds_up(review: Review, frame: Frame, field: str, item: _Item, whole: Any) -> None:
    streamed = "".join(item.deltas)
    if not isinstance(whole, str) or MASK in whole:  # the deltas may spell a key that was taken out of the whole
        return
    if item.deltas and whole.strip() != streamed.strip():
        review.flag(frame, field, f"has {shown(whole)}, and its deltas add up to {shown(streamed)}", _TWO_REPLIES)


def _check_last_event(review: Review, frame: Frame, first: Frame, items: dict[int, _Item]) -> None:
    response: Any = frame.record.get("response")
    if not review.expect(frame, "response", response, dict):
        return
    first_id = member(first.record, "response", "id")
    if first_id and response.get("id") != first_id:
        review.flag(frame, "response.id", f"changes from {shown(first_id)} to {shown(response.get('id'))}", CHOKES)
    _check_response(review, frame, response)
    if response.get("status") in ("in_progress", "queued"):
        review.flag(frame, "status", f"is {shown(response['status'])} in the last event", "A client goes on waiting.")
    if _kind(frame) != "completed" or "output_index" in review.violations:  # the items are then not to be trusted
        return

    output = records_in(response.get("output"))
    for index, item in items.items():
        if not item.is_done:
            effect = "A client that takes its items from that event never gets this one."
            review.flag(frame, "response.output_item.done", f"never came for item {index}", effect)
    if response.get("output") is None:  # the official client then takes the items of the events
        return
    for item_type in ("message", "function_call"):
        streamed = [item for item in items.values() if item.record.get("type") == item_type]
        finals = [final for final in output if final.get("type") == item_type]
        if len(finals) < len(streamed) and any(item.deltas for item in streamed):
            review.flag(frame, "output", f"lacks a {item_type} item that was streamed", _TWO_REPLIES)
        elif len(finals) == len(streamed):
            for item, final in zip(streamed, finals, strict=True):
                _check_adds_up(review, frame, "output", item, _text_of(final))
