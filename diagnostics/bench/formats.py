"""Benchmark rows as a table, a chart, Markdown or CSV."""

import csv
import io
from typing import Any

from rich.console import RenderableType
from rich.text import Text

from tokenglass.configs import one_line, size
from tokenglass.diagnostics.render import charts, markdown
from tokenglass.diagnostics.render.charts import grid

Data = dict[str, Any]


def _speed(row: Data) -> str:
    if row["avg_ts"] is None:
        return ""
    return f"{row['avg_ts']:.1f}" + ("" if row["stddev_ts"] is None else f" ± {row['stddev_ts']:.1f}")


def _latency(spread: Data) -> str:
    return "/".join(f"{value:.{0 if value >= 100 else 1}f}" for value in spread.values() if value is not None)


def _notes(row: Data) -> str:
    notes = ["GARBAGE"] * row["garbage"] + list(row["findings"])
    if expected := row["expected"]:
        notes.append(f"expected {expected['met']}/{expected['total']}")
    if (earlier := row.get("baseline")) and earlier["change"] is not None:
        notes.append(f"{earlier['change']:+.0%}" + " REGRESSION" * bool(earlier["regression"]))
    return ", ".join(notes + ([f"failed: {row['error']}"] if row["error"] else []))


def _swept(row: Data) -> Data:
    swept = dict(row["swept"])
    if "model" in swept:  # its name is shorter than its path
        swept["model"] = f"{row['model']} {row['environment']['quantisation'] or ''}"
    return swept


def _cells(rows: list[Data]) -> tuple[list[str], list[list[str]]]:
    """Columns that no row has a figure for are left out."""
    lines = [
        {
            **{name: str(value) for name, value in _swept(row).items()},
            "test": row["test"],
            "t/s": _speed(row),
            "prefill t/s": f"{row['prefill_ts']:.1f}" if row["prefill_ts"] and not row["n_prompt"] else "",
            "first token ms": _latency(row["ttft_ms"]),
            f"{row['itl_between'][:-1]} gap ms": _latency(row["itl_ms"]),
            "load ms": f"{row['load_ms']:.0f}" if row["load_ms"] else "",
            "memory": size(row["peak_memory_bytes"]) if row["peak_memory_bytes"] else "",
            "KV": f"{row['kv_used']}/{row['kv_capacity']}" if row.get("kv_used") else "",
            "KL": "" if row["kl"] is None else f"{row['kl']:.2g}",
            "notes": _notes(row),
        }
        for row in rows
    ]
    heads = [head for head in dict.fromkeys(h for line in lines for h in line) if any(line.get(head) for line in lines)]
    return heads, [[line.get(head, "") for head in heads] for line in lines]


def terminal(rows: list[Data], width: int) -> list[RenderableType]:
    """The table, and for a sweep a chart of each test."""
    parts: list[RenderableType] = [grid(*_cells(rows)), Text("Latencies are median/p95/p99, as samples allow.", "dim")]
    for test in dict.fromkeys(row["test"] for row in rows):
        timed = [row for row in rows if row["test"] == test and row["avg_ts"]]
        labels = [" ".join(f"{n}={v}" for n, v in _swept(row).items()) + " GARBAGE" * row["garbage"] for row in timed]
        bars = [(one_line(label, 60), row["avg_ts"]) for label, row in zip(labels, timed, strict=True)]
        if len(bars) > 1:
            parts += [Text(f"\n{one_line(test)}, tokens/s", "bold"), charts.bars(bars, width)]
    return parts


def as_markdown(rows: list[Data]) -> str:
    return markdown.table(*_cells(rows)) + "\n"


def _cell(value: Any) -> Any:
    if isinstance(value, list | tuple):
        value = " ".join(map(str, value))
    if isinstance(value, str):  # a spreadsheet would run these as formulas
        return "'" * value.lstrip().startswith(("=", "+", "-", "@")) + one_line(value)
    return value


def as_csv(rows: list[Data]) -> str:
    """Nested keys are joined with dots. Latency samples are only in the JSON."""
    lines = []
    for row in rows:
        line = {}
        for key, value in row.items():
            if key == "findings":
                line[key] = _cell(list(value))
            elif isinstance(value, dict):
                line |= {f"{key}.{name}": _cell(inner) for name, inner in value.items() if key != "samples"}
            else:
                line[key] = _cell(value)
        lines.append(line)
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(key for line in lines for key in line)), lineterminator="\n")
    writer.writeheader()
    writer.writerows(lines)
    return text.getvalue()
