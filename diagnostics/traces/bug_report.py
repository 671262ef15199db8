"""A recorded reply as a Markdown bug report: whole, without any text, or with only what shows its fault."""

import json
import os
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path, PurePath
from typing import Any

from tokenglass.configs import SPECS
from tokenglass.configs.origins import Origin
from tokenglass.diagnostics.recording import Recording
from tokenglass.diagnostics.render import markdown as md
from tokenglass.diagnostics.traces import redacted, report
from tokenglass.engine.remote.bodies import curl, without_identity
from tokenglass.engine.remote.command_secrets import public
from tokenglass.engine.system.machine import environment

_ROWS = 60
_TELLING = ("norm", "fingerprint")  # a token can be looked up by either


def whole(recording: Recording) -> str:
    """With the conversation, the reply and every setting."""
    overview = report.facts(recording) | _file(recording) | _environment(recording)
    parts = [md.table(["", ""], overview.items())]
    if verdict := recording.verdict:
        evidence = {key: value for key, value in verdict["evidence"].items() if key != "smallest_request"}
        parts += _verdict(verdict, verdict["summary"])
        if evidence:
            parts.append(md.code(json.dumps(evidence, indent=1, ensure_ascii=False), "json"))
    parts += _reproduction(recording)
    findings = [(each.kind, f"{each.start}-{each.end}", each.message, each.cause) for each in recording.findings]
    parts += [
        "## Findings",
        md.table(["Kind", "Characters", "Seen", "Likely cause"], findings) if findings else "None.",
    ]
    parts += _texts(recording)
    parts += _embedding_path(recording, left_out=())
    if tiles := list(report.tile_rows(recording.batches)):
        parts += ["## Images", md.table(report.TILE_HEADS, tiles)]
    settings = recording.request.settings
    values = settings.values() | {"model": PurePath(settings.model or "").name}
    rows = [(name, _without_home(values[name]), settings.origin(name)) for name in _setting_names(recording)]
    return _document(*parts, "## Settings", md.table(["Setting", "Value", "From"], rows))


def without_text(recording: Recording) -> str:
    """Only what `redacted` lets through."""
    parts = [_safe_overview(recording)]
    if recording.verdict:
        verdict = redacted.verdict(recording.verdict)
        parts += [_heading(verdict), _basis(verdict)]
        rows = [(key, verdict[key]) for key in ("culprit", "setting", "flag", "first_token", "first_layer")]
        if known := [row for row in rows if row[1] is not None]:
            parts.append(md.table(["", ""], known))
    return _document(*parts, *_safe_details(recording))


def smallest(recording: Recording) -> str:
    """For a reply that `why` has judged. Of a server's conversation, this has only the smallest request that fails.

    A local prompt is not shrunk, so its report is the whole one.
    """
    verdict = recording.verdict
    if not verdict or not recording.remote:
        return whole(recording)
    reply = verdict["evidence"].get("smallest_reply")
    summary = verdict["summary"]
    if recording.error:  # its words can quote the whole conversation
        substitute = (reply and reply["error"]) or redacted.error(recording)
        summary = summary.replace(recording.error.rstrip("."), substitute.rstrip("."))
    parts = [_safe_overview(recording), *_verdict(verdict, summary)]
    if reply:
        parts += _reproduction(recording)
        parts += ["It gave:", md.code(reply["text"] or reply["error"] or "(no text)")]
    else:
        parts += ["## To reproduce", "No request was seen to fail again. `tokenglass trace export` has the whole one."]
    return _document(*parts, *_safe_details(recording))


def _document(*parts: str) -> str:
    return "\n\n".join(["# Tokenglass report", *parts]) + "\n"


def _without_home(value: object) -> str:
    """With ~ for the home folder, which has the user's name."""
    text = "" if value is None else str(value)
    home = Path.home()
    return text.replace(f"{home}{os.sep}", f"~{os.sep}") if home.name else text


def _file(recording: Recording) -> dict[str, str]:
    return {"file": PurePath(recording.loaded.source).name} if recording.loaded and not recording.remote else {}


def _environment(recording: Recording) -> dict[str, Any]:
    if recording.verdict:
        return dict(recording.verdict["environment"])
    return {"exported on": ", ".join(map(" ".join, environment().items()))}


def _setting_names(recording: Recording) -> list[str]:
    """What a tapped request leaves out is the server's own."""
    tapped = recording.prompt and recording.prompt.exchange and recording.prompt.exchange.tapped
    return [name for name in SPECS if not tapped or not recording.request.settings.comes_from(name, Origin.DEFAULT)]


def _heading(verdict: dict[str, Any]) -> str:
    return f"## Verdict: {md.text(verdict['verdict'].replace('_', ' '))}"


def _basis(verdict: dict[str, Any]) -> str:
    return md.text(f"Judged by {verdict['reference']}, which cannot see {verdict['blind_to']}.")


def _verdict(verdict: dict[str, Any], summary: str) -> list[str]:
    steps = "\n".join(f"{number}. {md.text(_without_home(step))}" for number, step in enumerate(verdict["steps"], 1))
    return [_heading(verdict), md.text(_without_home(f"{summary} {verdict['advice']}")), _basis(verdict), steps]


def _reproduction(recording: Recording) -> list[str]:
    if recording.verdict:
        command = recording.verdict["reproduce"]
        launch, separator, request = command.partition(" &\ncurl ")
        if separator:  # a verdict from an earlier release kept more of the launch command's secrets
            command = public(launch) + separator + request
    elif recording.loaded and recording.prompt and (sent := recording.prompt.exchange):
        command = curl(recording.loaded.source.removesuffix("/v1"), replace(sent, body=without_identity(sent.body)))
    else:
        return []
    return ["## To reproduce", md.code(command, "sh")]


def _texts(recording: Recording) -> Iterator[str]:
    if not recording.prompt:
        return
    sent = recording.prompt.text or "\n".join(f"{each.role}: {each.content}" for each in recording.request.messages)
    yield from ("## Prompt", md.code(sent), "## Reply", md.code(recording.text), "## Decode buffers")
    first, _ = report.focus(recording, _ROWS)
    count, unit = len(recording.tokens), "chunk" if recording.remote else "token"
    yield f"{min(_ROWS, count)} of {count} {unit}s, from {unit} {first}."
    tokens = islice(enumerate(recording.tokens), first, first + _ROWS)
    yield md.table(report.TOKEN_HEADS, (report.token_row(index, token) for index, token in tokens))


def _embedding_path(recording: Recording, left_out: tuple[str, ...]) -> list[str]:
    _, batches = report.focus(recording, _ROWS)
    columns = [at for at, head in enumerate(report.BATCH_HEADS) if head not in left_out]
    rows = [[row[at] for at in columns] for batch in batches for row in report.batch_rows(batch)]
    return ["## Embedding path", md.table([report.BATCH_HEADS[at] for at in columns], rows)] if rows else []


def _safe_overview(recording: Recording) -> str:
    overview: dict[str, object] = {}
    if loaded := recording.loaded:
        details = map(redacted.plain, (loaded.architecture, loaded.quantisation, loaded.fingerprint))
        overview["model"] = ", ".join(filter(None, (redacted.model_name(loaded.title or loaded.name), *details)))
        overview["build"] = redacted.plain(loaded.build) or "unavailable"
    overview |= report.figures(recording)
    if recording.error:
        overview["error"] = redacted.error(recording)
    for name, value in (_file(recording) | _environment(recording)).items():
        overview[name] = redacted.plain(value)
    return md.table(["", ""], overview.items())


def _safe_details(recording: Recording) -> Iterator[str]:
    findings = [(each.kind, f"{each.start}-{each.end}") for each in recording.findings]
    yield from ("## Findings", md.table(["Kind", "Characters"], findings) if findings else "None.")
    yield from _embedding_path(recording, left_out=_TELLING)
    settings = recording.request.settings
    rows = [
        (name, redacted.setting(settings, name), redacted.origin(settings, name)) for name in _setting_names(recording)
    ]
    yield from ("## Settings", md.table(["Setting", "Value", "From"], rows))
