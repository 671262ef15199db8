"""OpenAI's completions: a raw prompt, with no chat template."""

from typing import Any

from tokenglass.engine.remote.apis.api import Outgoing, Record, SendOptions
from tokenglass.engine.remote.apis.openai import OpenAiTextApi, first_choice
from tokenglass.engine.request import Request


class OpenAiCompletions(OpenAiTextApi):
    path = r"/v\d\w*/completions"
    turns_key = "prompt"

    def settings(self, body: Record) -> dict[str, Any]:
        return {"raw": True}

    def recognises(self, record: Record) -> bool:
        return isinstance(first_choice(record).get("text"), str)

    def outgoing(self, request: Request, options: SendOptions, required: Record, optional: Record) -> Outgoing:
        """A request of these fields and the prompt."""
        text = "".join(message.content for message in request.with_system()) + request.prefix
        required = required | {"prompt": request.prompt_ids or text}
        required.setdefault("max_tokens", None)  # left out, it means 16 here
        if options.logprobs:
            optional = optional | {"logprobs": options.logprobs}
        return Outgoing(self, f"{options.base_path}/completions", required, optional)


OPENAI_COMPLETIONS = OpenAiCompletions()
