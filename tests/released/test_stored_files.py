"""What the release wrote opens whole. `ffa3101/` holds its files, and in printed.json what it printed for them."""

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
from tokenglass.engine.conversation_store import Store

FILES = Path(__file__).parent / "ffa3101"
PRINTED = json.loads((FILES / "printed.json").read_text())


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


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


@pytest.mark.parametrize("line", PRINTED)
def test_a_command_prints_what_it_printed(line, database):
    assert within(PRINTED[line], cli(*line.split(), cwd=FILES).json) == PRINTED[line]


def test_every_branch_detail_and_token_opens(database):
    with closing(sqlite3.connect(database)) as db:
        messages = db.execute("SELECT id, parent, role, content, details FROM messages").fetchall()
        tokens = {key: json.loads(zlib.decompress(events)) for key, events in db.execute("SELECT * FROM tokens")}
    store = Store()
    entries = {key: entry for each in store.search() for key, entry in store.load(each.id).entries.items()}
    assert (len(entries), len(tokens), store.last_model()) == (7, 3, "/scrubbed/starter.gguf")
    for key, *fields, details in messages:
        entry, stored = entries[key], tokens.get(key, [])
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
