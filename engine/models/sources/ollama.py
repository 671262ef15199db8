"""Ollama's store on disk: manifests that name blobs, one of which is a GGUF."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from tokenglass.configs import InputError
from tokenglass.engine.errors import LoadRefused, Unsupported
from tokenglass.engine.models.checkpoint import read_json_or_empty
from tokenglass.engine.models.gguf.header import Header

_DEFAULT_HOST = re.compile(r"^(registry\.ollama\.ai|ollama\.com)/(library/)?", re.IGNORECASE)
_MANIFEST_FOLDERS = ("manifests", "manifests-v2")  # where both have a tag, the later one holds
_RUNNERS = ("llamacpp", "ggml")  # of the manifests that one tag may list, those with a GGUF, best first
_SERVICE_STORE = "/usr/share/ollama/.ollama/models"  # where the Linux installer's service keeps them
_USER_STORE = "~/.ollama/models"
_SERVER_URL = "http://localhost:11434/v1"
_MEDIA_TYPE_PREFIX = "application/vnd.ollama.image."
_DIGEST = re.compile(r"sha256:(?P<hash>[0-9a-f]{64})")
_BLOB_NAME = re.compile(r"sha256-[0-9a-f]{64}")
# Ollama writes these families with keys and tensors of its own, and translates them as it loads them.
_OWN_LAYOUT = re.compile(r"gemma3n?|gemma4|gpt-?oss|qwen35(moe)?|mistral3")


@dataclass(frozen=True)
class Manifest:
    """One model in Ollama's store."""

    name: str  # as `ollama list` shows it
    layers: dict[str, list[Path]]  # the blobs of each kind, such as "model" and "adapter"

    @property
    def weights(self) -> Path:
        return self.layers["model"][-1]

    def files(self, kind: str) -> list[Path]:
        """The blobs of one kind. Raises InputError if any is missing from the store."""
        blobs = self.layers.get(kind, [])
        if not all(os.path.isfile(blob) for blob in blobs):
            raise InputError(f"the {kind} layer of Ollama's {self.name} is missing: pull or create the model again")
        return blobs


def manifests(only_store: Path | None = None) -> dict[str, Manifest]:
    """The models whose weights are on disk, by name: in the usual stores, unless one is given."""
    by_name = {}
    for store in [only_store] if only_store else _stores():
        for file in _manifest_files(store):
            manifest = Manifest(_listed_name(file), _layers(store, file))
            if "model" in manifest.layers and os.path.isfile(manifest.weights):
                by_name[manifest.name] = manifest
    return by_name


def named(name: str) -> Manifest | None:
    """The model with this name, in any case. A name without a tag means `latest`."""
    wanted = name if ":" in name else f"{name}:latest"
    for manifest in manifests().values():
        if manifest.name.lower() == wanted.lower():
            return manifest
    return None


def _stores() -> list[Path]:
    chosen = os.environ.get("OLLAMA_MODELS")
    names = [chosen] if chosen else [_SERVICE_STORE, _USER_STORE]
    folders = [Path(name).expanduser() for name in names]
    return [folder for folder in folders if os.path.isdir(folder)]


def _manifest_files(store: Path) -> Iterator[Path]:
    for folder in _MANIFEST_FOLDERS:
        yield from store.glob(f"{folder}/*/*/*/*")


def _listed_name(manifest_file: Path) -> str:
    """A model's name as `ollama list` shows it: without the host and the namespace where they are the defaults."""
    host, namespace, model, tag = manifest_file.parts[-4:]
    return _DEFAULT_HOST.sub("", f"{unquote(host)}/{namespace}/{model}:{tag}")


def _layers(store: Path, manifest_file: Path) -> dict[str, list[Path]]:
    """The blobs that a manifest names, by kind; none if it is damaged."""
    try:
        return _blobs_by_kind(store, _runnable(store, read_json_or_empty(manifest_file)))
    except (InputError, OSError, LookupError, TypeError, AttributeError):
        return {}


def _blobs_by_kind(store: Path, manifest: dict[str, Any]) -> dict[str, list[Path]]:
    blobs: dict[str, list[Path]] = {}
    for layer in manifest.get("layers", ()):
        kind = layer["mediaType"].removeprefix(_MEDIA_TYPE_PREFIX)
        blobs.setdefault(kind, []).append(_blob(store, layer["digest"]))
    return blobs


def _runnable(store: Path, manifest: dict[str, Any]) -> dict[str, Any]:
    """The manifest itself or, of a list with one for each of Ollama's runners, the best that is on disk."""
    for runner in _RUNNERS:
        for entry in manifest.get("manifests", ()):
            if entry.get("runner") != runner:
                continue
            child: dict[str, Any] = entry if entry.get("layers") else read_json_or_empty(_blob(store, entry["digest"]))
            weights = _blobs_by_kind(store, child).get("model")
            if weights and weights[-1].is_file():
                return child
    return manifest


def _blob(store: Path, digest: str) -> Path:
    parts = _DIGEST.fullmatch(digest)
    blob_hash = parts["hash"] if parts else "invalid"  # so that it counts as missing, and names no other path
    return store / "blobs" / f"sha256-{blob_hash}"


@contextmanager
def explain_own_layout(header: Header, overridden: bool = False) -> Iterator[None]:
    """Around a load by llama.cpp: if it refuses a file in Ollama's own layout, say so, for that is no sign of damage.

    If the model is `overridden` by the user's flags, those are the likelier cause.
    """
    try:
        yield
    except LoadRefused as error:
        if not _has_own_layout(header, overridden=overridden):
            raise
        names = [manifest.name for manifest in manifests().values() if manifest.weights == header.path]
        name = names[0] if names else "NAME"
        raise Unsupported(
            f"only Ollama can load this file: its {header.architecture} models need Ollama's compatibility layer "
            f"(llama.cpp says: {error.reason}). "
            f"Reach it through Ollama with --url {_SERVER_URL} -m {name}, or use another GGUF"
        ) from None


def _has_own_layout(header: Header, *, overridden: bool) -> bool:
    """Whether a file is one that Ollama wrote, of a family that it writes in its own way."""
    if not _OWN_LAYOUT.fullmatch(header.architecture):
        return False
    # A copy has lost the blob's name, but not the architecture that only Ollama spells so, or the tower inside.
    has_vision_tower = any(tensor.name.startswith(("v.", "mm.")) for tensor in header.tensors)
    if header.architecture == "gptoss" or has_vision_tower:
        return True
    is_blob = bool(_BLOB_NAME.fullmatch(header.path.resolve().name))
    return is_blob and not overridden
