"""`tokenglass lens`."""

from typing import Annotated, Any

import typer
from rich.text import Text

from tokenglass.cli import prompting
from tokenglass.cli.options import EVERYTHING, LOCAL, REQUESTS, Flags, Json, Original, with_settings
from tokenglass.cli.output import Status, print_json, say, show
from tokenglass.configs import InputError, one_line
from tokenglass.configs.flags import side
from tokenglass.configs.schema import named
from tokenglass.diagnostics.compare.prediction import Guess
from tokenglass.diagnostics.handles import lens
from tokenglass.diagnostics.render.charts import grid
from tokenglass.engine import Engine, Request

_SECOND = "A second configuration to stand beside this one, as flags: '-ctk q4_0' or '-m OTHER.gguf'."


@with_settings(*EVERYTHING)
def command(
    flags: Flags,
    prompt: prompting.Prompt = None,
    files: prompting.Files = None,
    messages: prompting.Messages = None,
    images: prompting.Images = None,
    original: Original = None,
    b: Annotated[str, typer.Option("--b", help=_SECOND)] = "",
    top: Annotated[int, typer.Option(min=1, max=100, help="Tokens to give for each layer.")] = 5,
    as_json: Json = False,
) -> None:
    """The last layer's row is the model's real distribution, before any sampling."""
    settings, changes = flags.load(), side(b)
    if settings.url or (original and b):
        raise InputError("the lens needs a local model" if settings.url else "give --original or --b, not both")
    if others := [name for name in changes if name not in named(*LOCAL) or name in REQUESTS]:
        raise InputError(f"both sides are fed the same tokens, so {', '.join(others)} can make no difference")
    flags.uses(*LOCAL, "Prompt", but=(*REQUESTS, "json_schema", "grammar"))
    history, settings = prompting.read(
        settings, prompt, files, messages, lambda text: say(f"note: {text}"), images=images
    )
    if original and Request(history, settings).images:
        raise InputError("--original runs the text model alone, so it takes no image")
    with Engine() as engine, Status() as status:
        engine.load(status, settings)  # for its notices
        arguments = Request(history, settings), top, original, settings.changed(changes) if b else None
        found = engine.call(lens.through, *arguments, listener=status)
    if as_json:
        return print_json(found)
    _show(found)


def _cell(guess: Guess) -> str:
    return f'{guess.probability:4.0%} "{one_line(guess.text, 14)}"'


def _show(found: dict[str, Any]) -> None:
    sides, first = {"this model": found["layers"]}, found.get("first_layer")
    sides |= {found["reference"]: found["reference_layers"]} if "reference" in found else {}
    count = min(len(found["layers"][0]["top"]), 4 // len(sides))
    table = grid(["layer", *(name * (not rank) for name in sides for rank in range(count))], [])
    for layer, rows in enumerate(zip(*sides.values(), strict=True)):
        cells = [Text(_cell(row["top"][rank]), "dim" if rank else "") for row in rows for rank in range(count)]
        table.add_row(Text(f"{'▶' if layer == first else ' '}{layer:>3}"), *cells, style="red" * (layer == first))
    show(table)
    if "reference" in found:
        where = "The output head" if first == len(found["layers"]) else f"Layer {first}"
        verdict = "No layer differs" if first is None else f"▶ {where} is the first to differ"
        show("", f"{verdict} by more than rounding explains.")
        show(f"Judged by {found['reference']}, which cannot see {found['blind_to']}.")
