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

_SAMPLE_STEP = 7  # two vocabularies are compared at every seventh id
_MIN_AGREEMENT = 0.99  # a GGUF pads its vocabulary, and spells a few added tokens its own way


class EmbeddingTokenizer:
    """The original's tokenizer if it is on disk and no flag overrides the model's, or else llama.cpp's.

    `name` is "tokenizer.json" or "llama.cpp". `encode` gives a text's ids, without special tokens.
    """

    def __init__(self, model: Model, settings: Settings) -> None:
        overridden_keys = forms.overrides(*settings.override_kv)
        is_overridden = any(key.startswith("tokenizer.ggml.") for key in overridden_keys)
        original_tokenizer = None if is_overridden else _original_tokenizer(model)
        self.name = "tokenizer.json" if original_tokenizer else "llama.cpp"
        self.encode = original_tokenizer.encode if original_tokenizer else model.vocab.encode
        is_wordpiece = model.header.metadata.get("tokenizer.ggml.model") == "bert"
        self._may_split_wrongly = is_wordpiece and not original_tokenizer

    def warning(self, texts: Iterable[str]) -> str | None:
        """A warning, if llama.cpp's WordPiece must take a text that it is known to split wrongly."""
        if not self._may_split_wrongly or not any(_has_hangul_or_vowel_signs(text) for text in texts):
            return None
        return (
            "llama.cpp can split Korean, and scripts with vowel signs such as Devanagari, into other tokens than a "
            "model was trained on, so those vectors may be wrong. "
            "Put the original's tokenizer.json beside the GGUF."
        )


def _has_hangul_or_vowel_signs(text: str) -> bool:
    """Whether a text has characters that llama.cpp's WordPiece normalises in its own way.

    Hangul syllables decompose into letters, and a vowel sign is a mark that is no accent.
    """
    return any("가" <= character <= "힣" or unicodedata.category(character) == "Mc" for character in set(text))


def _original_tokenizer(model: Model) -> TokenizerFile | None:
    """The first tokenizer.json that has this model's vocabulary: a folder of several models may hold another's."""
    for file in _tokenizer_files(model.header):
        try:
            tokenizer = TokenizerFile(read_text(file, SIZE_LIMIT))
        except Exception:  # tokenizers raises bare exceptions
            continue
        if _same_vocabulary(tokenizer, model):
            return tokenizer
    return None


def _tokenizer_files(header: Header) -> list[Path]:
    """Those that exist of: the copy kept with a conversion, the one beside the GGUF, and its source checkpoint's."""
    files = [converted.kept_tokenizer(header.path), header.path.with_name("tokenizer.json")]
    source = original.named_in(header)
    in_source = tokenizer_json(source) if source else None
    if in_source:
        files.append(in_source)
    return [file for file in files if file.is_file()]


def _same_vocabulary(tokenizer: TokenizerFile, model: Model) -> bool:
    """Whether a tokenizer has no more ids than the model, has most of a sample of them, and spells those alike."""
    if tokenizer.id_to_token(model.vocab.size) is not None:
        return False
    sample = range(0, model.vocab.size, _SAMPLE_STEP)
    known = 0
    agreeing = 0
    for token in sample:
        piece = tokenizer.id_to_token(token)
        if piece is None:
            continue
        known += 1
        if _without_word_marks(piece) == _without_word_marks(model.vocab.piece(token)):
            agreeing += 1
    return known > len(sample) / 2 and agreeing >= _MIN_AGREEMENT * known


def _without_word_marks(piece: str) -> str:
    """A piece without WordPiece's mark for continuing a word, or its GGUF's for starting one."""
    return piece.removeprefix("▁").removeprefix("##")
