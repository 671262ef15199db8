"""The Python API: texts in, unit vectors out, from a local model or an endpoint."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from tokenglass.configs import EngineError, InputError, Settings
from tokenglass.engine.backend import Listener, ignore
from tokenglass.engine.embedding.handles import job
from tokenglass.engine.embedding.results import Combine, Options, Pooling, Report, Vectors
from tokenglass.engine.local.engine import Engine
from tokenglass.engine.models.sources.stores import EMBEDDER


class Embedder(AbstractContextManager["Embedder"]):
    """Embeds texts of any length, each as one unit vector.

    Keyword arguments beyond the three named are settings, such as `model`, `context`, `threads` and `url`.
    """

    def __init__(
        self,
        settings: Settings | None = None,
        *,
        pooling: Pooling | None = None,
        combine: Combine = "weighted",
        overlap: int = 0,
        **values: Any,
    ) -> None:
        settings = (settings or Settings()).changed(values)
        if settings.model is None and not settings.url:
            settings = settings.changed(model=EMBEDDER)
        self.settings = settings
        self.options = Options(pooling, combine, overlap)
        self.engine = Engine(settings)

    def run(self, texts: Iterable[str], *, chunk_vectors: bool = False, listener: Listener = ignore) -> Report:
        """Embed each text. One that cannot be embedded gets an `error` and does not stop the others."""
        texts = [texts] if isinstance(texts, str) else list(texts)
        if not all(isinstance(text, str) for text in texts):
            raise InputError("only text can be embedded")
        if self.settings.url:
            from tokenglass.engine.embedding import remote

            return remote.embed(self.settings, self.options, texts, chunk_vectors, listener)
        return self.engine.call(job.embed, self.settings, self.options, texts, chunk_vectors, listener=listener)

    def embed(self, texts: str | Iterable[str]) -> Vectors:
        """A unit vector for a text, or a row for each of several. Raises if any cannot be embedded."""
        vectors = []
        for index, document in enumerate(self.run(texts).documents):
            if document.vector is None:
                error_type = EngineError if document.engine_fault else InputError
                raise error_type(f"text {index} {document.error}")
            vectors.append(document.vector)
        if not vectors:
            raise InputError("there is nothing to embed")
        return vectors[0] if isinstance(texts, str) else np.stack(vectors)

    def close(self) -> None:
        self.engine.close()

    def __exit__(self, *_: object) -> None:
        self.close()
