"""How one message looks in the transcript."""

from collections.abc import Iterator, Sequence
from itertools import pairwise, zip_longest
from typing import TYPE_CHECKING, Any, NamedTuple

from tokenglass.engine import Image
from tokenglass.engine.conversations.entry import Entry
from tokenglass.engine.events import Seen
from tokenglass.engine.text.calls import ToolCall
from tokenglass.engine.text.literals import dumped
from tokenglass.engine.text.parser import split
from tokenglass.tui.lines import Line, Part, cells, counted, duration, fit, hang, line, wrap
from tokenglass.tui.session import sentence
from tokenglass.tui.theme import Ink
from tokenglass.tui.thumbnail import thumbnail

if TYPE_CHECKING:
    from tokenglass.tui.markdown import Markdown

_FOLD_LINES, _FOLD_CHARACTERS = 14, 4000  # a longer message of the user's is folded
_ENDINGS = {
    "length": "reached the token limit · /continue",
    "context": "the context is full",
    "loop": "stopped: it was looping",
    "cancelled": "stopped · /continue",
    None: "interrupted · /continue",
}


class Look(NamedTuple):
    raw: bool
    unfolded: bool
    live: bool
    version: tuple[int, int]  # which of how many
    seen: tuple[dict[str, Any], ...] = ()  # how the model took the message's images


class MessageLines:
    def __init__(self, entry: Entry, width: int, ink: Ink) -> None:
        self._entry, self._width, self._ink = entry, width, ink
        self._markdown: Markdown | None = None
        self._drawn: object = None
        self._rows: list[Line] = []

    def rows(self, look: Look) -> list[Line]:
        entry = self._entry
        if (state := (look, entry.content, entry.details, entry.calls)) != self._drawn:
            body = self._reply(look) if entry.role == "assistant" else self._typed(look)
            body = [*(row for image in entry.images for row in self._image(image, look)), *body]
            self._drawn, self._rows = state, [self._heading(look), *body]
        return self._rows

    def _heading(self, look: Look) -> Line:
        entry, ink = self._entry, self._ink
        if entry.role == "assistant":
            name = entry.details.get("label") or entry.details.get("model") or "Assistant", ink.title
        else:
            name = (
                {"user": "You", "tool": "Tool result"}.get(entry.role, entry.role.title()),
                ink.user + ink.strong.without_color,
            )
        return line(name, ("  ‹ {}/{} ›".format(*look.version) if look.version[1] > 1 else "", ink.muted))

    def _image(self, image: Image, look: Look) -> Iterator[Line]:
        ink, room = self._ink, self._width - 26
        picture = thumbnail(image, *((min(room, 80), 20) if look.unfolded else (min(room, 32), 6))) if room > 3 else []
        edge = cells(picture[0]) + 2 if picture else 0
        seen = (
            str(Seen(**each)).split(" · ", 1 if each["seen"] else 0)
            for each in look.seen
            if each["digest"] == image.digest
        )
        facts = [(text, ink.muted) for text in ("{}×{}".format(*image.size), *next(seen, ()))]
        caption = [row for part in (image.name, *facts) for row in wrap(self._width - edge, part)]
        yield from (fit(left, edge) + right for left, right in zip_longest(picture, caption, fillvalue=()))

    def _typed(self, look: Look) -> Sequence[Line]:
        text = self._entry.content
        rows = self._plain(text if look.unfolded else text[:_FOLD_CHARACTERS])
        if look.unfolded or (len(rows) <= _FOLD_LINES and len(text) <= _FOLD_CHARACTERS):
            return rows
        more = line((f"▸ {counted(len(text), 'character')} in all · /fold", self._ink.muted))
        return [*rows[: _FOLD_LINES - 4], more]

    def _reply(self, look: Look) -> Iterator[Line]:
        text, details, ink = self._entry.content, self._entry.details, self._ink
        findings, shift = details.get("findings", []), len(details.get("opener", ""))
        if look.raw or findings:  # a finding's span counts the characters as they were written
            yield from self._plain(text, [(each["start"] + shift, each["end"] + shift) for each in findings])
            for call in (call for call in self._entry.calls if not call.text):
                yield from self._plain(dumped(call.as_openai()))
        else:
            thought, answer, thinking = split(self._entry.parts)
            if thought or thinking:
                unfolded = look.unfolded or (thinking and not look.live)
                yield from self._reasoning(thought, unfolded, thinking and look.live)
            if answer:
                from tokenglass.tui.markdown import Markdown

                self._markdown = self._markdown or Markdown(self._width, ink)
                yield from self._markdown.render(answer, look.live)
            for number, call in enumerate(self._entry.calls):
                yield from [()] * bool(answer or number)
                yield from self._call(call, look)
        for each in findings:
            parts = (f"{each['kind']}  ", ink.bad), each["message"], (f" {each['cause']} {each['advice']}", ink.muted)
            yield from hang(line(("▲ ", ink.bad)), wrap(self._width - 2, *parts))
        if found := details.get("verdict"):
            style = ink.good if found["verdict"] == "healthy" else ink.bad
            verdict = (f"{found['verdict'].replace('_', ' ')}  ", style), (found["summary"], ink.muted)
            yield from hang(line(("◆ ", style)), wrap(self._width - 2, *verdict))
        for notice in details.get("notices", []):
            yield from note_lines(notice, False, self._width, ink)
        if error := details.get("error"):
            yield from note_lines(f"{sentence(error)} Ctrl+R tries again.", True, self._width, ink)
        if not look.live and details:
            yield from wrap(self._width, *_figures(details, ink))

    def _call(self, call: ToolCall, look: Look) -> Iterator[Line]:
        """An argument to a row. While it is not whole, what there is of it."""
        ink, width, rows = self._ink, self._width - 2, list[Line]()
        state = "" if call.closed else " · being written" if look.live else " · cut short"
        yield from wrap(self._width, ("▸ Tool call  ", ink.keyword), (call.name, ink.strong), (state, ink.muted))
        values = call.values if call.values is not None else {"": call.arguments}
        for key, value in values.items():
            first, *rest = (value if isinstance(value, str) and ("\n" in value or not key) else dumped(value)).split(
                "\n"
            )
            rows += wrap(width, (f"{key}: " * bool(key), ink.muted), first)
            rows += [row for each in rest for row in wrap(width, each)]
        if len(rows) > _FOLD_LINES and not look.unfolded:
            more = line((f"▸ {counted(len(rows), 'line')} in all · /fold", ink.muted))
            rows = [more, *rows[-3:]] if look.live and not call.closed else [*rows[: _FOLD_LINES - 4], more]
        yield from (line(("│ ", ink.faint)) + row for row in rows)

    def _reasoning(self, thought: str, unfolded: bool, thinking: bool) -> Iterator[Line]:
        ink = self._ink
        title = f"{'▾' if unfolded else '▸'} {'Thinking' if thinking else 'Reasoning'}"
        yield line((title, ink.keyword), (f" · {counted(len(thought.split()), 'word')}", ink.muted))
        paragraphs = thought.split("\n") if unfolded else thought.split("\n")[-3:] if thinking else []
        rows = [row for each in paragraphs for row in wrap(self._width - 2, (each, ink.muted))]
        yield from (line(("│ ", ink.faint)) + row for row in (rows if unfolded else rows[-3:]))
        yield ()

    def _plain(self, text: str, marks: Sequence[tuple[int, int]] = ()) -> list[Line]:
        rows: list[Line] = []
        at = 0
        for source in text.split("\n") if text else ():
            cuts = sorted({0, len(source), *(e - at for mark in marks for e in mark if 0 < e - at < len(source))})
            parts: list[Part] = []
            for start, end in pairwise(cuts):
                marked = any(low <= at + start < high for low, high in marks)
                parts.append((source[start:end], self._ink.fault) if marked else source[start:end])
            rows += wrap(self._width, *parts)
            at += len(source) + 1
        return rows


def note_lines(text: str, error: bool, width: int, ink: Ink) -> list[Line]:
    style = ink.bad if error else ink.muted
    return hang(line(("✗ " if error else "· ", style)), wrap(width - 2, (text, style)))


def _figures(details: dict[str, Any], ink: Ink) -> list[Part]:
    shown = []
    if (count := details.get("usage", {}).get("completion_tokens")) is not None:
        shown.append(counted(count, "token"))
    if (speed := details.get("tokens_per_second")) is not None:
        shown.append(f"{speed:.1f} tok/s")
    if details.get("ttft_ms") is not None:
        share = f" (image {duration(details['image_ms'])})" if details.get("image_ms") else ""
        shown.append(f"first in {duration(details['ttft_ms'])}{share}")
    ending = "" if details.get("error") else _ENDINGS.get(details.get("finish_reason"), "")
    return [(" · ".join(shown) + " · " * bool(shown and ending), ink.muted), (ending, ink.warn)]
