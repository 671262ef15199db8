"""Checks that a reply depends on its own request and on no earlier one."""

from difflib import SequenceMatcher
from statistics import fmean

from tokenglass.diagnostics.doctor.endpoint import prompts
from tokenglass.diagnostics.doctor.endpoint.answers import Answer, difference, quote
from tokenglass.diagnostics.doctor.endpoint.probe import UNSURE, Inconclusive, Probe, Result

_ADVICE = "Input or cache left from an earlier request reaches the model. Until it is fixed, reload for each request."
_UNSURE_LOGPROB = -2.0  # per greedy token; a working model is far surer of these easy replies
_SENTENCE = "Seven purple kites flew over the quiet harbour while the baker counted her loaves."


def _first(probe: Probe) -> list[Answer]:
    return [probe.ask(prompts.CAPITAL), probe.ask(prompts.echo(_SENTENCE))]


def repeat(probe: Probe) -> Result:
    first, pairs = probe.shared(_first), list[tuple[Answer, Answer]]()
    for turn, other in enumerate((prompts.recall(64), prompts.STORY)[: 1 if probe.quick else None]):
        probe.ask(other, max_tokens=8, temperature=1)
        for before in first:
            if turn:
                probe.endpoint.reset()
            pairs.append((before, probe.ask(before.messages)))
    return compare(pairs)


def lasting(probe: Probe) -> Result:
    """The first requests once more, after everything else, for state that only long or many requests spoil."""
    return compare([(before, probe.ask(before.messages)) for before in probe.shared(_first)])


def compare(pairs: list[tuple[Answer, Answer]]) -> Result:
    # Rounding alone sends a model that writes nonsense anywhere, so its replies show nothing.
    pairs = [pair for pair in pairs if difference(*pair) == "none" or not all(map(_nonsense, pair))]
    if not pairs:
        raise Inconclusive("The replies are nonsense before and after, so a change in them shows nothing.")
    reasons = [difference(*pair) for pair in pairs]
    for (before, after), reason in zip(pairs, reasons, strict=True):
        if reason == "real" or (reason in ("unknown", "sampled") and _changed_in_kind(before, after)):
            summary = f"A greedy request gave {quote(before.whole)}, and after other requests {quote(after.whole)}."
            return Result("fail", summary, _evidence(before, after), _ADVICE)
    if "sampled" in reasons:
        raise Inconclusive("The server does not take the likeliest token at temperature 0, so replies may differ.")
    for (before, after), reason in zip(pairs, reasons, strict=True):
        if reason == "unknown" and before.whole[:12] != after.whole[:12]:
            summary = "A greedy reply changed after other requests; without logprobs, a near tie cannot be ruled out."
            return Result("warn", summary, _evidence(before, after), UNSURE)
    same = reasons.count("none")
    rest = "" if same == len(pairs) else "; the rest part as a prompt cache can make them"
    summary = f"{same} of {len(pairs)} greedy replies were the same after other requests{rest}."
    return Result("pass", summary, {"differences": reasons})


def _nonsense(answer: Answer) -> bool:
    scores = [token.logprob for token in answer.reply.tokens if token.logprob is not None]
    return answer.broken or (bool(scores) and fmean(scores) < _UNSURE_LOGPROB)


def _evidence(before: Answer, after: Answer) -> dict[str, str]:
    return {"prompt": before.messages[-1].content, "before": before.whole, "after": after.whole}


def _changed_in_kind(before: Answer, after: Answer) -> bool:
    """A change that no near tie explains: a right answer became an unrelated or broken one."""
    if before.broken != after.broken:
        return before.whole[:12] != after.whole[:12]
    right = [_SENTENCE[:30] in answer.text or "Paris" in answer.text for answer in (before, after)]
    return right[0] != right[1] and SequenceMatcher(None, before.text.split(), after.text.split()).ratio() < 0.3


def isolation(probe: Probe) -> Result:
    """Each prompt has a rare word, which must not appear in the reply to another."""
    words = ("marzipan", "zeppelin", "porcupine")
    answers = [probe.ask(f"Write one sentence about the word {word}.", max_tokens=16) for word in words]
    for index, answer in enumerate(answers):
        if leaked := [word for word in words[:index] if word in answer.whole.lower()]:
            summary = f"The reply about {words[index]!r} has {leaked[0]!r}, which only an earlier request held."
            return Result("fail", summary, {"reply": answer.whole}, _ADVICE)
    if own := sum(word in answer.whole.lower() for word, answer in zip(words, answers, strict=True)):
        return Result("pass", "No reply held another request's word.", {"on_topic": own, "requests": len(words)})
    text = answers[0].whole
    if len(text) > 16 and not answers[0].broken and all(answer.whole == text for answer in answers):
        answers += [probe.ask(prompt, max_tokens=16) for prompt in (prompts.COUNT, prompts.echo(_SENTENCE))]
        if all(answer.whole == text for answer in answers):
            # A weak model may say one thing to everything, but not with the same logprobs, and not this thing.
            scores = {tuple(token.logprob for token in answer.reply.tokens) for answer in answers}
            sure = (len(scores) == 1 and any(scores.pop())) or "Paris" in text
            summary = f"Five different prompts gave one reply: {quote(text)}."
            return Result("fail" if sure else "warn", summary, {"reply": text}, _ADVICE if sure else UNSURE)
    raise Inconclusive("No reply used its own prompt's word, so a word from another would not show either.")
