"""The live figures beside the transcript: the KV cache, speed, the worker's process, offload and sampling."""

from bisect import bisect_right
from collections.abc import Iterator
from itertools import pairwise

from tokenglass.configs import SPECS, Settings, size
from tokenglass.engine import Reply
from tokenglass.engine.events import Loaded, Memory, Token
from tokenglass.tui.formatting import ABSENT, duration, figure, sparkline
from tokenglass.tui.lines import BLANK, Fragment, Line, bar, line, prefixed, section_title, spread, wrap
from tokenglass.tui.process_meter import ProcessMeter, ProcessUse
from tokenglass.tui.ranges import clamp
from tokenglass.tui.session import Session
from tokenglass.tui.setting_values import format_value
from tokenglass.tui.turn_figures import turn_figures
from tokenglass.tui.widgets.canvas import Canvas
from tokenglass.tui.widgets.sampling import KNOBS

_MEASURE_EVERY_SECONDS = 1
_GAPS_FROM_HEIGHT = 28  # a blank row above each panel
_DETAILS_FROM_HEIGHT = 38  # a row for each figure of the process, of a device's memory, and of sampling
_MARGIN = 2  # cells on each side

_IN_THE_SAMPLING_BAR = [knob.setting for knob in KNOBS]
_TURN_LABEL_WIDTH = 12
_MAX_SAMPLER_VALUE = 16  # characters
_MIN_SLICE_MS = 200  # the time that one block of the sparkline stands for


class Panels(Canvas):
    """A column of panels, which shows more as the window gets taller, and scrolls with the mouse wheel."""

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._meter = ProcessMeter()
        self._use = ProcessUse()
        self._slow_rows: list[list[Line]] | None = (
            None  # of the panels below the cache's, while only counts are redrawn
        )
        self._keeps_slow_rows = False
        self._device_memory: dict[str, tuple[int, int]] = {}  # free and total bytes
        self._rows_scrolled = 0
        # `draw` sets these for the panels.
        self._row_width = 0
        self._detailed = False
        self._absent = ABSENT

    def on_mount(self) -> None:
        self.set_interval(_MEASURE_EVERY_SECONDS, self._measure)

    async def _measure(self) -> None:
        """Read what no event tells: the worker's CPU and memory, and while it is idle, the devices' free memory."""
        runner = self.session.runner
        if not (self.display and self.screen.is_current and runner.backend):
            return
        self._use = self._meter.read(runner.backend.pid, runner.loaded.threads if runner.loaded else None)
        self.redraw()
        if not runner.busy and runner.loaded and runner.loaded.offload and runner.loaded.offload.layers:
            self._device_memory = await runner.ask(lambda engine: engine.device_memory()) or {}

    def redraw_counts(self) -> None:
        """Redraw only the cache's panel. A repaint takes time from the decoder, and the others can wait a second."""
        self._keeps_slow_rows = True
        self.redraw()
        self._keeps_slow_rows = False

    def on_mouse_scroll_up(self) -> None:
        self._rows_scrolled -= 1
        self.redraw()

    def on_mouse_scroll_down(self) -> None:
        self._rows_scrolled += 1
        self.redraw()

    def draw(self, width: int, height: int) -> list[Line]:
        """All the panels, for the loaded model and its latest reply."""
        loaded = self.session.runner.loaded or Loaded(name="", source="")
        reply = self.session.recording or Reply()
        if reply.loaded and (reply.loaded.source, reply.loaded.name) != (loaded.source, loaded.name):
            reply = Reply()  # it was another model's
        self._row_width = width - 2 * _MARGIN
        self._detailed = height >= _DETAILS_FROM_HEIGHT
        self._absent = "unavailable" if loaded.remote else ABSENT

        if self._slow_rows is None or not self._keeps_slow_rows:
            slow_panels = [
                self._speed_panel(reply, loaded),
                self._process_panel(loaded),
                self._offload_panel(loaded),
                self._sampling_panel(reply),
                self._turns_panel(),
            ]
            self._slow_rows = [list(panel) for panel in slow_panels]
        panels = [list(self._cache_panel(reply, loaded)), *filter(None, self._slow_rows)]
        rows: list[Line] = []
        for panel in panels:
            if height >= _GAPS_FROM_HEIGHT:
                rows.append(BLANK)
            rows += panel
        self._rows_scrolled = clamp(self._rows_scrolled, 0, len(rows) - height)
        return prefixed(line(" " * _MARGIN), rows[self._rows_scrolled :])

    def _panel_title(self, title: str, note: str = "") -> Line:
        return section_title(title, self._row_width, self.colours, note)

    def _row(self, label: str, value: str, legend: Line = BLANK) -> Line:
        """A label on the left and its figure on the right. `legend` shows which part of a bar the row is about."""
        muted = self.colours.muted
        shown_value: Fragment = (self._absent, muted) if value == ABSENT else value
        return spread(legend + line((label, muted)), line(shown_value), self._row_width)

    def _cache_panel(self, reply: Reply, loaded: Loaded) -> Iterator[Line]:
        """How much of the context is used, how much of that was reused, and what the cache takes in memory."""
        colours = self.colours
        capacity = loaded.context
        used, reused, outdated = self.session.cache_use
        fullness = ""
        remaining = None
        if capacity and used is not None:
            fullness = f"{used / capacity:.0%}"
            remaining = capacity - used

        yield self._panel_title("KV cache", "at the last reply" if outdated else fullness)
        used_text = figure(used)
        if capacity:
            yield self._cache_bar(used or 0, reused or 0, capacity)
            used_text += f" of {capacity:,}"
        yield self._row("used", used_text, legend=line(("━ ", colours.accent)))
        yield self._row("reused", figure(reused), legend=line(("━ ", colours.user)))
        if used is not None and reply.image_tokens:
            image_share = f" ({min(1, reply.image_tokens / used):.0%})" if used else ""
            yield self._row("  images", f"{reply.image_tokens:,}{image_share}")
        yield self._row("remaining", figure(remaining), legend=line(("─ ", colours.faint)))
        if loaded.can_grow:
            yield self._row("can grow to", figure(loaded.context_limit))
        yield self._row("allocated", size(loaded.kv_bytes) if loaded.kv_bytes else ABSENT)

    def _cache_bar(self, used: int, reused: int, capacity: int) -> Line:
        colours = self.colours
        reused = min(reused, used)
        new = used - reused
        return bar(self._row_width, colours, (reused / capacity, colours.user), (new / capacity, colours.accent))

    def _speed_panel(self, reply: Reply, loaded: Loaded) -> Iterator[Line]:
        """The time to the first token and the rates. For a local model, also the rate over time, and the drafts."""
        yield self._panel_title("Speed")
        yield self._row("first token", duration(reply.ttft_ms))
        if reply.image_ms:
            yield self._row("  images", duration(reply.image_ms))
            yield self._row("    encoding", duration(reply.encode_ms) if reply.encode_ms else "reused")
        prefilled_tokens = (reply.prompt_tokens or 0) - (reply.cached_tokens or 0)
        prefill_rate = reply.prefill_per_second if prefilled_tokens > 1 else None
        yield self._row("prefill", figure(prefill_rate, "{:,.0f} tok/s"))
        yield self._row("decode", figure(reply.tokens_per_second, "{:.1f} tok/s"))
        if not loaded.remote:
            counts = _tokens_per_slice(reply.tokens, max_slices=self._row_width)
            unused = "·" * (self._row_width - len(counts))
            yield line((sparkline(counts), self.colours.accent), (unused, self.colours.faint))
            yield self._row("draft accepted", self._draft_acceptance(reply))

    def _draft_acceptance(self, reply: Reply) -> str:
        """How many of the drafted tokens were accepted. Until the reply is done, they are counted from its events."""
        if reply.done:
            drafted = reply.done.drafted
            accepted = reply.done.accepted
        else:
            # A draft's batch starts with one token that was sampled.
            drafted = sum([len(batch.tokens) - 1 for batch in reply.batches if batch.phase == "draft"])
            accepted = len([token for token in reply.tokens if token.drafted])
        if drafted:
            return f"{accepted}/{drafted} {accepted / drafted:.0%}"
        return "off" if self.session.settings.draft == "off" else ABSENT

    def _turns_panel(self) -> Iterator[Line]:
        """A block for each of the latest replies, once there are some to compare and there is room."""
        figures = turn_figures(self.session.conversation.path)[_TURN_LABEL_WIDTH - self._row_width :]
        if len(figures) < 2 or not self._detailed:
            return
        yield self._panel_title("Over time", "F8")
        first_tokens, speeds, used, _ = zip(*figures, strict=True)
        for label, values in {"first token": first_tokens, "speed": speeds, "cache": used}.items():
            yield line((label.ljust(_TURN_LABEL_WIDTH), self.colours.muted), (sparkline(values), self.colours.accent))

    def _process_panel(self, loaded: Loaded) -> Iterator[Line]:
        """The worker's CPU and memory, which go into the title when rows are scarce."""
        cpu = figure(self._use.cpu_percent, "{:.0f}%")
        memory = size(self._use.resident_bytes) if self._use.resident_bytes else ABSENT
        if not self._detailed:
            summary = f"CPU {cpu} {memory}" if self._use.resident_bytes else self._absent
            yield self._panel_title("Process", summary)
            if self._use.is_crowded:
                yield self._other_load_row()
            return
        yield self._panel_title("Process")
        yield self._row("CPU", cpu)
        yield self._other_load_row()
        yield self._row("memory", memory)
        yield self._row("threads", figure(loaded.threads))

    def _other_load_row(self) -> Line:
        """Like the worker's own, where 100% is one CPU."""
        load = ABSENT if self._use.other_load is None else f"{self._use.other_load:.0%}"
        if self._use.is_crowded:
            return spread(line(("other programs", self.colours.warn)), line((load, self.colours.warn)), self._row_width)
        return self._row("other programs", load)

    def _offload_panel(self, loaded: Loaded) -> Iterator[Line]:
        """The layers that were asked for and offloaded, and what lies on each device."""
        offload = loaded.offload
        if not offload:
            yield self._panel_title("Offload", self._absent)
            return
        yield self._panel_title("Offload", f"-ngl {offload.requested}")
        yield self._row("layers offloaded", f"{offload.layers} of {offload.total}")
        layers_by_device = offload.spans()
        for memory in loaded.memory:
            yield from self._device_rows(memory, layers_by_device.get(memory.device))
        if offload.note and self._detailed:
            yield from wrap(self._row_width, (offload.note, self.colours.warn))

    def _device_rows(self, memory: Memory, layers: str | None) -> Iterator[Line]:
        """A device with its layers and the memory that they take, and how much it has free if that is known."""
        device = line(memory.device, (f" {layers}" if layers else "", self.colours.muted))
        yield spread(device, line(size(memory.total)), self._row_width)
        if self._detailed:
            yield self._row("  weights", size(memory.weights))
            yield self._row("  cache", size(memory.cache))
            yield self._row("  compute", size(memory.compute))
        if memory.device in self._device_memory:
            free, total = self._device_memory[memory.device]
            yield self._row("  free", f"{size(free)} of {size(total)}")

    def _sampling_panel(self, reply: Reply) -> Iterator[Line]:
        """The settings that the sampling bar lacks: a row for each, or all run together when rows are scarce."""
        values = self._sampling_values(self.session.effective_settings(), reply)
        in_reply = self.session.live_settings
        is_pending = in_reply is not None and self._sampling_values(in_reply, reply) != values
        yield self._panel_title("Sampling", "pending" if is_pending else "F4")
        if self._detailed:
            for name, value in values.items():
                yield self._row(name, value[:_MAX_SAMPLER_VALUE])
            return
        fragments: list[Fragment] = []
        for name, value in values.items():
            fragments.append((f"{name}=", self.colours.muted))
            fragments.append(f"{value} ")
        yield from wrap(self._row_width, *fragments)

    def _sampling_values(self, settings: Settings, reply: Reply) -> dict[str, str]:
        """Min-p, any other that is not at its default, and the seed: as set, or else as last drawn."""
        values = {}
        for name, value in settings.values("Sampling").items():
            if name == "min_p" or (value != SPECS[name].default and name not in _IN_THE_SAMPLING_BAR):
                values[name] = format_value(value) if isinstance(value, tuple) else str(value)
        if "seed" not in values:
            last_seed = reply.prompt.seed if reply.prompt else None
            values["seed"] = "random" if last_seed is None else str(last_seed)
        return values


def _tokens_per_slice(tokens: list[Token], max_slices: int) -> list[int]:
    """How many tokens came in each whole slice of time, for the sparkline.

    Drafted tokens come in bursts, so the gaps between single tokens would show only spikes.
    """
    if not tokens:
        return []
    start_ms = tokens[0].time
    span_ms = tokens[-1].time - start_ms
    slice_ms = max(_MIN_SLICE_MS, span_ms / max_slices)
    slice_count = int(span_ms / slice_ms + 1e-6)  # rounding must not lose the last slice
    edges = [start_ms + index * slice_ms for index in range(slice_count + 1)]
    totals = [bisect_right(tokens, edge, key=lambda token: token.time) for edge in edges]
    return [later - earlier for earlier, later in pairwise(totals)]
