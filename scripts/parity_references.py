"""Writes what transformers computes for the starter and the embedder, which the parity tests compare with.

pip install torch transformers && python scripts/parity_references.py
"""

import json
from pathlib import Path

import torch
import transformers
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

STARTER, EMBEDDER = "HuggingFaceTB/SmolLM2-135M-Instruct", "sentence-transformers/all-MiniLM-L6-v2"
PROMPTS = ("Which planet is closest to the sun?", "Write a for loop in Python.", "Was heißt 東京?")
TEXTS = ("The kettle boiled over.", "Crème brûlée costs 12,50 € in 東京", "for i in range(3): print(i)")
TEXTS += (
    "오늘은 날씨가 좋아서 공원에서 산책을 했습니다.",
    "आज मौसम अच्छा है और हम बाज़ार जा रहे हैं।",
    "இன்று வானிலை நன்றாக உள்ளது",
)
TIE = 0.05  # nats: past a closer choice than this, rounding to F16 may rightly take the other token


def greedy():
    tokenizer = AutoTokenizer.from_pretrained(STARTER)
    model = AutoModelForCausalLM.from_pretrained(STARTER, dtype=torch.float32)
    for prompt in PROMPTS:
        chat = [{"role": "user", "content": prompt}]
        ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)["input_ids"]
        reply, logprobs = [], []
        while len(reply) < 24 and tokenizer.eos_token_id not in reply:
            best = model(torch.tensor([ids + reply])).logits[0, -1].log_softmax(-1).topk(2)
            if best.values[0] - best.values[1] < TIE:
                break
            reply.append(int(best.indices[0]))
            logprobs.append(round(float(best.values[0]), 4))
        yield {"prompt": prompt, "prompt_ids": ids, "greedy_ids": reply, "logprobs": logprobs}


def embeddings():
    tokenizer, model = AutoTokenizer.from_pretrained(EMBEDDER), AutoModel.from_pretrained(EMBEDDER, dtype=torch.float32)
    for text in TEXTS:
        vector = model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].mean(0)
        yield {"text": text, "embedding": [round(value, 5) for value in (vector / vector.norm()).tolist()]}


with torch.no_grad():
    made = {"transformers": transformers.__version__, "greedy": list(greedy()), "embeddings": list(embeddings())}
(Path(__file__).parents[1] / "tests" / "support" / "transformers.json").write_text(json.dumps(made) + "\n")
