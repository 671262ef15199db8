"""The parts of ggml that llama-cpp-python's bindings leave out: functions by name, and a few structs.

tests/engine/native/test_abi.py compares these declarations with the installed library.
"""

import ctypes
from typing import Any

from tokenglass.engine.native.library import exporter, llama

POINTER = ctypes.c_void_p
SIZE = ctypes.c_size_t
TEXT = ctypes.c_char_p
INT = ctypes.c_int
INT64 = ctypes.c_int64
BOOL = ctypes.c_bool

# enum ggml_backend_dev_type
DEVICE_CPU = 0
DEVICE_GPU = 1
DEVICE_INTEGRATED_GPU = 2
DEVICE_ACCELERATOR = 3


def bind(name: str, result: Any, *arguments: Any) -> Any:
    """The C function of this name, in libllama or a library that it links."""
    prototype = ctypes.CFUNCTYPE(result, *arguments)
    return prototype((name, exporter(name) or llama._lib))


def bind_optional(name: str, result: Any, *arguments: Any) -> Any:
    """Like `bind`, but None if this build does not export the function."""
    if not exporter(name):
        return None
    return bind(name, result, *arguments)


class Tensor(ctypes.Structure):
    """The first fields of ggml_tensor. Only the first of its sources is declared."""

    _fields_ = [
        ("type", INT),
        ("buffer", POINTER),
        ("ne", INT64 * 4),
        ("nb", SIZE * 4),
        ("op", INT),
        ("op_params", INT * 16),
        ("flags", INT),
        ("first_source", POINTER),
    ]


class TypeTraits(ctypes.Structure):
    """The first fields of ggml_type_traits."""

    _fields_ = [
        ("type_name", TEXT),
        ("blck_size", INT64),
        ("blck_size_interleave", INT64),
        ("type_size", SIZE),
        ("is_quantized", BOOL),
        ("to_float", ctypes.CFUNCTYPE(None, POINTER, POINTER, INT64)),
    ]


class DeviceProperties(ctypes.Structure):
    """ggml_backend_dev_props."""

    _fields_ = [
        ("name", TEXT),
        ("description", TEXT),
        ("memory_free", SIZE),
        ("memory_total", SIZE),
        ("type", INT),
        ("device_id", TEXT),
        ("caps", BOOL * 5),
    ]


# Backends
backend_load_all_from_path = bind("ggml_backend_load_all_from_path", None, TEXT)
backend_reg_by_name = bind("ggml_backend_reg_by_name", POINTER, TEXT)
backend_reg_count = bind("ggml_backend_reg_count", SIZE)
backend_reg_dev_count = bind("ggml_backend_reg_dev_count", SIZE, POINTER)
backend_reg_dev_get = bind("ggml_backend_reg_dev_get", POINTER, POINTER, SIZE)
backend_reg_get = bind("ggml_backend_reg_get", POINTER, SIZE)
backend_reg_get_proc_address = bind("ggml_backend_reg_get_proc_address", POINTER, POINTER, TEXT)
backend_reg_name = bind("ggml_backend_reg_name", TEXT, POINTER)
backend_sched_set_eval_callback = bind("ggml_backend_sched_set_eval_callback", None, POINTER, POINTER, POINTER)

# Devices and their buffer types
backend_buft_name = bind("ggml_backend_buft_name", TEXT, POINTER)
backend_buffer_name = bind("ggml_backend_buffer_name", TEXT, POINTER)
backend_cpu_buffer_type = bind("ggml_backend_cpu_buffer_type", POINTER)
backend_dev_backend_reg = bind("ggml_backend_dev_backend_reg", POINTER, POINTER)
backend_dev_buffer_type = bind("ggml_backend_dev_buffer_type", POINTER, POINTER)
backend_dev_by_type = bind("ggml_backend_dev_by_type", POINTER, INT)
backend_dev_count = bind("ggml_backend_dev_count", SIZE)
backend_dev_get = bind("ggml_backend_dev_get", POINTER, SIZE)
backend_dev_get_props = bind("ggml_backend_dev_get_props", None, POINTER, POINTER)

# Tensors
backend_tensor_get = bind("ggml_backend_tensor_get", None, POINTER, POINTER, SIZE, SIZE)
is_contiguous = bind("ggml_is_contiguous", BOOL, POINTER)
op_name = bind("ggml_op_name", TEXT, INT)
# It is called for every node of a graph, so unlike the others it keeps the GIL.
get_name = ctypes.PYFUNCTYPE(TEXT, POINTER)(("ggml_get_name", exporter("ggml_get_name") or llama._lib))

# Tensor types
get_type_traits = bind("ggml_get_type_traits", POINTER, INT)
quantize_chunk = bind("ggml_quantize_chunk", SIZE, INT, POINTER, POINTER, INT64, INT64, INT64, POINTER)
quantize_requires_imatrix = bind("ggml_quantize_requires_imatrix", BOOL, INT)
type_name = bind("ggml_type_name", TEXT, INT)
validate_row_data = bind("ggml_validate_row_data", BOOL, INT, POINTER, SIZE)

# Writes exp(x - max) for each x, and returns their sum. A build that loads its CPU backend late hides it.
vec_soft_max_f32 = bind_optional("ggml_vec_soft_max_f32", ctypes.c_double, INT, POINTER, POINTER, ctypes.c_float)
