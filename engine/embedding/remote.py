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

_DEFAULT_WINDOW = 256  # tokens; the shortest that common embedding models have
_SPECIAL_TOKENS = 4  # left free in each chunk, for those that the server adds
_SHORTEST_WINDOW = 16  # a server that refuses this little has another problem
_TOKENS_PER_REQUEST = 4096
_CHUNKS_PER_REQUEST = 32


def embed(
    settings: Settings, options: Options, texts: Sequence[str], chunk_vectors: bool, listener: Listener
) -> Report:
    """Embed each text through the server at `settings.url`. `chunk_vectors` asks for each chunk's own vector too."""
    if options.pooling or settings.batch or settings.ubatch:
        raise InputError("--pooling, -b and -ub do not apply with --url: the server chooses them")

    def report_progress(label: str, done: int, total: int) -> None:
        listener(Progress(label, done, total))

    with Endpoint(settings) as endpoint:
        loaded = endpoint.load(listener)
        layout = Layout(loaded.name, _window(settings.context, loaded.context))
        room = layout.window - _SPECIAL_TOKENS
        assembly = Assembly(texts, layout, options, chunk_vectors, report_progress)
        sender = _Sender(endpoint, texts, assembly)
        if not sender.counts_tokens and any(len(text.encode(errors="replace")) > room for text in texts):
            listener(Notice(f"The server cannot count tokens, so chunks hold up to {room} bytes; -c sets their size."))
        for batch in packed(assembly.pieces(sender.encode, room), _TOKENS_PER_REQUEST, _CHUNKS_PER_REQUEST):
            sender.send(batch)
        if sender.has_halved:
            listener(Notice("The server refused some chunks as too long, so they were halved; -c sets their size."))
    return assembly.finish()


def _window(asked: int | None, server_context: int | None) -> int:
    """The most tokens in a chunk, from the value of -c and the server's context, either of which may be unknown."""
    if asked is None:
        window = min(_DEFAULT_WINDOW, server_context or _DEFAULT_WINDOW)
    elif asked:
        window = asked
    elif server_context is not None:
        window = server_context
    else:
        raise InputError("-c 0 is the model's length, which this server does not report; give a number")
    if server_context and window > server_context:
        raise InputError(f"-c {window} is beyond the server's context of {server_context}")
    if window < _SHORTEST_WINDOW:
        raise InputError(f"a chunk size of {window} is too short: an endpoint needs {_SHORTEST_WINDOW} tokens or more")
    return window


class _Sender:
    """Sends batches of pieces to the server and adds their vectors to the assembly. It halves what is refused."""

    def __init__(self, endpoint: Endpoint, texts: Sequence[str], assembly: Assembly) -> None:
        self._endpoint = endpoint
        self._texts = texts
        self._assembly = assembly
        self._dimensions: int | None = None  # of the vectors so far
        self.has_halved = False  # a single piece
        self.counts_tokens = bool(endpoint.count("a"))
        # A token is at least one byte, so bytes are a safe measure for a server that cannot count.
        self.encode: Encode = self._placeholder_ids if self.counts_tokens else str.encode

    def send(self, batch: list[Placed]) -> None:
        """Embed a batch. If it is too long, embed its halves; a single piece is cut shorter first."""
        batch = [placed for placed in batch if not self._is_blank(placed)]  # servers refuse blank input
        if not batch:
            return
        try:
            self._assembly.add(batch, partial(self._request, batch), self.counts_tokens)
            return
        except TooLong:
            _, first_piece = batch[0]
            if len(batch) == 1 and len(first_piece.ids) <= _SHORTEST_WINDOW:
                raise
        if len(batch) == 1:
            batch = self._halves(batch[0])
            self.has_halved = True
        middle = len(batch) // 2
        self.send(batch[:middle])
        self.send(batch[middle:])

    def _request(self, batch: list[Placed]) -> tuple[Vectors, int | None]:
        """The vectors of a batch, and the tokens that the server says it read."""
        rows, tokens = self._endpoint.embed([self._texts[index][piece.start : piece.end] for index, piece in batch])
        dimensions = len(rows[0])
        if self._dimensions is not None and dimensions != self._dimensions:
            fewer, more = sorted([dimensions, self._dimensions])
            raise EngineError(f"the server returned embeddings of both {fewer} and {more} dimensions")
        self._dimensions = dimensions
        with np.errstate(over="ignore"):  # what overflows is reported as not finite
            return np.array(rows, np.float32), tokens

    def _placeholder_ids(self, text: str) -> range:
        """As many ids as the server counts in a text. Only their number is ever used."""
        count = self._endpoint.count(text)
        if count is None:
            raise EngineError("the server stopped answering /tokenize")
        return range(count)

    def _is_blank(self, placed: Placed) -> bool:
        index, piece = placed
        return not self._texts[index][piece.own_start : piece.end].strip()

    def _halves(self, placed: Placed) -> list[Placed]:
        """A refused piece as shorter ones, without its overlap."""
        index, piece = placed
        offset = piece.own_start
        halves = split(self._texts[index][offset : piece.end], self.encode, len(piece.ids) // 2)
        return [
            (index, half._replace(start=offset + half.start, own_start=offset + half.own_start, end=offset + half.end))
            for half in halves
        ]
