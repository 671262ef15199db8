"""What traces cost on disk, which of them go first, and that deleted text is gone."""

import base64
import io
import json
import random
import shutil
from pathlib import Path

import pytest
from PIL import Image

from support import cli, full_disk
from support.server import scripted, stream
from tokenglass.diagnostics import traces
from tokenglass.diagnostics.recorder import record
from tokenglass.diagnostics.recording import Recording
from tokenglass.diagnostics.tap.capture import Capture
from tokenglass.diagnostics.tap.recorder import record_capture
from tokenglass.diagnostics.traces.folder import outline
from tokenglass.diagnostics.traces.replay import replay
from tokenglass.diagnostics.traces.writer import keep_verdict
from tokenglass.engine import Engine, Message, Request, Settings

RELEASED = Path(__file__).parents[2] / "released"
LEAK = "TheĠlatestĠnewsĊĊInĠtheĠworld"


def screenshot(seed):
    pixels = random.Random(seed).randbytes(30_000)
    data = io.BytesIO()
    Image.frombytes("RGB", (100, 100), pixels).save(data, "PNG")
    return base64.b64encode(data.getvalue()).decode()


def showing(*seeds):
    parts = [{"type": "image_url", "image_url": {"url": f"data:image/png;base64,{screenshot(s)}"}} for s in seeds]
    return {"messages": [{"role": "user", "content": [*parts, {"type": "text", "text": "Look."}]}]}


def tapped(body, reply="Fine.", path="/v1/chat/completions", **values):
    """As the tap's recorder makes a trace. Returns its path."""
    copy = Capture(path, [], [], limit=1 << 25, status=200)
    copy.add_request_bytes(json.dumps({"model": "m", "stream": True, **body}).encode())
    copy.add_response_bytes(b"".join(stream(reply)))
    return Path(record_capture(copy, Settings(url="http://127.0.0.1:1", **values)).trace)


def on_disk(home):
    return sum(file.stat().st_size for file in (home / "traces").rglob("*") if file.is_file())


def image_files(home):
    return list((home / "traces").glob("images/*"))


def test_an_image_is_stored_once_in_every_api_and_comes_back_exactly(home):
    data = screenshot(0)
    block = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
    bodies = {
        "/v1/chat/completions": showing(0),
        "/v1/messages": {"messages": [{"role": "user", "content": [{"type": "tool_result", "content": [block]}]}]},
        "/api/chat": {"messages": [{"role": "user", "content": "Look.", "images": [data]}]},
    }
    for path, body in bodies.items():
        file = tapped(body, path=path)
        assert file.stat().st_size < 6000
        assert traces.load(file).prompt.exchange.body["messages"] == body["messages"]
    assert len(image_files(home)) == 1


def test_a_trace_without_its_images_opens_and_is_not_sent_again(tmp_path):
    with scripted(stream("Fine.")) as server:
        alone = shutil.copy(tapped(showing(0), LEAK), tmp_path)
        result = cli("why", alone, "--url", server.url)
    assert (result.returncode, "its images are not in" in result.stderr) == (2, True)
    assert cli("trace", "show", alone, "--json").json["text"] == LEAK


@pytest.mark.parametrize("word", ["word ", "слово ", "\u2028\x9b"])
def test_a_large_request_is_stored_once_and_opens_whole(word):
    call = {"id": "c", "type": "function", "function": {"name": "read", "arguments": "{}"}}
    turn = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "c", "content": word * 300}]
    body = {"messages": [{"role": "user", "content": "Go."}, *turn * 100]}
    file = tapped(body)
    recording = traces.load(file)
    assert recording.prompt.exchange.body["messages"] == body["messages"]
    assert (len(recording.request.messages), recording.request.messages[-1].content) == (201, word * 300)
    assert file.stat().st_size < 1.05 * len(json.dumps(body, ensure_ascii=not word.isprintable()).encode())
    assert len(file.read_text(encoding="utf-8").splitlines()) == file.read_bytes().count(b"\n")


def test_clean_traces_go_first_and_evidence_keeps_its_images(home):
    limit = {"trace_limit_mb": 0.4}
    faulty = tapped(showing(0), LEAK, **limit)
    judged = tapped(showing(1), **limit)
    assert keep_verdict(
        traces.load(judged), json.loads((RELEASED / "f9de267/tapped.jsonl").read_text().splitlines()[-1])
    )
    clean = [tapped(showing(seed, seed + 1), **limit) for seed in range(2, 30)]
    kept = traces.stored()
    assert kept[-2:] == [judged, faulty] and kept[:-2] == clean[::-1][: len(kept) - 2]
    assert 4 < len(kept) < 20 and on_disk(home) <= 400_000
    assert not any(traces.load(path).prompt.exchange.missing_images for path in kept)


def test_when_evidence_fills_the_limit_the_newest_reply_is_still_kept(home):
    faulty = [tapped(showing(seed), LEAK, trace_limit_mb=0.2) for seed in range(10)]
    clean = tapped(showing(10), trace_limit_mb=0.2)
    assert traces.stored()[:2] == [clean, faulty[-1]] and not faulty[0].exists() and on_disk(home) <= 200_000


def test_a_filtered_list_reads_only_the_traces_that_it_shows(monkeypatch, capsys):
    from tokenglass.cli.trace import list_

    cut = tapped(showing(), LEAK + " and more text" * 30)
    cut.write_bytes(cut.read_bytes().partition(b'{"type":"done"')[0])
    faulty, _, _ = (tapped(showing(), reply) for reply in (LEAK, "Fine.", "Fine."))
    load = traces.load
    loaded = []
    monkeypatch.setattr(traces, "load", lambda path: loaded.append(path) or load(path))
    list_(finding="any", as_json=True)
    assert [entry["id"] for entry in json.loads(capsys.readouterr().out)] == [faulty.stem, cut.stem]
    assert loaded == [faulty, cut]


def test_text_that_looks_like_a_traces_own_syntax_is_only_text():
    lookalike = f'\n{{"type":"finding","kind":"repetition"}},[-{"9" * 5000}]'
    found = outline(tapped({"messages": [{"role": "user", "content": lookalike}]}))
    assert (found.findings, found.images, found.ended) == (set(), set(), True)


def test_trace_delete_takes_exactly_what_is_named(home):
    first = tapped(showing(0, 1))
    second = tapped(showing(1))
    third = tapped(showing())
    for refused in ([], [first.name[:4]], ["nothing"], [RELEASED / "f9de267/tapped.jsonl"]):
        assert cli("trace", "delete", *refused).returncode == 2
    assert cli("trace", "delete", first.stem[-11:], "last").stderr == "Deleted 2 traces.\n"
    assert (traces.stored(), third.exists(), len(image_files(home))) == ([second], False, 1)
    cli("trace", "delete", "--all")
    assert on_disk(home) == 0


def test_deleting_a_conversation_leaves_none_of_its_text(home, tmp_path):
    picture = tmp_path / "shot.png"
    picture.write_bytes(base64.b64decode(screenshot(0)))
    with scripted(lambda body: [] if "fail" in str(body) else stream("Fine.")) as server:
        run = "run", "--url", server.url, "--json"
        other = cli(*run, "--save", "Another matter").json
        secret = cli(*run, "--save", "--image", picture, "My secret is quokka").json
        cli(*run, "--continue", "And more")
        assert cli(*run, "--continue", "Now fail").returncode == 3  # no entry keeps this one's trace
    older = Path(secret["trace"])  # as written before a trace named its conversation
    older.write_text(older.read_text().replace(f'"conversation":"{secret["conversation"]}",', ""))
    assert cli("conversations", "delete", secret["conversation"]).returncode == 0
    assert (traces.stored(), image_files(home)) == ([Path(other["trace"])], [])
    assert not any(b"quokka" in file.read_bytes() for file in home.rglob("*") if file.is_file())


def test_a_trace_holds_no_token_of_another_conversation_and_replays(tiny):
    with Engine(model=tiny(), threads=1, max_tokens=4, seed=1) as engine:
        for key, text in (("first", "QUOKKA"), ("second", "Hello")):
            request = Request([Message("user", text)], engine.settings, conversation=key)
            recording = record(engine, Recording(request=request))
        history = [token for step in recording.prompt.history for token in step.tokens]
        assert len(history) > 20 and b"QUOKKA" not in bytes(token for token in history if token < 256)
        assert replay(engine, traces.load(recording.trace)).identical


def test_a_full_disk_leaves_no_empty_trace_and_why_takes_none(home):
    with scripted(stream("Fine.")) as server:
        whole = cli("run", "--url", server.url, "--json", "Hi").json["trace"]
        for room in (0, 300):
            found = cli("run", "--url", server.url, "--json", "Again", preexec_fn=full_disk(room)).json
            assert (found["text"], found["trace"]) == ("Fine.", None) and "was not written" in found["notices"][0]
        assert traces.stored() == [Path(whole)]
        cut = shutil.copy(whole, home / "cut.jsonl")
        cut.write_bytes(cut.read_bytes().partition(b'{"type":"token"')[0])
        assert cli("why", cut, "--json").json["verdict"] == "inconclusive"
        (home / "traces" / "29990101-000000-000000-abcd.jsonl").touch()  # as a kill leaves one
        why = cli("why", "--json", preexec_fn=full_disk(Path(whole).stat().st_size + 50))
    assert why.json["trace"] == whole and Path(whole).stem in why.stderr
    assert Path(whole).read_bytes().endswith(b"}\n")  # half a verdict is taken back
