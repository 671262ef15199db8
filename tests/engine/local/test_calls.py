"""Calls across the worker's pipe: whose answer each one gets, cancelling, and the types of errors."""

import os
import pickle
import signal
import threading
import time

import pytest

from support import posix_only
from tokenglass.engine import ContextFull, Crashed, Engine, EngineError, InternalError, Message, Request
from tokenglass.engine.events import Done, Progress, Token
from tokenglass.engine.job import JobModule


def echo(lab, value):
    return value


def buggy(lab):
    return {}["absent"]


def unsendable(lab):
    return lambda: None


def dying(lab, name):
    os.kill(os.getpid(), signal.Signals[name])
    time.sleep(60)


def dying_when_cancelled(lab):
    lab.progress("Started")
    while not lab.cancelled():
        time.sleep(0.01)
    os.abort()


@pytest.fixture
def engine(tiny, monkeypatch, request):
    monkeypatch.setenv("PYTHONPATH", f"{request.path.parent}{os.pathsep}{request.path.parents[2]}")
    with Engine(model=tiny(), threads=1, context=100_000, ignore_eos=True) as opened:
        yield opened


@pytest.mark.parametrize(
    ("job", "kind", "said"),
    [
        (["buggy"], InternalError, r"Tokenglass itself.*KeyError\('absent'\) in buggy \(test_calls.py"),
        (["unsendable"], InternalError, "pickle"),
        pytest.param(["dying", "SIGSEGV"], Crashed, "SIGSEGV", marks=posix_only("POSIX signals")),
        pytest.param(["dying", "SIGKILL"], EngineError, "from outside", marks=posix_only("POSIX signals")),
    ],
)
def test_an_error_keeps_its_type_and_the_next_call_works(engine, job, kind, said):
    with pytest.raises(EngineError, match=said) as caught:
        engine.call(getattr(JobModule("test_calls"), job[0]), *job[1:])
    assert (caught.type, engine.call(JobModule("test_calls").echo, 1)) == (kind, 1)


def test_a_prompt_that_does_not_fit_is_a_full_context(engine):
    with pytest.raises(ContextFull):
        engine.chat("x" * 300, context=256)


def test_ctrl_c_while_an_abandoned_stream_is_read_leaves_no_call_behind(engine, monkeypatch):
    def interrupted(pipe):
        monkeypatch.setattr(pickle, "load", load)
        raise KeyboardInterrupt

    load = pickle.load
    events = engine.stream("hi")
    next(event for event in events if isinstance(event, Token))
    monkeypatch.setattr(pickle, "load", interrupted)
    with pytest.raises(KeyboardInterrupt):
        events.close()
        engine.count("x")
    assert [engine.count("x" * length) for length in (2, 3, 4)] == [2, 3, 4]


def test_an_abandoned_jobs_crash_is_not_the_next_calls(engine):
    def leave(event):
        assert event == Progress("Started")
        raise LookupError

    with pytest.raises(LookupError):
        engine.call(JobModule("test_calls").dying_when_cancelled, listener=leave)
    assert engine.call(JobModule("test_calls").echo, 2) == 2


def test_a_request_can_be_cancelled_before_it_starts_or_while_it_waits_and_no_other_is(engine):
    running, waiting = (Request([Message("user", "hi")], engine.settings) for _ in range(2))
    events = engine.generate(running)
    waited = []
    next(event for event in events if isinstance(event, Token))
    thread = threading.Thread(target=lambda: waited.extend(engine.generate(waiting)))
    thread.start()
    waiting.cancellation.cancel()
    assert len([next(events) for _ in range(2000)]) == 2000
    running.cancellation.cancel()
    assert list(events)[-1].finish_reason == "cancelled"
    thread.join()
    assert waited == [Done("cancelled", 0)]
    engine.cancel()
    assert engine.chat("hi", max_tokens=3).finish_reason == "length"


def test_settings_come_with_each_call(engine, tiny):
    own = engine.settings
    other = engine.settings.changed(model=tiny("mamba"), context=256)
    assert (engine.load(settings=other).architecture, engine.count("xyz", other)) == ("mamba", 3)
    assert (engine.load().architecture, engine.settings) == ("llama", own)
