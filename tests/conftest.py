"""The fixtures that every test may use: a clean home, real and tiny models, and planted faults."""

import functools
import json
import os
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from support import seeing
from support import tiny as generated
from tokenglass.diagnostics.tap import recorder as tap_recorder
from tokenglass.diagnostics.tap.history import History
from tokenglass.diagnostics.why.causes import file_checks
from tokenglass.engine import Engine
from tokenglass.engine.models.convert import upstream
from tokenglass.engine.models.gguf.header import read_header
from tokenglass.engine.models.progress import silent
from tokenglass.engine.models.sources import projectors
from tokenglass.engine.models.sources.locate import resolve
from tokenglass.engine.models.sources.stores import EMBEDDER, STARTER

ROOT = Path(__file__).parents[1]
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"

# Under nohup or `&` these are ignored, and so they would be by every command that a test sends them to.
signal.signal(signal.SIGINT, signal.default_int_handler)
if hasattr(signal, "SIGHUP"):
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # where a test uses more threads, idle ones must not spin
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    """A new TOKENGLASS_HOME for every test."""
    folder = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("TOKENGLASS_HOME", str(folder))
    return folder


@pytest.fixture(autouse=True)
def tap_history(monkeypatch):
    """The tap's recorder has a process to itself, and so one history. In this process, each test gets a new one."""
    monkeypatch.setattr(tap_recorder, "_history", History())


@contextmanager
def lasting_home():
    """Uses the home in build/, which keeps converted models and downloads between runs."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TOKENGLASS_HOME", str(ROOT / "build" / "test-home"))
        yield


def converted(spec):
    """The path of a model's GGUF, which is converted the first time that any run asks for it."""
    with lasting_home():
        return resolve(spec)


@pytest.fixture(scope="session")
def starter():
    return converted(STARTER)


@pytest.fixture(scope="session")
def starter_f16():
    return converted(f"{STARTER}:f16")


@pytest.fixture(scope="session")
def starter_q4():
    return converted(f"{STARTER}:Q4_K_M")


@pytest.fixture(scope="session")
def minilm():
    return converted(EMBEDDER)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Makes a tiny model with random weights, and gives its path. See support/tiny.py."""

    @functools.cache
    def make(architecture="llama", **options):
        path = tmp_path_factory.mktemp("tiny") / "tiny.gguf"
        generated.write(path, architecture, **options)
        return str(path)

    return make


@pytest.fixture(scope="session")
def tiny_eyes(tiny, tmp_path_factory):
    """The settings of a tiny model with a projector of this kind. See support/seeing.py."""

    @functools.cache
    def make(kind="idefics3", architecture=None):
        file = seeing.projector(tmp_path_factory.mktemp("eyes") / "eyes.gguf", kind)
        model = tiny(architecture or seeing.FAMILIES[kind], specials=(*seeing.SPECIALS, "\n"))
        return {"model": model, "mmproj": str(file), "threads": 1}

    return make


@pytest.fixture(scope="session")
def smolvlm(tmp_path_factory):
    """The settings of the real SmolVLM, with its projector cut down to small tiles."""
    model = converted(SMOLVLM)
    with lasting_home():
        projector, _ = projectors.find(SMOLVLM, read_header(model), silent)
    small_projector = seeing.small_eyed(projector, tmp_path_factory.mktemp("eyes") / "small.gguf")
    return {"model": str(model), "mmproj": str(small_projector), "threads": 1}


@pytest.fixture
def plant(monkeypatch):
    """Plants a fault in the graph of every worker that starts from now on. See scripts/faults."""

    def set_fault(fault):
        monkeypatch.setenv("PYTHONPATH", str(ROOT / "scripts" / "faults"))
        monkeypatch.setenv("FAULT", fault)

    return set_fault


@pytest.fixture
def sound_file(monkeypatch):
    """Has `why` take the model's file for sound. A tiny one would fail its checks, and the starter's take time."""
    monkeypatch.setattr(file_checks, "GROUPS", ("file",))
    monkeypatch.setattr(file_checks, "BEHAVIOUR_GROUPS", ())


@pytest.fixture(scope="session")
def shared_data():
    folder = ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("../shared/data is absent")
    return folder


@pytest.fixture(scope="session")
def transformers():
    """What transformers computes in float32. scripts/parity_references.py writes it."""
    return json.loads((ROOT / "tests" / "support" / "transformers.json").read_text())


@pytest.fixture(scope="session")
def threads():
    """The threads that a test may give a model. The tests run in two processes, so each has one core."""
    return 1


@pytest.fixture(scope="session")
def shared_engine(starter, threads):
    with Engine(model=str(starter), threads=threads, context=1024, max_tokens=24) as engine:
        yield engine


@pytest.fixture
def engine(shared_engine):
    """The starter model with an empty cache. The worker is shared, to save loading it."""
    shared_engine.reset()
    return shared_engine


@pytest.fixture(scope="session")
def llama_cpp_models():
    """llama.cpp's folder of real chat templates and vocabularies, from the pinned source distribution."""
    with lasting_home():
        return upstream.checkout(silent) / "models"


@pytest.fixture(scope="session")
def templates(llama_cpp_models):
    """llama.cpp's chat templates by name, without those for speech."""
    files = sorted((llama_cpp_models / "templates").glob("*.jinja"))
    return {file.stem: file.read_text(encoding="utf-8") for file in files if not file.stem.endswith("-tts")}
