"""`tokenglass lens`."""

from typing import Annotated, Any

import typer
from rich.text import Text

from tokenglass.cli.options import (
    EVERYTHING,
    LOCAL,
    LOGIT_SETTINGS,
    REQUESTS,
    Flags,
    Json,
    Original,
    side_changes,
    with_settings,
)
from tokenglass.cli.output import Status, print_json, say, show
from tokenglass.cli.prompt import Files, Images, Messages, PromptArguments, read_conversation
from tokenglass.configs import InputError, one_line
from tokenglass.diagnostics.compare.handles import lens_report
from tokenglass.diagnostics.compare.prediction import Guess
from tokenglass.diagnostics.render.charts import grid
from tokenglass.engine import Engine, Request

_TOKEN_COLUMNS = 4  # shared between the two sides, if there are two
_SECOND = "A second configuration to stand beside this one, as flags: '-ctk q4_0' or '-m OTHER.gguf'."


@with_settings(*EVERYTHING)
def command(
    flags: Flags,
    prompt: PromptArguments = None,
    files: Files = None,
    messages: Messages = None,
    images: Images = None,
    original: Original = None,
    b: Annotated[str, typer.Option("--b", help=_SECOND)] = "",
    top: Annotated[int, typer.Option(min=1, max=100, help="Tokens to give for each layer.")] = 5,
    as_json: Json = False,
) -> None:
    """The last layer's row is the model's real distribution, before any sampling."""
    settings = flags.load()
    changes = side_changes(b, LOGIT_SETTINGS)
    if settings.url:
        raise InputError("the lens needs a local model")
    if original and b:
        raise InputError("give --original or --b, not both")
    flags.note_unused(*LOCAL, "Prompt", but=(*REQUESTS, "json_schema", "grammar"))
    history, settings, _ = read_conversation(
        settings, prompt, files, messages, images, lambda text: say(f"note: {text}")
    )
    request = Request(history, settings)
    if original and request.images:
        raise InputError("--original runs the text model alone, so it takes no image")
    with Engine() as engine, Status() as status:
        engine.load(status, settings)  # for its notices
        second_side = settings.changed(changes) if b else None
        result = engine.call(lens_report.report, request, top, original, second_side, listener=status)
    if as_json:
        print_json(result)
        return
    _show_layers(result)
    if "reference" in result:
        _show_verdict(result)


def _show_layers(result: dict[str, Any]) -> None:
    """Show each layer's likeliest tokens, on one side or two, and mark the first layer in which the two differ."""
    sides = {"this model": result["layers"]}
    if "reference" in result:
        sides[result["reference"]] = result["reference_layers"]
    columns_per_side = min(len(result["layers"][0]["top"]), _TOKEN_COLUMNS // len(sides))
    heads = ["layer"]
    for name in sides:
        heads += [name] + [""] * (columns_per_side - 1)
    table = grid(heads, [])
    for layer, predictions in enumerate(zip(*sides.values(), strict=True)):
        is_first_to_differ = layer == result.get("first_layer")
        cells = [Text(f"{'▶' if is_first_to_differ else ' '}{layer:>3}")]
        for prediction in predictions:
            cells += [_cell(prediction["top"][rank], rank) for rank in range(columns_per_side)]
        table.add_row(*cells, style="red" if is_first_to_differ else "")
    show(table)


def _cell(guess: Guess, rank: int) -> Text:
    return Text(f'{guess.probability:4.0%} "{one_line(guess.text, 14)}"', "dim" if rank else "")


def _show_verdict(result: dict[str, Any]) -> None:
    """Say where the two sides first differ, and what the comparison cannot see."""
    first = result.get("first_layer")
    if first is None:
        verdict = "No layer differs"
    elif first == len(result["layers"]):
        verdict = "▶ The output head is the first to differ"
    else:
        verdict = f"▶ Layer {first} is the first to differ"
    show("", f"{verdict} by more than rounding explains.")
    show(f"Judged by {result['reference']}, which cannot see {result['blind_to']}.")
