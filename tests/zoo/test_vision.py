"""SmolVLM: against transformers, against llama.cpp's converter, and behind a real server."""

import httpx
import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw, ImageFont
from transformers import AutoModelForImageTextToText, AutoProcessor

from support import seeing
from support.server import Response, llama_server
from tokenglass.diagnostics.recorder import record
from tokenglass.diagnostics.recording import Recording
from tokenglass.diagnostics.why import explain
from tokenglass.engine import Engine, Request
from tokenglass.engine.models.checkpoint import PROJECTOR, Source
from tokenglass.engine.models.convert import upstream
from tokenglass.engine.models.gguf.header import read_header
from tokenglass.engine.models.progress import silent
from tokenglass.engine.models.sources import converted, original


@pytest.fixture(autouse=True)
def checkout(llama_cpp_models, monkeypatch):
    monkeypatch.setenv(upstream.CHECKOUT, str(llama_cpp_models.parent))


REPO = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "Describe this image."


@pytest.fixture
def sign(tmp_path):
    picture = Image.new("RGB", (800, 200), "lightyellow")
    draw = ImageDraw.Draw(picture)
    draw.ellipse((30, 30, 170, 170), "red")
    draw.text((220, 60), "HARBOUR 27", "navy", ImageFont.load_default(72))
    path = tmp_path / "sign.png"
    picture.save(path)
    return path


def test_the_prompt_and_the_greedy_reply_are_those_of_transformers(sign):
    folder = original.fetch(REPO, silent)
    processor = AutoProcessor.from_pretrained(REPO)  # `folder` lacks processor_config.json, with the rows of a tile
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}]
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    inputs = processor(text=text, images=[Image.open(sign)], return_tensors="pt")
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    prompt = inputs["input_ids"][0].tolist()
    theirs = model.generate(**inputs, max_new_tokens=32, do_sample=False)[0, len(prompt) :].tolist()
    with Engine(model=f"{REPO}:f16", temperature=0, max_tokens=32) as engine:
        reply = record(engine, Recording(request=Request([seeing.asking(sign, QUESTION)], engine.settings)))
        assert [model.config.image_token_id if token < 0 else token for token in reply.prompt.ids] == prompt
        assert reply.ids == theirs
        assert not reply.findings and explain(engine, reply).verdict == "healthy"


def test_our_projector_has_the_tensors_of_llama_cpps(tmp_path):
    source = Source(original.fetch(REPO, silent), REPO)
    theirs = tmp_path / "theirs.gguf"
    upstream.convert(source, PROJECTOR, theirs, silent)
    ours, theirs = (
        {
            t.name: (t.type, np.fromfile(t.file, np.uint8, t.nbytes, offset=t.offset).tobytes())
            for t in read_header(file).tensors
        }
        for file in (converted.projector(source, silent), theirs)
    )
    assert ours.keys() == theirs.keys() and not [name for name in ours if ours[name] != theirs[name]]


@pytest.mark.parametrize(("fault", "wanted"), [("bgr", {"colours"}), ("blank", {"embeddings", "answers"})])
def test_faults_in_the_runtime(fault, wanted, smolvlm, plant):
    plant(fault)
    assert seeing.failing(**smolvlm | {"threads": 2}) == wanted


@pytest.fixture(scope="module")
def server(smolvlm):
    """It remembers its answers, since it is slow and the checks ask the same things."""
    with llama_server(smolvlm["model"], "--mmproj", smolvlm["mmproj"], "-c", 1024) as url:
        known = {}

        def forward(path, body):
            key = (path, str(body and body | {"cache_prompt": None}))
            if key not in known:
                answer = httpx.request("POST" if body else "GET", url + path, json=body, timeout=120, trust_env=False)
                known[key] = Response([answer.content], answer.status_code)
            return known[key]

        yield forward


@pytest.mark.parametrize("fault", [None, *seeing.SERVER_FAULTS])
def test_a_real_server(fault, server):
    found = seeing.behind(fault, server)
    assert found[fault] == "fail" if fault else {*found.values()} == {"pass"}


def test_a_real_server_whose_projector_is_not_finite(smolvlm, tmp_path):
    values = seeing.spoilt(smolvlm, tmp_path, np.nan)
    with llama_server(values["model"], "--mmproj", values["mmproj"], "-c", 1024) as url:
        assert seeing.failing("vision.finite", url=url) == {"finite"}
