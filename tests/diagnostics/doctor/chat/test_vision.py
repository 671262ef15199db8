import functools

import numpy as np
import pytest

from support import damage, seeing
from support.seeing import failing, spoilt, statuses
from support.server import DONE, Response, chunk, event
from tokenglass.diagnostics.doctor.chat import vision
from tokenglass.diagnostics.recorder import record
from tokenglass.diagnostics.recording import Recording
from tokenglass.diagnostics.why import explain
from tokenglass.engine import Engine, Request, read_image


def test_a_text_model_is_skipped(tiny):
    assert {*statuses(model=tiny()).values()} == {"skip"}


@pytest.mark.parametrize("kind", seeing.FAMILIES)
def test_a_model_that_is_only_weak_fails_nothing(kind, tiny_eyes):
    found = statuses(**tiny_eyes(kind))
    assert {found[name] for name in ("projector", "finite", "embeddings", "state")} == {"pass"}
    assert {*found.values()} <= {"pass", "skip"}


def test_faults_in_the_projectors_file(tiny, tiny_eyes, tmp_path):
    assert failing(**tiny_eyes() | {"model": tiny()}) == {"projector"}
    assert failing(**spoilt(tiny_eyes(), tmp_path, 0)) == {"embeddings", "answers"}
    values = spoilt(tiny_eyes(), tmp_path, np.nan)
    assert "finite" in failing(**values)
    with Engine(**values, max_tokens=4) as engine:
        reply = record(
            engine, Recording(request=Request([vision.question_about(vision.picture("red"))], engine.settings))
        )
        assert "The projector made" in reply.findings[0].message
        found = explain(engine, reply)
        assert found.verdict == "model_file"
        assert "vision.finite" in found.evidence


@pytest.mark.parametrize(
    ("fault", "wanted"),
    [("blank", {"embeddings", "answers"}), ("sticky", {"embeddings"}), ("stale=inp_scaled image", {"state"})],
)
def test_faults_in_the_runtime(fault, wanted, tiny_eyes, plant):
    plant(fault)
    assert failing(**tiny_eyes("gemma3")) >= wanted


@pytest.mark.slow
def test_the_real_model_names_colours_until_its_projector_has_them_swapped(smolvlm, tmp_path):
    assert statuses("vision.colours", **smolvlm) == {"colours": "pass"}
    swapped = damage.copy(smolvlm["mmproj"], tmp_path)
    seeing.swap_channels(swapped)
    assert failing("vision.colours", **smolvlm | {"mmproj": str(swapped)}) == {"colours"}


def test_an_image_that_is_known_by_its_path(tiny_eyes, monkeypatch):
    assert statuses("vision.cache", **tiny_eyes())["cache"] == "pass"
    monkeypatch.setattr(vision, "read_image", functools.cache(vision.read_image))
    assert failing("vision.cache", **tiny_eyes()) == {"cache"}


def sighted(path, body, noise=False):
    """A server that names the colour of an image's first pixel, or the one in a text."""
    if not body:
        return {"data": [{"id": "eye", "owned_by": "llamacpp"}]}
    content = body["messages"][-1]["content"]
    count = 20
    if isinstance(content, list) and "image_url" in content[0]:
        image = read_image(content[0]["image_url"]["url"])
        pixel = image.pixels().getpixel((0, 0))
        count = 90
        content = "!" * 40 if noise else [*vision.COLOURS][pixel.index(max(pixel))]
    word = next((each for each in (*vision.COLOURS, "!" * 40) if each in str(content)), "Paris")
    scores = [{"token": word, "logprob": -0.01}, {"token": "?", "logprob": -5.0}]
    said = chunk(word, "stop", {"content": [scores[0] | {"top_logprobs": scores}]})
    return [said, event({"usage": {"prompt_tokens": count}}), DONE]


@pytest.mark.parametrize("fault", [None, *seeing.SERVER_FAULTS])
def test_a_server(fault):
    found = seeing.behind(fault, sighted)
    assert found[fault] == "fail" if fault else {*found.values()} == {"pass"}


def test_a_server_whose_replies_to_images_are_broken_and_one_that_takes_none():
    assert seeing.behind("finite", functools.partial(sighted, noise=True))["finite"] == "fail"
    refusal = Response({"error": "image input is not supported"}, 500)
    found = seeing.behind(None, lambda path, body: refusal if "image_url" in str(body) else sighted(path, body))
    assert {*found.values()} == {"skip"}
