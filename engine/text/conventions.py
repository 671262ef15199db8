"""What a chat template wants from its caller, found by rendering small conversations with it.

Templates differ in the variables that they read and in the shape of a message, and none declares these. So they are
probed: a conversation of made-up words is rendered, and the result is searched for those words. For example, a
template keeps reasoning in the key `thinking` if

    [{"role": "user", "content": "QUESTION0"}, {"role": "assistant", "content": "ANSWER0", "thinking": "THOUGHT0"}]

renders to a text with THOUGHT0 in it. And `enable_thinking` is its switch if True and False give different prompts.
`reply_markers.py` and `tool_conventions.py` probe in the same way.
"""

import json
import re
from collections.abc import Iterator
from datetime import date
from functools import cached_property, lru_cache
from itertools import product
from typing import Any, NamedTuple

from tokenglass.configs import InputError, Settings, forms
from tokenglass.engine.text import sandbox
from tokenglass.engine.text.media import BEFORE_MEDIA_MARKER, MEDIA_MARKER

Record = dict[str, Any]  # a message, a tool or a set of variables, as a template takes it

# The words of a probe, and the two messages that most probes are made of.
QUESTION = "QUESTION0"
THOUGHT = "THOUGHT0"
ANSWER = "ANSWER0"
FOLLOWING = "FOLLOWING0"
ASKED = {"role": "user", "content": QUESTION}
ANSWERED = {"role": "assistant", "content": ANSWER}

_REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_MODE_WORDS = (("enabled", "disabled"), ("on", "off"))
_EFFORT_VARIABLE = re.compile("(reasoning|thinking)_(effort|strength)")
_NO_EFFORT_WORDS = ("none", "no_think", "minimal")
_SOFT_SWITCH = "/no_think"

# The choices for the roles whose content must be a list of parts, in the order in which they are tried.
_LIST_CONTENT_ROLES = ((), ("user",), ("system", "user", "assistant", "tool"))
# Variables for which a template has no default: Firefunction's, and TranslateGemma's, which it reads from each part.
_LANGUAGES = {"source_lang_code": "en", "target_lang_code": "en"}
_FALLBACK_VARIABLES = {"functions": "[]", "datetime": f"{date.today():%b %d %Y}", **_LANGUAGES}

# A quote after the question means that the template printed a list of parts as Python does, instead of reading it.
_QUESTION_THEN_ANSWER = re.compile(f"{QUESTION}(?!').*{ANSWER}", re.DOTALL)
_TAG_BETWEEN_TEXTS = re.compile(rf"{QUESTION}\s*([<\[]\S{{1,120}}?)\s*{FOLLOWING}")


class _SwitchCandidate(NamedTuple):
    """A variable that may switch reasoning, with the values to try."""

    name: str
    on: Any
    off: Any


class Conventions:
    """One template's conventions, and the rendering that follows them. Get it from `conventions`, which caches it."""

    def __init__(self, source: str) -> None:
        self.source = source
        try:
            self.names = sandbox.variable_names(source)  # of all the variables that the template reads
        except InputError:  # rendering the real prompt reports it
            self.names = frozenset()
        self.effort_variables = sorted(filter(_EFFORT_VARIABLE.fullmatch, self.names))

        # Probing renders, and rendering reads these three, so they begin as most templates want them.
        self._reply_defaults: Record = {}  # the keys that every past reply must have
        self._required_variables: Record = {}
        self._list_content_roles: tuple[str, ...] = ()
        self._probe_reply_defaults()
        self._probe_message_shape()

    def _probe_reply_defaults(self) -> None:
        """Find out whether the template fails on a past reply that has no key for its reasoning."""
        no_reasoning = {"reasoning_content": ""}
        if self.probe([ASKED, ANSWERED]) is None and self.probe([ASKED, ANSWERED | no_reasoning]):
            self._reply_defaults = no_reasoning

    def _probe_message_shape(self) -> None:
        """Settle on the first variables and form of content with which the template shows a conversation."""
        for variables, roles in product(({}, _FALLBACK_VARIABLES), _LIST_CONTENT_ROLES):
            self._required_variables = variables
            self._list_content_roles = roles
            if _QUESTION_THEN_ANSWER.search(self.probe([ASKED, ANSWERED, ASKED]) or ""):
                return
        self._required_variables = {}
        self._list_content_roles = ()

    # Rendering

    def render(self, records: list[Record], variables: Record) -> str:
        """Render these messages, each put into the shape that the template wants. A failure is an InputError."""
        variables = {"add_generation_prompt": True, **self._required_variables, **variables}
        languages = {name: variables[name] for name in _LANGUAGES if name in variables}
        messages = [self._shaped(record, languages) for record in records]
        text = sandbox.run(self.source, variables | {"messages": messages}, input_size=_characters_in(records))
        if MEDIA_MARKER.search(text) and self._image_placeholder:
            # mtmd writes the tokens around an image, so our marker takes the place of the template's placeholder.
            text = re.sub(rf"{re.escape(self._image_placeholder)}(\s*){MEDIA_MARKER.pattern}", r"\2\1", text)
        return text

    def _shaped(self, record: Record, languages: Record) -> Record:
        """The message with the keys that the template needs, and with its content as a list if it wants that."""
        if record["role"] == "assistant":
            record = self._reply_defaults | record
        content = record["content"]
        if not isinstance(content, str):
            return record
        if MEDIA_MARKER.search(content) and self._image_placeholder:
            parts = _text_and_image_parts(content)
        elif record["role"] in self._list_content_roles:
            parts = [_text_part(content)]
        else:
            return record
        return record | {"content": [part | languages for part in parts]}

    def probe(self, records: list[Record], variables: Record | None = None, /, **more: Any) -> str | None:
        """Render a made-up conversation, with no BOS or EOS text. The result is None if the template fails on it."""
        try:
            return self.render(records, {"bos_token": "", "eos_token": "", **(variables or {}), **more})
        except InputError:
            return None

    def answered(self, reply: Record) -> str | None:
        """Probe one finished turn, with reasoning on. `reply` holds further keys for the assistant's message."""
        return self.probe([ASKED, ANSWERED | reply], self.switch["on"], add_generation_prompt=False)

    def _has_string(self, word: str) -> bool:
        """Whether the template's source has this word as a string literal."""
        return f"'{word}'" in self.source or f'"{word}"' in self.source

    # Images

    @cached_property
    def _image_placeholder(self) -> str:
        """What the template writes in an image's place, such as `<image>`.

        It is empty if the template writes nothing there, or lays a message with an image out in another way.
        """
        question = _text_part(QUESTION) | _LANGUAGES
        image = {"type": "image"} | _LANGUAGES
        following = _text_part(FOLLOWING) | _LANGUAGES
        image_between = self.probe([ASKED | {"content": [question, image, following]}]) or ""
        match = _TAG_BETWEEN_TEXTS.search(image_between)
        if not match:
            return ""

        placeholder = match[1]
        image_first = self.probe([ASKED | {"content": [image, following]}]) or ""
        no_image = self.probe([ASKED | {"content": FOLLOWING}]) or ""
        same_layout = _without_spaces(image_first.replace(placeholder, "")) == _without_spaces(no_image)
        return placeholder if same_layout else ""

    # Reasoning

    @cached_property
    def reasoning_field(self) -> str | None:
        """The key of a message that holds its reasoning, or None if the template has none."""
        mentioned = [name for name in _REASONING_FIELDS if f".{name}" in self.source or self._has_string(name)]
        for name in mentioned:
            if THOUGHT in (self.answered({name: THOUGHT}) or ""):
                return name
        if "reasoning_content" in mentioned:  # some templates show it only beside a tool call
            return "reasoning_content"
        return None

    @cached_property
    def switch(self) -> dict[str, Record]:
        """The variables that turn reasoning "on", and those that turn it "off". Without a switch there are none."""
        on: Record = {}
        off: Record = {}
        for candidate in self._switch_candidates():
            if candidate.name in off:
                continue
            prompt_on = self.probe([ASKED], {candidate.name: candidate.on})
            prompt_off = self.probe([ASKED], {candidate.name: candidate.off})
            if prompt_on is None or prompt_off is None or prompt_on == prompt_off:
                continue
            off[candidate.name] = candidate.off
            # A model that reasons by default is left at the effort that its makers chose.
            keeps_default_effort = candidate.name in self.effort_variables and prompt_off != self.probe([ASKED])
            if not keeps_default_effort:
                on[candidate.name] = candidate.on

        has_real_switch = any(name not in self.effort_variables for name in off)
        if has_real_switch:  # the effort stands in only for a missing switch
            for name in self.effort_variables:
                on.pop(name, None)
                off.pop(name, None)
        return {"on": on, "off": off}

    def _switch_candidates(self) -> Iterator[_SwitchCandidate]:
        """Guess from the names of the template's variables which of them could switch reasoning, and how."""
        for name in sorted(self.names):
            if not re.search("think|reason", name):
                continue
            if name in self.effort_variables:
                for word in filter(self._has_string, _NO_EFFORT_WORDS):
                    yield _SwitchCandidate(name, on="high", off=word)
            elif "budget" in name:
                yield _SwitchCandidate(name, on=-1, off=0)
            else:
                for on, off in _MODE_WORDS:
                    if name.endswith("_mode") and self._has_string(off):
                        yield _SwitchCandidate(name, on, off)
                inverted = bool(re.search("disable|skip|no_", name))
                yield _SwitchCandidate(name, on=not inverted, off=inverted)

    def soft_switch(self, settings: Settings) -> str:
        """What to add to the last message to turn reasoning off, for a template that reads no variable for that."""
        if settings.thinking == "off" and not self.switch["off"] and self._has_string(_SOFT_SWITCH):
            return f" {_SOFT_SWITCH}"
        return ""

    # Settings

    def variables(self, settings: Settings) -> Record:
        """The template's variables for these settings. What --chat-template-kwargs gives overrules the rest."""
        variables: Record = {}
        if settings.thinking != "auto":
            variables["enable_thinking"] = settings.thinking == "on"
            variables |= self.switch[settings.thinking]
        if settings.thinking != "off":
            if settings.reasoning_effort:
                variables |= dict.fromkeys(self.effort_variables, settings.reasoning_effort)
            if settings.reasoning_budget >= 0 and "thinking_budget" in self.names:
                variables["thinking_budget"] = settings.reasoning_budget
        return variables | forms.variables(settings.chat_template_kwargs)

    def notices(self, settings: Settings) -> Iterator[str]:
        """A notice for each setting that does nothing under this template."""
        yield from self._thinking_notices(settings)
        yield from self._effort_notices(settings)
        yield from self._kwargs_notices(settings)

    def _thinking_notices(self, settings: Settings) -> Iterator[str]:
        """Say if --thinking is given and the template has no switch."""
        if settings.thinking == "auto" or self.switch["off"] or self._has_string(_SOFT_SWITCH):
            return
        notice = "--thinking has no effect: this template has no enable_thinking or other switch."
        if settings.thinking == "on":
            yield notice
        elif self.effort_variables:
            yield f"{notice} Try --reasoning-effort low or --reasoning-budget 0."
        else:
            yield f"{notice} Try --reasoning-budget 0."

    def _effort_notices(self, settings: Settings) -> Iterator[str]:
        """Say if --reasoning-effort is given and does not reach the prompt."""
        if not settings.reasoning_effort:
            return
        if not self.effort_variables:
            yield "--reasoning-effort has no effect: this template reads no effort."
            return
        if settings.thinking == "off":
            yield "--reasoning-effort has no effect: reasoning is off."
            return
        without_effort = self.probe([ASKED], self.variables(settings.changed(reasoning_effort=None)))
        with_effort = self.probe([ASKED], self.variables(settings))
        if with_effort == without_effort:
            causes = "it is the default, a word that the template ignores, or needs --thinking on"
            yield f"--reasoning-effort {settings.reasoning_effort} does not change the prompt: {causes}."

    def _kwargs_notices(self, settings: Settings) -> Iterator[str]:
        """Say which --chat-template-kwargs are missing, and which the template does not read."""
        given = forms.variables(settings.chat_template_kwargs)
        translates = self._required_variables and self._list_content_roles
        if translates and not all(name in given for name in _LANGUAGES):
            yield f"This template translates. Name the languages: --chat-template-kwargs '{json.dumps(_LANGUAGES)}'."
        unread = [name for name in given if not self._reads(name)]
        if unread:
            yield f"The template does not read these --chat-template-kwargs: {', '.join(unread)}."

    def _reads(self, name: str) -> bool:
        """Whether the template reads this name as a variable, or may read it as a key of a message's parts."""
        if name in self.names:
            return True
        return bool(self._list_content_roles) and name in self.source


@lru_cache(maxsize=4)
def conventions(source: str) -> Conventions:
    """The conventions of the template with this source."""
    return Conventions(source)


def after_question(text: str | None) -> str:
    """What a probe rendered after its first question. It is empty if the probe failed."""
    return (text or "").partition(QUESTION)[2]


def _text_part(text: str) -> Record:
    return {"type": "text", "text": text}


def _text_and_image_parts(content: str) -> list[Record]:
    """Split content at its images. Each image's marker stays, at the start of the text after the image."""
    parts = []
    for text in BEFORE_MEDIA_MARKER.split(content):
        if MEDIA_MARKER.match(text):
            parts.append({"type": "image"})
        if text:
            parts.append(_text_part(text))
    return parts


def _characters_in(records: list[Record]) -> int:
    total = 0
    for record in records:
        total += sum(len(str(value)) for value in record.values())
    return total


def _without_spaces(text: str) -> str:
    return "".join(text.split())
