"""What each API's official client reads from a server. The tests take it as the judge of what chokes a client."""

import json
from typing import NamedTuple

import anthropic
import ollama
import openai


class Read(NamedTuple):
    text: str
    calls: list  # the id, the name and the arguments of each
    reason: str | None
    tokens: tuple | None  # of the prompt and of the reply


def _without_stream(body):
    return {key: value for key, value in body.items() if key != "stream"}


def _openai(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="x", max_retries=0)


def _chat(url, body):
    completions = _openai(url).chat.completions
    if body["stream"]:
        with completions.stream(**_without_stream(body)) as stream:
            list(stream)
            completion = stream.current_completion_snapshot
    else:
        completion = completions.create(**body)
    choice = completion.choices[0]
    calls = [
        (call.id, call.function.name, json.loads(call.function.arguments)) for call in choice.message.tool_calls or ()
    ]
    usage = completion.usage
    tokens = usage and (usage.prompt_tokens, usage.completion_tokens)
    return Read(choice.message.content or "", calls, choice.finish_reason, tokens)


def _completions(url, body):
    answer = _openai(url).completions.create(**body)
    chunks = list(answer) if body["stream"] else [answer]
    choices = [choice for chunk in chunks for choice in chunk.choices]
    usage = chunks[-1].usage
    tokens = usage and (usage.prompt_tokens, usage.completion_tokens)
    return Read("".join(choice.text for choice in choices), [], choices[-1].finish_reason, tokens)


def _responses(url, body):
    responses = _openai(url).responses
    shown = None
    if body["stream"]:
        with responses.stream(**_without_stream(body)) as stream:
            events = list(stream)
            shown = "".join(event.delta for event in events if event.type == "response.output_text.delta")
            response = events[-1].response if events[-1].type == "response.incomplete" else stream.get_final_response()
    else:
        response = responses.create(**body)
    assert shown in (None, response.output_text), "the client shows one text and keeps another"
    items = [item for item in response.output if item.type == "function_call"]
    calls = [(item.call_id, item.name, json.loads(item.arguments)) for item in items]
    tokens = response.usage and (response.usage.input_tokens, response.usage.output_tokens)
    return Read(response.output_text, calls, response.status, tokens)


def _messages(url, body):
    messages = anthropic.Anthropic(base_url=url, api_key="x", max_retries=0).messages
    if body["stream"]:
        with messages.stream(**_without_stream(body)) as stream:
            message = stream.get_final_message()
    else:
        message = messages.create(**body)
    text = "".join(block.text for block in message.content if block.type == "text")
    calls = [(block.id, block.name, block.input) for block in message.content if block.type == "tool_use"]
    prompt_tokens = message.usage.input_tokens + (message.usage.cache_read_input_tokens or 0)
    return Read(text, calls, message.stop_reason, (prompt_tokens, message.usage.output_tokens))


def _ollama_chat(url, body):
    answer = ollama.Client(url).chat(**body)
    chunks = list(answer) if body["stream"] else [answer]
    functions = [call.function for chunk in chunks for call in chunk.message.tool_calls or ()]
    calls = [(None, function.name, function.arguments) for function in functions]
    last = chunks[-1]
    text = "".join(chunk.message.content or "" for chunk in chunks)
    return Read(text, calls, last.done_reason, (last.prompt_eval_count, last.eval_count))


def _ollama_generate(url, body):
    answer = ollama.Client(url).generate(**body)
    chunks = list(answer) if body["stream"] else [answer]
    last = chunks[-1]
    text = "".join(chunk.response for chunk in chunks)
    return Read(text, [], last.done_reason, (last.prompt_eval_count, last.eval_count))


_CLIENTS = {
    "/v1/chat/completions": _chat,
    "/v1/completions": _completions,
    "/v1/responses": _responses,
    "/v1/messages": _messages,
    "/api/chat": _ollama_chat,
    "/api/generate": _ollama_generate,
}


def read(url, path, body):
    """Sends a request with the official client, and returns what that read, or the exception that it choked with."""
    try:
        return _CLIENTS[path](url, body)
    except Exception as error:
        return error
