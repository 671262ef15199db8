"""Benchmark rows as a table, a chart, Markdown or CSV."""

import csv
import io
import re
from collections import Counter
from typing import Any
from xml.etree import ElementTree as xml

from rich.console import RenderableType
from rich.text import Text

from tokenglass.configs import MIB, SPECS, one_line, size
from tokenglass.diagnostics.bench.baseline import faults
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
        notes.append(f"{earlier['change']:+.0%}")
    if kind := (row.get("baseline") or {}).get("regression"):
        notes.append(f"REGRESSION ({kind})")
    if row["avg_ts"] is None and row["settings"]["url"] and not row["error"]:
        notes.append("no speed: the server reports too little")
    notes += [f"{row['failed']} failed"] if row.get("failed") else []
    return ", ".join(notes + ([f"failed: {row['error']}"] if row["error"] else []))


def _labelled(rows: list[Data]) -> list[Data]:
    """Each with what was `swept`, in words. Two files of one name are told apart by their paths."""
    files = {(row["label"], row["settings"]["model"]) for row in rows if not row["settings"]["url"]}
    twice = {label for label, count in Counter(label for label, _ in files).items() if count > 1}
    found = []
    for row in rows:
        swept = {name: str(value) for name, value in row["swept"].items()}
        if "model" in swept or "kl_tokens" in row:
            swept["model"] = row["settings"]["model"] if row["label"] in twice else row["label"]
        found.append(row | {"swept": swept})
    return found


def _figure(row: Data, key: str, form: str) -> str:
    return "" if row.get(key) is None else format(row[key], form)


def _memory(row: Data) -> Data:
    parts = "/".join(f"{count / MIB:.0f}" for count in (row["memory_bytes"] or {}).values())
    return {
        "memory": size(row["peak_memory_bytes"]) if row["peak_memory_bytes"] else "",
        "weights/cache/compute MiB": parts,
    }


def _tokens(row: Data) -> str:
    """Really used, by a sample or under load by a request."""
    share = max(1, row.get("completed", 0)) if "completed" in row else 1
    keys = (
        ("total_input_tokens", "total_output_tokens") if "completed" in row else ("prompt_tokens", "completion_tokens")
    )
    return "+".join(f"{row[key] / share:.0f}" for key in keys) if all(row.get(key) for key in keys) else ""


def _timing(row: Data) -> Data:
    loaded = "completed" in row
    return {
        **row["swept"],
        "test": row["test"],
        "tokens": _tokens(row),
        "t/s": _speed(row),
        "t/s each": _figure(row, "per_request_ts", ".1f"),
        "requests/s": _figure(row, "request_throughput", ".2f"),
        "prefill t/s": f"{row['prefill_ts']:.1f}" if row["prefill_ts"] and not row["n_prompt"] else "",
        "first token ms": _latency(row["ttft_ms"]),
        f"{row['itl_between'][:-1]} gap ms": _latency(row["itl_ms"]),
        "request ms": _latency(row["e2el_ms"]) if loaded else "",
        "load ms": f"{row['load_ms']:.0f}" if row["load_ms"] else "",
        **_memory(row),
        "KV": f"{row['kv_used']}/{row['kv_capacity']}" if row.get("kv_used") else "",
        "KL vs own CPU run": _figure(row, "kl", ".2g"),
        "notes": _notes(row),
    }


def _files(rows: list[Data]) -> list[list[Data]]:
    """The rows of each configuration, if there is a --kl-base."""
    groups: dict[str, list[Data]] = {}
    for row in rows if any("kl_tokens" in row for row in rows) else ():
        groups.setdefault(str(row["swept"]), []).append(row)
    return list(groups.values())


def _choice(group: list[Data]) -> Data:
    row = max(group, key=lambda each: each["peak_memory_bytes"] or 0)
    return {
        **row["swept"],
        "size": size(row["model_size"]) if row["model_size"] else "",
        "bits": _figure(row, "bits_per_weight", ".2f"),
        **_memory(row),
        **{f"{each['test']} t/s": _speed(each) for each in group},
        f"KL vs {row.get('kl_reference')}": " ± ".join(
            filter(None, (_figure(row, "kl", ".3g"), _figure(row, "kl_error", ".2g")))
        ),
        "p99": _figure(row, "kl_p99", ".3g"),
        "same top": _figure(row, "same_top_token", ".1%"),
        "perplexity": _figure(row, "perplexity", ".2f"),
        "notes": "; ".join(dict.fromkeys(filter(None, map(_notes, group)))),
    }


def _cells(rows: list[Data]) -> tuple[list[str], list[list[str]]]:
    """Columns that no row has a figure for are left out."""
    lines = [*map(_choice, _files(rows))] or [*map(_timing, rows)]
    order = sorted(dict.fromkeys(h for line in lines for h in line), key=lambda head: head == "notes")
    heads = [head for head in order if any(line.get(head) for line in lines)]
    return heads, [[line.get(head, "") for head in heads] for line in lines]


def _plot(rows: list[Data], width: int) -> list[Text]:
    scored = [group[0] for group in _files(rows) if group[0]["kl"] is not None and group[0]["model_size"]]
    points = [(" ".join(row["swept"].values()), row["model_size"], row["kl"]) for row in scored]
    if len(points) < 2:
        return []
    return [
        charts.scatter(f"Mean KL vs {scored[0]['kl_reference']}, by file size", points, width, lambda x: size(round(x)))
    ]


def _footnote(rows: list[Data]) -> str:
    if row := next((row for row in rows if "kl_tokens" in row), None):
        return "KL is over {kl_tokens:,} tokens; the reference's perplexity is {reference_perplexity}.".format(**row)
    marked = [row for row in rows if row.get("completed")]
    echoed, replies = (sum(row[key] for row in marked) for key in ("marks_echoed", "completed"))
    crossed = sum(len(row["crosstalk"]) for row in marked)
    marks = f" Of {replies} replies, {echoed} hold their own request's mark and {crossed} another's." * bool(marked)
    return f"Latencies are median/p95/p99, as samples allow.{marks}"


def terminal(rows: list[Data], width: int) -> list[RenderableType]:
    """The table; and the plot of a --kl-base, or for a sweep a chart of each test."""
    rows = _labelled(rows)
    parts: list[RenderableType] = [grid(*_cells(rows)), Text(_footnote(rows), "dim")]
    for test in () if _files(rows) else dict.fromkeys(row["test"] for row in rows):
        timed = [row for row in rows if row["test"] == test and row["avg_ts"]]
        labels = [" ".join(f"{n}={v}" for n, v in row["swept"].items()) + " GARBAGE" * row["garbage"] for row in timed]
        bars = [(one_line(label, 60), row["avg_ts"]) for label, row in zip(labels, timed, strict=True)]
        if len(bars) > 1:
            parts += [Text(f"\n{one_line(test)}, tokens/s", "bold"), charts.bars(bars, width)]
    return [*parts, *(part for plot in _plot(rows, width) for part in (Text(), plot))]


def as_markdown(rows: list[Data]) -> str:
    rows, where = _labelled(rows), rows[0]["environment"]
    hidden = ("model", "url", "rpc", "lora", "mmproj", "model_draft", *rows[0]["swept"])  # paths and hosts, or columns
    given = [
        SPECS[n].as_flag(v)
        for n, v in rows[0]["settings"].items()
        if n not in hidden and v not in (SPECS[n].default, [])
    ]
    builds = dict.fromkeys(filter(None, (row["environment"]["build"] for row in rows)))
    facts = {
        "Hardware"
        + " of the client" * any(row["settings"]["url"] for row in rows): f"{where['hardware']}; {where['platform']}",
        "Build": "; ".join([f"Tokenglass {where['tokenglass']}", *builds]),
    }
    threads = [f"{where['threads']} threads, context {rows[0]['kv_capacity']}"] * bool(where["threads"])
    facts["Settings"] = "; ".join([*threads, " ".join(given) or "otherwise the defaults"])
    parts = [
        markdown.table(*_cells(rows)),
        *(markdown.code(plot.plain) for plot in _plot(rows, 80)),
        markdown.text(_footnote(rows)),
    ]
    return "\n\n".join([*parts, "\n".join(f"- {name}: {markdown.text(text)}" for name, text in facts.items())]) + "\n"


def name(row: Data) -> str:
    return " ".join([row["test"], *(f"{key}={value}" for key, value in row["swept"].items())])


def misses(row: Data) -> list[str]:
    """A line for each turn that missed its expectation, and for each reply that holds another request's mark."""
    found = [
        "turn {turn} missed {times}×: {cause}; the reply was {reply!r:.160}; trace {trace}".format(**m)
        for m in row["missed"]
    ]
    return found + [
        f"the reply to ticket {c['mark']} holds {c['other']}, another request's; trace {c['trace']}"
        for c in row.get("crosstalk", ())[:5]
    ]


def as_junit(rows: list[Data], require_expected: bool) -> str:
    """A test case for each row."""
    suite = xml.Element("testsuite", name="tokenglass bench", tests=str(len(rows)))
    for row in _labelled(rows):
        case = xml.SubElement(suite, "testcase", classname=_xml(row["label"]), name=_xml(name(row)))
        if row["error"] or (found := faults(row, require_expected)):
            tag, message = ("error", row["error"]) if row["error"] else ("failure", "; ".join(found))
            xml.SubElement(case, tag, message=_xml(message)).text = "\n".join(map(_xml, misses(row)))
        xml.SubElement(case, "system-out").text = _xml(", ".join(f"{k}: {v}" for k, v in _timing(row).items() if v))
    suite.attrib |= {f"{tag}s": str(len(suite.findall(f"*/{tag}"))) for tag in ("failure", "error")}
    xml.indent(suite)
    return xml.tostring(suite, "unicode", xml_declaration=True) + "\n"


def _xml(text: str) -> str:
    return re.sub("[\ud800-\udfff\ufffe\uffff]", "\ufffd", one_line(text))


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
            if key in ("missed", "crosstalk", "failures"):
                line[key] = len(value)
            elif key == "findings":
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
