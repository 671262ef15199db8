"""Choosing a file, and gating a change."""

import json
import shutil
import subprocess
from xml.etree import ElementTree

import pytest

from support import cli, damage
from support.server import DONE, chunk, scripted, stream
from tokenglass.diagnostics.bench import baseline, formats
from tokenglass.diagnostics.tokens.texts import PROSE


def test_files_are_compared_with_the_reference_as_llama_perplexity_does(tiny, tmp_path):
    text = tmp_path / "text.txt"
    text.write_text(PROSE[:300])
    (tmp_path / "other").mkdir()
    base = shutil.copy(tiny(), tmp_path / "model.gguf")
    worse = shutil.copy(tiny(), tmp_path / "other" / "model.gguf")
    damage.tensor(worse, "blk.2.ffn_up.weight").view("f")[:] *= 0.5
    flags = "-f", text, "-c", 64, "-t", 1
    same, other = rows = cli(
        "bench", "-m", f"{base},{worse}", "--kl-base", base, *flags, "-p", 8, "-n", 0, "-r", 1, "--json"
    ).json
    assert same["kl"] < 1e-4 < 0.01 < other["kl"] < other["kl_p99"] and other["kl_error"] < other["kl"]
    assert (same["same_top_token"], same["kl_tokens"], same["bits_per_weight"] // 1) == (1, 4 * 31, 32)
    assert set(same["memory_bytes"]) == {"weights", "cache", "compute"}
    page = formats.as_markdown(rows).replace("\\\\", "/")  # Markdown escapes Windows's backslash
    assert all(
        word in page for word in ("KL vs tiny llama", "other/model.gguf", "by file size", "- Hardware:", "- Build:")
    )
    if not shutil.which("llama-perplexity"):
        pytest.skip("llama-perplexity is not on PATH")
    command = ["llama-perplexity", *map(str, flags), "-b", "64", "--kl-divergence-base", tmp_path / "base"]
    subprocess.run([*command, "-m", base], capture_output=True, check=True)
    for _ in range(50):  # on a busy machine it often exits with 0 before it has printed its summary
        said = subprocess.run([*command, "-m", worse, "--kl-divergence"], capture_output=True, text=True).stdout
        if "Same top p:" in said:
            break
    theirs = [float(said.partition(label)[2].partition(":")[2].split()[0]) for label in ("Mean    KLD", "Mean PPL(Q) ")]
    assert [other["kl"], other["perplexity"]] == pytest.approx(theirs, rel=0.02)


def test_a_reference_with_another_vocabulary_is_refused(tiny):
    result = cli("bench", "-m", tiny(), "--kl-base", tiny(vocabulary=300), "--chunks", 1, "-p", 8, "-n", 0, "-r", 1)
    assert result.returncode == 2 and "its vocabulary is not that of" in result.stderr


SCENARIO = """[settings]\ntools = '[{"name": "add"}]'
[[turn]]\nprompt = "word"\nexpect = "paris"
[[turn]]\nprompt = "digits"\nexpect_regex = '^\\d{4}$'
[[turn]]\nprompt = "object"\nexpect_schema = { type = "object", required = ["a"] }
[[turn]]\nprompt = "call"\nexpect_call = { name = "add", arguments = { a = 1 } }"""


def call(arguments):
    made = {"index": 0, "id": "1", "function": {"name": "add", "arguments": arguments}}
    return [chunk(tool_calls=[made]), chunk(finish="tool_calls"), DONE]


def test_each_kind_of_expectation_gates_and_a_miss_is_named_with_its_trace(tmp_path):
    path = tmp_path / "s.toml"
    path.write_text(SCENARIO)
    answers = {"word": stream("Paris"), "digits": stream("1789"), "object": stream('{"a": 1}'), "call": call('{"a":1}')}
    with scripted(lambda body: answers[body["messages"][-1]["content"]]) as server:
        command = "bench", "--url", server.url, "--scenario", path, "-r", 1, "--no-warmup"
        good = cli(*command, "--require-expected", "--json")
        assert (good.returncode, good.json[0]["expected"]) == (0, {"met": 4, "total": 4})
        earlier = tmp_path / "base.json"
        earlier.write_text(good.stdout)
        answers |= {"word": stream("<b>Rome\x1b"), "digits": stream("17"), "object": stream("{}"), "call": call("{}")}
        worse = cli(*command, "--baseline", earlier, "--margin", "99%", "--json")
        required = cli(*command, "--require-expected", "-o", "junit")
        assert cli(*command).returncode == 0
    assert (worse.returncode, required.returncode) == (1, 1) and "fell from 4 of 4 to 0 of 4" in worse.stderr
    assert [miss["turn"] for miss in worse.json[0]["missed"]] == [1, 2, 3, 4]
    assert cli("trace", "show", worse.json[0]["missed"][1]["trace"], "--json").json["text"] == "17"
    suite = ElementTree.fromstring(required.stdout)
    assert suite.get("failures") == "1" and "<b>Rome" in suite.find("testcase/failure").text


def row(speeds=(100, 100), ttft=50, prefill=500, memory=200 << 20):
    count = len(speeds)
    found = {"version": 1, "test": "s", "n_prompt": 0, "n_gen": 0, "garbage": False, "other_load": 0}
    found |= {"avg_ts": sum(speeds) / count, "samples_ts": list(speeds), "peak_memory_bytes": memory}
    return found | {"samples": {"prefill": [prefill] * count, "ttft": [ttft] * count}}


@pytest.mark.parametrize(
    ("now", "margin", "said"),
    [
        (row(), None, None),
        (row((90, 92), 55, 460, 210 << 20), None, None),
        (row((75, 75)), None, "speed is 25% lower (margin 15%: steady, but too few samples"),
        (row((75, 75)), 0.3, None),
        (row((94, 94)), 0.05, "margin 5%: given by --margin"),
        (row(ttft=150), None, "first token takes 3.0 times as long"),
        (row(prefill=250), None, "prefill is 50% lower"),
        (row(memory=300 << 20), None, "memory rose from 200.0 MiB to 300.0 MiB"),
    ],
)
def test_what_a_baseline_compares(now, margin, said):
    causes = baseline.judge(now, baseline.BaselineRow(**json.loads(json.dumps(row()))), margin)["causes"]
    assert [said in cause for cause in causes] == ([True] if said else [])


def test_servers_and_the_local_engine_share_a_table(tiny):
    with scripted(stream(*"abcd"), models=("one", "two")) as server:
        urls = "--url", f"{server.url}#one", "--url", f"{server.url}#two", "--url", "local"
        rows = cli("bench", *urls, "-m", tiny(), "-t", 1, "-p", 0, "-n", 4, "-r", 1, "--json").json
    assert [each["model"] for each in rows] == ["one", "two", "tiny llama"]
    assert rows[2]["swept"] == {"url": "local"} and rows[2]["completion_tokens"] == 4
