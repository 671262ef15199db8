"""What a chat template wants from its caller, found by rendering small conversations with it."""

import json
import re
import secrets
from collections.abc import Iterator
from contextlib import suppress
from datetime import date
from functools import cached_property, lru_cache
from typing import Any

from tokenglass.configs import InputError, Settings, forms
from tokenglass.engine.text import sandbox

Record = dict[str, Any]
QUESTION, THOUGHT, ANSWER, FOLLOWING = "QUESTION0", "THOUGHT0", "ANSWER0", "FOLLOWING0"
ASKED, ANSWERED = {"role": "user", "content": QUESTION}, {"role": "assistant", "content": ANSWER}
# An image goes through the template as this text, which nobody can type.
MEDIA = f"<__media_{secrets.token_hex(8)}_{{}}__>"
MEDIA_FOUND = re.compile(f"({MEDIA.format('[0-9a-f]{64}')})")
_FIELDS = ("reasoning_content", "thinking", "reasoning")
_TYPED = ((), ("user",), ("system", "user", "assistant", "tool"))  # the roles whose content is a list of parts
_WORDS = (("enabled", "disabled"), ("on", "off"))
_EFFORT = re.compile("(reasoning|thinking)_(effort|strength)")
_NO_EFFORT = ("none", "no_think", "minimal")
_SOFT_OFF = "/no_think"
# For the templates that have no default: Firefunction's, and TranslateGemma's, which reads its two from each part.
_LANGUAGES = {"source_lang_code": "en", "target_lang_code": "en"}
_SUPPLIED = {"functions": "[]", "datetime": f"{date.today():%b %d %Y}", **_LANGUAGES}


def _pictured(content: str) -> Iterator[Record]:
    """Typed parts. Each image's marker opens the text after it."""
    for text in filter(None, re.split(f"(?={MEDIA.format('[0-9a-f]{64}')})", content)):
        yield from [{"type": "image"}] * bool(MEDIA_FOUND.match(text))
        yield {"type": "text", "text": text}


class Conventions:
    def __init__(self, source: str) -> None:
        self.source, self.names = source, frozenset[str]()
        with suppress(InputError):  # rendering the real prompt reports it
            self.names = sandbox.names(source)
        self.efforts = sorted(filter(_EFFORT.fullmatch, self.names))
        self.typed: tuple[str, ...] = ()
        self._needed: Record = {}
        self._blank: Record = {}  # what every past reply must have
        if self.probe([ASKED, ANSWERED]) is None and self.probe([ASKED, ANSWERED | {_FIELDS[0]: ""}]):
            self._blank = {_FIELDS[0]: ""}
        for needed, typed in ((needed, typed) for needed in ({}, _SUPPLIED) for typed in _TYPED):
            self._needed, self.typed = needed, typed
            if re.search(f"{QUESTION}(?!').*{ANSWER}", self.probe([ASKED, ANSWERED, ASKED]) or "", re.DOTALL):
                break
        else:
            self._needed, self.typed = {}, ()

    def render(self, records: list[Record], variables: Record) -> str:
        given = {"add_generation_prompt": True, **self._needed, **variables}

        def shaped(record: Record) -> Record:
            record = self._blank | record if record["role"] == "assistant" else record
            languages = {key: given[key] for key in _LANGUAGES if key in given}
            if not isinstance(record["content"], str):
                return record
            if MEDIA_FOUND.search(record["content"]) and self.placeholder:
                return record | {"content": [part | languages for part in _pictured(record["content"])]}
            if record["role"] not in self.typed:
                return record
            return record | {"content": [{"type": "text", "text": record["content"], **languages}]}

        messages = {"messages": [*map(shaped, records)]}
        text = sandbox.run(self.source, given | messages, sum(len(str(v)) for each in records for v in each.values()))
        if MEDIA_FOUND.search(text) and self.placeholder:  # mtmd writes the tokens around an image
            text = re.sub(rf"{re.escape(self.placeholder)}(\s*){MEDIA_FOUND.pattern}", r"\2\1", text)
        return text

    @cached_property
    def placeholder(self) -> str:
        """What the template writes for an image, if it writes that in place. It may lay such a message out anew."""
        parts = [{"type": "text", "text": QUESTION}, {"type": "image"}, {"type": "text", "text": FOLLOWING}]
        between, first = (
            self.probe([ASKED | {"content": [p | _LANGUAGES for p in parts[at:]]}]) or "" for at in (0, 1)
        )
        found = re.search(rf"{QUESTION}\s*([<\[]\S{{1,120}}?)\s*{FOLLOWING}", between)
        plain = self.probe([ASKED | {"content": FOLLOWING}]) or ""  # only spaces may differ from it
        return found[1] if found and "".join(first.replace(found[1], "").split()) == "".join(plain.split()) else ""

    def probe(self, records: list[Record], variables: Record | None = None, /, **more: Any) -> str | None:
        try:
            return self.render(records, {"bos_token": "", "eos_token": "", **(variables or {}), **more})
        except InputError:
            return None

    def _quotes(self, word: str) -> bool:
        return f"'{word}'" in self.source or f'"{word}"' in self.source

    @cached_property
    def field(self) -> str | None:
        """The key of a message that holds its reasoning. Some templates show it only beside a tool call."""
        named = [name for name in _FIELDS if f".{name}" in self.source or self._quotes(name)]
        shown = (name for name in named if THOUGHT in (self.answered({name: THOUGHT}) or ""))
        return next(shown, "reasoning_content" if "reasoning_content" in named else None)

    def answered(self, reply: Record, variables: Record | None = None) -> str | None:
        """A finished turn, with reasoning on."""
        return self.probe([ASKED, ANSWERED | reply], self.switch["on"] | (variables or {}), add_generation_prompt=False)

    @cached_property
    def switch(self) -> dict[str, Record]:
        """The variables that turn reasoning on, and off: all that change the prompt."""
        found: dict[str, Record] = {"on": {}, "off": {}}
        for name, on, off in self._candidates():
            shown = [self.probe([ASKED], {name: value}) for value in (on, off)]
            if name not in found["off"] and None not in shown and shown[0] != shown[1]:
                found["on"][name], found["off"][name] = on, off
                if name in self.efforts and shown[1] != self.probe([ASKED]):
                    del found["on"][name]  # it reasons by default, at the effort that its makers chose
        if found["off"].keys() - self.efforts:  # the effort stands in only for a missing switch
            found = {side: {n: v for n, v in values.items() if n not in self.efforts} for side, values in found.items()}
        return found

    def _candidates(self) -> Iterator[tuple[str, Any, Any]]:
        for name in sorted(name for name in self.names if re.search("think|reason", name)):
            if name in self.efforts:
                yield from ((name, "high", word) for word in _NO_EFFORT if self._quotes(word))
            elif "budget" in name:
                yield name, -1, 0
            else:
                yield from ((name, on, off) for on, off in _WORDS if self._quotes(off) and name.endswith("_mode"))
                inverted = bool(re.search("disable|skip|no_", name))
                yield name, not inverted, inverted

    def soft_switch(self, settings: Settings) -> str:
        """What to add to the last message, for a template that looks there and reads no variable."""
        return f" {_SOFT_OFF}" * (settings.thinking == "off" and not self.switch["off"] and self._quotes(_SOFT_OFF))

    def variables(self, settings: Settings) -> Record:
        found: Record = {}
        if settings.thinking != "auto":
            found = {"enable_thinking": settings.thinking == "on", **self.switch[settings.thinking]}
        if (effort := settings.reasoning_effort) and settings.thinking != "off":
            found |= dict.fromkeys(self.efforts, effort)
        if settings.reasoning_budget >= 0 and settings.thinking != "off":
            found |= {name: settings.reasoning_budget for name in self.names if name == "thinking_budget"}
        return found | forms.variables(settings.chat_template_kwargs)

    def idle(self, settings: Settings) -> Iterator[str]:
        """What to say about settings that this template does not read."""
        if settings.thinking != "auto" and not (self.switch["off"] or self._quotes(_SOFT_OFF)):
            others = "--reasoning-effort low or " * bool(self.efforts)
            advice = f" Try {others}--reasoning-budget 0." * (settings.thinking == "off")
            yield f"--thinking has no effect: this template has no enable_thinking or other switch.{advice}"
        if settings.reasoning_effort and (settings.thinking == "off" or not self.efforts):
            cause = "reasoning is off" if self.efforts else "this template reads no effort"
            yield f"--reasoning-effort has no effect: {cause}."
        elif settings.reasoning_effort:
            without = self.probe([ASKED], self.variables(settings.changed(reasoning_effort=None)))
            if without == self.probe([ASKED], self.variables(settings)):
                causes = "it is the default, a word that the template ignores, or needs --thinking on"
                yield f"--reasoning-effort {settings.reasoning_effort} does not change the prompt: {causes}."
        given = forms.variables(settings.chat_template_kwargs)
        if self._needed and self.typed and not given.keys() >= _LANGUAGES.keys():
            yield f"This template translates. Name the languages: --chat-template-kwargs '{json.dumps(_LANGUAGES)}'."
        if unread := [key for key in given if key not in self.names and not (self.typed and key in self.source)]:
            yield f"The template does not read these --chat-template-kwargs: {', '.join(unread)}."


conventions = lru_cache(maxsize=4)(Conventions)
