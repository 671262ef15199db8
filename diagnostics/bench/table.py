"""The cells of a benchmark's table, and its footnote. `formats.py` lays them out.

The table has a line for each row. With --kl-base, it has one for each configuration, with a column for each test.
"""

from collections import Counter
from typing import Any

from tokenglass.configs import MIB, size

RowData = dict[str, Any]  # from `Row.data`, with a `baseline` if there is one
Line = dict[str, str]  # the cells of a line, by their columns' headings

_WHOLE_MILLISECONDS = 100  # a latency from here on is shown without a decimal


def with_labels(rows: list[RowData]) -> list[RowData]:
    """Copy the rows, with their `swept` values as text. A model is shown by its label; two of one label, by path."""
    files = {(row["label"], row["settings"]["model"]) for row in rows if not row["settings"]["url"]}
    files_by_label = Counter(label for label, _ in files)
    labelled = []
    for row in rows:
        swept = {name: str(value) for name, value in row["swept"].items()}
        if "model" in swept or _has_kl_base(row):
            is_ambiguous = files_by_label[row["label"]] > 1
            swept["model"] = row["settings"]["model"] if is_ambiguous else row["label"]
        labelled.append(row | {"swept": swept})
    return labelled


def kl_base_groups(rows: list[RowData]) -> list[list[RowData]]:
    """Group the rows by configuration. There are no groups unless the benchmark had a --kl-base."""
    if not any(_has_kl_base(row) for row in rows):
        return []
    groups: dict[str, list[RowData]] = {}
    for row in rows:
        groups.setdefault(str(row["swept"]), []).append(row)
    return list(groups.values())


def headings_and_cells(rows: list[RowData]) -> tuple[list[str], list[list[str]]]:
    """Make the table. A column that no line has a figure for is left out, and the notes come last."""
    groups = kl_base_groups(rows)
    lines = [_configuration_line(group) for group in groups] if groups else [row_line(row) for row in rows]
    all_headings: dict[str, None] = {}
    for line in lines:
        all_headings |= dict.fromkeys(line)
    headings = [heading for heading in all_headings if any(line.get(heading) for line in lines)]
    if "notes" in headings:
        headings.remove("notes")
        headings.append("notes")
    cells = []
    for line in lines:
        cells.append([line.get(heading, "") for heading in headings])
    return headings, cells


def row_line(row: RowData) -> Line:
    """The line of one test under one configuration."""
    gap_heading = "chunk gap ms" if row["itl_between"] == "chunks" else "token gap ms"
    # In a prompt test, the prefill speed is already the row's own.
    shows_prefill = row["prefill_ts"] and not row["n_prompt"]
    return {
        **row["swept"],
        "test": row["test"],
        "tokens": _token_counts(row),
        "t/s": _speed(row),
        "t/s each": _figure(row, "per_request_ts", ".1f"),
        "requests/s": _figure(row, "request_throughput", ".2f"),
        "prefill t/s": f"{row['prefill_ts']:.1f}" if shows_prefill else "",
        "first token ms": _latencies(row["ttft_ms"]),
        gap_heading: _latencies(row["itl_ms"]),
        "request ms": _latencies(row["e2el_ms"]) if _is_under_load(row) else "",
        "load ms": f"{row['load_ms']:.0f}" if row["load_ms"] else "",
        **_memory_cells(row),
        "KV": f"{row['kv_used']}/{row['kv_capacity']}" if row.get("kv_used") else "",
        "KL vs own CPU run": _figure(row, "kl", ".2g"),
        "notes": _notes(row),
    }


def _configuration_line(group: list[RowData]) -> Line:
    """The line of one configuration under --kl-base. Its memory is that of the test that took the most."""
    largest = max(group, key=lambda row: row["peak_memory_bytes"] or 0)
    kl_parts = [_figure(largest, "kl", ".3g"), _figure(largest, "kl_error", ".2g")]
    distinct_notes = dict.fromkeys(_notes(row) for row in group)
    return {
        **largest["swept"],
        "size": size(largest["model_size"]) if largest["model_size"] else "",
        "bits": _figure(largest, "bits_per_weight", ".2f"),
        **_memory_cells(largest),
        **{f"{row['test']} t/s": _speed(row) for row in group},
        f"KL vs {largest.get('kl_reference')}": " ± ".join(part for part in kl_parts if part),
        "p99": _figure(largest, "kl_p99", ".3g"),
        "same top": _figure(largest, "same_top_token", ".1%"),
        "perplexity": _figure(largest, "perplexity", ".2f"),
        "notes": "; ".join(notes for notes in distinct_notes if notes),
    }


def footnote(rows: list[RowData]) -> str:
    """Say how to read the table's figures."""
    for row in rows:
        if _has_kl_base(row):
            perplexity = row["reference_perplexity"]
            return f"KL is over {row['kl_tokens']:,} tokens; the reference's perplexity is {perplexity}."
    text = "Latencies are median/p95/p99, as samples allow."
    under_load = [row for row in rows if row.get("completed")]
    if under_load:
        replies = sum(row["completed"] for row in under_load)
        own_mark = sum(row["marks_echoed"] for row in under_load)
        other_mark = sum(len(row["crosstalk"]) for row in under_load)
        text += f" Of {replies} replies, {own_mark} hold their own request's mark and {other_mark} another's."
    return text


def _has_kl_base(row: RowData) -> bool:
    return "kl_tokens" in row


def _is_under_load(row: RowData) -> bool:
    return "completed" in row


def _figure(row: RowData, key: str, format_spec: str) -> str:
    value = row.get(key)
    return "" if value is None else format(value, format_spec)


def _speed(row: RowData) -> str:
    if row["avg_ts"] is None:
        return ""
    if row["stddev_ts"] is None:
        return f"{row['avg_ts']:.1f}"
    return f"{row['avg_ts']:.1f} ± {row['stddev_ts']:.1f}"


def _latencies(percentiles: dict[str, float | None]) -> str:
    """Write median/p95/p99, as far as they are known."""
    return "/".join(_milliseconds(value) for value in percentiles.values() if value is not None)


def _milliseconds(value: float) -> str:
    return f"{value:.0f}" if value >= _WHOLE_MILLISECONDS else f"{value:.1f}"


def _token_counts(row: RowData) -> str:
    """Write the prompt and reply tokens that were really used, by a sample or, under load, by the mean request."""
    if _is_under_load(row):
        prompt_tokens = row.get("total_input_tokens")
        reply_tokens = row.get("total_output_tokens")
        requests = max(1, row["completed"])
    else:
        prompt_tokens = row.get("prompt_tokens")
        reply_tokens = row.get("completion_tokens")
        requests = 1
    if not prompt_tokens or not reply_tokens:
        return ""
    return f"{prompt_tokens / requests:.0f}+{reply_tokens / requests:.0f}"


def _memory_cells(row: RowData) -> Line:
    buffers = row["memory_bytes"] or {}
    return {
        "memory": size(row["peak_memory_bytes"]) if row["peak_memory_bytes"] else "",
        "weights/cache/compute MiB": "/".join(f"{buffer_bytes / MIB:.0f}" for buffer_bytes in buffers.values()),
    }


def _notes(row: RowData) -> str:
    """List whatever else there is to say of a row: its faults, and how it compares with the baseline."""
    notes = []
    if row["garbage"]:
        notes.append("GARBAGE")
    notes.extend(row["findings"])
    if row["expected"]:
        notes.append(f"expected {row['expected']['met']}/{row['expected']['total']}")
    comparison = row.get("baseline") or {}
    if comparison.get("change") is not None:
        notes.append(f"{comparison['change']:+.0%}")
    if comparison.get("regression"):
        notes.append(f"REGRESSION ({comparison['regression']})")
    if row["avg_ts"] is None and row["settings"]["url"] and not row["error"]:
        notes.append("no speed: the server reports too little")
    if row.get("failed"):
        notes.append(f"{row['failed']} failed")
    if row["error"]:
        notes.append(f"failed: {row['error']}")
    return ", ".join(notes)
