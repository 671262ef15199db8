"""The tap's exchanges by conversation, from the moment that each begins."""

import re
from collections.abc import Sequence
from pathlib import Path
from queue import Queue

from textual.app import ComposeResult
from textual.binding import Binding

from tokenglass.diagnostics import traces
from tokenglass.diagnostics.recording import Recording
from tokenglass.diagnostics.tap.summary import ExchangeSummary
from tokenglass.diagnostics.tap.tap import Tap
from tokenglass.engine import InputError
from tokenglass.tui.exchange_lines import ExchangeLines, detail_lines, totals_line
from tokenglass.tui.exchange_list import KEPT_EXCHANGES, ExchangeList, Row
from tokenglass.tui.formatting import sentence
from tokenglass.tui.lines import BLANK, Line, line, prefixed, spread, styled, wrap
from tokenglass.tui.ranges import window_around
from tokenglass.tui.screens.dialogs import QuestionDialog
from tokenglass.tui.screens.exchange import ExchangePage
from tokenglass.tui.screens.page import Drawing, Page
from tokenglass.tui.screens.tap_help import TapHelpPage
from tokenglass.tui.screens.why import WhyPage
from tokenglass.tui.session import Session

_POLL_SECONDS = 0.25  # drawing takes a core from the server
_HEADING_WIDTH = 9  # cells, with the margin at the right


class ExchangeListPage(Page[None]):
    """A table with a row for each exchange, and under it what is wrong with the selected one."""

    BINDINGS = [
        Binding("up,k", "move(-1)"),
        Binding("down,j", "move(1)"),
        Binding("pageup", "move(-10)"),
        Binding("pagedown", "move(10)"),
        Binding("home,g", f"move(-{2 * KEPT_EXCHANGES})"),
        Binding("end,G", f"move({2 * KEPT_EXCHANGES})"),
        Binding("escape", "show_all"),
        Binding("enter", "open"),
        Binding("w", "why"),
        Binding("f", "toggle_faults_only"),
        Binding("slash", "search"),
        Binding("question_mark,f1", "help"),
    ]
    KEY_HINTS = [
        ("↑↓", "select"),
        ("Enter", "open"),
        ("w", "why"),
        ("/", "search"),
        ("f", "only faults"),
        ("?", "help"),
        ("q", "quit"),
    ]
    heading = "Tap"

    def __init__(self, session: Session, tap: Tap, finished: Queue[ExchangeSummary]) -> None:
        super().__init__(session)
        self._tap = tap
        self._finished = finished
        self._list = ExchangeList()

    def on_mount(self) -> None:
        self.set_interval(_POLL_SECONDS, self._poll)

    def _poll(self) -> None:
        under_way = self._tap.under_way()  # first, since one that finishes in between is then seen at once
        finished = [self._finished.get() for _ in range(self._finished.qsize())]
        if self._list.update(finished, under_way):
            self.redraw()

    def subheading(self) -> Line:
        totals = BLANK if self._list.is_empty else totals_line(self._list.totals, self.colours)
        listening = _short_address(self._tap.url)
        server = _short_address(self._tap.proxy.root)
        return spread(line(listening, (f" → {server}", self.colours.muted)), totals, self.size.width - _HEADING_WIDTH)

    def body(self) -> ComposeResult:
        yield Drawing(self.session, self._filter_rows)
        yield Drawing(self.session, self._table_rows, classes="table")
        yield Drawing(self.session, self._detail_rows, classes="detail")

    def _filter_rows(self, _width: int) -> Sequence[Line]:
        filters = []
        if self._list.faults_only:
            filters.append("a fault")
        if self._list.query:
            filters.append(f"“{self._list.query}”")
        if not filters:
            return []
        return [line((f" Only those with {' and '.join(filters)}.", self.colours.accent), " Esc shows all.")]

    def _table_rows(self, width: int) -> Sequence[Line]:
        """The columns' names, and as many rows as fit around the selected one."""
        if not self._list.groups:
            return self._empty_table(width)
        entries: list[Row | list[Row]] = []  # a group stands for its heading
        for group in self._list.groups:
            entries += [group, *group]
        selected = self._list.selected
        position = next(index for index, entry in enumerate(entries) if entry is selected)
        table = ExchangeLines(width, self.colours)
        is_filtered = self._list.is_filtered
        lines = [table.column_names()]
        for index in window_around(position, max(1, self.query_one(".table").size.height - 1), len(entries)):
            entry = entries[index]
            drawn = table.row(entry) if isinstance(entry, Row) else table.heading(entry, is_filtered=is_filtered)
            lines.append(styled(drawn, self.colours.highlight) if index == position else drawn)
        return lines

    def _empty_table(self, width: int) -> list[Line]:
        if self._list.is_empty:
            text = f"Point your client at {self._tap.url} and work as usual."
        else:
            text = "No exchange matches." if self._list.query else "No exchange has a fault."
        return [BLANK, *prefixed(line("  "), wrap(width - 4, (text, self.colours.muted)))]

    def _detail_rows(self, width: int) -> Sequence[Line]:
        selected = self._list.selected
        return detail_lines(selected, width, self.query_one(".detail").size.height, self.colours) if selected else []

    def action_move(self, step: int) -> None:
        self._list.move(step)
        self.redraw()

    def action_toggle_faults_only(self) -> None:
        self._list.filter(self._list.query, faults_only=not self._list.faults_only)
        self.redraw()

    def action_search(self) -> None:
        def search(query: str | None) -> None:
            if query is not None:
                self._list.filter(query, faults_only=self._list.faults_only)
                self.redraw()

        explanation = "Words from a last message, a reply, a call, a model or a finding."
        self.app.push_screen(QuestionDialog(self.session, "Search", self._list.query, explanation), search)

    def action_show_all(self) -> None:
        """Take the filters off; or if there are none, follow the newest exchange."""
        if self._list.is_filtered:
            self._list.filter("", faults_only=False)
        else:
            self._list.move(2 * KEPT_EXCHANGES)
        self.redraw()

    def action_help(self) -> None:
        self.app.push_screen(TapHelpPage(self.session))

    def action_open(self) -> None:
        recording = self._load_selected()
        if recording and self._list.selected:
            self.app.push_screen(ExchangePage(self.session, recording, self._list.selected.summary.notices))

    def action_why(self) -> None:
        recording = self._load_selected()
        if recording:
            self.app.push_screen(WhyPage(self.session, recording))

    def _load_selected(self) -> Recording | None:
        """The selected exchange's trace. If it has none, the user is told why."""
        selected = self._list.selected
        if selected is None:
            return None
        if not selected.summary.trace:
            self.notify("That exchange is still under way." if selected.is_under_way else "That exchange has no trace.")
            return None
        try:
            return traces.load(Path(selected.summary.trace))
        except InputError as error:
            self.notify(sentence(error), severity="warning", markup=False)
            return None


def _short_address(url: str) -> str:
    """On this machine, the port is enough."""
    address = url.removeprefix("http://")
    return re.sub(r"\A(?:127\.0\.0\.1|localhost)(?=:)", "", address)
