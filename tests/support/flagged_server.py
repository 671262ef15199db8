"""Passes for a llama-server whose prefill is wrong past 60 words, unless its micro-batch is small."""

import argparse
import sys
from http.server import ThreadingHTTPServer
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from support.server import Response, _Handler, stream

parser = argparse.ArgumentParser()
parser.add_argument("--port", type=int)
parser.add_argument("-ub", type=int, default=512)
options, _ = parser.parse_known_args()


def respond(path, body):
    if not body:
        return {"data": [{"id": "m", "owned_by": "llamacpp"}]}
    if "completions" not in path:
        return Response({"error": "not found"}, 404)
    wrong = options.ub > 32 and len(str(body["messages"]).split()) > 60
    return stream(*[" again"] * 90) if wrong else stream("A", " fine", " reply.")


server = ThreadingHTTPServer(("127.0.0.1", options.port), _Handler)
server.respond, server.requests = respond, []
server.serve_forever()
