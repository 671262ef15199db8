"""The checkpoint that a GGUF came from: finding it by name, and what the file says about its source."""

import os
import re
from pathlib import Path

from tokenglass.configs import InputError
from tokenglass.engine.models import checkpoint
from tokenglass.engine.models.gguf.header import Header
from tokenglass.engine.models.progress import Progress
from tokenglass.engine.models.sources import converted, hub_cache
from tokenglass.engine.models.sources.locate import REPO

_SOURCE_KEYS = ("source.huggingface.repository", "source.repo_url", "source.url", "base_model.0.repo_url")


def fetch(spec: str, progress: Progress) -> Path:
    """The folder that `spec` is, or the snapshot of that repository, downloaded as needed."""
    path = Path(os.path.expanduser(spec)).absolute()
    if not os.path.exists(path) and REPO.fullmatch(repo := _repository(spec)):
        if not (cached := hub_cache.cached_checkpoint(repo)):
            from tokenglass.engine.models.sources import hub

            return hub.snapshot(repo, progress)
        return cached
    if not (path / "config.json").is_file():
        what = "has no config.json" if path.is_dir() else "is a file" if path.exists() else "does not exist"
        raise InputError(f"--original takes a Hugging Face repository or a checkpoint's folder, and {spec} {what}")
    if missing := [name for name in checkpoint.weight_names(path) if not (path / name).is_file()]:
        raise InputError(f"the original, {spec}, has no {missing[0]}")
    return path


def _repository(text: str) -> str:
    return re.sub(r"^https?://(huggingface|hf)\.co/", "", text).rstrip("/")


def named_in(header: Header) -> str | None:
    """What to give to --original, if the file says. A base model may be only the parent of a fine-tune."""
    if isinstance(spec := converted.record(header.path).get("spec"), str):
        source = spec.removesuffix(f":{header.path.stem.rpartition('-')[2].lower()}")
        if REPO.fullmatch(source) or os.path.isdir(source):
            return source
    names = (_repository(str(header.metadata.get(f"general.{key}", ""))) for key in _SOURCE_KEYS)
    return next(filter(REPO.fullmatch, names), None)
