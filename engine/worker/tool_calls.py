"""A local reply's tool calls, as events."""

from tokenglass.engine.events import Call
from tokenglass.engine.markers import PLAIN, Framing
from tokenglass.engine.text.message import calls_in
from tokenglass.engine.text.parser import parse


class ToolCalls:
    """Finds the tool calls in a reply as its text arrives.

    `start` is the reply so far, with any marker that the template opened.
    """

    def __init__(self, framing: Framing = PLAIN, start: str = "") -> None:
        self.count = 0  # of the calls that `take` has returned
        self._framing = framing
        self._parts = parse(start, framing=framing)

    def take(self, text: str, time: float, *, last: bool = False) -> list[Call]:
        """Add text to the reply, and return the calls that it settles.

        A call is settled once the next has begun or the reply is over: until then, its end could be a quotation.
        """
        if not self._framing.calling:
            return []
        self._parts = parse(text, self._parts, framing=self._framing)
        calls = calls_in(self._parts)
        settled = calls if last else calls[:-1]
        events = []
        for call in settled[self.count :]:
            events.append(Call(self.count, call.id, call.name, call.arguments, time))
            self.count += 1
        return events
