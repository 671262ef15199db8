"""A tokenizer.json under either API of `tokenizers`: transformers holds that library below 1.0."""

from typing import Any

import tokenizers

from tokenglass.configs import MIB

SIZE_LIMIT = 128 * MIB


class TokenizerFile:
    def __init__(self, source: str) -> None:
        loaded: Any = tokenizers.Tokenizer.from_str(source)
        self._compiled = hasattr(loaded, "compile")
        if not self._compiled:
            loaded.no_padding()
            loaded.no_truncation()
        self._tokenizer = loaded.compile() if self._compiled else loaded
        self.id_to_token = self._tokenizer.id_to_token

    def encode(self, text: str, *, parse_special: bool = False, add_special: bool = False) -> list[int]:
        options: dict[str, Any] = {"add_special_tokens": add_special}
        if self._compiled:
            options |= {"encode_special_tokens": not parse_special, "padding": None, "truncation": None}
        else:
            self._tokenizer.encode_special_tokens = not parse_special
        return list(self._tokenizer.encode(text, **options).ids)
