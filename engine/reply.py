"""A reply and its figures, accumulated from events."""

from bisect import bisect_right
from dataclasses import asdict, dataclass, field, replace
from itertools import accumulate, pairwise, takewhile
from typing import Any

from tokenglass.engine.events import (
    Batch,
    Call,
    Done,
    Event,
    Failed,
    Grown,
    Loaded,
    Notice,
    Offload,
    Projected,
    Prompt,
    Token,
)
from tokenglass.engine.markers import PLAIN, Framing
from tokenglass.engine.text.calls import ToolCall
from tokenglass.engine.text.message import calls_in
from tokenglass.engine.text.parser import Part, opener, parse

_MS_PER_SECOND = 1000


@dataclass
class Reply:
    """Gathers a reply's events with `add`. It is valid at every moment of a stream, and a figure not known is None."""

    loaded: Loaded | None = None
    prompt: Prompt | None = None
    batches: list[Batch] = field(default_factory=list)
    tokens: list[Token] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    done: Done | None = None
    error: str | None = None
    moves: list[int] = field(default_factory=list, init=False)  # the positions at which the context grew
    parts: tuple[Part, ...] = field(default=(), init=False)  # the two below, in that order
    # What `text` parses into, after any marker that the template opened.
    _text_parts: tuple[Part, ...] = field(default=(), init=False, repr=False)
    # The calls that a server gave apart from the text, by their index.
    _server_calls: dict[int, ToolCall] = field(default_factory=dict, init=False)

    def add(self, event: Event) -> None:
        """Take in the next event."""
        match event:
            case Token():
                self.tokens.append(event)
                self._update_parts(event.text, event.part)
            case Call() if self.remote:  # a local call is already in the text
                self._add_call_piece(event)
                self._update_parts()
            case Batch():
                self.batches.append(event)
            case Loaded():
                self.loaded = event
            case Grown() if self.loaded:
                self.loaded = self.loaded.after(event)
                self.moves.append(event.position)
            case Prompt():
                self.prompt = event
                self._text_parts = ()
                self._update_parts(self.opener + event.prefix)
            case Notice():
                self.notices.append(event.text)
            case Done():
                self.done = event
                self._close_server_calls(reply_is_whole=event.ended)
                self._update_parts(event.text)
            case Failed():
                self.error = event.message

    def _update_parts(self, new_text: str = "", server_part: str | None = None) -> None:
        self._text_parts = parse(new_text, self._text_parts, server_part, self.framing)
        self.parts = (*self._text_parts, *self._server_calls.values())

    def _add_call_piece(self, piece: Call) -> None:
        """Join a piece of a server's call to the earlier pieces of that call."""
        so_far = self._server_calls.get(piece.index, ToolCall("", ""))
        self._server_calls[piece.index] = ToolCall(
            so_far.name + piece.name, so_far.arguments + piece.arguments, so_far.id or piece.id, closed=False
        )

    def _close_server_calls(self, reply_is_whole: bool) -> None:
        """Mark the server's calls as complete. In a reply that was cut short, that is those whose arguments parse."""
        for index, call in self._server_calls.items():
            has_whole_arguments = bool(call.arguments) and call.values is not None
            self._server_calls[index] = replace(call, closed=reply_is_whole or has_whole_arguments)

    # What it says

    @property
    def text(self) -> str:
        """All that the model wrote, with its markers, after the prefix that it was given."""
        prefix = self.prompt.prefix if self.prompt else ""
        rest = self.done.text if self.done else ""
        return prefix + "".join([token.text for token in self.tokens]) + rest

    @property
    def calls(self) -> list[ToolCall]:
        return calls_in(self.parts)

    @property
    def ids(self) -> list[int] | None:
        """The sampled tokens, with the one that ended the reply. A server gives none."""
        if self.remote:
            return None
        return [token.id for token in self.tokens if token.id is not None]

    def token_at(self, character: int) -> int:
        """The index of the token that emitted this character of `text`."""
        prefix_length = len(self.prompt.prefix) if self.prompt else 0
        starts = list(accumulate((len(token.text) for token in self.tokens), initial=prefix_length))
        return max(0, bisect_right(starts, character) - 1)

    @property
    def framing(self) -> Framing:
        return self.prompt.framing if self.prompt else PLAIN

    @property
    def opener(self) -> str:
        """The reasoning marker that the template wrote at the end of the prompt, if any."""
        if not self.prompt or not self.prompt.thinking:
            return ""
        return opener(self.prompt.text or "", self.framing)

    @property
    def remote(self) -> bool:
        return self.loaded is not None and self.loaded.remote

    @property
    def finish_reason(self) -> str | None:
        return self.done.finish_reason if self.done else None

    @property
    def reported_finish_reason(self) -> str | None:
        """A server's own. `loop` stands where a server ended a run of equal tokens, and gave no reason."""
        return self.done.reported if self.done and self.done.reported != "loop" else None

    # Counts of tokens. Each is counted from the events if it can be, and is otherwise what the server reports.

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
        if self.remote:  # a chunk may hold several tokens
            return self.done.completion_tokens if self.done else None
        return len(self.tokens)

    @property
    def image_tokens(self) -> int | None:
        """How many of the prompt's tokens are the rows of images, cached or not."""
        if self.prompt and self.prompt.ids is not None:
            return sum(image.tokens for image in self.prompt.images)
        return self.done.image_tokens if self.done else None

    @property
    def kv_used(self) -> int | None:
        """How many tokens the cache holds by now."""
        if self.done:
            return self.done.kv_used
        return self.batches[-1].kv_used if self.batches else self.cached_tokens

    # Times and speeds

    @property
    def ttft_ms(self) -> float | None:
        """The time to the first token. A server's answer that came all at once has none."""
        exchange = self.prompt.exchange if self.prompt else None
        if not self.tokens or (exchange and not exchange.streamed):
            return None
        return self.tokens[0].time

    @property
    def prompt_ms(self) -> float | None:
        """How long the prompt took: by the clock of what computed it, or else the time to the first token."""
        return self.done.prefill_ms if self.done and self.done.prefill_ms is not None else self.ttft_ms

    @property
    def tokens_per_second(self) -> float | None:
        """The speed of generation: the server's own figure, or else (N − 1) / (last token − first token)."""
        if self.done and self.done.tokens_per_second is not None:
            return self.done.tokens_per_second
        count = self.completion_tokens or 0
        elapsed_ms = self.tokens[-1].time - self.tokens[0].time if self.tokens else 0
        if count > 1 and elapsed_ms > 0:
            return (count - 1) / elapsed_ms * _MS_PER_SECOND
        return None

    @property
    def prefill_per_second(self) -> float | None:
        """The speed of the prefill, in tokens that were not cached. Time in the projector does not count."""
        elapsed_ms = self.done.prefill_ms if self.done else self.ttft_ms
        if not elapsed_ms or self.prompt_tokens is None or self.cached_tokens is None:
            return None
        prefilled = self.prompt_tokens - self.cached_tokens
        model_ms = elapsed_ms - (self.encode_ms or 0)
        return prefilled / model_ms * _MS_PER_SECOND

    @property
    def gaps_ms(self) -> list[float]:
        """The inter-token latencies. From a server these are the gaps between chunks."""
        return [later.time - earlier.time for earlier, later in pairwise(self.tokens)]

    @property
    def encode_ms(self) -> float | None:
        """The time in the projector. It is None if nothing was encoded."""
        times = [rows.encode_ms for rows in self._image_rows() if rows.encode_ms is not None]
        return round(sum(times), 3) if times else None

    @property
    def image_ms(self) -> float | None:
        """The images' share of the time to first token: in the projector, and then in the model."""
        times = [rows.ms + (rows.encode_ms or 0) for rows in self._image_rows()]
        return round(sum(times), 3) if times else None

    def _image_rows(self) -> list[Projected]:
        prefill = takewhile(lambda batch: batch.phase == "prefill", self.batches)
        return [batch.image for batch in prefill if batch.image]

    def figures(self) -> dict[str, Any]:
        """Everything but the text and the ids, with the keys of `run --json`."""
        loaded = self.loaded or Loaded(name="", source="")
        return {
            "model": loaded.name,
            "label": loaded.label,
            "finish_reason": self.finish_reason,
            "reported_finish_reason": self.reported_finish_reason,
            "seed": self.prompt.seed if self.prompt else None,
            "usage": {
                "prompt_tokens": self.prompt_tokens,
                "cached_tokens": self.cached_tokens,
                "completion_tokens": self.completion_tokens,
                "image_tokens": self.image_tokens,
            },
            "images": [asdict(image) for image in self.prompt.images] if self.prompt else [],
            "projector_device": self.prompt.projector_device if self.prompt else None,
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
            "offload": _offload_figures(loaded.offload),
            "draft": {"drafted": self.done.drafted, "accepted": self.done.accepted} if self.done else None,
            "dropped_messages": self.prompt.dropped if self.prompt else 0,
            "notices": self.notices,
            "error": self.error,
        }


def _offload_figures(offload: Offload | None) -> dict[str, Any]:
    """The same keys whether or not the offload is known."""
    if offload is None:
        return dict.fromkeys(("requested", "layers", "total", "note", "devices"))
    return {
        "requested": offload.requested,
        "layers": offload.layers,
        "total": offload.total,
        "note": offload.note,
        "devices": offload.spans(),
    }
