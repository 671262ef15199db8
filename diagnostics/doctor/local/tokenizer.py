"""Text to tokens, and tokens back to text."""

import re
import unicodedata
from pathlib import Path

from tokenglass.diagnostics.doctor.local.exam import Exam, Result, group
from tokenglass.diagnostics.tokens.ids import streamed
from tokenglass.diagnostics.tokens.texts import PROSE, SCRIPTS
from tokenglass.diagnostics.tokens.tokenizer_json import JsonVocab
from tokenglass.engine.text.decoder import StreamDecoder
from tokenglass.engine.text.prefix import shared

_CONVERT = "The vocabulary was converted wrongly. Convert the model again, or use another GGUF of it."
_UNMAPPED = re.compile(r"[Ġ▁][A-Za-z]{2,}|Ċ{2,}")
_WORD = re.compile(r"[Ġ▁]?[A-Za-z]{2,}")


def round_trip(exam: Exam) -> Result:
    vocab, wrong = exam.model.vocab, {}
    normalises = exam.header.metadata.get("tokenizer.ggml.model") in ("bert", "t5")  # they fold case and spaces
    samples = {"words": "the latest news in three parts"} if normalises else {**SCRIPTS, "prose": PROSE}
    for name, text in samples.items():
        back = streamed(vocab, vocab.encode(text))
        if unicodedata.normalize("NFKC", back) != unicodedata.normalize("NFKC", text):
            at = shared(text, back)
            wrong[name] = {"sent": text[max(0, at - 10) : at + 30], "got": back[max(0, at - 10) : at + 30]}
    if wrong:
        return Result("fail", f"Text does not survive tokenising: {', '.join(wrong)}.", wrong, _CONVERT)
    if normalises:
        return Result("pass", "Plain words come back; this kind of tokenizer changes other text by design.")
    return Result("pass", "Every script, emoji and whitespace comes back exactly.", {"samples": list(samples)})


def agreement(exam: Exam) -> Result:
    if not exam.tokenizer:
        return Result("skip", "No tokenizer.json was given.", advice="Pass one with --tokenizer.")
    vocab, other = exam.model.vocab, JsonVocab(Path(exam.tokenizer))
    samples, wrong = {**SCRIPTS, "prose": PROSE, "numbers": "In 1987, 1234567 + 0.25 = 12,345.6 (I'M SURE)"}, {}
    for name, text in samples.items():
        if (ours := vocab.encode(text)) != (theirs := other.encode(text)):
            at = shared(ours, theirs)
            wrong[name] = {"index": at, "model": ours[at : at + 6], "json": theirs[at : at + 6]}
    if wrong:
        advice = f"See where with `tokenglass tokenize -m MODEL --tokenizer FILE TEXT`. {_CONVERT}"
        return Result("fail", f"The ids differ from tokenizer.json on: {', '.join(wrong)}.", wrong, advice)
    return Result("pass", f"The ids equal tokenizer.json's on {len(samples)} texts.", {"samples": list(samples)})


def stream(exam: Exam) -> Result:
    vocab, wrong, split = exam.model.vocab, {}, 0
    for name, text in SCRIPTS.items():
        ids, decoder, pieces = vocab.encode(text), StreamDecoder(), []
        for token in ids:
            pieces.append(decoder.push(vocab.bytes_of(token)))
            split += bool(decoder.pending)
        got, whole = "".join(pieces) + decoder.flush(), vocab.decode(ids)
        if got.replace(" ", "") != whole.replace(" ", ""):  # llama.cpp's one-shot decoder tidies spaces
            wrong[name] = {"streamed": got, "one_shot": whole}
        elif "\ufffd" in got:
            wrong[name] = {"streamed": got}
    if wrong:
        return Result("fail", f"Streamed text is not the whole text for: {', '.join(wrong)}.", wrong, _CONVERT)
    summary = f"Streaming equals one-shot decoding, across {split} tokens that end inside a character."
    return Result("pass", summary, {"split_tokens": split})


def vocabulary(exam: Exam) -> Result:
    vocab, leaking, vanishing, symbols = exam.model.vocab, [], [], []
    special = set(vocab.specials.values())
    for token in range(vocab.size):
        piece, data = vocab.piece(token), vocab.bytes_of(token)
        if (not data or token in special) and _WORD.fullmatch(piece):  # other runtimes print nothing for control tokens
            vanishing.append(piece)
        elif b"[UNK_BYTE_" in data and not re.search("[A-Za-z]", piece):  # Command R's emoji are like that
            symbols.append(piece)
        elif b"[UNK_BYTE_" in data or (_UNMAPPED.fullmatch(piece) and data == piece.encode()):
            leaking.append(piece)
    evidence = {"tokens": vocab.size, "leaking": len(leaking), "vanishing": len(vanishing)}
    if leaking or vanishing:
        examples = (leaking + vanishing)[:5]
        summary = f"{len(leaking)} pieces leak their markers and {len(vanishing)} words are not text: {examples}."
        return Result("fail", summary, {**evidence, "examples": examples}, _CONVERT)
    if symbols:
        summary = f"llama.cpp would print [UNK_BYTE_…] for {len(symbols)} symbols, such as {symbols[:5]}."
        return Result("warn", summary, evidence | {"symbols": len(symbols)}, "It shows only if the model draws one.")
    return Result("pass", f"None of the {vocab.size} pieces leaks a marker or vanishes.", evidence)


CHECKS = group("tokenizer", round_trip, agreement) | group("detokenizer", stream, vocabulary)
