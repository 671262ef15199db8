"""Tiny generated models with random weights: real graphs that load and run in milliseconds."""

import gguf
import numpy as np
from gguf.vocab import bytes_to_unicode

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
WIDTH, LAYERS, HEADS, WINDOW = 64, 4, 2, 32
BOS, START, END = 256, 257, 258


def _block(architecture):
    """Each tensor's shape, rows first."""
    w = WIDTH
    if architecture == "mamba":
        inner = 2 * w
        shapes = {"ssm_in.weight": (2 * inner, w), "ssm_conv1d.weight": (inner, 4), "ssm_conv1d.bias": (inner,)}
        shapes |= {"ssm_x.weight": (4 + 32, inner), "ssm_dt.weight": (inner, 4), "ssm_dt.bias": (inner,)}
        return shapes | {
            "ssm_a": (inner, 16),
            "ssm_d": (inner,),
            "ssm_out.weight": (w, inner),
            "attn_norm.weight": (w,),
        }
    shapes = dict.fromkeys(("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"), (w, w))
    shapes |= dict.fromkeys(("attn_norm", "ffn_norm"), (w,))
    if architecture == "gemma4":
        shapes |= dict.fromkeys(("post_attention_norm", "post_ffw_norm", "post_norm"), (w,))
        shapes |= {"attn_q_norm": (w // HEADS,), "attn_k_norm": (w // HEADS,), "inp_gate": (8, w), "proj": (w, 8)}
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def write(path, architecture="llama", *, template=CHATML, add_bos=False, vocabulary=260, context=2048):
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_name(f"tiny {architecture}")
    writer.add_context_length(context)
    writer.add_embedding_length(WIDTH)
    writer.add_block_count(LAYERS)
    writer.add_feed_forward_length(WIDTH)
    writer.add_head_count(0 if architecture == "mamba" else HEADS)
    writer.add_layer_norm_rms_eps(1e-5)

    spelling = bytes_to_unicode()
    pieces = [spelling[byte] for byte in range(256)] + ["<|bos|>", "<|im_start|>", "<|im_end|>", "ab"]
    pieces += [f"w{number}" for number in range(len(pieces), vocabulary)]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(pieces)
    writer.add_token_types([3 if piece.startswith("<|") else 1 for piece in pieces])
    writer.add_token_merges(["a b"])
    writer.add_bos_token_id(BOS)
    writer.add_eos_token_id(END)
    writer.add_add_bos_token(add_bos)
    if template:
        writer.add_chat_template(template)

    shapes = {"token_embd.weight": (vocabulary, WIDTH), "output_norm.weight": (WIDTH,)}
    shapes["output.weight"] = (vocabulary, WIDTH)
    shapes |= {f"blk.{layer}.{name}": shape for layer in range(LAYERS) for name, shape in _block(architecture).items()}
    if architecture == "mamba":
        for key, value in {"conv_kernel": 4, "inner_size": 2 * WIDTH, "state_size": 16, "time_step_rank": 4}.items():
            writer.add_uint32(f"mamba.ssm.{key}", value)
    if architecture == "gemma4":
        for key in ("key_length", "value_length", "key_length_swa", "value_length_swa"):
            writer.add_uint32(f"gemma4.attention.{key}", WIDTH // HEADS)
        writer.add_sliding_window(WINDOW)
        writer.add_array("gemma4.attention.sliding_window_pattern", [True, False] * (LAYERS // 2))
        writer.add_uint32("gemma4.embedding_length_per_layer_input", 8)
        shapes["per_layer_token_embd.weight"] = (vocabulary, 8 * LAYERS)
        shapes |= {"per_layer_model_proj.weight": (8 * LAYERS, WIDTH), "per_layer_proj_norm.weight": (8,)}
        shapes["rope_freqs.weight"] = (WIDTH // HEADS // 2,)

    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        if name.endswith("ssm_a"):
            values = -np.full(shape, 0.1)
        elif len(shape) == 1:
            values = np.full(shape, 0.5 if "q_norm" in name else 1.0)
        else:  # the output is scaled up, so that distributions are as peaked as a trained model's
            values = random.standard_normal(shape) / shape[1] ** 0.5 * (4 if name == "output.weight" else 1)
        writer.add_tensor(name, values.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
