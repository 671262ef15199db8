"""Which of the tap's exchanges are listed, in which order, and which is selected."""

from collections import deque
from typing import NamedTuple

from tokenglass.diagnostics.tap.summary import ExchangeSummary
from tokenglass.diagnostics.tap.totals import Totals
from tokenglass.diagnostics.tap.under_way import UnderWay
from tokenglass.tui.ranges import clamp

KEPT_EXCHANGES = 5000  # older ones leave the list, but their traces stay


class Row(NamedTuple):
    summary: ExchangeSummary
    age_ms: float | None = None  # of one that is under way
    text: str = ""  # the end of what that has written so far

    @property
    def is_under_way(self) -> bool:
        return self.age_ms is not None


class ExchangeList:
    """The rows by conversation. The one that was last active comes last."""

    def __init__(self) -> None:
        self.totals = Totals()
        self.query = ""
        self.faults_only = False
        self.groups: list[list[Row]] = []
        self._finished: deque[Row] = deque(maxlen=KEPT_EXCHANGES)
        self._matching: deque[Row] = deque(maxlen=KEPT_EXCHANGES)  # those of them that pass the filters
        self._under_way: list[Row] = []
        self._selected_number: int | None = None  # None follows the last row

    @property
    def is_empty(self) -> bool:
        return not self._finished and not self._under_way

    @property
    def is_filtered(self) -> bool:
        return bool(self.query) or self.faults_only

    def update(self, finished: list[ExchangeSummary], under_way: list[UnderWay]) -> bool:
        """Take in what has finished since the last time, and what is under way now. Returns whether to redraw."""
        if not (finished or under_way or self._under_way):
            return False
        for summary in finished:
            self.totals.add(summary)
            self._finished.append(Row(summary))
            if self._matches(self._finished[-1]):
                self._matching.append(self._finished[-1])
        numbers = {summary.number for summary in finished}
        self._under_way = [
            Row(exchange.summary, exchange.age_ms, exchange.text())
            for exchange in under_way
            if exchange.capture.number not in numbers
        ]
        self._group()
        return True

    def filter(self, query: str, *, faults_only: bool) -> None:
        self.query = query
        self.faults_only = faults_only
        self._matching.clear()
        self._matching.extend(filter(self._matches, self._finished))
        self._group()

    def _matches(self, row: Row) -> bool:
        summary = row.summary
        if self.faults_only and not summary.has_fault:
            return False
        if not self.query:
            return True
        texts = [summary.searchable, row.text, summary.model, summary.path, summary.outcome, summary.error]
        texts += [finding["message"] for finding in summary.findings]
        searched = "\n".join(filter(None, texts)).casefold()
        return all(word in searched for word in self.query.casefold().split())

    def _group(self) -> None:
        rows = sorted([*self._matching, *filter(self._matches, self._under_way)], key=lambda row: row.summary.number)
        groups: dict[object, list[Row]] = {}
        for row in rows:
            summary = row.summary
            key = summary.conversation or (summary.number if row.is_under_way else (summary.path, summary.model))
            groups.setdefault(key, []).append(row)
        self.groups = sorted(groups.values(), key=lambda group: group[-1].summary.number)

    @property
    def _rows(self) -> list[Row]:
        return [row for group in self.groups for row in group]

    @property
    def selected(self) -> Row | None:
        """If the selected row is not listed, the last one stands in for it."""
        rows = self._rows
        last = rows[-1] if rows else None
        return next((row for row in rows if row.summary.number == self._selected_number), last)

    def move(self, step: int) -> None:
        """Select another row. On reaching the last, follow whichever is last."""
        rows = self._rows
        selected = self.selected
        position = next((index for index, row in enumerate(rows) if row is selected), 0)
        position = clamp(position + step, 0, len(rows) - 1)
        self._selected_number = rows[position].summary.number if position < len(rows) - 1 else None
