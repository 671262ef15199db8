"""Code outside engine/remote asks an API or a server what it can do, and never which one it is."""

import ast
import re
from pathlib import Path

import pytest

from tokenglass.configs.origins import Origin

ROOT = Path(__file__).parents[3]
FOLDERS = ("cli", "tui", "diagnostics", "engine", "configs")
# These read Ollama's store of models on disk, which is not a server: its files, its settings and its checksums.
MODEL_STORES = ("engine/models", "configs/origins.py", "diagnostics/doctor/local/download.py")
# These hold each API to its own specification.
SPECIFICATIONS = ("diagnostics/detectors/protocol", "diagnostics/doctor/endpoint/protocol.py")
EXEMPT = ("engine/remote", *MODEL_STORES, *SPECIFICATIONS)

VENDOR = re.compile(r"ollama|vllm|lm[ _]?studio|llama[-_]?(server|completion)|llamacpp|anthropic|openai", re.IGNORECASE)
# OpenAI's shapes for a message and a tool are also Tokenglass's own: in settings, files, exports and templates.
OWN_SHAPES = {"to_openai", "from_openai", "as_openai", "_openai_tool", "openai_tools"}
# All that the two packages offer the rest of the project, other than their tables.
INTERFACES = {f"tokenglass.engine.remote.{name}" for name in ("apis.api", "apis.embeddings", "servers.server")}
TEXT_SEARCHES = {"startswith", "endswith", "find", "index", "count", "search", "match", "fullmatch", "compile"}


def identifiers(node):
    match node:
        case ast.Name(id=name) | ast.Attribute(attr=name) | ast.arg(arg=name) | ast.alias(name=name):
            return [name]
        case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) | ast.ClassDef(name=name):
            return [name]
    return []


def compared_texts(node):
    """The literal texts that a node compares something with, or searches for."""
    searches = isinstance(node, ast.Call) and getattr(node.func, "attr", None) in TEXT_SEARCHES
    if not searches and not isinstance(node, ast.Compare | ast.MatchValue):
        return []
    constants = (inner.value for inner in ast.walk(node) if isinstance(inner, ast.Constant))
    return [value for value in constants if isinstance(value, str)]


def vendors_named(source):
    """The vendors' names in identifiers, compared texts and imports. Prose may name them."""
    nodes = list(ast.walk(ast.parse(source)))
    allowed = {*OWN_SHAPES, *Origin.__members__}
    named = []
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module:
            if node.module.startswith("tokenglass.engine.models"):
                allowed.update(alias.name for alias in node.names)
            elif re.search(r"remote\.(apis|servers)\.", node.module) and node.module not in INTERFACES:
                named.append(node.module)
    for node in nodes:
        named += [name for name in identifiers(node) if VENDOR.search(name) and name not in allowed]
        named += [text for text in compared_texts(node) if VENDOR.search(text)]
    return named


def test_no_code_outside_names_a_vendor():
    files = [file for folder in FOLDERS for file in (ROOT / folder).rglob("*.py")]
    sources = {file.relative_to(ROOT).as_posix(): file.read_text(encoding="utf-8") for file in files}
    named = {path: vendors_named(source) for path, source in sources.items() if not path.startswith(EXEMPT)}
    assert len(named) > 100
    assert {path: names for path, names in named.items() if names} == {}


@pytest.mark.parametrize(
    "source",
    [
        "if api.ollama: pass",
        "if server is LLAMA_SERVER: pass",
        "build.startswith('Ollama')",
        "'fp_ollama' in line",
        "server.name in ('vLLM', 'LM Studio')",
        "from tokenglass.engine.remote.apis import OPENAI_CHAT",
        "from tokenglass.engine.remote.servers.unknown import UNKNOWN_SERVER",
    ],
)
def test_each_way_of_asking_is_noticed(source):
    assert vendors_named(source)
