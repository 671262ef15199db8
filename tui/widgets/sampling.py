"""The row of the four main samplers. With the focus, the arrow keys step them, and it shows what that would do."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from rich.style import Style
from textual import events
from textual.binding import Binding

from tokenglass.configs import EngineError, InputError, Settings
from tokenglass.configs.origins import Origin
from tokenglass.configs.schema import DEFAULT
from tokenglass.engine import Interrupted
from tokenglass.engine.conversations.entry import Entry
from tokenglass.engine.events import Alternative
from tokenglass.tui.alternatives import describe_fate, percent
from tokenglass.tui.formatting import ABSENT, probability_of, sentence, show_spaces
from tokenglass.tui.lines import BLANK, Line, bar, fit, line, prefixed, section_title, spread, width_of, wrap
from tokenglass.tui.ranges import clamp
from tokenglass.tui.sampling_preview import SelectedToken, alternatives_now, least_sure_near_end
from tokenglass.tui.session import Session
from tokenglass.tui.widgets.canvas import Canvas


class Knob(NamedTuple):
    setting: str
    label: str
    steps: tuple[float, ...]


KNOBS = (
    Knob("temperature", "temp", (*(tenths / 10 for tenths in range(21)), 2.5, 3, 4, 5)),
    Knob("top_k", "top-k", (0, 1, 2, 3, 4, 5, 10, 20, 30, 40, 50, 64, 80, 100, 200)),
    Knob("top_p", "top-p", (*(twentieths / 20 for twentieths in range(1, 20)), 0.98, 0.99, 1)),
    Knob("repeat_penalty", "repeat", (0.8, 0.9, *(twentieths / 20 for twentieths in range(20, 31)), 1.75, 2)),
)
KEY_HINTS = {"←→": "sampler", "↑↓": "step", "Del": "default", "[ ]": "token", "Esc": "back", "F4": "all settings"}

_SELECTED = Style(reverse=True)
_MARGINS = 4
_HEAD_ROWS = 3
_CONTEXT_TOKENS = 8  # shown before the selected one
_TEXT_WIDTH = 16
_BAR_WIDTH = 12


class SamplingBar(Canvas, can_focus=True):
    BINDINGS = [
        Binding("left", "choose(-1)"),
        Binding("right,tab", "choose(1)"),
        Binding("up", "step(1)"),
        Binding("down", "step(-1)"),
        Binding("backspace,delete", "restore"),
        Binding("left_square_bracket", "move_token(-1)"),
        Binding("right_square_bracket", "move_token(1)"),
        Binding("escape,enter,ctrl+s", "leave"),
    ]
    FOCUS_ON_CLICK = False

    def __init__(self, session: Session, leave: Callable[[str], None]) -> None:
        """`leave` gives the focus back, with the character that was typed here, if one was."""
        super().__init__(session)
        self.selected: SelectedToken | None = None
        self._reply: Entry | None = None
        self._leave = leave
        self._knob_index = 0
        self._alternatives: list[Alternative] = []
        self._problem = ""
        self._previewed: object = None  # what the two above were made from
        self._is_previewing = False

    def open(self, reply: Entry | None, selected: SelectedToken | None = None) -> None:
        """Take the focus. Unless a token of the reply is `selected`, one is chosen once it has some."""
        self._reply = reply
        self.selected = selected
        self._alternatives = []
        self._previewed = None
        self.focus()

    def action_leave(self) -> None:
        self._leave("")

    def on_key(self, event: events.Key) -> None:
        if event.is_printable and event.character and event.character not in "[]":
            event.stop()
            self._leave(event.character)

    def action_choose(self, step: int) -> None:
        self._knob_index = (self._knob_index + step) % len(KNOBS)
        self.redraw()

    def action_step(self, direction: int) -> None:
        knob = KNOBS[self._knob_index]
        value = getattr(self.session.effective_settings(), knob.setting)
        if direction > 0:
            self._set(min((step for step in knob.steps if step > value), default=value))
        else:
            self._set(max((step for step in knob.steps if step < value), default=value))

    def action_restore(self) -> None:
        self._set(DEFAULT)

    def _set(self, value: object) -> None:
        session = self.session
        session.settings = session.settings.taking({KNOBS[self._knob_index].setting: value}, Origin.SET_COMMAND)
        session.on_change()
        self.redraw()

    def action_move_token(self, step: int) -> None:
        if self.selected:
            index = clamp(self.selected.index + step, 0, len(self.selected.tokens) - 1)
            self.selected = replace(self.selected, index=index)
            self._alternatives = []
            self.redraw()

    # The preview

    def _preview_inputs(self) -> object:
        return self.selected and self.selected.index, self.session.settings, self.session.live_reply

    def _preview_if_outdated(self) -> None:
        if not self._is_previewing and self._previewed != self._preview_inputs():
            self._is_previewing = True
            self.run_worker(self._preview())

    async def _preview(self) -> None:
        """Draw the token again. Keys that come meanwhile cost one more draw together, which the redraw starts."""
        inputs = self._preview_inputs()
        self._problem = ""
        try:
            if self._reply and not self.selected:
                self.selected = await least_sure_near_end(self.session, self._reply)
            self._alternatives = await alternatives_now(self.session, self.selected) if self.selected else []
        except (InputError, EngineError) as error:
            self._problem = sentence(error)
        except Interrupted:
            self._problem = "Stopped."
        self._previewed = inputs
        self._is_previewing = False
        self.redraw()

    # Drawing

    def draw(self, width: int, height: int) -> list[Line]:
        knobs = self._knobs_row(width)
        if not self.has_focus or height == 1:
            return [knobs]
        self._preview_if_outdated()
        preview = prefixed(line("  "), self._preview_rows(width - _MARGINS, height - 1))[: height - 1]
        return [*preview, *[BLANK] * (height - 1 - len(preview)), knobs]

    def _knobs_row(self, width: int) -> Line:
        """A value that the reply under way does not have yet stands after the one that it has."""
        colours = self.colours
        settings = self.session.effective_settings()
        in_reply = self.session.live_settings or settings
        row = line("  ")
        for index, knob in enumerate(KNOBS):
            mark = _SELECTED if self.has_focus and index == self._knob_index else Style()
            row += line((f"{knob.label} ", colours.muted + mark))
            value = _value(knob, settings)
            if value == _value(knob, in_reply):
                row += line((value, colours.text + mark), "  ")
            else:
                row += line((_value(knob, in_reply), colours.text + mark), (f"→{value}", colours.warn + mark), "  ")
        if any(_value(knob, settings) != _value(knob, in_reply) for knob in KNOBS):
            remark = line(("pending: next reply  ", colours.warn))
        else:
            remark = line(("" if self.has_focus else "Ctrl+S adjusts  ", colours.muted))
        return spread(row, remark, width) if width_of(row + remark) < width else row + remark

    def _preview_rows(self, width: int, height: int) -> Iterator[Line]:
        colours = self.colours
        selected = self.selected
        if not selected or not selected.token.top:
            yield section_title("Sampling", width, colours)
            yield line(("With a reply's probabilities, this shows what a change does to one token.", colours.muted))
            return
        yield section_title("Sampling", width, colours, f"token {selected.index + 1:,} of {len(selected.tokens):,}")
        before = "".join(token.text for token in selected.tokens[: selected.index][-_CONTEXT_TOKENS:])
        lead = "…" if selected.index > _CONTEXT_TOKENS else ""
        yield fit(line((lead + before, colours.muted), (show_spaces(selected.token.text), _SELECTED)), width)
        if self._problem:
            yield from wrap(width, (self._problem, colours.warn))
            return
        yield line((f"{'':<{_TEXT_WIDTH + 2}}{'model':>7}{'was':>8}{'now':>8}", colours.muted))
        is_current = self._previewed == self._preview_inputs()
        shown = self._alternatives[: max(1, height - _HEAD_ROWS)]
        drawn = [alternative for alternative in self._alternatives if alternative.id == selected.token.id]
        if selected.token.id is not None and drawn and drawn[0] not in shown:
            shown[-1] = drawn[0]
        for alternative in shown:
            yield self._alternative_row(alternative, selected, is_current=is_current)

    def _alternative_row(self, alternative: Alternative, selected: SelectedToken, *, is_current: bool) -> Line:
        """A token's probability, its chance when the reply was written, and its chance now."""
        colours = self.colours
        earlier = next((old for old in selected.token.top if old[:2] == alternative[:2]), None)
        was_drawn = alternative.id is not None and alternative.id == selected.token.id
        style = colours.accent if is_current and alternative.final else colours.muted
        text = fit(line(("● " if was_drawn else "  ", colours.accent), show_spaces(alternative.text)), _TEXT_WIDTH + 2)
        figures = line(
            (f"{percent(probability_of(alternative.logprob)):>7}", colours.muted),
            (f"{percent(earlier.final) if earlier else ABSENT:>8}", colours.muted),
            (f"{percent(alternative.final):>8} ", style),
        )
        meter = bar(_BAR_WIDTH, colours, (alternative.final or 0, style))
        return text + figures + meter + line((f" {describe_fate(alternative)}", colours.muted))


def _value(knob: Knob, settings: Settings) -> str:
    return f"{getattr(settings, knob.setting):g}"
