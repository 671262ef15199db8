"""The checkpoint that a GGUF came from: finding it by name, and what the file says about its source."""

import os
import re
from pathlib import Path

from tokenglass.configs import InputError
from tokenglass.engine.models import checkpoint
from tokenglass.engine.models.gguf.header import Header
from tokenglass.engine.models.progress import ReportProgress
from tokenglass.engine.models.sources import converted, hub_cache
from tokenglass.engine.models.sources.locate import REPO

_HUB_URL = re.compile(r"^https?://(huggingface|hf)\.co/")
# Best first: a base model may be only the parent of a fine-tune.
_SOURCE_KEYS = (
    "general.source.huggingface.repository",
    "general.source.repo_url",
    "general.source.url",
    "general.base_model.0.repo_url",
)


def fetch(spec: str, progress: ReportProgress) -> Path:
    """The folder that `spec` is, or the snapshot of that repository, downloaded as needed."""
    path = Path(os.path.expanduser(spec)).absolute()
    repo = _without_hub_url(spec)
    if not os.path.exists(path) and REPO.fullmatch(repo):
        return _snapshot(repo, progress)

    if not (path / "config.json").is_file():
        problem = _why_no_checkpoint(path)
        raise InputError(f"--original takes a Hugging Face repository or a checkpoint's folder, and {spec} {problem}")
    for name in checkpoint.weight_names(path):
        if not (path / name).is_file():
            raise InputError(f"the original, {spec}, has no {name}")
    return path


def named_in(header: Header) -> str | None:
    """What to give to --original, if a GGUF's record of conversion or its metadata says."""
    source = converted.source_of(header.path)
    if source is not None and (REPO.fullmatch(source) or os.path.isdir(source)):
        return source
    for key in _SOURCE_KEYS:
        repo = _without_hub_url(str(header.metadata.get(key, "")))
        if REPO.fullmatch(repo):
            return repo
    return None


def _snapshot(repo: str, progress: ReportProgress) -> Path:
    cached = hub_cache.cached_checkpoint(repo)
    if cached:
        return cached
    from tokenglass.engine.models.sources import hub

    return hub.snapshot(repo, progress)


def _why_no_checkpoint(path: Path) -> str:
    if path.is_dir():
        return "has no config.json"
    if path.exists():
        return "is a file"
    return "does not exist"


def _without_hub_url(text: str) -> str:
    return _HUB_URL.sub("", text).rstrip("/")
