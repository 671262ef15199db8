"""Where the work of `why` is written down as it happens."""

from tokenglass.diagnostics.why.explanation import Explanation
from tokenglass.engine import Listener
from tokenglass.engine.events import Event, Progress


class Log:
    """Keeps the steps and the figures in an explanation, and tells the user what is going on."""

    def __init__(self, listener: Listener) -> None:
        self.explanation = Explanation()
        self._listener = listener
        self._activity = ""

    def step(self, sentence: str) -> None:
        self.explanation.steps.append(sentence)

    def doing(self, activity: str) -> None:
        self._activity = activity
        self._listener(Progress(activity))

    def listen(self, event: Event) -> None:
        """A listener for the calls of an activity, which shows their progress under its name."""
        if isinstance(event, Progress):
            label = f"{self._activity}: {event.check}" if event.check else self._activity
            self._listener(Progress(label, event.done, event.total))
