"""Plants a real fault in llama.cpp's running graph, in every worker that has this folder on PYTHONPATH.

    PYTHONPATH=scripts/faults FAULT="layer=12 batch_over=200" tokenglass doctor -m MODEL

Tokenglass knows nothing of it: this wraps llama-cpp-python's own functions. FAULT is words from this list.

    layer=N        overwrite layer N's output with noise     nan       ...with NaN instead
    node=NAME      the same for any node                     abort     ...or abort the process instead
    scale=X        ...or only multiply it by X
    stale=NAME     once a context has decoded a reply, fill a prefill's input node NAME with the last row it had
    rewind         rewinding the cache also drops the older half of it
    checkpoint     a checkpoint, or a cache from disk, comes back with the last tenth of its bytes overwritten
    blank          every image reaches the projector black
    bgr            ...or with red and blue exchanged
    sticky         the projector's output is half that of the tile before

and conditions, which must all hold:

    batch_over=N   only in micro-batches of more than N tokens
    from=N         only from position N on
    flash          only with flash attention
    quantised      only with a quantised key cache
    load_mode=N    only with that load mode: 0 is --no-mmap
    swa_full       only with a full-size sliding-window cache
    image          only in a batch of an image's rows
    offloaded      only if that layer is on a device
"""

import ctypes
import os
import sys

FAULT = dict([*word.split("="), True][:2] for word in os.environ.get("FAULT", "").split())


def plant():
    import numpy as np
    from llama_cpp import llama_cpp as llama
    from llama_cpp import mtmd_cpp as mtmd

    def ggml(name, result, *arguments):
        return ctypes.CFUNCTYPE(result, *arguments)((name, llama._lib))

    pointer, size = ctypes.c_void_p, ctypes.c_size_t
    name_of = ggml("ggml_get_name", ctypes.c_char_p, pointer)
    count_rows, count_bytes = ggml("ggml_nrows", ctypes.c_int64, pointer), ggml("ggml_nbytes", size, pointer)
    read, write = (ggml(f"ggml_backend_tensor_{verb}", None, pointer, pointer, size, size) for verb in ("get", "set"))
    target = (FAULT.get("stale") or FAULT.get("node") or f"l_out-{FAULT.get('layer')}").encode()
    load, create, decode = llama.llama_model_load_from_file, llama.llama_init_from_model, llama.llama_decode
    state = {}

    def damage(node):
        values = np.empty(count_bytes(node) // 4, np.float32)
        if not values.size:
            return
        rows = values.reshape(count_rows(node), -1)
        read(node, values.ctypes.data, 0, values.nbytes)
        first = max(0, int(FAULT.get("from", 0)) - state["position"])
        state["position"] += len(rows)
        if "image" in FAULT and not state["image"]:
            state["last"] = rows[-1].copy()
        elif "stale" in FAULT:
            if state["replied"] and len(rows) > 1:
                rows[:] = state["last"]
            state["last"] = rows[-1].copy()
        elif len(rows) > max(first, int(FAULT.get("batch_over", 0))):
            if "abort" in FAULT:
                print("planted.cpp:1: GGML_ASSERT(planted) failed", file=sys.stderr, flush=True)
                os.abort()
            noise = np.random.default_rng(0).standard_normal(rows.shape[1]) * np.abs(rows[-1]).max() / 4
            scaled = rows[first:] * float(FAULT.get("scale", 1))
            rows[first:] = np.nan if "nan" in FAULT else scaled if "scale" in FAULT else noise
        write(node, values.ctypes.data, 0, values.nbytes)

    def loading(path, params):
        state["offloaded"], state["load_mode"] = params.n_gpu_layers, params.load_mode
        return load(path, params)

    def creating(model, params):
        own = ctypes.cast(params.cb_eval, pointer).value
        inner = llama.ggml_backend_sched_eval_callback(own) if own else lambda *_: False
        first_offloaded = llama.llama_model_n_layer(model) + 1 - state["offloaded"]
        active = "flash" not in FAULT or params.flash_attn_type != 0
        active &= "quantised" not in FAULT or params.type_k > 1
        active &= int(FAULT.get("load_mode", state["load_mode"])) == state["load_mode"]
        active &= "swa_full" not in FAULT or params.swa_full
        active &= "offloaded" not in FAULT or int(FAULT["layer"]) >= first_offloaded

        def on_node(node, asking, data):
            ours, theirs = active and name_of(node) == target, inner(node, True, data)
            if not asking and ours:
                damage(node)
            return ours or theirs if asking else not theirs or inner(node, False, data)

        state["width"] = llama.llama_model_n_embd_inp(model)
        state.update(replied=False, callback=llama.ggml_backend_sched_eval_callback(on_node))
        params.cb_eval = state["callback"]
        return create(model, params)

    def decoding(context, batch):
        state["position"], state["image"] = batch.pos[0], bool(batch.embd)
        state["replied"] |= batch.n_tokens == 1
        return decode(context, batch)

    def rewinding(cache, sequence, start, end, remove=llama.llama_memory_seq_rm):
        return remove(cache, sequence, start, end) and remove(cache, sequence, 0, start // 2)

    def restoring(context, data, count, *rest, restore=llama.llama_state_seq_set_data_ext):
        ctypes.memset(ctypes.addressof(data) + count - count // 10, 0x44, count // 10)
        return restore(context, data, count, *rest)

    def bitmap(width, height, data, make=mtmd.mtmd_bitmap_init):
        if data:
            pixels = np.ctypeslib.as_array(data, (width * height, 3))[:, ::-1] * np.uint8("bgr" in FAULT)
            data = np.ctypeslib.as_ctypes(np.ascontiguousarray(pixels).reshape(-1))
        return make(width, height, data)

    def encoding(eyes, chunk, encode=mtmd.mtmd_encode_chunk):
        failed, count = encode(eyes, chunk), mtmd.mtmd_input_chunk_get_n_tokens(chunk) * state["width"]
        rows = np.ctypeslib.as_array(mtmd.mtmd_get_output_embd(eyes), (count,))
        rows[:] = state["rows"] = (rows + state.get("rows", rows)) / 2
        return failed

    if FAULT.keys() & {"blank", "bgr"}:
        mtmd.mtmd_bitmap_init = bitmap
    if "sticky" in FAULT:
        mtmd.mtmd_encode_chunk = encoding
    if "checkpoint" in FAULT:
        llama.llama_state_seq_set_data_ext = restoring
    if "rewind" in FAULT:
        llama.llama_memory_seq_rm = rewinding
    llama.llama_model_load_from_file, llama.llama_init_from_model = loading, creating
    llama.llama_decode = decoding


if FAULT and "tokenglass.engine.worker" in sys.orig_argv:
    plant()
