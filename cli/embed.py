"""`tokenglass embed`."""

import io
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from tokenglass.cli.options import Flags, Json, with_settings
from tokenglass.cli.output import Status, print_json, say
from tokenglass.configs import InputError, Settings, loader, one_line
from tokenglass.configs.files import write_bytes
from tokenglass.configs.schema import ADAPTING, DEFAULT, SEEING
from tokenglass.diagnostics.traces import embedding as embedding_trace
from tokenglass.engine.embedding import Document, Embedder, Report
from tokenglass.engine.embedding.inputs import Input, gather
from tokenglass.engine.embedding.results import Combine, Pooling, Vectors

MOST_COMPARED = 2000
_CHAT_ONLY = ("model", "url", "context", "batch", "ubatch", "cache_type_k", "cache_type_v", *ADAPTING)


@with_settings("Model", "Runtime", "Offload", "Recording", skip=("draft", "watch", "cache_type_k", "cache_type_v"))
def command(
    flags: Flags,
    files: Annotated[list[str] | None, typer.Argument(help="Files and folders. Without any, or with -, stdin.")] = None,
    text: Annotated[list[str] | None, typer.Option(help="A text to embed, after the files. Repeatable.")] = None,
    jsonl: Annotated[bool, typer.Option("--jsonl", help="Read JSON Lines, whatever the file's name.")] = False,
    pooling: Annotated[Pooling | None, typer.Option(help="Unset: the model's own, or mean if it has none.")] = None,
    combine: Annotated[Combine, typer.Option(help="Average chunks by their tokens, or equally.")] = "weighted",
    overlap: Annotated[int, typer.Option(help="Tokens that each chunk repeats from the one before.")] = 0,
    chunks: Annotated[bool, typer.Option("--chunks", help="Give each chunk's span and vector.")] = False,
    compare: Annotated[bool, typer.Option("--compare", help="Give the inputs' cosine similarities.")] = False,
    output: Annotated[Path | None, typer.Option("-o", "--output", help="Write the vectors to a .npy file.")] = None,
    as_json: Json = False,
) -> None:
    """The model is all-MiniLM-L6-v2 unless -m names another. Here -c is the most tokens in a chunk.

    Unset, -c, -b and -ub follow from the model.
    """
    if output and (output.suffix.lower() != ".npy" or output.is_dir() or not output.parent.is_dir()):
        raise InputError(f"-o takes a .npy file in a folder that exists, not {output}")
    sources = files or ([] if text else ["-"])
    settings = _settings(flags)
    local = ("Offload", "threads", "flash_attn", "mmap", "mlock", *ADAPTING) if not settings.url else ()
    flags.uses("Model", "context", "batch", "ubatch", "trace", "trace_limit_mb", *local, but=SEEING, url=settings.url)
    with Embedder(settings, pooling=pooling, combine=combine, overlap=overlap) as embedder, Status() as status:
        if "-" in sources and sys.stdin.isatty():
            say("Type the text, then press Ctrl+D.")
        inputs = [*gather(sources, jsonl), *(Input(f"text {n}", each) for n, each in enumerate(text or [], 1))]
        if compare and not 2 <= len(inputs) <= MOST_COMPARED:
            raise InputError(f"--compare takes 2 to {MOST_COMPARED} inputs, not {len(inputs)}")
        report = embedder.run([each.text for each in inputs], chunk_vectors=chunks, listener=status)
        names = [each.name for each in inputs]
        for each, document in zip(inputs, report.documents, strict=True):
            document.error = each.error or (document.error and f"{each.name} {document.error}")
        trace = embedding_trace.write(embedder.settings, names, report, status)

    failed = [document for document in report.documents if document.error]
    for document in failed:
        say(f"tokenglass: {one_line(str(document.error))}")
    matrix = _matrix(report.documents)
    if output and matrix.size:
        encoded = io.BytesIO()
        np.save(encoded, matrix)  # into a real file, numpy can miss a failed write
        write_bytes(output, encoded.getbuffer())
    cosines = np.clip(matrix @ matrix.T, -1, 1) if compare and matrix.size else None
    if as_json:
        print_json({**_json(names, report, chunks, cosines), "trace": trace and str(trace)})
    elif matrix.size:
        _summary(names, report, chunks, cosines)
    if failed:
        raise typer.Exit(3 if any(document.engine_fault for document in failed) else 2)


def _settings(flags: Flags) -> Settings:
    """The user's settings file describes their chat model, so its model and sizes do not apply here."""
    given = dict.fromkeys(_CHAT_ONLY, DEFAULT)
    return loader.load(given | flags.given())


def _matrix(documents: Sequence[Document]) -> Vectors:
    """A row per input, so that rows match indexes: NaN where it failed."""
    width = max(0 if document.vector is None else len(document.vector) for document in documents)
    return np.array([np.full(width, np.nan) if d.vector is None else d.vector for d in documents], np.float32)


def _numbers(vector: Vectors | None) -> list[float | None]:
    assert vector is not None
    return [None if value != value else value for value in vector.astype(float).round(8).tolist()]


def _json(names: list[str], report: Report, chunks: bool, cosines: Vectors | None) -> dict[str, Any]:
    data, errors = list[dict[str, Any]](), []
    for index, (name, document) in enumerate(zip(names, report.documents, strict=True)):
        if document.error:
            errors.append({"index": index, "name": name, "message": document.error})
            continue
        entry = {"object": "embedding", "index": index, "name": name, "embedding": _numbers(document.vector)}
        data.append({**entry, "tokens": document.tokens, "chunks": len(document.chunks)})
        if chunks:
            data[-1]["spans"] = [
                {"start": c.start, "end": c.end, "tokens": c.tokens, "embedding": _numbers(c.vector)}
                for c in document.chunks
            ]
    usage = {"prompt_tokens": report.tokens, "total_tokens": report.tokens}
    result = {"object": "list", "model": report.layout.model, "data": data, "usage": usage, "errors": errors}
    similarities = {} if cosines is None else {"similarities": [_numbers(row) for row in cosines]}
    return {**result, "layout": report.layout, **similarities}


def _summary(names: list[str], report: Report, chunks: bool, cosines: Vectors | None) -> None:
    def row(index: object, tokens: int | None, count: object, vector: Vectors | None, name: str) -> None:
        first = "" if vector is None else " ".join(f"{value:+.3f}" for value in vector[:3])
        print(f"{index:>5}  {'-' if tokens is None else tokens:>7}  {count:>6}  {first} …  {one_line(name)}")

    kept = {index: document for index, document in enumerate(report.documents) if document.vector is not None}
    width = len(_numbers(next(iter(kept.values())).vector))
    print(f"{embedding_trace.headline(report.layout)}, {width} dimensions")
    print(f"index   tokens  chunks  {'vector':22}  input")
    for index, document in kept.items():
        row(index, document.tokens, len(document.chunks), document.vector, names[index])
        for chunk in document.chunks if chunks else []:
            row("", chunk.tokens, "", chunk.vector, f"  characters {chunk.start}-{chunk.end}")
    if cosines is not None:
        print("\ncosine" + "".join(f"{index:>7}" for index in kept))
        for index in kept:
            print(f"{index:>5} " + "".join(f"{cosines[index, other]:7.3f}" for other in kept))
