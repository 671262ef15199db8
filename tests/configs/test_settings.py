import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import posix_only
from tokenglass.configs import loader, paths
from tokenglass.configs.display import one_line, visible
from tokenglass.configs.errors import InputError
from tokenglass.configs.files import read_text, write_text
from tokenglass.configs.origins import Origin
from tokenglass.configs.schema import SPECS, Settings


def test_each_layer_overrides_the_one_below(tmp_path):
    paths.settings_file().write_text("temperature = 0.1\ntop_k = 1\nmax_tokens = 1\nthreads = 1\n")
    config = tmp_path / "my config.toml"
    config.write_text("top-k = 3\nmax_tokens = 3\n")
    settings = loader.load({"max_tokens": "4"}, loader.layers(["creative"], [config]))
    assert (settings.threads, settings.temperature, settings.top_k, settings.max_tokens) == (1, 1.1, 3, 4)
    assert settings.repeat_last_n == 64


def test_the_balanced_preset_is_the_default():
    assert set(loader.presets()) == {"precise", "balanced", "creative"}
    assert loader.load({}, loader.layers(["balanced"], [])) == Settings()


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"temprature": 1}, "did you mean temperature"),
        ({"top_p": 1.5}, "top_p .* from 0 to 1"),
        ({"temperature": "nan"}, "temperature"),
        ({"top_k": True}, "top_k"),
        ({"top_k": 1.5}, "whole number"),
        ({"ngl": "many"}, "auto or all"),
        ({"flash_attn": "maybe"}, "auto, on, off"),
        ({"stop": [""]}, "non-empty"),
        ({"system": "\udcff"}, "system"),
    ],
)
def test_a_bad_key_or_value_is_named(values, message):
    with pytest.raises(InputError, match=message):
        Settings().changed(values)


def test_text_becomes_the_settings_type():
    settings = Settings().changed({"-ngl": "12", "fa": False, "stop": "x", "seed": "random", "raw": "yes"})
    assert (settings.gpu_layers, settings.flash_attn, settings.stop, settings.seed) == (12, "off", ("x",), None)
    assert settings.raw is True


@pytest.mark.parametrize(
    ("switches", "expected"),
    [
        ((True, True, True, True), (0.9, 10, 0.8, 1.2)),
        ((False, True, False, False), (1.0, 10, 1.0, 1.0)),
        ((True, False, False, True), (0.0, 0, 1.0, 1.2)),
    ],
)
def test_ax_llm_json(tmp_path, switches, expected):
    names = "enable_temperature", "enable_top_k_sampling", "enable_top_p_sampling", "enable_repetition_penalty"
    values = {"temperature": 0.9, "top_k": 10, "top_p": 0.8, "repetition_penalty": 1.2, "penalty_window": 20}
    switch_values = dict(zip(names, switches, strict=True))
    path = tmp_path / "post_config.json"
    path.write_text(json.dumps(values | switch_values))
    settings = loader.load({}, loader.layers([], [path]))
    assert (settings.temperature, settings.top_k, settings.top_p, settings.repeat_penalty) == expected
    assert (settings.repeat_last_n, settings.min_p) == (20, 0)


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    path = tmp_path / "a.toml"
    path.write_bytes('\ufeff\r\nsystem = """a\r\n埼"""\r\n'.encode())
    assert loader.load({}, loader.layers([], [path])).system == "a\n埼"


@pytest.mark.parametrize(
    ("data", "message"),
    [("top_k = 1".encode("utf-16"), "not UTF-8"), (b"top_k =", "not valid TOML"), (b"#" * 2**21, "limit")],
    ids=["utf-16", "syntax", "size"],
)
def test_an_unreadable_file_names_itself_and_the_cause(tmp_path, data, message):
    path = tmp_path / "a.toml"
    path.write_bytes(data)
    with pytest.raises(InputError, match=f"a.toml.*{message}"):
        loader.load({}, loader.layers([], [path]))


def test_saved_settings_load_again():
    settings = Settings(temperature=0.3, stop=("a", "\n"), system='say "hi"', gpu_layers="all")
    settings = settings.changed(model="a/b", threads=3, context=8192, cache_type_k="q8_0")
    loader.save_preset("mine", settings)
    assert loader.load({}, loader.layers(["mine"], [])) == settings.changed(model=None)
    loader.save_default(settings)
    assert loader.load() == settings
    with pytest.raises(InputError, match="name"):
        loader.save_preset("../escape", settings)


def test_a_failed_write_keeps_the_old_file(tmp_path):
    path = tmp_path / "kept.txt"
    write_text(path, "old")
    with pytest.raises(UnicodeError):
        write_text(path, "new \udcff")
    assert read_text(path) == "old"
    with pytest.raises(InputError, match="cannot write"):
        write_text(tmp_path / "a typo" / "x.md", "text")
    assert list(tmp_path.iterdir()) == [path]


ANYTHING = st.recursive(st.none() | st.booleans() | st.integers() | st.floats() | st.text(), st.lists, max_leaves=3)


@given(st.sampled_from(sorted(SPECS)), ANYTHING)
def test_any_value_is_refused_or_is_stable(name, value):
    assert SPECS[name].check(SPECS[name].default) == SPECS[name].default
    with suppress(InputError):
        settings = Settings().changed({name: value})
        assert Settings(**json.loads(json.dumps(settings.values(), allow_nan=False))) == settings


@given(st.text(st.characters(max_codepoint=0x2100)))
def test_shown_text_has_no_control_characters(text):
    assert not {c for c in visible(text) if ord(c) < 32 or 127 <= ord(c) < 160} - {"\n", "\t"}
    assert not {c for c in one_line(text) if ord(c) < 32 or 127 <= ord(c) < 160}


@posix_only("POSIX permissions")
def test_a_replaced_file_stays_as_private_as_it_was(tmp_path):
    path = tmp_path / "notes.md"
    path.touch(mode=0o600)
    write_text(path, "new")
    assert (read_text(path), path.stat().st_mode & 0o777) == ("new", 0o600)


def test_an_origin_is_asked_for_by_kind_and_kept_as_its_label():
    settings = loader.load({"seed": 1}, loader.layers(["creative"], []))
    assert settings.origins["seed"] == "flag" and settings.comes_from("seed", Origin.FLAG)
    assert settings.origin("temperature") == "preset creative" and settings.comes_from("temperature", Origin.PRESET)
    assert settings.comes_from("threads", Origin.DEFAULT, Origin.GIVEN)
    assert not settings.comes_from("seed", Origin.DEFAULT, Origin.PRESET)


def test_stored_labels_are_still_read():
    labels = ["default", "given", "settings.toml", "preset mine", "--config", "flag", "--messages", "/set"]
    labels += ["the conversation", "the request", "generation_config.json", "the GGUF's general.sampling"]
    labels += ["Ollama's parameters", "Ollama's system layer", "Ollama's adapter layer", "saved for this model"]
    labels += ["the model has no chat template", "the compared reply", "--mcp"]
    assert {Origin.of(label) for label in labels} == set(Origin)
    assert Origin.of("a later version's") is None


@pytest.mark.parametrize("spec", [spec for spec in SPECS.values() if spec.bounds], ids=lambda spec: spec.name)
def test_a_setting_asks_for_a_whole_number_only_if_it_refuses_a_fraction(spec):
    fraction = spec.bounds.maximum - 0.5
    if "whole" in spec.accepts:
        with pytest.raises(InputError):
            spec.check(fraction)
    else:
        assert spec.check(fraction) == fraction
