"""`tokenglass scan`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from tokenglass.cli import exit_status
from tokenglass.cli.options import Json
from tokenglass.cli.output import Status, print_json, say
from tokenglass.configs import one_line, read_text, visible
from tokenglass.diagnostics.detectors import recover_markers, scan_text
from tokenglass.diagnostics.detectors.findings import Finding
from tokenglass.diagnostics.detectors.reply.structure import SchemaChecker
from tokenglass.diagnostics.saved_exchange import in_answer_to, read_request, read_response, scan_response
from tokenglass.diagnostics.tokens import ids
from tokenglass.engine import Engine
from tokenglass.engine.remote.saved import reported_error

_CONTEXT_CHARACTERS = 20  # shown on each side of a finding
_NOTE_CHARACTERS = 400
# The texts that are printed after the findings, by their keys in the JSON.
_TITLES = {"as_grouped": "Group by group", "text": "The right text", "recovered": "Recovered"}


def command(
    file: Annotated[Path, typer.Argument(help="Text, a server's response, or with -m token ids; - is stdin.")],
    model: Annotated[str | None, typer.Option("-m", "--model", help="The model that the ids belong to.")] = None,
    tokenizer: Annotated[str | None, typer.Option(help="Or its tokenizer.json.")] = None,
    request: Annotated[
        Path | None, typer.Option(help="The JSON request that was sent, to judge the reply against.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Ids come in the groups that the runtime decoded: a JSON list of lists, or a group per line.

    Exits with 1 if there is a finding.
    """
    text = read_text(None if str(file) == "-" else file)
    response = read_response(text)
    sent = read_request(request, response) if request else None
    expects_json = bool(sent and sent.settings.json_schema)
    if response and expects_json and not response.format.is_certain:
        response = None  # it is the answer itself, whose schema happens to have a field such as `content`

    texts: dict[str, Any] = {}  # to be shown beside the findings
    if response:
        response = in_answer_to(response, sent)
        say("note: this is a server's JSON response, so the reply inside it is scanned")
        text = response.content
        texts["reply"] = text
    elif not expects_json:
        error = reported_error(text.encode())
        if error:
            say(f"note: this holds no reply; {one_line(error, _NOTE_CHARACTERS)}")

    findings: list[Finding] = []
    vocabulary = tokenizer or model
    may_be_ids = not expects_json and (vocabulary or not response)
    groups = ids.parse_groups(text) if may_be_ids else None
    if vocabulary and groups:
        with Engine() as engine, Status() as status:
            regrouped = engine.call(ids.regroup, vocabulary, groups, listener=status)
        text = regrouped.text
        findings += regrouped.cuts
        texts = {"text": text, "as_grouped": regrouped.as_grouped}
    _note_vocabulary(model, tokenizer, has_ids=bool(groups))

    schemas = SchemaChecker()
    if response and not groups:
        findings += scan_response(response, sent, schemas)
    else:
        findings += scan_text(text, request=sent, schemas=schemas)
    for note in response.notes if response else ():
        say(f"note: {one_line(note, _NOTE_CHARACTERS)}")
    findings.sort(key=lambda finding: finding.start)
    unchecked = sent.unchecked if sent else []
    for sentence in unchecked + schemas.unchecked:
        say(f"note: {sentence}")
    if any(finding.kind == "marker_leak" for finding in findings):
        texts["recovered"] = recover_markers(text)

    if as_json:
        print_json({"findings": findings, **texts})
    else:
        _print(findings, text, texts)
    if findings:
        raise typer.Exit(exit_status.FAULT_FOUND)


def _note_vocabulary(model: str | None, tokenizer: str | None, *, has_ids: bool) -> None:
    """Say so if a vocabulary was given in vain, or if one is missing."""
    has_vocabulary = bool(model or tokenizer)
    if (model and tokenizer) or (has_vocabulary and not has_ids):
        flag = "-m" if model else "--tokenizer"
        say(f"note: {flag} has no effect here: only token ids need a vocabulary, and only one")
    elif has_ids and not has_vocabulary:
        say("note: this looks like token ids; give -m or --tokenizer to decode them")


def _print(findings: list[Finding], scanned: str, texts: dict[str, Any]) -> None:
    """Print each finding with its place in the `scanned` text, and then the texts that have a title."""
    for finding in findings:
        excerpt = scanned[max(0, finding.start - _CONTEXT_CHARACTERS) : finding.end + _CONTEXT_CHARACTERS]
        if finding.start == finding.end:
            print(f"{finding.kind}: {one_line(finding.message)}")
        else:
            print(f"{finding.kind} at characters {finding.start}-{finding.end}: {one_line(finding.message)}")
            print(f"  in:    {one_line(excerpt, 100)}")
        print(f"  cause: {finding.cause}")
        print(f"  next:  {finding.advice}")
    if not findings:
        print("No findings.")
    for key, title in _TITLES.items():
        if key in texts:
            print(f"\n{title}:\n{visible(texts[key])}")
