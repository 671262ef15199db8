"""Projectors and pictures for the tests of images."""

import gguf
import numpy as np
from PIL import Image

from support import damage, tiny
from support.server import serve
from tokenglass.diagnostics.doctor.chat import vision
from tokenglass.diagnostics.doctor.runner import examine
from tokenglass.engine import Message, Settings, Text, connect, read_image
from tokenglass.engine.models.gguf.header import read_header

EYE, PATCH = 32, 4
# By projector: the text model, and what it shows. Gemma 3's rows all see each other; Qwen's use M-RoPE.
FAMILIES = {"gemma3": "gemma4", "qwen2vl_merger": "qwen2vl", "idefics3": "llama"}
SPECIALS = ("<fake_token_around_image>", "<global-img>", "\n\n")


def projector(path, kind, width=tiny.WIDTH):
    """Random weights. Idefics3 cuts a picture into up to four tiles and an overview, of 16 rows each."""
    writer = gguf.GGUFWriter(path, "clip")
    keys = {"projection_dim": width, "image_size": 32, "patch_size": PATCH, "embedding_length": EYE, "block_count": 1}
    keys |= {"feed_forward_length": 48, "attention.head_count": 2, "attention.layer_norm_epsilon": 1e-6}
    keys |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "projector.scale_factor": 2, "preproc_image_size": 64}
    keys |= {"image_min_pixels": 256, "image_max_pixels": 4096} if kind == "qwen2vl_merger" else {}
    values = {f"clip.vision.{key}": value for key, value in keys.items()}
    for key, value in (values | {"clip.projector_type": kind, "clip.has_vision_encoder": True}).items():
        tiny.add_key(writer, key, value)
    shapes = {"v.patch_embd": (EYE, 3, PATCH, PATCH), "v.post_ln": (EYE,), "v.blk.0.ln1": (EYE,), "v.blk.0.ln2": (EYE,)}
    shapes |= {f"v.blk.0.attn_{name}": (EYE, EYE) for name in ("q", "k", "v", "out")}
    shapes |= {"v.blk.0.ffn_up": (48, EYE), "v.blk.0.ffn_down": (EYE, 48)}
    shapes |= {"mm.0": (48, 4 * EYE), "mm.2": (width, 48)} if kind == "qwen2vl_merger" else {}
    shapes = {f"{n}.weight": s for n, s in shapes.items()} | {f"{n}.bias": s[:1] for n, s in shapes.items()}
    if kind == "qwen2vl_merger":
        del shapes["v.patch_embd.bias"]
        shapes["v.patch_embd.weight.1"] = shapes["v.patch_embd.weight"]
    elif kind == "gemma3":
        shapes |= {"mm.input_projection.weight": (EYE, width), "mm.soft_emb_norm.weight": (EYE,)}
    else:
        shapes["mm.model.fc.weight"] = (width, 4 * EYE)
    shapes |= {} if kind == "qwen2vl_merger" else {"v.position_embd.weight": (64, EYE)}
    random = np.random.default_rng(2)
    for name, shape in shapes.items():
        flat = np.full(shape, 0 if name.endswith("bias") else 1)
        data = flat if len(shape) == 1 else random.standard_normal(shape) / np.prod(shape[1:]) ** 0.5
        writer.add_tensor(name, data.astype(np.float32))
    tiny.finish(writer)
    return path


def small_eyed(source, target, side=16):
    """SmolVLM's real projector for tiles of 256 pixels, not 512. It still tells colours, at a fifth of the cost."""
    name = "v.position_embd.weight"
    found = next(each for each in read_header(source).tensors if each.name == name)
    grid = np.fromfile(source, np.float32, found.nbytes // 4, offset=found.offset).reshape(32, 32, -1)
    places = grid[:: 32 // side, :: 32 // side].reshape(side * side, -1).copy()
    keys = {"clip.vision.image_size": 16 * side, "clip.vision.preproc_image_size": 16 * side}
    return damage.rewrite(source, target, keys, [name], {name: places})


def swap_channels(path):
    """As a converter that took the weights for BGR."""
    weights = damage.tensor(path, "v.patch_embd.weight").view(np.float32)
    channels = weights.reshape(-1, 3, weights.shape[1] ** 2)
    channels[:] = channels[:, ::-1].copy()


def noise(path, seed=0, size=(60, 40)):
    """Blocks of random colour."""
    blocks = np.random.default_rng(seed).integers(0, 256, (4, 6, 3), np.uint8)
    Image.fromarray(blocks).resize(size, Image.Resampling.NEAREST).save(path)
    return path


def asking(path, text="What is it?"):
    return Message("user", [read_image(path), Text(text)])


def statuses(only="vision", **values):
    with connect(settings := Settings(**values)) as backend:
        results = list(examine(backend, settings, only.split(), True))
    assert not [each.summary for each in results if each.broken]
    return {each.id.removeprefix("vision."): each.status for each in results}


def failing(*arguments, **values):
    return {name for name, status in statuses(*arguments, **values).items() if status in ("fail", "warn")}


def spoilt(values, folder, value):
    file = damage.copy(values["mmproj"], folder)
    damage.tensor(file, "v.patch_embd.weight").view(np.float32)[:] = value
    return values | {"mmproj": str(file)}


SERVER_FAULTS = ("projector", "answers", "colours", "cache", "state")  # each is named for the check that finds it


def behind(fault, answer):
    """What the doctor finds when a fault changes the images on their way to `answer(path, body)`, a sound server."""
    urls, sent = {colour: vision.picture(colour).url() for colour in vision.COLOURS}, []

    def change(url, body):
        sent[:] = [url] if body.get("cache_prompt") is False and fault == "cache" else [*sent, url]
        swapped = {urls["red"]: urls["blue"], urls["blue"]: urls["red"]}.get(url, url)
        changed = {"projector": None, "answers": urls["green"], "colours": swapped, "state": sent[-2:][0]}
        return (changed | {"cache": sent[-2:][0] if len(sent) > 2 else url}).get(fault, url)

    def respond(path, body):
        for message in (body or {}).get("messages", ()):
            if isinstance(parts := message["content"], list):
                url = change(parts[0]["image_url"]["url"], body)
                parts[:1] = [{"type": "image_url", "image_url": {"url": url}}] if url else []
        return answer(path, body)

    with serve(respond) as proxy:
        return statuses(f"vision.{fault}" if fault else "vision", url=proxy.url)
