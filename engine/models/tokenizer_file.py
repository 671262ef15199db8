"""A tokenizer.json under either API of `tokenizers`: transformers holds that library below 1.0."""

from typing import Any

import tokenizers

from tokenglass.configs import MIB

SIZE_LIMIT = 128 * MIB


class TokenizerFile:
    """The tokenizer that the text of a tokenizer.json describes. It never pads or truncates, whatever that asks."""

    def __init__(self, source: str) -> None:
        tokenizer: Any = tokenizers.Tokenizer.from_str(source)
        self._has_new_api = hasattr(tokenizer, "compile")
        if self._has_new_api:
            tokenizer = tokenizer.compile()
        else:
            tokenizer.no_padding()
            tokenizer.no_truncation()
        self._tokenizer = tokenizer
        self.id_to_token = tokenizer.id_to_token

    def encode(self, text: str, *, parse_special: bool = False, add_special: bool = False) -> list[int]:
        """The ids of a text. The options are llama.cpp's: read special tokens in it, and add those around it."""
        if self._has_new_api:
            encoding = self._tokenizer.encode(
                text,
                add_special_tokens=add_special,
                encode_special_tokens=not parse_special,
                padding=None,
                truncation=None,
            )
        else:
            self._tokenizer.encode_special_tokens = not parse_special
            encoding = self._tokenizer.encode(text, add_special_tokens=add_special)
        return list(encoding.ids)
