import json
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import TOKENGLASS, Process, cli, damage, posix_only
from tokenglass.cli.commands import COMMANDS, build
from tokenglass.diagnostics.tokens.ids import parse_groups
from tokenglass.engine import InputError
from tokenglass.engine.models.sources.locate import tokenizer_json
from tokenglass.engine.models.sources.stores import STARTER
from tokenglass.engine.text.requests import read_messages_file

ROOT = Path(__file__).parents[2]
SPLIT = [[176, 249], [137, 40072, 227, 178], [246, 230]]  # 埼玉県 in the starter's vocabulary


def test_run_reads_a_pipe_and_its_json_has_the_contracts_keys(starter, threads):
    arguments = "run", "-m", starter, "-t", threads, "--temp", 0, "-n", 7
    found = cli(*arguments, "--json", stdin="\ufeffWhat is the capital of France?\r\n").json
    assert found["text"] + "\n" == cli(*arguments, "What is the capital of France?").stdout
    counts = {"prompt_tokens": len(found["prompt_ids"]), "cached_tokens": 0, "completion_tokens": 7, "image_tokens": 0}
    assert found["usage"] == counts
    assert (found["text"], found["finish_reason"], found["findings"]) == (
        "The capital of France is Paris.",
        "length",
        [],
    )
    used = len(found["prompt_ids"]) + 6
    assert found["kv"] == {"used": used, "capacity": 4096, "limit": 8192, "bytes": 4096 * 30 * 192 * 2 * 2}
    assert (found["offload"]["total"], found["ttft_ms"] > 0, found["tokens_per_second"] > 0) == (31, True, True)

    assert json.loads(cli("trace", "list", "--json").stdout)[1]["path"] == found["trace"]
    assert "ĠParis" in cli("trace", "show", Path(found["trace"]).stem).stdout
    assert cli("trace", "replay", "--json").json["identical"]
    assert "Paris" not in cli("trace", "export", "--no-text").stdout


@pytest.mark.parametrize(
    ("content", "cause"), [(None, "no such file"), (b"<html>", "not a GGUF"), (b"GGUF\x03\0\0\0\x01", "truncated")]
)
def test_a_bad_model_file_is_one_line_and_status_2(tmp_path, content, cause):
    if content:
        (tmp_path / "m.gguf").write_bytes(content)
    result = cli("run", "-m", tmp_path / "m.gguf", "hi")
    assert (result.returncode, result.stdout, result.stderr.count("\n"), cause in result.stderr) == (2, "", 1, True)


@pytest.mark.parametrize(
    ("arguments", "stdin", "cause"),
    [
        ((), " \n", "empty"),
        ((), b"\xff\xfe", "not UTF-8"),
        ((), b"x" * (5 << 20), "limit of 4 MiB"),
        (("-c", 256), "x" * 400, "needs 419 tokens and the context holds 256"),
        (("--top-p", 2), "hi", "top_p"),
    ],
    ids=["empty", "binary", "huge", "long", "range"],
)
def test_bad_input_to_run(tiny, arguments, stdin, cause):
    result = cli("run", "-m", tiny(), *arguments, stdin=stdin)
    assert (result.returncode, cause in result.stderr) == (2, True)


def test_a_messages_file(tmp_path):
    messages = [{"role": "developer", "content": "a"}, {"role": "user", "content": [{"type": "text", "text": "埼"}]}]
    path = tmp_path / "m.json"
    path.write_text("\ufeff" + json.dumps({"messages": messages}), encoding="utf-8")
    assert [(message.role, message.content) for message in read_messages_file(path, print)[0]] == [
        ("system", "a"),
        ("user", "埼"),
    ]
    path.write_text(json.dumps({"messages": messages, "temperature": 0}))
    notes = []
    read_messages_file(path, notes.append)
    assert "not its temperature" in notes[0]
    for bad, cause in [
        ("[{}]", "message 1 needs"),
        ('[{"role": "x", "content": ""}]', "role"),
        ("{", "not valid JSON"),
    ]:
        path.write_text(bad)
        with pytest.raises(InputError, match=cause):
            read_messages_file(path, print)


def test_a_messages_file_keeps_parts_apart_and_names_what_is_left_out(tiny, tmp_path):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "3", "tool_call_id": "1", "weight": 2},
    ]
    path = tmp_path / "m.json"
    path.write_text(json.dumps(messages))
    result = cli("run", "-m", tiny(), "-n", 1, "--messages", path, "--save", "--json")
    assert b"one\ntwo" in bytes(token for token in result.json["prompt_ids"] if token < 256)
    assert result.json["notices"][0].endswith(": weight.") and "no place for tool calls" in result.stderr
    assert cli("conversations", "export", "--json").json[0] == messages[0]
    path.write_text(json.dumps([{"role": "user", "content": [{"type": "input_audio"}]}]))
    assert "'input_audio'" in cli("run", "-m", tiny(), "--messages", path).stderr


def streaming(model, *arguments):
    command = [TOKENGLASS, "run", "-m", model, "-t", "1", "-c", "100000", "--ignore-eos", "hi", *arguments]
    process = Process(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    assert process.stdout.read(1)
    return process, psutil.Process(process.pid).children()[0]


@posix_only("POSIX signals")
@pytest.mark.parametrize(("how", "status"), [("interrupt", 130), ("close", 0), ("kill the worker", 3)])
def test_a_reply_that_is_cut_off_ends_cleanly(tiny, how, status):
    process, worker = streaming(tiny())
    with process:
        {"interrupt": lambda: process.send_signal(signal.SIGINT), "close": process.stdout.close}.get(how, worker.kill)()
        if how != "close":
            process.stdout.read()
        errors = process.stderr.read().decode()
    assert (process.returncode, "Traceback" in errors, worker.is_running()) == (status, False, False)
    shown = cli("trace", "show", "--json").json
    assert shown["tokens"] and shown["finish_reason"] == (None if status == 3 else "cancelled")


@posix_only("POSIX signals")
@pytest.mark.parametrize("module", ["tokenglass.engine", "typer", "pydantic"])
def test_ctrl_c_while_it_starts_is_no_traceback(tiny, module):
    """The signal comes inside a class statement, where Python turns an interrupt into another error."""
    code = f"""if True:
        import signal, sys
        class Slot:
            def __set_name__(self, *_): signal.raise_signal(signal.SIGINT)
        class Finder:
            def find_spec(self, name, *_):
                if name.startswith({module!r}): type("Made", (), {{"slot": Slot()}})
        sys.meta_path.insert(0, Finder())
        from tokenglass.cli.main import main
        main()"""
    result = subprocess.run([sys.executable, "-Pc", code, "run", "-m", tiny(), "-n", "400", "hi"], capture_output=True)
    assert (result.returncode, result.stderr) == (130, b"")


@posix_only("a POSIX shell")
@pytest.mark.parametrize(
    ("line", "status", "said"),
    [
        ("run -m {} <&-", 2, "cannot read stdin"),
        ("scan - <&-", 2, "cannot read stdin"),
        ("embed -m {} <&-", 2, "cannot read stdin"),
        ("-m {} <&-", 2, "needs a terminal"),
        ("run -m {} -n 2 hi >&-", 2, "stdout is closed"),
        ("models >&-", 2, "stdout is closed"),
        ("run -m {} -n 2 hi --json <&- 2>&-", 0, ""),
    ],
)
def test_a_closed_stream_is_one_line(tiny, line, status, said):
    result = subprocess.run(f"{TOKENGLASS} {line.format(tiny())}", shell=True, capture_output=True, text=True)
    assert (result.returncode, said in result.stderr, result.stderr.count("\n")) == (status, True, int(bool(status)))


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="no /dev/full")
def test_a_full_disk_on_stdout_is_one_line(tiny):
    with open("/dev/full", "w") as full:
        command = [TOKENGLASS, "run", "-m", tiny(), "-n", "3", "hi", "--json"]
        result = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (result.returncode, result.stderr.count("\n"), "No space left" in result.stderr) == (2, 1, True)


def test_it_runs_from_a_folder_with_packages_of_the_same_names(tiny, tmp_path):
    for name in ("engine", "configs", "tokenglass", "numpy"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").write_text("raise SystemExit('the wrong package')")
    assert cli("run", "-m", tiny(), "-n", 2, "hi", cwd=tmp_path).returncode == 0


def test_tokenize_keeps_its_input_exactly_and_compares(starter, shared_data):
    spm = cli("tokenize", "-m", shared_data / "vocab" / "llama-spm.gguf", "--json", stdin=" Hello\r\n埼").json
    assert (spm["ids"][:2], spm["text"]) == ([29871, 15043], " Hello\r\n埼")
    both = cli("tokenize", "-m", starter, "--tokenizer", tokenizer_json(STARTER), "--json", "埼玉県<|im_end|>").json
    assert (both["ids"][:8], both["disagreements"], 2 in both["ids"]) == (
        [t for group in SPLIT for t in group],
        [],
        False,
    )
    other = cli("tokenize", "-m", shared_data / "vocab" / "gpt-2.gguf", "--tokenizer", tokenizer_json(STARTER), "a 12")
    assert 'At token 1, " 12"' in other.stdout


def test_scan_names_the_cut_character_and_prints_the_right_text(starter):
    for vocabulary in (("-m", starter), ("--tokenizer", tokenizer_json(STARTER))):
        result = cli("scan", "-", *vocabulary, "--json", stdin=json.dumps(SPLIT))
        assert (result.returncode, result.json["text"]) == (1, "埼玉県")
        assert [(f["kind"], f["start"], f["end"]) for f in result.json["findings"]] == [
            ("replacement_char", 0, 1),
            ("replacement_char", 2, 3),
        ]
    assert cli("scan", "-", "-m", starter, stdin="176 249 137\n40072 227\n").returncode == 0
    assert "outside the vocabulary" in cli("scan", "-", "-m", starter, stdin="[99999]").stderr


def test_scan_recovers_leaked_markers_and_passes_healthy_text(tmp_path):
    path = tmp_path / "reply.txt"
    path.write_text("TheĠlatestĠnewsĊĊIn\x1b[2J", encoding="utf-8")
    result = cli("scan", path)
    assert (result.returncode, "The latest news\n\nIn␛[2J" in result.stdout) == (1, True)
    response = json.dumps({"choices": [{"message": {"content": "TheĠlatestĠnews"}}]})
    assert cli("scan", "-", "--json", stdin=response).json["recovered"] == "The latest news"
    assert cli("scan", "-", "--json", stdin="All is well.").json == {"findings": []}


@given(st.lists(st.lists(st.integers(0, 10**6), min_size=1), min_size=2), st.text("[], 1-\n", max_size=20))
def test_groups_of_ids_parse_in_each_form_and_junk_is_refused(groups, junk):
    forms = json.dumps(groups), "\n".join(map(json.dumps, groups)), "\n\n".join(" ".join(map(str, g)) for g in groups)
    assert [parse_groups(form) for form in forms] == [groups] * 3
    with suppress(InputError):
        assert isinstance(parse_groups(junk) or [], list)


def test_inspect_estimates_what_is_then_allocated(starter, engine):
    found = cli("inspect", "-m", starter, "-c", 1024, "--json").json
    assert (found["architecture"], found["quantisation"], found["special_tokens"]["eos"]["piece"]) == (
        "llama",
        "Q8_0",
        "<|im_end|>",
    )
    assert found["memory"]["total"] == pytest.approx(sum(each.total for each in engine.load().memory), rel=0.1)
    assert "<|im_start|>" in found["template"]


def test_metadata_cannot_drive_the_terminal(tiny, tmp_path):
    path = damage.copy(tiny(template="\x1b]0;owned\x07\x9b"), tmp_path)
    damage.overwrite(path, damage.value_at(path, "general.name") + 8, "4s", b"\x1b[2J")
    for arguments in (
        ("inspect",),
        ("inspect", "--json"),
        ("doctor", "--only", "template"),
        ("bench", "-p", 4, "-r", 1, "-o", "csv"),
    ):
        result = cli(*arguments, "-m", path)
        assert result.stdout
        assert not {"\x1b", "\x07", "\x9b"} & set(result.stdout + result.stderr)


def test_every_command_builds_and_help_imports_nothing_heavy():
    assert len(build(*COMMANDS).registered_commands) + len(build(*COMMANDS).registered_groups) == len(COMMANDS)
    code = "import sys; from tokenglass.cli.commands import build; build(); print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-Pc", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"textual", "numpy", "pydantic", "llama_cpp"} & set(imported)


def test_every_flag_that_a_message_names_exists():
    accepted = set(re.findall(r"--[a-z-]+", (ROOT / "docs" / "reference.md").read_text(encoding="utf-8")))
    accepted |= {f"--no-{flag[2:]}" for flag in accepted} | {
        "--help",
        "--help-all",
        "--version",
        "--install-completion",
        "--show-completion",
    }
    accepted |= {
        "--jinja",
        "--reasoning-format",
        "--local-dir",
        "--force-reinstall",
        "--no-cache-dir",
    }  # of other programs
    accepted |= {"--retry", "--retry-delay", "--retry-connrefused", "--api-key", "--header"}
    accepted |= {"--chat-template", "--samplers", "--no-cache-prompt"}  # llama-server's
    foreign = "builds.py", "upstream.py", "llama_flags.py", "vllm.py", "command_line.py"  # with other programs' flags
    sources = [path for top in ("cli", "tui", "diagnostics", "engine") for path in (ROOT / top).rglob("*.py")]
    texts = [path.read_text(encoding="utf-8") for path in sources if path.name not in foreign]
    assert {
        flag for text in texts for flag in re.findall(r"(?<=[ \"])--[a-z][a-z-]+(?![a-z{-])", text)
    } - accepted == set()


def test_the_reference_page_is_up_to_date():
    made = subprocess.run([sys.executable, ROOT / "scripts" / "reference.py"], capture_output=True, check=True).stdout
    assert made.decode() == (ROOT / "docs" / "reference.md").read_text(encoding="utf-8"), "run `make docs`"


@pytest.mark.parametrize("command", ["run -n 2 hi", "inspect", "bench -p 4 -n 0 -r 1"])
@posix_only("/dev/stdin")
def test_a_config_that_can_be_read_only_once_is_both_used_and_noted(tiny, command):
    done = cli(*command.split(), "--config", "/dev/stdin", stdin=f"model = '{tiny()}'\ntimeout = 5\n")
    assert done.returncode == 0 and "no effect here: timeout" in done.stderr


def test_models_lists_the_files_in_a_folder_that_a_flag_names(tiny):
    def listed(*flags):
        return [model["path"] for model in cli("models", "--json", *flags).json["installed"]]

    assert tiny() in listed("--model-folder", Path(tiny()).parent)
    assert tiny() not in listed()
