"""Tiny generated models with random weights: real graphs that load and run in milliseconds."""

import gguf
import numpy as np
from gguf.vocab import bytes_to_unicode

from tokenglass.engine.models.gguf.cursor import Array
from tokenglass.engine.models.gguf.header import read_header

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# As Qwen3.5's does, it writes a reasoning block before the next reply, and none before the earlier ones.
FORGETFUL = CHATML.replace("assistant\n{%", "assistant\n<think>\n\n</think>\n\n{%")
WIDTH = 64
LAYERS = 4
HEADS = 2
HEAD_WIDTH = WIDTH // HEADS
WINDOW = 32
EXPERTS = 4
PER_LAYER_WIDTH = 8  # of the further input that Gemma 4 has for each layer
ADAPTER_RANK = 4

SSM_WIDTH = 2 * WIDTH
SSM_CONV_KERNEL = 4
SSM_STATE_SIZE = 16
SSM_TIME_STEP_RANK = 4

# The ids of the control tokens that follow the 256 bytes.
BOS = 256
START = 257
END = 258

# GGUF's types of token.
NORMAL_TOKEN = 1
CONTROL_TOKEN = 3

# Every shape in this file has its rows first, as numpy's do.
VECTOR = (WIDTH,)
SQUARE = (WIDTH, WIDTH)
MAMBA_TENSORS = {
    "ssm_in.weight": (2 * SSM_WIDTH, WIDTH),
    "ssm_conv1d.weight": (SSM_WIDTH, SSM_CONV_KERNEL),
    "ssm_conv1d.bias": (SSM_WIDTH,),
    "ssm_x.weight": (SSM_TIME_STEP_RANK + 2 * SSM_STATE_SIZE, SSM_WIDTH),
    "ssm_dt.weight": (SSM_WIDTH, SSM_TIME_STEP_RANK),
    "ssm_dt.bias": (SSM_WIDTH,),
    "ssm_a": (SSM_WIDTH, SSM_STATE_SIZE),
    "ssm_d": (SSM_WIDTH,),
    "ssm_out.weight": (WIDTH, SSM_WIDTH),
    "attn_norm.weight": VECTOR,
}
JAMBA_SSM_NORMS = {
    "ssm_dt_norm.weight": (SSM_TIME_STEP_RANK,),
    "ssm_b_norm.weight": (SSM_STATE_SIZE,),
    "ssm_c_norm.weight": (SSM_STATE_SIZE,),
}
ATTENTION_TENSORS = {
    "attn_q.weight": SQUARE,
    "attn_k.weight": SQUARE,
    "attn_v.weight": SQUARE,
    "attn_output.weight": SQUARE,
}
FEED_FORWARD_TENSORS = {"ffn_gate.weight": SQUARE, "ffn_up.weight": SQUARE, "ffn_down.weight": SQUARE}
EXPERT_TENSORS = {
    "ffn_gate_exps.weight": (EXPERTS, WIDTH, WIDTH),
    "ffn_up_exps.weight": (EXPERTS, WIDTH, WIDTH),
    "ffn_down_exps.weight": (EXPERTS, WIDTH, WIDTH),
    "ffn_gate_inp.weight": (EXPERTS, WIDTH),
}
NORM_TENSORS = {"attn_norm.weight": VECTOR, "ffn_norm.weight": VECTOR}
GEMMA4_TENSORS = {
    "post_attention_norm.weight": VECTOR,
    "post_ffw_norm.weight": VECTOR,
    "post_norm.weight": VECTOR,
    "attn_q_norm.weight": (HEAD_WIDTH,),
    "attn_k_norm.weight": (HEAD_WIDTH,),
    "inp_gate.weight": (PER_LAYER_WIDTH, WIDTH),
    "proj.weight": (WIDTH, PER_LAYER_WIDTH),
}


def _layer_shapes(architecture, layer, experts):
    """By name, the shape of each tensor in one layer. Jamba is a hybrid: every other layer is Mamba's."""
    if architecture == "mamba":
        return MAMBA_TENSORS
    feed_forward = EXPERT_TENSORS if experts else FEED_FORWARD_TENSORS
    if architecture == "jamba" and layer % 2 == 0:
        return feed_forward | NORM_TENSORS | JAMBA_SSM_NORMS | MAMBA_TENSORS
    shapes = ATTENTION_TENSORS | feed_forward | NORM_TENSORS
    if architecture == "gemma4":
        shapes |= GEMMA4_TENSORS
    return shapes


def _model_shapes(architecture, vocabulary_size, experts):
    """By name, the shape of each tensor in the model. The order decides which random weights each gets."""
    shapes = {
        "token_embd.weight": (vocabulary_size, WIDTH),
        "output_norm.weight": VECTOR,
        "output.weight": (vocabulary_size, WIDTH),
    }
    for layer in range(LAYERS):
        for name, shape in _layer_shapes(architecture, layer, experts).items():
            shapes[f"blk.{layer}.{name}"] = shape
    if architecture == "gemma4":
        shapes["per_layer_token_embd.weight"] = (vocabulary_size, PER_LAYER_WIDTH * LAYERS)
        shapes["per_layer_model_proj.weight"] = (PER_LAYER_WIDTH * LAYERS, WIDTH)
        shapes["per_layer_proj_norm.weight"] = (PER_LAYER_WIDTH,)
        shapes["rope_freqs.weight"] = (HEAD_WIDTH // 2,)
    return shapes


def _weights(name, shape, random):
    """The values of one tensor: random for a matrix, and constant for a vector and for Mamba's decay."""
    if name.endswith("ssm_a"):
        return np.full(shape, -0.1)
    if len(shape) == 1:
        return np.full(shape, 0.5 if "q_norm" in name else 1.0)
    values = random.standard_normal(shape) / shape[-1] ** 0.5
    if name == "output.weight":
        values *= 4  # so that distributions are as peaked as a trained model's
    return values


def add_vocabulary(writer, size, specials, add_bos):
    """Adds a byte-level vocabulary with one merge, padded to at least `size` tokens, and returns its size."""
    byte_pieces = bytes_to_unicode()
    pieces = [byte_pieces[byte] for byte in range(256)]
    pieces += ["<|bos|>", "<|im_start|>", "<|im_end|>", "ab"]
    pieces += [piece for piece in specials if piece not in pieces]
    pieces += [f"w{number}" for number in range(len(pieces), size)]
    token_types = [CONTROL_TOKEN if piece.startswith("<|") or piece in specials else NORMAL_TOKEN for piece in pieces]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(pieces)
    writer.add_token_types(token_types)
    writer.add_token_merges(["a b"])
    writer.add_bos_token_id(BOS)
    writer.add_eos_token_id(END)
    writer.add_add_bos_token(add_bos)
    return len(pieces)


def add_key(writer, key, value):
    """Adds a key of the type that suits its value. An integer is unsigned, as llama.cpp expects of most."""
    value_type = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
    writer.add_key_value(key, value, value_type)


def _copy_vocabulary(writer, path):
    """Adds the vocabulary of the GGUF at `path`, and returns its size."""
    metadata = read_header(path).metadata
    for key, stored in metadata.items():
        if not key.startswith("tokenizer.ggml."):
            continue
        value = stored.read() if isinstance(stored, Array) else stored
        if value == []:
            continue
        if key.endswith("charsmap"):
            writer.add_precompiled_charsmap(bytes(value))
        else:
            add_key(writer, key, value)
    return len(metadata["tokenizer.ggml.tokens"])


def _add_architecture_keys(writer, architecture):
    """Adds the keys that only some architectures have."""
    if architecture in ("mamba", "jamba"):
        writer.add_uint32(f"{architecture}.ssm.conv_kernel", SSM_CONV_KERNEL)
        writer.add_uint32(f"{architecture}.ssm.inner_size", SSM_WIDTH)
        writer.add_uint32(f"{architecture}.ssm.state_size", SSM_STATE_SIZE)
        writer.add_uint32(f"{architecture}.ssm.time_step_rank", SSM_TIME_STEP_RANK)
    if architecture == "qwen2vl":
        writer.add_rope_dimension_sections([4, 6, 6, 0])
    if architecture == "jamba":
        writer.add_head_count_kv([0, HEADS] * (LAYERS // 2))
    if architecture == "gemma4":
        for key in ("key_length", "value_length", "key_length_swa", "value_length_swa"):
            writer.add_uint32(f"gemma4.attention.{key}", HEAD_WIDTH)
        writer.add_sliding_window(WINDOW)
        writer.add_array("gemma4.attention.sliding_window_pattern", [True, False] * (LAYERS // 2))
        writer.add_uint32("gemma4.embedding_length_per_layer_input", PER_LAYER_WIDTH)


def _add_long_rope(writer, original_context):
    """Adds LongRoPE, whose factors differ for a context that is longer than the original one."""
    writer.add_rope_scaling_type(gguf.RopeScalingType.LONGROPE)
    writer.add_rope_scaling_orig_ctx_len(original_context)
    writer.add_tensor("rope_factors_short.weight", np.full(HEAD_WIDTH // 2, 1, np.float32))
    writer.add_tensor("rope_factors_long.weight", np.full(HEAD_WIDTH // 2, 4, np.float32))


def finish(writer):
    """Writes out all that was added, and closes the file."""
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write(
    path,
    architecture="llama",
    *,
    template=CHATML,
    add_bos=False,
    vocabulary=260,
    context=2048,
    specials=(),
    experts=False,
    metadata=(),
    long_rope_from=None,
):
    """Writes a model, and returns its path.

    `vocabulary` is a size, or a GGUF to take it from. `specials` are more control tokens, from id 260 on.
    """
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_name(f"tiny {architecture}")
    writer.add_context_length(context)
    writer.add_embedding_length(WIDTH)
    writer.add_block_count(LAYERS)
    writer.add_feed_forward_length(WIDTH)
    writer.add_head_count(0 if architecture == "mamba" else HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    if isinstance(vocabulary, int):
        vocabulary_size = add_vocabulary(writer, vocabulary, specials, add_bos)
    else:
        vocabulary_size = _copy_vocabulary(writer, vocabulary)
    if template:
        writer.add_chat_template(template)
    for key, value in metadata:
        add_key(writer, key, value)
    if experts:
        writer.add_expert_count(EXPERTS)
        writer.add_expert_used_count(2)
    _add_architecture_keys(writer, architecture)
    if long_rope_from:
        _add_long_rope(writer, long_rope_from)

    random = np.random.default_rng(0)
    for name, shape in _model_shapes(architecture, vocabulary_size, experts).items():
        writer.add_tensor(name, _weights(name, shape, random).astype(np.float32))
    finish(writer)
    return path


def control_vector(path, width, *, layer=10, strength=0.05):
    """Writes a control vector for one layer, and returns its path."""
    writer = gguf.GGUFWriter(path, "controlvector")
    direction = np.random.default_rng(1).standard_normal(width) * strength
    writer.add_tensor(f"direction.{layer}", direction.astype(np.float32))
    finish(writer)
    return path


def adapter(path, targets=(("blk.0.attn_q", WIDTH, WIDTH),), *, strength=0.3, architecture="llama"):
    """Writes a LoRA, and returns its path. Each target is a tensor's name, with the sizes of its input and output."""
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", 8.0)
    random = np.random.default_rng(1)
    for name, inputs, outputs in targets:
        a_shape = (inputs, ADAPTER_RANK) if name == "token_embd" else (ADAPTER_RANK, inputs)
        b_shape = (outputs, ADAPTER_RANK)
        for half, shape in (("a", a_shape), ("b", b_shape)):
            values = random.standard_normal(shape) * strength
            writer.add_tensor(f"{name}.weight.lora_{half}", values.astype(np.float32))
    finish(writer)
    return path
