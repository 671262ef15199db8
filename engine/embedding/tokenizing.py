"""Choosing an embedder's tokenizer. llama.cpp's WordPiece gives other ids than a model was trained on, in some scripts.

The vector is then wrong, and nothing in it shows that. So the original's tokenizer.json is used where it is on disk.
"""

import unicodedata
from collections.abc import Iterable
from pathlib import Path

from tokenglass.configs import Settings, forms, read_text
from tokenglass.engine.models.gguf.header import Header
from tokenglass.engine.models.sources import converted, original
from tokenglass.engine.models.sources.locate import tokenizer_json
from tokenglass.engine.models.tokenizer_file import SIZE_LIMIT, TokenizerFile
from tokenglass.engine.worker.model import Model

_SAMPLE_STEP = 7  # every seventh piece is compared
_LEAST_AGREEMENT = 0.99  # a GGUF pads its vocabulary, and spells a few added tokens its own way


class Tokenizer:
    """`name` is "tokenizer.json" or "llama.cpp". `encode` gives a text's ids, without special tokens."""

    def __init__(self, model: Model, settings: Settings) -> None:
        self._wordpiece = model.header.metadata.get("tokenizer.ggml.model") == "bert"
        overridden = any(key.startswith("tokenizer.ggml.") for key in forms.overrides(*settings.override_kv))
        self._original = None if overridden else _original(model)
        self.name = "tokenizer.json" if self._original else "llama.cpp"
        self.encode = self._original.encode if self._original else model.vocab.encode

    def warning(self, texts: Iterable[str]) -> str | None:
        """A warning, if llama.cpp's WordPiece must take a text that it is known to split wrongly."""
        if self._original or not self._wordpiece or not any(map(_splits_differently, texts)):
            return None
        return (
            "llama.cpp can split Korean, and scripts with vowel signs such as Devanagari, into other tokens than a "
            "model was trained on, so those vectors may be wrong. "
            "Put the original's tokenizer.json beside the GGUF."
        )


def _splits_differently(text: str) -> bool:
    """Hangul syllables decompose into letters, and a vowel sign is a mark that is no accent."""
    return any("가" <= char <= "힣" or unicodedata.category(char) == "Mc" for char in set(text))


def _candidates(header: Header) -> list[Path]:
    source = original.named_in(header)
    files = [converted.kept_tokenizer(header.path), header.path.with_name("tokenizer.json")]
    named = tokenizer_json(source) if source else None
    return [file for file in (*files, named) if file and file.is_file()]


def _original(model: Model) -> TokenizerFile | None:
    """The first that has this model's vocabulary: a folder of several models may hold another's."""
    for file in _candidates(model.header):
        try:
            tokenizer = TokenizerFile(read_text(file, SIZE_LIMIT))
        except Exception:  # tokenizers raises bare exceptions
            continue
        if _same_vocabulary(tokenizer, model):
            return tokenizer
    return None


def _same_vocabulary(tokenizer: TokenizerFile, model: Model) -> bool:
    if tokenizer.id_to_token(model.vocab.size) is not None:
        return False
    pieces = {token: tokenizer.id_to_token(token) for token in range(0, model.vocab.size, _SAMPLE_STEP)}
    known = {token: piece for token, piece in pieces.items() if piece is not None}
    agreeing = sum(_bare(piece) == _bare(model.vocab.piece(token)) for token, piece in known.items())
    return len(known) > len(pieces) / 2 and agreeing >= _LEAST_AGREEMENT * len(known)


def _bare(piece: str) -> str:
    """WordPiece marks the pieces that continue a word, and its GGUF those that start one."""
    return piece.removeprefix("▁").removeprefix("##")
