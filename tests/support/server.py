"""Servers on loopback: scripted ones, and a real llama-server."""

import json
import os
import shutil
import socket
import subprocess
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

from tokenglass.engine.remote.launch import Launched

DONE = b"data: [DONE]\n\n"
CUT, STALL = object(), object()  # in a body: drop the connection, or say nothing until the client hangs up


@dataclass
class Response:
    body: object  # a dict, or the writes of a stream
    status: int = 200
    headers: dict = field(default_factory=dict)


def event(record):
    return b"data: " + json.dumps(record).encode() + b"\n\n"


def chunk(content=None, finish=None, logprobs=None, **delta):
    choice = {"delta": {"content": content, **delta}, "finish_reason": finish, "logprobs": logprobs}
    return event({"choices": [choice]})


def stream(*texts):
    return [*map(chunk, texts), chunk(finish="stop"), DONE]


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        data = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = json.loads(data) if data else None
        self.server.requests.append((self.path, body, self.headers))
        response = self.server.respond(self.path, body)
        response = response if isinstance(response, Response) else Response(response)
        self.close_connection = True
        with suppress(OSError):
            self._send(response)

    do_GET = do_POST

    def _send(self, response):
        plain = isinstance(response.body, dict)
        if response.body is not STALL:
            self.send_response(response.status)
            kind = "application/json" if plain else "text/event-stream"
            for name, value in {"Content-Type": kind, "Transfer-Encoding": "chunked", **response.headers}.items():
                self.send_header(name, value)
            self.end_headers()
        writes = [json.dumps(response.body).encode()] if plain else [STALL] if response.body is STALL else response.body
        for data in writes:
            if data is STALL:
                self.server.stalled.set()
                self.connection.recv(1)
                self.server.hung_up.set()
            if data in (CUT, STALL):
                return
            self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))
        self.wfile.write(b"0\r\n\r\n")

    def log_message(self, *_):
        pass


@contextmanager
def serve(respond):
    """`respond(path, body)` gives a Response or just its body. The server has `url` and `requests`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.respond, server.requests, server.url = respond, [], f"http://127.0.0.1:{server.server_port}"
        server.stalled, server.hung_up = threading.Event(), threading.Event()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def scripted(reply, owner="someone", models=("tiny",)):
    """A server that lists `models` and answers every POST with `reply`, or with `reply(body)`."""

    def respond(path, body):
        if path == "/v1/models":
            return {"data": [{"id": name, "owned_by": owner} for name in models]}
        if body is None:
            return Response({"error": "not found"}, 404)
        return reply(body) if callable(reply) else reply

    return serve(respond)


@contextmanager
def llama_server(model, *arguments, threads=2):
    """The URL of a real llama-server. Skips the test if there is none on PATH."""
    if not (program := shutil.which("llama-server")):
        pytest.skip("llama-server is not on PATH (conda-forge's llama.cpp has it)")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [program, "-m", model, "--host", "127.0.0.1", "--port", port, "-t", threads, "-dev", "none", *arguments]
    url = f"http://127.0.0.1:{port}"
    with tempfile.TemporaryFile() as log, subprocess.Popen(list(map(str, command)), stdout=log, stderr=log) as process:
        try:
            deadline = time.monotonic() + 120
            while not _ready(url):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    pytest.fail(f"llama-server did not start:\n{log.read().decode(errors='replace')[-2000:]}")
                time.sleep(0.05)
            yield url
        finally:
            process.kill()


def _ready(url):
    with suppress(httpx.TransportError):
        return httpx.get(f"{url}/health", trust_env=False, verify=False).is_success
    return False


@contextmanager
def ollama(folder, **models):
    """The URL of a real Ollama with a context of 512, which serves each GGUF with the lines of a Modelfile after it."""
    if not shutil.which("ollama"):
        pytest.skip("ollama is not on PATH (conda-forge has it)")
    variables = f"HOME={folder} OLLAMA_MODELS={folder} OLLAMA_NO_CLOUD=1 OLLAMA_CONTEXT_LENGTH=512"
    with Launched(f"{variables} OLLAMA_HOST=127.0.0.1:{{port}} ollama serve", 60) as server:
        for name, lines in models.items():
            (folder / "Modelfile").write_text(f"FROM {lines}\nPARAMETER num_thread 1\n")
            environment = {**os.environ, "OLLAMA_HOST": server.url, "HOME": str(folder)}
            subprocess.run(
                ["ollama", "create", f"me/{name}"], cwd=folder, env=environment, check=True, capture_output=True
            )
        yield server.url
