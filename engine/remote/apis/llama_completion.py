"""llama-server's own /completion. `scan` reads its saved responses; the tap passes it on without recording it."""

from tokenglass.engine.remote.apis import chat_format
from tokenglass.engine.remote.apis.api import Api, Record, Translate


class LlamaCompletion(Api):
    name = "llama-server's completion"
    path = None
    turns_key = "prompt"
    limit_key = "n_predict"

    def recognises(self, record: Record) -> bool:
        return isinstance(record.get("content"), str)

    def is_envelope(self, record: Record) -> bool:
        return "stop_type" in record or "timings" in record

    def translator(self) -> Translate:
        return _chunks


def _chunks(record: Record) -> list[Record]:
    stop_type = record.get("stop_type")
    finish_reason = "length" if stop_type == "limit" else stop_type
    return [chat_format.chunk(finish_reason=finish_reason, content=record.get("content"))]


LLAMA_COMPLETION = LlamaCompletion()
