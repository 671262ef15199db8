"""From whatever was given to -m, which is called a spec here, to a GGUF file on disk."""

import os
import re
from pathlib import Path

from tokenglass.configs import InputError
from tokenglass.engine.errors import NoSuchModel
from tokenglass.engine.models import checkpoint
from tokenglass.engine.models.gguf.header import part_names
from tokenglass.engine.models.progress import ReportProgress, silent
from tokenglass.engine.models.sources import converted, hub_cache, ollama, quants

REPO = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", re.ASCII)  # owner/repo on Hugging Face
_WITH_QUANT = re.compile(r"(?P<name>.+):(?P<quant>[^/\\:]+)")


def resolve(spec: str, progress: ReportProgress | None = None) -> Path:
    """The GGUF that `spec` names (the first part, if it is split), downloaded and converted as needed.

    It is tried as a checkpoint's folder, a file, an Ollama model and a Hugging Face repository, in that order.
    """
    if not spec.strip():
        raise InputError("the model name is empty")
    progress = progress or silent
    name, quant = name_and_quant(spec)
    path = _absolute(name)
    try:
        if os.path.isfile(path / "config.json"):
            return converted.ensure(checkpoint.Source(path.resolve()), quant, progress)
        if os.path.exists(path) and not os.path.isdir(path):
            if quant:
                raise InputError(f"{name} is a file; :{quant} applies only to a folder or a repository")
            first_part = path.with_name(part_names(path.name)[0])
            return first_part if first_part.exists() else path
        manifest = ollama.named(spec)
        if manifest:
            return manifest.weights
        if os.path.isdir(path):
            models = quants.models_among(os.listdir(path))
            advice = f"name a file in it, such as {models[0]}" if models else "it has no GGUF file and no config.json"
            raise NoSuchModel(f"{name} is a directory: {advice}")
        if REPO.fullmatch(name) and not name.lower().endswith((".gguf", ".safetensors")):
            return _from_repo(name, quant, progress)
    except OSError as error:
        raise InputError(f"cannot read {error.filename or spec}: {error.strerror}") from None
    if "/" in name or name.lower().endswith(".gguf"):
        raise NoSuchModel(f"no such file: {name}")
    raise NoSuchModel(f"no such file or Ollama model: {spec} (a Hugging Face repository is written owner/repo)")


def tokenizer_json(spec: str) -> Path | None:
    """The tokenizer.json on disk that belongs to a folder or a repository. Nothing is downloaded."""
    name, _ = name_and_quant(spec)
    if REPO.fullmatch(name) and not os.path.exists(name):
        complete = hub_cache.cached_checkpoint(name)
        folders = [complete] if complete else hub_cache.snapshots(name)
    else:
        folders = [_absolute(name)]
    for folder in folders:
        file = folder / "tokenizer.json"
        if os.path.isfile(file):
            return file
    return None


def _absolute(name: str) -> Path:
    # Links are kept: in the hub cache they carry the names that tie a split file's parts together.
    return Path(os.path.expanduser(name)).absolute()


def name_and_quant(spec: str) -> tuple[str, str | None]:
    """Split NAME:QUANT, unless a file or folder has that whole name."""
    match = _WITH_QUANT.fullmatch(spec)
    if not match or os.path.exists(_absolute(spec)):
        return spec, None
    return match["name"], match["quant"]


def _from_repo(repo: str, quant: str | None, progress: ReportProgress) -> Path:
    """A repository's model. The hub is asked only if there is no GGUF, checkpoint or conversion of it on disk."""
    files = hub_cache.cached_files(repo)
    chosen = quants.choose(files, quant)
    if chosen:
        return files[chosen]

    folder = hub_cache.cached_checkpoint(repo)
    earlier = converted.earlier(repo, quant)
    is_convertible_quant = not quant or quant.upper() in converted.QUANTS
    if folder and (earlier or not _may_lack_pooling(folder)) and is_convertible_quant:
        return converted.ensure(checkpoint.Source(folder, repo), quant, progress)
    if earlier:
        return earlier

    owner, _, _ = repo.partition("/")
    if os.path.isdir(owner) and not hub_cache.snapshots(repo):  # more likely a mistyped path
        raise NoSuchModel(f"no such file: {repo} (for the Hugging Face repository, run from another folder)")
    from tokenglass.engine.models.sources.hub import fetch

    return fetch(repo, quant, progress)


def _may_lack_pooling(folder: Path) -> bool:
    """Whether a cached encoder may be incomplete.

    transformers caches one without the files that say how to pool it, so only the hub knows if they exist.
    """
    return checkpoint.is_encoder(folder) and not (folder / "modules.json").is_file()
