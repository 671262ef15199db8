"""Embedding with a local model. This runs in the worker."""

from collections.abc import Sequence
from functools import partial

from tokenglass.configs.schema import Settings
from tokenglass.engine import offload
from tokenglass.engine.embedding.assembly import Assembly, packed
from tokenglass.engine.embedding.results import Options, Pooling, Report, Vectors
from tokenglass.engine.embedding.sizing import derive, special_tokens
from tokenglass.engine.events import Notice
from tokenglass.engine.host import Host
from tokenglass.engine.native.embedder import EmbeddingContext


def open_context(host: Host, settings: Settings, pooling: Pooling | None = None) -> EmbeddingContext:
    """The context for these settings. It is kept until another job replaces it."""
    key, context = host.memo.get(__name__, (None, None))
    if key != (settings, pooling) or not context.pointer:
        model = host.model(settings)
        layout, notes = derive(model, settings, pooling)
        context = host.open(settings, lambda model: EmbeddingContext(model, settings, layout, host.cancelled))
        host.memo[__name__] = (settings, pooling), context
        for note in filter(None, [offload.obtained(model, settings).note, *notes]):
            host.emit(Notice(note))
    assert isinstance(context, EmbeddingContext)
    return context


def embed(host: Host, settings: Settings, options: Options, texts: Sequence[str], keep: bool = False) -> Report:
    context = open_context(host, settings, options.pooling)
    layout, (before, after) = context.layout, special_tokens(context.model)
    assert layout.pack and layout.sequences and layout.special is not None

    def run(sequences: list[list[int]]) -> tuple[Vectors, int]:
        return context.embed(sequences), sum(map(len, sequences))

    assembly = Assembly(texts, layout, options, keep, host.progress)
    pieces = assembly.pieces(context.model.vocab.encode, layout.window - layout.special)
    for batch in packed(pieces, layout.pack, layout.sequences, layout.special):
        assembly.add(batch, partial(run, [[*before, *piece.ids, *after] for _, piece in batch]))
    return assembly.finish()
