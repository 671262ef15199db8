"""The live figures beside the transcript."""

from bisect import bisect_right
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from typing import TYPE_CHECKING

from tokenglass.configs import SPECS, size
from tokenglass.engine import Reply
from tokenglass.engine.events import Loaded, Token
from tokenglass.tui.lines import ABSENT, Line, bar, duration, figure, line, rule, sparkline, spread, wrap
from tokenglass.tui.session import Session
from tokenglass.tui.values import spelt
from tokenglass.tui.widgets.canvas import Canvas

if TYPE_CHECKING:
    import psutil

_ALWAYS = ("temperature", "top_k", "top_p", "min_p", "repeat_penalty")
_SLICE_MS = 200
_SHORT = {"temperature": "temp", "repeat_penalty": "repeat"}


def _rates(tokens: list[Token], most: int) -> list[int]:
    """Tokens in equal slices of time. Drafted tokens come in bursts, so their own gaps would show only spikes."""
    span = tokens[-1].time - tokens[0].time if tokens else 0
    step = max(_SLICE_MS, span / most)
    edges = [tokens[0].time + at * step for at in range(int(span / step + 1e-6) + 1)] if tokens else []
    counts = [bisect_right(tokens, edge, key=lambda token: token.time) for edge in edges]
    return [later - earlier for earlier, later in pairwise(counts)]


class Panels(Canvas):
    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._process: psutil.Process | None = None
        self._usage: tuple[float | None, int | None] = None, None  # the worker's CPU percent and resident bytes
        self._devices: dict[str, tuple[int, int]] = {}
        self._width, self._roomy, self._scrolled = 0, False, 0

    def on_mount(self) -> None:
        self.set_interval(1, self.measure)

    async def measure(self) -> None:
        runner = self.session.runner
        if not (self.display and self.screen.is_current and runner.backend):
            return
        import psutil

        self._usage = None, None
        if pid := runner.engine and runner.engine.pid:
            with suppress(psutil.Error):
                known = self._process is not None and self._process.pid == pid
                process = self._process = self._process if self._process and known else psutil.Process(pid)
                share = process.cpu_percent()  # the first call only starts the clock
                self._usage = share if known else None, process.memory_info().rss
        if not runner.jobs:
            self.redraw()
            if runner.loaded and runner.loaded.offload and runner.loaded.offload.layers:
                self._devices = await runner.ask(lambda engine: engine.device_memory()) or {}

    def draw(self, width: int, height: int) -> list[Line]:
        self._width, self._roomy = width - 4, height >= 38
        reply, loaded = self.session.recording or Reply(), self.session.runner.loaded or Loaded("", "")
        if reply.loaded and (reply.loaded.source, reply.loaded.name) != (loaded.source, loaded.name):
            reply = Reply()  # another model's
        self._absent = "unavailable" if loaded.remote else ABSENT
        rows: list[Line] = []
        for panel in (self._cache, self._speed, self._engine, self._offload, self._sampling):
            rows += [*[()] * (height >= 28), *panel(reply, loaded)]
        self._scrolled = max(0, min(self._scrolled, len(rows) - height))
        margin = line("  ")
        return [margin + row for row in rows[self._scrolled :]]

    def on_mouse_scroll_up(self) -> None:
        self._scrolled -= 1
        self.redraw()

    def on_mouse_scroll_down(self) -> None:
        self._scrolled += 1
        self.redraw()

    def _title(self, title: str, note: str = "") -> Line:
        return rule(title, self._width, self.ink, note)

    def _row(self, label: str, value: str, key: Line = ()) -> Line:
        shown = (self._absent, self.ink.muted) if value == ABSENT else value
        return spread(key + line((label, self.ink.muted)), line(shown), self._width)

    def _cache(self, reply: Reply, loaded: Loaded) -> Iterator[Line]:
        ink, capacity = self.ink, loaded.context
        used, reused = self.session.cache_use
        yield self._title("KV cache", f"{used / capacity:.0%}" if capacity and used is not None else "")
        if capacity:
            old = min(reused or 0, used or 0)
            yield bar(self._width, ink, (old / capacity, ink.user), (((used or 0) - old) / capacity, ink.accent))
        yield self._row("used", figure(used) + (f" of {capacity:,}" if capacity else ""), line(("━ ", ink.accent)))
        yield self._row("reused", figure(reused), line(("━ ", ink.user)))
        if used is not None and reply.image_tokens:
            yield self._row(
                "  images", f"{reply.image_tokens:,}" + (f" ({min(1, reply.image_tokens / used):.0%})" if used else "")
            )
        free = capacity - used if capacity and used is not None else None
        yield self._row("remaining", figure(free), line(("─ ", ink.faint)))
        if loaded.can_grow:
            yield self._row("can grow to", figure(loaded.context_limit))
        yield self._row("allocated", size(loaded.kv_bytes) if loaded.kv_bytes else ABSENT)

    def _speed(self, reply: Reply, loaded: Loaded) -> Iterator[Line]:
        read = (reply.prompt_tokens or 0) - (reply.cached_tokens or 0)
        yield self._title("Speed")
        yield self._row("first token", duration(reply.ttft_ms))
        if reply.image_ms:
            yield self._row("  images", duration(reply.image_ms))
            yield self._row("    encoding", duration(reply.encode_ms) if reply.encode_ms else "reused")
        yield self._row("prefill", figure(reply.prefill_per_second if read > 1 else None, "{:,.0f} tok/s"))
        yield self._row("decode", figure(reply.tokens_per_second, "{:.1f} tok/s"))
        if not loaded.remote:
            rates = _rates(reply.tokens, self._width)
            yield line((sparkline(rates), self.ink.accent), ("·" * (self._width - len(rates)), self.ink.faint))
            yield self._row("draft accepted", self._drafts(reply))

    def _drafts(self, reply: Reply) -> str:
        if reply.done:
            drafted, accepted = reply.done.drafted, reply.done.accepted
        else:
            drafted = sum([len(batch.tokens) - 1 for batch in reply.batches if batch.phase == "draft"])
            accepted = sum([token.drafted for token in reply.tokens])
        if drafted:
            return f"{accepted}/{drafted} {accepted / drafted:.0%}"
        return "off" if self.session.settings.draft == "off" else ABSENT

    def _engine(self, reply: Reply, loaded: Loaded) -> Iterator[Line]:
        share, resident = self._usage
        cpu, memory = figure(share, "{:.0f}%"), size(resident) if resident else ABSENT
        if not self._roomy:
            yield self._title("Process", self._absent if memory == ABSENT else f"CPU {cpu} {memory}")
            return
        yield self._title("Process")
        yield self._row("CPU", cpu)
        yield self._row("memory", memory)
        yield self._row("threads", figure(loaded.threads))

    def _offload(self, reply: Reply, loaded: Loaded) -> Iterator[Line]:
        ink, offload = self.ink, loaded.offload
        yield self._title("Offload", f"-ngl {offload.requested}" if offload else self._absent)
        if not offload:
            return
        yield self._row("layers offloaded", f"{offload.layers} of {offload.total}")
        spans = offload.spans()
        for memory in loaded.memory:
            layers = f" {spans[memory.device]}" if memory.device in spans else ""
            yield spread(line(memory.device, (layers, ink.muted)), line(size(memory.total)), self._width)
            if self._roomy:
                for part in ("weights", "cache", "compute"):
                    yield self._row(f"  {part}", size(getattr(memory, part)))
            if memory.device in self._devices:
                yield self._row("  free", "{} of {}".format(*map(size, self._devices[memory.device])))
        if offload.note and self._roomy:
            yield from wrap(self._width, (offload.note, ink.warn))

    def _sampling(self, reply: Reply, loaded: Loaded) -> Iterator[Line]:
        yield self._title("Sampling", "F4")
        values = self.session.advised().values("Sampling")
        shown: dict[str, object] = {
            name: spelt(value) if isinstance(value, tuple) else value
            for name, value in values.items()
            if name in _ALWAYS or value != SPECS[name].default
        }
        shown.setdefault("seed", reply.prompt.seed if reply.prompt and reply.prompt.seed is not None else "random")
        if self._roomy:
            yield from (self._row(name, str(value)[:16]) for name, value in shown.items())
        else:
            pairs = (((f"{_SHORT.get(name, name)}=", self.ink.muted), f"{value} ") for name, value in shown.items())
            yield from wrap(self._width, *(part for pair in pairs for part in pair))
