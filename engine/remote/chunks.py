"""From a reply's JSON objects to Token events and the figures that the server reports."""

import re
from collections.abc import Iterator
from typing import Any

from tokenglass.engine.decoder import StreamDecoder
from tokenglass.engine.events import Alternative, Done, Token
from tokenglass.engine.remote.errors import Refused

_SURROGATES = re.compile("([\ud800-\udfff])")


def dig(record: Any, *path: str | int) -> Any:
    """The value at this path, or None."""
    try:
        for key in path:
            record = None if isinstance(record, str) else record[key]
    except (LookupError, TypeError):
        return None
    return record


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def whole(value: Any) -> int | None:
    return value if type(value) is int and 0 <= value < 1 << 53 else None


def finite(value: Any) -> float | None:
    return float(value) if type(value) in (int, float) and abs(value) < 1e300 else None


def printable(value: Any) -> str:
    return str(value).encode(errors="replace").decode()


class Assembler:
    """Takes the objects of one reply, streamed or not."""

    def __init__(self) -> None:
        self.done = Done("cancelled", 0.0)
        self.finish: str | None = None  # as the server spells it
        self.spelt = bytearray()  # the reply according to the `bytes` of its logprobs
        self.answered = self.tool_calls = False
        self._decoder = StreamDecoder()
        self._high = ""  # the first half of a surrogate pair
        self._reasoning = False

    def take(self, record: dict[str, Any], time: float) -> Iterator[Token]:
        self.done.time = time
        self._figures(record.get("usage"), record.get("timings"))
        choice = dig(record, "choices", 0)
        self.answered |= isinstance(choice, dict)
        delta = dig(choice, "delta") or dig(choice, "message")
        thought = _text(dig(delta, "reasoning_content") or dig(delta, "reasoning"))
        content = _text(dig(delta, "content") or dig(delta, "refusal") or dig(choice, "text"))
        entries = _entries(dig(choice, "logprobs"))
        for entry in entries:
            self.spelt += bytes(byte for byte in listed(dig(entry, "bytes")) if whole(byte) is not None and byte < 256)
        self.tool_calls |= bool(dig(delta, "tool_calls"))
        for part, reasoning in ((thought, True), (content, False)):
            if part:
                token = self._token(part, time)
                if reasoning != self._reasoning:
                    token.text = ("<think>" if reasoning else "</think>") + token.text
                    self._reasoning = reasoning
                if not (thought and content):
                    _score(token, entries)
                yield token
        if finish := dig(choice, "finish_reason"):
            if finish in ("error", "abort"):
                raise Refused(f"the server ended the reply with finish_reason {finish!r}")
            self.finish = printable(finish)[:40]

    def end(self) -> Done:
        done = self.done
        done.text = self._decoder.flush() + "\ufffd" * len(self._high)
        done.cut_character = bool(done.text)
        if self._reasoning and done.finish_reason == "stop":
            done.text += "</think>"
        return done

    def _token(self, content: str, time: float) -> Token:
        raw, data = bytearray(), bytearray()
        for part in filter(None, _SURROGATES.split(content)):
            high, self._high, code = self._high, "", ord(part[0])
            paired = high and 0xDC00 <= code <= 0xDFFF
            sent = part.encode(errors="surrogateescape" if 0xDC80 <= code <= 0xDCFF and not paired else "surrogatepass")
            raw += sent
            if paired:
                data += (high + part).encode("utf-16", "surrogatepass").decode("utf-16").encode()
                continue
            data += b"\xff" * len(high)  # a half that nothing completes is one invalid byte, so one U+FFFD
            if 0xD800 <= code <= 0xDBFF:
                self._high = part
            else:
                data += b"\xff" if 0xDC00 <= code <= 0xDFFF and len(sent) > 1 else sent
        text = self._decoder.push(bytes(data))
        pending = self._decoder.pending + self._high.encode(errors="surrogatepass")
        return Token(None, None, raw.hex(), text, time, pending.hex(), invalid=self._decoder.invalid)

    def _figures(self, usage: Any, timings: Any) -> None:
        done = self.done
        if isinstance(timings, dict):
            count, elapsed = whole(timings.get("predicted_n")), finite(timings.get("predicted_ms")) or 0
            fresh, cached = whole(timings.get("prompt_n")), whole(timings.get("cache_n"))
            # llama-server's clock runs from the first token to the last, but its own rate counts the first token too.
            done.tokens_per_second = (count - 1) / elapsed * 1000 if count and count > 1 and elapsed > 0.01 else None
            done.completion_tokens, done.prefill_ms = count, finite(timings.get("prompt_ms"))
            done.drafted = whole(timings.get("draft_n")) or 0
            done.accepted = whole(timings.get("draft_n_accepted")) or 0
            if fresh is not None and cached is not None:
                done.prompt_tokens, done.cached_tokens = fresh + cached, cached
        # No prompt has zero tokens: servers that do not count fill in zeros.
        done.prompt_tokens = whole(dig(usage, "prompt_tokens")) or done.prompt_tokens
        done.completion_tokens = whole(dig(usage, "completion_tokens")) or done.completion_tokens
        if (cached := whole(dig(usage, "prompt_tokens_details", "cached_tokens"))) is not None:
            done.cached_tokens = cached


def _text(content: Any) -> str:
    if isinstance(content, list):
        return "".join(text for part in content if isinstance(text := dig(part, "text"), str))
    return content if isinstance(content, str) else ""


def _entries(logprobs: Any) -> list[Any]:
    """One entry per token, in the chat format. /completions has an older one, with a list per field."""
    entries = list(listed(dig(logprobs, "content")))
    for index, logprob in enumerate(listed(dig(logprobs, "token_logprobs"))):
        top = dig(logprobs, "top_logprobs", index)
        pairs = top.items() if isinstance(top, dict) else ()
        entries.append({"logprob": logprob, "top_logprobs": [{"token": t, "logprob": p} for t, p in pairs]})
    return entries


def _score(token: Token, entries: list[Any]) -> None:
    """A chunk has a probability only when it is one token."""
    if len(entries) != 1:
        return
    entry, top = entries[0], listed(dig(entries[0], "top_logprobs"))
    # llama-server holds back the bytes of a character and then reports only its last token, under the whole text.
    if any(dig(t, "id") == whole(dig(entry, "id")) is not None and dig(t, "bytes") != dig(entry, "bytes") for t in top):
        return
    token.logprob = finite(dig(entry, "logprob"))
    for other in top:
        if (logprob := finite(dig(other, "logprob"))) is not None:
            token.top.append(Alternative(whole(dig(other, "id")), printable(dig(other, "token") or ""), logprob))
