"""Programs written against the release keep working."""

import re
from dataclasses import asdict, replace
from pathlib import Path

import pytest
import typer

from support.server import scripted, stream
from tokenglass.cli.commands import COMMANDS, build
from tokenglass.cli.default_command import DefaultingGroup
from tokenglass.configs import loader
from tokenglass.engine import Engine, EngineError, InputError, Message, Request, Settings, connect
from tokenglass.engine.events import Batch, Done, Loaded, Prompt, Token
from tokenglass.engine.models.sources.stores import STARTER

HERE = Path(__file__).parent
DOCS = HERE.parents[1] / "docs"


def listed(name, release):
    return {
        key: set(rest)
        for key, *rest in map(str.split, (HERE / release / name).read_text(encoding="utf-8").splitlines())
    }


@pytest.mark.parametrize("release", ["ffa3101", "f9de267"])
def test_every_flag_is_still_accepted(release):
    root = typer.main.get_command(build(*COMMANDS))
    for path, flags in listed("flags.txt", release).items():
        command = root
        for name in path.split("/")[1:]:
            command = command.commands[name]
        parameters = list(command.params)
        if isinstance(command, DefaultingGroup):
            parameters += next(iter(command.commands.values())).params
        assert flags <= {flag for each in parameters for flag in each.opts + each.secondary_opts}, path


@pytest.mark.parametrize(
    ("page", "printed"),
    [
        ("api.md", ["The capital of France is Paris.", "marker_leak", "healthy", "template.renders pass"]),
        ("embeddings.md", ["0.", "[(0, ", "is empty"]),
    ],
)
@pytest.mark.slow
def test_the_examples_in_the_docs_run(page, printed, starter, minilm, threads, capsys):
    for code in re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(encoding="utf-8"), re.DOTALL):
        code = code.replace(f'"{STARTER}"', f"{str(starter)!r}, threads={threads}, temperature=0")
        exec(code.replace("Embedder(", f"Embedder(model={str(minilm)!r}, threads={threads}, "), {})
    output = capsys.readouterr().out
    assert [text for text in printed if text not in output] == []


def test_a_message_is_still_a_role_and_a_content():
    message = Message(role="assistant", content="<think>a</think>b")
    assert vars(message) == asdict(message) == {"role": "assistant", "content": "<think>a</think>b"}
    assert {replace(message, content="c")} == {Message("assistant", "c")}


@pytest.fixture(params=["local", "endpoint"])
def backend(request, tiny):
    with scripted(stream("a", "b")) as server:
        place = {"model": tiny(), "threads": 1} if request.param == "local" else {"url": server.url}
        with connect(loader.load({**place, "max_tokens": 2, "ignore_eos": True})) as opened:
            yield opened


def test_the_calls_that_an_engine_and_an_endpoint_share(backend):
    heard = []
    assert backend.load(heard.append) in heard
    reply = backend.chat([Message("user", "hi")], seed=1)
    assert (reply.finish_reason in ("stop", "length"), len(reply.tokens), len(reply.gaps_ms)) == (True, 2, 1)
    assert reply.text == reply.prompt.prefix + "".join(token.text for token in reply.tokens) + reply.done.text
    kinds = [type(event) for event in backend.stream("hi") if isinstance(event, Loaded | Prompt | Token | Done)]
    assert kinds == [Loaded, Prompt, Token, Token, Done]
    for call in (backend.cancel, backend.reset, backend.close):
        call()
        assert len(backend.chat("hi").tokens) == 2
    backend.settings = backend.settings.changed(seed=9)
    assert backend.chat("hi").prompt.seed == 9


def test_the_calls_of_an_engine(tiny):
    with Engine(Settings(model=tiny()), threads=1, max_tokens=2, ignore_eos=True) as engine:
        request = Request([Message("user", "hi")], engine.settings, prefix_ids=[120])
        events = list(engine.generate(request))
        (prompt,) = (event for event in events if isinstance(event, Prompt))
        assert (prompt.prefix, any(isinstance(event, Batch) for event in events)) == ("x", True)
        preview = engine.preview(request)
        assert ("".join(span.text for span in preview.spans), engine.count("xyz")) == (prompt.text + "x", 3)
        assert [e.cached for e in engine.generate(replace(request, history=[])) if isinstance(e, Prompt)] == [0]
        reply = engine.chat("hi")
        assert all((reply.ids, reply.ttft_ms, reply.tokens_per_second, reply.prefill_per_second, reply.kv_used))
        with pytest.raises(InputError):
            engine.chat("x" * 9999)
        with pytest.raises(InputError, match="list of Message"):
            engine.chat([{"role": "user", "content": "hi"}])
    with pytest.raises(EngineError):
        Engine(model=tiny(), rpc="127.0.0.1:1").load()
