"""A Hugging Face tokenizer.json, with the same face as a GGUF's vocabulary."""

import json
import re
from functools import cached_property
from pathlib import Path

from tokenglass.configs import InputError, read_text


class JsonVocab:
    def __init__(self, path: Path) -> None:
        from gguf.vocab import bytes_to_unicode

        from tokenglass.engine.models.tokenizer_file import SIZE_LIMIT, TokenizerFile

        source = read_text(path / "tokenizer.json" if path.is_dir() else path, SIZE_LIMIT)
        try:
            table = json.loads(source)
            self._tokenizer = TokenizerFile(source)
        except Exception as error:  # tokenizers raises bare exceptions
            raise InputError(
                f"{path} {'holds no valid' if path.is_dir() else 'is not a'} tokenizer.json: {error}"
            ) from None
        self._added = {entry["id"] for entry in table.get("added_tokens", ())}
        self._decoder = json.dumps(table.get("decoder"))
        self._bytes = {char: bytes([byte]) for byte, char in bytes_to_unicode().items()}

    def encode(self, text: str, *, parse_special: bool = False, add_special: bool = False) -> list[int]:
        return self._tokenizer.encode(text, parse_special=parse_special, add_special=add_special)

    def piece(self, token: int) -> str:
        piece = self._tokenizer.id_to_token(token) if 0 <= token < 2**31 else None
        if piece is None:
            raise InputError(f"token id {token} is outside the vocabulary")
        return str(piece)

    def bytes_of(self, token: int) -> bytes:
        piece = self.piece(token)
        if token in self._added:
            return piece.encode()
        if "ByteLevel" in self._decoder:
            return b"".join(self._bytes.get(char, char.encode()) for char in piece)
        if "WordPiece" in self._decoder:
            return (piece[2:] if piece.startswith("##") else f" {piece}").encode()
        if re.fullmatch("<0x[0-9A-F]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        return piece.replace("▁", " ").encode()

    @cached_property
    def adds_space(self) -> bool:
        return b"".join(map(self.bytes_of, self.encode("a"))).startswith(b" ")
