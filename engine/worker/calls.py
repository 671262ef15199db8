"""A local reply's tool calls, as events."""

from tokenglass.engine.events import Call
from tokenglass.engine.markers import PLAIN, Framing
from tokenglass.engine.text.message import calls_in
from tokenglass.engine.text.parser import parse


class Calls:
    """`start` is the reply so far, with any marker that the template opened."""

    def __init__(self, framing: Framing = PLAIN, start: str = "") -> None:
        self._framing, self._parts, self.count = framing, parse(start, framing=framing), 0

    def take(self, text: str, time: float, last: bool = False) -> list[Call]:
        """A call is given once the next has begun or the reply is over: until then, its end could be a quotation."""
        if not self._framing.calling:
            return []
        self._parts = parse(text, self._parts, framing=self._framing)
        settled = calls_in(self._parts)[self.count : None if last else -1]
        found = [Call(at, call.id, call.name, call.arguments, time) for at, call in enumerate(settled, self.count)]
        self.count += len(found)
        return found
