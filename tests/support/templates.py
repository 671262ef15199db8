"""What models write under llama.cpp's public templates, and tiny models to put those on."""

import re

from support import tiny
from tokenglass.engine.text.conventions import ANSWERED, ASKED, conventions

# What each family writes after its prompt, with reasoning and without, as its model card and llama.cpp's parsers have
# it. These are typed out, so that they do not come from the code under test. All others use <think>.
# A key is a pattern for the templates' names. {r} stands for the reasoning, and {a} for the answer.
HARMONY = "<|channel|>final<|message|>{a}"
REPLIES = {
    "gpt-oss|llm-jp": ("<|channel|>analysis<|message|>{r}<|end|><|start|>assistant" + HARMONY, HARMONY),
    "gemma-4": ("<|channel>thought\n{r}\n<channel|>{a}", "{a}"),
    "Ministral": ("[THINK]{r}[/THINK]{a}", "{a}"),
    "Cohere2": ("{r}<|END_THINKING|><|START_TEXT|>{a}<|END_TEXT|>", None),
    "r7b": (
        "<|START_THINKING|>{r}<|END_THINKING|><|START_RESPONSE|>{a}<|END_RESPONSE|>",
        "<|START_RESPONSE|>{a}<|END_RESPONSE|>",
    ),
    "Solar": ("<|think|>{r}<|end|><|begin|>assistant<|content|>{a}<|end|>", "<|content|>{a}<|end|>"),
    "MiniMax-M3": ("{r}</mm:think>{a}", None),
    "Apertus": ("<|inner_prefix|>{r}<|inner_suffix|>{a}", "{a}"),
    "Seed-OSS": ("<seed:think>{r}</seed:think>{a}", "{a}"),
    "Apriel-1.6": ("{r}\n[BEGIN FINAL RESPONSE]\n{a}", None),
    "Apriel-1.5": ("Here are my reasoning steps:\n{r}\n[BEGIN FINAL RESPONSE]\n{a}\n[END FINAL RESPONSE]", "{a}"),
    "granite-3.3": ("<think>{r}</think><response>{a}</response>", "{a}"),
    "Kimi-K3": (
        "{r}<|close|>think<|sep|><|open|>response<|sep|>{a}<|close|>response<|sep|><|close|>message<|sep|>",
        None,
    ),
    "K2-Horizon": ("{r}</ifm|think>{a}", None),
    "Hy3": ("{r}</think:opensource>{a}", None),
    "muse-": (" to=self<|message|>{r}<|eom|><|start|>assistant to=user<|message|>{a}", " to=user<|message|>{a}"),
    "Inkling-2": (
        "<|message_model|><|content_thinking|>{r}<|end_message|><|message_model|><|content_text|>{a}<|end_message|>",
        "<|message_model|><|content_text|>{a}<|end_message|>",
    ),
    "Inkling": (
        "<|content_thinking|>{r}<|end_message|><|message_model|><|content_text|>{a}<|end_message|>",
        "<|content_text|>{a}<|end_message|>",
    ),
    "functionary-medium-v3.2": (None, "all\n{a}"),
}
TAG = re.compile(
    r"""
    </?s>
    | <bos>
    | <\w+_of_turn>
    | \[gMASK\]
    | <[|｜][^<>\s'"{}]{1,40}>           # such as <|im_start|> and <|channel>
    | <[\w:]{1,20}\|>                    # such as <channel|>
    | \[/?(?:INST|THINK|SYSTEM_PROMPT)\]
    """,
    re.VERBOSE,
)


def model_for(source, path):
    """Writes a tiny model with this chat template, and with a control token for each of its tags and those above."""
    rendered = conventions(source).probe([ASKED, ANSWERED, ASKED]) or ""  # some put their tags together from parts
    texts = [source, rendered]
    for forms in REPLIES.values():
        texts += [form for form in forms if form]
    tags = set(TAG.findall("".join(texts)))
    tiny.write(path, template=source, specials=sorted(tags), context=8192)
    return str(path)
