"""Checks of long prompts: where replies degenerate, and whether the whole prompt is read."""

import re
import time
from dataclasses import dataclass, field

from tokenglass.configs import EngineError
from tokenglass.diagnostics.doctor.endpoint import prompts, reference
from tokenglass.diagnostics.doctor.endpoint.answers import Answer, quote
from tokenglass.diagnostics.doctor.endpoint.probe import UNSURE, Inconclusive, Probe, Result
from tokenglass.engine.remote.errors import Refused, TooLong

_SIZES = (128, 512, 1024, 2048, 4096, 8192)  # words; in tokens, each lies just past a usual batch size
_SHORT, _QUICK = 8, 1024
_LONGEST_WAIT = 90  # seconds that the next prefill may be expected to take
_COMMON = re.compile(r"\b(?:the|is|a|an|of|to|and|in|it|i|you|that|this|not|no|was|secret|word)\b", re.IGNORECASE)
_LOST = "The server should refuse a prompt that does not fit. Raise its context size, or shorten the prompt."


@dataclass
class Sweep:
    answers: dict[int, Answer] = field(default_factory=dict)  # by words of filler, ascending
    end: str = ""  # why it went no further
    refusal: TooLong | None = None

    def expected(self, words: int) -> float | None:
        """The tokens in a prompt, from the two shortest."""
        counts = [(size, answer.reply.prompt_tokens) for size, answer in self.answers.items()][:2]
        (few, base), (more, tokens) = counts[0], counts[-1]
        if not (base and tokens and more > few):
            return None
        return base + max(1, (tokens - base) / (more - few)) * (words - few)


def _ask(probe: Probe, words: int, variant: int = 0) -> Answer:
    probe.tell(f"{words} words")
    probe.endpoint.reset()  # a cached prefix would shorten the prefill, and hide its faults
    return probe.ask(prompts.recall(words, variant))


def _size(answer: Answer) -> str:
    tokens = answer.reply.prompt_tokens
    return f"{tokens} tokens" if tokens else f"{len(answer.messages[-1].content.split())} words"


def _degenerate(answer: Answer) -> bool:
    """Forgetting the word is only weakness. This is a loop, silence, or something that is not English."""
    text = re.sub("[^A-Za-z]", " ", answer.whole)
    sensible = _COMMON.search(text) or any(word in text.lower() for word in prompts.SECRETS)
    return answer.broken or not answer.whole.strip() or (len(answer.whole) > 20 and not sensible)


def climb(probe: Probe) -> Sweep:
    found, context = Sweep(), probe.loaded.context
    found.answers[_SHORT] = _ask(probe, _SHORT)
    for words in _SIZES:
        if probe.quick and words > _QUICK:
            break
        room, estimate = (context or 1 << 30) - 64, found.expected(words) or 1.3 * words + 64
        if estimate > room:
            words, found.end = int(words * 0.95 * room / estimate), "near the end of the context"
        if words <= max(found.answers):
            break
        began = time.monotonic()
        try:
            found.answers[words] = _ask(probe, words)
        except TooLong as error:
            found.end, found.refusal = f"the server refuses {words} words", error
        except Refused as error:
            raise EngineError(f"at {words} words, though shorter prompts work, {error}") from None
        slow = 3 * (time.monotonic() - began) > min(probe.settings.timeout, _LONGEST_WAIT)
        if slow and words > _SIZES[0] and not found.end:
            found.end = "longer ones would take too long"
        if found.end or _degenerate(found.answers[words]):
            break
    return found


def sweep(probe: Probe) -> Result:
    found = probe.shared(climb)
    answers, longest = found.answers, max(found.answers)
    if _degenerate(answers[_SHORT]):
        raise Inconclusive(f"Even a short prompt gives {quote(answers[_SHORT].whole)}, so length is not the cause.")
    if _degenerate(answers[longest]):
        return _bisect(probe, dict(answers))
    if longest == _SHORT:
        raise Inconclusive(f"No long prompt could be tried: {found.end}.")
    evidence = {"words": list(answers), "prompt_tokens": [answer.reply.prompt_tokens for answer in answers.values()]}
    summary = f"Replies stay sound up to {_size(answers[longest])}" + (f" ({found.end})." if found.end else ".")
    if found.refusal and probe.loaded.context:
        advice = f"Its context is {probe.loaded.context} tokens, yet {found.refusal}."
        return Result("warn", summary, evidence, advice)
    return Result("pass", summary, evidence)


def _bisect(probe: Probe, answers: dict[int, Answer]) -> Result:
    good, bad = list(answers)[-2:]
    longest = bad
    while bad - good > (max(16, bad // 16) if probe.quick else max(2, bad // 256)):
        middle = (good + bad) // 2
        answers[middle] = _ask(probe, middle)
        good, bad = (good, middle) if _degenerate(answers[middle]) else (middle, bad)
    summary = f"Replies are sound at {_size(answers[good])} and degenerate at {_size(answers[bad])}"
    summary += f": {quote(answers[bad].whole)}"
    evidence: dict[str, object] = {"reply": answers[bad].whole}
    for name, words in (("last_good", good), ("first_bad", bad)):
        evidence |= {f"{name}_tokens": answers[words].reply.prompt_tokens, f"{name}_words": words}

    tokens, loaded = answers[bad].reply.prompt_tokens, answers[bad].reply.loaded or probe.loaded
    if tokens and tokens == loaded.context:
        raise Inconclusive(f"{summary}; the server cut that prompt, so see length.truncation.")
    if tokens and loaded.trained_context and tokens > 0.9 * loaded.trained_context:
        advice = "Lower the server's context, or scale RoPE."
        return Result("warn", f"{summary}; the model was trained on {loaded.trained_context} tokens.", evidence, advice)
    # A runtime breaks at a length whatever the text. A weak model fades, and differently on each text.
    around = (good * 19 // 20, False), (min(longest + 8, bad * 21 // 20 + 4), True)
    if not answers[bad].reasoned and reference.is_at_hand(probe):
        if not reference.score(probe, answers[bad]).implausible:
            raise Inconclusive(f"{summary}; the reference model would write that too, so it is the model's weakness.")
    elif any(_degenerate(_ask(probe, words, text)) != breaks for text in (1, 2, 3) for words, breaks in around):
        return Result("warn", f"{summary}; another text does not break at that length.", evidence, UNSURE)
    advice = "Suspect the server's long prefills: try a smaller micro-batch, no flash attention, or its CPU backend."
    return Result("fail", f"{summary}.", evidence, advice)


def truncation(probe: Probe) -> Result:
    found, context = probe.shared(climb), probe.loaded.context
    answers, refused = dict(found.answers), found.refusal is not None
    if context and context <= 32768 and not refused:
        try:
            answers[context + 64] = _ask(probe, context + 64)
        except Refused:
            refused = True
    for words, answer in answers.items():
        tokens, expected = answer.reply.prompt_tokens, found.expected(words)
        if tokens and expected and tokens < 0.88 * expected:
            summary = f"Of a prompt of about {expected:.0f} tokens the server counted {tokens}, and gave no error."
            return Result("fail", summary, {"words": words, "prompt_tokens": tokens}, _LOST)

    sound = [words for words, answer in answers.items() if words > _SHORT and not _degenerate(answer)]
    if not sound:
        raise Inconclusive("No long prompt gave a sound reply.")
    last = answers[sound[-1]]
    recalled = prompts.SECRETS[0] in last.text.lower()
    if not recalled and (part := _unread(probe, last)):
        summary = f"Changing the {part} of a prompt of {_size(last)} changes no logprob: that part is never read."
        return Result("fail", summary, {"words": sound[-1], "unread": part}, _LOST)
    if context and sound[-1] > context and not recalled:
        summary = f"A prompt of over {sound[-1]} tokens was answered without an error, in a context of {context}."
        return Result("fail", summary, {"words": sound[-1], "context": context}, _LOST)
    if not (recalled or last.reply.prompt_tokens):
        raise Inconclusive("The model lost a word from the start, and the server gives no token counts to show why.")
    how = "its first words are recalled" if recalled else "its token count is as expected"
    summary = f"A prompt of {_size(last)} is not cut: {how}" + ("; one too long is refused." if refused else ".")
    return Result("pass", summary, {"words": sound[-1], "recalled": recalled, "refuses": refused})


def _unread(probe: Probe, answer: Answer) -> str | None:
    """However weak a model is, any word that it reads moves its logprobs a little."""

    def scores(each: Answer) -> list[tuple[str, float]]:
        return [(other.text, other.logprob) for token in each.reply.tokens[:1] for other in token.top]

    prompt = answer.messages[-1].content
    if len(set(dict(scores(answer)).values())) < 2 or all(round(p, 3) == p for _, p in scores(answer)):
        return None  # absent, or too coarse to show a small change
    for part, old, new in (("start", prompts.SECRETS[0], "dragon"), ("end", "What is the secret", "Who is the oldest")):
        probe.endpoint.reset()
        if scores(probe.once(prompt.replace(old, new), probe.settings.changed(max_tokens=1))) == scores(answer):
            return part
    return None
