"""One table of set-ups, each judged as a local reply and as a real llama-server's."""

from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from support import damage
from support import tiny as generated
from support.server import llama_server
from support.tiny import CHATML
from tokenglass.configs import SPECS
from tokenglass.diagnostics import traces
from tokenglass.diagnostics.recorder import record
from tokenglass.diagnostics.recording import Recording
from tokenglass.diagnostics.why import explain
from tokenglass.diagnostics.why.subjects import shrinker
from tokenglass.engine import Engine, Message, Request
from tokenglass.engine.remote.endpoint import Endpoint

pytestmark = pytest.mark.slow

CAPITAL = [Message("user", "What is the capital of France?")]
WITH_SYSTEM = [
    Message("system", "Answer in one word."),
    Message("user", "Hi"),
    Message("assistant", "Hello."),
    *CAPITAL,
]
CODE = "def mean_of(values):\n    total = sum(values)\n    return total / len(values)"
DOCSTRING = [Message("user", f"Add a docstring to this function:\n\n```python\n{CODE}\n```")]
GIBBERISH = (
    "Drinking carboxoughtinka archae sql Collection Flowertooth blurring GP privately polyn actively mathematician "
    "yeasts Acts alliance stalled fateful camel Corb skin Values futileCache recal entity groups Anthropology "
    "benchmarkREGitatedzil NO promoting armored TRween Border"
)
TOOLS = '[{"name": "get_weather", "parameters": {"type": "object", "properties": {}}}]'
HOT = {"temperature": 5, "top_k": 0, "top_p": 1, "min_p": 0, "max_tokens": 40}

TEMPLATES = {
    "sound": CHATML,
    # Only in later turns: llama-server would notice a template that always does, and move it into the user's message.
    "drops the system prompt": CHATML.replace(
        "in messages", "in messages if m.role != 'system' or messages | length < 3"
    ),
    "opens no reply": CHATML.replace("<|im_start|>assistant\n", ""),
    "cuts": CHATML.replace("m.content", "m.content[:200]"),
    "foreign": "{% for m in messages %}[INST] {{ m.content }} [/INST]{% endfor %}",
}
DAMAGES = {"unpermuted": damage.unpermute, "outliers": damage.outlier_keys}


@dataclass
class Scenario:
    verdict: str
    cause: str | None = None
    setting: str | None = None
    messages: list = field(default_factory=lambda: CAPITAL)
    request: dict = field(default_factory=dict)  # settings that a client sends
    start: dict = field(default_factory=dict)  # settings that a server is started with
    file: str | None = None  # the name of the template in the model's file, or of its damage
    flaw: str | None = None  # some words of what is found beside the verdict


SCENARIOS = {
    "nothing unusual": Scenario("healthy"),
    "DRY, and code to copy": Scenario(
        "healthy", messages=DOCSTRING, request={"max_tokens": 48}, start={"dry_multiplier": 0.8}
    ),
    "a sound template over a broken one": Scenario("healthy", start={"template": "sound"}, file="opens no reply"),
    "an adapter that changes the reply": Scenario("healthy", start={"lora": 0.25}),
    "a flaw that this prompt does not meet": Scenario("healthy", file="drops the system prompt", flaw="system prompt"),
    "a dropped system prompt": Scenario(
        "model_file", "template", "template", WITH_SYSTEM, file="drops the system prompt"
    ),
    "tools that the template leaves out": Scenario("prompt", "template", "template", request={"tools": TOOLS}),
    "a cut message": Scenario(
        "setup",
        "template",
        "template",
        [Message("user", f"{GIBBERISH[:40]} {CODE * 3} Well?")],
        start={"template": "cuts"},
    ),
    "another family's template": Scenario("setup", "template", "template", start={"template": "foreign"}),
    "two turns of gibberish": Scenario(
        "sampling", "sampler", "temperature", [*CAPITAL, Message("assistant", GIBBERISH), Message("user", "Go on")], HOT
    ),
    "gibberish, beside a flaw": Scenario(
        "sampling", "sampler", "temperature", request=HOT, file="drops the system prompt", flaw="system prompt"
    ),
    "a penalty that rewards repeats": Scenario(
        "sampling", "sampler", "frequency_penalty", request={"max_tokens": 96}, start={"frequency_penalty": -2}
    ),
    "a grammar that forces a loop": Scenario(
        "prompt", "grammar", "grammar", request={"grammar": 'root ::= " again"{200}', "max_tokens": 96}
    ),
    "a harmful adapter": Scenario("model_file", "adapter", "lora", start={"lora": 3}),
    "a wrong RoPE base": Scenario("setup", "overrides", "rope_freq_base", start={"rope_freq_base": 10}),
    "a small cache": Scenario("healthy", start={"cache_type_k": "q4_0"}),
    "a cache that this model does not bear": Scenario(
        "setup", "cache_type", "cache_type_k", start={"cache_type_k": "q4_0"}, file="outliers"
    ),
    "a wrong conversion": Scenario("model_file", "model_file", file="unpermuted"),
}


@pytest.fixture(scope="module")
def lasting(tmp_path_factory):
    """A folder for the whole table, so that each file is made and examined once."""
    return tmp_path_factory.mktemp("scenarios")


def model_of(scenario, starter, folder):
    if scenario.file is None:
        return starter
    path = folder / f"{scenario.file}.gguf"
    if path.exists():
        return path
    if scenario.file in TEMPLATES:
        return damage.rewrite(starter, path, {"tokenizer.chat_template": TEMPLATES[scenario.file]})
    DAMAGES[scenario.file](damage.copy(starter, folder))
    return (folder / "damaged.gguf").rename(path)


def start_settings(scenario, folder):
    """The scenario's settings, with a file for its template or its adapter."""
    settings = dict(scenario.start)
    if "template" in settings:
        path = folder / f"{settings['template']}.jinja"
        path.write_text(TEMPLATES[settings["template"]])
        settings["template"] = str(path)
    if "lora" in settings:
        path = folder / f"adapter-{settings['lora']}.gguf"
        if not path.exists():
            generated.adapter(path, [("blk.2.ffn_down", 1536, 576)], strength=settings["lora"])
        settings["lora"] = str(path)
    return settings


@contextmanager
def local(model, settings):
    with Engine(model=str(model), threads=1, **settings) as engine:
        yield engine


@contextmanager
def served(model, settings):
    flags = [word for name, value in settings.items() for word in (SPECS[name].flags[0], value)]
    with llama_server(model, "-c", 1024, *flags, threads=1) as url, Endpoint(url=url) as endpoint:
        yield endpoint


@pytest.mark.parametrize("subject", [local, served])
@pytest.mark.parametrize("name", SCENARIOS)
def test_both_subjects_give_the_true_verdict(name, subject, starter, lasting, monkeypatch):
    monkeypatch.setenv("TOKENGLASS_HOME", str(lasting))
    monkeypatch.setattr(shrinker, "MOST_TRIES", 0)  # it comes after the verdict, and takes most of the time
    scenario = SCENARIOS[name]
    with subject(Path(model_of(scenario, starter, lasting)), start_settings(scenario, lasting)) as backend:
        settings = backend.settings.changed({"seed": 1, "max_tokens": 12} | scenario.request)
        recording = record(backend, Recording(request=Request(scenario.messages, settings)))
        found = explain(backend, traces.load(recording.trace))
    story = [recording.text, found.summary, found.reasons, *found.steps]
    assert (found.verdict, found.cause, found.setting) == (scenario.verdict, scenario.cause, scenario.setting), story
    if scenario.flaw:
        assert any(scenario.flaw in flaw for flaw in found.flaws), found.flaws
    elif scenario.verdict == "healthy":
        assert (found.flaws, found.not_tested, "computation" in found.ruled_out) == ([], [], True)
