"""Few machines have AMX, so the CPU's other way of repacking weights stands in for it."""

import sys

import pytest

from support import posix_only
from tokenglass.configs import paths
from tokenglass.engine.native import amx, buffer_trial

STAND_IN = "CPU_REPACK"


@pytest.fixture(autouse=True)
def stand_in(monkeypatch):
    offered = amx.extra_buffer_types()
    if STAND_IN not in offered:
        pytest.skip("this CPU repacks nothing")
    monkeypatch.setattr(amx, "BUFFER_TYPE", STAND_IN)
    monkeypatch.delenv(amx.VARIABLE, raising=False)
    yield
    for index, pointer in enumerate(offered.values()):
        amx._buffer_type_array()[index] = pointer


def trial_runs(monkeypatch, code):
    monkeypatch.setattr(amx, "_TRIAL", [sys.executable, "-c", code])


def remembered():
    return [file.read_text() for file in paths.checks_dir().glob("amx-*")]


def test_a_sound_build_keeps_it_and_is_tried_only_once(monkeypatch):
    assert not amx.withdraw_unless_sound()
    assert remembered() == ["sound"]
    trial_runs(monkeypatch, "import os; os.abort()")
    assert not amx.withdraw_unless_sound()
    assert STAND_IN in amx.extra_buffer_types()

    monkeypatch.setattr(amx, "cpu_name", lambda: "another")
    assert amx.withdraw_unless_sound()


@pytest.mark.parametrize(
    ("code", "kept"),
    [
        ("import signal; signal.raise_signal(signal.SIGILL)", ["unsound"]),
        (f"raise SystemExit({amx.WRONG_RESULT})", ["unsound"]),
        ("import signal; signal.raise_signal(signal.SIGTERM)", []),
    ],
)
@posix_only("POSIX signals")
def test_a_trial_that_does_not_pass_withdraws_it(monkeypatch, code, kept):
    trial_runs(monkeypatch, code)
    assert amx.withdraw_unless_sound()
    assert STAND_IN not in amx.extra_buffer_types(), "ggml no longer hands out its own list of buffer types"
    assert remembered() == kept


@pytest.mark.parametrize(("value", "withdrawn"), [("0", True), ("1", False)])
def test_the_variable_decides_without_a_trial(monkeypatch, value, withdrawn):
    monkeypatch.setenv(amx.VARIABLE, value)
    assert amx.withdraw_unless_sound() is withdrawn
    assert not remembered()


def test_a_wrong_product_fails_the_trial(monkeypatch):
    buffer_type = amx.extra_buffer_types()[STAND_IN]
    product = buffer_trial.product

    def last_row_lost(kind, type_name, batch):
        result = product(kind, type_name, batch)
        if kind == buffer_type and result is not None and batch > 64:
            result[-1] = 0
        return result

    monkeypatch.setattr(buffer_trial, "product", last_row_lost)
    assert not buffer_trial.agrees_with_plain_memory(buffer_type)
