"""The chat template against the original's."""

from tokenglass.configs import InputError
from tokenglass.diagnostics.doctor.local.exam import Exam, Result
from tokenglass.diagnostics.doctor.original.source import Original
from tokenglass.engine import Message
from tokenglass.engine.text import template as templates
from tokenglass.engine.text.conventions import conventions
from tokenglass.engine.text.prefix import shared
from tokenglass.engine.text.tooling import tooling

_TURNS = [("user", "What is 2 + 2?"), ("assistant", "It is 4."), ("user", "And twice that?")]
_CHATS = {
    "one question": _TURNS[:1],
    "a system prompt": [("system", "Be brief."), *_TURNS[:1]],
    "three turns": [("system", "Be brief."), *_TURNS, ("assistant", "8."), ("user", "Thanks")],
    "two turns": _TURNS,
    "spaces and markup": [
        (role, f'  <b>{text}</b> & "it\'s"\n\n\n\té\\n \n') for role, text in (("system", "A"), *_TURNS)
    ],
    "a long chat": [*((role, f"{text} ({turn})") for turn in range(12) for role, text in _TURNS[:2]), _TURNS[2]],
}


def template(exam: Exam, original: Original) -> Result:
    vocab, own = exam.model.vocab, exam.header.metadata.get(key := "tokenizer.chat_template")
    advice = "Convert the model again, or give the original's template to --chat-template-file."
    if not original.template:
        return Result("skip", "The original has no chat template.")
    if not isinstance(own, str):
        return Result("fail", f"The original has a chat template, and the GGUF no {key}.", {"key": key}, advice)
    bos, eos = (vocab.piece(token) if token >= 0 else "" for token in (vocab.bos, vocab.eos))
    sides = (own, bos, eos), (original.template, original.token("bos") or "", original.token("eos") or "")
    compared, problem = set[str](), None
    for name, turns in _CHATS.items():
        for thinking in ("auto", "on", "off"):
            chat, texts = [Message(*turn) for turn in turns], list[str | None]()
            for source, start, end in sides:
                try:
                    text = templates.render(source, chat, bos=start, eos=end, thinking=thinking)
                    texts.append(text.removeprefix(bos) if vocab.add_bos else text)  # the runtime adds that itself
                except InputError as error:
                    texts, problem = [*texts, None], error
            compared |= {name} if texts[1] is not None else set()
            if texts[1] is not None and texts[0] != texts[1]:  # where the original refuses, a repair is welcome
                at = max(0, shared(texts[0] or "", texts[1]) - 12)
                ours, theirs = (repr(text[at : at + 60]) if text is not None else "an error" for text in texts)
                case = name + f", thinking {thinking}" * (thinking != "auto")
                summary = f"{key} differs for {case}: it gives {ours} where the original gives {theirs}."
                return Result("fail", summary, {"key": key, "gguf": texts[0], "original": texts[1]}, advice)
    if not compared:
        return Result("skip", f"The original's template renders no chat: {problem}.")
    ours_can, theirs_can = (tooling(conventions(source)) for source in (own, original.template))
    for what, ability in {"tools": "variable", "tool calls": "shows_calls", "tool results": "shows_results"}.items():
        if getattr(theirs_can, ability) and not getattr(ours_can, ability):
            return Result("fail", f"{key} drops the {what}, which the original's shows.", {"key": key}, advice)
    same = (
        "is the original's"
        if own.strip() == original.template.strip()
        else f"is another text, which renders {len(compared)} chats as the original's does"
    )
    return Result("pass", f"The template {same}.")
