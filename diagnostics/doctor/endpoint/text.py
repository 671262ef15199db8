"""Checks that what the model wrote is what arrives."""

import re

from tokenglass.diagnostics.detectors import scan_text
from tokenglass.diagnostics.detectors.findings import KINDS
from tokenglass.diagnostics.doctor.endpoint import prompts
from tokenglass.diagnostics.doctor.endpoint.answers import Answer, difference, quote
from tokenglass.diagnostics.doctor.endpoint.probe import UNSURE, Inconclusive, Probe, Result
from tokenglass.diagnostics.doctor.endpoint.sample_replies import Copy, gather, prose

_HOLD_BACK = "The server must keep a token's bytes until they make a whole character, and never delete them."
_NAMED = {name for name, kind in KINDS.items() if kind.explains_lost_characters}  # each has a check of its own


def split_characters(probe: Probe) -> Result:
    damaged = [c for c in probe.shared(gather) if "\ufffd" in c.text and "mojibake" not in c.answer.kinds]
    unexplained = [copy for copy in damaged if not copy.model_wrote_invalid_bytes]
    if not unexplained and (cuts := [t for c in probe.shared(gather) for t in c.answer.reply.tokens[:-1] if t.pending]):
        halves = "eda0" <= cuts[0].pending <= "edb0"  # valid JSON, which only some clients mishandle
        summary = f"Chunks end inside a character, as {'surrogate halves' if halves else 'invalid UTF-8'}."
        advice = f"Tokenglass joins them, but other clients may show U+FFFD. {_HOLD_BACK}"
        return Result("warn" if halves else "fail", summary, {"raw": cuts[0].raw}, advice)
    return _judge(probe, unexplained, "Characters arrive as U+FFFD", _HOLD_BACK)


def mojibake(probe: Probe) -> Result:
    damaged = [copy for copy in probe.shared(gather) if "mojibake" in copy.answer.kinds]
    return _judge(probe, damaged, "UTF-8 is read in another encoding", "Decode the tokens' bytes as UTF-8, once.")


def _judge(probe: Probe, damaged: list[Copy], fault: str, advice: str) -> Result:
    """One damaged copy could be the model's doing, unless it took the tokens of a whole one. Two texts are not."""
    proven = [copy for copy in damaged if copy.proof]
    suspect = [copy for copy in damaged if copy.attempted and copy.missing]
    counted = (_only_deletions(c) and _unseen_tokens(probe, c.answer, c.sample) == 0 for c in suspect)
    if proven or len({copy.sample for copy in suspect}) > 1 or any(counted):
        return _failure((proven or suspect)[0], fault, advice)
    if suspect:
        summary = f"{fault} in one reply, {quote(suspect[0].text)}, but the model may have written that."
        return Result("warn", summary, suspect[0].evidence(), "Try a stronger model on this server.")
    return _intact(probe)


def _failure(copy: Copy, fault: str, advice: str) -> Result:
    summary = f"{fault}: {quote(copy.sample)} came as {quote(copy.text)}"
    return Result("fail", summary + (f", though {copy.proof}." if copy.proof else "."), copy.evidence(), advice)


def _intact(probe: Probe) -> Result:
    copies = probe.shared(gather)
    whole = [copy for copy in copies if not copy.missing]
    if not whole:
        forced = any(copy.proof for copy in copies)
        cause = "another fault damages all of it" if forced else "the model may be too weak to copy it"
        raise Inconclusive(f"No multilingual text came back whole; {cause}.")
    evidence = {"whole": len(whole), "replies": len(copies), "forced": copies[0].forced}
    return Result("pass", f"{len(whole)} of {len(copies)} multilingual copies arrived whole.", evidence)


def dropped_characters(probe: Probe) -> Result:
    copies = [c for c in probe.shared(gather) if not c.answer.kinds & _NAMED and "\ufffd" not in c.text]
    if proven := [copy for copy in copies if copy.proof]:
        return _failure(proven[0], "Characters are lost or altered", _HOLD_BACK)
    if result := _found(probe.shared(prose), "missing_spaces"):
        return result
    gapped = [copy for copy in copies if copy.missing and _only_deletions(copy)]
    for copy in gapped:
        if (unseen := _unseen_tokens(probe, copy.answer, copy.text) or 0) > 2:
            summary = f"Characters are lost: {quote(copy.sample)} came as {quote(copy.text)}"
            summary += f", which is {unseen} tokens fewer than the server says it generated."
            return Result("fail", summary, copy.evidence() | {"unseen_tokens": unseen}, _HOLD_BACK)
    if len({copy.sample for copy in gapped}) > 1:
        summary = f"Copies have gaps, as in {quote(gapped[0].text)}; nothing shows whether the model left them."
        return Result("warn", summary, gapped[0].evidence(), "Try a stronger model on this server.")
    return _intact(probe)


def _only_deletions(copy: Copy) -> bool:
    kept = "".join(char for char in copy.sample if char not in copy.missing)
    return re.sub("[?\ufffd]", "", copy.text).split() == kept.split()


def _unseen_tokens(probe: Probe, answer: Answer, text: str) -> int | None:
    """Tokens generated beyond those of `text` and an end token. The server counts the text as part of a prompt."""
    generated = answer.reply.completion_tokens
    if not generated or answer.reasoned or not answer.stopped:
        return None
    brief = probe.settings.changed(max_tokens=1)
    short, long = (probe.once(f"A\n{last}", brief).reply.prompt_tokens for last in ("A", f"A\n{text}"))
    return generated - (long - short) if short and long and long - short >= len(text.split()) else None


def markers(probe: Probe) -> Result:
    return _found(_everything(probe), "marker_leak") or _clean(probe, "vocabulary markers")


def special_tokens(probe: Probe) -> Result:
    return _found(_everything(probe), "special_token_leak") or _clean(probe, "control tokens")


def _everything(probe: Probe) -> list[Answer]:
    return [*probe.shared(prose), *(copy.answer for copy in probe.shared(gather))]


def _clean(probe: Probe, what: str) -> Result:
    if not (count := sum(bool(answer.whole.strip()) for answer in _everything(probe))):
        raise Inconclusive("Every reply was empty.")
    return Result("pass", f"No {what} in {count} replies.", {"replies": count})


def _found(answers: list[Answer], kind: str) -> Result | None:
    """A model may write anything once. In replies to different prompts, it is the server."""
    hits = []
    for answer in answers:
        specials = answer.reply.loaded.special_tokens if answer.reply.loaded else []
        hits += [(answer, finding) for finding in scan_text(answer.whole, specials) if finding.kind == kind][:1]
    if not hits:
        return None
    answer, finding = hits[0]
    unspelt = answer.spelt and answer.whole[finding.start : finding.end].encode() not in answer.spelt
    sure = kind == "marker_leak" or unspelt or len({each.messages[-1] for each, _ in hits}) > 1
    evidence = {"reply": answer.whole, "affected": len(hits), "replies": len(answers)}
    return Result("fail" if sure else "warn", finding.message, evidence, finding.cause)


def stream(probe: Probe) -> Result:
    advice = "The two modes assemble text differently; compare the chunks in a trace with the unstreamed reply."
    pairs = [(c.answer, c.twin) for c in probe.shared(gather) if c.streamed and c.proof]
    pairs += [(c.twin, c.answer) for c in probe.shared(gather) if not c.streamed and c.proof]
    pairs = [pair for pair in pairs if difference(*pair) != "none"]
    for prompt in (prompts.COLOURS, prompts.SEA)[: 1 if probe.quick else None]:
        whole, streamed = probe.ask(prompt, stream=False), probe.ask(prompt)
        if pairs or difference(streamed, whole) in ("none", "tie"):
            continue
        whole = probe.ask(prompt, stream=False)  # now both meet the same cache
        if difference(streamed, whole) in ("none", "tie"):
            continue
        if probe.ask(prompt).whole != streamed.whole or probe.ask(prompt, stream=False).whole != whole.whole:
            raise Inconclusive("Greedy replies differ from one request to the next, so the modes cannot be compared.")
        if (streamed.broken and whole.broken) or streamed.reply.error or whole.reply.error:
            raise Inconclusive("The replies are broken, so the modes cannot be compared.")
        pairs.append((streamed, whole))
    if not pairs:
        return Result("pass", "Streamed and unstreamed replies agree.")
    texts = {"streamed": pairs[0][0].whole, "unstreamed": pairs[0][1].whole}
    summary = f"One request gives {quote(texts['streamed'])} streamed and {quote(texts['unstreamed'])} unstreamed."
    return Result("fail", summary, texts, advice)


def short_replies(probe: Probe) -> Result:
    answers = probe.shared(prose)
    bad = [answer for answer in answers if answer.broken or not answer.whole.strip()]
    if not bad:
        return Result("pass", f"{len(answers)} short prompts give replies with no loop or gibberish.")
    summary = f"{len(bad)} of {len(answers)} short prompts give an empty or broken reply: {quote(bad[0].whole)}."
    return Result("warn", summary, {"replies": [answer.whole for answer in bad]}, UNSURE)
