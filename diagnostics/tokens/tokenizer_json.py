"""A Hugging Face tokenizer.json, with the same interface as a GGUF's vocabulary."""

import json
import re
from functools import cached_property
from pathlib import Path

from tokenglass.configs import InputError, read_text

_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")
_ID_LIMIT = 2**31


class JsonVocab:
    """The vocabulary in a tokenizer.json, given as the file or as its folder."""

    def __init__(self, path: Path) -> None:
        from gguf.vocab import bytes_to_unicode

        from tokenglass.engine.models.tokenizer_file import SIZE_LIMIT, TokenizerFile

        is_folder = path.is_dir()
        source = read_text(path / "tokenizer.json" if is_folder else path, SIZE_LIMIT)
        try:
            definition = json.loads(source)
            self._tokenizer = TokenizerFile(source)
        except Exception as error:  # tokenizers raises bare exceptions
            complaint = "holds no valid" if is_folder else "is not a"
            raise InputError(f"{path} {complaint} tokenizer.json: {error}") from None
        self._added_ids = {entry["id"] for entry in definition.get("added_tokens", ())}
        decoders = json.dumps(definition.get("decoder"))  # as text, since one decoder can hold a sequence of others
        self._is_byte_level = "ByteLevel" in decoders
        self._is_word_piece = "WordPiece" in decoders
        self._byte_by_character = {character: bytes([byte]) for byte, character in bytes_to_unicode().items()}

    def encode(self, text: str, *, parse_special: bool = False, add_special: bool = False) -> list[int]:
        return self._tokenizer.encode(text, parse_special=parse_special, add_special=add_special)

    def piece(self, token: int) -> str:
        piece = self._tokenizer.id_to_token(token) if 0 <= token < _ID_LIMIT else None
        if piece is None:
            raise InputError(f"token id {token} is outside the vocabulary")
        return str(piece)

    def bytes_of(self, token: int) -> bytes:
        """The bytes that a token stands for, without the markers of its vocabulary."""
        piece = self.piece(token)
        if token in self._added_ids:
            return piece.encode()
        if self._is_byte_level:
            return b"".join(self._byte_by_character.get(character, character.encode()) for character in piece)
        if self._is_word_piece:
            text = piece.removeprefix("##") if piece.startswith("##") else f" {piece}"
            return text.encode()
        byte_token = _BYTE_TOKEN.fullmatch(piece)
        if byte_token:
            return bytes.fromhex(byte_token[1])
        return piece.replace("▁", " ").encode()

    @cached_property
    def adds_space(self) -> bool:
        """Whether the tokenizer puts a space before a text."""
        decoded = b"".join(map(self.bytes_of, self.encode("a")))
        return decoded.startswith(b" ")
