"""Where the violations in one response are collected, and the rules that several APIs share."""

import json
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tokenglass.configs import one_line
from tokenglass.diagnostics.detectors.protocol.frames import Frame
from tokenglass.diagnostics.detectors.reply.truncation import least_tokens_in
from tokenglass.engine import Reply
from tokenglass.engine.remote.apis.api import Api, Record, text_of
from tokenglass.engine.remote.assembler import reasoning_and_content
from tokenglass.engine.text.literals import is_too_deep
from tokenglass.engine.text.parser import split
from tokenglass.engine.text.requests import asked_for

CHOKES = "The official client fails on it."
MISREADS = "The official client takes it for another reply than the one that was meant."
FORBIDDEN = "The API's specification forbids it, and a strict client fails on it."
ENDS_EARLY = "A client stops there, and loses the rest."
UNCOUNTED = "A client that budgets its context by these counts overruns it."
ENDLESS = "A client cannot tell a whole reply from one that was cut."

_TYPE_NAMES = {str: "a string", int: "a whole number", list: "a list", dict: "an object", bool: "true or false"}
_SEVERAL_TOKENS = 5
_VALUE_CHARACTERS = 60
_LEAST_TELLING_LIMIT = 16  # tokens; a title or a label often ends by itself at a smaller one
_ENDS_MID_PHRASE = re.compile(r"(?:,|\b(?:the|an?|of|and|or|to|with|from|by|that|which))\Z")
_ENDS_A_SENTENCE = re.compile(r"[^\W\d]{2}[.!?。]\Z")
_ROUND_LIMITS = (4, 5)  # a limit that someone chose is a multiple of one of these
_CONTEXT_STEP = 256  # tokens; a context is a multiple of this
_CONTEXT_SLACK = 4
_ENDS_MID_SENTENCE = re.compile(r"\w\Z")


@dataclass
class Violation:
    field: str
    problem: str  # a sentence without its full stop
    effect: str  # what a client makes of it
    frame: Frame
    tolerated: bool  # clients are known to work all the same


def shown(value: Any) -> str:
    """A JSON value, short enough for a sentence."""
    if is_too_deep(value):
        return "a deeply nested value"
    return one_line(json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace").decode(), _VALUE_CHARACTERS)


def is_count(value: Any) -> bool:
    return type(value) is int and value >= 0


class Review:
    """One response under review. `request` is its body, if that is known, and `reply` is what the reader made of it.

    `complete` says that the server ended the response itself, so that whatever it lacks was never sent. `abridged` says
    that someone has taken fields out of it, so that a missing one proves nothing.
    """

    def __init__(
        self, api: Api, request: Record | None, reply: Reply, frames: list[Frame], *, complete: bool, abridged: bool
    ) -> None:
        self.api = api
        self.request = request
        self.reply = reply
        self.frames = frames
        self.complete = complete
        self._abridged = abridged
        self.violations: dict[str, Violation] = {}  # the first for each field

    @cached_property
    def written(self) -> str:
        """The content that the model wrote. A server may first send back the prompt, or the start that it was given."""
        _, content = reasoning_and_content(self.reply.tokens, self.reply.done)
        request = self.request or {}
        messages = self.api.messages(request)
        if not messages or not (request.get("echo") or messages[-1].get("role") == "assistant"):
            return content
        given = text_of(messages[-1].get("content"))
        return content.removeprefix(given if content.startswith(given) else given.strip())

    def flag(self, frame: Frame, field: str, predicate: str, effect: str, *, tolerated: bool = False) -> None:
        """Note a violation. `predicate` goes on from the field's name to make a sentence."""
        earlier = self.violations.get(field)
        if earlier is None or (earlier.tolerated and not tolerated):
            self.violations[field] = Violation(field, f"`{field}` {predicate}", effect, frame, tolerated)

    def flag_missing(self, frame: Frame, field: str, effect: str, *, tolerated: bool = False) -> None:
        if not self._abridged:
            self.flag(frame, field, "is missing", effect, tolerated=tolerated)

    def expect(
        self, frame: Frame, field: str, value: Any, wanted: type, *, optional: bool = False, tolerated: bool = False
    ) -> bool:
        """Whether a value has the type that it must have. `tolerated` applies only to a value that is missing."""
        if type(value) is wanted:
            return True
        if value is not None:
            self.flag(frame, field, f"is {shown(value)}, and must be {_TYPE_NAMES[wanted]}", FORBIDDEN)
        elif not optional:
            self.flag_missing(frame, field, FORBIDDEN, tolerated=tolerated)
        return False

    def expect_one_of(self, frame: Frame, field: str, value: Any, allowed: Collection[str]) -> None:
        if not isinstance(value, str) or value not in allowed:
            self.flag(frame, field, f"is {shown(value)}, and must be {' or '.join(allowed)}", FORBIDDEN)

    def check_call_ids(self, field: str, ids: Iterable[tuple[Frame, Any]]) -> None:
        """Each call needs an id of its own, by which its result is sent back."""
        effect = "A client cannot say which call a result answers."
        seen = set()
        for frame, call_id in ids:
            if call_id in (None, ""):
                self.flag_missing(frame, field, effect)
            elif self.expect(frame, field, call_id, str):
                if call_id in seen:
                    self.flag(frame, field, f"is {shown(call_id)} for two calls", effect)
                seen.add(call_id)

    def check_counts(self, frame: Frame, prompt: tuple[str, Any], reply: tuple[str, Any]) -> None:
        """The counts of tokens, each with its field. No prompt has none, and nor has a reply that says anything."""
        says_anything = bool(self.reply.text.strip() or self.reply.calls)
        for (field, count), must_count in ((prompt, True), (reply, says_anything)):
            if not self.expect(frame, field, count, int):
                return
            if count < 0 or (count == 0 and must_count):
                self.flag(frame, field, f"is {count}, which cannot be the count", UNCOUNTED)
                return
        reply_field, reply_count = reply
        if reply_count == 1 and min(len(self.reply.tokens), least_tokens_in(self.written)) >= _SEVERAL_TOKENS:
            self.flag(frame, reply_field, "is 1, for a reply of many chunks and words", UNCOUNTED)
        cached = self.reply.cached_tokens or 0
        if cached > (self.reply.prompt_tokens or cached):
            predicate = f"is {cached:,}, of a prompt of {self.reply.prompt_tokens:,} tokens"
            self.flag(frame, "cached_tokens", predicate, UNCOUNTED)

    def check_total(self, frame: Frame, usage: Record, parts: tuple[str, str], reasoning_tokens: Any) -> None:
        """Some servers count reasoning in the total alone."""
        counts = [usage.get(part, 0) for part in parts]
        total = usage.get("total_tokens")
        if not all(map(is_count, [*counts, total])):
            return
        apart = reasoning_tokens if is_count(reasoning_tokens) else 0
        if total not in (sum(counts), sum(counts) + apart):
            self.flag(frame, "usage.total_tokens", f"is {total}, and its parts add up to {sum(counts)}", UNCOUNTED)

    def flag_no_end(self, frame: Frame, field: str) -> None:
        self.flag(frame, field, "never came, though the server ended the response itself", ENDLESS)

    def check_natural_end(self, frame: Frame, field: str, reason: str) -> None:
        """Test a reason which says that the model ended its turn with no call."""
        if self.reply.calls and self._must_report_calls:
            effect = "An agent reads it to know that a tool must run, so it stops here."
            self.flag(frame, field, f"is {shown(reason)}, though the reply calls a tool", effect)
        elif self._is_cut_at_its_limit:
            tokens = self.reply.completion_tokens
            predicate = f"is {shown(reason)}, though the reply breaks off at its limit of {tokens:,} tokens"
            self.flag(frame, field, predicate, "A client takes a reply that was cut for a whole one.")

    def check_cut_end(self, frame: Frame, field: str, reason: str) -> None:
        """Test a reason which says that a limit cut the reply.

        A server may have a limit of its own, and its context is another. Both are round numbers.
        """
        tokens = self.reply.completion_tokens
        if not tokens or not self.reply.prompt_tokens or self.request is None:
            return
        limit = self.api.limit(self.request)
        is_near_the_limit = limit is not None and tokens > limit // 2
        is_round = any(tokens % step == 0 for step in _ROUND_LIMITS)
        room = -(self.reply.prompt_tokens + tokens - _CONTEXT_SLACK) % _CONTEXT_STEP
        may_fill_a_context = room <= 2 * _CONTEXT_SLACK or self.reply.finish_reason == "context"
        answer = split(self.reply.parts).answer.strip()
        is_whole = self.reply.calls[-1].closed if self.reply.calls else _ENDS_A_SENTENCE.search(answer)
        if is_whole and not (is_near_the_limit or is_round or may_fill_a_context):
            predicate = f"is {shown(reason)}, though the reply is whole after {tokens:,} tokens and no limit is near"
            self.flag(
                frame, field, predicate, "A client takes a whole reply for a cut one, and fails or asks for more."
            )

    def check_end_with_calls(self, frame: Frame, field: str, reason: str) -> None:
        """Test a reason which says that a tool is to be run."""
        if not self.reply.calls:
            self.flag(frame, field, f"is {shown(reason)}, and no call came", "An agent waits for a call to run.")

    @property
    def _must_report_calls(self) -> bool:
        if self.api.reports_calls == "unless forced":
            return self.request is not None and asked_for(self.request).get("tool_choice", "auto") in ("auto", "none")
        return self.api.reports_calls == "always"

    @property
    def _is_cut_at_its_limit(self) -> bool:
        """A reply can also end by itself on its last token. So its text must break off too."""
        tokens = self.reply.completion_tokens
        if not tokens or self.request is None or tokens != self.api.limit(self.request) or self.reply.calls:
            return False
        reasoning, answer, _ = split(self.reply.parts)
        text = answer.strip() or reasoning.strip()
        ending = _ENDS_MID_SENTENCE if tokens >= _LEAST_TELLING_LIMIT else _ENDS_MID_PHRASE
        return bool(ending.search(text) or text.endswith(","))
