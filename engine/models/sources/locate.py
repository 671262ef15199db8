"""From whatever was given to -m to a GGUF file on disk."""

import os
import re
from pathlib import Path

from tokenglass.configs import InputError
from tokenglass.engine.models import checkpoint
from tokenglass.engine.models.gguf.header import part_names
from tokenglass.engine.models.progress import Progress, silent
from tokenglass.engine.models.sources import converted, hub_cache, ollama, quants

__all__ = ["Progress", "resolve", "tokenizer_json"]

REPO = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}", re.ASCII)


def resolve(spec: str, progress: Progress | None = None) -> Path:
    """The GGUF that `spec` names (the first part, if it is split), downloaded and converted as needed."""
    if not spec.strip():
        raise InputError("the model name is empty")
    name, quant = _split(spec)
    path = _path(name)
    try:
        if os.path.isfile(path / "config.json"):
            return converted.ensure(checkpoint.Source(path.resolve()), quant, progress or silent)
        if os.path.exists(path) and not os.path.isdir(path):
            if quant:
                raise InputError(f"{name} is a file; :{quant} applies only to a folder or a repository")
            first = path.with_name(part_names(path.name)[0])
            return first if first.exists() else path
        if blob := ollama.find(spec):
            return blob
        if os.path.isdir(path):
            models = quants.models_among(os.listdir(path))
            advice = f"name a file in it, such as {models[0]}" if models else "it has no GGUF file and no config.json"
            raise InputError(f"{name} is a directory: {advice}")
        if REPO.fullmatch(name) and not name.lower().endswith((".gguf", ".safetensors")):
            return _from_repo(name, quant, progress or silent)
    except OSError as error:
        raise InputError(f"cannot read {error.filename or spec}: {error.strerror}") from None
    if "/" in name or name.lower().endswith(".gguf"):
        raise InputError(f"no such file: {name}")
    raise InputError(f"no such file or Ollama model: {spec} (a Hugging Face repository is written owner/repo)")


def tokenizer_json(spec: str) -> Path | None:
    """The tokenizer.json on disk that belongs to a folder or a repository. Nothing is downloaded."""
    name, _ = _split(spec)
    folders = [_path(name)]
    if REPO.fullmatch(name) and not os.path.exists(name):
        folders = [*filter(None, [hub_cache.cached_checkpoint(name)]), *hub_cache.snapshots(name)]
    return next((file for folder in folders if os.path.isfile(file := folder / "tokenizer.json")), None)


def _path(name: str) -> Path:
    # Links are kept: in the hub cache they carry the names that tie a split file's parts together.
    return Path(os.path.expanduser(name)).absolute()


def _split(spec: str) -> tuple[str, str | None]:
    match = re.fullmatch(r"(.+):([^/\\:]+)", spec)
    return (match[1], match[2]) if match and not os.path.exists(_path(spec)) else (spec, None)


def _from_repo(repo: str, quant: str | None, progress: Progress) -> Path:
    files = hub_cache.cached_files(repo)
    if gguf := quants.choose(files, quant):
        return files[gguf]
    folder = hub_cache.cached_checkpoint(repo)
    earlier = converted.earlier(repo, quant)
    # transformers caches an encoder without the files that say how to pool it, so only the hub knows if they exist.
    partial = folder and not earlier and checkpoint.is_encoder(folder) and not (folder / "modules.json").is_file()
    if folder and not partial and (quant or "Q8_0").upper() in converted.QUANTS:
        return converted.ensure(checkpoint.Source(folder, repo), quant, progress)
    if earlier:
        return earlier
    if os.path.isdir(repo.partition("/")[0]) and not hub_cache.snapshots(repo):
        raise InputError(f"no such file: {repo} (for the Hugging Face repository, run from another folder)")
    from tokenglass.engine.models.sources.hub import fetch

    return fetch(repo, quant, progress)
