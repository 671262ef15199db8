"""llama.cpp's real vocabularies, each on a tiny model, and with its family's template where there is one."""

from support import tiny
from tokenglass.diagnostics.doctor.runner import examine
from tokenglass.engine import Engine

OUTDATED = ("aquila", "gpt-neox")  # they name no pre-tokenizer, and llama.cpp itself warns of that
TEMPLATES = {
    "gemma-4": "google-gemma-4-31B-it",
    "qwen2": "Qwen-Qwen2.5-7B-Instruct",
    "qwen35": "Qwen3.5-4B",
    "llama-bpe": "meta-llama-Llama-3.1-8B-Instruct",
    "phi-3": "microsoft-Phi-3.5-mini-instruct",
    "command-r": "CohereForAI-c4ai-command-r-plus-tool_use",
}


def test_no_real_vocabulary_fails_a_check(llama_cpp_models, tmp_path):
    failed = {}
    files = sorted(llama_cpp_models.glob("ggml-vocab-*.gguf"))
    for file in files:
        name = file.stem.removeprefix("ggml-vocab-")
        source = None
        if name in TEMPLATES:
            source = (llama_cpp_models / "templates" / f"{TEMPLATES[name]}.jinja").read_text(encoding="utf-8")
        model = tiny.write(tmp_path / "model.gguf", vocabulary=file, template=source)
        with Engine(model=str(model), max_tokens=2) as engine:
            groups = ["file", "tokenizer", "detokenizer", "template"]
            for result in examine(engine, engine.settings, groups, True):
                if result.id == "tokenizer.pre" and name in OUTDATED:
                    assert result.status == "fail"
                elif result.status == "fail" or result.could_not_finish:
                    failed[name, result.id] = result.summary, str(result.evidence)[:400]
    assert (len(files), failed) == (19, {})
