"""Checks that a server's reply depends on its own request, and on no earlier one."""

from difflib import SequenceMatcher
from statistics import fmean
from typing import NamedTuple

from tokenglass.diagnostics.doctor.answer import Answer, quote
from tokenglass.diagnostics.doctor.client import Client
from tokenglass.diagnostics.doctor.endpoint import prompts
from tokenglass.diagnostics.doctor.endpoint.difference import Difference, difference
from tokenglass.diagnostics.doctor.endpoint.reference import UNSURE
from tokenglass.diagnostics.doctor.result import Inconclusive, Result

_STATE_LEAKS = (
    "Input or cache left from an earlier request reaches the model. Until it is fixed, reload for each request."
)

_SENTENCE = "Seven purple kites flew over the quiet harbour while the baker counted her loaves."
_SENTENCE_START = _SENTENCE[:30]  # enough of it to count as a right answer
_CAPITAL_ANSWER = "Paris"
_RARE_WORDS = ("marzipan", "zeppelin", "porcupine")
_ISOLATION_TOKENS = 16

_LEAST_MEAN_LOGPROB = -2.0  # per greedy token; a working model is far surer of these easy replies
_OPENING_CHARACTERS = 12  # replies that share this many at the start have begun alike
_UNRELATED_LIKENESS = 0.3  # between the words of two replies; with less, they are unrelated
_LONGEST_STOCK_REPLY = 16  # characters; one reply to every prompt means nothing if it is this short


class Rerun(NamedTuple):
    """The replies to one greedy request, before and after other requests."""

    before: Answer
    after: Answer

    @property
    def reason(self) -> Difference:
        return difference(self.before, self.after)

    @property
    def begins_differently(self) -> bool:
        return self.before.full_text[:_OPENING_CHARACTERS] != self.after.full_text[:_OPENING_CHARACTERS]

    @property
    def changed_in_kind(self) -> bool:
        """Whether the change is beyond any near tie: between a right answer and an unrelated or broken one."""
        if self.before.broken != self.after.broken:
            return self.begins_differently
        if _is_right(self.before) == _is_right(self.after):
            return False
        matcher = SequenceMatcher(a=self.before.text.split(), b=self.after.text.split())
        return matcher.ratio() < _UNRELATED_LIKENESS

    def evidence(self) -> dict[str, str]:
        return {"prompt": self.before.prompt, "before": self.before.full_text, "after": self.after.full_text}


def _is_right(answer: Answer) -> bool:
    return _SENTENCE_START in answer.text or _CAPITAL_ANSWER in answer.text


def _is_nonsense(answer: Answer) -> bool:
    """Whether a reply is broken, or the model was unsure of its own tokens."""
    if answer.broken:
        return True
    logprobs = [token.logprob for token in answer.reply.tokens if token.logprob is not None]
    return bool(logprobs) and fmean(logprobs) < _LEAST_MEAN_LOGPROB


def ask_again(client: Client, before: Answer) -> Rerun:
    return Rerun(before, client.ask(before.messages))


def judge_reruns(client: Client, reruns: list[Rerun]) -> Result:
    """Fails if a greedy reply changed in a way that rounding cannot explain. Warns if that cannot be told."""
    reruns = [rerun for rerun in reruns if not (rerun.before.is_blank and rerun.after.is_blank)]
    if not reruns:
        raise Inconclusive("The replies are empty before and after, so they show nothing.")
    # Rounding alone sends a model that writes nonsense anywhere, so a change in its replies shows nothing.
    reruns = [
        rerun
        for rerun in reruns
        if rerun.reason == "none" or not (_is_nonsense(rerun.before) and _is_nonsense(rerun.after))
    ]
    if not reruns:
        raise Inconclusive("The replies are nonsense before and after, so a change in them shows nothing.")

    for rerun in reruns:
        if rerun.reason == "real" or (rerun.reason in ("unknown", "sampled") and rerun.changed_in_kind):
            before = quote(rerun.before.full_text)
            after = quote(rerun.after.full_text)
            summary = f"A greedy request gave {before}, and after other requests {after}."
            reproduce = client.commands_between(rerun.before, rerun.after)
            return Result("fail", summary, rerun.evidence(), _STATE_LEAKS, reproduce)
    reasons = [rerun.reason for rerun in reruns]
    if "sampled" in reasons:
        raise Inconclusive("The server does not take the likeliest token at temperature 0, so replies may differ.")
    for rerun in reruns:
        if rerun.reason == "unknown" and rerun.begins_differently:
            summary = "A greedy reply changed after other requests; without logprobs, a near tie cannot be ruled out."
            return Result("warn", summary, rerun.evidence(), UNSURE)

    unchanged = reasons.count("none")
    summary = f"{unchanged} of {len(reruns)} greedy replies were the same after other requests"
    if unchanged < len(reruns):
        summary += "; the rest part as a prompt cache can make them"
    return Result("pass", f"{summary}.", {"differences": reasons})


def _first_answers(client: Client) -> list[Answer]:
    """The replies to the examination's first requests, which met no state from others."""
    return [client.ask(prompts.CAPITAL), client.ask(prompts.echo(_SENTENCE))]


def repeat(client: Client) -> Result:
    """Repeats the first requests after another, and then with the prompt cache reset.

    Fails if a reply changes by more than rounding explains, and warns if there are no logprobs to tell by.
    """
    first_answers = client.shared(_first_answers)
    client.ask(prompts.recall(word_count=64), max_tokens=8, temperature=1)
    reruns = [ask_again(client, answer) for answer in first_answers]
    if not client.quick:
        client.ask(prompts.STORY, max_tokens=8, temperature=1)
        for answer in first_answers:
            client.endpoint.reset()
            reruns.append(ask_again(client, answer))
    return judge_reruns(client, reruns)


def lasting(client: Client) -> Result:
    """Repeats the first requests after all other checks, for state that only long or many requests spoil.

    It fails and warns as `repeat` does.
    """
    return judge_reruns(client, [ask_again(client, answer) for answer in client.shared(_first_answers)])


def isolation(client: Client) -> Result:
    """Asks about three rare words in turn. Fails if a reply has the word of an earlier request.

    It also fails, or warns, if every prompt gets one and the same reply.
    """
    answers = {}
    for word in _RARE_WORDS:
        answers[word] = client.ask(f"Write one sentence about the word {word}.", max_tokens=_ISOLATION_TOKENS)
    for index, (word, answer) in enumerate(answers.items()):
        for earlier_word in _RARE_WORDS[:index]:
            if earlier_word in answer.full_text.lower():
                summary = f"The reply about {word!r} has {earlier_word!r}, which only an earlier request held."
                return Result("fail", summary, {"reply": answer.full_text}, _STATE_LEAKS)

    on_topic = [word for word, answer in answers.items() if word in answer.full_text.lower()]
    if on_topic:
        evidence = {"on_topic": len(on_topic), "requests": len(answers)}
        return Result("pass", "No reply held another request's word.", evidence)
    stuck = _judge_one_reply_to_all(client, list(answers.values()))
    if stuck:
        return stuck
    raise Inconclusive("No reply used its own prompt's word, so a word from another would not show either.")


def _judge_one_reply_to_all(client: Client, answers: list[Answer]) -> Result | None:
    """The result if these replies are all one text, and two quite different prompts get it too. Otherwise None."""
    text = answers[0].full_text
    if len(text) <= _LONGEST_STOCK_REPLY or answers[0].broken or any(answer.full_text != text for answer in answers):
        return None
    others = [client.ask(prompt, max_tokens=_ISOLATION_TOKENS) for prompt in (prompts.COUNT, prompts.echo(_SENTENCE))]
    if any(answer.full_text != text for answer in others):
        return None

    # A weak model may say one thing to everything, but not with the same logprobs, and not an earlier check's answer.
    logprobs = [[token.logprob for token in answer.reply.tokens] for answer in answers + others]
    same_logprobs = any(logprobs[0]) and all(row == logprobs[0] for row in logprobs)
    summary = f"Five different prompts gave one reply: {quote(text)}."
    if same_logprobs or _CAPITAL_ANSWER in text:
        return Result("fail", summary, {"reply": text}, _STATE_LEAKS)
    return Result("warn", summary, {"reply": text}, UNSURE)
