"""A model's vocabulary: text to tokens, tokens to bytes."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenglass.configs import InputError, Settings
from tokenglass.engine.native import overrides
from tokenglass.engine.native.lib import captured, llama, reason


class Vocab:
    def __init__(self, model: Any) -> None:
        self.pointer = llama.llama_model_get_vocab(model)
        self.size: int = llama.llama_vocab_n_tokens(self.pointer)
        self.bos: int = llama.llama_vocab_bos(self.pointer)  # -1 if there is none
        self.eos: int = llama.llama_vocab_eos(self.pointer)
        self.add_bos: bool = llama.llama_vocab_get_add_bos(self.pointer)
        self._bytes: dict[int, bytes] = {}

    @staticmethod
    @contextmanager
    def open(path: Path, settings: Settings | None = None) -> Iterator["Vocab"]:
        """Load a GGUF's vocabulary without its weights."""
        params = llama.llama_model_default_params()
        params.vocab_only, params.kv_overrides = True, overrides.metadata(settings or Settings())
        with captured(quiet=True) as log:
            model = llama.llama_model_load_from_file(os.fsencode(path), params)
        if not model:
            raise InputError(f"llama.cpp cannot read the vocabulary of {path}: {reason(log)}")
        try:
            yield (vocab := Vocab(model))
        finally:
            del vocab.pointer
            llama.llama_model_free(model)

    def encode(self, text: str, *, parse_special: bool = False, add_special: bool = False) -> list[int]:
        if llama.llama_vocab_type(self.pointer) == llama.LLAMA_VOCAB_TYPE_NONE:
            raise InputError("the model file has no tokenizer")
        data, count = text.encode(), -(len(text) + 8)
        while count < 0:  # a negative count is the room needed
            ids = (llama.llama_token * -count)()
            count = llama.llama_tokenize(self.pointer, data, len(data), ids, len(ids), add_special, parse_special)
        return list(ids[:count])

    def continuation(self, text: str) -> list[int]:
        """The tokens of a text in mid-reply: with its control tokens, and without the space that may open a text."""
        before, ids = self.encode("\0"), self.encode("\0" + text, parse_special=True)
        return ids[len(before) :] if ids[: len(before)] == before else self.encode(text, parse_special=True)

    def decode(self, ids: list[int]) -> str:
        """llama.cpp's own one-shot decoding, which also tidies spaces."""
        tokens, count = (llama.llama_token * len(ids))(*ids), -1
        while count < 0:
            buffer = ctypes.create_string_buffer(-count)
            count = llama.llama_detokenize(self.pointer, tokens, len(ids), buffer, len(buffer), False, True)
        return buffer.raw[:count].decode(errors="replace")

    def bytes_of(self, token: int) -> bytes:
        """What a token stands for. A control token gives its own text, so that none vanishes."""
        if token not in self._bytes:
            self._require(token)
            count = -32
            while count < 0:
                buffer = ctypes.create_string_buffer(-count)
                count = llama.llama_token_to_piece(self.pointer, token, buffer, len(buffer), 0, True)
            self._bytes[token] = buffer.raw[:count]
        return self._bytes[token]

    def piece(self, token: int) -> str:
        """The token as the vocabulary spells it, such as `Ġnews`."""
        self._require(token)
        return str(llama.llama_vocab_get_text(self.pointer, token).decode(errors="replace"))

    def ends_turn(self, token: int) -> bool:
        return bool(llama.llama_vocab_is_eog(self.pointer, token))

    def attribute(self, token: int, name: str) -> bool:
        """Whether a token is CONTROL, USER_DEFINED, UNUSED, LSTRIP and so on."""
        return bool(llama.llama_vocab_get_attr(self.pointer, token) & getattr(llama, f"LLAMA_TOKEN_ATTR_{name}"))

    @cached_property
    def specials(self) -> dict[str, int]:
        """Control tokens, and the turn markers such as <|start|> that llama.cpp retypes as user-defined."""
        control = llama.LLAMA_TOKEN_ATTR_CONTROL | llama.LLAMA_TOKEN_ATTR_UNKNOWN
        mask, attr = control | llama.LLAMA_TOKEN_ATTR_USER_DEFINED, llama.llama_vocab_get_attr
        found = {self.piece(token): token for token in range(self.size) if attr(self.pointer, token) & mask}
        marked = {text for text in found if text.startswith("<|") or text.endswith("|>")}
        return {text: at for text, at in found.items() if text and (attr(self.pointer, at) & control or text in marked)}

    @cached_property
    def end_tokens(self) -> list[int]:
        """The end-of-generation tokens."""
        return [token for token in range(self.size) if llama.llama_vocab_is_eog(self.pointer, token)]

    @cached_property
    def suppressed(self) -> list[int]:
        """Tokens that the model file says must never be sampled."""
        count = ctypes.c_int32()
        tokens = llama.llama_vocab_get_suppress_tokens(self.pointer, ctypes.byref(count))
        return [token for token in tokens[: count.value] if 0 <= token < self.size] if count.value else []

    @cached_property
    def adds_space(self) -> bool:
        """Whether the tokenizer puts a space before a text, as SentencePiece and WordPiece do."""
        return self.bytes_of(self.encode("a")[0]).startswith(b" ")

    def _require(self, token: int) -> None:
        if not 0 <= token < self.size:  # llama.cpp would abort
            raise InputError(f"token id {token} is outside the vocabulary, which has ids 0 to {self.size - 1}")
