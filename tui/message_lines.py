"""How one message looks in the transcript."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, Any, NamedTuple

from rich.style import Style

from tokenglass.configs import one_line
from tokenglass.engine import Image
from tokenglass.engine.conversations.entry import Entry
from tokenglass.engine.conversations.versions import distinguishing_settings
from tokenglass.engine.events import PromptImage
from tokenglass.engine.text.calls import ToolCall
from tokenglass.engine.text.literals import to_json
from tokenglass.engine.text.parser import Part, split
from tokenglass.tui.formatting import counted, duration, sentence
from tokenglass.tui.growing_text import GrowingText
from tokenglass.tui.lines import (
    BLANK,
    Fragment,
    Line,
    fit,
    hanging_indent,
    line,
    prefixed,
    side_by_side,
    width_of,
    wrap,
)
from tokenglass.tui.setting_values import format_value
from tokenglass.tui.theme import ColourScheme
from tokenglass.tui.thumbnail import thumbnail
from tokenglass.tui.underlines import Span, marked_parts, underlined

if TYPE_CHECKING:
    from tokenglass.tui.markdown import MarkdownRenderer

# A user's message or a tool call that is longer than this is folded.
_FOLD_ABOVE_ROWS = 14
_FOLD_ABOVE_CHARACTERS = 4000
_FOLDED_ROWS = 10  # what is left of it
_STREAMING_ROWS = 3  # the end of folded reasoning, or of a folded tool call, while it is being written

_CAPTION_WIDTH = 26  # kept free beside a thumbnail
_MIN_THUMBNAIL_WIDTH = 4
_FOLDED_THUMBNAIL = (32, 6)  # columns and rows
_UNFOLDED_THUMBNAIL = (80, 20)

_LONGEST_VALUE = 24  # characters of a setting, in a heading
_UNDERLINE = Style(underline=True)

_ROLE_NAMES = {"user": "You", "tool": "Tool result"}
_ENDINGS = {  # by finish reason; a reply that is whole needs no remark
    "length": "reached the token limit",
    "context": "the context is full",
    "loop": "stopped: it was looping",
    "cancelled": "stopped",
    None: "interrupted",
}
_CAN_CONTINUE = ("length", "cancelled", None)


class DisplayState(NamedTuple):
    """All that decides how a message is drawn, besides the message itself."""

    raw: bool = False  # the text as it was written, not as Markdown
    unfolded: bool = False
    live: bool = False  # it is still being written
    version: int = 1  # its place among the versions that regenerating or editing made
    version_count: int = 1
    version_label: str = ""  # the settings that set it apart from those
    seen_images: tuple[dict[str, Any], ...] = ()  # how the model took each image: a `PromptImage`'s fields
    repeats_notices: bool = False  # its notices are those of the reply before it, so they are not spelt out again


class Highlight(NamedTuple):
    """Characters of a text that have a style of their own."""

    start: int
    end: int
    style: Style


class MessageLines:
    """Lays out one message at one width, and does so again only when the message or its display state has changed."""

    def __init__(self, entry: Entry, width: int, colours: ColourScheme) -> None:
        self._entry = entry
        self._width = width
        self._colours = colours
        self._guess_style = colours.warn + _UNDERLINE
        self._markdown: MarkdownRenderer | None = None
        self._plain_lines = GrowingText(partial(wrap, width))
        self._reasoning_lines = GrowingText(lambda paragraph: self._with_gutter(self._muted_paragraphs([paragraph])))
        self._rows: list[Line] = []
        self._rows_made_from: object = None

    def rows(self, state: DisplayState) -> list[Line]:
        """The message's heading, its images and then its text."""
        entry = self._entry
        inputs = (state, entry.content, entry.details, entry.calls)
        if inputs == self._rows_made_from:
            return self._rows
        rows = [self._heading(state)]
        for image in entry.images:
            rows += self._image(image, state)
        if entry.role == "assistant":
            rows += self._reply(state)
        else:
            rows += self._typed_message(state)
        self._rows = rows
        self._rows_made_from = inputs
        return rows

    def _heading(self, state: DisplayState) -> Line:
        """Who wrote the message, and which version this is if there are several."""
        entry = self._entry
        colours = self._colours
        if entry.role == "assistant":
            author = entry.details.get("label") or entry.details.get("model") or "Assistant"
            style = colours.title
        else:
            author = _ROLE_NAMES.get(entry.role, entry.role.title())
            style = colours.user + colours.strong.without_color
        heading = line((author, style))
        if state.version_count > 1:
            heading += line((f"  ‹ {state.version}/{state.version_count} ›", colours.muted))
            heading += line((f" {state.version_label}", colours.muted))
        if "tool" in entry.details:
            heading += _outcome_label(entry.details["tool"], colours)
        return fit(heading, self._width) if width_of(heading) > self._width else heading

    def _image(self, image: Image, state: DisplayState) -> list[Line]:
        """A thumbnail, if there is room for one, and beside it the image's name, size and cost."""
        max_columns, max_rows = _UNFOLDED_THUMBNAIL if state.unfolded else _FOLDED_THUMBNAIL
        columns = min(max_columns, self._width - _CAPTION_WIDTH)
        picture = thumbnail(image, columns, max_rows) if columns >= _MIN_THUMBNAIL_WIDTH else []
        caption_start = width_of(picture[0]) + 2 if picture else 0
        caption_width = self._width - caption_start

        caption = list(wrap(caption_width, image.name))
        for fact in _image_facts(image, state):
            caption += wrap(caption_width, (fact, self._colours.muted))
        return side_by_side(picture, caption, caption_start)

    def _typed_message(self, state: DisplayState) -> list[Line]:
        """A message that the model did not write, as plain text. A long one is folded."""
        text = self._entry.content
        if state.unfolded:
            return self._plain_text(text)
        rows = self._plain_text(text[:_FOLD_ABOVE_CHARACTERS])
        if len(rows) <= _FOLD_ABOVE_ROWS and len(text) <= _FOLD_ABOVE_CHARACTERS:
            return rows
        return [*rows[:_FOLDED_ROWS], self._fold_marker(len(text), "character")]

    def _fold_marker(self, count: int, unit: str) -> Line:
        return line((f"▸ {counted(count, unit)} in all · /fold", self._colours.muted))

    def _reply(self, state: DisplayState) -> Iterator[Line]:
        """A reply's text, then what was found in it or went wrong with it, then its figures."""
        details = self._entry.details
        findings = details.get("findings", [])
        guess_spans = _guess_spans(self._entry)
        if state.raw or findings:  # a finding's span counts the characters as they were written
            yield from self._raw_reply(findings, guess_spans)
        elif guess_spans:
            rows = self._formatted_reply(marked_parts(self._entry.parts, guess_spans), state)
            yield from underlined(rows, self._guess_style)
        else:
            yield from self._formatted_reply(self._entry.parts, state)
        for finding in findings:
            yield from self._finding(finding)
        if details.get("verdict"):
            yield from self._verdict(details["verdict"])
        hides_notices = state.repeats_notices and not state.unfolded
        if not hides_notices:
            for notice in details.get("notices", []):
                yield from note_lines(notice, self._width, self._colours)
        if details.get("error"):
            advice = f"{sentence(details['error'])} Ctrl+R tries again."
            yield from note_lines(advice, self._width, self._colours, error=True)
        if details and not state.live:
            yield from wrap(self._width, *self._footer(hides_notices=hides_notices))

    def _footer(self, *, hides_notices: bool) -> Iterator[Fragment]:
        details = self._entry.details
        yield from footer(details, self._colours)
        if details.get("finish_reason") in _CAN_CONTINUE and not details.get("error"):
            yield " · /continue", self._colours.warn
        if hides_notices:
            yield " · notes as above", self._colours.muted

    def _raw_reply(self, findings: list[dict[str, Any]], guess_spans: list[Span]) -> Iterator[Line]:
        """The text as the model wrote it, with the span of each finding and each guess marked."""
        entry = self._entry
        opener_length = len(entry.details.get("opener", ""))  # the template wrote it, so spans do not count it
        highlights = [
            Highlight(finding["start"] + opener_length, finding["end"] + opener_length, self._colours.fault)
            for finding in findings
        ]
        highlights += [Highlight(start, end, self._guess_style) for start, end in guess_spans]
        yield from self._plain_text(entry.content, highlights)
        for call in entry.calls:
            if not call.text:  # it came apart from the text, as an endpoint's does
                yield from self._plain_text(to_json(call.as_openai()))

    def _formatted_reply(self, parts: Sequence[Part], state: DisplayState) -> Iterator[Line]:
        """The reasoning, the answer as Markdown, and the tool calls."""
        reasoning, answer, reasoning_open = split(parts)
        if reasoning or reasoning_open:
            ended_in_reasoning = reasoning_open and not state.live
            yield from self._reasoning(
                reasoning, unfolded=state.unfolded or ended_in_reasoning, streaming=reasoning_open and state.live
            )
        if answer:
            from tokenglass.tui.markdown import MarkdownRenderer

            if self._markdown is None:
                self._markdown = MarkdownRenderer(self._width, self._colours)
            yield from self._markdown.render(answer, growing=state.live)
        for index, call in enumerate(self._entry.calls):
            if answer or index > 0:
                yield BLANK
            yield from self._tool_call(call, state)

    def _reasoning(self, text: str, *, unfolded: bool, streaming: bool) -> Iterator[Line]:
        """A title with the count of words. Under it, all of the text if unfolded, or else its end while it streams."""
        colours = self._colours
        arrow = "▾" if unfolded else "▸"
        title = "Thinking" if streaming else "Reasoning"
        words = counted(len(text.split()), "word")
        yield line((f"{arrow} {title}", colours.keyword), (f" · {words}", colours.muted))
        if unfolded:
            yield from self._reasoning_lines.rows(text)
        elif streaming:
            last_paragraphs = text.rsplit("\n", _STREAMING_ROWS)[-_STREAMING_ROWS:]
            yield from self._with_gutter(self._muted_paragraphs(last_paragraphs)[-_STREAMING_ROWS:])
        yield BLANK

    def _muted_paragraphs(self, paragraphs: list[str]) -> list[Line]:
        rows: list[Line] = []
        for paragraph in paragraphs:
            rows += wrap(self._width - 2, (paragraph, self._colours.muted))
        return rows

    def _with_gutter(self, rows: list[Line]) -> list[Line]:
        return prefixed(line(("│ ", self._colours.faint)), rows)

    def _tool_call(self, call: ToolCall, state: DisplayState) -> Iterator[Line]:
        """The tool's name, and under it the arguments, which are folded if they are long."""
        colours = self._colours
        streaming = state.live and not call.closed
        if call.closed:
            remark = ""
        elif streaming:
            remark = " · being written"
        else:
            remark = " · cut short"
        title = [("▸ Tool call  ", colours.keyword), (call.name, colours.strong), (remark, colours.muted)]
        yield from wrap(self._width, *title)

        rows = self._arguments(call)
        if len(rows) > _FOLD_ABOVE_ROWS and not state.unfolded:
            marker = self._fold_marker(len(rows), "line")
            rows = [marker, *rows[-_STREAMING_ROWS:]] if streaming else [*rows[:_FOLDED_ROWS], marker]
        yield from self._with_gutter(rows)

    def _arguments(self, call: ToolCall) -> list[Line]:
        """Each argument on a row of its own. Until they can be parsed, the text that there is of them."""
        width = self._width - 2
        arguments = {"": call.arguments} if call.values is None else call.values
        rows: list[Line] = []
        for name, value in arguments.items():
            show_verbatim = isinstance(value, str) and ("\n" in value or not name)
            text = value if show_verbatim else to_json(value)
            first_line, *other_lines = text.split("\n")
            label = f"{name}: " if name else ""
            rows += wrap(width, (label, self._colours.muted), first_line)
            for source_line in other_lines:
                rows += wrap(width, source_line)
        return rows

    def _finding(self, finding: dict[str, Any]) -> list[Line]:
        colours = self._colours
        kind = (f"{finding['kind']}  ", colours.bad)
        explanation = (f" {finding['cause']} {finding['advice']}", colours.muted)
        rows = wrap(self._width - 2, kind, finding["message"], explanation)
        return hanging_indent(line(("▲ ", colours.bad)), rows)

    def _verdict(self, verdict: dict[str, Any]) -> list[Line]:
        """What /why concluded about this reply, and the words that the model guessed."""
        colours = self._colours
        style = {"healthy": colours.good, "inconclusive": colours.warn}.get(verdict["verdict"], colours.bad)
        rows = list(wrap(self._width - 2, (f"{_headline(verdict)}  ", style), (verdict["summary"], colours.muted)))
        guesses = [guess["text"] for guess in verdict.get("guesses", [])]
        if guesses:
            rows += wrap(self._width - 2, ("guessed  ", colours.warn), (" · ".join(guesses), colours.muted))
        return hanging_indent(line(("◆ ", style)), rows)

    def _plain_text(self, text: str, highlights: Sequence[Highlight] = ()) -> list[Line]:
        if not text:
            return []
        return highlighted_rows(text, highlights, self._width) if highlights else self._plain_lines.rows(text)


def highlighted_rows(text: str, highlights: Sequence[Highlight], width: int) -> list[Line]:
    """Text with its `highlights`. Each line is wrapped apart, so `wrap` finds it cached."""
    rows: list[Line] = []
    offset = 0
    for source_line in text.split("\n"):
        rows += wrap(width, *_highlighted(source_line, offset, highlights))
        offset += len(source_line) + 1
    return rows


def version_label(entry: Entry, versions: Sequence[Entry]) -> str:
    """The settings that set a reply apart from its other versions."""
    settings = distinguishing_settings(entry, versions)
    return " · ".join(f"{name} {one_line(format_value(value), _LONGEST_VALUE)}" for name, value in settings.items())


def _outcome_label(outcome: dict[str, Any], colours: ColourScheme) -> Line:
    """The tool that a result came from, and how its call went."""
    label = line((f"  {outcome['name']}", colours.muted))
    if outcome["ms"] is None:
        return label + line((" · not run", colours.warn))
    return label + line(
        (f" · {duration(outcome['ms'])}", colours.muted), (" · failed" if outcome["failed"] else "", colours.bad)
    )


def _highlighted(source_line: str, offset: int, highlights: Sequence[Highlight]) -> list[Fragment]:
    """A line that starts at `offset` in its text, cut wherever a highlight begins or ends. Of two, the first shows."""
    length = len(source_line)
    cuts = {0, length}
    for highlight in highlights:
        for edge in (highlight.start, highlight.end):
            if 0 < edge - offset < length:
                cuts.add(edge - offset)
    fragments: list[Fragment] = []
    for start, end in pairwise(sorted(cuts)):
        piece = source_line[start:end]
        styles = [highlight.style for highlight in highlights if highlight.start <= offset + start < highlight.end]
        fragments.append((piece, styles[0]) if styles else piece)
    return fragments


def _headline(verdict: dict[str, Any]) -> str:
    """A verdict in words. Those that earlier versions stored have no headline, nor say what was compared."""
    name = "no fault found" if verdict["verdict"] == "healthy" else verdict["verdict"].replace("_", " ")
    return str(verdict.get("headline") or name)


def _guess_spans(entry: Entry) -> list[Span]:
    """Where a reply's content has its guesses, and the answer's repeats of those in the reasoning."""
    verdict = entry.details.get("verdict") or {}
    opener_length = len(entry.details.get("opener", ""))
    spans = []
    for guess in verdict.get("guesses", []):
        starts = [start + opener_length for start in (guess["start"], guess["repeated_at"]) if start is not None]
        for start in starts:
            if entry.content.startswith(guess["text"], start):
                spans.append((start, start + len(guess["text"])))
    return spans


def awaiting_yes_lines(call: ToolCall, width: int, colours: ColourScheme) -> list[Line]:
    """A call exactly as its server would get it."""
    arguments = call.arguments if call.values is None else to_json(call.values)
    rows = wrap(width - 2, ("Waits for your yes: ", colours.warn), (call.name, colours.strong), f" {arguments}")
    return hanging_indent(line(("? ", colours.warn)), rows)


def note_lines(text: str, width: int, colours: ColourScheme, *, error: bool = False) -> list[Line]:
    """A remark of Tokenglass's own, behind a dot, or behind a cross if it is an error."""
    style = colours.bad if error else colours.muted
    marker = "✗ " if error else "· "
    return hanging_indent(line((marker, style)), wrap(width - 2, (text, style)))


def _image_facts(image: Image, state: DisplayState) -> list[str]:
    """The lines of a caption: the image's size and, once the model has taken it, its scaled size and its cost."""
    width, height = image.size
    facts = [f"{width}×{height}"]
    for fields in state.seen_images:
        if fields["digest"] == image.digest:
            seen = PromptImage(**fields)
            if seen.seen:  # the scaled size comes first, and gets a line of its own
                scaled_size, *counts = seen.facts()
                return [*facts, scaled_size, " · ".join(counts)]
            return [*facts, str(seen)]
    return facts


def footer(details: dict[str, Any], colours: ColourScheme) -> list[Fragment]:
    """The line under a reply: those of its figures that were measured, and why it ended if it is not whole."""
    figures = []
    token_count = details.get("usage", {}).get("completion_tokens")
    if token_count is not None:
        figures.append(counted(token_count, "token"))
    if details.get("tokens_per_second") is not None:
        figures.append(f"{details['tokens_per_second']:.1f} tok/s")
    if details.get("ttft_ms") is not None:
        first_token = f"first in {duration(details['ttft_ms'])}"
        if details.get("image_ms"):
            first_token += f" (image {duration(details['image_ms'])})"
        figures.append(first_token)

    text = " · ".join(figures)
    ending = "" if details.get("error") else _ENDINGS.get(details.get("finish_reason"), "")
    if text and ending:
        text += " · "
    return [(text, colours.muted), (ending, colours.warn)]
