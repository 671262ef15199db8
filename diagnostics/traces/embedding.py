"""The trace of an embedding run: its chunk plan, batch layout, pooling and norms. It holds no text or vectors."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from tokenglass.configs import Settings, one_line
from tokenglass.diagnostics.traces import codec, store, writing
from tokenglass.engine import Listener
from tokenglass.engine.embedding import Layout, Report
from tokenglass.engine.events import Notice


def write(settings: Settings, names: Sequence[str], report: Report, listener: Listener) -> Path | None:
    """A fault ends the trace with a notice, and does not cost the vectors. A run with no batch leaves no trace."""
    if not settings.trace or not report.batches:
        return None
    values = settings.values("Model", "Runtime", "Offload")
    header = {"kind": "embedding", "settings": values, "options": report.options, "layout": report.layout}
    file = None
    try:
        with closing(file := writing.TraceFile(settings, header)):
            file.append([])  # the header alone, so that a trace which reaches the limit is kept that far
            file.append(_records(names, report))
    except OSError as error:
        listener(Notice(writing.trouble(file, error)))
    return file.path if file and file.begun else None


def _records(names: Sequence[str], report: Report) -> Iterator[dict[str, Any]]:
    for index, (name, document) in enumerate(zip(names, report.documents, strict=True)):
        figures = {"tokens": document.tokens, "chunks": len(document.chunks), "norm": document.norm}
        yield {"type": "document", "index": index, "name": name, **figures, "error": document.error}
        for chunk in document.chunks:
            yield {"type": "chunk", "document": index, **codec.fields(chunk)}
    for index, batch in enumerate(report.batches):
        yield {"type": "batch", "index": index, **codec.fields(batch)}
    yield {"type": "done", "tokens": report.tokens}


def headline(layout: Layout) -> str:
    pooling = f"{layout.pooling} pooling" if layout.pooling else "pooled by the server"
    return one_line(f"{layout.model}: {pooling}, chunks of up to {layout.window} tokens")


def describe(path: Path) -> str:
    """A trace as text that is safe to print, up to its last whole line."""
    with store.reading(path, "an embedding trace") as records:
        shown = _opening(path, record := next(records))
        for record in records:
            shown += _lines(record)
    if record["type"] != "done":
        shown.append("The trace ends before the run did.")
    return "\n".join(map(one_line, shown))


def _opening(path: Path, header: dict[str, Any]) -> list[str]:
    store.check_header(path, header)
    layout, options = Layout(**{key: header["layout"].get(key) for key in codec.KEYS["Layout"]}), header["options"]
    combined = "equally" if options["combine"] == "mean" else "by weight"
    lines = [headline(layout), f"Chunks overlap by up to {options['overlap']} tokens and are averaged {combined}."]
    if layout.tokenizer:
        lines.append(f"The texts were tokenized by {layout.tokenizer}.")
    if layout.batch:
        lines.append(
            f"Attention is {'causal' if layout.causal else 'non-causal'}. Each chunk gains {layout.special} special "
            f"tokens. The batch and micro-batch are {layout.batch}, shared by chunks up to {layout.pack} tokens."
        )
    return lines


def _lines(record: dict[str, Any]) -> list[str]:
    def figures(*keys: str) -> str:
        return ", ".join(f"{key} {round(record[key], 4)}" for key in keys if record[key] is not None)

    match record["type"]:
        case "document":
            outcome = record["error"] or f"{record['name']}: {figures('tokens', 'chunks', 'norm')}"
            return [f"Input {record['index']}, {outcome}"]
        case "chunk":
            broken = ", not finite" if record["norm"] is None else ""
            span = f"characters {record['start']}-{record['end']}"
            return [f"  {span}: {figures('tokens', 'weight', 'batch', 'norm')}{broken}"]
        case "batch":
            return [f"Batch {record['index']}: {figures('chunks', 'tokens')}, {record['ms']:.1f} ms"]
    return []
