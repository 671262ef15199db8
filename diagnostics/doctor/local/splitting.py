"""Whether the pre-tokenizer, which cuts a text before the merges are applied, is the one that made this vocabulary."""

import re
from itertools import pairwise
from typing import Any

from tokenglass.diagnostics.doctor.local.exam import Exam, Result, group
from tokenglass.engine.models.gguf.header import Array, Header

KEY = "tokenizer.ggml.pre"
_ADVICE = f"Convert the model again, or name the right one: --override-kv {KEY}=str:NAME. --original finds the name."
_CUTTABLE = re.compile(rb"(?! ?[a-z]+\Z)(?!\[UNK_BYTE)[\t-~]{2,}")  # no pre-tokenizer cuts a plain word
_MOST_TRIED = 400
_MOST_CUT = 12  # tokens; see the method in docs/original.md


def listed(header: Header, name: str) -> list[Any]:
    """One of the tokenizer's arrays, such as "tokens"."""
    value = header.metadata.get(f"tokenizer.ggml.{name}")
    return value.read() if isinstance(value, Array) else value if isinstance(value, list) else []


def _merges_whole(piece: str, ranks: dict[str, int]) -> bool:
    parts = list(piece)
    while pairs := [(ranks[pair], at) for at, pair in enumerate(map(" ".join, pairwise(parts))) if pair in ranks]:
        at = min(pairs)[1]
        parts[at : at + 2] = [parts[at] + parts[at + 1]]
    return len(parts) == 1


def _cut(exam: Exam) -> list[str]:
    """The tokens that their own merges would make whole, but that never come out of the tokenizer.

    Only ASCII counts: a healthy Qwen2 has 1,700 such tokens in other scripts, from the vocabulary that it grew out of.
    """
    vocab, ranks = exam.model.vocab, {pair: rank for rank, pair in enumerate(listed(exam.header, "merges"))}
    normal = (token for token in range(vocab.size) if vocab.attribute(token, "NORMAL"))
    texts = {token: data.decode() for token in normal if _CUTTABLE.fullmatch(data := vocab.bytes_of(token))}
    for between in ("7", "\0", " a7"):  # all in one call, because some pre-tokenizers take milliseconds to start
        seen = set(vocab.encode(between.join(texts.values())))
        texts = {token: text for token, text in texts.items() if token not in seen}
    made = [text for token, text in texts.items() if _merges_whole(vocab.piece(token), ranks)]
    tried = ((text, vocab.encode(text)) for text in made[:_MOST_TRIED])
    # Added tokens, such as MPT's runs of spaces, are cut out first and by design.
    return [text for text, ids in tried if len(ids) > 1 and all(vocab.attribute(each, "NORMAL") for each in ids)]


def pre(exam: Exam) -> Result:
    metadata = exam.header.metadata
    if metadata.get("tokenizer.ggml.model") != "gpt2":
        return Result("skip", "Only a byte-level BPE vocabulary has a pre-tokenizer.")
    if not (name := metadata.get(KEY)):
        summary = f"{KEY} is missing, so llama.cpp guesses how to cut numbers, spaces and punctuation."
        return Result("fail", summary, {"key": KEY}, _ADVICE)
    cut = _cut(exam)
    evidence = {"key": KEY, "value": name, "never_produced": len(cut), "examples": cut[:8]}
    if len(cut) > _MOST_CUT:
        summary = (
            f"{KEY} is {name!r}, which cuts apart at least {len(cut)} tokens that the merges make, such as {cut[:4]}."
        )
        return Result("fail", summary, evidence, _ADVICE)
    return Result("pass", f"The pre-tokenizer, {name}, lets the vocabulary's merges happen.", evidence)


def specials(exam: Exam) -> Result:
    vocab, kinds, wrong = exam.model.vocab, listed(exam.header, "token_type"), dict[str, str]()
    for role in ("bos", "eos", "eot", "eom")[not vocab.add_bos :]:
        token = exam.header.metadata.get(key := f"tokenizer.ggml.{role}_token_id")
        if isinstance(token, int) and token < len(kinds) and kinds[token] == 1:
            text = vocab.piece(token)
            wrong |= {} if re.fullmatch(r"[<\[].+[>\]]", text) else {key: text}
    if wrong and exam.header.metadata.get("tokenizer.ggml.model") != "rwkv":  # whose turns do end with a blank line
        summary = f"Ordinary text serves as a control token: {', '.join(f'{k} is {v!r}' for k, v in wrong.items())}."
        return Result("fail", summary, wrong, "Set the right id with --override-kv, or convert the model again.")
    return Result("pass", "The start and end tokens are not ordinary text.")


CHECKS = group("tokenizer", pre, specials)
