"""What each kind of server accepts beyond OpenAI's fields, and the request body that follows from that."""

import json
from dataclasses import dataclass, field, replace
from typing import Any

from tokenglass.configs import SPECS, InputError, Settings, forms
from tokenglass.engine import structured
from tokenglass.engine.remote import ollama
from tokenglass.engine.request import Message, Request
from tokenglass.engine.text.codec import to_openai
from tokenglass.engine.text.parser import Reasoning

# The settings that OpenAI's API lacks, each with the value at which leaving it out changes nothing.
_EXTENSIONS = {name: SPECS[name].default for name in SPECS if name.startswith(("repeat_", "dry_"))}
_EXTENSIONS |= {"top_k": 0, "min_p": 0.0, "ignore_eos": False, "thinking": "auto", "chat_template_kwargs": None}
_EXTENSIONS |= {name: SPECS[name].default for name in SPECS if name.startswith(("typical", "top_n", "xtc_"))}
_EXTENSIONS |= {"reasoning_budget": -1}
_VARIABLES = ("thinking", "chat_template_kwargs")
_ALWAYS = ("top_k", "min_p", "repeat_penalty")  # sent even when off, because servers have defaults of their own
_LOCAL = ("template", "special", "watch")
_TEMPLATED = ("thinking", "reasoning_", "chat_template_", "tools")
_WHOLE = 1 << 17  # a window for a context whose size is not known; llama-server rejects -1
_NOT_RAW = "Ollama's /v1/completions applies the template: --raw needs its /api/generate, which is not reachable here"
_STANDARD = ("temperature", "top_p", "presence_penalty", "frequency_penalty")


@dataclass(frozen=True)
class Dialect:
    name: str
    fields: dict[str, str]  # each setting's field
    continuation: dict[str, bool] | None = None  # the fields that make it continue an assistant message
    fresh: dict[str, bool] = field(default_factory=dict)  # the fields that bypass its prompt cache
    reasoning: str | None = "reasoning_content"  # the field in which it takes earlier reasoning back


def _fields(*names: str, **renamed: str) -> dict[str, str]:
    return {name: "chat_template_kwargs" if name in _VARIABLES else name for name in names} | renamed


_LLAMA = _fields(*_EXTENSIONS, typical="typical_p", reasoning_budget="thinking_budget_tokens")
LLAMA = Dialect("llama-server", _LLAMA, {}, {"cache_prompt": False})
UNKNOWN = Dialect("this server", LLAMA.fields, None, LLAMA.fresh)
_VLLM = _fields("top_k", "min_p", "ignore_eos", *_VARIABLES, repeat_penalty="repetition_penalty")
OLLAMA = Dialect("Ollama", ollama.FIELDS, reasoning="thinking")
OLLAMA_V1 = Dialect("Ollama", {"thinking": "reasoning_effort"}, reasoning="reasoning")  # behind a gateway for /v1 alone
BY_OWNER = {  # the `owned_by` of /v1/models
    "llamacpp": LLAMA,
    "vllm": Dialect("vLLM", _VLLM, {"continue_final_message": True, "add_generation_prompt": False}, {}, "reasoning"),
    "library": OLLAMA_V1,
    "organization_owner": Dialect("LM Studio", _fields("top_k", "repeat_penalty")),
}


@dataclass
class Call:
    path: str  # after the base, or after the root if it starts with /api/
    required: dict[str, Any]
    optional: dict[str, Any]  # a reply is still worth having without these


def usual_variables(settings: Settings) -> dict[str, Any]:
    """For a template that the server does not show."""
    switch = {} if settings.thinking == "auto" else {"enable_thinking": settings.thinking == "on"}
    return switch | forms.variables(settings.chat_template_kwargs)


def build(
    request: Request,
    dialect: Dialect,
    seed: int,
    logprobs: int,
    stream: bool,
    variables: dict[str, Any] | None = None,
    context: int | None = None,
) -> Call:
    settings, raw = request.settings, request.settings.raw or request.prompt_ids is not None
    structure, scores = _structure(settings, dialect), {"logprobs": True, "top_logprobs": logprobs} if logprobs else {}
    if request.prefix_ids and not request.prefix:
        raise InputError("an endpoint cannot continue a reply from token ids")
    if request.prefix and not raw and dialect.continuation is None:
        raise InputError(f"{dialect.name} has no known way to continue a reply; llama-server and vLLM have")
    if raw and (request.images or dialect is OLLAMA_V1):
        raise InputError("a server takes an image only in a chat, not with --raw" if request.images else _NOT_RAW)
    if dialect is OLLAMA:
        return Call(*ollama.body(request, seed, stream), scores | ollama.thinking(request))
    variables = usual_variables(settings) if variables is None else variables
    required: dict[str, Any] = {"stream": stream, **{name: getattr(settings, name) for name in _STANDARD[:2]}}
    required |= {name: value for name in (*_STANDARD[2:], "stop") if (value := getattr(settings, name))}
    optional: dict[str, Any] = {"seed": seed, **({"stream_options": {"include_usage": True}} if stream else {})}
    for name, key in dialect.fields.items():
        if name not in _VARIABLES and ((value := getattr(settings, name)) != _EXTENSIONS[name] or name in _ALWAYS):
            optional[key] = value
    if "dry_multiplier" in optional:  # llama-server's own window is 64
        optional["dry_penalty_last_n"] = settings.dry_penalty_last_n
    optional |= {key: context or _WHOLE for key, value in optional.items() if key.endswith("_last_n") and value == -1}
    if variables and "chat_template_kwargs" in dialect.fields:
        optional["chat_template_kwargs"] = variables
    if settings.reasoning_effort and not settings.raw:
        optional["reasoning_effort"] = settings.reasoning_effort
    if dialect is OLLAMA_V1 and settings.thinking == "off":
        optional["reasoning_effort"] = "none"
    if biases := forms.biases(*settings.logit_bias):  # OpenAI's range ends at 100, which is as good as a ban
        optional["logit_bias"] = {str(token): max(-100, min(bias, 100)) for token, bias in biases.items()}
    if settings.max_tokens >= 0:
        required["max_tokens"] = settings.max_tokens
    required |= structure

    if raw:
        text = "".join(message.content for message in request.with_system()) + request.prefix
        required["prompt"] = request.prompt_ids or text
        required.setdefault("max_tokens", None)  # left out, it means 16 here
        return Call("/completions", required, optional | ({"logprobs": logprobs} if logprobs else {}))

    required["messages"] = [_message(message, dialect) for message in request.with_system()]
    if request.prefix:
        required["messages"].append(_message(Message("assistant", request.prefix), dialect, whole=False))
        required |= dialect.continuation or {}
    refused = dialect is LLAMA and stream and "tools" in required  # with logprobs, it refuses those two together
    return Call("/chat/completions", required, optional | ({} if refused else scores))


def _message(message: Message, dialect: Dialect, whole: bool = True) -> dict[str, Any]:
    """Reasoning never goes in the content, where a template may render it as the answer."""
    parts = [replace(part, markers=None) if isinstance(part, Reasoning) else part for part in message.parts]
    record = to_openai(Message(message.role, parts), dialect.reasoning)
    if not whole and isinstance(parts[-1], Reasoning):  # the space at its end is part of what is continued
        record[dialect.reasoning or ""] = parts[-1].text.lstrip()
    return record


def _structure(settings: Settings, dialect: Dialect) -> dict[str, Any]:
    """These are never left out to please a server: the reply would not be the one that was asked for."""
    structured.require_consistent(settings)
    found: dict[str, Any] = {}
    if tools := structured.offered(settings):
        choice, found["tools"] = settings.tool_choice, tools
        if choice not in structured.CHOICES and dialect is LLAMA:  # it takes no name
            found["tools"], choice = [tool for tool in tools if tool["function"]["name"] == choice], "required"
        named = choice if choice in structured.CHOICES else {"type": "function", "function": {"name": choice}}
        found |= {"tool_choice": named} if choice != "auto" else {}
    if settings.json_schema:
        schema = json.loads(settings.json_schema)
        found["response_format"] = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    if settings.grammar and dialect not in (LLAMA, UNKNOWN, BY_OWNER["vllm"]):
        raise InputError(f"{dialect.name} takes no grammar; llama-server and vLLM do")
    if settings.grammar:
        field = {"grammar": settings.grammar}
        found |= {"structured_outputs": field} if dialect is BY_OWNER["vllm"] else field
    return found


def unsent(settings: Settings, dialect: Dialect) -> list[str]:
    """A sentence for each reason that settings will not take effect."""
    changed = [name for name, value in settings.values().items() if value != SPECS[name].default]
    local = [name for name in changed if name in _LOCAL or SPECS[name].group in ("Runtime", "Offload")]
    local = [name for name in local if not (dialect is OLLAMA and name in ollama.LOADING and getattr(settings, name))]
    active = [name for name, off in _EXTENSIONS.items() if getattr(settings, name) != off]
    unsure = [name for name in active if name in changed]
    unsure += ["grammar"] * bool(settings.grammar)
    if dialect in (OLLAMA, OLLAMA_V1):
        active += ["tool_choice"] * structured.must_call(settings) + ["logit_bias"] * bool(settings.logit_bias)
    reasons = {
        "No effect with --raw": [name for name in changed if settings.raw and name.startswith(_TEMPLATED)],
        "Not sent, because they apply only to a local model": local,
        f"Not sent, because {dialect.name} ignores them": [name for name in active if name not in dialect.fields],
        "Sent, but not part of OpenAI's API, so this server may ignore them": unsure if dialect is UNKNOWN else [],
    }
    return [f"{reason}: {', '.join(names)}." for reason, names in reasons.items() if names]
