"""The token inspector. It ends with the token and the alternative to branch from, if one was picked."""

from collections.abc import Iterator
from itertools import zip_longest

from textual.app import ComposeResult

from tokenglass.engine.conversations.entry import Entry
from tokenglass.engine.events import Alternative, Token
from tokenglass.tui.lines import (
    ABSENT,
    Line,
    Part,
    bar,
    counted,
    figure,
    fit,
    hex_bytes,
    line,
    probability,
    quoted,
    rule,
    styled,
)
from tokenglass.tui.screens.page import Drawing, Page
from tokenglass.tui.session import Session
from tokenglass.tui.widgets.token_map import TokenMap

_FACTS = 24  # columns
_CUTS = ("top_n_sigma", "top_k", "typical", "top_p", "min_p", "xtc")


def _percent(chance: float | None) -> str:
    return "<0.1%" if chance and chance < 0.001 else figure(chance, "{:.1%}")


class Inspector(Page[tuple[int, Alternative]]):
    BINDINGS = [("tab", "mark(1)"), ("shift+tab", "mark(-1)"), ("enter", "branch"), ("ctrl+t,t", "close")]
    BINDINGS += [("L", "lens")]
    BINDINGS += [(str(rank % 10), f"rank({rank - 1})") for rank in range(1, 11)]
    KEYS = (
        ("←→↑↓", "move"),
        ("n", "unsure"),
        ("Tab 1-0", "alternative"),
        ("Enter", "branch"),
        ("L", "lens"),
        ("Esc", "back"),
    )

    def __init__(self, session: Session, entry: Entry, tokens: list[Token]) -> None:
        super().__init__(session)
        self._entry = entry
        self._tokens, self._starts = tokens, {0, *entry.details.get("starts", [])}
        self._unit = "chunk" if all(token.id is None for token in tokens) else "token"
        self.heading = f"{self._unit.title()}s"
        self._marked: int | None = None
        self.map = TokenMap(tokens, self.ink, self._moved)
        self.detail = Drawing(session, self._detail, "detail")

    def subheading(self) -> Line:
        if all(token.logprob is None for token in self._tokens):
            return line(("probabilities are unavailable", self.ink.muted))
        legend: list[Part] = [("by the model's own probability  ", self.ink.muted)]
        for low, style in self.ink.bands:
            legend += [(f" ≥{low:.0%} " if low else " less ", style), " "]
        return line(*legend)

    def body(self) -> ComposeResult:
        yield self.map
        yield self.detail

    def _moved(self) -> None:
        self._marked = None
        self.detail.redraw()

    @property
    def _token(self) -> Token:
        return self._tokens[self.map.cursor]

    def _detail(self, width: int) -> list[Line]:
        facts = _FACTS + max(0, width - 100) // 3
        pairs = zip_longest(self._facts(facts), self._alternatives(width - facts - 2), fillvalue=())
        return [fit(fit(left, facts), facts + 2) + right for left, right in pairs]

    def _facts(self, width: int) -> Iterator[Line]:
        ink, token, at = self.ink, self._token, self.map.cursor
        yield rule(f"{self._unit.title()} {at + 1:,}", width, ink, f"of {len(self._tokens):,}")
        picked = token.id is not None and token.piece is None
        latency = token.time - (0 if at in self._starts else self._tokens[at - 1].time)
        origin = (
            "picked by you"
            if picked
            else "by the budget"
            if token.forced
            else "drafted"
            if token.drafted
            else "sampled"
        )
        facts = {
            "id": figure(token.id, "{}"),
            "piece": token.piece or ABSENT,
            "bytes": hex_bytes(token.raw) or ABSENT,
            "emitted": quoted(token.text) + " (invalid)" * token.invalid,
            "waiting": hex_bytes(token.pending),
            "held": quoted(token.held),
            "chance": _percent(probability(token.logprob)),
            "entropy": figure(token.entropy, "{:.2f} nats"),
            "grammar": "" if token.masked is None else f"cut {_percent(token.masked)}",
            "allowed": "" if token.allowed is None else counted(token.allowed, "token"),
            "latency": ABSENT if picked else f"{latency:.1f} ms" + " (1st)" * (at in self._starts),
            "origin": origin if token.id is not None else "",
        }
        yield from (line((f"{name:<9}", ink.muted), value) for name, value in facts.items() if value)

    def _alternatives(self, width: int) -> Iterator[Line]:
        ink, token = self.ink, self._token
        yield rule("Alternatives", width, ink)
        if not token.top:
            yield line(("unavailable", ink.muted))
            return
        spare = max(0, width - 52)
        text, meter = min(24, 11 + spare // 3), min(24, spare // 2)
        yield line((f"{'':{text + 4}}{'':{meter}}{'model':>7}{'drawn':>8}  sampler", ink.muted))
        for rank, each in enumerate(token.top):
            chance = probability(each.logprob) or 0
            taken = each.id == token.id if token.id is not None else each.text == token.text
            row = line(("›" if rank == self._marked else " ", ink.accent), (f"{(rank + 1) % 10}", ink.muted))
            row += line(("● " if taken else "  ", ink.accent))
            row += fit(line((quoted(each.text), ink.strong if taken else ink.text)), text)
            row += bar(meter, ink, (chance, ink.muted if each.final == 0 else ink.accent))
            row += line(f"{_percent(chance):>7}")
            row += line((f"{_percent(each.final):>8}  ", ink.text if each.final else ink.muted))
            row += line((_fate(each), ink.warn if each.final else ink.muted))
            yield styled(fit(row, width), ink.chip) if rank == self._marked else row

    def action_rank(self, rank: int) -> None:
        if rank < len(self._token.top):
            self._marked = rank
            self.detail.redraw()

    def action_mark(self, step: int) -> None:
        if self._token.top:
            self.action_rank((min(step, 0) if self._marked is None else self._marked + step) % len(self._token.top))

    def action_lens(self) -> None:
        from tokenglass.tui.screens.lens import Lens

        if self.session.live:
            return self.notify("A reply is being written. The lens needs the engine.")
        self.app.push_screen(Lens(self.session, self._entry, self._tokens, self.map.cursor))

    def action_branch(self) -> None:
        if self._marked is None:
            self.action_mark(1)
        else:
            self.dismiss((self.map.cursor, self._token.top[self._marked]))


def _fate(alternative: Alternative) -> str:
    stages = alternative.fate.split(", ") if alternative.fate else []
    if stages[-1:] == ["banned"]:
        return "banned"
    if stages[:1] == ["grammar"]:
        return "cut by grammar"
    stages = stages[: stages.index("top_n_sigma") + 1] if "top_n_sigma" in stages else stages  # it keeps them, at zero
    cut = [f"cut by {stages.pop()}"] if stages and stages[-1] in _CUTS else []
    return ", ".join(cut + ([f"moved by {' and '.join(stages)}"] if stages else []))
