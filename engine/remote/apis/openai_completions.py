"""OpenAI's completions: a raw prompt, with no chat template."""

from typing import Any

from tokenglass.engine.remote.apis.api import Outgoing, Record, SendOptions
from tokenglass.engine.remote.apis.openai import OpenAiTextApi, first_choice
from tokenglass.engine.request import Request


class OpenAiCompletions(OpenAiTextApi):
    name = "OpenAI's completions"
    path = r"/v\d\w*/completions"
    turns_key = "prompt"

    def settings(self, body: Record) -> dict[str, Any]:
        return {"raw": True}

    def choice_count(self, body: Record) -> int | None:
        """Each prompt of a list gets its own replies. A list of numbers is one prompt."""
        prompt = body.get("prompt")
        prompts = len(prompt) if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int) else 1
        return prompts * (super().choice_count(body) or 1)

    def question(self, model: str, text: str, tool: Record | None = None) -> Record:
        return {"model": model, "prompt": text}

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
