"""Embedding documents of any length. docs/embeddings.md describes it."""

from tokenglass.engine.embedding.api import Embedder
from tokenglass.engine.embedding.results import Chunk, Document, Layout, Options, Report

__all__ = ["Chunk", "Document", "Embedder", "Layout", "Options", "Report"]
