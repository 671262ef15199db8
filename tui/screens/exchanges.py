"""The tap's exchanges, as they finish."""

from collections import deque
from collections.abc import Callable, Sequence
from pathlib import Path
from queue import Queue

from textual.app import ComposeResult
from textual.binding import Binding

from tokenglass.diagnostics import traces
from tokenglass.diagnostics.recording import Recording
from tokenglass.diagnostics.tap.summary import ExchangeSummary
from tokenglass.diagnostics.tap.tap import Tap
from tokenglass.engine import InputError
from tokenglass.tui.formatting import ABSENT, duration, figure, sentence
from tokenglass.tui.lines import BLANK, Fragment, Line, divider, line, prefixed, styled, table_row, wrap
from tokenglass.tui.ranges import window_around
from tokenglass.tui.screens.exchange import ExchangePage
from tokenglass.tui.screens.page import Drawing, Page
from tokenglass.tui.screens.why import WhyPage
from tokenglass.tui.session import Session

_KEPT_EXCHANGES = 5000  # older ones leave the list, but their traces stay
_POLL_SECONDS = 0.2
_MODEL_COLUMN_FROM_WIDTH = 120
_COLUMN_WIDTHS = {  # the last column takes the rest of the row
    "time": 8,
    "model": 20,
    "first": 7,
    "tok/s": 5,
    "prompt": 6,
    "cached": 6,
    "reply": 5,
    "result": 17,
}
_LAST_COLUMN = "last message"
_MARGIN = line("  ")
_TIME_OF_DAY = slice(11, 19)  # of an ISO 8601 timestamp
_CACHE_MISS_MARK = " ≠"


class ExchangeListPage(Page[None]):
    """A table with a row for each exchange, and under it what is wrong with the selected one."""

    BINDINGS = [
        Binding("up,k", "move(-1)"),
        Binding("down,j", "move(1)"),
        Binding("pageup", "move(-10)"),
        Binding("pagedown", "move(10)"),
        Binding("home,g", f"move(-{_KEPT_EXCHANGES})"),
        Binding("end,G,escape", f"move({_KEPT_EXCHANGES})"),
        Binding("enter", "open"),
        Binding("w", "why"),
        Binding("f", "toggle_faults_only"),
    ]
    KEY_HINTS = [("↑↓", "select"), ("Enter", "open"), ("w", "why"), ("f", "only faults"), ("q", "quit")]
    heading = "Tap"

    def __init__(self, session: Session, tap: Tap, finished: Queue[ExchangeSummary]) -> None:
        super().__init__(session)
        self._tap = tap
        self._finished = finished
        self._exchanges: deque[ExchangeSummary] = deque(maxlen=_KEPT_EXCHANGES)
        self._selected: ExchangeSummary | None = None  # None follows the newest
        self._faults_only = False
        self._under_way = 0  # exchanges that have not finished

    def on_mount(self) -> None:
        self.set_interval(_POLL_SECONDS, self._poll)

    def _poll(self) -> None:
        """Take in the exchanges that have finished, and redraw if anything has changed."""
        arrived = self._finished.qsize()
        for _ in range(arrived):
            self._exchanges.append(self._finished.get())
        under_way = self._tap.proxy.open
        if arrived or under_way != self._under_way:
            self._under_way = under_way
            self.redraw()

    def _listed(self) -> list[ExchangeSummary]:
        if self._faults_only:
            return [exchange for exchange in self._exchanges if _has_fault(exchange)]
        return list(self._exchanges)

    def _selected_index(self, listed: list[ExchangeSummary]) -> int:
        """Where the selected exchange is in the list. If it is not there, the newest counts as selected."""
        for index, exchange in enumerate(listed):
            if exchange is self._selected:
                return index
        return len(listed) - 1

    def _selected_exchange(self) -> ExchangeSummary | None:
        listed = self._listed()
        return listed[self._selected_index(listed)] if listed else None

    def subheading(self) -> Line:
        state = ""
        if self._under_way:
            state += f"  ● {self._under_way} under way"
        if self._faults_only:
            state += "  only faults"
        return line(self._tap.url, (f" → {self._tap.proxy.root}", self.colours.muted), (state, self.colours.accent))

    def body(self) -> ComposeResult:
        yield Drawing(self.session, self._table_rows, classes="table")
        yield Drawing(self.session, self._detail_rows, classes="detail")

    def _table_rows(self, width: int) -> Sequence[Line]:
        """The columns' names, and as many exchanges as fit around the selected one."""
        colours = self.colours
        listed = self._listed()
        if not listed:
            return self._empty_table(width)
        widths = _column_widths(width)
        names = [(name, colours.muted) for name in (*_COLUMN_WIDTHS, _LAST_COLUMN)]
        rows = [_MARGIN + table_row(widths, *names)]
        selected_index = self._selected_index(listed)
        row_count = max(1, self.query_one(".table").size.height - 1)
        for index in window_around(selected_index, row_count, len(listed)):
            row = _MARGIN + table_row(widths, *self._columns(listed[index]))
            rows.append(styled(row, colours.highlight) if index == selected_index else row)
        return rows

    def _empty_table(self, width: int) -> list[Line]:
        if self._exchanges:
            text = "No exchange has a fault."
        else:
            text = f"Point your client at {self._tap.url} and work as usual."
        return [BLANK, *prefixed(_MARGIN, wrap(width - 4, (text, self.colours.muted)))]

    def _columns(self, exchange: ExchangeSummary) -> list[Fragment]:
        """An exchange's value for each column."""
        colours = self.colours
        rate = exchange.tokens_per_second
        return [
            (exchange.time[_TIME_OF_DAY], colours.muted),
            exchange.model or ABSENT,
            duration(exchange.ttft_ms),
            figure(rate, "{:.1f}" if (rate or 0) < 1000 else "{:.0f}"),
            figure(exchange.usage.get("prompt_tokens")),
            self._cached_column(exchange),
            figure(exchange.usage.get("completion_tokens")),
            (exchange.outcome, colours.bad if _has_fault(exchange) else colours.muted),
            exchange.prompt,
        ]

    def _cached_column(self, exchange: ExchangeSummary) -> Fragment:
        """The count of cached tokens. A miss of the cache colours it, and marks it if there is room."""
        text = figure(exchange.usage.get("cached_tokens"))
        if not exchange.cache_miss:
            return text
        if len(text + _CACHE_MISS_MARK) <= _COLUMN_WIDTHS["cached"]:
            text += _CACHE_MISS_MARK
        return text, self.colours.warn

    def _detail_rows(self, width: int) -> Sequence[Line]:
        """The selected exchange's path, model and trace, and then its findings, error and notices."""
        colours = self.colours
        exchange = self._selected_exchange()
        if not exchange:
            return []
        trace_name = Path(exchange.trace or "").stem
        title = line((f"{exchange.path}  {exchange.model or ''}  {trace_name}", colours.muted))
        rows = [divider(width, colours), title]
        for finding in exchange.findings:
            rows += wrap(width, (f"▲ {finding['message']}", colours.bad))
        if exchange.error:
            rows += wrap(width, (f"✗ {sentence(exchange.error)}", colours.bad))
        for notice in exchange.notices:
            rows += wrap(width, (f"· {notice}", colours.muted))
        return rows

    def action_move(self, step: int) -> None:
        """Select another exchange. On reaching the newest, follow it."""
        listed = self._listed()
        index = self._selected_index(listed) + step
        if listed and index < len(listed) - 1:
            self._selected = listed[max(0, index)]
        else:
            self._selected = None
        self.redraw()

    def action_toggle_faults_only(self) -> None:
        self._faults_only = not self._faults_only
        self.redraw()

    def action_open(self) -> None:
        self._open_selected_in(ExchangePage)

    def action_why(self) -> None:
        self._open_selected_in(WhyPage)

    def _open_selected_in(self, page_type: Callable[[Session, Recording], Page[None]]) -> None:
        """Load the selected exchange's trace, if it has one, and open a page on it."""
        exchange = self._selected_exchange()
        if not exchange or not exchange.trace:
            return
        try:
            recording = traces.load(Path(exchange.trace))
        except InputError as error:
            self.notify(sentence(error), severity="warning", markup=False)
            return
        self.app.push_screen(page_type(self.session, recording))


def _has_fault(exchange: ExchangeSummary) -> bool:
    return bool(exchange.findings or exchange.error)


def _column_widths(table_width: int) -> list[int]:
    """The width of every column. A narrow table has none for the model."""
    widths = dict(_COLUMN_WIDTHS)
    if table_width < _MODEL_COLUMN_FROM_WIDTH:
        widths["model"] = 0
    taken = sum(width + 1 for width in widths.values() if width)
    last_width = max(1, table_width - taken - 3)  # less the margin, and the space after it
    return [*widths.values(), last_width]
