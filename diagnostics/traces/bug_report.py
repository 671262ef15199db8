"""A recorded reply as a Markdown bug report: whole, without any text, or with only what shows its fault."""

import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Any

from tokenglass.configs import SPECS
from tokenglass.configs.origins import Origin
from tokenglass.diagnostics.detectors.findings import Finding
from tokenglass.diagnostics.recording import Recording
from tokenglass.diagnostics.render import markdown
from tokenglass.diagnostics.traces import redacted, report
from tokenglass.engine.remote.bodies import curl, without_identity
from tokenglass.engine.remote.command_secrets import without_secrets
from tokenglass.engine.system.machine import environment

_MAX_ROWS = 60  # of tokens, and of batches
_REVEALING_COLUMNS = ("norm", "fingerprint")  # a token can be looked up by either
_VERDICT_DETAILS = ("culprit", "setting", "flag", "first_token", "first_layer")

Blocks = list[str]  # headings, paragraphs, tables and code, each as Markdown


def whole(recording: Recording) -> str:
    """The report with the conversation, the reply and every setting."""
    overview = report.facts(recording) | _file_and_environment(recording)
    blocks = [_table_without_heads(overview.items())]
    if recording.verdict:
        blocks += _verdict(recording.verdict, recording.verdict["summary"])
        blocks += _evidence(recording.verdict)
    blocks += _reproduction(recording)
    blocks += _findings(recording)
    blocks += _texts(recording)
    blocks += _embedding_path(recording, left_out=())
    blocks += _images(recording)
    blocks += _settings(recording)
    return _document(blocks)


def without_text(recording: Recording) -> str:
    """The report with only what `redacted` lets through."""
    blocks = [_redacted_overview(recording)]
    if recording.verdict:
        verdict = redacted.verdict(recording.verdict)
        blocks += [_verdict_heading(verdict), _verdict_basis(verdict)]
        details = [(key, verdict[key]) for key in _VERDICT_DETAILS if verdict[key] is not None]
        if details:
            blocks.append(_table_without_heads(details))
    blocks += _redacted_details(recording)
    return _document(blocks)


def smallest(recording: Recording) -> str:
    """The report on a reply that `why` has judged: of a server's conversation, only the smallest request that fails.

    A local prompt is not shrunk, so its report is the whole one.
    """
    verdict = recording.verdict
    if not verdict or not recording.remote:
        return whole(recording)
    smallest_reply = verdict["evidence"].get("smallest_reply")
    summary = verdict["summary"]
    if recording.error:  # its words can quote the whole conversation
        smallest_error = smallest_reply["error"] if smallest_reply else None
        substitute = smallest_error or redacted.error(recording)
        summary = summary.replace(recording.error.rstrip("."), substitute.rstrip("."))

    blocks = [_redacted_overview(recording)]
    blocks += _verdict(verdict, summary)
    if smallest_reply:
        outcome = smallest_reply["text"] or smallest_reply["error"] or "(no text)"
        blocks += _reproduction(recording)
        blocks += ["It gave:", markdown.code(outcome)]
    else:
        blocks += ["## To reproduce", "No request was seen to fail again. `tokenglass trace export` has the whole one."]
    blocks += _redacted_details(recording)
    return _document(blocks)


def _document(blocks: Blocks) -> str:
    return "\n\n".join(["# Tokenglass report", *blocks]) + "\n"


def _table_without_heads(rows: Iterable[tuple[str, object]]) -> str:
    return markdown.table(["", ""], rows)


def _without_home(value: object) -> str:
    """A value as text, with ~ for the home folder, which has the user's name."""
    text = "" if value is None else str(value)
    home = Path.home()
    if not home.name:  # it is the root, which every path starts with
        return text
    return text.replace(f"{home}{os.sep}", f"~{os.sep}")


def _file_and_environment(recording: Recording) -> dict[str, Any]:
    """The name of a local model's file, and the machine on which `why` ran, or else this one."""
    facts: dict[str, Any] = {}
    if recording.loaded and not recording.remote:
        facts["file"] = PurePath(recording.loaded.source).name
    if recording.verdict:
        facts |= recording.verdict["environment"]
    else:
        facts["exported on"] = ", ".join(f"{name} {value}" for name, value in environment().items())
    return facts


def _verdict_heading(verdict: dict[str, Any]) -> str:
    name = verdict["verdict"].replace("_", " ")
    return f"## Verdict: {markdown.text(name)}"


def _verdict_basis(verdict: dict[str, Any]) -> str:
    return markdown.text(f"Judged by {verdict['reference']}, which cannot see {verdict['blind_to']}.")


def _verdict(verdict: dict[str, Any], summary: str) -> Blocks:
    conclusion = markdown.text(_without_home(f"{summary} {verdict['advice']}"))
    steps = [f"{number}. {markdown.text(_without_home(step))}" for number, step in enumerate(verdict["steps"], 1)]
    return [_verdict_heading(verdict), conclusion, _verdict_basis(verdict), "\n".join(steps)]


def _evidence(verdict: dict[str, Any]) -> Blocks:
    """A verdict's evidence, without the smallest request, which the command to reproduce it holds."""
    evidence = {key: value for key, value in verdict["evidence"].items() if key != "smallest_request"}
    if not evidence:
        return []
    return [markdown.code(json.dumps(evidence, indent=1, ensure_ascii=False), "json")]


def _reproduction(recording: Recording) -> Blocks:
    """The verdict's command, or else one that sends a server the same request. A local reply has only the first."""
    exchange = recording.prompt.exchange if recording.prompt else None
    if recording.verdict:
        command = _without_launch_secrets(recording.verdict["reproduce"])
    elif recording.loaded and exchange:
        anonymous = replace(exchange, body=without_identity(exchange.body))
        command = curl(recording.loaded.source.removesuffix("/v1"), anonymous)
    else:
        return []
    return ["## To reproduce", markdown.code(command, "sh")]


def _without_launch_secrets(command: str) -> str:
    """Mask the line that starts a server again, since a verdict from an earlier release kept more of its secrets."""
    launch, separator, request = command.partition(" &\ncurl ")
    if not separator:
        return command
    return without_secrets(launch) + separator + request


def _findings(recording: Recording) -> Blocks:
    rows = [(finding.kind, _span(finding), finding.message, finding.cause) for finding in recording.findings]
    return _findings_section(["Kind", "Characters", "PromptImage", "Likely cause"], rows)


def _findings_section(heads: list[str], rows: Sequence[Sequence[str]]) -> Blocks:
    return ["## Findings", markdown.table(heads, rows) if rows else "None."]


def _span(finding: Finding) -> str:
    return f"{finding.start}-{finding.end}"


def _texts(recording: Recording) -> Blocks:
    """The prompt, the reply, and the decode buffers around its first finding."""
    if not recording.prompt:
        return []
    prompt = recording.prompt.text
    if not prompt:
        prompt = "\n".join(f"{message.role}: {message.content}" for message in recording.request.messages)
    first, _ = report.focus(recording, _MAX_ROWS)
    tokens = recording.tokens[first : first + _MAX_ROWS]
    rows = [report.token_row(index, token) for index, token in enumerate(tokens, first)]
    unit = "chunk" if recording.remote else "token"
    return [
        "## Prompt",
        markdown.code(prompt),
        "## Reply",
        markdown.code(recording.text),
        "## Decode buffers",
        f"{len(tokens)} of {len(recording.tokens)} {unit}s, from {unit} {first}.",
        markdown.table(report.TOKEN_HEADS, rows),
    ]


def _embedding_path(recording: Recording, left_out: tuple[str, ...]) -> Blocks:
    """The table of the batches' inputs, without the columns that are `left_out`."""
    _, batches = report.focus(recording, _MAX_ROWS)
    if not batches:
        return []
    columns = [column for column, head in enumerate(report.BATCH_HEADS) if head not in left_out]
    heads = [report.BATCH_HEADS[column] for column in columns]
    rows = []
    for batch in batches:
        for cells in report.batch_rows(batch):
            rows.append([cells[column] for column in columns])
    return ["## Embedding path", markdown.table(heads, rows)]


def _images(recording: Recording) -> Blocks:
    rows = list(report.tile_rows(recording.batches))
    return ["## Images", markdown.table(report.TILE_HEADS, rows)] if rows else []


def _settings(recording: Recording) -> Blocks:
    settings = recording.request.settings
    values = settings.values() | {"model": PurePath(settings.model or "").name}
    rows = [(name, _without_home(values[name]), settings.origin(name)) for name in _setting_names(recording)]
    return _settings_section(rows)


def _settings_section(rows: Iterable[Sequence[object]]) -> Blocks:
    return ["## Settings", markdown.table(["Setting", "Value", "From"], rows)]


def _setting_names(recording: Recording) -> list[str]:
    """The settings to list. Of a tapped request, only those that it gave: the others are the server's own."""
    exchange = recording.prompt.exchange if recording.prompt else None
    if exchange and exchange.tapped:
        return [name for name in SPECS if not recording.request.settings.comes_from(name, Origin.DEFAULT)]
    return list(SPECS)


def _redacted_overview(recording: Recording) -> str:
    """The table that opens a report, with nothing that could quote the conversation or name a path."""
    overview: dict[str, object] = {}
    loaded = recording.loaded
    if loaded:
        names = (
            redacted.model_name(loaded.title or loaded.name),
            redacted.plain(loaded.architecture),
            redacted.plain(loaded.quantisation),
            redacted.plain(loaded.fingerprint),
        )
        overview["model"] = ", ".join(filter(None, names))
        overview["build"] = redacted.plain(loaded.build) or "unavailable"
    overview |= report.figures(recording)
    if recording.error:
        overview["error"] = redacted.error(recording)
    for name, value in _file_and_environment(recording).items():
        overview[name] = redacted.plain(value)
    return _table_without_heads(overview.items())


def _redacted_details(recording: Recording) -> Blocks:
    """The findings, the embedding path and the settings, without what could give the text away."""
    findings = [(finding.kind, _span(finding)) for finding in recording.findings]
    settings = recording.request.settings
    setting_rows = [
        (name, redacted.setting(settings, name), redacted.origin(settings, name)) for name in _setting_names(recording)
    ]
    return [
        *_findings_section(["Kind", "Characters"], findings),
        *_embedding_path(recording, left_out=_REVEALING_COLUMNS),
        *_settings_section(setting_rows),
    ]
