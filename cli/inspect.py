"""`tokenglass inspect`."""

from typing import Annotated

import typer

from tokenglass.cli.options import LOCAL, REQUESTS, Flags, Json, with_settings
from tokenglass.cli.output import Status, print_json
from tokenglass.configs import InputError, one_line, size, visible
from tokenglass.configs.schema import SEEING
from tokenglass.engine import Engine
from tokenglass.engine.worker.handles import contents, inspection


@with_settings(*LOCAL)
def command(
    flags: Flags,
    file: Annotated[str | None, typer.Argument(help="The model, as for -m.")] = None,
    exact: Annotated[
        bool, typer.Option("--exact", help="Take the statistics from every weight, not a sample.")
    ] = False,
    as_json: Json = False,
) -> None:
    """The weights are not loaded: llama.cpp plans the placement and the buffers for -c, -ngl and the rest."""
    if file and "model" in flags.values:
        raise InputError("give the model once: as an argument, or with -m")
    settings = flags.load().changed({"model": file} if file else {})
    flags.uses(*LOCAL, but=(*REQUESTS, *SEEING, "threads"))
    with Engine() as engine, Status() as status:
        found = engine.call(inspection.inspect, settings, listener=status)
        found["tensors"] = engine.call(contents.tensors, settings, exact, listener=status)
    if as_json:
        return print_json(found)
    facts = {key: found[key] for key in ("name", "path", "architecture", "quantisation", "layers", "trained_context")}
    facts |= {"parameters": f"{found['parameters']:,}", "file": size(found["size"]), "vocabulary": found["vocabulary"]}
    facts |= {f"{role} token": f"{token['id']} {token['piece']}" for role, token in found["special_tokens"].items()}
    for name, value in facts.items():
        print(one_line(f"{name.replace('_', ' '):<17}{'–' if value is None else value}"))
    if memory := found["memory"]:
        print(f"\nEstimated memory at a context of {memory['context']}: {size(memory['total'])}")
        for device in memory["devices"]:
            parts = ", ".join(f"{part} {size(device[part])}" for part in ("weights", "cache", "compute"))
            print(one_line(f"  {device['device']:<8}layers {device['layers'] or 'none':<8}{parts}"))
    if found["advice"]:
        print("\nThe model's own defaults")
    for name, each in found["advice"].items():
        print(f"  {name:<19}{one_line(str(each['value']), 60)}  ({each['origin']})")
    for note in filter(None, [found["note"], *found["notices"]]):
        print(f"\n{one_line(note)}")
    print("\nMetadata")
    keys = {key: value for key, value in found["metadata"].items() if key != "tokenizer.chat_template"}
    _columns([[key, one_line(str(value), 200)] for key, value in keys.items()])
    sampled = any(each.get("sampled") for each in found["tensors"])
    print("\nTensors" + " (~ marks figures from a sample of the rows; --exact reads all)" * sampled)
    heads = ["name", "type", "shape", "mean", "rms", "min", "max", "non_finite"]
    rows = [
        each | {"shape": "×".join(map(str, each["shape"])) + " ~" * each.get("sampled", 0)} for each in found["tensors"]
    ]
    _columns(
        [[head.replace("_", "-") for head in heads], *([str(row.get(head, "–")) for head in heads] for row in rows)]
    )
    print(f"\nChat template\n{visible(found['template'])}" if found["template"] else "\nNo chat template.")


def _columns(rows: list[list[str]]) -> None:
    """Unwrapped, so that two files' listings can go to `diff`."""
    widths = [min(60, max(map(len, column))) for column in zip(*rows, strict=True)]
    for row in rows:
        print(one_line("  " + "  ".join(map(str.ljust, row, widths))).rstrip())
