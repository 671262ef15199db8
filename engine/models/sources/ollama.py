"""Ollama's store on disk: manifests that name blobs, one of which is a GGUF."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tokenglass.configs import InputError
from tokenglass.engine.errors import Unsupported
from tokenglass.engine.models.checkpoint import read_json
from tokenglass.engine.models.gguf.header import Header

DEFAULT_HOST = "registry.ollama.ai"
SERVICE_STORE = "/usr/share/ollama/.ollama/models"  # where the Linux installer's service keeps them
SERVER = "http://localhost:11434/v1"
# Ollama writes these families with keys and tensors of its own, and translates them as it loads them.
_OWN_LAYOUT = re.compile(r"gemma3n?|gemma4|gpt-?oss|qwen35(moe)?|mistral3")


@dataclass(frozen=True)
class Manifest:
    name: str  # as `ollama list` shows it
    layers: dict[str, list[Path]]  # the blobs of each kind, such as "model" and "adapter"

    @property
    def weights(self) -> Path:
        return self.layers["model"][-1]

    def files(self, kind: str) -> list[Path]:
        if not all(map(os.path.isfile, blobs := self.layers.get(kind, []))):
            raise InputError(f"the {kind} layer of Ollama's {self.name} is missing: pull or create the model again")
        return blobs


def manifests() -> dict[str, Manifest]:
    chosen = os.environ.get("OLLAMA_MODELS")
    found = {}
    for store in (Path(each).expanduser() for each in ([chosen] if chosen else [SERVICE_STORE, "~/.ollama/models"])):
        if not os.path.isdir(store):
            continue
        for file in store.glob("manifests/*/*/*/*"):
            *place, tag = file.parts[-4:]
            name = "/".join(place).removeprefix(f"{DEFAULT_HOST}/library/").removeprefix(f"{DEFAULT_HOST}/")
            manifest = Manifest(f"{name}:{tag}", _layers(store, file))
            if "model" in manifest.layers and os.path.isfile(manifest.weights):
                found[manifest.name] = manifest
    return found


def models() -> dict[str, Path]:
    """Each model's GGUF, under the name that `ollama list` shows."""
    return {name: manifest.weights for name, manifest in manifests().items()}


def named(name: str) -> Manifest | None:
    wanted = (name if ":" in name else f"{name}:latest").lower()
    return next((manifest for each, manifest in manifests().items() if each.lower() == wanted), None)


def find(name: str) -> Path | None:
    return manifest.weights if (manifest := named(name)) else None


def _layers(store: Path, manifest: Path) -> dict[str, list[Path]]:
    found: dict[str, list[Path]] = {}
    try:
        for layer in read_json(manifest)["layers"]:
            digest = re.fullmatch(r"sha256:([0-9a-f]{64})", layer["digest"])
            blob = store / "blobs" / f"sha256-{digest[1] if digest else 'invalid'}"
            found.setdefault(layer["mediaType"].removeprefix("application/vnd.ollama.image."), []).append(blob)
    except (InputError, OSError, LookupError, TypeError, AttributeError):
        return {}
    return found


@contextmanager
def explaining(header: Header, overridden: bool = False) -> Iterator[None]:
    """Around a load by llama.cpp. A failure on one of Ollama's own files is no sign of damage.

    If it is `overridden`, the user's flags are the likelier cause.
    """
    try:
        yield
    except InputError as error:
        # A copy has lost the blob's name, but not the architecture that only Ollama spells so, or the tower inside.
        marked = header.architecture == "gptoss" or any(t.name.startswith(("v.", "mm.")) for t in header.tensors)
        theirs = marked or (re.fullmatch(r"sha256-[0-9a-f]{64}", header.path.resolve().name) and not overridden)
        before, _, reason = str(error).partition(f"{header.path}: ")
        if not (theirs and _OWN_LAYOUT.fullmatch(header.architecture) and before.startswith("llama.cpp cannot")):
            raise
        name = next((name for name, blob in models().items() if blob == header.path), "NAME")
        raise Unsupported(
            f"only Ollama can load this file: its {header.architecture} models need Ollama's compatibility layer "
            f"(llama.cpp says: {reason}). Reach it through Ollama with --url {SERVER} -m {name}, or use another GGUF"
        ) from None
