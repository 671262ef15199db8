"""What a broken download leaves in a file of the right size: a wrong checksum, and zeroed or repeated stretches."""

import hashlib
import os
import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tokenglass.configs import InputError, read_text, size
from tokenglass.diagnostics.doctor.local.exam import Exam, Result, group
from tokenglass.diagnostics.doctor.local.file import AGAIN
from tokenglass.diagnostics.doctor.local.splitting import listed
from tokenglass.engine.models.gguf.header import Tensor

Bytes = NDArray[np.uint8]
_LEAST, _LEAST_ROWS = 4096, 4  # a page; or if it is whole rows, which training can kill one by one, this many
_BLOCK, _CELL, _ANCHORS, _MOST_SHIFTS = 1 << 22, 512, 2_000_000, 200
_BY_TOKEN = ("token_embd.weight", "output.weight", "per_layer_token_embd.weight")


def _published(file: Path) -> tuple[str, str] | None:
    """The SHA-256 that the file was downloaded under, and who says so."""
    stored = file.parent / os.readlink(file) if file.is_symlink() else file
    if stored.parent.name == "blobs" and (found := re.fullmatch(r"(sha256-)?([0-9a-f]{64})", stored.name)):
        return found[2], "Ollama" if found[1] else "the hub"
    with suppress(InputError, ValueError):  # `hf download --local-dir` leaves the commit, the checksum and the time
        _, digest, written = read_text(file.parent / ".cache/huggingface/download" / f"{file.name}.metadata").split()
        if re.fullmatch("[0-9a-f]{64}", digest) and file.stat().st_mtime <= float(written) + 1:
            return digest, "the hub"
    return None


def checksum(exam: Exam) -> Result:
    known, done = {file: found for file in exam.header.files if (found := _published(file))}, 0
    for file, (wanted, source) in known.items():
        digest = hashlib.sha256()
        with file.open("rb") as opened:
            while data := opened.read(4 * _BLOCK):
                exam.lab.progress("Computing the checksum", done := done + len(data), exam.header.size)
                digest.update(data)
        evidence = {"file": file.name, "sha256": digest.hexdigest(), "published": wanted}
        if digest.hexdigest() != wanted:
            return Result("fail", f"{file.name} does not have the SHA-256 that {source} gave for it.", evidence, AGAIN)
    if not known:
        return Result("skip", "No checksum is known: the file is not in the hub's cache or Ollama's store.")
    return Result("pass", f"The SHA-256 is the one that {source} gave.", evidence)


class Stretch(NamedTuple):
    tensor: Tensor
    start: int  # bytes into it
    end: int
    what: str

    @property
    def rows(self) -> range:
        stride = self.tensor.nbytes // int(np.prod(self.tensor.shape[1:]))
        return range(round(self.start / stride), round(self.end / stride))

    @property
    def whole_rows(self) -> bool:
        stride = self.tensor.nbytes // int(np.prod(self.tensor.shape[1:]))
        return max(abs(self.start - self.rows.start * stride), abs(self.end - self.rows.stop * stride)) < 8

    @property
    def pattern(self) -> object:
        """What a pruned or padded model has in many layers alike."""
        return re.sub(r"\d+", "", self.tensor.name), self.rows, self.whole_rows


def _data(tensor: Tensor) -> Bytes:
    return np.asarray(np.memmap(tensor.file, np.uint8, "r", tensor.offset, (tensor.nbytes,)))


def _equal_for(first: Bytes, second: Bytes) -> int:
    """The number of bytes at the start that agree."""
    at, step, most = 0, _LEAST, min(len(first), len(second))
    while at < most:
        if (unequal := first[at : min(at + step, most)] != second[at : min(at + step, most)]).any():
            return at + int(unequal.argmax())
        at, step = at + step, min(2 * step, _BLOCK)
    return most


def _zeroed(tensor: Tensor) -> Iterator[Stretch]:
    data = _data(tensor)
    cells = data[: len(data) // _CELL * _CELL].view(np.uint64).reshape(-1, _CELL // 8)
    empty = np.flatnonzero(cells[:, 0] == 0)
    empty = empty[~cells[empty].any(axis=1)]
    zeros = np.zeros(_CELL, np.uint8)
    for run in np.split(empty, np.flatnonzero(np.diff(empty) > 1) + 1) if len(empty) else ():
        start, end = int(run[0]) * _CELL, (int(run[-1]) + 1) * _CELL
        start, end = start - _equal_for(data[:start][::-1], zeros), end + _equal_for(data[end:], zeros)
        if _LEAST <= end - start < tensor.nbytes:  # weights.finite reports a whole one
            yield Stretch(tensor, start, end, "zero")


def _anchors(tensor: Tensor, rarity: int) -> Iterator[tuple[NDArray[np.intp], NDArray[np.uint64]]]:
    """Places that are chosen by their content, so that a copy has the same ones wherever it lies, each with a hash."""
    data = _data(tensor)
    for at in range(0, len(data) - 64, _BLOCK):
        words = data[at : at + min(_BLOCK + 32, (len(data) - at) // 2 * 2)].view(np.uint16)
        mixed = words[:-16] * np.uint16(40503) + words[1:-15] * np.uint16(30011) - np.uint16(1)
        places = np.flatnonzero(mixed < max(1, 65536 // rarity))[: 4 * _BLOCK // rarity]
        following = words[places[:, None] + np.arange(16)].view(np.uint64)
        yield at + 2 * places, (following * np.array([1, 1000003, 998244353, 6700417], np.uint64)).sum(axis=1)


def _repeated(tensors: list[Tensor], places: NDArray[np.intp], hashes: NDArray[np.uint64]) -> Iterator[Stretch]:
    """`places` count through all the tensors. Equal hashes suggest a distance, and the bytes then decide."""
    starts, order = np.cumsum([0, *(tensor.nbytes for tensor in tensors)]).tolist(), hashes.argsort(kind="stable")
    same = np.flatnonzero(np.diff(hashes[order]) == 0)
    later, shifts = places[order[same + 1]], places[order[same + 1]] - places[order[same]]
    distinct, counts = np.unique(shifts, return_counts=True)
    for shift in distinct[np.argsort(-counts)[:_MOST_SHIFTS]].tolist():
        reached = 0
        for place in np.sort(later[shifts == shift])[:: max(1, int((shifts == shift).sum()) // 500)].tolist():
            if place < reached:
                continue
            ours, theirs = (bisect_right(starts, each) - 1 for each in (place, place - shift))
            a, b = place - starts[ours], place - shift - starts[theirs]
            copy, first = _data(tensors[ours]), _data(tensors[theirs])
            back, on = _equal_for(copy[:a][::-1], first[:b][::-1]), _equal_for(copy[a:], first[b:])
            reached = place + on
            if back + on >= _LEAST and shift > 64 and copy[a : a + 64].any():
                yield Stretch(
                    tensors[ours], a - back, a + on, f"a repeat of {tensors[theirs].name} at byte {b - back:,}"
                )


def _harmless(exam: Exam, stretch: Stretch, alike: Counter[object]) -> bool:
    if stretch.tensor.name in _BY_TOKEN:  # rows that were never trained are zero or all the same; and the two are tied
        if any(f"of {name}" in stretch.what for name in _BY_TOKEN if name != stretch.tensor.name):
            return True
        words = exam.once("words", lambda: _is_word(exam))
        return sum(words[stretch.rows.start : stretch.rows.stop]) < (8 if stretch.whole_rows else 1)
    return stretch.whole_rows and (len(stretch.rows) < _LEAST_ROWS or alike[stretch.pattern] >= 3)


def _is_word(exam: Exam) -> list[bool]:
    pieces, kinds = listed(exam.header, "tokens"), listed(exam.header, "token_type")
    normal = (kind == 1 for kind in kinds or [1] * len(pieces))
    return [kind and bool(re.match("[Ġ▁]?[A-Za-z]{2}", piece)) for piece, kind in zip(pieces, normal, strict=False)]


def stretches(exam: Exam) -> Result:
    tensors = [tensor for tensor in exam.header.tensors if len(tensor.shape) > 1 and tensor.nbytes >= _LEAST]
    total, done = sum(tensor.nbytes for tensor in tensors), 0
    found, places, hashes = list[Stretch](), [np.empty(0, np.intp)], [np.empty(0, np.uint64)]
    for tensor in tensors:
        exam.lab.progress("Looking for zeroed and repeated stretches", done, total)
        found += _zeroed(tensor)
        for at, hashed in _anchors(tensor, max(256, total // 2 // _ANCHORS)):
            places.append(at + done)
            hashes.append(hashed)
        done += tensor.nbytes
    found += _repeated(tensors, np.concatenate(places), np.concatenate(hashes))
    copies = [
        each for each in found if each.end - each.start == each.tensor.nbytes and each.tensor.name not in _BY_TOKEN
    ]
    alike = Counter(pattern for pattern, _ in {(each.pattern, each.tensor.name) for each in found})
    damaged = [each for each in found if each not in copies and not _harmless(exam, each, alike)]
    if not (shown := sorted(damaged or copies, key=lambda each: each.start - each.end)):
        return Result("pass", f"None of {len(tensors)} matrices has a zeroed or repeated stretch.")
    worst, names = shown[0], list(dict.fromkeys(each.tensor.name for each in shown))
    evidence = {"tensors": names[:20], "offset": worst.start, "bytes": worst.end - worst.start}
    summary = f"In {worst.tensor.name}, {size(worst.end - worst.start)} from byte {worst.start:,} is {worst.what}."
    summary += f" {len(names) - 1} more tensors are like that." * (len(names) > 1)
    if damaged or len(names) < 3:
        return Result("fail", summary, evidence, AGAIN)
    return Result("warn", summary, evidence, "A model that was made by repeating layers is meant to be so.")


CHECKS = group("weights", checksum, stretches)
