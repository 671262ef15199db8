"""Routes the chat's keys, and what is typed in its input, to the commands."""

from functools import partial

from textual.binding import Binding

from tokenglass.tui import commands
from tokenglass.tui.actions import files, images, messages
from tokenglass.tui.paths import dropped_images, split_paths
from tokenglass.tui.screens.chat import ChatScreen
from tokenglass.tui.widgets.composer import COMMAND_SYNTAX, is_command

_ATTACHERS = {"file": files.attach, "image": images.attach}
_PAGE_OVERLAP = 2  # rows that stay in view across PgUp or PgDn


def _command_bindings() -> list[Binding]:
    bindings = []
    for command in commands.COMMANDS.values():
        if command.key:
            bindings.append(Binding(command.key, f"command('{command.name}')", priority=True))
        if command.message_key:
            bindings.append(Binding(command.message_key, f"message_command('{command.name}')"))
    return bindings


class ChatWithCommands(ChatScreen):
    """The chat screen with its keys. It is a class apart because the commands' actions import `ChatScreen`."""

    BINDINGS = [
        # With priority, a key is the screen's before it is the focused widget's.
        Binding("escape", "escape", priority=True),
        Binding("ctrl+c", "interrupt", priority=True),
        Binding("pageup", "scroll_pages(-1)", priority=True),
        Binding("pagedown", "scroll_pages(1)", priority=True),
        Binding("up", "move_completion(-1)", priority=True),
        Binding("down", "move_completion(1)", priority=True),
        Binding("tab,shift+tab", "tab"),
        Binding("enter,i", "leave_messages"),
        *_command_bindings(),
    ]

    _completed_text = ""  # the input for which the completions were found

    def on_text_area_changed(self) -> None:
        self._input_changed()

    def _input_changed(self) -> None:
        self._completed_text = self.composer.text
        if self.composer.showing_history:
            self.completions.offer([])
        else:
            self.completions.offer(commands.complete(self.composer.text, self.session))
        self.update_budget_soon()

    def submit_input(self) -> None:
        """Take the highlighted completion if it is meant. Then run a command, attach images or send a message."""
        if self.composer.text != self._completed_text:  # Enter came before the message about the change
            self._input_changed()
        text = self.composer.expanded_text
        if self._completion_is_meant(text):
            completion = self.completions.current
            if completion.is_partial:
                self.composer.put(completion.text)
                return
            text = completion.text

        if is_command(text):
            self.attempt(partial(commands.execute, self, text))
            return
        if self._attach_more():
            return
        image_paths = dropped_images(text)  # some terminals type a dropped path instead of pasting it
        if image_paths:
            self.attach_images(self.composer.text, image_paths)
        elif text.strip():
            if text.startswith("//"):
                text = text[1:]
            self.attempt(partial(messages.submit, self, text))

    def _attach_more(self) -> bool:
        """Run a /file or an /image that follows the labels of earlier ones, if there is one."""
        typed = self.composer.after_labels
        command = COMMAND_SYNTAX.fullmatch(typed)
        if not command or command["name"] not in _ATTACHERS or not command["argument"]:
            return False
        self.attempt(partial(_ATTACHERS[command["name"]], self, typed, split_paths(command["argument"])))
        return True

    def _completion_is_meant(self, text: str) -> bool:
        """Whether Enter takes the highlighted completion. A whole command wins over a list that was left alone."""
        completions = self.completions
        if not completions.options:
            return False
        names_a_folder_to_attach = text.startswith("/file ") and completions.current.text == f"{text}/"
        if names_a_folder_to_attach and not completions.moved:
            return False
        return completions.moved or len(completions.options) == 1 or not commands.find_command(text)

    def attach_images(self, text: str, paths: list[str]) -> None:
        self.attempt(partial(images.attach, self, text, paths))

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        """Turn off the bindings that do not apply now, so that their keys reach the focused widget."""
        if action == "move_completion":
            return bool(self.completions.options) and self.composer.has_focus
        if self.sampling.has_focus and (action == "escape" or parameters == ("sampling",)):
            return False
        if action in ("message_command", "leave_messages"):
            return self.transcript.has_focus
        return True

    def action_command(self, name: str) -> None:
        self.attempt(partial(commands.COMMANDS[name].run, self, ""))

    def action_message_command(self, name: str) -> None:
        """Run a command on the selected message. It has a name of its own for `check_action` to tell it by."""
        self.action_command(name)

    def action_move_completion(self, step: int) -> None:
        self.completions.move(step)

    def action_scroll_pages(self, pages: int) -> None:
        page_height = max(1, self.transcript.size.height - _PAGE_OVERLAP)
        self.transcript.action_scroll_rows(pages * page_height)

    def action_tab(self) -> None:
        """Complete the command, or else move between the input and the messages."""
        if self.transcript.has_focus:
            self.focus_input()
        elif self.completions.options:
            self.composer.put(self.completions.current.text)
        elif self.session.conversation.entries:
            self.transcript.focus()

    def action_leave_messages(self) -> None:
        self.focus_input()

    def action_escape(self) -> None:
        """Close the completions, or else stop the backend, or else go back to the input and the conversation's end."""
        if self.completions.options:
            self.completions.offer([])
        elif self.session.busy:
            self.session.stop()
        else:
            self.abandon_edit()
            self.transcript.follow()

    def action_interrupt(self) -> None:
        """Stop the backend, or else copy the selection, or else clear the input into its history. Never quit."""
        if self.session.busy:
            self.session.stop()
        elif self.composer.selected_text:
            self.composer.action_copy()
        elif self.composer.text:
            self.composer.accept()
            self.focus_input()
        else:
            self.toast("Ctrl+Q quits.")
