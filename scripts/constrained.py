"""Checks seeded replies against their schemas, and times some against a free reply of the same length.

python scripts/constrained.py [REPLIES]
"""

import json
import sys
from collections import Counter
from pathlib import Path

import jsonschema
import numpy as np

from tokenglass.engine import Engine
from tokenglass.engine.models.sources.stores import STARTER

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support.schemas import SCHEMAS

PAIRS = 31
PROMPTS = ["Describe a bird, as JSON.", "Tell me about your day.", "Write a poem.", "List three rivers as JSON."]


def main():
    outcomes, ratios = Counter(), []
    with Engine(model=STARTER, max_tokens=96) as engine:
        for seed in range(int(sys.argv[1]) if sys.argv[1:] else 200):
            schema, prompt = SCHEMAS[seed % len(SCHEMAS)], PROMPTS[seed // len(SCHEMAS) % len(PROMPTS)]
            held = {"json_schema": json.dumps(schema), "seed": seed}
            reply = engine.chat(prompt, **held)
            whole = reply.finish_reason == "stop"
            valid = whole and jsonschema.Draft202012Validator(schema).is_valid(json.loads(reply.text))
            outcomes["valid" if valid else "INVALID" if whole else reply.finish_reason] += 1
            # Drafting is off for the timing, since it would favour whichever side repeats more.
            if len(reply.tokens) >= 16 and len(ratios) < PAIRS:
                sides = [held, {"seed": seed, "ignore_eos": True, "max_tokens": len(reply.tokens)}]
                order = -1 if len(ratios) % 2 else 1
                rates = [engine.chat(prompt, draft="off", **side).tokens_per_second for side in sides[::order]][::order]
                ratios.append(rates[0] / rates[1])
    low, median, high = np.percentile(ratios, [25, 50, 75])
    print(dict(outcomes), f"speed {median:.2f} ({low:.2f}–{high:.2f}) over {len(ratios)} pairs")
    sys.exit(bool(outcomes.keys() - {"valid", "length"}))


if __name__ == "__main__":
    main()
