"""An agent that makes the same calls, and gets the same results, again and again."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from tokenglass.configs import one_line
from tokenglass.diagnostics.detectors.findings import Finding
from tokenglass.engine import Message
from tokenglass.engine.text.calls import ToolCall

Calls = tuple[tuple[str, str], ...]  # the name and the arguments of each call in one turn

_LEAST_REPEATS = 3  # before the reply, which begins one more; a second try, or a third, can be sensible
_LEAST_REPEATS_OF_A_WAIT = 10
_LONGEST_CYCLE = 4  # turns
_WAITS = re.compile(r"(?<![a-z])(?:wait|sleep|poll)(?:ing)?(?![a-z])", re.IGNORECASE)
# The result of a look at a job that is not finished, or of an action that only says that it was done.
_INVITES_ANOTHER = re.compile(
    r"\A\W*(?:ok|done|success)\W*\Z|\b(?:running|pending|queued|in.progress)\b", re.IGNORECASE
)
_AGENTS_NOTE = re.compile(r"<[\w-]+>.*</[\w-]+>", re.DOTALL)
_LONGEST_STATUS = 200  # characters
_UNREAD_IMAGE = re.compile(r"\[(?:image|image_url|input_image)\]")  # what stands for one in a result's text


@dataclass
class _Round:
    """One turn of calls, with what they gave."""

    calls: Calls
    results: list[str] = field(default_factory=list)

    @property
    def is_waiting(self) -> bool:
        """Whether a sensible agent may do this over and over."""
        statuses = [result for result in self.results if len(result) <= _LONGEST_STATUS]
        return any(_WAITS.search(" ".join(call)) for call in self.calls) or any(map(_INVITES_ANOTHER.search, statuses))


def signature(calls: Sequence[ToolCall]) -> Calls:
    """Calls without their ids, their order and the spacing of their JSON."""
    return tuple(sorted((call.name, _normal_arguments(call)) for call in calls))


def _normal_arguments(call: ToolCall) -> str:
    values = call.values
    return call.arguments if values is None else json.dumps(values, sort_keys=True, ensure_ascii=False)


def call_loop(messages: Sequence[Message], calls: Sequence[ToolCall], length: int) -> Iterator[Finding]:
    """A finding if these calls begin a cycle again that the conversation ends in. `length` is the reply's."""
    if not calls:
        return
    rounds = _last_rounds(messages)
    newest = signature(calls)
    for size in range(1, min(_LONGEST_CYCLE, len(rounds)) + 1):
        cycle = rounds[-size:]
        repeats = _repeats(rounds, cycle)
        least = _LEAST_REPEATS_OF_A_WAIT if any(round.is_waiting for round in cycle) else _LEAST_REPEATS
        is_comparable = not any(_UNREAD_IMAGE.search(result) for round in cycle for result in round.results)
        if cycle[0].calls == newest and repeats >= least and is_comparable:
            name, arguments = newest[0]
            call = f"{one_line(name, 60)}({one_line(arguments, 80)})"
            message = f"{call} is called again, after {repeats} such calls that all gave the same result."
            cause = "The model does not see the results of its calls, or makes nothing of them."
            advice = "Stop the agent, and run `tokenglass why`, which tests whether the results reach the model."
            yield Finding("call_loop", length, length, message, cause, advice)
            return


def _last_rounds(messages: Sequence[Message]) -> list[_Round]:
    """The rounds since the user last spoke. An agent's own notes also come as the user's, but in tags."""
    rounds: list[_Round] = []
    for message in messages:
        if message.calls and rounds and not rounds[-1].results:  # the Responses API has an item for each call
            rounds[-1].calls = tuple(sorted(rounds[-1].calls + signature(message.calls)))
        elif message.calls:
            rounds.append(_Round(signature(message.calls)))
        elif message.role == "tool" and rounds:
            rounds[-1].results = sorted([*rounds[-1].results, message.content])
        elif message.role == "user" and (message.images or not _AGENTS_NOTE.fullmatch(message.content.strip())):
            rounds = []
    return rounds


def _repeats(rounds: list[_Round], cycle: list[_Round]) -> int:
    """How many times the rounds end in this cycle."""
    size = len(cycle)
    count = 0
    end = len(rounds)
    while end >= size and rounds[end - size : end] == cycle:
        count += 1
        end -= size
    return count
