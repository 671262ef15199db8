"""A reply and its figures, accumulated from events."""

from bisect import bisect_right
from dataclasses import asdict, dataclass, field, replace
from itertools import accumulate, pairwise, takewhile
from typing import Any

from tokenglass.engine.events import (
    ENDED,
    Batch,
    Call,
    Done,
    Event,
    Failed,
    Grown,
    Loaded,
    Notice,
    Projected,
    Prompt,
    Token,
)
from tokenglass.engine.markers import PLAIN, Framing
from tokenglass.engine.text.calls import ToolCall
from tokenglass.engine.text.message import calls_in
from tokenglass.engine.text.parser import Part, opener, parse

_USAGE = ("prompt_tokens", "cached_tokens", "completion_tokens", "image_tokens")


@dataclass
class Reply:
    """Valid at every moment of a stream. A figure that is not known is None."""

    loaded: Loaded | None = None
    prompt: Prompt | None = None
    batches: list[Batch] = field(default_factory=list)
    tokens: list[Token] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    done: Done | None = None
    error: str | None = None
    moves: list[int] = field(default_factory=list, init=False)  # the positions at which the context grew
    parts: tuple[Part, ...] = field(default=(), init=False)  # `text`, after any marker that the template opened
    _sent: dict[int, ToolCall] = field(default_factory=dict, init=False)  # calls that a server gave apart, by index

    def add(self, event: Event) -> None:
        match event:
            case Token():
                self.tokens.append(event)
                self._read(event.text, event.part)
            case Call() if self.remote:
                old = self._sent.get(event.index, ToolCall("", ""))
                new = ToolCall(old.name + event.name, old.arguments + event.arguments, old.id or event.id, closed=False)
                self._read("", sent={event.index: new})
            case Batch():
                self.batches.append(event)
            case Loaded():
                self.loaded = event
            case Grown() if self.loaded:
                self.loaded = self.loaded.after(event)
                self.moves.append(event.position)
            case Prompt():
                self.prompt = event
                self.parts = parse(self.opener + event.prefix, framing=self.framing)
            case Notice():
                self.notices.append(event.text)
            case Done():
                self.done, whole = event, event.finish_reason in ENDED
                closed = {at: replace(c, closed=whole or c.values is not None) for at, c in self._sent.items()}
                self._read(event.text, sent=closed)
            case Failed():
                self.error = event.message

    def _read(self, text: str, told: str | None = None, sent: dict[int, ToolCall] | None = None) -> None:
        written = parse(text, self.parts[: len(self.parts) - len(self._sent)], told, self.framing)
        self._sent |= sent or {}
        self.parts = (*written, *self._sent.values())

    @property
    def calls(self) -> list[ToolCall]:
        return calls_in(self.parts)

    @property
    def text(self) -> str:
        start, end = self.prompt.prefix if self.prompt else "", self.done.text if self.done else ""
        return start + "".join([token.text for token in self.tokens]) + end

    @property
    def framing(self) -> Framing:
        return self.prompt.framing if self.prompt else PLAIN

    @property
    def opener(self) -> str:
        """The reasoning marker that the template wrote."""
        return opener(self.prompt.text or "", self.framing) if self.prompt and self.prompt.thinking else ""

    def token_at(self, character: int) -> int:
        """The index of the token that emitted this character of `text`."""
        ends = accumulate((len(t.text) for t in self.tokens), initial=len(self.prompt.prefix) if self.prompt else 0)
        return max(0, bisect_right(list(ends), character) - 1)

    @property
    def ids(self) -> list[int] | None:
        """The sampled tokens, with the one that ended the reply."""
        return None if self.remote else [token.id for token in self.tokens if token.id is not None]

    @property
    def remote(self) -> bool:
        return self.loaded is not None and self.loaded.remote

    @property
    def finish_reason(self) -> str | None:
        return self.done.finish_reason if self.done else None

    @property
    def prompt_tokens(self) -> int | None:
        if self.prompt and self.prompt.ids is not None:
            return len(self.prompt.ids)
        return self.done.prompt_tokens if self.done else None

    @property
    def cached_tokens(self) -> int | None:
        if self.prompt and self.prompt.cached is not None:
            return self.prompt.cached
        return self.done.cached_tokens if self.done else None

    @property
    def completion_tokens(self) -> int | None:
        if self.remote:
            return self.done.completion_tokens if self.done else None
        return len(self.tokens)

    @property
    def image_tokens(self) -> int | None:
        """Among the prompt's, cached or not."""
        if self.prompt and self.prompt.ids is not None:
            return sum(image.tokens for image in self.prompt.images)
        return self.done.image_tokens if self.done else None

    def _projected(self) -> list[Projected]:
        prefill = takewhile(lambda batch: batch.phase == "prefill", self.batches)
        return [batch.image for batch in prefill if batch.image]

    @property
    def encode_ms(self) -> float | None:
        """The time in the projector. None if nothing was encoded."""
        times = [each.encode_ms for each in self._projected() if each.encode_ms is not None]
        return round(sum(times), 3) if times else None

    @property
    def image_ms(self) -> float | None:
        """The images' share of the time to first token: in the projector, then in the model."""
        found = self._projected()
        return round(sum(each.ms + (each.encode_ms or 0) for each in found), 3) if found else None

    @property
    def ttft_ms(self) -> float | None:
        whole = self.prompt and self.prompt.exchange and not self.prompt.exchange.streamed  # it has no first token
        return self.tokens[0].time if self.tokens and not whole else None

    @property
    def tokens_per_second(self) -> float | None:
        if self.done and self.done.tokens_per_second is not None:
            return self.done.tokens_per_second
        span = self.tokens[-1].time - self.tokens[0].time if self.tokens else 0
        count = self.completion_tokens
        return (count - 1) / span * 1000 if count and count > 1 and span > 0 else None

    @property
    def prefill_per_second(self) -> float | None:
        elapsed = self.done.prefill_ms if self.done else self.ttft_ms
        if not elapsed or self.prompt_tokens is None or self.cached_tokens is None:
            return None
        return (self.prompt_tokens - self.cached_tokens) / (elapsed - (self.encode_ms or 0)) * 1000

    @property
    def gaps_ms(self) -> list[float]:
        """Inter-token latency. From an endpoint these are gaps between chunks."""
        return [later.time - earlier.time for earlier, later in pairwise(self.tokens)]

    @property
    def kv_used(self) -> int | None:
        if self.done:
            return self.done.kv_used
        return self.batches[-1].kv_used if self.batches else self.cached_tokens

    def figures(self) -> dict[str, Any]:
        """Everything but the text and the ids, with the keys of `run --json`."""
        loaded = self.loaded or Loaded("", "")
        offload = {key: getattr(loaded.offload, key, None) for key in ("requested", "layers", "total", "note")}
        offload["devices"] = loaded.offload.spans() if loaded.offload else None
        return {
            "model": loaded.name,
            "label": loaded.label,
            "finish_reason": self.finish_reason,
            "seed": self.prompt.seed if self.prompt else None,
            "usage": {key: getattr(self, key) for key in _USAGE},
            "images": [asdict(image) for image in self.prompt.images] if self.prompt else [],
            "image_ms": self.image_ms,
            "encode_ms": self.encode_ms,
            "ttft_ms": self.ttft_ms,
            "tokens_per_second": self.tokens_per_second,
            "prefill_tokens_per_second": self.prefill_per_second,
            "kv": {
                "used": self.kv_used,
                "capacity": loaded.context,
                "limit": loaded.context_limit,
                "bytes": loaded.kv_bytes,
            },
            "offload": offload,
            "draft": {"drafted": self.done.drafted, "accepted": self.done.accepted} if self.done else None,
            "dropped_messages": self.prompt.dropped if self.prompt else 0,
            "notices": self.notices,
            "error": self.error,
        }
