"""The faults that sitecustomize.py lists, and the wrappers of llama.cpp's functions that commit them."""

import ctypes
import os
import sys
from dataclasses import dataclass

import numpy as np
from llama_cpp import llama_cpp as llama
from llama_cpp import mtmd_cpp as mtmd

from tokenglass.engine.native.ggml import bind


def parse_fault(text):
    """Turns "layer=12 flash" into {"layer": "12", "flash": ""}."""
    fault = {}
    for word in text.split():
        name, _, value = word.partition("=")
        fault[name] = value
    return fault


def target_node(fault):
    """The name of the graph's node that the fault damages."""
    name = fault.get("stale") or fault.get("node") or f"l_out-{fault.get('layer')}"
    return name.encode()


FAULT = parse_fault(os.environ.get("FAULT", ""))
TARGET_NODE = target_node(FAULT)
FLOAT_BYTES = 4
GARBAGE_BYTE = 0x44
MADV_PAGEOUT = 21


@dataclass
class State:
    """What the wrappers have learnt of the worker's latest model, context and batch."""

    gpu_layers: int = 0
    load_mode: int = 0
    input_width: int = 0
    callback: object = None  # llama.cpp holds only its address, so it must be kept alive here
    has_replied: bool = False  # the context has decoded a single token
    position: int = 0  # of the next row that reaches the target node
    is_image_batch: bool = False
    last_row: np.ndarray | None = None  # of the target node
    last_tile: np.ndarray | None = None  # the projector's output


state = State()

real_load_model = llama.llama_model_load_from_file
real_create_context = llama.llama_init_from_model
real_decode = llama.llama_decode
real_remove_positions = llama.llama_memory_seq_rm
real_restore_state = llama.llama_state_seq_set_data_ext
real_make_bitmap = mtmd.mtmd_bitmap_init
real_encode_chunk = mtmd.mtmd_encode_chunk


POINTER = ctypes.c_void_p
SIZE = ctypes.c_size_t
node_name = bind("ggml_get_name", ctypes.c_char_p, POINTER)
count_rows = bind("ggml_nrows", ctypes.c_int64, POINTER)
count_bytes = bind("ggml_nbytes", SIZE, POINTER)
read_node = bind("ggml_backend_tensor_get", None, POINTER, POINTER, SIZE, SIZE)
write_node = bind("ggml_backend_tensor_set", None, POINTER, POINTER, SIZE, SIZE)


# Faults in a node of the graph. Each changes the node's rows in place.


def fill_with_noise(rows):
    noise = np.random.default_rng(0).standard_normal(rows.shape[1])
    rows[:] = noise * np.abs(rows[-1]).max() / 4


def fill_with_nan(rows):
    rows[:] = np.nan


def scale(rows):
    rows *= float(FAULT["scale"])


def abort_process():
    print("planted.cpp:1: GGML_ASSERT(planted) failed", file=sys.stderr, flush=True)
    os.abort()


def fill_with_stale_row(rows):
    """Fills a prefill that follows a reply with the last row that the node held."""
    is_prefill = len(rows) > 1
    if state.has_replied and is_prefill:
        rows[:] = state.last_row
    state.last_row = rows[-1].copy()


def corrupt(rows):
    if "abort" in FAULT:
        abort_process()
    elif "nan" in FAULT:
        fill_with_nan(rows)
    elif "scale" in FAULT:
        scale(rows)
    else:
        fill_with_noise(rows)


def damage_rows(rows):
    """Commits the fault on one micro-batch of the target node, if the batch meets the fault's conditions."""
    first_damaged = max(0, int(FAULT.get("from", 0)) - state.position)
    state.position += len(rows)
    is_large_enough = len(rows) > int(FAULT.get("batch_over", 0))

    if "image" in FAULT and not state.is_image_batch:
        state.last_row = rows[-1].copy()
    elif "stale" in FAULT:
        fill_with_stale_row(rows)
    elif is_large_enough and first_damaged < len(rows):
        corrupt(rows[first_damaged:])


def damage_node(node):
    """Copies a node's values to the host, damages them and writes them back."""
    values = np.empty(count_bytes(node) // FLOAT_BYTES, np.float32)
    if not values.size:
        return
    read_node(node, values.ctypes.data, 0, values.nbytes)
    damage_rows(values.reshape(count_rows(node), -1))
    write_node(node, values.ctypes.data, 0, values.nbytes)


# Faults outside the graph. Each takes the place of one of llama.cpp's functions.


def rewind_and_drop_older_half(cache, sequence, start, end):
    if not real_remove_positions(cache, sequence, start, end):
        return False
    return real_remove_positions(cache, sequence, 0, start // 2)


def restore_with_damaged_tail(context, data, size, *rest):
    tail_size = size // 10
    ctypes.memset(ctypes.addressof(data) + size - tail_size, GARBAGE_BYTE, tail_size)
    return real_restore_state(context, data, size, *rest)


def make_changed_bitmap(width, height, data, change):
    """Makes a bitmap of `change(pixels)`, where `pixels` has a row of red, green and blue for each pixel."""
    if not data:
        return real_make_bitmap(width, height, data)
    pixels = np.ctypeslib.as_array(data, (width * height, 3))
    changed = np.ascontiguousarray(change(pixels)).reshape(-1)
    return real_make_bitmap(width, height, np.ctypeslib.as_ctypes(changed))


def make_black_bitmap(width, height, data):
    return make_changed_bitmap(width, height, data, np.zeros_like)


def make_bgr_bitmap(width, height, data):
    return make_changed_bitmap(width, height, data, np.fliplr)


def encode_and_blend_with_last_tile(projector, chunk):
    status = real_encode_chunk(projector, chunk)
    value_count = mtmd.mtmd_input_chunk_get_n_tokens(chunk) * state.input_width
    output = np.ctypeslib.as_array(mtmd.mtmd_get_output_embd(projector), (value_count,))
    if state.last_tile is not None:
        output[:] = (output + state.last_tile) / 2
    state.last_tile = output.copy()
    return status


def evict_weights():
    """Has Linux reclaim the pages of every mapped GGUF, as it does when memory is short."""
    with open("/proc/self/maps") as maps:
        mappings = [line.split()[0].split("-") for line in maps if line.rstrip().endswith(".gguf")]
    for start, end in mappings:
        ctypes.CDLL(None).madvise(POINTER(int(start, 16)), SIZE(int(end, 16) - int(start, 16)), MADV_PAGEOUT)


# The wrappers that follow the worker, and put `damage_node` into each of its contexts.


def context_meets_conditions(model, params):
    """Whether the fault's conditions on a model and its context all hold."""
    if "flash" in FAULT and params.flash_attn_type == llama.LLAMA_FLASH_ATTN_TYPE_DISABLED:
        return False
    if "quantised" in FAULT and params.type_k in (llama.GGML_TYPE_F32, llama.GGML_TYPE_F16):
        return False
    if "load_mode" in FAULT and int(FAULT["load_mode"]) != state.load_mode:
        return False
    if "swa_full" in FAULT and not params.swa_full:
        return False
    if "offloaded" in FAULT:
        # llama.cpp offloads the last layers, and counts the output layer as one of them.
        first_offloaded = llama.llama_model_n_layer(model) + 1 - state.gpu_layers
        return int(FAULT["layer"]) >= first_offloaded
    return True


def make_eval_callback(params, *, is_active):
    """Makes a callback that damages the target node, and then shows each node to Tokenglass's callback, if any.

    ggml first asks whether a node is wanted. If it is, ggml calls again once the node is computed, and stops the graph
    unless that call returns true.
    """
    address = ctypes.cast(params.cb_eval, POINTER).value
    observer = llama.ggml_backend_sched_eval_callback(address) if address else None

    def on_node(node, is_asking, data):
        is_target = is_active and node_name(node) == TARGET_NODE
        is_observed = observer is not None and observer(node, True, data)
        if is_asking:
            return is_target or is_observed
        if is_target:
            damage_node(node)
        if is_observed:
            return observer(node, False, data)
        return True

    return llama.ggml_backend_sched_eval_callback(on_node)


def load_model(path, params):
    state.gpu_layers = params.n_gpu_layers
    state.load_mode = params.load_mode
    return real_load_model(path, params)


def create_context(model, params):
    state.input_width = llama.llama_model_n_embd_inp(model)
    state.has_replied = False
    state.callback = make_eval_callback(params, is_active=context_meets_conditions(model, params))
    params.cb_eval = state.callback
    return real_create_context(model, params)


def decode(context, batch):
    state.position = batch.pos[0]
    state.is_image_batch = bool(batch.embd)
    if batch.n_tokens == 1:
        state.has_replied = True
    if "paged" in FAULT:
        evict_weights()
    return real_decode(context, batch)


def plant():
    """Replaces llama-cpp-python's functions with those that commit FAULT."""
    llama.llama_model_load_from_file = load_model
    llama.llama_init_from_model = create_context
    llama.llama_decode = decode
    if "rewind" in FAULT:
        llama.llama_memory_seq_rm = rewind_and_drop_older_half
    if "checkpoint" in FAULT:
        llama.llama_state_seq_set_data_ext = restore_with_damaged_tail
    if "blank" in FAULT:
        mtmd.mtmd_bitmap_init = make_black_bitmap
    if "bgr" in FAULT:
        mtmd.mtmd_bitmap_init = make_bgr_bitmap
    if "sticky" in FAULT:
        mtmd.mtmd_encode_chunk = encode_and_blend_with_last_tile
