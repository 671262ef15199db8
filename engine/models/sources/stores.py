"""The models already on this machine, and a few worth downloading."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import platformdirs

from tokenglass.configs import paths
from tokenglass.engine.models.checkpoint import PROJECTOR
from tokenglass.engine.models.gguf.header import MAGIC, part_names
from tokenglass.engine.models.sources import converted, hub_cache, ollama, quants

STARTER = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
_LM_STUDIO_FOLDERS = (Path("~/.lmstudio/models"), Path("~/.cache/lm-studio/models"))


@dataclass(frozen=True)
class LocalModel:
    """A model that is on disk."""

    name: str
    spec: str  # what to give to -m
    path: Path
    size: int
    store: str  # where it was found, in words


@dataclass(frozen=True)
class Suggestion:
    """A model that is offered for download."""

    spec: str
    size: str
    note: str


SUGGESTED = [
    Suggestion(STARTER, "about 0.3 GB", "Tiny: quick to try, but often wrong"),
    Suggestion("ggml-org/Qwen3.5-0.8B-GGUF", "under 1 GB", "Small and better; llama.cpp's own example"),
    Suggestion("bartowski/Llama-3.2-3B-Instruct-GGUF", "about 2 GB", "Larger and slower, for everyday questions"),
]


class _Candidate(NamedTuple):
    """What a store lists, before its file has been looked at."""

    name: str
    spec: str
    path: Path
    shares_file: bool = False  # other models may have the same file, and are still other models


def installed(folders: Iterable[str] = ()) -> list[LocalModel]:
    """Every usable model, store by store and each only once. Broken and half-downloaded entries are left out."""
    stores = {
        "your folders": _in_folders([Path(folder) for folder in folders]),
        "Tokenglass": _converted(),
        "Hugging Face": _in_hub_cache(),
        "llama.cpp": _in_folders([_llama_cpp_folder()]),
        "LM Studio": _in_folders(_LM_STUDIO_FOLDERS),
        "Ollama": _in_ollama(),
    }
    models: dict[str, LocalModel] = {}
    for store, candidates in stores.items():
        with suppress(OSError):
            for candidate in candidates:
                size = _model_size(candidate.path)
                if not size:
                    continue
                identity = candidate.spec if candidate.shares_file else os.path.realpath(candidate.path)
                models.setdefault(identity, LocalModel(candidate.name, candidate.spec, candidate.path, size, store))
    return list(models.values())


def suggested(models: Iterable[LocalModel]) -> list[Suggestion]:
    """The suggestions of which none of these models is a quantisation."""
    repositories = {model.spec.partition(":")[0] for model in models}
    return [suggestion for suggestion in SUGGESTED if suggestion.spec not in repositories]


def at(path: Path, store: str) -> LocalModel:
    """The model in this file. Its size is 0 if the file is no model."""
    _, _, name = quants.stem(path.name).rpartition("--")  # a conversion's file has its owner before the name
    return LocalModel(name=name, spec=str(path), path=path, size=_model_size(path), store=store)


def beside(path: Path) -> list[LocalModel]:
    """The usable models in the folder of this file, its own included."""
    return in_folder(path.parent)


def in_folder(folder: Path) -> list[LocalModel]:
    try:
        names = os.listdir(folder)
    except OSError:
        return []
    models = [at(folder / name, "beside it") for name in sorted(quants.models_among(names))]
    return [model for model in models if model.size]


def _model_size(path: Path) -> int:
    """The bytes in all of a model's parts; 0 if it cannot be read or is not a GGUF."""
    try:
        with path.open("rb") as file:
            start = file.read(len(MAGIC))
        if start != MAGIC:
            return 0
        return sum(path.with_name(part).stat().st_size for part in part_names(path.name))
    except OSError:
        return 0


def _converted() -> Iterator[_Candidate]:
    """Tokenglass's own conversions. One whose checkpoint folder is gone can be named only by its path."""
    for path in sorted(paths.models_dir().glob("*.gguf")):
        spec = converted.spec_of(path)
        source = converted.source_of(path)
        if spec is None or source is None or path.stem.endswith(PROJECTOR):
            continue
        folder_is_gone = os.path.isabs(source) and not os.path.isdir(source)
        name = f"{Path(source).name} {converted.quant_of(path)}"
        yield _Candidate(name, str(path) if folder_is_gone else spec, path)


def _in_hub_cache() -> Iterator[_Candidate]:
    """The GGUF models in the Hugging Face cache, as owner/repo:quant wherever that names the file."""
    for repo in hub_cache.repos():
        files = hub_cache.cached_files(repo)
        for name in sorted(quants.models_among(files)):
            quant = quants.label(name)
            if quants.choose(files, quant) == name:
                spec = f"{repo}:{quant}"
                yield _Candidate(spec, spec, files[name])
            else:  # another file has the same quantisation
                yield _Candidate(quants.stem(name), str(files[name]), files[name])


def _in_folders(folders: Iterable[Path]) -> Iterator[_Candidate]:
    for folder in folders:
        files = hub_cache.gguf_files(folder.expanduser().absolute())
        for name in sorted(quants.models_among(files)):
            yield _Candidate(quants.stem(name), str(files[name]), files[name])


def _in_ollama() -> Iterator[_Candidate]:
    manifests = ollama.manifests()
    for name in sorted(manifests):
        yield _Candidate(name, name, manifests[name].weights, shares_file=True)  # a fine-tune has its base's blob


def _llama_cpp_folder() -> Path:
    usual = platformdirs.user_cache_path("llama.cpp", appauthor=False, opinion=False)
    return Path(os.environ.get("LLAMA_CACHE") or usual)
