"""A model that recites one reply whatever it is asked. With it, a real server reasons and calls tools at once."""

import json

import gguf
import numpy as np
from gguf.vocab import bytes_to_unicode

from support import tiny

WIDTH = 64  # one dimension for each piece of the reply, and one for every other token
PIECE_CHARACTERS = 9
CERTAINTY = 10  # the weight that leads from one piece to the next

# The form of Qwen3, as an Ollama template.
OLLAMA_TEMPLATE = """\
{{ if .Tools }}<|im_start|>system
{{ range .Tools }}{{ .Function }}
{{ end }}<|im_end|>
{{ end }}{{ range .Messages }}<|im_start|>{{ .Role }}
{{ if and $.IsThinkSet .Thinking }}<think>{{ .Thinking }}</think>{{ end }}{{ .Content }}\
{{ if .ToolCalls }}{{ range .ToolCalls }}<tool_call>
{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}
</tool_call>{{ end }}{{ end }}<|im_end|>
{{ end }}<|im_start|>assistant
"""


def reply(text="", calls=(), reasoning=""):
    """A reply as Qwen3 writes it. Each call is a name and its arguments."""
    thought = f"<think>\n{reasoning}\n</think>\n\n" if reasoning else ""
    bodies = [json.dumps({"name": name, "arguments": arguments}) for name, arguments in calls]
    return thought + text + "\n".join(f"<tool_call>\n{body}\n</tool_call>" for body in bodies)


def _pieces(text):
    """The text in pieces that all differ, since each must lead to one other. None is a single byte's token."""
    pieces = []
    while text:
        size = PIECE_CHARACTERS
        while text[:size] in pieces and size < len(text):
            size += 1
        if len(text) - size < PIECE_CHARACTERS:
            size = len(text)
        pieces.append(text[:size])
        text = text[size:]
    return pieces


def write(path, text, template, context=65536):
    """Writes the model, and returns its path. Its one layer adds nothing, so each token decides the next."""
    spelling = bytes_to_unicode()
    tokens = [*(spelling[byte] for byte in range(256)), "<|bos|>", "<|im_start|>", "<|im_end|>", "ab"]
    recited = range(len(tokens), len(tokens) + len(_pieces(text)))
    tokens += ["".join(spelling[byte] for byte in piece.encode()) for piece in _pieces(text)]

    embeddings = np.zeros((len(tokens), WIDTH), np.float32)
    embeddings[: recited.start, 0] = 1
    output = np.zeros_like(embeddings)
    for position, token in enumerate(recited):
        output[token, position] = CERTAINTY
        embeddings[token, position + 1] = 1
    output[tiny.END, len(recited)] = CERTAINTY

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(context)
    writer.add_embedding_length(WIDTH)
    writer.add_block_count(1)
    writer.add_feed_forward_length(WIDTH)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types([tiny.CONTROL_TOKEN if token.startswith("<|") else tiny.NORMAL_TOKEN for token in tokens])
    writer.add_token_merges(["a b"])
    writer.add_bos_token_id(tiny.BOS)
    writer.add_eos_token_id(tiny.END)
    writer.add_add_bos_token(False)
    writer.add_chat_template(template)
    writer.add_tensor("token_embd.weight", embeddings)
    writer.add_tensor("output.weight", output)
    for name in ("output_norm.weight", "blk.0.attn_norm.weight", "blk.0.ffn_norm.weight"):
        writer.add_tensor(name, np.ones(WIDTH, np.float32))
    for name in (*tiny.ATTENTION_TENSORS, *tiny.FEED_FORWARD_TENSORS):
        writer.add_tensor(f"blk.0.{name}", np.zeros((WIDTH, WIDTH), np.float32))
    tiny.finish(writer)
    return path
