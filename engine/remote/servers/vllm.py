"""vLLM."""

from tokenglass.engine.remote.apis.api import Record
from tokenglass.engine.remote.servers.server import TEMPLATE_VARIABLES, Server, extension_fields


class Vllm(Server):
    name = "vLLM"
    owner = "vllm"
    fields = extension_fields("top_k", "min_p", "ignore_eos", *TEMPLATE_VARIABLES, repeat_penalty="repetition_penalty")
    reasoning_field = "reasoning"
    continuation = {"continue_final_message": True, "add_generation_prompt": False}
    template_advice = "Start vLLM with a template that has tools: --chat-template FILE."
    tool_parser_advice = "Start vLLM with --enable-auto-tool-choice and this model's --tool-call-parser."
    reasoning_parser_advice = "Start vLLM with this model's --reasoning-parser."

    def grammar_fields(self, grammar: str) -> Record:
        return {"structured_outputs": {"grammar": grammar}}


VLLM = Vllm()
