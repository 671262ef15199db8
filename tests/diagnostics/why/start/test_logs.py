"""Reading logs. The lines here are written after the runtimes' source; `../shared/data/logs` has whole real ones."""

import csv
import gzip
import json
import tracemalloc
from itertools import chain, repeat

import pytest

from support import cli, damage
from support import tiny as generated
from tokenglass.diagnostics.why.start.from_log import diagnose
from tokenglass.diagnostics.why.start.log_parser import parse, parse_text
from tokenglass.diagnostics.why.start.rules import table
from tokenglass.diagnostics.why.start_verdict import explain_log
from tokenglass.engine import InputError, ignore

LOADING = "srv    load_model: loading model 'a.gguf'"
UP = "main: server is listening on http://127.0.0.1:8080"
EXIT = "main: exiting due to model loading error"
NO_MEMORY = "alloc_buffer: allocating 9000.00 MiB on device 0: cudaMalloc failed: out of memory"
UNKNOWN = "llama_model_load: error loading model: unknown model architecture: 'next'"

# A line for each rule that has a cause.
LINES = {
    "projector as the model": "error loading model: unknown model architecture: 'clip'",
    "another model's projector": "mismatch between text model (n_embd = 8) and mmproj (n_embd = 4)",
    "unknown projector": "clip_init: failed to load model 'p.gguf': load_hparams: unknown projector type: next",
    "memory is taken": "Free memory on device (1/8 GiB) on startup is less than desired GPU memory utilization",
    "no room for the cache": "ValueError: No available memory for the cache blocks.",
    "out of memory": "ggml_vulkan: vk::Device::allocateMemory: ErrorOutOfDeviceMemory",
    "unknown architecture": UNKNOWN,
    "unknown tokenizer": "error loading model vocabulary: unknown pre-tokenizer type: 'next'",
    "withdrawn format": "gguf_init_from_file_impl: GGUFv1 is no longer supported",
    "unknown tensor type": "gguf_init_from_file_impl: tensor 'a' has invalid ggml type 77",
    "tensors left over": "error loading model: done_getting_tensors: wrong number of tensors; expected 9, got 8",
    "newer version wanted": "The model you are attempting to pull requires a newer version of Ollama.",
    "no runtime for the processor": "No LM Runtime found for model format 'gguf'!",
    "no runtime for the format": "No LM Runtime found for model format 'safetensors'!",
    "not the first part": "illegal split file idx: 1 (file: a.gguf), model must be loaded with the first split",
    "missing part": "gguf_init_from_file: failed to open GGUF file 'a-00002-of-00003.gguf'",
    "cut short": "tensor 'a' data is not within the file bounds, model is corrupted or incomplete",
    "not a GGUF": "gguf_init_from_file_impl: invalid magic characters: 'vers', expected 'GGUF'",
    "invalid weights": "tensor 'a' has invalid data",
    "another model's adapter": "tensor 'a' has incorrect shape (hint: maybe wrong base model?)",
    "incomplete conversion": "error loading model: missing tensor 'output.weight'",
    "missing blob": 'level=ERROR msg="couldn\'t open model file"',
    "unknown device": 'error while handling argument "-dev": invalid device: CUDA0',
    "flash attention without a value": 'error while handling argument "-fa": expected value for argument',
    "a switch with a value": "error: invalid argument: on",
    "stray word": "error: invalid argument: model.gguf",
    "unknown flag": "vllm: error: unrecognized arguments: --frob",
    "quantised values without flash attention": "quantized V cache requires flash_attn to be enabled",
    "bad value": "failed to initialize the context: n_seq_max must be <= 256",
    "too few GPUs": "ValueError: The number of required GPUs exceeds the total number of available GPUs",
    "no bfloat16": "ValueError: Bfloat16 is only supported on GPUs with compute capability of at least 8.0.",
    "own code": "Please pass the argument `trust_remote_code=True` to allow custom code to be run.",
    "another model's draft": "the draft model 'd.gguf' is not compatible with the target model 'a.gguf'",
    "template does not parse": "init: chat template parsing error: std::exception",
    "cannot listen": "Error: listen tcp 127.0.0.1:11434: bind: address already in use",
    "GPU not found": "ggml_cuda_init: failed to initialize CUDA: CUDA driver version is insufficient",
    "old driver": "CUDA error: the provided PTX was compiled with an unsupported toolchain.",
    "no kernel for the GPU": "CUDA error: no kernel image is available for execution on the device",
    "missing instruction": "Illegal instruction (core dumped)",
    "missing library": "error while loading shared libraries: libcudart.so.12: cannot open shared object file",
    "no GPU": "RuntimeError: No CUDA GPUs are available",
    "device lost": "terminate called after throwing an instance of 'vk::DeviceLostError'",
    "not allowed to read": "gguf_init_from_file: failed to open GGUF file 'a.gguf' (Permission denied)",
    "gated repository": "OSError: You are trying to access a gated repo.",
    "no such file": "gguf_init_from_file: failed to open GGUF file 'a.gguf' (No such file or directory)",
    "no such model": "Error: model 'lama' not found",
    "bad projector": "srv    load_model: failed to load multimodal model, 'p.gguf'",
    "killed": "llama runner process has terminated: signal: killed",
    "failed on Metal": "ggml_metal_graph_compute: command buffer 0 failed with status 5",
    "crash": "ggml.c:12: GGML_ASSERT(a->ne[0] == b->ne[0]) failed",
    "request for an unknown model": '[GIN] 2026/01/01 - 00:00:00 | 404 | 1ms | 127.0.0.1 | POST     "/api/chat"',
    "no projector": "image input is not supported - hint: if this is unexpected, you may need to provide the mmproj",
    "prompt too long": "request (9000 tokens) exceeds the available context size (4096 tokens)",
}
HARMLESS = [
    "warning: failed to mlock 1024-byte buffer (after previously locking 0 bytes): Cannot allocate memory",
    "ggml_cuda_host_malloc: failed to allocate 100.00 MiB of pinned memory: out of memory",
    "common_fit_params: failed to fit params to free device memory: n_gpu_layers already set by user, abort",
    "load_tensors: tensor 'token_embd.weight' (q8_0) cannot be used with preferred buffer type CPU_REPACK",
    "llama_model_loader: - kv   3: general.description str = Explains CUDA out of memory",
    'srv  log_server_r: request: {"messages":[{"role":"user","content":"Segmentation fault (core dumped)"}]}',
    'level=WARN source=ggml.go:1 msg="key not found" key=llama.attention.key_length',
    '[GIN] 2026/01/01 - 00:00:00 | 404 | 1ms | 127.0.0.1 | POST     "/api/show"',
]


def diagnosed(*lines):
    return diagnose(parse_text("\n".join(lines)))


def test_every_rule_with_a_cause_has_a_line_here():
    assert {rule.name for rule in table().rules if rule.cause} == set(LINES)


@pytest.mark.parametrize("name", LINES)
def test_a_line_gives_its_rule_whatever_a_logger_puts_before_it(name):
    rule = table().rule(name)
    diagnosis = diagnosed("", f"Jan 01 00:00:00 host unit[7]: \x1b[31m{LINES[name]}\x1b[0m\r")
    assert (diagnosis.cause, diagnosis.line_number) == (rule.cause, 2)
    assert diagnosis.line.endswith(LINES[name]) and rule.says in diagnosis.summary
    assert ("report" in diagnosis.advice) == (rule.cause == "crash")
    assert diagnosis.verdict == "setup" or rule.cause in ("crash", "model_file")


@pytest.mark.parametrize("runtime", table().runtimes, ids=lambda runtime: runtime.name)
def test_every_advice_can_be_spelt_for_every_runtime(runtime):
    assert not [rule.name for rule in table().rules if "{" in rule.advice.format_map(runtime.spelling)]


@pytest.mark.parametrize("line", HARMLESS)
def test_a_harmless_line_is_no_failure_even_in_a_log_that_ends_there(line):
    assert diagnosed(LOADING, line).cause is None
    assert diagnosed(LOADING, UP, line).verdict == "healthy"


def test_the_shared_logs(shared_data):
    with (shared_data / "logs" / "index.tsv").open() as index:
        rows = list(csv.DictReader(index, delimiter="\t"))
    explanations = [explain_log(str(shared_data / "logs" / row["file"]), None, ignore) for row in rows]
    assert [each.cause or each.verdict for each in explanations] == [
        row["cause"].replace("none", "healthy") for row in rows
    ]
    assert [each.flaws for each in explanations if each.verdict == "healthy"] == [[], []]


def test_the_first_cause_decides_and_a_hint_or_a_crash_after_it_does_not():
    hint = "failed to load model 'a.gguf', try reducing --n-gpu-layers if you're running out of VRAM"
    diagnosis = diagnosed(LOADING, UNKNOWN, "exception loading model", hint, NO_MEMORY, "Segmentation fault")
    assert (diagnosis.cause, diagnosis.line, diagnosis.flaws) == ("unsupported", UNKNOWN, [])
    assert diagnosed(LOADING, LINES["crash"], NO_MEMORY).cause == "memory"
    assert diagnosed(LOADING, "failed to create context with model 'a.gguf'", "Segmentation fault").cause is None


def test_what_the_server_went_on_from_is_a_flaw_and_no_failure():
    for line in (LINES["GPU not found"], NO_MEMORY):
        diagnosis = diagnosed(LOADING, line, UP)
        assert (diagnosis.verdict, diagnosis.cause, line in diagnosis.flaws[0]) == ("healthy", None, True)
    retry = "compute buffer allocation failed, retrying without pipeline parallelism"
    assert diagnosed(LOADING, NO_MEMORY, retry, UNKNOWN).cause == "unsupported"


def test_of_many_starts_the_last_failure_that_stands_is_explained():
    other = LOADING.replace("a.gguf", "b.gguf")
    mended = diagnosed(LOADING, UNKNOWN, EXIT, LOADING, UP)
    assert (mended.verdict, UNKNOWN in mended.flaws[0]) == ("healthy", True)
    assert diagnosed(LOADING, UNKNOWN, EXIT, other, UP).cause == "unsupported"
    twice = diagnosed(LOADING, UNKNOWN, EXIT, other, NO_MEMORY, EXIT)
    assert (twice.cause, UNKNOWN in twice.flaws[0]) == ("memory", True)
    assert diagnosed(LOADING, UP, LINES["crash"], LOADING, UP).cause == "crash"


def test_a_new_failure_is_not_given_the_cause_of_an_old_one():
    assert diagnosed(LOADING, NO_MEMORY, EXIT, LOADING, "frobnicator: cannot frob", EXIT).verdict == "inconclusive"


ANSWER = '[GIN] 2026/01/01 - 00:00:00 | 200 | 1s | 127.0.0.1 | POST     "/api/chat"'


@pytest.mark.parametrize(
    ("lines", "verdict"),
    [
        ([LINES["request for an unknown model"], ANSWER], "healthy"),
        ([ANSWER.replace("200", "500"), ANSWER, ANSWER], "healthy"),
        ([ANSWER.replace("200", "500"), ANSWER], "inconclusive"),
        (
            ["Traceback (most recent call last):", "ValueError: too long; raise --max-model-len", ANSWER, ANSWER],
            "healthy",
        ),
        ([LINES["crash"], ANSWER, ANSWER], "server"),
        (["a reply's second line, on a segmentation fault", "srv  update_slots: all slots are idle"], "healthy"),
        (["a reply's second line, on CUDA error: out of memory", "total time = 9 ms / 9 tokens"], "healthy"),
        ([NO_MEMORY, "srv  send_error: Compute error.", "srv  update_slots: all slots are idle"], "setup"),
    ],
)
def test_one_bad_request_or_a_replys_words_are_no_failure_of_the_server(lines, verdict):
    assert diagnosed(LOADING, UP, *lines).verdict == verdict


def test_a_log_that_no_rule_explains_is_inconclusive_with_its_likeliest_lines():
    odd = "frobnicator: cannot frob"
    for lines in ([LOADING, odd, EXIT], [LOADING, odd, "bye"]):
        diagnosis = diagnosed(*lines)
        assert (diagnosis.verdict, diagnosis.cause, diagnosis.likeliest_lines[0]) == ("inconclusive", None, odd)
    assert "ends while the model loads" in diagnosed(LOADING, "....").summary
    assert "is empty" in diagnosed("", " ").summary


def test_memory_on_a_gpu_gives_the_layers_or_the_context_that_would_fit():
    start = [LOADING, "using device CUDA0 (a GPU) - 8192 MiB free", "using device CUDA1 (a GPU) - 100 MiB free"]
    start += ["print_info: file size = 16.00 GiB", "print_info: n_layer = 31"]
    weights = diagnosed(
        *start, NO_MEMORY, "failed to allocate CUDA0 buffer of size 9437184000", "unable to allocate CUDA0 buffer"
    )
    assert "8.8 GiB failed on CUDA0" in weights.summary and "8.0 GiB" in weights.summary
    assert weights.remedies == [{"gpu_layers": 14}] and "-ngl: about 14 of the 31" in weights.advice

    start += [
        "load_tensors: CUDA0 model buffer size = 5324.80 MiB",
        "llama_context: n_ctx = 65536",
        "Parallel:4 KvSize:65536",
    ]
    failure = ["failed to allocate CUDA0 buffer of size 4294967296", "failed to allocate buffer for kv cache"]
    assert "-c to about 32768" in diagnosed(*start, *failure).advice
    with_slots = diagnosed("llama runner", *start, *failure).advice
    assert "num_ctx to about 8192" in with_slots and "of 1.0 GiB, with OLLAMA_NUM_PARALLEL=1" in with_slots
    assert "Q8_0" not in with_slots.upper()  # which would take 2.1 GiB, where 2.0 is left


def test_an_allocation_that_is_only_a_part_is_not_taken_for_the_whole():
    def on(device, *lines):
        start = [LOADING, f"using device {device} (a GPU) - 8192 MiB free", "n_ctx = 65536", "n_layer = 31"]
        return diagnosed(*start, *lines[:-1], f"failed to allocate {device} buffer of size 1056768000", lines[-1])

    in_blocks = on("Vulkan0", "file size = 16.00 GiB", "unable to allocate Vulkan0 buffer")
    assert "about 14 of the 31 layers" in in_blocks.advice
    weights = "CUDA0 model buffer size = 4000.00 MiB"
    window = on("CUDA0", weights, "CUDA0 KV buffer size = 4000.00 MiB", "failed to allocate buffer for kv cache")
    draft = on("CUDA0", weights, "file size = 16.00 GiB", "unable to allocate CUDA0 buffer")
    assert not any("should have been enough" in diagnosis.summary for diagnosis in (in_blocks, window, draft))
    assert (window.remedies, draft.remedies, "iB" in window.advice) == ([], [], False)


@pytest.mark.parametrize(("total", "blames_a_limit"), [("6.0 GiB", True), ("26.0 GiB", False)])
def test_only_a_total_that_fits_points_to_a_limit(total, blames_a_limit):
    free = 'msg="system memory" total="24.0 GiB" free="20.0 GiB"'
    failure = "failed to allocate CPU buffer of size 4294967296"
    diagnosis = diagnosed(free, LOADING, f'msg="total memory" size="{total}"', failure)
    assert (f"needed {total} in all" in diagnosis.summary, "ulimit" in diagnosis.advice) == (True, blames_a_limit)


def test_the_store_that_a_log_names_is_the_one_that_is_listed(tmp_path):
    digest = "0" * 64
    manifest = tmp_path / "manifests" / "registry.ollama.ai" / "library" / "mine" / "8b"
    manifest.parent.mkdir(parents=True)
    layer = {"mediaType": "application/vnd.ollama.image.model", "digest": f"sha256:{digest}"}
    manifest.write_text(json.dumps({"layers": [layer]}))
    (tmp_path / "blobs").mkdir()
    (tmp_path / "blobs" / f"sha256-{digest}").touch()
    settings = f'msg="server config" env="map[OLLAMA_MODELS:{tmp_path} OLLAMA_NOPRUNE:false]"'
    (tmp_path / "log").write_text(f"{settings}\n{LINES['request for an unknown model']}")
    assert explain_log(str(tmp_path / "log"), None, ignore).evidence["installed"] == ["mine:8b"]


def test_a_figure_that_the_log_lacks_is_not_made_up():
    diagnosis = diagnosed("std::bad_alloc")
    assert not any(character.isdigit() for character in diagnosis.summary + diagnosis.advice)


@pytest.fixture
def explained(tmp_path):
    """Explains a log in which a file fails to load with this line."""

    def run(file, line):
        (tmp_path / "log").write_text(f"loading model '{file}'\n{line}\n{EXIT}\n")
        return explain_log(str(tmp_path / "log"), None, ignore)

    return run


def test_the_file_at_hand_corrects_the_log(explained, tiny, tiny_eyes, tmp_path):
    missing = LINES["incomplete conversion"]
    sound = explained(tiny(), missing)
    assert (sound.cause, sound.ruled_out, sound.fix) == ("unsupported", ["model_file"], None)

    lacking = explained(damage.rewrite(tiny(), tmp_path / "lacking.gguf", without=["output_norm.weight"]), missing)
    assert (lacking.cause, "--original REPO" in lacking.fix) == ("model_file", True)
    miscounted = explained(
        damage.rewrite(tiny(), tmp_path / "few.gguf", {"llama.block_count": 2}), LINES["tensors left over"]
    )
    assert (miscounted.cause, miscounted.fix) == (
        "model_file",
        f"tokenglass fix {tmp_path / 'few.gguf'} -o ./few-fixed.gguf",
    )

    (tmp_path / "cut.gguf").write_bytes((tmp_path / "few.gguf").read_bytes()[:100_000])
    cut = explained(tmp_path / "cut.gguf", "Bus error")
    assert (cut.verdict, "found 100,000" in cut.summary) == ("model_file", True)
    assert explained(tiny_eyes()["mmproj"], "").cause == "projector"
    generated.adapter(tmp_path / "lora.gguf")
    assert explained(tmp_path / "lora.gguf", missing).cause == "flag"
    assert explained(tmp_path, "failed to read magic").cause == "model_name"
    draft = explained(tiny(), f"{LINES['cut short']}\nfailed to load draft model, 'draft.gguf'")
    assert ("concerns draft.gguf" in draft.summary, draft.flaws) == (True, [])


def test_a_process_that_was_killed_gets_an_estimate_from_its_file(explained, starter):
    killed = explained(starter, "llama_context: n_ctx = 16000000\nKilled")
    assert (killed.cause, "Lower -c from 16000000 to about" in killed.advice) == ("memory", True)
    assert "from 512" not in explained(starter, "llama_context: n_ctx = 512\nKilled").advice


def test_an_unknown_name_gets_the_nearest_installed_ones_first(explained, tiny, tmp_path):
    for name in ("zebra", "gemma"):
        damage.rewrite(tiny(), tmp_path / f"{name}.gguf")
    advice = explained("", f"failed to open GGUF file '{tmp_path}/zebre.gguf'").advice
    assert advice.index("zebra.gguf") < advice.index("gemma.gguf")


def test_a_long_log_is_read_in_flat_memory():
    filler = f"{LOADING}\nprint_info: n_layer = 3\n{UP}\n".encode() * 1000
    table()
    tracemalloc.start()
    parsed = parse(chain(repeat(filler, 3), repeat(b"x" * 100_000, 200), [f"\n{UNKNOWN}".encode()]))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (parsed.failure.line.number, peak < 2_000_000) == (9002, True)


def test_the_command_reads_stdin_and_shows_a_line_as_text_without_its_key():
    line = "[bold]\x1b]0;x\x07 error: invalid argument: --frob api_key=sk-0123456789abcdef01 \xff".encode("latin-1")
    shown = cli("why", "--log", "-", stdin=b"\xef\xbb\xbf" + line)
    assert (shown.returncode, "[bold]␛]0;x␇" in shown.stdout, "sk-0" in shown.stdout) == (1, True, False)
    healthy = cli("why", "--log", "-", "--json", stdin=UP)
    assert (healthy.returncode, healthy.json["verdict"], healthy.json["cause"]) == (0, "healthy", None)
    assert "frob" in cli("why", "--log", "-", "--report", stdin=line).stdout
    assert "frob" not in cli("why", "--log", "-", "--no-text", stdin=line).stdout


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (UNKNOWN.encode("utf-16"), "UTF-16"),
        (gzip.compress(b"log"), "compressed"),
        (b"GGUF\3\0\0\0", "is a model"),
        (None, "cannot read"),
    ],
    ids=["utf-16", "gzip", "gguf", "absent"],
)
def test_a_file_that_is_no_log_is_refused_with_the_cause(data, cause, tmp_path):
    if data:
        (tmp_path / "log").write_bytes(data)
    with pytest.raises(InputError, match=cause):
        explain_log(str(tmp_path / "log"), None, ignore)
