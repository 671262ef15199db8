"""All that Tokenglass assumes of llama.cpp beyond llama-cpp-python's bindings. Run it first after moving the pin.

Each assumption is tried on the installed library. Where no call can show it, the test reads the headers that came with
the library, or the strings in its binary. The name of an RPC buffer needs a server, so test_offload.py covers that.
"""

import ctypes
import re
from contextlib import closing
from functools import cache
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
import pytest

from support import damage
from support import tiny as generated
from tokenglass.engine import Engine, InputError, Settings
from tokenglass.engine.errors import Crashed
from tokenglass.engine.models.gguf.formats import FILE_TYPES, TENSOR_TYPES

try:
    from tokenglass.engine.native import ggml
except AttributeError as error:
    pytest.fail(f"{error}: find its successor in ggml's headers, and bind that in engine/native/ggml.py", pytrace=False)

from support import any_architecture
from tokenglass.engine.native import amx, context, graph, hardware, lib, log, model, overrides, projector, sample
from tokenglass.engine.native.buffers import logged_buffers
from tokenglass.engine.native.ggml import INT, INT64, POINTER, SIZE, TEXT
from tokenglass.engine.native.lib import llama
from tokenglass.engine.worker import offload, watch
from tokenglass.engine.worker.lab import Lab

PACKAGE = Path(llama_cpp.__file__).parent


@cache
def headers():
    """The C headers of the installed library, without their comments."""
    files = [*PACKAGE.parent.glob("include/ggml*.h"), PACKAGE.parent / "include" / "llama.h"]
    text = "\n".join(file.read_text(encoding="utf-8") for file in files)
    return re.sub(r"//[^\n]*|/\*.*?\*/", "", text, flags=re.DOTALL)


@cache
def libllama():
    return Path(llama._lib._name).read_bytes()


def enum_values(name):
    """The members of a C enum in the headers."""
    body = re.search(rf"enum {name} {{(.*?)}}", headers(), re.DOTALL)[1]
    values = {}
    value = -1
    for member, given in re.findall(r"(\w+)(?: *= *(-?\w+))?", body):
        if not given:
            value += 1
        else:
            value = values[given] if given in values else int(given)
        values[member] = value
    return values


@pytest.fixture
def lab():
    with closing(Lab(lambda event, now=False: None)) as opened:
        yield opened


# Functions and structs

SCALARS = {
    "void": None,
    "bool": ctypes.c_bool,
    "int": INT,
    "int32_t": INT,
    "enum": INT,
    "int64_t": INT64,
    "size_t": SIZE,
}


def as_ctype(declaration):
    """The ctypes type of a C parameter or result. Any typedef that is not listed is a handle or a callback."""
    if "*" in declaration:
        return POINTER
    return SCALARS.get(declaration.split()[0], POINTER)


def declared_signature(name):
    declaration = re.search(rf"_API +([\w *]+?) *\b{name} *\(([^)]*)\)", headers())
    if not declaration:
        return None
    result, parameters = declaration.groups()
    arguments = [as_ctype(parameter) for parameter in parameters.split(",") if parameter.strip() != "void"]
    return [as_ctype(result), *arguments]


def bound_signature(function):
    return [POINTER if kind is TEXT else kind for kind in (function._restype_, *function._argtypes_)]


def test_functions_that_are_looked_up_by_name_have_the_signatures_in_the_headers():
    functions = {f"ggml_{name}": ("ggml.py", value) for name, value in vars(ggml).items() if hasattr(value, "argtypes")}
    functions.pop("ggml_vec_soft_max_f32", None)  # it is in no public header
    functions["llama_get_logits_ith"] = ("context.py", context._logits_address)
    functions["llama_log_set"] = ("lib.py", lib._log_set)
    functions[hardware._ADD_SERVER] = ("hardware.py", hardware._AddServer)
    functions[hardware._START_SERVER] = ("hardware.py", hardware._StartServer)
    for name, (file, function) in functions.items():
        assert bound_signature(function) == declared_signature(name), (
            f"declare {name} in engine/native/{file} as the headers now do"
        )


def test_ggmls_softmax_kernel_writes_the_exponentials_and_returns_their_sum():
    fix = "see ggml-cpu/vec.h, and mend vec_soft_max_f32 in engine/native/ggml.py and its call in sample.py"
    assert ggml.vec_soft_max_f32, f"sampling has fallen back to numpy, which is slower: {fix}"
    logits = np.linspace(-3, 3, 50, dtype=np.float32)
    exponentials = np.zeros_like(logits)
    total = ggml.vec_soft_max_f32(len(logits), exponentials.ctypes.data, logits.ctypes.data, 0)
    assert [total, *exponentials] == pytest.approx([np.exp(logits).sum(), *np.exp(logits)], rel=1e-5), fix


def test_the_head_of_a_tensor():
    class InitParameters(ctypes.Structure):
        _fields_ = [("mem_size", SIZE), ("mem_buffer", POINTER), ("no_alloc", ctypes.c_bool)]

    arena = ggml.bind("ggml_init", POINTER, InitParameters)(InitParameters(mem_size=1 << 16, no_alloc=True))
    leaf = ggml.bind("ggml_new_tensor_2d", POINTER, POINTER, INT, INT64, INT64)(arena, llama.GGML_TYPE_F16, 5, 3)
    node = ggml.bind("ggml_sqr", POINTER, POINTER, POINTER)(arena, leaf)
    head = ggml.Tensor.from_address(node)
    read = (head.type, list(head.ne), head.op, head.first_source, ggml.Tensor.from_address(leaf).op)
    ggml.bind("ggml_free", None, POINTER)(arena)
    assert read == (llama.GGML_TYPE_F16, [5, 3, 1, 1], enum_values("ggml_op")["GGML_OP_SQR"], leaf, graph._OP_NONE), (
        "make Tensor in engine/native/ggml.py begin as struct ggml_tensor in ggml.h does, and see _OP_NONE in graph.py"
    )


def test_the_head_of_a_types_traits():
    fix = "make TypeTraits in engine/native/ggml.py begin as struct ggml_type_traits in ggml.h does"
    traits = ggml.TypeTraits.from_address(ggml.get_type_traits(llama.GGML_TYPE_Q8_0))
    assert (traits.blck_size, traits.type_size, traits.is_quantized) == (32, 34, True), fix
    assert traits.to_float, fix
    block = np.float16(0.5).tobytes() + bytes(range(32))
    values = np.zeros(32, np.float32)
    traits.to_float(block, values.ctypes.data, len(values))
    assert values.tolist() == [quant / 2 for quant in range(32)], fix


def test_the_structs_that_are_filled_for_llama_cpp():
    fields = re.search(r"struct llama_model_tensor_buft_override {(.*?)}", headers(), re.DOTALL)[1]
    assert [name for name, _ in overrides._TensorOverride._fields_] == re.findall(r"(\w+);", fields), (
        "give _TensorOverride in engine/native/overrides.py the fields that llama.h declares"
    )
    assert np.dtype(llama.llama_token_data) == sample.TOKEN_DATA, (
        "give TOKEN_DATA in engine/native/sample.py the fields of llama_token_data"
    )


def test_the_struct_that_a_device_fills():
    def declared_fields(struct):
        return re.findall(r"(\w+);", re.search(rf"struct {struct} {{(.*?)}}", headers(), re.DOTALL)[1])

    fields = dict(ggml.DeviceProperties._fields_)
    fix = "give DeviceProperties in engine/native/ggml.py the fields that ggml-backend.h declares"
    assert list(fields) == declared_fields("ggml_backend_dev_props"), fix
    assert fields["caps"]._length_ == len(declared_fields("ggml_backend_dev_caps")), fix


def test_the_cpp_symbol_for_the_scheduler_detaches_the_graphs_callback(lab, tiny, monkeypatch):
    fix = "find llama_context::get_sched in `nm -D` of libllama, and name it in engine/native/context.py"
    assert context._get_scheduler, f"a paused graph still calls Python for each node: {fix}"
    calls = []
    monkeypatch.setattr(graph.GraphReader, "_on_node", lambda *arguments: bool(calls.append(arguments)))
    settings = Settings(model=tiny(), threads=1)
    with closing(context.Context(lab.model(settings), settings, read_graph=True)) as opened:
        opened.decode([65], start=0, outputs=1, cancelled=lambda: False)
        assert calls
        calls.clear()
        opened.pause_graph_reader(paused=True)
        opened.decode([66], start=1, outputs=1, cancelled=lambda: False)
    assert not calls, f"the callback was not detached: {fix}"


def test_a_tiles_size_is_read_from_the_end_of_its_saved_chunk(lab, tiny_eyes):
    settings = Settings(**tiny_eyes("qwen2vl_merger"))
    with (
        closing(projector.Projector(Path(settings.mmproj), lab.model(settings), settings)) as opened,
        opened.preprocess((64, 40), bytes(64 * 40 * 3)) as (tile,),
    ):
        assert opened._tile_size(tile) == (64, 40), (
            "make _SAVED_CHUNK_END in engine/native/projector.py what mtmd_input_chunk_save writes last"
        )


# Numbers


def test_enum_values_that_are_repeated_in_python():
    repeated = {
        "ggml.py": {
            "GGML_BACKEND_DEVICE_TYPE_CPU": ggml.DEVICE_CPU,
            "GGML_BACKEND_DEVICE_TYPE_GPU": ggml.DEVICE_GPU,
            "GGML_BACKEND_DEVICE_TYPE_IGPU": ggml.DEVICE_INTEGRATED_GPU,
            "GGML_BACKEND_DEVICE_TYPE_ACCEL": ggml.DEVICE_ACCELERATOR,
        },
        "log.py": {f"GGML_LOG_LEVEL_{name.upper()}": number for number, name in log._LEVELS.items()},
        "context.py": {
            "LLAMA_FLASH_ATTN_TYPE_AUTO": context.FLASH_ATTN_TYPES["auto"],
            "LLAMA_FLASH_ATTN_TYPE_DISABLED": context.FLASH_ATTN_TYPES["off"],
            "LLAMA_FLASH_ATTN_TYPE_ENABLED": context.FLASH_ATTN_TYPES["on"],
            "LLAMA_ROPE_SCALING_TYPE_UNSPECIFIED": context._ROPE_SCALING_TYPES["auto"],
            "LLAMA_ROPE_SCALING_TYPE_NONE": context._ROPE_SCALING_TYPES["none"],
            "LLAMA_ROPE_SCALING_TYPE_LINEAR": context._ROPE_SCALING_TYPES["linear"],
            "LLAMA_ROPE_SCALING_TYPE_YARN": context._ROPE_SCALING_TYPES["yarn"],
            "LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY": context._PARTIAL_STATE,
        },
    }
    declared = vars(llama) | enum_values("ggml_backend_dev_type") | enum_values("ggml_log_level")
    for file, numbers in repeated.items():
        for name, number in numbers.items():
            assert declared.get(name) == number, f"give engine/native/{file} the present value of {name}"


def test_a_context_is_padded_and_a_long_call_can_be_aborted(lab, tiny):
    settings = Settings(model=tiny(), threads=1, context=1)
    with closing(context.Context(lab.model(settings), settings)) as smallest:
        assert smallest.size == context.CONTEXT_PADDING, "correct CONTEXT_PADDING in engine/native/context.py"
    with closing(context.Context(lab.model(settings), settings.changed(context=256))) as opened:
        try:
            completed = opened.decode([65] * 100, start=0, outputs=1, cancelled=lambda: True)
        except Crashed:
            completed = None
    assert completed is False, "give engine/native/context.py the statuses that llama.h lists for llama_decode"


def test_tensor_types_are_ggmls():
    known = {}
    for number in range(enum_values("ggml_type")["GGML_TYPE_COUNT"]):  # the bindings' own count lags behind
        block_weights = ggml.bind("ggml_blck_size", INT64, INT)(number)
        if block_weights:  # a type that was removed has none
            block_bytes = ggml.bind("ggml_type_size", SIZE, INT)(number)
            known[number] = (ggml.type_name(number).decode().upper(), block_weights, block_bytes)
    listed = {number: tuple(tensor_type) for number, tensor_type in TENSOR_TYPES.items()}
    assert listed == known, "bring TENSOR_TYPES in engine/models/gguf/formats.py up to date"


def test_file_types_are_llama_cpps():
    known = {}
    for name, number in enum_values("llama_ftype").items():
        if name != "LLAMA_FTYPE_GUESSED":
            known[number] = re.sub("LLAMA_FTYPE_(ALL|MOSTLY)_", "", name)
    assert known == FILE_TYPES, "bring FILE_TYPES in engine/models/gguf/formats.py up to date"


def test_type_tables_agree_with_gguf():
    fix = "the gguf package, which writes our conversions, disagrees with engine/models/gguf/formats.py: update it"
    for kind, sizes in gguf.GGML_QUANT_SIZES.items():
        if kind in TENSOR_TYPES and kind.name != "Q8_1":  # gguf 0.19 has Q8_1's old size
            assert TENSOR_TYPES[kind] == (kind.name, *sizes), fix
    for kind in gguf.LlamaFileType:
        assert kind not in FILE_TYPES or kind.name.partition("_")[2] == FILE_TYPES[kind], fix


# The log


def test_the_log_tells_where_each_layer_went(lab, tiny):
    assert lab.model(Settings(model=tiny())).placement == ["CPU"] * (generated.LAYERS + 1), (
        "make _LAYER_PLACED in engine/native/model.py match what llama-model.cpp logs"
    )


def test_the_log_tells_the_size_of_each_kind_of_buffer(lab, tiny, tmp_path):
    lora = generated.adapter(tmp_path / "lora.gguf", [("blk.1.attn_q", 64, 64)], architecture="jamba")
    settings = Settings(model=tiny("jamba"), lora=str(lora), threads=1)
    with closing(context.Context(lab.model(settings), settings)) as opened:
        buffers = opened.model.buffers + logged_buffers(opened.log, [])
    assert {buffer.purpose for buffer in buffers} == {"model", "LoRA", "KV", "RS", "compute", "output"}, (
        "make _BUFFER_LINE in engine/native/buffers.py match llama.cpp's lines about a `buffer size`"
    )


@pytest.mark.parametrize("architecture", ["llama", "gemma4", "jamba"])
def test_the_log_of_a_simulated_context_tells_the_size_of_its_caches(lab, tiny, architecture):
    settings = Settings(model=tiny(architecture), threads=1)
    (estimated,) = offload.estimate(lab.header(settings), devices=[], layers=0, settings=settings).memory
    with lab.sequence(settings) as sequence:
        (allocated,) = sequence.memory
    assert estimated.cache == pytest.approx(allocated.cache, abs=100), (
        "make _CACHE_LAYER_LINE and _CACHE_SIZE_LINE in engine/worker/offload.py match what each kind of cache logs"
    )


def test_the_log_tells_what_became_of_an_override(lab, tiny):
    fix = "make {} in engine/native/overrides.py match what llama-model-loader.cpp logs"
    loaded = lab.model(Settings(model=tiny(), override_kv="llama.context_length=int:512,unread=int:1"))
    assert loaded.unused_overrides == ["unread"], fix.format("_USED_KEY")
    refusal = ""
    try:
        lab.model(Settings(model=tiny(), override_kv="llama.context_length=float:512"))
    except InputError as error:
        refusal = str(error)
    assert "takes int, not float" in refusal, fix.format("_WRONG_TYPE")


def test_the_log_tells_how_an_image_was_tiled(lab, tiny_eyes):
    settings = Settings(**tiny_eyes("idefics3"))
    with (
        closing(projector.Projector(Path(settings.mmproj), lab.model(settings), settings)) as opened,
        opened._tokenise((64, 32), rgb=None) as (_, lines),
    ):
        grids = [match.groups() for match in log.log_matches(projector._GRID_LINE, lines)]
    assert grids == [("2", "2", "1", "1")], "make _GRID_LINE in engine/native/projector.py match what mtmd.cpp logs"


def test_lines_that_only_other_machines_log_are_in_the_library():
    def logged(text):
        return text.encode() in libllama()

    assert logged(model._MLOCK_FAILED), "take _MLOCK_FAILED in engine/native/model.py from llama-mmap.cpp"

    fix = "make _FLASH_ATTN_REFUSED in engine/native/context.py match both refusals in llama-context.cpp"
    for_a_device = ["Flash Attention", " not supported, set to disabled"]
    for_a_model = ["flash_attn is not compatible with Grok - forcing off"]
    for words in (for_a_device, for_a_model):
        assert all(map(logged, words)) and context._FLASH_ATTN_REFUSED.search("".join(words)), fix

    fix = "make _FAILED_ALLOCATION in engine/native/log.py match llama.cpp's errors for a lack of memory"
    for text in ("unable to allocate %s buffer", "failed to allocate compute pp buffers"):
        assert logged(text) and log._FAILED_ALLOCATION.search(text), fix


def test_repacked_weights_are_known_by_the_name_of_their_buffer():
    lines = [f"{name} model buffer size" for name in amx.extra_buffer_types()]
    if not lines:
        pytest.skip("this CPU repacks nothing")
    assert any(model._REPACKED in line for line in lines), "correct _REPACKED in engine/native/model.py"


# Architectures and the names of nodes


@pytest.fixture(scope="module")
def engine():
    """An abort ends only the worker."""
    with Engine(threads=1, raw=True, max_tokens=1) as opened:
        yield opened


@pytest.mark.parametrize("architecture", sorted(watch._COPIES_INPUT))
def test_an_architecture_gives_its_input_as_a_copy_and_as_a_node(engine, architecture, tmp_path, tiny):
    if architecture == "gemma4":  # without its per-layer input, which is always read from the graph
        tensors = [tensor.name for tensor in gguf.GGUFReader(tiny("gemma4")).tensors]
        per_layer = [name for name in tensors if re.search(r"per_layer|inp_gate|\.proj|post_norm", name)]
        keys = {"gemma4.embedding_length_per_layer_input": 0}
        file = damage.rewrite(tiny("gemma4"), tmp_path / "model.gguf", keys, per_layer)
    else:
        file = any_architecture.write(tmp_path / "model.gguf", architecture)

    try:
        readings = engine.chat("hello", model=str(file)).batches[0].readings
    except Crashed as error:
        pytest.fail(f"take {architecture} out of _COPIES_INPUT in engine/worker/watch.py: {error}")
    assert [(reading.source, reading.matches) for reading in readings] == [("layer_input", True)], (
        f"the copy is not the tokens' embeddings: take {architecture} out of _COPIES_INPUT in engine/worker/watch.py"
    )

    batch = engine.chat("hello", model=str(file), watch="layers").batches[0]
    assert [reading.matches for reading in batch.readings] == [True], (
        f"put the name that src/models gives {architecture}'s input into _INPUT_NODES in engine/worker/watch.py"
    )
    assert len(batch.layer_norms) == generated.LAYERS, (
        f"make _LAYER_OUTPUT_PREFIX in engine/worker/watch.py the name of a layer's output in {architecture}"
    )


def test_the_per_layer_input_is_a_node(engine, tiny):
    readings = engine.chat("hello", model=tiny("gemma4")).batches[0].readings
    assert [reading.matches for reading in readings if reading.name == "per_layer"] == [True], (
        "take _PER_LAYER_NODE in engine/worker/watch.py from src/models/gemma4.cpp"
    )


def test_every_name_of_an_input_node_is_in_the_library():
    for name in watch._INPUT_NODES:
        assert name.encode() + b"\0" in libllama(), (
            f"no graph has a node {name} any more: replace it in _INPUT_NODES in engine/worker/watch.py"
        )
