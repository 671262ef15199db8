"""What real servers tell of their set-up."""

import pytest

from support.server import llama_server, ollama
from support.tiny import adapter
from tokenglass.diagnostics.why.subjects import server_report
from tokenglass.engine import Message, Request
from tokenglass.engine.remote.endpoint import Endpoint

pytestmark = pytest.mark.slow


def setup_of(url, **values):
    with Endpoint(url=url, **values) as endpoint:
        endpoint.chat("Hi", max_tokens=1, logit_bias="97+100")  # a router loads a model when it is asked
        sent = endpoint.prepare(Request([Message("user", "Hi")], endpoint.settings))
        setup = endpoint.setup(endpoint.settings, sent)
        return setup, server_report.facts(endpoint.load(), setup, template=None)


def test_llama_servers_samplers_adapters_flags_and_variables(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMA_ARG_ROPE_SCALING_TYPE", "yarn")
    monkeypatch.setenv("LLAMA_ARG_ROPE_SCALE", "2")
    lora = adapter(tmp_path / "private.gguf")
    flags = ["--dry-multiplier", 0.8, "--lora-scaled", f"{lora}:0.5", "--rope-scale", 4]
    with llama_server(tiny(), *flags, "--override-kv", "general.name=str:private", threads=1) as url:
        setup, facts = setup_of(url)
    assert (setup.sampling["dry_multiplier"], setup.adapters) == (0.8, [("private.gguf", 0.5, lora)])
    assert (setup.runtime["rope_scaling"], setup.runtime["rope_scale"]) == ("yarn", 4)
    assert "--rope-scale 4" in facts["server flags"] and "private" not in str(facts)


def test_each_model_behind_a_router_has_its_own(tiny, tmp_path):
    presets = tmp_path / "presets.ini"
    presets.write_text(f"[plain]\nmodel = {tiny()}\n[strict]\nmodel = {tiny()}\nrepeat-penalty = 1.5\nctk = q8_0\n")
    with llama_server(None, "--models-preset", presets, threads=1) as url:
        plain, _ = setup_of(url, model="plain")
        strict, _ = setup_of(url, model="strict")
    assert (plain.sampling["repeat_penalty"], plain.runtime) == (1, {})
    assert (strict.sampling["repeat_penalty"], strict.runtime) == (1.5, {"cache_type_k": "q8_0"})


def test_ollamas_parameters_adapter_and_cache_type(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_KV_CACHE_TYPE", "q8_0")
    lines = f"{tiny()}\nADAPTER {adapter(tmp_path / 'a.gguf')}\nPARAMETER top_k 5"
    with ollama(tmp_path, tuned=lines) as url:
        setup, _ = setup_of(url, model="me/tuned")
    assert (setup.sampling["top_k"], setup.runtime["cache_type_k"]) == (5, "q8_0")
    assert [applied.file.is_file() for applied in setup.adapters] == [True]
