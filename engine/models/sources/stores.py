"""The models already on this machine, and a few worth downloading."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from tokenglass.configs import paths
from tokenglass.engine.models.checkpoint import PROJECTOR
from tokenglass.engine.models.gguf.header import part_names
from tokenglass.engine.models.sources import converted, hub_cache, ollama, quants

STARTER = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
LM_STUDIO_FOLDERS = (Path("~/.lmstudio/models"), Path("~/.cache/lm-studio/models"))


@dataclass(frozen=True)
class LocalModel:
    name: str
    spec: str  # what to give to -m
    path: Path
    size: int
    store: str


@dataclass(frozen=True)
class Suggestion:
    spec: str
    size: str
    note: str


SUGGESTED = [
    Suggestion(STARTER, "about 0.3 GB", "Tiny: quick to try, but often wrong"),
    Suggestion("ggml-org/Qwen3.5-0.8B-GGUF", "under 1 GB", "Small and better; llama.cpp's own example"),
    Suggestion("bartowski/Llama-3.2-3B-Instruct-GGUF", "about 2 GB", "Larger and slower, for everyday questions"),
]

Entry = tuple[str, str, Path]  # name, spec, path


def installed(folders: Iterable[str] = ()) -> list[LocalModel]:
    """Every usable model, store by store. Broken and half-downloaded entries are left out."""
    found: dict[str, LocalModel] = {}
    for store, entries in (
        ("your folders", _loose(*map(Path, folders))),
        ("Tokenglass", _converted()),
        ("Hugging Face", _hugging_face()),
        ("llama.cpp", _loose(_llama_cpp_folder())),
        ("LM Studio", _loose(*LM_STUDIO_FOLDERS)),
        ("Ollama", _ollama()),
    ):
        with suppress(OSError):
            for name, spec, path in entries:
                if size := _size(path):
                    key = spec if store == "Ollama" else os.path.realpath(path)  # a fine-tune shares its base's blob
                    found.setdefault(key, LocalModel(name, spec, path, size, store))
    return list(found.values())


def at(path: Path, store: str) -> LocalModel:
    """Its size is 0 if it is no model."""
    return LocalModel(quants.stem(path.name), str(path), path, _size(path), store)


def beside(path: Path) -> list[LocalModel]:
    with suppress(OSError):
        found = (at(path.with_name(name), "beside it") for name in sorted(quants.models_among(os.listdir(path.parent))))
        return [each for each in found if each.size]
    return []


def _size(path: Path) -> int:
    """The bytes in all of a model's parts; 0 if it cannot be read or is not a GGUF."""
    try:
        with path.open("rb") as file:
            if file.read(4) != b"GGUF":
                return 0
        return sum(path.with_name(part).stat().st_size for part in part_names(path.name))
    except OSError:
        return 0


def _converted() -> Iterator[Entry]:
    for path in sorted(paths.models_dir().glob("*.gguf")):
        if isinstance(spec := converted.record(path).get("spec"), str) and not path.stem.endswith(PROJECTOR):
            quant = path.stem.rpartition("-")[2]
            source = spec.removesuffix(f":{quant.lower()}")
            orphan = os.path.isabs(source) and not os.path.isdir(source)
            yield f"{Path(source).name} {quant}", str(path) if orphan else spec, path


def _hugging_face() -> Iterator[Entry]:
    for repo in hub_cache.repos():
        files = hub_cache.cached_files(repo)
        for name in sorted(quants.models_among(files)):
            quant = quants.label(name)
            if quants.choose(files, quant) == name:
                yield f"{repo}:{quant}", f"{repo}:{quant}", files[name]
            else:  # another file has the same quantisation
                yield quants.stem(name), str(files[name]), files[name]


def _loose(*folders: Path) -> Iterator[Entry]:
    for folder in folders:
        files = hub_cache.gguf_files(folder.expanduser().absolute())
        for name in sorted(quants.models_among(files)):
            yield quants.stem(name), str(files[name]), files[name]


def _ollama() -> Iterator[Entry]:
    for name, blob in sorted(ollama.models().items()):
        yield name, name, blob


def _llama_cpp_folder() -> Path:
    return Path(os.environ.get("LLAMA_CACHE") or platformdirs.user_cache_path("llama.cpp", False, opinion=False))
