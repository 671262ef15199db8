"""Projectors and pictures for the tests of images."""

import gguf
import numpy as np
from PIL import Image

from support import damage, tiny
from support.server import serve
from tokenglass.diagnostics.doctor.chat import vision
from tokenglass.diagnostics.doctor.runner import examine
from tokenglass.engine import Message, Settings, Text, connect, read_image

WIDTH = 32  # of the vision encoder
FEED_FORWARD = 48
IMAGE_SIZE = 32
PATCH = 4
MERGED_WIDTH = 4 * WIDTH  # of the two by two patches that become one row
SMOLVLM_PATCH = 16
SMOLVLM_PATCHES_PER_SIDE = 32
# By projector: the text model, and what it shows. Gemma's rows all see each other; Qwen's use M-RoPE.
FAMILIES = {"gemma3": "gemma4", "gemma4uv": "gemma4", "qwen2vl_merger": "qwen2vl", "idefics3": "llama"}
SPECIALS = ("<fake_token_around_image>", "<global-img>", "\n\n")


def _metadata(kind, text_width, feed_forward):
    """The keys of a projector of this kind."""
    vision_keys = {
        "projection_dim": text_width,
        "image_size": IMAGE_SIZE,
        "patch_size": PATCH,
        "embedding_length": WIDTH,
        "block_count": 1,
        "feed_forward_length": feed_forward,
        "attention.head_count": 2,
        "attention.layer_norm_epsilon": 1e-6,
        "image_mean": [0.5, 0.5, 0.5],
        "image_std": [0.5, 0.5, 0.5],
        "projector.scale_factor": 2,
        "preproc_image_size": 2 * IMAGE_SIZE,
    }
    if kind == "qwen2vl_merger":
        vision_keys["image_min_pixels"] = 256
        vision_keys["image_max_pixels"] = 4096
    metadata = {f"clip.vision.{key}": value for key, value in vision_keys.items()}
    metadata["clip.projector_type"] = kind
    metadata["clip.has_vision_encoder"] = True
    return metadata


def _biased_layers(kind, text_width, feed_forward):
    """By name, the shape of the weights of each layer that also has a bias."""
    layers = {
        "v.patch_embd": (WIDTH, 3, PATCH, PATCH),
        "v.post_ln": (WIDTH,),
        "v.blk.0.ln1": (WIDTH,),
        "v.blk.0.ln2": (WIDTH,),
        "v.blk.0.attn_q": (WIDTH, WIDTH),
        "v.blk.0.attn_k": (WIDTH, WIDTH),
        "v.blk.0.attn_v": (WIDTH, WIDTH),
        "v.blk.0.attn_out": (WIDTH, WIDTH),
        "v.blk.0.ffn_up": (feed_forward, WIDTH),
        "v.blk.0.ffn_down": (WIDTH, feed_forward),
    }
    if kind == "gemma4uv":
        patch_values = 3 * (2 * PATCH) ** 2
        layers["v.patch_embd"] = (WIDTH, patch_values)
        layers |= {"v.patch_norm.1": (patch_values,), "v.patch_norm.2": (WIDTH,), "v.patch_norm.3": (WIDTH,)}
    if kind == "qwen2vl_merger":
        layers["mm.0"] = (FEED_FORWARD, MERGED_WIDTH)
        layers["mm.2"] = (text_width, FEED_FORWARD)
    return layers


def _tensor_shapes(kind, text_width, feed_forward):
    """By name, the shape of each tensor of a projector of this kind, rows first."""
    layers = _biased_layers(kind, text_width, feed_forward)
    weights = {f"{name}.weight": shape for name, shape in layers.items()}
    biases = {f"{name}.bias": shape[:1] for name, shape in layers.items()}
    shapes = weights | biases
    if kind == "qwen2vl_merger":
        del shapes["v.patch_embd.bias"]
        shapes["v.patch_embd.weight.1"] = shapes["v.patch_embd.weight"]
        return shapes

    if kind == "gemma4uv":
        return shapes | {"mm.input_projection.weight": (text_width, WIDTH), "v.position_embd.weight": (2, 1120, WIDTH)}
    if kind == "gemma3":
        shapes["mm.input_projection.weight"] = (WIDTH, text_width)
        shapes["mm.soft_emb_norm.weight"] = (WIDTH,)
    else:
        shapes["mm.model.fc.weight"] = (text_width, MERGED_WIDTH)
    patch_count = (IMAGE_SIZE // PATCH) ** 2
    shapes["v.position_embd.weight"] = (patch_count, WIDTH)
    return shapes


def projector(path, kind, width=tiny.WIDTH, feed_forward=FEED_FORWARD):
    """Writes a projector with random weights for a text model of this width, and returns its path.

    Idefics3 cuts a picture into up to four tiles and an overview, of 16 rows each.
    """
    writer = gguf.GGUFWriter(path, "clip")
    for key, value in _metadata(kind, width, feed_forward).items():
        tiny.add_key(writer, key, value)
    random = np.random.default_rng(2)
    for name, shape in _tensor_shapes(kind, width, feed_forward).items():
        if name.endswith("bias"):
            values = np.zeros(shape)
        elif len(shape) == 1:
            values = np.ones(shape)
        else:
            values = random.standard_normal(shape) / np.prod(shape[1:]) ** 0.5
        writer.add_tensor(name, values.astype(np.float32))
    tiny.finish(writer)
    return path


def small_eyed(source, target, side=16):
    """Copies SmolVLM's real projector for tiles of `side` patches a side: 256 pixels, where its own have 512.

    It still tells colours, at a fifth of the cost.
    """
    name = "v.position_embd.weight"
    entry = damage.find_tensor(source, name)
    values = np.fromfile(source, np.float32, entry.nbytes // 4, offset=entry.offset)
    grid = values.reshape(SMOLVLM_PATCHES_PER_SIDE, SMOLVLM_PATCHES_PER_SIDE, -1)
    step = SMOLVLM_PATCHES_PER_SIDE // side
    positions = grid[::step, ::step].reshape(side * side, -1).copy()
    tile_pixels = SMOLVLM_PATCH * side
    keys = {"clip.vision.image_size": tile_pixels, "clip.vision.preproc_image_size": tile_pixels}
    return damage.rewrite(source, target, keys, without=[name], extra={name: positions})


def swap_channels(path):
    """Exchanges red and blue in a projector's file, as a converter that took the weights for BGR would."""
    weights = damage.tensor(path, "v.patch_embd.weight").view(np.float32)
    channels = weights.reshape(-1, 3, weights.shape[1] ** 2)
    channels[:] = channels[:, ::-1].copy()


def noise(path, seed=0, size=(60, 40)):
    """Writes a picture of blocks of random colour, and returns its path."""
    blocks = np.random.default_rng(seed).integers(0, 256, (4, 6, 3), np.uint8)
    Image.fromarray(blocks).resize(size, Image.Resampling.NEAREST).save(path)
    return path


def asking(path, text="What is it?"):
    """A user's message with the picture at `path`, and then a question."""
    return Message("user", [read_image(path), Text(text)])


def statuses(only="vision", **values):
    """Runs the doctor's quick checks under these settings, and returns each one's status by its short name."""
    settings = Settings(**values)
    with connect(settings) as backend:
        results = list(examine(backend, settings, only.split(), quick=True))
    assert not [result.summary for result in results if result.could_not_finish]
    return {result.id.removeprefix("vision."): result.status for result in results}


def failing(*arguments, **values):
    """The names of the checks in `statuses` that fail or warn."""
    return {name for name, status in statuses(*arguments, **values).items() if status in ("fail", "warn")}


def spoilt(values, folder, value):
    """The same settings, with a copy of the projector whose patch embedding is `value` throughout."""
    file = damage.copy(values["mmproj"], folder)
    weights = damage.tensor(file, "v.patch_embd.weight").view(np.float32)
    weights[:] = value
    return values | {"mmproj": str(file)}


SERVER_FAULTS = ("projector", "answers", "colours", "cache", "state")  # each is named for the check that finds it


class _ImageFault:
    """Decides which image the server gets in place of each that a client sends."""

    def __init__(self, fault):
        self.fault = fault
        self.colour_urls = {colour: vision.picture(colour).url() for colour in vision.COLOURS}
        self.earlier_urls = []

    def replace(self, url, body):
        """Returns the URL of the image to send on, or None to drop the image."""
        if self.fault == "cache" and body.get("cache_prompt") is False:
            self.earlier_urls.clear()
        replacement = self._choose(url)
        self.earlier_urls.append(url)
        return replacement

    def _choose(self, url):
        red = self.colour_urls["red"]
        blue = self.colour_urls["blue"]
        if self.fault == "projector":
            return None
        if self.fault == "answers":
            return self.colour_urls["green"]
        if self.fault == "colours":
            return {red: blue, blue: red}.get(url, url)
        if self.fault == "state" and self.earlier_urls:
            return self.earlier_urls[-1]
        if self.fault == "cache" and len(self.earlier_urls) >= 2:
            return self.earlier_urls[-1]
        return url


def behind(fault, answer):
    """What the doctor finds when a fault changes the images on their way to `answer(path, body)`, a sound server."""
    image_fault = _ImageFault(fault)

    def respond(path, body):
        messages = body.get("messages", ()) if body else ()
        for message in messages:
            parts = message["content"]
            if not isinstance(parts, list):
                continue
            url = image_fault.replace(parts[0]["image_url"]["url"], body)
            if url:
                parts[0] = {"type": "image_url", "image_url": {"url": url}}
            else:
                del parts[0]
        return answer(path, body)

    checks = f"vision.{fault}" if fault else "vision"
    with serve(respond) as proxy:
        return statuses(checks, url=proxy.url)
