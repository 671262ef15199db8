import csv
import io
import json
import random
from contextlib import closing, suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import cli
from tokenglass.diagnostics.bench import baseline, formats, plan, runner, scenario
from tokenglass.diagnostics.bench.measure import Sample
from tokenglass.diagnostics.bench.row import percentiles
from tokenglass.diagnostics.bench.runner import Bench
from tokenglass.diagnostics.recording import Recording
from tokenglass.engine import InputError, Request, Settings
from tokenglass.engine.events import Done, Progress, Prompt, Token


def bench(model, tests, repetitions=1, flags=None, **options):
    configurations = plan.configurations(Settings(model=str(model), threads=1), flags or {})
    with closing(Bench(configurations, tests, **options)) as running:
        with suppress(KeyboardInterrupt):
            running.run(repetitions)
        return [row.data() for row in running.rows]


def test_a_sweep_has_a_row_for_each_test_with_every_sample(tiny):
    arguments = "-p", 48, "-n", 30, "-d", "0,100", "-r", 2, "-t", 1, "-ctk", "f16,q4_0", "--kl"
    rows = json.loads(cli("bench", "-m", tiny(), *arguments, "-o", "json").stdout)
    shapes = [(48, 0, 0), (0, 30, 0), (48, 0, 100), (0, 30, 100)]
    assert [(r["n_prompt"], r["n_gen"], r["n_depth"], r["swept"]["cache_type_k"]) for r in rows] == [
        (*shape, kind) for kind in ("f16", "q4_0") for shape in shapes
    ]
    for row in rows:
        assert row["avg_ts"] == pytest.approx(sum(row["samples_ts"]) / 2)
        assert (row["cached_tokens"], row["drafted"], row["version"]) == (row["n_depth"], 0, 1)
        assert row["kv_used"] == row["n_prompt"] + row["n_gen"] + row["n_depth"]
        assert len(row["samples"]["gaps"]) == (58 if row["n_gen"] else 0)
        assert row["peak_memory_bytes"] > 1e7
        assert (row["kl"] > 1e-3) == (row["swept"]["cache_type_k"] == "q4_0")
    assert len(list(csv.DictReader(io.StringIO(formats.as_csv(rows))))) == 8
    assert formats.as_markdown(rows).startswith("| cache_type_k | test | tokens | t/s |")
    assert len(formats.terminal(rows, 80, 400)) == 2 + 2 * 4  # a chart for each test


def test_percentiles_need_enough_samples():
    assert percentiles([3, 1, 2]) == {"median": 2, "p95": None, "p99": None}
    assert percentiles(list(range(21))) == {"median": 10, "p95": 19, "p99": None}
    assert percentiles(list(range(101)))["p99"] == 99


def test_the_cache_is_cold_unless_asked(tiny):
    tests = [plan.Test(n_prompt=40)]
    rows = [bench(tiny(), tests, 2, warm=warm)[0] for warm in (False, True)]
    assert [(row["cached_tokens"], len(row["samples_ts"])) for row in rows] == [(0, 2), (39, 0)]


def test_a_fast_configuration_that_emits_garbage_is_marked(starter, plant):
    plant("layer=12 batch_over=40")
    good, bad = bench(starter, [plan.Test(n_prompt=48)], flags={"ubatch": "32,64"})
    assert (good["garbage"], good["findings"], bad["garbage"]) == (False, {}, True)


def test_a_crashed_configuration_keeps_the_other_rows(tiny, plant):
    plant("layer=1 flash abort")
    result = cli("bench", "-m", tiny(), "-t", 1, "-p", 8, "-n", 0, "-r", 2, "-fa", "on,off", "--json")
    crashed, finished = result.json
    assert (result.returncode, crashed["avg_ts"], len(finished["samples_ts"])) == (3, None, 2)
    assert "GGML_ASSERT" in crashed["error"]


def test_configurations_take_turns_so_an_interruption_leaves_a_sample_of_each(tiny):
    def interrupt(event):
        if event == Progress("Measuring", 2, 6):
            raise KeyboardInterrupt

    rows = bench(tiny(), [plan.Test(n_gen=4)], 3, {"ubatch": "8,16"}, listener=interrupt)
    assert [len(row["samples_ts"]) for row in rows] == [1, 1]


def test_a_scenario_runs_its_turns_resets_and_expectations(starter, tmp_path):
    text = """[settings]\ntemp = 0\nmax_tokens = 9\nsystem = "Be brief."
    [[turn]]\nprompt = "What is the capital of France?"\nexpect = "paris"
    [[turn]]\nprompt = "Thanks."\nexpect = ["埼玉"]\nsampling = { max_tokens = 2 }
    [[turn]]\nreset = true\nprompt = "{prose:3}"\nsampling = { max_tokens = 1 }"""
    path = tmp_path / "my work.toml"
    path.write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    (row,) = bench(starter, [plan.Test(scenario=scenario.load(str(path)))], warm_up=False)
    assert (row["test"], row["expected"], len(row["samples"]["ttft"])) == ("my work", {"met": 1, "total": 2}, 3)
    assert 20 < row["cached_tokens"] < row["kv_used"]


def test_the_bundled_scenarios_load():
    names = ["code-edit", "long-context", "multilingual", "resets", "short-chat"]
    assert [scenario.load(name).name for name in scenario.bundled()] == names


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "turn: field required"),
        ('[[turn]]\nprompt = "a"\nexpcet = "b"', "turn 1 expcet"),
        ('[[turn]]\nprompt = "a"\nsampling = { threads = 1 }', "not a sampling setting"),
        ('[settings]\ntop_p = 2\n[[turn]]\nprompt = "a"', "top_p"),
    ],
)
def test_a_bad_scenario_names_its_fault(tmp_path, text, message):
    path = tmp_path / "s.toml"
    path.write_text(text)
    with pytest.raises(InputError, match=message):
        scenario.load(str(path))


@given(st.lists(st.integers(1, 99999), min_size=1, unique=True), st.sampled_from(["-1", "²", "x", "", "1 2", "9" * 9]))
def test_token_lists_parse_or_are_refused(counts, junk):
    text = ", ".join(map(str, counts))
    assert [test.n_prompt for test in plan.tests(text, "0", "0", [])] == counts
    with pytest.raises(InputError, match="-p takes numbers"):
        plan.tests(f"{text},{junk}", "0", "0", [])


def test_a_spreadsheet_formula_stays_text():
    assert formats.as_csv([{"model": "=cmd()\x1b", "avg_ts": -1.5}]).splitlines()[1] == "'=cmd()␛,-1.5"


def test_a_baseline_flags_a_real_slowdown_and_not_noise():
    noise = random.Random(0)

    def run(speed, spread):
        """A benchmark's row of five samples, each up to `spread` slower than `speed`."""
        samples = [speed * (1 - spread * noise.random()) for _ in range(5)]
        return {
            "version": 1,
            "test": "",
            "avg_ts": sum(samples) / 5,
            "samples_ts": samples,
            "garbage": False,
            "other_load": 0,
        }

    def flagged(speed, spread):
        return sum(
            bool(baseline.judge(run(speed, spread), baseline.BaselineRow(**run(100, spread)))["regression"])
            for _ in range(200)
        )

    assert (flagged(100, 0.4), flagged(85, 0.02), flagged(50, 0.3)) == (0, 200, 200)
    assert (
        baseline.judge(run(200, 0) | {"garbage": True}, baseline.BaselineRow(**run(100, 0)))["regression"] == "garbage"
    )


@pytest.mark.parametrize(
    ("change", "lasts", "spell", "taken"),
    [(-0.4, 6, 1e9, 6), (-0.4, 99, 0, 3), (-0.9, 99, 1e9, 3), (-0.4, 0, 1e9, 1)],
    ids=["a spell is waited out", "a regression outlasts it", "a collapse is no spell", "a good row is left"],
)
def test_a_slow_row_is_measured_until_a_spell_would_have_passed(tiny, monkeypatch, change, lasts, spell, taken):
    monkeypatch.setattr(runner, "SLOW_SPELL_SECONDS", spell)
    configurations = plan.configurations(Settings(model=str(tiny()), threads=1), {})
    with closing(Bench(configurations, [plan.Test(n_prompt=8)])) as running:
        running.run(1)
        running.remeasure_slow_rows(1, lambda row: change if row.taken < lasts else None)
    assert running.rows[0].taken == taken


def test_the_exit_status_follows_the_baseline(tiny, tmp_path):
    arguments = "bench", "-m", tiny(), "-t", 1, "-p", 16, "-n", 0, "-r", 2
    row = json.loads(cli(*arguments, "-o", "jsonl").stdout)
    path = tmp_path / "base.jsonl"
    for change, status in [({"avg_ts": 1e9}, 1), ({"avg_ts": 1e-3}, 0), ({"test": "pp1"}, 2), ({"version": 2}, 2)]:
        path.write_text(json.dumps(row | change))
        assert cli(*arguments, "--baseline", path).returncode == status


@pytest.mark.parametrize("forced", [False, True])
def test_a_stray_reasoning_marker_is_no_garbage(forced):
    reply = Recording(request=Request([], Settings()))
    sample = Sample()
    for event in (Prompt(1, 1), Token(1, "a", "", "Done.</think>Again.", 1), Done("length", 2)):
        reply.add(event)
    sample.add(reply, forced=forced)
    assert (sample.findings, sample.garbage) == ([] if forced else ["reasoning_leak"], False)
