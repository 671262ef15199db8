"""What a server has refused, and the request that it may take instead."""

import re

from tokenglass.engine.remote.apis.api import Record
from tokenglass.engine.remote.errors import INSIDE_A_REPLY, Refused, TooLong, is_client_error

_STATUSES_ABOUT_FIELDS = (INSIDE_A_REPLY, 400, 422, 500, 501)
# These fields are required, and are left out only if an error both names them and calls them unsupported.
_STANDARD_SAMPLERS = ("temperature", "top_p", "presence_penalty", "frequency_penalty")
_LOGPROB_FIELDS = {"logprobs", "top_logprobs"}
_REASONING_FIELDS = {"reasoning_content", "reasoning"}
_UNSUPPORTED = re.compile("unknown|unrecogni|unexpected|unsupported|not support|extra|additional", re.IGNORECASE)


class Refusals:
    """Learns from one server's errors which fields to leave out of later requests."""

    def __init__(self) -> None:
        self.fields: list[tuple[str, object]] = []  # each with the value that was refused
        self._renames_limit = False  # OpenAI's reasoning models take only max_completion_tokens
        self._drops_reasoning = False

    def has_refused(self, field: str, value: object) -> bool:
        return (field, value) in self.fields

    def acceptable(self, fields: Record) -> tuple[Record, list[str]]:
        """The body to send in place of these fields, and the names of what it leaves out."""
        body = {key: value for key, value in fields.items() if not self.has_refused(key, value)}
        left_out = [key for key in fields if key not in body]
        if self._renames_limit and "max_tokens" in body:
            body["max_completion_tokens"] = body.pop("max_tokens")
        if self._drops_reasoning and _has_reasoning(body):
            body["messages"] = [_without_reasoning(message) for message in body["messages"]]
            left_out.append("earlier reasoning")
        return body, left_out

    def learn(self, error: Refused, body: Record, optional: Record, extra: Record) -> bool:
        """Note what an error refuses in `body`, and return whether another try would differ.

        `optional` has the fields that may be left out. `extra` has the caller's own, which never are.
        """
        if isinstance(error, TooLong) or error.status not in _STATUSES_ABOUT_FIELDS:
            return False
        named = _named_fields(error)
        unsupported = _UNSUPPORTED.search(error.detail) is not None

        if {"max_tokens", "max_completion_tokens"} <= named and "max_tokens" in body and not self._renames_limit:
            self._renames_limit = True
            return True
        if unsupported and named & _REASONING_FIELDS and _has_reasoning(body) and not self._drops_reasoning:
            self._drops_reasoning = True
            return True

        sent = [key for key in body if key not in extra]
        dispensable = {*optional, *_STANDARD_SAMPLERS} if unsupported else set(optional)
        blamed = [key for key in sent if key in named and key in dispensable]
        blames_the_caller = named & {*extra, "tools"}
        if not blamed and unsupported and is_client_error(error.status) and not blames_the_caller:
            blamed = [key for key in sent if key in optional]  # it does not say which, so all of them go
        self.fields += [(key, body[key]) for key in blamed]
        return bool(blamed)


def _named_fields(error: Refused) -> set[str]:
    """The words of an error, with the fields that they stand for or that go with them."""
    words = set(re.findall(r"\w+", error.detail))
    if words & _LOGPROB_FIELDS:
        words |= _LOGPROB_FIELDS
    if "thinking" in words:
        words.add("think")
    return words


def _has_reasoning(body: Record) -> bool:
    return any(message.keys() & _REASONING_FIELDS for message in body.get("messages", ()))


def _without_reasoning(message: Record) -> Record:
    return {key: value for key, value in message.items() if key not in _REASONING_FIELDS}
