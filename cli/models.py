"""`tokenglass models`."""

from typing import Annotated

import typer
from rich.table import Table

from tokenglass.cli import completion
from tokenglass.cli.default_command import DefaultingGroup
from tokenglass.cli.last_model import forgetting_last_model_if_gone
from tokenglass.cli.options import Json, with_settings
from tokenglass.cli.output import Status, print_json, say, show
from tokenglass.configs import InputError, Settings, one_line, size
from tokenglass.engine.events import Progress
from tokenglass.engine.models.gguf.header import read_header
from tokenglass.engine.models.sources import removal, stores
from tokenglass.engine.models.sources.locate import REPO, resolve
from tokenglass.engine.models.sources.stores import LocalModel

app = typer.Typer(cls=DefaultingGroup)


@app.command("list")
@with_settings("model_folders")
def list_all(
    settings: Settings,
    repo: Annotated[
        str | None, typer.Argument(help="List this Hugging Face repository's quantisations instead.")
    ] = None,
    as_json: Json = False,
) -> None:
    """List the models in the Tokenglass, Hugging Face, llama.cpp, LM Studio and Ollama stores. This is the default."""
    if repo:
        _list_offers(repo, as_json=as_json)
        return
    models = stores.installed(settings.model_folders)
    suggested = stores.suggested(models)
    if as_json:
        installed = [{**vars(model), "path": str(model.path), "kind": _kind(model)} for model in models]
        print_json({"installed": installed, "suggested": suggested})
        return
    print("On this machine (give the first line to -m)" if models else "No models are on this machine yet.")
    for model in models:
        print(f"\n{one_line(model.spec)}\n  {size(model.size)} · {_kind(model) or 'unreadable'} · {model.store}")
        if model.spec != str(model.path):
            print(f"  {one_line(str(model.path))}")
    if suggested:
        table = _table("To download, with `models pull`", "Size", "")
        for suggestion in suggested:
            table.add_row(suggestion.spec, suggestion.size, suggestion.note)
        show("", table)


def _kind(model: LocalModel) -> str | None:
    try:
        return read_header(model.path).kind
    except InputError:
        return None


def _list_offers(repo: str, *, as_json: bool) -> None:
    from tokenglass.engine.models.sources import hub

    if not REPO.fullmatch(repo):
        raise InputError(f"a Hugging Face repository is written owner/repo, not {repo}")
    offers = hub.offers(repo)
    if as_json:
        print_json({"offers": [offer._asdict() for offer in offers]})
        return
    table = _table("Give it to -m or to `models pull`", "Download", "")
    for offer in offers:
        download = size(offer.size) if offer.size else "–"
        table.add_row(one_line(offer.spec), download, "converted here" if offer.converts else "")
    show(table)


def _table(first: str, *others: str) -> Table:
    table = Table(first, *others, box=None, pad_edge=False)
    table.columns[0].overflow = "fold"  # a name that is cut cannot be given to -m
    return table


@app.command()
def pull(
    models: Annotated[
        list[str], typer.Argument(metavar="MODEL...", help="owner/repo[:quant], or a checkpoint's folder.")
    ],
) -> None:
    """Download a model, convert it if need be, and print its file's path."""
    with Status() as status:
        for model in models:
            path = resolve(model, lambda label, done, total: status(Progress(label, done, total)))
            read_header(path)
            status.clear()
            print(one_line(str(path)), flush=True)


@app.command("rm")
def remove(
    models: Annotated[
        list[str], typer.Argument(metavar="MODEL...", help="As `models` lists it.", autocompletion=completion.models)
    ],
) -> None:
    """Remove a model that Tokenglass converted or downloaded, and print each removed file's path."""
    for model in models:
        with forgetting_last_model_if_gone():
            removed = removal.remove(model)
        for file in removed.files:
            print(one_line(str(file)), flush=True)
        say(f"Removed {one_line(model)}, which frees {size(removed.freed)}.")
        if removed.kept:
            say(f"note: Tokenglass has no record of downloading what is left in {removed.kept}, so that stays.")
