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

DEFAULT_REPLIES = 200
PAIRS = 31
MIN_TIMED_TOKENS = 16
PROMPTS = ["Describe a bird, as JSON.", "Tell me about your day.", "Write a poem.", "List three rivers as JSON."]


def judge(reply, schema):
    """Returns "valid" or "INVALID" for a whole reply, and the finish reason of any other."""
    if reply.finish_reason != "stop":
        return reply.finish_reason
    is_valid = jsonschema.Draft202012Validator(schema).is_valid(json.loads(reply.text))
    return "valid" if is_valid else "INVALID"


def speed_ratio(engine, prompt, constrained, free, *, constrained_first):
    """The speed of a reply with the `constrained` settings over that of one with the `free` settings."""

    def rate(settings):
        # Drafting is off, since it would favour whichever side repeats more.
        return engine.chat(prompt, draft="off", **settings).tokens_per_second

    if constrained_first:
        constrained_rate = rate(constrained)
        free_rate = rate(free)
    else:
        free_rate = rate(free)
        constrained_rate = rate(constrained)
    return constrained_rate / free_rate


def main():
    reply_count = int(sys.argv[1]) if len(sys.argv) > 1 else DEFAULT_REPLIES
    outcomes = Counter()
    ratios = []
    with Engine(model=STARTER, max_tokens=96) as engine:
        for seed in range(reply_count):
            lap, schema_index = divmod(seed, len(SCHEMAS))
            schema = SCHEMAS[schema_index]
            prompt = PROMPTS[lap % len(PROMPTS)]
            constrained = {"json_schema": json.dumps(schema), "seed": seed}
            reply = engine.chat(prompt, **constrained)
            outcomes[judge(reply, schema)] += 1

            if len(reply.tokens) >= MIN_TIMED_TOKENS and len(ratios) < PAIRS:
                free = {"seed": seed, "ignore_eos": True, "max_tokens": len(reply.tokens)}
                ratio = speed_ratio(engine, prompt, constrained, free, constrained_first=len(ratios) % 2 == 0)
                ratios.append(ratio)

    low, median, high = np.percentile(ratios, [25, 50, 75])
    print(dict(outcomes), f"speed {median:.2f} ({low:.2f}–{high:.2f}) over {len(ratios)} pairs")
    failures = outcomes.keys() - {"valid", "length"}
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
