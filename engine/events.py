"""The typed events of a reply. The TUI, `run`, traces, detectors and `bench` all read this one stream.

A reply is Loaded, Prompt, then Batch, Token and Call events, then Done. Progress, Notice, Log and Grown come at any
point.
Times are milliseconds since the request, stamped where the work happens. None means "not measured".
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, Literal, NamedTuple

from tokenglass.engine import tiles
from tokenglass.engine.markers import PLAIN, Framing

Phase = Literal["prefill", "decode", "draft"]
FinishReason = Literal["stop", "length", "context", "loop", "cancelled", "tool_calls"]
ENDED = ("stop", "tool_calls")  # the reply is whole


@dataclass
class Progress:
    label: str
    done: int = 0
    total: int = 0  # 0 if unknown
    loading_model: bool = False  # the weights are being read, as opposed to any other step


@dataclass
class Notice:
    """Something the user should be told, such as a setting that could not be honoured."""

    text: str


@dataclass
class Log:
    """A line of llama.cpp's own log."""

    level: Literal["debug", "info", "warn", "error"]
    text: str


@dataclass
class Memory:
    """Bytes on one device."""

    device: str
    weights: int = 0
    cache: int = 0
    compute: int = 0

    @property
    def total(self) -> int:
        return self.weights + self.cache + self.compute


@dataclass
class Offload:
    requested: int | str
    layers: int
    total: int  # the blocks, plus one for the output layer
    placement: list[str]  # the device of each layer
    note: str | None = None  # why `layers` is not what was requested

    def spans(self) -> dict[str, str]:
        """Each device's layers, such as {"CPU": "0-18", "RPC0": "19-30"}."""
        found: dict[str, list[int]] = {}
        for layer, device in enumerate(self.placement):
            found.setdefault(device, []).append(layer)
        return {device: f"{at[0]}-{at[-1]}" if len(at) > 1 else str(at[0]) for device, at in found.items()}


@dataclass
class Loaded:
    """The model and runtime as obtained. An endpoint leaves out whatever it does not expose."""

    name: str
    source: str  # the GGUF's path, or the endpoint's URL
    remote: bool = False
    fingerprint: str | None = None
    architecture: str | None = None
    quantisation: str | None = None
    size: int | None = None
    build: str | None = None
    context: int | None = None
    threads: int | None = None
    batch: int | None = None
    ubatch: int | None = None
    flash_attn: bool | None = None
    watch: str = "off"
    kv_bytes: int | None = None
    offload: Offload | None = None
    memory: list[Memory] = field(default_factory=list)
    special_tokens: list[str] = field(default_factory=list)  # those that the template uses or that end a turn
    load_ms: float | None = None
    watch_ends: bool = False  # the graph is read only for the prefill and the first step after it
    adapters: list[str] = field(default_factory=list)  # the fingerprint of each LoRA
    enders: list[str] = field(default_factory=list)  # the tokens that end a turn
    advice: dict[str, tuple[Any, str]] = field(default_factory=dict, compare=False)  # for Settings.advised
    sees: bool | None = None  # whether a server says that it takes images
    trained_context: int | None = None  # as a server tells it
    title: str = ""  # the name that the user knows it by, where `name` is what the file says
    context_limit: int | None = None  # how far a local `context` can grow; equal to it under -c
    has_template: bool | None = field(default=None, compare=False)  # whether the file has a chat template

    @property
    def label(self) -> str:
        """The name with its quantisation, once."""
        name, quantisation = self.title or self.name, self.quantisation or ""
        return name if quantisation.lower() in name.lower() else f"{name} {quantisation}"

    @property
    def can_grow(self) -> bool:
        return (self.context_limit or 0) > (self.context or 0)

    def after(self, grown: "Grown") -> "Loaded":
        return replace(self, context=grown.context, kv_bytes=grown.kv_bytes, memory=grown.memory)


@dataclass
class Grown:
    """The context became larger. These figures replace those of Loaded."""

    position: int  # the tokens that the cache held, and took with it
    context: int
    kv_bytes: int
    memory: list[Memory]


# As the `outputs` of a step with no tokens:
SAVE = -1  # a checkpoint at `start` is made
RESTORE = -2  # the cache goes back to that checkpoint
MOVE = -3  # the cache moves into a new context, which lays a sliding window's cells out anew


class Step(NamedTuple):
    """One call to llama_decode: the cache is cut back to `start`, then `tokens` enter."""

    start: int
    tokens: list[int]
    outputs: int  # how many of the last tokens gave logits


def prefill_steps(ids: list[int], start: int, stops: Iterable[int], batch: int) -> list[Step]:
    """The calls that add `ids[start:]`. None runs across one of `stops`, and only the last gives logits."""
    stretches = pairwise([start, *(at for at in stops if at > start), len(ids)])
    cuts = [span for first, end in stretches for span in tiles.spans(ids, batch, first, end)]
    return [Step(at, ids[at:end], int(end == len(ids))) for at, end in cuts]


@dataclass
class Seen:
    """An image in a prompt, as the projector takes it."""

    digest: str
    name: str
    size: tuple[int, int]
    seen: tuple[int, int] | None  # after scaling; None where the projector does not tell
    tiles: int  # with the overview, if there is one
    tokens: int  # rows from the projector, without the tokens around them
    causal: bool = True  # otherwise a tile's rows all see each other, and must share a micro-batch

    def __str__(self) -> str:
        seen = "seen at {}×{} · ".format(*self.seen) if self.seen else ""
        return f"{seen}{self.tiles} tile{'s' * (self.tiles != 1)} · {self.tokens:,} tokens"


@dataclass
class Exchange:
    """A request as it went to a server, without its headers or query."""

    path: str  # after the server's address; it tells the API
    body: dict[str, Any]
    streamed: bool
    chunks: list[tuple[float, str]] = field(
        default_factory=list
    )  # from the tap: each line of the answer, with its time
    tapped: bool = False  # another client sent it, so the settings that it leaves out are the server's
    missing_images: int = 0  # of a trace's `body`, because their files are not beside it


@dataclass
class Prompt:
    request: int  # counts the requests that this context has served, from 1
    seed: int | None
    text: str | None = None
    ids: list[int] | None = None
    cached: int | None = None
    miss: str | None = None  # why the rest of the cache was not reused
    dropped: int = 0  # the oldest messages after the system prompt that no longer fit
    prefix: str = ""  # the start of the reply, when it is continued or branched
    prefix_ids: list[int] = field(default_factory=list)
    thinking: bool = False  # the template has already opened a reasoning block
    history: list[Step] = field(default_factory=list)  # rebuilds the context's state before this request
    probabilities: str = "the model's logits, before penalties, truncation and temperature"
    boundaries: list[int] = field(default_factory=list)  # where the prefill stopped to make a checkpoint
    framing: Framing = PLAIN  # the markers of a reply under this template
    images: list[Seen] = field(default_factory=list)  # in `ids`, their rows are negative: see tiles.py
    projector: str | None = None  # its file
    projector_fingerprint: str | None = None
    exchange: Exchange | None = None
    loaded: int = 0  # of the cached tokens, how many came from a saved conversation's state on disk


@dataclass
class Reading:
    """A tensor's values as llama.cpp computed them."""

    name: Literal["embeddings", "per_layer"]
    source: str  # a graph node, or "layer_input": llama.cpp's copy, whose values are read but whose shape is assumed
    shape: list[int]  # rows, then width
    norm: float | None  # None if not finite
    fingerprint: str
    matches: bool | None  # whether the rows are the submitted tokens' own; None if there is nothing to compare with
    fault: str | None = None


@dataclass
class Projected:
    """The rows of an image in one micro-batch, as the projector made them."""

    image: str  # the start of its digest
    tile: int
    positions: tuple[int, int]  # the first and last for RoPE; M-RoPE uses fewer of them than there are rows
    norms: tuple[float, float] | None  # of the shortest and longest row; None if not finite
    non_finite: int
    fingerprint: str
    encode_ms: float | None = None  # on a tile's first micro-batch, unless its rows were kept from before
    ms: float = 0.0  # in the model, on the first micro-batch of each call


@dataclass
class Batch:
    """One micro-batch. `readings` and `layer_norms` come from the graph; the rest is what was submitted."""

    request: int
    phase: Phase
    start: int  # position of the first token
    tokens: list[int]
    time: float = 0.0
    kv_used: int = 0  # read from the cache after the call
    readings: list[Reading] = field(default_factory=list)
    layer_norms: list[float | None] = field(default_factory=list)  # None where not finite
    image: Projected | None = None


class Alternative(NamedTuple):
    id: int | None
    text: str
    logprob: float
    final: float | None = None  # the chance of being drawn, after the whole chain
    fate: str = ""  # the stages that moved or removed it, such as "penalties" or "dry, top_p"


@dataclass
class Token:
    """One sampled token and the decode buffers after it. From an endpoint, one chunk, with no id."""

    id: int | None
    piece: str | None  # as the vocabulary spells it
    raw: str  # hex
    text: str  # what was emitted
    time: float
    pending: str = ""  # hex: bytes of a character that is not whole yet
    held: str = ""  # text that could still begin a stop string
    invalid: bool = False  # bytes that are not UTF-8 became U+FFFD
    logprob: float | None = None
    entropy: float | None = None  # nats
    top: list[Alternative] = field(default_factory=list)
    drafted: bool = False
    non_finite: int = 0  # logits that were NaN or +inf
    part: Literal["text", "reasoning"] | None = None  # where a server tells; `text` opens a change with its marker
    forced: bool = False  # not drawn, but put there to close the reasoning at its budget
    masked: float | None = None  # under a grammar: the share of the model's probability that it removed
    allowed: int | None = None  # and the number of tokens that it left


@dataclass
class Call:
    """A tool call. A local one comes whole, after the tokens that spell it. An endpoint's comes in pieces."""

    index: int
    id: str
    name: str
    arguments: str  # JSON; the pieces with one index are to be joined
    time: float


@dataclass
class Done:
    finish_reason: FinishReason
    time: float
    text: str = ""  # what the buffers still held
    cut_character: bool = False  # the reply ended inside a character
    non_finite: bool = False  # no logit was finite, so nothing could be sampled
    kv_used: int | None = None
    prefill_ms: float | None = None
    drafted: int = 0
    accepted: int = 0
    # What an endpoint reports about itself. Locally these are counted from the events.
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    completion_tokens: int | None = None
    tokens_per_second: float | None = None
    reported: str | None = None  # its own finish_reason
    image_tokens: int | None = None
    unread: str | None = None  # evidence from outside the reply that the server read only part of the prompt


@dataclass
class Failed:
    """Takes the place of Done in a trace when the engine or server failed."""

    message: str
    kind: Literal["crashed", "internal", "other"] = "crashed"  # by the error's type
    status: int | None = None  # of a server's answer


Event = Progress | Notice | Log | Loaded | Grown | Prompt | Batch | Token | Call | Done | Failed
Later = Callable[[], Iterable[Event]]  # makes its events when they are sent
