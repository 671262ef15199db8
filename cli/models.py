"""`tokenglass models`."""

from rich.table import Table

from tokenglass.cli.options import Json, with_settings
from tokenglass.cli.output import print_json, show
from tokenglass.configs import Settings, one_line, size
from tokenglass.engine.models.sources import stores


@with_settings("model_folders")
def command(settings: Settings, as_json: Json = False) -> None:
    """Looks in the Tokenglass, Hugging Face, llama.cpp, LM Studio and Ollama stores, and each --model-folder."""
    models = stores.installed(settings.model_folders)
    if as_json:
        installed = [{**vars(model), "path": str(model.path)} for model in models]
        print_json({"installed": installed, "suggested": stores.SUGGESTED})
        return
    here = _table("On this machine (give it to -m)", "Size", "Store")
    for model in models:
        here.add_row(one_line(model.spec), size(model.size), model.store)
    offered = _table("To download", "Size", "")
    for suggestion in stores.SUGGESTED:
        offered.add_row(suggestion.spec, suggestion.size, suggestion.note)
    show(here if models else "No models are on this machine yet.", "", offered)


def _table(first: str, *others: str) -> Table:
    table = Table(first, *others, box=None, pad_edge=False)
    table.columns[0].overflow = "fold"  # a name that is cut cannot be given to -m
    return table
