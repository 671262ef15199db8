"""From a reply's JSON objects to Token events and the figures that the server reports."""

import re
from collections.abc import Iterator
from typing import Any, Literal

from tokenglass.engine.events import ENDED, Alternative, Call, Done, Token
from tokenglass.engine.markers import THINK
from tokenglass.engine.remote.errors import Refused
from tokenglass.engine.remote.shapes import Called, Chunk, Scored, Timings, Usage
from tokenglass.engine.text.decoder import StreamDecoder
from tokenglass.engine.text.parser import split

_SURROGATES = re.compile("([\ud800-\udfff])")


class Assembler:
    """Takes the objects of one reply, streamed or not."""

    def __init__(self) -> None:
        self.done = Done("cancelled", 0.0)
        self.finish: str | None = None  # as the server spells it
        self.spelt = bytearray()  # the reply according to the `bytes` of its logprobs
        self.answered = self.begun = False  # it has sent a choice; and some of the reply
        self.calls: list[Called] = []  # the first piece of each
        self._decoder = StreamDecoder()
        self._high = ""  # the first half of a surrogate pair
        self._part: Literal["text", "reasoning"] | None = None

    def continuing(self, prefix: str) -> None:
        """The server was given this start of the reply, with any reasoning in a field of its own."""
        self._part = "reasoning" if split(prefix).open else None

    def take(self, record: dict[str, Any], time: float) -> Iterator[Token | Call]:
        self.done.time = time
        chunk = Chunk.model_validate(record)
        self._figures(chunk.usage, chunk.timings)
        for choice in [each for each in chunk.choices if not each.index][:1]:
            delta = choice.delta if choice.delta.model_fields_set else choice.message
            entries = choice.logprobs.entries()
            thought, content = delta.reasoning_content or delta.reasoning, delta.content or delta.refusal or choice.text
            self.spelt += b"".join(bytes(entry.bytes) for entry in entries)
            self.answered = True
            for text, reasons in ((thought, True), (content, False)):
                if text:
                    token = self._placed(self._token(text, time), reasons)
                    if len(entries) == 1 and not (thought and content):  # only then is the chunk one token
                        _score(token, entries[0])
                    yield token
            for called in delta.tool_calls:
                yield from self._call(called, time)
            if choice.finish_reason in ("error", "abort"):
                raise Refused(f"the server ended the reply with finish_reason {choice.finish_reason!r}")
            self.finish = choice.finish_reason[:40] or self.finish

    def _call(self, called: Called, time: float) -> Iterator[Token | Call]:
        """Some servers give every call the index 0, or none, and some repeat its name."""
        fresh = called.name and called.index is None and not called.id
        same = (n for n, old in enumerate(self.calls) if old.index == called.index and called.id in ("", old.id))
        index = len(self.calls) if fresh else max(same, default=len(self.calls))
        name = "" if any(old.name == called.name for old in self.calls[index : index + 1]) else called.name
        self.calls += [called] * (index == len(self.calls))
        text = called.text
        token = Token(None, name + text, (name + text).encode().hex(), "", time)
        yield self._placed(token, False)
        yield Call(index, called.id, name, text, time)

    def _placed(self, token: Token, reasons: bool) -> Token:
        """Once a server has set reasoning apart, it tells each chunk's part. The markers are only for showing."""
        if reasons != (self._part == "reasoning"):
            token.text, self._part = THINK[not reasons] + token.text, "reasoning" if reasons else "text"
        token.part, self.begun = self._part, True
        return token

    def end(self) -> Done:
        done = self.done
        done.text = self._decoder.flush() + "\ufffd" * len(self._high)
        done.cut_character, done.reported = bool(done.text), self.finish
        if self._part == "reasoning" and done.finish_reason in ENDED:
            done.text += THINK[1]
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

    def _figures(self, usage: Usage, timings: Timings | None) -> None:
        done = self.done
        if timings:
            count, elapsed = timings.predicted_n, timings.predicted_ms
            # llama-server's clock runs from the first token to the last, but its own rate counts the first token too.
            done.tokens_per_second = (count - 1) / elapsed * 1000 if count and count > 1 and elapsed > 0.01 else None
            done.completion_tokens, done.prefill_ms = count, timings.prompt_ms
            done.drafted, done.accepted = timings.draft_n, timings.draft_n_accepted
            if timings.prompt_n is not None and timings.cache_n is not None:
                done.prompt_tokens, done.cached_tokens = timings.prompt_n + timings.cache_n, timings.cache_n
        # No prompt has zero tokens: servers that do not count fill in zeros.
        done.prompt_tokens = usage.prompt_tokens or done.prompt_tokens
        done.completion_tokens = usage.completion_tokens or done.completion_tokens
        done.cached_tokens = done.cached_tokens if usage.cached is None else usage.cached
        done.image_tokens = usage.image or done.image_tokens


def _score(token: Token, entry: Scored) -> None:
    # llama-server holds back the bytes of a character and then reports only its last token, under the whole text.
    if not any(other.id == entry.id is not None and other.bytes != entry.bytes for other in entry.top_logprobs):
        token.logprob = entry.logprob
        token.top = [Alternative(t.id, t.token, t.logprob) for t in entry.top_logprobs if t.logprob is not None]
