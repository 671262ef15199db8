"""Embedding with a local model. This runs in the worker."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from tokenglass.configs import Settings
from tokenglass.engine.embedding.assembly import Assembly, packed
from tokenglass.engine.embedding.layout import derive_layout, special_tokens
from tokenglass.engine.embedding.results import Options, Pooling, Report, Vectors
from tokenglass.engine.embedding.tokenizer import EmbeddingTokenizer
from tokenglass.engine.events import Notice
from tokenglass.engine.native.embedder import EmbeddingContext
from tokenglass.engine.worker import offload
from tokenglass.engine.worker.lab import Lab
from tokenglass.engine.worker.model import Model


class _SizedContext(EmbeddingContext):
    """An embedding context sized for its model, with the layout and the tokenizer that go with it."""

    def __init__(self, lab: Lab, model: Model, settings: Settings, pooling: Pooling | None) -> None:
        layout, notes = derive_layout(model, settings, pooling)
        assert layout.batch and layout.sequences and layout.pooling  # only an endpoint's layout lacks them
        super().__init__(model, settings, layout.batch, layout.sequences, layout.pooling, lab.cancelled)
        self.model = model
        self.tokenizer = EmbeddingTokenizer(model, settings)
        self.layout = replace(layout, tokenizer=self.tokenizer.name)

        offload_note = offload.obtained(model, settings).note
        if offload_note:
            lab.emit(Notice(offload_note))
        for note in notes:
            lab.emit(Notice(note))


def embed(lab: Lab, settings: Settings, options: Options, texts: Sequence[str], chunk_vectors: bool = False) -> Report:
    """Embed each text, in as many chunks as it needs. With `chunk_vectors`, the report also has each chunk's vector."""
    context = _open_context(lab, settings, options.pooling)
    layout = context.layout
    assert layout.pack and layout.sequences and layout.special is not None  # only an endpoint's layout lacks them
    before, after = special_tokens(context.model)
    warning = context.tokenizer.warning(texts)
    if warning:
        lab.emit(Notice(warning))

    assembly = Assembly(texts, layout, options, chunk_vectors, lab.progress)
    pieces = assembly.pieces(context.tokenizer.encode, room=layout.window - layout.special)
    for batch in packed(pieces, layout.pack, layout.sequences, layout.special):
        sequences = [[*before, *piece.ids, *after] for _, piece in batch]
        assembly.add(batch, partial(_embed_batch, context, sequences))
    return assembly.finish()


def _open_context(lab: Lab, settings: Settings, pooling: Pooling | None) -> _SizedContext:
    """The context for these settings. It is kept until another job replaces it."""
    # The context and the batch are marked as given, even if unset, so that the model's advice leaves them alone:
    # Ollama's num_ctx often exceeds what an encoder can take, and the window is derived from the model anyway.
    settings = settings.changed(context=settings.context, batch=settings.batch)
    settings = lab.advised(settings)
    return lab.keep_context((settings, pooling), settings, lambda model: _SizedContext(lab, model, settings, pooling))


def _embed_batch(context: EmbeddingContext, sequences: list[list[int]]) -> tuple[Vectors, int]:
    """A vector for each sequence, and the number of tokens that the model read."""
    return context.embed(sequences), sum(len(ids) for ids in sequences)
