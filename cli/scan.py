"""`tokenglass scan`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from tokenglass.cli.options import Json
from tokenglass.cli.output import Status, print_json, say
from tokenglass.configs import one_line, read_text, visible
from tokenglass.diagnostics.detectors import recover_markers, responses, scan_text
from tokenglass.diagnostics.detectors.reply.structure import Schemas
from tokenglass.diagnostics.tokens import ids
from tokenglass.engine import Engine


def command(
    file: Annotated[Path, typer.Argument(help="Text, or token ids if a vocabulary is given; - is stdin.")],
    model: Annotated[str | None, typer.Option("-m", "--model", help="The model that the ids belong to.")] = None,
    tokenizer: Annotated[str | None, typer.Option(help="Or its tokenizer.json.")] = None,
    request: Annotated[Path | None, typer.Option(help="The JSON request that was sent: tools, schema.")] = None,
    as_json: Json = False,
) -> None:
    """Ids come in the groups that the runtime decoded: a JSON list of lists, or a group per line.

    Exits with 1 if there is a finding.
    """
    text = read_text(None if str(file) == "-" else file)
    source, more = tokenizer or model, dict[str, Any]()
    asked, response = responses.read_request(request) if request else None, None
    structured = asked and asked.settings.json_schema
    if (reply := responses.saved_reply(text)) is not None and (not structured or responses.is_envelope(text)):
        say("note: this is a server's JSON response, so the reply inside it is scanned")
        response, text, more["reply"] = text, reply, reply
    groups = None if structured else ids.parse_groups(text)
    findings = []
    if source and groups:
        with Engine() as engine, Status() as status:
            regrouped = engine.call(ids.regroup, source, groups, listener=status)
        text, findings = regrouped.text, regrouped.cuts
        more = {"text": text, "as_grouped": regrouped.as_grouped}
    if (model and tokenizer) or (source and not groups):
        flag = "-m" if model else "--tokenizer"
        say(f"note: {flag} has no effect here: only token ids need a vocabulary, and only one")
    elif groups and not source:
        say("note: this looks like token ids; give -m or --tokenizer to decode them")
    schemas = Schemas()
    if response and not groups:
        findings += responses.scan_response(response, asked, schemas)
    else:
        findings += scan_text(text, (), asked, schemas)
    for sentence in (*(asked.unchecked if asked else ()), *schemas.unchecked):
        say(f"note: {sentence}")
    findings = sorted(findings, key=lambda finding: finding.start)
    if any(finding.kind == "marker_leak" for finding in findings):
        more["recovered"] = recover_markers(text)

    if as_json:
        print_json({"findings": findings, **more})
    else:
        for finding in findings:
            print(f"{finding.kind} at characters {finding.start}-{finding.end}: {one_line(finding.message)}")
            print(f"  in:    {one_line(text[max(0, finding.start - 20) : finding.end + 20], 100)}")
            print(f"  cause: {finding.cause}\n  next:  {finding.advice}")
        if not findings:
            print("No findings.")
        for key, title in (("as_grouped", "Group by group"), ("text", "The right text"), ("recovered", "Recovered")):
            if key in more:
                print(f"\n{title}:\n{visible(more[key])}")
    if findings:
        raise typer.Exit(1)
