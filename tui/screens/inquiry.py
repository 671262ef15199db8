"""A page that waits for a long job on the backend, shows its progress and stops it on leaving."""

from collections.abc import Sequence

from textual.app import ComposeResult

from tokenglass.engine import Backend, EngineError, InputError, Interrupted, Listener, Settings
from tokenglass.tui.lines import Line, line, progress_line, wrap
from tokenglass.tui.screens.page import Drawing, Page
from tokenglass.tui.session import sentence


class Inquiry(Page[None]):
    running = True
    problem = ""
    settings: Settings | None = None  # if not the chat's

    def work(self, backend: Backend, listener: Listener) -> None:
        """Runs on the backend's thread."""
        raise NotImplementedError

    def report(self, width: int) -> Sequence[Line]:
        raise NotImplementedError

    def rows(self, width: int) -> Sequence[Line]:
        return [*self.report(width), *wrap(width, (self.problem, self.ink.bad))]

    def body(self) -> ComposeResult:
        yield from super().body()
        yield Drawing(self.session, lambda _: [line("  ") + self._status()], "status")

    def _status(self) -> Line:
        runner = self.session.runner
        if not self.running:
            return ()
        if runner.stopping:
            return line(("Stopping · Esc again ends the engine", self.ink.warn))
        step = runner.progress
        return (
            progress_line(step, self.ink, runner.estimate.words(step))
            if step
            else line(("● Working…", self.ink.accent))
        )

    def on_mount(self) -> None:
        self.run_worker(self._inquire())

    async def _inquire(self) -> None:
        clock = self.set_interval(0.5, self.query_one(".status", Drawing).redraw)
        try:
            await self.session.runner.run(self.settings or self.session.settings, self.work)
        except Interrupted:
            self.problem = "Stopped."
        except (InputError, EngineError) as error:
            self.problem = sentence(error)
        clock.stop()
        self.running = False
        self.redraw()

    def action_close(self) -> None:
        if self.running:
            self.session.runner.stop()
            self.redraw()
        else:
            self.dismiss()
