"""Checks that the server honours sampling settings."""

from collections import Counter
from itertools import combinations
from typing import Any

from tokenglass.diagnostics.doctor.endpoint import prompts
from tokenglass.diagnostics.doctor.endpoint.answers import Answer, difference, quote
from tokenglass.diagnostics.doctor.endpoint.probe import Inconclusive, Probe, Result

_PENALTY = 2.0  # the most that OpenAI's API allows
_PASS_IT_ON = "Check that the server, and any gateway before it, passes the field to its sampler."


def _warm(probe: Probe, prompt: str) -> None:
    """So that the requests to be compared meet the same cache."""
    probe.once(prompt, probe.settings.changed(max_tokens=1))


def greedy(probe: Probe) -> Result:
    def draw(value: int) -> Answer:
        return probe.ask(prompts.STORY, max_tokens=16, seed=value, top_k=0, top_p=1, min_p=0)

    _warm(probe, prompts.STORY)
    answers = [draw(1), draw(2)]
    if difference(*answers) == "none":
        return Result("pass", "At temperature 0, the seed makes no difference.")
    answers += [draw(3), draw(4)]
    reasons = {difference(*pair) for pair in combinations(answers, 2)}
    texts = [answer.whole for answer in answers]
    if ("sampled" in reasons and len(set(texts)) > 2) or len({text[:30] for text in texts}) == len(texts):
        return Result("fail", "At temperature 0, replies change with the seed.", {"replies": texts}, _PASS_IT_ON)
    if reasons <= {"none", "tie"}:
        return Result("pass", "At temperature 0, replies differ only at near ties.", {"replies": texts})
    raise Inconclusive("Greedy replies vary, but nothing shows that sampling is the cause.")


def seed(probe: Probe) -> Result:
    def draw(value: int) -> str:
        answer = probe.once(prompts.STORY, probe.settings.changed(max_tokens=16, temperature=1.5, seed=value))
        if answer.reply.prompt and answer.reply.prompt.seed is None:
            raise Inconclusive("The server rejects the seed field.")
        if answer.broken or not answer.whole.strip():
            raise Inconclusive("A sampled reply was empty or broken, so replies cannot be compared.")
        return answer.whole

    _warm(probe, prompts.STORY)
    same = [draw(7)]
    if all(draw(other) == same[0] for other in (8, 9, 10)):
        summary = "At temperature 1.5, four seeds give one reply: the seed or the temperature is ignored."
        return Result("fail", summary, {"reply": same[0]}, _PASS_IT_ON)
    while len(same) < 4:
        if (text := draw(7)) in same:
            return Result("pass", "The same seed repeats a reply, and another seed changes it.")
        same.append(text)
    if len({text[:30] for text in same}) < 3:
        raise Inconclusive("Replies with one seed begin alike and then part, as rounding can make them.")
    return Result("fail", "Four requests with one seed gave four different replies.", {"replies": same}, _PASS_IT_ON)


def max_tokens(probe: Probe) -> Result:
    limit = 4
    answer = probe.once(prompts.SEA, probe.settings.changed(max_tokens=limit))
    count, evidence = answer.reply.completion_tokens, {"limit": limit, "reply": answer.whole}
    if (count or 0) > limit + 1 or len(answer.whole) > 16 * limit:
        return Result("fail", f"A limit of {limit} tokens gave {quote(answer.whole)}.", evidence, _PASS_IT_ON)
    if answer.stopped and (more := probe.ask(prompts.SEA).whole).startswith(answer.whole) and more != answer.whole:
        summary = "A reply that the token limit cut is not reported with finish_reason length."
        return Result("warn", summary, evidence, "Clients cannot tell that this reply is incomplete.")
    if answer.stopped or answer.reply.error:
        raise Inconclusive("The reply ended before the limit.")
    return Result("pass", "A reply ends at the token limit, and says so.", evidence)


def stop(probe: Probe) -> Result:
    for prompt in (prompts.COUNT, prompts.SEA, prompts.STORY):
        free = probe.ask(prompt, max_tokens=20)
        text = free.text
        if len(text) >= 16 and text.isascii() and " " in text and not (free.kinds or free.broken):
            break
    else:
        raise Inconclusive("The replies that stop strings would be taken from are too short or are damaged.")
    middle = next((at for at in range(len(text) // 2, len(text)) if text[at].isalnum()), -1)
    stops = [text.rstrip()[middle:][:size].rstrip() for size in (5, 1)]  # across several tokens, and inside one
    held = 0
    for string, stream in [(stops[0], True), (stops[0], False), (stops[1], True)]:
        expected = text[: text.find(string)]
        answer = probe.ask(prompt, stream=stream, max_tokens=20, stop=("§never§", string))
        got = answer.text
        ran_on = got.startswith(expected) and got[len(expected) :].strip() and difference(free, answer) != "tie"
        if string in got or ran_on:
            summary = f"With the stop string {quote(string)}, the reply is {quote(got)}, not {quote(expected)}."
            evidence = {"stop": string, "expected": expected, "received": got, "streamed": stream}
            advice = "The server must hold back text that could begin a stop string, and cut before the string."
            return Result("fail", summary, evidence, advice)
        held += got.strip() == expected.strip()
    if not held:
        raise Inconclusive("The replies changed before they reached the stop string.")
    return Result("pass", "Replies end just before a stop string, within a token or across several.", {"stops": stops})


def penalties(probe: Probe) -> Result:
    server = probe.endpoint.server
    names = ["frequency_penalty", "presence_penalty", *(["repeat_penalty"] * ("repeat_penalty" in server.fields))]
    outcome: dict[str, Any] = dict.fromkeys(names, "unknown")
    baselines = []
    for prompt in (prompts.APPLE, prompts.SEA, prompts.STORY):
        if not (undecided := [name for name in names if outcome[name] == "unknown"]):
            break
        _warm(probe, prompt)
        baselines.append(plain := probe.ask(prompt))
        for name in undecided:
            values: dict[str, Any] = {name: _PENALTY}
            answer = probe.ask(prompt, **values)
            if probe.endpoint.refusals.has_refused(server.fields.get(name, name), _PENALTY):
                outcome[name] = "rejected"
            elif answer.whole != plain.whole:
                outcome[name] = "honoured"
            elif sum(_must_change(each, name) for each in baselines) >= 2:
                outcome[name] = "ignored"

    ignored, honoured = ([name for name in names if outcome[name] == state] for state in ("ignored", "honoured"))
    if ignored:
        optional = not server.is_known and ignored == ["repeat_penalty"]  # it is not part of OpenAI's API
        summary = f"A value of {_PENALTY:g} leaves a repetitive reply unchanged for {', '.join(ignored)}."
        return Result("warn" if optional else "fail", summary, outcome, _PASS_IT_ON)
    if not honoured:
        raise Inconclusive("No penalty changed a reply, but no reply repeated itself enough to say that one should.")
    rest = [name for name in names if name not in honoured]
    untested = f"; nothing could be concluded for {', '.join(rest)}" if rest else ""
    return Result("pass", f"Replies change with {', '.join(honoured)}{untested}.", outcome)


def _must_change(answer: Answer, name: str) -> int:
    """How many repeated tokens this penalty would have put behind a new one."""
    seen, count, prompt = Counter[str](), 0, answer.messages[-1].content
    for token in answer.reply.tokens:
        push = _PENALTY * (seen[token.text] if name == "frequency_penalty" else min(1, seen[token.text]))
        new = [other.logprob for other in token.top if not seen[other.text] and other.text not in prompt]
        if token.logprob is not None and new:
            count += push > token.logprob - max(new) + 1
        elif not token.top and len(token.text) > 2:  # a shorter chunk may be only a part of a token
            count += push >= 8
        seen[token.text] += 1
    return count
