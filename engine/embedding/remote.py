"""Embedding through an endpoint, in chunks short enough that a server which truncates in silence has no cause to."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from tokenglass.configs import EngineError, InputError, Settings
from tokenglass.engine.backend import Listener
from tokenglass.engine.embedding.assembly import Assembly, Placed, packed
from tokenglass.engine.embedding.chunker import Encode, split
from tokenglass.engine.embedding.results import Layout, Options, Report, Vectors
from tokenglass.engine.events import Notice, Progress
from tokenglass.engine.remote.endpoint import Endpoint
from tokenglass.engine.remote.errors import TooLong

WINDOW = 256  # the shortest that common embedding models have
SPARE = 4  # for the special tokens that the server adds
SHORTEST = 16  # a server that refuses this little has another problem
REQUEST_TOKENS, REQUEST_CHUNKS = 4096, 32


def embed(settings: Settings, options: Options, texts: Sequence[str], keep: bool, listener: Listener) -> Report:
    if options.pooling or settings.batch or settings.ubatch:
        raise InputError("--pooling, -b and -ub do not apply with --url: the server chooses them")
    with Endpoint(settings) as endpoint:
        loaded = endpoint.load(listener)
        layout = Layout(loaded.name, _window(settings.context, loaded.context))
        assembly = Assembly(texts, layout, options, keep, lambda *step: listener(Progress(*step)))
        room, counted = layout.window - SPARE, bool(endpoint.count("a"))
        encode: Encode = partial(_tokens, endpoint) if counted else str.encode  # a token is at least one byte
        if not counted and any(len(text.encode(errors="replace")) > room for text in texts):
            listener(Notice(f"The server cannot count tokens, so chunks hold up to {room} bytes; -c sets their size."))
        widths, halved = set[int](), False

        def request(batch: list[Placed]) -> tuple[Vectors, int | None]:
            rows, tokens = endpoint.embed([texts[index][piece.start : piece.end] for index, piece in batch])
            widths.add(len(rows[0]))
            if len(widths) > 1:
                raise EngineError(f"the server returned embeddings of both {min(widths)} and {max(widths)} dimensions")
            with np.errstate(over="ignore"):  # what overflows is reported as not finite
                return np.array(rows, np.float32), tokens

        def send(batch: list[Placed]) -> None:
            nonlocal halved
            if not (batch := [(i, piece) for i, piece in batch if texts[i][piece.own : piece.end].strip()]):
                return  # servers refuse blank input
            try:
                assembly.add(batch, partial(request, batch), counted)
                return
            except TooLong:
                if len(batch) == 1 and len(batch[0][1].ids) <= SHORTEST:
                    raise
            if len(batch) == 1:
                batch, halved = _halves(batch[0], texts, encode), True
            send(batch[: len(batch) // 2])
            send(batch[len(batch) // 2 :])

        for batch in packed(assembly.pieces(encode, room), REQUEST_TOKENS, REQUEST_CHUNKS):
            send(batch)
        if halved:
            listener(Notice("The server refused some chunks as too long, so they were halved; -c sets their size."))
    return assembly.finish()


def _window(asked: int | None, served: int | None) -> int:
    window = min(WINDOW, served or WINDOW) if asked is None else asked or served
    if window is None:
        raise InputError("-c 0 is the model's length, which this server does not report; give a number")
    if served and window > served:
        raise InputError(f"-c {window} is beyond the server's context of {served}")
    if window < SHORTEST:
        raise InputError(f"a chunk size of {window} is too short: an endpoint needs {SHORTEST} tokens or more")
    return window


def _tokens(endpoint: Endpoint, text: str) -> range:
    if (count := endpoint.count(text)) is None:
        raise EngineError("the server stopped answering /tokenize")
    return range(count)


def _halves(placed: Placed, texts: Sequence[str], encode: Encode) -> list[Placed]:
    """A refused piece as shorter ones, without its overlap."""
    index, (_, own, end, ids, _) = placed
    parts = split(texts[index][own:end], encode, len(ids) // 2)
    return [(index, part._replace(start=own + part.start, own=own + part.own, end=own + part.end)) for part in parts]
