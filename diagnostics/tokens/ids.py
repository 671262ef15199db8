"""The work of `tokenize`, and of `scan` on token ids, for a GGUF's vocabulary or a tokenizer.json."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate, chain, pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from tokenglass.configs import InputError, Settings
from tokenglass.diagnostics.detectors.findings import Finding
from tokenglass.diagnostics.tokens.tokenizer_json import JsonVocab
from tokenglass.engine.text.decoder import StreamDecoder

if TYPE_CHECKING:
    from tokenglass.engine.worker.lab import Lab

_ONLY_IDS = re.compile(r"[\s\d,\[\]-]*", re.ASCII)
_ID = re.compile(r"-?\d+")
_INNERMOST_LIST = re.compile(r"\[([^\[\]]*)\]")


class Vocabulary(Protocol):
    """What a GGUF's vocabulary and a tokenizer.json have in common."""

    def encode(self, text: str, *, parse_special: bool = False, add_special: bool = False) -> list[int]: ...
    def piece(self, token: int) -> str: ...
    def bytes_of(self, token: int) -> bytes: ...
    @property
    def adds_space(self) -> bool: ...


def decode_as_stream(vocab: Vocabulary, ids: Sequence[int]) -> str:
    """The ids through the streaming decoder, without the space that the tokenizer put before the text."""
    decoder = StreamDecoder()
    text = "".join([decoder.push(vocab.bytes_of(token)) for token in ids]) + decoder.flush()
    return text.removeprefix(" ") if vocab.adds_space else text


@contextmanager
def _open_vocabulary(lab: "Lab", source: str) -> Iterator[Vocabulary]:
    if source.lower().endswith(".json"):
        yield JsonVocab(Path(source))
    else:
        with lab.vocabulary(Settings(model=source)) as vocab:
            yield vocab


def tokenize(lab: "Lab", source: str, text: str, parse_special: bool, add_special: bool) -> dict[str, Any]:
    """A text's ids, the text that they decode to, and the piece and the bytes (in hex) of each."""
    with _open_vocabulary(lab, source) as vocab:
        ids = vocab.encode(text, parse_special=parse_special, add_special=add_special)
        piece_by_id = {token: vocab.piece(token) for token in set(ids)}
        return {
            "ids": ids,
            "text": decode_as_stream(vocab, ids),
            "pieces": [piece_by_id[token] for token in ids],
            "bytes": [vocab.bytes_of(token).hex() for token in ids],
        }


def disagreements(from_model: dict[str, Any], from_json: dict[str, Any]) -> list[dict[str, Any]]:
    """The stretches where two results of `tokenize` differ. Both are cut wherever they share a byte boundary."""
    model_counts = _token_counts_by_byte(from_model)
    json_counts = _token_counts_by_byte(from_json)
    shared_boundaries = sorted(model_counts.keys() & json_counts.keys())
    cuts = [(model_counts[boundary], json_counts[boundary]) for boundary in shared_boundaries]
    cuts.append((len(from_model["bytes"]), len(from_json["bytes"])))

    stretches = []
    for (model_start, json_start), (model_end, json_end) in pairwise([(0, 0), *cuts]):
        model_ids = from_model["ids"][model_start:model_end]
        json_ids = from_json["ids"][json_start:json_end]
        if model_ids != json_ids:
            data = bytes.fromhex("".join(from_model["bytes"][model_start:model_end]))
            text = data.decode(errors="replace")
            stretches.append({"index": model_start, "text": text, "model": model_ids, "json": json_ids})
    return stretches


def _token_counts_by_byte(tokenized: dict[str, Any]) -> dict[int, int]:
    """For each byte offset at which a token ends, how many tokens have ended by then."""
    ends = accumulate(len(hex_bytes) // 2 for hex_bytes in tokenized["bytes"])
    return {end: count for count, end in enumerate(ends, 1)}


def parse_groups(text: str) -> list[list[int]] | None:
    """Token ids as a JSON list of lists, or a group per line. In one flat list each id is a group. None for prose."""
    if not _ONLY_IDS.fullmatch(text) or not _ID.search(text):
        return None
    try:
        return _groups_in_brackets(text) if "[" in text else _groups_in_lines(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"the token ids are not a list of groups: {error}") from None


def _groups_in_brackets(text: str) -> list[list[int]]:
    if text.count("[") == 1:
        return _one_group_each(_ids_in(text))
    has_ids_between_lists = _ID.search(_INNERMOST_LIST.sub("", text)) is not None
    if has_ids_between_lists:
        return [item if isinstance(item, list) else [item] for item in json.loads(text)]
    return _non_empty_groups(_INNERMOST_LIST.findall(text))


def _groups_in_lines(text: str) -> list[list[int]]:
    groups = _non_empty_groups(text.splitlines())
    return _one_group_each(groups[0]) if len(groups) == 1 else groups


def _non_empty_groups(texts: list[str]) -> list[list[int]]:
    return [group for group in map(_ids_in, texts) if group]


def _one_group_each(ids: list[int]) -> list[list[int]]:
    return [[token] for token in ids]


def _ids_in(text: str) -> list[int]:
    return [int(number) for number in _ID.findall(text)]


@dataclass
class Regrouped:
    """Groups of tokens, decoded as a stream and one group at a time."""

    text: str  # the right text
    as_grouped: str  # what a runtime shows if it decodes each group by itself
    cuts: list[Finding]  # spans in `text`


class _Cut(NamedTuple):
    """The end of a group, inside a character."""

    group: int  # counted from 1
    pending: bytes  # the part of the character that came before it


def regroup(lab: "Lab", source: str, groups: list[list[int]]) -> Regrouped:
    """Find the group boundaries that fall inside a character."""
    if not all(isinstance(token, int) for token in chain.from_iterable(groups)):
        raise InputError("the token ids are nested too deeply: give a list of groups")
    with _open_vocabulary(lab, source) as vocab:
        group_bytes = [b"".join(map(vocab.bytes_of, group)) for group in groups]
    text, cuts = _decode_across_groups(group_bytes)
    findings = []
    for index, cut in cuts.items():
        character = text[index : index + 1]
        if character not in ("", "\ufffd"):  # bytes that never form a character are another fault
            findings.append(_cut_finding(index, character, cut))
    as_grouped = "".join(data.decode(errors="replace") for data in group_bytes)
    return Regrouped(text, as_grouped, findings)


def _decode_across_groups(group_bytes: list[bytes]) -> tuple[str, dict[int, _Cut]]:
    """The right text, and the first cut in each character that has one, by the character's index."""
    decoder = StreamDecoder()
    pieces = []
    length = 0
    cuts: dict[int, _Cut] = {}
    for number, data in enumerate(group_bytes, 1):
        piece = decoder.push(data)
        pieces.append(piece)
        length += len(piece)
        if decoder.pending and number < len(group_bytes):
            cuts.setdefault(length, _Cut(number, decoder.pending))
    return "".join(pieces) + decoder.flush(), cuts


def _cut_finding(index: int, character: str, cut: _Cut) -> Finding:
    character_bytes = character.encode().hex(" ")
    return Finding(
        "replacement_char",
        start=index,
        end=index + 1,
        message=f"The end of group {cut.group} cuts {character} ({character_bytes}) after {cut.pending.hex(' ')}.",
        cause="The runtime decodes each group of tokens by itself, and a character's bytes can span tokens.",
        advice="Keep an unfinished character's bytes for the next group. Deleting the U+FFFD loses the character.",
    )
