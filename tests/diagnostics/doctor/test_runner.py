"""A bug in Tokenglass is never a verdict."""

import pytest

from support import cli
from support.server import DONE, chunk, scripted, stream
from tokenglass.diagnostics.doctor.endpoint.checks import FUNCTIONS
from tokenglass.diagnostics.doctor.runner import examine
from tokenglass.engine import Settings, connect

BUG = """import importlib, sys
if "tokenglass.engine.worker" in sys.orig_argv:
    setattr(importlib.import_module("tokenglass.{}"), "{}", None)
"""


@pytest.fixture
def bug(tmp_path, monkeypatch):
    """Breaks a function of Tokenglass in every worker that starts from now on."""

    def plant(name):
        (tmp_path / "sitecustomize.py").write_text(BUG.format(*name.rsplit(".", 1)))
        monkeypatch.setenv("PYTHONPATH", str(tmp_path))

    return plant


def test_a_check_that_meets_one_is_skipped_and_the_status_is_3(tiny, bug):
    bug("diagnostics.compare.forcing.kl_terms")
    result = cli("doctor", "-m", tiny(), "-t", 1, "--only", "state.edit,sampler.seed", "--json")
    broken, sound = result.json["checks"]
    assert (result.returncode, broken["status"], sound["status"]) == (3, "skip", "pass")
    assert "Tokenglass itself failed" in broken["summary"] and "state.edit could not finish" in result.stderr


def test_what_depends_on_such_a_check_is_skipped_too(tiny, bug):
    bug("engine.worker.lab.Model")
    checks = cli("doctor", "-m", tiny(), "--only", "state.edit", "--json").json["checks"]
    assert [(each["id"], each["status"]) for each in checks] == [("file.loads", "skip"), ("state.edit", "skip")]


def test_an_endpoint_is_not_failed_for_one(monkeypatch):
    monkeypatch.setitem(FUNCTIONS, "sampler.seed", lambda client: 1 / 0)
    with scripted(stream("a")) as server:
        settings = Settings(url=server.url)
        with connect(settings) as endpoint:
            (result,) = examine(endpoint, settings, ["sampler.seed"])
    assert (result.status, result.could_not_finish) == ("skip", True)


@pytest.mark.parametrize(
    ("fault", "function"),
    [("layer=1 flash", "diagnostics.compare.trials.trial"), ("", "diagnostics.doctor.local.file.Result")],
    ids=["in a trial", "in a check of the file"],
)
def test_why_gives_no_verdict_when_it_meets_one(tiny, plant, bug, fault, function):
    plant(fault)
    cli("run", "-m", tiny(), "-t", 1, "-n", 4, "--ignore-eos", "hi")
    bug(function)
    result = cli("why")
    assert (result.returncode, result.stdout, "Tokenglass itself failed" in result.stderr) == (3, "", True)


def test_why_gives_no_verdict_on_a_reply_that_one_ended(tiny, bug, monkeypatch):
    bug("engine.worker.generation.NgramDrafter")
    assert cli("run", "-m", tiny(), "-t", 1, "hi").returncode == 3
    monkeypatch.delenv("PYTHONPATH")
    result = cli("why")
    assert (result.returncode, result.stdout, "Tokenglass itself failed" in result.stderr) == (2, "", True)


def test_checking_nothing_is_never_a_pass(starter):
    with scripted([chunk(finish="length"), DONE]) as server:
        none = cli("doctor", "--url", server.url, "--only", "weights")
        empty = cli("doctor", "--url", server.url, "--only", "backend", "--quick", "--reference", starter, "--json")
    assert (none.returncode, "no check or group 'weights'" in none.stderr) == (2, True)
    assert (empty.json["checks"][0]["status"], "note:" in empty.stderr) == ("skip", False)
