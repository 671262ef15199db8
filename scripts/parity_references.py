"""Writes what transformers computes for the starter and the embedder, which the parity tests compare with.

pip install torch transformers && python scripts/parity_references.py
"""

import json
from pathlib import Path

import torch
import transformers
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

OUTPUT = Path(__file__).parents[1] / "tests" / "support" / "transformers.json"
STARTER = "HuggingFaceTB/SmolLM2-135M-Instruct"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
PROMPTS = ("Which planet is closest to the sun?", "Write a for loop in Python.", "Was heißt 東京?")
TEXTS = (
    "The kettle boiled over.",
    "Crème brûlée costs 12,50 € in 東京",
    "for i in range(3): print(i)",
    "오늘은 날씨가 좋아서 공원에서 산책을 했습니다.",
    "आज मौसम अच्छा है और हम बाज़ार जा रहे हैं।",
    "இன்று வானிலை நன்றாக உள்ளது",
)
TIE = 0.05  # nats: past a closer choice than this, rounding to F16 may rightly take the other token
MAX_REPLY_TOKENS = 24


def greedy_reply(tokenizer, model, prompt):
    """Decodes greedily up to the end token, the length limit or the first near-tie."""
    chat = [{"role": "user", "content": prompt}]
    prompt_ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)["input_ids"]
    reply_ids = []
    logprobs = []
    while len(reply_ids) < MAX_REPLY_TOKENS and tokenizer.eos_token_id not in reply_ids:
        logits = model(torch.tensor([prompt_ids + reply_ids])).logits[0, -1]
        top_two = logits.log_softmax(-1).topk(2)
        if top_two.values[0] - top_two.values[1] < TIE:
            break
        reply_ids.append(int(top_two.indices[0]))
        logprobs.append(round(float(top_two.values[0]), 4))
    return {"prompt": prompt, "prompt_ids": prompt_ids, "greedy_ids": reply_ids, "logprobs": logprobs}


def greedy_replies():
    tokenizer = AutoTokenizer.from_pretrained(STARTER)
    model = AutoModelForCausalLM.from_pretrained(STARTER, dtype=torch.float32)
    return [greedy_reply(tokenizer, model, prompt) for prompt in PROMPTS]


def embedding(tokenizer, model, text):
    """Embeds a text by mean pooling, at unit length."""
    hidden_states = model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0]
    pooled = hidden_states.mean(0)
    normalised = pooled / pooled.norm()
    return {"text": text, "embedding": [round(value, 5) for value in normalised.tolist()]}


def embeddings():
    tokenizer = AutoTokenizer.from_pretrained(EMBEDDER)
    model = AutoModel.from_pretrained(EMBEDDER, dtype=torch.float32)
    return [embedding(tokenizer, model, text) for text in TEXTS]


def main():
    with torch.no_grad():
        references = {"transformers": transformers.__version__, "greedy": greedy_replies(), "embeddings": embeddings()}
    OUTPUT.write_text(json.dumps(references) + "\n")


if __name__ == "__main__":
    main()
