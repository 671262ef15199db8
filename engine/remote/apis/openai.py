"""What OpenAI's chat and completions APIs have in common."""

import json
from typing import Any

from tokenglass.configs import Settings, forms
from tokenglass.engine import structured
from tokenglass.engine.remote.apis.api import COMMON_SAMPLERS, Api, Record, Translate, records_in

_LARGEST_BIAS = 100  # where OpenAI's range ends; it is as good as a ban


class OpenAiTextApi(Api):
    """An API whose responses already are chat chunks, or near enough to be read as such."""

    takes_seed = True
    sampler_fields = {name: name for name in (*COMMON_SAMPLERS, "logit_bias")}
    setting_aliases = {"max_completion_tokens": "max_tokens"}

    def asking_for_usage(self, body: Record) -> Record:
        return body | {"stream_options": {"include_usage": True}}

    def limit_field(self, body: Record) -> str:
        return "max_completion_tokens" if body.get("max_completion_tokens") is not None else self.limit_key

    def stop_strings(self, body: Record) -> list[str]:
        """vLLM and SGLang can be asked to keep a stop string, or to run past one."""
        if body.get("include_stop_str_in_output") or body.get("no_stop_trim") or body.get("min_tokens"):
            return []
        return super().stop_strings(body)

    def choice_count(self, body: Record) -> int | None:
        count = body.get("n")
        return count if type(count) is int and count > 0 else 1

    def forbids_parallel_calls(self, body: Record) -> bool:
        return body.get("parallel_tool_calls") is False

    def translator(self) -> Translate:
        return lambda record: [record]


def first_choice(record: Record) -> Record:
    choices = records_in(record.get("choices"))
    return choices[0] if choices else {}


def sampling_fields(settings: Settings) -> Record:
    """The sampling settings that OpenAI's own API has, other than the seed and the logit bias."""
    fields: Record = {"temperature": settings.temperature, "top_p": settings.top_p}
    for name in ("presence_penalty", "frequency_penalty", "stop"):
        value = getattr(settings, name)
        if value:
            fields[name] = value
    if settings.max_tokens >= 0:
        fields["max_tokens"] = settings.max_tokens
    return fields


def bias_fields(settings: Settings) -> Record:
    biases = forms.biases(*settings.logit_bias)
    if not biases:
        return {}
    clamped = {str(token): max(-_LARGEST_BIAS, min(bias, _LARGEST_BIAS)) for token, bias in biases.items()}
    return {"logit_bias": clamped}


def tool_fields(tools: list[Record], choice: str) -> Record:
    """The fields that offer these tools. `choice` is auto, required or a tool's name."""
    if not tools:
        return {}
    fields: dict[str, Any] = {"tools": tools}
    if choice not in structured.CHOICES:
        fields["tool_choice"] = {"type": "function", "function": {"name": choice}}
    elif choice != "auto":
        fields["tool_choice"] = choice
    return fields


def schema_fields(settings: Settings) -> Record:
    if not settings.json_schema:
        return {}
    named_schema = {"name": "answer", "schema": json.loads(settings.json_schema)}
    return {"response_format": {"type": "json_schema", "json_schema": named_schema}}
