"""`tokenglass inspect`."""

from tokenglass.cli.options import LOCAL, REQUESTS, Flags, Json, with_settings
from tokenglass.cli.output import Status, print_json
from tokenglass.configs import one_line, size, visible
from tokenglass.engine import Engine


@with_settings(*LOCAL)
def command(flags: Flags, as_json: Json = False) -> None:
    """The weights are not loaded: llama.cpp plans the placement and the buffers for -c, -ngl and the rest."""
    settings = flags.load()
    flags.uses(*LOCAL, but=(*REQUESTS, "threads"))
    with Engine() as engine, Status() as status:
        found = engine.call("tokenglass.engine.worker.inspection:inspect", settings, listener=status)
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
    print(f"\nChat template\n{visible(found['template'])}" if found["template"] else "\nNo chat template.")
