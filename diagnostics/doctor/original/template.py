"""The GGUF's chat template against the original's."""

from dataclasses import dataclass

from tokenglass.configs import InputError
from tokenglass.diagnostics.compare.original.source import Original
from tokenglass.diagnostics.doctor.local.exam import Exam
from tokenglass.diagnostics.doctor.result import Result
from tokenglass.engine import Message
from tokenglass.engine.text.conventions import conventions
from tokenglass.engine.text.prefix import common_prefix_length
from tokenglass.engine.text.template import render
from tokenglass.engine.text.tool_conventions import tooling

_KEY = "tokenizer.chat_template"
_ADVICE = "Convert the model again, or give the original's template to --chat-template-file."
_EXCERPT_LENGTH = 60
_EXCERPT_LEAD = 12  # characters before the first difference
_LONG_CHAT_EXCHANGES = 12


@dataclass
class _Renderer:
    """One side's template, with the special tokens that its own runtime gives it."""

    source: str
    bos: str
    eos: str
    implied_start: str  # what llama.cpp puts before every prompt, so that a template may write it or not

    def prompt(self, chat: list[Message], thinking: str) -> str:
        text = render(self.source, chat, bos=self.bos, eos=self.eos, thinking=thinking)
        return text.removeprefix(self.implied_start)


def _sample_chats() -> dict[str, list[Message]]:
    """The chats that both templates render, under the names that a summary gives them."""
    system = Message("system", "Be brief.")
    question = Message("user", "What is 2 + 2?")
    answer = Message("assistant", "It is 4.")
    follow_up = Message("user", "And twice that?")
    two_turns = [question, answer, follow_up]

    with_markup = []
    for message in (Message("system", "A"), *two_turns):
        with_markup.append(Message(message.role, f'  <b>{message.content}</b> & "it\'s"\n\n\n\té\\n \n'))
    long_chat = []
    for exchange in range(_LONG_CHAT_EXCHANGES):
        for message in (question, answer):
            long_chat.append(Message(message.role, f"{message.content} ({exchange})"))
    long_chat.append(follow_up)
    return {
        "one question": [question],
        "a system prompt": [system, question],
        "three turns": [system, *two_turns, Message("assistant", "8."), Message("user", "Thanks")],
        "two turns": two_turns,
        "spaces and markup": with_markup,
        "a long chat": long_chat,
    }


def template(exam: Exam, original: Original) -> Result:
    """Check that the template renders sample chats as the original's does, and shows as much of tools."""
    vocab = exam.model.vocab
    source = exam.header.metadata.get(_KEY)
    if not original.template:
        return Result("skip", "The original has no chat template.")
    if not isinstance(source, str):
        return Result("fail", f"The original has a chat template, and the GGUF no {_KEY}.", {"key": _KEY}, _ADVICE)

    bos = vocab.piece(vocab.bos) if vocab.bos >= 0 else ""
    eos = vocab.piece(vocab.eos) if vocab.eos >= 0 else ""
    implied_start = bos if vocab.add_bos else ""
    ours = _Renderer(source, bos, eos, implied_start)
    theirs = _Renderer(original.template, original.special_token("bos"), original.special_token("eos"), implied_start)

    compared_chats = set()
    last_refusal = None
    for name, chat in _sample_chats().items():
        for thinking in ("auto", "on", "off"):
            try:
                expected = theirs.prompt(chat, thinking)
            except InputError as refusal:  # where the original refuses, a repaired template is welcome
                last_refusal = refusal
                continue
            compared_chats.add(name)
            actual = _prompt_or_none(ours, chat, thinking)
            if actual != expected:
                case = name if thinking == "auto" else f"{name}, thinking {thinking}"
                return _different_prompts(case, actual, expected)
    if not compared_chats:
        return Result("skip", f"The original's template renders no chat: {last_refusal}.")

    dropped = _dropped_tool_part(source, original.template)
    if dropped:
        return Result("fail", f"{_KEY} drops the {dropped}, which the original's shows.", {"key": _KEY}, _ADVICE)
    if source.strip() == original.template.strip():
        return Result("pass", "The template is the original's.")
    summary = f"The template is another text, which renders {len(compared_chats)} chats as the original's does."
    return Result("pass", summary)


def _prompt_or_none(renderer: _Renderer, chat: list[Message], thinking: str) -> str | None:
    try:
        return renderer.prompt(chat, thinking)
    except InputError:
        return None


def _different_prompts(case: str, actual: str | None, expected: str) -> Result:
    """The failure for a chat that the GGUF's template renders differently, or (`actual` is None) not at all."""
    start = max(0, common_prefix_length(actual or "", expected) - _EXCERPT_LEAD)
    end = start + _EXCERPT_LENGTH
    gives = "an error" if actual is None else repr(actual[start:end])
    summary = f"{_KEY} differs for {case}: it gives {gives} where the original gives {expected[start:end]!r}."
    return Result("fail", summary, {"key": _KEY, "gguf": actual, "original": expected}, _ADVICE)


def _dropped_tool_part(source: str, original_source: str) -> str | None:
    """Name the first part of tool use that the original's template shows and the GGUF's does not."""
    ours = tooling(conventions(source))
    theirs = tooling(conventions(original_source))
    if theirs.variable and not ours.variable:
        return "tools"
    if theirs.shows_calls and not ours.shows_calls:
        return "tool calls"
    if theirs.shows_results and not ours.shows_results:
        return "tool results"
    return None
