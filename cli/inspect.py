"""`tokenglass inspect`."""

from typing import Annotated, Any

import typer

from tokenglass.cli.options import LOCAL, REQUESTS, Flags, Json, with_settings
from tokenglass.cli.output import Status, print_json, say
from tokenglass.configs import InputError, one_line, size, visible
from tokenglass.configs.schema import THREADS, VISION_SETTINGS
from tokenglass.engine import Engine
from tokenglass.engine.worker.handles import contents, inspection

_TENSOR_COLUMNS = ("name", "type", "shape", "mean", "rms", "min", "max", "non_finite")
_WIDEST_COLUMN = 60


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
    for_requests = [name for name in REQUESTS if name != "model_draft"]
    for_images = () if settings.mmproj else VISION_SETTINGS
    flags.note_unused(*LOCAL, but=(*for_requests, *for_images, *THREADS, "lora"))
    with Engine() as engine, Status() as status:
        model = engine.call(inspection.inspect, settings, listener=status)
        model["tensors"] = engine.call(contents.tensors, settings, exact, listener=status)
    if as_json:
        print_json(model)
        return
    _print_facts(model)
    if model["memory"]:
        _print_memory(model["memory"])
        _print_fit(model)
    if model["advice"]:
        _print_advice(model["advice"])
    for note in [model["note"], *model["notices"]]:
        if note:
            print(f"\n{one_line(note)}")
    _print_metadata(model["metadata"])
    _print_tensors(model["tensors"])
    print(f"\nChat template\n{visible(model['template'])}" if model["template"] else "\nNo chat template.")
    if model["shortage"]:  # again, since the lists have scrolled it away
        say(f"note: it does not fit: {model['shortage']}")


def _print_facts(model: dict[str, Any]) -> None:
    facts = {key: model[key] for key in ("name", "path", "architecture", "quantisation", "layers", "trained_context")}
    facts["parameters"] = f"{model['parameters']:,}"
    facts["file"] = size(model["size"])
    facts["vocabulary"] = model["vocabulary"]
    for role, token in model["special_tokens"].items():
        facts[f"{role} token"] = f"{token['id']} {token['piece']}"
    for name, value in facts.items():
        print(one_line(f"{name.replace('_', ' '):<17}{'–' if value is None else value}"))


def _print_memory(memory: dict[str, Any]) -> None:
    scope = f"at a context of {memory['context']}" if memory["context"] else "for the weights"
    print(f"\nEstimated memory {scope}: {size(memory['total'])}")
    for device in memory["devices"]:
        print(one_line(f"  {device['device']:<8}layers {device['layers'] or 'none':<8}{_parts(device)}"))
    for companion in memory["companions"]:
        print(one_line(f"  {companion['device']:<8}{companion['role']:<15}{_parts(companion)}"))


def _parts(memory: dict[str, Any]) -> str:
    return ", ".join(f"{part} {size(memory[part])}" for part in ("weights", "cache", "compute"))


def _print_fit(model: dict[str, Any]) -> None:
    if model["fits"]:
        free = ", ".join(f"{device['device']} has {size(device['free'])} free" for device in model["memory"]["devices"])
        print(one_line(f"It fits: {free}."))
    else:
        print(one_line(f"It does not fit: {model['shortage']}."))


def _print_advice(advice: dict[str, Any]) -> None:
    print("\nThe model's own defaults")
    for name, setting in advice.items():
        print(f"  {name:<19}{one_line(str(setting['value']), 60)}  ({setting['origin']})")


def _print_metadata(metadata: dict[str, Any]) -> None:
    print("\nMetadata")
    keys = [key for key in metadata if key != "tokenizer.chat_template"]  # that one is printed whole, at the end
    _print_columns([[key, one_line(str(metadata[key]), 200)] for key in keys])


def _print_tensors(tensors: list[dict[str, Any]]) -> None:
    """Print each tensor's type, shape and statistics."""
    if any(tensor.get("sampled") for tensor in tensors):
        print("\nTensors (~ marks figures from a sample of the rows; --exact reads all)")
    else:
        print("\nTensors")
    rows = [[column.replace("_", "-") for column in _TENSOR_COLUMNS]]
    for tensor in tensors:
        shape = "×".join(map(str, tensor["shape"]))
        cells = tensor | {"shape": f"{shape} ~" if tensor.get("sampled") else shape}
        rows.append([str(cells.get(column, "–")) for column in _TENSOR_COLUMNS])
    _print_columns(rows)


def _print_columns(rows: list[list[str]]) -> None:
    """Print aligned rows, unwrapped, so that two files' listings can go to `diff`."""
    widths = [min(_WIDEST_COLUMN, max(map(len, column))) for column in zip(*rows, strict=True)]
    for row in rows:
        print(one_line("  " + "  ".join(map(str.ljust, row, widths))).rstrip())
