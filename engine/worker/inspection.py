"""What a model file is, and what it would need. It runs in the worker."""

from typing import Any

from tokenglass.configs import InputError, Settings
from tokenglass.engine.models.gguf.header import Array, Header
from tokenglass.engine.models.sources.naming import known_name
from tokenglass.engine.native import devices as hardware
from tokenglass.engine.worker import offload
from tokenglass.engine.worker.contents import plain
from tokenglass.engine.worker.lab import Lab


def inspect(lab: Lab, settings: Settings) -> dict[str, Any]:
    header, settings = lab.header(settings), lab.advised(settings)
    tokens = header.metadata.get("tokenizer.ggml.tokens", [])
    pieces = tokens.read() if isinstance(tokens, Array) else tokens if isinstance(tokens, list) else []
    special = {
        key.removeprefix("tokenizer.ggml.").removesuffix("_token_id"): {"id": token, "piece": pieces[token]}
        for key, token in header.metadata.items()
        if key.endswith("_token_id") and isinstance(token, int) and 0 <= token < len(pieces)
    }
    template, advice = header.metadata.get("tokenizer.chat_template"), lab.advice(settings)
    return {
        "name": header.name,
        "title": known_name(settings.model or "", header),
        "path": str(header.path),
        **{key: getattr(header, key) for key in ("fingerprint", "architecture", "quantisation", "parameters", "size")},
        "layers": plain(header.get("block_count")),
        "trained_context": plain(header.get("context_length")),
        "vocabulary": len(pieces),
        "special_tokens": special,
        "template": template if isinstance(template, str) else None,
        "advice": {name: {"value": value, "origin": origin} for name, (value, origin) in advice.values.items()},
        "notices": advice.notices,
        **_memory(header, settings),
        "metadata": {key: plain(value) for key, value in header.metadata.items()},
    }


def _memory(header: Header, settings: Settings) -> dict[str, Any]:
    devices = hardware.chosen(settings)
    try:
        plan = offload.estimate(header, devices, offload.wanted_layers(header, devices, settings), settings)
    except InputError as error:
        return {"memory": None, "offload": None, "note": f"No memory estimate: {error}."}
    spans = plan.offload.spans()
    rows = [{**vars(memory), "layers": spans.get(memory.device)} for memory in plan.memory]
    totals = {part: sum(getattr(m, part) for m in plan.memory) for part in ("weights", "cache", "compute", "total")}
    memory = {"estimated": True, "context": plan.context, **totals, "devices": rows}
    return {"memory": memory, "offload": plan.offload, "note": plan.offload.note}
