"""Embedding with a local model. This runs in the worker."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from tokenglass.configs import Settings
from tokenglass.engine.embedding.assembly import Assembly, packed
from tokenglass.engine.embedding.results import Options, Pooling, Report, Vectors
from tokenglass.engine.embedding.sizing import derive, special_tokens
from tokenglass.engine.embedding.tokenizing import Tokenizer
from tokenglass.engine.events import Notice
from tokenglass.engine.native.embedder import EmbeddingContext
from tokenglass.engine.worker import offload
from tokenglass.engine.worker.lab import Lab
from tokenglass.engine.worker.model import Model


class _Embedding(EmbeddingContext):
    def __init__(self, lab: Lab, model: Model, settings: Settings, pooling: Pooling | None) -> None:
        self.model, (layout, notes) = model, derive(model, settings, pooling)
        assert layout.batch and layout.sequences and layout.pooling
        super().__init__(model, settings, layout.batch, layout.sequences, layout.pooling, lab.cancelled)
        self.tokenizer = Tokenizer(model, settings)
        self.layout = replace(layout, tokenizer=self.tokenizer.name)
        for note in filter(None, [offload.obtained(model, settings).note, *notes]):
            lab.emit(Notice(note))


def open_context(lab: Lab, settings: Settings, pooling: Pooling | None = None) -> _Embedding:
    """The context for these settings. It is kept until another job replaces it."""
    # Ollama's num_ctx often exceeds what an encoder can take, and the window is derived from the model anyway.
    settings = lab.advised(settings.changed(context=settings.context, batch=settings.batch))
    return lab.kept((settings, pooling), settings, lambda model: _Embedding(lab, model, settings, pooling))


def embed(lab: Lab, settings: Settings, options: Options, texts: Sequence[str], keep: bool = False) -> Report:
    context = open_context(lab, settings, options.pooling)
    layout, (before, after) = context.layout, special_tokens(context.model)
    assert layout.pack and layout.sequences and layout.special is not None

    def run(sequences: list[list[int]]) -> tuple[Vectors, int]:
        return context.embed(sequences), sum(map(len, sequences))

    warning = context.tokenizer.warning(texts)
    if warning:
        lab.emit(Notice(warning))
    assembly = Assembly(texts, layout, options, keep, lab.progress)
    pieces = assembly.pieces(context.tokenizer.encode, layout.window - layout.special)
    for batch in packed(pieces, layout.pack, layout.sequences, layout.special):
        assembly.add(batch, partial(run, [[*before, *piece.ids, *after] for _, piece in batch]))
    return assembly.finish()
