"""A conversation as Markdown, for export."""

import re
from collections.abc import Iterator
from typing import Any

from tokenglass.configs import SPECS, one_line, visible
from tokenglass.configs.schema import named
from tokenglass.engine.conversations.entry import Entry
from tokenglass.engine.text.fences import close_open_fence, code_block
from tokenglass.engine.text.parser import split

_ALWAYS_SHOWN = ("temperature", "top_k", "top_p", "min_p")  # other sampling settings show only if they were changed
_CAUSE_BY_FINISH_REASON = {
    "length": "it reached the token limit",
    "context": "the context was full",
    "loop": "it was looping",
}


def to_markdown(title: str, system: str | None, entries: list[Entry]) -> str:
    """Write these messages as a page. The model and its sampling are named at the first reply and at any change."""
    blocks = [f"# {_escaped(title)}"]
    if system:
        blocks += ["## System", close_open_fence(system)]

    last_byline = ""
    for entry in entries:
        blocks.append(f"## {entry.role.title()}")
        byline = _byline(entry.details) if entry.role == "assistant" else ""
        if byline and byline != last_byline:
            blocks.append(f"*{_escaped(byline)}*")
            last_byline = byline
        blocks += _message_blocks(entry)

    page = "\n\n".join(blocks).replace("\r\n", "\n")
    return visible(page) + "\n"


def _byline(details: dict[str, Any]) -> str:
    """The model that made a reply, and its sampling, such as "Tiny Q8_0 · temperature 0.3, seed 5"."""
    values = details.get("settings") or {}
    shown = []
    for name in named("Sampling"):
        if name not in values:
            continue
        is_changed = values[name] not in (SPECS[name].default, [])
        if is_changed or name in _ALWAYS_SHOWN:
            shown.append(f"{name} {values[name]}")
    model = details.get("label") or details.get("model")
    return " · ".join(filter(None, [model, ", ".join(shown)]))


def _message_blocks(entry: Entry) -> Iterator[str]:
    """One message's images, reasoning, text and calls, and a note if it was cut short."""
    for image in entry.images:
        yield code_block(f"Image: {image.label}")
    reasoning, answer, _ = split(entry.parts)
    if reasoning:
        yield f"<details><summary>Reasoning</summary>\n\n{close_open_fence(reasoning)}\n\n</details>"
    if answer or not entry.calls:
        yield code_block(answer) if entry.role == "tool" else close_open_fence(answer)
    for call in entry.calls:
        yield code_block(f"{call.name}({call.arguments})")
    if entry.is_cut_short:
        yield f"*This reply was cut short: {_cause_of_cut(entry.details)}.*"


def _cause_of_cut(details: dict[str, Any]) -> str:
    if details.get("error"):
        return "it failed"
    return _CAUSE_BY_FINISH_REASON.get(str(details.get("finish_reason")), "it was stopped")


def _escaped(text: str) -> str:
    """One line of text in which nothing is read as Markdown or HTML."""
    return re.sub(r"[\\`*\[\]<>&]", r"\\\g<0>", one_line(text))
