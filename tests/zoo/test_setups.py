"""Set-ups that are unusual and healthy: local, on llama-server and on Ollama. No verdict may blame anything."""

import shlex
from pathlib import Path

import httpx
import pytest

from support import cli, damage, tiny
from support.server import llama_server, ollama
from support.tapping import tapped

CODE = "def mean_of(values):\n    total = sum(values)\n    return total / len(values)"
DOCSTRING = f"Add a docstring to this function:\n\n```python\n{CODE}\n```"
CONVERSATION = [
    {"role": "system", "content": "You are a geography teacher. Answer briefly."},
    {"role": "user", "content": "What is the capital of France?"},
    {"role": "assistant", "content": "Paris."},
    {"role": "user", "content": "And of Italy? Say a little about it."},
]
TOKENS = 32
STARTER_WIDTH = 576

# In flags and Modelfiles, {name} is a file from the `files` fixture.
LOCAL = [
    "--dry-multiplier 0.8",
    "--repeat-penalty 1.3 --presence-penalty 0.5 --frequency-penalty 0.3",
    "--temp 1.2 --top-k 0 --top-p 1 --min-p 0.1",
    "--temp 1.5 --top-n-sigma 1",
    "--xtc-probability 0.5 --typical 0.9",
    "--logit-bias 260-inf",
    "-ctk q4_0 -ctv q4_0",
    "-ctk q8_0 -fa off -ub 8 -b 16",
    "--rope-scaling yarn --rope-scale 2 --yarn-orig-ctx 8192",
    "--lora {adapter}",
    "-m {broken} --chat-template-file {chatml}",
    "-m {small} --temp 0",
    "--raw",
    "--grammar 'root ::= [A-Za-z ,.]+'",
    "--stop . --system 'Reply in French.'",
]
LLAMA_SERVER = [
    "--dry-multiplier 0.8",
    "--repeat-penalty 1.3 --presence-penalty 0.5 --frequency-penalty 0.3",
    "--xtc-probability 0.5 --typical 0.9 --top-n-sigma 2",
    "--mirostat 2 --mirostat-ent 3",
    "--dynatemp-range 0.3 --adaptive-target 0.6",
    "--samplers min_p;top_k",
    "--logit-bias 260-inf --logit-bias 198+2",
    "--ignore-eos",
    "--special",
    "--reverse-prompt . --predict 20",
    "--grammar 'root ::= [A-Za-z ,.]+'",
    "--no-jinja",
    "--no-jinja --chat-template chatml",
    "--chat-template chatml",
    "-m {broken} --chat-template-file {chatml}",
    "-ctk q4_0 -ctv q4_0 -fa on",
    "-np 4 --kv-unified -ub 8 -b 16 --cache-reuse 8 --alias teacher",
    "--spec-type ngram-simple --spec-ngram-simple-size-n 3",
    "--rope-scaling yarn --rope-scale 2 --yarn-orig-ctx 8192",
    "--override-kv tokenizer.ggml.add_bos_token=bool:true",
    "--lora {adapter}",
    "--lora-scaled {adapter}:0.5 --lora-init-without-apply",
    "--control-vector {vector}",
    "-m {small} --reasoning-format none --backend-sampling",
]
CHATML_IN_GO = '''TEMPLATE """{{{{ range .Messages }}}}<|im_start|>{{{{ .Role }}}}
{{{{ .Content }}}}<|im_end|>
{{{{ end }}}}<|im_start|>assistant
"""'''
MODELFILES = {
    "plain": "{starter}",
    "system": '{starter}\nSYSTEM """You are Quill.\nADAPTER is a word that you like."""',
    "template": f"{{broken}}\n{CHATML_IN_GO}\nPARAMETER stop <|im_end|>",
    "penalties": "{starter}\nPARAMETER repeat_penalty 1.4\nPARAMETER presence_penalty 0.5\nPARAMETER top_k 5",
    "examples": "{starter}\nMESSAGE user Hello\nMESSAGE assistant Good day.\nPARAMETER num_ctx 1024",
    "adapter": "{starter}\nADAPTER {adapter}",
}


@pytest.fixture(scope="module")
def files(starter, starter_q4, tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    (folder / "chatml.jinja").write_text(tiny.CHATML)
    opens_no_reply = {"tokenizer.chat_template": tiny.CHATML.replace("<|im_start|>assistant\n", "")}
    return {
        "starter": starter,
        "small": starter_q4,
        "broken": damage.rewrite(starter, folder / "broken.gguf", opens_no_reply),
        "chatml": folder / "chatml.jinja",
        "adapter": tiny.adapter(folder / "adapter.gguf", [("blk.2.ffn_down", 1536, STARTER_WIDTH)], strength=0.25),
        "vector": tiny.control_vector(folder / "vector.gguf", STARTER_WIDTH),
    }


@pytest.fixture(scope="module")
def lasting(tmp_path_factory):
    return tmp_path_factory.mktemp("home")


@pytest.fixture(autouse=True)
def home(lasting, monkeypatch):
    """One home for all, so that the doctor's results on a file are remembered."""
    monkeypatch.setenv("TOKENGLASS_HOME", str(lasting))


def split(flags, files):
    """The model that the flags name, and the other flags."""
    words = shlex.split(flags.format(**files))
    return (words[1], words[2:]) if words[0] == "-m" else (files["starter"], words)


def assert_nothing_is_blamed(trace):
    found = cli("why", trace, "--json").json
    print(found["headline"], found["reasons"], found["flaws"])
    assert (found["verdict"], found["cause"]) == ("healthy", None), [found["summary"], *found["steps"]]


def run(*flags):
    """The trace of a reply that Tokenglass asks for."""
    return cli("run", "--json", "--seed", 1, "-n", TOKENS, *flags, DOCSTRING).json["trace"]


def through_the_tap(url, path, **fields):
    """The trace of another client's request, which leaves the samplers to the server."""
    with tapped(url) as tap:
        httpx.post(tap.url + path, json={"messages": CONVERSATION, **fields}, timeout=120).raise_for_status()
        return Path(tap.next().trace)


def openai_chat(url, **fields):
    return through_the_tap(url, "/v1/chat/completions", max_tokens=TOKENS, seed=1, stream=True, **fields)


@pytest.mark.parametrize("flags", LOCAL)
def test_local(flags, files):
    model, others = split(flags, files)
    assert_nothing_is_blamed(run("-m", model, "-t", 1, *others))


@pytest.mark.parametrize("flags", LLAMA_SERVER)
def test_llama_server(flags, files):
    model, others = split(flags, files)
    with llama_server(model, "-c", 2048, *others, threads=1) as url:
        assert_nothing_is_blamed(run("--url", url))
        assert_nothing_is_blamed(openai_chat(url))


def test_llama_server_in_anthropics_api(files):
    with llama_server(files["starter"], "-c", 1024, "--dry-multiplier", 0.8, threads=1) as url:
        asked = [{"role": "user", "content": DOCSTRING}]
        assert_nothing_is_blamed(through_the_tap(url, "/v1/messages", messages=asked, max_tokens=TOKENS, top_k=1))


def test_llama_server_with_a_prefill(files):
    with llama_server(files["starter"], "-c", 1024, threads=1) as url:
        messages = [*CONVERSATION, {"role": "assistant", "content": "Answer:"}]
        assert_nothing_is_blamed(openai_chat(url, messages=messages))
        assert_nothing_is_blamed(
            through_the_tap(url, "/v1/messages", messages=messages[1:], max_tokens=TOKENS, top_k=1)
        )


def test_llama_server_that_is_set_up_by_its_environment(files, monkeypatch):
    monkeypatch.setenv("LLAMA_ARG_ROPE_SCALING_TYPE", "yarn")
    monkeypatch.setenv("LLAMA_ARG_ROPE_SCALE", "4")
    with llama_server(files["starter"], "-c", 1024, threads=1) as url:
        assert_nothing_is_blamed(openai_chat(url))


def test_llama_servers_router(files, tmp_path):
    presets = tmp_path / "presets.ini"
    presets.write_text(
        f"[plain]\nmodel = {files['small']}\n"
        f"[tuned]\nmodel = {files['starter']}\nlora = {files['adapter']}\ndry-multiplier = 0.8\n"
    )
    with llama_server(None, "--models-preset", presets, "-c", 1024, threads=1) as url:
        assert_nothing_is_blamed(openai_chat(url, model="plain"))
        assert_nothing_is_blamed(run("--url", url, "-m", "tuned"))


@pytest.fixture(scope="module")
def ollama_url(files, tmp_path_factory):
    models = {name: lines.format(**files) for name, lines in MODELFILES.items()}
    with ollama(tmp_path_factory.mktemp("ollama"), **models) as url:
        yield url


@pytest.mark.parametrize("name", MODELFILES)
def test_ollama(name, ollama_url):
    model = f"me/{name}"
    assert_nothing_is_blamed(run("--url", ollama_url, "-m", model))
    options = {"num_predict": TOKENS, "seed": 1}
    assert_nothing_is_blamed(through_the_tap(ollama_url, "/api/chat", model=model, options=options))
    assert_nothing_is_blamed(openai_chat(ollama_url, model=model))
