"""Each command once, on paths with a drive, spaces and letters that the legacy code page lacks."""

import json
import locale
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import numpy as np
import pytest

from support import TOKENGLASS, Process, cli, seeing
from support.console import OWN_CONSOLE, press_ctrl_c
from support.rpc import free_port
from support.server import serve, stream
from support.user import User
from tokenglass.configs import shell
from tokenglass.engine import Engine, Settings, read_image
from tokenglass.tui.app import Tokenglass
from tokenglass.tui.paths import complete_path, split_paths
from tokenglass.tui.session import Session

TEXT = "埼玉県, café\nand more"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    folder = tmp_path / "Zoë's 模型 (new)"
    folder.mkdir()
    monkeypatch.setenv("TOKENGLASS_HOME", str(folder / "home"))
    assert folder.drive
    return folder


@pytest.fixture
def model(tiny, folder):
    return shutil.copy(tiny(), folder / "小.gguf")


def test_run_sees_an_image_and_why_explains_the_reply(tiny_eyes, folder):
    eyes = tiny_eyes()
    model = shutil.copy(eyes["model"], folder / "小.gguf")
    shutil.copy(eyes["mmproj"], folder / "mmproj-小.gguf")
    picture = seeing.noise(folder / "絵.png")
    reply = cli("run", "-m", model, "-t", 1, "-n", 4, "--image", picture, "--json", stdin=TEXT).json
    assert reply["usage"]["image_tokens"] == 80
    assert bytes(token for token in reply["prompt_ids"] if 0 <= token < 256).count("埼玉県".encode()) == 1
    assert "computation" in cli("why", "--json").json["ruled_out"]


def test_doctor_names_a_planted_fault(model, plant, folder):
    checks = "doctor", "-m", model, "-t", 1, "-c", 256, "--quick", "--only", "length.boundaries"
    assert cli(*checks).returncode == 0
    plant("layer=2 batch_over=40")
    assert cli(*checks, "--report", folder / "報告.md").returncode == 1
    assert "length.boundaries" in (folder / "報告.md").read_text(encoding="utf-8")


def test_an_image_is_read_from_a_file_url(folder):
    assert read_image(seeing.noise(folder / "絵.png").as_uri()).name == "絵.png"


def test_embed_writes_its_vectors(model, folder):
    (folder / "文書.txt").write_bytes(TEXT.encode("utf-8-sig"))
    result = cli("embed", "-m", model, "-t", 1, "--pooling", "mean", folder / "文書.txt", "-o", folder / "出.npy")
    assert result.returncode == 0
    assert np.linalg.norm(np.load(folder / "出.npy")) == pytest.approx(1)


def test_bench_writes_csv_without_blank_lines(model):
    result = cli("bench", "-m", model, "-t", 1, "-p", 16, "-n", 4, "-r", 2, "-o", "csv")
    assert (result.returncode, len(result.stdout.splitlines())) == (0, 3)


def test_a_side_keeps_the_backslashes_of_a_path(model, folder):
    (folder / "plain.jinja").write_text("{{ messages[0].content }}")
    side = f'--template "{folder}\\plain.jinja" --mmproj C:\\models\\eyes.gguf'
    assert shell.split(side)[1::2] == [str(folder / "plain.jinja"), "C:\\models\\eyes.gguf"]
    assert split_paths(f'"{model}" C:\\a.png') == [str(model), "C:\\a.png"]
    assert complete_path(f"{folder}\\pl") == [f"{folder}\\plain.jinja"]


def test_a_printed_command_reaches_its_program_whole():
    words = ["a b", "C:\\models\\", "x&echo", '{"k": 1}', "(1|2)"]
    line = shell.join([sys.executable, "-c", "import sys; print(ascii(sys.argv[1:]))", *words])
    assert subprocess.run(line, shell=True, capture_output=True, text=True).stdout.strip() == ascii(words)


def test_a_pipe_is_utf8_whatever_the_code_page():
    assert locale.getencoding() != "utf-8"
    with serve(lambda path, body: stream(TEXT) if body else {"data": [{"id": "m"}]}) as server:
        assert cli("run", "--url", server.url, stdin=TEXT).stdout == f"{TEXT}\n"
        assert server.requests[-1][1]["messages"][0]["content"] == TEXT
        refused = cli("run", "--url", server.url, stdin="café".encode("cp850"))
    assert (refused.returncode, "not UTF-8" in refused.stderr, "chcp 65001" in refused.stderr) == (2, True, True)


def test_a_file_that_another_program_holds_is_kept_and_named(model, folder):
    report = folder / "report.md"
    report.write_text("earlier")
    with report.open():
        result = cli("doctor", "-m", model, "--only", "file.metadata", "--report", report)
    assert (result.returncode, "open in another program" in result.stderr) == (2, True)
    assert report.read_text() == "earlier"
    assert not list(folder.glob(".writing-*"))


def test_the_tap_records_and_ends_on_ctrl_c(folder):
    port = free_port()
    with serve(lambda path, body: stream(TEXT) if body else {"data": [{"id": "m"}]}) as server:
        command = [TOKENGLASS, "tap", "--url", server.url, "--port", str(port), "--headless", "--json"]
        with Process(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **OWN_CONSOLE) as tap:
            assert str(port) in tap.stderr.readline().decode()
            request = {"model": "m", "stream": True, "messages": [{"role": "user", "content": TEXT}]}
            httpx.post(f"http://127.0.0.1:{port}/v1/chat/completions", json=request)
            summary = json.loads(tap.stdout.readline())
            press_ctrl_c(tap)
            errors = tap.stderr.read().decode()
    assert (tap.returncode, "Traceback" in errors) == (130, False)
    assert (folder / "home" / "traces" / Path(summary["trace"]).name).exists()


async def test_the_chat_answers_and_keeps_the_conversation(model):
    settings = Settings(model=str(model), threads=1, max_tokens=5, ignore_eos=True)
    engine = Engine(settings)
    session = Session(settings, lambda _: engine, None)
    try:
        async with Tokenglass(session, False).run_test(size=(80, 24)) as pilot:
            user = User(pilot, engine)
            user.chat.composer.put("埼玉県")
            await pilot.pause()
            await pilot.press("enter")
            await user.until(lambda: len(user.contents) == 2 and not session.runner.busy)
            await user.sees("埼玉県")
    finally:
        session.close()
    question, answer = cli("conversations", "export", "--json").json
    assert (question["content"], answer["role"]) == ("埼玉県", "assistant")
