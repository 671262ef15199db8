import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tokenglass.engine import EngineError, InputError
from tokenglass.engine.embedding import Embedder

TEXT = " ".join(f"Sentence {number} is here." for number in range(120))


class Handler(BaseHTTPRequestHandler):
    """Its tokens are words, and it refuses a text with more than `server.limit`."""

    def do_GET(self):
        self.answer(200, {"data": [{"id": "tiny"}]})

    def do_POST(self):
        """Counts a token for each word, and embeds each text that is within the server's limit."""
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/tokenize":
            self.answer(200 if self.server.counts else 404, {"tokens": body["content"].split()})
        elif max(len(text.split()) for text in body["input"]) > self.server.limit:
            self.answer(500, {"error": {"message": "input is too large to process"}})
        else:
            self.server.seen += body["input"]
            rows = [{"index": i, "embedding": [len(text), 50]} for i, text in enumerate(body["input"])]
            self.answer(200, {"data": rows})

    def answer(self, status, body):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.counts = True
        server.limit = 1000
        server.seen = []
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_without_a_count_chunks_are_bytes_and_tokens_are_unknown(server):
    server.counts = False
    report = Embedder(url=server.url).run([TEXT, ""])
    assert "".join(server.seen) == TEXT and max(map(len, server.seen)) <= 252
    assert report.documents[0].tokens is None and report.tokens is None
    assert report.documents[1].error == "is empty"


@pytest.mark.parametrize("limit", [1000, 40])
def test_refused_chunks_are_halved_and_nothing_is_lost(server, limit):
    server.limit = limit
    document, short = Embedder(url=server.url).run([TEXT, "Short."]).documents
    assert server.seen == [TEXT[chunk.start : chunk.end] for chunk in document.chunks] + ["Short."]
    assert "".join(server.seen[:-1]) == TEXT and (document.tokens, short.tokens) == (480, 1)


def test_a_server_that_refuses_everything_fails(server):
    server.limit = 0
    with pytest.raises(EngineError, match="too large"):
        Embedder(url=server.url).embed(TEXT)


def test_pooling_is_not_ignored(server):
    with pytest.raises(InputError, match="the server chooses"):
        Embedder(url=server.url, pooling="cls").embed("text")
