"""A handle must name the module that mypy checked it against, and must not import it."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
HANDLES = [path for folder in ("engine", "diagnostics") for path in sorted((ROOT / folder).rglob("handles.py"))]


def module_name(path):
    return ".".join(("tokenglass", *path.relative_to(ROOT).with_suffix("").parts))


@pytest.mark.parametrize("path", HANDLES, ids=module_name)
def test_a_handle_names_the_module_that_is_type_checked(path):
    (branches,) = (node for node in ast.parse(path.read_text(encoding="utf-8")).body if isinstance(node, ast.If))
    checked = {alias.name: f"{line.module}.{alias.name}" for line in branches.body for alias in line.names}
    running = {line.targets[0].id: line.value.args[0].value for line in branches.orelse}
    assert running == checked


def test_handles_import_neither_llama_cpp_nor_the_lab():
    code = f"import sys, {', '.join(map(module_name, HANDLES))}; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"tokenglass.engine.worker.lab", "llama_cpp"} & set(imported)
