"""Benchmark rows for the terminal, and as Markdown, JUnit XML or CSV."""

import csv
import io
import re
from typing import Any
from xml.etree import ElementTree

from rich.console import RenderableType
from rich.text import Text

from tokenglass.configs import SPECS, one_line, size
from tokenglass.diagnostics.bench import table
from tokenglass.diagnostics.bench.baseline import faults
from tokenglass.diagnostics.bench.table import RowData
from tokenglass.diagnostics.render import charts, markdown

_LONGEST_BAR_LABEL = 60
_MARKDOWN_PLOT_WIDTH = 80
_PATHS_AND_HOSTS = ("model", "url", "rpc", "lora", "mmproj", "model_draft")  # settings that Markdown leaves out
_REPLY_EXCERPT = 160
_MOST_CROSSTALK_LINES = 5
_NOT_IN_XML = re.compile("[\ud800-\udfff\ufffe\uffff]")
_FORMULA_STARTS = ("=", "+", "-", "@")  # a spreadsheet would run a cell that starts with one of these


def name(row: RowData) -> str:
    """Name a row by its test and its swept settings."""
    return " ".join([row["test"], *_swept_settings(row)])


def misses(row: RowData) -> list[str]:
    """Write a line for each turn that missed its expectation, and for replies that hold another request's mark."""
    lines = []
    for miss in row["missed"]:
        what = f"turn {miss['turn']} missed {miss['times']}×: {miss['cause']}"
        reply = repr(miss["reply"])[:_REPLY_EXCERPT]
        lines.append(f"{what}; the reply was {reply}; trace {miss['trace']}")
    for case in row.get("crosstalk", [])[:_MOST_CROSSTALK_LINES]:
        what = f"the reply to ticket {case['mark']} holds {case['other']}, another request's"
        lines.append(f"{what}; trace {case['trace']}")
    return lines


def _swept_settings(row: RowData) -> list[str]:
    return [f"{setting}={value}" for setting, value in row["swept"].items()]


def terminal(rows: list[RowData], width: int, table_width: int) -> list[RenderableType]:
    """Draw the table. With --kl-base, a plot of KL follows it; otherwise a sweep gets a bar chart of each test."""
    rows = table.with_labels(rows)
    headings, cells = table.headings_and_cells(rows)
    name_columns = sum(1 for heading in headings if heading == "test" or heading in rows[0]["swept"])
    parts: list[RenderableType] = []
    for grid in charts.grids(headings, cells, table_width, name_columns):
        parts += [grid, Text()]
    parts[-1] = Text(table.footnote(rows), "dim")
    if table.kl_base_groups(rows):
        plot = _kl_plot(rows, width)
        if plot is not None:
            parts += [Text(), plot]
        return parts
    for test in dict.fromkeys(row["test"] for row in rows):
        bars = [(_bar_label(row), row["avg_ts"]) for row in rows if row["test"] == test and row["avg_ts"]]
        if len(bars) > 1:
            parts += [Text(f"\n{one_line(test)}, tokens/s", "bold"), charts.bars(bars, width)]
    return parts


def _bar_label(row: RowData) -> str:
    label = " ".join(_swept_settings(row))
    if row["garbage"]:
        label += " GARBAGE"
    return one_line(label, _LONGEST_BAR_LABEL)


def _kl_plot(rows: list[RowData], width: int) -> Text | None:
    """Plot each configuration's KL from the --kl-base against its file's size, if at least two have both."""
    first_rows = [group[0] for group in table.kl_base_groups(rows)]
    scored = [row for row in first_rows if row["kl"] is not None and row["model_size"]]
    if len(scored) < 2:
        return None
    points = [(" ".join(row["swept"].values()), row["model_size"], row["kl"]) for row in scored]
    title = f"Mean KL vs {scored[0]['kl_reference']}, by file size"
    return charts.scatter(title, points, width, lambda file_size: size(round(file_size)))


def as_markdown(rows: list[RowData]) -> str:
    """Write the table and any plot, and then the hardware, build and settings that they were measured with."""
    rows = table.with_labels(rows)
    headings, cells = table.headings_and_cells(rows)
    parts = [markdown.table(headings, cells)]
    plot = _kl_plot(rows, _MARKDOWN_PLOT_WIDTH)
    if plot is not None:
        parts.append(markdown.code(plot.plain))
    parts.append(markdown.text(table.footnote(rows)))
    conditions = [f"- {subject}: {markdown.text(text)}" for subject, text in _conditions(rows).items()]
    parts.append("\n".join(conditions))
    return "\n\n".join(parts) + "\n"


def _conditions(rows: list[RowData]) -> dict[str, str]:
    """Describe the hardware, the builds and the settings."""
    environment = rows[0]["environment"]
    has_server = any(row["settings"]["url"] for row in rows)
    hardware_subject = "Hardware of the client" if has_server else "Hardware"
    builds = dict.fromkeys(row["environment"]["build"] for row in rows if row["environment"]["build"])
    settings = " ".join(_changed_flags(rows[0])) or "otherwise the defaults"
    if environment["threads"]:
        settings = f"{environment['threads']} threads, context {rows[0]['kv_capacity']}; {settings}"
    return {
        hardware_subject: f"{environment['hardware']}; {environment['platform']}",
        "Build": "; ".join([f"Tokenglass {environment['tokenglass']}", *builds]),
        "Settings": settings,
    }


def _changed_flags(row: RowData) -> list[str]:
    """The settings that are not at their defaults, as flags. Those that were swept have columns of their own."""
    flags = []
    for setting, value in row["settings"].items():
        if setting in _PATHS_AND_HOSTS or setting in row["swept"]:
            continue
        spec = SPECS[setting]
        if value not in (spec.default, []):
            flags.append(spec.as_flag(value))
    return flags


def as_junit(rows: list[RowData], require_expected: bool) -> str:
    """Write a test suite with a test case for each row."""
    suite = ElementTree.Element("testsuite", name="tokenglass bench", tests=str(len(rows)))
    for row in table.with_labels(rows):
        suite.append(_test_case(row, require_expected))
    suite.set("failures", str(len(suite.findall("*/failure"))))
    suite.set("errors", str(len(suite.findall("*/error"))))
    ElementTree.indent(suite)
    return ElementTree.tostring(suite, "unicode", xml_declaration=True) + "\n"


def _test_case(row: RowData, require_expected: bool) -> ElementTree.Element:
    """Make a row's test case: an error if it could not be measured, a failure if it has faults, and its figures."""
    case = ElementTree.Element("testcase", classname=_xml_text(row["label"]), name=_xml_text(name(row)))
    if row["error"]:
        tag = "error"
        message = row["error"]
    else:
        tag = "failure"
        message = "; ".join(faults(row, require_expected))
    if message:
        problem = ElementTree.SubElement(case, tag, message=_xml_text(message))
        problem.text = "\n".join(_xml_text(line) for line in misses(row))
    figures = [f"{heading}: {cell}" for heading, cell in table.row_line(row).items() if cell]
    output = ElementTree.SubElement(case, "system-out")
    output.text = _xml_text(", ".join(figures))
    return case


def _xml_text(text: str) -> str:
    return _NOT_IN_XML.sub("\ufffd", one_line(text))


def as_csv(rows: list[RowData]) -> str:
    """Write a line for each row, with a column for every key that any row has."""
    lines = [_csv_line(row) for row in rows]
    columns: dict[str, None] = {}
    for line in lines:
        columns |= dict.fromkeys(line)
    output = io.StringIO()
    writer = csv.DictWriter(output, list(columns), lineterminator="\n")
    writer.writeheader()
    writer.writerows(lines)
    return output.getvalue()


def _csv_line(row: RowData) -> dict[str, Any]:
    """Flatten a row. Nested keys are joined with dots, and the samples of latency are left to the JSON."""
    line: dict[str, Any] = {}
    for key, value in row.items():
        if key == "samples":
            continue
        if key in ("missed", "crosstalk", "failures"):
            line[key] = len(value)
        elif key == "findings":
            line[key] = _csv_cell(list(value))
        elif isinstance(value, dict):
            for inner_key, inner_value in value.items():
                line[f"{key}.{inner_key}"] = _csv_cell(inner_value)
        else:
            line[key] = _csv_cell(value)
    return line


def _csv_cell(value: Any) -> Any:
    """Join a list with spaces, and keep a text on one line and from being run as a formula."""
    if isinstance(value, list | tuple):
        value = " ".join(str(part) for part in value)
    if not isinstance(value, str):
        return value
    if value.lstrip().startswith(_FORMULA_STARTS):
        return "'" + one_line(value)
    return one_line(value)
