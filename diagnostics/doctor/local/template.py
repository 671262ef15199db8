"""The chat template, and whether its markers mean to the vocabulary what they should."""

import functools
import re
from collections.abc import Callable
from itertools import takewhile

import numpy as np

from tokenglass.diagnostics.compare import forcing
from tokenglass.diagnostics.compare.divergence import figure
from tokenglass.diagnostics.doctor.local.exam import Check, Exam, Result, group
from tokenglass.engine import InputError, Message
from tokenglass.engine.events import Step
from tokenglass.engine.markers import pieces
from tokenglass.engine.text.conventions import ANSWER, ASKED, QUESTION, conventions
from tokenglass.engine.text.prompt import Prompter, Rendered

_QUESTION, _ANSWER, _NEXT = "What is the capital of France?", "The capital of France is Paris.", "And of Peru?"
_CHAT = [Message("user", _QUESTION), Message("assistant", _ANSWER), Message("user", _NEXT)]
_MARKER = re.compile(r"<[|｜][^<>\s]{1,40}[|｜]>|<(?:start|end)_of_turn>|</?s>")
_SYSTEM = Message("system", "Answer as a ship's cook would.")
_KEY = "tokenizer.chat_template"
_ROLE = re.compile(r"\W*(assistant|model|bot|chatbot_token|ai)\W*", re.IGNORECASE)
_START = re.compile(r"<s>|<bos>|<BOS_TOKEN>|<[|｜](?:begin[_▁]of[_▁](?:text|sentence)|startoftext)[|｜]>|\[gMASK\]")
_TURN = re.compile(r"<\|(?:im_start|start_header_id|START_OF_TURN_TOKEN)\|>|<start_of_turn>|<\|turn>|\[INST\]")
_OTHER = "Use the model's own template, or give a correct one with --chat-template-file."


def _prompter(exam: Exam) -> Prompter:
    return Prompter(exam.model.vocab, exam.header.metadata)


def _with_chat(check: Callable[[Exam, Rendered], Result]) -> Check:
    @functools.wraps(check)
    def rendered(exam: Exam) -> Result:
        if exam.settings.raw:
            return Result("skip", "--raw uses no template.")
        if not exam.settings.template and not exam.header.metadata.get("tokenizer.chat_template"):
            return Result("skip", "The model has no chat template.", advice="Use --raw or --chat-template-file.")
        try:
            chat = _prompter(exam).build(_CHAT, exam.settings)
        except InputError as error:
            if check.__name__ != "renders":
                return Result("skip", "The template does not render.")
            return Result("fail", f"{error}.", advice=_OTHER)
        return check(exam, chat)

    return rendered


@_with_chat
def renders(exam: Exam, chat: Rendered) -> Result:
    longer = [Message(each.role, f"{each.content} ({turn})") for turn in range(8) for each in _CHAT[:2]] + _CHAT[2:]
    text = _prompter(exam).build(longer, exam.settings).text
    for shown, messages in ((chat.text, _CHAT), (text, longer)):
        if not re.search(".*".join(re.escape(message.content) for message in messages), shown, re.DOTALL):
            evidence = {"key": _KEY, "prompt": shown[-600:]}
            return Result("fail", "The template leaves out or reorders messages.", evidence, _OTHER)
    return Result("pass", "A nine-turn chat renders with every message in place.", {"prompt": chat.text[-600:]})


@_with_chat
def system(exam: Exam, chat: Rendered) -> Result:
    try:
        texts = [_prompter(exam).build([_SYSTEM, *rest], exam.settings).text for rest in (_CHAT[:1], _CHAT)]
    except InputError as error:
        return Result("skip", f"It takes no system prompt, and says so: {error}.")
    if lost := next((text for text in texts if _SYSTEM.content not in text), None):
        return Result("fail", "The template drops the system prompt.", {"key": _KEY, "prompt": lost[-600:]}, _OTHER)
    return Result("pass", "The system prompt reaches the model.")


@_with_chat
def generation_prompt(exam: Exam, chat: Rendered) -> Result:
    """A prompt must open the reply as the template opens a past one. In Mistral's, the user's turn already does."""
    template = conventions(_prompter(exam).source(exam.settings))
    asking, closed = ((template.probe([ASKED], add_generation_prompt=on) or "").partition(QUESTION)[2] for on in (1, 0))
    past = chat.text.partition(_QUESTION)[2].partition(_ANSWER)[0]
    lacking = [piece for piece in pieces(past) if piece not in pieces(asking)]
    evidence = {"key": _KEY, "before_a_past_reply": past[-200:], "before_the_next": asking[-200:]}
    if any(_ROLE.fullmatch(piece) or (asking == closed and piece.isalpha()) for piece in lacking):
        what = "has no generation prompt" if asking == closed else "has a wrong generation prompt"
        summary = f"The template {what}: it ends with {asking[-40:]!r}, where a past reply follows {past[-40:]!r}."
        return Result("fail", summary, evidence, _OTHER)
    return Result("pass", "The prompt ends where a reply begins.", evidence)


@_with_chat
def bos(exam: Exam, chat: Rendered) -> Result:
    vocab = exam.model.vocab
    count = next((at for at, token in enumerate(chat.ids) if token != vocab.bos), len(chat.ids))
    evidence = {"leading_bos": count, "add_bos": vocab.add_bos, "first_ids": chat.ids[:4]}
    if count > 1:
        return Result("fail", f"The prompt begins with {count} BOS tokens.", evidence, _OTHER)
    start = _START.match(chat.text.removeprefix(vocab.piece(vocab.bos) if vocab.bos >= 0 else ""))
    if start and len(vocab.encode(start[0], parse_special=True)) > 1:
        summary = f"The prompt begins with {start[0]}, another family's start token, which is plain text to this model."
        return Result("fail", summary, evidence | {"key": _KEY}, _OTHER)
    return Result("pass", f"The prompt begins with {'one' if count else 'no'} BOS token.", evidence)


@_with_chat
def markers(exam: Exam, chat: Rendered) -> Result:
    vocab = exam.model.vocab
    found = sorted({*_MARKER.findall(chat.text), *(text for text in vocab.specials if text in chat.text)})
    ids = {marker: vocab.encode(marker, parse_special=True) for marker in found}
    plain = [m for m in found if m not in vocab.specials and not vocab.attribute(ids[m][-1], "USER_DEFINED")]
    evidence = {"markers": ids}
    if plain and (mistyped := sorted({vocab.piece(token) for token in range(vocab.size)}.intersection(plain))):
        summary = f"{', '.join(mistyped)} is in the vocabulary, but not as a control token, so it is spelt in pieces."
        return Result("fail", summary, evidence, "The token types were converted wrongly. Convert the model again.")
    own = str(exam.header.metadata.get("tokenizer.chat_template", ""))
    missing = [text for text in vocab.specials if text in own]
    if exam.settings.template and missing and not any(text in chat.text for text in missing):
        return Result("fail", f"The template has none of this model's markers: {', '.join(missing)}.", evidence, _OTHER)
    idle = [text for text in vocab.specials if _TURN.fullmatch(text) and text not in chat.text]
    if plain and idle and not any(map(_TURN.fullmatch, {*found} - {*plain})):
        summary = f"The template's markers are plain text here ({', '.join(plain)}), and it never uses {idle[0]}."
        return Result("fail", summary, evidence | {"key": _KEY}, _OTHER)
    if plain:
        advice = f"A few models were trained that way. If this one was not: {_OTHER}"
        return Result("warn", f"These markers are plain text to this model: {', '.join(plain)}.", evidence, advice)
    return Result("pass", f"Each of the {len(found)} markers is one special token.", evidence)


@_with_chat
def terminator(exam: Exam, chat: Rendered) -> Result:
    vocab = exam.model.vocab
    between = chat.text.partition(_ANSWER)[2].partition(_NEXT)[0]
    latest = (conventions(_prompter(exam).source(exam.settings)).answered({}) or "").partition(ANSWER)[2]
    closing = vocab.encode(between, parse_special=True) + vocab.encode(latest, parse_special=True)[:1]
    if enders := [vocab.piece(token) for token in closing if vocab.ends_turn(token)]:
        return Result("pass", f"A turn ends with {enders[0]}, which ends generation.", {"terminator": enders[0]})
    if (opened := _TURN.search(between)) and not between[: opened.start()].strip():  # these formats close every turn
        summary = f"The template ends no turn: {opened[0]} follows a reply at once."
        return Result("fail", summary, {"key": _KEY, "after_a_turn": between[:80]}, _OTHER)
    # Some templates end past turns differently from the latest, so the model is asked too.
    prompter = _prompter(exam)
    answer = vocab.continuation(_ANSWER + prompter.framing(exam.settings).tail)
    ids = prompter.answering(_QUESTION, exam.settings) + list(takewhile(lambda t: not vocab.ends_turn(t), answer))
    ((_, logprobs),) = forcing.fresh(exam.lab, exam.reference, [Step(0, ids, 1)])
    chance = float(np.exp(logprobs[vocab.end_tokens]).sum())
    evidence = {"after_a_turn": between[:80], "chance_of_ending": figure(chance)}
    if chance > 0.2:
        return Result("pass", "The model ends its turn with a token that ends generation.", evidence)
    advice = f"Replies will run on. Set the file's end-of-turn token, or pass --stop. {_OTHER}"
    return Result("fail", f"A turn ends with {between[:40]!r}, which does not end generation.", evidence, advice)


CHECKS = group("template", renders, system, generation_prompt, bos, markers, terminator)
