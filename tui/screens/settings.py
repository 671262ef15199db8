"""The settings form, generated from the schema. Its changes take effect together, when it closes."""

from typing import Any

from rich.style import Style
from textual.binding import Binding

from tokenglass.configs import SPECS, Settings, loader, one_line
from tokenglass.configs.origins import Origin
from tokenglass.configs.schema import DEFAULT, Spec
from tokenglass.tui.lines import Line, fit, line, spread
from tokenglass.tui.screens.dialogs import Picker
from tokenglass.tui.session import Session
from tokenglass.tui.values import options, parsed, sourced, spelt

_FIRST = ("Sampling", "Prompt")  # the ones that change most often


class SettingsForm(Picker[Spec]):
    BINDINGS = [Binding("ctrl+d", "save_default", priority=True), ("ctrl+r", "save_preset"), ("f4", "dismiss")]
    KEYS = ("Enter", "change"), ("Ctrl+D", "save as default"), ("Ctrl+R", "save as preset"), ("Esc", "apply")
    heading = "Settings"

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.changes: dict[str, Any] = {}

    @property
    def settings(self) -> Settings:
        return self.session.settings.taking(self.changes, Origin.SET_COMMAND)

    async def find(self, words: str) -> list[Spec]:
        self._shown = self.session.advised(self.settings)
        self._values, wanted = self._shown.values(), words.lower()
        specs = [s for s in SPECS.values() if wanted in f"{s.name} {' '.join(s.flags)} {s.group} {s.help}".lower()]
        return sorted(specs, key=lambda spec: (wanted not in spec.name, spec.group not in _FIRST))

    def label(self, item: Spec, width: int) -> Line:
        ink, value = self.ink, self._values[item.name]
        style = ink.muted if value == item.default else ink.accent
        return spread(fit(line(item.name), 21) + self._value(item, style), line((item.group, ink.muted)), width)

    def _value(self, item: Spec, style: Style) -> Line:
        value = spelt(self._values[item.name])
        return line((value, style), (sourced(self._shown, item.name).removeprefix(value), self.ink.muted))

    def describe(self, item: Spec) -> str:
        return item.help

    async def choose(self, item: Spec) -> None:
        now, choices = spelt(self._values[item.name]), options(item)
        help = f"{item.help} Takes {item.accepts}; empty restores the default."
        text = choices[(choices.index(now) + 1) % len(choices)] if choices else await self.ask(item.name, now, help)
        if text is not None and text != now:
            value = parsed(item, text)
            self.changes[item.name] = value if value is DEFAULT else item.check(value)

    def action_save_default(self) -> None:
        async def save() -> None:
            self.notify(one_line(f"Saved to {loader.save_default(self.settings)}"), markup=False)

        self.attempt(save())

    def action_save_preset(self) -> None:
        async def save() -> None:
            if name := await self.ask("Preset name", help="A preset keeps every setting in force, but not the model."):
                sampling = self.session.advised(self.settings).values("Sampling")  # with the model's own advice
                path = loader.save_preset(name, self.settings.changed(sampling))
                self.notify(one_line(f"Saved to {path}"), markup=False)

        self.attempt(save())
