"""The tap's exchanges, as they finish."""

from collections import deque
from collections.abc import Sequence
from pathlib import Path
from queue import Queue

from textual.app import ComposeResult
from textual.binding import Binding

from tokenglass.diagnostics import traces
from tokenglass.diagnostics.tap.summary import ExchangeSummary
from tokenglass.diagnostics.tap.tap import Tap
from tokenglass.engine import InputError
from tokenglass.tui.lines import ABSENT, Line, Part, duration, figure, fit, line, styled, wrap
from tokenglass.tui.screens.exchange import ExchangeView
from tokenglass.tui.screens.page import Drawing, Page
from tokenglass.tui.screens.why import Why
from tokenglass.tui.session import Session, sentence

_KEPT = 5000  # rows; the traces of older ones stay
_HEADS = ("time", "model", "first", "tok/s", "prompt", "cached", "reply", "result", "last message")


class Exchanges(Page[None]):
    BINDINGS = [
        *(
            Binding(keys, f"move({step})")
            for keys, step in {"up,k": -1, "down,j": 1, "pageup": -10, "pagedown": 10}.items()
        ),
        *(Binding(keys, f"move({step})") for keys, step in {"home,g": -_KEPT, "end,G,escape": _KEPT}.items()),
        Binding("enter", "open(False)"),
        Binding("w", "open(True)"),
        Binding("f", "filter"),
    ]
    KEYS = ("↑↓", "select"), ("Enter", "open"), ("w", "why"), ("f", "only faults"), ("q", "quit")
    heading = "Tap"

    def __init__(self, session: Session, tap: Tap, finished: Queue[ExchangeSummary]) -> None:
        super().__init__(session)
        self._tap, self._finished = tap, finished
        self._all: deque[ExchangeSummary] = deque(maxlen=_KEPT)
        self._chosen: ExchangeSummary | None = None  # None follows the newest
        self._faults, self._open = False, 0

    def on_mount(self) -> None:
        self.set_interval(0.2, self._gather)

    def _gather(self) -> None:
        new = [self._finished.get() for _ in range(self._finished.qsize())]
        self._all += new
        if new or self._open != self._tap.proxy.open:
            self._open = self._tap.proxy.open
            self.redraw()

    def _listed(self) -> tuple[list[ExchangeSummary], int]:
        rows = [each for each in self._all if not self._faults or each.findings or each.error]
        return rows, next((at for at, each in enumerate(rows) if each is self._chosen), len(rows) - 1)

    def subheading(self) -> Line:
        ink, state = self.ink, f"  ● {self._open} under way" * bool(self._open) + "  only faults" * self._faults
        return line(self._tap.url, (f" → {self._tap.proxy.root}", ink.muted), (state, ink.accent))

    def body(self) -> ComposeResult:
        yield Drawing(self.session, self._table, "table")
        yield Drawing(self.session, self._detail, "detail")

    def _row(self, width: int, *parts: Part) -> Line:
        widths = [8, 20 * (width >= 120), 7, 5, 6, 6, 5, 17]
        widths.append(max(1, width - sum(size + 1 for size in widths if size) - 3))
        cells = (fit(line(part), size) + line(" ") for part, size in zip(parts, widths, strict=True) if size)
        return line("  ") + tuple(segment for cell in cells for segment in cell)

    def _table(self, width: int) -> Sequence[Line]:
        ink, (listed, chosen) = self.ink, self._listed()
        if not listed:
            text = (
                "No exchange has a fault." if self._all else f"Point your client at {self._tap.url} and work as usual."
            )
            return [(), *(line("  ") + row for row in wrap(width - 4, (text, ink.muted)))]
        room = max(1, self.query_one(".table").size.height - 1)
        top = max(0, min(chosen - room // 2, len(listed) - room))
        rows = [self._row(width, *((head, ink.muted) for head in _HEADS))]
        for at, each in enumerate(listed[top : top + room], top):
            prompt, cached, reply = (
                figure(each.usage.get(f"{name}_tokens")) for name in ("prompt", "cached", "completion")
            )
            row = self._row(
                width,
                (each.time[11:19], ink.muted),
                each.model or ABSENT,
                duration(each.ttft_ms),
                figure(each.tokens_per_second, "{:.1f}" if (each.tokens_per_second or 0) < 1000 else "{:.0f}"),
                prompt,
                (cached + " ≠" * bool(each.cache_miss and len(cached) < 5), ink.warn) if each.cache_miss else cached,
                reply,
                (each.outcome, ink.bad if each.findings or each.error else ink.muted),
                each.prompt,
            )
            rows.append(styled(row, ink.chip) if at == chosen else row)
        return rows

    def _detail(self, width: int) -> Sequence[Line]:
        ink, (listed, chosen) = self.ink, self._listed()
        if not listed:
            return []
        each = listed[chosen]
        said = [(f"▲ {finding['message']}", ink.bad) for finding in each.findings]
        said += [(f"✗ {sentence(each.error)}", ink.bad)] if each.error else []
        said += [(f"· {notice}", ink.muted) for notice in each.notices]
        title = line((f"{each.path}  {each.model or ''}  {Path(each.trace or '').stem}", ink.muted))
        return [line(("─" * width, ink.faint)), title, *(row for part in said for row in wrap(width, part))]

    def action_move(self, step: int) -> None:
        listed, chosen = self._listed()
        self._chosen = listed[max(0, chosen + step)] if listed and chosen + step < len(listed) - 1 else None
        self.redraw()

    def action_filter(self) -> None:
        self._faults = not self._faults
        self.redraw()

    def action_open(self, why: bool) -> None:
        listed, chosen = self._listed()
        try:
            if listed and (trace := listed[chosen].trace):
                recording = traces.load(Path(trace))
                self.app.push_screen(Why(self.session, recording) if why else ExchangeView(self.session, recording))
        except InputError as error:
            self.notify(sentence(error), severity="warning", markup=False)
