"""What the model picker lists."""

from dataclasses import dataclass, replace
from pathlib import Path

from tokenglass.configs import size
from tokenglass.engine.models.sources import stores
from tokenglass.tui.paths import complete_path, is_missing_file

_DOWNLOAD = "↓ download"


@dataclass(frozen=True)
class ModelOption:
    """One row of the picker."""

    spec: str  # what to give to -m
    name: str
    source: str  # why it is listed, such as "recent", or the store that holds it
    description: str
    size: str = ""
    path: Path | None = None  # of a model that is on this machine
    kind: str = ""  # of one that is not, if that is known
    download_bytes: int | None = None  # of a GGUF that is not

    @property
    def needs_download(self) -> bool:
        return self.source == _DOWNLOAD


def known_options(used_models: dict[str, str], folders: tuple[str, ...]) -> list[ModelOption]:
    """The current and recent models, then their siblings, then all other installed models, then some to download.

    A sibling is a file in the same folder, or another quantisation from the same repository.
    """
    models = stores.installed(folders)
    installed = {model.spec: _local_option(model) for model in models}
    used: dict[str, ModelOption] = {}
    siblings: dict[str, ModelOption] = {}
    for spec, source in used_models.items():
        file = stores.at(Path(spec), source)
        if file.size:
            used[spec] = _local_option(file)
            for neighbour in stores.beside(file.path):
                siblings[neighbour.spec] = _local_option(neighbour)
        elif not is_missing_file(spec):
            if spec in installed:
                used[spec] = replace(installed[spec], source=source)
            else:
                used[spec] = ModelOption(spec=spec, name=spec, source=source, description=f"-m {spec}")
            for option in installed.values():
                if _repository(option.spec) == _repository(spec):
                    siblings[option.spec] = option

    by_spec = dict(used)
    for spec, option in (*siblings.items(), *installed.items()):
        by_spec.setdefault(spec, option)
    return [*by_spec.values(), *(option for option in _suggested_options(models) if option.spec not in by_spec)]


def _local_option(model: stores.LocalModel) -> ModelOption:
    return ModelOption(model.spec, model.name, model.store, str(model.path), size(model.size), model.path)


def _suggested_options(installed: list[stores.LocalModel]) -> list[ModelOption]:
    return [
        ModelOption(suggestion.spec, suggestion.spec, _DOWNLOAD, suggestion.note, suggestion.size, kind="chat")
        for suggestion in stores.suggested(installed)
    ]


def repository_options(repo: str) -> list[ModelOption]:
    """A repository's quantisations. This asks the hub, and raises InputError."""
    from tokenglass.engine.models.sources import hub

    options = []
    for index, offer in enumerate(hub.offers(repo)):
        _, _, quant = offer.spec.partition(":")
        description = f"-m {offer.spec}"
        if offer.converts:
            description += ". The size is that of the checkpoint, which is downloaded and then converted."
        options.append(
            ModelOption(
                spec=offer.spec,
                name=f"{quant or 'The usual type'} (default)" if index == 0 else quant,
                source=_DOWNLOAD,
                description=description,
                size=size(offer.size) if offer.size else "",
                download_bytes=None if offer.converts else offer.size,
            )
        )
    return options


def path_options(query: str) -> list[ModelOption]:
    """The GGUF files and the folders that a query with a slash in it could go on to."""
    if "/" not in query:
        return []
    options = []
    for path in complete_path(query):
        if path.endswith("/"):
            options.append(ModelOption(spec=path, name=f"{Path(path).name}/", source="path", description=path))
        elif path.lower().endswith(".gguf"):
            options.append(replace(_local_option(stores.at(Path(path).expanduser(), "path")), spec=path))
    return options


def _repository(spec: str) -> str:
    """A model's name without its :quant or :tag."""
    return spec.partition(":")[0]
