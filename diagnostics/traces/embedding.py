"""The trace of an embedding run: its chunk plan, batch layout, pooling and norms. It holds no text or vectors."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from tokenglass.configs import Settings, one_line
from tokenglass.diagnostics.traces import codec, store, writer
from tokenglass.engine import Listener
from tokenglass.engine.embedding import Layout, Report
from tokenglass.engine.events import Notice


def write(settings: Settings, names: Sequence[str], report: Report, listener: Listener) -> Path | None:
    """Write the trace of a run whose inputs have these names, and return its path.

    A fault ends the trace with a notice, and does not cost the vectors. A run with no batch leaves no trace.
    """
    if not settings.trace or not report.batches:
        return None
    header = {
        "kind": "embedding",
        "settings": settings.values("Model", "Runtime", "Offload"),
        "options": report.options,
        "layout": report.layout,
    }
    file = None
    try:
        file = writer.TraceFile(settings, header)
        with closing(file):
            file.append([])  # the header alone, so that a trace which reaches the limit is kept that far
            file.append(_records(names, report))
    except OSError as error:
        listener(Notice(writer.describe_failure(file, error)))
    return file.path if file and file.begun else None


def _records(names: Sequence[str], report: Report) -> Iterator[dict[str, Any]]:
    """The lines after the header: each document with its chunks, then the batches, then the end."""
    for index, (name, document) in enumerate(zip(names, report.documents, strict=True)):
        yield {
            "type": "document",
            "index": index,
            "name": name,
            "tokens": document.tokens,
            "chunks": len(document.chunks),
            "norm": document.norm,
            "error": document.error,
        }
        for chunk in document.chunks:
            yield {"type": "chunk", "document": index, **codec.fields(chunk)}
    for index, batch in enumerate(report.batches):
        yield {"type": "batch", "index": index, **codec.fields(batch)}
    yield {"type": "done", "tokens": report.tokens}


def headline(layout: Layout) -> str:
    """One line with the model, its pooling and the size of a chunk."""
    pooling = f"{layout.pooling} pooling" if layout.pooling else "pooled by the server"
    return one_line(f"{layout.model}: {pooling}, chunks of up to {layout.window} tokens")


def describe(path: Path) -> str:
    """A trace as text that is safe to print, up to its last whole line."""
    with store.open_records(path, "an embedding trace") as records:
        header = next(records)
        store.check_header(path, header)
        lines = _describe_header(header)
        ended = False
        for record in records:
            lines += _describe_record(record)
            ended = record["type"] == "done"
    if not ended:
        lines.append("The trace ends before the run did.")
    return "\n".join(map(one_line, lines))


def _describe_header(header: dict[str, Any]) -> list[str]:
    """How the run chunked, batched and combined its texts."""
    layout = Layout(**{key: header["layout"].get(key) for key in codec.KEYS["Layout"]})
    options = header["options"]
    combined = "equally" if options["combine"] == "mean" else "by weight"
    lines = [headline(layout), f"Chunks overlap by up to {options['overlap']} tokens and are averaged {combined}."]
    if layout.tokenizer:
        lines.append(f"The texts were tokenized by {layout.tokenizer}.")
    if layout.batch:
        attention = "causal" if layout.causal else "non-causal"
        lines.append(
            f"Attention is {attention}. Each chunk gains {layout.special} special tokens. "
            f"The batch and micro-batch are {layout.batch}, shared by chunks up to {layout.pack} tokens."
        )
    return lines


def _describe_record(record: dict[str, Any]) -> list[str]:
    """The line for a document, a chunk or a batch. Other records have none."""
    match record["type"]:
        case "document":
            outcome = record["error"] or f"{record['name']}: {_figures(record, 'tokens', 'chunks', 'norm')}"
            return [f"Input {record['index']}, {outcome}"]
        case "chunk":
            span = f"characters {record['start']}-{record['end']}"
            figures = _figures(record, "tokens", "weight", "batch", "norm")
            warning = ", not finite" if record["norm"] is None else ""
            return [f"  {span}: {figures}{warning}"]
        case "batch":
            return [f"Batch {record['index']}: {_figures(record, 'chunks', 'tokens')}, {record['ms']:.1f} ms"]
    return []


def _figures(record: dict[str, Any], *keys: str) -> str:
    """These keys with their numbers, without any that has none."""
    return ", ".join(f"{key} {round(record[key], 4)}" for key in keys if record[key] is not None)
