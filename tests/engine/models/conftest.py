import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import gguf
import numpy as np
import pytest

from support.checkpoint import Checkpoint
from tokenglass.configs.errors import InputError

COMMIT = "c" * 40


@pytest.fixture(autouse=True)
def empty_stores(tmp_path, monkeypatch):
    for name in ("HOME", "HF_HUB_CACHE", "LLAMA_CACHE", "OLLAMA_MODELS"):
        monkeypatch.setenv(name, str(tmp_path / name.lower()))
    monkeypatch.setenv("USERPROFILE", str(tmp_path / "home"))


@pytest.fixture
def refusal():
    """Calls a function that must fail with a one-line InputError, and returns that line."""

    def call(function, *args):
        with pytest.raises(InputError) as caught:
            function(*args)
        assert len(str(caught.value).splitlines()) == 1
        return str(caught.value)

    return call


@pytest.fixture
def write_gguf(tmp_path):
    """Writes a small GGUF with arrays of several types and two tensors, and gives its path."""

    def write(name="tiny.gguf", **options):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        writer = gguf.GGUFWriter(path, "llama", **options)
        writer.add_context_length(128)
        writer.add_head_count([2, 4])
        writer.add_token_list([b"\xff", *(f"é{index}".encode() for index in range(299))])
        writer.add_token_scores([0.5] * 300)
        values = np.arange(256, dtype=np.float32).reshape(4, 64)
        kind = gguf.GGMLQuantizationType.Q8_0
        writer.add_tensor("first", gguf.quantize(values, kind), raw_dtype=kind)
        writer.add_tensor("second", values[0])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path

    return write


@pytest.fixture
def checkpoint(tmp_path):
    return Checkpoint(tmp_path / "tiny-llama")


@pytest.fixture
def hub(monkeypatch):
    """A loopback stand-in for the hub that serves `files` as every repository, or answers with `error`."""
    state = SimpleNamespace(files={}, error=None, requests=[])

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            """Answers as the Hub does, with a file or else the repository's listing."""
            state.requests.append(self.path)
            siblings = [{"rfilename": name, "size": len(data)} for name, data in state.files.items()]
            listing = {"id": "owner/repo", "sha": COMMIT, "siblings": siblings}
            body = state.files.get(self.path.partition("/resolve/main/")[2], json.dumps(listing).encode())
            status, code = state.error or (200, "")
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.send_header("X-Repo-Commit", COMMIT)
            self.send_header("ETag", hashlib.sha256(body).hexdigest())
            self.send_header("Content-Length", len(body))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", url)
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        state.stop = lambda: (server.shutdown(), server.server_close())
        yield state
        server.shutdown()
