"""Ollama's store on disk: manifests that name blobs, one of which is a GGUF."""

import os
import re
from pathlib import Path

from tokenglass.configs import InputError
from tokenglass.engine.models.checkpoint import read_json

DEFAULT_HOST = "registry.ollama.ai"
SERVICE_STORE = "/usr/share/ollama/.ollama/models"  # where the Linux installer's service keeps them


def models() -> dict[str, Path]:
    """Each model's GGUF, under the name that `ollama list` shows."""
    chosen = os.environ.get("OLLAMA_MODELS")
    found = {}
    for store in (Path(each).expanduser() for each in ([chosen] if chosen else [SERVICE_STORE, "~/.ollama/models"])):
        if not os.path.isdir(store):
            continue
        for manifest in store.glob("manifests/*/*/*/*"):
            if blob := _weights(store, manifest):
                *place, tag = manifest.parts[-4:]
                name = "/".join(place).removeprefix(f"{DEFAULT_HOST}/library/").removeprefix(f"{DEFAULT_HOST}/")
                found[f"{name}:{tag}"] = blob
    return found


def find(name: str) -> Path | None:
    wanted = (name if ":" in name else f"{name}:latest").lower()
    return next((blob for each, blob in models().items() if each.lower() == wanted), None)


def _weights(store: Path, manifest: Path) -> Path | None:
    try:
        layers = {layer["mediaType"]: layer["digest"] for layer in read_json(manifest)["layers"]}
        digest = re.fullmatch(r"sha256:([0-9a-f]{64})", layers["application/vnd.ollama.image.model"])
    except (InputError, OSError, LookupError, TypeError):
        return None
    return blob if digest and os.path.isfile(blob := store / "blobs" / f"sha256-{digest[1]}") else None
