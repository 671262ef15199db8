"""What a release wrote opens whole. Each folder holds one's files, and in printed.json what it printed for them."""

import json
import shutil
import sqlite3
import zlib
from contextlib import closing
from pathlib import Path

import pytest

from support import cli
from tokenglass.diagnostics import traces
from tokenglass.diagnostics.bench import baseline
from tokenglass.diagnostics.recorder import record
from tokenglass.diagnostics.recording import Recording
from tokenglass.engine import Settings
from tokenglass.engine.conversations.store import Store

FILES = Path(__file__).parent / "ffa3101"
LATER = Path(__file__).parent / "f9de267"
PRINTED = [
    pytest.param(folder, line, printed, id=f"{folder.name} {line}")
    for folder in (FILES, LATER)
    for line, printed in json.loads((folder / "printed.json").read_text(encoding="utf-8")).items()
]


def lines(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def within(old, new):
    """`new` without the keys that were added since `old`."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: within(old[key], value) for key, value in new.items() if key in old}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return list(map(within, old, new))
    return new


@pytest.fixture
def database(home):
    return shutil.copy(FILES / "conversations.db", home)


@pytest.mark.parametrize(("folder", "line", "printed"), PRINTED)
def test_a_command_prints_what_it_printed(folder, line, printed, home):
    shutil.copy(folder / "conversations.db", home)
    assert within(printed, cli(*line.split(), cwd=folder).json) == printed


def test_an_image_reasoning_a_call_and_its_result_open(home):
    shutil.copy(LATER / "conversations.db", home)
    conversation = Store().load()
    question, call, result, answer = conversation.path
    assert question.images[0].pixels().getpixel((0, 0)) == (255, 0, 0)
    assert call.parts[0].text == "The sign says Köln."
    assert (call.calls[0].id, call.calls[0].values) == ("c1", {"city": "Köln"})
    assert (result.parts[0].id, result.content, answer.content) == ("c1", "Rain, 9 °C", "It rains in Köln.")
    resumed = conversation.resumed(Settings())
    assert (resumed.temperature, "get_weather" in resumed.tools) == (0.2, True)


def test_a_tapped_trace_keeps_its_request_its_image_and_its_verdict():
    stored = {line["type"]: line for line in lines(LATER / "tapped.jsonl")}
    recording = traces.load(LATER / "tapped.jsonl")
    assert recording.prompt.exchange.body == stored["prompt"]["exchange"]["body"]
    assert recording.request.images[0].pixels().size == (24, 16)
    assert {"type": "verdict", **recording.verdict} == stored["verdict"]
    assert stored["verdict"]["summary"] in cli("trace", "export", LATER / "tapped.jsonl").stdout


def test_every_branch_detail_and_token_opens(database):
    with closing(sqlite3.connect(database)) as db:
        messages = db.execute("SELECT id, parent, role, content, details FROM messages").fetchall()
        tokens = {key: json.loads(zlib.decompress(events)) for key, events in db.execute("SELECT * FROM tokens")}
    store = Store()
    entries = {key: entry for each in store.search() for key, entry in store.load(each.id).entries.items()}
    assert (len(entries), len(tokens), store.last_model()) == (7, 3, "/scrubbed/starter.gguf")
    for key, *fields, details in messages:
        entry = entries[key]
        stored = tokens.get(key, [])
        assert [entry.parent, entry.role, entry.content, entry.details] == [*fields, json.loads(details)]
        assert within(stored, json.loads(json.dumps(store.tokens(entry), default=vars))) == stored
    assert "<summary>Reasoning</summary>\n\nhm\n\n</details>\n\nA branch." in store.load().as_markdown()


@pytest.mark.parametrize("name", ["chat", "cancelled", "endpoint"])
def test_a_trace_written_again_has_every_key_and_value(name):
    old = traces.load(FILES / f"{name}.jsonl")

    class Again:
        def generate(self, request):
            yield from (old.loaded, old.prompt, *old.batches, *old.tokens, old.done)

    before, after = (
        sorted((line for line in lines(path) if line["type"] not in ("log", "notice")), key=lambda line: line["type"])
        for path in (old.trace, record(Again(), Recording(request=old.request)).trace)
    )
    after[-1]["created"] = before[-1]["created"]
    assert within(before, after) == before


def test_an_old_trace_replays(starter):
    found = cli("trace", "replay", FILES / "chat.jsonl", "-m", starter, "--json").json
    assert (found["recorded"], len(found["replayed"])) == (traces.load(FILES / "chat.jsonl").ids, 3)
    assert found["identical"] or "the build" in found["changed"]


def test_benchmark_rows_are_a_baseline_and_keep_their_keys(tiny):
    old = lines(FILES / "bench.jsonl")
    assert [row.samples_ts for row in baseline.load(FILES / "bench.jsonl")] == [row["samples_ts"] for row in old]
    new = cli("bench", "-m", tiny(), "-t", 1, "-p", 8, "-n", 4, "-r", 2, "--baseline", FILES / "bench.jsonl", "--json")
    for before, after in zip(old, new.json, strict=True):
        assert after["baseline"]["avg_ts"] == before["avg_ts"]
        assert before.keys() <= after.keys()
        assert all(value.keys() <= after[key].keys() for key, value in before.items() if key in ("settings", "samples"))


@pytest.mark.parametrize(
    ("message", "status"),
    [("the server answered 400: too many", 400), ("the server reported an error: the server answered 404", None)],
)
def test_a_failure_that_was_stored_without_its_status_has_it(tmp_path, message, status):
    opening = [line for line in lines(LATER / "tapped.jsonl") if line["type"] not in ("token", "call", "done")]
    failed = {"type": "failed", "message": message, "kind": "other"}
    trace = tmp_path / "failed.jsonl"
    trace.write_text("".join(json.dumps(line) + "\n" for line in [*opening, failed]))
    assert traces.load(trace).status == status
