"""What can be seen to be wrong in the very prompt that the model got."""

from tokenglass.diagnostics.why.subjects.model_file import ModelFile
from tokenglass.diagnostics.why.subjects.subject import Subject
from tokenglass.diagnostics.why.trials import UNCHANGED, Change
from tokenglass.engine import Message, Request, structured
from tokenglass.engine.text.parser import Text

_TAIL = 40  # characters at the end of a message, by which it is looked for
_MESSAGE_NAMES = {"system": "the system prompt", "user": "a message of the user", "assistant": "an earlier reply"}
_MARKERS_OF_A_FORM = 2  # one could be the end token, which any template can ask for by name
_TRACER = "zyzzyva"  # a word that no conversation has


def lost_message(subject: Subject) -> str | None:
    """A sentence on a message whose end does not reach the model.

    A template may escape a text or take a switch out of it. So a message counts as lost only if a word that is added
    to its end is lost too.
    """
    prompt = subject.prompt(UNCHANGED)
    if prompt is None:
        return None
    for message in subject.messages:
        text = message.content.strip()
        is_plain = all(isinstance(part, Text) for part in message.parts)
        if message.role not in _MESSAGE_NAMES or not is_plain or text[-_TAIL:] in prompt:
            continue
        if _loses_an_added_word(subject, text):
            verb = "cuts off the end of" if text[:_TAIL] in prompt else "drops"
            return f"The template {verb} {_MESSAGE_NAMES[message.role]}."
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


def lost_tools(subject: Subject) -> str | None:
    """A sentence on a prompt that names none of the request's tools."""
    names = [tool["function"]["name"] for tool in structured.offered(subject.recording.request.settings)]
    prompt = subject.prompt(UNCHANGED) if names else None
    if prompt is None or any(name in prompt for name in names):
        return None
    return "The template leaves out the request's tools, so the model never saw them."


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
    # Some vocabularies have the markers of two forms, and then it may be the file's template that is wrong.
    given = file.preview(Request([Message("user", prompt)], settings.changed(raw=True, special=True)))
    if given and len({span.text for span in given.spans[1:] if span.special}) >= _MARKERS_OF_A_FORM:
        return None
    return f"The prompt has none of this model's markers: {', '.join(markers)}."
