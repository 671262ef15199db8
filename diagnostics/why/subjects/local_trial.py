"""Making a trial's reply on a local engine."""

from collections.abc import Callable
from dataclasses import replace

from tokenglass.diagnostics.recorder import record
from tokenglass.diagnostics.recording import Recording
from tokenglass.diagnostics.why.log import Log
from tokenglass.diagnostics.why.trials import Change, is_greedy, reworded
from tokenglass.engine import Backend, EngineError, InputError, InternalError, Interrupted, Message, Request, Settings
from tokenglass.engine.events import Failed
from tokenglass.engine.text.parser import Reasoning, Text, ToolResult

_SEEDS = 2**31


def seed_of(recorded_seed: int | None, draw: int) -> int:
    """The seed of a draw. Draw 0 has the recorded one, if there is one."""
    first = 1 if recorded_seed is None or recorded_seed < 0 else recorded_seed
    return (first + draw) % _SEEDS if draw else first


def generate(backend: Backend, request: Request, log: Log) -> Recording:
    """A reply that leaves no trace. It holds any failure, except one of Tokenglass itself."""
    reply = Recording(request=replace(request, settings=request.settings.changed(trace=False)))
    try:
        record(backend, reply, log.listen)
    except InternalError:
        raise
    except InputError as error:
        reply.add(Failed(str(error), "other"))
    except EngineError:
        pass  # `record` has put it in the reply
    if reply.finish_reason == "cancelled":
        raise Interrupted
    return reply


def messages_of_trial(messages: list[Message], settings: Settings, change: Change, draw: int) -> list[Message]:
    """The conversation after a change, in this draw's wording."""
    if change.rewrite:
        messages = [_rewritten(message, change.rewrite) for message in messages]
    if is_greedy(settings.values("Sampling")) and messages:
        messages = [*messages[:-1], _rewritten(messages[-1], lambda text: reworded(text, draw))]
    return messages


def _rewritten(message: Message, rewrite: Callable[[str], str]) -> Message:
    """A message with each of its texts rewritten. Its images and calls stay."""
    parts = [
        replace(part, text=rewrite(part.text)) if isinstance(part, Text | Reasoning | ToolResult) else part
        for part in message.parts
    ]
    return Message(message.role, parts)
