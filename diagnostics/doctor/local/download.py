"""Checks for what a broken download leaves in a file of the right size: a wrong checksum, zeros and repeats."""

import hashlib
import os
import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from tokenglass.configs import InputError, read_text, size
from tokenglass.diagnostics.doctor.local.exam import Exam
from tokenglass.diagnostics.doctor.local.file import FETCH_AGAIN
from tokenglass.diagnostics.doctor.local.stretches import SHORTEST_STRETCH, Stretch, find_stretches
from tokenglass.diagnostics.doctor.local.tokenizer_metadata import NORMAL_TOKEN, tokenizer_array
from tokenglass.diagnostics.doctor.result import Result, group
from tokenglass.engine.models.gguf.header import Header

_SHA256 = "[0-9a-f]{64}"
_BLOB_NAME = re.compile(f"(?P<ollama_prefix>sha256-)?(?P<digest>{_SHA256})")
_READ_BYTES = 1 << 24
_MTIME_TOLERANCE = 1  # seconds

_TENSORS_WITH_A_ROW_PER_TOKEN = ("token_embd.weight", "output.weight", "per_layer_token_embd.weight")
_STARTS_LIKE_A_WORD = re.compile("[Ġ▁]?[A-Za-z]{2}")
# Training can kill rows one by one, so a stretch of whole rows counts as damage only from these sizes on.
_LEAST_DAMAGED_ROWS = 4
_LEAST_DAMAGED_WORDS = 8  # in a tensor with a row for each token
_LEAST_DELIBERATE = 3  # what this many tensors have alike is taken to be by design
_TENSORS_NAMED = 20  # in the evidence


class _Checksum(NamedTuple):
    digest: str
    publisher: str


def checksum(exam: Exam) -> Result:
    """Fails if a file does not have the SHA-256 that the hub or Ollama gave for it."""
    published = {}
    for file in exam.header.files:
        file_checksum = _checksum_in_blob_name(file) or _checksum_in_download_record(file)
        if file_checksum:
            published[file] = file_checksum
    if not published:
        return Result("skip", "No checksum is known: the file is not in the hub's cache or Ollama's store.")

    bytes_read = 0
    for file, (expected, publisher) in published.items():
        sha256 = hashlib.sha256()
        with file.open("rb") as stream:
            while data := stream.read(_READ_BYTES):
                bytes_read += len(data)
                exam.lab.progress("Computing the checksum", bytes_read, exam.header.size)
                sha256.update(data)
        evidence = {"file": file.name, "sha256": sha256.hexdigest(), "published": expected}
        if sha256.hexdigest() != expected:
            summary = f"{file.name} does not have the SHA-256 that {publisher} gave for it."
            return Result("fail", summary, evidence, FETCH_AGAIN)
    return Result("pass", f"The SHA-256 is the one that {publisher} gave.", evidence)


def _checksum_in_blob_name(file: Path) -> _Checksum | None:
    """The checksum that the file is stored under, if it is in the hub's cache or in Ollama's store."""
    blob = file.parent / os.readlink(file) if file.is_symlink() else file
    match = _BLOB_NAME.fullmatch(blob.name)
    if blob.parent.name != "blobs" or not match:
        return None
    return _Checksum(match["digest"], "Ollama" if match["ollama_prefix"] else "the hub")


def _checksum_in_download_record(file: Path) -> _Checksum | None:
    """The checksum that `hf download --local-dir` recorded, unless the file has been changed since."""
    record = file.parent / ".cache/huggingface/download" / f"{file.name}.metadata"
    try:
        _commit, digest, downloaded_at = read_text(record).split()
        if re.fullmatch(_SHA256, digest) and file.stat().st_mtime <= float(downloaded_at) + _MTIME_TOLERANCE:
            return _Checksum(digest, "the hub")
    except (InputError, ValueError):
        return None
    return None


def stretches(exam: Exam) -> Result:
    """Fails if a page or more of a matrix is zero, or repeats bytes from elsewhere in the file.

    It only warns if several whole tensors are copies, as in a model made by repeating layers. Untrained embeddings,
    and rows that are pruned alike in many layers, pass.
    """
    matrices = [tensor for tensor in exam.header.tensors if len(tensor.shape) > 1 and tensor.nbytes >= SHORTEST_STRETCH]
    if not matrices:
        return Result("skip", f"No matrix has as much as {size(SHORTEST_STRETCH)}.")

    def progress(done: int, total: int) -> None:
        exam.lab.progress("Looking for zeroed and repeated stretches", done, total)

    all_stretches = find_stretches(matrices, progress)
    patterns_in_tensors = {(stretch.pattern, stretch.tensor.name) for stretch in all_stretches}
    tensors_with_pattern = Counter(pattern for pattern, _ in patterns_in_tensors)
    whole_copies = []
    damage = []
    for stretch in all_stretches:
        if stretch.tensor.name in _TENSORS_WITH_A_ROW_PER_TOKEN:
            if _damages_embeddings(exam, stretch):
                damage.append(stretch)
        elif stretch.size == stretch.tensor.nbytes:
            whole_copies.append(stretch)
        elif not _is_dead_or_pruned(stretch, tensors_with_pattern[stretch.pattern]):
            damage.append(stretch)
    if not damage and not whole_copies:
        return Result("pass", f"None of {len(matrices)} matrices has a zeroed or repeated stretch.")

    largest_first = sorted(damage or whole_copies, key=lambda stretch: stretch.size, reverse=True)
    largest = largest_first[0]
    names = list(dict.fromkeys(stretch.tensor.name for stretch in largest_first))
    evidence = {"tensors": names[:_TENSORS_NAMED], "offset": largest.start, "bytes": largest.size}
    summary = _describe(largest)
    if len(names) > 1:
        summary += f" {len(names) - 1} more tensors are like that."
    if damage or len(names) < _LEAST_DELIBERATE:
        return Result("fail", summary, evidence, FETCH_AGAIN)
    return Result("warn", summary, evidence, "A model that was made by repeating layers is meant to be so.")


def _describe(stretch: Stretch) -> str:
    source = stretch.source
    content = f"a repeat of {source.tensor.name} at byte {source.offset:,}" if source else "zero"
    return f"In {stretch.tensor.name}, {size(stretch.size)} from byte {stretch.start:,} is {content}."


def _is_dead_or_pruned(stretch: Stretch, tensors_alike: int) -> bool:
    """Whether a stretch is whole rows that are either very few, or the same rows as in several other layers."""
    return stretch.is_whole_rows and (len(stretch.rows) < _LEAST_DAMAGED_ROWS or tensors_alike >= _LEAST_DELIBERATE)


def _damages_embeddings(exam: Exam, stretch: Stretch) -> bool:
    """Whether a stretch in a tensor with a row for each token covers the rows of ordinary words.

    Other rows may never have been trained, and those are zero or all the same.
    """
    if stretch.source:
        source_name = stretch.source.tensor.name
        is_tied = source_name in _TENSORS_WITH_A_ROW_PER_TOKEN and source_name != stretch.tensor.name
        if is_tied:
            return False
    is_word = exam.once("word tokens", lambda: _which_tokens_are_words(exam.header))
    words_covered = is_word[stretch.rows.start : stretch.rows.stop].count(True)
    if stretch.is_whole_rows:
        return words_covered >= _LEAST_DAMAGED_WORDS
    return words_covered > 0


def _which_tokens_are_words(header: Header) -> list[bool]:
    pieces = tokenizer_array(header, "tokens")
    token_types = tokenizer_array(header, "token_type") or [NORMAL_TOKEN] * len(pieces)
    return [
        token_type == NORMAL_TOKEN and bool(_STARTS_LIKE_A_WORD.match(piece))
        for piece, token_type in zip(pieces, token_types, strict=False)
    ]


FUNCTIONS = group("weights", checksum, stretches)
