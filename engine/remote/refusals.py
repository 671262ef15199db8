"""What a server has refused, and the request that it may take instead."""

import re
from typing import Any

from tokenglass.engine.remote.errors import Refused, TooLong

_BY_NAME = ("temperature", "top_p", "presence_penalty", "frequency_penalty")  # left out only if called unsupported
_REASONING = ("reasoning_content", "reasoning")
_VAGUE = re.compile("unknown|unrecogni|unexpected|unsupported|not support|extra|additional", re.IGNORECASE)


class Refusals:
    def __init__(self) -> None:
        self.fields: list[tuple[str, Any]] = []  # with the value that was refused
        self._renames, self._forgets = False, False

    def body(self, required: dict[str, Any], optional: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
        """The fields to send, and the names of those that are left out."""
        body = {key: value for key, value in (required | optional).items() if (key, value) not in self.fields}
        dropped = [key for key in required | optional if key not in body]
        if self._renames and "max_tokens" in body:  # OpenAI's reasoning models
            body["max_completion_tokens"] = body.pop("max_tokens")
        if self._forgets and _reasons(body):
            body["messages"] = [{k: v for k, v in each.items() if k not in _REASONING} for each in body["messages"]]
            dropped.append("earlier reasoning")
        return body, dropped

    def learn(self, error: Refused, body: dict[str, Any], optional: dict[str, Any], extra: dict[str, Any]) -> bool:
        """Whether another try would differ: by the fields that the error names, or all that are optional if by none."""
        if isinstance(error, TooLong) or error.status not in (200, 400, 422, 500, 501):
            return False
        said, vague = set(re.findall(r"\w+", error.detail)), _VAGUE.search(error.detail)
        said |= {"logprobs", "top_logprobs"} if said & {"logprobs", "top_logprobs"} else set()
        said |= {"think"} if "thinking" in said else set()
        if {"max_tokens", "max_completion_tokens"} <= said and "max_tokens" in body and not self._renames:
            self._renames = True
        elif said & {*_REASONING} and vague and _reasons(body) and not self._forgets:
            self._forgets = True
        else:
            sent = [key for key in body if key not in extra]
            blamed = [key for key in sent if key in said and (key in optional or (vague and key in _BY_NAME))]
            everything = vague and 400 <= error.status < 500 and not said & {*extra, "tools"}
            blamed = blamed or [key for key in sent if key in optional and everything]
            self.fields += [(key, body[key]) for key in blamed]
            return bool(blamed)
        return True


def _reasons(body: dict[str, Any]) -> bool:
    return any(key in each for each in body.get("messages", ()) for key in _REASONING)
