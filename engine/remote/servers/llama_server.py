"""llama.cpp's llama-server."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from pydantic import AliasPath, Field

from tokenglass.configs import EngineError, Settings
from tokenglass.engine import structured
from tokenglass.engine.events import Exchange
from tokenglass.engine.remote.apis import openai
from tokenglass.engine.remote.apis.api import Record
from tokenglass.engine.remote.apis.openai_chat import OPENAI_CHAT
from tokenglass.engine.remote.errors import Refused
from tokenglass.engine.remote.models import ModelListing, ServedModel
from tokenglass.engine.remote.schemas import LenientSchema, Printable, Whole
from tokenglass.engine.remote.servers.server import EXTENSIONS, Server, extension_fields
from tokenglass.engine.request import Request

if TYPE_CHECKING:
    from tokenglass.engine.remote.transport import Transport

_INVALID_TEXT = re.compile("Failed to parse.*\ufffd")


class _Props(LenientSchema):
    """The answer of /props."""

    context: Whole = Field(default=0, validation_alias=AliasPath("default_generation_settings", "n_ctx"))
    build_info: Printable = ""
    bos_token: Printable = ""
    eos_token: Printable = ""
    chat_template: str = ""
    model_path: str = ""
    sees: bool | None = Field(default=None, validation_alias=AliasPath("modalities", "vision"))


class LlamaServer(Server):
    name = "llama-server"
    owner = "llamacpp"
    fields = extension_fields(*EXTENSIONS, typical="typical_p", reasoning_budget="thinking_budget_tokens")
    continuation = {}  # it continues a last assistant message without being asked
    cache_bypass = {"cache_prompt": False}
    takes_runtime_flags = True
    template_advice = "Start llama-server with a template that has tools: --jinja --chat-template-file FILE."
    tool_parser_advice = "Start llama-server with --jinja, and with a template whose calls it can parse."
    reasoning_parser_advice = "Start llama-server with --jinja and --reasoning-format deepseek."
    reasoning_switch_advice = "Start llama-server with --jinja, so that chat_template_kwargs reaches the template."

    def recognise(self, transport: Transport, listing: ModelListing) -> ServedModel | None:
        """Its /props adds the context, the build, the template and the model's file to the listing."""
        if listing.owner != self.owner:
            return None
        notice = None
        if _answers_with_another_model(listing):
            only_model = next(iter(listing.models))
            notice = f"The server does not list {listing.chosen}; it answers with its only model, {only_model}."
            listing = replace(listing, chosen=only_model)
        model = listing.describe(transport.base, build=self.name)
        model.notice = notice
        with suppress(EngineError):  # a gateway in front may pass on only /v1
            self._add_props(model, _Props.model_validate(transport.fetch(f"{transport.root}/props")))
        return model

    def _add_props(self, model: ServedModel, props: _Props) -> None:
        loaded = model.loaded
        loaded.context = props.context or loaded.context
        loaded.build = f"{self.name} {props.build_info:.40}".strip()
        loaded.special_tokens = [token for token in (props.bos_token, props.eos_token) if token]
        loaded.enders = loaded.special_tokens
        loaded.sees = props.sees
        model.template = props.chat_template
        model.file = props.model_path

    def reports_invalid_text(self, error: Refused) -> bool:
        return _INVALID_TEXT.match(error.detail) is not None

    def rendered_prompt(
        self, transport: Transport, verbatim: Exchange | None, prepare: Callable[[], Exchange]
    ) -> str | None:
        # /apply-template takes only a chat request.
        exchange = verbatim if verbatim and OPENAI_CHAT.is_at(verbatim.path) else prepare()
        answer = transport.fetch(f"{transport.root}/apply-template", exchange.body | {"stream": False})
        prompt = answer.get("prompt")
        return prompt if isinstance(prompt, str) else None

    def tool_fields(self, settings: Settings) -> Record:
        """Its tool choice takes no name, so a tool that is chosen is offered alone, and required."""
        if settings.tool_choice in structured.CHOICES:
            return super().tool_fields(settings)
        chosen = [tool for tool in structured.offered(settings) if tool["function"]["name"] == settings.tool_choice]
        return openai.tool_fields(chosen, "required")

    def grammar_fields(self, grammar: str) -> Record:
        return {"grammar": grammar}

    def gives_logprobs(self, request: Request) -> bool:
        """It refuses logprobs in a request that has both streaming and tools."""
        return not (request.stream and structured.offered(request.settings))


def _answers_with_another_model(listing: ModelListing) -> bool:
    """Whether it has one model, which it answers with whatever the name, and the chosen name is not that model's."""
    if len(listing.models) != 1:
        return False
    return listing.chosen not in listing.models and listing.chosen not in listing.entries[0].aliases


LLAMA_SERVER = LlamaServer()
