"""`tune`. Where a test needs a certain winner it scripts the timings, and the comparison of outputs stays real."""

import shlex

import pytest

from support import cli, needs_openmp, rpc
from support.server import llama_server
from tokenglass.configs import InputError, shell
from tokenglass.diagnostics.bench.tuner import flags, knobs, search
from tokenglass.diagnostics.bench.tuner.handles import jobs
from tokenglass.diagnostics.bench.tuner.search import Search
from tokenglass.diagnostics.bench.tuner.turn import Turn, TurnTimer
from tokenglass.engine import Engine, Settings
from tokenglass.engine.native import hardware
from tokenglass.engine.system.load import Load
from tokenglass.engine.system.machine import allowed_cpus

TURN = Turn(depth=0, prompt_tokens=256, reply_tokens=128)


@pytest.fixture
def tune(monkeypatch):
    """Tunes with each timing's ms given by `cost(settings)`."""
    monkeypatch.setattr(search, "_LOAD_SECONDS", 0)
    monkeypatch.setattr(knobs, "thread_counts", lambda: [1])

    def run(model, cost, budget=120, turn=TURN, **values):
        def pace(_timer, settings, _phases):
            ms = cost(settings)
            return {"prefill": ms, "decode": ms}

        monkeypatch.setattr(TurnTimer, "pace", pace)
        with Engine(model=str(model), threads=1, **values) as engine:
            run.search = Search(engine, engine.settings, turn, budget)
            return run.search.run()

    return run


def outcomes(result):
    return {attempt.flags: attempt.outcome for attempt in result.trials}


@needs_openmp
def test_a_bad_start_is_mended_saved_and_used(tiny):
    result = cli("tune", "-m", tiny(), "-t", 24, "-ub", 1, "-p", 128, "--budget", 30, "--save", "--json").json
    assert result["settings"]["threads"] < 24
    assert result["settings"]["ubatch"] >= 128
    assert result["gain"] == result["confirmation"]["ratio"] > 2

    reply = cli("run", "-m", tiny(), "-n", 1, "--json", "hi").json
    assert reply["settings"]["ubatch"] == {"value": result["settings"]["ubatch"], "origin": "saved for this model"}
    assert cli("run", "-m", tiny(), "-n", 1, *shlex.split(result["flags"]), "hi").returncode == 0
    with llama_server(tiny(), *shlex.split(result["server_flags"])) as url:
        assert url


def test_a_start_that_nothing_beats_stays(tune, tiny):
    result = tune(tiny(), lambda _: 1)
    assert (result.gain, result.confirmation, result.settings["ubatch"]) == (1, None, 512)
    assert set(outcomes(result).values()) == {"no faster"}


def test_a_cache_type_wins_only_while_it_agrees_with_the_reference(tune, starter):
    costs = {"f16": 4, "q8_0": 2, "q4_0": 1}
    result = tune(starter, lambda settings: costs[settings.cache_type_k], turn=Turn(0, 64, 128))
    assert outcomes(result)["-ctk q4_0 -ctv q4_0"] == "other output"
    assert (result.settings["cache_type_k"], result.gain) == ("q8_0", 2)
    assert result.agreement["mean_kl"] < 0.01


@pytest.mark.parametrize(("fault", "ubatch"), [("", 512), ("layer=1 batch_over=200", 128)])
def test_a_micro_batch_that_computes_wrongly_does_not_win(tune, tiny, plant, fault, ubatch):
    plant(fault)
    result = tune(tiny(), lambda settings: 1 + 200 / settings.ubatch, ubatch=8)
    assert result.settings["ubatch"] == ubatch


def test_a_lossy_cache_that_the_user_chose_may_stay(tune, starter):
    result = tune(
        starter,
        lambda settings: 1 + 9 / settings.ubatch,
        turn=Turn(0, 64, 8),
        ubatch=8,
        cache_type_k="q4_0",
        cache_type_v="q4_0",
    )
    assert (result.settings["ubatch"], result.settings["cache_type_k"]) == (512, "q4_0")


def test_a_candidate_that_crashes_costs_only_itself(tune, tiny, plant):
    plant("layer=1 abort flash")
    result = tune(
        tiny(), lambda s: (1 + 200 / s.ubatch) * (2 if s.flash_attn == "off" else 1), ubatch=8, flash_attn="off"
    )
    assert outcomes(result)["-fa auto"] == "failed"
    assert (result.settings["ubatch"], result.settings["flash_attn"]) == (512, "off")


def test_a_lucky_winner_that_is_not_confirmed_is_given_up(tune, tiny):
    luck = iter([0.5])
    result = tune(tiny(), lambda settings: next(luck, 1) if settings.flash_attn == "off" else 1)
    assert outcomes(result)["-fa off"] == "not confirmed"
    assert (result.gain, result.settings["flash_attn"], result.agreement) == (1, "auto", None)
    assert any("within the noise" in note for note in result.notes)


def test_what_the_budget_leaves_no_time_for_is_listed(tune, tiny):
    result = tune(tiny(), lambda _: 1, budget=1e-6, ubatch=1)
    assert not result.trials
    assert "-fa off" in result.not_tried
    assert "ubatch" not in tune.search.worth_saving()


@pytest.mark.parametrize(("load", "is_saved"), [(0, True), (len(allowed_cpus()), False)])
def test_threads_that_suit_a_busy_machine_are_not_saved(tune, tiny, monkeypatch, load, is_saved):
    monkeypatch.setattr(search, "measure_load", lambda _: Load(load, None))
    monkeypatch.setattr(flags, "usable_cores", lambda: 8)
    tune(tiny(), lambda settings: 1 + 200 / settings.ubatch, ubatch=8)
    saved = tune.search.worth_saving()
    assert (saved["ubatch"], "threads" in saved) == (512, is_saved)


def test_a_winner_that_unsets_a_value_has_a_flag_for_that(tune, tiny):
    result = tune(tiny(), lambda settings: settings.threads_batch or 1, threads_batch=2)
    assert "-tb auto" in result.flags and "-tb" not in result.server_flags


def test_a_turn_that_the_context_cannot_hold_is_refused(tune, tiny):
    with pytest.raises(InputError, match="need a context of"):
        tune(tiny(), lambda _: 1, context=256)


@pytest.mark.skipif("RPC" not in hardware.backends(), reason="this build of llama.cpp has no RPC backend")
def test_layers_and_experts_are_placed_on_a_real_device(tune, tiny):
    def cost(settings):
        return 1 if settings.n_cpu_moe else 4 if settings.gpu_layers == 1 else 2

    with rpc.server() as (endpoint, _):
        result = tune(tiny(experts=True), cost, rpc=endpoint, gpu_layers=1)
        with Engine(model=tiny(), threads=1, rpc=endpoint) as engine:
            room = engine.call(jobs.room, engine.settings)
    assert "-ngl 5 -ncmoe 4" in result.flags
    assert (room.fitting_layers, room.fewest_cpu_moe) == (5, None)


def test_flags_are_spelt_for_both_programs():
    start = Settings(threads=1, batch=512, ubatch=512, cpu_moe=True, model_draft="a b.gguf")
    values = flags.worth_giving(start.changed(batch=1024, ubatch=1024, draft="off", cpu_moe=False), start)
    values.pop("threads", None)
    assert flags.spelt(values) == f"-b 1024 -ub 1024 --no-cpu-moe --draft off -md {shell.quote('a b.gguf')}"
    assert flags.for_server(values) == f"-ub 1024 -md {shell.quote('a b.gguf')} --spec-type draft-simple"
