"""The typed events of a reply. The TUI, `run`, traces, detectors and `bench` all read this one stream.

    Loaded              the model and how it runs
    Prompt              what it was given
    Batch               tokens that went into it, for a local model     ┐
    Token               a token that came out                           ├ many of these, interleaved
    Call                a tool call                                     ┘
    Received            a server's response, as it was sent
    Done                why the reply ended

Progress, Notice, Log and Grown can come at any point. In a trace, Failed may stand in place of Done. The other types
here are parts of those events.

A `time` is in milliseconds since the request, stamped where the work happens. None means "not measured". Traces store
these types by the names of their fields (`diagnostics/traces/codec.py`).
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, Literal, NamedTuple

from tokenglass.engine import tiles
from tokenglass.engine.markers import PLAIN, Framing

Phase = Literal[
    "prefill",  # the prompt
    "decode",  # the token that was just sampled
    "draft",  # that token, and a guess at the next ones to be checked in the same call
]
FinishReason = Literal[
    "stop",  # an end token or a stop string
    "length",  # the limit on the reply's tokens
    "context",  # the context is full
    "loop",  # Tokenglass stopped a runaway loop
    "cancelled",
    "tool_calls",  # the model ended its turn to wait for results
]
ENDED = ("stop", "tool_calls")  # the finish reasons of a reply that is whole


# At any point


@dataclass
class Progress:
    """How far a slow step has come."""

    label: str
    done: int = 0
    total: int = 0  # 0 if unknown
    loading_model: bool = False  # the weights are being read, as opposed to any other step
    check: str | None = None  # the doctor's running check and its place in the run, as "file.loads (2 of 45)"


@dataclass
class Notice:
    """Something the user should be told, such as a setting that could not be honoured."""

    text: str


@dataclass
class Log:
    """A line of llama.cpp's own log."""

    level: Literal["debug", "info", "warn", "error"]
    text: str


# The model


@dataclass
class Memory:
    """The bytes that a model and its context take on one device."""

    device: str
    weights: int = 0
    cache: int = 0  # the KV cache
    compute: int = 0  # the buffers for the graph's intermediate values

    @property
    def total(self) -> int:
        return self.weights + self.cache + self.compute


@dataclass
class Offload:
    """How many layers were to run off the CPU, and where they do run."""

    requested: int | str  # what -ngl asked for
    layers: int  # how many were offloaded
    total: int  # the blocks, plus one for the output layer
    placement: list[str]  # the device of each layer
    note: str | None = None  # why `layers` is not what was requested

    def spans(self) -> dict[str, str]:
        """Each device's layers, such as {"CPU": "0-18", "RPC0": "19-30"}."""
        layers_by_device: dict[str, list[int]] = {}
        for layer, device in enumerate(self.placement):
            layers_by_device.setdefault(device, []).append(layer)
        spans = {}
        for device, layers in layers_by_device.items():
            spans[device] = f"{layers[0]}-{layers[-1]}" if len(layers) > 1 else str(layers[0])
        return spans


@dataclass
class Loaded:
    """The model and its runtime, as obtained and not as requested. A server's has only what the server tells."""

    name: str  # what the file or the server calls the model
    source: str  # the GGUF's path, or the endpoint's URL
    remote: bool = False  # it runs on a server
    fingerprint: str | None = None  # a hash that tells GGUF files apart wherever they are stored
    architecture: str | None = None
    quantisation: str | None = None
    size: int | None = None  # of the model, in bytes
    build: str | None = None  # the version of llama.cpp, or of the server
    context: int | None = None  # how many tokens the context holds at present
    threads: int | None = None
    batch: int | None = None  # the most tokens in one call to llama_decode
    ubatch: int | None = None  # the most tokens in one micro-batch, which is one pass through the graph
    flash_attn: bool | None = None
    watch: str = "off"  # what is read back from the graph into each Batch: "off", "embeddings" or "layers"
    kv_bytes: int | None = None  # the size of the KV cache
    offload: Offload | None = None
    memory: list[Memory] = field(default_factory=list)
    special_tokens: list[str] = field(default_factory=list)  # those that the template uses or that end a turn
    load_ms: float | None = None
    watch_ends: bool = False  # the graph is read only for the prefill and the first step after it
    adapters: list[str] = field(default_factory=list)  # the fingerprint of each LoRA
    enders: list[str] = field(default_factory=list)  # the end tokens; traces and the API fix this name
    # The model's own defaults, as a value and its origin by the setting's name. `Settings.advised` applies them.
    advice: dict[str, tuple[Any, str]] = field(default_factory=dict, compare=False)
    sees: bool | None = None  # whether a server says that it takes images
    trained_context: int | None = None  # the context that the model was trained for, as a server tells it
    title: str = ""  # the name that the user knows it by, where `name` is what the file says
    context_limit: int | None = None  # how far a local `context` can grow; equal to it under -c
    has_template: bool | None = field(default=None, compare=False)  # whether the file has a chat template
    threads_batch: int | None = None  # for a call of several tokens

    @property
    def label(self) -> str:
        """The name to show, with the quantisation unless the name already has it."""
        name = self.title or self.name
        if not self.quantisation or self.quantisation.lower() in name.lower():
            return name
        return f"{name} {self.quantisation}"

    @property
    def can_grow(self) -> bool:
        return (self.context_limit or 0) > (self.context or 0)

    def after(self, grown: "Grown") -> "Loaded":
        """A copy with the figures of the larger context."""
        return replace(self, context=grown.context, kv_bytes=grown.kv_bytes, memory=grown.memory)


@dataclass
class Grown:
    """The context became larger. These figures replace those of Loaded."""

    position: int  # how many tokens the cache held, and took with it
    context: int
    kv_bytes: int
    memory: list[Memory]


# The prompt


class Step(NamedTuple):
    """One entry in the journal of a context. Replaying the journal rebuilds the context's state exactly.

    With tokens, it is a call to llama_decode: the cache is cut back to `start`, and then `tokens` enter. Without any,
    `outputs` is SAVE, RESTORE or MOVE.
    """

    start: int
    tokens: list[int]
    outputs: int  # how many of the last tokens gave logits


SAVE = -1  # a checkpoint is made at `start`
RESTORE = -2  # the cache goes back to that checkpoint
MOVE = -3  # the cache moves into a new context, which lays a sliding window's cells out anew


def prefill_steps(ids: list[int], start: int, stops: Iterable[int], batch: int) -> list[Step]:
    """The calls that add `ids[start:]`. None runs across one of `stops`, and only the last gives logits."""
    later_stops = [stop for stop in stops if stop > start]
    steps = []
    for stretch_start, stretch_end in pairwise([start, *later_stops, len(ids)]):
        for call_start, call_end in tiles.spans(ids, batch, stretch_start, stretch_end):
            outputs = 1 if call_end == len(ids) else 0
            steps.append(Step(call_start, ids[call_start:call_end], outputs))
    return steps


@dataclass
class PromptImage:
    """An image in a prompt, as the projector takes it. The projector turns pixels into rows of embeddings."""

    digest: str  # SHA-256 of its file
    name: str
    size: tuple[int, int]  # its own width and height
    seen: tuple[int, int] | None  # its size after scaling; None where the projector does not tell
    tiles: int  # how many pieces it is encoded in, counting the overview of the whole if there is one
    tokens: int  # rows from the projector, without the tokens around them
    causal: bool = True  # otherwise a tile's rows all see each other, and must share a micro-batch

    def __str__(self) -> str:
        return " · ".join(self.facts())

    def facts(self) -> list[str]:
        """Its scaled size, if that is known, and then its tiles and its tokens."""
        facts = []
        if self.seen:
            width, height = self.seen
            facts.append(f"seen at {width}×{height}")
        facts.append("1 tile" if self.tiles == 1 else f"{self.tiles} tiles")
        facts.append(f"{self.tokens:,} tokens")
        return facts


@dataclass
class Exchange:
    """A request as it went to a server, without its headers or query."""

    path: str  # what follows the server's address; it tells which API this is
    body: dict[str, Any]
    streamed: bool  # the answer came in chunks, and not all at once
    # From the tap: each line of the server's answer, after its time.
    chunks: list[tuple[float, str]] = field(default_factory=list)
    tapped: bool = False  # another client sent it, so the settings that it leaves out are the server's
    missing_images: int = 0  # how many images a trace's `body` lacks, because their files are not beside the trace


@dataclass
class Prompt:
    """What the model was given, and how much of that the cache already had."""

    request: int  # counts the requests that this context has served, from 1
    seed: int | None
    text: str | None = None  # as the template rendered it; a server does not tell it
    ids: list[int] | None = None  # all the tokens before the first that is sampled
    cached: int | None = None  # how many of them needed no prefill
    miss: str | None = None  # why the rest of the cache was not reused
    dropped: int = 0  # how many of the oldest messages after the system prompt no longer fit
    prefix: str = ""  # the start of the reply, when it is continued or branched
    prefix_ids: list[int] = field(default_factory=list)  # the same, as tokens
    thinking: bool = False  # the template has already opened a reasoning block
    history: list[Step] = field(default_factory=list)  # rebuilds the context's state before this request
    # In words, the stage of sampling that each Token's `logprob`, `entropy` and `top` are taken at.
    probabilities: str = "the model's logits, before penalties, truncation and temperature"
    boundaries: list[int] = field(default_factory=list)  # the positions at which the prefill stopped for a checkpoint
    framing: Framing = PLAIN  # the markers of a reply under this template
    images: list[PromptImage] = field(default_factory=list)  # in `ids`, their rows are negative: see tiles.py
    projector: str | None = None  # the path of the projector's file
    projector_fingerprint: str | None = None
    projector_device: str | None = None  # such as CPU or CUDA0
    exchange: Exchange | None = None  # the request itself, if it went to a server
    loaded: int = 0  # how many of the cached tokens came from a saved conversation's disk cache


# What goes into the model


@dataclass
class InputReading:
    """One input of the graph, read back after llama.cpp computed it and checked against the submitted tokens."""

    name: Literal["embeddings", "per_layer"]  # the tokens' embeddings, or the further input that Gemma has per layer
    source: str  # a graph node, or "layer_input": llama.cpp's copy, whose values are read but whose shape is assumed
    shape: list[int]  # rows, then width
    norm: float | None  # None if not finite
    fingerprint: str  # CRC-32 of the values
    matches: bool | None  # whether the rows are the submitted tokens' own; None if there is nothing to compare with
    fault: str | None = None  # in what way they are not


@dataclass
class Projected:
    """The rows of an image in one micro-batch, as the projector made them."""

    image: str  # the start of its digest
    tile: int  # the number of the tile that the rows belong to
    positions: tuple[int, int]  # the first and last for RoPE; M-RoPE uses fewer of them than there are rows
    norms: tuple[float, float] | None  # of the shortest and the longest row; None if not finite
    non_finite: int  # how many values are NaN or infinite
    fingerprint: str  # CRC-32 of the values
    encode_ms: float | None = None  # time in the projector; only on a tile's first micro-batch, and if it was encoded
    ms: float = 0.0  # time in the model; only on the first micro-batch of each call


@dataclass
class Batch:
    """One micro-batch. `readings` and `layer_norms` come from the graph; the rest is what was submitted."""

    request: int  # as in Prompt
    phase: Phase
    start: int  # the position of the first token
    tokens: list[int]
    time: float = 0.0
    kv_used: int = 0  # how many tokens the cache holds, read from it after the call
    readings: list[InputReading] = field(default_factory=list)
    layer_norms: list[float | None] = field(default_factory=list)  # of each layer's output; None where not finite
    image: Projected | None = None  # if the tokens are an image's rows


# What comes out


class Alternative(NamedTuple):
    """One of the likeliest tokens at a position."""

    id: int | None
    text: str
    logprob: float
    final: float | None = None  # the chance of being drawn, after the whole chain of samplers
    fate: str = ""  # the samplers that moved or removed it, such as "penalties" or "dry, top_p"


@dataclass
class Token:
    """One sampled token, and the decode buffers after it. From a server it is one chunk, with no id.

    A token's bytes pass two buffers on their way to `text` (`engine/text/decoder.py`). `pending` keeps the start of a
    UTF-8 character until the rest has come, and `held` keeps text while it could be the start of a stop string.
    """

    id: int | None
    piece: str | None  # as the vocabulary spells it, such as `Ġnews`
    raw: str  # its bytes, in hex
    text: str  # what it released from the buffers, which may be nothing, or more than its own text
    time: float
    pending: str = ""  # in hex
    held: str = ""
    invalid: bool = False  # bytes that are not UTF-8 became U+FFFD
    logprob: float | None = None
    entropy: float | None = None  # of the distribution that it was drawn from, in nats
    top: list[Alternative] = field(default_factory=list)
    drafted: bool = False  # a draft had guessed it, and the draw agreed
    non_finite: int = 0  # how many logits were NaN or +inf
    # Which part of the reply it is, if a server tells. Where the part changes, `text` begins with the marker for that.
    part: Literal["text", "reasoning"] | None = None
    forced: bool = False  # it was not drawn, but put there to close the reasoning at its budget
    masked: float | None = None  # under a grammar: the share of the model's probability that the grammar removed
    allowed: int | None = None  # under a grammar: how many tokens it left to choose from


@dataclass
class Call:
    """A tool call. A local one comes whole, after the tokens that spell it. A server's comes in pieces."""

    index: int  # which of the reply's calls this is; the pieces with one index are to be joined
    id: str
    name: str
    arguments: str  # JSON, or a piece of it
    time: float


@dataclass
class Received:
    """A server's response before it was read, for judging its form. A trace keeps the findings, and not this."""

    api: str  # the name of the API that it is in
    request: dict[str, Any] | None = field(repr=False)  # the body that it answers, if that is known
    body: bytes = field(repr=False)
    streamed: bool  # the request asked for a stream
    complete: bool  # the server ended it, and not the client or the network
    from_file: bool = False
    quotable: bool = True  # False if its chunks spell a key


@dataclass
class Done:
    """The end of a reply."""

    finish_reason: FinishReason
    time: float
    text: str = ""  # what the decode buffers still held
    cut_character: bool = False  # the reply ended inside a character
    non_finite: bool = False  # no logit was finite, so nothing could be sampled
    kv_used: int | None = None  # how many tokens the cache holds
    prefill_ms: float | None = None
    drafted: int = 0  # how many tokens were guessed by drafts
    accepted: int = 0  # how many of those were right
    # What a server reports about itself. For a local model, Reply counts these from the events.
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    completion_tokens: int | None = None
    tokens_per_second: float | None = None
    reported: str | None = None  # its own word for the finish reason
    image_tokens: int | None = None
    unread: str | None = None  # evidence from outside the reply that the server read only part of the prompt
    maybe_cut: bool = False  # a server calls the reply whole, but there are signs that a limit ended it
    load_ms: float | None = None  # that a server says it spent on loading its model
    decode_ms: float | None = None  # and on writing the reply
    other_load: float | None = None  # how many CPUs other programs kept busy during a local reply, on average

    @property
    def ended(self) -> bool:
        """Whether the reply is known to be whole."""
        return self.finish_reason in ENDED and not self.maybe_cut


@dataclass
class Failed:
    """Takes the place of Done in a trace when the engine or the server failed."""

    message: str
    kind: Literal["crashed", "internal", "other"] = "crashed"  # for Crashed, InternalError and any other error
    status: int | None = None  # the HTTP status of a server's answer


Event = Progress | Notice | Log | Loaded | Grown | Prompt | Batch | Token | Call | Received | Done | Failed
# Events that the worker makes only when it sends them, so that the work does not come between two tokens.
Later = Callable[[], Iterable[Event]]
