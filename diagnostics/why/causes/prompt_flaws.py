"""What can be seen to be wrong in the very prompt that the model got."""

from tokenglass.diagnostics.why.subjects.model_file import ModelFile
from tokenglass.diagnostics.why.subjects.subject import Subject
from tokenglass.diagnostics.why.trials import UNCHANGED, Change
from tokenglass.engine import Message, Request, structured

_TAIL = 40  # characters at the end of a message, by which it is looked for
_TRACER = "zyzzyva"  # a word that no conversation has


def lost_message(subject: Subject) -> str | None:
    """A sentence on a message of the user or the system whose end does not reach the model.

    A template may escape a text or take a switch out of it. So a message counts as lost only if a word that is added
    to its end is lost too.
    """
    prompt = subject.prompt(UNCHANGED)
    if prompt is None:
        return None
    for message in subject.messages:
        text = message.content.strip()
        if message.role not in ("system", "user") or message.images or text[-_TAIL:] in prompt:
            continue
        if _loses_an_added_word(subject, text):
            name = "the system prompt" if message.role == "system" else "a message of the user"
            verb = "cuts off the end of" if text[:_TAIL] in prompt else "drops"
            return f"The template {verb} {name}."
    return None


def _loses_an_added_word(subject: Subject, message: str) -> bool:
    traced_texts = []

    def trace(text: str) -> str:
        if not text.strip() or not message.endswith(text.strip()):
            return text
        traced_texts.append(text)
        return f"{text} {_TRACER}"

    prompt = subject.prompt(Change("traced", rewrite=trace))
    return bool(traced_texts) and prompt is not None and _TRACER not in prompt


def foreign_markers(subject: Subject, file: ModelFile) -> str | None:
    """A sentence on a prompt that has none of the special tokens with which the file's own template marks a turn."""
    prompt = subject.prompt(UNCHANGED)
    settings = file.settings.changed(structured.NONE, template=None, raw=False, system="")
    own = file.preview(Request([Message("user", "Hello")], settings))
    if prompt is None or own is None:
        return None
    # Any template may begin with the model's BOS token, so the start does not count on either side.
    markers = list(dict.fromkeys(span.text for span in own.spans[1:] if span.special))
    if not markers or any(marker in prompt[1:] for marker in markers):
        return None
    return f"The prompt has none of this model's markers: {', '.join(markers)}."
