"""A Hugging Face checkpoint folder: which of its files matter, and its JSON."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenglass.configs import MIB, InputError, read_text

# The weights are in one file, or in the shards that an index lists; as safetensors, or in torch's older format.
WEIGHTS = "model.safetensors"
SHARD_INDEX = "model.safetensors.index.json"
PICKLED = "pytorch_model.bin"
PICKLED_INDEX = "pytorch_model.bin.index.json"
SAFETENSORS_FILES = (WEIGHTS, SHARD_INDEX)
PICKLED_FILES = (PICKLED, PICKLED_INDEX)

POOLING = "1_Pooling/config.json"
PREPROCESSOR = "preprocessor_config.json"
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "chat_template.json")
_SENTENCE_TRANSFORMERS_FILES = ("modules.json", "sentence_bert_config.json", POOLING)
# What a conversion reads besides the weights.
SMALL_FILES = (
    "config.json",
    "generation_config.json",
    *_TOKENIZER_FILES,
    *_SENTENCE_TRANSFORMERS_FILES,
    SHARD_INDEX,
    PREPROCESSOR,
)

JSON_SIZE_LIMIT = 256 * MIB
PROJECTOR = "mmproj"  # in the place of a quantisation: the vision half, at F16
TRUST = "TOKENGLASS_TRUST_REMOTE_CODE"
_VISION_KEY_PREFIXES = ("vision_", "visual", "mm_vision")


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


def read_json_or_empty(path: Path, kind: type = dict) -> Any:
    """The file's top-level object (or list); an empty one if there is no such file."""
    if not path.is_file():
        return kind()
    text = read_text(path, limit=JSON_SIZE_LIMIT)
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, kind):
        raise InputError(f"{path} holds the wrong kind of JSON value")
    return value


def read_config(folder: Path) -> Any:
    """The checkpoint's config.json, which describes its architecture."""
    return read_json_or_empty(folder / "config.json")


def is_pickled(folder: Path) -> bool:
    """Whether the weights come only in torch's older format."""
    has_pickles = any((folder / name).is_file() for name in PICKLED_FILES)
    has_safetensors = any((folder / name).is_file() for name in SAFETENSORS_FILES)
    return has_pickles and not has_safetensors


def weight_names(folder: Path) -> list[str]:
    """The names of the files that should hold the weights, whether or not they are there."""
    whole, index = PICKLED_FILES if is_pickled(folder) else SAFETENSORS_FILES
    if (folder / whole).is_file() or not (folder / index).is_file():
        return [whole]
    shard_by_tensor = read_json_or_empty(folder / index).get("weight_map")
    shards = list(shard_by_tensor.values()) if isinstance(shard_by_tensor, dict) else []
    if not shards or not all(_is_bare_file_name(shard) for shard in shards):
        raise InputError(f"{folder / index} does not list shards in its own folder")
    return sorted(set(shards))


def _is_bare_file_name(name: object) -> bool:
    return isinstance(name, str) and name == Path(name).name


def missing_files(folder: Path) -> list[str]:
    """The names of the files that a conversion cannot do without, and that the folder lacks."""
    names = ["config.json", "tokenizer.json", *weight_names(folder)]
    return [name for name in names if not (folder / name).is_file()]


def is_encoder(folder: Path) -> bool:
    return bool(read_config(folder).get("model_type") == "bert")


def has_vision(folder: Path) -> bool:
    """Whether the checkpoint's configuration has a part for images."""
    config = read_config(folder)
    keys = [*config, *config.get("thinker_config", ())]
    return any(key.startswith(_VISION_KEY_PREFIXES) for key in keys)


def stamp(folder: Path) -> dict[str, list[int]]:
    """The size and modification time of each file that a conversion reads, so that a change to any of them shows."""
    stamps = {}
    for name in (*SMALL_FILES, *weight_names(folder)):
        file = folder / name
        if file.is_file():
            status = file.stat()
            stamps[name] = [status.st_size, status.st_mtime_ns]
    return stamps
