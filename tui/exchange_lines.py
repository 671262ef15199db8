"""The lines of the tap's table."""

from collections import Counter
from pathlib import Path

from tokenglass.diagnostics.tap.summary import ExchangeSummary
from tokenglass.diagnostics.tap.totals import Totals
from tokenglass.diagnostics.traces.redacted import without_folder
from tokenglass.tui.exchange_list import Row
from tokenglass.tui.formatting import ABSENT, counted, duration, figure, sentence
from tokenglass.tui.lines import Fragment, Line, divider, fit, line, table_row, wrap
from tokenglass.tui.theme import ColourScheme

_COLUMN_WIDTHS = {  # the last column takes the rest of the row
    "time": 8,
    "first": 7,
    "total": 7,
    "tok/s": 5,
    "prompt": 7,
    "cached": 8,
    "reply": 5,
    "ctx": 4,
    "result": 18,
}
_LAST_COLUMN = "last message"
_WIDE_ONLY = ("first", "tok/s", "reply")
_WIDE_FROM = 110  # cells
_MARGIN = line("   ")
_TIME_OF_DAY = slice(11, 19)  # of an ISO 8601 timestamp
_NEARLY_FULL = 0.9  # of the context
_FAST = 1000  # tokens a second, from which no decimal fits


def totals_line(totals: Totals, colours: ColourScheme) -> Line:
    figures = []
    if totals.prompt_ms is not None:
        figures.append(f"{duration(totals.prompt_ms)} on prompts · ")
    if totals.cached_share is not None:
        figures.append(f"{totals.cached_share:.0%} cached · ")
    return line(*figures, (counted(totals.faults, "fault"), colours.bad if totals.faults else colours.muted))


class ExchangeLines:
    """Draws the parts of a table of this width."""

    def __init__(self, width: int, colours: ColourScheme) -> None:
        self._width = width
        self._colours = colours
        widths = [0 if name in _WIDE_ONLY and width < _WIDE_FROM else cells for name, cells in _COLUMN_WIDTHS.items()]
        taken = sum(cells + 1 for cells in widths if cells)
        self._last_width = max(1, width - taken - 4)  # less the margin, and the space after it
        self._widths = [*widths, self._last_width]

    def column_names(self) -> Line:
        return _MARGIN + table_row(
            self._widths, *((name, self._colours.muted) for name in (*_COLUMN_WIDTHS, _LAST_COLUMN))
        )

    def heading(self, group: list[Row], *, is_filtered: bool) -> Line:
        """With a filter, the group may lack its first request."""
        first = group[0].summary
        name = f"Conversation {first.conversation}" if first.conversation else first.path
        if not first.conversation and group[0].is_under_way:
            name = "New"
        facts = [without_folder(first.model or "")]
        facts += [f"{len(group):,} shown"] if is_filtered else [counted(len(group), "request"), first.prompt]
        words = line((f" {name}", self._colours.title), (f"  {' · '.join(filter(None, facts))}", self._colours.muted))
        return fit(words, self._width - 1)

    def row(self, row: Row) -> Line:
        columns = self._columns_under_way(row) if row.is_under_way else self._columns(row.summary)
        return _MARGIN + table_row(self._widths, (row.summary.time[_TIME_OF_DAY], self._colours.muted), *columns)

    def _columns_under_way(self, row: Row) -> list[Fragment]:
        accent = self._colours.accent
        text = " ".join(row.text.split())
        if len(text) > self._last_width:
            text = "…" + text[1 - self._last_width :]
        state = "● writing" if text else "● waiting"
        last: Fragment = (text, accent) if text else row.summary.prompt
        return ["", (duration(row.age_ms), accent), "", "", "", "", "", (state, accent), last]

    def _columns(self, exchange: ExchangeSummary) -> list[Fragment]:
        colours = self._colours
        rate = exchange.tokens_per_second
        share = exchange.context_share
        calls = _calls(exchange)
        cached = figure(exchange.usage.get("cached_tokens"))
        result: Fragment = (calls, colours.user) if calls else (exchange.outcome, colours.muted)
        last_message = exchange.prompt
        if exchange.has_fault:
            result = (exchange.outcome, colours.bad)
            last_message = f"{calls}  {last_message}".strip()
        return [
            duration(exchange.ttft_ms),
            duration(exchange.total_ms),
            figure(rate, "{:.1f}" if (rate or 0) < _FAST else "{:.0f}"),
            figure(exchange.usage.get("prompt_tokens")),
            (f"{cached} ≠", colours.warn) if exchange.cache_miss else cached,
            figure(exchange.usage.get("completion_tokens")),
            ABSENT if share is None else (f"{share:.0%}", colours.warn if share >= _NEARLY_FULL else colours.text),
            result,
            last_message,
        ]


def _calls(exchange: ExchangeSummary) -> str:
    """The tools that a reply calls, such as "→ read ×2, grep"."""
    names = [name if count == 1 else f"{name} ×{count}" for name, count in Counter(exchange.calls).items()]
    return f"→ {', '.join(names)}" if names else ""


def detail_lines(row: Row, width: int, height: int, colours: ColourScheme) -> list[Line]:
    """What is wrong with an exchange, and the start of its reply; or of one that is under way, its latest text."""
    exchange = row.summary
    facts = [exchange.path, without_folder(exchange.model or ""), Path(exchange.trace or "").stem]
    lines = [divider(width, colours), line(("  ".join(filter(None, facts)), colours.muted))]
    room = height - len(lines)
    if row.is_under_way:
        latest = " ".join(row.text.split())[-room * width :]
        return (
            [*lines, *wrap(width, latest)[-room:]]
            if latest
            else [*lines, *wrap(width, (exchange.prompt, colours.muted))]
        )
    for finding in exchange.findings:
        lines += wrap(width, (f"▲ {finding['message']}", colours.bad))
    if exchange.error:
        lines += wrap(width, (f"✗ {sentence(exchange.error)}", colours.bad))
    for notice in exchange.notices:
        lines += wrap(width, (f"· {notice}", colours.muted))
    if len(lines) > height:
        return [*lines[: height - 1], line(("… Enter shows the rest.", colours.muted))]
    return [*lines, *wrap(width, exchange.reply)] if exchange.reply else lines
