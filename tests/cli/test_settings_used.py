"""Every command is given an unusual value for every setting. It must read that value, or name the setting."""

import json
import re
from pathlib import Path

import pytest
import typer

from support import cli
from support.server import scripted, stream
from support.tiny import CHATML, adapter
from tokenglass.cli.commands import COMMANDS, build
from tokenglass.configs import SPECS, documents

UNUSUAL = {
    **{"api_key_env": "OTHER", "timeout": 77.0, "context": 1024, "threads": 1, "batch": 96, "ubatch": 48},
    **{"flash_attn": "on", "cache_type_k": "f32", "cache_type_v": "f32", "draft": "off", "reuse_context": False},
    **{"gpu_layers": 1, "device": "cpu", "tensor_split": "7", "rpc": "127.0.0.1:1", "temperature": 0.77, "top_k": 7},
    **{"top_p": 0.77, "min_p": 0.07, "repeat_penalty": 1.07, "repeat_last_n": 7, "presence_penalty": 0.07},
    **{"frequency_penalty": 0.07, "dry_multiplier": 0.07, "dry_base": 1.7, "dry_allowed_length": 7, "seed": 77},
    **{"dry_penalty_last_n": 77, "max_tokens": 7, "stop": ["§"], "ignore_eos": True, "stop_loops": False},
    **{"system": "Be odd.", "special": True, "raw": True, "thinking": "on", "watch": "layers", "trace": False},
    **{"trace_limit_mb": 7.0, "theme": "light", "model_defaults": False, "checkpoints": 7, "swa_full": True},
    **{"mmap": False, "mlock": True, "override_kv": ["general.name=str:odd"], "rope_scaling": "yarn", "typical": 0.97},
    **{"rope_scale": 1.7, "rope_freq_base": 7777.0, "rope_freq_scale": 0.0, "yarn_orig_ctx": 777, "top_n_sigma": 7.0},
    **{
        "yarn_ext_factor": 0.7,
        "yarn_attn_factor": 1.07,
        "yarn_beta_fast": 27.0,
        "yarn_beta_slow": 1.7,
        "cpu_moe": True,
    },
    **{"n_cpu_moe": 7, "override_tensor": ["ffn=CPU"], "kv_offload": False, "xtc_probability": 0.07},
    **{"xtc_threshold": 0.07, "logit_bias": ["7+1"], "reasoning_effort": "low", "reasoning_budget": 7},
    **{"chat_template_kwargs": '{"odd": 7}', "tools": documents.tools('[{"name": "odd"}]'), "tool_choice": "none"},
    **{"json_schema": '{"const": 7}', "grammar": 'root ::= "7"\n'},
    **{"mmproj": "odd.gguf", "image_min_tokens": 7, "image_max_tokens": 77, "mmproj_offload": False},
    **{"resume_limit_mb": 7.0, "model_folders": ["odd"], "threads_batch": 2},
}
CASES = {  # by command: its arguments, and whether it takes --url
    "run": (["hi"], True),
    "doctor": (["--quick"], True),
    "bench": (["-p", 8, "-n", 4, "-r", 1], True),
    "embed": (["--text", "a"], True),
    "lens": (["hi"], False),
    "inspect": ([], False),
    "diff": (["--tokens", 9], False),
    "trace replay": ([], False),
    "tune": (["--budget", 1, "-p", 8], False),
}
EITHER = {"raw", "trace"}  # each leaves other settings nothing to do, so it has a run of its own


def test_the_cases_cover_every_setting_and_every_command_that_takes_settings():
    root = typer.main.get_command(build(*COMMANDS)).commands
    every = root | {f"{name} {n}": c for name, each in root.items() for n, c in getattr(each, "commands", {}).items()}
    takers = {name for name, command in every.items() if any(each.name == "config" for each in command.params)}
    assert takers == {*CASES, "chat", "tap", "models list", "fix"}  # the chat serves the requests that `run` does
    assert {*UNUSUAL, "model", "url", "template", "lora", "model_draft"} == {*SPECS}


@pytest.mark.parametrize("switches", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["", "raw, untraced"])
@pytest.mark.parametrize(
    ("command", "remote"), [(name, url) for name, (_, takes) in CASES.items() for url in {False, takes}]
)
def test_each_setting_is_read_or_named(command, remote, switches, tiny, tmp_path, monkeypatch):
    template = tmp_path / "t.jinja"
    template.write_text(CHATML)
    given = {name: value for name, value in UNUSUAL.items() if switches or name not in EITHER}
    del given["json_schema" if switches else "grammar"]  # they are refused together
    given |= {"lora": [str(adapter(tmp_path / "lora.gguf"))]}
    given |= {"model_draft": tiny()}
    given |= {"template": str(template), "model": "tiny" if remote else tiny()}
    if command == "trace replay":
        cli("run", "-m", tiny(), "-n", 2, "hi")

    def answer(body):
        vectors = [{"embedding": [1.0, 2.0]} for _ in body.get("input", ())]
        return {"data": vectors} if vectors or "content" in body else stream("a", "b")

    with scripted(answer, "llamacpp") as server:
        given |= {"url": server.url} if remote else {}
        for name in ("batch", "ubatch") if (command, remote) == ("embed", True) else ():
            del given[name]  # refused by name
        given |= {"context": 48} if command == "embed" else {}
        config = tmp_path / "all.json"
        config.write_text(json.dumps(given))
        monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1] / "support" / "reads"))
        log = tmp_path / "reads"
        monkeypatch.setenv("READS", str(log))
        result = cli(*command.split(), *CASES[command][0], "--config", config)
    assert result.returncode in (0, 1), result.stderr
    read = {name for name, value in map(json.loads, log.read_text().splitlines()) if given.get(name) == value}
    said = re.findall("^note: .*|.* no effect.*", result.stderr + result.stdout, re.MULTILINE)
    words = set(re.findall(r"[\w-]+", " ".join(said)))
    named = {name for name in given if words & {name, *SPECS[name].flags}}
    wanted = {*EITHER, "model"} if switches else set(given)
    assert wanted - read - named == set()
