"""The rules of Anthropic's Messages API."""

from dataclasses import dataclass, field
from typing import Any

from tokenglass.diagnostics.detectors.protocol.frames import Frame
from tokenglass.diagnostics.detectors.protocol.review import (
    CHOKES,
    ENDS_EARLY,
    FORBIDDEN,
    UNCOUNTED,
    Review,
    is_count,
    shown,
)
from tokenglass.engine.remote.apis.api import Record, records_in
from tokenglass.engine.text.literals import member

_STOP_REASONS = (
    "end_turn",
    "max_tokens",
    "stop_sequence",
    "tool_use",
    "pause_turn",
    "refusal",
    "model_context_window_exceeded",
)
# For each type of delta: the field with its text, and the ending of the type of the block that takes it.
_DELTAS = {
    "text_delta": ("text", "text"),
    "thinking_delta": ("thinking", "thinking"),
    "input_json_delta": ("partial_json", "tool_use"),
}
_DROPS = "The official client drops it without a word."


@dataclass
class _Stream:
    """A message, as far as its events have come."""

    blocks: list[tuple[Frame, Record]] = field(default_factory=list)  # each as it started
    open_blocks: set[int] = field(default_factory=set)
    usage: Record = field(default_factory=dict)
    ending: Frame | None = None  # the event with the stop reason
    has_stopped: bool = False


def check_whole(review: Review) -> None:
    (frame,) = review.frames
    message = frame.record
    review.expect(frame, "content", message.get("content"), list)
    blocks = records_in(message.get("content"))
    for block in blocks:
        if block.get("type") == "text":
            review.expect(frame, "content[].text", block.get("text"), str)
        elif block.get("type") == "tool_use":
            review.expect(frame, "content[].input", block.get("input"), dict)
    _check_call_ids(review, [(frame, block) for block in blocks])
    _check_stop_reason(review, frame, message.get("stop_reason"))
    if isinstance(message.get("usage"), dict):
        _check_usage(review, frame, message["usage"])
    else:
        review.flag_missing(frame, "usage", UNCOUNTED)


def check_stream(review: Review) -> None:
    events = [frame for frame in review.frames if frame.record and frame.record.get("type") != "ping"]
    if not events:
        return
    if events[0].record.get("type") != "message_start":
        review.flag(events[0], "message_start", "is not the first event", CHOKES)
    stream = _Stream()
    for frame in events:
        if not frame.event:
            review.flag_missing(frame, "event", "The official client drops data that has no `event:` line before it.")
        if stream.has_stopped:
            review.flag(frame, "message_stop", "is not the last event", ENDS_EARLY)
        _take_event(review, frame, stream, is_first=frame is events[0])
    _check_call_ids(review, stream.blocks)
    if review.complete or stream.has_stopped:
        _check_end(review, events[-1], stream)


def _take_event(review: Review, frame: Frame, stream: _Stream, *, is_first: bool) -> None:
    record = frame.record
    match record.get("type"):
        case "message_start":
            if not is_first:
                review.flag(frame, "message_start", "comes twice", "A client may begin the reply again.")
            review.expect(frame, "message.content", member(record, "message", "content"), list)
            _take_usage(review, frame, "message.usage", member(record, "message", "usage"), stream)
        case "content_block_start":
            _start_block(review, frame, stream)
        case "content_block_delta":
            _check_delta(review, frame, _block_of(review, frame, stream))
        case "content_block_stop":
            if _block_of(review, frame, stream) is not None:
                stream.open_blocks.discard(record["index"])
        case "message_delta":
            stream.ending = frame
            _take_usage(review, frame, "usage", record.get("usage"), stream)
        case "message_stop":
            stream.has_stopped = True
        case _:
            review.expect(frame, "type", record.get("type"), str)


def _take_usage(review: Review, frame: Frame, field: str, usage: Any, stream: _Stream) -> None:
    if isinstance(usage, dict):
        stream.usage |= {name: count for name, count in usage.items() if count is not None}
    else:
        review.flag_missing(frame, field, CHOKES)


def _start_block(review: Review, frame: Frame, stream: _Stream) -> None:
    """The official client puts each block after the last, whatever its index, and then finds it by that index."""
    index = frame.record.get("index")
    block: Any = frame.record.get("content_block")
    if index != len(stream.blocks):
        review.flag(frame, "index", f"is {shown(index)}, where the next block's is {len(stream.blocks)}", CHOKES)
    if not review.expect(frame, "content_block", block, dict):
        block = {}
    if block.get("type") in ("text", "thinking"):
        review.expect(frame, f"content_block.{block['type']}", block.get(block["type"]), str)
    stream.open_blocks.add(len(stream.blocks))
    stream.blocks.append((frame, block))


def _block_of(review: Review, frame: Frame, stream: _Stream) -> Record | None:
    """The block that an event is for, if that has started."""
    index: Any = frame.record.get("index")
    if not is_count(index) or index >= len(stream.blocks):
        review.flag(frame, "index", f"is {shown(index)}, and no content_block_start came for that block", CHOKES)
        return None
    if index not in stream.open_blocks:
        effect = "A client has already handed the block on."
        review.flag(frame, "content_block_stop", f"came before the end of block {index}", effect)
    _, block = stream.blocks[index]
    return dict(block)


def _check_delta(review: Review, frame: Frame, block: Record | None) -> None:
    delta: Any = frame.record.get("delta")
    if not review.expect(frame, "delta", delta, dict) or not review.expect(frame, "delta.type", delta.get("type"), str):
        return
    if block is None or delta["type"] not in _DELTAS:
        return
    text_field, block_type = _DELTAS[delta["type"]]
    review.expect(frame, f"delta.{text_field}", delta.get(text_field), str)
    if not str(block.get("type")).endswith(block_type):
        review.flag(frame, "delta.type", f"is {delta['type']}, in a block of type {shown(block.get('type'))}", _DROPS)


def _check_end(review: Review, last: Frame, stream: _Stream) -> None:
    if stream.ending is None:
        review.flag_no_end(last, "stop_reason")
        return
    _check_stop_reason(review, stream.ending, member(stream.ending.record, "delta", "stop_reason"))
    if stream.usage:
        _check_usage(review, stream.ending, stream.usage)
    if stream.open_blocks:
        effect = "A client hands a block on only when it stops."
        review.flag(last, "content_block_stop", f"never came for block {min(stream.open_blocks)}", effect)
    if not stream.has_stopped:
        review.flag_no_end(last, "message_stop")


def _check_call_ids(review: Review, blocks: list[tuple[Frame, Record]]) -> None:
    ids = [(frame, block.get("id")) for frame, block in blocks if block.get("type") == "tool_use"]
    review.check_call_ids("tool_use.id", ids)


def _check_stop_reason(review: Review, frame: Frame, reason: Any) -> None:
    if not reason:
        review.flag_no_end(frame, "stop_reason")
        return
    review.expect_one_of(frame, "stop_reason", reason, _STOP_REASONS)
    if reason == "stop_sequence" and review.request is not None and not review.api.stop_strings(review.request):
        review.flag(frame, "stop_reason", f"is {shown(reason)}, and the request has none", FORBIDDEN)
    elif reason == "end_turn":
        review.check_natural_end(frame, "stop_reason", reason)
    elif reason == "max_tokens":
        review.check_cut_end(frame, "stop_reason", reason)
    elif reason == "tool_use":
        review.check_end_with_calls(frame, "stop_reason", reason)


def _check_usage(review: Review, frame: Frame, usage: Record) -> None:
    """This API counts the cached tokens apart, so the rest of a prompt can be none."""
    prompt_tokens = usage.get("input_tokens")
    if prompt_tokens == 0:
        prompt_tokens = usage.get("cache_read_input_tokens") or usage.get("cache_creation_input_tokens") or 0
    prompt = ("usage.input_tokens", prompt_tokens)
    review.check_counts(frame, prompt, ("usage.output_tokens", usage.get("output_tokens")))
