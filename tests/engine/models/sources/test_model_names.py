from pathlib import Path

import pytest

from support import damage
from tokenglass.engine.models.gguf.header import read_header
from tokenglass.engine.models.sources.model_names import known_name

HASH = "12fd25f77366fa6b3b4b768ec3050bf629380bac"


@pytest.mark.parametrize(
    ("spec", "name"),
    [
        ("me/Wren-1B:Q4_K_M", "Wren-1B"),
        ("wren:1b", "wren:1b"),
        (f"/hub/models--me--Wren-1B/snapshots/{HASH}", "Wren-1B"),
    ],
)
def test_a_model_is_called_what_the_user_called_it(tiny, spec, name):
    assert known_name(spec, read_header(Path(tiny()))) == name


@pytest.mark.parametrize(("file", "name"), [("Wren-Q8_0.gguf", "Wren-Q8_0"), ("model.gguf", "birds")])
def test_a_hash_is_no_name(tiny, tmp_path, file, name):
    (tmp_path / "birds").mkdir()
    path = damage.rewrite(tiny(), tmp_path / "birds" / file, {"general.name": HASH})
    assert known_name(str(path), read_header(path)) == name
