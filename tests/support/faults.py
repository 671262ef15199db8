"""Quiet faults for copies of the starter, each of a kind that has been reported in a published GGUF.

Each has what a finding must name, and the check that shows it without the original, if one does.
"""

from typing import NamedTuple

import numpy as np

from support import damage
from support.tiny import CHATML, CONTROL_TOKEN, NORMAL_TOKEN

TEMPLATE = "tokenizer.chat_template"
PRE = "tokenizer.ggml.pre"
TOKEN = "tokenizer.ggml."
STRETCH = "weights.stretches"
STARTER_LAYERS = 30
BLOCKS_PER_ROW = 18
LLAMA3 = (
    "<|begin_of_text|>{% for m in messages %}<|start_header_id|>{{ m.role }}<|end_header_id|>\n\n{{ m.content }}"
    "<|eot_id|>{% endfor %}<|start_header_id|>assistant<|end_header_id|>\n\n"
)


class Fault(NamedTuple):
    """A way to damage a model, and how the doctor must find it."""

    named: str  # what a finding must name
    alone: str | None = None  # the check that shows it without the original
    keys: dict | None = None  # changes of metadata, as `damage.rewrite` takes them
    edit: object = None  # a function that changes the written file, given its path
    status: str = "fail"  # of the check against the original

    def plant(self, source, target):
        """Writes a copy of `source` with this fault, and returns its path."""
        path = damage.rewrite(source, target, self.keys)
        if self.edit:
            self.edit(path)
        return path


def key(name, value, alone=None):
    """A fault in one key of the metadata."""
    return Fault(name, alone, keys={name: value})


def template(old, new, alone=None):
    """A fault that replaces some text of the chat template."""

    def replaced(source):
        assert old in source
        return source.replace(old, new)

    return key(TEMPLATE, replaced, alone)


def token_type(token, kind, alone=None):
    """A fault in the type of one token."""

    def retyped(kinds):
        kinds = list(kinds)
        kinds[token] = kind
        return kinds

    return key(TOKEN + "token_type", retyped, alone)


def swapped(first, second):
    """Returns a function that exchanges the items of a list at these indices."""

    def swap(values):
        values[first], values[second] = values[second], values[first]
        return values

    return swap


def tensors(change, *names, alone=None):
    """A fault in the weights. `change` gets the bytes of each named tensor, by row, and changes them in place."""

    def edit(path):
        change(*(damage.tensor(path, name) for name in names))

    return Fault(names[0], alone, edit=edit)


def exchange(first, second):
    first_copy = first.copy()
    first[:] = second
    second[:] = first_copy


def shift_ids(rows):
    rows[20000:] = np.roll(rows[20000:], 1, axis=0)


def shrink(rows):
    """Makes the weights a tenth smaller. In Q8_0 and Q5_0 a block starts with its scale, in 16 bits."""
    blocks = rows.reshape(len(rows), BLOCKS_PER_ROW, -1)
    scales = blocks[:, :, :2].view(np.float16)
    scales *= np.float16(0.9)


def add_one_to_norms(path):
    for layer in range(STARTER_LAYERS):
        weights = damage.tensor(path, f"blk.{layer}.ffn_norm.weight").view(np.float32)
        weights += 1


def zero_across_rows(rows):
    rows.reshape(-1)[70001:135537] = 0


def repeat_rows(rows):
    rows[700:760] = rows[100:160]


FAULTS = {
    "a third of the RoPE base": key("llama.rope.freq_base", 33333.0),
    "no RoPE base": key("llama.rope.freq_base", None),
    "RoPE on half of each head": key("llama.rope.dimension_count", 32, "file.loads"),
    "RoPE scaling that the model lacks": key("llama.rope.scaling.factor", 2.0),
    "an attention factor": key("llama.rope.scaling.attn_factor", 1.2),
    "the wrong epsilon": key("llama.attention.layer_norm_rms_epsilon", 1e-3),
    "no pre-tokenizer": key(PRE, None, "tokenizer.pre"),
    "Llama 3's pre-tokenizer": key(PRE, "llama-bpe", "tokenizer.pre"),
    "GPT-2's pre-tokenizer": key(PRE, "gpt-2"),
    "merges cut short": key(TOKEN + "merges", lambda merges: merges[:30000]),
    "merges out of order": key(TOKEN + "merges", swapped(3, 4000)),
    "two tokens exchanged": key(TOKEN + "tokens", swapped(30000, 30001)),
    "a turn marker typed as text": token_type(1, NORMAL_TOKEN, "template.markers"),
    "a start token that was never trained": Fault(
        "add_bos_token", keys={TOKEN + "add_bos_token": True, TOKEN + "bos_token_id": 0}
    ),
    "a full stop as the end token": key(TOKEN + "eos_token_id", 30, "tokenizer.specials"),
    "the turn's opener as the end token": key(TOKEN + "eos_token_id", 1),
    "a word typed as a control token": token_type(7042, CONTROL_TOKEN),
    "an end token after every text": key(TOKEN + "add_eos_token", True),
    "the turn's opener as a second end token": key(TOKEN + "eot_token_id", 1),
    "trimmed messages": template("message['content']", "message['content'] | trim"),
    "escaped markup": template("message['content']", "message['content'].replace('<', '&lt;')"),
    "no tool results": template("in messages", "in messages if message.role != 'tool'"),
    "no template": key(TEMPLATE, None),
    "no system prompt": key(
        TEMPLATE, CHATML.replace("in messages", "in messages if m.role != 'system'"), "template.system"
    ),
    "only the last turns": key(TEMPLATE, CHATML.replace("in messages", "in messages[-4:]"), "template.renders"),
    "no generation prompt": template("if add_generation_prompt", "if false", "template.generation_prompt"),
    "the user's turn again": template("<|im_start|>assistant", "<|im_start|>user", "template.generation_prompt"),
    "no newline after the role": template("<|im_start|>assistant\n", "<|im_start|>assistant")._replace(status="warn"),
    "no default system prompt": key(TEMPLATE, CHATML),
    "no end of turn": template("'<|im_end|>' + ", "", "template.terminator"),
    "a doubled start token": key(TEMPLATE, lambda source: "{{ bos_token }}" + source, "template.bos"),
    "a foreign start token": key(TEMPLATE, lambda source: "<s>" + source, "template.bos"),
    "Llama 3's template": key(TEMPLATE, LLAMA3, "template.markers"),
    "Q and K unpermuted": Fault("unpermuted", "quality.copy_short", edit=damage.unpermute),
    "gate and up exchanged": tensors(exchange, "blk.20.ffn_gate.weight", "blk.20.ffn_up.weight"),
    "two layers' outputs exchanged": tensors(exchange, "blk.17.attn_output.weight", "blk.18.attn_output.weight"),
    "two norms exchanged": tensors(exchange, "blk.9.attn_norm.weight", "blk.9.ffn_norm.weight"),
    "one added to the norms": Fault("ffn_norm.weight", edit=add_one_to_norms),
    "a tensor a tenth too small": tensors(shrink, "blk.5.attn_q.weight"),
    "embeddings off by one": tensors(shift_ids, "token_embd.weight"),
    "one embedding lost": tensors(lambda rows: rows[2].fill(0), "token_embd.weight"),
    "a zeroed stretch": tensors(zero_across_rows, "blk.14.ffn_up.weight", alone=STRETCH),
    "zeroed rows": tensors(lambda rows: rows[100:140].fill(0), "blk.3.ffn_down.weight", alone=STRETCH),
    "zeroed embeddings": tensors(lambda rows: rows[9000:9100].fill(0), "token_embd.weight", alone=STRETCH),
    "a repeated stretch": tensors(repeat_rows, "blk.8.ffn_gate.weight", alone=STRETCH),
    "one tensor twice": tensors(np.copyto, "blk.11.ffn_up.weight", "blk.10.ffn_up.weight", alone=STRETCH),
}
