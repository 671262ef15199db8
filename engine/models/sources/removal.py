"""Removing a model that Tokenglass converted or downloaded. Nothing else is ever removed."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from tokenglass.configs import InputError
from tokenglass.engine.errors import NoSuchModel
from tokenglass.engine.models.gguf.header import part_names
from tokenglass.engine.models.sources import converted, downloads, hub_cache, quants, stores
from tokenglass.engine.models.sources.locate import REPO, name_and_quant
from tokenglass.engine.models.sources.stores import LocalModel


@dataclass
class Removed:
    files: list[Path] = field(default_factory=list)
    freed: int = 0  # bytes
    kept: Path | None = None  # a repository's folder that holds what was not ours


def remove(spec: str) -> Removed:
    """Remove a model. With a source's last model go its projector and its downloaded checkpoint. Raises InputError."""
    model = _installed_model(spec)
    source = _source_of(model) if model else spec
    if not model and not (REPO.fullmatch(spec) and downloads.ours(spec)):  # a pull that was stopped leaves no model
        if os.path.exists(os.path.expanduser(spec)):
            raise InputError(f"Tokenglass neither made nor downloaded {spec}, so it does not remove it")
        raise NoSuchModel(f"{spec} is not on this machine; `tokenglass models` lists what is")

    removed = Removed()
    try:
        if model:
            _remove_model(model, source, removed)
        if not any(_source_of(other) == source for other in stores.installed()):
            _remove_rest_of_source(source, removed)
    except OSError as error:
        raise InputError(f"cannot remove {error.filename or spec}: {error.strerror}") from None
    return removed


def is_installed(spec: str) -> bool:
    try:
        return _installed_model(spec) is not None
    except InputError:  # it has several
        return True


def _installed_model(spec: str) -> LocalModel | None:
    """The model that is listed under this name or has this file, or else the only one of this source."""
    models = stores.installed()
    file = os.path.realpath(os.path.expanduser(spec))
    for model in models:
        if model.spec == spec or os.path.realpath(model.path) == file:
            return model
    name, quant = name_and_quant(spec)
    sources = (name, os.path.realpath(os.path.expanduser(name)))
    matches = [model for model in models if _source_of(model) in sources]
    if quant:
        matches = [model for model in matches if quants.choose([model.path.name], quant)]
    if len(matches) > 1:
        raise InputError(f"{spec} has several models; name each: {', '.join(model.spec for model in matches)}")
    return matches[0] if matches else None


def _source_of(model: LocalModel) -> str:
    """The repository or folder that a model came from. It is empty for one in another program's store."""
    return converted.source_of(model.path) or hub_cache.repo_of(model.path) or ""


def _remove_model(model: LocalModel, source: str, removed: Removed) -> None:
    if converted.record(model.path):
        _remove_conversion(model.path, removed)
        return
    parts = [model.path.with_name(part) for part in part_names(model.path.name)]
    if not source or not set(parts) <= set(downloads.ours(source)):
        raise InputError(
            f"Tokenglass has no record of downloading {model.spec}, and another program may need it, "
            f"so it does not remove it. It is in the {model.store} store: {model.path}"
        )
    _remove_downloads(source, parts, removed)


def _remove_rest_of_source(source: str, removed: Removed) -> None:
    projector = converted.earlier_projector(source)
    if projector:
        _remove_conversion(projector, removed)
    if REPO.fullmatch(source):
        files = downloads.ours(source)
        if files:
            _remove_downloads(source, files, removed)
        if hub_cache.folder_of(source).exists():
            removed.kept = hub_cache.folder_of(source)


def _remove_conversion(target: Path, removed: Removed) -> None:
    for file in converted.files_of(target):
        size = file.stat().st_size
        file.unlink()
        removed.freed += size
        removed.files.append(file)


def _remove_downloads(repo: str, files: list[Path], removed: Removed) -> None:
    removed.freed += downloads.remove(repo, files)
    removed.files += files
