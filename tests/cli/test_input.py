"""Nothing that a command line gives is dropped."""

import json
import subprocess

import pytest

from support import TOKENGLASS, Process, cli, pdf, posix_only
from support import tiny as generated
from support.server import scripted, stream
from tokenglass.diagnostics import traces


@pytest.fixture
def server():
    with scripted(stream("Fine.", prompt_tokens=900)) as opened:
        opened.body = lambda: opened.requests[-1][1]
        opened.asked = lambda: opened.body()["messages"][-1]["content"]
        yield opened


def test_what_is_piped_goes_before_the_prompt(server, tmp_path):
    run = "run", "--url", server.url
    assert cli(*run, "Question", stdin="TEXT\n").stderr == "" and server.asked() == "TEXT\n\nQuestion"
    assert cli(*run, "Question", stdin="\n").returncode == 0 and server.asked() == "Question"
    file = tmp_path / "a.txt"
    file.write_text("FILE\n")
    assert cli(*run, "-f", file, stdin="Question").returncode == 0 and server.asked() == "FILE\n\nQuestion"


@posix_only("/dev/stdin")
def test_a_redirected_file_that_a_flag_reads_does_not_count_twice(server, tmp_path):
    messages = [{"role": "user", "content": "Hi"}]
    file = tmp_path / "messages.json"
    file.write_text(json.dumps(messages))
    with file.open() as stdin:
        subprocess.run([TOKENGLASS, "run", "--url", server.url, "--messages", "/dev/stdin"], stdin=stdin, check=True)
    assert server.body()["messages"] == messages


def test_waiting_for_an_open_pipe_is_said(server):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with Process([TOKENGLASS, "run", "--url", server.url, "Question"], text=True, **pipes) as process:
        assert "Waiting for the end of stdin" in process.stderr.readline()
        assert process.communicate("late")[0] == "Fine.\n"
    assert server.asked() == "late\n\nQuestion"


def test_several_files_come_with_their_names(server, tmp_path):
    (tmp_path / "a.py").write_text("one\n")
    (tmp_path / "b.md").write_text("```two```")
    cli("run", "--url", server.url, "-f", "a.py", "-f", tmp_path / "b.md", "Compare.", cwd=tmp_path)
    assert server.asked() == "a.py:\n```py\none\n```\n\nb.md:\n````md\n```two```\n````\n\nCompare."
    assert "give -f before each" in cli("run", "--url", server.url, "-f", "a.py", "b.md", cwd=tmp_path).stderr


def test_repeated_flags_add_up_where_they_can(server, tmp_path):
    (tmp_path / "a.toml").write_text("top_p = 0.5\nseed = 1\n")
    (tmp_path / "b.toml").write_text("seed = 2\n")
    given = "--tools", '[{"name": "a"}]', "--tools", '[{"name": "b"}]', "--config", "a.toml", "--config", "b.toml"
    given += "--chat-template-kwargs", '{"x": 1}', "--chat-template-kwargs", '{"y": 2}'
    settings = cli("run", "--url", server.url, *given, "--json", "Hi", cwd=tmp_path).json["settings"]
    assert [tool["function"]["name"] for tool in server.body()["tools"]] == ["a", "b"]
    assert (server.body()["top_p"], server.body()["seed"]) == (0.5, 2)
    assert json.loads(settings["chat_template_kwargs"]["value"]) == {"x": 1, "y": 2}


def test_a_repeated_flag_of_bench_is_a_sweep(tiny):
    given = "-p", 8, "-p", 16, "-ub", 4, "-ub", 8
    rows = cli("bench", "-m", tiny(), "-t", 1, "-n", 0, "-r", 1, *given, "--json").json
    assert {(row["n_prompt"], row["swept"]["ubatch"]) for row in rows} == {(8, 4), (8, 8), (16, 4), (16, 8)}


def test_a_later_choice_counts_and_input_is_never_dropped(server):
    run = "run", "--url", server.url, "Hi"
    result = cli(*run, "--temp", 0.1, "--temperature", 0.2, "--seed", 1, "--seed", 1)
    assert result.stderr == "note: --temp or --temperature was given more than once; the last, 0.2, counts.\n"
    assert server.body()["temperature"] == 0.2
    for twice in (("-sys", "a", "-sys", "b"), ("--messages", "a.json", "--messages", "b.json")):
        result = cli(*run, *twice)
        assert (result.returncode, "takes one value, and was given 2" in result.stderr) == (2, True)


OWN = "{% for m in messages %}[{{ m.content }}]{% endfor %}"
NAMED = [{"name": "tool_use", "template": "unused"}, {"name": "default", "template": OWN}]


@pytest.mark.parametrize("config", [{"chat_template": OWN}, {"chat_template": NAMED}, {"eos_token": "x"}])
def test_a_template_is_taken_out_of_a_tokenizer_config(tiny, tmp_path, config):
    padding = " " * (2 << 20)
    file = tmp_path / "tokenizer_config.json"
    file.write_text("\ufeff" + json.dumps(config | {"more": padding}), encoding="utf-8")
    run = "run", "-m", tiny(), "-t", 1, "-n", 1, "--chat-template-file", file, "Hi"
    if "chat_template" not in config:
        assert "has no default chat_template" in cli(*run).stderr
        (tmp_path / "chat_template.jinja").write_text(OWN)
    assert cli(*run).returncode == 0 and traces.load(traces.find(None)).prompt.text == "[Hi]"


def test_a_conversation_finds_its_template_from_another_folder(tiny, tmp_path):
    (tmp_path / "own.jinja").write_text(OWN)
    common = "run", "-t", 1, "-n", 1
    cli(*common, "-m", tiny(), "--chat-template-file", "own.jinja", "--save", "Hi", cwd=tmp_path)
    assert cli(*common, "--continue", "More").returncode == 0
    assert traces.load(traces.find(None)).prompt.text.endswith("[More]")


def test_a_conversation_comes_back_with_its_context_and_what_the_model_needs(tiny, tmp_path):
    base = generated.write(tmp_path / "base.gguf", template=None)
    common = "run", "-t", 1, "-n", 1, "--json"
    chosen = "-c", 8192, "--rope-scale", 4, "-ctk", "q8_0", "--raw"
    cli(*common, "-m", base, *chosen, "--save", "x" * 5000)
    again = cli(*common, "--continue", "More").json
    values = {name: again["settings"][name]["value"] for name in ("context", "rope_scale", "cache_type_k", "raw")}
    assert values == {"context": 8192, "rope_scale": 4, "cache_type_k": "q8_0", "raw": True}
    assert (again["dropped_messages"], again["usage"]["cached_tokens"] >= 5000) == (0, True)
    assert cli(*common, "--continue", "-c", 6144, "More").json["kv"]["capacity"] == 6144
    other = cli(*common, "--continue", "-m", tiny(), "More").json
    assert not other["settings"].keys() & values.keys()


def test_a_shells_glob_gives_files_and_a_lone_argument_is_never_one(server, tmp_path):
    for name in "abc":
        (tmp_path / name).write_text(name.upper())
    cli("run", "--url", server.url, "Why?", "-f", "a", "b", "c", cwd=tmp_path)
    assert server.asked() == "a:\n```\nA\n```\n\nb:\n```\nB\n```\n\nc:\n```\nC\n```\n\nWhy?"
    cli("run", "--url", server.url, "-f", "a", "b", cwd=tmp_path)
    assert server.asked() == "A\n\nb"
    assert "put the prompt in quotes" in cli("run", "--url", server.url, "Two", "words").stderr


def test_the_cost_of_files_is_told(tiny, tmp_path):
    result = cli("run", "-m", tiny(), "-n", 1, "--json", "-f", pdf.write(tmp_path / "a.pdf", "Some text"), "Why?")
    assert f"takes {result.json['usage']['prompt_tokens']} tokens with its file" in result.stderr
