"""From the bytes of a response to the events of a reply: for an endpoint, the tap, `bench` and `scan` alike."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain

from tokenglass.configs import EngineError
from tokenglass.engine.errors import Interrupted
from tokenglass.engine.events import Event, Failed, FinishReason, Notice, Received, Token
from tokenglass.engine.remote import servers, wire
from tokenglass.engine.remote.apis.api import Api, Record
from tokenglass.engine.remote.assembler import Assembler
from tokenglass.engine.remote.errors import Refused, error_text, refusal, stalled
from tokenglass.engine.remote.secret import CallPiece, Secret

SERVER_PROBABILITIES = "as the server reports them"  # for Prompt.probabilities
FIRST_ERROR_STATUS = 300  # redirects are not followed
_ENDED_EARLY = "the reply was cut: the server closed its response before the reply ended"
_LONGEST_REPEATED_TOKEN = 39  # characters, in a reply that came whole and so does not show its tokens


@dataclass
class RawResponse:
    """A response that is over, as it came from the network."""

    reads: list[wire.Read]
    status: int  # 0 if none came
    error: str | None = None  # how the connection failed, after the reads
    hung_up: bool = False  # the client left, after the reads

    def body(self) -> bytes:
        return b"".join(data for data, _ in self.reads)

    def replay(self) -> Iterator[wire.Read]:
        """The reads, ending in the way that the connection ended."""
        yield from self.reads
        if self.error:
            raise EngineError(self.error)
        if self.hung_up:
            raise Interrupted


class ReplyReader:
    """Reads one response. Call `events` for one that is over; or `stream` and then `conclude` while it arrives.

    `request` is the body that the response answers, if that is known.
    """

    def __init__(
        self,
        api: Api,
        secret: Secret,
        request: Record | None,
        *,
        streamed: bool,
        assembler: Assembler | None = None,
        from_file: bool = False,
    ) -> None:
        self.assembler = assembler or Assembler()
        self.server = servers.author_of(api, {})  # if the API, or later the response, gives it away
        self._request = request
        self._api = api
        self._secret = secret
        self._streamed = streamed
        self._from_file = from_file  # which may have been cut after the server sent it whole
        self._translate = api.translator()
        self._held: list[Token] = []  # those that could be the start of the key
        self._held_calls: list[CallPiece] = []  # the same
        self._spelt: list[str] = []  # what each object adds, its calls included, if there is a key to look for
        self._texts: list[str] = []  # of every token so far
        self._progress_ms = 0.0  # when the last object came
        self._body = bytearray()  # the bytes so far
        self._has_ended = False  # the server has closed the response

    def events(self, response: RawResponse, context: int | None = None) -> Iterator[Event]:
        """All the events that follow a reply's Prompt. The last is Done or Failed."""
        try:
            if response.status >= FIRST_ERROR_STATUS:
                detail = error_text(wire.json_or_text(response.body()))
                raise refusal(response.status, self._secret.mask(detail))
            for event in self.stream(response.replay()):
                if isinstance(event, Received):  # with whatever came after the mark of the end, or a bad chunk
                    event.body = self._secret.mask_bytes(response.body())
                yield event
            yield from self.conclude(context)
        except Interrupted:
            yield Notice("The client hung up.")
        except EngineError as error:
            yield Failed(str(error), "other", response.status or None)
            return
        yield self.assembler.end()

    def stream(self, reads: Iterable[wire.Read], timeout: float = math.inf) -> Iterator[Event]:
        """The events in these reads, as they come. `timeout` is the seconds for which keep-alives alone may come."""
        is_lines = self._streamed and self._api.streams_lines
        marked_end = False
        try:
            for record, time in wire.records(self._until_stalled(reads, timeout), self._secret, lines=is_lines):
                marked_end = record is None
                self._take(record, time)
                yield from self._secret.release(self._held)
                yield from chain(*self._secret.release_calls(self._held_calls))
            yield from self._check_ending(marked_end)
        except (EngineError, Interrupted) as error:
            # After its finish reason a reply is whole, and a cut can only have cost its usage.
            if self.assembler.finish_reason is None or isinstance(error, Refused):
                yield from self._secret.release(self._held)  # the failing object may have completed the key
                yield from self._held
                yield from chain(*self._secret.release_calls(self._held_calls), *self._held_calls)
                yield self._received(marked_end)
                raise
        yield from self._held
        yield from chain(*self._held_calls)
        yield self._received(marked_end)

    def _received(self, marked_end: bool) -> Received:
        return Received(
            self._api.name,
            self._request,
            self._secret.mask_bytes(bytes(self._body)),
            streamed=self._streamed,
            complete=marked_end or (self._has_ended and not self._from_file),
            from_file=self._from_file,
            quotable=not any(self._secret.is_in("".join(pieces)) for pieces in (self._texts, self._spelt)),
        )

    def conclude(self, context: int | None) -> Iterator[Notice]:
        """Settle why the reply ended, and say so if that is in doubt. `context` is the server's."""
        assembler = self.assembler
        if not assembler.has_choice:
            raise EngineError("the server's answer holds no reply; is this an OpenAI-compatible endpoint?")
        assembler.done.finish_reason = self._finish_reason(context)
        reported = assembler.finish_reason
        sign_of_a_cut = self._sign_of_a_cut() if reported in ("stop", "tool_calls") else None
        if sign_of_a_cut:
            assembler.done.maybe_cut = True
            yield Notice(f"The server calls the reply whole, but {sign_of_a_cut}, so it may have been cut.")
        if reported in ("length", assembler.done.finish_reason):
            return
        reason = f"finish_reason {reported!r}" if reported else "no reason"
        if assembler.calls:
            reason += ", after its tool calls"
        elif reported == "tool_calls":
            reason += ", and sent no call"
        yield Notice(f"The server ended the reply with {reason}.")

    def _sign_of_a_cut(self) -> str | None:
        """Why a reply that the server calls whole may not be, as a clause."""
        limit = self._api.limit(self._request or {})
        if limit and self.assembler.done.completion_tokens == limit:
            return f"it has exactly the {limit:,} tokens of its limit"
        if self.server and self.server.hides_cut_replies(self._api) and self.assembler.breaks_off:
            return f"it breaks off, and {self.server.name} never tells of a cut in this API"
        return None

    def _until_stalled(self, reads: Iterable[wire.Read], timeout: float) -> Iterator[wire.Read]:
        for data, time in reads:
            self._body += data
            yield data, time
            if time - self._progress_ms > timeout * 1000:
                raise stalled(timeout, "nothing but keep-alives")
        self._has_ended = True

    def _take(self, record: Record | None, time: float) -> None:
        """Turn one object of the response into tokens and calls, which wait to be yielded."""
        self._progress_ms = time
        if not record:
            self.assembler.done.time = time
            return
        self.server = self.server or servers.author_of(self._api, record)
        if self._api.holds_non_finite(record):
            self.assembler.done.non_finite = True
        if self._secret.is_guarded:
            self._spelt.append(self._api.text_in(record))
        for chunk in self._translate(record):
            for event in self.assembler.take(chunk, time):
                if isinstance(event, Token):
                    self._held.append(event)
                    self._texts.append(event.text)
                else:  # which follows its token
                    self._held_calls.append((self._held.pop(), event))

    def _check_ending(self, marked_end: bool) -> Iterator[Notice]:
        """Raise EngineError for a response that ran out before its reply ended, unless the server meant that."""
        server = self.server
        if server and self.assembler.finish_reason is None:
            if server.repeat_limit and self._ends_in_repeats(server.repeat_limit):
                self.assembler.finish_reason = "loop"
                yield Notice(f"{server.name} ended the reply itself, after {server.repeat_limit} equal tokens.")
                return
            if self._from_file and not marked_end:
                raise EngineError("the file ends before the reply did")
            if server.unexplained_end:
                raise EngineError(server.unexplained_end)
        if not marked_end:
            raise EngineError(wire.CUT if self._from_file else _ENDED_EARLY)

    def _ends_in_repeats(self, count: int) -> bool:
        """Whether the last `count` tokens are equal, leaving their spaces aside as the server does."""
        texts = self._texts
        if not self._streamed and len(texts) == 1:
            return _text_ends_in_repeats(texts[0], count)
        return len(texts) >= count and len({text.strip() for text in texts[-count:]}) == 1

    def _finish_reason(self, context: int | None) -> FinishReason:
        assembler = self.assembler
        if assembler.finish_reason == "loop":
            return "loop"
        if assembler.finish_reason == "length":
            used = (assembler.done.prompt_tokens or 0) + (assembler.done.completion_tokens or 0)
            return "context" if context and used >= context else "length"
        return "tool_calls" if assembler.calls else "stop"


def _text_ends_in_repeats(text: str, count: int) -> bool:
    """Whether a whole reply ends in `count` copies of something that could be one token."""
    if len(text) < count:
        return False
    if text[-count:].isspace():
        return True
    unspaced = "".join(text.split())
    return any(unspaced.endswith(unspaced[-size:] * count) for size in range(1, _LONGEST_REPEATED_TOKEN + 1))
