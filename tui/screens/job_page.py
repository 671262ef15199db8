"""A page that runs a long job on the backend, such as the doctor, and shows its progress and its result."""

from collections.abc import Sequence

from textual.app import ComposeResult

from tokenglass.engine import Backend, EngineError, InputError, Interrupted, Listener, Settings
from tokenglass.tui.formatting import sentence
from tokenglass.tui.lines import BLANK, Line, line, progress_line, wrap
from tokenglass.tui.screens.page import Drawing, Page

_STATUS_EVERY_SECONDS = 0.5


class JobPage(Page[None]):
    """Starts `run_job` when it opens. While that runs, the keys that would close the page stop the job instead."""

    job_running = True
    _failure = ""

    def run_job(self, backend: Backend, listener: Listener) -> None:
        """Do the work, on the backend's thread."""
        raise NotImplementedError

    def result_rows(self, width: int) -> Sequence[Line]:
        """What there is to show of the result so far."""
        raise NotImplementedError

    def job_settings(self) -> Settings:
        """The settings that decide which backend runs the job."""
        return self.session.settings

    def rows(self, width: int) -> Sequence[Line]:
        return [*self.result_rows(width), *wrap(width, (self._failure, self.colours.bad))]

    def body(self) -> ComposeResult:
        yield from super().body()
        yield Drawing(self.session, lambda _: [line("  ") + self._status()], classes="status")

    def _status(self) -> Line:
        """The job's progress, for as long as it runs."""
        runner = self.session.runner
        if not self.job_running:
            return BLANK
        if runner.stopping:
            return line(("Stopping · Esc again ends the engine", self.colours.warn))
        progress = runner.progress
        if progress:
            return progress_line(progress, self.colours, runner.step_timer.time_left(progress))
        return line(("● Working…", self.colours.accent))

    def on_mount(self) -> None:
        self.run_worker(self._await_job())

    async def _await_job(self) -> None:
        """Run the job to its end, redrawing the status meanwhile. A stop or an error shows under the result."""
        status = self.query_one(".status", Drawing)
        status_timer = self.set_interval(_STATUS_EVERY_SECONDS, status.redraw)
        try:
            await self.session.runner.run(self.job_settings(), self.run_job)
        except Interrupted:
            self._failure = "Stopped."
        except (InputError, EngineError) as error:
            self._failure = sentence(error)
        status_timer.stop()
        self.job_running = False
        self.redraw()

    def action_close(self) -> None:
        if self.job_running:
            self.session.runner.stop()
            self.redraw()
        else:
            self.dismiss()
