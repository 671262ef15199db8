import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
from gguf.vocab import bytes_to_unicode
from safetensors.numpy import save_file

from tokenglass.configs.errors import InputError

COMMIT = "c" * 40


@pytest.fixture(autouse=True)
def empty_stores(tmp_path, monkeypatch):
    for name in ("HOME", "HF_HUB_CACHE", "LLAMA_CACHE", "OLLAMA_MODELS"):
        monkeypatch.setenv(name, str(tmp_path / name.lower()))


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


class Checkpoint:
    """A two-layer Llama with random weights, to be edited and then saved."""

    def __init__(self, folder):
        self.folder = folder
        self.config = {
            "model_type": "llama",
            "vocab_size": 264,
            "hidden_size": 64,
            "intermediate_size": 48,
            "num_hidden_layers": 2,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "bos_token_id": 257,
            "eos_token_id": [258, 259],
        }
        byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
        flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False) | {"special": True}
        pieces = [*bytes_to_unicode().values(), "he"]
        self.tokenizer = {
            "version": "1.0",
            "added_tokens": [{"id": 257 + i, "content": f"<|{name}|>"} | flags for i, name in enumerate("abc")],
            "pre_tokenizer": byte_level,
            "model": {"type": "BPE", "vocab": {piece: i for i, piece in enumerate(pieces)}, "merges": [["h", "e"]]},
        }
        shapes = {"model.embed_tokens": (264, 64), "lm_head": (264, 64), "model.norm": (64,)}
        for layer in ("model.layers.0", "model.layers.1"):
            shapes |= {f"{layer}.{name}_layernorm": (64,) for name in ("input", "post_attention")}
            shapes |= {f"{layer}.self_attn.{name}_proj": (64 if name in "qo" else 32, 64) for name in "qkvo"}
            shapes |= {f"{layer}.mlp.{name}_proj": (48, 64) for name in ("gate", "up")}
            shapes[f"{layer}.mlp.down_proj"] = (64, 48)
        random = np.random.default_rng(0)
        self.tensors = {
            f"{name}.weight": random.normal(len(shape) == 1, 0.2, shape).astype(np.float32)
            for name, shape in shapes.items()
        }

    def save(self, shards=1):
        """Writes the checkpoint with its tensors dealt over this many files, and returns its folder."""
        self.folder.mkdir(exist_ok=True)
        files = {"config.json": self.config, "tokenizer.json": self.tokenizer}
        where = {name: f"model-{i % shards}.safetensors" for i, name in enumerate(self.tensors)}
        if shards > 1:
            files["model.safetensors.index.json"] = {"weight_map": where}
        for shard in set(where.values()):
            tensors = {name: values for name, values in self.tensors.items() if where[name] == shard}
            save_file(tensors, self.folder / (shard if shards > 1 else "model.safetensors"))
        for name, value in files.items():
            (self.folder / name).write_text(json.dumps(value))
        return str(self.folder)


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
            listing = {"id": "owner/repo", "sha": COMMIT, "siblings": [{"rfilename": name} for name in state.files]}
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
