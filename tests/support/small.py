"""A generated model with a real one's proportions, so that a GPU takes the kernels that it would for a trained one."""

import gguf
import numpy as np

from support import tiny

WIDTH = 512
LAYERS = 8
HEADS = 8
KV_HEADS = 4
FEED_FORWARD = 1536
VOCABULARY = 32_000
KV_WIDTH = WIDTH // HEADS * KV_HEADS
BLOCK = {
    "attn_norm": (WIDTH,),
    "attn_q": (WIDTH, WIDTH),
    "attn_k": (KV_WIDTH, WIDTH),
    "attn_v": (KV_WIDTH, WIDTH),
    "attn_output": (WIDTH, WIDTH),
    "ffn_norm": (WIDTH,),
    "ffn_gate": (FEED_FORWARD, WIDTH),
    "ffn_up": (FEED_FORWARD, WIDTH),
    "ffn_down": (WIDTH, FEED_FORWARD),
}


def write(path):
    """Writes a Llama of 58 million random weights at Q8_0, and returns its path."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_name("small llama")
    writer.add_context_length(8192)
    writer.add_embedding_length(WIDTH)
    writer.add_block_count(LAYERS)
    writer.add_feed_forward_length(FEED_FORWARD)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KV_HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_chat_template(tiny.CHATML)
    tiny.add_vocabulary(writer, VOCABULARY, (), False)

    shapes = {"token_embd": (VOCABULARY, WIDTH), "output_norm": (WIDTH,), "output": (VOCABULARY, WIDTH)}
    for layer in range(LAYERS):
        shapes |= {f"blk.{layer}.{name}": shape for name, shape in BLOCK.items()}
    random = np.random.default_rng(0)
    quant = gguf.GGMLQuantizationType.Q8_0
    for name, shape in shapes.items():
        if len(shape) == 1:
            writer.add_tensor(f"{name}.weight", np.ones(shape, np.float32))
        else:
            values = random.standard_normal(shape, np.float32) / np.float32(shape[1] ** 0.5)
            writer.add_tensor(f"{name}.weight", gguf.quants.quantize(values, quant), raw_dtype=quant)
    tiny.finish(writer)
    return str(path)
