"""The settings form, generated from the schema."""

from typing import Any

from textual.binding import Binding

from tokenglass.configs import SPECS, InputError, Settings, loader, one_line, per_model
from tokenglass.configs.origins import Origin
from tokenglass.configs.schema import DEFAULT
from tokenglass.configs.spec import Spec
from tokenglass.tui.lines import Line, fit, line, spread
from tokenglass.tui.screens.dialogs import Picker
from tokenglass.tui.session import Session
from tokenglass.tui.setting_values import choices_for, format_value, origin_note, parse_value

_GROUPS_LISTED_FIRST = ("Sampling", "Prompt")  # the ones that change most often
_NAME_WIDTH = 21


class SettingsForm(Picker[Spec]):
    """Gathers `changes`, which whoever opened the form applies together when it closes."""

    BINDINGS = [
        Binding("ctrl+d", "save_default", priority=True),
        Binding("ctrl+l", "save_for_model", priority=True),
        Binding("ctrl+r", "save_preset"),
        Binding("f4", "dismiss"),
        Binding("ctrl+c", "discard", priority=True),
    ]
    KEY_HINTS = [("Enter", "change"), ("Esc", "apply and close"), ("Ctrl+C", "discard")]
    MORE_KEY_HINTS = [("Ctrl+D", "save as default"), ("Ctrl+L", "for this model"), ("Ctrl+R", "as a preset")]
    heading = "Settings"

    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self.changes: dict[str, Any] = {}
        self._shown_settings = session.settings

    def _changed_settings(self) -> Settings:
        """The session's settings with the changes so far. Raises InputError if they do not go together."""
        return self.session.settings.taking(self.changes, Origin.SET_COMMAND)

    async def find(self, query: str) -> list[Spec]:
        """The settings that mention the query anywhere. Those with it in their name come first."""
        self._shown_settings = self.session.effective_settings(self._changed_settings())
        wanted = query.lower()
        matches = [spec for spec in SPECS.values() if wanted in _searchable_text(spec)]
        return sorted(matches, key=lambda spec: (wanted not in spec.name, spec.group not in _GROUPS_LISTED_FIRST))

    def label(self, spec: Spec, width: int) -> Line:
        colours = self.colours
        value = getattr(self._shown_settings, spec.name)
        value_style = colours.muted if value == spec.default else colours.accent
        origin = origin_note(self._shown_settings, spec.name)
        left = fit(line(spec.name), _NAME_WIDTH) + line((format_value(value), value_style), (origin, colours.muted))
        return spread(left, line((spec.group, colours.muted)), width)

    def describe(self, spec: Spec) -> str:
        return spec.help

    async def choose(self, spec: Spec) -> None:
        """Change a setting: to the next of its choices if it has any, and otherwise to what the user types."""
        present = format_value(getattr(self._shown_settings, spec.name))
        choices = choices_for(spec)
        text: str | None
        if choices:
            text = choices[(choices.index(present) + 1) % len(choices)]
        else:
            help = f"{spec.help} Takes {spec.accepts}; empty restores the default."
            text = await self.ask(spec.name, present, help)
        if text is None or text == present:
            return
        value = parse_value(spec, text)
        self.changes[spec.name] = DEFAULT if value is DEFAULT else spec.check(value)

    def action_discard(self) -> None:
        self.changes = {}
        self.dismiss()

    def action_save_default(self) -> None:
        self.attempt(self._save_default())

    def action_save_for_model(self) -> None:
        self.attempt(self._save_for_model())

    def action_save_preset(self) -> None:
        self.attempt(self._save_preset())

    async def _save_default(self) -> None:
        path = loader.save_default(self._changed_settings())
        self.notify(one_line(f"Saved to {path}"), markup=False)

    async def _save_for_model(self) -> None:
        """Keep what was chosen for this chat. A setting that was put back to its default is no longer kept."""
        loaded = self.session.runner.loaded
        if not loaded or not loaded.fingerprint or loaded.remote:
            raise InputError("only a loaded local model has settings of its own")
        settings = self._changed_settings()
        chosen = [name for name in per_model.SAVABLE if not settings.comes_from(name, Origin.DEFAULT, Origin.USER_FILE)]
        values = {name: getattr(settings, name) for name in chosen}
        values |= {name: DEFAULT for name in per_model.SAVABLE if self.changes.get(name) is DEFAULT}
        if not values:
            raise InputError("nothing has been changed, so there is nothing to save for this model")
        path = per_model.save(loaded.label, loaded.fingerprint, values)
        for name, value in values.items():  # the worker sends these only with the next reply
            if value is DEFAULT:
                loaded.advice.pop(name, None)
            else:
                loaded.advice[name] = (value, Origin.SAVED_FOR_MODEL.value)
        self.notify(one_line(f"Saved {', '.join(values)} to {path}"), markup=False)

    async def _save_preset(self) -> None:
        name = await self.ask("Preset name", help="A preset keeps every setting in force, but not the model.")
        if not name:
            return
        settings = self._changed_settings()
        sampling = self.session.effective_settings(settings).values("Sampling")  # with the model's own advice
        path = loader.save_preset(name, settings.changed(sampling))
        self.notify(one_line(f"Saved to {path}"), markup=False)


def _searchable_text(spec: Spec) -> str:
    return f"{spec.name} {' '.join(spec.flags)} {spec.group} {spec.help}".lower()
