"""Tiny generated models with random weights: real graphs that load and run in milliseconds."""

import gguf
import numpy as np
from gguf.vocab import bytes_to_unicode

from tokenglass.engine.models.gguf.header import Array, read_header

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# As Qwen3.5's does, it writes a reasoning block before the next reply, and none before the earlier ones.
FORGETFUL = CHATML.replace("assistant\n{%", "assistant\n<think>\n\n</think>\n\n{%")
WIDTH, LAYERS, HEADS, WINDOW, EXPERTS = 64, 4, 2, 32, 4
BOS, START, END = 256, 257, 258


def _mamba():
    w, inner = WIDTH, 2 * WIDTH
    shapes = {"ssm_in.weight": (2 * inner, w), "ssm_conv1d.weight": (inner, 4), "ssm_conv1d.bias": (inner,)}
    shapes |= {"ssm_x.weight": (4 + 32, inner), "ssm_dt.weight": (inner, 4), "ssm_dt.bias": (inner,)}
    return shapes | {"ssm_a": (inner, 16), "ssm_d": (inner,), "ssm_out.weight": (w, inner), "attn_norm.weight": (w,)}


def _block(architecture, layer, experts):
    """Each tensor's shape, rows first. Jamba is a hybrid: every other layer is Mamba's."""
    w = WIDTH
    if architecture == "mamba":
        return _mamba()
    attention, network = ("attn_q", "attn_k", "attn_v", "attn_output"), ("ffn_gate", "ffn_up", "ffn_down")
    recurrent = architecture == "jamba" and layer % 2 == 0
    shapes = dict.fromkeys(() if recurrent else attention, (w, w))
    if experts:
        shapes |= {f"{name}_exps": (EXPERTS, w, w) for name in network} | {"ffn_gate_inp": (EXPERTS, w)}
    else:
        shapes |= dict.fromkeys(network, (w, w))
    shapes |= dict.fromkeys(("attn_norm", "ffn_norm"), (w,))
    if recurrent:
        shapes |= {"ssm_dt_norm": (4,), "ssm_b_norm": (16,), "ssm_c_norm": (16,)}
    if architecture == "gemma4":
        shapes |= dict.fromkeys(("post_attention_norm", "post_ffw_norm", "post_norm"), (w,))
        shapes |= {"attn_q_norm": (w // HEADS,), "attn_k_norm": (w // HEADS,), "inp_gate": (8, w), "proj": (w, 8)}
    return {f"{name}.weight": shape for name, shape in shapes.items()} | (_mamba() if recurrent else {})


def add_vocabulary(writer, size, specials, add_bos):
    spelling = bytes_to_unicode()
    pieces = [spelling[byte] for byte in range(256)] + ["<|bos|>", "<|im_start|>", "<|im_end|>", "ab"]
    pieces += [piece for piece in specials if piece not in pieces]
    pieces += [f"w{number}" for number in range(len(pieces), size)]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(pieces)
    writer.add_token_types([3 if piece.startswith("<|") or piece in specials else 1 for piece in pieces])
    writer.add_token_merges(["a b"])
    writer.add_bos_token_id(BOS)
    writer.add_eos_token_id(END)
    writer.add_add_bos_token(add_bos)
    return len(pieces)


def add_key(writer, key, value):
    writer.add_key_value(
        key, value, gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
    )


def _copied_vocabulary(writer, path):
    metadata = read_header(path).metadata
    for key, value in metadata.items():
        if key.startswith("tokenizer.ggml.") and (value := value.read() if isinstance(value, Array) else value) != []:
            writer.add_precompiled_charsmap(bytes(value)) if key.endswith("charsmap") else add_key(writer, key, value)
    return len(metadata["tokenizer.ggml.tokens"])


def finish(writer):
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
    """`vocabulary` is a size, or a GGUF to take it from. `specials` are more control tokens, from id 260 on."""
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_name(f"tiny {architecture}")
    writer.add_context_length(context)
    writer.add_embedding_length(WIDTH)
    writer.add_block_count(LAYERS)
    writer.add_feed_forward_length(WIDTH)
    writer.add_head_count(0 if architecture == "mamba" else HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    own = isinstance(vocabulary, int)
    size = add_vocabulary(writer, vocabulary, specials, add_bos) if own else _copied_vocabulary(writer, vocabulary)
    if template:
        writer.add_chat_template(template)
    for key, value in metadata:
        add_key(writer, key, value)

    shapes = {"token_embd.weight": (size, WIDTH), "output_norm.weight": (WIDTH,), "output.weight": (size, WIDTH)}
    for layer in range(LAYERS):
        shapes |= {f"blk.{layer}.{name}": shape for name, shape in _block(architecture, layer, experts).items()}
    if experts:
        writer.add_expert_count(EXPERTS)
        writer.add_expert_used_count(2)
    if architecture in ("mamba", "jamba"):
        for key, value in {"conv_kernel": 4, "inner_size": 2 * WIDTH, "state_size": 16, "time_step_rank": 4}.items():
            writer.add_uint32(f"{architecture}.ssm.{key}", value)
    if architecture == "qwen2vl":
        writer.add_rope_dimension_sections([4, 6, 6, 0])
    if architecture == "jamba":
        writer.add_head_count_kv([0, HEADS] * (LAYERS // 2))
    if architecture == "gemma4":
        for key in ("key_length", "value_length", "key_length_swa", "value_length_swa"):
            writer.add_uint32(f"gemma4.attention.{key}", WIDTH // HEADS)
        writer.add_sliding_window(WINDOW)
        writer.add_array("gemma4.attention.sliding_window_pattern", [True, False] * (LAYERS // 2))
        writer.add_uint32("gemma4.embedding_length_per_layer_input", 8)
        shapes["per_layer_token_embd.weight"] = (size, 8 * LAYERS)
        shapes |= {"per_layer_model_proj.weight": (8 * LAYERS, WIDTH), "per_layer_proj_norm.weight": (8,)}
        shapes["rope_freqs.weight"] = (WIDTH // HEADS // 2,)

    if long_rope_from:
        writer.add_rope_scaling_type(gguf.RopeScalingType.LONGROPE)
        writer.add_rope_scaling_orig_ctx_len(long_rope_from)
        for name, factor in {"short": 1, "long": 4}.items():
            writer.add_tensor(f"rope_factors_{name}.weight", np.full(WIDTH // HEADS // 2, factor, np.float32))

    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        if name.endswith("ssm_a"):
            values = -np.full(shape, 0.1)
        elif len(shape) == 1:
            values = np.full(shape, 0.5 if "q_norm" in name else 1.0)
        else:  # the output is scaled up, so that distributions are as peaked as a trained model's
            values = random.standard_normal(shape) / shape[-1] ** 0.5 * (4 if name == "output.weight" else 1)
        writer.add_tensor(name, values.astype(np.float32))
    finish(writer)
    return path


def adapter(path, targets=(("blk.0.attn_q", WIDTH, WIDTH),), *, strength=0.3, architecture="llama"):
    """A LoRA of rank 4. Each target is a tensor with the sizes of its input and output."""
    writer, random = gguf.GGUFWriter(path, architecture), np.random.default_rng(1)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", 8.0)
    for name, inputs, outputs in targets:
        for half, shape in (("a", (inputs, 4) if name == "token_embd" else (4, inputs)), ("b", (outputs, 4))):
            writer.add_tensor(f"{name}.weight.lora_{half}", (random.standard_normal(shape) * strength).astype("f"))
    finish(writer)
    return path
