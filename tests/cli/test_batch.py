"""`run --batch`, and what `run` does when it is given less."""

import json
import os
import signal
import subprocess

import pytest

from support import TOKENGLASS, Process, cli, posix_only
from support.server import CUT, chunk, scripted, stream
from tokenglass.diagnostics import traces


def test_each_line_gets_its_line_in_one_load_and_a_bad_one_costs_only_itself(tiny, tmp_path):
    lines = [
        '\ufeff"埼玉\u2028県"'.encode(),
        b"not json",
        b"",
        b'{"id": "x", "messages": [{"role": "user", "content": "Two"}]}',
        b'"\xff"',
        b'{"messages": [{"role": "wizard", "content": "a"}]}',
        json.dumps("long " * 900).encode(),
        b"7",
        b'{"custom_id": "y", "method": "POST", "body": {"messages": [{"role": "user", "content": "Last"}]}}',
    ]
    (tmp_path / "in.jsonl").write_bytes(b"\r\n".join(lines))
    flags = ["run", "-m", tiny(), "-c", "256", "-n", "3", "--batch", tmp_path / "in.jsonl", "--json"]
    result = subprocess.run([TOKENGLASS, *flags], capture_output=True)
    reports = [json.loads(line) for line in result.stdout.splitlines()]
    assert [report["line"] for report in reports] == [1, 2, 4, 5, 6, 7, 8, 9] and result.returncode == 2
    causes = ["not JSON", "not UTF-8", "wizard", "context holds 256", "neither a string"]
    errors = [report["error"] for report in reports if report["error"]]
    assert all(cause in error for cause, error in zip(causes, errors, strict=True))

    prompts = [traces.load(traces.find(report["trace"])).prompt for report in reports if not report["error"]]
    assert all(text in prompt.text for text, prompt in zip(("埼玉\u2028県", "Two", "Last"), prompts, strict=True))
    assert [prompt.request for prompt in prompts] == [1, 2, 3]
    assert (reports[2]["id"], reports[-1]["custom_id"]) == ("x", "y")


def test_without_json_a_line_is_the_answer_and_a_servers_failure_costs_one():
    replies = iter([stream("One\n", "line"), [chunk("Half"), CUT], stream("Three")])
    with scripted(lambda _: next(replies)) as server:
        result = cli("run", "--url", server.url, "--batch", "-", stdin='"a"\n"b"\n"c"\n')
    assert (result.stdout, result.returncode) == ('"One\\nline"\nnull\n"Three"\n', 3) and "line 2: " in result.stderr


@pytest.mark.slow
def test_what_would_cost_every_line_ends_the_batch_at_once(tiny):
    absent = cli("run", "-m", "absent.gguf", "--batch", "-", stdin='"a"\n"b"\n')
    assert (absent.returncode, absent.stdout, absent.stderr.count("no such file")) == (2, "", 1)
    assert "UTF-16" in cli("run", "-m", tiny(), "--batch", "-", stdin='"a"\n"b"\n'.encode("utf-16")).stderr
    assert "holds no prompt" in cli("run", "-m", tiny(), "--batch", "-", stdin="\n").stderr
    assert "every prompt from its file" in cli("run", "--batch", "-", "Hi").stderr


def test_a_server_that_is_not_there_ends_the_batch_at_once():
    with scripted(stream("One")) as server:
        url = server.url
    result = cli("run", "--url", url, "-m", "m", "--batch", "-", stdin='"a"\n"b"\n')
    assert (result.returncode, result.stdout) == (3, "") and "line 2" not in result.stderr


def test_run_takes_the_last_model_and_a_base_model_continues_the_text(tiny):
    assert "no model was given" in cli("run", "Hi").stderr
    base = tiny(template=None)
    first = cli("run", "-m", base, "-n", 2, "--save", "--json", "Once")
    assert "base model" in first.stderr and traces.load(traces.find(None)).prompt.text == "Once"
    assert [message["role"] for message in cli("conversations", "export", "--json").json] == ["user", "assistant"]
    refused = cli("run", "--no-raw", "Once")
    assert f"last model, {base}" in refused.stderr and "no chat template" in refused.stderr


def test_help_leads_with_an_example_and_names_every_flag():
    environment = os.environ | {"COLUMNS": "80"}
    short = cli("run", "--help", env=environment).stdout
    first_screen = "\n".join(short.splitlines()[:24])
    assert "tokenglass run -m model.gguf" in first_screen and "--model" in first_screen
    assert len(short.splitlines()) < 90 and "--dry-base" in short and "Growth of DRY" not in short
    assert "Growth of DRY" in cli("run", "--help-all", env=environment).stdout


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("mod", "models"),
        ("--tem", "--temp"),
        ("run --top-", "--top-k"),
        ("-c 9 --flash-attn o", "off"),
        ("models r", "rm"),
    ],
)
def test_a_shell_completes_commands_flags_and_values(typed, offered):
    words = f"tokenglass {typed}"
    variables = {"_TOKENGLASS_COMPLETE": "complete_bash", "COMP_WORDS": words, "COMP_CWORD": str(words.count(" "))}
    assert offered in cli(env=os.environ | variables).stdout.split()


@posix_only("signals")
@pytest.mark.slow
def test_a_batch_that_waits_for_a_line_ends_on_a_signal():
    with scripted(stream("One")) as server:
        command = [TOKENGLASS, "run", "--url", server.url, "--batch", "-"]
        with Process(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
            process.stdin.write(b'"a"\n')
            process.stdin.flush()
            assert process.stdout.readline() == b'"One"\n'
            process.send_signal(signal.SIGINT)
            assert process.wait(30) == 130
