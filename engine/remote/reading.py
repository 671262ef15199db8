"""From the reads of a server's answer to the events of a reply, for the endpoint and the tap alike."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

from tokenglass.configs import EngineError
from tokenglass.engine.errors import Interrupted
from tokenglass.engine.events import Call, Notice, Token
from tokenglass.engine.remote import wire
from tokenglass.engine.remote.apis import Api
from tokenglass.engine.remote.chunks import Assembler
from tokenglass.engine.remote.errors import Refused, stalled
from tokenglass.engine.remote.secret import Secret

_OLLAMA_LOOP = 30  # equal tokens, after which Ollama ends a reply without a word
_OLLAMA_FAILED = "Ollama ended the reply without a reason, which is how it reports an error here: see its log"


def events(
    reads: Iterable[wire.Read],
    api: Api,
    streamed: bool,
    secret: Secret,
    assembler: Assembler,
    timeout: float = math.inf,
) -> Iterator[Token | Call | Notice]:
    waiting, texts, state = list[Token](), list[str](), dict[str, Any]()
    ended, ollama, last = False, api.ollama, 0.0

    def timed() -> Iterator[wire.Read]:
        for read in reads:
            yield read
            if read[1] - last > timeout * 1000:
                raise stalled(timeout, "nothing but keep-alives")

    try:
        for record, time in wire.records(timed(), secret, api.ollama and streamed):
            ended, last = record is None, time
            ollama |= (record or {}).get("system_fingerprint") == "fp_ollama"
            chunks = api.chunks(record, state) if record else [{}]
            taken = [event for chunk in chunks for event in assembler.take(chunk, time)]
            waiting += (tokens := [event for event in taken if isinstance(event, Token)])
            texts += (token.text for token in tokens)
            yield from secret.release(waiting)
            yield from (event for event in taken if isinstance(event, Call))
        if ollama and assembler.finish is None and _looped(texts, streamed):
            assembler.finish = "loop"
            yield Notice(f"Ollama ended the reply itself, after {_OLLAMA_LOOP} equal tokens.")
        elif not ended or (ollama and assembler.finish is None):
            raise EngineError(_OLLAMA_FAILED if ollama else wire.CUT)
    except (EngineError, Interrupted) as error:
        if assembler.finish is None or isinstance(error, Refused):  # otherwise the reply is whole, if not its usage
            yield from waiting
            raise
    yield from waiting


def _looped(texts: list[str], streamed: bool) -> bool:
    """It compares tokens without their spaces. An unstreamed reply is one text."""
    if not streamed and len(texts) == 1 and len(texts[0]) >= _OLLAMA_LOOP:
        tail = "".join(texts[0].split())
        return not texts[0][-_OLLAMA_LOOP:].strip() or any(
            tail.endswith(tail[-n:] * _OLLAMA_LOOP) for n in range(1, 40)
        )
    return len(texts) >= _OLLAMA_LOOP and len({text.strip() for text in texts[-_OLLAMA_LOOP:]}) == 1


def conclude(assembler: Assembler, context: int | None) -> Iterator[Notice]:
    done, finish = assembler.done, assembler.finish
    if not assembler.answered:
        raise EngineError("the server's answer holds no reply; is this an OpenAI-compatible endpoint?")
    full = context and (done.prompt_tokens or 0) + (done.completion_tokens or 0) >= context
    done.finish_reason = (
        "loop" if finish == "loop" else "stop" if finish != "length" else "context" if full else "length"
    )
    if done.finish_reason == "stop" and assembler.calls:
        done.finish_reason = "tool_calls"
    if finish not in ("length", done.finish_reason):
        calls = ", after its tool calls" if assembler.calls else ", and sent no call" if finish == "tool_calls" else ""
        said = f"finish_reason {finish!r}" if finish else "no reason"
        yield Notice(f"The server ended the reply with {said}{calls}.")
