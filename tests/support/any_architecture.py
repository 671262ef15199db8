"""A tiny model of an architecture that `tiny` has no recipe for. llama.cpp itself says which tensors it needs."""

import ctypes

import gguf
import numpy as np

from support import tiny
from tokenglass.engine.native import ggml
from tokenglass.engine.native.ggml import BOOL, POINTER, TEXT
from tokenglass.engine.native.lib import llama
from tokenglass.engine.native.log import capture_log, first_error

HEAD = tiny.WIDTH // tiny.HEADS
KEYS = {
    "context_length": 256,
    "embedding_length": tiny.WIDTH,
    "block_count": tiny.LAYERS,
    "feed_forward_length": tiny.WIDTH,
    "attention.head_count": tiny.HEADS,
    "attention.layer_norm_rms_epsilon": 1e-5,
}
EXPERTS = {
    "expert_count": tiny.EXPERTS,
    "expert_used_count": 2,
    "expert_feed_forward_length": tiny.WIDTH,
    "expert_shared_feed_forward_length": tiny.WIDTH,
}
DELTA_NET = {
    "full_attention_interval": 2,
    "rope.dimension_sections": [4, 6, 6, 0],
    "ssm.conv_kernel": 4,
    "ssm.inner_size": tiny.WIDTH,
    "ssm.state_size": HEAD,
    "ssm.time_step_rank": tiny.HEADS,
    "ssm.group_count": tiny.HEADS,
}
MORE_KEYS = {
    "qwen3moe": EXPERTS,
    "qwen35": DELTA_NET,
    "qwen35moe": DELTA_NET | EXPERTS,
    "gpt-oss": EXPERTS | {"attention.sliding_window": tiny.WINDOW},
    "granite": {"logit_scale": 1.0},
    "lfm2": {"shortconv.l_cache": 3, "attention.head_count_kv": [0, tiny.HEADS] * (tiny.LAYERS // 2)},
}


class _InitParameters(ctypes.Structure):
    """gguf_init_params"""

    _fields_ = [("no_alloc", BOOL), ("ctx", POINTER)]


def write(path, architecture):
    """Write the model with random weights, and return its path."""
    tiny.finish(_writer_with_metadata(path, architecture))
    shapes = _tensor_shapes(path, architecture)
    writer = _writer_with_metadata(path, architecture)
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        writer.add_tensor(name, random.normal(scale=0.1, size=shape).astype(np.float32))
    tiny.finish(writer)
    return path


def _writer_with_metadata(path, architecture):
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in (KEYS | MORE_KEYS.get(architecture, {})).items():
        tiny.add_key(writer, f"{architecture}.{key}", value)
    tiny.add_vocabulary(writer, size=260, specials=(), add_bos=False)
    return writer


def _tensor_shapes(metadata_file, architecture):
    """By name, the shape of each tensor that llama.cpp makes for this metadata, rows first."""
    shapes = {}

    def note_tensor(tensor, _user_data):
        dimensions = ggml.bind("ggml_n_dims", ctypes.c_int, POINTER)(tensor)
        shape = ggml.Tensor.from_address(tensor).ne[:dimensions]
        shapes[ggml.get_name(tensor).decode()] = shape[::-1]

    read_gguf = ggml.bind("gguf_init_from_file", POINTER, TEXT, _InitParameters)
    metadata = read_gguf(bytes(metadata_file), _InitParameters(no_alloc=True))
    callback = llama.llama_model_set_tensor_data_t(note_tensor)
    with capture_log() as log:
        model = llama.llama_model_init_from_user(metadata, callback, None, llama.llama_model_default_params())
    assert model, f"MORE_KEYS in {__file__} does not describe {architecture}: {first_error(log)}"
    llama.llama_model_free(model)
    ggml.bind("gguf_free", None, POINTER)(metadata)
    return shapes
