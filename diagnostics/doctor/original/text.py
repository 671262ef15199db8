"""The tokenizer and the end tokens against the original's."""

import re
from contextlib import suppress

from tokenglass.configs import InputError
from tokenglass.diagnostics.doctor.local.exam import Exam, Inconclusive, Result
from tokenglass.diagnostics.doctor.local.splitting import KEY, listed
from tokenglass.diagnostics.doctor.original.source import Original
from tokenglass.diagnostics.tokens.texts import AWKWARD, PROSE, SCRIPTS
from tokenglass.diagnostics.tokens.tokenizer_json import JsonVocab
from tokenglass.engine.text.prefix import shared
from tokenglass.engine.worker.lab import Vocab

_CONVERT = "Convert the model again."
_CORPUS = {**AWKWARD, "prose": PROSE, **SCRIPTS}
# One name for each way of cutting that is in wide use.
_PRES = "smollm llama-bpe gpt-2 qwen2 qwen35 smaug-bpe tekken gpt-4o deepseek-v3 deepseek-llm deepseek-coder falcon"
_ENDER = r"end|eo[stmg]|</s>|turn\|>"
_ENDING = re.compile(rf"{_ENDER}|user|observation|call|return|separator|middle", re.IGNORECASE)


def _theirs(exam: Exam, original: Original) -> JsonVocab:
    if not (original.folder / "tokenizer.json").is_file():
        raise Inconclusive("The original has no tokenizer.json.")
    return exam.once(("tokenizer", original.folder), lambda: JsonVocab(original.folder))


def _disagreements(vocab: Vocab, wanted: dict[str, list[int]]) -> list[str]:
    return [name for name, ids in wanted.items() if vocab.encode(_CORPUS[name]) != ids]


def _tables(exam: Exam, original: Original) -> tuple[str, str] | None:
    """A key of the GGUF whose list is not the original's, and the first difference."""
    vocab, spec = exam.model.vocab, original.json("tokenizer.json")
    added = {each["id"]: each for each in spec.get("added_tokens", ())}
    for token, each in added.items():
        text = each["content"]
        if token >= vocab.size:  # such as the image token of a model that was converted without its eyes
            if text in (original.template or "") and not re.search("image|audio|video|vision", text):
                return "tokens", f"the original's added token {text!r}, id {token}, is missing"
        elif vocab.piece(token) != text and vocab.piece(token) == text.replace("▁", " "):
            continue  # Gemma's runs of spaces
        elif text.strip() == text and token not in vocab.encode(text, parse_special=True):
            key = "token_type" if vocab.piece(token) == text else "tokens"
            return key, f"the original's added token {text!r}, id {token}, is not produced"
    if exam.header.metadata.get("tokenizer.ggml.model") != "gpt2" or not isinstance(spec["model"].get("vocab"), dict):
        return None
    pieces, kinds = listed(exam.header, "tokens"), listed(exam.header, "token_type")
    for piece, token in spec["model"]["vocab"].items():
        if token not in added and pieces[token : token + 1] != [piece]:
            return "tokens", f"id {token} is {''.join(pieces[token : token + 1])!r}, and the original's {piece!r}"
        if token not in added and kinds[token : token + 1] not in ([], [1]) and re.fullmatch("Ġ?[A-Za-z]+", piece):
            return "token_type", f"{piece!r}, id {token}, is an ordinary token in the original"
    merges = [each if isinstance(each, str) else " ".join(each) for each in spec["model"].get("merges", ())]
    if (ours := listed(exam.header, "merges")) != merges:
        at = shared(ours, merges)
        counts = f", of {len(ours)} to the original's {len(merges)}" * (len(ours) != len(merges))
        return "merges", f"the merges part at number {at}{counts}"
    return None


def _better_pre(exam: Exam, wanted: dict[str, list[int]], wrong: list[str]) -> str | None:
    best, least = None, len(wrong)
    for name in _PRES.split() if exam.header.metadata.get("tokenizer.ggml.model") == "gpt2" else ():
        exam.lab.progress("Trying other pre-tokenizers")
        settings = exam.settings.changed(override_kv=(*exam.settings.override_kv, f"{KEY}=str:{name}"))
        with suppress(InputError), exam.lab.vocabulary(settings) as vocab:
            if (count := len(_disagreements(vocab, wanted))) < least:
                best, least = name, count
        if not least:
            break
    return best


def tokenizer(exam: Exam, original: Original) -> Result:
    vocab, theirs = exam.model.vocab, _theirs(exam, original)
    if table := _tables(exam, original):
        key = f"tokenizer.ggml.{table[0]}"
        return Result("fail", f"{key} differs: {table[1]}.", {"key": key}, _CONVERT)
    wanted = {name: theirs.encode(text) for name, text in _CORPUS.items()}
    if not (wrong := _disagreements(vocab, wanted)):
        count = sum(map(len, wanted.values()))
        return Result(
            "pass", f"The ids equal the original's on {len(wanted)} texts, {count} tokens.", {"tokens": count}
        )
    ours, ids = vocab.encode(_CORPUS[wrong[0]]), wanted[wrong[0]]
    at = max(0, shared(ours, ids) - 1)
    cuts = [
        [each.bytes_of(t).decode(errors="replace") for t in side[at : at + 5]]
        for each, side in ((vocab, ours), (theirs, ids))
    ]
    evidence = {"texts": wrong, "gguf": cuts[0], "original": cuts[1]}
    seen = f"{len(wrong)} of {len(wanted)} texts get other ids: {cuts[0]} where the original has {cuts[1]}"
    if better := _better_pre(exam, wanted, wrong):
        summary = f"{KEY} is {exam.header.metadata.get(KEY) or 'missing'}, and {better} fits the original: {seen}."
        advice = f"Convert the model again; until then, use --override-kv {KEY}=str:{better}."
        return Result("fail", summary, evidence | {"key": KEY, "fits": better}, advice)
    if {"English", "prose"} & {*wrong}:
        advice = f"Suspect tokenizer.ggml.add_space_prefix, the scores or the tokenizer's type. {_CONVERT}"
        return Result("fail", f"{seen}.", evidence, advice)
    advice = "Ordinary text agrees, and no setting of the file cures this: llama.cpp's tokenizer differs here."
    return Result("warn", f"{seen}.", evidence, advice)


def special_tokens(exam: Exam, original: Original) -> Result:
    vocab, theirs, prefix = exam.model.vocab, _theirs(exam, original), "tokenizer.ggml"
    bare, framed = theirs.encode("a"), theirs.encode("a", add_special=True)
    start = framed[: framed.index(bare[0])] if bare and bare[0] in framed else []
    declared = theirs.encode(original.token("bos") or "", parse_special=True)
    flag = original.json("tokenizer_config.json").get("add_bos_token")
    # A template that writes the start token makes the flag moot.
    written = bool(original.template and re.search("bos_token", original.template))
    ours, flagged = [vocab.bos] * vocab.add_bos, declared if flag else [] if flag is False else start
    if ours not in (start, flagged) and not (written and ours == declared):
        key = f"{prefix}.bos_token_id" if ours and start else f"{prefix}.add_bos_token"
        shown = [" ".join(map(each.piece, ids)) or "nothing" for each, ids in ((vocab, ours), (theirs, start))]
        summary = "{} differs: a text starts with {}, and in the original with {}.".format(key, *shown)
        return Result("fail", summary, {"key": key}, "Set it with --override-kv, or convert the model again.")
    whole, last = vocab.encode("a", add_special=True), vocab.encode("a")[-1]
    closes = whole[-1] != last, bool(bare) and framed[-1] != bare[-1]
    given = original.json("tokenizer_config.json").get("add_eos_token")
    if closes[0] not in (closes[1], given) and (closes[0] or not exam.model.generates):
        summary = f"{prefix}.add_eos_token differs: a text gets {'an' if closes[0] else 'no'} end token here."
        return Result(
            "fail", summary, {"key": f"{prefix}.add_eos_token"}, "Set it with --override-kv, or convert it again."
        )
    if not exam.model.generates:
        return Result("pass", "A text starts and ends as in the original.")

    given = original.json("generation_config.json").get("eos_token_id", original.config.get("eos_token_id"))
    ends = [
        *(given if isinstance(given, list) else [given]),
        *theirs.encode(original.token("eos") or "", parse_special=True)[:1],
    ]
    ends = [token for token in dict.fromkeys(ends) if isinstance(token, int) and 0 <= token < vocab.size]
    evidence = {"key": f"{prefix}.eos_token_id", "original": ends, "gguf": vocab.end_tokens}
    if lost := [token for token in ends if not vocab.ends_turn(token)]:
        used = [token for token in lost if vocab.piece(token) in (original.template or "") or len(lost) == len(ends)]
        token = (used or lost)[0]
        summary = f"The original ends a reply at {vocab.piece(token)}, id {token}, and the GGUF does not."
        advice = f"Use --override-kv {prefix}.eot_token_id=int:{token}, or convert the model again."
        return Result("fail" if used and token == ends[0] else "warn", summary, evidence, advice)
    for key in (f"{prefix}.{role}_token_id" for role in ("eot", "eom")):
        token = exam.header.metadata.get(key, -1)
        if ends and token in range(vocab.size) and token not in ends and not _ENDING.search(vocab.piece(token)):
            summary = f"{key} is {token}, {vocab.piece(token)!r}, at which the original does not end a reply."
            return Result("fail", summary, evidence | {"key": key}, f"Use --override-kv {key}=int:{ends[0]}.")
    if ends and vocab.eos >= 0 and vocab.eos not in ends:
        summary = f"{prefix}.eos_token_id is {vocab.eos}, {vocab.piece(vocab.eos)!r}; the original's is {ends[0]}."
        harmless = vocab.eos in vocab.specials.values() and re.search(_ENDER, vocab.piece(vocab.eos), re.IGNORECASE)
        return Result(
            "warn" if harmless else "fail", summary, evidence, f"Use --override-kv {prefix}.eos_token_id=int:{ends[0]}."
        )
    return Result("pass", "A text starts and ends with the same tokens as in the original.", evidence)
