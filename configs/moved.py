"""Modules that have moved since the release. Importing one by its old name gives what it held."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

_SUBFOLDERS = {  # modules that kept their name, by the subfolder that they went into
    "engine.system": "builds machine watchdog",
    "engine.text": "decoder prefix preview template",
    "engine.worker": "draft generation host inspection jobs offload watch",
    "engine.local": "process",
    "engine.models.gguf": "cursor formats header",
    "engine.models.sources": "converted hub hub_cache locate ollama quants stores",
    "engine.models.convert": "bert llama plan shards vocabulary",
    "diagnostics.compare": "diff divergence forcing layers trials",
    "diagnostics.detectors": "findings responses",
    "diagnostics.doctor.local": "backend checks embedding exam file length quality sampler state template tokenizer",
    "diagnostics.render": "charts markdown",
    "diagnostics.tokens": "texts tokenizer_json",
    "diagnostics.traces": "replay",
}
MOVED = {f"{new.rpartition('.')[0]}.{n}": f"{new}.{n}" for new, names in _SUBFOLDERS.items() for n in names.split()} | {
    "engine.base": "engine.backend engine",
    "engine.conversation_store": "engine.conversations.store",
    "engine.prompting": "engine.text.prompt",
    "engine.reasoning": "engine.text.parser",
    "diagnostics.blackbox": "diagnostics.doctor.endpoint",
    "diagnostics.blackbox.runner": "diagnostics.doctor.endpoint.checks diagnostics.doctor.blackbox",
    "diagnostics.embedding_trace": "diagnostics.traces.embedding",
    "diagnostics.trace_report": "diagnostics.traces.report",
    "diagnostics.why_report": "diagnostics.why.report",
    "tui.token_lines": "tui.lines",
    "tui.resuming": "engine.conversations.resuming",
}


class _Finder:
    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        old = name.removeprefix("tokenglass.")
        new = MOVED.get(old) or old.replace("diagnostics.blackbox.", "diagnostics.doctor.endpoint.")
        return ModuleSpec(name, self, origin=new) if name != old != new else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None: ...

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ and module.__spec__.origin
        homes = [importlib.import_module(f"tokenglass.{name}") for name in module.__spec__.origin.split()]
        vars(module).update({name: value for home in homes for name, value in vars(home).items() if name[0] != "_"})
        if hasattr(homes[0], "__path__"):
            module.__path__ = []  # its modules come through this finder too
        elif not homes[1:]:
            sys.modules[module.__name__] = homes[0]


sys.meta_path.insert(0, _Finder())
