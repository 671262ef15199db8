"""The chat screen with its keys and commands."""

from functools import partial

from textual.binding import Binding

from tokenglass.tui import commands
from tokenglass.tui.actions import images
from tokenglass.tui.actions.messages import submit
from tokenglass.tui.paths import dropped
from tokenglass.tui.screens.chat import Chat

_FIRST = {"escape": "escape", "ctrl+c": "interrupt", "pageup": "page(-1)", "pagedown": "page(1)"}
_FIRST |= {"up": "choose(-1)", "down": "choose(1)"}  # these keys are the screen's before they are a widget's


class Routed(Chat):
    BINDINGS = [
        *(Binding(key, action, priority=True) for key, action in _FIRST.items()),
        Binding("tab,shift+tab", "tab"),
        Binding("enter,i", "escape_messages"),
        *(Binding(c.key, f"command('{c.name}')", priority=True) for c in commands.TABLE if c.key),
        *(Binding(c.letter, f"message_command('{c.name}')") for c in commands.TABLE if c.letter),
    ]

    _completed = ""

    def on_text_area_changed(self) -> None:
        self._completed = self.composer.text
        self.completions.offer([] if self.composer.browsing else commands.complete(self.composer.text, self.session))
        self.count_soon()

    def submitted(self) -> None:
        if self.composer.text != self._completed:
            self.on_text_area_changed()
        text, offered = self.composer.message, self.completions
        if offered.options and (offered.moved or len(offered.options) == 1 or not commands.named(text)):
            text = offered.options[offered.index].text
            if commands.is_partial(text):
                return self.composer.put(text)
        if commands.is_command(text):
            self.attempt(partial(commands.execute, self, text))
        elif paths := dropped(text):  # some terminals type a dropped path
            self.dropped(self.composer.text, paths)
        elif text.strip():
            self.attempt(partial(submit, self, text[1:] if text.startswith("//") else text))

    def dropped(self, text: str, paths: list[str]) -> None:
        self.attempt(partial(images.attach, self, text, paths))

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action == "choose":
            return bool(self.completions.options) and self.composer.has_focus
        return self.transcript.has_focus if action in ("message_command", "escape_messages") else True

    def action_command(self, name: str) -> None:
        self.attempt(partial(commands.BY_NAME[name].run, self, ""))

    action_message_command = action_command

    def action_choose(self, step: int) -> None:
        self.completions.step(step)

    def action_page(self, step: int) -> None:
        self.transcript.action_move(step * max(1, self.transcript.size.height - 2))

    def action_tab(self) -> None:
        if self.transcript.has_focus:
            self.write()
        elif self.completions.options:
            self.composer.put(self.completions.options[self.completions.index].text)
        elif self.session.conversation.entries:
            self.transcript.focus()

    def action_escape_messages(self) -> None:
        self.write()

    def action_escape(self) -> None:
        if self.completions.options:
            self.completions.offer([])
        elif self.session.runner.jobs:
            self.session.runner.stop()
        else:
            self.write("" if self.composer.editing else None)
            self.transcript.follow()

    def action_interrupt(self) -> None:
        if self.session.runner.jobs:
            self.session.runner.stop()
        elif self.composer.selected_text:
            self.composer.action_copy()
        elif self.composer.text:
            self.composer.accept()
            self.write()
        else:
            self.tell("Ctrl+Q quits.")
