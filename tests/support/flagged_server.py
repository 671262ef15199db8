"""Passes for a llama-server whose prefill is wrong past 60 words, unless its micro-batch is small."""

import argparse
import sys
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from support.server import Response, Server, stream

MAX_SOUND_WORDS = 60
MAX_SOUND_MICRO_BATCH = 32


def respond(micro_batch, path, body):
    if not body:
        return {"data": [{"id": "m", "owned_by": "llamacpp"}]}
    if "completions" not in path:
        return Response({"error": "not found"}, status=404)
    word_count = len(str(body["messages"]).split())
    if micro_batch > MAX_SOUND_MICRO_BATCH and word_count > MAX_SOUND_WORDS:
        loop = [" again"] * 90
        return stream(*loop)
    return stream("A", " fine", " reply.")


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--port", type=int)
    parser.add_argument("-ub", type=int, default=512)
    options, _ = parser.parse_known_args()
    Server(partial(respond, options.ub), options.port).serve_forever()


if __name__ == "__main__":
    main()
