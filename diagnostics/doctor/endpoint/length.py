"""Checks of long prompts: where replies degenerate, and whether the whole prompt is read.

A prompt's length is given in words of filler, because only the server knows its tokens.
"""

import re
import time
from dataclasses import dataclass, field

from tokenglass.configs import EngineError
from tokenglass.diagnostics.doctor.answer import Answer, commands, quote
from tokenglass.diagnostics.doctor.client import Client
from tokenglass.diagnostics.doctor.endpoint import prompts, reference
from tokenglass.diagnostics.doctor.endpoint.reference import UNSURE
from tokenglass.diagnostics.doctor.result import Inconclusive, Result
from tokenglass.engine.remote.errors import Refused, TooLong

_SHORT_LENGTH = 8
_LONG_LENGTHS = (128, 512, 1024, 2048, 4096, 8192)  # in tokens, each lies just past a usual batch size
_QUICK_LONGEST = 1024

# Keeping a prompt within the context, and within the user's patience
_GUESSED_TOKENS_PER_WORD = 1.3  # until the server has counted two prompts
_GUESSED_OTHER_TOKENS = 64
_ROOM_FOR_REPLY = 64  # tokens
_SHARE_OF_ROOM_USED = 0.95
_NEXT_PREFILL_FACTOR = 3  # the next prefill is expected to take this many times as long as the last
_LONGEST_WAIT = 90  # seconds

# A reply of more characters than this is not English if it has none of these words.
_LONGEST_EXEMPT_REPLY = 20
_COMMON_WORD = re.compile(r"\b(?:the|is|a|an|of|to|and|in|it|i|you|that|this|not|no|was|secret|word)\b", re.IGNORECASE)

# Locating the length at which replies degenerate
_RESOLUTION = 256  # it is found to one part in this many
_FINEST_STEP = 2  # or to this many words, if that is more
_QUICK_RESOLUTION = 16
_QUICK_FINEST_STEP = 16
_NEAR_TRAINED_LENGTH = 0.9  # past this share of it, the model may be to blame
_OTHER_TEXTS = (1, 2, 3)  # variants of the filler

# Finding a prompt that was cut
_LARGEST_CONTEXT_OVERFILLED = 32768  # tokens
_OVERFILL = 64  # words beyond the context's size in tokens
_LEAST_SHARE_COUNTED = 0.88  # of the tokens that a prompt is expected to have
_COARSE_DECIMALS = 3  # logprobs that are rounded to this many cannot show a small change

_REFUSE_WHAT_DOES_NOT_FIT = (
    "The server should refuse a prompt that does not fit. Raise its context size, or shorten the prompt."
)


@dataclass
class _Series:
    """The replies to ever longer prompts."""

    answers: dict[int, Answer] = field(default_factory=dict)  # by length, shortest first
    stop_reason: str = ""  # why no longer prompt was tried, if a limit was met
    refusal: TooLong | None = None

    def expected_tokens(self, words: int) -> float | None:
        """The tokens in a prompt of this length, extrapolated from the two shortest. None if they are not known."""
        if len(self.answers) < 2:
            return None
        first_words, second_words = list(self.answers)[:2]
        first_tokens = self.answers[first_words].reply.prompt_tokens
        second_tokens = self.answers[second_words].reply.prompt_tokens
        if not first_tokens or not second_tokens:
            return None
        tokens_per_word = max(1, (second_tokens - first_tokens) / (second_words - first_words))
        return first_tokens + tokens_per_word * (words - first_words)


def _ask(client: Client, words: int, *, variant: int = 0) -> Answer:
    client.tell(f"{words} words")
    client.endpoint.reset()  # a cached prefix would shorten the prefill, and hide its faults
    return client.ask(prompts.recall(words, variant=variant))


def _prompt_size(answer: Answer) -> str:
    """The size of a prompt, for a summary: in tokens if the server counts them."""
    tokens = answer.reply.prompt_tokens
    return f"{tokens} tokens" if tokens else f"{len(answer.prompt.split())} words"


def _is_degenerate(answer: Answer) -> bool:
    """Whether a reply is a loop, is empty, or is not English. Forgetting the secret word is only weakness."""
    if answer.is_unusable:
        return True
    if len(answer.full_text) <= _LONGEST_EXEMPT_REPLY:
        return False
    letters = re.sub("[^A-Za-z]", " ", answer.full_text)
    has_secret_word = any(word in letters.lower() for word in prompts.SECRET_WORDS)
    return not has_secret_word and not _COMMON_WORD.search(letters)


def _ask_ever_longer(client: Client) -> _Series:
    """Send longer and longer prompts, until a reply degenerates or the context, the server or the time says stop."""
    series = _Series()
    series.answers[_SHORT_LENGTH] = _ask(client, _SHORT_LENGTH)
    for planned_words in _LONG_LENGTHS:
        if client.quick and planned_words > _QUICK_LONGEST:
            break
        words = _fit_to_context(series, planned_words, client.loaded.context)
        if words != planned_words:
            series.stop_reason = "near the end of the context"
        if words <= max(series.answers):
            break

        began = time.monotonic()
        try:
            series.answers[words] = _ask(client, words)
        except TooLong as error:
            series.stop_reason = f"the server refuses {words} words"
            series.refusal = error
        except Refused as error:
            raise EngineError(f"at {words} words, though shorter prompts work, {error}") from None
        if series.stop_reason:
            break

        next_wait = _NEXT_PREFILL_FACTOR * (time.monotonic() - began)
        if words > _LONG_LENGTHS[0] and next_wait > min(client.settings.timeout, _LONGEST_WAIT):
            series.stop_reason = "longer ones would take too long"
            break
        if _is_degenerate(series.answers[words]):
            break
    return series


def _fit_to_context(series: _Series, words: int, context: int | None) -> int:
    """This length, or a shorter one if the prompt would leave the context no room for a reply."""
    if not context:
        return words
    room = context - _ROOM_FOR_REPLY
    tokens = series.expected_tokens(words) or _GUESSED_TOKENS_PER_WORD * words + _GUESSED_OTHER_TOKENS
    if tokens <= room:
        return words
    return int(words * _SHARE_OF_ROOM_USED * room / tokens)


def sweep(client: Client) -> Result:
    """Sends ever longer prompts. Fails if the server's replies degenerate from some length on, and bisects to it.

    Warns if the model may be to blame for that, or if the server refuses a prompt that fits its context.
    """
    series = client.shared(_ask_ever_longer)
    answers = series.answers
    longest = max(answers)
    shortest_answer = answers[_SHORT_LENGTH]
    if _is_degenerate(shortest_answer):
        raise Inconclusive(f"Even a short prompt gives {quote(shortest_answer.full_text)}, so length is not the cause.")
    if _is_degenerate(answers[longest]):
        return _judge_degeneration(client, dict(answers))
    if longest == _SHORT_LENGTH:
        raise Inconclusive(f"No long prompt could be tried: {series.stop_reason}.")

    evidence = {"words": list(answers), "prompt_tokens": [answer.reply.prompt_tokens for answer in answers.values()]}
    summary = f"Replies stay sound up to {_prompt_size(answers[longest])}"
    if series.stop_reason:
        summary += f" ({series.stop_reason})"
    if series.refusal and client.loaded.context:
        advice = f"Its context is {client.loaded.context} tokens, yet {series.refusal}."
        return Result("warn", f"{summary}.", evidence, advice)
    return Result("pass", f"{summary}.", evidence)


def _bisect(client: Client, answers: dict[int, Answer]) -> tuple[int, int]:
    """Narrow the last two lengths down to a good one and a bad one close together. New replies go into `answers`."""
    resolution = _QUICK_RESOLUTION if client.quick else _RESOLUTION
    finest_step = _QUICK_FINEST_STEP if client.quick else _FINEST_STEP
    good, bad = list(answers)[-2:]
    while bad - good > max(finest_step, bad // resolution):
        middle = (good + bad) // 2
        answers[middle] = _ask(client, middle)
        if _is_degenerate(answers[middle]):
            bad = middle
        else:
            good = middle
    return good, bad


def _judge_degeneration(client: Client, answers: dict[int, Answer]) -> Result:
    """The result for a series whose last reply is degenerate: where that begins, and whether the server is to blame."""
    longest = max(answers)
    good_words, bad_words = _bisect(client, answers)
    good = answers[good_words]
    bad = answers[bad_words]
    summary = f"Replies are sound at {_prompt_size(good)} and degenerate at {_prompt_size(bad)}: {quote(bad.full_text)}"
    evidence = {
        "reply": bad.full_text,
        "last_good_tokens": good.reply.prompt_tokens,
        "last_good_words": good_words,
        "first_bad_tokens": bad.reply.prompt_tokens,
        "first_bad_words": bad_words,
    }

    tokens = bad.reply.prompt_tokens
    loaded = bad.reply.loaded or client.loaded
    if tokens and tokens == loaded.context:
        raise Inconclusive(f"{summary}; the server cut that prompt, so see length.truncation.")
    if tokens and loaded.trained_context and tokens > _NEAR_TRAINED_LENGTH * loaded.trained_context:
        advice = "Lower the server's context, or scale RoPE."
        return Result("warn", f"{summary}; the model was trained on {loaded.trained_context} tokens.", evidence, advice)
    if not bad.has_reasoning and reference.find_reference(client):
        if not reference.score(client, bad).implausible:
            raise Inconclusive(f"{summary}; the reference model would write that too, so it is the model's weakness.")
    elif not _other_texts_break_alike(client, good_words, bad_words, longest):
        return Result("warn", f"{summary}; another text does not break at that length.", evidence, UNSURE)
    advice = "Suspect the server's long prefills: try a smaller micro-batch, no flash attention, or its CPU backend."
    return Result("fail", f"{summary}.", evidence, advice, commands(bad))


def _other_texts_break_alike(client: Client, good_words: int, bad_words: int, longest: int) -> bool:
    """Whether other filler is also sound a little below these lengths, and degenerate a little above them.

    A runtime breaks at a length whatever the text. A weak model fades, and differently on each text.
    """
    # Each margin is a twentieth, and the upper one goes only a few words past the longest prompt that was taken.
    below = good_words * 19 // 20
    above = min(bad_words * 21 // 20 + 4, longest + 8)
    for variant in _OTHER_TEXTS:
        shorter = _ask(client, below, variant=variant)
        if _is_degenerate(shorter):
            return False
        longer = _ask(client, above, variant=variant)
        if not _is_degenerate(longer):
            return False
    return True


def truncation(client: Client) -> Result:
    """Fails if the server cuts a long prompt without saying so.

    The signs are a count of too few tokens, a part of the prompt that moves no logprob, and a reply to a prompt that
    is longer than the context.
    """
    series = client.shared(_ask_ever_longer)
    context = client.loaded.context
    answers = dict(series.answers)
    refuses = series.refusal is not None
    if context and context <= _LARGEST_CONTEXT_OVERFILLED and not refuses:
        try:
            answers[context + _OVERFILL] = _ask(client, context + _OVERFILL)
        except Refused:
            refuses = True

    for words, answer in answers.items():
        counted = answer.reply.prompt_tokens
        expected = series.expected_tokens(words)
        if counted and expected and counted < _LEAST_SHARE_COUNTED * expected:
            summary = f"Of a prompt of about {expected:.0f} tokens the server counted {counted}, and gave no error."
            evidence = {"words": words, "prompt_tokens": counted}
            return Result("fail", summary, evidence, _REFUSE_WHAT_DOES_NOT_FIT, commands(answer))

    sound_lengths = [words for words, answer in answers.items() if words > _SHORT_LENGTH and not _is_degenerate(answer)]
    if not sound_lengths:
        raise Inconclusive("No long prompt gave a sound reply.")
    longest = sound_lengths[-1]
    return _judge_recall(client, answers[longest], words=longest, refuses=refuses)


def _judge_recall(client: Client, answer: Answer, *, words: int, refuses: bool) -> Result:
    """Whether a long prompt was read whole, judged by its reply. `refuses` says that a longer one was refused."""
    size = _prompt_size(answer)
    recalled = prompts.SECRET_WORDS[0] in answer.text.lower()
    if not recalled:
        unread = _unread_part(client, answer)
        if unread:
            part, changed = unread
            summary = f"Changing the {part} of a prompt of {size} changes no logprob: that part is never read."
            evidence = {"words": words, "unread": part}
            return Result("fail", summary, evidence, _REFUSE_WHAT_DOES_NOT_FIT, commands(answer, changed))
        context = client.loaded.context
        if context and words > context:
            summary = f"A prompt of over {words} tokens was answered without an error, in a context of {context}."
            return Result(
                "fail", summary, {"words": words, "context": context}, _REFUSE_WHAT_DOES_NOT_FIT, commands(answer)
            )
        if not answer.reply.prompt_tokens:
            raise Inconclusive(
                "The model lost a word from the start, and the server gives no token counts to show why."
            )

    sign = "its first words are recalled" if recalled else "its token count is as expected"
    summary = f"A prompt of {size} is not cut: {sign}"
    if refuses:
        summary += "; one too long is refused"
    return Result("pass", f"{summary}.", {"words": words, "recalled": recalled, "refuses": refuses})


def _unread_part(client: Client, answer: Answer) -> tuple[str, Answer] | None:
    """Which end of a prompt, "start" or "end", can be changed without moving a logprob, and the reply that shows it.

    None if neither can. However weak a model is, any word that it reads moves its logprobs a little.
    """
    logprobs = answer.first_token_logprobs()
    are_informative = len(set(dict(logprobs).values())) > 1
    are_coarse = all(round(logprob, _COARSE_DECIMALS) == logprob for _, logprob in logprobs)
    if not are_informative or are_coarse:
        return None

    changed_prompts = {
        "start": answer.prompt.replace(prompts.SECRET_WORDS[0], "dragon"),
        "end": answer.prompt.replace("What is the secret", "Who is the oldest"),
    }
    for part, prompt in changed_prompts.items():
        client.endpoint.reset()
        changed = client.ask_exactly(prompt, client.settings.changed(max_tokens=1))
        if changed.first_token_logprobs() == logprobs:
            return part, changed
    return None
