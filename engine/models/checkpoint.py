"""A Hugging Face checkpoint folder: which of its files matter, and its JSON."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenglass.configs import MIB, InputError, read_text

WEIGHTS = "model.safetensors"
SHARD_INDEX = "model.safetensors.index.json"
PICKLED = "pytorch_model.bin"
PICKLED_INDEX = "pytorch_model.bin.index.json"
POOLING = "1_Pooling/config.json"
PREPROCESSOR = "preprocessor_config.json"
_TOKENIZER = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "chat_template.json")
_SENTENCE = ("modules.json", "sentence_bert_config.json", POOLING)
SMALL_FILES = ("config.json", "generation_config.json", *_TOKENIZER, *_SENTENCE, SHARD_INDEX, PREPROCESSOR)
PROJECTOR = "mmproj"  # in the place of a quantisation: the vision half, at F16
TRUST = "TOKENGLASS_TRUST_REMOTE_CODE"


def trusted() -> bool:
    """Whether a checkpoint's own Python may run."""
    return os.environ.get(TRUST) == "1"


@dataclass(frozen=True)
class Source:
    """A checkpoint folder, and the repository that it is a snapshot of, if any."""

    folder: Path
    repo: str | None = None

    def __str__(self) -> str:
        return self.repo or str(self.folder)

    @property
    def name(self) -> str:
        return Path(str(self)).name

    @property
    def default_quant(self) -> str:
        return "F16" if is_encoder(self.folder) else "Q8_0"


def read_json(path: Path, kind: type = dict) -> Any:
    """The file's top-level object (or list); an empty one if there is no such file."""
    if not path.is_file():
        return kind()
    try:
        value = json.loads(read_text(path, limit=256 * MIB))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, kind):
        raise InputError(f"{path} holds the wrong kind of JSON value")
    return value


def is_pickled(folder: Path) -> bool:
    """Whether the weights come only in torch's older format."""
    found = {name for name in (WEIGHTS, SHARD_INDEX, PICKLED, PICKLED_INDEX) if (folder / name).is_file()}
    return bool(found) and found <= {PICKLED, PICKLED_INDEX}


def weight_names(folder: Path) -> list[str]:
    whole, index = (PICKLED, PICKLED_INDEX) if is_pickled(folder) else (WEIGHTS, SHARD_INDEX)
    if (folder / whole).is_file() or not (folder / index).is_file():
        return [whole]
    shards = read_json(folder / index).get("weight_map")
    names = list(shards.values()) if isinstance(shards, dict) else []
    if not names or not all(isinstance(name, str) and name == Path(name).name for name in names):
        raise InputError(f"{folder / index} does not list shards in its own folder")
    return sorted(set(names))


def missing_files(folder: Path) -> list[str]:
    names = ["config.json", "tokenizer.json", *weight_names(folder)]
    return [name for name in names if not (folder / name).is_file()]


def is_encoder(folder: Path) -> bool:
    return bool(read_json(folder / "config.json").get("model_type") == "bert")


def sees(folder: Path) -> bool:
    config = read_json(folder / "config.json")
    return any(
        key.startswith(("vision_", "visual", "mm_vision")) for key in (*config, *config.get("thinker_config", ()))
    )


def stamp(folder: Path) -> dict[str, list[int]]:
    """Changes whenever a file that the conversion reads does."""
    files = {name: folder / name for name in (*SMALL_FILES, *weight_names(folder))}
    return {name: [file.stat().st_size, file.stat().st_mtime_ns] for name, file in files.items() if file.is_file()}
