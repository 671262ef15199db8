"""Fuzzes the stream reader or the call parser with atheris, which is not installed with the project.

    pip install atheris
    python scripts/fuzz.py read_exchange FOLDER -max_total_time=300
    python scripts/fuzz.py parse_calls FOLDER -max_total_time=300

FOLDER keeps the corpus. What a run finds goes into tests/test_fuzzed.py.
"""

import json
import random
import sys
from pathlib import Path

import atheris

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

with atheris.instrument_imports(include=["tokenglass"]):
    from support import apis, fuzzing
    from tokenglass.diagnostics.detectors.protocol import rules  # noqa: F401, it is otherwise imported too late

ODD_VALUES = [None, True, 0, -1, 1, 2**70, 1.5, 1e999, "", "\ud800", "stop", "x" * 99, [], [[]], [None], [{}], {}]
ODD_VALUES += [{"type": []}, {"index": {}}, {"function": 1}]
STRUCTURED_SHARE = 0.75


def seeds(target):
    if target == "parse_calls":
        calls = [text for _, text in fuzzing.CALL_FORMATS]
        return [bytes([number]) + f"<think>Hm.</think>So: {call}".encode() for number, call in enumerate(calls)]
    makers = (apis.chat, apis.responses, apis.messages, apis.ollama_chat)
    replies = [make("Yes, so.", apis.CALLS, stream=stream) for make in makers for stream in (True, False)]
    replies += [apis.completions(), apis.embeddings([[0.6, 0.8], "AAAAAA=="], ["a", "b"])]
    replies += [apis.Reply("/api/embed", {"input": "a"}, [{"model": "m", "embeddings": [[1]]}], "whole")]
    for reply in replies:
        reply.request |= {"stop": ["so"], "max_tokens": 9, "n": 1, "tool_choice": "auto", "dimensions": 2}
    return [fuzzing.exchange_bytes(reply) for reply in replies]


def containers(value):
    if isinstance(value, dict | list) and value:
        yield value
        for inner in value.values() if isinstance(value, dict) else value:
            yield from containers(inner)


def mutate_exchange(data, max_size, seed):
    """Changing bytes seldom leaves valid JSON. So this mostly changes one value, or moves one line."""
    chance = random.Random(seed)
    lines = data.split(b"\n")
    number = chance.randrange(len(lines))
    lead, brace, rest = lines[number].partition(b"{")
    if chance.random() > STRUCTURED_SHARE:
        return atheris.Mutate(data, max_size)
    try:
        record = json.loads(brace + rest)
        holder = chance.choice(list(containers(record)))
    except (ValueError, IndexError):
        lines.insert(number, chance.choice(lines))
    else:
        key = chance.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
        holder[key] = chance.choice(ODD_VALUES)
        lines[number] = lead + json.dumps(record).encode()
    return b"\n".join(lines)[:max_size]


def main():
    _, target, folder, *flags = sys.argv
    Path(folder).mkdir(exist_ok=True)
    for number, seed in enumerate(seeds(target)):
        Path(folder, f"seed-{number}").write_bytes(seed)
    mutator = {"custom_mutator": mutate_exchange} if target == "read_exchange" else {}
    atheris.Setup([sys.argv[0], folder, f"-artifact_prefix={folder}-", *flags], getattr(fuzzing, target), **mutator)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
