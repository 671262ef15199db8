"""Text to tokens and back, for any vocabulary: `tokenize`, and `scan` on token ids."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from tokenglass.configs import InputError, Settings
from tokenglass.diagnostics.detectors.findings import Finding
from tokenglass.diagnostics.tokens.tokenizer_json import JsonVocab
from tokenglass.engine.text.decoder import StreamDecoder

if TYPE_CHECKING:
    from tokenglass.engine.worker.lab import Lab


class Vocabulary(Protocol):
    def encode(self, text: str, *, parse_special: bool = False, add_special: bool = False) -> list[int]: ...
    def piece(self, token: int) -> str: ...
    def bytes_of(self, token: int) -> bytes: ...
    @property
    def adds_space(self) -> bool: ...


def streamed(vocab: Vocabulary, ids: Sequence[int]) -> str:
    """The ids through the streaming decoder, without the space that the tokenizer put before the text."""
    decoder = StreamDecoder()
    text = "".join([decoder.push(vocab.bytes_of(token)) for token in ids]) + decoder.flush()
    return text.removeprefix(" ") if vocab.adds_space else text


@contextmanager
def _opened(lab: "Lab", source: str) -> Iterator[Vocabulary]:
    if source.lower().endswith(".json"):
        yield JsonVocab(Path(source))
    else:
        with lab.vocabulary(Settings(model=source)) as vocab:
            yield vocab


def tokenize(lab: "Lab", source: str, text: str, parse_special: bool, add_special: bool) -> dict[str, Any]:
    with _opened(lab, source) as vocab:
        ids = vocab.encode(text, parse_special=parse_special, add_special=add_special)
        pieces = {token: vocab.piece(token) for token in set(ids)}
        data = [vocab.bytes_of(token).hex() for token in ids]
        return {"ids": ids, "text": streamed(vocab, ids), "pieces": [pieces[token] for token in ids], "bytes": data}


def disagreements(first: dict[str, Any], second: dict[str, Any]) -> list[dict[str, Any]]:
    """The stretches where two results of `tokenize` differ. Both are cut wherever they share a byte boundary."""
    ends = [list(accumulate(len(data) // 2 for data in side["bytes"])) for side in (first, second)]
    after = [{end: index + 1 for index, end in enumerate(side)} for side in ends]
    cuts = [(after[0][end], after[1][end]) for end in sorted(after[0].keys() & after[1].keys())]
    found, (a, b) = [], (0, 0)
    for next_a, next_b in [*cuts, (len(ends[0]), len(ends[1]))]:
        if first["ids"][a:next_a] != second["ids"][b:next_b]:
            text = bytes.fromhex("".join(first["bytes"][a:next_a])).decode(errors="replace")
            found.append({"index": a, "text": text, "model": first["ids"][a:next_a], "json": second["ids"][b:next_b]})
        a, b = next_a, next_b
    return found


def parse_groups(text: str) -> list[list[int]] | None:
    """Token ids as a JSON list of lists, or a group per line. In one flat list each id is a group. None for prose."""
    if not re.fullmatch(r"[\s\d,\[\]-]*", text, re.ASCII) or not re.search(r"\d", text):
        return None
    try:
        if text.count("[") == 1:
            return [[int(token)] for token in re.findall(r"-?\d+", text)]
        groups = re.findall(r"\[([^\[\]]*)\]", text) if "[" in text else text.splitlines()
        if "[" in text and re.search(r"\d", re.sub(r"\[[^\[\]]*\]", "", text)):  # bare ids among the lists
            return [item if isinstance(item, list) else [item] for item in json.loads(text)]
        found = [ids for group in groups if (ids := [int(token) for token in re.findall(r"-?\d+", group)])]
    except (ValueError, RecursionError) as error:
        raise InputError(f"the token ids are not a list of groups: {error}") from None
    return [[token] for token in found[0]] if len(found) == 1 and "[" not in text else found


@dataclass
class Regrouped:
    text: str  # the right text
    as_grouped: str  # what a runtime shows if it decodes each group by itself
    cuts: list[Finding]  # spans in `text`


def regroup(lab: "Lab", source: str, groups: list[list[int]]) -> Regrouped:
    """Find the group boundaries that fall inside a character."""
    if not all(isinstance(token, int) for group in groups for token in group):
        raise InputError("the token ids are nested too deeply: give a list of groups")
    with _opened(lab, source) as vocab:
        parts = [b"".join(map(vocab.bytes_of, group)) for group in groups]
    decoder, pieces, length = StreamDecoder(), [], 0
    boundaries: dict[int, tuple[int, bytes]] = {}
    for number, part in enumerate(parts, 1):
        pieces.append(decoder.push(part))
        length += len(pieces[-1])
        if decoder.pending and number < len(parts):
            boundaries.setdefault(length, (number, decoder.pending))
    text = "".join(pieces) + decoder.flush()
    cause = "The runtime decodes each group of tokens by itself, and a character's bytes can span tokens."
    advice = "Keep an unfinished character's bytes for the next group. Deleting the U+FFFD loses the character."
    cuts = []
    for at, (number, pending) in boundaries.items():
        if (char := text[at : at + 1]) not in ("", "\ufffd"):  # bytes that never form a character are another fault
            message = f"The end of group {number} cuts {char} ({char.encode().hex(' ')}) after {pending.hex(' ')}."
            cuts.append(Finding("replacement_char", at, at + 1, message, cause, advice))
    return Regrouped(text, "".join(part.decode(errors="replace") for part in parts), cuts)
